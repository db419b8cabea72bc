"""Rotated, truncated and high-bit-depth photos, and the caching of their crops and templates."""

import io
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import faceveil
from faceveil.core.cache import clear_cache, get_cache_directory
from faceveil.datasets.index import load_photo_files, read_dataset, save_photo_files
from faceveil.datasets.photo_files import PhotoFiles
from faceveil.extraction.alignment import cropping
from faceveil.extraction.alignment.crop_files import map_crops, read_detection_mask, write_crops
from faceveil.extraction.alignment.cropping import CropGeometry, crop_face
from faceveil.extraction.alignment.decoding import UnusablePhotoError, decode_photo
from faceveil.extraction.alignment.face_selection import Face, select_most_confident
from tests.conftest import SYNTHETIC_BACKBONE_PATH
from tests.test_alignment import compute_crop_difference, crop_photo


@pytest.fixture(scope="module")
def portraits(sample):
    return [Image.open(file) for file in sorted(sample.glob("images/*/1.jpg"))]


def encode_photo(photo, image_format, **options):
    photo.save(content := io.BytesIO(), image_format, **options)
    return content.getvalue()


def test_landmarks_are_stable_near_image_border(portraits):
    distances = []
    for photo in portraits:
        landmarks = crop_photo(photo)[1]
        width = np.ptp(landmarks[:, 0])
        left = round(landmarks[:, 0].min() - 0.4 * width)
        shifted_landmarks = crop_photo(photo.crop((left, 0, *photo.size)))[1] + [left, 0]
        distances.append(np.linalg.norm(shifted_landmarks - landmarks, axis=1).mean() / width)
    assert np.median(distances) < 0.08


@pytest.mark.parametrize("style", ["five-point", "box"])
@pytest.mark.parametrize("angle", [90, 180, 270])
def test_rotated_photo_gives_upright_crop(portraits, angle, style):
    for photo in portraits[:4]:
        photo = photo.crop((0, 10, photo.width, photo.height))
        upright, rotated = (
            crop_face(encode_photo(variant, "BMP"), CropGeometry(style=style), None, False)
            for variant in (photo, photo.rotate(angle, expand=True))
        )
        # A box is cut at whole pixels, so it may move by one.
        assert compute_crop_difference(rotated, upright) < (1 if style == "five-point" else 12)


def test_rotated_face_is_detected_in_box(portraits):
    (canvas := Image.new("RGB", (700, 300))).paste(portraits[0].rotate(90), (400, 20))
    side = portraits[0].width
    assert (
        compute_crop_difference(
            crop_photo(canvas, box=[400 + side / 4, 20 + side / 4, side / 2, side / 2]), crop_photo(portraits[0])
        )
        < 12
    )


def test_confident_only_rejects_a_rotated_photo_without_searching_its_rotations(portraits, monkeypatch):
    rotations, rotate = [], cv2.rotate
    monkeypatch.setattr(cv2, "rotate", lambda *arguments: rotations.append(arguments) or rotate(*arguments))
    photos = [(encode_photo(photo, "BMP"), None) for photo in (portraits[0], portraits[0].rotate(90))]
    upright, rotated = cropping.crop_faces(photos, CropGeometry(), aligned=False, confident_only=True)
    assert (upright[0].shape, rotations) == ((112, 112, 3), [])
    assert rotated in (cropping.STATUS_NO_FACE, cropping.STATUS_UNCERTAIN_FACE)
    assert not any(isinstance(crop, str) for crop in cropping.crop_faces(photos, CropGeometry(), aligned=False))
    assert rotations


