"""Detection of the subject column, and loading of per-sample attributes."""

import numpy as np
import pytest

from faceveil import FaceveilError, Templates
from faceveil.datasets.index import DatasetIndex, read_dataset
from faceveil.io.labels import LabelOptions
from faceveil.io.template_labels import load_labelled_templates
from tests.populations import generate_population
from tests.test_datasets import write_file_tree
from tests.test_tables import write_csv

POPULATION = generate_population(15, 15, 3, width=256)
IDENTITIES, ROW_IDS, GENDERS = POPULATION.identity.tolist(), list(range(90)), POPULATION.gender.tolist()
CAMERAS = [row % 4 for row in ROW_IDS]
FILE_NAMES = [f"{name}_{row}.jpg" for row, name in enumerate(IDENTITIES)]
AGES = [str(20 + row) for row in ROW_IDS]


def write_columns(file, **columns):
    return write_csv(file, [list(columns), *zip(*columns.values(), strict=True)])


def write_template_table(tmp_path, rows=slice(None), **columns):
    columns["embedding"] = POPULATION.embeddings.round(3).tolist()
    return write_columns(tmp_path / "t.csv", **{name: values[rows] for name, values in columns.items()})


@pytest.mark.parametrize(
    "columns",
    [
        {"id": ROW_IDS, "user_id": IDENTITIES},
        {"name": FILE_NAMES, "CustomerID": IDENTITIES},
        {"identity": FILE_NAMES, "label": IDENTITIES},
        {"id": ROW_IDS, "camera_id": CAMERAS, "badge_id": IDENTITIES},
        {"client_id": CAMERAS, "name": IDENTITIES},
        {"person_id": ROW_IDS, "name": IDENTITIES},
    ],
    ids=" ".join,
)
def test_subject_column_is_the_one_whose_repeats_have_similar_templates(tmp_path, columns):
    assert (
        load_labelled_templates(write_template_table(tmp_path, gender=GENDERS, **columns)).identity.tolist()
        == IDENTITIES
    )
    labels = write_columns(tmp_path / "labels.csv", gender=GENDERS, **columns)
    assert load_labelled_templates(POPULATION.embeddings, [labels]).identity.tolist() == IDENTITIES
    np.savez(
        tmp_path / "t.npz",
        embeddings=POPULATION.embeddings,
        **{name: values for name, values in columns.items() if name != "identity"},
    )
    assert load_labelled_templates(tmp_path / "t.npz").identity.tolist() == IDENTITIES


