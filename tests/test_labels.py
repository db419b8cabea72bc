"""Label tables and lists give each subject a gender, in every supported format."""

import csv
import hashlib
import random

import openpyxl
import pytest

from faceveil import FaceveilError
from faceveil.datasets.splits import Split
from faceveil.io.labels import LabelOptions, join_labels, read_label_tables

EXPECTED_GENDERS = {"007": "female", "7b": "male", "José, Jr": "male", "Zoë": "female"}
GENDER_SPELLINGS = {"female": ["F", "f", "female", "Woman", " FEMALE ", "F."], "male": ["M", "m", "Male", "man"]}


def read_labels(files, subjects, label_options):
    return join_labels(read_label_tables(files, list(subjects), [], label_options), list(subjects), label_options)


def read_label_file(file, subjects=EXPECTED_GENDERS, **options):
    return read_labels([file], subjects, LabelOptions(**options))


@pytest.mark.parametrize("seed", range(60))
def test_formatting_of_label_table_does_not_change_genders(seed, tmp_path):
    rng = random.Random(seed)
    header = [rng.choice(["identity", "Subject ID", "PERSON"]), rng.choice(["Gender", "sex "]), "notes"]
    rows = [
        header,
        *(
            [name, rng.choice(GENDER_SPELLINGS[gender]), rng.choice(["", "a;b", "x, y"])]
            for name, gender in EXPECTED_GENDERS.items()
        ),
    ]
    order = rng.sample(range(3), 3)
    rows = [[""] * (seed % 2) + [row[index] for index in order] for row in rows]
    rows.insert(rng.randrange(1, 5), rng.choice([[], ["", "", ""]]))
    rows = rng.choice([[], [["Gender of each person"], []]]) + rows
    if seed % 4:
        file = tmp_path / "labels.csv"
        with file.open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as stream:
            csv.writer(stream, delimiter=rng.choice(",;\t|"), lineterminator=rng.choice(["\n", "\r\n"])).writerows(rows)
    else:
        workbook = openpyxl.Workbook()
        worksheet = workbook.create_sheet("people")
        for row in rows:
            worksheet.append([7 if cell == "007" else cell for cell in row])
        workbook.save(file := tmp_path / "Labels.XLSX")
    assert read_label_file(file).gender == EXPECTED_GENDERS


def write_label_file(tmp_path, text, name="labels.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


def test_numeric_gender_codes_require_a_stated_coding(tmp_path):
    file = write_label_file(tmp_path, "id,gender\n007,1\n7b,0.0\n")
    with pytest.raises(FaceveilError, match="--gender-codes"):
        read_label_file(file)
    assert read_label_file(file, gender_codes="0=male,1=female").gender == {"007": "female", "7b": "male"}
    assert read_label_file(file, gender_codes="0=F, 1=M").gender == {"007": "male", "7b": "female"}


def test_other_gender_values_and_conflicts_are_logged(tmp_path, caplog):
    labels = read_label_file(write_label_file(tmp_path, "id,gender\n007,f\n7b,non-binary\nZoë,f\nZoë,m\n"))
    assert (labels.gender, labels.conflicts) == ({"007": "female", "7b": "non-binary"}, ["Zoë"])
    assert "'non-binary' (1)" in caplog.text
    assert "more than one gender" in caplog.text


def test_identities_that_differ_in_leading_zeros_are_distinct(tmp_path):
    assert read_label_file(write_label_file(tmp_path, "id,sex\n007,f\n7,m\n"), ["7", "007"]).gender == {
        "007": "female",
        "7": "male",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,b\n1,2\n", "no header row"), ("", "no header row"), ("id,sex\nnobody,f\n", "No identity in")],
)
def test_invalid_label_file_error_names_the_cause(tmp_path, text, message):
    with pytest.raises(FaceveilError, match=message):
        read_label_file(write_label_file(tmp_path, text))


def test_lfw_gender_lists_tolerate_missing_suffixes_and_conflicts(tmp_path):
    female_list = write_label_file(tmp_path, "Ann_Lee_0001.jpg\r\nBo_Both_0001\r\n\r\n", "female_names.txt")
    male_list = write_label_file(tmp_path, "Al_Roe_0002.jpg\r\nBo_Both_0002.jpg", "male_names.txt")
    labels = read_labels([female_list, male_list], ["Ann_Lee", "Al_Roe", "Bo_Both", "Cy_None"], LabelOptions())
    assert (labels.gender, labels.conflicts) == ({"Ann_Lee": "female", "Al_Roe": "male"}, ["Bo_Both"])


def test_default_split_uses_first_byte_of_identity_hash():
    names = [f"person {number}" for number in range(400)]
    splits = Split().assign(names)
    assert (splits == "test").tolist() == [hashlib.sha256(name.encode()).digest()[0] % 2 == 1 for name in names]
    assert 30 < (splits == "validation").sum() < 70
    assert (Split(seed=1).assign(names) != splits).mean() > 0.4
