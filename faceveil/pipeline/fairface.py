"""The entry `fairface` of `reference`. It has no stage: its templates are in the user's cache, for all projects."""

import numpy as np

from faceveil.core.templates import Templates
from faceveil.datasets.index import DatasetIndex
from faceveil.datasets.splits import TRAIN
from faceveil.pipeline.params import Params


def load_pipeline_fairface(params: Params, backbone: str, store: Templates) -> Templates:
    """Return FairFace's labelled templates by the entry `backbone` of `backbones`, which must have computed `store`."""
    # The libraries of face detection and inference are slow to import.
    from faceveil.evaluation.fairface_templates import load_fairface_templates
    from faceveil.extraction.backbones.catalogue import prepare_backbone

    model = prepare_backbone(params.get_backbone(backbone))
    return load_fairface_templates(model, params.mirror, params.scheduler, store)


def create_auxiliary_index(templates: Templates) -> DatasetIndex:
    """Return the index of labelled `templates` that are sorted by path, with every subject in the training split."""
    paths, identities, splits = templates.column("path"), templates.column("identity"), np.full(len(templates), TRAIN)
    return DatasetIndex(paths, identities, templates.attributes, splits, [], None, templates.record.drawn)
