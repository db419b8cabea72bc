"""Selecting the subject's face among the detections in a photo, and determining its rotation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from faceveil.extraction.alignment.cpu_runner import CpuRunner
from faceveil.extraction.alignment.mtcnn import PYRAMID_FACTOR, NetworkRunner, detect_faces, detect_rotations

# The minimum face size of each search pass, as a fraction of the short side. Small faces cost the most to detect.
MIN_FACE_FRACTIONS = (0.28, 0.08, 0.02)
MIN_FACE_SIZE = 20
# A search in a rotated photo stops at this size, which saves most of the time that a photo without a face takes.
MIN_ROTATED_FACE_SIZE = 40
# A face of this fraction of the short side fills its photo. The value is a level of the first pass's pyramid.
LARGE_FACE_FRACTION = MIN_FACE_FRACTIONS[0] / PYRAMID_FACTOR**2
# A face at this distance from the centre, as a fraction of the short side, has a priority of 60 % of its size.
CENTRE_DISTANCE_STD = 0.22
# The fraction of a given box's size by which the search region extends beyond it.
BOX_MARGIN = 0.4
# Thresholds on MTCNN's score, from 1,900 LFW photos. No upside-down face reached the first. Two in three upright faces
# reach the second, under 1 % are below the third, and hardly any are below the last.
CERTAIN_SCORE, HIGH_SCORE, LIKELY_SCORE, PLAUSIBLE_SCORE = 0.9999, 0.999, 0.97, 0.9
# Rotating a face upright divides its 1 − score by 15 or more. Rotating an upright face may divide it by 7.
MIN_ROTATION_ERROR_RATIO = 10
# Two detections of one face have at least this size ratio.
MIN_SIZE_RATIO = 0.5
# MTCNN proposes no face that is larger than the photo, unless the photo is padded by this fraction of its short side.
BORDER_FRACTION = 0.25
ROTATION_CODES = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}


@dataclass(frozen=True)
class Face:
    """A detected face: its box and 5×2 landmarks in pixels, and MTCNN's probability that it is a face."""

    # Left, top, right, bottom.
    box: np.ndarray
    landmarks: np.ndarray
    score: float
    # Whether the face is probably sideways or upside down.
    is_rotated: bool = False
    # The number of anticlockwise 90° rotations that make the face upright.
    rotation_count: int = 0

    @property
    def size(self) -> float:
        """The geometric mean of the box's width and height, in pixels."""
        left, top, right, bottom = self.box.tolist()
        return math.sqrt(abs((right - left) * (bottom - top)))

    @property
    def is_uncertain(self) -> bool:
        """Whether the face appears rotated or has a low score."""
        return self.is_rotated or self.score < LIKELY_SCORE

    def translate(self, offset: np.ndarray) -> "Face":
        """Return the face translated by the (x, y) `offset`."""
        return replace(self, box=self.box + np.tile(offset, 2), landmarks=self.landmarks + offset)

    def undo_rotation(self, height: int) -> "Face":
        """Map the face from a photo rotated 90° anticlockwise, `height` pixels high, to the original photo."""
        corners, landmarks = (
            points[:, ::-1] * [-1, 1] + [height - 1, 0] for points in (self.box.reshape(2, 2), self.landmarks)
        )
        return replace(
            self, box=np.sort(corners, axis=0).ravel(), landmarks=landmarks, rotation_count=self.rotation_count + 1
        )


def select_face(photo: np.ndarray, border: int = 0, min_face_size: float = 0) -> Face | None:
    """Return the subject's face in one photo, or None. The arguments are as for `select_faces`."""
    return select_faces([photo], border, min_face_size)[0]


