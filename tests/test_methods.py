"""The contract that every method meets, and the specific properties of each built-in method."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional

import faceveil
from faceveil import FaceveilError, Head, Templates
from faceveil.core.arrays import l2_normalize
from faceveil.evaluation.attack import StoreAttack
from faceveil.evaluation.model_selection import tune_head
from faceveil.evaluation.stores import Store
from faceveil.evaluation.training_data import prepare_training_data
from faceveil.methods import (
    METHOD_REGISTRY,
    METHODS,
    create_white_box_attackers,
    fit_candidates,
    get_comparator,
    load_method,
    parse_options,
)
from faceveil.methods.angular import AngularOptions
from faceveil.methods.angular.losses import create_loss_terms
from faceveil.methods.angular.network import AngularHead
from faceveil.methods.angular.training import AngularTrainer, sample_balanced_batches
from faceveil.methods.baselines.pe_miu import BlockMatchingComparator
from faceveil.methods.options import CustomMethodOptions
from faceveil.methods.protocol import Method, SelfTuningMethod
from tests.conftest import run_program
from tests.populations import generate_population, is_female

FAST_OPTIONS = {"angular": {"epochs": 4, "checkpoint_every": 2}, "multi-ive": {"locked": "0,3", "most": 6, "trees": 5}}
BACKBONE = {"name": "one", "sha256": "1" * 64}


@pytest.fixture(scope="module")
def train():
    return replace(generate_population(48, 64, mean=2), record={"backbone": BACKBONE})


@pytest.fixture(scope="module", params=METHODS)
def head_path(request, train, tmp_path_factory):
    file = tmp_path_factory.mktemp("head") / "head.onnx"
    faceveil.fit(train, request.param, file, allow_leakage=True, **FAST_OPTIONS.get(request.param, {}))
    return file


@pytest.mark.parametrize("name", [*METHODS, "custom.py"])
def test_method_implements_the_protocol(name, train, tmp_path, monkeypatch):
    if name in METHODS:
        options = parse_options(name, FAST_OPTIONS.get(name, {}))
    else:
        (tmp_path / name).write_text("def fit(embeddings, labels, people): return embeddings[:40].T")
        options = CustomMethodOptions(file=tmp_path / name)
        # This removes the registration after the test.
        monkeypatch.setitem(METHOD_REGISTRY, name, None)
    method = load_method(name, options)
    assert isinstance(method, Method)
    assert METHOD_REGISTRY[name] is method
    assert type(options) is method.options_type

    tuned = tune_head(name, options, prepare_training_data(train, options), with_holdouts=True)
    head = tuned.head
    assert (head.record.method, head.width) == (name, train.width)
    assert (head.record.selection.tried[0].pic is None) == isinstance(method, SelfTuningMethod)
    assert tuned.holdouts
    for _, mask in tuned.holdouts:
        assert mask.any()
        assert set(train.person[mask]).isdisjoint(train.person[~mask])
    assert bool(create_white_box_attackers(head, [])) == head.comparator.is_partly_invertible


def test_validating_options_and_protecting_import_no_training_library(head, tmp_path):
    head.save(tmp_path / "head.onnx")
    code = f"""
