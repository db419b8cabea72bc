"""Checks of the inputs against their templates: a plausible EER, duplicates, and overlap with auxiliary data."""

from dataclasses import replace

import numpy as np

from faceveil.core.arrays import compute_sample_ranks, iterate_blocks, l2_normalize
from faceveil.core.errors import FaceveilError, log
from faceveil.core.records import Provenance, is_same_backbone
from faceveil.core.sampling import sample_templates
from faceveil.core.similarity import estimate_non_mated_std, get_same_subject_threshold
from faceveil.core.templates import Templates
from faceveil.datasets.index import find_shared_identities
from faceveil.methods import get_comparator
from faceveil.methods.distribution_check import describe_distribution_shift, summarize_distribution
from faceveil.metrics.scores import compare_all_pairs
from faceveil.metrics.verification import compute_eer_and_threshold

# No working backbone comes near this EER, and rows that are misaligned with their identities give 50 %.
MAX_VALID_EER = 0.2
MIN_EER_PAIR_COUNT, EER_SUBJECT_COUNT, EER_SAMPLES_PER_SUBJECT = 20, 300, 4
# Re-encoding a photo or rounding its template keeps the cosine similarity above this. Video frames stay below it.
MIN_DUPLICATE_SIMILARITY = 0.99
# A row is compared with this many earlier rows of its subject, and keeps this many matches among other subjects.
MAX_NEIGHBOUR_COUNT = 30
# In low dimensions, a threshold of six standard deviations can exceed any score. No non-mated pair reaches this one.
MAX_SAME_SUBJECT_THRESHOLD = 0.9
# If a larger share of identities match another identity, the identities are not subjects. Pairs above the lenient
# threshold, in standard deviations of the non-mated scores, are then merged too.
MAX_DUPLICATE_SUBJECT_SHARE, LENIENT_THRESHOLD_STDS = 0.1, 4.5
# Limits a merged group, so that a chain of look-alikes cannot merge a population into one subject.
MAX_GROUP_SHARE = 0.05
BLOCK_SCORE_COUNT = 1 << 24


def find_invalid_eer(templates: Templates) -> float | None:
    """Return the EER of a subset if it exceeds `MAX_VALID_EER`. Return None otherwise, or with too few pairs."""
    subject_indices = templates.person
    has_mated_pair = np.bincount(subject_indices) > 1
    step = 1 + has_mated_pair.sum() // EER_SUBJECT_COUNT
    is_selected = has_mated_pair & (has_mated_pair.cumsum() % step == 0)
    subset = templates.select(
        is_selected[subject_indices] & (compute_sample_ranks(subject_indices) < EER_SAMPLES_PER_SUBJECT)
    )
    scores = compare_all_pairs(subset.embeddings, subset.person, get_comparator(templates.record)).scores
    if min(len(scores.genuine), len(scores.impostor)) < MIN_EER_PAIR_COUNT:
        return None
    return eer if (eer := compute_eer_and_threshold(scores)[0]) > MAX_VALID_EER else None


def require_valid_eer(templates: Templates) -> None:
    """Raise FaceveilError if the EER of `templates` exceeds `MAX_VALID_EER`."""
    if eer := find_invalid_eer(templates):
        raise FaceveilError(
            f"The templates do not match their identities: the EER is {eer:.0%}, and the limit is {MAX_VALID_EER:.0%}. "
            "Check that the rows and the labels are in the same order, that --person-column names the subject, and "
            "that the backbone's preprocessing is correct."
        )


def warn_if_invalid_eer(templates: Templates) -> None:
    """Log a warning if the EER exceeds `MAX_VALID_EER`, which is the only symptom of incorrect preprocessing."""
    if eer := find_invalid_eer(templates):
        log.warning(
            f"WARNING: mated and non-mated scores barely separate (EER {eer:.0%}), so these templates are unusable for "
            "recognition. Check the backbone's --channels, --mean, --deviation and --crop, and the identity labels."
        )


