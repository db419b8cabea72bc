"""Produce the tables and the plot of the results page: `python -m benchmarks.results DATA_DIRECTORY OUT`.

DATA_DIRECTORY holds backbones/NAME.onnx, data/lfw and data/reference/NAME.npz. OUT gets a project for each
protocol.
Run the command again to resume, or to add methods: DVC keeps every finished stage.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.results_output import format_markdown_section, write_tradeoff_plot
from faceveil import FaceveilError, Templates
from faceveil.core.program import run_as_program
from faceveil.core.records import Json
from faceveil.evaluation.results import Audit
from faceveil.io.files import write_atomically
from faceveil.io.labels import LabelOptions
from faceveil.metrics.results import PairProtocolResult
from faceveil.pipeline.params import REZGUI, UNPROTECTED, read_yaml
from faceveil.pipeline.project import DEFAULT_FILES, PARAMS_FILE, create_project
from faceveil.pipeline.results import MethodEvaluation, UnprotectedEvaluation

BACKBONES = ("mobilefacenet", "edgeface")
DEFAULT_PARAMS = read_yaml(DEFAULT_FILES[PARAMS_FILE])
# In execution order. The default methods come first, so that an interrupted run has their results.
METHODS = tuple(dict.fromkeys([*DEFAULT_PARAMS["methods"], *DEFAULT_PARAMS["every_method"]]))
LFW = "lfw"
WITHIN_DATASET, CROSS_DATASET = "lfw", "celeba"
TITLES = {
    WITHIN_DATASET: "Within LFW",
    CROSS_DATASET: "From CelebA to LFW",
    REZGUI: "From CelebA to LFW, by Rezgui et al.'s protocol",
}
# The values of the reference files' `source`.
CELEBA, UTKFACE = "celeba", "utkface"
# This fraction of CelebA's samples gives each tree of a random forest as many rows as it has within LFW.
SUBSAMPLING_OPTIONS = {"rows": 0.125}
PLOT_FILE_NAME = "privacy-accuracy.svg"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.results", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA_DIRECTORY")
    add("out", type=Path, metavar="OUT")
    add("--backbones", nargs="+", choices=BACKBONES, default=BACKBONES)
    add("--methods", nargs="+", choices=METHODS, default=METHODS)
    add("--protocols", nargs="+", choices=TITLES, default=[WITHIN_DATASET, CROSS_DATASET])
    add("--print-only", action="store_true", help="run nothing, and print what has finished")
    add("--picture", type=Path, metavar="FILE.svg", help=f"the output file of the plot (OUT/{PLOT_FILE_NAME})")
    options = parser.parse_args(arguments)
    data, output_directory = options.data.resolve(), options.out.resolve()
    with run_as_program():
        if not options.print_only:
            projects = [_get_or_create_project(data, output_directory, protocol) for protocol in options.protocols]
            for method in options.methods:
                for project in projects:
                    _run_dvc(project, "repro", *(f"evaluate@{backbone}-{method}" for backbone in options.backbones))
        for protocol in options.protocols:
            results, official = _load_finished_results(output_directory / protocol, options.backbones, options.methods)
            print(format_markdown_section(TITLES[protocol], results, official))
            if protocol == WITHIN_DATASET and (heads := [result for result in results if result.method]):
                write_tradeoff_plot(heads, options.picture or output_directory / PLOT_FILE_NAME)


def _get_or_create_project(data: Path, output_directory: Path, protocol: str) -> Path:
    """Return the project directory of `protocol`, and create it if necessary. An existing project is not changed.

    The project lists every backbone and method, so that a later run with other choices repeats no stage.
    """
    project = output_directory / protocol
    if (project / "stages" / "evaluate.py").is_file():
        return project
    if project.exists():
        raise FaceveilError(f"{project} exists, but this command did not create it. Choose another OUT.")
    lfw, models = data / "data" / "lfw", {name: data / "backbones" / f"{name}.onnx" for name in BACKBONES}
    auxiliary_files = {name: data / "data" / "reference" / f"{name}.npz" for name in BACKBONES}
    for required_path in (lfw / "images", *models.values(), *auxiliary_files.values()):
        if not required_path.exists():
            raise FaceveilError(f"DATA_DIRECTORY lacks {required_path}.")
    values: Json = {
        "methods": list(METHODS),
        "attributes": ["gender"],
        "datasets": {LFW: {"photos": str(lfw / "images"), "labels": str(lfw)}},
        "backbones": {name: {"model": str(model)} for name, model in models.items()},
        "drawings": {},
    }
    with write_atomically(project) as temporary_directory:
        create_project(
            temporary_directory, values | _build_dataset_params(protocol, auxiliary_files, output_directory / "sources")
        )
        # With one cache, the projects align and embed LFW only once between them.
        _run_dvc(temporary_directory, "config", "cache.dir", str(output_directory / "cache"))
    return project


def _build_dataset_params(protocol: str, auxiliary_files: dict[str, Path], directory: Path) -> Json:
    """Return the parameters that select the training data and the auxiliary data of `protocol`."""

    def build_entry(file: Path, backbone: str) -> Json:
        return {"file": str(file), "labels": str(file), "backbone": backbone, "own_ids": True}

    if protocol == WITHIN_DATASET:
        templates = {f"reference-{name}": build_entry(file, name) for name, file in auxiliary_files.items()}
        return {"templates": templates, "reference": list(templates), "train_on": [LFW]}
    templates = {}
    for name, file in auxiliary_files.items():
        auxiliary_data = Templates.load(file, reading=LabelOptions(attributes=["source"]))
        for source in (CELEBA, UTKFACE):
            if not (source_file := directory / f"{source}-{name}.npz").exists():
                auxiliary_data.select(auxiliary_data.column("source") == source).save(source_file)
            templates[source_file.stem] = build_entry(source_file, name)
    return {
        "templates": templates,
        "train_on": [f"{CELEBA}-{name}" for name in auxiliary_files],
        "reference": [f"{UTKFACE}-{name}" for name in auxiliary_files],
        # No CelebA subject is held out, and every LFW subject is tested.
        "split": DEFAULT_PARAMS["split"] | {"test": 0},
        "options": DEFAULT_PARAMS["options"]
        | {name: DEFAULT_PARAMS["options"][name] | SUBSAMPLING_OPTIONS for name in ("ive", "multi-ive")},
        "protocol": REZGUI if protocol == REZGUI else DEFAULT_PARAMS["protocol"],
    }


def _load_finished_results(
    project: Path, backbones: Sequence[str], methods: Sequence[str]
) -> tuple[list[Audit], dict[str, PairProtocolResult]]:
    """Return the finished audits, and each backbone's unprotected result on LFW's official pairs."""
    results: list[Audit] = []
    official: dict[str, PairProtocolResult] = {}
    for directory in (project / "metrics" / "evaluations" / backbone for backbone in backbones):
        if (file := directory / f"{UNPROTECTED}.json").exists():
            unprotected = UnprotectedEvaluation.load(file)
            results += [result for tested in unprotected.results.values() for result in tested.values()]
            official |= {directory.name: unprotected.official[LFW]} if LFW in unprotected.official else {}
        for file in filter(Path.exists, (directory / f"{method}.json" for method in methods)):
            results += [result.copy_with(variant=file.stem) for result in MethodEvaluation.load(file).results]
    return results, official


def _run_dvc(project: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "dvc", *arguments]
    if subprocess.run(command, cwd=project, stdout=sys.stderr, check=False).returncode:
        raise FaceveilError(f"`dvc {' '.join(arguments)}` failed in {project}. Run this command again to resume.")


if __name__ == "__main__":
    main()
