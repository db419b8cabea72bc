"""The registry of privacy methods. Each one implements `protocol.Method`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from faceveil.core.errors import FaceveilError
from faceveil.core.records import Protection, Provenance
from faceveil.core.templates import Templates
from faceveil.methods.angular import AngularMethod
from faceveil.methods.baselines import IveMethod, LeaceMethod, MultiIveMethod, PeMiuMethod, RandomProjectionMethod
from faceveil.methods.options import CustomMethodOptions, MethodOptions
from faceveil.methods.protocol import Candidate, Method
from faceveil.methods.veil import VeilMethod
from faceveil.metrics.comparators import CosineComparator
from faceveil.metrics.results import COSINE_SIMILARITY

if TYPE_CHECKING:
    from faceveil.attacks.protocol import Attacker, LabelledFeatures
    from faceveil.methods.head import Head

# `load_custom_method` adds each user's file that this process has run, under its file name.
METHOD_REGISTRY: dict[str, Method] = {
    "veil": VeilMethod(),
    "angular": AngularMethod(),
    "ive": IveMethod(),
    "multi-ive": MultiIveMethod(),
    "pe-miu": PeMiuMethod(),
    "leace": LeaceMethod(),
    "random-projection": RandomProjectionMethod(),
}
# The names of the built-in methods.
METHODS = tuple(METHOD_REGISTRY)
DEFAULT_METHOD = "veil"
CUSTOM_METHOD_SUFFIX = ".py"
# Given the training and validation subjects, the result of these methods does not depend on any random number.
DETERMINISTIC_METHODS = ("leace",)
# The key of a custom head's recorded options that is true if its file declares `DETERMINISTIC = True`.
DETERMINISTIC_OPTION = "deterministic"


def get_method(name: str) -> Method:
    """Return the registered method `name`. This never runs a user's file, so `name` may come from a stored record."""
    if name in METHOD_REGISTRY:
        return METHOD_REGISTRY[name]
    if name.endswith(CUSTOM_METHOD_SUFFIX):
        raise FaceveilError(
            f"These templates are compared by a function in {name}, and no head or template file can make faceveil "
            "run code. Audit them in the pipeline, with that file in 'own_methods'."
        )
    raise _create_unknown_method_error(name)


def load_method(name: str, options: MethodOptions) -> Method:
    """Return the method `name`. If `options` names a user's file, that file is run and registered first."""
    if not isinstance(options, CustomMethodOptions):
        return get_method(name)
    from faceveil.methods.custom_method import load_custom_method  # It imports onnx, which is slow to import.

    return load_custom_method(options.file)


def parse_options(method: str, values: Mapping[str, Any], section: str = "") -> MethodOptions:
    """Validate `values` as the options of the built-in `method`. Error messages name `section` as their location."""
    if method not in METHODS:
        raise _create_unknown_method_error(method)
    return get_method(method).options_type.parse(values, section)


def fit_candidates(method: str, train: Templates, options: MethodOptions) -> Iterator[Candidate]:
    """Yield the candidates of `Method.fit`, with the method's name and the strength in each head's record."""
    for candidate in load_method(method, options).fit(train, options):
        yield replace(candidate, head=candidate.head.with_record(method=method, strength=candidate.strength))


def is_stochastic(method: str | None, recorded_options: Mapping[str, Any]) -> bool:
    """Return whether the results of `method` vary with the seed. Another program's model is taken as it is."""
    if method and method.endswith(CUSTOM_METHOD_SUFFIX):
        return not recorded_options.get(DETERMINISTIC_OPTION)
    return method in METHODS and method not in DETERMINISTIC_METHODS


def get_comparator(provenance: Provenance) -> CosineComparator:
    """Return the comparator for templates with this `provenance`: cosine similarity, unless it records a layout."""
    protection = provenance.protection
    if protection is None or not protection.layout:
        return CosineComparator()
    return get_method(protection.method).create_comparator(protection.layout)


def get_score_name(protection: Protection | None) -> str:
    """Return the name of the score to which the thresholds of templates with this `protection` apply."""
    if protection and protection.layout and protection.method.endswith(CUSTOM_METHOD_SUFFIX):
        return f"score of {protection.method}"
    name = get_comparator(Provenance(protection=protection)).name
    return COSINE_SIMILARITY if name == CosineComparator.name else name


def create_white_box_attackers(head: Head, auxiliary: Sequence[LabelledFeatures]) -> list[Attacker]:
    """Return the attackers that exploit the structure of `head`, if its method has any."""
    method = METHOD_REGISTRY.get(head.record.method)
    return method.create_white_box_attackers(head, auxiliary) if method else []


def _create_unknown_method_error(name: str) -> FaceveilError:
    return FaceveilError(f"There is no method '{name}'. Choose from: {', '.join(METHODS)}.")
