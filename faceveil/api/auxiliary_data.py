"""Resolving the sources of auxiliary data that `fit` and `audit` accept: files, `Templates`, or the name `fairface`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from faceveil.core.errors import FaceveilError
from faceveil.core.records import PathLike
from faceveil.core.templates import Templates, TemplateSource
from faceveil.datasets.fairface import CREDIT_NAME, FAIRFACE
from faceveil.io.labels import LabelOptions
from faceveil.io.template_labels import load_labelled_templates

if TYPE_CHECKING:
    from faceveil.extraction.backbones.backbone import Backbone


def is_fairface(source: object) -> bool:
    """Return whether `source` names the download. Only the string does: `./fairface` and a `Path` name a file."""
    return isinstance(source, str) and source == FAIRFACE


def load_auxiliary_data(
    sources: Sequence[TemplateSource],
    backbone: "Backbone | PathLike | None",
    store: Templates,
    label_options: LabelOptions | None = None,
) -> list[Templates]:
    """Return the labelled templates of each of `sources`. Subjects of `store` are not yet removed from them.

    Args:
        sources: Files of templates, `Templates`, or the name "fairface".
        backbone: The model that computed `store`. It is needed for "fairface", and refused without it.
        store: The templates that are fitted or audited. Their record supplies the preprocessing of `backbone`.
        label_options: The attributes to read, any of which a source may lack.

    Raises:
        FaceveilError: If a source is invalid, or if `backbone` is missing, unused, or not that of `store`.
    """
    _validate_sources(sources, backbone)
    # Files are read first, so that an invalid one is reported before a download starts.
    templates_by_index = {
        index: load_labelled_templates(
            _load_fairface(backbone, store) if is_fairface(source) and backbone else source,
            reading=label_options,
            optional=True,
        )
        for index, source in sorted(enumerate(sources), key=lambda entry: is_fairface(entry[1]))
    }
    return [templates_by_index[index] for index in range(len(sources))]


def _validate_sources(sources: Sequence[TemplateSource], backbone: object) -> None:
    fairface_count = sum(map(is_fairface, sources))
    if fairface_count > 1:
        raise FaceveilError(f"{FAIRFACE} is given {fairface_count} times. Give it once.")
    # The output of `faceveil download fairface -o fairface` holds no templates, so it cannot be the intended source.
    if fairface_count and Path(FAIRFACE).exists() and not Path(FAIRFACE, CREDIT_NAME).exists():
        raise FaceveilError(
            f"'{FAIRFACE}' is both the name of a download and a path in the working directory. Give ./{FAIRFACE} to "
            "read that path, or rename it to use the download."
        )
    if fairface_count and not backbone:
        raise FaceveilError(f"{FAIRFACE} needs --backbone: the model that computed the templates embeds its photos.")
    if backbone and not fairface_count:
        raise FaceveilError(f"--backbone only embeds {FAIRFACE}, which is not among the auxiliary data. Remove it.")


def _load_fairface(backbone: "Backbone | PathLike", store: Templates) -> Templates:
    # The libraries of face detection and inference are slow to import.
    from faceveil.evaluation.fairface_templates import load_fairface_templates
    from faceveil.extraction.backbones.backbone import Backbone
    from faceveil.extraction.backbones.catalogue import find_backbone
    from faceveil.extraction.backbones.signature import PREPROCESSING_FIELDS

    model, record = find_backbone(backbone), store.record.backbone
    if record and not isinstance(backbone, Backbone):
        model = Backbone.parse(model.model_dump() | record.model_dump(include=set(PREPROCESSING_FIELDS)))
    return load_fairface_templates(model, mirror=store.views is not None, store=store)
