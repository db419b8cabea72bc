"""`faceveil.embed`: from photos to templates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from faceveil.core.attributes import GENDER, GROUP
from faceveil.core.cache import set_cache_enabled
from faceveil.core.errors import format_truncated_list, log
from faceveil.core.records import PathLike
from faceveil.core.templates import SYNTHETIC_DATA_NOTE, Templates
from faceveil.datasets.directories import find_dissimilar_subjects, is_grouped_by_faces
from faceveil.datasets.index import DatasetIndex, read_dataset
from faceveil.evaluation.exclusions import find_non_matching_ids
from faceveil.evaluation.input_validation import warn_if_invalid_eer
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.catalogue import find_backbone
from faceveil.extraction.backbones.embedding import embed_photos
from faceveil.extraction.backbones.validation import validate_backbone
from faceveil.io.array_files import ARRAY_FILE_SUFFIXES
from faceveil.io.cells import normalize_unicode
from faceveil.io.files import check_output_path, to_paths
from faceveil.io.labels import LabelOptions


def embed(
    photos: PathLike,
    backbone: Backbone | PathLike,
    labels: PathLike | Sequence[PathLike] = (),
    output: PathLike | None = None,
    *,
    mirror: bool = False,
    scheduler: str | None = None,
    cache: bool = True,
    keep_labels: bool = False,
    force: bool = False,
    **settings: Any,
) -> Templates:
    """Detect and align the face in each photo, and extract its template.

    Args:
        photos: A directory with one subdirectory per subject, a manifest, a pack, or a known dataset.
        backbone: An ONNX file, a checkpoint, or the name of a backbone. A backbone that is fused with a head gives
            protected templates without labels.
        labels: One or more label files.
        output: The .h5 or .npz file to write.
        mirror: Whether to average the embeddings of each crop and its horizontal flip.
        scheduler: The address of a Dask scheduler to run on.
        cache: Whether templates are read from the cache and written to it.
        keep_labels: With a fused backbone, whether to keep the path, identity, gender and requested attributes.
        force: Whether to replace an `output` that holds protected templates.
        **settings: Options of the dataset (`group`, `attributes`, `gender_codes`, `person_column`, `join_on`,
            `aligned`, `people_each`, `photos_each`) and of the backbone (`channels`, `mean`, `deviation`, `crop`,
            `embedding_output`, `float32`, `licence`).

    Returns:
        One template for each photo in which a face was detected, with its labels.

    Raises:
        FaceveilError: If the dataset, the backbone or a setting is invalid, or if `output` cannot be written.
    """
    if output is not None:
        backbone_file = backbone.model if isinstance(backbone, Backbone) else backbone
        check_output_path(output, ARRAY_FILE_SUFFIXES, photos, backbone_file, *to_paths(labels), force=force)
    label_options = LabelOptions.parse({key: settings.pop(key) for key in LabelOptions.model_fields if key in settings})
    read_index = partial(read_dataset, Path(photos), to_paths(labels), label_options)
    index, photo_files = read_index()
    model = Backbone.parse(find_backbone(backbone).model_dump() | settings)
    with set_cache_enabled(cache):
        validate_backbone(model)
    templates = embed_photos(photo_files, index.labels, index.drawn, model, mirror, scheduler, cache)
    if _is_hierarchy_misread(index, templates):
        grouped = not index.grouped
        log.info(f"The faces show that {photos} holds {'group/subject' if grouped else 'subject/session'}/photo.")
        index, photo_files = read_index(grouped=grouped)
        templates = embed_photos(photo_files, index.labels, index.drawn, model, mirror, scheduler, cache)
    templates = _clear_invalid_identities(templates)
    warn_if_invalid_eer(templates)
    if templates.record.protection:
        templates = _select_labels(templates, label_options) if keep_labels else _drop_labels(templates)
    if output is not None:
        templates.save(output, force=force)
    if index.drawn:
        log.info(SYNTHETIC_DATA_NOTE)
    return templates


def _is_hierarchy_misread(index: DatasetIndex, templates: Templates) -> bool:
    """Return whether the faces contradict the choice between `group/subject/photo` and `subject/session/photo`."""
    if (depth := index.outer_depth) is None:
        return False
    outer, inner = zip(*(path.split("/")[depth : depth + 2] for path in templates.column("path")), strict=True)
    return is_grouped_by_faces(outer, inner, templates.embeddings) not in (None, index.grouped)


def _clear_invalid_identities(templates: Templates) -> Templates:
    """Clear each identity that is the name of a directory whose faces do not match each other."""
    is_invalid = find_non_matching_ids(templates)
    if not templates.record.protection:
        is_invalid |= find_dissimilar_subjects(templates.person, templates.embeddings)
    identity = templates.column("identity")
    for row in np.flatnonzero(is_invalid):
        is_invalid[row] = f"/{identity[row]}/" in normalize_unicode(f"/{templates.column('path')[row]}")
    if not is_invalid.any():
        return templates
    log.warning(
        f"The faces in these directories do not match each other, so their {is_invalid.sum():,} templates have no "
        f"identity: {format_truncated_list(np.unique(identity[is_invalid]).tolist())}. "
        "Each subject needs a directory of its own."
    )
    return replace(templates, identity=np.where(is_invalid, "", identity))


def _select_labels(templates: Templates, label_options: LabelOptions) -> Templates:
    """Drop the attributes that a dataset supplies without a request, such as UTKFace's age."""
    names = {GENDER, *label_options.requested_attributes, *([GROUP] if label_options.group else [])}
    return replace(
        templates, attributes={name: values for name, values in templates.attributes.items() if name in names}
    )


def _drop_labels(templates: Templates) -> Templates:
    log.info("The templates are protected, so they have no path, identity or gender. --keep-labels adds these.")
    return templates.drop_labels()
