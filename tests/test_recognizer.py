"""`Recognizer` agrees with `embed` and `protect`, and writes no biometric data to disk."""

import io
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import faceveil
from faceveil import FaceveilError, Head, NoFaceError, Recognizer, Templates
from faceveil.core.arrays import l2_normalize
from faceveil.core.cache import get_cache_directory
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from faceveil.methods.keys import generate_key
from tests.conftest import SYNTHETIC_BACKBONE_PATH

SUBJECT_COUNT, SAMPLES_PER_SUBJECT = 120, 3
# The thresholds for these rates can be estimated from so few subjects.
FMR, FPIR = 0.01, 0.3


@pytest.fixture(scope="module")
def unprotected(tmp_path_factory, private_cache):
    """Templates, with the absolute paths of their photos."""
    write_synthetic_dataset(
        directory := tmp_path_factory.mktemp("live") / "drawn", SUBJECT_COUNT, SAMPLES_PER_SUBJECT, seed=8
    )
    templates = faceveil.embed(directory, SYNTHETIC_BACKBONE_PATH)
    paths = np.array([str(directory / path) for path in templates.path])
    return Templates(templates.embeddings, paths, templates.identity, templates.gender, record=templates.record)


@pytest.fixture(scope="module")
def recognizer(unprotected):
    return Recognizer(SYNTHETIC_BACKBONE_PATH, faceveil.fit(unprotected, method="leace"))


@pytest.fixture(scope="module")
def stored(recognizer, unprotected):
    return faceveil.protect(recognizer.head, unprotected, keep_labels=True)


def test_every_photo_input_type_gives_the_template_of_embed_and_protect(recognizer, stored):
    for row in range(6):
        path = Path(stored.path[row])
        with Image.open(path) as photo:
            sources = (path, str(path), path.read_bytes(), photo, np.asarray(photo), np.asarray(photo.convert("RGBA")))
            templates = np.array([recognizer.template(source) for source in sources])
        assert (templates == templates[0]).all()
        assert l2_normalize(templates)[0] @ l2_normalize(stored.embeddings)[row] >= 0.999


def test_horizontal_flip_matches_embed(recognizer, sample):
    mirrored = faceveil.embed(sample, SYNTHETIC_BACKBONE_PATH, mirror=True)
    template = Recognizer(SYNTHETIC_BACKBONE_PATH, recognizer.head, mirror=True).template(sample / mirrored.path[0])
    assert template @ recognizer.head.transform_block(mirrored.embeddings)[0] >= 0.999


def test_verify_accepts_mated_and_rejects_non_mated_probes(recognizer, stored):
    first_rows = np.unique(stored.identity, return_index=True)[1][:20]
    mated = [recognizer.verify(stored.path[row], stored.embeddings[row + 1], FMR) for row in first_rows]
    non_mated = [recognizer.verify(stored.path[row], stored.embeddings[row - 1].tolist(), FMR) for row in first_rows]
    assert sum(map(bool, mated)) >= 16
    assert sum(map(bool, non_mated)) <= 2
    assert mated[0].threshold == recognizer.head.threshold(FMR)
    assert mated[0].score == pytest.approx(stored.embeddings[0] @ stored.embeddings[1], abs=0.02)


def test_search_returns_the_rows_that_reach_the_identification_threshold(recognizer, stored, tmp_path):
    gallery, probe = stored.select(slice(9)).drop_labels(), recognizer.template(stored.path[4])
    scores, threshold = gallery.embeddings @ probe, recognizer.head.search_threshold(FPIR, len(gallery))
    expected = [row for row in np.argsort(-scores) if scores[row] >= threshold]
    gallery.save(tmp_path / "gallery.h5")
    for source in (gallery, gallery.embeddings, tmp_path / "gallery.h5"):
        assert [match.row for match in recognizer.search(probe, source, FPIR)] == expected
    assert 0 < len(expected) < len(gallery)
    assert recognizer.search(probe, []) == []


def test_search_scores_each_subject_once_at_threshold_for_subject_count(recognizer, stored):
    gallery, threshold = stored.select(slice(90)), recognizer.head.search_threshold(FPIR, 30)
    match_count = 0
    for probe in stored.embeddings[60:120]:
        row_scores = (gallery.embeddings @ probe).reshape(30, SAMPLES_PER_SUBJECT)
        scores = row_scores.mean(axis=1)
        subjects = [subject for subject in np.argsort(-scores) if scores[subject] >= threshold]
        rows = [SAMPLES_PER_SUBJECT * subject + row_scores[subject].argmax() for subject in subjects]
        matches = recognizer.search(probe, gallery, FPIR)
        assert [(match.row, match.identity) for match in matches] == [(row, gallery.identity[row]) for row in rows]
        assert [match.score for match in matches] == pytest.approx(scores[subjects], abs=1e-5)
        match_count += len(matches)
    assert match_count >= 30


