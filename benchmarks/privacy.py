"""Evaluate the default head in further settings: `python -m benchmarks.privacy DATA [STUDY...]`.

DATA holds `data/lfw`, `data/reference`, `data/fairface` and `backbones`.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

import faceveil
from faceveil import Head, Templates
from faceveil.attacks.protocol import ThreatModel
from faceveil.core.aggregation import aggregate_by_subject
from faceveil.core.arrays import compute_sample_ranks, l2_normalize
from faceveil.datasets.splits import TEST, Split
from faceveil.evaluation.attack import StoreAttack
from faceveil.evaluation.attribute_preprocessing import bin_attribute, select_labelled_rows
from faceveil.evaluation.head_fitting import fit_head
from faceveil.evaluation.input_validation import remove_overlapping_subjects
from faceveil.evaluation.stores import Store
from faceveil.evaluation.training_data import prepare_training_data
from faceveil.evaluation.verification import compare_subjects
from faceveil.methods.veil import VeilOptions
from faceveil.metrics.verification import (
    MAX_SAMPLES_PER_SUBJECT,
    compute_eer_and_threshold,
    compute_fnmr,
    compute_threshold_at_fmr,
)

BACKBONES = ("mobilefacenet", "edgeface")
SMALL_STORE_SUBJECT_COUNT, PAIRED_STORE_SUBJECT_COUNT, STORE_COUNT = 600, 300, 5
HELD_OUT_FAIRFACE_COUNT, ENROLLMENT_SAMPLE_COUNT, ENROLLMENT_FMR = 5000, 3, 1e-4
TRADE_OFF_DIMENSIONS = (32, 48, 64, 80, 112)


@dataclass(frozen=True)
class StudyData:
    """One backbone's templates of LFW, and its auxiliary datasets without LFW's subjects."""

    lfw: Templates
    reference: Templates
    fairface: Templates

    @classmethod
    def load(cls, data: Path, backbone: str) -> "StudyData":
        lfw = faceveil.embed(data / "data/lfw/images", data / "backbones" / f"{backbone}.onnx", data / "data/lfw")
        return cls.from_lfw(lfw, data, backbone)

    @classmethod
    def from_lfw(cls, lfw: Templates, data: Path, backbone: str) -> "StudyData":
        auxiliary = [
            remove_overlapping_subjects(Templates.load(data / "data" / name / f"{backbone}.npz"), lfw, name)
            for name in ("reference", "fairface")
        ]
        return cls(lfw.select(lfw.attributes["gender"].known), *bin_attribute("age", auxiliary, {}))

    @property
    def auxiliary(self) -> tuple[Templates, Templates]:
        return self.reference, self.fairface

    def draw_unlabelled_store(self, seed: int, subject_count: int) -> Templates:
        """Return all samples of `subject_count` subjects of the train half, without attributes."""
        train = self.split_subjects()[0]
        chosen = np.random.default_rng(seed).permutation(train.person_count)[:subject_count]
        return replace(train.select(np.isin(train.person, chosen)), attributes={})

    def split_subjects(self, seed: int = 0) -> tuple[Templates, Templates]:
        """Return the templates of LFW's training subjects and those of its held-out subjects."""
        is_held_out = Split(seed=seed).assign(self.lfw.column("identity").tolist()) == TEST
        return self.lfw.select(~is_held_out), self.lfw.select(is_held_out)


def fit_veil_head(store: Templates, *auxiliary_sets: Templates, **settings: object) -> Head:
    """Return the head that `faceveil.fit` gives, without its key and its own measurement of the leakage."""
    options = VeilOptions.parse(settings)
    return fit_head("veil", options, prepare_training_data(store, options, auxiliary_sets))


def format_leakage(head: Head | None, templates: Templates, *auxiliary_sets: Templates, name: str = "gender") -> str:
    """Return the leakage in per cent with the head and auxiliary data, and in brackets with known subjects only."""
    head, classes = head and head.without_key(), templates.attributes[name].classes
    store, *auxiliary_stores = filter(
        None, (select_labelled_rows(Store.of(dataset, head), name, classes) for dataset in (templates, *auxiliary_sets))
    )
    attack = StoreAttack(store, name)
    outcomes = attack.run(
        attack.create_all_attackers(
            head, {str(index): dataset for index, dataset in enumerate(auxiliary_stores)}, alone=False
        )
    )
    return (
        f"{100 * outcomes.summarize_strongest().strongest:.1f} "
        f"({100 * outcomes.select_threat_model(ThreatModel.KNOWN_PEOPLE).summarize_strongest().strongest:.1f})"
    )


