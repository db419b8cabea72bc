"""The verdicts of an audit, its inconclusive cases, and the inputs that it rejects."""

import json
from dataclasses import replace

import numpy as np
import pytest

import faceveil
from faceveil import FaceveilError, Head, Templates
from faceveil.core.arrays import l2_normalize
from faceveil.core.templates import concatenate_templates
from faceveil.evaluation.results import Audit, InconclusiveReason
from faceveil.evaluation.verdicts import find_gate_failure
from faceveil.methods.training_hashes import add_training_hashes
from tests.populations import add_attribute, generate_population, is_female


def compute_audit(*arguments, **options):
    return Audit.model_validate(faceveil.audit(*arguments, **options))


def audit_with_erased_mean(female_count, male_count, **options):
    """Audit a store whose gender is in its first column, with a head that drops that column."""
    store = generate_population(female_count, male_count, 1, **options)
    embeddings = np.column_stack([np.where(is_female(store), 3, -3), store.embeddings])
    head = Head.affine(np.eye(store.width + 1)[:, 1:], np.zeros(store.width))
    return compute_audit(replace(store, embeddings=embeddings), head)


@pytest.mark.slow
def test_no_leak_verdict_requires_the_power_to_exclude_a_leak():
    small, large = (audit_with_erased_mean(count, count, width=40) for count in (150, 1600))
    assert (small.leakage.verdict, small.leakage.doubts) == ("inconclusive", [InconclusiveReason.NO_POWER])
    assert 400 < small.leakage.people_needed < 1600
    assert (large.leakage.verdict, find_gate_failure(large, 0.6)) == ("no leak found", None)


def test_extrapolated_leakage_fails_the_gate_when_measured_leakage_is_below_the_limit():
    result = audit_with_erased_mean(700, 700, width=96, spread=1.17)
    leakage = result.leakage
    assert leakage.interval[1] < 0.68 < leakage.projected == leakage.worst
    assert "above the limit" in find_gate_failure(result, 0.68)
    assert [point.projected for point in leakage.projected_curve] == sorted(
        point.projected for point in leakage.projected_curve
    )


def test_too_few_subjects_is_inconclusive_and_fails_the_gate(cli, tmp_path):
    generate_population(20, 40, mean=3).save(tmp_path / "few.npz")
    assert "inconclusive (too few people)" in cli("audit", tmp_path / "few.npz", "--max-leakage", 1)[0]


def test_gate_uses_the_higher_upper_bound_of_measured_and_extrapolated_leakage():
    result = audit_with_erased_mean(120, 120, width=16, mean=0.7)
    leakage = result.leakage
    assert leakage.worst_interval[1] == max(leakage.interval[1], leakage.projected_interval[1])
    assert find_gate_failure(result, leakage.worst_interval[1] + 0.001) is None
    assert "above the limit" in find_gate_failure(result, leakage.worst + 0.001)


def test_attack_accuracy_increases_with_averaged_templates_and_training_subjects():
    store, *auxiliary_data = (generate_population(200, 200, 5, noise=1.6, mean=1.0, seed=seed) for seed in (1, 2, 3))
    leakage = compute_audit(store, attacker_data=auxiliary_data).leakage
    assert leakage.averaged[-1].strongest > leakage.strongest + 0.05
    assert leakage.by_training_size[-1].strongest > leakage.by_training_size[0].strongest
    assert min(leakage.other_datasets[name].strongest for name in ("attacker_data", "attacker_data_2")) > 0.62
    threats = [threat.strongest for threat in leakage.by_threat.values()]
    assert threats == sorted(threats)
    assert threats[-1] == leakage.strongest
    assert leakage.floor < 0.58