def test_recognizer_does_not_retain_gallery(recognizer, stored):
    gallery = Templates(stored.embeddings[:9].copy())
    recognizer.search(stored.embeddings[0], gallery)
    reference = weakref.ref(gallery.embeddings)
    del gallery
    assert reference() is None


def test_enroll_gives_the_template_of_protect_with_aggregate(recognizer, unprotected):
    samples = unprotected.select(slice(SAMPLES_PER_SUBJECT))
    expected = faceveil.protect(recognizer.head, samples, aggregate=True, keep_labels=True).embeddings[0]
    assert recognizer.enroll(samples.path.tolist()) @ expected == pytest.approx(1, abs=1e-3)
    for invalid in ([], samples.path[0]):
        with pytest.raises(FaceveilError, match="list of one or more photos"):
            recognizer.enroll(invalid)


@pytest.fixture
def deployment(recognizer, stored, tmp_path, monkeypatch):
    """A working directory with a head, a gallery of 100 subjects, and protected probes."""
    monkeypatch.chdir(tmp_path)
    recognizer.head.save("head.onnx")
    stored.select(slice(300)).save("gallery.h5")
    np.save("probe.npy", stored.embeddings[4])
    np.save("probes.npy", stored.embeddings[[4, 330]])


@pytest.mark.usefixtures("deployment")
def test_verify_command_exits_with_0_for_match_and_non_match(cli, recognizer, stored):
    for subject_row, is_mated in ((3, True), (30, False)):
        subject = stored.identity[subject_row]
        arguments = ("verify", "head.onnx", "probe.npy", "gallery.h5", "--subject", subject, "--fmr", FMR)
        status, output, _ = cli(*arguments, "--json")
        score = (stored.embeddings[subject_row : subject_row + 3] @ stored.embeddings[4]).mean()
        expected = {"score": score, "threshold": recognizer.head.threshold(FMR), "false_match_rate": FMR}
        assert (status, json.loads(output)) == (0, pytest.approx({"match": is_mated, **expected}, abs=1e-5))
        assert cli(*arguments)[1].startswith("Match:" if is_mated else "No match:")
    photos = (stored.path[3], stored.path[3], "--fmr", FMR, "--backbone", SYNTHETIC_BACKBONE_PATH)
    assert json.loads(cli("verify", "head.onnx", *photos, "--json")[1])["score"] == pytest.approx(1, abs=1e-5)


@pytest.mark.usefixtures("deployment")
def test_search_command_prints_matches_threshold_and_interval(cli, recognizer, stored):
    status, output, _ = cli("search", "head.onnx", "probes.npy", "gallery.h5", "--fpir", 0.02, "--json")
    result = json.loads(output)
    mated, non_mated = result.pop("matches")
    assert (status, result) == (0, recognizer.head.estimate_search_threshold(0.02, 100).to_json())
    assert (mated[0]["row"], mated[0]["identity"], non_mated) == (4, stored.identity[4], [])
    output = cli("search", "head.onnx", stored.path[4], "gallery.h5", "--backbone", SYNTHETIC_BACKBONE_PATH)[1]
    assert "For 100 subjects and an FPIR of 1 %" in output and "(95 % interval)" in output
    assert f"Probe 1: {stored.identity[4]} (score" in output


@pytest.mark.usefixtures("deployment")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search head.onnx door.jpg gallery.h5", "give --backbone"),
        ("search head.onnx unprotected.h5 gallery.h5", "unprotected.h5: These templates are not protected"),
        ("search head.onnx probe.npy gallery.h5 --fpir 1", "FPIR must be a fraction"),
        ("verify head.onnx probe.npy gallery.h5", "100 subjects. Name one with --subject"),
        ("verify head.onnx probe.npy gallery.h5 --subject nobody", "no subject 'nobody'"),
        ("verify head.onnx probe.npy probes.npy --subject nobody", "needs a subject column"),
        ("verify head.onnx probes.npy probe.npy", "verify takes one"),
    ],
)
def test_commands_reject_invalid_input(cli, unprotected, arguments, message):
    unprotected.select(slice(1)).save("unprotected.h5")
    status, output, error = cli(*arguments.split())
    assert (status, output) == (2, "") and message in error


def test_concurrent_calls_match_sequential_calls(recognizer, stored):
    photos = stored.path[:24].tolist()
    with ThreadPoolExecutor(8) as executor:
        np.testing.assert_array_equal(
            list(executor.map(recognizer.template, photos)), list(map(recognizer.template, photos))
        )