def find_duplicate_samples(embeddings: np.ndarray, subject_indices: np.ndarray) -> np.ndarray:
    """Return a mask, of shape (N,), of the rows of `embeddings` (N, D) that duplicate an earlier row of the subject."""
    order, centre = np.argsort(subject_indices, kind="stable"), _estimate_centre(embeddings)
    is_duplicate = np.zeros(len(subject_indices), bool)
    for block in iterate_blocks(embeddings):
        rows = order[max(0, block.start - MAX_NEIGHBOUR_COUNT) : block.stop]
        vectors = _centre_and_normalize(embeddings[rows], centre)
        for offset in range(1, MAX_NEIGHBOUR_COUNT + 1):
            later = offset + np.flatnonzero(subject_indices[rows[offset:]] == subject_indices[rows[:-offset]])
            if not len(later):
                break
            similarities = np.einsum("ij,ij->i", vectors[later], vectors[later - offset])
            is_duplicate[rows[later]] |= similarities > MIN_DUPLICATE_SIMILARITY
    return is_duplicate


def merge_duplicate_subjects(embeddings: np.ndarray, subject_indices: np.ndarray) -> tuple[np.ndarray, bool]:
    """Merge the identities whose first samples show the same face.

    Args:
        embeddings: Shape (N, D).
        subject_indices: Shape (N,). The identity of each row.

    Returns:
        Each row's subject index after merging, and whether duplicates exceed `MAX_DUPLICATE_SUBJECT_SHARE`.
    """
    _, first_rows, subject_indices = np.unique(subject_indices, return_index=True, return_inverse=True)
    vectors = _centre_and_normalize(embeddings[first_rows], _estimate_centre(embeddings))
    strict_threshold, lenient_threshold = _compute_match_thresholds(vectors)
    pairs, similarities = _find_similar_pairs(vectors, vectors, lenient_threshold)
    is_lenient_match = pairs[:, 0] < pairs[:, 1]
    is_strict_match = is_lenient_match & (similarities > strict_threshold)
    is_widespread = len(np.unique(pairs[is_strict_match])) > MAX_DUPLICATE_SUBJECT_SHARE * len(vectors)
    is_match = is_lenient_match if is_widespread else is_strict_match
    groups, group_sizes = np.arange(len(vectors)), np.ones(len(vectors), int)
    for first_subject, second_subject in pairs[is_match][np.argsort(-similarities[is_match], kind="stable")].tolist():
        first_group, second_group = groups[first_subject], groups[second_subject]
        merged_size = group_sizes[first_group] + group_sizes[second_group]
        if first_group != second_group and merged_size <= max(10, MAX_GROUP_SHARE * len(vectors)):
            groups[groups == second_group], group_sizes[first_group] = first_group, merged_size
    return np.unique(groups, return_inverse=True)[1][subject_indices], bool(is_widespread)