@pytest.mark.slow
def test_any_column_is_audited_with_binning_and_without_its_rare_classes(cli, tmp_path):
    store = add_attribute(generate_population(165, 165, 2, width=24), count=3, shift=4)
    # Each subject's two samples are 30 years apart.
    age = np.random.default_rng(0).integers(18, 45, 330).repeat(2) + np.tile([0, 30], 330)
    values = store.embeddings + np.outer(age >= 50, 4 * np.eye(24)[20])
    origin = np.where(store.person < 4, "rare", store.column("origin"))
    replace(store, embeddings=values, age=age, origin=origin, camera=origin).save(tmp_path / "t.npz")
    status, output, _ = cli("audit", tmp_path / "t.npz", "--attribute", "Origin", "--attribute", "age", "--json")
    result = json.loads(output)
    origin, age = (result["attributes"][name] for name in ("origin", "age"))
    assert (status, result["leakage"], origin.keys()) == (0, result["attributes"]["gender"], result["leakage"].keys())
    assert (origin["classes"], origin["left_out"], origin["verdict"]) == (list("abc"), {"rare": 4}, "leaks")
    assert (age["classes"], age["chance"]) == (["under 30", "30 to under 50", "50 and over"], pytest.approx(1 / 3))
    assert min(age["strongest"], origin["strongest"]) > 0.55 > 0.42 > max(age["floor"], origin["floor"])
    assert result["not_examined"] == ["ethnicity", "camera"]
    binned = compute_audit(tmp_path / "t.npz", attributes="age", bands=["age=50"], group="age")
    assert binned.attributes["age"].strongest > 0.85
    assert list(binned.fairness.by_group) == binned.attributes["age"].classes == ["under 50", "50 and over"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attributes": ["height"]}, "height"),
        ({"attributes": ["age"], "bands": ["age=50,30"]}, "increasing numbers"),
        ({"bands": ["agee=30"]}, "not among the attributes"),
        ({"attributes": ["serial"]}, "limit is 50"),
        ({"gallery_size": 0}, "at least 1"),
    ],
)
def test_invalid_option_is_rejected_with_its_cause(options, message):
    store = generate_population(30, 30, 1, width=8)
    with pytest.raises(FaceveilError, match=message):
        faceveil.audit(replace(store, age=np.arange(60), serial=[f"s{index}" for index in range(60)]), **options)


@pytest.mark.slow
def test_unlabelled_store_gets_accuracy_and_with_auxiliary_data_model_labelled_leakage():
    store, auxiliary_data = (
        generate_population(count, count, 2, width=32, mean=2.5, seed=seed) for count, seed in ((150, 1), (300, 2))
    )
    head = Head.affine(np.eye(32)[:, :8], np.zeros(8))
    unlabelled = compute_audit(replace(store, attributes={}))
    assert (unlabelled.leakage, unlabelled.not_examined[0]) == (None, "gender")
    assert unlabelled.verification.eer == compute_audit(store).verification.eer
    assert "No attribute" in find_gate_failure(unlabelled, 1)
    true_labelled, model_labelled = (
        compute_audit(templates, head, attacker_data=auxiliary_data).leakage
        for templates in (store, replace(store, attributes={}))
    )
    assert (true_labelled.labeller_accuracy, model_labelled.labeller_accuracy) == (None, pytest.approx(0.97, abs=0.03))
    assert 0.6 < model_labelled.strongest == pytest.approx(true_labelled.strongest, abs=0.03)


def test_misaligned_identities_are_inconclusive_and_rejected_by_fit(cli, tmp_path):
    store = generate_population(150, 150, 3, width=16, mean=2)
    replace(store, embeddings=np.random.default_rng(0).permutation(store.embeddings)).save(tmp_path / "t.npz")
    assert "do not recognise their people" in cli("audit", tmp_path / "t.npz", "--max-leakage", 0.9)[0]
    assert compute_audit(tmp_path / "t.npz").leakage.verdict == "inconclusive"
    with pytest.raises(FaceveilError, match="do not match their identities"):
        faceveil.fit(tmp_path / "t.npz")


def test_duplicate_samples_form_no_mated_pairs():
    originals = generate_population(40, 40, 1, mean=3)
    duplicated = originals.select(np.arange(80).repeat(2))
    duplicated = replace(
        duplicated, embeddings=duplicated.embeddings + 0.02 * np.random.default_rng(0).standard_normal((160, 64))
    )
    measured = compute_audit(duplicated).verification
    assert (measured.eer, measured.copies) == (None, 80)
    with pytest.raises(FaceveilError, match="Duplicates of a sample count as one sample"):
        faceveil.fit(duplicated, "leace")


