"""The sets of attackers for each threat model."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from faceveil.attacks.features import Features
from faceveil.attacks.gaussians import fit_first_order_gaussian_attacker, fit_gaussian_attacker, fit_norm_attacker
from faceveil.attacks.kernels import (
    CosineFunction,
    compute_whitened_cosines,
    fit_kernel_ridge,
    fit_nearest_neighbours,
)
from faceveil.attacks.mixtures import MixtureModels, has_enough_mixture_data
from faceveil.attacks.neural_network import EPOCHS, fit_neural_network
from faceveil.attacks.protocol import Attacker, AttackerCapability, LabelledFeatures, Scorer, cache_scorer
from faceveil.attacks.stacking import (
    create_pooled_gaussian_attacker,
    create_stacking_attacker,
    fit_mean_embedding_scorer,
)
from faceveil.attacks.trees import fit_boosted_trees
from faceveil.core.parallel import map_threads
from faceveil.metrics.comparators import CosineComparator, find_top_indices

# A network that trains on an auxiliary dataset stops after about this many rows, summed over epochs.
MAX_NETWORK_ROW_COUNT = 120_000

GAUSSIAN = Attacker(fit_gaussian_attacker, ensemble_members=("gaussian",))
FIRST_ORDER_GAUSSIAN = Attacker(
    fit_first_order_gaussian_attacker, ensemble_members=("faint_gaussian",), uses_all_samples=True
)


def create_kernel_attacker(compute_cosines: CosineFunction) -> Attacker:
    """Return the kernel ridge classifiers on the similarities that `compute_cosines` gives."""
    fit_scorer = partial(fit_kernel_ridge, compute_cosines=compute_cosines)
    return Attacker(fit_scorer, ensemble_members=("quadratic", "narrow_rbf"))


def create_fast_attackers(
    store: Features, centred_cosines: CosineFunction, whitened_cosines: CosineFunction
) -> list[Attacker]:
    """Return the known-subject attackers that are cheap enough to run many times: the kernels, and the norm.

    Args:
        store: The store's features. Each exposed part gets attackers of its own.
        centred_cosines: Computes the similarities of the store's centred templates.
        whitened_cosines: Computes those of its whitened templates.
    """
    return [
        create_kernel_attacker(centred_cosines),
        create_kernel_attacker(whitened_cosines).with_prefix("whitened_"),
        Attacker(fit_norm_attacker),
        *_create_part_attackers(store, create_kernel_attacker(compute_whitened_cosines)),
    ]


def create_slow_attackers(
    store: Features, centred_cosines: CosineFunction, comparator: CosineComparator
) -> list[Attacker]:
    """Return the other attackers that train on labelled subjects of the store, whose method has `comparator`."""

    def find_best_matches(probes: Features, gallery: Features, count: int) -> np.ndarray:
        if comparator.name == CosineComparator.name:
            return find_top_indices(centred_cosines(probes, gallery), count)
        return comparator.find_best_matches(probes.stored, gallery.stored, count)

    return [
        Attacker(fit_neural_network, ensemble_members=("mlp",)),
        Attacker(fit_boosted_trees),
        GAUSSIAN,
        FIRST_ORDER_GAUSSIAN,
        Attacker(partial(fit_nearest_neighbours, find_best_matches=find_best_matches)),
        create_stacking_attacker({"mean_embedding": []}, AttackerCapability.LABELS),
        *_create_part_attackers(store, GAUSSIAN),
    ]


def create_auxiliary_data_attackers(
    auxiliary_datasets: Mapping[str, LabelledFeatures], alone: bool = True
) -> list[Attacker]:
    """Return the attackers that use auxiliary data.

    Args:
        auxiliary_datasets: Labelled datasets by name, which are pooled with the store's training subjects.
        alone: Whether to include attackers that train on a single auxiliary dataset only.
    """
    if not auxiliary_datasets:
        return []
    datasets = list(auxiliary_datasets.values())
    trainers: list[Callable[[LabelledFeatures], Scorer]] = [_fit_auxiliary_network] if alone else []
    trainers.append(fit_mean_embedding_scorer)
    stacked_count = len(trainers) * len(datasets)
    if alone:
        gaussians = (GAUSSIAN, FIRST_ORDER_GAUSSIAN, *_create_part_attackers(datasets[0].features, GAUSSIAN))
        trainers += [attacker.fit for attacker in gaussians]
    jobs = [(trainer, name) for trainer in trainers for name in auxiliary_datasets]
    scorers = map_threads(lambda job: cache_scorer(job[0](auxiliary_datasets[job[1]])), jobs)
    stacks, attackers = {"pooled": scorers[:stacked_count]}, [create_pooled_gaussian_attacker(datasets)]
    if has_enough_mixture_data(datasets):
        mixtures = MixtureModels(datasets)
        stacks["pooled_mixture"] = [*stacks["pooled"], *map(cache_scorer, mixtures.create_scorers())]
        attackers.append(mixtures.create_attacker())
    if alone:
        attackers += [_wrap_fitted_scorer(scorer, name) for scorer, (_, name) in zip(scorers, jobs, strict=True)]
    return [create_stacking_attacker(stacks, AttackerCapability.LABELS | AttackerCapability.OTHER_PEOPLE), *attackers]


def _wrap_fitted_scorer(scorer: Scorer, dataset_name: str) -> Attacker:
    return Attacker(lambda _: scorer, AttackerCapability.OTHER_PEOPLE).with_prefix(f"{dataset_name}/")


def _create_part_attackers(store: Features, attacker: Attacker) -> list[Attacker]:
    return [attacker.with_prefix(f"{name}_", partial(_get_part, name)) for name in store.parts]


def _get_part(name: str, features: Features) -> Features:
    return features.parts[name]


def _fit_auxiliary_network(dataset: LabelledFeatures) -> Scorer:
    return fit_neural_network(dataset, int(np.clip(MAX_NETWORK_ROW_COUNT // len(dataset), 2, EPOCHS)))