def find_overlapping_subjects(embeddings: np.ndarray, subject_indices: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """Return a mask, of shape (N,), of the rows of each subject whose first sample matches a row of `gallery`.

    Args:
        embeddings: Shape (N, D).
        subject_indices: Shape (N,). The subject of each row.
        gallery: Shape (M, D). Embeddings of another dataset from the same backbone.
    """
    first_rows, centre = np.unique(subject_indices, return_index=True)[1], _estimate_centre(gallery)
    probes, gallery = _centre_and_normalize(embeddings[first_rows], centre), _centre_and_normalize(gallery, centre)
    pairs, _ = _find_similar_pairs(probes, gallery, _compute_match_thresholds(gallery)[0])
    return np.isin(subject_indices, subject_indices[first_rows[pairs[:, 0]]])


def _estimate_centre(embeddings: np.ndarray) -> np.ndarray:
    return l2_normalize(embeddings[:: 1 + len(embeddings) // 2048]).mean(axis=0)


def _centre_and_normalize(embeddings: np.ndarray, centre: np.ndarray) -> np.ndarray:
    return l2_normalize(l2_normalize(embeddings) - centre)


def _compute_match_thresholds(vectors: np.ndarray) -> tuple[float, float]:
    """Return the strict and the lenient cosine similarity above which two unit vectors are of the same subject."""
    subset = vectors[:: 1 + len(vectors) // 512]
    std = estimate_non_mated_std(subset @ subset.T)
    strict_threshold = min(get_same_subject_threshold(std), MAX_SAME_SUBJECT_THRESHOLD)
    return strict_threshold, min(strict_threshold, LENIENT_THRESHOLD_STDS * std)


def _find_similar_pairs(probes: np.ndarray, gallery: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs above `threshold` and their similarities, at most `MAX_NEIGHBOUR_COUNT` per probe."""
    pairs, similarities = [np.empty((0, 2), int)], [np.empty(0)]
    block_size = max(1, BLOCK_SCORE_COUNT // len(gallery))
    for start in range(0, len(probes), block_size):
        scores = probes[start : start + block_size] @ gallery.T
        rows, columns = np.nonzero(scores > threshold)
        is_kept = compute_sample_ranks(rows) < MAX_NEIGHBOUR_COUNT
        pairs.append(np.column_stack([rows + start, columns])[is_kept])
        similarities.append(scores[rows, columns][is_kept])
    return np.concatenate(pairs), np.concatenate(similarities)


MAX_GALLERY_SIZE = 10_000
# With fewer rows, the store's covariance is estimated too poorly to test another dataset against it.
MIN_ROWS_PER_DIMENSION = 1.5


def remove_overlapping_subjects(
    auxiliary_data: Templates, store: Templates, description: str, by_name: bool = True
) -> Templates:
    """Return `auxiliary_data` without the subjects of `store`, and with the provenance of `store`.

    Args:
        auxiliary_data: Other subjects' templates, for an attacker or a head to train on.
        store: The audited or fitted templates.
        description: Names `auxiliary_data` at the start of a message.
        by_name: Whether equal identities count as the same subject. Matching faces always do.

    Raises:
        FaceveilError: If the backbone or the protection differs, or if every subject is in `store`.
    """
    is_shared = find_shared_subjects(auxiliary_data, store, description, by_name)
    return replace(auxiliary_data.select(~is_shared), record=store.record)


def find_shared_subjects(
    auxiliary_data: Templates, store: Templates, description: str, by_name: bool = True
) -> np.ndarray:
    """Return the mask of the rows that `remove_overlapping_subjects` removes, with the same arguments and errors."""
    _check_compatibility(auxiliary_data, store, description)
    identities = auxiliary_data.column("identity")
    # Serial numbers do not identify a subject across files.
    is_shared = find_shared_identities(identities, store.column("identity")) & ~np.char.isdecimal(identities) & by_name
    gallery = sample_templates(store.select_first_samples(1), MAX_GALLERY_SIZE).embeddings
    is_shared |= find_overlapping_subjects(auxiliary_data.embeddings, auxiliary_data.person, gallery)
    if is_shared.all():
        raise FaceveilError(f"{description} must contain other subjects, but all its subjects are among the templates.")
    if is_shared.any():
        shared_count = len(np.unique(identities[is_shared]))
        log.warning(f"{description}: {shared_count:,} subjects are among the templates too, and are excluded from it.")
    return is_shared


def _check_compatibility(auxiliary_data: Templates, store: Templates, description: str) -> None:
    """Raise FaceveilError unless the records, or else the distributions, show the same backbone and protection."""
    auxiliary_record, expected, actual = (
        auxiliary_data.record,
        store.record.protection,
        auxiliary_data.record.protection,
    )
    if auxiliary_data.width != store.width or not is_same_backbone(auxiliary_record.backbone, store.record.backbone):
        raise FaceveilError(f"{description} must have the same backbone and preprocessing as the templates.")
    has_records = Provenance() not in (store.record, auxiliary_record)
    is_same_protection = expected.matches(actual) if expected and actual else expected is actual or not has_records
    if (has_records or actual) and not is_same_protection:
        raise FaceveilError(
            f"{description} must have the same protection as the templates: {expected or 'none'}, "
            f"and not {actual or 'none'}."
        )
    if expected:
        is_verified = bool(expected.head and actual and actual.head)
    else:
        is_verified = bool(store.record.backbone and auxiliary_record.backbone)
    if (
        not is_verified
        and len(store) >= MIN_ROWS_PER_DIMENSION * store.width
        and (mismatch := describe_distribution_shift(summarize_distribution(store), auxiliary_data.embeddings))
    ):
        raise FaceveilError(f"{description} has a different distribution from the templates: {mismatch}.")
