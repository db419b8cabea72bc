"""White-box attacks that partly invert a head, each tested on leakage that the other attackers miss."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ortho_group

import faceveil
from faceveil import Head
from faceveil.attacks.gaussians import Gaussian
from faceveil.attacks.moments import compute_moments
from faceveil.core.arrays import l2_normalize
from faceveil.evaluation.results import Audit, InconclusiveReason
from faceveil.evaluation.verdicts import find_gate_failure
from faceveil.methods import fit_candidates, legacy, parse_options
from faceveil.methods.baselines.pe_miu import unshuffle_blocks
from faceveil.methods.legacy import FoldedWeights, compute_min_distance
from tests.conftest import ROOT
from tests.populations import apply_spectrum, generate_population, is_female

FOLDED_HEAD = Head.load(ROOT / "tests" / "released" / "veil.onnx")


def audit_leakage(templates, head):
    return Audit.model_validate(faceveil.audit(templates, head)).leakage


def build_folded_head(direct=12, layers=3, side=8):
    """The released graph, with weights that take the first values as they are."""
    import onnx

    model, folded = onnx.load_from_string(FOLDED_HEAD.model), side * (side + 1)
    dimension, (rows, columns) = direct + 2 * layers * side, np.triu_indices(side)
    weights = {
        "matrix": np.eye(dimension)[:, :direct],
        "offset": np.zeros(direct),
        "further": np.eye(dimension)[:, direct:],
        "further_offset": np.zeros(dimension - direct),
        "padding": np.zeros(4, int),
        "as_matrices": np.array([0, 2, layers, side]),
        "triangle": rows * side + columns,
        "centres": (rows == columns) / side,
        "scales": np.where(rows == columns, 1, np.sqrt(2)),
    }
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in weights):
        values = weights[tensor.name]
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(values.astype("f4") if values.dtype.kind == "f" else values, tensor.name)
        )
    for value, size in ((model.graph.input[0], dimension), (model.graph.output[0], direct + folded)):
        value.type.tensor_type.shape.dim[1].dim_value = size
    return Head(model.SerializeToString()).with_record(method="veil", layout={"direct": direct, "folded": folded})


@pytest.mark.parametrize("head", [FOLDED_HEAD, build_folded_head()], ids=["released", "three layers"])
def test_unfolding_recovers_the_matrices_up_to_a_rotation(head):
    values, fold = np.random.default_rng(0).standard_normal((20, head.width), np.float32), FoldedWeights(head)
    direct, matrices = fold.unfold_templates(head.transform(values))
    prefold = fold.compute_prefold_vectors(values)
    expected = prefold[:, fold.direct :].reshape(matrices.shape)
    np.testing.assert_allclose(direct, prefold[:, : fold.direct], atol=1e-3)
    np.testing.assert_allclose(matrices.swapaxes(2, 3) @ matrices, expected.swapaxes(2, 3) @ expected, atol=1e-2)


def test_min_distance_matches_exhaustive_search_over_rotation_pairs(monkeypatch):
    monkeypatch.setattr(legacy, "SHORTLIST_SIZE", 19)
    rng, rotations = np.random.default_rng(0), ortho_group.rvs(3, 20, random_state=0).astype("f4")
    model = Gaussian.from_covariance(rng.standard_normal(28), np.cov(rng.standard_normal((28, 90))))
    direct, matrices = rng.standard_normal((1, 4), "f4"), rng.standard_normal((1, 2, 3, 4), "f4")
    rotated_vectors = [
        np.r_[direct[0], (a @ matrices[0, 0]).ravel(), (b @ matrices[0, 1]).ravel()]
        for a in rotations
        for b in rotations
    ]
    expected = 2 * (model.log_scale - model.compute_log_density(np.array(rotated_vectors))).min()
    assert compute_min_distance(model, direct, matrices, rotations.reshape(20, 9))[0] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.slow
def test_unfolding_detects_leakage_in_the_cross_covariance_of_the_parts():
    templates = generate_population(500, 500, 1, width=60, noise=0.5)
    values = templates.embeddings.copy()
    # Each gender's direct part goes with other values of the matrices. Each part by itself is the same for both.
    for rows, seed in ((is_female(templates), 1), (~is_female(templates), 2)):
        tied = ortho_group.rvs(48, random_state=seed)[:12]
        values[rows, :12] = 0.95 * values[rows, 12:] @ tied.T + 0.31 * values[rows, :12]
    templates, head = replace(templates, embeddings=values), build_folded_head()
    leakage = audit_leakage(templates, head.with_new_key())
    assert leakage.by_threat["with_head"].strongest == leakage.attackers["unfolding"] > 0.68
    assert leakage.by_threat["known_people"].strongest < 0.6
    audit_without_head = Audit.model_validate(faceveil.audit(head.protect(templates.select(slice(None, None, 4)))))
    assert (
        audit_without_head.leakage.by_threat["with_head"].strongest,
        InconclusiveReason.HEAD_NEEDED in audit_without_head.leakage.doubts,
    ) == (
        None,
        True,
    )
    assert "the head is needed" in find_gate_failure(audit_without_head, 0.99)


def fit_shuffling_head(templates, block):
    return next(fit_candidates("pe-miu", templates, parse_options("pe-miu", {"blocks": block}))).head


def test_unshuffling_restores_block_order_only_for_anisotropic_templates():
    isotropic = generate_population(400, 400, 1, width=128)
    for templates, lower, upper in ((apply_spectrum(isotropic), 0.99, 1.001), (isotropic, -1, 0.7)):
        prior = compute_moments(templates.embeddings, templates.person, templates.person >= 50, l2_normalize)
        restored = unshuffle_blocks(fit_shuffling_head(templates, 16).transform(templates.embeddings[:50]), 16, prior)
        assert lower < np.median((l2_normalize(restored) * l2_normalize(templates.embeddings[:50])).sum(axis=1)) < upper


def test_unshuffling_detects_leakage_that_other_attackers_miss():
    templates = apply_spectrum(generate_population(120, 120, 1, width=128))
    # The genders differ along a direction whose blocks sum to zero.
    axes = np.linalg.svd(templates.embeddings, full_matrices=False)[2][:70]
    direction = np.linalg.svd(axes.reshape(70, 8, 16).sum(axis=1).T)[2][-1] @ axes
    templates = replace(
        templates, embeddings=templates.embeddings + np.outer(np.where(is_female(templates), 1.8, -1.8), direction)
    )
    leakage = audit_leakage(templates, fit_shuffling_head(templates, 16))
    assert leakage.attacker.startswith("unshuffled")
    assert leakage.strongest > 0.8 > 0.7 > leakage.by_threat["known_people"].strongest
