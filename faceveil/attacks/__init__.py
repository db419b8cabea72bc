"""Attribute inference attackers and their subject-disjoint cross-validation."""

# ruff: noqa: F401
from typing import TYPE_CHECKING

from faceveil.core.lazy import export_lazily

if TYPE_CHECKING:
    from faceveil.attacks.leakage import measure_leakage

__getattr__, __all__ = export_lazily(__name__, {"faceveil.attacks.leakage": ["measure_leakage"]})
