"""The audit of a protected store with its head, without the unprotected templates."""

import json
from dataclasses import replace

import numpy as np
import pytest

import faceveil
from faceveil import Audit, FaceveilError, Head, Templates
from faceveil.core.templates import concatenate_templates
from faceveil.evaluation.results import InconclusiveReason
from faceveil.evaluation.verdicts import find_gate_failure
from tests.populations import generate_population

pytestmark = pytest.mark.usefixtures("kernel_attackers_only")


def generate_store(seed, subject_count=300, mean=1.5):
    return generate_population(subject_count // 2, subject_count // 2, 2, 24, noise=0.4, mean=mean, spread=2, seed=seed)


def run_audit(templates, head, **options):
    return Audit.model_validate(faceveil.audit(templates, head, **options))


def shuffle_labels(templates):
    genders = np.random.default_rng(0).permutation(templates.gender[::2]).repeat(2)
    return replace(templates, gender=genders)


TRAINING, HELD_OUT = generate_store(0), generate_store(1)


@pytest.fixture(scope="module")
def leaking_head():
    """A keyed linear head, which leaves the dependence of the covariance on gender."""
    return faceveil.fit(TRAINING, "leace").without_key().pad_output(48).with_new_key()


def test_protected_csv_gives_the_verdict_and_gate_of_the_originals(leaking_head, tmp_path, cli):
    leaking_head.save(tmp_path / "head.onnx")
    faceveil.protect(leaking_head, HELD_OUT, tmp_path / "store.csv", keep_labels=True)
    expected = run_audit(HELD_OUT, leaking_head)
    report = tmp_path / "report.html"
    command = ["audit", tmp_path / "store.csv", "--head", tmp_path / "head.onnx"]
    status, output, _ = cli(*command, "--json", "--max-leakage", 0.7, "-o", report)
    result = Audit.model_validate(json.loads(output))
    assert "above the limit of 70.0%" in status
    assert (result.deployed, result.unprotected, report.is_file()) == (True, None, True)
    assert result.leakage.worst == pytest.approx(expected.leakage.worst, abs=0.01)
    assert result.leakage.verdict == expected.leakage.verdict == "leaks"
    assert result.verification.eer == pytest.approx(expected.verification.eer, abs=0.002)
    assert result.unlinkability.same_key.d_sys > 0.8
    assert find_gate_failure(expected, 0.7)
    assert cli(*command, "--max-leakage", 1)[0] == 0


def test_wrong_labels_fail_the_gate_at_any_limit(leaking_head):
    result = run_audit(shuffle_labels(leaking_head.protect(HELD_OUT)), leaking_head)
    assert result.leakage.strongest < 0.6
    assert result.leakage.worst >= leaking_head.record.held_out.leakage > 0.7
    assert InconclusiveReason.LABELS_CONTRADICT_RECORD in result.leakage.doubts
    assert find_gate_failure(result, 1)


@pytest.mark.slow
def test_head_without_a_record_cannot_clear_a_deployed_store(leaking_head):
    head = leaking_head.with_record(held_out=None)
    result = run_audit(shuffle_labels(head.protect(HELD_OUT)), head)
    assert result.leakage.verdict == "inconclusive"
    assert InconclusiveReason.CONTROL_UNAVAILABLE in find_gate_failure(result, 1)


@pytest.mark.slow
def test_accuracy_excludes_the_pairs_of_training_subjects(leaking_head):
    protected = leaking_head.protect(concatenate_templates([TRAINING, generate_store(1, 480)]))
    result = run_audit(protected, leaking_head)
    assert result.verification.source == "held-out subjects"
    training_count = sum(leaking_head.record.people.values())
    assert result.verification.genuine_pairs == 780 - training_count
    assert result.fitted_on_these_people
    older_head = leaking_head.with_record(protected_fingerprints=None)
    assert run_audit(leaking_head.protect(TRAINING), older_head).verification.source == "head record"


@pytest.mark.slow
def test_aggregated_store_is_attacked_as_stored_and_has_the_recorded_accuracy(leaking_head):
    result = run_audit(faceveil.protect(leaking_head, HELD_OUT, aggregate=True, keep_labels=True), leaking_head)
    assert (result.templates, result.verification.source, result.leakage.verdict) == (300, "head record", "leaks")


@pytest.mark.slow
def test_unlabelled_store_is_judged_by_the_protected_auxiliary_data(leaking_head):
    store = replace(leaking_head.protect(HELD_OUT), attributes={})
    assert find_gate_failure(run_audit(store, leaking_head), 1)
    result = run_audit(store, leaking_head, attacker_data=generate_store(2))
    assert result.leakage.from_auxiliary_data
    assert result.leakage.strongest > 0.7
    assert result.irreversibility.with_key.accepted > 0.9
    assert find_gate_failure(result, 0.7)


def test_store_under_another_key_is_refused_with_or_without_its_record(leaking_head):
    for head in (leaking_head, Head.affine(np.eye(24, 12, dtype="f"), np.zeros(12, "f")).pad_output(24)):
        head = head.with_record(method="leace").with_new_key()
        own, other = head.protect(HELD_OUT), head.with_new_key().protect(HELD_OUT)
        with pytest.raises(FaceveilError, match="were protected by"):
            faceveil.audit(other, head)
        for embeddings in (other.embeddings, np.r_[own.embeddings[:-1], other.embeddings[-1:]]):
            with pytest.raises(FaceveilError, match="not under its key"):
                faceveil.audit(Templates(embeddings, identity=own.identity, gender=own.gender), head)


@pytest.mark.slow
def test_function_is_audited_as_a_head():
    result = run_audit(HELD_OUT, lambda embeddings: embeddings[:, :20], fpir=0.05)
    assert (result.deployed, result.leakage.verdict) == (False, "leaks")
    assert result.identification.for_gallery.false_alarm_rate == 0.05