def format_accuracy(head: Head, held_out: Templates) -> str:
    """Return the head's dimension, and its EER and FNMRs on `held_out` in per cent."""
    scores = compare_subjects(head.without_key().protect(held_out))[1].scores
    fnmrs = ", ".join(
        f"{100 * compute_fnmr(scores, compute_threshold_at_fmr(scores, fmr)):.2f} at {fmr:g}" for fmr in (1e-3, 1e-4)
    )
    eer = compute_eer_and_threshold(scores)[0]
    return f"{head.record.strength['direct']} components, EER {100 * eer:.2f}, FNMR {fnmrs}"


def study_ordinary_store(study_data: StudyData) -> Iterator[str]:
    """Yield the results of a small store with one unlabelled template a subject, fitted with FairFace alone."""
    train, held_out = study_data.split_subjects()
    store = study_data.draw_unlabelled_store(0, SMALL_STORE_SUBJECT_COUNT).select_first_samples(1)
    head = fit_veil_head(store, study_data.fairface)
    yield f"ordinary store: {format_accuracy(head, held_out)}, modelled {head.record.get_thresholds().modelled}"
    labelled = train.select(np.isin(train.column("identity"), store.column("identity"))).select_first_samples(1)
    yield f"ordinary store: held-out {format_leakage(head, held_out, labelled, *study_data.auxiliary)}"


def study_train_half(study_data: StudyData) -> Iterator[str]:
    """Yield the results of LFW's train half with all auxiliary data."""
    train, held_out = study_data.split_subjects()
    head = fit_veil_head(train, *study_data.auxiliary)
    yield f"train half: {format_accuracy(head, held_out)}"
    yield f"train half: held-out {format_leakage(head, held_out, train, *study_data.auxiliary)}"
    yield f"train half: training {format_leakage(head, train, held_out, *study_data.auxiliary)}"


def study_stability(study_data: StudyData) -> Iterator[str]:
    """Yield the dimensions of several small stores, with one sample a subject and with all samples."""
    for subject_count, sample_count in ((SMALL_STORE_SUBJECT_COUNT, 1), (PAIRED_STORE_SUBJECT_COUNT, 1000)):
        for seed in range(STORE_COUNT):
            store = study_data.draw_unlabelled_store(seed, subject_count).select_first_samples(sample_count)
            dimension = fit_veil_head(store, study_data.fairface).record.strength["direct"]
            yield f"{subject_count} subjects, seed {seed}: {dimension} components"


def study_enrollment(study_data: StudyData) -> Iterator[str]:
    """Yield the results for references that average a subject's first samples. Later samples are the probes."""
    train, held_out = study_data.split_subjects()
    head = fit_veil_head(train, *study_data.auxiliary, enrollment_samples=ENROLLMENT_SAMPLE_COUNT)
    samples = head.without_key().protect(held_out.select_first_samples(MAX_SAMPLES_PER_SUBJECT))
    ranks, subjects = compute_sample_ranks(samples.person), samples.person
    is_probe = ranks >= ENROLLMENT_SAMPLE_COUNT
    enrolled = np.unique(subjects[is_probe])
    references = aggregate_by_subject(samples.embeddings[~is_probe], subjects[~is_probe])[enrolled]
    scores, is_mated = references @ samples.embeddings.T, enrolled[:, None] == subjects
    fnmr = (scores[is_mated & is_probe] <= np.quantile(scores[~is_mated], 1 - ENROLLMENT_FMR)).mean()
    fmr = (scores[~is_mated] >= head.threshold(ENROLLMENT_FMR)).mean()
    yield (
        f"enrolment: {head.record.strength['direct']} components, FNMR {100 * fnmr:.2f} at {ENROLLMENT_FMR:g}; "
        f"the head's threshold for that FMR gives {fmr:.2g}"
    )
    yield f"enrolment: held-out, single templates {format_leakage(head, held_out, train, *study_data.auxiliary)}"


