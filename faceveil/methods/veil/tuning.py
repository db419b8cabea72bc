"""Fitting a veil head at the selected dimension, with the held-out networks on which it is evaluated."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from faceveil.core.parallel import map_threads
from faceveil.core.sampling import assign_folds
from faceveil.core.templates import Templates
from faceveil.methods.protocol import Candidate, TunedHead
from faceveil.methods.record import ModelledAccuracy
from faceveil.methods.validation import MAX_COMPARED_SAMPLE_COUNT, HeldOutFolds, TrainValidationData
from faceveil.methods.veil import VeilOptions
from faceveil.methods.veil.dimension_search import DimensionSearch
from faceveil.methods.veil.fitting import NetworkFitter, Population, sample_store_rows
from faceveil.methods.veil.leakage_model import estimate_leakage
from faceveil.methods.veil.network import Network
from faceveil.methods.veil.score_model import ScoreModel, convert_to_z
from faceveil.metrics.verification import TARGET_FMRS, get_min_pair_count

# Without gates, a network that lacks a quarter of a small store overestimates the final head's FNMR, by about a fifth
# at 800 LFW subjects. Up to this many subjects, the recorded accuracy is therefore measured with more folds.
MAX_EVALUATION_FOLD_COUNT, MAX_SMALL_STORE_SUBJECT_COUNT = 10, 3000
# Without auxiliary data, the cutoff that best predicts held-out subjects can expose the training subjects of a small
# store. One of these replaces it if that lowers the estimated leakage by MIN_LEAKAGE_GAIN.
FIXED_CUTOFFS, MIN_LEAKAGE_GAIN = (np.inf, 1.2), 0.02
# The unprotected cosine similarities for which the record gives the modelled FNMR.
MODELLED_SCORES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def tune_veil(data: TrainValidationData, options: VeilOptions, with_holdouts: bool) -> TunedHead:
    """Return the head at the dimension that `options` ask for, as `SelfTuningMethod.tune` specifies.

    The holdouts are two halves of the subjects, since smaller folds would leave the attacker too little training data.
    Each half is protected by a head of the same dimension that was fitted on the other.
    """
    population = Population(data.templates, data.auxiliary, options.hide)
    search = DimensionSearch(population, options)
    cutoff = None if population.auxiliary else _select_fixed_cutoff(population, search)
    if cutoff:
        search = DimensionSearch(population, options, cutoff)
    dimension, folds = search.select_dimension(), search.validation.folds
    halves = [data.fold_indices % 2 == parity for parity in (0, 1)] if with_holdouts else []

    def fit_networks(held_out_masks: Sequence[np.ndarray]) -> list[Network]:
        return map_threads(
            lambda mask: _create_held_out_fitter(population, mask, cutoff).fit_network(dimension),
            held_out_masks,
            "Fitting",
        )

    network, *half_networks = fit_networks([np.zeros(len(data.templates), bool), *halves])
    if population.auxiliary:
        fold_networks = map_threads(lambda fold: fold.fitter.fit_network(dimension), folds, "Validating")
    else:
        fold_networks = fit_networks([fold.mask for fold in folds])
    held_out = _protect_folds(data.templates, fold_networks, [fold.mask for fold in folds])
    needs_more_folds = search.has_mated_pairs and not network.gated
    if needs_more_folds and (masks := _partition_for_evaluation(population, held_out, options.seed)):
        evaluated = _protect_folds(data.templates, fit_networks(masks), masks)
        held_out = replace(evaluated, for_identification=held_out)
    model = search.validation.fit_model([fold_network.transform for fold_network in fold_networks])
    return TunedHead(
        network.build_head(options.width).with_record(selection=search.build_selection()),
        [(each.build_head(options.width), half) for each, half in zip(half_networks, halves, strict=True)],
        held_out,
        partial(_predict_accuracy, search, model),
    )


def fit_veil_candidates(train: Templates, options: VeilOptions) -> Iterator[Candidate]:
    """Yield a head for each dimension of the search, without auxiliary data."""
    population = Population(train, None, options.hide)
    fitter = NetworkFitter(population)
    for dimension in DimensionSearch(population, options).curve:
        yield Candidate({"direct": dimension}, fitter.fit_network(dimension).build_head(options.width))


def _create_held_out_fitter(population: Population, held_out_mask: np.ndarray, cutoff: float | None) -> NetworkFitter:
    """Return a fitter on the store without the rows of `held_out_mask`, (N,).

    Without auxiliary data, the store alone determines the principal components, so those are fitted again. Otherwise
    the held-out rows would be whitened too well, and their non-mated scores would give too low a threshold.
    """
    if population.auxiliary or not held_out_mask.any():
        return NetworkFitter(population, ~held_out_mask, cutoff)
    return NetworkFitter(Population(population.store.select(~held_out_mask), None, population.hidden), cutoff=cutoff)


def _select_fixed_cutoff(population: Population, search: DimensionSearch) -> float | None:
    """Return the one of FIXED_CUTOFFS that leaks least, or None if the cross-validated cutoffs leak about as little."""
    dimension, folds = search.select_dimension(), search.validation.folds

    def estimate_cutoff_leakage(cutoff: float) -> float:
        refitted = [replace(fold, fitter=NetworkFitter(population, ~fold.mask, cutoff)) for fold in folds]
        return estimate_leakage(population, refitted, dimension)

    leakage, cutoff = min(zip(map_threads(estimate_cutoff_leakage, FIXED_CUTOFFS), FIXED_CUTOFFS, strict=True))
    return cutoff if leakage < estimate_leakage(population, folds, dimension) - MIN_LEAKAGE_GAIN else None


def _protect_folds(store: Templates, networks: Sequence[Network], masks: Sequence[np.ndarray]) -> HeldOutFolds:
    max_row_count = MAX_COMPARED_SAMPLE_COUNT // len(masks)
    unprotected = [store.select(sample_store_rows(store.person, mask, max_row_count)) for mask in masks]
    protected = [
        replace(fold, embeddings=network.transform(fold.embeddings), views=None)
        for network, fold in zip(networks, unprotected, strict=True)
    ]
    return HeldOutFolds(protected, unprotected)


def _partition_for_evaluation(population: Population, tuning_folds: HeldOutFolds, seed: int) -> list[np.ndarray]:
    """Return the held-out mask of each fold of a finer partition, or no masks if `tuning_folds` suffice.

    More folds have fewer non-mated pairs. They must still support each FMR that the tuning folds support.
    """
    store = population.store
    if store.person_count > MAX_SMALL_STORE_SUBJECT_COUNT:
        return []
    pair_count = sum(_count_non_mated_pairs(fold.person) for fold in tuning_folds.unprotected)
    supported_counts = [count for count in map(get_min_pair_count, TARGET_FMRS) if count <= pair_count]
    for fold_count in range(MAX_EVALUATION_FOLD_COUNT, len(tuning_folds.unprotected), -1):
        fold_indices = assign_folds(store.person, population.classes, fold_count, seed)
        masks = [fold_indices == index for index in range(fold_count)]
        fold_rows = (sample_store_rows(store.person, mask, MAX_COMPARED_SAMPLE_COUNT // fold_count) for mask in masks)
        pair_counts = [_count_non_mated_pairs(store.person[rows]) for rows in fold_rows]
        if all(pair_counts) and sum(pair_counts) >= max(supported_counts, default=pair_count):
            return masks
    return []


def _count_non_mated_pairs(subjects: np.ndarray) -> int:
    return int(len(subjects) ** 2 - np.square(np.bincount(subjects)).sum()) // 2


def _predict_accuracy(search: DimensionSearch, model: ScoreModel, fmr: float, threshold: float) -> ModelledAccuracy:
    """Return the modelled FNMR at the protected cosine similarity `threshold`, whose FMR is `fmr`."""
    mated, protected_z = search.enrolled_scores, convert_to_z(threshold)
    fnmrs = model.predict_rejection(convert_to_z(np.array(MODELLED_SCORES), search.validation.baseline), protected_z)
    return ModelledAccuracy(
        fmr=fmr,
        fnmr=float(mated.probabilities[0] @ model.predict_rejection(mated.scores, protected_z)),
        fnmr_by_score=dict(zip(map(str, MODELLED_SCORES), fnmrs.tolist(), strict=True)),
        enrollment_samples=search.options.enrollment_samples,
        has_mated_pairs=search.has_mated_pairs,
    )