def build_overfitted_head(store):
    """Return a head that equalizes the genders' sample covariances on `store`, and records it as its training set."""
    values, female_mask = l2_normalize(store.embeddings), is_female(store)
    variance, axes = np.linalg.eigh(np.cov(values[female_mask].T) - np.cov(values[~female_mask].T))
    low, high = np.arange(28), 63 - np.arange(28)
    matrix = axes[:, low] * np.sqrt(variance[high]) + axes[:, high] * np.sqrt(-variance[low])
    head = Head.affine(l2_normalize(matrix.T).T, np.zeros(28)).with_record(method="random-projection")
    return replace(head, record=add_training_hashes(head.record, store.embeddings))


def test_leakage_of_training_subjects_is_measured_separately_and_decides_the_verdict():
    training_set, held_out_set = generate_population(150, 150, 1), generate_population(300, 300, 1, seed=1)
    result = compute_audit(concatenate_templates([training_set, held_out_set]), build_overfitted_head(training_set))
    leakage = result.leakage
    assert (result.people, result.fitted_on_these_people, sum(leakage.fitted.people.values())) == (900, True, 300)
    assert leakage.strongest == leakage.fitted.strongest > 0.75 > 0.58 > leakage.new.strongest
    assert leakage.verdict == "leaks"
    assert leakage.worst_interval[0] > 0.7
    assert compute_audit(held_out_set, build_overfitted_head(training_set)).leakage.fitted is None


def test_recorded_leakage_decides_the_verdict_when_it_exceeds_measured_leakage(head):
    held_out_set = generate_population(110, 110, 1, seed=3, mean=1.5, spread=1.5)
    recorded_leakage = head.record.held_out.attributes["gender"].copy_with(leakage=0.9, interval=(0.88, 0.92))
    leakage = compute_audit(
        held_out_set, head.with_record(held_out=head.record.held_out.copy_with(attributes={"gender": recorded_leakage}))
    ).leakage
    assert (leakage.recorded, leakage.worst, leakage.verdict) == (0.9, 0.9, "leaks")
    assert leakage.strongest < leakage.interval[1] < 0.88


def test_auxiliary_data_must_be_other_subjects_under_the_same_protection(head, caplog):
    store, auxiliary_data = (generate_population(60, 60, 2, seed=seed, noise=0.3) for seed in (1, 2))
    for protected_data in (
        head.with_new_key().protect(auxiliary_data),
        head.with_record(id="another").protect(auxiliary_data),
    ):
        with pytest.raises(FaceveilError, match="same protection"):
            faceveil.audit(head.protect(store), attacker_data=protected_data)
    unrecorded = [
        Templates(templates.embeddings, None, templates.identity, templates.gender)
        for templates in (head.protect(generate_population(200, 200, 2)), head.with_new_key().protect(auxiliary_data))
    ]
    with pytest.raises(FaceveilError, match="different distribution"):
        faceveil.audit(unrecorded[0], attacker_data=unrecorded[1])
    renamed = replace(store, identity=np.char.add("x", store.identity)).select(slice(0, None, 4))
    leakage = compute_audit(store, attacker_data=concatenate_templates([auxiliary_data, renamed])).leakage
    assert leakage.other_datasets["attacker_data"].attacker_people == 120
    assert "60 subjects are among the templates too" in caplog.text


def test_eigendecomposition_size_is_bounded_by_the_row_count_in_high_dimensions(monkeypatch):
    original_eigh, matrix_sizes = np.linalg.eigh, []
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: matrix_sizes.append(len(matrix)) or original_eigh(matrix))
    store = generate_population(30, 30, 2, mean=3)
    high_dimensional = store.embeddings @ np.random.default_rng(0).standard_normal((64, 4096))
    assert compute_audit(replace(store, embeddings=high_dimensional)).leakage.strongest > 0.9
    assert max(matrix_sizes) <= 120
