"""Malformed photos, bounding boxes, and datasets in their published layouts."""

import io
import os
import pickle
import struct

import cv2
import numpy as np
import pytest
from PIL import Image

import faceveil
from faceveil import FaceveilError
from faceveil.core.arrays import l2_normalize
from faceveil.datasets.index import load_photo_files, read_dataset, save_photo_files
from faceveil.extraction.alignment.decoding import decode_photo
from tests.conftest import SYNTHETIC_BACKBONE_PATH
from tests.test_datasets import write_file_tree

# The transposition that gives the stored pixels of an upright photo, by EXIF orientation.
STORAGE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.fixture(scope="module")
def subjects(sample):
    """The encoded photos of each of 8 synthetic subjects."""
    directories = sorted((sample / "images").glob("*/"))[:8]
    return [[file.read_bytes() for file in sorted(directory.iterdir())] for directory in directories]


@pytest.fixture(scope="module")
def portrait(subjects):
    return Image.open(io.BytesIO(subjects[0][0]))


def encode_photo(photo, image_format="PNG", orientation=None, **options):
    if orientation:
        photo, options["exif"] = photo.transpose(STORAGE_TRANSPOSES[orientation]), Image.Exif()
        options["exif"][0x0112] = orientation
    photo.save(content := io.BytesIO(), image_format, **options)
    return content.getvalue()


def embed_files(directory, files, source=".", **options):
    return faceveil.embed(write_file_tree(directory, files) / source, SYNTHETIC_BACKBONE_PATH, **options)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", STORAGE_TRANSPOSES)
def test_each_orientation_is_applied_once(portrait, image_format, orientation):
    photo = portrait.crop((0, 0, 90, 60))
    np.testing.assert_array_equal(decode_photo(encode_photo(photo, image_format, orientation))[0], photo)


@pytest.mark.parametrize(("tag", "tag_type"), [(282, 2), (296, 2), (271, 11), (34665, 2)])
def test_mistyped_exif_tag_gives_the_template(portrait, tmp_path, tag, tag_type):
    entries = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack(
        "<HHI4s", tag, tag_type, 1 + 2 * (tag_type == 2), b"72"
    )
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    files = {
        "a/clean.jpg": encode_photo(portrait, "JPEG", 6),
        "a/mistyped.jpg": encode_photo(portrait.transpose(STORAGE_TRANSPOSES[6]), "JPEG", exif=exif),
    }
    np.testing.assert_array_equal(*embed_files(tmp_path, files).embeddings)


@pytest.mark.parametrize(
    ("mode", "dtype", "maximum"), [("L", "f4", 1), ("L", "f8", 1), ("RGB", "f4", 1), ("RGB", "f4", 255)]
)
def test_float_tiff_gives_the_template(portrait, tmp_path, mode, dtype, maximum):
    photo = portrait.convert(mode)
    samples = (np.atleast_3d(photo)[..., ::-1] * (maximum / 255)).astype(dtype)
    tiff = cv2.imencode(".tiff", samples, [cv2.IMWRITE_TIFF_COMPRESSION, 1])[1].tobytes()
    templates = embed_files(tmp_path, {"a/clean.png": encode_photo(photo), "a/float.tiff": tiff})
    assert len(templates) == 2
    np.testing.assert_array_equal(*templates.embeddings)


def test_malformed_photo_does_not_abort_embedding(portrait, tmp_path, caplog):
    (panorama := Image.new("RGB", (33_000, 120))).paste(portrait.resize((120, 120)), (16_440, 0))
    files = {"a/clean.png": encode_photo(portrait), "a/panorama.bmp": encode_photo(panorama, "BMP")}
    files[os.fsdecode(b"a/\xe9.png")] = files["a/clean.png"]
    write_file_tree(tmp_path, files).joinpath("a/loop.png").symlink_to("loop.png")
    templates = faceveil.embed(tmp_path, SYNTHETIC_BACKBONE_PATH)
    assert templates.path[0] == "a/clean.png"
    assert sorted([*templates.path[1:], *templates.failures["path"]]) == ["a/loop.png", "a/panorama.bmp"]
    assert "Skipped 1 photos whose paths are not valid UTF-8" in caplog.text


@pytest.fixture(scope="module")
def scene(subjects):
    """A 560×280 photo with a large bystander on the left, and the subject in the box 360, 70, 120, 140."""
    subject, bystander = (Image.open(io.BytesIO(photos[0])) for photos in subjects[:2])
    photo = Image.new("RGB", (560, 280), "gray")
    photo.paste(bystander.resize((280, 280)), (20, 0))
    photo.paste(subject.resize((220, 220)), (310, 30))
    return photo


