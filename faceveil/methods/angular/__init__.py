"""The angular head of Rezgui et al. 2024: its options and its `Method`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from faceveil.core.templates import Templates
from faceveil.methods.options import MethodOptions
from faceveil.methods.project_files import CUSTOM_METHODS_DIRECTORY
from faceveil.methods.protocol import Candidate, Method

BUILT_IN_CURVE_KEYS = ("epoch", "loss", "recognition", "lp1", "lp2")


def _validate_term_name(name: str) -> str:
    if name in BUILT_IN_CURVE_KEYS:
        raise ValueError(f"a term's name must be none of {', '.join(BUILT_IN_CURVE_KEYS)}")
    return name


TermName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$"), AfterValidator(_validate_term_name)]


class AngularOptions(MethodOptions):
    """The options of the angular head. `alpha` and `beta` weight the privacy losses Lp1 and Lp2."""

    alpha: float = Field(default=20, ge=0)
    beta: float = Field(default=1, ge=0)
    scale: float = Field(default=64, gt=0)
    epochs: int = Field(default=100, ge=1)
    batch_size: int = Field(default=128, ge=2)
    learning_rate: float = Field(default=0.01, gt=0)
    checkpoint_every: int = Field(default=10, ge=1)
    # Add the head's output for the horizontally flipped image, as the authors do, if the templates have both views.
    add_mirror: bool = False
    # The weight of each further loss term. The term NAME is the function `compute_loss` in methods/NAME.py.
    terms: dict[TermName, float] = {}

    @property
    def term_files(self) -> dict[str, Path]:
        """The file that defines each entry of `terms`."""
        return {name: CUSTOM_METHODS_DIRECTORY / f"{name}.py" for name in self.terms}


class AngularMethod(Method):
    """A two-layer network that is trained with a recognition loss and two angular privacy losses."""

    options_type = AngularOptions

    def fit(self, train: Templates, options: AngularOptions) -> Iterator[Candidate]:
        from faceveil.methods.angular.training import fit_angular_candidates

        return fit_angular_candidates(train, options)
