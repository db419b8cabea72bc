"""Detection of rows that are not valid samples of their subject, which audits and fits exclude."""

from collections.abc import Callable

import numpy as np

from faceveil.core.arrays import compute_sample_ranks, iterate_blocks, l2_normalize
from faceveil.core.errors import FaceveilError, describe_rows, format_truncated_list, log
from faceveil.core.templates import Templates
from faceveil.evaluation.protected_rows import find_source_indices
from faceveil.evaluation.results import Audit, Exclusion, ExclusionReason, InconclusiveReason
from faceveil.evaluation.verdicts import add_doubt
from faceveil.methods import get_comparator
from faceveil.methods.distribution_check import find_foreign_rows
from faceveil.metrics.comparators import CosineComparator

# One photo can be enrolled under a few ids by mistake. A vector under this many ids is a placeholder.
MIN_PLACEHOLDER_ID_COUNT = 5
MIN_IDENTICAL_SIMILARITY = 0.99999
HASH_BIT_COUNT = 64
# With fewer samples, a low similarity may be an ordinary false non-match, whose exclusion would flatter the FNMR.
MIN_TESTED_SAMPLE_COUNT, MAX_TESTED_SAMPLE_COUNT = 5, 20
# An id is no subject if its mean mated similarity is below this share of the median id's.
MIN_RELATIVE_SIMILARITY = 0.25
# The median needs this many ids with two samples. With fewer, the default stands in for it.
MIN_MEDIAN_ID_COUNT, DEFAULT_MATED_SIMILARITY = 10, 0.5
# Below this median, the store as a whole fails to match, and no single id is at fault.
MIN_MEDIAN_SIMILARITY = 0.2
SAMPLE_ROW_COUNT = 4096
MAX_LISTED_ROW_COUNT = 1000


def exclude_invalid_rows(templates: Templates, source: Templates | None = None) -> tuple[Templates, list[Exclusion]]:
    """Remove the rows that would distort every metric, and log a warning that names them.

    Args:
        templates: Templates in which every row has an identity.
        source: The file's own rows, in order, with those that have no identity. Row numbers refer to it.

    Returns:
        The remaining templates, and one `Exclusion` for each reason that applies.

    Raises:
        FaceveilError: If no row remains.
    """
    source, exclusions = source or templates, []
    source_indices = find_source_indices(templates, source)
    if len(anonymous_indices := np.setdiff1d(np.arange(len(source)), source_indices, assume_unique=True)):
        exclusions.append(_build_exclusion(ExclusionReason.NO_IDENTITY, anonymous_indices, 0))
    if get_comparator(templates.record).name != CosineComparator.name:
        return templates, exclusions
    checks: dict[ExclusionReason, Callable[[Templates], np.ndarray]] = {
        ExclusionReason.REPEATED_VECTOR: find_placeholder_rows,
        ExclusionReason.OTHER_BACKBONE: lambda remaining: find_foreign_rows(remaining.embeddings),
        ExclusionReason.SAMPLES_DO_NOT_MATCH: find_non_matching_ids,
    }
    for reason, find_rows in checks.items():
        if not (is_invalid := find_rows(templates)).any():
            continue
        indices, identities = source_indices[is_invalid], np.unique(templates.column("identity")[is_invalid]).tolist()
        message = f"{len(indices):,} templates ({describe_rows(indices)}) are excluded: {reason}."
        if reason == ExclusionReason.SAMPLES_DO_NOT_MATCH:
            message += f" The ids are: {format_truncated_list([*map(repr, identities)])}."
        if is_invalid.all():
            raise FaceveilError(f"{message} No template remains.")
        log.warning(message)
        exclusions.append(_build_exclusion(reason, indices, len(identities)))
        templates, source_indices = templates.select(~is_invalid), source_indices[~is_invalid]
    return templates, exclusions


def record_exclusions(result: Audit, exclusions: list[Exclusion]) -> Audit:
    """Return `result` with `exclusions`. Another backbone's rows may leak unexamined, so they also add a doubt."""
    if any(exclusion.reason == ExclusionReason.OTHER_BACKBONE for exclusion in exclusions):
        result = add_doubt(result, InconclusiveReason.MIXED_BACKBONES)
    return result.copy_with(exclusions=exclusions)


