"""veil on a small store with one template a subject, the enrolment of several samples, and the refusal of a leak."""

from dataclasses import replace

import numpy as np
import pytest

import faceveil
from faceveil import Head
from faceveil.core.arrays import l2_normalize
from faceveil.report.head_summary import format_fit_summary
from tests import oracles
from tests.populations import generate_population
from tests.test_veil import tune_veil

DIMENSION = 32


def generate_templates(subject_count, sample_count, seed, **options):
    options = {"noise": 0.8, "mean": 2} | options
    return generate_population(subject_count // 2, subject_count // 2, sample_count, DIMENSION, seed=seed, **options)


@pytest.fixture(scope="module")
def unlabelled_store():
    return replace(generate_templates(400, 1, seed=0), attributes={})


@pytest.fixture(scope="module")
def unpaired_head(unlabelled_store):
    return faceveil.fit(unlabelled_store, reference=generate_templates(600, 1, seed=1))


def test_threshold_from_non_mated_pairs_gives_its_fmr(unpaired_head):
    held_out = generate_templates(1000, 1, seed=2)
    protected = unpaired_head.transform(held_out.embeddings)
    non_mated = (protected @ protected.T)[np.triu_indices(len(protected), 1)]
    assert (non_mated >= unpaired_head.threshold(0.001)).mean() == pytest.approx(0.001, rel=0.6)
    assert (unpaired_head.record.held_out.eer, unpaired_head.record.held_out.fnmr_at_far) == (None, {})


def test_modelled_fnmr_by_score_matches_real_mated_pairs(unpaired_head):
    embeddings = generate_templates(6000, 2, seed=3).embeddings
    unprotected, protected = (
        (values[::2] * values[1::2]).sum(axis=1)
        for values in (l2_normalize(embeddings), unpaired_head.transform(embeddings))
    )
    for score in (0.4, 0.6, 0.8):
        measured = (protected[np.abs(unprotected - score) < 0.02] < unpaired_head.threshold(0.001)).mean()
        assert unpaired_head.record.held_out.modelled.fnmr_by_score[str(score)] == pytest.approx(measured, abs=0.15)


def test_fit_and_audit_report_no_measured_fnmr_without_mated_pairs(cli, unlabelled_store, unpaired_head, tmp_path):
    summary = " ".join(format_fit_summary(unpaired_head.record).split())
    assert "Modelled FNMR by a mated pair's unprotected cosine similarity" in summary and "EER " not in summary[:200]
    result = faceveil.audit(unlabelled_store, unpaired_head, report=tmp_path / "report.html")
    assert (result["fairness"]["fnmr"], result["verification"]["eer"]) == (None, None)
    assert result["fairness"]["shared_threshold"] == pytest.approx(unpaired_head.threshold(0.001))
    unpaired_head.save(tmp_path / "head.onnx")
    assert "Modelled" in cli("inspect", tmp_path / "head.onnx")[1]


@pytest.mark.slow
def test_three_enrollment_samples_lower_the_dimension_at_no_higher_fnmr():
    store, held_out = generate_templates(400, 3, seed=0, noise=0.5), generate_templates(1000, 4, seed=1, noise=0.5)

    def measure_fnmr(sample_count):
        head = tune_veil(store, enrollment_samples=sample_count)
        protected = head.without_key().transform(held_out.embeddings).reshape(1000, 4, -1)
        scores = l2_normalize(protected[:, :sample_count].mean(axis=1)) @ protected[:, 3].T
        threshold = np.quantile(scores[~np.eye(1000, dtype=bool)], 1 - 1e-4)
        return head.record.strength["direct"], (scores.diagonal() < threshold).mean()

    (single_dimension, single_fnmr), (averaged_dimension, averaged_fnmr) = map(measure_fnmr, (1, 3))
    assert averaged_dimension < 0.85 * single_dimension
    assert averaged_fnmr < 1.25 * single_fnmr


@pytest.mark.slow
def test_default_dimension_is_stable_across_small_stores():
    stores = [generate_population(50, 50, 2, noise=0.6, mean=2, seed=seed) for seed in range(5)]
    dimensions = [tune_veil(store).record.strength["direct"] for store in stores]
    assert dimensions == pytest.approx([np.median(dimensions)] * 5, rel=0.15)


def test_fit_writes_no_head_that_leaks_unless_allowed(cli, tmp_path):
    store = generate_templates(200, 2, seed=0, spread=4)
    store.save(tmp_path / "store.h5")
    arguments = ("fit", tmp_path / "store.h5", "-o", tmp_path / "head.onnx", "-S", f"dimension={DIMENSION}")
    exit_code, _, message = cli(*arguments)
    assert (exit_code, "--reference" in message, "--allow-leakage" in message) == (1, True, True)
    assert not (tmp_path / "head.onnx").exists()
    assert cli(*arguments, "--allow-leakage")[0] == 0
    protected = Head.load(tmp_path / "head.onnx").without_key().transform(store.embeddings)
    assert max(oracles.run_oracle_attackers(protected, store.gender == "female", store.identity).values()) > 0.85
