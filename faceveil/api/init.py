"""`faceveil.init`: the parameters of a new project, from the user's photos, templates and backbones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from faceveil.core.attributes import GENDER
from faceveil.core.errors import FaceveilError, log
from faceveil.core.records import Json, PathLike
from faceveil.datasets.fairface import FAIRFACE
from faceveil.datasets.index import read_dataset
from faceveil.datasets.splits import Split
from faceveil.extraction.backbones.catalogue import (
    ARCFACE_BACKBONE,
    BACKBONE_LICENCES,
    SYNTHETIC_BACKBONE,
    check_backbone_name,
)
from faceveil.io.downloads import DOWNLOADS
from faceveil.io.files import check_empty_directory, fill_directory, to_paths
from faceveil.io.genders import GENDERS
from faceveil.io.labels import LabelOptions
from faceveil.pipeline.params import TemplateSource, sanitize_name
from faceveil.pipeline.project import create_project
from faceveil.pipeline.template_import import import_templates

STUDIES = ("sample", "lfw")
SOURCES_DIRECTORY = "data/sources"


def init(
    directory: PathLike,
    study: str = "sample",
    *,
    photos: PathLike | None = None,
    templates: PathLike | Sequence[PathLike] | None = None,
    labels: PathLike | Sequence[PathLike] | None = None,
    backbone: PathLike | Sequence[PathLike] = (),
    **reading: Any,
) -> Path:
    """Create a DVC project in a new git repository. Nothing is downloaded until `dvc repro` runs in it.

    Args:
        directory: A new or empty directory.
        study: "sample" for synthetic faces, or "lfw", which downloads the inputs that are not given. Unless all of
            them are given, it also downloads FairFace as auxiliary data.
        photos: A dataset of photos, as for `embed`.
        templates: One or more files of unprotected templates, instead of `photos` and `backbone`.
        labels: One label file, or one for each of `templates` in the same order.
        backbone: One or more model files or names of backbones.
        **reading: The options for reading the dataset, as for `embed`.

    Returns:
        The absolute path of the project.

    Raises:
        FaceveilError: If `directory` is not empty, if an input is invalid, or if the arguments conflict.
    """
    directory, backbones = Path(directory).resolve(), to_paths(backbone)
    template_files, label_files = to_paths(templates or ()), to_paths(labels or ())
    if study not in STUDIES:
        raise FaceveilError(f"There is no study '{study}'. Choose from: {', '.join(STUDIES)}.")
    check_empty_directory(directory)
    if templates and (photos or backbones or study != "sample"):
        raise FaceveilError("--templates cannot be combined with --photos, --backbone or --study.")
    if photos and not backbones and study != "lfw":
        raise FaceveilError(
            f"Real photos need a real backbone. Give --backbone FILE, or --backbone {ARCFACE_BACKBONE}."
        )
    if len(label_files) > 1 and len(label_files) != len(template_files):
        raise FaceveilError(
            f"--labels is given {len(label_files)} times. Give it once, or once for each --templates in the same order."
        )
    if templates:
        overrides = _get_template_params(template_files, label_files, reading)
    else:
        overrides = _get_dataset_params(study, photos, next(iter(label_files), None), reading)
        overrides["backbones"] = _get_backbone_entries(
            backbones or [Path(ARCFACE_BACKBONE if study == "lfw" else SYNTHETIC_BACKBONE)]
        )
    overrides["downloads"] = _list_downloads(overrides)
    if study == "lfw" and overrides["downloads"]:
        overrides["reference"] = [FAIRFACE]
    elif study == "lfw":
        log.info(f"The study downloads nothing. For auxiliary data, set `reference: [{FAIRFACE}]` in params.yaml.")
    with fill_directory(directory) as project_directory:
        create_project(project_directory, overrides)
    return directory


def _get_dataset_params(study: str, photos: PathLike | None, labels: PathLike | None, label_options: Json) -> Json:
    """Return the parameters of a project on photos, after checking that local labels have both genders."""
    if study == "sample" and not photos:
        if labels or label_options:
            raise FaceveilError("--labels and the options for reading labels need --photos or --templates.")
        return {}
    entry = {"photos": f"{SOURCES_DIRECTORY}/lfw", "labels": f"{SOURCES_DIRECTORY}/lfw-labels"}
    if photos:
        entry["photos"] = _resolve_path(photos)
    if labels or study != "lfw":
        entry["labels"] = _resolve_path(labels or entry["photos"])
    if not any(path.startswith(SOURCES_DIRECTORY) for path in entry.values()):
        index = read_dataset(Path(entry["photos"]), [Path(entry["labels"])], LabelOptions.parse(label_options))[0]
        if not set(GENDERS) <= set(index.gender.tolist()):
            raise FaceveilError("A study needs subjects of both genders. Give --labels with each subject's gender.")
    name = "lfw" if study == "lfw" else "photos"
    options, attributes = _separate_attributes(label_options)
    return {"drawings": {}, "datasets": {name: entry | options}, "train_on": [name], "attributes": attributes}


def _get_template_params(template_files: Sequence[Path], label_files: Sequence[Path], label_options: Json) -> Json:
    """Return the parameters of a project on `template_files`, after checking that each file can be imported.

    Each file gets a backbone entry of its own, because two files need not come from the same backbone.
    """
    options, attributes = _separate_attributes(label_options)
    if len(label_files) == 1:
        label_files = [*label_files] * len(template_files)
    entries: Json = {}
    for file, labels in zip(template_files, label_files or template_files, strict=True):
        name, backbone = ("templates", "own") if len(template_files) == 1 else (sanitize_name(file.stem),) * 2
        if name in entries:
            raise FaceveilError(f"Two --templates files are named '{name}'. Rename one.")
        entries[name] = {"file": _resolve_path(file), "labels": _resolve_path(labels), "backbone": backbone} | options
        further_attributes = [attribute for attribute in attributes if attribute != GENDER]
        import_templates(TemplateSource.parse(entries[name] | {"attributes": further_attributes}), Split())
    backbones = dict.fromkeys(entry["backbone"] for entry in entries.values())
    params = {"templates": entries, "train_on": list(entries), "backbones": backbones, "attributes": attributes}
    return params | {"drawings": {}, "datasets": {}}


def _separate_attributes(label_options: Json) -> tuple[Json, list[str]]:
    """Return the options that belong to one dataset, and the top-level `attributes`, which start with gender."""
    options = dict(label_options)
    attributes = LabelOptions.parse({"attributes": options.pop("attributes", [])}).requested_attributes
    return options, list(dict.fromkeys([GENDER, *attributes]))


def _get_backbone_entries(names_or_files: Sequence[Path]) -> Json:
    entries = {}
    for source in names_or_files:
        check_backbone_name(source)
        if (name := sanitize_name(source.stem)) in entries:
            raise FaceveilError(f"Two backbones are named '{name}'. Rename one.")
        if source.is_file():
            entries[name] = {"model": _resolve_path(source)}
        else:
            model = (
                "models/drawn.onnx"
                if name == SYNTHETIC_BACKBONE
                else f"{SOURCES_DIRECTORY}/{name}/{DOWNLOADS[name][0].name}"
            )
            entries[name] = {"model": model, "licence": BACKBONE_LICENCES[name]}
    return entries


def _list_downloads(params: Json) -> list[str]:
    """Return the names of the downloads that provide a path in `datasets` or `backbones`."""
    paths = [Path(entry[key]) for entry in params.get("datasets", {}).values() for key in ("photos", "labels")]
    paths += [Path(entry["model"]) for entry in params["backbones"].values() if entry]
    return [name for name in DOWNLOADS if any(path.is_relative_to(f"{SOURCES_DIRECTORY}/{name}") for path in paths)]


def _resolve_path(path: PathLike) -> str:
    if not Path(path).exists():
        raise FaceveilError(f"{path} does not exist.")
    return str(Path(path).resolve())