def embed_boxes(directory, photo, header, *boxes, **options):
    """Embed one copy of `photo` for each of `boxes`."""
    rows = "".join(f"{index}.png,s{index},{box}\n" for index, box in enumerate(boxes))
    files = {f"{index}.png": photo for index in range(len(boxes))} | {"m.csv": f"path,identity,{header}\n{rows}"}
    return embed_files(directory, files, "m.csv", **options)


@pytest.fixture(scope="module")
def subject_template(scene, tmp_path_factory):
    templates = embed_boxes(tmp_path_factory.mktemp("box"), encode_photo(scene), "x,y,w,h", "360,70,120,140", ",,,")
    boxed, unboxed = l2_normalize(templates.embeddings)
    assert boxed @ unboxed < 0.7, "Without a box, the bystander must be enrolled."
    return templates.embeddings[0]


@pytest.mark.parametrize(
    ("header", "box"),
    [
        ("x_min,y_min,x_max,y_max", "360,70,480,210"),
        ("width,height,xmin,ymin,xmax,ymax", "560,280,360,70,480,210"),
        ("x1,y1,x2,y2", "360,70,480,210"),
        ("top,right,bottom,left", "70,480,210,360"),
        ("left,top,width,height", "360,70,120,140"),
        ("bbox_x,bbox_y,bbox_w,bbox_h", "360,70,120,140"),
    ],
)
def test_box_is_used_under_each_convention(scene, subject_template, tmp_path, header, box):
    np.testing.assert_array_equal(
        embed_boxes(tmp_path, encode_photo(scene), header, box).embeddings[0], subject_template
    )


def test_unusable_box_fails_its_row_only(scene, subject_template, tmp_path):
    invalid = ["0,0,0,0", "-1,-1,-1,-1", "360,70,,", "0.6,0.2,0.2,0.5", "100,70,900,900"]
    templates = embed_boxes(
        tmp_path, encode_photo(scene), "x,y,width,height", "360,70,120,140", *invalid, "300,0,60,30"
    )
    np.testing.assert_array_equal(templates.embeddings, [subject_template])
    assert templates.failures["status"].tolist() == ["invalid box"] * len(invalid) + ["no face"]


@pytest.mark.parametrize(
    ("header", "box", "options", "message"),
    [
        ("x,y,width,height", "0,0,0,0", {}, "1 invalid box"),
        ("x,y,width,height", "0.64,0.25,0.21,0.5", {}, "boxes from 0 to 1"),
        ("bbox", '"[360, 70, 120, 140]"', {}, "unknown convention: bbox"),
        ("x_center,y_center,width,height", "420,140,120,140", {}, "unknown convention: x_center"),
        ("x,y,width,height", "360,70,120,140", {"aligned": True}, "--aligned would ignore"),
    ],
)
def test_invalid_box_specification_is_rejected(scene, tmp_path, header, box, options, message):
    with pytest.raises(FaceveilError, match=message):
        embed_boxes(tmp_path, encode_photo(scene), header, box, **options)


def test_boxes_outside_a_manifest_are_refused(scene, tmp_path):
    files = {"a/1.png": encode_photo(scene), "labels.csv": "path,gender,x,y,w,h\na/1.png,f,360,70,120,140\n"}
    with pytest.raises(FaceveilError, match="only a manifest"):
        embed_files(tmp_path, files)


def test_box_in_stored_pixels_enrolls_no_bystander(scene, tmp_path):
    # The subject's box after a rotation by 180 degrees lies on the bystander of the upright photo.
    with pytest.raises(FaceveilError, match="1 ambiguous box"):
        embed_boxes(tmp_path, encode_photo(scene, orientation=3), "x,y,w,h", "80,70,120,140")


def test_box_in_upright_pixels_is_used_under_a_rotation(scene, subject_template, tmp_path):
    templates = embed_boxes(tmp_path, encode_photo(scene, orientation=6), "x,y,w,h", "360,70,120,140")
    np.testing.assert_array_equal(templates.embeddings, [subject_template])


def test_listing_distinguishes_missing_and_invalid_boxes(tmp_path):
    write_file_tree(tmp_path, {"m.csv": "path,identity,x,y,w,h\n1.png,a,,,,\n2.png,b,0,0,0,0\n3.png,c,1,2,3,4\n"})
    index, photo_files = read_dataset(tmp_path / "m.csv")
    save_photo_files(photo_files, index, tmp_path / "listing.json")
    loaded = load_photo_files(tmp_path, tmp_path / "listing.json")[0]
    assert [loaded.box(row) for row in range(3)] == [None, [0, 0, 0, 0], [1, 2, 3, 4]]


