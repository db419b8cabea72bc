"""Photos to templates on CUDA, beside facenet-pytorch's batched MTCNN: `python -m benchmarks.gpu LFW BACKBONE`."""

import argparse
import shlex
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.peers import REFERENCE_LANDMARKS, l2_normalize
from benchmarks.timing import time_command, use_private_cache

PEER_BATCH_SIZE, PEER_MIN_FACE_SIZE = 256, 60
COSINE_PHOTO_COUNT = 256


def embed_with_faceveil(image_directory: Path, backbone_file: Path) -> int:
    """Embed the photos without the cache, and return the template count."""
    import faceveil

    templates = faceveil.embed(image_directory, backbone_file, cache=False)
    if not templates.record.backbone or templates.record.backbone.engine != "cuda":
        raise SystemExit(f"The backbone did not run on CUDA: {templates.record.backbone}.")
    return len(templates)


def embed_with_peer(image_directory: Path, backbone_file: Path) -> int:
    """Embed the photos with facenet-pytorch's MTCNN on CUDA, and return the template count.

    The peer decodes on threads, and runs the backbone through faceveil's interpreter in float16.
    """
    import cv2
    import onnx
    import torch
    from facenet_pytorch import MTCNN
    from facenet_pytorch.models.utils.detect_face import detect_face
    from PIL import Image

    from faceveil.io.torch_graph import TorchGraph

    mtcnn, backbone = MTCNN(device="cuda"), TorchGraph(onnx.load(backbone_file), "cuda")
    settings = (PEER_MIN_FACE_SIZE, mtcnn.pnet, mtcnn.rnet, mtcnn.onet, mtcnn.thresholds, mtcnn.factor, "cuda")
    files, embeddings = sorted(image_directory.rglob("*.jpg")), []

    def warp_photo(photo: np.ndarray, points: np.ndarray) -> np.ndarray:
        matrix = cv2.estimateAffinePartial2D(points.astype(np.float32), REFERENCE_LANDMARKS, method=cv2.LMEDS)[0]
        return cv2.warpAffine(photo, matrix, (112, 112))

    with ThreadPoolExecutor(4) as pool:
        for start in range(0, len(files), PEER_BATCH_SIZE):
            batch_files = files[start : start + PEER_BATCH_SIZE]
            photos = np.stack(list(pool.map(lambda file: np.asarray(Image.open(file).convert("RGB")), batch_files)))
            with torch.no_grad():
                landmarks = detect_face(photos, *settings)[1]
            crops = [warp_photo(photos[index], points[0]) for index, points in enumerate(landmarks) if len(points)]
            pixels = torch.from_numpy(np.stack(crops)).cuda().permute(0, 3, 1, 2)
            pixels = torch.nn.functional.pad(pixels, (0, 0, 0, 0, 0, 0, 0, PEER_BATCH_SIZE - len(crops)))
            embeddings.append(backbone.run((pixels - 127.5) / 127.5, float16=True)[: len(crops)].cpu())
    return sum(map(len, embeddings))


def measure_min_cosine(image_directory: Path, backbone_file: Path) -> tuple[str, float]:
    """Return the GPU engine's description, and its lowest cosine against onnxruntime on the same crops."""
    from faceveil.extraction.alignment.cropping import crop_faces
    from faceveil.extraction.backbones.backbone import Backbone
    from faceveil.extraction.backbones.engine_selection import select_engine

    backbone, files = Backbone(model=backbone_file), sorted(image_directory.rglob("*.jpg"))[:COSINE_PHOTO_COUNT]
    results = crop_faces(((file.read_bytes(), None) for file in files), backbone.crop_geometry, aligned=False)
    crops = np.array([result[0] for result in results if not isinstance(result, str)])
    engine = select_engine(backbone, allow_gpu=True)
    cosines = (l2_normalize(backbone.embed(crops, engine)) * l2_normalize(backbone.embed(crops))).sum(axis=1)
    return f"{engine.name}, {engine.version}, {engine.precision}", float(cosines.min())


JOBS = {"ours": embed_with_faceveil, "peer": embed_with_peer}


def main() -> None:
    """Print each side's rate in a new process, with and without its start-up, and the backbone's cosine."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="The directory that holds LFW's `images`.")
    parser.add_argument("backbone", type=Path, help="An ONNX file.")
    parser.add_argument("--side", choices=JOBS, help="Run only this side, twice, in this process.")
    arguments = parser.parse_args()
    lfw_directory, backbone_file = arguments.lfw.resolve(), arguments.backbone.resolve()
    if arguments.side:
        for label in ("with imports and start-up", "second run"):
            start_time = time.perf_counter()
            template_count = JOBS[arguments.side](lfw_directory / "images", backbone_file)
            seconds = time.perf_counter() - start_time
            print(f"{arguments.side}, {label}: {template_count} in {seconds:.1f} s, {template_count / seconds:.0f}/s")
        return
    with tempfile.TemporaryDirectory() as directory:
        use_private_cache(Path(directory))
        for side in JOBS:
            command = ["python", "-m", "benchmarks.gpu", str(lfw_directory), str(backbone_file), "--side", side]
            print(time_command(shlex.join(command), Path(directory))[2], end="", flush=True)
        print("{}: lowest cosine {:.6f}".format(*measure_min_cosine(lfw_directory / "images", backbone_file)))


if __name__ == "__main__":
    main()