def test_confident_upright_face_skips_fallback_search(portraits, monkeypatch):
    retries = []
    monkeypatch.setattr(cropping, "search_fallback", lambda *arguments, **_: retries.append(arguments))
    for photo in portraits:
        crop_photo(photo)
    assert len(retries) <= len(portraits) // 8


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_jpeg_without_end_marker_is_decoded_unless_truncated(portraits, options):
    complete_jpeg = encode_photo(portraits[0], "JPEG", quality=95, **options)
    np.testing.assert_array_equal(decode_photo(complete_jpeg[:-2])[0], decode_photo(complete_jpeg)[0])
    for length in (
        *range(len(complete_jpeg) // 2, len(complete_jpeg) // 2 + 40),
        *range(0, len(complete_jpeg) - 100, 97),
    ):
        with pytest.raises(UnusablePhotoError, match="unreadable"):
            decode_photo(complete_jpeg[:length])


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_16_bit_png_is_scaled_by_used_bit_depth(portraits, mode, bits):
    photo = portraits[0].convert(mode)
    samples = np.atleast_3d(photo)[..., ::-1].astype(np.uint16) << bits - 8
    np.testing.assert_array_equal(decode_photo(cv2.imencode(".png", samples)[1].tobytes())[0], photo.convert("RGB"))


def test_every_file_is_embedded_or_reported(portraits, tmp_path, caplog):
    (subject := tmp_path / "ann").mkdir()
    portraits[0].save(subject / "clean.png")
    portraits[0].save(subject / "stereo.mpo", save_all=True, append_images=[portraits[1]], quality=95)
    portraits[0].save(subject / "phone.HEIC", quality=90)
    for name in ("ann/scan.jxl", "ann/clip.mov", "ann/Thumbs.db", "README.md"):
        (tmp_path / name).write_text("not a photo")
    templates = faceveil.embed(tmp_path, SYNTHETIC_BACKBONE_PATH)
    assert templates.path.tolist() == ["ann/clean.png", "ann/phone.HEIC", "ann/stereo.mpo"]
    assert np.corrcoef(templates.embeddings).min() > 0.95
    assert "1 unreadable" in caplog.text
    assert "1 files whose names are not those of photos: ann/clip.mov." in caplog.text


@pytest.fixture
def two_subjects(sample, tmp_path, monkeypatch):
    """A directory with the photos of two subjects, and an empty cache."""
    for subject in sorted((sample / "images").glob("*/"))[:2]:
        shutil.copytree(subject, tmp_path / "photos" / subject.name)
    shutil.copytree(get_cache_directory("models"), tmp_path / "cache" / "models")
    monkeypatch.setenv("FACEVEIL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "photos"


def extract_embeddings(photo_directory):
    return faceveil.embed(photo_directory, SYNTHETIC_BACKBONE_PATH).embeddings


def extract_crops(photo_directory):
    index, photo_files = read_dataset(photo_directory)
    write_crops(photo_files, index.identity, True, photo_directory.parent / "crops.h5")
    return np.array(map_crops(photo_directory.parent / "crops.h5"))


@pytest.mark.parametrize("extract", [extract_embeddings, extract_crops])
@pytest.mark.parametrize("fault", ["swapped", "missing", "decoder fails"])
def test_transient_read_fault_is_not_cached(two_subjects, extract, fault, monkeypatch):
    clean, read, rows_read = extract(two_subjects), PhotoFiles.read, []
    clear_cache()

    def read_with_fault(photo_files, row):
        rows_read.append(row)
        if row or rows_read.count(0) == 1:
            return read(photo_files, row)
        return read(photo_files, len(photo_files) - 1) if fault == "swapped" else b""

    def fail_once(*arguments):
        patch.undo()
        raise UnusablePhotoError("unreadable")

    with monkeypatch.context() as patch:
        if fault == "decoder fails":
            patch.setattr(cropping, "decode_photo", fail_once)
        else:
            patch.setattr(PhotoFiles, "read", read_with_fault)
        assert not np.array_equal(extract(two_subjects), clean)
    np.testing.assert_array_equal(extract(two_subjects), clean)


def test_align_stage_rejects_missing_listed_photo(two_subjects, tmp_path):
    empty, missing = sorted(two_subjects.glob("*/*.jpg"))[:2]
    empty.write_bytes(b"")
    index, photo_files = read_dataset(two_subjects)
    save_photo_files(photo_files, index, tmp_path / "listing.json")
    listing = load_photo_files(two_subjects, tmp_path / "listing.json")
    missing.rename(tmp_path / "elsewhere")
    with pytest.raises(faceveil.FaceveilError, match=f"{missing.name} has gone or changed"):
        write_crops(*listing, tmp_path / "crops.h5")
    assert not (tmp_path / "crops.h5").exists()
    (tmp_path / "elsewhere").rename(missing)
    write_crops(*listing, tmp_path / "crops.h5")
    assert read_detection_mask(tmp_path / "crops.h5").tolist() == [False] + [True] * 5


def test_no_cache_option_writes_no_cache_entries(two_subjects, cli, tmp_path):
    assert (
        cli("embed", two_subjects, "--backbone", SYNTHETIC_BACKBONE_PATH, "--no-cache", "-o", tmp_path / "t.h5")[0] == 0
    )
    assert not list(get_cache_directory("work").iterdir())
    np.testing.assert_array_equal(
        faceveil.Templates.load(tmp_path / "t.h5").embeddings, extract_embeddings(two_subjects)
    )


def test_embed_keeps_requested_attributes(two_subjects):
    first, second = sorted(subject.name for subject in two_subjects.iterdir())
    (two_subjects / "labels.csv").write_text(f"identity,gender,site\n{first},female,north\n{second},male,south\n")
    templates = faceveil.embed(two_subjects, SYNTHETIC_BACKBONE_PATH, attributes=["site"])
    assert templates.column("site").tolist() == ["north"] * 3 + ["south"] * 3


@pytest.mark.parametrize(
    ("side", "score", "is_replaced"), [(100, 0.99, True), (100, 0.96, False), (30, 0.999, False)], ids=str
)
def test_only_confident_rotated_face_of_similar_size_replaces_upright_face(side, score, is_replaced):
    upright = Face(np.array([0, 0, 100, 100]), np.zeros((5, 2)), 0.92)
    rotated = Face(np.array([0, 0, side, side]), np.zeros((5, 2)), score, rotation_count=2)
    assert select_most_confident(upright, rotated) is (rotated if is_replaced else upright)
