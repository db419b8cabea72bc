"""veil, faceveil's default privacy method: its options and its `Method`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from faceveil.core.attributes import GENDER
from faceveil.core.errors import FaceveilError
from faceveil.core.templates import Templates
from faceveil.methods.options import NON_EMPTY_LIST, AttributeName, MethodOptions
from faceveil.methods.protocol import Candidate, SelfTuningMethod, TunedHead
from faceveil.metrics.comparators import CosineComparator

if TYPE_CHECKING:
    from faceveil.attacks.protocol import Attacker, LabelledFeatures
    from faceveil.methods.head import Head
    from faceveil.methods.validation import TrainValidationData


class VeilOptions(MethodOptions):
    """The options of veil. At most one of `budget`, `fnmr`, `max_leakage` and `dimension` may be set."""

    hide: Annotated[list[AttributeName], *NON_EMPTY_LIST, Field(max_length=8)] = [GENDER]
    # The maximum EER, as a multiple of the unprotected EER. See docs/reference/methods.md for the default.
    budget: float | None = Field(default=None, ge=1)
    # An alternative to `budget`: the maximum FNMR, at the FMR `fmr`.
    fnmr: float | None = Field(default=None, gt=0, lt=1)
    fmr: float = Field(default=1e-3, gt=0, lt=1)
    # An alternative to both: select the most accurate head whose leakage is at most this value.
    max_leakage: float | None = Field(default=None, gt=0, lt=1)
    # An alternative to all three: the number of components that the head keeps.
    dimension: int | None = Field(default=None, ge=4)
    # The number of protected samples that are averaged into each stored reference.
    enrollment_samples: int = Field(default=1, ge=1, le=100)
    width: int = Field(default=512, ge=16, le=8192)

    @model_validator(mode="after")
    def _require_single_budget(self) -> Self:
        given = [name for name in ("budget", "fnmr", "max_leakage", "dimension") if getattr(self, name) is not None]
        if len(given) > 1:
            raise FaceveilError(
                f"Give '{given[0]}' or '{given[1]}', and not both: either one determines the strength of the head."
            )
        return self


class VeilMethod(SelfTuningMethod):
    """veil. Only the folded heads of release 0.1 have a layout, and hence a comparator of their own."""

    options_type = VeilOptions

    def fit(self, train: Templates, options: VeilOptions) -> Iterator[Candidate]:
        from faceveil.methods.veil.tuning import fit_veil_candidates

        return fit_veil_candidates(train, options)

    def tune(self, data: TrainValidationData, options: VeilOptions, with_holdouts: bool) -> TunedHead:
        from faceveil.methods.veil.tuning import tune_veil

        return tune_veil(data, options, with_holdouts)

    def create_comparator(self, layout: Mapping[str, int]) -> CosineComparator:
        from faceveil.methods.legacy import FoldedComparator

        return FoldedComparator(**layout)

    def create_white_box_attackers(self, head: Head, auxiliary: Sequence[LabelledFeatures]) -> list[Attacker]:
        from faceveil.methods.keys import read_model_weights
        from faceveil.methods.legacy import create_unfolding_attackers
        from faceveil.methods.veil.white_box import create_gate_attackers

        if head.record.layout:
            return create_unfolding_attackers(head, auxiliary)
        return create_gate_attackers(read_model_weights(head.model), auxiliary)
