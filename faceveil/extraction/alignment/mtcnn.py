"""The MTCNN cascade (Zhang et al. 2016), with facenet-pytorch's thresholds and box conventions.

The boxes of all photos are rows of one array, sorted by photo index. A `NetworkRunner` evaluates the networks.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from faceveil.extraction.alignment.mtcnn_networks import LANDMARK_COLUMNS, LOGIT_COLUMN, OFFSET_COLUMNS

PYRAMID_FACTOR = 0.709
WINDOW_SIZE, STRIDE = 12, 2
PROPOSAL_THRESHOLD, ACCEPTANCE_THRESHOLD = 0.6, 0.7
# The side of each network's input patch, in pixels.
PATCH_SIDES = {"rnet": 24, "onet": 48}
# A face's box (left, top, right, bottom), its five landmarks and its score.
Detection = tuple[np.ndarray, np.ndarray, float]


class PyramidLevel(NamedTuple):
    """One photo, resized by `scale` to `width` × `height` pixels."""

    photo_index: int
    scale: float
    width: int
    height: int


class NetworkRunner(Protocol):
    """A batch of photos, on whose regions MTCNN's networks can be evaluated."""

    # The N×2 width and height of each photo.
    photo_sizes: np.ndarray

    def scan_levels(self, levels: Sequence[PyramidLevel], min_logit: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the windows in which pnet reaches `min_logit`: sorted rows of (level, row, column), and outputs."""

    def run_patches(
        self, network_name: str, photo_indices: np.ndarray, windows: np.ndarray, rotation_count: int = 1
    ) -> np.ndarray:
        """Return the network's output for each of the first `rotation_count` 90° rotations of each of the N×4 windows.

        A window is a half-open range of pixels (left, top, right, bottom), and is black outside its photo. N ≥ 1.
        """


class _Candidates(NamedTuple):
    """N boxes, with the photo index and the most recent network output of each."""

    photo_indices: np.ndarray
    boxes: np.ndarray
    outputs: np.ndarray

    def select(self, rows: np.ndarray) -> "_Candidates":
        return _Candidates(*(values[rows] for values in self))


def detect_faces(runner: NetworkRunner, min_face_sizes: dict[int, float]) -> Iterator[tuple[int, Detection]]:
    """Yield each detection with the index of its photo.

    Each network processes all photos before the next one starts. Interleaved, the networks would evict each other from
    the CPU cache and take twice as long.

    Args:
        runner: The photos.
        min_face_sizes: For the index of each photo to search, the width in pixels of the smallest face to detect.
    """
    if not (levels := _list_pyramid_levels(runner.photo_sizes, min_face_sizes)):
        return
    candidates = _refine_boxes(_filter_boxes(runner, "rnet", _propose_boxes(runner, levels)))
    photo_indices, boxes, outputs = _filter_boxes(runner, "onet", candidates)
    sides = boxes[:, 2:] - boxes[:, :2] + 1
    landmarks = (
        outputs[:, LANDMARK_COLUMNS].reshape(-1, 2, 5).transpose(0, 2, 1) * sides[:, None] + boxes[:, None, :2] - 1
    )
    boxes, logits = _apply_offsets(boxes, outputs), outputs[:, LOGIT_COLUMN]
    for start, end in _find_group_ranges(photo_indices):
        for index in _suppress_nested(boxes[start:end], logits[start:end], 0.7):
            row = start + index
            yield int(photo_indices[row]), (boxes[row], landmarks[row], 1 / (1 + math.exp(-logits[row])))


def detect_rotations(runner: NetworkRunner, boxes: dict[int, np.ndarray]) -> list[int]:
    """Return the photo indices whose box scores higher after a rotation by 90°, 180° or 270°. rnet tells this best."""
    if not boxes:
        return []
    photo_indices = np.array(list(boxes))
    is_visible, outputs = _run_boxes(runner, "rnet", photo_indices, _convert_to_squares(np.array([*boxes.values()])), 4)
    return photo_indices[is_visible][outputs[:, LOGIT_COLUMN].reshape(-1, 4).argmax(axis=1) > 0].tolist()


def _list_pyramid_levels(photo_sizes: np.ndarray, min_face_sizes: dict[int, float]) -> list[PyramidLevel]:
    levels = []
    for photo_index, min_face_size in min_face_sizes.items():
        (width, height), scale = photo_sizes[photo_index].tolist(), WINDOW_SIZE / min_face_size
        while min(height, width) * scale >= WINDOW_SIZE:
            levels.append(PyramidLevel(photo_index, scale, int(width * scale + 1), int(height * scale + 1)))
            scale *= PYRAMID_FACTOR
    return levels


def _propose_boxes(runner: NetworkRunner, levels: list[PyramidLevel]) -> _Candidates:
    """Return the square candidate boxes that pnet finds in the image pyramids."""
    positions, outputs = runner.scan_levels(levels, _compute_logit(PROPOSAL_THRESHOLD))
    level_indices = positions[:, 0]
    photo_indices, scales = (np.array(values)[level_indices] for values in list(zip(*levels, strict=True))[:2])
    corners = STRIDE * positions[:, [2, 1, 2, 1]] + np.array([1, 1, WINDOW_SIZE, WINDOW_SIZE])
    candidates = _Candidates(photo_indices, np.floor(corners / scales[:, None]), outputs)
    candidates = _suppress_overlapping(candidates, level_indices, 0.5)
    candidates = _suppress_overlapping(candidates, candidates.photo_indices, 0.7)
    return candidates._replace(boxes=_convert_to_squares(_apply_offsets(candidates.boxes, candidates.outputs, edge=0)))


def _refine_boxes(candidates: _Candidates) -> _Candidates:
    # Suppression after regression, when the boxes of one face have converged, saves runs of the costliest network.
    candidates = candidates._replace(boxes=_convert_to_squares(_apply_offsets(candidates.boxes, candidates.outputs)))
    return _suppress_overlapping(candidates, candidates.photo_indices, 0.7)


def _compute_logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def _filter_boxes(runner: NetworkRunner, network_name: str, candidates: _Candidates) -> _Candidates:
    """Return the candidates that the network accepts as faces, with its outputs for them."""
    is_visible, outputs = _run_boxes(runner, network_name, candidates.photo_indices, candidates.boxes)
    is_accepted = outputs[:, LOGIT_COLUMN] > _compute_logit(ACCEPTANCE_THRESHOLD)
    return candidates.select(is_visible)._replace(outputs=outputs).select(is_accepted)


def _run_boxes(
    runner: NetworkRunner, network_name: str, photo_indices: np.ndarray, boxes: np.ndarray, rotation_count: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each box overlaps its photo, and the network's outputs for those that do."""
    windows = boxes.astype(int) - np.array([1, 1, 0, 0])
    ends = np.minimum(windows[:, 2:], runner.photo_sizes[photo_indices])
    is_visible = (np.maximum(windows[:, :2], 0) < ends).all(axis=1)
    if not is_visible.any():
        return is_visible, np.empty((0, LANDMARK_COLUMNS.stop))
    return is_visible, runner.run_patches(network_name, photo_indices[is_visible], windows[is_visible], rotation_count)


def _apply_offsets(boxes: np.ndarray, outputs: np.ndarray, edge: int = 1) -> np.ndarray:
    sides = boxes[:, 2:] - boxes[:, :2] + edge
    return boxes + outputs[:, OFFSET_COLUMNS] * np.concatenate([sides, sides], axis=1)


def _convert_to_squares(boxes: np.ndarray) -> np.ndarray:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    half_sides = (boxes[:, 2:] - boxes[:, :2]).max(axis=1, keepdims=True) / 2
    return np.concatenate([centres - half_sides, centres + half_sides], axis=1)


def _find_group_ranges(groups: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and end index of each run of equal values in `groups`."""
    boundaries = (np.flatnonzero(groups[1:] != groups[:-1]) + 1).tolist()
    return list(pairwise([0, *boundaries, len(groups)])) if len(groups) else []


def _suppress_overlapping(candidates: _Candidates, groups: np.ndarray, max_overlap: float) -> _Candidates:
    """Apply non-maximum suppression within each run of equal values in `groups`."""
    boxes, logits = candidates.boxes, candidates.outputs[:, LOGIT_COLUMN].tolist()
    rectangles = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1).tolist()
    # OpenCV drops scores that are not positive. These logits all are.
    kept_rows = [
        start + index
        for start, end in _find_group_ranges(groups)
        for index in cv2.dnn.NMSBoxes(rectangles[start:end], logits[start:end], 0, max_overlap)
    ]
    return candidates.select(np.array(kept_rows, int))


def _suppress_nested(boxes: np.ndarray, scores: np.ndarray, max_overlap: float) -> list[int]:
    """Apply non-maximum suppression by the covered fraction of the smaller box, which OpenCV does not offer."""
    if len(boxes) < 2:
        return list(range(len(boxes)))
    areas = (boxes[:, 2:] - boxes[:, :2] + 1).prod(axis=1)
    sides = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2]) + 1
    nested = sides.clip(0).prod(axis=2) > max_overlap * np.minimum.outer(areas, areas)
    kept_indices: list[int] = []
    for index in np.argsort(-scores).tolist():
        if not nested[index, kept_indices].any():
            kept_indices.append(index)
    return kept_indices
