"""Attackers' predictions and balanced accuracies, and a confidence interval for the strongest attacker."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from faceveil.attacks.protocol import AttackScores, ThreatModel
from faceveil.core.records import Interval, Record
from faceveil.core.sampling import compute_balanced_weights, index_subject_class_pairs


class AttackAccuracy(Record):
    """The balanced accuracy of the strongest attacker, its 95 % interval, and that attacker's name."""

    strongest: float
    """The highest measured balanced accuracy, with no extrapolation."""
    interval: Interval
    attacker: str


ATTACK_FOLD_COUNT, RESAMPLES = 3, 1000
# Each subject is tested in one fold and trains the attackers of the others. Near the chance level, that doubles the
# variance that resampling estimates.
FOLD_DEPENDENCE = np.sqrt(2)
# Two correct and two incorrect pseudo-subjects keep a perfect score's interval from collapsing (Agresti and Coull).
PSEUDO_SUBJECT_COUNT = 4
NORMAL_QUANTILE = 1.96
# The number of runs of sorted scores on which a threshold is evaluated.
MAX_RUN_COUNT = 160


@dataclass(frozen=True)
class AttackOutcomes:
    """Each attacker's fraction of correctly classified templates, with one entry per pair of subject and class."""

    hits: dict[str, np.ndarray]
    threats: dict[str, ThreatModel]
    person: np.ndarray
    codes: np.ndarray

    @classmethod
    def from_predictions(
        cls,
        predictions: dict[str, np.ndarray],
        threats: dict[str, ThreatModel],
        subject_ids: np.ndarray,
        codes: np.ndarray,
    ) -> "AttackOutcomes":
        """Aggregate each attacker's per-row `predictions` against the true `codes`, by subject and class."""
        pair_indices = index_subject_class_pairs(subject_ids, codes)
        first_rows, sample_counts = np.unique(pair_indices, return_index=True)[1], np.bincount(pair_indices)
        hits = {
            name: np.bincount(pair_indices, prediction == codes) / sample_counts
            for name, prediction in predictions.items()
        }
        return cls(hits, threats, subject_ids[first_rows], codes[first_rows])

    @classmethod
    def pool_parts(cls, parts: Sequence["AttackOutcomes"]) -> "AttackOutcomes":
        """Pool the outcomes of disjoint sets of subjects, for the attackers that all `parts` have."""
        names = [name for name in parts[0].hits if all(name in part.hits for part in parts)]
        hits = {name: np.concatenate([part.hits[name] for part in parts]) for name in names}
        subject_ids = np.concatenate([part.person * len(parts) + index for index, part in enumerate(parts)])
        return cls(hits, parts[0].threats, subject_ids, np.concatenate([part.codes for part in parts]))

    def merge_attackers(self, other: "AttackOutcomes") -> "AttackOutcomes":
        """Return these outcomes with those of `other`, which has further attackers on the same subjects."""
        return replace(self, hits=self.hits | other.hits, threats=self.threats | other.threats)

    def select_attackers(self, names: Iterable[str]) -> "AttackOutcomes":
        """Return the outcomes of the attackers in `names`."""
        return replace(self, hits={name: self.hits[name] for name in names})

    def select_threat_model(self, threat: ThreatModel) -> "AttackOutcomes":
        """Return the outcomes of the attackers of `threat` and of all weaker threat models."""
        order = list(ThreatModel)
        return self.select_attackers(
            name for name in self.hits if order.index(self.threats[name]) <= order.index(threat)
        )

    @cached_property
    def _class_sizes(self) -> np.ndarray:
        return np.bincount(self.codes)

    @property
    def chance(self) -> float:
        """The chance level of the balanced accuracy."""
        return 1 / len(self._class_sizes)

    def compute_accuracy(self) -> dict[str, float]:
        """Return each attacker's balanced accuracy, by name."""
        weights = self.chance / self._class_sizes[self.codes]
        return {name: float(hits @ weights) for name, hits in self.hits.items()}

    def summarize_strongest(self) -> AttackAccuracy:
        """Return the strongest attacker's balanced accuracy, with its interval."""
        accuracy = self.compute_accuracy()
        best = max(accuracy, key=accuracy.__getitem__)
        # An attacker can always reach the chance level.
        return AttackAccuracy(
            strongest=max(self.chance, accuracy[best]), interval=self._compute_interval(), attacker=best
        )

    def _compute_interval(self) -> Interval:
        """Return the 95 % interval of the highest accuracy, by a multiplier bootstrap over subjects."""
        hits = np.array(list(self.hits.values())).T
        recall = np.array([hits[self.codes == code].mean(axis=0) for code in range(len(self._class_sizes))])
        influence = np.zeros((self.person.max() + 1, hits.shape[1]))
        np.add.at(
            influence,
            self.person,
            (hits - recall[self.codes]) / (self._class_sizes[self.codes, None] + PSEUDO_SUBJECT_COUNT),
        )
        pseudo_variance = (
            PSEUDO_SUBJECT_COUNT
            / 2
            * (recall**2 + (1 - recall) ** 2)
            / (self._class_sizes[:, None] + PSEUDO_SUBJECT_COUNT) ** 2
        ).sum(0)
        covariance = (influence.T @ influence + np.diag(pseudo_variance)) * (self.chance * FOLD_DEPENDENCE) ** 2
        deviations = np.random.default_rng(0).multivariate_normal(
            0 * pseudo_variance, covariance, RESAMPLES, method="cholesky"
        )
        accuracy, standard_errors = recall.mean(axis=0), np.sqrt(covariance.diagonal())
        # The maximum over attackers is biased upwards, so the lower bound is simultaneous for all of them.
        critical_value = np.quantile(np.abs(deviations / standard_errors).max(axis=1), 0.975)
        low, high = (
            (accuracy - critical_value * standard_errors).max(),
            (accuracy + NORMAL_QUANTILE * standard_errors).max(),
        )
        return max(self.chance, float(low)), float(np.clip(high, self.chance, 1))


