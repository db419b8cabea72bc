"""Attackers that model each class as a mixture over subpopulations, within which balanced classes can still differ."""

from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from faceveil.attacks.features import FeatureExtractor, Features
from faceveil.attacks.gaussians import compute_log_densities, fit_class_gaussians
from faceveil.attacks.moments import Moments, compute_moments
from faceveil.attacks.protocol import Attacker, AttackerCapability, AttackScores, LabelledFeatures, Scorer
from faceveil.attacks.subpopulations import LANDMARK_COUNT, fit_subpopulation_modes

# The numbers of subpopulations. Few are estimated precisely, and many resolve small outlying groups.
COARSE_GROUP_COUNT, FINE_GROUP_COUNT = 8, 32
# A class has a Gaussian for each group in which it has this many rows.
MIN_CELL_ROW_COUNT = 100
# Subpopulations differ more than classes do, so their covariances need less shrinkage.
SUBJECTS_PER_DIMENSION = 2
# The mixtures use only this many leading components, to limit their cost.
COMPONENT_COUNT = 160

# By class and subpopulation: the moments and the row count of one dataset.
Cells = dict[tuple[int, int], tuple[Moments, int]]


def has_enough_mixture_data(datasets: Sequence[LabelledFeatures]) -> bool:
    """Return whether `datasets` together have enough subjects, and enough rows per class, for mixtures."""
    rows = sum(np.bincount(dataset.codes) for dataset in datasets)
    return (
        int(np.min(rows)) > COARSE_GROUP_COUNT * MIN_CELL_ROW_COUNT
        and sum(dataset.people for dataset in datasets) >= LANDMARK_COUNT
    )


class MixtureModels:
    """Class mixtures of auxiliary datasets that satisfy `has_enough_mixture_data`.

    Subpopulations are found in the unprotected templates if all datasets have them.
    """

    def __init__(self, datasets: Sequence[LabelledFeatures]) -> None:
        from sklearn.cluster import KMeans  # Slow to import, and only large auxiliary datasets need it.

        self.datasets, self.has_unprotected = datasets, all(dataset.unprotected is not None for dataset in datasets)
        starts = np.cumsum([0, *(dataset.person.max() + 1 for dataset in datasets)])
        subject_ids = np.concatenate([dataset.person + start for dataset, start in zip(datasets, starts, strict=False)])
        if self.has_unprotected:
            subsample = slice(None, None, 1 + len(subject_ids) // LANDMARK_COUNT)
            self.extract_features = FeatureExtractor(
                np.concatenate([dataset.faces for dataset in datasets])[subsample], subject_ids[subsample]
            )
        features = np.concatenate(list(map(self._get_least_protected_features, datasets)))
        self.modes = fit_subpopulation_modes(features, subject_ids)
        scores = self.modes(features)
        self.scale = scores.std(axis=0) + 1e-20
        self.groups = {
            count: KMeans(count, n_init=1, random_state=0).fit(scores / self.scale)
            for count in (COARSE_GROUP_COUNT, FINE_GROUP_COUNT)
        }
        ends = np.cumsum(list(map(len, datasets)))
        self.cells = {
            count: list(map(_compute_cells, datasets, np.split(groups.labels_, ends)))
            for count, groups in self.groups.items()
        }

    def create_scorers(self) -> list[Scorer]:
        """Return scorers of the pooled datasets and of each large one, since a head may have balanced only one."""
        single_datasets = [
            [cells]
            for cells, dataset in zip(self.cells[COARSE_GROUP_COUNT], self.datasets, strict=True)
            if has_enough_mixture_data([dataset])
        ]
        parts = [*self.cells.values(), *(single_datasets if len(self.datasets) > 1 else [])]
        return [scorer for part in parts if (scorer := _fit_mixture_scorer(part, self.datasets[0].classes))]

    def create_attacker(self) -> Attacker:
        """Return the attacker that adds the store's training subjects to the coarse mixture."""

        def fit_scorer(training: LabelledFeatures) -> Scorer:
            if self.has_unprotected and training.unprotected is None:
                return lambda _: {}
            group = self.groups[COARSE_GROUP_COUNT].predict(
                self.modes(self._get_least_protected_features(training)) / self.scale
            )
            scorer = _fit_mixture_scorer(
                [_compute_cells(training, group), *self.cells[COARSE_GROUP_COUNT]], training.classes
            )
            return lambda probes: {"mixture": scorer(probes)["0"]} if scorer else {}

        capabilities = AttackerCapability.LABELS | AttackerCapability.OTHER_PEOPLE
        return Attacker(
            fit_scorer,
            capabilities | AttackerCapability.HEAD if self.has_unprotected else capabilities,
            uses_all_samples=True,
        )

    def _get_least_protected_features(self, dataset: LabelledFeatures) -> np.ndarray:
        return (self.extract_features(dataset.faces) if self.has_unprotected else dataset.features).whitened


def _compute_cells(dataset: LabelledFeatures, group: np.ndarray) -> Cells:
    return {
        (code, group_index): (
            compute_moments(dataset.features.whitened[:, :COMPONENT_COUNT], dataset.person, rows),
            int(rows.sum()),
        )
        for code, members in enumerate(dataset.iterate_class_masks())
        for group_index in np.unique(group[members]).tolist()
        for rows in [members & (group == group_index)]
    }


def _fit_mixture_scorer(datasets: Sequence[Cells], class_count: int) -> Scorer | None:
    """Fit Gaussians that the datasets share. The scorer has one entry per dataset index, with its mixing weights."""
    models, shares = [], []
    for code in range(class_count):
        keys = sorted({key for cells in datasets for key in cells if key[0] == code})
        parts = {key: [cells[key] for cells in datasets if key in cells] for key in keys}
        if not (keys := [key for key in keys if sum(rows for _, rows in parts[key]) >= MIN_CELL_ROW_COUNT]):
            return None
        pooled = [Moments.pool_parts([part for part, _ in parts[key]], [1] * len(parts[key])) for key in keys]
        models.append([fit_class_gaussians([moments], SUBJECTS_PER_DIMENSION)[0] for moments in pooled])
        subject_counts = np.array(
            [[1 + (cells[key][0].people if key in cells else 0) for key in keys] for cells in datasets]
        )
        shares.append(np.log(subject_counts / subject_counts.sum(axis=1, keepdims=True)))

    def score_probes(probes: Features) -> AttackScores:
        densities = [compute_log_densities(gaussians, probes.whitened[:, :COMPONENT_COUNT]) for gaussians in models]
        mixed = [logsumexp(density + share[:, None], axis=2) for density, share in zip(densities, shares, strict=True)]
        return {str(index): scores for index, scores in enumerate(np.stack(mixed, axis=2))}

    return score_probes
