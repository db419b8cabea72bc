"""Pairing templates that were protected elsewhere with the unprotected rows that they came from."""

from dataclasses import replace

import numpy as np

from faceveil.core.arrays import l2_normalize, take_rows
from faceveil.core.errors import FaceveilError, describe_rows, format_truncated_list, log
from faceveil.core.records import Protection, is_same_backbone
from faceveil.core.templates import Templates
from faceveil.evaluation.input_validation import MIN_EER_PAIR_COUNT
from faceveil.evaluation.results import Audit, InconclusiveReason
from faceveil.evaluation.verdicts import add_doubt
from faceveil.io.column_roles import find_subject_column_candidates
from faceveil.methods.record import HeadRecord

MAX_COMPARED_ROW_COUNT = 500
# Rows in random order give 0, and a projection onto a tenth of the dimensions gives about 0.3.
MIN_SIMILARITY_CORRELATION = 0.2


def match_protected_rows(labelled: Templates, source: Templates, protected: Templates, name: str) -> Templates:
    """Return `labelled` with the corresponding embeddings and the protection record of `protected`.

    Args:
        labelled: The rows of `source` that are audited, with their labels.
        source: All unprotected rows, in the order of their file.
        protected: The protected rows. They are matched by path or by a unique key, or else in order.
        name: Names `protected` in messages.

    Raises:
        FaceveilError: If the backbones differ, or if a row has no unambiguous match.
    """
    if not is_same_backbone(source.record.backbone, protected.record.backbone):
        raise FaceveilError(f"{name} comes from another backbone or preprocessing than the unprotected templates.")
    rows = _find_protected_indices(source, protected, name)[find_source_indices(labelled, source)]
    protection = protected.record.protection or Protection(method=HeadRecord().method)
    record = labelled.record.copy_with(protection=protection, drawn=labelled.record.drawn or protected.record.drawn)
    return replace(labelled, embeddings=take_rows(protected.embeddings, rows), views=None, record=record)


def _find_protected_indices(source: Templates, protected: Templates, name: str) -> np.ndarray:
    """Return the index in `protected` of each row of `source`."""
    keys = ("path", *find_subject_column_candidates(source.attributes), "identity")
    key = next(
        (key for key in keys if _is_unique_key(source.column(key)) and (protected.column(key) != "").any()), None
    )
    rows = _match_in_order(source, protected, name) if key is None else _match_by_key(source, protected, key, name)
    expected, actual = source.column("identity"), protected.column("identity")[rows]
    if (is_conflict := (expected != actual) & (expected != "") & (actual != "")).any():
        raise FaceveilError(
            f"Matched {f'by {key}' if key else 'in order'}, {is_conflict.sum():,} rows of {name} have another "
            f"identity than the unprotected ones, first in {describe_rows([int(is_conflict.argmax())])}. "
            "Keep the rows' order, or give both files a 'path'."
        )
    return rows


def _is_unique_key(values: np.ndarray) -> bool:
    return bool((values != "").all()) and len(np.unique(values)) == len(values)


def _match_in_order(source: Templates, protected: Templates, name: str) -> np.ndarray:
    if len(source) != len(protected):
        raise FaceveilError(
            f"{name} has {len(protected):,} rows for {len(source):,} unprotected templates, and no path or key in "
            "common with them. It needs one row for each, in order, or a 'path' in both files."
        )
    return np.arange(len(source))


def _match_by_key(source: Templates, protected: Templates, key: str, name: str) -> np.ndarray:
    if not _is_unique_key(protected.column(key)):
        raise FaceveilError(f"Rows are matched by {key}, but in {name} that column has repeated or empty values.")
    index_by_value = {value: row for row, value in enumerate(protected.column(key).tolist())}
    source_keys = source.column(key).tolist()
    if missing := [value for value in source_keys if value not in index_by_value]:
        raise FaceveilError(
            f"By {key}, {name} lacks {len(missing):,} of the unprotected rows: {format_truncated_list(missing)}."
        )
    if extra_count := len(protected) - len(source):
        log.warning(f"{extra_count:,} rows of {name} have no unprotected template, and are excluded.")
    return np.array([index_by_value[value] for value in source_keys])


def find_source_indices(subset: Templates, source: Templates) -> np.ndarray:
    """Return the index in `source` of each row of `subset`. Both have their rows in the same order."""
    if len(subset) == len(source):
        return np.arange(len(source))
    remaining = iter(range(len(source)))
    return np.array(
        [
            next(index for index in remaining if np.array_equal(source.embeddings[index], row))
            for row in subset.embeddings
        ]
    )


def verify_row_pairing(result: Audit, unprotected: Templates, protected: Templates) -> Audit:
    """Return `result` with a doubt if nothing shows that the rows of `protected` correspond to the unprotected ones.

    Mated pairs show it through the EER. Without any, the pairwise similarities of the two files must correlate.
    """
    if result.verification.genuine_pairs >= MIN_EER_PAIR_COUNT:
        return result
    step, similarities = 1 + len(unprotected) // MAX_COMPARED_ROW_COUNT, []
    for templates in (unprotected, protected):
        vectors = l2_normalize(templates.embeddings[::step])
        vectors = l2_normalize(vectors - vectors.mean(axis=0))
        similarities.append(l2_normalize((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]))
    is_correlated = similarities[0] @ similarities[1] >= MIN_SIMILARITY_CORRELATION
    return result if is_correlated else add_doubt(result, InconclusiveReason.ROWS_NOT_PAIRED)
