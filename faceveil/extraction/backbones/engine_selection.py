"""Selecting the fastest inference engine that reproduces a backbone's float32 embeddings on this machine."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np

from faceveil.core.arrays import l2_normalize
from faceveil.core.cache import UncachedValue, compute_cache_key, get_or_compute, hash_source_code
from faceveil.core.errors import FaceveilError
from faceveil.core.parallel import map_threads
from faceveil.datasets.synthetic.faces import generate_subject, render_face
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.engines import (
    FLOAT32,
    PORTABLE_ENGINE,
    Engine,
    list_fast_engines,
    list_gpu_engines,
    log_gpu_fallback,
)

# Slightly above the documented 0.999, because a few probes represent all photos.
MIN_COSINE = 0.9992
PROBE_COUNT = 16


def select_engine(backbone: Backbone, allow_gpu: bool = False) -> Engine:
    """Return the fastest engine whose probe embeddings match the portable engine's with a cosine of MIN_COSINE."""
    candidates = (list_gpu_engines() if allow_gpu else []) + list_fast_engines()
    engines = [engine for engine in candidates if engine.precision == FLOAT32 or not backbone.float32]
    if not engines:
        return PORTABLE_ENGINE
    key = compute_cache_key("engine", backbone.record, engines, MIN_COSINE, hash_source_code(Path(__file__).parent))
    (cache_entry,) = get_or_compute([key], lambda _: [_find_first_accurate_engine(backbone, engines)])
    return [*engines, PORTABLE_ENGINE][cache_entry[0]]


def _find_first_accurate_engine(backbone: Backbone, engines: list[Engine]) -> bytes:
    """Return the index of the first accurate engine, or `len(engines)` if there is none, as a one-byte cache entry."""
    halves = np.split(generate_probe_crops(backbone.crop_geometry.side), 2)

    def embed_normalized(engine: Engine) -> np.ndarray:
        return l2_normalize(np.concatenate(map_threads(partial(backbone.embed, engine=engine), halves)))

    expected, entry_type = embed_normalized(PORTABLE_ENGINE), bytes
    for index, engine in enumerate(engines):
        try:
            if (embed_normalized(engine) * expected).sum(axis=1).min() >= MIN_COSINE:
                return entry_type([index])
        except FaceveilError as error:
            if engine.device and engine.precision == FLOAT32:  # This is the last of the GPU's engines.
                log_gpu_fallback(error)
            # The engine may lack one of the model's operators, or only memory for now. The next run tries it again.
            entry_type = UncachedValue
    return entry_type([len(engines)])


def generate_probe_crops(side: int, count: int = PROBE_COUNT) -> np.ndarray:
    """Return `count`×`side`×`side`×3 uint8 crops of fixed synthetic faces, of which some are blurred or dark.

    They make the selection of an engine independent of a user's photos.
    """
    rng, crops = np.random.default_rng(0), []
    for index in range(count):
        portrait = render_face(generate_subject(rng), rng)
        margin = len(portrait) // 5
        crop = cv2.resize(portrait[margin:-margin, margin:-margin], (side, side))
        crops.append(cv2.GaussianBlur(crop, (0, 0), 0.3 + index % 4) // (1 + index // 8))
    return np.array(crops)