@pytest.mark.parametrize(
    ("columns", "candidates"),
    [
        ({"name": FILE_NAMES}, "name"),
        ({"id": ROW_IDS, "camera_id": CAMERAS}, "id, camera_id"),
        ({"user_id": IDENTITIES, "member_id": [row * 2 // 3 for row in ROW_IDS]}, "user_id, member_id"),
    ],
)
def test_ambiguous_subject_column_error_lists_candidates(tmp_path, columns, candidates):
    file = write_template_table(tmp_path, gender=GENDERS, who=IDENTITIES, **columns)
    with pytest.raises(FaceveilError, match=f"candidates are: {candidates}.*--person-column"):
        load_labelled_templates(file)
    assert load_labelled_templates(file, reading=LabelOptions(person_column="Who")).identity.tolist() == IDENTITIES


def test_unknown_person_column_is_an_error(tmp_path):
    with pytest.raises(FaceveilError, match="no column named 'whom'"):
        load_labelled_templates(
            write_template_table(tmp_path, identity=IDENTITIES), reading=LabelOptions(person_column="whom")
        )


def test_row_key_identifies_subjects_with_one_sample_and_duplicate_names(tmp_path):
    file = write_template_table(tmp_path, slice(0, 90, 3), id=ROW_IDS, name=[IDENTITIES[0]] * 6 + IDENTITIES[6:])
    assert load_labelled_templates(file).identity.tolist() == list(map(str, ROW_IDS[::3]))


@pytest.mark.parametrize(("key", "values"), [("id", ROW_IDS), ("name", FILE_NAMES)])
def test_reordered_labels_are_joined_by_key(tmp_path, key, values):
    labels = write_columns(tmp_path / "l.csv", **{key: values[::-1]}, user_id=IDENTITIES[::-1], age=AGES[::-1])
    labelled = load_labelled_templates(
        write_template_table(tmp_path, **{key: values}), [labels], LabelOptions(attributes=["age"])
    )
    assert (labelled.identity.tolist(), labelled.column("age").tolist()) == (IDENTITIES, AGES)


def test_labels_group_rows_when_few_subjects_have_two_samples(tmp_path):
    rows = [1, *range(0, 90, 3)]
    templates = Templates(POPULATION.embeddings[rows], identity=rows)
    labels = write_columns(tmp_path / "l.csv", id=ROW_IDS, user_id=IDENTITIES, gender=GENDERS)
    assert load_labelled_templates(templates, [labels]).identity.tolist() == [IDENTITIES[row] for row in rows]


def test_manifest_uses_the_same_subject_column_rule(tmp_path):
    file = write_columns(tmp_path / "m.csv", id=ROW_IDS, path=FILE_NAMES, user_id=IDENTITIES)
    assert sorted(read_dataset(file)[0].identity) == IDENTITIES
    write_columns(file, id=ROW_IDS, path=FILE_NAMES, badge_id=IDENTITIES)
    with pytest.raises(FaceveilError, match="id, badge_id"):
        read_dataset(file)
    assert sorted(read_dataset(file, reading=LabelOptions(person_column="badge_id"))[0].identity) == IDENTITIES


@pytest.mark.parametrize("missing", [np.nan, "NaN", "", "\\N", "NULL"])
def test_rows_without_an_identity_are_excluded(tmp_path, caplog, missing):
    ids = [missing if number % 5 == 0 else float(number) for number in POPULATION.person.tolist()]
    np.savez(tmp_path / "t.npz", embeddings=POPULATION.embeddings, identity=ids, gender=GENDERS)
    expected = [str(number) for number in POPULATION.person if number % 5]
    for file in (tmp_path / "t.npz", write_template_table(tmp_path, identity=ids, gender=GENDERS)):
        assert load_labelled_templates(file).identity.tolist() == expected
        assert len(set(Templates.load(file).person)) == 24 + 18
    assert caplog.text.count("18 of 90 templates have no identity") == 2
    assert sorted(
        read_dataset(write_columns(tmp_path / "m.csv", SUBJECT_ID=ids, FILENAME=FILE_NAMES))[0].identity
    ) == sorted(expected)
    with pytest.raises(FaceveilError, match="no identity"):
        load_labelled_templates(Templates(POPULATION.embeddings, identity=[missing] * 90))


@pytest.mark.parametrize("name", ["t.h5", "t.npz"])
def test_attributes_round_trip_through_array_files(tmp_path, name):
    Templates(POPULATION.embeddings, identity=IDENTITIES, age=AGES, site=CAMERAS).save(tmp_path / name)
    labelled = load_labelled_templates(tmp_path / name, reading=LabelOptions(attributes=["Age"]))
    assert (set(labelled.attributes), labelled.column("age").tolist()) == ({"age", "site"}, AGES)
    with pytest.raises(FaceveilError, match="attribute named 'record'"):
        Templates(POPULATION.embeddings, attributes={"record": AGES}).save(tmp_path / name)


def test_only_one_dimensional_arrays_become_attributes(tmp_path):
    other_arrays = {"mean": np.ones(256), "boxes": np.ones((90, 4)), "notes": np.array([{}] * 90)}
    columns = {"Skin Tone": np.r_[np.nan, np.full(89, 20.0)], "sex": GENDERS}
    np.savez(tmp_path / "t.npz", embeddings=POPULATION.embeddings, identity=IDENTITIES, **columns, **other_arrays)
    labelled = load_labelled_templates(tmp_path / "t.npz")
    assert set(labelled.attributes) == {"skin_tone", "gender"}
    assert labelled.column("skin_tone")[:2].tolist() == ["", "20"]


def test_table_loads_requested_attributes_and_lists_unread_columns(tmp_path):
    race = ["South Asian", "south  asian", "South Asian", "Black", "n/a", "NaN", "null", "\\N", "NA"] * 10
    file = write_template_table(tmp_path, id=ROW_IDS, identity=IDENTITIES, Race=race, age=AGES, glasses=["none"] * 90)
    labelled = load_labelled_templates(file, reading=LabelOptions(attributes=["RACE"]))
    assert labelled.column("race")[:9].tolist() == ["South Asian"] * 3 + ["Black"] + [""] * 5
    assert (list(labelled.attributes), labelled.unread) == (["race"], ("age", "glasses"))
    with pytest.raises(FaceveilError, match=r"'height'.*race, age, glasses"):
        load_labelled_templates(file, reading=LabelOptions(attributes=["height"]))
    assert not load_labelled_templates(file, reading=LabelOptions(attributes=["height"]), optional=True).attributes


def test_label_table_adds_or_overrides_stored_attributes(tmp_path, caplog):
    stored, label_options = (
        Templates(POPULATION.embeddings, FILE_NAMES, IDENTITIES, GENDERS, age=["1"] * 90),
        LabelOptions(attributes=["age"]),
    )

    def load_ages(**columns):
        labelled = load_labelled_templates(stored, [write_columns(tmp_path / "l.csv", **columns)], label_options)
        assert labelled.gender.tolist() == GENDERS
        return labelled.column("age").tolist()

    assert load_ages(person=IDENTITIES[::3], age=AGES[::3]) == np.repeat(AGES[::3], 3).tolist()
    assert load_ages(person=IDENTITIES, age=AGES) == AGES
    assert load_ages(person=[*IDENTITIES, "Total"], age=[*AGES, 5805]) == AGES
    assert load_ages(person=[*IDENTITIES[:-1], "misspelt"], age=AGES)[:-1] == AGES[:-1]
    assert load_ages(path=[f"C:\\faces\\{name}" for name in FILE_NAMES[::-1]], age=AGES[::-1]) == AGES
    assert load_ages(person=[IDENTITIES[0], IDENTITIES[0], IDENTITIES[3]], age=[5, 6, 7])[:6] == [""] * 3 + ["7"] * 3
    assert "1 subjects have several values of 'age'" in caplog.text


def test_group_option_selects_the_group_column(tmp_path):
    Templates(POPULATION.embeddings, identity=IDENTITIES, gender=GENDERS, group=CAMERAS).save(
        file := tmp_path / "t.npz"
    )
    with pytest.raises(FaceveilError, match="--group group"):
        load_labelled_templates(file, reading=LabelOptions(group="age"))
    assert load_labelled_templates(file, reading=LabelOptions(group="group")).group.tolist() == list(map(str, CAMERAS))
    labelled = load_labelled_templates(
        file, [write_columns(tmp_path / "l.csv", person=IDENTITIES, age=AGES)], LabelOptions(group="age")
    )
    assert labelled.group.tolist() == labelled.column("age").tolist() == AGES


def test_dataset_index_round_trips_sample_attributes(tmp_path):
    index = read_dataset(
        write_file_tree(tmp_path, ["1_Ann_20_f.jpg", "2_Ann_50_f.jpg"]), reading=LabelOptions(group="age")
    )[0]
    index.save(tmp_path / "index.json")
    labels = {name: values.tolist() for name, values in DatasetIndex.load(tmp_path / "index.json").labels.items()}
    assert labels == {"identity": ["Ann"] * 2, "gender": ["female"] * 2, "age": ["20", "50"], "group": ["20", "50"]}
