"""Demographic differentials of verification error rates."""

import math
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from faceveil.core.errors import FaceveilError
from faceveil.metrics.results import Differentials
from faceveil.metrics.validation import validate_vector

# No subject may contribute more than this share of a group's mated pairs, or twice an equal share if that is larger.
MAX_PAIR_SHARE = 0.02


def compute_differentials(fmrs: ArrayLike, fnmrs: ArrayLike) -> Differentials:
    """Return the FDR, the IR and GARBE (Howard et al. 2022), with both kinds of error weighted equally.

    Args:
        fmrs: Shape (G,). The FMR of each group at one shared threshold.
        fnmrs: Shape (G,). The FNMR of each group at the same threshold.

    Returns:
        `fdr`, `ir` and `garbe`. All are None with fewer than 2 groups, and `ir` is None if a rate is 0.
    """
    fmr_list, fnmr_list = validate_vector(fmrs, "fmrs").tolist(), validate_vector(fnmrs, "fnmrs").tolist()
    if len(fmr_list) != len(fnmr_list) or not all(0 <= rate <= 1 for rate in fmr_list + fnmr_list):
        raise FaceveilError(f"fmrs and fnmrs must each have one fraction per group, not {fmr_list} and {fnmr_list}.")
    if len(fmr_list) < 2:
        return Differentials()
    rate_lists = (fmr_list, fnmr_list)
    has_zero_rate = 0 in fmr_list + fnmr_list
    return Differentials(
        fdr=1 - sum(max(rates) - min(rates) for rates in rate_lists) / 2,
        ir=None if has_zero_rate else math.sqrt(math.prod(max(rates) / min(rates) for rates in rate_lists)),
        garbe=sum(map(_compute_gini_coefficient, rate_lists)) / 2,
    )


def compute_sample_limit(sample_counts: np.ndarray, max_limit: int) -> int:
    """Return the most samples per subject, from 2 to `max_limit`, at which no subject dominates the mated pairs.

    Args:
        sample_counts: The number of samples of each subject.
        max_limit: The largest limit to consider.
    """
    for limit in range(max_limit, 2, -1):
        limited_counts = np.minimum(sample_counts[sample_counts > 1], limit)
        pair_counts = limited_counts * (limited_counts - 1)
        if not len(pair_counts) or pair_counts.max() <= max(MAX_PAIR_SHARE, 2 / len(pair_counts)) * pair_counts.sum():
            return limit
    return 2


def _compute_gini_coefficient(rates: list[float]) -> float:
    if not any(rates):
        return 0
    return sum(abs(first - second) for first, second in combinations(rates, 2)) / (len(rates) - 1) / sum(rates)
