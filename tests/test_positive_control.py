"""The gate passes only templates whose labels were verified, and only for what the audit examined."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest

import faceveil
from faceveil import Audit, FaceveilError, Head, Templates
from faceveil.evaluation.verdicts import find_gate_failure
from tests.populations import add_attribute, generate_population

pytestmark = pytest.mark.usefixtures("kernel_attackers_only")
DIMENSION, SUBJECT_COUNT, LIMIT = 16, 260, 0.8
IDENTITY_HEAD = Head.affine(np.eye(DIMENSION), np.zeros(DIMENSION))


def build_store(sample_count=1, seed=0, subject_count=SUBJECT_COUNT):
    """Return unprotected templates that reveal gender with a balanced accuracy of about 97 %."""
    half = subject_count // 2
    return generate_population(half, half, sample_count, DIMENSION, noise=0.3, mean=2, seed=seed)


def build_erasing_head():
    """Return a head that removes the only direction in which `generate_population` separates the genders."""
    rotation = np.linalg.qr(np.random.default_rng(99).standard_normal((DIMENSION, DIMENSION)))[0]
    return Head.affine(rotation[1:].T, np.zeros(DIMENSION - 1))


def compute_audit(*arguments, **options):
    return Audit.model_validate(faceveil.audit(*arguments, **options))


def write_csv(path, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def write_templates_csv(path, templates, **columns):
    return write_csv(path, **columns, embedding=[json.dumps(row) for row in templates.embeddings.tolist()])


def write_corrupted_join(directory, corruption, sample_count, random):
    """Write unprotected templates, and a label file that `corruption` joins to the wrong rows. Return both paths."""
    store = build_store(sample_count, seed=int(random.integers(1000)))
    user_ids, genders = np.arange(SUBJECT_COUNT) + 1, store.gender[::sample_count]
    labels_path, templates_path = directory / "labels.csv", directory / "templates.csv"
    if corruption in ("shuffle", "shift"):
        # The files are joined by row order, and the label file is in another order.
        order = random.permutation(SUBJECT_COUNT).repeat(sample_count) * sample_count
        order += np.tile(np.arange(sample_count), SUBJECT_COUNT)
        label_order = np.roll(order, random.integers(1, 8)) if corruption == "shift" else random.permutation(order)
        np.save(templates_path := directory / "templates.npy", store.embeddings[order])
        write_csv(labels_path, identity=store.identity[label_order], gender=store.gender[label_order])
        return templates_path, labels_path
    if corruption == "wrong key":
        keys = random.permutation(user_ids)
    else:
        # Of the keys, 20 % are not among the templates, and 20 to 60 % belong to another subject.
        keys, indices = user_ids.copy(), random.permutation(SUBJECT_COUNT)
        wrong_indices = indices[: int(random.uniform(0.2, 0.6) * SUBJECT_COUNT)]
        keys[wrong_indices] = keys[np.roll(wrong_indices, 1)]
        keys[indices[-SUBJECT_COUNT // 5 :]] += SUBJECT_COUNT
    write_templates_csv(templates_path, store, user_id=user_ids.repeat(sample_count))
    return templates_path, write_csv(labels_path, user_id=keys, gender=genders)


@pytest.mark.slow
@pytest.mark.parametrize("sample_count", [1, 2])
@pytest.mark.parametrize("corruption", ["shuffle", "shift", "wrong key", "partial overlap"])
def test_gate_never_passes_unprotected_templates_with_a_corrupted_join(cli, tmp_path, corruption, sample_count):
    random = np.random.default_rng([0, sample_count, len(corruption)])
    templates_path, labels_path = write_corrupted_join(tmp_path, corruption, sample_count, random)
    IDENTITY_HEAD.save(tmp_path / "identity.onnx")
    arguments = ("--labels", labels_path, "--head", tmp_path / "identity.onnx", "--max-leakage", LIMIT, "--json")
    status, output, _ = cli("audit", templates_path, *arguments)
    assert "inconclusive" in str(status) or "above the limit" in str(status)
    result = Audit.model_validate_json(output)
    assert find_gate_failure(result.unprotected, LIMIT) is not None
    assert {result.leakage.verdict, result.unprotected.leakage.verdict} <= {"leaks", "inconclusive"}


def test_gate_passes_an_effective_head_with_correct_labels():
    result = compute_audit(build_store(), build_erasing_head())
    assert find_gate_failure(result, LIMIT) is None
    assert result.leakage.control_accuracy > 0.9


@pytest.mark.parametrize("error_rate", [0.2, 0.3])
def test_partly_wrong_labels_do_not_pass_a_head_that_protects_nothing(error_rate):
    store = build_store(subject_count=500)
    is_wrong = np.arange(len(store)) % 10 < 10 * error_rate
    result = compute_audit(replace(store, gender=np.where(is_wrong, store.gender[::-1], store.gender)), IDENTITY_HEAD)
    assert result.leakage.worst_interval[1] < 0.88
    assert find_gate_failure(result, 0.88) is not None


def test_fit_refuses_templates_that_do_not_reveal_gender():
    store = build_store(2)
    genders = np.random.default_rng(0).permutation(store.gender[::2]).repeat(2)
    with pytest.raises(FaceveilError, match="positive control failed"):
        faceveil.fit(replace(store, gender=genders), "leace")


def test_protected_rows_in_another_order_fail_the_gate():
    store = build_store()
    protected = build_erasing_head().transform(store.embeddings)
    assert find_gate_failure(compute_audit(store, protected=protected), LIMIT) is None
    shuffled = np.random.default_rng(0).permutation(store.embeddings)
    assert "may not correspond" in str(find_gate_failure(compute_audit(store, protected=shuffled), LIMIT))


def test_attributes_that_the_head_hides_are_examined_or_fail_the_gate():
    head = build_erasing_head().with_record(options={"hide": ["gender", "origin"]})
    assert "origin, which was not examined" in str(find_gate_failure(compute_audit(build_store(), head), LIMIT))
    result = compute_audit(add_attribute(build_store(), count=2, shift=5), head)
    assert list(result.attributes) == ["gender", "origin"]
    assert find_gate_failure(result, LIMIT) is not None


def test_protected_csv_without_its_head_has_unknown_protection(cli, tmp_path):
    store = build_store()
    protected = Templates(build_erasing_head().transform(store.embeddings))
    path = write_templates_csv(tmp_path / "protected.csv", protected, identity=store.identity, gender=store.gender)
    status, output, _ = cli("audit", path, "--max-leakage", 0.9)
    assert "inconclusive" in str(status)
    assert "Protection unknown" in output
    assert "Threat model not evaluated: an attacker with the head" in output
    assert "faceveil fit" not in output


def test_protected_file_without_its_head_fails_the_gate():
    store = build_store()
    protected = build_erasing_head().with_record(method="leace").protect(store)
    assert "needs the unprotected templates" in str(find_gate_failure(compute_audit(protected), 0.9))


def test_model_labelled_leakage_does_not_exceed_the_leakage_with_true_labels():
    store, auxiliary = (add_attribute(build_store(seed=seed, subject_count=400), count=2, shift=1.2) for seed in (1, 2))
    true_labelled, model_labelled = (
        compute_audit(templates, attributes="origin", attacker_data=auxiliary).attributes["origin"]
        for templates in (store, replace(store, attributes={}))
    )
    assert 0.6 < model_labelled.strongest <= model_labelled.worst <= model_labelled.labeller_accuracy < 0.8
    assert model_labelled.strongest <= true_labelled.interval[1]
