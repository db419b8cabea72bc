"""Verification and identification of protected probe templates, at a head's thresholds."""

from dataclasses import dataclass

import numpy as np

from faceveil.core.arrays import iterate_blocks
from faceveil.core.templates import Templates
from faceveil.io.labels import LabelOptions
from faceveil.io.template_labels import assign_subject_column
from faceveil.methods.head import Head


@dataclass(frozen=True)
class Verification:
    """The result of one comparison. It is truthy if `score` is at least `threshold`."""

    score: float
    threshold: float

    @property
    def match(self) -> bool:
        """Whether `score` is at least `threshold`."""
        return self.score >= self.threshold

    def __bool__(self) -> bool:
        return self.match


@dataclass(frozen=True)
class Match:
    """A gallery subject whose score reaches the identification threshold.

    Attributes:
        row: The index of the subject's most similar template in the gallery, counted from 0.
        score: The mean similarity of the subject's templates to the probe.
        identity: The subject, or None if the gallery has no identities.
    """

    row: int
    score: float
    identity: str | None


@dataclass(frozen=True)
class Gallery:
    """Protected templates, grouped by subject. A row without an identity is a separate subject.

    A subject's score is the mean over its rows. With the maximum, three rows for each subject would raise the FPIR by a
    factor of 2.6.
    """

    head: Head
    templates: Templates

    @classmethod
    def create(cls, head: Head, templates: Templates, person_column: str | None = None) -> "Gallery":
        """Return the gallery of `templates`, or raise FaceveilError if `head` did not protect every row."""
        head.check_protected(templates)
        return cls(head, assign_subject_column(templates, LabelOptions(person_column=person_column)))

    def compute_scores(self, probe: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores of `probe`, of shape (E,), for each subject and for each row."""
        rows, subjects = self.templates.embeddings, self.templates.person
        row_scores = np.concatenate(
            [self.head.comparator.matrix(probe[None], rows[block])[0] for block in iterate_blocks(rows)]
        )
        return np.bincount(subjects, row_scores) / np.bincount(subjects), row_scores

    def search(self, probe: np.ndarray, threshold: float) -> list[Match]:
        """Return the subjects whose score for `probe`, of shape (E,), reaches `threshold`, best first."""
        subjects, identity = self.templates.person, self.templates.identity
        scores, row_scores = self.compute_scores(probe)
        matching_rows = np.flatnonzero((scores >= threshold)[subjects])
        matching_rows = matching_rows[np.lexsort((-row_scores[matching_rows], -scores[subjects[matching_rows]]))]
        best_rows = matching_rows[np.sort(np.unique(subjects[matching_rows], return_index=True)[1])]
        return [
            Match(row, float(scores[subjects[row]]), None if identity is None else str(identity[row]))
            for row in best_rows.tolist()
        ]
