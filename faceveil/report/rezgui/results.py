"""The metrics of Rezgui et al., and the groupings of pipeline results that their tables and figures share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from faceveil.evaluation.results import Audit
from faceveil.metrics.tradeoff import compute_tradeoff

ANGULAR = "angular"
CLASSIFIER_NAMES = {"linear_svm": "Linear SVM", "logistic": "Logistic regression", "rbf_svm": "RBF SVM"}


class Point(NamedTuple):
    """The paper's two metrics, as fractions: the EER on the protocol's pairs, and the classifiers' mean accuracy."""

    eer_v: float
    acc_g: float


class TradeoffPoint(NamedTuple):
    """The metrics before and after one method."""

    before: Point
    after: Point

    @property
    def pic(self) -> float | None:
        """The privacy gain minus the identity loss, or None if the unprotected error rates are too low for a ratio."""
        return compute_tradeoff(self.after.acc_g, self.after.eer_v, self.before.acc_g, self.before.eer_v).pic


@dataclass(frozen=True)
class RezguiResults:
    """The pipeline results that have the paper's metrics.

    Attributes:
        audits: The result of each backbone, method, training set and test set, without the α variants.
        points: The metrics of `audits`, by backbone, test set, training set and method.
        alpha_sweeps: By backbone, training set and test set, the results of `angular` and its α variants, by α.
            The result of `angular` comes first.
    """

    audits: list[Audit]
    points: dict[tuple[str, str, str, str], TradeoffPoint]
    alpha_sweeps: dict[tuple[str, str, str], dict[float, Audit]]

    @classmethod
    def from_audits(cls, audits: Sequence[Audit]) -> Self:
        """Group `audits`. An α variant is a method whose options differ from those of `angular` in `alpha` alone."""
        baselines = {_get_experiment(audit): audit for audit in audits if audit.variant == ANGULAR}
        main_audits, points = [], {}
        sweeps: dict[tuple[str, str, str], dict[float, Audit]] = {}
        for audit in audits:
            before, after = _get_point(audit.unprotected) if audit.unprotected else None, _get_point(audit)
            if before is None or after is None:
                continue
            backbone, training_set, test_set = experiment = _get_experiment(audit)
            if (baseline := baselines.get(experiment)) and _is_alpha_variant(audit, baseline):
                sweeps.setdefault(experiment, {_get_options(baseline)["alpha"]: baseline})
                sweeps[experiment][_get_options(audit)["alpha"]] = audit
            else:
                main_audits.append(audit)
                points[backbone, test_set, training_set, str(audit.variant)] = TradeoffPoint(before, after)
        return cls(main_audits, points, sweeps)

    @property
    def unprotected_audits(self) -> dict[tuple[str, str], Audit]:
        """The unprotected result of each backbone and test set."""
        return {
            (str(audit.backbone_name), str(audit.tested_on)): audit.unprotected
            for audit in self.audits
            if audit.unprotected
        }

    def average_test_sets(self) -> dict[tuple[str, str, str], TradeoffPoint]:
        """Return the mean over test sets, by backbone, training set and method. Joined training sets are excluded."""
        groups = defaultdict(list)
        for (backbone, _, training_set, method), point in self.points.items():
            if "+" not in training_set:
                groups[backbone, training_set, method].append(point)
        return {
            key: TradeoffPoint(*(Point(*mean) for mean in np.mean(points, axis=0).tolist()))
            for key, points in groups.items()
        }


def _get_point(audit: Audit) -> Point | None:
    eer_v = audit.protocol.eer if audit.protocol else None
    acc_g = audit.leakage.paper if audit.leakage else None
    return None if eer_v is None or acc_g is None else Point(eer_v, acc_g)


def _get_experiment(audit: Audit) -> tuple[str, str, str]:
    return str(audit.backbone_name), str(audit.trained_on), str(audit.tested_on)


def _get_options(audit: Audit) -> dict:
    return audit.head.options if audit.head else {}


def _is_alpha_variant(audit: Audit, baseline: Audit) -> bool:
    options, baseline_options = _get_options(audit), _get_options(baseline)
    differing_names = {name for name in options | baseline_options if options.get(name) != baseline_options.get(name)}
    return audit.method == baseline.method and differing_names == {"alpha"}
