"""Validating that a backbone's embedding depends on the face and on nothing else."""

from pathlib import Path

import numpy as np

from faceveil.core.arrays import l2_normalize
from faceveil.core.cache import compute_cache_key, get_or_compute, hash_source_code
from faceveil.core.errors import FaceveilError
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.engine_selection import generate_probe_crops
from faceveil.extraction.backbones.signature import EXPORT_ADVICE, read_model_signature

# The L2 distance between two embeddings of one crop, relative to their norm. It is above float16's rounding error.
MAX_RELATIVE_ERROR = 0.01
# The most dissimilar of the synthetic faces must differ by this cosine distance. Trained backbones give 0.1 or more.
MIN_COSINE_DISTANCE = 1e-4


def validate_backbone(backbone: Backbone) -> None:
    """Run `backbone` on two batches of synthetic faces, unless the cache records that it passed.

    Raises:
        FaceveilError: If an embedding is non-deterministic, depends on the other crops of its batch, or does not
            depend on the face.
    """

    def run_checks(_: list[int]) -> list[bytes]:
        _check_embeddings(backbone)
        return [b"valid"]

    get_or_compute(
        [compute_cache_key("validation", backbone.record, hash_source_code(Path(__file__).parent))], run_checks
    )


def _check_embeddings(backbone: Backbone) -> None:
    crops = generate_probe_crops(backbone.crop_geometry.side, 3)
    batch_size = read_model_signature(backbone.model).fixed_batch_size or 2
    # Crop 0 is in both batches, at another index and with another neighbor.
    first, second = (backbone.embed(crops[indices], batch_size=batch_size) for indices in ([0, 1], [2, 0]))
    if _are_different(first[0], second[1]):
        if _are_different(first, backbone.embed(crops[:2], batch_size=batch_size)):
            raise FaceveilError(
                f"{backbone.model} is non-deterministic: two runs on one batch gave different embeddings, as with "
                f"active dropout. {EXPORT_ADVICE}"
            )
        raise FaceveilError(
            f"The embeddings of {backbone.model} depend on the other images of the batch, as with batch normalization "
            f"in training mode. {EXPORT_ADVICE}"
        )
    directions = l2_normalize(np.vstack([first, second[:1]]).astype(np.float64))
    # For unit vectors, half the squared L2 distance is the cosine distance. It is also 0 between zero vectors.
    distance = np.square(directions[:, None] - directions).sum(axis=2).max() / 2
    if not distance >= MIN_COSINE_DISTANCE:
        raise FaceveilError(
            f"The embeddings of {backbone.model} do not depend on the face: the largest cosine distance between 3 "
            f"synthetic faces is {distance:.1g}, and must be at least {MIN_COSINE_DISTANCE:g}. Check the model's "
            f"weights, its output '{backbone.output}', mean={backbone.mean:g} and deviation={backbone.deviation:g}."
        )


def _are_different(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.linalg.norm(first - second) > MAX_RELATIVE_ERROR * np.linalg.norm(first))
