"""The protocol that every privacy method implements, whether it is built in or defined in a user's file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from faceveil.core.templates import Templates
from faceveil.methods.options import MethodOptions
from faceveil.metrics.comparators import CosineComparator

if TYPE_CHECKING:
    from faceveil.attacks.protocol import Attacker, LabelledFeatures
    from faceveil.methods.head import Head
    from faceveil.methods.record import ModelledAccuracy, Strength
    from faceveil.methods.validation import HeldOutFolds, TrainValidationData


@dataclass(frozen=True)
class Candidate:
    """A fitted head at one strength of a method.

    Attributes:
        strength: The hyperparameters that distinguish this head from the other candidates, such as {"epoch": 40}.
        head: The head.
        curve: The losses of each epoch so far, if the method trains in epochs.
    """

    strength: Strength
    head: Head
    curve: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class TunedHead:
    """A head whose strength has been selected, with the held-out data on which the evaluation measures it.

    Attributes:
        head: The head. Its record has a `selection`.
        holdouts: Pairs of a head and a boolean mask, (N,), of the rows that were not used to fit that head.
            The leakage on held-out subjects is measured on these rows.
        folds: Cross-validation folds at the selected strength. Without them, thresholds are set on `holdouts`.
        predict_accuracy: Maps an FMR and its threshold to the modelled FNMR, if the method has a model of its scores.
    """

    head: Head
    holdouts: Sequence[tuple[Head, np.ndarray]] = ()
    folds: HeldOutFolds | None = None
    predict_accuracy: Callable[[float, float], ModelledAccuracy] | None = None


class Method(ABC):
    """A privacy method. Its strength is selected by the highest PIC, unless it is a `SelfTuningMethod`.

    The registry imports every subclass to validate options and to protect templates. A subclass therefore imports
    torch, scikit-learn and scipy only inside its methods.
    """

    options_type: ClassVar[type[MethodOptions]] = MethodOptions

    @abstractmethod
    def fit(self, train: Templates, options: Any) -> Iterator[Candidate]:
        """Yield one candidate for each strength.

        Args:
            train: The training templates. Every row has a label for `options.attribute`.
            options: An instance of `options_type`.
        """

    def create_comparator(self, layout: Mapping[str, int]) -> CosineComparator:
        """Return the comparator for the templates of a head whose record has the non-empty `layout`."""
        return CosineComparator()

    def create_white_box_attackers(self, head: Head, auxiliary: Sequence[LabelledFeatures]) -> list[Attacker]:
        """Return the attackers that exploit the structure of `head`, beside those that attack every head.

        Args:
            head: The head, without its key.
            auxiliary: The attacker's labelled auxiliary datasets.
        """
        return []


class SelfTuningMethod(Method):
    """A privacy method that selects its own strength."""

    @abstractmethod
    def tune(self, data: TrainValidationData, options: Any, with_holdouts: bool) -> TunedHead:
        """Return the head at the strength that `options` asks for.

        Args:
            data: The training subjects and the auxiliary data.
            options: An instance of `options_type`.
            with_holdouts: Whether the result must have `holdouts`, which may cost further fits.
        """
