"""End-to-end runs of the pipeline and of its commands, each in a project of its own."""

import csv
import re

import numpy as np
import pytest

import faceveil
from benchmarks.results import BACKBONES
from faceveil.core.arrays import l2_normalize
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from tests.conftest import ROOT, run_program
from tests.populations import generate_population
from tests.projects import (
    add_backbone,
    assert_recovers,
    create_checkout_project,
    edit_params,
    parse_executed_stages,
    read_summary,
    run_stages,
    update_options,
    update_params,
    write_low_dimensional_backbone,
)

pytestmark = pytest.mark.slow

NETWORK = """
import torch

def fit(embeddings, labels, people, width):
    layer = torch.nn.Linear(embeddings.shape[1], width, bias=False)
    torch.nn.init.eye_(layer.weight)
    return torch.nn.Sequential(layer, torch.nn.Dropout(), torch.nn.Tanh())
"""


def test_stages_recover_from_a_kill_and_a_full_disk_and_a_backbone_can_be_added_and_removed(tmp_path):
    project = create_checkout_project(tmp_path)
    assert_recovers(project, ("backbone", "prepare", "align", "extract", "unprotected", "train", "evaluate", "report"))
    expected_stages = add_backbone(project)
    assert run_stages(project, "repro") == expected_stages
    assert set(read_summary(project)["bgr"]) == {"unprotected", "angular"}
    edit_params(project, lambda params: params["backbones"].pop("bgr"))
    assert run_stages(project, "repro") == {"report"}
    assert "bgr" not in read_summary(project)


def test_torch_module_runs_as_a_custom_method_and_paper_reruns_no_other_stage(tmp_path):
    (store := generate_population(70, 70, 2, width=32, mean=2)).save(tmp_path / "t.npz")
    project = faceveil.init(tmp_path / "project", templates=tmp_path / "t.npz")
    (project / "methods" / "network.py").write_text(NETWORK)
    update_params(project, methods=["angular", "network"], own_methods={"network": {"width": 12}})
    update_options(project, "angular", epochs=2)
    run_stages(project, "repro")
    head = faceveil.Head.load(project / "models/own/network/templates.onnx")
    assert head.transform(store.embeddings) == pytest.approx(np.tanh(l2_normalize(store.embeddings)[:, :12]), abs=1e-5)

    update_params(project, paper={"ieee": 89})
    assert run_stages(project, "repro") == {"paper@ieee"}
    directory = project / "metrics/paper/ieee/own/templates"
    with (directory / "results.csv").open() as file:
        eers = {row["method"]: float(row["value"]) for row in csv.DictReader(file) if row["measure"] == "EER"}
    assert eers == pytest.approx(
        {name: results["templates"]["eer"] for name, results in read_summary(project)["own"].items()}, abs=1e-4
    )
    assert (directory / "privacy-accuracy.pdf").is_file()


def test_audit_command_compares_a_head_and_a_protected_file_in_html_and_paper_figures(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (store := generate_population(110, 110, 2, width=32, mean=2)).save("t.npz")
    faceveil.fit(generate_population(60, 60, 3, width=32, mean=2, seed=1), budget=6, allow_leakage=True).save(
        "veil.onnx"
    )
    np.save("half.npy", store.embeddings[:, :16])
    methods = ("--head", "veil.onnx", "--protected", "half.npy")
    status, stdout, _ = cli("audit", "t.npz", *methods, "-o", "page.html", "--paper", "paper", "--column-mm", 84)
    assert status == 0
    for text in (stdout, (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert all(word in text for word in ("veil", "half", "Holm", "Extrapolated leakage"))
    assert {"privacy-accuracy.pdf", "map-2-half.svg", "equal-eer.tex"} <= {
        file.name for file in tmp_path.glob("paper/*")
    }


def test_results_benchmark_runs_both_protocols_and_resumes(tmp_path):
    data = tmp_path / "inputs"
    write_synthetic_dataset(data / "data/lfw", 110, 2, seed=7)
    write_synthetic_dataset(tmp_path / "auxiliary_data", 90, 2, seed=8)
    (data / "backbones").mkdir()
    for name in BACKBONES:
        write_low_dimensional_backbone(model := data / "backbones" / f"{name}.onnx")
    auxiliary_data = faceveil.embed(
        tmp_path / "auxiliary_data/images", model, labels=tmp_path / "auxiliary_data/labels.csv"
    )
    for name in BACKBONES:
        source = np.where(auxiliary_data.person < 70, "celeba", "utkface")
        auxiliary_data.save(data / "data/reference" / f"{name}.npz", beside={"source": source})
    command = ("python", "-m", "benchmarks.results", data, tmp_path / "out", "--backbones", BACKBONES[-1])
    first, second = (run_program(*command, "--methods", "leace", cwd=ROOT) for _ in range(2))
    assert parse_executed_stages(first.stderr).count("align@lfw") == 1
    assert (parse_executed_stages(second.stderr), second.stdout) == ([], first.stdout)
    assert ">leace<" in (tmp_path / "out/privacy-accuracy.svg").read_text()
    within, across = first.stdout.split("## From CelebA to LFW")
    assert "of 110 subjects" in across and "of 110 subjects" not in within
    assert all(re.search(rf"\| {BACKBONES[-1]} \| leace \| \d", part) for part in (within, across))
