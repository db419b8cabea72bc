"""Labels are joined to the templates that they describe, or an error names the option that selects the join."""

import numpy as np
import pytest

import faceveil
from faceveil import FaceveilError, Templates
from faceveil.datasets.index import read_dataset
from faceveil.io.labels import LabelOptions
from faceveil.io.template_labels import load_labelled_templates
from tests.test_datasets import write_file_tree
from tests.test_tables import write_csv

SUBJECT_COUNT = 40
RNG = np.random.default_rng(0)
GENDER_BY_USER = dict(enumerate(RNG.choice(["female", "male"], 2 * SUBJECT_COUNT).tolist(), 1))
SUBJECT_MEANS = RNG.standard_normal((SUBJECT_COUNT + 1, 128))
SERIAL_IDS = list(range(1, SUBJECT_COUNT + 1))
SHUFFLED_USERS = RNG.permutation(SERIAL_IDS).tolist()


def write_columns(path, /, **columns):
    return write_csv(path, [list(columns), *zip(*columns.values(), strict=True)])


def make_embeddings(users):
    return (SUBJECT_MEANS[users] + 0.3 * np.random.default_rng(1).standard_normal((len(users), 128))).round(3)


def write_faces(directory, users, **columns):
    return write_columns(directory / "faces.csv", **columns, embedding=make_embeddings(users).tolist())


def write_profiles(directory, users, **columns):
    return write_columns(directory / "profiles.csv", **columns, gender=get_genders(users))


def get_genders(users):
    return [GENDER_BY_USER[user] for user in users]


def load_genders(templates, labels, **options):
    return load_labelled_templates(templates, [labels], LabelOptions(**options)).column("gender").tolist()


@pytest.mark.parametrize("sample_count", [1, 2])
@pytest.mark.parametrize("overlap", [SUBJECT_COUNT - 1, 10])
def test_shared_subject_column_is_joined_although_serial_id_matches_more(tmp_path, caplog, sample_count, overlap):
    users = np.repeat(SERIAL_IDS, sample_count).tolist()
    labelled_users = SHUFFLED_USERS[:overlap] + list(range(SUBJECT_COUNT + 1, 2 * SUBJECT_COUNT + 1 - overlap))
    faces = write_faces(tmp_path, users, id=range(1, len(users) + 1), user_id=users)
    profiles = write_profiles(tmp_path, labelled_users, id=SERIAL_IDS, user_id=labelled_users)
    assert load_genders(faces, profiles) == [GENDER_BY_USER[user] if user in labelled_users else "" for user in users]
    assert f"{SUBJECT_COUNT - overlap} of {SUBJECT_COUNT} subjects have no gender label" in caplog.text


def test_serial_id_does_not_replace_shared_column_without_matches(tmp_path):
    faces = write_faces(tmp_path, SERIAL_IDS, id=SERIAL_IDS, user_id=SERIAL_IDS)
    profiles = write_profiles(tmp_path, SHUFFLED_USERS, id=SERIAL_IDS, user_id=range(500, 500 + SUBJECT_COUNT))
    with pytest.raises(FaceveilError, match=r"No identity in .*profiles\.csv"):
        load_genders(faces, profiles)


@pytest.mark.parametrize("subject_column", ["person", "identity", "id"])
def test_two_plausible_label_columns_are_an_error(tmp_path, subject_column):
    faces = write_faces(tmp_path, SERIAL_IDS, **{subject_column: SERIAL_IDS})
    profiles = write_profiles(tmp_path, SHUFFLED_USERS, id=SERIAL_IDS, user_id=SHUFFLED_USERS)
    with pytest.raises(FaceveilError, match=f"--join-on {subject_column}=user_id"):
        load_genders(faces, profiles)
    assert load_genders(faces, profiles, join_on=f"{subject_column}=User ID") == get_genders(SERIAL_IDS)
    assert load_genders(faces, profiles, person_column="user_id") == get_genders(SERIAL_IDS)


