"""The evaluation files that the stages exchange, and loading them for the report."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from faceveil.core.records import Record
from faceveil.evaluation.comparison import MethodComparison, compare_methods
from faceveil.evaluation.results import Audit
from faceveil.io.files import read_json, write_json
from faceveil.metrics.results import PairProtocolResult
from faceveil.pipeline.params import UNPROTECTED, Params


class EvaluationFile(Record):
    """A record that one stage writes as a JSON file, and a later stage reads."""

    @classmethod
    def load(cls, file: Path) -> Self:
        """Read a file that `save` wrote."""
        return cls(**read_json(file))

    def save(self, file: Path) -> None:
        """Write the record to `file` as JSON."""
        write_json(file, self.to_json())


class UnprotectedEvaluation(EvaluationFile):
    """The results of one backbone's unprotected templates."""

    results: dict[str, dict[str, Audit]]
    """By training set, and then by test set."""
    official: dict[str, PairProtocolResult]
    """The accuracy on official pairs, for each dataset that has them."""


class MethodEvaluation(EvaluationFile):
    """The results of one method's heads on one backbone."""

    results: list[Audit]
    """One for each training set and test set, with the first seed."""
    replicates: list[list[Audit]] = []
    """The same list for each further seed."""


@dataclass(frozen=True)
class PipelineResults:
    """The results of every backbone and method.

    Attributes:
        audits: One for each backbone, method, training set and test set, with the first seed.
        official: The unprotected accuracy on official pairs, by backbone and then by dataset.
        replicates: The audits with the further seeds.
    """

    audits: list[Audit]
    official: dict[str, dict[str, PairProtocolResult]]
    replicates: list[Audit] = field(default_factory=list)

    def get_replicates(self, audit: Audit) -> list[Audit]:
        """Return the audits that differ from `audit`, an item of `audits`, only in the seed."""
        key = (_get_test_key(audit), audit.variant)
        return [other for other in self.replicates if (_get_test_key(other), other.variant) == key]

    @cached_property
    def comparisons(self) -> list[MethodComparison]:
        """A paired comparison of the methods for each backbone, training set and test set."""
        groups: dict[tuple, list[Audit]] = defaultdict(list)
        for audit in self.audits:
            groups[_get_test_key(audit)].append(audit)
        return [
            compare_methods(
                audits[0].unprotected or audits[0],
                {str(audit.variant): audit for audit in audits},
                replicates={str(audit.variant): self.get_replicates(audit) for audit in audits},
            )
            for audits in groups.values()
        ]


def load_results(params: Params, evaluations_directory: Path) -> PipelineResults:
    """Load `BACKBONE/METHOD.json` and `BACKBONE/unprotected.json` from `evaluations_directory`.

    Only the backbones and methods of `params` are read, because a removed one leaves its files in the directory.
    """
    audits: list[Audit] = []
    replicates: list[Audit] = []
    for backbone in params.backbones:
        for method in params.methods:
            evaluation = MethodEvaluation.load(evaluations_directory / backbone / f"{method}.json")
            audits += [audit.copy_with(variant=method) for audit in evaluation.results]
            replicates += [audit.copy_with(variant=method) for run in evaluation.replicates for audit in run]
    official = {
        backbone: UnprotectedEvaluation.load(evaluations_directory / backbone / f"{UNPROTECTED}.json").official
        for backbone in params.backbones
    }
    return PipelineResults(audits, official, replicates)


def _get_test_key(audit: Audit) -> tuple[str | None, ...]:
    return audit.backbone_name, audit.trained_on, audit.tested_on
