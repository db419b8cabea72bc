"""A smooth model of comparison scores. All scores are in Fisher's z = atanh(cosine), where they are about normal."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from faceveil.methods.veil.subjects import list_mated_pairs

# Distributions of mated scores are histograms on this grid. Higher scores are never rejected, and share its last bin.
SCORE_GRID = np.linspace(-0.2, 2.0, 111)
# The unprotected mated scores of LFW's train half, for stores with no mated pair.
NOMINAL_MEAN, NOMINAL_STD = 0.72, 0.2
# The measured histogram and its normal fit count equally at this many subjects with two samples.
NORMAL_FIT_SUBJECT_COUNT = 200
# With fewer subjects that have two samples, the mated scores are not used.
MIN_MATED_SUBJECT_COUNT = 10
RESAMPLE_COUNT = 200
# Two samples above this cosine are one photo, and no mated pair.
DUPLICATE_COSINE = 0.999
# The correlation between the scores of one probe against two enrolment samples of its subject (LFW's train half).
SHARED_VARIANCE = 0.55


def convert_to_z(cosines: np.ndarray | float, baseline: float = 0) -> np.ndarray:
    """Return Fisher's z of `cosines`, after mapping `baseline`, the mean non-mated cosine, to 0."""
    return np.arctanh(np.clip((np.asarray(cosines) - baseline) / (1 - baseline), -0.9999, 0.9999))


@dataclass(frozen=True)
class MatedScores:
    """The distribution of unprotected mated scores.

    Attributes:
        scores: (G,) z values.
        probabilities: (B, G). The first row is the estimate, and any further rows are bootstrap resamples of subjects.
        subject_count: The number of subjects with a mated pair.
    """

    scores: np.ndarray
    probabilities: np.ndarray
    subject_count: int = 0

    def average_references(self, sample_count: int) -> "MatedScores":
        """Return the distribution for references that are the normalised mean of `sample_count` samples."""
        cosines = np.tanh(self.scores)
        mean = max(0, self.probabilities[0] @ cosines)
        spread = np.sqrt(SHARED_VARIANCE + (1 - SHARED_VARIANCE) / sample_count)
        gain = np.sqrt(sample_count / (1 + (sample_count - 1) * mean))
        return replace(self, scores=convert_to_z(gain * (mean + spread * (cosines - mean))))


def compute_normal_histograms(means: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """Return normal probabilities on SCORE_GRID, (B, G), for `means` and `stds`, (B,)."""
    edges = np.r_[-np.inf, (SCORE_GRID[1:] + SCORE_GRID[:-1]) / 2, np.inf]
    return np.diff(ndtr((edges - means[:, None]) / stds[:, None]))


def get_nominal_mated_scores() -> MatedScores:
    """Return the distribution that is assumed when there is no mated pair."""
    return MatedScores(SCORE_GRID, compute_normal_histograms(np.array([NOMINAL_MEAN]), np.array([NOMINAL_STD])))


def estimate_mated_scores(unit: np.ndarray, subjects: np.ndarray, baseline: float) -> MatedScores | None:
    """Return the distribution among unit-length templates, (N, D), or None if too few subjects have two samples."""
    first, second = list_mated_pairs(subjects)
    blocks = np.array_split(np.arange(len(first)), 1 + len(first) // 8192)
    cosines = np.concatenate([np.einsum("ij,ij->i", unit[first[each]], unit[second[each]]) for each in blocks])
    is_distinct = cosines < DUPLICATE_COSINE
    mated_subjects, owners = np.unique(subjects[first[is_distinct]], return_inverse=True)
    if len(mated_subjects) < MIN_MATED_SUBJECT_COUNT:
        return None
    bins = np.digitize(convert_to_z(cosines[is_distinct], baseline), (SCORE_GRID[1:] + SCORE_GRID[:-1]) / 2)
    counts = np.zeros((len(mated_subjects), len(SCORE_GRID)))
    np.add.at(counts, (owners, bins), 1)
    subject_weights = np.random.default_rng(0).exponential(size=(1 + RESAMPLE_COUNT, len(counts)))
    subject_weights[0] = 1
    histograms = subject_weights @ counts
    histograms /= histograms.sum(axis=1, keepdims=True)
    means = histograms @ SCORE_GRID
    normal = compute_normal_histograms(means, np.sqrt((histograms @ SCORE_GRID**2 - means**2).clip(1e-4)))
    share = len(counts) / (len(counts) + NORMAL_FIT_SUBJECT_COUNT)
    return MatedScores(SCORE_GRID, share * histograms + (1 - share) * normal, len(counts))


@dataclass(frozen=True)
class ScoreModel:
    """Protected z = intercept + slope * unprotected z + normal noise for a mated pair, and is normal otherwise."""

    intercept: float
    slope: float
    noise_std: float
    non_mated_mean: float
    non_mated_std: float

    def predict_rejection(self, unprotected: np.ndarray, threshold: np.ndarray | float) -> np.ndarray:
        """Return the probability that a mated pair scores below `threshold`. Both arguments are z, and broadcast."""
        return ndtr((threshold - self.intercept - self.slope * unprotected) / self.noise_std)

    def predict_fnmr(self, mated: MatedScores, fmr: float) -> np.ndarray:
        """Return the FNMR at `fmr` for each of the B histograms of `mated`."""
        threshold = self.non_mated_mean - self.non_mated_std * ndtri(fmr)
        return mated.probabilities @ self.predict_rejection(mated.scores, threshold)

    def predict_eer(self, mated: MatedScores) -> np.ndarray:
        """Return the EER for each of the B histograms of `mated`."""
        deviations = np.linspace(0, 6, 121)
        thresholds = self.non_mated_mean + self.non_mated_std * deviations
        fnmrs = mated.probabilities @ self.predict_rejection(mated.scores[:, None], thresholds)
        return ndtr(-np.array([np.interp(0, fnmr - ndtr(-deviations), deviations) for fnmr in fnmrs]))


def fit_score_model(unprotected: np.ndarray, protected: np.ndarray, non_mated: np.ndarray) -> ScoreModel:
    """Regress mated pairs' `protected` z on their `unprotected` z, both (N,). `non_mated` are protected z values."""
    slope, intercept = np.polyfit(unprotected, protected, 1)
    # The floor, half of SCORE_GRID's spacing, keeps the rates of an unprotected comparator smooth.
    noise_std = max(0.01, float(np.std(protected - intercept - slope * unprotected)))
    return ScoreModel(float(intercept), float(slope), noise_std, float(non_mated.mean()), float(non_mated.std()))
