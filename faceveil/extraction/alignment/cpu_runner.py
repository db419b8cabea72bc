"""Evaluating MTCNN's networks on the CPU, with OpenCV and onnxruntime."""

from collections.abc import Sequence

import cv2
import numpy as np

from faceveil.extraction.alignment.mtcnn import PATCH_SIDES, PyramidLevel
from faceveil.extraction.alignment.mtcnn_networks import LOGIT_COLUMN, load_network

# A larger batch would not fit in the CPU cache.
BATCH_SIZES = {"rnet": 8, "onet": 2}


class CpuRunner:
    """A `NetworkRunner` of H×W×3 uint8 RGB photos. Batches are padded, so no output depends on the other photos."""

    def __init__(self, photos: Sequence[np.ndarray]) -> None:
        self._photos = photos
        self.photo_sizes = np.array([photo.shape[1::-1] for photo in photos])

    def scan_levels(self, levels: Sequence[PyramidLevel], min_logit: float) -> tuple[np.ndarray, np.ndarray]:
        positions, window_outputs = [], []
        for level_index, (photo_index, _, width, height) in enumerate(levels):
            if level_index == 0 or levels[level_index - 1].photo_index != photo_index:
                source = self._photos[photo_index]
            source = _downsample_by_halving(source, width)
            pixels = cv2.resize(source, (width, height), interpolation=cv2.INTER_AREA)
            outputs = load_network("pnet").run(None, {"photos": pixels[None]})[0][0]
            rows, columns = np.nonzero(outputs[..., LOGIT_COLUMN] >= min_logit)
            positions.append((np.full(len(rows), level_index), rows, columns))
            window_outputs.append(outputs[rows, columns])
        return np.concatenate(positions, axis=1).T, np.concatenate(window_outputs)

    def run_patches(
        self, network_name: str, photo_indices: np.ndarray, windows: np.ndarray, rotation_count: int = 1
    ) -> np.ndarray:
        side, batch_size = PATCH_SIDES[network_name], BATCH_SIZES[network_name]
        patch_count = len(windows) * rotation_count
        patches = np.zeros((patch_count + -patch_count % batch_size, side, side, 3), np.uint8)
        for row, (photo_index, window) in enumerate(zip(photo_indices.tolist(), windows.tolist(), strict=True)):
            patches[row * rotation_count] = _extract_patch(self._photos[photo_index], window, side)
        for rotation in range(1, rotation_count):
            patches[rotation::rotation_count] = np.rot90(patches[::rotation_count], rotation, (1, 2))
        batches = [
            load_network(network_name).run(None, {"photos": patches[start : start + batch_size]})[0]
            for start in range(0, len(patches), batch_size)
        ]
        return np.concatenate(batches)[:patch_count]


def _downsample_by_halving(image: np.ndarray, width: int) -> np.ndarray:
    """Halve `image` until it is under 4 × `width` wide. Exact halving is far faster than fractional area averaging."""
    while image.shape[1] >= 4 * width and len(image) >= 2:
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return image


def _extract_patch(photo: np.ndarray, window: list[int], side: int) -> np.ndarray:
    """Return `window` resized to `side`, padded with black outside the photo. Stretching would shift landmarks."""
    left, top, right, bottom = window
    pixels = photo[max(top, 0) : bottom, max(left, 0) : right]
    if pixels.shape[:2] != (bottom - top, right - left):
        padding = (max(0, extent) for extent in (-top, bottom - len(photo), -left, right - photo.shape[1]))
        pixels = cv2.copyMakeBorder(pixels, *padding, cv2.BORDER_CONSTANT)
    return cv2.resize(_downsample_by_halving(pixels, side // 2 + 1), (side, side), interpolation=cv2.INTER_LINEAR)
