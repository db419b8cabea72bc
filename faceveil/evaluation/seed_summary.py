"""The main metrics of an audit, and their mean and standard deviation over training seeds."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from faceveil.core.attributes import GENDER
from faceveil.core.records import Record
from faceveil.evaluation.results import Audit, Verdict
from faceveil.metrics.tradeoff import compute_tradeoff

VERDICTS_BY_SEVERITY = (Verdict.LEAKS, Verdict.WEAK_LEAK, Verdict.INCONCLUSIVE, Verdict.NO_LEAK_FOUND)


class SeedSummary(Record):
    """One method's main metrics over several training seeds, by their names in DVC's metrics file."""

    seed_count: int
    mean: dict[str, float]
    std: dict[str, float]
    """The sample standard deviation. It is empty for one seed."""
    verdicts: dict[str, Verdict]
    """The most severe verdict of any seed, by attribute."""


def get_main_metrics(audit: Audit) -> dict[str, float | None]:
    """Return the metrics that DVC tracks. `leakage` is that of gender, and `leakage_NAME` that of another attribute."""
    leakage = audit.leakage
    metrics = {
        "leakage": leakage.strongest if leakage else None,
        "leakage_projected": leakage.projected if leakage else None,
        "leakage_paper": leakage.paper if leakage else None,
        **{f"leakage_{name}": other.strongest for name, other in audit.attributes.items() if name != GENDER},
        **{f"worst_{name}": other.worst for name, other in audit.attributes.items()},
        "eer": audit.verification.eer,
        "fnmr": audit.fairness.fnmr,
        "accuracy": audit.protocol.accuracy if audit.protocol else None,
        "rank_1": audit.identification.rank_1 if audit.identification else None,
    }
    metrics["acc_g"], metrics["eer_v"] = _get_rezgui_metrics(audit)
    if audit.tradeoff:
        metrics["pic"], metrics["pic_paper"] = audit.tradeoff.pic, _compute_rezgui_pic(audit)
    return metrics


def collect_metrics(runs: Sequence[Mapping[str, float | None]]) -> dict[str, list[float]]:
    """Return the values of each metric that has one in all `runs`."""
    values = {name: [value for run in runs if (value := run.get(name)) is not None] for name in runs[0]}
    return {name: column for name, column in values.items() if len(column) == len(runs)}


def summarize_seeds(audits: Sequence[Audit]) -> SeedSummary:
    """Return the mean and standard deviation of each main metric that all `audits`, one for each seed, have."""
    complete = collect_metrics(list(map(get_main_metrics, audits)))
    return SeedSummary(
        seed_count=len(audits),
        mean={name: fmean(column) for name, column in complete.items()},
        std={name: stdev(column) for name, column in complete.items() if len(column) > 1},
        verdicts={
            name: min((audit.attributes[name].verdict for audit in audits), key=VERDICTS_BY_SEVERITY.index)
            for name in audits[0].attributes
        },
    )


def _get_rezgui_metrics(audit: Audit) -> tuple[float | None, float | None]:
    """Return Rezgui et al.'s ACC_G, the mean of their classifiers, and EER_V, the EER on the listed pairs."""
    return audit.leakage.paper if audit.leakage else None, audit.protocol.eer if audit.protocol else None


def _compute_rezgui_pic(audit: Audit) -> float | None:
    (accuracy, eer), (accuracy_before, eer_before) = map(_get_rezgui_metrics, (audit, audit.unprotected or audit))
    if accuracy is None or accuracy_before is None:
        return None
    return compute_tradeoff(accuracy, eer, accuracy_before, eer_before).pic