def test_verify_writes_no_biometric_data_to_disk(recognizer, stored, tmp_path, monkeypatch):
    shutil.copytree(get_cache_directory("models"), tmp_path / "models")
    monkeypatch.setenv("FACEVEIL_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert Recognizer(SYNTHETIC_BACKBONE_PATH, recognizer.head).verify(stored.path[0], stored.embeddings[0], FMR)
    assert list(tmp_path.iterdir()) == [tmp_path / "models"]


def test_photo_without_a_face_raises_no_face_error(recognizer):
    with pytest.raises(NoFaceError, match="The photo shows no face"):
        recognizer.template(np.zeros((80, 80), np.uint8))


@pytest.mark.parametrize(
    ("photo", "message"),
    [
        ("nowhere.jpg", "no photo at nowhere.jpg"),
        (b"text", "unreadable"),
        (Image.new("RGB", (0, 0)), "unreadable"),
        (np.zeros((80, 80, 3)), "must be uint8"),
        (np.zeros((3, 80, 80), np.uint8), "H×W×3"),
        (io.StringIO(), "not StringIO"),
    ],
)
def test_invalid_photo_is_rejected_with_its_cause(recognizer, photo, message):
    with pytest.raises(FaceveilError, match=message):
        recognizer.template(photo)


def test_invalid_stored_templates_are_rejected(recognizer, unprotected, stored):
    probe = stored.embeddings[0]
    for invalid_templates, message in (
        (unprotected.select(slice(1)), "protected"),
        (probe[:-1], "dimension"),
        (probe * np.nan, "NaN"),
        ([probe, probe[:-1]], "differ in dimension"),
        (stored.embeddings[:2], "one stored template"),
    ):
        with pytest.raises(FaceveilError, match=message):
            recognizer.verify(probe, invalid_templates, FMR)


def test_mismatched_or_fused_backbone_is_rejected(recognizer, tmp_path):
    with pytest.raises(FaceveilError, match="backbone"):
        Recognizer(SYNTHETIC_BACKBONE_PATH, recognizer.head, channels="bgr")
    faceveil.fuse(recognizer.head, SYNTHETIC_BACKBONE_PATH, tmp_path / "fused.onnx")
    with pytest.raises(FaceveilError, match="fused"):
        Recognizer(tmp_path / "fused.onnx", recognizer.head)


def test_head_without_a_backbone_record_rejects_another_backbone(recognizer, unprotected, tmp_path):
    head = recognizer.head.with_record(backbone=None)
    assert Recognizer(SYNTHETIC_BACKBONE_PATH, head).template(unprotected.path[0]).shape == (head.output_width,)
    model = onnx.load(SYNTHETIC_BACKBONE_PATH)
    output_name, model.graph.node[-1].output[0] = model.graph.output[0].name, "unrotated"
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(generate_key(unprotected.width, unprotected.width), "rotation")
    )
    model.graph.node.append(onnx.helper.make_node("MatMul", ["unrotated", "rotation"], [output_name]))
    onnx.save(model, tmp_path / "other.onnx")
    with pytest.raises(FaceveilError, match="unlike those that the head was fitted on"):
        Recognizer(tmp_path / "other.onnx", head)


@pytest.mark.parametrize("is_full_rank", [True, False])
def test_gallery_rows_that_are_unprotected_or_under_another_key_are_named(
    recognizer, unprotected, is_full_rank, tmp_path
):
    if not is_full_rank:
        projection = Head.affine(
            np.eye(unprotected.width, unprotected.width // 4), np.zeros(unprotected.width // 4)
        ).pad_output(unprotected.width)
        recognizer = Recognizer(
            SYNTHETIC_BACKBONE_PATH, replace(projection, record=recognizer.head.record).with_new_key()
        )
    head, path = recognizer.head, tmp_path / "gallery.csv"
    gallery = head.transform(unprotected.embeddings[:9])
    assert recognizer.search(gallery[0], gallery, FPIR)[0].row == 0
    for invalid in (unprotected.embeddings[4], head.with_new_key().transform(unprotected.embeddings[4:5])[0]):
        gallery[4] = invalid
        path.write_text("embedding\n" + "".join(f'"{row.tolist()}"\n' for row in gallery))
        with pytest.raises(FaceveilError, match=r"\(row 5\) is not protected"):
            recognizer.search(gallery[0], path, FPIR)
        with pytest.raises(FaceveilError, match="The probe is not a result"):
            recognizer.verify(invalid, gallery[0], FMR)


def test_verify_accepts_pgvector_text_and_a_probe_of_one_row(recognizer, stored):
    probe, enrolled = stored.embeddings[:2]
    probe_text, enrolled_text = (json.dumps(row.tolist(), separators=(",", ":")) for row in (probe, enrolled))
    expected = recognizer.verify(probe, enrolled, FMR)
    assert recognizer.verify(probe, enrolled_text, FMR) == expected
    assert recognizer.verify(probe_text, enrolled, FMR) == expected
    assert recognizer.verify(probe[None], enrolled, FMR) == expected
    assert recognizer.search(probe, [enrolled_text, probe_text], FPIR)[0].row == 1