def _build_exclusion(reason: ExclusionReason, indices: np.ndarray, id_count: int) -> Exclusion:
    row_numbers = (indices[:MAX_LISTED_ROW_COUNT] + 1).tolist()
    return Exclusion(reason=reason, templates=len(indices), people=id_count, rows=row_numbers)


def find_placeholder_rows(templates: Templates) -> np.ndarray:
    """Return a mask of the rows whose vector recurs under many ids, such as the template of a blank image."""
    embeddings = templates.embeddings
    hyperplanes = np.random.default_rng(0).standard_normal((templates.width, HASH_BIT_COUNT), np.float32)
    signs = [np.packbits(embeddings[block] @ hyperplanes > 0, axis=1) for block in iterate_blocks(embeddings)]
    hashes = np.concatenate(signs).view(np.uint64).ravel()
    order = np.argsort(hashes, kind="stable")
    _, starts, sizes = np.unique(hashes[order], return_index=True, return_counts=True)
    is_placeholder, is_large = np.zeros(len(templates), bool), sizes >= MIN_PLACEHOLDER_ID_COUNT
    for start, size in zip(starts[is_large], sizes[is_large], strict=True):
        indices = order[start : start + size]
        vectors = l2_normalize(embeddings[indices])
        indices = indices[vectors @ l2_normalize(np.median(vectors, axis=0)) >= MIN_IDENTICAL_SIMILARITY]
        is_placeholder[indices] = len(np.unique(templates.person[indices])) >= MIN_PLACEHOLDER_ID_COUNT
    return is_placeholder


def find_non_matching_ids(templates: Templates) -> np.ndarray:
    """Return a mask of the rows of each id, such as -1 or "Unknown", whose samples score like non-mated ones."""
    sample_counts = np.bincount(templates.person)
    if sample_counts.max() < MIN_TESTED_SAMPLE_COUNT:
        return np.zeros(len(templates), bool)
    similarities = _compute_mated_similarities(templates)
    measured = similarities[sample_counts > 1]
    median = np.median(measured) if len(measured) >= MIN_MEDIAN_ID_COUNT else DEFAULT_MATED_SIMILARITY
    is_invalid = (sample_counts >= MIN_TESTED_SAMPLE_COUNT) & (similarities < MIN_RELATIVE_SIMILARITY * median)
    return is_invalid[templates.person] & (median >= MIN_MEDIAN_SIMILARITY) & (is_invalid.mean() < 0.5)


def _compute_mated_similarities(templates: Templates) -> np.ndarray:
    """Return each id's mean cosine similarity between its centred samples, or 0 for an id with one sample."""
    embeddings, subject_indices = templates.embeddings, templates.person
    centre = l2_normalize(embeddings[:: 1 + len(embeddings) // SAMPLE_ROW_COUNT]).mean(axis=0)
    # The sample is random, since the first rows of a catch-all id can all show one face.
    indices = np.random.default_rng(0).permutation(len(templates))
    indices = indices[compute_sample_ranks(subject_indices[indices]) < MAX_TESTED_SAMPLE_COUNT]
    indices = indices[np.argsort(subject_indices[indices], kind="stable")]
    counts = np.bincount(subject_indices[indices])
    bounds, squared_norms = np.r_[0, counts.cumsum()], np.empty(len(counts))
    batch_size = SAMPLE_ROW_COUNT // MAX_TESTED_SAMPLE_COUNT
    for start in range(0, len(counts), batch_size):
        batch = bounds[start : start + batch_size + 1]
        vectors = l2_normalize(l2_normalize(embeddings[indices[batch[0] : batch[-1]]]) - centre)
        squared_norms[start : start + batch_size] = np.square(np.add.reduceat(vectors, batch[:-1] - batch[0])).sum(1)
    # For n unit vectors, the squared norm of their sum is n plus the similarities of all n(n − 1) ordered pairs.
    return (squared_norms - counts) / np.maximum(1, counts * (counts - 1))
