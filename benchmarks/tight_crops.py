"""The rate of embedding tight crops, beside LFW's: `python -m benchmarks.tight_crops LFW CROPS BACKBONE`."""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np

from faceveil.core.parallel import SHARD_SIZE
from faceveil.extraction.alignment.cropping import crop_faces
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.extraction.backbones.engine_selection import select_engine

PHOTO_COUNT = 640


def read_photos(directory: Path) -> list[bytes]:
    """Return the contents of PHOTO_COUNT evenly spaced JPEG files under `directory`."""
    files = sorted(directory.rglob("*.jpg"))
    return [file.read_bytes() for file in files[:: len(files) // PHOTO_COUNT][:PHOTO_COUNT]]


def main() -> None:
    """Print each set's time per photo on one core. The sets alternate by shard, so that high load affects all."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tight_crops", description=__doc__)
    parser.add_argument("lfw", type=Path, help="a directory with LFW's photos")
    parser.add_argument("crops", type=Path, help=f"a directory with {PHOTO_COUNT} or more tight crops, as FairFace has")
    parser.add_argument("backbone", type=Path, help="an ONNX file")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    engine, crops = select_engine(backbone := Backbone(model=options.backbone)), read_photos(options.crops)
    # The photos, and whether uncertain faces are rejected, as they are in auxiliary data.
    jobs = {"LFW": (read_photos(options.lfw), False), "crops": (crops, False), "crops as auxiliary data": (crops, True)}
    seconds = dict.fromkeys(jobs, 0.0)
    for start in range(0, PHOTO_COUNT, SHARD_SIZE):
        for name, (photos, confident_only) in jobs.items():
            start_time, shard = time.perf_counter(), [(photo, None) for photo in photos[start : start + SHARD_SIZE]]
            results = crop_faces(shard, backbone.crop_geometry, aligned=False, confident_only=confident_only)
            backbone.embed(np.array([result[0] for result in results if not isinstance(result, str)]), engine)
            seconds[name] += time.perf_counter() - start_time
    for name, total in seconds.items():
        print(f"{name}: {1000 * total / PHOTO_COUNT:.1f} ms per photo, {seconds['LFW'] / total:.2f} of LFW's rate")


if __name__ == "__main__":
    main()
