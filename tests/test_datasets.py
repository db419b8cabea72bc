"""Each dataset's reader, on fixtures that follow its documented layout."""

import bz2
import os
import pickle
import random
import struct

import numpy as np
import pytest

from faceveil import FaceveilError
from faceveil.datasets.index import find_shared_identities, read_dataset
from faceveil.io.labels import LabelOptions

GENDER_CODES = "0=male,1=female"


def write_file_tree(root, files):
    for name, content in (files if isinstance(files, dict) else {name: name for name in files}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def read_rows(source, *labels, **options):
    index = read_dataset(source, labels, LabelOptions(**options))[0]
    return list(zip(index.path.tolist(), index.identity.tolist(), index.gender.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_directory_layout_handles_unusual_names_and_system_files(tmp_path, seed):
    rng = random.Random(seed)
    wrapper = rng.choice(["", "images/", "lfw/lfw/"])
    subjects = rng.sample(["Zoë Ann", "007", "a#1", "O'Neil, Jr.", "李", "images"], 3)
    photos = [f"{wrapper}{name}/{n} é{rng.choice(['.JPG', '.png', '.WebP'])}" for name in subjects for n in range(2)]
    system_files = [f"{wrapper}{subjects[0]}/{name}" for name in ("Thumbs.db", "._0.jpg", ".DS_Store")] + [
        "__MACOSX/x/1.jpg"
    ]
    index, photo_files = read_dataset(write_file_tree(tmp_path, photos + system_files))
    assert index.path.tolist() == sorted(photos)
    assert index.identity.tolist() == [path.split("/")[-2] for path in sorted(photos)]
    assert [photo_files.read(row).decode() for row in range(6)] == sorted(photos)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pairs.txt", "10\t1\n" + "A\t1\t2\nA\t1\tB\t1\n" * 10),
        ("pairs.csv", "name,imagenum1,imagenum2,\n" + "A,1,2,\nA,1,B,1\n" * 10),
        ("pairs.csv", ",name,imagenum1,imagenum2,Unnamed: 3\n" + "0,A,1,2,\n1,A,1,B,1.0\n" * 10),
    ],
)
def test_lfw_pairs_are_parsed_in_each_format(tmp_path, name, text):
    files = dict.fromkeys(["lfw/A/A_0001.jpg", "lfw/A/A_0002.jpg", "lfw/B/B_0001.jpg"], "") | {name: text}
    pairs = read_dataset(write_file_tree(tmp_path, files))[0].official_pairs
    assert list(zip(pairs.first, pairs.second, pairs.genuine, pairs.fold, strict=True))[-2:] == [
        (0, 1, 1, 9),
        (0, 2, 0, 9),
    ]


def test_agedb_labels_and_age_gap_pairs_are_read(tmp_path):
    names = [f"{10 * n + k}_P{n}{' ' * k}_{20 + 30 * k}_{'fm'[n % 2]}.jpg" for n in range(12) for k in (0, 1)]
    index = read_dataset(write_file_tree(tmp_path, [*names, "900_P0_33_m.jpg"]))[0]
    assert (len(set(index.identity)), index.conflicts) == (12, ["P0"])
    assert set(index.gender[index.identity == "P1"]) == {"male"}
    pairs, ages = index.official_pairs, np.array([int(path.split("_")[2]) for path in index.path])
    assert set(ages[pairs.second] - ages[pairs.first]) == {30}
    assert ((index.identity[pairs.first] == index.identity[pairs.second]) == pairs.genuine).all()


def test_colorferet_uses_full_size_photos_and_ground_truth(tmp_path):
    files = {
        "dvd1/data/images/00001/00001_930831_fa_a.ppm.bz2": bz2.compress(b"whole"),
        "dvd1/data/smaller/00001/00001_930831_fa_a.ppm.bz2": bz2.compress(b"smaller, if longer"),
        "dvd1/data/ground_truths/name_value/00001/00001.txt": "id=cfrS00001\r\ngender=Male\r\nrace=White\r\n",
        "dvd2/data/images/00740/00740_941201_fb.ppm": "second",
        "dvd2/data/ground_truths/name_value/00740/00740.txt": "gender=Female\n",
    }
    index, photo_files = read_dataset(write_file_tree(tmp_path, files))
    assert (index.identity.tolist(), index.gender.tolist()) == (["00001", "00740"], ["male", "female"])
    assert photo_files.read(0) == b"whole"


@pytest.mark.parametrize("header", ["", "Class_ID, Name, Sample_Num, Flag, Gender\n"])
def test_vggface2_tolerates_shifted_columns_and_supports_balanced_sampling(tmp_path, header):
    meta = header + 'n000001, "Ann_Lee", 3, 1, f\nn000002," ""Al_Roe,_Jr.""",3,1, m\nn000003, "Cy", II, 3, 0, m,\n'
    photos = [f"{'test' if n == 3 else 'train'}/n00000{n}/000{k}_01.jpg" for n in (1, 2, 3) for k in range(3)]
    index = read_dataset(write_file_tree(tmp_path, dict.fromkeys(photos, "") | {"identity_meta.csv": meta}))[0]
    assert dict(zip(index.identity, index.gender, strict=True)) == {
        "n000001": "female",
        "n000002": "male",
        "n000003": "male",
    }
    assert set(index.identity[find_shared_identities(index.name, np.array(["Ann_Lee"]))]) == {"n000001"}
    assert sorted(row[2] for row in read_rows(tmp_path, people_each=1, photos_each=2)) == ["female"] * 2 + ["male"] * 2


def test_morph_manifest_paths_are_normalized(tmp_path):
    table_text = (
        "id_num,picture_num,race,gender,photo\n9055,0,B,M,Album2\\009055_0M54.JPG\n19066,0,W,F,Album2/019066_0F44.JPG\n"
    )
    write_file_tree(
        tmp_path,
        {
            "Album2/009055_0M54.jpg": "",
            "Album2/019066_0F44.JPG": "",
            "morph.csv": table_text + table_text.split("\n")[1],
        },
    )
    index = read_dataset(tmp_path, [tmp_path / "morph.csv"], LabelOptions(group="Race"))[0]
    assert index.path.tolist() == ["Album2/009055_0M54.jpg", "Album2/019066_0F44.JPG"]
    assert (index.gender.tolist(), index.group.tolist()) == (["male", "female"], ["B", "W"])


def test_ijb_manifest_lists_two_subjects_in_one_photo(tmp_path):
    table_text = (
        "SUBJECT_ID,FILENAME,FACE_X,FACE_Y,FACE_WIDTH,FACE_HEIGHT,GENDER\n1,img/1.jpg,5,6,7,8,1\n2,img/1.jpg,NaN,,,,0\n"
    )
    write_file_tree(tmp_path, {"img/1.jpg": "both", "meta.csv": table_text})
    with pytest.raises(FaceveilError, match="--gender-codes"):
        read_rows(tmp_path / "meta.csv")
    index, photo_files = read_dataset(tmp_path, [tmp_path / "meta.csv"], LabelOptions(gender_codes=GENDER_CODES))
    assert index.gender.tolist() == ["female", "male"]
    assert [(photo_files.read(row), photo_files.box(row)) for row in (0, 1)] == [
        (b"both", [5, 6, 7, 8]),
        (b"both", [0, 0, 0, 0]),
    ]


def test_subject_table_with_example_photos_is_not_a_manifest(tmp_path):
    table_text = "name,gender,photo\na,f,a/1.jpg\nb,m,b/1.jpg\n"
    assert (
        len(
            read_rows(
                write_file_tree(tmp_path, {"a/1.jpg": "", "a/2.jpg": "", "b/1.jpg": "", "labels.csv": table_text})
            )
        )
        == 3
    )


def test_notre_dame_lists_select_and_label_photos(tmp_path):
    files = dict.fromkeys(["04261d1.JPG", "04261d2.JPG", "04300d7.JPG"], "")
    write_file_tree(tmp_path, files | {"nd_male.txt": "/data/04261d1.JPG\n", "nd_female.txt": "04300d7.JPG\n"})
    expected = [("04261d1.JPG", "04261", "male"), ("04300d7.JPG", "04300", "female")]
    assert read_rows(tmp_path) == read_rows(tmp_path, tmp_path / "nd_male.txt", tmp_path / "nd_female.txt") == expected


def test_celeba_gender_is_the_majority_label_of_a_subject(tmp_path):
    subjects, male = "1111222", [1, 1, 1, -1, -1, -1, 1]
    files = {f"img_align_celeba/{n:06}.jpg": "" for n in range(7)}
    files["identity_CelebA.txt"] = "".join(f"{n:06}.jpg {subject}\n" for n, subject in enumerate(subjects))
    files["list_attr_celeba.txt"] = "7\nBald Male Young \n" + "".join(
        f"{n:06}.jpg -1 {m:2}  1\n" for n, m in enumerate(male)
    )
    assert {row[1:] for row in read_rows(write_file_tree(tmp_path, files))} == {("1", "male"), ("2", "")}
    write_file_tree(tmp_path, {"list_attr_celeba.txt": files["list_attr_celeba.txt"].replace("Young", "Very young")})
    with pytest.raises(FaceveilError, match="one value for each attribute"):
        read_rows(tmp_path)


def test_gender_suffixes_of_directories_require_gender_codes(tmp_path):
    write_file_tree(tmp_path, ["ann_1/1.jpg", "bob_0/1.jpg"])
    assert [row[2] for row in read_rows(tmp_path)] == ["", ""]
    assert [row[1:] for row in read_rows(tmp_path, gender_codes=GENDER_CODES)] == [("ann", "female"), ("bob", "male")]


def write_rec(directory, records):
    content, offsets = b"", []
    for labels, photo in records:
        payload = (
            struct.pack(f"<IfQQ{len(labels)}f", len(labels), 0, 0, 0, *labels)
            if len(labels) > 1
            else struct.pack("<IfQQ", 0, *labels, 0, 0)
        )
        offsets.append(len(content))
        payload += photo
        content += struct.pack("<II", 0xCED7230A, len(payload)) + payload + b"\0" * (-len(payload) % 4)
    return write_file_tree(
        directory, {"train.rec": content, "train.idx": "".join(f"{k}\t{index}\n" for k, index in enumerate(offsets))}
    )


def test_rec_header_record_bounds_the_photo_records(tmp_path):
    write_rec(
        tmp_path, [((4, 6), b""), ((0,), b"one"), ((0, 1), b"two.."), ((1,), b"three"), ((1, 3), b""), ((3, 4), b"")]
    )
    index, photo_files = read_dataset(tmp_path)
    assert (index.identity.tolist(), photo_files.aligned) == (["0", "0", "1"], True)
    assert [photo_files.read(row) for row in range(3)] == [b"one", b"two..", b"three"]
    os.truncate(tmp_path / "train.rec", 70)
    with pytest.raises(FaceveilError, match="valid RecordIO pack"):
        read_dataset(tmp_path / "train.rec")


@pytest.mark.parametrize("seed", range(6))
def test_rec_pack_round_trips_and_truncation_raises(tmp_path, seed):
    rng = random.Random(seed)
    records = [((rng.randrange(9),), rng.randbytes(rng.randrange(16, 99))) for _ in range(rng.randrange(1, 30))]
    index, photo_files = read_dataset(write_rec(tmp_path, records))
    assert [((int(name),), photo_files.read(row)) for row, name in enumerate(index.identity)] == records
    os.truncate(pack := tmp_path / "train.rec", rng.randrange(pack.stat().st_size - 3))
    with pytest.raises(FaceveilError, match="valid RecordIO pack"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("seed", range(6))
def test_manifest_is_independent_of_order_case_and_delimiter(tmp_path, seed):
    rng = random.Random(seed)
    expected = [(f"set {n % 3}/Zoë {n}.JPG", f"{n % 5:03}", "female" if n % 5 < 2 else "male") for n in range(10)]
    order, separator = rng.sample(range(3), 3), rng.choice(",;\t|")
    rows = [(rng.choice([path, path.lower(), path.replace("/", "\\")]), *rest) for path, *rest in expected]
    lines = [
        separator.join(row[index] for index in order) for row in [("File", "SUBJECT", "Sex"), *rng.sample(rows, 10)]
    ]
    write_file_tree(
        tmp_path, {row[0]: "" for row in expected} | {"list.csv": "Our photos\r\n\r\n" + "\r\n".join(lines)}
    )
    assert read_rows(tmp_path / "list.csv") == sorted(expected)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("stored", [bytes, lambda photo: np.frombuffer(photo, np.uint8)])
def test_bin_pack_identities_are_inferred_from_mated_pairs(tmp_path, protocol, stored):
    photos = list(map(stored, [b"a1", b"a2", b"a2", b"a3", b"a1", b"b1"]))
    write_file_tree(tmp_path, {"lfw.bin": pickle.dumps((photos, [True, np.True_, False]), protocol)})
    index, photo_files = read_dataset(tmp_path / "lfw.bin")
    assert [photo_files.read(row) for row in range(4)] == [b"a1", b"a2", b"a3", b"b1"]
    assert index.identity.tolist() == ["lfw_0"] * 3 + ["lfw_1"]
    assert (index.official_pairs.second.tolist(), index.official_pairs.genuine.tolist()) == ([1, 2, 3], [1, 1, 0])


def test_bin_pack_from_python_2_is_read(tmp_path):
    write_file_tree(tmp_path, {"old.bin": b"\x80\x02](U\x02\xff\xd8U\x02\xff\xd9e]\x88a\x86."})
    assert read_dataset(tmp_path / "old.bin")[1].read(1) == b"\xff\xd9"


def test_bin_pack_with_label_lists_provides_identities_and_genders(tmp_path):
    write_file_tree(
        tmp_path, {"r.bin": pickle.dumps(([b"a", b"b"], [False], [b"a", b"b"], np.array([5, 6]), np.array([1, 0])))}
    )
    assert [row[1:] for row in read_rows(tmp_path / "r.bin", gender_codes=GENDER_CODES)] == [
        ("5", "female"),
        ("6", "male"),
    ]


class CodeExecutingPickle:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_bin_pack_cannot_execute_code(tmp_path):
    write_file_tree(tmp_path, {"x.bin": pickle.dumps(([CodeExecutingPickle(tmp_path / "ran"), b""], [True]))})
    with pytest.raises(FaceveilError, match="would run"):
        read_dataset(tmp_path / "x.bin")
    assert not (tmp_path / "ran").exists()


def test_ambiguous_manifest_values_warn_or_raise(tmp_path, caplog):
    write_file_tree(
        tmp_path,
        {"m.csv": "path;id;sex\n1.jpg;ann;f\n2.jpg;ANN;f\n", "b.csv": "path;id;x;y;w;h\n1.jpg;a;1;2;1,300;9\n"},
    )
    assert len(read_rows(tmp_path / "m.csv")) == 2
    assert "almost the same spelling" in caplog.text
    with pytest.raises(FaceveilError, match="may be thousands"):
        read_rows(tmp_path / "b.csv")


def test_subsampled_dataset_has_no_official_pairs(tmp_path):
    files = dict.fromkeys(["A/A_0001.jpg", "A/A_0002.jpg", "B/B_0001.jpg"], "")
    write_file_tree(tmp_path, files | {"pairs.txt": "A 1 2\nA 1 B 1\n" * 10, "labels.csv": "id,sex\nA,f\nB,m\n"})
    for sample in ({"people_each": 1}, {"photos_each": 1}):
        assert read_dataset(tmp_path, reading=LabelOptions(**sample))[0].official_pairs is None


@pytest.mark.parametrize("renamed", [False, True])
def test_published_notre_dame_lists_are_parsed(tmp_path, renamed):
    lines = {
        photo: f"nd1S{photo[:5]}_{gender}_{race}_1980_2003-01-21_{photo}.jpg_{photo}.JPG"
        for photo, gender, race in [
            ("04261d1", "Male", "White"),
            ("04300d7", "Female", "Asian"),
            ("04261d2", "Male", "White"),
        ]
    }
    write_file_tree(tmp_path, [line if renamed else f"{photo}.JPG" for photo, line in lines.items()])
    lists = {"nd_subset/C_M.txt": lines["04261d1"] + "\r\n", "nd_subset/C_F.txt": lines["04300d7"]}
    write_file_tree(tmp_path, lists)
    for labels in ([], [tmp_path / "nd_subset"], [tmp_path / name for name in lists]):
        index = read_dataset(tmp_path, labels)[0]
        assert (index.identity.tolist(), index.gender.tolist()) == (["04261", "04300"], ["male", "female"])
        assert index.labels["race"].tolist() == ["White", "Asian"]


def test_kaggle_celeba_requires_the_identity_file(tmp_path):
    photos = {f"img_align_celeba/img_align_celeba/{n:06}.jpg": "" for n in range(3)}
    table_text = "image_id,Bald,Male,Young\n000000.jpg,-1,1,1\n000001.jpg,-1,1,-1\n000002.jpg,-1,-1,1\n"
    write_file_tree(tmp_path, photos | {"list_attr_celeba.csv": table_text})
    with pytest.raises(FaceveilError, match=r"identity_CelebA\.txt"):
        read_rows(tmp_path)
    write_file_tree(tmp_path, {"identity_CelebA.txt": "000000.jpg 8\n000001.jpg 8\n000002.jpg 9\n"})
    expected = [("8", "male"), ("8", "male"), ("9", "female")]
    assert [row[1:] for row in read_rows(tmp_path, tmp_path / "list_attr_celeba.csv")] == expected
    index = read_dataset(tmp_path, reading=LabelOptions(attributes=["Young"]))[0]
    assert (index.labels["young"].tolist(), index.unread) == (["yes", "no", "yes"], ("bald",))
