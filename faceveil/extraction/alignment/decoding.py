"""Decoding a photo to 8-bit RGB pixels, with its EXIF orientation applied."""

import io
import re
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

UPRIGHT = 1
# For each orientation: whether to transpose the stored pixels, then flip them horizontally, then vertically.
TRANSFORMS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def get_orientation(photo: Image.Image) -> int:
    """Return the orientation tag, from 1 to 8, or UPRIGHT if it is missing or malformed. No other tag is decoded."""
    with suppress(Exception):  # Pillow's errors for malformed metadata share no other base.
        if (orientation := int(photo.getexif().get(ExifTags.Base.Orientation, UPRIGHT))) in TRANSFORMS:
            return orientation
    return UPRIGHT


def orient_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return the upright H×W×3 photo, given its stored pixels."""
    transpose, flip_x, flip_y = TRANSFORMS[orientation]
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return np.ascontiguousarray(pixels[:: -1 if flip_y else 1, :: -1 if flip_x else 1])


def orient_box(box: np.ndarray, orientation: int, upright_shape: tuple[int, ...]) -> np.ndarray:
    """Map a left, top, width and height from the stored pixels to the upright photo, whose shape is H×W×3."""
    transpose, *flips = TRANSFORMS[orientation]
    corner, size = box.reshape(2, 2)[:, :: -1 if transpose else 1]
    return np.concatenate([np.where(flips, np.array(upright_shape[1::-1]) - corner - size, corner), size])


MAX_PIXELS = 120_000_000
# Pillow selects a decoder by content, and some of its other decoders start external programs. The JPEG decoder also
# reads MPO.
ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "AVIF", "HEIF")
STATUS_UNREADABLE, STATUS_TOO_LARGE = "unreadable", "too large"
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
# libjpeg reads up to 8 bytes ahead, and never finishes a complete image that lacks its end marker.
JPEG_LOOKAHEAD = bytes(16)
# Every byte that does not start a marker.
JPEG_NOISE = bytes(range(255))
# The header of a progressive JPEG's scan that brings one channel's highest frequency (63) to its last bit (0).
FINAL_SCAN_PATTERN = re.compile(rb"\xff\xda\x00\x08\x01...\x3f[\x00\x10]", re.DOTALL)
# The byte of a PNG's header that gives its bits per sample.
PNG_DEPTH = slice(24, 25)
# Cameras store samples of these many bits in 16, without scaling them up.
SAMPLE_BITS = (8, 10, 12, 14, 16, 32)
TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
# The value of a TIFF's SampleFormat tag for floating point.
TIFF_FLOAT = 3
# Float samples that are all below this have the range 0 to 1.
MAX_UNIT_SAMPLE = 2

# A file's content, or an image that the caller has opened.
Photo = bytes | Image.Image

pillow_heif.register_heif_opener()


class UnusablePhotoError(Exception):
    """A photo gives no crop. The message is the photo's status."""


class DecodedPhoto(NamedTuple):
    """The pixels of a photo, with the scale and orientation that were applied in decoding it."""

    # H×W×3 uint8, upright.
    pixels: np.ndarray
    # The ratio of the decoded size to the stored size.
    scale: float
    # The EXIF orientation that has been applied.
    orientation: int


def decode_photo(content: Photo, min_short_side: int | None = None) -> DecodedPhoto:
    """Decode a photo to upright RGB pixels.

    Args:
        content: The bytes of an image file, or an open image.
        min_short_side: If given, a large JPEG is decoded at a reduced scale, down to this short side in pixels.

    Raises:
        UnusablePhotoError: If the photo is unreadable or has more than MAX_PIXELS pixels.
    """
    try:
        if isinstance(content, Image.Image):
            return _load_upright(_validate_size(content), 1)
        if content.startswith(TIFF_SIGNATURES) and (float_photo := _decode_float_tiff(content)):
            return float_photo
        with _open_image(_repair_jpeg_end(content) if content.startswith(JPEG_START) else content) as photo:
            width = photo.width
            if min_short_side and isinstance(photo, JpegImageFile):
                photo.draft(None, (min_short_side, min_short_side))
            if photo.format == "PNG" and photo.mode in ("RGB", "RGBA") and content[PNG_DEPTH] == b"\x10":
                # Pillow keeps only the high byte of each sample. Loading still checks the file.
                photo.load()
                orientation = get_orientation(photo)
                samples = _decode_with_opencv(content, cv2.IMREAD_IGNORE_ORIENTATION)
                return DecodedPhoto(orient_pixels(samples, orientation), 1, orientation)
            return _load_upright(photo, photo.width / width)
    except (Image.DecompressionBombError, MemoryError):
        raise UnusablePhotoError(STATUS_TOO_LARGE) from None
    except Exception:  # The decoders' errors for a malformed file share no other base.
        raise UnusablePhotoError(STATUS_UNREADABLE) from None