def study_attributes(study_data: StudyData) -> Iterator[str]:
    """Yield the leakage of three hidden attributes, for FairFace subjects that are kept out of the fit."""
    (train, held_out), fairface = study_data.split_subjects(), study_data.fairface
    names = ("gender", "age", "ethnicity")
    # The first block of this permutation was used to design veil, so the second is tested.
    is_tested = np.random.default_rng(1).permutation(len(fairface)) // HELD_OUT_FAIRFACE_COUNT == 1
    head = fit_veil_head(train, study_data.reference, fairface.select(~is_tested), hide=names)
    yield f"three attributes: {format_accuracy(head, held_out)}"
    for name in names:
        yield f"three attributes: {name} {format_leakage(head, fairface.select(is_tested), name=name)}"


def study_trade_off(study_data: StudyData) -> Iterator[str]:
    """Yield the leakage and the error rates of the train half's head at several dimensions."""
    train, held_out = study_data.split_subjects()
    for dimension in TRADE_OFF_DIMENSIONS:
        head = fit_veil_head(train, *study_data.auxiliary, dimension=dimension)
        leakage = format_leakage(head, held_out, train, *study_data.auxiliary)
        yield f"trade-off: {format_accuracy(head, held_out)}, held-out {leakage}"


def study_without_auxiliary_data(study_data: StudyData) -> Iterator[str]:
    """Yield the results of the train half alone."""
    train, held_out = study_data.split_subjects()
    head = fit_veil_head(train)
    yield f"no auxiliary data: {format_accuracy(head, held_out)}"
    yield f"no auxiliary data: held-out {format_leakage(head, held_out, train, *study_data.auxiliary)}"


def study_keys(study_data: StudyData) -> Iterator[str]:
    """Yield the success rates of key recovery from known pairs, and of linking two stores by their scores."""
    train, held_out = study_data.split_subjects()
    head = fit_veil_head(train, *study_data.auxiliary)
    rank = np.arange(len(held_out)) - np.unique(held_out.person, return_index=True)[1][held_out.person]
    enrolled, second_samples = held_out.embeddings[np.flatnonzero(rank == 1) - 1], held_out.embeddings[rank == 1]
    stored = head.with_new_key().transform(enrolled)
    for description, embeddings in (("the same samples", enrolled), ("other samples", second_samples)):
        unkeyed = head.without_key().transform(embeddings)
        for pair_count in (20, 40, 80, 160, 320):
            left, _, right = np.linalg.svd(unkeyed[:pair_count].T @ stored[:pair_count], full_matrices=False)
            probes = head.without_key().transform(second_samples[400:]) @ left @ right
            identification_rate = ((probes @ stored.T).argmax(axis=1) == np.arange(400, len(stored))).mean()
            yield f"{pair_count} known pairs, {description}: {identification_rate:.0%} of the others are identified"
    for description, embeddings in (("the same samples", enrolled), ("other samples", second_samples)):
        other = head.with_new_key().transform(embeddings)
        profiles = [np.sort(array @ array.T, axis=1) for array in (stored, other)]
        profiles = [l2_normalize(array - array.mean(axis=0)) for array in profiles]
        linkage_rate = (linear_sum_assignment(-profiles[0] @ profiles[1].T)[1] == np.arange(len(stored))).mean()
        yield f"two stores of {len(stored)} subjects, {description}: sorted scores link {linkage_rate:.0%}"


STUDIES: dict[str, Callable[[StudyData], Iterator[str]]] = {
    "ordinary": study_ordinary_store,
    "half": study_train_half,
    "enrollment": study_enrollment,
    "attributes": study_attributes,
    "stability": study_stability,
    "trade-off": study_trade_off,
    "alone": study_without_auxiliary_data,
    "keys": study_keys,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.privacy", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=", ".join(STUDIES))
    parser.add_argument("--backbone", choices=BACKBONES, action="append", help="both, by default")
    options = parser.parse_intermixed_args()
    for backbone in options.backbone or BACKBONES:
        study_data = StudyData.load(options.data, backbone)
        for study in options.studies:
            for line in STUDIES[study](study_data):
                print(f"{backbone}, {line}", flush=True)
