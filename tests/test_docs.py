"""The manual's commands and examples, run as they are written."""

import csv
import json
import re
import shutil

import numpy as np
import openpyxl
import pytest

import faceveil
from faceveil.cli import build_parser
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from tests.conftest import ROOT, SYNTHETIC_BACKBONE_PATH
from tests.fairface import create_synthetic_rows, serve_fairface
from tests.pages import read_code_blocks, read_commands

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    assert all(build_parser().parse_args(command).run for command in read_commands(page))
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"(?m)^#+ (.+)", (page.parent / target).read_text(encoding="utf-8"))
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A directory with `images` and `labels.csv`: 44 synthetic subjects with 2 samples each."""
    write_synthetic_dataset(directory := tmp_path_factory.mktemp("docs") / "drawn", 44, 2, seed=9)
    return directory


@pytest.fixture
def run_commands(cli, tmp_path, monkeypatch):
    """A function that runs the `faceveil` commands of a page in a directory with `backbone.onnx`."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(SYNTHETIC_BACKBONE_PATH, "backbone.onnx")

    def run_page_commands(page):
        for command in read_commands(ROOT / page):
            status, _, error = cli(*command)
            assert status == 0, error

    return run_page_commands


def run_python_examples(page):
    for example in read_code_blocks(ROOT / page, "python"):
        exec(example, {})


@pytest.mark.slow
def test_readme_protects_an_unlabelled_store_with_one_template_a_subject(run_commands, dataset, tmp_path):
    embeddings = faceveil.embed(dataset, "backbone.onnx").select_first_samples(1).embeddings
    with (tmp_path / "export.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "embedding"], *enumerate(embeddings.tolist(), 1000)])
    write_synthetic_dataset(tmp_path / "auxiliary", 200, 1, seed=10)
    with serve_fairface(create_synthetic_rows(tmp_path / "auxiliary")) as server:
        run_commands("README.md")
    assert len(server.requested_paths) == 3
    assert (tmp_path / "report.html").exists()
    protected = list(csv.DictReader((tmp_path / "protected.csv").read_text().splitlines()))
    assert list(protected[0]) == ["id", "embedding"]
    assert [int(row["id"]) for row in protected] == list(range(1000, 1044))
    expected = faceveil.Head.load("head.onnx").transform(embeddings)
    assert np.allclose([json.loads(row["embedding"]) for row in protected], expected, atol=1e-5)


@pytest.mark.usefixtures("run_commands")
def test_readme_python_example_runs(dataset, tmp_path):
    shutil.copytree(dataset / "images", "photos")
    workbook = openpyxl.Workbook()
    for line in (dataset / "labels.csv").read_text().split():
        workbook.active.append(line.split(","))
    workbook.save("people.xlsx")
    run_python_examples("README.md")
    assert all((tmp_path / name).exists() for name in ("templates.h5", "report.html"))


@pytest.mark.slow
def test_tutorial_commands_run(run_commands, dataset, tmp_path):
    shutil.copytree(dataset, "data/sources/drawn")
    run_commands("docs/tutorial.md")
    assert (tmp_path / "report.html").exists()
    assert faceveil.Templates.load("protected.h5").record.protection == faceveil.Head.load("head.onnx").protection


def test_deployment_commands_and_example_run(run_commands, dataset, tmp_path):
    faceveil.embed(dataset, "backbone.onnx", output="templates.h5")
    run_commands("docs/how-to/deployment.md")
    run_python_examples("docs/how-to/deployment.md")
    assert (tmp_path / "private.onnx").exists()
    assert [len(faceveil.Templates.load(name)) for name in ("renewed.h5", "enrolled.h5")] == [88, 44]
