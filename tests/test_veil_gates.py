"""veil's conditional whitening: its effect, its ONNX graph, and the white-box attacker of its gates."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import faceveil
from faceveil import Head, Templates
from faceveil.attacks.features import project_to_sphere
from faceveil.core.arrays import l2_normalize
from faceveil.evaluation.attack import StoreAttack
from faceveil.evaluation.stores import Store
from faceveil.methods.keys import read_model_weights
from faceveil.methods.veil.cells import assign_cells, denoise_cell_moments
from faceveil.methods.veil.fitting import NetworkFitter, Population
from faceveil.methods.veil.gates import fit_gates
from faceveil.methods.veil.network import Network, read_gated_layer
from tests.conftest import SYNTHETIC_BACKBONE_PATH

DIMENSION, OUTPUT_DIMENSION, GROUP_COUNT = 48, 32, 5


def generate_grouped_templates(subject_count, seed, sample_count=1):
    """Each class of `gender` and of `ethnicity` has its own variances along its own axes."""
    backbone_rng, rng = np.random.default_rng(99), np.random.default_rng(seed)
    codes = {"gender": np.arange(subject_count) % 2, "ethnicity": rng.integers(GROUP_COUNT, size=subject_count)}
    centres = rng.standard_normal((subject_count, DIMENSION))
    for classes in codes.values():
        for code in np.unique(classes):
            axes = np.linalg.qr(backbone_rng.standard_normal((DIMENSION, DIMENSION)))[0]
            centres[classes == code] @= axes * np.exp(0.35 * backbone_rng.standard_normal(DIMENSION)) @ axes.T
    subjects = np.repeat(np.arange(subject_count), sample_count)
    return Templates(
        centres[subjects] + 0.4 * rng.standard_normal((len(subjects), DIMENSION)),
        identity=np.char.add(f"{seed}_", subjects.astype(str)),
        gender=np.array(["female", "male"])[codes["gender"][subjects]],
        ethnicity=codes["ethnicity"][subjects].astype(str),
    )


STORE, AUXILIARY, HELD_OUT = (generate_grouped_templates(*shape) for shape in ((200, 0, 2), (6000, 1), (3000, 2)))


@pytest.fixture(scope="module")
def fitter():
    return NetworkFitter(Population(STORE, AUXILIARY, ["gender"]))


@pytest.fixture(scope="module")
def network(fitter):
    return fitter.fit_network(OUTPUT_DIMENSION)


def compute_covariance_spread(network):
    """Return the mean squared difference between each ethnicity's output covariance and their mean."""
    outputs, codes = network.transform(HELD_OUT.embeddings), HELD_OUT.attributes["ethnicity"].codes
    return np.var([np.cov(outputs[codes == code].T) for code in range(GROUP_COUNT)], axis=0).mean()


def test_gates_reduce_covariance_differences_of_held_out_subjects(fitter, network):
    linear_network = fitter.fit_network(OUTPUT_DIMENSION, gated=False)
    assert compute_covariance_spread(network) < 0.8 * compute_covariance_spread(linear_network)


def test_gated_graph_matches_numpy_under_keys_and_renewal(network, tmp_path):
    unkeyed, expected = network.build_head(128), network.transform(STORE.embeddings)
    np.testing.assert_allclose(unkeyed.without_key().transform(STORE.embeddings), expected, atol=1e-4)
    unkeyed.with_new_key().save(tmp_path / "head.onnx")
    old = Head.load(tmp_path / "head.onnx")
    new, protected = old.with_new_key(), old.protect(STORE)
    np.testing.assert_allclose(protected.embeddings @ protected.embeddings.T, expected @ expected.T, atol=1e-4)
    np.testing.assert_allclose(new.renew(protected, old).embeddings, new.transform(STORE.embeddings), atol=1e-4)
    assert new.key_check.find_invalid_rows(protected.embeddings).all()
    unit = l2_normalize(STORE.embeddings)
    stored_gates = read_gated_layer(read_model_weights(old.model)).compute_gates(unit)
    np.testing.assert_allclose(stored_gates, network.gated.compute_gates(unit), atol=1e-4)


def test_gated_head_fuses_with_a_backbone(network, sample, tmp_path):
    unprotected = faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, float32=True)
    reduction = np.random.default_rng(0).standard_normal((unprotected.width, DIMENSION), np.float32) / 20
    layer = replace(network.gated, matrix=reduction @ network.gated.matrix)
    head = Network(reduction @ network.matrix, network.offset, layer).build_head(64).with_new_key()
    faceveil.fuse(head, SYNTHETIC_BACKBONE_PATH, tmp_path / "fused.onnx")
    assert len(onnxruntime.InferenceSession(tmp_path / "fused.onnx").get_outputs()) == 1
    fused = faceveil.embed(sample, tmp_path / "fused.onnx", float32=True)
    np.testing.assert_allclose(fused.embeddings, head.transform(unprotected.embeddings), atol=1e-4)


@pytest.mark.slow
def test_audit_attacks_the_gates_and_detects_a_miscalibrated_correction(network):
    def measure_gate_attack(attacked_network):
        head = attacked_network.build_head(64).without_key()
        attack = StoreAttack(Store.of(HELD_OUT.select(slice(900)), head), "gender")
        white_box_attacker = attack.create_all_attackers(head, {"auxiliary": Store.of(AUXILIARY, head)}, False)[0]
        return attack.run([white_box_attacker]).compute_accuracy()["gates"]

    correction = replace(network.gated.correction, matrices=-3 * network.gated.correction.matrices)
    miscalibrated = replace(network, gated=replace(network.gated, correction=correction))
    assert measure_gate_attack(miscalibrated) > measure_gate_attack(network) + 0.05


def test_leave_one_out_gates_do_not_separate_random_cells():
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(1000), 2)
    values = (rng.standard_normal((1000, 64))[subjects] + 0.5 * rng.standard_normal((2000, 64))).astype(np.float32)
    cells = assign_cells(subjects, 0 * subjects, [rng.integers(8, size=1000)[subjects]])
    modes = denoise_cell_moments(cells.compute_half_moments(project_to_sphere(values))[1], cells.shares)
    gates, left_out = fit_gates(values, subjects, cells, modes)
    targets = modes.mode_weights[0, cells.indices]
    assert np.corrcoef(gates.evaluate(values)[:, 0], targets)[0, 1] > 0.7
    assert abs(np.corrcoef(left_out[:, 0], targets)[0, 1]) < 0.3
