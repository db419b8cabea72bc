"""Verification protocols: LFW's official pairs, or seeded ones of the same shape."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from faceveil.core.arrays import compute_sample_ranks
from faceveil.core.errors import FaceveilError
from faceveil.io.text_tables import read_text

FOLD_COUNT = 10
MAX_PAIR_COUNT = 6000
ROW_FORMATS = "'name i j' or 'name i name j'"


@dataclass(frozen=True)
class Pairs:
    """Verification pairs. `first` and `second` index a dataset's rows, and `genuine` marks the mated pairs."""

    first: np.ndarray
    second: np.ndarray
    genuine: np.ndarray
    fold: np.ndarray
    source: str = "official"

    def reindex_to_subset(self, rows: np.ndarray, row_count: int) -> "Pairs":
        """Return the pairs with indices into `rows`, a subset of `row_count` rows. An absent photo has index −1."""
        new_indices = np.full(row_count + 1, -1)
        new_indices[rows] = np.arange(len(rows))
        return replace(self, first=new_indices[self.first], second=new_indices[self.second])


def assign_official_folds(pair_count: int) -> np.ndarray:
    """Return the fold index of each of `pair_count` pairs, for FOLD_COUNT contiguous folds of equal size."""
    return np.arange(pair_count) * FOLD_COUNT // pair_count


def read_lfw_pairs(file: Path, paths: Sequence[str]) -> Pairs:
    """Read LFW's `pairs.txt` or Kaggle's `pairs.csv` as indices into `paths`. An absent photo has index −1."""
    row_by_stem = {PurePosixPath(path).stem: row for row, path in enumerate(paths)}
    pairs: list[tuple[int, int, bool]] = []
    for line_number, line in enumerate(read_text(file).splitlines(), 1):
        # A spreadsheet or pandas may have added a column of row numbers, or written 1 as 1.0.
        tokens = [re.sub(r"^(\d+)\.0+$", r"\1", token) for token in re.findall(r'[^\s,;|"]+', line)]
        match tokens[1:] if len(tokens) > 3 and tokens[0].isdecimal() and not tokens[1].isdecimal() else tokens:
            case [name, i, j] if i.isdecimal() and j.isdecimal():
                other_name = name
            case [name, i, other_name, j] if i.isdecimal() and j.isdecimal():
                pass
            case cells if cells and pairs:
                raise FaceveilError(f"{file}, line {line_number}: expected {ROW_FORMATS}.")
            case _:
                continue
        pairs.append(
            (
                row_by_stem.get(f"{name}_{int(i):04}", -1),
                row_by_stem.get(f"{other_name}_{int(j):04}", -1),
                name == other_name,
            )
        )
    if not pairs or len(pairs) % FOLD_COUNT:
        raise FaceveilError(
            f"{file} has {len(pairs):,} rows of {ROW_FORMATS}, which do not make {FOLD_COUNT} equal folds."
        )
    first, second, is_mated = np.array(pairs).T
    return Pairs(first, second, is_mated.astype(bool), assign_official_folds(len(pairs)))


def sample_pairs(rows: np.ndarray, identity: np.ndarray, seed: int, max_samples_per_subject: int = 10) -> Pairs | None:
    """Return distinct seeded pairs among `rows`, half of them mated, or None if there are too few to fill the folds."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(rows)
    rows = rows[np.argsort(identity[rows], kind="stable")]
    rank = compute_sample_ranks(identity[rows])
    # Limit the samples per subject, so that no single subject supplies most of the mated pairs.
    rows, rank = rows[rank < max_samples_per_subject], rank[rank < max_samples_per_subject]
    rows_by_min_rank = [np.flatnonzero(rank >= gap) for gap in range(max_samples_per_subject)]
    mated = np.concatenate(
        [
            np.c_[rows[rows_by_min_rank[gap] - gap], rows[rows_by_min_rank[gap]]]
            for gap in range(1, max_samples_per_subject)
        ]
    )
    if len(mated) < FOLD_COUNT:
        return None
    non_mated = np.unique(np.sort(rng.choice(rows, (4 * MAX_PAIR_COUNT, 2))), axis=0)
    non_mated = non_mated[identity[non_mated[:, 0]] != identity[non_mated[:, 1]]]
    return _sample_balanced_folds(mated, non_mated, rng, "seeded")


def sample_age_gap_pairs(identity: np.ndarray, ages: np.ndarray, age_gap: int) -> Pairs | None:
    """Return pairs whose `ages` differ by `age_gap` years, as in AgeDB's protocol, or None if there are too few."""
    candidates = [np.empty((0, 2), int)]
    for age in np.unique(ages):
        younger, older = np.meshgrid(np.flatnonzero(ages == age), np.flatnonzero(ages == age + age_gap))
        candidates.append(np.c_[younger.ravel(), older.ravel()])
    pairs = np.concatenate(candidates)
    subject_indices = np.unique(identity, return_inverse=True)[1]
    is_mated = subject_indices[pairs[:, 0]] == subject_indices[pairs[:, 1]]
    return _sample_balanced_folds(pairs[is_mated], pairs[~is_mated], np.random.default_rng(0), f"seeded {age_gap}-year")


def _sample_balanced_folds(
    mated: np.ndarray, non_mated: np.ndarray, rng: np.random.Generator, source: str
) -> Pairs | None:
    pairs_per_class = min(MAX_PAIR_COUNT // 2, len(mated), len(non_mated)) // FOLD_COUNT * FOLD_COUNT
    if not pairs_per_class:
        return None
    first, second = np.concatenate(
        [rng.permutation(candidates)[:pairs_per_class] for candidates in (mated, non_mated)]
    ).T
    return Pairs(
        first,
        second,
        np.arange(2 * pairs_per_class) < pairs_per_class,
        np.arange(2 * pairs_per_class) % FOLD_COUNT,
        source,
    )
