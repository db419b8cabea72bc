"""Resolving a backbone's name, ONNX file or checkpoint to a `Backbone` that is ready to run."""

from pathlib import Path

from faceveil.core.cache import compute_cache_key, get_model_path
from faceveil.core.errors import FaceveilError, log
from faceveil.core.records import PathLike
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.io.downloads import DOWNLOADS, download_files
from faceveil.io.files import get_project_files_directory, hash_file

SYNTHETIC_BACKBONE, ARCFACE_BACKBONE = "drawn", "arcface-r50"
INSIGHTFACE_LICENCE = "InsightFace: non-commercial research only"
BACKBONE_LICENCES = {
    SYNTHETIC_BACKBONE: "MIT; trained on drawn faces only",
    ARCFACE_BACKBONE: INSIGHTFACE_LICENCE,
    "arcface-mbf": INSIGHTFACE_LICENCE,
    "auraface": "Apache-2.0",
    "facenet": "MIT code; trained on VGGFace2",
}
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".safetensors")
# An exported model depends on this code as much as on its checkpoint.
EXPORTER_FILES = ("checkpoints.py", "networks.py")


def find_backbone(name_or_file: Backbone | PathLike) -> Backbone:
    """Return the backbone for a name or file. On first use, a named one is downloaded and a checkpoint is exported."""
    return prepare_backbone(name_or_file if isinstance(name_or_file, Backbone) else _locate_backbone(name_or_file))


def prepare_backbone(backbone: Backbone) -> Backbone:
    """Return `backbone` with an ONNX file, and with the model's own preprocessing for each setting that is unset."""
    # If params.yaml names a model's directory, DVC tracks its external weights files too.
    if len(onnx_files := list(backbone.model.glob("*.onnx"))) == 1:
        backbone = backbone.model_copy(update={"model": onnx_files[0]})
    if backbone.model.suffix.lower() in CHECKPOINT_SUFFIXES and backbone.model.is_file():
        key = compute_cache_key(*map(hash_file, (backbone.model, *map(Path(__file__).with_name, EXPORTER_FILES))))
        exported_file = get_model_path(f"{key.hex()[:16]}/{backbone.model.stem}.onnx")
        if not exported_file.exists():
            from faceveil.extraction.backbones.checkpoints import export_checkpoint

            export_checkpoint(backbone.model, exported_file)
        backbone = backbone.model_copy(update={"model": exported_file})
    return Backbone.parse(backbone.signature.preprocessing | backbone.model_dump(exclude_unset=True))


def check_backbone_name(name_or_file: PathLike) -> None:
    """Raise FaceveilError unless `name_or_file` is an existing file or the name of a known backbone."""
    if not Path(name_or_file).is_file() and str(name_or_file) not in BACKBONE_LICENCES:
        raise FaceveilError(
            f"The backbone '{name_or_file}' is neither a file nor one of: {', '.join(BACKBONE_LICENCES)}."
        )


def _locate_backbone(name_or_file: PathLike) -> Backbone:
    check_backbone_name(name_or_file)
    if Path(name_or_file).is_file():
        return Backbone(model=Path(name_or_file))
    if (name := str(name_or_file)) == SYNTHETIC_BACKBONE:
        return Backbone(
            model=get_project_files_directory() / "models" / "drawn.onnx", licence=BACKBONE_LICENCES[SYNTHETIC_BACKBONE]
        )
    directory, (remote,) = get_model_path(name), DOWNLOADS[name]
    if not directory.exists():
        log.info(f"Downloading {name} to {directory}.\nLicence: {BACKBONE_LICENCES[name]}\nSHA-256: {remote.sha256}")
        download_files([remote], directory)
    return Backbone(model=directory / remote.name, licence=BACKBONE_LICENCES[name])
