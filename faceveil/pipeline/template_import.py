"""Importing templates that enter the pipeline without photos."""

import numpy as np

from faceveil.core.templates import Templates
from faceveil.datasets.index import DatasetIndex
from faceveil.datasets.splits import Split
from faceveil.io.labels import LabelOptions
from faceveil.io.template_files import hash_template_files
from faceveil.io.template_labels import load_labelled_templates
from faceveil.methods.head import check_unprotected
from faceveil.pipeline.params import TemplateSource

ROW_NUMBER_DIGITS = 9


def import_templates(
    source: TemplateSource, split: Split, *, allow_missing_attributes: bool = False
) -> tuple[DatasetIndex, Templates]:
    """Read an entry of `templates`, and split its subjects.

    Args:
        source: The entry.
        split: The fractions and the seed of the split.
        allow_missing_attributes: Whether `source.attributes` may name a column that the labels lack.

    Returns:
        The index and the unlabelled templates, in the formats that the prepare and extract stages write.

    Raises:
        FaceveilError: If the files cannot be read, or the templates are protected.
    """
    label_files = [] if source.labels == source.file else [source.labels]
    label_options = LabelOptions(**source.model_dump(include=set(LabelOptions.model_fields)))
    templates = load_labelled_templates(source.file, label_files, label_options, optional=allow_missing_attributes)
    check_unprotected(templates)
    # An index is sorted by path. A file need not have paths, so zero-padded row numbers replace them.
    paths = np.strings.zfill(np.arange(len(templates)).astype(str), ROW_NUMBER_DIGITS)
    identities, is_synthetic = templates.column("identity"), templates.record.drawn
    splits = split.assign(identities.tolist())
    index = DatasetIndex(
        paths, identities, templates.attributes, splits, [], None, is_synthetic, unread=templates.unread
    )
    source_hash = hash_template_files(source.file)
    record = {"drawn": is_synthetic, "backbone": templates.record.backbone, "source_sha256": source_hash}
    return index, Templates(templates.embeddings, paths, identities, views=templates.views, record=record)
