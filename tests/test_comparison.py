"""`audit` with several heads and protected files, and its output for a paper."""

import csv
import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import faceveil
from faceveil import FaceveilError, Head, Templates
from faceveil.evaluation.audit import run_audit
from faceveil.evaluation.comparison import MethodComparison
from faceveil.evaluation.protected_rows import match_protected_rows
from faceveil.evaluation.store_audit import AuditOptions
from faceveil.io.template_labels import load_labelled_templates
from faceveil.methods.training_hashes import add_training_hashes
from faceveil.report.publication import write_publication
from tests.populations import generate_population, is_female

DIMENSION = 16
TEMPLATES = generate_population(170, 170, 2, width=DIMENSION, noise=0.5, mean=2)
SPECIAL_NAME = "=1+1 & 50%_$x$ #{é中} \\input{nowhere} ~^[*"


def compute_gender_nullspace():
    mean_difference = TEMPLATES.embeddings[is_female(TEMPLATES)].mean(axis=0) - TEMPLATES.embeddings[
        ~is_female(TEMPLATES)
    ].mean(axis=0)
    return np.linalg.svd(mean_difference[None])[2][1:].T


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with three methods: a head that hides gender, its shuffled output, and a lossy projection."""
    directory = tmp_path_factory.mktemp("comparison")
    TEMPLATES.save(directory / "people.npz")
    hiding = Head.affine(compute_gender_nullspace(), np.zeros(DIMENSION - 1))
    # It was fitted on the first 40 subjects of each gender.
    training_embeddings = TEMPLATES.embeddings[TEMPLATES.person % 170 < 40]
    Head(hiding.model, add_training_hashes(hiding.record, training_embeddings)).save(directory / "hiding.onnx")
    order = np.random.default_rng(0).permutation(len(TEMPLATES))
    np.savez(
        directory / "same.npz", embeddings=hiding.transform(TEMPLATES.embeddings)[order], path=TEMPLATES.path[order]
    )
    np.save(directory / "narrow.npy", TEMPLATES.embeddings @ np.linalg.svd(compute_gender_nullspace().T)[2][-4:].T)
    return directory


@pytest.fixture(scope="module")
def comparison(directory):
    files = [directory / "same.npz", directory / "narrow.npy"]
    result = faceveil.audit(directory / "people.npz", [directory / "hiding.onnx"], protected=files)
    return MethodComparison.model_validate(result)


def test_all_methods_are_tested_on_the_same_held_out_subjects(comparison):
    assert comparison.left_out_people == 80
    assert {name: audit.people for name, audit in comparison.sides.items()} == dict.fromkeys(
        ("unprotected", "hiding", "same", "narrow"), 260
    )
    assert comparison.audits["hiding"].leakage.fitted.people == {"female": 40, "male": 40}
    assert all(audit.answers is None for audit in comparison.sides.values())
    assert set(comparison.audits["same"].inputs) == {"templates", "protected"}


def test_different_methods_differ_significantly_and_equivalent_methods_do_not(comparison):
    differences = {
        (difference.measure, difference.first, difference.second): difference for difference in comparison.differences
    }
    assert len(differences) == 12
    assert differences["leakage", "unprotected", "hiding"].real and differences["leakage", "same", "narrow"].real
    assert differences["fnmr", "hiding", "narrow"].real
    assert (
        not differences["leakage", "hiding", "same"].real and not differences["leakage", "unprotected", "narrow"].real
    )
    assert (differences["fnmr", "hiding", "same"].difference, differences["fnmr", "hiding", "same"].p) == (0, 1)
    for (measure, *names), difference in differences.items():
        first, second = (comparison.sides[name] for name in names)
        if measure == "fnmr":
            assert difference.difference == pytest.approx(first.fairness.fnmr - second.fairness.fnmr)
        else:
            assert difference.difference == pytest.approx(
                first.leakage.new.strongest - second.leakage.new.strongest, abs=2e-3
            )


def test_max_leakage_applies_to_each_method_and_one_head_gives_a_single_audit(cli, directory, comparison, monkeypatch):
    monkeypatch.setattr("faceveil.api.audit.compute_audit_result", lambda _: comparison)
    status, stdout, _ = cli("audit", "t", "--head", "a", "--protected", "b", "--max-leakage", 0.9)
    assert re.findall(r"(?m)^faceveil: (\w+): ", status) == ["narrow"]
    assert re.search(r"(?m)^unprotected +hiding +\+\d\d\.\d\*", stdout)
    assert "Attacked without the head, and so more weakly: same and narrow." in " ".join(stdout.split())
    monkeypatch.undo()
    TEMPLATES.select(TEMPLATES.person % 170 >= 150).save(directory / "few.npz")
    single = json.loads(cli("audit", directory / "few.npz", "--head", directory / "hiding.onnx", "--json")[1])
    assert {"leakage", "unprotected", "head", "tradeoff"} <= single.keys()
    assert single.keys().isdisjoint({"audits", "variant", "answers"})


def test_too_few_held_out_subjects_tests_all_subjects_and_flags_the_head():
    subset, plain = TEMPLATES.select(TEMPLATES.person % 170 < 20), Head.affine(np.eye(DIMENSION), np.zeros(DIMENSION))
    fitted = Head(plain.model, add_training_hashes(plain.record, subset.embeddings[10:]))
    audits = run_audit(subset, {"fitted": fitted, "plain": plain}, {}, AuditOptions())
    assert [(audit.people, audit.fitted_on_these_people) for audit in audits.protected.values()] == [
        (40, True),
        (40, False),
    ]
    assert audits.protected["fitted"].leakage.new is None


def test_protected_rows_match_by_path_key_or_order_and_skip_missing_identities():
    rows, keys = np.arange(len(TEMPLATES)), np.arange(len(TEMPLATES)).astype(str)
    source = Templates(
        TEMPLATES.embeddings, TEMPLATES.path, np.where(rows % 7, TEMPLATES.identity, ""), TEMPLATES.gender, id=keys
    )
    values = -TEMPLATES.embeddings
    for protected in (
        Templates(values[::-1], TEMPLATES.path[::-1]),
        Templates(values[::-1], id=keys[::-1]),
        Templates(values),
    ):
        labelled_templates = load_labelled_templates(source)
        assert np.array_equal(
            match_protected_rows(labelled_templates, source, protected, "mine").embeddings, values[rows % 7 > 0]
        )


@pytest.mark.parametrize(
    ("protected", "message"),
    [
        (Templates(TEMPLATES.embeddings[1:]), "has 679 rows for 680 unprotected templates"),
        (TEMPLATES.select(slice(2, None)), "By path, the protected set lacks 2 of the unprotected rows: p0_0000/0.jpg"),
        (replace(TEMPLATES, path=TEMPLATES.identity), "repeated or empty"),
        (Templates(TEMPLATES.embeddings, identity=TEMPLATES.identity[::-1]), "Matched in order, 680 rows"),
    ],
)
def test_unmatched_protected_rows_are_rejected(protected, message):
    with pytest.raises(FaceveilError, match=message):
        faceveil.audit(TEMPLATES, protected=protected)


@pytest.fixture(scope="module")
def paper(comparison, directory):
    audit = comparison.audits["hiding"].copy_with(variant=SPECIAL_NAME)
    renamed = comparison.copy_with(
        audits={SPECIAL_NAME: audit}, unprotected=comparison.unprotected.copy_with(drawn=True)
    )
    write_publication(renamed, directory / "paper", 80)
    return renamed, directory / "paper"


def test_publication_has_column_width_figures_and_escaped_tidy_tables(paper):
    comparison, directory = paper
    figures = sorted(directory.glob("*.pdf"))
    assert {"privacy-accuracy", "det"} <= {file.stem for file in figures}
    for file in figures:
        box = re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", file.read_bytes())
        width = re.search(r'<svg[^>]* width="([\d.]+)pt', file.with_suffix(".svg").read_text(encoding="utf-8"))
        assert [float(match[1]) * 25.4 / 72 for match in (box, width)] == pytest.approx([80, 80], abs=0.1)
    with (directory / "results.csv").open(encoding="utf-8") as file:
        rows = {(row["method"], row["measure"]): row for row in csv.DictReader(file)}
    leakage = comparison.audits[SPECIAL_NAME].leakage
    assert [float(rows[f"'{SPECIAL_NAME}", "Leakage"][key]) for key in ("value", "low", "high")] == [
        leakage.worst,
        *leakage.worst_interval,
    ]
    assert all(
        "synthetic faces" in (directory / name).read_text(encoding="utf-8") for name in ("det.svg", "results.tex")
    )
    assert "the same 520 templates of 260 subjects" in (directory / "protocol.txt").read_text(encoding="utf-8")
    assert not any(r"\input{nowhere}" in file.read_text(encoding="ascii") for file in directory.glob("*.tex"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, as in Debian's texlive-latex-base")
def test_latex_preview_compiles(paper, tmp_path):
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", f"-output-directory={tmp_path}", "preview.tex"]
    process = subprocess.run(command, cwd=paper[1], capture_output=True, stdin=subprocess.DEVNULL, check=False)
    assert process.returncode == 0, process.stdout
    assert (tmp_path / "preview.pdf").stat().st_size > 10_000


def test_publication_replaces_only_files_in_its_manifest(paper, tmp_path):
    comparison, directory = paper
    (tmp_path / "results.tex").write_text("mine")
    with pytest.raises(FaceveilError, match="holds other files"):
        faceveil.audit(TEMPLATES, paper=tmp_path)
    second_directory = shutil.copytree(directory, tmp_path / "again")
    (second_directory / "notes.txt").write_text("mine")
    write_publication(comparison.copy_with(audits={}, differences=[]), second_directory, 80)
    assert [(second_directory / name).exists() for name in ("notes.txt", "det.pdf", "differences.tex")] == [
        True,
        True,
        False,
    ]
