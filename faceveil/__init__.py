"""Remove gender and other attributes from face-recognition templates, and measure how much is left."""

# ruff: noqa: F401
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from faceveil.core.lazy import export_lazily

# onnxruntime uploads usage events unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from faceveil.api.audit import audit
    from faceveil.api.download import download
    from faceveil.api.embed import embed
    from faceveil.api.fit import fit
    from faceveil.api.fuse import fuse
    from faceveil.api.init import init
    from faceveil.api.inspect import inspect, schema
    from faceveil.api.protect import protect, rekey
    from faceveil.api.recognizer import NoFaceError, Recognizer
    from faceveil.api.transformer import HeadTransformer
    from faceveil.core.errors import FaceveilError
    from faceveil.core.templates import Templates
    from faceveil.evaluation.comparison import MethodComparison
    from faceveil.evaluation.results import Audit
    from faceveil.methods.head import Head

_EXPORTS = {
    "faceveil.evaluation.comparison": ["MethodComparison"],
    "faceveil.evaluation.results": ["Audit"],
    "faceveil.core.errors": ["FaceveilError"],
    "faceveil.methods.head": ["Head"],
    "faceveil.core.templates": ["Templates"],
    "faceveil.api.audit": ["audit"],
    "faceveil.api.download": ["download"],
    "faceveil.api.embed": ["embed"],
    "faceveil.api.fit": ["fit"],
    "faceveil.api.fuse": ["fuse"],
    "faceveil.api.init": ["init"],
    "faceveil.api.inspect": ["inspect", "schema"],
    "faceveil.api.protect": ["protect", "rekey"],
    "faceveil.api.recognizer": ["NoFaceError", "Recognizer"],
    "faceveil.api.transformer": ["HeadTransformer"],
}
_get_export, __all__ = export_lazily(__name__, _EXPORTS)


def __getattr__(name: str) -> Any:
    """Import each public name on first use, so that no command pays for the libraries of another."""
    if name == "__version__":
        return import_module("importlib.metadata").version("faceveil")
    return _get_export(name)