import sys, numpy, faceveil
from faceveil.methods import METHODS, parse_options
options = [parse_options(name, dict()) for name in METHODS]
head = faceveil.Head.load({str(tmp_path / "head.onnx")!r}).with_record(summary=None)
faceveil.protect(head, numpy.eye(head.width))
print(sorted(sys.modules.keys() & set(["onnxruntime", "scipy", "sklearn", "torch"])))
"""
    assert run_program("python", "-c", code).stdout.strip() == "['onnxruntime']"


def test_fitted_head_meets_the_contract(head_path, train):
    head, held_out_templates = Head.load(head_path), generate_population(10, 10, mean=2, seed=1, noise=0.2)
    protected = faceveil.protect(head, held_out_templates)
    comparator, values = get_comparator(protected.record), protected.embeddings

    def assert_same_templates(other, rows=slice(None)):
        np.testing.assert_allclose(comparator.paired(values[rows], other.embeddings), 1, atol=1e-4)

    assert values.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(values, axis=1), 1, atol=1e-5)
    assert (protected.path, protected.identity, protected.gender) == (None, None, None)
    assert_same_templates(faceveil.protect(head, held_out_templates.embeddings[::-7]), slice(None, None, -7))
    assert_same_templates(faceveil.protect(head, held_out_templates.embeddings.astype(float) * 40))
    assert len(faceveil.protect(head, held_out_templates.embeddings[:0])) == 0
    assert comparator.paired(values[0::3], values[1::3]).mean() > comparator.paired(values[:-3], values[3:]).mean()

    # A head that does nothing would keep every cosine. PE-MIU changes only those that are taken plainly.
    assert (
        np.abs(
            values @ values.T
            - l2_normalize(held_out_templates.embeddings) @ l2_normalize(held_out_templates.embeddings).T
        ).max()
        > 0.1
    )
    assert (head.record.key is None) == (head.record.method == "pe-miu")

    held_out = head.record["held_out"]
    assert held_out["interval"][0] <= held_out["leakage"] <= held_out["interval"][1]
    assert -1 < held_out["threshold"] < 1
    other = replace(held_out_templates, record={"backbone": BACKBONE | {"sha256": "2" * 64}})
    for invalid, message in (
        (protected, "already protected"),
        (other, "Fit a head for them"),
        (np.ones((2, 65)), "dimension 64"),
        (np.full((2, 64), np.nan), "NaN"),
    ):
        with pytest.raises(FaceveilError, match=message):
            faceveil.protect(head, invalid)

    model = onnx.load(head_path)
    onnx.checker.check_model(model)
    for weights in map(onnx.numpy_helper.to_array, model.graph.initializer):
        for rows in (weights, weights.T) if weights.ndim == 2 else ():
            assert rows.shape[1] != 64 or np.abs(l2_normalize(rows) @ l2_normalize(train.embeddings).T).max() < 0.8
    if head.record["method"] != "pe-miu":
        expected = onnxruntime.InferenceSession(head_path).run(None, {"embeddings": held_out_templates.embeddings})[0]
        np.testing.assert_allclose(expected, values, atol=1e-5)


def test_extrapolated_leakage_is_at_least_the_measured_leakage():
    # Women form two clusters along one axis. Its mean and variance are the men's.
    templates = generate_population(400, 400, 2, width=8, noise=0.1)
    values, is_woman = templates.embeddings.copy(), is_female(templates)
    values[is_woman, 0] = np.sign(values[is_woman, 0]) * np.linalg.norm(values[is_woman, 1:], axis=1) / 7**0.5
    leakage = faceveil.fit(replace(templates, embeddings=values), "leace").record.held_out.attributes["gender"]
    assert leakage.projected > 0.65
    assert leakage.projected_interval[0] > 0.55


def fit_first_head(method, train, **options):
    return next(fit_candidates(method, train, parse_options(method, options))).head


@pytest.mark.parametrize("method", ["veil", "leace", "ive", "multi-ive"])
def test_method_removes_a_difference_of_class_means(method):
    train, held_out_templates = (generate_population(150, 150, 2, width=32, seed=seed) for seed in (0, 1))
    for templates in (train, held_out_templates):
        templates.embeddings[is_female(templates), :4] += 3
    options = {"ive": {"step": 4, "most": 4}, "multi-ive": {"transforms": "pca", "locked": 0, "most": 3}}
    protected = faceveil.fit(train, method, **options.get(method, {})).protect(held_out_templates)
    assert compute_mean_distance(protected) < compute_mean_distance(held_out_templates) / 3


@pytest.mark.slow
def test_select_by_changes_the_selected_strength():
    """Gender is in the covariance, which Rezgui et al.'s classifiers miss, so `paper` favours accuracy."""
    templates = generate_population(120, 900, 2, width=64, noise=1.3, spread=1.7)
    records = {by: faceveil.fit(templates, "random-projection", select_by=by).record for by in ("strongest", "paper")}
    for by, record in records.items():
        assert record.selection.by == by
        assert record.strength == max(record.selection.tried, key=lambda trial: trial.pic).strength
    assert records["strongest"].strength["rank"] < records["paper"].strength["rank"]


def test_angular_step_matches_the_papers_formulas_and_torch_adam():
    generator = torch.Generator().manual_seed(0)
    shapes = [(8, 8), (8,), (8, 8), (8,), (6, 8)]
    weights = [torch.randn(shape, generator=generator).double() for shape in shapes]
    first, first_bias, second, second_bias, identities = expected = [
        tensor.clone().requires_grad_() for tensor in weights
    ]
    subjects, is_female_subject = torch.tensor([0, 1, 1, 0, 2, 3, 5, 5]), torch.arange(6) < 2
    network = AngularHead(8, is_female_subject).double()
    parameters = [*network.layers.parameters(), network.identity_weights]
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.data = weight
    trainer = AngularTrainer(network, create_loss_terms(AngularOptions()), 0.01)
    optimiser = torch.optim.Adam(expected, 0.01)

    def compute_angle(a, b):
        return torch.arccos(a @ b / a.norm(dim=-1) / b.norm())

    for _ in range(3):
        batch = functional.normalize(torch.randn(8, 8, generator=generator).double())
        features = functional.normalize(
            functional.leaky_relu(batch @ first.T + first_bias, 0.2) @ second.T + second_bias
        )
        units, is_woman, men = functional.normalize(identities), features[:4], features[4:]
        terms = [
            functional.cross_entropy(64 * features @ units.T, subjects),
            compute_angle(is_woman.mean(0), men.mean(0)),
            compute_angle(is_woman, units[2:].mean(0)).mean() + compute_angle(men, units[:2].mean(0)).mean(),
        ]
        optimiser.zero_grad()
        (terms[0] + 20 * terms[1] + terms[2]).backward()
        assert torch.nn.utils.clip_grad_norm_(expected[:4], 5) > 5
        optimiser.step()
        torch.testing.assert_close(trainer.run_step(batch, subjects)[1:], torch.stack(terms))
        torch.testing.assert_close([parameter.grad for parameter in parameters], [tensor.grad for tensor in expected])
        torch.testing.assert_close(weights, expected)


