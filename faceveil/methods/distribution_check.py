"""Testing whether templates come from the same backbone as a head's training templates, or as the rest of their table.

A backbone leaves some axes almost unused for every subject. Templates of another backbone, protected templates and
misread bytes have a random vector's share of their energy in these weak axes. Another population of faces does not.

For a fixed vector and a uniformly random subspace of k among D dimensions, that share has the distribution
Beta(k/2, (D - k)/2). This holds exactly for a random key, and it models the unrelated axes of another backbone.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from faceveil.attacks.features import compute_principal_axes
from faceveil.core.arrays import compute_sample_ranks, iterate_blocks, l2_normalize
from faceveil.core.sampling import sample_templates
from faceveil.core.templates import Templates
from faceveil.methods.record import DistributionSummary
from faceveil.methods.training_hashes import decode_array, encode_array

# The per-row error probabilities under the model: of refusing a valid row, and of accepting a foreign one.
FALSE_REFUSAL_PROBABILITY, MISS_PROBABILITY = 1e-9, 1e-6
# Quantisation noise is isotropic, and may make up this share of a stored template's energy. For int8 it is 0.0002.
MAX_ROUNDING_SHARE = 0.04
BISECTION_STEP_COUNT = 50


@dataclass(frozen=True)
class SubspaceCheck:
    """Valid rows, normalised and centred on `centre` (D), have at most `max_share` in the orthonormal `axes` (k×D)."""

    centre: np.ndarray
    axes: np.ndarray
    max_share: float

    @property
    def detects_single_rows(self) -> bool:
        """True if one foreign row is accepted with a probability below 1 %."""
        return self.max_share <= compute_random_share_bounds(len(self.axes), self.axes.shape[1], 0.01)[0]

    def compute_shares(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the share in `axes` of each row of `embeddings` (N×D), without copying the rows."""
        projection = np.vstack([self.centre, self.axes]).astype(np.float32).T
        offset, shares = projection[:, 0] @ projection, np.empty(len(embeddings), np.float32)
        for block in iterate_blocks(embeddings):
            rows = embeddings[block].astype(np.float32, copy=False)
            norms = np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(1e-30)
            centred = rows @ projection / norms[:, None] - offset
            squared_distances = (1 - 2 * centred[:, 0] - offset[0]).clip(1e-6)
            shares[block] = np.einsum("ij,ij->i", centred[:, 1:], centred[:, 1:]) / squared_distances
        return shares

    def find_invalid_rows(self, embeddings: np.ndarray) -> np.ndarray:
        """Return a boolean mask (N) of the rows of `embeddings` (N×D) whose share exceeds `max_share`."""
        return self.compute_shares(embeddings) > self.max_share


def compute_random_share_bounds(axis_count: float, dimension: float, probability: float) -> tuple[float, float]:
    """Return the lower and upper bound that a random share passes with at most `probability` each.

    These are the Chernoff bounds of Beta(k/2, (D - k)/2), for k = `axis_count` and D = `dimension`. With p = k/D, the
    tail beyond t has at most the probability exp(-D/2 · KL(p ‖ t)). They need no scipy, which is slow to import.
    """
    mean, max_divergence = axis_count / dimension, -2 * math.log(probability) / dimension

    def bisect_towards(outer: float) -> float:
        inner = mean
        for _ in range(BISECTION_STEP_COUNT):
            share = (inner + outer) / 2
            divergence = mean * math.log(mean / share) + (1 - mean) * math.log((1 - mean) / (1 - share))
            inner, outer = (share, outer) if divergence < max_divergence else (inner, share)
        return outer

    return bisect_towards(1e-12), bisect_towards(1 - 1e-12)


def compute_min_limit(axis_count: int, dimension: int) -> float:
    """Return the lowest useful `max_share`: foreign rows exceed it anyway, and rounding alone does not."""
    foreign_share = compute_random_share_bounds(axis_count, dimension, MISS_PROBABILITY)[0]
    return max(foreign_share, MAX_ROUNDING_SHARE * axis_count / dimension)


