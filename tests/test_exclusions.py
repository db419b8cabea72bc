"""Which subjects and rows an audit and a fit include, and how they report the others."""

import json
from dataclasses import replace

import numpy as np
import pytest

import faceveil
from tests.populations import apply_spectrum, generate_population

pytestmark = pytest.mark.usefixtures("kernel_attackers_only")


def build_store(sample_count=2, subject_count=80, dimension=32):
    return generate_population(subject_count // 2, subject_count // 2, sample_count, dimension, noise=0.4, mean=2)


def add_gender_classes(store, subject_counts):
    """Give the first subjects further gender values, and move the first of those classes away from all others."""
    values = np.repeat(list(subject_counts), list(subject_counts.values()))
    genders = np.where(store.person < len(values), values[store.person % len(values)], store.gender)
    embeddings = store.embeddings.copy()
    embeddings[genders == values[0], 0] += 4
    return replace(store, embeddings=embeddings, gender=genders)


def test_gender_value_with_enough_subjects_is_a_class_and_the_others_are_reported(cli, tmp_path):
    store = generate_population(120, 40, 1, 32, mean=2.5)
    add_gender_classes(store, {"nonbinary": 30, "Non-Binary": 10, "agender": 3, "": 4}).save(tmp_path / "store.npz")
    _, output, _ = cli("audit", tmp_path / "store.npz", "--json", "-o", tmp_path / "report.html")
    leakage = json.loads(output)["leakage"]
    assert leakage["people"] == {"female": 73, "male": 40, "nonbinary": 40}
    assert (leakage["left_out"], leakage["unlabelled_people"]) == ({"agender": 3}, 4)
    assert leakage["paper"] > 0.85
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "too few subjects (agender: 3)" in report
    assert "missing or contradictory (4)" in report


@pytest.mark.parametrize(
    ("method", "settings", "expected_classes"),
    [
        ("leace", {"select_by": "paper"}, ["female", "male", "nonbinary"]),
        pytest.param("angular", {"epochs": 1}, ["female", "male"], marks=pytest.mark.slow),
    ],
)
def test_fit_uses_the_gender_classes_that_its_method_is_defined_for(method, settings, expected_classes):
    store = add_gender_classes(generate_population(80, 40, 2, 8, noise=0.3, mean=2), {"nonbinary": 40})
    assert list(faceveil.fit(store, method, **settings).record.people) == expected_classes


@pytest.mark.parametrize("catch_all_id", ["-1", "Unknown - Other"])
def test_id_whose_samples_do_not_match_is_named_and_excluded(catch_all_id, caplog):
    store = build_store()
    is_unassigned = store.person % 5 == 0
    result = faceveil.audit(replace(store, identity=np.where(is_unassigned, catch_all_id, store.identity)))
    assert result["verification"]["genuine_pairs"] == 64
    assert result["exclusions"][0]["rows"] == (np.flatnonzero(is_unassigned) + 1).tolist()
    assert f"The ids are: '{catch_all_id}'" in caplog.text


def test_fit_excludes_an_id_whose_samples_do_not_match():
    store = build_store()
    identity = np.where((store.person % 4 == 0) & (store.gender == "male"), "-1", store.identity)
    expected = faceveil.fit(store.select(identity != "-1"), "leace").record
    actual = faceveil.fit(replace(store, identity=identity), "leace").record
    assert (actual.people, actual.held_out.eer) == (expected.people, expected.held_out.eer)


def test_subjects_with_many_noisy_samples_are_not_excluded():
    assert faceveil.audit(replace(generate_population(40, 40, 6, noise=1.2), attributes={}))["templates"] == 480


def test_repeated_vector_is_excluded_with_row_numbers_of_the_file(caplog):
    store = build_store()
    embeddings, identity = store.embeddings.copy(), store.identity.copy()
    embeddings[5::10], identity[:2] = embeddings[5], ""
    result = faceveil.audit(replace(store, embeddings=embeddings, identity=identity))
    assert result["templates"] == 160 - 2 - 16
    assert [exclusion["rows"] for exclusion in result["exclusions"]] == [[1, 2], list(range(6, 161, 10))]
    assert "one vector is repeated" in caplog.text
    assert "--person-column" not in caplog.text


def test_rows_of_another_backbone_are_named_and_fail_the_gate(cli, tmp_path):
    store = generate_population(150, 150, 1, 128, mean=3)
    is_foreign = store.person % 10 == 0
    embeddings = np.where(
        is_foreign[:, None], apply_spectrum(store, seed=7).embeddings, apply_spectrum(store).embeddings
    )
    replace(store, embeddings=embeddings).save(tmp_path / "store.npz")
    status, output, _ = cli("audit", tmp_path / "store.npz", "--max-leakage", 1)
    assert "another backbone" in str(status)
    assert "Excluded: 30 templates (rows 1, 11, 21, 31, 41 and 25 more)" in output
