"""Verification, identification and fairness metrics and their intervals, as functions of arrays."""

# ruff: noqa: F401
from typing import TYPE_CHECKING

from faceveil.core.lazy import export_lazily

if TYPE_CHECKING:
    from faceveil.metrics.fairness import compute_differentials
    from faceveil.metrics.intervals import compute_rate_interval
    from faceveil.metrics.rates import (
        compute_d_prime,
        compute_det_curve,
        compute_eer,
        compute_fmr,
        compute_fnmr,
        compute_threshold_at_fmr,
    )

_EXPORTS = {
    "faceveil.metrics.fairness": ["compute_differentials"],
    "faceveil.metrics.intervals": ["compute_rate_interval"],
    "faceveil.metrics.rates": [
        "compute_d_prime",
        "compute_det_curve",
        "compute_eer",
        "compute_fmr",
        "compute_fnmr",
        "compute_threshold_at_fmr",
    ],
}
__getattr__, __all__ = export_lazily(__name__, _EXPORTS)
