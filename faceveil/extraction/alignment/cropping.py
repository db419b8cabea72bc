"""Cropping a photo's subject by a similarity transform to the five-point landmark template."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from faceveil.extraction.alignment.decoding import (
    TRANSFORMS,
    UPRIGHT,
    Photo,
    UnusablePhotoError,
    decode_photo,
    orient_box,
)
from faceveil.extraction.alignment.face_selection import (
    Face,
    Region,
    search_fallback,
    select_after_retry,
    select_face,
    select_faces,
)

CROP_SIZE = 112
LANDMARK_TEMPLATE = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)
STATUS_OK, STATUS_NO_FACE, STATUS_ALIGNMENT_FAILED = "ok", "no face", "alignment failed"
STATUS_INVALID_BOX, STATUS_AMBIGUOUS_BOX, STATUS_UNCERTAIN_FACE = "invalid box", "ambiguous box", "uncertain face"
# A box that has a smaller fraction of its area inside the photo is in another coordinate system.
MIN_BOX_OVERLAP = 0.5
# The exceptions that an extreme size or degenerate landmarks raise. Installation and cache errors are not among them.
GEOMETRY_ERRORS = (cv2.error, ArithmeticError, ValueError, MemoryError)
# A large photo is first decoded at about this short side, in pixels, which is several times faster.
INITIAL_SHORT_SIDE = 360
# A batch of decoded photos ends at this size, which bounds the memory that large photos take.
BATCH_BYTES, DEVICE_BATCH_BYTES = 4 << 20, 32 << 20
# A larger photo is searched on the CPU, because a torch device needs 8 bytes for each of its bytes.
MAX_DEVICE_PHOTO_BYTES = 16 << 20
# The left, top, width and height of the subject's face in pixels, or None if it is unknown.
Box = list[float] | None
# A crop, and the 5×2 landmarks in the coordinates of its photo.
Crop = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class CropGeometry:
    """The crop that a backbone expects: its side in pixels, and the style "five-point" (warped) or "box" (resized)."""

    side: int = CROP_SIZE
    style: str = "five-point"


@dataclass(frozen=True)
class _DecodedRegion:
    """A decoded photo with its search region, and the source from which it can be decoded at a larger scale."""

    content: Photo
    box: Box
    scale: float
    region: Region
    orientation: int

    @classmethod
    def decode(cls, content: Photo, box: Box, min_short_side: int | None) -> "_DecodedRegion":
        photo, scale, orientation = decode_photo(content, min_short_side)
        region = Region(photo, None if box is None else np.array(box) * scale)
        if region.overlap < MIN_BOX_OVERLAP:
            raise UnusablePhotoError(STATUS_INVALID_BOX)
        return cls(content, box, scale, region, orientation)


def crop_face(content: Photo, geometry: CropGeometry, box: Box, aligned: bool) -> Crop:
    """Return the crop and landmarks of one photo. The arguments are as for `crop_faces`.

    Raises:
        UnusablePhotoError: If the photo gives no crop.
    """
    (crop,) = crop_faces([(content, box)], geometry, aligned)
    if isinstance(crop, str):
        raise UnusablePhotoError(crop)
    return crop


def crop_faces(
    photos: Iterable[tuple[Photo, Box]],
    geometry: CropGeometry,
    aligned: bool,
    confident_only: bool = False,
    device: str | None = None,
) -> Iterator[Crop | str]:
    """Yield each photo's crop and landmarks, or its failure status. No result depends on the other photos.

    Args:
        photos: Pairs of a photo and its optional face box.
        geometry: The size and style of the crops.
        aligned: Whether the photos are crops already, in which case they are only resized.
        confident_only: Whether a face with a low score, or one that is not upright, gets STATUS_UNCERTAIN_FACE.
        device: The torch device of the initial detection. Retries, and everything if it is None, run on the CPU.
    """
    max_bytes = DEVICE_BATCH_BYTES if device else BATCH_BYTES
    for batch in _decode_in_batches(photos, None if aligned else INITIAL_SHORT_SIDE, max_bytes):
        regions = [decoded.region.pixels for decoded in batch if not (aligned or isinstance(decoded, str))]
        faces = _select_initial_faces(regions, device)
        for decoded in batch:
            if isinstance(decoded, str):
                yield decoded
            elif aligned:
                photo = decoded.region.photo
                yield _resize_square(photo, geometry.side), LANDMARK_TEMPLATE * photo.shape[1::-1] / CROP_SIZE
            else:
                try:
                    face = decoded.region.to_photo_coordinates(next(faces))
                    refined, face = _refine_detection(decoded, face, geometry.side, confident_only)
                    is_rejected = confident_only and (face.is_uncertain or face.rotation_count > 0)
                    yield STATUS_UNCERTAIN_FACE if is_rejected else _extract_crop(refined, face, geometry)
                except UnusablePhotoError as error:
                    yield str(error)
                except GEOMETRY_ERRORS:
                    yield STATUS_ALIGNMENT_FAILED


def _select_initial_faces(regions: list[np.ndarray], device: str | None) -> Iterator[Face | None]:
    """Return the face in each of `regions`, detected on `device` unless the region is too large for it."""
    devices = [device if region.nbytes <= MAX_DEVICE_PHOTO_BYTES else None for region in regions]
    faces = {
        name: iter(select_faces([regions[index] for index, other in enumerate(devices) if other == name], device=name))
        for name in set(devices)
    }
    return (next(faces[name]) for name in devices)


def _decode_in_batches(
    photos: Iterable[tuple[Photo, Box]], min_short_side: int | None, max_bytes: int
) -> Iterator[list[_DecodedRegion | str]]:
    """Yield batches of about `max_bytes` of decoded photos, with a status in place of each unusable photo."""
    batch: list[_DecodedRegion | str] = []
    byte_count = 0
    for content, box in photos:
        try:
            batch.append(decoded := _DecodedRegion.decode(content, box, min_short_side))
            byte_count += decoded.region.photo.nbytes + (len(content) if isinstance(content, bytes) else 0)
        except UnusablePhotoError as error:
            batch.append(str(error))
        if byte_count >= max_bytes:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


def _refine_detection(
    decoded: _DecodedRegion, face: Face | None, side: int, upright_only: bool
) -> tuple[_DecodedRegion, Face]:
    """Return the photo at a scale that suffices for a crop of `side` pixels, and its final face.

    `face` is the result of the initial detection at a reduced scale. `upright_only` is as for `search_fallback`.
    """
    if decoded.scale < 1 and (face is None or face.size < side):
        # The face has too few pixels at this scale, or may have been too small to find.
        min_short_side = math.ceil(min(decoded.region.photo.shape[:2]) * side / face.size) if face else None
        decoded = _DecodedRegion.decode(decoded.content, decoded.box, min_short_side)
        face = decoded.region.search(select_face)
    if face is None or face.is_uncertain:
        face = select_after_retry(
            face, decoded.region.search(partial(search_fallback, face, upright_only=upright_only))
        )
    if _is_box_ambiguous(decoded, face):
        raise UnusablePhotoError(STATUS_AMBIGUOUS_BOX)
    if face is None:
        raise UnusablePhotoError(STATUS_NO_FACE)
    return decoded, face


def _is_box_ambiguous(decoded: _DecodedRegion, face: Face | None) -> bool:
    """Return whether the box contains a face other than `face` if its coordinates precede the EXIF rotation."""
    photo, box = decoded.region.photo, decoded.region.box
    if box is None or decoded.orientation == UPRIGHT or decoded.orientation not in TRANSFORMS:
        return False
    alternative = Region(photo, orient_box(box, decoded.orientation, photo.shape))
    if alternative.overlap < MIN_BOX_OVERLAP or (other_face := alternative.search(select_face)) is None:
        return False
    return face is None or math.dist(face.landmarks.mean(axis=0), other_face.landmarks.mean(axis=0)) > face.size / 2


def _extract_crop(decoded: _DecodedRegion, face: Face, geometry: CropGeometry) -> Crop:
    photo, landmarks = decoded.region.photo, face.landmarks / decoded.scale
    if geometry.style == "box":
        left, top, right, bottom = face.box.astype(int).clip(0)
        return np.rot90(
            _resize_square(photo[top : bottom + 1, left : right + 1], geometry.side), face.rotation_count
        ), landmarks
    return warp_to_template(photo, face.landmarks, geometry.side), landmarks


def _resize_square(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA if len(image) >= side else cv2.INTER_LINEAR)


def warp_to_template(photo: np.ndarray, landmarks: np.ndarray, side: int = CROP_SIZE) -> np.ndarray:
    """Return the `side`×`side` crop of an H×W×3 photo that maps its 5×2 `landmarks` closest to LANDMARK_TEMPLATE."""
    # With points as complex numbers, the least-squares similarity is a linear fit.
    source, target = landmarks @ [1, 1j], LANDMARK_TEMPLATE @ [1, 1j] * side / CROP_SIZE
    centred = source - source.mean()
    scale_rotation = np.vdot(centred, target) / np.vdot(centred, centred)
    translation = target.mean() - scale_rotation * source.mean()
    # Interpolation reads only neighbouring pixels, so a much larger face would alias.
    while abs(scale_rotation) < 0.5:
        photo = cv2.resize(photo, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        scale_rotation, translation = 2 * scale_rotation, translation + scale_rotation * (0.5 + 0.5j)
    matrix = np.array(
        [
            [scale_rotation.real, -scale_rotation.imag, translation.real],
            [scale_rotation.imag, scale_rotation.real, translation.imag],
        ]
    )
    return cv2.warpAffine(photo, matrix, (side, side))
