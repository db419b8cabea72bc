"""Face detection and alignment, with facenet-pytorch's MTCNN as the oracle."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

import faceveil
from faceveil.datasets.synthetic.faces import generate_subject, render_face
from faceveil.evaluation.fairness import count_detection_failures
from faceveil.extraction.alignment import decoding
from faceveil.extraction.alignment.cropping import (
    LANDMARK_TEMPLATE,
    CropGeometry,
    crop_face,
    crop_faces,
    warp_to_template,
)
from faceveil.extraction.alignment.decoding import UnusablePhotoError
from faceveil.extraction.alignment.mtcnn_networks import load_network
from tests.conftest import SYNTHETIC_BACKBONE_PATH


@pytest.fixture(scope="module")
def portraits(sample):
    return [Image.open(file) for file in sorted(sample.glob("images/*/1.jpg"))]


def crop_photo(photo, image_format="PNG", box=None, **options):
    photo.save(content := io.BytesIO(), image_format, **options)
    return crop_face(content.getvalue(), CropGeometry(), box, False)


def compute_crop_difference(first, second):
    return np.abs(first[0].astype(float) - second[0]).mean()


def test_landmarks_agree_with_facenet_pytorch(portraits):
    from facenet_pytorch import MTCNN

    detector = MTCNN()
    distances = [
        np.linalg.norm(crop_photo(p)[1] - detector.detect(p, landmarks=True)[2][0].astype(float), axis=1)
        for p in portraits
    ]
    assert np.median(distances) < 2


@pytest.mark.parametrize(("name", "side"), [("pnet", 31), ("rnet", 24), ("onet", 48)])
def test_network_outputs_match_facenet_pytorch(portraits, name, side):
    import torch
    from facenet_pytorch import MTCNN

    patches = np.array([photo.resize((side, side)) for photo in portraits[:3]])
    with torch.no_grad():
        *others, classes = getattr(MTCNN(), name)((torch.tensor(patches).permute(0, 3, 1, 2) - 127.5) / 128)
    expected = torch.cat([classes[:, 1:].log() - classes[:, :1].log(), *others], 1).movedim(1, -1)
    np.testing.assert_allclose(load_network(name).run(None, {"photos": patches})[0], expected, atol=1e-3)


def test_warp_maps_landmarks_to_template():
    rotated = (LANDMARK_TEMPLATE @ [1, 1j]) * 3.1 * np.exp(0.4j) + 150 + 20j
    photo = np.zeros((600, 600, 3), np.uint8)
    for point in rotated:
        photo[round(point.imag) - 5 : round(point.imag) + 6, round(point.real) - 5 : round(point.real) + 6] = 255
    warped = warp_to_template(photo, np.c_[rotated.real, rotated.imag])
    assert all(warped[round(y), round(x), 0] > 200 for x, y in LANDMARK_TEMPLATE)


def test_crop_is_invariant_to_image_format_and_mode(portraits):
    photo = portraits[0]
    clean, grey = crop_photo(photo), crop_photo(photo.convert("L").convert("RGB"))
    exif = Image.Exif()
    exif[0x0112] = 6
    assert compute_crop_difference(crop_photo(photo.transpose(Image.Transpose.ROTATE_90), exif=exif), clean) == 0
    assert compute_crop_difference(crop_photo(photo.convert("RGBA")), clean) == 0
    assert compute_crop_difference(crop_photo(photo.convert("CMYK"), "TIFF"), clean) == 0
    assert compute_crop_difference(crop_photo(photo, "WEBP", lossless=True), clean) == 0
    assert compute_crop_difference(crop_photo(photo.convert("CMYK"), "JPEG", quality=98), clean) < 8
    assert compute_crop_difference(crop_photo(photo.quantize()), clean) < 8
    assert compute_crop_difference(crop_photo(photo.convert("LA")), grey) == 0
    assert (
        compute_crop_difference(
            crop_photo(Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257)), grey
        )
        == 0
    )
    assert compute_crop_difference(crop_photo(portraits[1]), clean) > 15


def compose_scene(size, *placements):
    canvas = Image.new("RGB", size, (90, 110, 120))
    for photo, side, corner in placements:
        canvas.paste(photo.resize((side, side)), corner)
    return canvas


def test_central_face_is_selected_unless_box_is_given(portraits):
    photo = compose_scene((900, 500), (portraits[0], 170, (365, 165)), (portraits[1], 300, (0, 100)))
    assert 365 < crop_photo(photo)[1][:, 0].mean() < 535
    assert crop_photo(photo, box=[70, 160, 160, 190])[1][:, 0].mean() < 300
    with pytest.raises(UnusablePhotoError, match="no face"):
        crop_photo(photo, box=[700, 50, 100, 100])


@pytest.mark.parametrize(("side", "corner"), [(1400, (800, 300)), (400, (2500, 100)), (110, (60, 1800))])
def test_faces_of_any_size_and_position_are_detected_in_large_jpeg(portraits, side, corner):
    expected = crop_photo(portraits[0])[1] * side / portraits[0].width + corner
    landmarks = crop_photo(compose_scene((3000, 2000), (portraits[0], side, corner)), "JPEG", quality=92)[1]
    assert np.linalg.norm(landmarks - expected, axis=1).mean() < 0.03 * side


def test_crop_is_independent_of_batch(portraits):
    faces = [*portraits[:6], portraits[6].rotate(90), compose_scene((700, 400), (portraits[7], 90, (40, 30)))]
    inputs = [(photo, None) for photo in faces]
    inputs[2:2] = [(b"not a photo", None), (portraits[0], [900, 900, 50, 50])]
    results = list(crop_faces(inputs, CropGeometry(), False))
    assert results[2:4] == ["unreadable", "invalid box"]
    for photo, crop_and_landmarks in zip(faces, results[:2] + results[4:], strict=True):
        np.testing.assert_equal(crop_and_landmarks, crop_face(photo, CropGeometry(), None, False))


def test_photo_above_pixel_limit_is_rejected(portraits, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    with pytest.raises(UnusablePhotoError, match="too large"):
        crop_photo(portraits[0])


def test_failed_photos_are_counted_by_gender_and_skipped(sample, tmp_path):
    dataset_directory = shutil.copytree(sample, tmp_path / "é and spaces")
    clean = faceveil.embed(dataset_directory, SYNTHETIC_BACKBONE_PATH)
    woman, man = (
        dataset_directory / "images" / clean.identity[clean.gender == gender][0] for gender in ("female", "male")
    )
    (woman / "0 cut.JPG").write_bytes((woman / "1.jpg").read_bytes()[:900])
    Image.new("RGB", (200, 200)).save(man / "0 blank.png")
    Image.new("RGB", (1, 300)).save(man / "0 thin.png")
    templates = faceveil.embed(dataset_directory, SYNTHETIC_BACKBONE_PATH)
    np.testing.assert_array_equal(templates.embeddings, clean.embeddings)
    failures = count_detection_failures(templates)
    assert (failures["female"]["causes"], failures["male"]["causes"]) == ({"unreadable": 1}, {"no face": 2})


@pytest.mark.parametrize(("subject_index", "sample_index"), [(276, 4), (565, 3), (647, 2)])
def test_rotation_search_keeps_upright_face_with_slightly_lower_score(subject_index, sample_index):
    subject = generate_subject(np.random.default_rng([0, subject_index]))
    portrait = Image.fromarray(render_face(subject, np.random.default_rng([0, subject_index, sample_index])))
    first_eye, second_eye = crop_photo(portrait, "JPEG", quality=90)[1][:2]
    assert second_eye[0] - first_eye[0] > 20