def predict_classes(
    scores: AttackScores, subject_ids: np.ndarray, codes: np.ndarray, folds: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each attacker's predicted class for each row, calibrated on the subjects of the other folds.

    An attacker whose scores are consistently inverted therefore counts as accurate.

    Args:
        scores: Each attacker's scores, of shape (N, classes).
        subject_ids: Shape (N,). Each row's subject.
        codes: Shape (N,). Each row's true class.
        folds: Shape (N,). Each row's fold.
    """
    weights, class_count = compute_balanced_weights(subject_ids, codes), codes.max() + 1
    values = np.array(list(scores.values()), float)
    contrasts, predictions = values[..., 1:] - values[..., :1], np.empty((len(scores), len(codes)), int)
    for test_mask in (folds == fold for fold in np.unique(folds)):
        train_mask = ~test_mask if len(np.unique(codes[~test_mask])) == class_count else np.ones(len(codes), bool)
        shares = np.equal.outer(codes[train_mask], range(class_count)) * weights[train_mask, None]
        slopes, offsets = _fit_calibration(contrasts[:, train_mask], shares / shares.sum(axis=0))
        predictions[:, test_mask] = (contrasts[:, test_mask] @ slopes - offsets).argmax(axis=2)
    return dict(zip(scores, predictions, strict=True))


def _fit_calibration(contrasts: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a linear discriminant of each of A attackers' scores, with a one-versus-rest threshold per class.

    Args:
        contrasts: Shape (A, N, C − 1). The differences between each class's score and the first class's.
        shares: Shape (N, C). Each row's weight in the column of its class. Each column sums to 1.

    Returns:
        The slopes, of shape (A, C − 1, C), and the offsets to subtract, of shape (A, 1, C).
    """
    means, codes, weights = shares.T @ contrasts, shares.argmax(axis=1), shares.sum(axis=1)
    residuals, centred_means = contrasts - means[:, codes], means - means.mean(axis=1, keepdims=True)
    scatter = (residuals.mT * weights) @ residuals + 1e-3 * centred_means.mT @ centred_means / contrasts.shape[2]
    slopes = np.linalg.pinv(scatter + 1e-30 * np.eye(contrasts.shape[2]), hermitian=True) @ means.mT
    offsets = (means.mT * slopes).sum(axis=1, keepdims=True) / 2
    for code in range(1, shares.shape[1]):
        # numpy reduces a leading axis many times faster than a short last one.
        rest = np.moveaxis(contrasts @ slopes - offsets, 2, 0).copy()
        own, rest[code] = rest[code].copy(), -np.inf
        gains = weights * ((codes == code).astype(int) - (codes == rest.argmax(axis=0)))
        offsets[:, 0, code] += _select_thresholds(own - rest.max(axis=0), gains)
    return slopes, offsets


def _select_thresholds(margins: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return, for each row of `margins`, the threshold that maximises the sum of the `gains` above it.

    The sum is smoothed against overfitting, so that each run of adjacent margins can be replaced by its mean.
    """
    order, row_count = np.argsort(margins, axis=1), margins.shape[1]
    margins, gains = (np.take_along_axis(values, order, axis=1) for values in (margins, gains))
    quantiles = margins[:, np.linspace(0, row_count - 1, 41).round().astype(int)]
    midpoints = (quantiles[:, 1:] + quantiles[:, :-1]) / 2
    thresholds = np.hstack([midpoints, np.linspace(quantiles[:, 1], quantiles[:, -2], 21, axis=1)])
    # Half of the central 70 % range is about one std. A CDF estimate's bandwidth scales with the count to the power
    # −1/3.
    bandwidths = 0.5 * (quantiles[:, 34] - quantiles[:, 6]) * row_count ** (-1 / 3) + 1e-12
    starts = np.arange(0, row_count, 1 + row_count // MAX_RUN_COUNT)
    run_margins = np.add.reduceat(margins, starts, axis=1) / np.diff(starts, append=row_count)
    distances = (run_margins[:, None] - thresholds[..., None]) / bandwidths[:, None, None]
    # This is the logistic function, up to a scale and an offset that do not move the maximum.
    sums = np.tanh(distances.astype(np.float32) / 2) @ np.add.reduceat(gains, starts, axis=1)[..., None]
    return thresholds[np.arange(len(margins)), sums[..., 0].argmax(axis=1)]
