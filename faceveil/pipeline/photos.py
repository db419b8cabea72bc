"""From photos to templates: the work of the draw, download, backbone, prepare, align and extract stages."""

from pathlib import Path

from faceveil.core.errors import log
from faceveil.core.templates import Templates
from faceveil.datasets.index import load_photo_files, read_dataset, save_photo_files
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from faceveil.evaluation.input_validation import warn_if_invalid_eer
from faceveil.extraction.alignment.crop_files import write_crops
from faceveil.extraction.alignment.cropping import CropGeometry
from faceveil.extraction.backbones.catalogue import prepare_backbone
from faceveil.extraction.backbones.embedding import embed_crops, embed_photos
from faceveil.extraction.backbones.model_files import copy_model_with_weights
from faceveil.extraction.backbones.validation import validate_backbone
from faceveil.io.downloads import DOWNLOADS, download_files
from faceveil.pipeline.params import Params, SyntheticDataset


def generate_dataset(dataset: SyntheticDataset, output_directory: Path) -> None:
    """Write the synthetic faces of an entry of `drawings` to `output_directory`, as `images/` and `labels.csv`."""
    write_synthetic_dataset(output_directory, dataset.people, dataset.photos_each, dataset.seed)


def download_source(name: str, output_directory: Path) -> None:
    """Download the entry `name` of `downloads` to `output_directory`, and verify its SHA-256."""
    download_files(DOWNLOADS[name], output_directory)


def prepare_backbone_file(params: Params, name: str, output_file: Path) -> None:
    """Validate the entry `name` of `backbones`, and write it to `output_file` as a self-contained ONNX model."""
    entry = params.get_backbone(name)
    backbone = prepare_backbone(entry)
    validate_backbone(backbone)
    if len(files := backbone.signature.files) > 1 and entry.model.is_file():
        log.warning(
            f"WARNING: DVC does not watch {files[1]}, which holds weights. Keep the model's files in a directory of "
            f"their own, and set 'backbones.{name}.model' to that directory."
        )
    copy_model_with_weights(files, backbone.signature.record, output_file)


def index_dataset(params: Params, dataset: str, index_file: Path, listing_file: Path) -> None:
    """Read the samples and labels of an entry of `datasets`, and split its subjects.

    Args:
        params: The pipeline's parameters.
        dataset: The entry's name.
        index_file: The JSON output with each sample's subject, attributes and split.
        listing_file: The JSON output with each sample's path and checksum. It has no labels, so that a changed label
            reruns neither alignment nor extraction.
    """
    source = params.add_attributes(params.datasets[dataset])
    index, photo_files = read_dataset(source.photos, [source.labels], source, params.split, optional=True)
    index.save(index_file)
    save_photo_files(photo_files, index, listing_file)


def align_dataset(params: Params, dataset: str, listing_file: Path, crops_file: Path) -> None:
    """Detect and align the face in each sample of `listing_file`, and write the crops to the HDF5 `crops_file`."""
    write_crops(*load_photo_files(params.datasets[dataset].photos, listing_file), crops_file, params.scheduler)


def extract_templates(
    params: Params, dataset: str, backbone: str, model_file: Path, listing_file: Path, crops_file: Path
) -> Templates:
    """Return the unprotected templates of one dataset: a row for each sample with a detected face.

    Args:
        params: The pipeline's parameters.
        dataset: The name of an entry of `datasets`.
        backbone: The name of an entry of `backbones`.
        model_file: The output of `prepare_backbone_file`.
        listing_file: An output of `index_dataset`.
        crops_file: The output of `align_dataset`.
    """
    model = prepare_backbone(params.get_backbone(backbone).model_copy(update={"model": model_file}))
    if model.crop_geometry == CropGeometry():
        templates = embed_crops(crops_file, model, params.mirror, params.scheduler)
    else:
        # Another crop size or style is cut from the photos, because resampling the stored crop would blur it.
        photo_files, identities, is_synthetic = load_photo_files(params.datasets[dataset].photos, listing_file)
        columns = {"identity": identities}
        templates = embed_photos(photo_files, columns, is_synthetic, model, params.mirror, params.scheduler)
    warn_if_invalid_eer(templates)
    return templates