def test_id_of_labels_can_be_a_row_key_or_a_foreign_key(tmp_path):
    users = SHUFFLED_USERS * 2
    faces = write_faces(tmp_path, users, id=range(1, len(users) + 1), user_id=users)
    profiles = write_profiles(tmp_path, SERIAL_IDS, id=SERIAL_IDS)
    with pytest.raises(FaceveilError, match=r"--join-on user_id=id or --join-on id\."):
        load_genders(faces, profiles)
    assert load_genders(faces, profiles, join_on="user_id=id") == get_genders(users)
    profiles = write_profiles(tmp_path, users[::-1], id=range(len(users), 0, -1))
    assert load_genders(faces, profiles, join_on="id") == get_genders(users)


def test_text_keys_need_no_option_beside_a_serial_id(tmp_path):
    faces = write_faces(tmp_path, SERIAL_IDS, id=SERIAL_IDS, person=[f"u{user}" for user in SERIAL_IDS])
    profiles = write_profiles(tmp_path, SHUFFLED_USERS, id=SERIAL_IDS, subject=[f"u{user}" for user in SHUFFLED_USERS])
    assert load_genders(faces, profiles) == get_genders(SERIAL_IDS)


def test_numbered_photo_directories_are_not_joined_on_a_serial_id(tmp_path):
    photos = write_file_tree(tmp_path / "photos", [f"{user}/0.jpg" for user in SERIAL_IDS])
    profiles = write_profiles(tmp_path, [*SHUFFLED_USERS[1:], 41], id=SERIAL_IDS, user_id=[*SHUFFLED_USERS[1:], 41])
    with pytest.raises(FaceveilError, match="--join-on identity=user_id"):
        read_dataset(photos, [profiles])
    index = read_dataset(photos, [profiles], LabelOptions(join_on="identity=user_id"))[0]
    users = map(int, index.identity)
    assert index.gender.tolist() == ["" if user == SHUFFLED_USERS[0] else GENDER_BY_USER[user] for user in users]


def test_serial_id_that_contradicts_the_path_is_an_error(tmp_path):
    templates = Templates(make_embeddings(SERIAL_IDS), [f"{user}.jpg" for user in SERIAL_IDS], SERIAL_IDS)
    profiles = write_profiles(tmp_path, SHUFFLED_USERS, id=SERIAL_IDS, file=[f"{user}.jpg" for user in SHUFFLED_USERS])
    with pytest.raises(FaceveilError, match="--join-on path"):
        load_genders(templates, profiles)
    assert load_genders(templates, profiles, join_on="path") == get_genders(SERIAL_IDS)


@pytest.mark.parametrize(
    ("column", "label_column", "option"),
    [("email", "email", "email"), ("photo_id", "image_id", "photo_id=image_id")],
)
def test_row_order_is_not_used_against_a_shared_column(tmp_path, column, label_column, option):
    faces = write_faces(tmp_path, SERIAL_IDS, **{column: [f"k{user}" for user in SERIAL_IDS]})
    keys = {label_column: [f"k{user}" for user in SHUFFLED_USERS]}
    profiles = write_profiles(tmp_path, SHUFFLED_USERS, identity=SHUFFLED_USERS, **keys)
    with pytest.raises(FaceveilError, match=f"--join-on {option}"):
        load_genders(faces, profiles)
    assert load_genders(faces, profiles, join_on=option) == get_genders(SERIAL_IDS)
    assert load_genders(faces, profiles, join_on="row-order") == get_genders(SHUFFLED_USERS)


def test_row_order_does_not_replace_paths_without_matches(tmp_path):
    templates = Templates(make_embeddings(SERIAL_IDS), [f"{user}.png" for user in SERIAL_IDS])
    paths = [f"{user}.jpg" for user in SHUFFLED_USERS]
    with pytest.raises(FaceveilError, match="No path in"):
        load_genders(templates, write_profiles(tmp_path, SHUFFLED_USERS, identity=SHUFFLED_USERS, path=paths))


