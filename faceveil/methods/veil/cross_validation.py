"""Folds of the store, and the score model that networks reach on the subjects that they were not fitted on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from faceveil.core.arrays import compute_sample_ranks, l2_normalize
from faceveil.core.parallel import map_threads
from faceveil.core.sampling import assign_folds
from faceveil.methods.veil.fitting import NetworkFitter, Population
from faceveil.methods.veil.score_model import DUPLICATE_COSINE, MatedScores, ScoreModel, convert_to_z, fit_score_model
from faceveil.methods.veil.simulation import simulate_mated_pairs
from faceveil.methods.veil.subjects import list_mated_pairs

FOLD_COUNT = 4
# For each fold. The model's parameters then have errors of about 2 %.
SIMULATED_PAIR_COUNT, MAX_NON_MATED_ROW_COUNT = 1000, 600
# Real mated pairs reach this share of the protected z of simulated ones (LFW's train half, two backbones), probably
# because they share their subpopulation, which the head removes. It counts as this many of the store's real pairs.
PRIOR_CALIBRATION, PRIOR_PAIR_COUNT = 0.95, 100
# Real pairs are those among this many samples of a subject, so that no subject dominates.
CALIBRATION_SAMPLE_COUNT, MAX_REAL_PAIR_COUNT = 4, 600

# Maps embeddings, (N, D), to templates of unit length.
Transform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Fold:
    """One held-out part of the store.

    Attributes:
        mask: (N,) the held-out rows.
        fitter: Fitted on all other rows.
        simulated_pairs: (2, P, D) mated pairs of held-out subjects.
        real_pairs: (2, P', D) the same from the store's samples, if it has any.
        embeddings: (M, D) a sample of held-out rows, for non-mated pairs.
        is_non_mated: (M, M) true once for each pair of different subjects.
    """

    mask: np.ndarray
    fitter: NetworkFitter
    simulated_pairs: np.ndarray
    real_pairs: np.ndarray
    embeddings: np.ndarray
    is_non_mated: np.ndarray

    def compute_scores(self, transform: Transform) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the cosines of the simulated, the real and the non-mated pairs, after `transform`."""
        templates = transform(self.embeddings)
        simulated, real = (
            np.einsum("ij,ij->i", *map(transform, pairs)) for pairs in (self.simulated_pairs, self.real_pairs)
        )
        return simulated, real, (templates @ templates.T)[self.is_non_mated]


def sample_real_pairs(embeddings: np.ndarray, subjects: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return up to MAX_REAL_PAIR_COUNT mated pairs among `rows` of `embeddings`, (2, P, D), without duplicates."""
    indices = rows[np.array(list_mated_pairs(subjects[rows]))[:, :MAX_REAL_PAIR_COUNT]]
    pairs = l2_normalize(np.asarray(embeddings[indices], np.float32))
    return pairs[:, np.einsum("ij,ij->i", *pairs) < DUPLICATE_COSINE]


def build_folds(population: Population, seed: int, cutoff: float | None) -> list[Fold]:
    """Split the store by subject into FOLD_COUNT folds. Each needs at least two subjects."""
    store = population.store
    classes = population.classes
    fold_indices, ranks = assign_folds(store.person, classes, FOLD_COUNT, seed), compute_sample_ranks(store.person)

    def build_fold(mask: np.ndarray) -> Fold:
        fitter, rows = (
            NetworkFitter(population, ~mask, cutoff),
            np.random.default_rng(seed).permutation(np.flatnonzero(mask)),
        )
        rows = rows[np.argsort(ranks[rows], kind="stable")[:MAX_NON_MATED_ROW_COUNT]]
        embeddings, subjects = np.asarray(store.embeddings[rows], np.float32), store.person[rows]
        within_scatter = fitter.store_model.within_scatter
        pairs = simulate_mated_pairs(
            embeddings, subjects, classes[rows], population.coordinates, within_scatter, SIMULATED_PAIR_COUNT
        )
        real_rows = np.flatnonzero(mask & (ranks < CALIBRATION_SAMPLE_COUNT))
        real_pairs = sample_real_pairs(store.embeddings, store.person, real_rows)
        return Fold(mask, fitter, np.array(pairs), real_pairs, embeddings, np.less.outer(subjects, subjects))

    return map_threads(build_fold, [fold_indices == index for index in range(FOLD_COUNT)])


def pool_scores(folds: Sequence[Fold], transforms: Sequence[Transform]) -> list[np.ndarray]:
    """Return the results of `Fold.compute_scores` for all `folds` together, each under its own transform."""
    return [np.concatenate(parts) for parts in zip(*map(Fold.compute_scores, folds, transforms), strict=True)]


class CrossValidation:
    """Fits score models on `folds`.

    Attributes:
        baseline: The mean unprotected non-mated cosine, which `convert_to_z` maps to 0.
        unprotected_model: The score model of the unprotected templates.
    """

    def __init__(self, folds: Sequence[Fold]) -> None:
        self.folds = folds
        scores = pool_scores(folds, [l2_normalize] * len(folds))
        self.baseline = float(scores[-1].mean())
        self._simulated, self._real, non_mated = (convert_to_z(each, self.baseline) for each in scores)
        self.unprotected_model = fit_score_model(self._simulated, self._simulated, non_mated)
        self._non_mated = non_mated

    def predict_unprotected_eers(self, mated: MatedScores) -> np.ndarray:
        """Return the unprotected EER for each of the B histograms of `mated`.

        A dominant component makes the non-mated scores bimodal, and their normal model then overstates the EER. The
        EER against their measured distribution is therefore an upper bound on the result.
        """
        fmrs = np.geomspace(0.5, 1e-5, 100)
        rejections = self.unprotected_model.predict_rejection(
            mated.scores[:, None], np.quantile(self._non_mated, 1 - fmrs)
        )
        measured = [np.interp(0, fnmrs - fmrs, fmrs) for fnmrs in mated.probabilities @ rejections]
        return np.minimum(self.unprotected_model.predict_eer(mated), measured)

    def fit_model(self, transforms: Sequence[Transform]) -> ScoreModel:
        """Return the score model of one transform for each fold, with its slope calibrated on the real pairs."""
        simulated, real, non_mated = map(convert_to_z, pool_scores(self.folds, transforms))
        model = fit_score_model(self._simulated, simulated, non_mated)
        expected = (model.slope * self._real).sum()
        measured = (real - model.intercept).sum() / expected if expected > 0 else PRIOR_CALIBRATION
        calibration = np.average([measured, PRIOR_CALIBRATION], weights=[len(real), PRIOR_PAIR_COUNT])
        return replace(model, slope=float(calibration * model.slope))
