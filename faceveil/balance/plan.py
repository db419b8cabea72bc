"""Planning the subsets of every training set, with the checks that must pass before training starts."""

from pathlib import Path

import numpy as np

from faceveil.attacks.labelling import Labeller
from faceveil.balance.evaluation import split_by_group
from faceveil.balance.splits import BalanceSplits
from faceveil.balance.subsets import sample_subsets
from faceveil.core.attributes import GENDER
from faceveil.core.errors import FaceveilError, log
from faceveil.core.records import FORMAT_VERSION, Json
from faceveil.core.templates import Templates
from faceveil.datasets.splits import TEST, TRAIN, VALIDATION
from faceveil.evaluation.attribute_preprocessing import select_usable_classes
from faceveil.io.files import write_atomically, write_json
from faceveil.io.genders import FEMALE, GENDERS, UNKNOWN_GENDER, resolve_genders_by_majority
from faceveil.metrics.verification import get_min_pair_count

MIN_LABELLED_SUBJECT_COUNT = 20


def predict_genders(labelled: Templates, unlabelled: Templates) -> dict[str, str]:
    """Return a model-labelled gender by identity for each subject of `unlabelled` whose samples mostly agree.

    The classifier is trained on the gender attribute of `labelled`.
    """
    classes = select_usable_classes(GENDER, labelled, MIN_LABELLED_SUBJECT_COUNT, "the subjects of 'label_from'")[0]
    labeller = Labeller(labelled.embeddings, labelled.person, labelled.attributes[GENDER].with_classes(classes))
    is_female = labeller.compute_scores(unlabelled.embeddings).argmax(axis=1) == classes.index(FEMALE)
    return resolve_genders_by_majority(unlabelled.column("identity").tolist(), is_female.tolist())


def write_subsets(splits: BalanceSplits, output_directory: Path) -> None:
    """Select every training subset, and write their sizes to `plan.json` and their index rows to `rows.npz`."""
    train_sets, rows = plan_subsets(splits)
    is_synthetic = any(index.drawn for index in splits.indexes.values())
    with write_atomically(output_directory) as directory:
        write_json(directory / "plan.json", {"drawn": is_synthetic, "train_sets": train_sets})
        np.savez(directory / "rows.npz", allow_pickle=False, format_version=FORMAT_VERSION, **rows)


def load_subsets(subsets_directory: Path, train_set: str) -> dict[str, np.ndarray]:
    """Return the index rows of each subset of `train_set` that `write_subsets` wrote, by `SUBSET/SEED`."""
    with np.load(subsets_directory / "rows.npz") as file:
        return {name.partition("/")[2]: file[name] for name in file if name.startswith(f"{train_set}/")}


def plan_subsets(splits: BalanceSplits) -> tuple[Json, dict[str, np.ndarray]]:
    """Return each training set's label source and subset sizes, and the index rows by `SET/SUBSET/SEED`."""
    _check_pair_counts(splits)
    subjects_by_set = {name: _load_training_subjects(splits, name) for name in splits.params.train_sets}
    subject_counts = {
        name: {label: int((gender == label).sum()) for label in GENDERS}
        for name, (_, _, gender, _) in subjects_by_set.items()
    }
    smallest_set = min(subject_counts, key=lambda name: sum(subject_counts[name].values()))
    descriptions, subset_rows = {}, {}
    for name, (rows, subject, gender, label_source) in subjects_by_set.items():
        sizes: Json = {}
        for seed in splits.params.seeds:
            try:
                subsets = sample_subsets(
                    subject, gender, seed, None if name == smallest_set else subject_counts[smallest_set]
                )
            except FaceveilError as error:
                raise FaceveilError(f"{name}: {error}") from None
            for subset, indices in subsets.items():
                subset_rows[f"{name}/{subset}/{seed}"] = rows[indices]
                sizes.setdefault(subset, _count_subjects_and_samples(subject[indices], gender))
        descriptions[name] = {"labels": label_source, "subsets": sizes}
    return descriptions, subset_rows


def _load_training_subjects(splits: BalanceSplits, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, str]:
    """Return a training set's rows, each row's subject index, each subject's gender, and the source of the genders."""
    index, rows, labelled_set = splits.indexes[name], splits.select_rows(name, TRAIN), splits.params.label_from
    identity, first_rows, subject = np.unique(index.identity[rows], return_index=True, return_inverse=True)
    if (index.gender != UNKNOWN_GENDER).any():
        return rows, subject, index.gender[rows][first_rows], "the dataset's"
    if labelled_set is None:
        raise FaceveilError(f"{name} has no gender labels. Set 'label_from' to a labelled dataset, and set 'backbone'.")
    labels = predict_genders(
        splits.extract_templates(labelled_set, splits.select_rows(labelled_set, TRAIN)),
        splits.extract_templates(name, rows),
    )
    log.info(f"{name}: {len(labels):,} of {len(identity):,} subjects are model-labelled. The rest are in Full only.")
    return (
        rows,
        subject,
        np.array([labels.get(identifier, UNKNOWN_GENDER) for identifier in identity.tolist()]),
        "model-labelled",
    )


def _count_subjects_and_samples(subject: np.ndarray, gender: np.ndarray) -> Json:
    sizes = {f"{name}_people": int((gender[np.unique(subject)] == name).sum()) for name in GENDERS[::-1]}
    return sizes | {f"{name}_photos": int((gender[subject] == name).sum()) for name in GENDERS[::-1]}


def _check_pair_counts(splits: BalanceSplits) -> None:
    """Raise FaceveilError if a test or validation set has too few pairs, and warn if only a group has."""
    params = splits.params
    for name in params.test_sets:
        index, rows = splits.indexes[name], splits.select_rows(name, TEST)
        for label, group_mask in split_by_group(name, index.group[rows]).items():
            for gender in GENDERS:
                mated_count, non_mated_count = _count_pairs(
                    index.identity[rows][group_mask & (index.gender[rows] == gender)]
                )
                if mated_count and non_mated_count >= get_min_pair_count(params.far):
                    continue
                actual = f"{label} has {mated_count:,} mated and {non_mated_count:,} non-mated {gender} pairs"
                requirement = f"An FMR of {params.far:g} needs 1 and {get_min_pair_count(params.far):,}"
                if label == name:
                    raise FaceveilError(f"{actual}. {requirement}: raise 'far', or add subjects.")
                log.warning(f"{actual}. {requirement}, so it gets no result.")
    name = params.validation_set
    if not all(pair_counts := _count_pairs(splits.indexes[name].identity[splits.select_rows(name, VALIDATION)])):
        raise FaceveilError(
            f"{name} has {pair_counts[0]:,} mated and {pair_counts[1]:,} non-mated validation pairs, "
            "and needs at least 1 of each."
        )


def _count_pairs(identity: np.ndarray) -> tuple[int, int]:
    """Return the numbers of mated and non-mated pairs among samples with these identities."""
    sample_counts = np.unique(identity, return_counts=True)[1]
    mated_count = int(sample_counts @ (sample_counts - 1)) // 2
    return mated_count, len(identity) * (len(identity) - 1) // 2 - mated_count