MAX_SUMMARY_ROW_COUNT, MAX_MEDIAN_ROW_COUNT, MAX_CLUSTERED_ROW_COUNT = 4096, 512, 2048
# A summary uses this many samples a subject at most, and holds out one of this many folds of the subjects.
MAX_SAMPLE_COUNT, FOLD_COUNT = 4, 4
# Enough to estimate one template's share of them to within about a quarter.
WEAK_AXIS_COUNT = 32
# Another population or image quality may multiply the median weak share by this factor.
POPULATION_FACTOR = 2.5
# The rows of a table are correlated within a subject: this many count as one independent observation.
ROWS_PER_OBSERVATION = 4
# Bytes read as unsigned have a cosine similarity of almost 1 to the vector of ones. No population moves it this far.
MAX_LEVEL_SHIFT = 0.5
# Without subject labels, centred rows above this cosine similarity are treated as samples of one subject.
MATED_COSINE = 0.5
# With fewer subjects, the held-out fold gives no reliable median.
MIN_SUBJECT_COUNT = 64
# Squared cosine similarities are clipped at this multiple of their mean, so that mated pairs do not dominate.
MAX_RELATIVE_AFFINITY = 10
POWER_ITERATION_COUNT = 30
# This share of the rows, those with the highest mean affinity, holds none of a small foreign minority.
CORE_SHARE = 0.8
FOREIGN_SUBSPACE_MESSAGE = (
    "they use other directions, as templates do that are protected already or come from another backbone"
)


def summarize_distribution(templates: Templates) -> DistributionSummary:
    """Return the mean, the weak axes and the median weak share of `templates`."""
    sample = sample_templates(templates.select_first_samples(MAX_SAMPLE_COUNT), MAX_SUMMARY_ROW_COUNT)
    return _summarize_normalized(l2_normalize(sample.embeddings), sample.person % FOLD_COUNT == 0)


