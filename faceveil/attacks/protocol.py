"""The attacker interface: an attacker declares its capabilities, trains on labelled templates, and scores probes."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Flag, StrEnum, auto
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from faceveil.attacks.features import Features
from faceveil.core.sampling import compute_balanced_weights


class ThreatModel(StrEnum):
    """What an attacker has. Each threat model includes the previous one."""

    STORE_ONLY = "store_only"
    KNOWN_PEOPLE = "known_people"
    WITH_HEAD = "with_head"


class AttackerCapability(Flag):
    """The resources that an attacker uses."""

    # Every attacker has the stored templates.
    STORE = auto()
    LABELS = auto()
    OTHER_PEOPLE = auto()
    HEAD = auto()

    @property
    def threat(self) -> ThreatModel:
        """The weakest threat model that provides these capabilities."""
        if self & (AttackerCapability.HEAD | AttackerCapability.OTHER_PEOPLE):
            return ThreatModel.WITH_HEAD
        return ThreatModel.KNOWN_PEOPLE if self & AttackerCapability.LABELS else ThreatModel.STORE_ONLY


@dataclass(frozen=True)
class LabelledFeatures:
    """An attacker's training data: each row's features, subject and class. Every class has at least one row."""

    features: Features
    person: np.ndarray
    codes: np.ndarray
    classes: int
    # The same rows before protection, for an attacker who has the head.
    unprotected: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray | slice) -> "LabelledFeatures":
        unprotected = None if self.unprotected is None else self.unprotected[rows]
        return LabelledFeatures(self.features[rows], self.person[rows], self.codes[rows], self.classes, unprotected)

    @property
    def faces(self) -> np.ndarray:
        """The unprotected templates. Reading them without the head raises `PermissionError`."""
        if self.unprotected is None:
            raise PermissionError("Only an attacker who has the head may read unprotected templates.")
        return self.unprotected

    @cached_property
    def people(self) -> int:
        """The number of distinct subjects."""
        return len(np.unique(self.person))

    @cached_property
    def weights(self) -> np.ndarray:
        """Row weights that balance classes and the subjects within each, with a mean of 1 per subject."""
        return (compute_balanced_weights(self.person, self.codes) * self.people).astype(np.float32)

    @cached_property
    def targets(self) -> np.ndarray:
        """Shape (N, classes). 1 for the row's class, and −1 for the others."""
        return np.where(self.codes[:, None] == np.arange(self.classes), 1, -1).astype(np.float32)

    def iterate_class_masks(self) -> Iterator[np.ndarray]:
        """Yield the row mask of each class."""
        return (self.codes == code for code in range(self.classes))


# By attacker name: scores of shape (templates, classes), higher for the more likely class.
AttackScores = dict[str, np.ndarray]
Scorer = Callable[[Features], AttackScores]


@dataclass(frozen=True)
class Attacker:
    """A training function that returns a `Scorer`, with the capabilities that it needs."""

    learn: Callable[[LabelledFeatures], Scorer]
    needs: AttackerCapability = AttackerCapability.LABELS
    # The names of its scores that the ensemble averages.
    ensemble_members: tuple[str, ...] = ()
    # True if it only accumulates moments, and so can train on more samples per subject than the other attackers.
    uses_all_samples: bool = False

    def fit(self, training: LabelledFeatures) -> Scorer:
        """Train on `training`. Its unprotected templates are withheld unless the attacker has the head."""
        return self.learn(training if AttackerCapability.HEAD in self.needs else replace(training, unprotected=None))

    def with_prefix(self, prefix: str, view: Callable[[Features], Features] = lambda features: features) -> "Attacker":
        """Return this attacker with `prefix` before its names, applied to the features that `view` selects."""

        def fit_scorer(training: LabelledFeatures) -> Scorer:
            scorer = self.learn(replace(training, features=view(training.features)))
            return lambda probes: {prefix + name: scores for name, scores in scorer(view(probes)).items()}

        return replace(self, learn=fit_scorer, ensemble_members=tuple(prefix + name for name in self.ensemble_members))


def cache_scorer(scorer: Scorer) -> Scorer:
    """Return `scorer`, which must not depend on the fold, such that it scores each row of a source only once."""
    scores_by_source: WeakKeyDictionary[Features, AttackScores] = WeakKeyDictionary()
    lock = threading.Lock()

    def look_up_scores(probes: Features) -> AttackScores:
        source = probes if probes.source is None else probes.source
        with lock:
            if source not in scores_by_source:
                scores_by_source[source] = scorer(source)
        return {name: scores[probes.indices] for name, scores in scores_by_source[source].items()}

    return look_up_scores


def to_class_columns(scores: np.ndarray) -> np.ndarray:
    """Return `scores` with one column per class, expanding scikit-learn's single score for two classes."""
    scores = scores.reshape(len(scores), -1)
    return np.hstack([-scores, scores]) / 2 if scores.shape[1] == 1 else scores
