"""A warm Recognizer beside facenet-pytorch with onnxruntime: `python -m benchmarks.live LFW BACKBONE HEAD`."""

import argparse
import io
import os
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch
from facenet_pytorch import MTCNN
from PIL import Image

import faceveil
from benchmarks.peers import REFERENCE_LANDMARKS
from benchmarks.timing import read_resident_bytes
from faceveil.core.arrays import l2_normalize

PHOTO_COUNT, ROUND_COUNT, WARM_UP_CALL_COUNT, CALL_COUNT = 100, 3, 500, 10_000
# The smallest face that the peer looks for: its default, and a setting that suits LFW.
PEER_MIN_FACE_SIZES = (20, 60)

Extractor = Callable[[bytes], np.ndarray]


def create_peer(backbone: Path, head: Path, min_face_size: int) -> Extractor:
    """Return a function from an encoded photo to its protected template, on facenet-pytorch and onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    detector = MTCNN(min_face_size=min_face_size)
    sessions = [onnxruntime.InferenceSession(model, options) for model in (backbone, head)]

    def extract_template(content: bytes) -> np.ndarray:
        photo = Image.open(io.BytesIO(content)).convert("RGB")
        landmarks = detector.detect(photo, landmarks=True)[2][0].astype(np.float32)
        matrix = cv2.estimateAffinePartial2D(landmarks, REFERENCE_LANDMARKS, method=cv2.LMEDS)[0]
        crop = cv2.warpAffine(np.asarray(photo), matrix, (112, 112))
        values = (crop.transpose(2, 0, 1)[None].astype(np.float32) - 127.5) / 127.5
        for session in sessions:
            values = session.run(None, {session.get_inputs()[0].name: values})[0]
        return values[0]

    return extract_template


def measure_call_milliseconds(extractor: Extractor, photos: list[bytes]) -> tuple[float, float]:
    """Return the mean wall-clock time and CPU time of one call, in milliseconds."""
    wall_time, cpu_time = time.perf_counter(), time.process_time()
    for photo in photos:
        extractor(photo)
    return 1e3 * (time.perf_counter() - wall_time) / len(photos), 1e3 * (time.process_time() - cpu_time) / len(photos)


def measure_memory_mib(call_count: int, extractor: Extractor, photos: list[bytes]) -> float:
    """Return the resident memory in MiB after `call_count` more calls of `extractor`."""
    for photo in islice(cycle(photos), call_count):
        extractor(photo)
    return read_resident_bytes(os.getpid()) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.live", description=__doc__)
    for name in ("lfw", "backbone", "head"):
        parser.add_argument(name, type=Path)
    parser.add_argument(
        "--calls", type=int, default=CALL_COUNT, help="the number of calls over which memory is measured"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)  # One call has one core, as on a busy server.
    batch = faceveil.embed(options.lfw, options.backbone, people_each=PHOTO_COUNT // 2, photos_each=1, cache=False)
    photos = [(options.lfw / path).read_bytes() for path in batch.column("path")]
    extract_template = faceveil.Recognizer(options.backbone, options.head).template
    live_templates, batch_templates = (
        np.array(list(map(extract_template, photos))),
        faceveil.protect(options.head, batch).embeddings,
    )
    print(
        "Lowest cosine to embed and protect: "
        f"{(l2_normalize(live_templates) * l2_normalize(batch_templates)).sum(axis=1).min():.5f}"
    )

    extractors: dict[str, Extractor] = {"Recognizer": extract_template}
    extractors |= {
        f"peer, faces from {size}": create_peer(options.backbone, options.head, size) for size in PEER_MIN_FACE_SIZES
    }
    # The extractors alternate, and each keeps its best round.
    times = np.min(
        [
            [measure_call_milliseconds(extractor, photos) for extractor in extractors.values()]
            for _ in range(ROUND_COUNT)
        ],
        axis=0,
    )
    print(f"{'':22}{'clock, ms':>11}{'ratio':>7}{'CPU, ms':>9}{'ratio':>7}")
    for name, (wall_time, cpu_time), ratios in zip(extractors, times, times / times[0], strict=True):
        print(f"{name:22}{wall_time:11.1f}{ratios[0]:7.1f}{cpu_time:9.1f}{ratios[1]:7.1f}")

    warm_mib, final_mib = (
        measure_memory_mib(call_count, extract_template, photos) for call_count in (WARM_UP_CALL_COUNT, options.calls)
    )
    print(f"Memory: {warm_mib:.1f} MiB, and {final_mib:.1f} MiB after {options.calls:,} more calls")


if __name__ == "__main__":
    main()