def _summarize_normalized(normalized: np.ndarray, held_out: np.ndarray) -> DistributionSummary:
    """Summarize the `normalized` templates (N×D).

    In-sample variance underestimates the weakest axes, so their share is measured on the `held_out` rows.
    """
    dimension = normalized.shape[1]
    centre, weak_axis_count = normalized.mean(axis=0), max(1, min(WEAK_AXIS_COUNT, dimension // 4))
    strong_axes = compute_principal_axes(normalized[~held_out] - centre)[1][:, : dimension - weak_axis_count]
    random_vectors = np.random.default_rng(0).standard_normal((dimension, weak_axis_count))
    weak_axes = np.linalg.qr(random_vectors - strong_axes @ (strong_axes.T @ random_vectors))[0]
    axes = np.vstack([centre, weak_axes.T]).astype("<f2")
    shares = SubspaceCheck(axes[0], axes[1:], 1).compute_shares(normalized[held_out])
    return DistributionSummary(
        axes=encode_array(axes), weak_share=float(np.median(shares)), level=_compute_level(normalized)
    )


def build_row_check(summary: DistributionSummary, dimension: int, observation_count: float = 1) -> SubspaceCheck:
    """Return the check that one row passes, or the median of `observation_count` independent rows.

    The odds of a valid row's weak share are modelled as those of a random share, scaled to POPULATION_FACTOR times
    the summary's median. The model has half the nominal degrees of freedom, since the axes' variances are unequal.
    """
    axes = decode_array(summary.axes, "<f2").reshape(-1, dimension).astype(np.float32)
    axis_count = len(axes) - 1
    weak_degrees = max(1, observation_count * axis_count / 2)
    all_degrees = weak_degrees * dimension / axis_count
    upper_share = compute_random_share_bounds(weak_degrees, all_degrees, FALSE_REFUSAL_PROBABILITY)[1]
    median_share = (weak_degrees - 2 / 3) / (all_degrees - 4 / 3)
    odds = (
        POPULATION_FACTOR * _compute_odds(summary.weak_share) * _compute_odds(upper_share) / _compute_odds(median_share)
    )
    return SubspaceCheck(axes[0], axes[1:], max(odds / (1 + odds), compute_min_limit(axis_count, dimension)))


def describe_distribution_shift(summary: DistributionSummary, embeddings: np.ndarray) -> str | None:
    """Describe how `embeddings` (N×D) as a whole differ from the summarised templates, or return None.

    This test of the median also works with a summary of too few templates to detect single rows.
    """
    normalized, dimension = (
        l2_normalize(embeddings[:: 1 + len(embeddings) // MAX_MEDIAN_ROW_COUNT]),
        embeddings.shape[1],
    )
    if not len(normalized):
        return None
    observation_count = max(1, len(normalized) / ROWS_PER_OBSERVATION)
    chance_shift = math.sqrt(-2 * math.log(FALSE_REFUSAL_PROBABILITY) / (observation_count * dimension))
    if abs(_compute_level(normalized) - summary.level) > max(MAX_LEVEL_SHIFT, chance_shift):
        return "their values are offset, as when signed bytes are read as unsigned"
    check = build_row_check(summary, dimension, observation_count)
    midpoint = (summary.weak_share + len(check.axes) / dimension) / 2
    if np.median(check.compute_shares(normalized)) > max(check.max_share, midpoint):
        return FOREIGN_SUBSPACE_MESSAGE
    return None


def find_foreign_rows(embeddings: np.ndarray) -> np.ndarray:
    """Find the minority of a table's rows that come from another backbone, or another key, than the rest.

    Clustering proposes subsets that may be homogeneous. A row is foreign only if the row check of such a subset
    separates it from the majority, so a table that is too small to show its backbone's weak axes has no foreign row.

    Args:
        embeddings: N×D templates, with no labels.

    Returns:
        A boolean mask of N values, of which at most half are True.
    """
    foreign, dimension = np.zeros(len(embeddings), bool), embeddings.shape[1]
    if len(embeddings) < MIN_SUBJECT_COUNT:
        return foreign
    indices = np.random.default_rng(0).choice(len(foreign), min(len(foreign), MAX_CLUSTERED_ROW_COUNT), replace=False)
    sample = l2_normalize(embeddings[indices].astype(np.float32))
    centred = l2_normalize(sample - sample.mean(axis=0))
    representatives, subjects = np.unique(_assign_subjects(centred @ centred.T), return_inverse=True)
    if len(representatives) < MIN_SUBJECT_COUNT:
        return foreign
    usable = compute_sample_ranks(subjects) < MAX_SAMPLE_COUNT

    def find_rows_failing_check(subset: np.ndarray, fold: int) -> np.ndarray:
        """Return the mask of all rows that fail the check of the sampled rows in `subset`."""
        subset = subset & usable
        held_out = subjects[subset] % FOLD_COUNT == fold
        if len(np.unique(subjects[subset])) < MIN_SUBJECT_COUNT or held_out.all() or not held_out.any():
            return foreign
        check = build_row_check(_summarize_normalized(sample[subset], held_out), dimension)
        return check.find_invalid_rows(embeddings) if check.detects_single_rows else foreign

    for subset in _propose_subsets(centred, representatives):
        if (invalid := find_rows_failing_check(subset[subjects], 0)).any():
            # A foreign row that the axes were fitted on passes their check, so each fold is held out once.
            for fold in range(1, FOLD_COUNT):
                invalid = invalid | find_rows_failing_check(~invalid[indices], fold)
            return invalid if invalid.mean() <= 0.5 else ~invalid
    return foreign


def _assign_subjects(cosines: np.ndarray) -> np.ndarray:
    """Return for each row the index of the first representative row that it matches, by leader clustering."""
    subjects = np.full(len(cosines), -1)
    for index in range(len(cosines)):
        if subjects[index] < 0:
            subjects[(subjects < 0) & (cosines[index] > MATED_COSINE)] = index
            subjects[index] = index
    return subjects


def _propose_subsets(centred: np.ndarray, representatives: np.ndarray) -> list[np.ndarray]:
    """Return masks of the `representatives`, the indices of one row a subject, that may share a backbone.

    The expected squared cosine similarity is tr(Σ₁Σ₂), which is higher within a backbone than between two. A small
    minority has a low mean of it, and a large one is split off by the leading eigenvector.
    """
    # Subpopulations differ along the strongest axes. Shrinking those to the mean variance keeps them from deciding.
    variances, axes = compute_principal_axes(centred)
    scales = np.maximum(variances, variances.mean()) ** -0.5
    flattened = l2_normalize(centred[representatives] @ axes * scales)
    affinity = np.square(flattened @ flattened.T)
    np.fill_diagonal(affinity, 0)
    np.minimum(affinity, MAX_RELATIVE_AFFINITY * affinity.mean(), out=affinity)
    np.fill_diagonal(affinity, mean_affinity := affinity.mean(axis=1))
    component = np.random.default_rng(0).standard_normal(len(affinity), np.float32)
    for _ in range(POWER_ITERATION_COUNT):
        component = affinity @ component
        component = l2_normalize(component - component.mean())
    # Otsu's threshold: the split of the sorted values with the highest variance between its two parts.
    values, counts = np.sort(component), np.arange(1, len(component))
    threshold = values[np.argmax(values.cumsum()[:-1] ** 2 / (counts * counts[::-1]))]
    return [mean_affinity >= np.quantile(mean_affinity, 1 - CORE_SHARE), component <= threshold, component > threshold]


def _compute_odds(share: float) -> float:
    return share / max(1 - share, 1e-12)


def _compute_level(normalized: np.ndarray) -> float:
    """Return the mean cosine similarity of the `normalized` rows to the vector of ones."""
    return float(normalized.mean() * np.sqrt(normalized.shape[1]))


if TYPE_CHECKING:
    from faceveil.methods.head import Head

# The output of these methods keeps the weak axes of the backbone, since they move a template only within the others.
WEAK_AXIS_PRESERVING_METHODS = ("leace",)
# This many axes of a key's null space reach MISS_PROBABILITY, at a fraction of the cost of projecting on the key.
NULL_AXIS_COUNT = 16


def find_invalid_input_rows(head: "Head", embeddings: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `embeddings` (N×D) that come from another backbone, or are protected already."""
    if (check := head.input_check) is None:
        return np.zeros(len(embeddings), bool)
    is_invalid = check.find_invalid_rows(embeddings)
    if check.detects_single_rows:
        return is_invalid
    if head.record.key and head.output_width == head.width and len(head.key) < head.width:
        chance_share = compute_random_share_bounds(len(head.key), head.output_width, FALSE_REFUSAL_PROBABILITY)[1]
        in_key_subspace = SubspaceCheck(np.zeros(head.width), head.key, max(chance_share, 1 - MAX_ROUNDING_SHARE))
        is_invalid |= in_key_subspace.find_invalid_rows(embeddings)
    # Too few training subjects do not show the backbone's weak axes, but a larger table does.
    if not is_invalid.any() and sum(head.record.people.values()) < head.width:
        return find_foreign_rows(embeddings)
    return is_invalid


def build_key_check(head: "Head") -> SubspaceCheck | None:
    """Return the check that only rows protected by `head` under its key pass, or None if there is no such check."""
    if not head.can_be_keyed:
        return None
    key, dimension = head.key, head.output_width
    if axis_count := min(NULL_AXIS_COUNT, dimension - len(key)):
        random_vectors = np.random.default_rng(0).standard_normal((dimension, axis_count))
        null_axes = np.linalg.qr(random_vectors - key.T @ (key @ random_vectors))[0].T
        check = SubspaceCheck(np.zeros(dimension), null_axes, compute_min_limit(axis_count, dimension))
    elif head.record.key and head.record.method in WEAK_AXIS_PRESERVING_METHODS and (input_check := head.input_check):
        check = SubspaceCheck(input_check.centre @ key, input_check.axes @ key, input_check.max_share)
    else:
        return None
    return check if check.detects_single_rows else None


def find_invalid_output_rows(head: "Head", embeddings: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `embeddings` (N×E) that `head` did not protect under its key.

    Without a `key_check`, only unprotected rows are found: they avoid the weak axes, which a random key does not.
    """
    if head.key_check:
        return head.key_check.find_invalid_rows(embeddings)
    if not (head.record.key and head.output_width == head.width and (input_check := head.input_check)):
        return np.zeros(len(embeddings), bool)
    uncentred = SubspaceCheck(np.zeros(head.width), input_check.axes, input_check.max_share)
    min_keyed_share = compute_random_share_bounds(len(input_check.axes), head.width, FALSE_REFUSAL_PROBABILITY)[0]
    return uncentred.compute_shares(embeddings) < min_keyed_share
