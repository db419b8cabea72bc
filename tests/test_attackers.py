"""The general-purpose attackers against scikit-learn's, and the results that they share between folds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import balanced_accuracy_score
from sklearn.neural_network import MLPClassifier

from faceveil.attacks import kernels, neural_network
from faceveil.attacks.grouping import find_distinct_rows
from faceveil.attacks.protocol import Attacker, cache_scorer
from faceveil.attacks.trees import fit_boosted_trees
from faceveil.core.arrays import l2_normalize
from faceveil.evaluation.attack import StoreAttack
from faceveil.evaluation.stores import Store
from tests.populations import generate_population, is_female
from tests.test_leakage import create_labelled_features


def create_sector_dataset(class_count):
    """Return a dataset whose class is the sector of two coordinates. Opposite sectors share a class, as in XOR."""
    values = np.random.default_rng(0).standard_normal((2400, 12), np.float32)
    codes = (np.arctan2(values[:, 0], values[:, 1]) % np.pi / np.pi * class_count).astype(int) % class_count
    return create_labelled_features(values, np.arange(len(values)), codes)


@pytest.mark.parametrize(("tolerance", "max_error"), [(1e-4, 2e-3), (kernels.SOLVER_TOLERANCE, 0.05)])
def test_kernel_ridge_matches_scikit_learn(monkeypatch, tolerance, max_error):
    monkeypatch.setattr(kernels, "SOLVER_TOLERANCE", tolerance)
    templates = generate_population(30, 200, 2, mean=1, spread=1.5)
    dataset = create_labelled_features(templates.embeddings, templates.person, templates.attributes["gender"].codes)
    training, probes = templates.person % 3 > 0, templates.person % 3 == 0
    scores = kernels.fit_kernel_ridge(dataset[training])(dataset.features[probes])
    directions = l2_normalize(templates.embeddings)
    values = l2_normalize(directions - directions.mean(axis=0)).astype(float)
    cosines = values @ values[training].T
    for name, kernel in {"linear": cosines, "quadratic": cosines**2, "narrow_rbf": np.exp(5 * cosines - 5)}.items():
        oracle = KernelRidge(1 if name == "linear" else 0.1, kernel="precomputed")
        oracle.fit(kernel[training] + 1, np.where(is_female(templates)[training], -1, 1), dataset[training].weights)
        np.testing.assert_allclose(np.diff(scores[name]).ravel(), oracle.predict(kernel[probes] + 1), atol=max_error)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("fit_attacker", "oracle"),
    [
        (neural_network.fit_neural_network, MLPClassifier(128, alpha=0.05, learning_rate_init=3e-3, max_iter=15)),
        (fit_boosted_trees, HistGradientBoostingClassifier(learning_rate=0.25, max_iter=30, max_bins=16, max_depth=4)),
    ],
)
def test_network_and_trees_are_as_accurate_as_scikit_learn(fit_attacker, oracle, class_count):
    dataset = create_sector_dataset(class_count)
    training, test = dataset[:1600], dataset[1600:]
    (scores,) = fit_attacker(training)(test.features).values()
    oracle.set_params(random_state=0).fit(training.features.stored, training.codes)
    expected = balanced_accuracy_score(test.codes, oracle.predict(test.features.stored))
    assert expected > 0.75
    assert balanced_accuracy_score(test.codes, scores.argmax(axis=1)) > expected - 0.03


@pytest.mark.parametrize(("class_count", "logit_count"), [(2, 1), (4, 4)])
def test_network_gradients_match_autograd(class_count, logit_count):
    rng = np.random.default_rng(0)
    layers = [rng.standard_normal((6, 7)), rng.standard_normal((8, logit_count))]
    inputs, codes, weights = (
        np.c_[rng.standard_normal((20, 5)), np.ones(20)],
        np.arange(20) % class_count,
        rng.random(20),
    )
    first, second = (torch.tensor(layer, requires_grad=True) for layer in layers)
    logits = (torch.tensor(inputs) @ first).relu() @ second[:-1] + second[-1]
    logits = torch.nn.functional.pad(logits, (class_count - logit_count, 0))
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(codes), reduction="none")
    penalty = neural_network.L2_PENALTY / 2 * (first[:-1].square().sum() + second[:-1].square().sum())
    ((losses @ torch.tensor(weights) + penalty) / weights.sum()).backward()
    gradients = neural_network.compute_gradients(layers, inputs, np.eye(class_count, dtype=bool)[codes], weights)
    for gradient, layer in zip(gradients, (first, second), strict=True):
        np.testing.assert_allclose(gradient, layer.grad, atol=1e-10)


def test_trees_detect_single_informative_column():
    templates = generate_population(200, 200, 1, width=400, noise=0)
    values = templates.embeddings.copy()
    assert StoreAttack(Store(templates), "gender").run([Attacker(fit_boosted_trees)]).compute_accuracy()["trees"] < 0.6
    values[:, 333] = np.where(is_female(templates), np.sign(values[:, 333]), values[:, 333] / 4)
    attack = StoreAttack(Store(replace(templates, embeddings=values)), "gender")
    assert attack.run([Attacker(fit_boosted_trees)]).compute_accuracy()["trees"] > 0.9


def test_tabulated_cosines_equal_computed_ones_and_are_computed_once():
    source, other, calls = create_sector_dataset(2).features, create_sector_dataset(2).features, []

    def compute_cosines(first, second):
        calls.append(len(first))
        return kernels.compute_centred_cosines(first, second)

    look_up_cosines, support = kernels.tabulate_cosines(compute_cosines, source, 100), source[:100][::-3]
    for probes in (source[10:60][::2], source[90:110], other[:7]):
        np.testing.assert_allclose(
            look_up_cosines(probes, support), kernels.compute_centred_cosines(probes, support), atol=1e-6
        )
    # The table, and then the rows that are outside it or have another source.
    assert calls == [100, 20, 7]


def test_cached_scorer_scores_each_source_once():
    source, calls = create_sector_dataset(2).features, []
    scorer = cache_scorer(lambda probes: calls.append(len(probes)) or {"first": probes.stored[:, :2]})
    for probes in (source[100:200][::-1], source[:5], source):
        np.testing.assert_array_equal(scorer(probes)["first"], probes.stored[:, :2])
    assert calls == [len(source)]


def test_distinct_groups_are_in_order_of_first_occurrence():
    groups = np.array([[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0], [0, 1, 0], [0, 0.5, 0.5], [0.5, 0.5, 0]])
    first_rows, positions = find_distinct_rows(csr_array(groups))
    assert (first_rows.tolist(), positions.tolist()) == ([0, 1, 2, 4], [0, 1, 2, 1, 3, 2])
