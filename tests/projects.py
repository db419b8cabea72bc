"""Helpers that create small projects, and run DVC and stage scripts in them."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
from unittest import mock

import numpy as np
import onnx
from ruamel.yaml import YAML

import faceveil
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from tests.conftest import ROOT, SYNTHETIC_BACKBONE_PATH, run_program


def edit_params(project, change):
    """Apply the function `change` to the content of the project's params.yaml."""
    params = YAML().load(project / "params.yaml")
    change(params)
    YAML().dump(params, project / "params.yaml")


def update_params(project, **values):
    edit_params(project, lambda params: params.update(values))


def update_options(project, method, **values):
    edit_params(project, lambda params: params["options"][method].update(values))


def commit_all(project):
    subprocess.run("git add -A && git commit -qm change", shell=True, cwd=project, check=True)


def run_dvc(project, *command):
    """Return the stdout of a DVC command, which must succeed without a warning."""
    process = run_program("dvc", *command, cwd=project)
    assert "WARNING" not in process.stdout + process.stderr, process.stdout + process.stderr
    return process.stdout


def parse_executed_stages(dvc_output):
    return re.findall(r"Running stage '(.+)'", dvc_output)


def run_stages(project, *command):
    """Run a DVC command, and return the names of the stages that it executed."""
    return set(parse_executed_stages(run_dvc(project, *command)))


def run_script(stage, *arguments):
    """Run the checkout's script of `stage` in this process, in the working directory."""
    script = str(ROOT / "stages" / f"{stage}.py")
    with mock.patch("sys.argv", [script, *arguments]):
        runpy.run_path(script, run_name="__main__")


def read_summary(project):
    return json.loads((project / "metrics" / "summary.json").read_text())


def write_low_dimensional_backbone(file):
    """Write the sample's backbone with its output truncated to 48 dimensions, which makes every audit fast."""
    model = onnx.load(SYNTHETIC_BACKBONE_PATH)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(48), "indices"))
    model.graph.node.append(onnx.helper.make_node("Gather", ["embeddings", "indices"], ["truncated"], axis=1))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("truncated", onnx.TensorProto.FLOAT, ["N", 48]))
    onnx.save(model, file)


def create_checkout_project(directory):
    """Create a project on photos in `directory / "own"`. As in a checkout, its stages depend on the library."""
    write_low_dimensional_backbone(model := directory / "drawn.onnx")
    write_synthetic_dataset(directory / "own", 110, 2, seed=7)
    project = faceveil.init(
        directory / "project", photos=directory / "own/images", labels=directory / "own/labels.csv", backbone=model
    )
    shutil.copytree(ROOT / "faceveil", project / "faceveil", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "dvc.yaml", project)
    update_params(project, attributes=["gender", "complexion"])
    update_options(project, "angular", epochs=2)
    update_options(project, "veil", width=64)
    return project


def add_backbone(project):
    """Add a second backbone and keep only the angular head. Return the stages that this change must run."""
    entry = {"model": str(project.parent / "drawn.onnx"), "channels": "bgr"}
    edit_params(project, lambda params: params["backbones"].update(bgr=entry))
    update_params(project, methods=["angular"])
    method_stages = {"configure", "train@bgr-angular", "evaluate@bgr-angular", "report"}
    return {"backbone@bgr", "extract@photos-bgr", "unprotected@bgr", *method_stages}


def add_custom_method(project):
    """Add the manual's example as the method `mine`, beside the angular head. Return the method's file."""
    page = (ROOT / "docs/how-to/own-method.md").read_text(encoding="utf-8")
    code, settings = (re.search(rf"(?s)```{language}\n(.*?)```", page)[1] for language in ("python", "yaml"))
    (file := project / re.search(r"Write `(.+?)`", page)[1]).write_text(code, encoding="utf-8")
    update_params(project, **{**YAML().load(settings), "methods": ["angular", "mine"]})
    return file


def assert_recovers(project, faulty_stages):
    """Run a new project to its end, with a SIGKILL and then a full disk in each of `faulty_stages`."""

    def read_outputs():
        files = (file for directory in ("data", "models", "metrics") for file in (project / directory).rglob("*"))
        return {file: file.read_bytes() for file in files if file.is_file() and ".partial" not in str(file)}

    def run_with_fault(fault, stage):
        faults = {"PYTHONPATH": str(ROOT / "tests" / "faults"), "FAULT": fault, "FAULTY_STAGE": stage}
        return run_program("dvc", "repro", cwd=project, check=False, env=os.environ | faults, start_new_session=True)

    outputs, finished_stages = read_outputs(), []
    for stage in faulty_stages:
        killed = run_with_fault("kill", stage)
        assert killed.returncode == -signal.SIGKILL
        assert outputs.items() <= (outputs := read_outputs()).items()
        finished_stages += parse_executed_stages(killed.stdout)[:-1]
        disk_full = run_with_fault("full disk", stage)
        assert re.search(r"(?m)^faceveil: .*(File too large|disk)", disk_full.stderr), disk_full.stderr
        assert "Traceback" not in disk_full.stderr
        assert outputs.items() <= (outputs := read_outputs()).items()
    finished_stages += run_stages(project, "repro")
    assert outputs.items() <= read_outputs().items()
    assert len(finished_stages) == len(set(finished_stages)) == 11
    assert not list(project.rglob("*.partial"))
