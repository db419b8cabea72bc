"""Seeded sampling of Albiero et al.'s training subsets."""

import heapq
import math

import numpy as np

from faceveil.core.arrays import compute_sample_ranks
from faceveil.core.errors import FaceveilError
from faceveil.io.genders import FEMALE, GENDERS, MALE

FULL, BALANCED, CONTROL = "Full", "Balanced", "Small"
MALE_FRACTIONS = {"F100": 0, "M25F75": 0.25, "M50F50": 0.5, "M75F25": 0.75, "M100": 1}
MIN_SUBSET_SUBJECT_COUNT = 8


def sample_subsets(
    subject: np.ndarray, gender: np.ndarray, seed: int, control: dict[str, int] | None = None
) -> dict[str, np.ndarray]:
    """Return the sample indices of each subset, by name.

    Args:
        subject: Each sample's subject index.
        gender: Each subject's gender.
        seed: The random seed.
        control: A smaller dataset's subject count by gender. If given, a subset "Small" of that size is added.

    Raises:
        FaceveilError: If a gender has fewer than MIN_SUBSET_SUBJECT_COUNT subjects.
    """
    sample_counts, rng = np.bincount(subject, minlength=len(gender)), np.random.default_rng(seed)
    subjects_by_gender = {name: np.flatnonzero((gender == name) & (sample_counts > 0)) for name in GENDERS}
    if (subject_count := min(map(len, subjects_by_gender.values()))) < MIN_SUBSET_SUBJECT_COUNT:
        raise FaceveilError(
            f"The subsets need {MIN_SUBSET_SUBJECT_COUNT} subjects of each gender, and there are "
            f"{len(subjects_by_gender[FEMALE]):,} women and {len(subjects_by_gender[MALE]):,} men."
        )
    sample_count = min(
        int(np.sort(sample_counts[subjects])[-subject_count:].sum()) for subjects in subjects_by_gender.values()
    )

    def sample_by_quotas(quotas: dict[str, tuple[int, int]]) -> np.ndarray:
        parts = [
            _sample_rows(subject, sample_counts, subjects_by_gender[name], *quota, rng)
            for name, quota in quotas.items()
        ]
        return np.sort(np.concatenate(parts))

    subsets = {
        FULL: np.arange(len(subject)),
        BALANCED: sample_by_quotas(dict.fromkeys(GENDERS, (subject_count, sample_count))),
    }
    subsets |= {
        name: sample_by_quotas(_compute_quotas(male_fraction, subject_count, sample_count))
        for name, male_fraction in MALE_FRACTIONS.items()
    }
    if control:
        control_subjects = [rng.permutation(subjects_by_gender[name])[: control[name]] for name in GENDERS]
        subsets[CONTROL] = np.flatnonzero(np.isin(subject, np.concatenate(control_subjects)))
    return subsets


def _compute_quotas(male_fraction: float, subject_count: int, sample_count: int) -> dict[str, tuple[int, int]]:
    """Return each gender's subject and sample counts. As in the paper, the minority's subject count is rounded up."""
    minority, majority = (MALE, FEMALE) if male_fraction <= 0.5 else (FEMALE, MALE)
    minority_count = math.ceil(subject_count * min(male_fraction, 1 - male_fraction))
    majority_count = minority_count if male_fraction == 0.5 else subject_count - minority_count
    majority_sample_count = sample_count * majority_count // (minority_count + majority_count)
    return {
        minority: (minority_count, sample_count - majority_sample_count),
        majority: (majority_count, majority_sample_count),
    }


def _sample_rows(
    subject: np.ndarray,
    sample_counts: np.ndarray,
    candidates: np.ndarray,
    subject_count: int,
    sample_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return `sample_count` sample indices from exactly `subject_count` of the `candidates`."""
    order = [(int(sample_counts[candidate]), candidate) for candidate in rng.permutation(candidates).tolist()]
    selected = sorted(order[:subject_count])
    available_count = sum(count for count, _ in selected)
    # While there are too few samples, the next candidate in the random order replaces the subject with the fewest.
    for replacement in order[subject_count:]:
        if available_count >= sample_count:
            break
        available_count += replacement[0] - heapq.heappushpop(selected, replacement)[0]
    rows = rng.permutation(np.flatnonzero(np.isin(subject, [candidate for _, candidate in selected])))
    # Every subject's first sample precedes all further samples, so that truncation keeps every subject.
    return rows[np.argsort(compute_sample_ranks(subject[rows]) > 0, kind="stable")[: max(sample_count, subject_count)]]