@pytest.mark.parametrize(("source", "labels"), [(".", None), ("train", "train_labels.csv"), ("train_labels.csv", None)])
def test_fairface_has_one_subject_per_photo(subjects, tmp_path, source, labels):
    table = (
        "file,age,gender,race,service_test\ntrain/1.jpg,50-59,Male,Indian,True\ntrain/2.jpg,20-29,Female,Black,False\n"
    )
    files = {"train/1.jpg": subjects[0][0], "train/2.jpg": subjects[1][0], "train_labels.csv": table}
    templates = embed_files(tmp_path, files, source, labels=[tmp_path / labels] if labels else [])
    assert templates.identity.tolist() == ["train_1", "train_2"]
    columns = [templates.column(name).tolist() for name in ("gender", "age", "ethnicity")]
    assert columns == [["male", "female"], ["50-59", "20-29"], ["Indian", "Black"]]


def test_split_directory_is_rejected_as_subject(subjects, tmp_path):
    with pytest.raises(FaceveilError, match="not subjects"):
        embed_files(tmp_path, {"train/1.jpg": subjects[0][0], "train/2.jpg": subjects[1][0]})


def test_utkface_labels_come_from_file_names(subjects, tmp_path):
    names = [
        "part1/20_0_2_20170101120000001.jpg",
        "part1/31_1_0_20170101120000002.jpg",
        "part2/39_1_20170116174525125.jpg",
    ]
    files = {name: photos[0] for name, photos in zip(names, subjects, strict=False)}
    templates = embed_files(tmp_path, files | {"part3/20_0_2_20170101120000001.jpg.chip.jpg": subjects[0][0]})
    assert (templates.path.tolist(), templates.person_count) == (names, 3)
    columns = [templates.column(name).tolist() for name in ("gender", "age", "ethnicity")]
    assert columns == [["male", "female", ""], ["20", "31", "39"], ["Asian", "White", ""]]


@pytest.mark.parametrize("subject_name", ["s{index}", "s{rank}"])
def test_group_directories_are_not_treated_as_subjects(subjects, tmp_path, subject_name):
    files = {
        f"g{index // 4}/{subject_name.format(index=index, rank=index % 4)}/{number}.jpg": photo
        for index, photos in enumerate(subjects)
        for number, photo in enumerate(photos[:2])
    }
    templates = embed_files(tmp_path, files)
    assert templates.person.tolist() == np.repeat(range(8), 2).tolist()
    assert templates.group.tolist() == ["g0"] * 8 + ["g1"] * 8


@pytest.mark.parametrize("session_name", ["visit{number}", "visit{index}{number}"])
def test_session_directories_are_not_treated_as_subjects(subjects, tmp_path, session_name):
    files = {
        f"s{index}/{session_name.format(index=index, number=number)}/1.jpg": photo
        for index, photos in enumerate(subjects)
        for number, photo in enumerate(photos[:2])
    }
    assert embed_files(tmp_path, files).identity.tolist() == [f"s{index // 2}" for index in range(16)]


@pytest.mark.parametrize("names", ["ab", "wxyz"])
def test_labels_decide_which_directories_are_subjects(tmp_path, names):
    files = dict.fromkeys(["a/w/1.jpg", "a/x/1.jpg", "b/y/1.jpg", "b/z/1.jpg"], "")
    write_file_tree(tmp_path, files | {"labels.csv": "identity,gender\n" + "".join(f"{name},f\n" for name in names)})
    assert set(read_dataset(tmp_path)[0].identity) == set(names)


def test_directory_of_unrelated_faces_is_not_treated_as_subject(sample, tmp_path, caplog):
    subjects = [sorted(directory.iterdir()) for directory in sorted((sample / "images").glob("*/"))]
    files = {f"s{index}/{file.name}": file.read_bytes() for index in range(8) for file in subjects[index]}
    templates = embed_files(tmp_path, files | {f"misc/{i}.jpg": subjects[i][0].read_bytes() for i in range(8, 16)})
    assert set(templates.identity) - {""} == {f"s{index}" for index in range(8)}
    assert "misc" in caplog.text


def test_single_directory_of_unrelated_faces_gives_one_subject_per_photo(sample, tmp_path):
    files = {f"faces/{index}.jpg": file.read_bytes() for index, file in enumerate(sample.glob("images/*/1.jpg"))}
    assert embed_files(tmp_path, files).person_count == 16


def test_bin_pack_loses_only_the_pair_with_an_unlabelled_photo(tmp_path, caplog):
    paired, labelled = [b"a1", b"a2", b"a1", b"unlabelled", b"a2", b"b1"], [b"a1", b"a2", b"b1"]
    write_file_tree(
        tmp_path, {"r.bin": pickle.dumps((paired, [True, True, False], labelled, list("aab"), list("ffm")))}
    )
    pairs = read_dataset(tmp_path / "r.bin")[0].official_pairs
    assert pairs is not None
    assert np.c_[pairs.first, pairs.second, pairs.genuine, pairs.fold].tolist() == [[0, 1, 1, 0], [1, 2, 0, 6]]
    assert "Dropped 1 of 3 pairs" in caplog.text