def _load_upright(photo: Image.Image, scale: float) -> DecodedPhoto:
    # pillow-heif applies the orientation when it opens a photo, and Pillow when it loads a TIFF. Both reset the tag.
    orientation = photo.info.get("original_orientation") or get_orientation(photo)
    pixels = _load_rgb_pixels(photo)
    return DecodedPhoto(orient_pixels(pixels, get_orientation(photo)), scale, orientation)


def _decode_float_tiff(content: bytes) -> DecodedPhoto | None:
    """Decode a floating-point TIFF, or return None for integer samples. Pillow reads only one channel of float32."""
    (tags := Image.Exif()).load(content)
    if TIFF_FLOAT not in np.atleast_1d(tags.get(ExifTags.Base.SampleFormat, 0)):
        return None
    if tags[ExifTags.Base.ImageWidth] * tags[ExifTags.Base.ImageLength] > MAX_PIXELS:
        raise Image.DecompressionBombError
    # OpenCV applies a TIFF's orientation itself.
    return DecodedPhoto(_decode_with_opencv(content), 1, tags.get(ExifTags.Base.Orientation, UPRIGHT))


def _decode_with_opencv(content: bytes, flags: int = 0) -> np.ndarray:
    samples = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR | flags)
    return _expand_to_rgb(_convert_to_uint8(np.atleast_3d(samples)[..., 2::-1]))


def _load_rgb_pixels(photo: Image.Image) -> np.ndarray:
    if photo.mode.startswith(("I", "F")):
        # Pillow's own conversion clips 16-bit grey to white, and truncates floats from 0 to 1 to black.
        return _expand_to_rgb(_convert_to_uint8(np.atleast_3d(np.asarray(photo))))
    return np.asarray(photo if photo.mode == "RGB" else photo.convert("RGB"))


def _expand_to_rgb(pixels: np.ndarray) -> np.ndarray:
    return pixels.repeat(3 // pixels.shape[2], axis=2)


def _open_image(content: bytes) -> Image.Image:
    return _validate_size(Image.open(io.BytesIO(content), formats=ALLOWED_FORMATS))


def _validate_size(photo: Image.Image) -> Image.Image:
    if not photo.width * photo.height:
        raise UnusablePhotoError(STATUS_UNREADABLE)
    if photo.width * photo.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return photo


def _convert_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale integer or floating-point samples to uint8, inferring their range from the maximum."""
    if samples.dtype.kind == "f":
        samples = np.nan_to_num(samples, posinf=0, neginf=0)
        scaled = samples * 255 if samples.max() < MAX_UNIT_SAMPLE else samples
        # Resampling overshoots, which must not count as a wider sample format.
        limit = 255 if scaled.max() < 255 * MAX_UNIT_SAMPLE else 65535
        samples = np.rint(scaled).clip(0, limit).astype(np.uint16)
    used_bit_count = int(samples.max()).bit_length()
    return (samples >> next(bits for bits in SAMPLE_BITS if bits >= used_bit_count) - 8).astype(np.uint8)


def _repair_jpeg_end(jpeg: bytes) -> bytes:
    """Return `jpeg` in a decodable form if it lacks only its end marker.

    Appending the marker unconditionally would make libjpeg fill the rest of a truncated photo with grey.
    """
    if jpeg.endswith(JPEG_END):
        return jpeg
    if not (photo := _open_image(jpeg)).info.get("progressive"):
        return jpeg + JPEG_LOOKAHEAD
    # A progressive JPEG is not decoded before its end marker. It is complete if no scan is missing and further data
    # would not change its pixels.
    if len(FINAL_SCAN_PATTERN.findall(jpeg)) < len(photo.getbands()):
        return jpeg
    terminated_pixels, padded_pixels = (
        _open_image(jpeg + padding + JPEG_END).tobytes() for padding in (b"", JPEG_NOISE)
    )
    return jpeg + JPEG_END if terminated_pixels == padded_pixels else jpeg
