"""The pipeline, the audit and the detector on LFW, against published values and independent implementations."""

import json

import numpy as np
import pytest
from PIL import Image

import faceveil
from faceveil import Head, Templates
from faceveil.attacks.rezgui_protocol import run_rezgui_classifiers
from faceveil.balance.subsets import MALE_FRACTIONS, sample_subsets
from faceveil.core.arrays import compute_sample_ranks, l2_normalize
from faceveil.datasets.index import DatasetIndex, read_dataset
from faceveil.extraction.alignment.crop_files import map_crops
from faceveil.extraction.alignment.shards import PhotoShard
from faceveil.extraction.backbones.backbone import Backbone
from faceveil.io.label_table import read_vggface2
from tests import oracles
from tests.populations import is_female
from tests.real.conftest import DATA, LFW, LONDON, get_backbone_path


@pytest.fixture(scope="module")
def test_half(study, lfw_templates):
    assert len(lfw_templates) == 13_233
    return lfw_templates.select(DatasetIndex.load(study / "data/index/lfw.json").split == "test")


def load_result(study, method):
    return json.loads((study / f"metrics/evaluations/mobilefacenet/{method}.json").read_text())["results"][0]


def compute_oracle_leakage(embeddings, templates):
    return max(oracles.run_oracle_attackers(embeddings, is_female(templates), templates.identity).values())


def test_split_sizes_and_official_pair_accuracy_match_expected_values(study, test_half):
    assert (len(test_half), test_half.attributes["gender"].count_subjects_by_class(test_half.person)) == (
        6309,
        {"female": 750, "male": 2118},
    )
    metrics = json.loads((study / "metrics/summary.json").read_text())["mobilefacenet"]
    assert metrics["unprotected"]["lfw_official_pairs"]["accuracy"] >= 0.994


def test_angular_head_passes_rezgui_classifiers_and_fails_audit(study, test_half):
    after = load_result(study, "angular")["leakage"]
    before = load_result(study, "angular")["unprotected"]["leakage"]
    assert (before["paper"], after["paper"]) == pytest.approx((0.81, 0.5), abs=0.02)
    assert min(before["strongest"], before["by_threat"]["store_only"]["strongest"]) >= 0.97
    assert max(before["floor"], after["floor"]) < 0.55
    protected = Head.load(study / "models/mobilefacenet/angular/lfw.onnx").transform(test_half.embeddings)
    assert after["strongest"] > max(0.85, compute_oracle_leakage(protected, test_half) - 0.02)


def test_veil_head_leakage_and_eer_do_not_regress(study, test_half):
    protected = Head.load(study / "models/mobilefacenet/veil/lfw.onnx").transform(test_half.embeddings)
    # These guard against a regression. Each result moves by a point or two with a processor's rounding.
    leakage = load_result(study, "veil")["leakage"]
    assert oracles.compute_eer(protected, test_half.identity) <= 0.014
    assert compute_oracle_leakage(protected, test_half) - 0.02 <= leakage["strongest"] <= 0.65
    assert leakage["fitted"]["strongest"] <= 0.66
    assert leakage["by_threat"]["store_only"]["strongest"] <= 0.55


def test_templates_under_different_keys_are_unlinkable(study, test_half):
    head = Head.load(study / "models/mobilefacenet/veil/lfw.onnx")
    # Each sample is paired with the previous one. With one pair a subject, sampling noise alone gives a D_sys of 0.04.
    probe_indices = np.flatnonzero(np.isin(compute_sample_ranks(test_half.person), range(1, 10)))
    enrolled, probes = head.transform(test_half.embeddings[probe_indices - 1]), test_half.embeddings[probe_indices]
    is_non_mated = test_half.person[probe_indices, None] != test_half.person[probe_indices]

    def compute_linkability(other):
        scores = enrolled @ other.transform(probes).T
        return oracles.compute_d_sys(scores.diagonal(), scores[is_non_mated])

    across_keys = [compute_linkability(head.with_new_key()) for _ in range(40)]
    print(f"D_sys over 40 keys: median {np.median(across_keys):.3f}, highest {max(across_keys):.3f}")
    assert np.quantile(across_keys, 0.9) < 0.05
    assert compute_linkability(head) > 0.9


