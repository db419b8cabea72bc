"""FairFace as auxiliary data: one labelled template for each distinct adult, cached for each backbone."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from faceveil.core.arrays import l2_normalize
from faceveil.core.cache import compute_cache_key, hash_source_code
from faceveil.core.errors import FaceveilError, log
from faceveil.core.records import is_same_backbone
from faceveil.core.similarity import estimate_non_mated_std, get_same_subject_threshold
from faceveil.core.templates import Templates
from faceveil.datasets.fairface import CREDIT, MANIFEST_NAME, fetch_fairface_photos, get_fairface_cache_directory
from faceveil.datasets.index import read_dataset
from faceveil.datasets.layouts import AGE, ETHNICITY
from faceveil.evaluation.input_validation import BLOCK_SCORE_COUNT, MAX_SAME_SUBJECT_THRESHOLD
from faceveil.extraction import alignment, backbones
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.embedding import embed_photos
from faceveil.extraction.backbones.validation import validate_backbone
from faceveil.io.files import hash_file
from faceveil.io.labels import LabelOptions
from faceveil.methods.distribution_check import describe_distribution_shift, summarize_distribution

# A store without a provenance record is compared with the templates of this many photos before the rest is embedded.
# They tell MobileFaceNet from EdgeFace, and 200 do not.
CHECKED_PHOTO_COUNT = 2000
THRESHOLD_SAMPLE_COUNT = 512


def load_fairface_templates(
    backbone: Backbone, mirror: bool = False, scheduler: str | None = None, store: Templates | None = None
) -> Templates:
    """Return one template for each distinct adult of FairFace, with gender, age and ethnicity.

    The first call for a backbone downloads and embeds the photos. An interrupted call resumes from the cache.

    Args:
        backbone: The model, with the preprocessing of `store`.
        mirror: Whether to average each embedding with that of the horizontally flipped crop.
        scheduler: The address of a Dask scheduler, or None to run on this machine.
        store: The templates that the result must be comparable with, if they may come from another backbone.

    Raises:
        FaceveilError: If the download fails, or if `store` does not come from `backbone`.
    """
    validate_backbone(backbone)
    if store is not None:
        _check_record_and_dimension(backbone, store)
    unverified_store = store if store is not None and store.record.backbone is None else None
    log.info(CREDIT)
    cache_file = get_fairface_cache_directory() / f"{_compute_templates_key(backbone, mirror)}.h5"
    if not cache_file.exists():
        _embed_distinct_adults(backbone, mirror, scheduler, unverified_store).save(cache_file, force=True)
    templates = Templates.load(cache_file, reading=LabelOptions(attributes=[AGE, ETHNICITY]))
    if unverified_store is not None:
        check_store_distribution(backbone, templates, unverified_store)
    return templates


def find_repeated_faces(embeddings: np.ndarray) -> np.ndarray:
    """Return a mask, of shape (N,), of the rows of `embeddings` (N, D) that are mated with an earlier row."""
    vectors = l2_normalize(embeddings)
    vectors = l2_normalize(vectors - vectors.mean(axis=0))
    subset = vectors[:: 1 + len(vectors) // THRESHOLD_SAMPLE_COUNT]
    threshold = min(get_same_subject_threshold(estimate_non_mated_std(subset @ subset.T)), MAX_SAME_SUBJECT_THRESHOLD)
    is_repeated, block_size = np.zeros(len(vectors), bool), max(1, BLOCK_SCORE_COUNT // len(vectors))
    for start in range(0, len(vectors), block_size):
        rows = slice(start, start + block_size)
        is_match = vectors[rows] @ vectors[: rows.stop].T > threshold
        is_repeated[rows] = is_match[:, :start].any(axis=1) | np.tril(is_match[:, start:], -1).any(axis=1)
    return is_repeated


def _embed_distinct_adults(
    backbone: Backbone, mirror: bool, scheduler: str | None, unverified_store: Templates | None
) -> Templates:
    manifest = fetch_fairface_photos() / MANIFEST_NAME
    index, photo_files = read_dataset(manifest, reading=LabelOptions(attributes=[AGE, ETHNICITY]))
    photo_files, labels = replace(photo_files, confident_only=True), index.labels

    def embed_rows(rows: slice) -> Templates:
        row_labels = {name: values[rows] for name, values in labels.items()}
        return embed_photos(photo_files[rows], row_labels, False, backbone, mirror, scheduler)

    if unverified_store is not None and len(photo_files) > CHECKED_PHOTO_COUNT:
        log.info(f"Embedding {CHECKED_PHOTO_COUNT:,} photos, to check that the templates come from {backbone.model}.")
        check_store_distribution(backbone, embed_rows(slice(CHECKED_PHOTO_COUNT)), unverified_store)
    log.info(f"Embedding FairFace's {len(photo_files):,} adults, once for this backbone. An interrupted run resumes.")
    templates = embed_rows(slice(None))
    is_repeated = find_repeated_faces(templates.embeddings)
    log.info(f"FairFace has {(~is_repeated).sum():,} subjects, after removing {is_repeated.sum():,} repeated faces.")
    return replace(templates.select(~is_repeated), failures={})


def _compute_templates_key(backbone: Backbone, mirror: bool) -> str:
    """Hash the settings and the source files that determine the cached templates."""
    source_hashes = [hash_source_code(Path(package.__path__[0])) for package in (alignment, backbones)]
    settings = backbone.record.copy_with(name="", licence=""), backbone.float32, mirror
    return compute_cache_key(*settings, *source_hashes, hash_file(__file__)).hex()[:24]


def _check_record_and_dimension(backbone: Backbone, store: Templates) -> None:
    """Raise FaceveilError if the record or the dimension of `store` shows that `backbone` did not compute it."""
    provenance = backbone.get_provenance()
    if not is_same_backbone(provenance.backbone, store.record.backbone):
        raise FaceveilError(
            f"--backbone is {provenance.backbone}, but the templates come from {store.record.backbone}. "
            "Give that model, with the same preprocessing."
        )
    expected, actual = store.record.protection, provenance.protection
    if (expected or store.record.backbone) and not (
        expected.matches(actual) if expected and actual else expected is actual
    ):
        raise FaceveilError(
            f"The protection of the templates is {expected or 'none'}, and that of --backbone is {actual or 'none'}. "
            "Give the model that computed the templates. For protected templates, `faceveil fuse` writes it."
        )
    if (dimension := backbone.embed(backbone.create_blank_crops(1)).shape[1]) != store.width:
        raise FaceveilError(
            f"--backbone {backbone.model} has the dimension {dimension}, but the templates have {store.width}. "
            "Give the model that computed the templates."
        )


def check_store_distribution(backbone: Backbone, fairface: Templates, store: Templates) -> None:
    """Raise FaceveilError if the distribution of `store` is unlike that of `fairface`, which `backbone` computed."""
    if mismatch := describe_distribution_shift(summarize_distribution(fairface), store.embeddings):
        raise FaceveilError(
            f"The templates do not come from --backbone {backbone.model}. Compared with its templates of FairFace, "
            f"{mismatch}. Give the model that computed the templates."
        )