def select_faces(
    photos: Sequence[np.ndarray], border: int = 0, min_face_size: float = 0, device: str | None = None
) -> list[Face | None]:
    """Return each photo's face with the highest priority, or None. A central face outranks a larger bystander.

    Args:
        photos: H×W×3 uint8 RGB images.
        border: The width in pixels of the black padding that is added before detection.
        min_face_size: The size in pixels below which faces are not searched for.
        device: The torch device that runs MTCNN, or None for onnxruntime on the CPU.
    """
    if not photos:
        return []
    short_sides = [min(photo.shape[:2]) for photo in photos]
    if border:
        photos = [cv2.copyMakeBorder(photo, border, border, border, border, cv2.BORDER_CONSTANT) for photo in photos]
    runner = _create_runner(photos, device)
    selected_faces: dict[int, Face] = {}
    priorities, searched_sizes = [0.0] * len(photos), [math.inf] * len(photos)
    for fraction in (LARGE_FACE_FRACTION,) if border else MIN_FACE_FRACTIONS:  # A border helps only a large face.
        min_sizes = [max(MIN_FACE_SIZE, min_face_size, fraction * short_side) for short_side in short_sides]
        # A photo's search ends once no smaller face could have a higher priority, even at the centre.
        pending_sizes = {
            index: size for index, size in enumerate(min_sizes) if max(priorities[index], size) < searched_sizes[index]
        }
        searched_sizes = [pending_sizes.get(index, size) for index, size in enumerate(searched_sizes)]
        for index, detection in detect_faces(runner, pending_sizes):
            face = Face(*detection)
            if (priority := _compute_priority(face, photos[index], short_sides[index])) > priorities[index]:
                selected_faces[index], priorities[index] = face, priority
    boxes = {index: face.box for index, face in selected_faces.items() if face.score < CERTAIN_SCORE}
    for index in detect_rotations(runner, boxes):
        selected_faces[index] = replace(selected_faces[index], is_rotated=True)
    if border:
        selected_faces = {index: face.translate(np.full(2, -border)) for index, face in selected_faces.items()}
    return [selected_faces.get(index) for index in range(len(photos))]


def _create_runner(photos: Sequence[np.ndarray], device: str | None) -> NetworkRunner:
    if device is None:
        return CpuRunner(photos)
    from faceveil.extraction.alignment.torch_runner import TorchRunner  # It imports torch, which is slow.

    return TorchRunner(photos, device)


def _compute_priority(face: Face, photo: np.ndarray, short_side: int) -> float:
    """Return the face's size, weighted by a Gaussian of its distance from the photo's centre."""
    left, top, right, bottom = face.box.tolist()
    distance = math.hypot(left + right - photo.shape[1], top + bottom - len(photo)) / 2 / short_side
    return face.size * (math.exp(-0.5 * (distance / CENTRE_DISTANCE_STD) ** 2) + 1e-6)


def search_fallback(initial_face: Face | None, photo: np.ndarray, upright_only: bool = False) -> Face | None:
    """Search a photo without a confident upright face for a rotated face, or else for one that fills the photo.

    Faces too small to compete with `initial_face` are skipped, which saves most of the cost of a search. With
    `upright_only`, no rotation is tried.
    """
    best_face, short_side = None, min(photo.shape[:2])
    # The first pass is unchanged, so that a rotated photo gives exactly the crop of the upright one.
    min_face_size = min(
        max(MIN_ROTATED_FACE_SIZE, MIN_SIZE_RATIO * initial_face.size if initial_face else 0),
        MIN_FACE_FRACTIONS[0] * short_side,
    )
    if initial_face and not initial_face.is_rotated and initial_face.size >= LARGE_FACE_FRACTION * short_side:
        min_face_size = LARGE_FACE_FRACTION * short_side
    rotations = () if upright_only else (1, 2, 3)
    for border, rotation_counts in ((0, rotations), (round(BORDER_FRACTION * short_side), (0, *rotations))):
        for rotation_count in rotation_counts:
            rotated_photo = cv2.rotate(photo, ROTATION_CODES[rotation_count]) if rotation_count else photo
            face = select_face(rotated_photo, border, min_face_size)
            # An upright face can score higher upside down, so the score alone must not decide.
            if face and face.score >= PLAUSIBLE_SCORE and not face.is_rotated:
                for rotation_index in range(rotation_count):
                    face = face.undo_rotation(rotated_photo.shape[rotation_index % 2])
                if face.score >= HIGH_SCORE:
                    return face
                best_face = select_most_confident(best_face, face)
        if best_face and not best_face.is_uncertain:
            break
    return best_face


