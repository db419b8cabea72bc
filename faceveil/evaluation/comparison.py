"""Comparison of several methods on the same subjects: paired significance tests, and leakage at equal EER."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

from faceveil.core.records import FORMAT_VERSION, Record
from faceveil.evaluation.differences import SIGNIFICANCE_LEVEL as SIGNIFICANCE_LEVEL
from faceveil.evaluation.differences import Difference, compute_differences, needs_more_seeds
from faceveil.evaluation.differences import Measure as Measure
from faceveil.evaluation.results import Audit
from faceveil.evaluation.seed_summary import SeedSummary, summarize_seeds
from faceveil.methods.record import Selection, Trial
from faceveil.metrics.tradeoff import MIN_EER

UNPROTECTED = "unprotected"
# Heads are tuned on different subjects, so each EER is a multiple of the unprotected EER of the same subjects.
EER_RATIOS = (1.5, 2.0, 4.0, 8.0)


class Estimator(StrEnum):
    """The estimator of leakage during a head's tuning. None of them is the audit's attack."""

    STRONGEST = "attackers"
    PAPER = "paper's test"
    PROJECTION = "projection"


class WithinEer(Record):
    """The best tuning trial within one EER limit."""

    eer_ratio: float
    trial: Trial | None
    """The trial with the lowest leakage among those whose EER is within `eer_ratio`, if there is one."""


class AtEqualEer(Record):
    """The lowest leakage at each EER ratio, from a head's tuning record and not from the audited subjects."""

    attribute: str | None
    estimator: Estimator
    unprotected_eer: float
    best: list[WithinEer]


class MethodComparison(Record):
    """The audits of several methods on the same subjects, with their paired tests."""

    format_version: int = FORMAT_VERSION
    unprotected: Audit
    audits: dict[str, Audit]
    """The audit of each method, with its first seed."""
    left_out_people: int = 0
    """The number of subjects that were excluded because they are training subjects of one of the heads."""
    differences: list[Difference]
    at_equal_eer: dict[str, AtEqualEer]
    """One entry for each head that records its tuning."""
    over_seeds: dict[str, SeedSummary] = {}
    """One entry for each method that was trained with several seeds."""
    needs_seeds: list[str] = []
    """The stochastic methods that have one seed. Their differences have no p-value, and are never `real`."""

    @property
    def sides(self) -> dict[str, Audit]:
        """All audits by name, starting with the unprotected one."""
        return {UNPROTECTED: self.unprotected, **self.audits}


def compare_methods(
    unprotected: Audit,
    audits: Mapping[str, Audit],
    left_out_people: int = 0,
    replicates: Mapping[str, Sequence[Audit]] | None = None,
) -> MethodComparison:
    """Compare the audits of several methods with each other and with the unprotected templates.

    Args:
        unprotected: The audit before protection.
        audits: The audit of each method, by name. All are of the same subjects, and include their `answers`.
        left_out_people: The number of subjects that were excluded as training subjects of a head.
        replicates: By name, the audits of the same method with further seeds.
    """
    runs = {name: [audit, *(replicates or {}).get(name, ())] for name, audit in audits.items()}
    return MethodComparison(
        unprotected=unprotected,
        audits={name: audit.copy_with(variant=name) for name, audit in audits.items()},
        left_out_people=left_out_people,
        differences=compute_differences({UNPROTECTED: [unprotected], **runs}),
        over_seeds={name: summarize_seeds(seed_audits) for name, seed_audits in runs.items() if len(seed_audits) > 1},
        needs_seeds=[name for name, seed_audits in runs.items() if needs_more_seeds(seed_audits)],
        at_equal_eer={
            name: select_trials_at_equal_eer(audit.head.selection, next(iter(audit.head.options.get("hide", ())), None))
            for name, audit in audits.items()
            if audit.head and audit.head.selection
        },
    )


def select_trials_at_equal_eer(selection: Selection, attribute: str | None) -> AtEqualEer:
    """Return the trial of `selection` with the lowest leakage of `attribute` within each of `EER_RATIOS`."""

    def select_best_trial(ratio: float) -> WithinEer:
        eligible_trials = (
            trial for trial in selection.tried if trial.eer <= ratio * max(selection.unprotected.eer, MIN_EER)
        )
        return WithinEer(eer_ratio=ratio, trial=min(eligible_trials, key=lambda trial: trial.leakage, default=None))

    # A tuner that runs attackers also runs them on the unprotected templates.
    attack_estimator = Estimator.PAPER if selection.by == "paper" else Estimator.STRONGEST
    return AtEqualEer(
        attribute=attribute,
        estimator=Estimator.PROJECTION if selection.unprotected.leakage is None else attack_estimator,
        unprotected_eer=selection.unprotected.eer,
        best=list(map(select_best_trial, EER_RATIOS)),
    )
