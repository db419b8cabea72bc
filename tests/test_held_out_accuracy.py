"""Accuracy and thresholds never come from a head's training pairs, and are the same in every output."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import faceveil
from faceveil import Audit, Head
from faceveil.core.templates import concatenate_templates
from faceveil.evaluation.head_fitting import fit_head
from faceveil.evaluation.training_data import prepare_training_data
from faceveil.methods.veil import VeilOptions
from faceveil.report import plots
from faceveil.report.page import write_html_report
from tests import oracles
from tests.populations import generate_population

DIMENSION, FMR_KEY = 32, "0.001"


def create_store(subject_count, seed, noise=0.8):
    return generate_population(subject_count // 2, subject_count // 2, 2, DIMENSION, noise=noise, mean=1.5, seed=seed)


def normalize_whitespace(text):
    return " ".join(text.split())


def compute_scores(head, templates):
    return oracles.compute_all_pair_scores(head.transform(templates.embeddings), templates.identity)


def remove_record_fields(head, *names):
    """Return the head as a release without those fields of `held_out` would have written it."""
    held_out = {key: value for key, value in head.record["held_out"].items() if key not in names}
    return head.with_record(held_out=held_out, selection=None)


def render_page(result, path, monkeypatch):
    monkeypatch.setattr(plots, "render_svg_figure", lambda *_: "")
    write_html_report([Audit.model_validate(result)], path)
    return normalize_whitespace(path.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def training_store():
    return create_store(200, seed=1)


@pytest.fixture(scope="module")
def fitted_head(training_store):
    return faceveil.fit(training_store, budget=1.5, width=DIMENSION, allow_leakage=True)


@pytest.fixture(scope="module")
def unlabelled_store(training_store):
    """Without labels an audit runs no attack, and measures accuracy alone."""
    return replace(training_store, attributes={})


def test_audit_of_training_set_reports_threshold_and_cost_of_fit(
    cli, training_store, unlabelled_store, fitted_head, tmp_path, monkeypatch
):
    result, held_out = faceveil.audit(training_store, fitted_head), fitted_head.record.held_out
    threshold, fnmr = fitted_head.threshold(0.001), held_out.fnmr_at_far[FMR_KEY]
    assert (result["fairness"]["shared_threshold"], result["fairness"]["fnmr"]) == pytest.approx((threshold, fnmr))
    assert result["verification"]["threshold_at_far"] == held_out.threshold_at_far
    assert result["unprotected"]["fairness"]["fnmr"] == pytest.approx(held_out.unprotected_fnmr_at_far[FMR_KEY])
    assert (result["verification"]["eer"], result["verification"]["source"]) == (held_out.eer, "head record")
    assert result["unprotected"]["verification"]["eer"] == held_out.unprotected_eer
    assert result["identification"]["for_gallery"]["threshold"] == fitted_head.search_threshold(0.01, 200)
    # Both classes have 100 subjects with one mated pair each.
    assert np.mean([result["fairness"][key]["fnmr"] for key in ("female", "male")]) == pytest.approx(fnmr)

    fitted_head.save(tmp_path / "head.onnx")
    unlabelled_store.save(tmp_path / "store.h5")
    audit_output = normalize_whitespace(cli("audit", tmp_path / "store.h5", "--head", tmp_path / "head.onnx")[1])
    head_output = normalize_whitespace(cli("inspect", tmp_path / "head.onnx")[1])
    page = render_page(result, tmp_path / "page.html", monkeypatch)
    low, high = result["fairness"]["fnmr_interval"]
    for text in (audit_output, head_output, page):
        assert f"{100 * fnmr:.2f} % ({100 * low:.2f} to {100 * high:.2f} %)" in text
        assert f"{threshold:.3f}" in text and "cosine similarity" in text
    assert "its record of held-out pairs" in audit_output and "its record of held-out pairs" in page


def test_recorded_fnmr_interval_contains_fnmr_of_held_out_subjects(unlabelled_store, fitted_head):
    rates = faceveil.audit(unlabelled_store, fitted_head)["fairness"]
    assert rates["shared_threshold"] == pytest.approx(fitted_head.threshold(0.001))
    mated, non_mated = compute_scores(fitted_head, create_store(1000, seed=2))
    low, high = rates["fnmr_interval"]
    assert low < (mated < rates["shared_threshold"]).mean() < high
    assert (non_mated >= rates["shared_threshold"]).mean() == pytest.approx(0.001, rel=0.8)
    assert "female" not in rates


@pytest.mark.parametrize(("includes_training_set", "source"), [(True, "held-out subjects"), (False, "store")])
def test_held_out_subjects_are_measured_at_head_threshold(training_store, fitted_head, includes_training_set, source):
    held_out = create_store(260, seed=3, noise=1)
    store = concatenate_templates([training_store, held_out]) if includes_training_set else held_out
    head = fitted_head.with_record(summary=None)  # The distribution check of each row is not under test.
    result, threshold = faceveil.audit(replace(store, attributes={}), head), head.threshold(0.001)
    mated, non_mated = compute_scores(fitted_head, held_out)
    rates = result["fairness"]
    assert (rates["shared_threshold"], rates["fnmr"]) == pytest.approx((threshold, (mated < threshold).mean()))
    assert rates["fmr"] == pytest.approx((non_mated >= threshold).mean(), abs=1e-5)
    assert result["unprotected"]["fairness"]["fmr"] == pytest.approx(rates["fmr"])
    assert (result["verification"]["genuine_pairs"], result["verification"]["source"]) == (260, source)
    assert result["verification"]["threshold_at_far"][FMR_KEY] == pytest.approx(threshold)


@pytest.mark.parametrize(
    ("missing_fields", "has_fnmr"),
    [(["accuracy"], True), (["accuracy", "fnmr_at_far", "unprotected_fnmr_at_far", "search"], False)],
)
def test_older_head_reports_its_summary_fields(
    unlabelled_store, fitted_head, missing_fields, has_fnmr, tmp_path, monkeypatch
):
    held_out = fitted_head.record.held_out
    result = faceveil.audit(unlabelled_store, remove_record_fields(fitted_head, *missing_fields))
    assert result["verification"]["eer"] == held_out.eer
    assert result["fairness"]["fnmr"] == (held_out.fnmr_at_far[FMR_KEY] if has_fnmr else None)
    assert result["fairness"]["shared_threshold"] == held_out.threshold_at_far[FMR_KEY]
    assert "This older head records no intervals" in render_page(result, tmp_path / "page.html", monkeypatch)


def test_accuracy_is_unmeasured_without_held_out_pairs(unlabelled_store, fitted_head, tmp_path, monkeypatch):
    result = faceveil.audit(unlabelled_store, fitted_head.with_record(held_out=None, selection=None))
    assert (result["verification"]["eer"], result["fairness"]["fnmr"], result["identification"]) == (None, None, None)
    assert "records no held-out accuracy" in render_page(result, tmp_path / "page.html", monkeypatch)


def test_comparison_excludes_training_pairs_from_paired_tests(cli, unlabelled_store, fitted_head, tmp_path):
    unlabelled_store.save(tmp_path / "store.h5")
    fitted_head.save(tmp_path / "fitted.onnx")
    Head.affine(np.eye(DIMENSION)[:, :16], np.zeros(16)).save(tmp_path / "external.onnx")
    heads = ["--head", tmp_path / "fitted.onnx", "--head", tmp_path / "external.onnx"]
    result = json.loads(cli("audit", tmp_path / "store.h5", *heads, "--json")[1])
    assert [(difference["first"], difference["second"]) for difference in result["differences"]] == [
        ("unprotected", "external")
    ]
    assert result["audits"]["fitted"]["verification"]["eer"] == fitted_head.record.held_out.eer
    output = normalize_whitespace(cli("audit", tmp_path / "store.h5", *heads)[1])
    assert "fitted was fitted on tested subjects, so its accuracy is from its record" in output


def test_every_printed_threshold_names_its_score(cli, unlabelled_store, tmp_path):
    unlabelled_store.save(tmp_path / "store.h5")
    output = normalize_whitespace(cli("audit", tmp_path / "store.h5")[1])
    score_names = re.findall(r"(?:threshold -?\d\.\d+|Thresholds)(?: \(([\w ]+)\))?", output)
    assert score_names == ["cosine similarity"] * 3


def test_one_subject_with_all_samples_is_reported_as_lacking_non_mated_pairs(cli, tmp_path):
    replace(generate_population(1, 0, 12, DIMENSION), attributes={}).save(tmp_path / "store.h5")
    assert "all templates belong to one subject" in normalize_whitespace(cli("audit", tmp_path / "store.h5")[1])


def test_folds_are_stratified_by_class_of_last_samples_only():
    store = generate_population(60, 60, 3, 16, noise=0.4, mean=1.5)
    has_glasses = (np.arange(len(store)) % 3 == 2) & (store.person % 6 == 0)
    store = replace(store, glasses=np.where(has_glasses, "yes", "no"))
    head = faceveil.fit(store, "leace", hide="glasses", seed=23)
    assert head.record.held_out.people["yes"] == 5


def test_threshold_without_auxiliary_data_gives_its_fmr_on_average():
    held_out, fmrs = create_store(600, seed=2), []
    for seed in (3, 4, 5, 6):
        options = VeilOptions(budget=1.5, width=DIMENSION)
        head = fit_head("veil", options, prepare_training_data(create_store(200, seed), options, []))
        fmrs.append((compute_scores(head, held_out)[1] >= head.threshold(0.001)).mean())
    assert np.mean(fmrs) == pytest.approx(0.001, rel=0.25)
