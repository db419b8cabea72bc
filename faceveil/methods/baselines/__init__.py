"""The published methods and the control that veil is compared with: their options and their `Method` classes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from faceveil.core.templates import Templates
from faceveil.methods.options import NON_EMPTY_LIST, MethodOptions
from faceveil.methods.protocol import Candidate, Method
from faceveil.metrics.comparators import CosineComparator

if TYPE_CHECKING:
    from faceveil.attacks.protocol import Attacker, LabelledFeatures
    from faceveil.methods.head import Head


class IveOptions(MethodOptions):
    """The options of IVE: each round eliminates `step` variables, up to a total of `most`."""

    trees: int = Field(default=30, ge=1)
    # Shallow trees on half the rows rank the variables as well as full trees, in a quarter of the time.
    depth: int | None = Field(default=6, ge=1)
    rows: float = Field(default=0.5, gt=0, le=1)
    step: int = Field(default=20, ge=1)
    most: int = Field(default=500, ge=1)


class MultiIveOptions(IveOptions):
    """The options of Multi-IVE. `locked` lists the numbers of leading components that are never eliminated."""

    transforms: Annotated[list[Literal["pca", "ica"]], *NON_EMPTY_LIST] = ["pca", "ica"]
    locked: Annotated[list[Annotated[int, Field(ge=0)]], *NON_EMPTY_LIST] = [0, 3, 5]
    step: int = Field(default=3, ge=1)
    most: int = Field(default=420, ge=1)
    checkpoint_every: int = Field(default=20, ge=1)


class PeMiuOptions(MethodOptions):
    """The options of PE-MIU. `blocks` lists the block sizes to try."""

    blocks: Annotated[list[Annotated[int, Field(ge=4)]], *NON_EMPTY_LIST] = [16, 32, 64]


class IveMethod(Method):
    """Incremental variable elimination (Terhörst et al. 2019)."""

    options_type = IveOptions

    def fit(self, train: Templates, options: IveOptions) -> Iterator[Candidate]:
        from faceveil.methods.baselines.ive import fit_ive_candidates

        return fit_ive_candidates(train, options)


class MultiIveMethod(Method):
    """Variable elimination among principal or independent components (Melzi et al. 2023)."""

    options_type = MultiIveOptions

    def fit(self, train: Templates, options: MultiIveOptions) -> Iterator[Candidate]:
        from faceveil.methods.baselines.ive import fit_multi_ive_candidates

        return fit_multi_ive_candidates(train, options)


class PeMiuMethod(Method):
    """Random shuffling of the blocks of each template (Terhörst et al. 2020)."""

    options_type = PeMiuOptions

    def fit(self, train: Templates, options: PeMiuOptions) -> Iterator[Candidate]:
        from faceveil.methods.baselines.pe_miu import fit_pe_miu_candidates

        return fit_pe_miu_candidates(train, options)

    def create_comparator(self, layout: Mapping[str, int]) -> CosineComparator:
        from faceveil.methods.baselines.pe_miu import BlockMatchingComparator

        return BlockMatchingComparator(**layout)

    def create_white_box_attackers(self, head: Head, auxiliary: Sequence[LabelledFeatures]) -> list[Attacker]:
        from faceveil.methods.baselines.pe_miu import create_unshuffling_attackers

        return create_unshuffling_attackers(head, auxiliary)


class LeaceMethod(Method):
    """Least-squares concept erasure (Belrose et al. 2023)."""

    def fit(self, train: Templates, options: MethodOptions) -> Iterator[Candidate]:
        from faceveil.methods.baselines.linear import fit_leace_candidates

        return fit_leace_candidates(train, options)


class RandomProjectionMethod(Method):
    """A control that uses no labels, and so shows the effect of dimensionality reduction alone."""

    def fit(self, train: Templates, options: MethodOptions) -> Iterator[Candidate]:
        from faceveil.methods.baselines.linear import fit_random_projection_candidates

        return fit_random_projection_candidates(train, options)