def select_after_retry(initial_face: Face | None, fallback_face: Face | None) -> Face | None:
    """Return the better of the initial detection and the result of `search_fallback`.

    A plausible upright face is replaced by a rotated one only if that has a high score, or a far smaller 1 − score.
    """
    if (
        initial_face
        and fallback_face
        and fallback_face.rotation_count
        and initial_face.score >= PLAUSIBLE_SCORE
        and not initial_face.is_rotated
        and fallback_face.score < HIGH_SCORE
    ):
        return (
            initial_face
            if MIN_ROTATION_ERROR_RATIO * (1 - fallback_face.score) > 1 - initial_face.score
            else select_most_confident(initial_face, fallback_face)
        )
    return select_most_confident(initial_face, fallback_face)


def select_most_confident(*faces: Face | None) -> Face | None:
    """Return the most confident of the faces whose size is close to the largest, or None if there is no face.

    Smaller detections are ignored, because a rotated ear or collar can have a high score.
    """
    detections = list(filter(None, faces))
    candidates = [face for face in detections if all(face.size >= MIN_SIZE_RATIO * other.size for other in detections)]
    # Most photos are upright, so the upright face is preferred when both are equally uncertain.
    return min(
        candidates,
        key=lambda face: (face.is_uncertain, face.is_rotated, face.rotation_count > 0, -face.score),
        default=None,
    )


@dataclass(frozen=True)
class Region:
    """A search region: the surroundings of `box` (left, top, width and height), or the whole photo if it is None."""

    photo: np.ndarray
    box: np.ndarray | None

    @property
    def pixels(self) -> np.ndarray:
        """The part of the photo that is searched."""
        if self.box is None:
            return self.photo
        start, end = _expand_box(self.box)
        return np.ascontiguousarray(self.photo[start[1] : end[1], start[0] : end[0]])

    @property
    def overlap(self) -> float:
        """The fraction of the box's area that is inside the photo: 0 for an empty box, and 1 without a box."""
        if self.box is None:
            return 1
        corner, sides = self.box[:2], self.box[2:]
        start, end = np.clip([corner, corner + sides], 0, self.photo.shape[1::-1])
        return float(np.prod((end - start) / sides)) if (sides > 0).all() else 0

    def search(self, detect_face: Callable[[np.ndarray], Face | None]) -> Face | None:
        """Apply `detect_face` to the region's pixels, and return its face in the photo's coordinates."""
        return self.to_photo_coordinates(detect_face(pixels)) if (pixels := self.pixels).size else None

    def to_photo_coordinates(self, face: Face | None) -> Face | None:
        """Map `face` from the coordinates of `pixels` to those of the photo. Return None if it is outside the box."""
        if face is None or self.box is None:
            return face
        face, corner, sides = face.translate(_expand_box(self.box)[0]), self.box[:2], self.box[2:]
        # Reject a face whose centre is outside the box: it belongs to a bystander in the margin.
        return face if (np.abs(face.landmarks.mean(axis=0) - corner - sides / 2) <= sides / 2).all() else None


def _expand_box(box: np.ndarray) -> np.ndarray:
    """Return the top-left and bottom-right corners of `box` after adding BOX_MARGIN on each side."""
    corner, sides = box[:2], box[2:]
    return np.array([corner - sides * BOX_MARGIN, corner + sides * (1 + BOX_MARGIN)]).clip(0, 1e9).astype(int)