def test_partial_label_table_still_groups_rows_into_subjects(tmp_path, caplog):
    users = SERIAL_IDS * 2
    faces = write_faces(tmp_path, users, id=range(1, 81))
    profiles = write_profiles(tmp_path, users[:70], id=range(1, 71), user_id=users[:70])
    assert load_labelled_templates(faces, [profiles]).identity.tolist() == list(map(str, users[:70]))
    assert "10 of 80 templates have no identity" in caplog.text


def test_each_label_table_must_match(tmp_path):
    faces = write_faces(tmp_path, SERIAL_IDS, user_id=SERIAL_IDS)
    unrelated = write_columns(tmp_path / "ages.csv", user_id=["x", "y"], age=[20, 30])
    with pytest.raises(FaceveilError, match=r"No identity in .*ages\.csv"):
        load_labelled_templates(faces, [write_profiles(tmp_path, SERIAL_IDS, user_id=SERIAL_IDS), unrelated])


@pytest.mark.parametrize("join_on", ["badge=user_id", "user_id=badge"])
def test_unknown_join_column_is_an_error(tmp_path, join_on):
    faces = write_faces(tmp_path, SERIAL_IDS, user_id=SERIAL_IDS)
    with pytest.raises(FaceveilError, match=r"--join-on names 'badge'.*user_id"):
        load_genders(faces, write_profiles(tmp_path, SERIAL_IDS, user_id=SERIAL_IDS), join_on=join_on)


@pytest.mark.parametrize("convert", [list, np.array, lambda values: np.array(values, object)])
def test_genders_in_memory_follow_the_rows(convert):
    labelled = load_labelled_templates(make_embeddings(SHUFFLED_USERS), convert(get_genders(SHUFFLED_USERS)))
    assert (labelled.gender.tolist(), labelled.person_count) == (get_genders(SHUFFLED_USERS), SUBJECT_COUNT)


def test_labels_in_memory_must_name_repeated_subjects_and_cover_each_row():
    users = SERIAL_IDS * 2
    embeddings, genders = make_embeddings(users), np.array(get_genders(users))
    with pytest.raises(FaceveilError, match="'identity': identities"):
        load_labelled_templates(embeddings, genders)
    with pytest.raises(FaceveilError, match="79 rows for 80 templates"):
        load_labelled_templates(Templates(embeddings, identity=users), genders[1:])
    labelled = load_labelled_templates(embeddings, {"identity": users, "Sex": genders})
    assert (labelled.identity.tolist(), labelled.gender.tolist()) == (list(map(str, users)), genders.tolist())


@pytest.mark.slow
def test_audit_accepts_an_array_of_genders():
    genders = np.array(["female", "male"] * 150)
    embeddings = np.random.default_rng(0).standard_normal((300, 16))
    embeddings[:, 0] += np.where(genders == "male", 3, -3)
    expected = faceveil.audit(Templates(embeddings, identity=np.arange(1, 301), gender=genders))
    assert faceveil.audit(embeddings, labels=genders) == expected


def test_repeating_column_of_different_faces_does_not_replace_the_subject(tmp_path):
    clients = [user % 4 for user in SERIAL_IDS]
    faces = write_faces(tmp_path, SERIAL_IDS, user_id=SERIAL_IDS)
    profiles = write_profiles(tmp_path, SERIAL_IDS, user_id=SERIAL_IDS, client_id=clients)
    assert load_labelled_templates(faces, [profiles]).person_count == SUBJECT_COUNT
    with pytest.raises(FaceveilError, match=r"user_id, client_id.*--person-column"):
        load_labelled_templates(write_faces(tmp_path, SERIAL_IDS, user_id=SERIAL_IDS, client_id=clients))
