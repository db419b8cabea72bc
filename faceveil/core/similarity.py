"""Tests of whether templates are mated, calibrated on non-mated scores instead of a backbone's threshold."""

import numpy as np

from faceveil.core.arrays import l2_normalize
from faceveil.core.attributes import Attribute

# Enough pairs to distinguish a match rate of 1 % from one of 50 %, in milliseconds.
MAX_PAIR_COUNT = 2000
# A pair matches if its cosine similarity exceeds this quantile of the non-mated scores.
NON_MATED_QUANTILE = 0.99
# About 90 % of mated pairs match, and a few percent of the pairs that share only a camera or a gender.
MIN_MATCH_RATE = 0.5
# Bounds that non-mated scores do not reach: an absolute one, and one in non-mated standard deviations.
MIN_MATED_COSINE, MIN_MATED_Z_SCORE = 0.5, 6
# A store with one template per subject has some twins and duplicate enrolments, but a smaller fraction than this.
MAX_DUPLICATE_FRACTION = 0.1
# The maximum number of rows against which each probe is searched.
MAX_GALLERY_SIZE = 20_000
# The median absolute value of a standard normal variable.
NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745


def has_matching_groups(column: Attribute, vectors: np.ndarray) -> bool:
    """Return whether rows of `vectors` (N, D) that share a value of `column` match like samples of one subject."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(column.known))
    sorted_rows = rows[np.argsort(column.codes[rows], kind="stable")]
    mated_pairs = np.c_[sorted_rows[:-1], sorted_rows[1:]]
    mated_pairs = rng.permutation(mated_pairs[column.codes[mated_pairs[:, 0]] == column.codes[mated_pairs[:, 1]]])[
        :MAX_PAIR_COUNT
    ]
    non_mated_pairs = rng.choice(rows, (MAX_PAIR_COUNT, 2))
    non_mated_pairs = non_mated_pairs[column.codes[non_mated_pairs[:, 0]] != column.codes[non_mated_pairs[:, 1]]]
    if not len(mated_pairs) or not len(non_mated_pairs):
        return False
    mean = vectors[rows[:MAX_PAIR_COUNT]].mean(axis=0)
    mated_scores, non_mated_scores = (
        _center_and_normalize(vectors[pairs], mean).prod(axis=1).sum(axis=1) for pairs in (mated_pairs, non_mated_pairs)
    )
    return bool((mated_scores > np.quantile(non_mated_scores, NON_MATED_QUANTILE)).mean() >= MIN_MATCH_RATE)


def has_repeated_faces(vectors: np.ndarray) -> bool:
    """Return whether so many rows of `vectors` (N, D) match another row that they cannot be distinct subjects."""
    gallery = vectors[:MAX_GALLERY_SIZE]
    gallery = _center_and_normalize(gallery, gallery.mean(axis=0))
    probe_indices = np.random.default_rng(0).permutation(len(gallery))[: MAX_PAIR_COUNT // 10]
    cosines = gallery[probe_indices] @ gallery.T
    cosines[np.arange(len(probe_indices)), probe_indices] = 0
    return bool(
        (cosines.max(axis=1) > get_same_subject_threshold(estimate_non_mated_std(cosines))).mean()
        > MAX_DUPLICATE_FRACTION
    )


def estimate_non_mated_std(cosines: np.ndarray) -> float:
    """Return a robust standard deviation of the `cosines` of centred templates, nearly all of which are non-mated."""
    return float(np.median(np.abs(cosines))) / NORMAL_MEDIAN_ABSOLUTE_DEVIATION


def get_same_subject_threshold(non_mated_std: float) -> float:
    """Return the cosine similarity above which two centred templates are taken to be mated."""
    return max(MIN_MATED_COSINE, MIN_MATED_Z_SCORE * non_mated_std)


def _center_and_normalize(vectors: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return l2_normalize(vectors - mean)
