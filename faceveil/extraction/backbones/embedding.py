"""Computing templates from photos or from a crop file, in cached shards."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from faceveil.core.arrays import allocate_array, iterate_blocks, release_pages
from faceveil.core.cache import compute_cache_key, hash_source_code, set_cache_enabled
from faceveil.core.errors import FaceveilError
from faceveil.core.parallel import count_cores, map_shards
from faceveil.core.templates import FAILURE_COLUMNS, Templates
from faceveil.datasets.photo_files import PhotoFiles
from faceveil.extraction.alignment.crop_files import (
    MAX_THREADED_PHOTO_COUNT,
    CropFileShard,
    prepare_detector,
    read_crop_listing,
    report_statuses,
)
from faceveil.extraction.alignment.cropping import STATUS_OK
from faceveil.extraction.alignment.shards import (
    AlignedShard,
    PhotoShard,
    Shard,
    get_or_compute_entries,
    pack_cache_entry,
    unpack_cache_entry,
)
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.engine_selection import select_engine
from faceveil.extraction.backbones.engines import Engine, InferenceError, log_gpu_fallback

STATUS_NO_EMBEDDING = "no embedding"
# Fewer photos than this do not repay the seconds that importing torch and starting CUDA take.
MIN_GPU_PHOTO_COUNT = 1024
GPU_SHARD_SIZE, GPU_THREAD_COUNT = 256, 4
# A shard's statuses, and the N×V×D embeddings of the V views of those photos that gave a template.
ShardEmbeddings = tuple[list[str], np.ndarray | None]


def embed_photos(
    photo_files: PhotoFiles,
    labels: dict[str, np.ndarray],
    is_synthetic: bool,
    backbone: Backbone,
    mirror: bool,
    scheduler: str | None = None,
    use_cache: bool = True,
) -> Templates:
    """Align and embed photos, and return their templates. Photos that fail are listed in `Templates.failures`.

    Args:
        photo_files: The N photos.
        labels: Columns of N values by name, including "identity".
        is_synthetic: Whether the photos show synthetic faces.
        backbone: The model.
        mirror: Whether to average each embedding with that of the horizontally flipped crop.
        scheduler: The address of a Dask scheduler, or None to run on this machine.
        use_cache: Whether to read and write cached embeddings.
    """
    prepare_detector(photo_files)
    photos = PhotoShard(photo_files, backbone.crop_geometry)
    return _embed_source(
        photos,
        {"path": photo_files.path, **labels},
        is_synthetic,
        backbone,
        mirror,
        scheduler,
        photo_files.root,
        use_cache,
    )


def embed_crops(crop_file: Path, backbone: Backbone, mirror: bool, scheduler: str | None = None) -> Templates:
    """Return the templates of the crops in `crop_file`. The other arguments are as for `embed_photos`.

    The templates have no attributes, so that correcting a label does not require embedding again.
    """
    path, identity, is_synthetic = read_crop_listing(crop_file)
    crops = CropFileShard(crop_file.resolve(), range(len(path)))
    return _embed_source(
        crops, {"path": path, "identity": identity}, is_synthetic, backbone, mirror, scheduler, crop_file
    )


def _embed_source(
    source: PhotoShard | CropFileShard,
    labels: dict[str, np.ndarray],
    is_synthetic: bool,
    backbone: Backbone,
    mirror: bool,
    scheduler: str | None,
    source_path: Path,
    use_cache: bool = True,
) -> Templates:
    if mirror and backbone.get_provenance().protection:
        raise FaceveilError(f"{backbone.model} is fused with a head, and protected templates cannot be mirrored.")
    with set_cache_enabled(use_cache):
        # The workers of a cluster need not have this machine's GPU.
        engine = select_engine(backbone, allow_gpu=not scheduler and len(source) >= MIN_GPU_PHOTO_COUNT)
    try:
        status, views = _embed_shards(source, backbone, engine, mirror, scheduler, use_cache)
    except (RuntimeError, InferenceError) as error:  # torch's CUDA and out-of-memory errors are RuntimeErrors.
        if not engine.device:
            raise
        log_gpu_fallback(error)
        with set_cache_enabled(use_cache):
            engine = select_engine(backbone)
        # The completed shards are discarded, because all templates must come from the recorded engine.
        status, views = _embed_shards(source, backbone, engine, mirror, scheduler, use_cache)
    if views is None or isinstance(source, PhotoShard) or STATUS_NO_EMBEDDING in status:
        report_statuses(status, source_path)  # A crop file's failures were reported when it was written.
    assert views is not None
    is_embedded = np.array(status) == STATUS_OK
    failures = {name: values[~is_embedded] for name, values in labels.items() if name in FAILURE_COLUMNS}
    columns = {name: values[is_embedded] for name, values in labels.items()}
    return Templates(
        _average_views(views) if mirror else views[:, 0],
        columns.pop("path"),
        columns.pop("identity"),
        attributes=columns,
        views=views if mirror else None,
        failures=failures | {"status": np.array(status)[~is_embedded]},
        record=backbone.get_provenance(engine).copy_with(drawn=is_synthetic),
    )


def _embed_shards(
    source: PhotoShard | CropFileShard,
    backbone: Backbone,
    engine: Engine,
    mirror: bool,
    scheduler: str | None,
    use_cache: bool,
) -> ShardEmbeddings:
    """Return the concatenated statuses and embeddings of all shards of `source`."""
    # Workers are reused, and may have been started in another working directory.
    resolved_backbone = backbone.model_copy(update={"model": backbone.model.resolve()})
    embed_shard = partial(_embed_shard, resolved_backbone, engine, mirror, use_cache)
    status: list[str] = []
    views, row_count = None, 0
    if engine.device:
        source = replace(source, device=engine.device) if isinstance(source, PhotoShard) else source
        # Threads are used for any photo count, because each GPU process takes over 1 GB of GPU memory.
        thread_count = min(count_cores(), GPU_THREAD_COUNT)
        shards = map_shards(embed_shard, source, "Embedding", None, len(source), thread_count, GPU_SHARD_SIZE)
    else:
        shards = map_shards(embed_shard, source, "Embedding", scheduler, MAX_THREADED_PHOTO_COUNT)
    for shard_status, shard in shards:
        status += shard_status
        if shard is not None:
            views = allocate_array(len(source), *shard.shape[1:]) if views is None else views
            views[row_count : row_count + len(shard)] = shard
            row_count += len(shard)
            release_pages(views)
    return status, None if views is None else views[:row_count]


def _embed_shard(backbone: Backbone, engine: Engine, mirror: bool, use_cache: bool, shard: Shard) -> ShardEmbeddings:
    embedder_key = _compute_embedder_key(backbone, engine, mirror)

    def create_entries(aligned: AlignedShard) -> list[bytes]:
        entries = [pack_cache_entry(status, np.empty(0)) for status in aligned.status]
        if len(face_indices := np.flatnonzero(np.array(aligned.status) == STATUS_OK)):
            for index, values in zip(
                face_indices, embed_views(backbone, engine, mirror, aligned.crops[face_indices]), strict=True
            ):
                entries[index] = pack_cache_entry(
                    STATUS_OK if is_valid_embedding(values) else STATUS_NO_EMBEDDING, values
                )
        if _compute_embedder_key(backbone, engine, mirror) != embedder_key:
            raise FaceveilError(f"{backbone.model} changed during the run. Run the command again.")
        return entries

    with set_cache_enabled(use_cache):
        entries = list(map(unpack_cache_entry, get_or_compute_entries(shard, create_entries, embedder_key)))
    values = [
        np.frombuffer(content, np.float32).reshape(1 + mirror, -1)
        for entry_status, content in entries
        if entry_status == STATUS_OK
    ]
    return [status for status, _ in entries], np.stack(values) if values else None


def embed_views(backbone: Backbone, engine: Engine, mirror: bool, crops: np.ndarray) -> np.ndarray:
    """Return N×1×D embeddings of `crops`, or with `mirror` N×2×D, where the second view is the horizontal flip."""
    return np.stack([backbone.embed(view, engine) for view in ((crops, crops[:, :, ::-1]) if mirror else (crops,))], 1)


def is_valid_embedding(embedding: np.ndarray) -> bool:
    """Return whether `embedding` is finite and not all zero."""
    return bool(np.isfinite(embedding).all() and embedding.any())


def _compute_embedder_key(backbone: Backbone, engine: Engine, mirror: bool) -> bytes:
    """Hash every setting and source file that determines the template of a crop."""
    anonymous_record = backbone.record.copy_with(name="", licence="")
    return compute_cache_key(anonymous_record, engine, mirror, hash_source_code(Path(__file__).parent))


def _average_views(views: np.ndarray) -> np.ndarray:
    mean = allocate_array(len(views), views.shape[2])
    for block in iterate_blocks(views, mean):
        mean[block] = views[block].mean(axis=1)
    return mean