def test_angular_batches_are_gender_balanced():
    female = np.arange(1000) < 150
    assert (female[sample_balanced_batches(female, 128, np.random.default_rng(0))].sum(axis=1) == 64).all()


def compute_mean_distance(templates):
    values = l2_normalize(templates.embeddings)
    return np.linalg.norm(values[is_female(templates)].mean(axis=0) - values[~is_female(templates)].mean(axis=0))


def test_angular_alpha_reduces_the_distance_between_class_means(train):
    without_loss, with_loss = (
        fit_first_head("angular", train, alpha=a, beta=0, epochs=30, checkpoint_every=30) for a in (0, 20)
    )
    assert compute_mean_distance(with_loss.protect(train)) < compute_mean_distance(without_loss.protect(train)) / 2


def test_leace_equalizes_distant_and_close_class_means():
    for shift in (2, 0.05):
        templates = generate_population(1500, 1500, 1, mean=shift)
        assert (
            compute_mean_distance(fit_first_head("leace", templates).protect(templates))
            < compute_mean_distance(templates) / 8
        )


def test_ive_eliminates_the_most_informative_column():
    templates = generate_population(100, 100)
    values = templates.embeddings.copy()
    values[:, 17] += 4 * is_female(templates)
    head = fit_first_head("ive", replace(templates, embeddings=values), step=1)
    np.testing.assert_allclose(head.transform(values), l2_normalize(np.delete(values, 17, axis=1)), atol=1e-6)


@pytest.mark.slow
def test_multi_ive_keeps_locked_components():
    templates = generate_population(100, 100, mean=5)
    without_locked, with_locked = (
        fit_first_head("multi-ive", templates, transforms="pca", locked=locked, checkpoint_every=1) for locked in (0, 3)
    )
    assert (
        compute_mean_distance(without_locked.protect(templates))
        < compute_mean_distance(with_locked.protect(templates)) / 4
    )


def test_pe_miu_shuffles_whole_blocks_randomly():
    templates = generate_population(20, 20)
    head = fit_first_head("pe-miu", templates, blocks=16)
    first, second = head.transform(templates.embeddings), head.transform(templates.embeddings)
    assert (first != second).any(axis=1).mean() > 0.8
    by_first_value = [
        np.sort(v.reshape(-1, 4, 16)[:, :, 0], axis=1) for v in (first, l2_normalize(templates.embeddings))
    ]
    np.testing.assert_allclose(*by_first_value, atol=1e-6)


def test_pe_miu_score_matches_the_best_block_permutation():
    values = l2_normalize(generate_population(10, 10).embeddings)
    comparator = BlockMatchingComparator(16)
    for first, second, score in zip(values, values[1:], comparator.paired(values[:-1], values[1:]), strict=False):
        orders = (second.reshape(4, 16)[list(order)] for order in permutations(range(4)))
        best = min(orders, key=lambda blocks: np.linalg.norm(blocks - first.reshape(4, 16), axis=1).sum())
        assert score == pytest.approx(best.ravel() @ first, abs=1e-5)
    exact = comparator.matrix(values[:5], values[5:])
    assert (comparator.find_best_matches(values[:5], values[5:], 1)[:, 0] == exact.argmax(axis=1)).all()


def test_order_invariant_features_detect_leakage_after_shuffling():
    templates = generate_population(200, 200, 1, width=256)
    # Gender is in how two values of each block go together.
    values = templates.embeddings.copy()
    values[is_female(templates), 1::16] = (
        0.8 * values[is_female(templates), 0::16] + 0.6 * values[is_female(templates), 1::16]
    )
    protected = fit_first_head("pe-miu", templates, blocks=16).protect(replace(templates, embeddings=values))
    attack = StoreAttack(Store(protected), "gender")
    accuracy = attack.run(attack.create_known_subject_attackers()).compute_accuracy()
    assert accuracy["order_blind_linear"] > max(0.8, accuracy["quadratic"] + 0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "vail"}, "no method 'vail'"),
        ({"budgit": 2}, "Unknown setting 'budgit'"),
        ({"budget": 0.5}, "budget"),
    ],
)
def test_invalid_option_is_named_in_the_error(train, options, message):
    with pytest.raises(FaceveilError, match=message):
        faceveil.fit(train, **options)


@pytest.mark.parametrize(
    ("templates", "message"),
    [
        (generate_population(0, 40), "in each of two classes"),
        (generate_population(5, 40), "At least 12 subjects"),
        (generate_population(40, 40, 1, mean=3), "2 or more samples"),
        (Templates(np.ones((9, 8))), "no identity"),
    ],
)
def test_insufficient_training_data_is_rejected(templates, message):
    with pytest.raises(FaceveilError, match=message):
        faceveil.fit(templates, "leace")
