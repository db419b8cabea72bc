"""Irreversibility (ISO/IEC 24745): how often the unprotected comparator accepts a reconstructed template."""

from collections.abc import Sequence

import numpy as np

from faceveil.attacks.reconstruction import estimate_unkeyed_templates, fit_reconstruction
from faceveil.core.arrays import compute_sample_ranks, l2_normalize
from faceveil.core.sampling import sample_rows
from faceveil.evaluation.results import AcceptanceRate, Irreversibility
from faceveil.evaluation.stores import Store
from faceveil.evaluation.unlinkability import apply_seeded_key, select_sample_pairs
from faceveil.methods.head import Head
from faceveil.metrics.comparators import CosineComparator
from faceveil.metrics.intervals import compute_rate_interval

MIN_SUBJECT_COUNT, MAX_TESTED_SUBJECT_COUNT, MAX_TRAINING_ROW_COUNT = 50, 1000, 4000
# The threshold is at the first of these FMRs at which the tested subjects give enough false matches.
OPERATING_FMRS, MIN_FALSE_MATCH_COUNT = (0.001, 0.01), 10


def evaluate_irreversibility(head: Head, store: Store, auxiliary_stores: Sequence[Store]) -> Irreversibility | None:
    """Reconstruct unprotected templates of subjects that the reconstruction was not trained on.

    Args:
        head: The head that protected the stores.
        store: The tested templates, without the key and with their unprotected form.
        auxiliary_stores: Other subjects in the same form. The attacker trains on the largest, or on every second
            subject of `store` if that gives it more rows.

    Returns:
        None if there are too few subjects, or if the head's templates are not compared by cosine similarity.
    """
    training = max(auxiliary_stores, key=len, default=None)
    if training is None or len(training) < min(len(store) // 2, MAX_TRAINING_ROW_COUNT):
        is_training = store.templates.person % 2 == 1
        training, store = store.select(is_training), store.select(~is_training)
    subject_count = min(training.templates.person_count, store.templates.person_count)
    if head.comparator.name != CosineComparator.name or subject_count < MIN_SUBJECT_COUNT:
        return None
    training = training.select(sample_rows(training.templates.person, MAX_TRAINING_ROW_COUNT))
    subject_indices = store.templates.person
    first_rows = np.flatnonzero(compute_sample_ranks(subject_indices) == 0)
    tested_rows = np.sort(np.random.default_rng(0).permutation(first_rows)[:MAX_TESTED_SUBJECT_COUNT])
    protected, unprotected = store.templates.embeddings[tested_rows], l2_normalize(store.least_protected[tested_rows])
    pairs = select_sample_pairs(store.least_protected, subject_indices)
    pairs = pairs[np.isin(pairs[:, 0], tested_rows)]
    paired_indices, other_samples = np.searchsorted(tested_rows, pairs[:, 0]), store.least_protected[pairs[:, 1]]
    non_mated_scores = (unprotected @ unprotected.T)[np.triu_indices(len(unprotected), 1)]
    fmr = next(fmr for fmr in OPERATING_FMRS if fmr * len(non_mated_scores) >= MIN_FALSE_MATCH_COUNT)
    threshold = float(np.quantile(non_mated_scores, 1 - fmr))

    def measure_acceptance(reconstructions: np.ndarray) -> AcceptanceRate:
        is_accepted = CosineComparator().paired(reconstructions, unprotected) >= threshold
        other_scores = CosineComparator().paired(reconstructions[paired_indices], other_samples)
        return AcceptanceRate(
            accepted=float(is_accepted.mean()),
            interval=compute_rate_interval(is_accepted.astype(int), np.ones(len(is_accepted), int)),
            accepted_by_other_sample=float((other_scores >= threshold).mean()) if len(pairs) else None,
        )

    reconstruct, without_key = fit_reconstruction(training.templates.embeddings, training.least_protected), None
    if head.record.key:
        estimates = estimate_unkeyed_templates(apply_seeded_key(protected, 0), training.templates.embeddings)
        without_key = measure_acceptance(reconstruct(estimates))
    rotated = apply_seeded_key(np.concatenate([training.least_protected, unprotected]), 0)
    undo_rotation = fit_reconstruction(rotated[: len(training)], training.least_protected)
    return Irreversibility(
        with_key=measure_acceptance(reconstruct(protected)),
        without_key=without_key,
        control=measure_acceptance(undo_rotation(rotated[len(training) :])).accepted,
        fmr=fmr,
        threshold=threshold,
        people=len(tested_rows),
        attacker_people=training.templates.person_count,
    )