def test_unprotected_templates_leak_age_and_ethnicity():
    reference = Templates.load(DATA / "data/reference/mobilefacenet.npz")
    templates = reference.select(np.flatnonzero(reference.attributes["age"].known)[::4])
    leakage_by_attribute = faceveil.audit(templates, attributes=["age", "ethnicity"])["attributes"]
    for name, min_leakage in (("gender", 0.94), ("age", 0.64), ("ethnicity", 0.87)):
        assert leakage_by_attribute[name]["strongest"] > min_leakage
        assert leakage_by_attribute[name]["floor"] < leakage_by_attribute[name]["chance"] + 0.05


def test_lfw_head_reduces_but_does_not_remove_leakage_on_london(study):
    london = faceveil.embed(LONDON, get_backbone_path("mobilefacenet")).select_first_samples(4)
    audited = faceveil.audit(london, study / "models/mobilefacenet/veil/lfw.onnx")
    assert audited["leakage"]["strongest"] < audited["unprotected"]["leakage"]["strongest"] - 0.05
    assert audited["leakage"]["verdict"] != "no leak found"


def test_metrics_agree_with_independent_libraries(test_half):
    sample = test_half.select(slice(1500)).select_first_samples(10)
    measured = faceveil.audit(sample)["verification"]["eer"]
    assert measured == pytest.approx(
        oracles.compute_pyeer_eer(*oracles.compute_all_pair_scores(sample.embeddings, sample.identity)), abs=1e-5
    )
    assert run_rezgui_classifiers(sample).accuracy == pytest.approx(
        oracles.run_rezgui_classifiers(sample.embeddings, is_female(sample), sample.identity)
    )


def test_reduced_precision_templates_match_full_precision(study):
    exact = Backbone(model=get_backbone_path("mobilefacenet")).embed(map_crops(study / "data/crops/lfw.h5")[::40])
    stored = Templates.load(study / "data/templates/mobilefacenet/lfw.h5").embeddings[::40]
    assert (l2_normalize(exact) * l2_normalize(stored)).sum(axis=1).min() >= 0.999


@pytest.mark.parametrize(("directory", "step"), [(LFW, 150), (LONDON, 13)])
def test_landmarks_agree_with_facenet_pytorch_and_no_more_faces_are_missed(directory, step):
    from facenet_pytorch import MTCNN

    photo_files, detector, distances = read_dataset(directory / "images")[1][::step], MTCNN(), []
    alignment = PhotoShard(photo_files).align()
    for path, landmarks, status in zip(photo_files.path, alignment.landmarks, alignment.status, strict=True):
        if (expected_landmarks := detector.detect(Image.open(photo_files.root / path), landmarks=True)[2]) is not None:
            assert status == "ok"
            distances.append(np.linalg.norm(expected_landmarks.astype(float) - landmarks, axis=2).mean(axis=1).min())
    assert np.median(distances) < 0.008 * Image.open(photo_files.root / photo_files.path[0]).width  # 2 pixels on LFW.


def test_vggface2_subsets_have_published_subject_counts():
    subjects = [
        subject for subject in read_vggface2(DATA / "data/vggface2/identity_meta.csv") if subject.is_training_subject
    ]
    gender = np.array([{"f": "female", "m": "male"}[subject.gender] for subject in subjects])
    subject_indices = np.repeat(np.arange(len(subjects)), [subject.sample_count for subject in subjects])
    subsets = sample_subsets(subject_indices, gender, 0)
    counts = {
        name: tuple((gender[np.unique(subject_indices[rows])] == label).sum() for label in ("male", "female"))
        for name, rows in subsets.items()
    }
    assert counts == {
        "Full": (5154, 3477),
        "Balanced": (3477, 3477),
        "F100": (0, 3477),
        "M25F75": (870, 2607),
        "M50F50": (1739, 1739),
        "M75F25": (2607, 870),
        "M100": (3477, 0),
    }
    assert len({len(subsets[name]) for name in MALE_FRACTIONS}) == 1
