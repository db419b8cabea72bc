"""The summary of a head's record for the terminal."""

from faceveil.core.attributes import GENDER
from faceveil.core.records import Protection
from faceveil.core.templates import SYNTHETIC_DATA_NOTE
from faceveil.evaluation.verdicts import get_hidden_attributes
from faceveil.methods import get_score_name
from faceveil.methods.record import HeadRecord, HeldOutMetrics, ModelledAccuracy, Thresholds
from faceveil.metrics.results import COSINE_SIMILARITY
from faceveil.metrics.tail import DEFAULT_FPIR
from faceveil.report.advice import describe_key_status
from faceveil.report.error_rates import format_thresholds, sort_by_descending_fmr
from faceveil.report.formatting import (
    format_chance_level,
    format_counts,
    format_estimate,
    format_list,
    format_percent,
    format_rate,
)
from faceveil.report.terminal import wrap_text
from faceveil.report.tuning_advice import list_tuning_advice

# The (label, text) pairs of a two-column summary.
LabelledRows = list[tuple[str, str]]
LABEL_WIDTH = 12


def format_labelled_rows(rows: LabelledRows) -> str:
    """Return `rows` as two aligned columns. A row with empty text is omitted."""
    return "\n".join(wrap_text(text, f"{label:<{LABEL_WIDTH - 1}} ") for label, text in rows if text)


def format_fit_summary(record: HeadRecord) -> str:
    """Return the terminal summary of a head: its method, leakage, error rates, thresholds, key and advice."""
    strength = "".join(f", {name} {value}" for name, value in record.strength.items())
    score_name = get_score_name(Protection(method=record.method, layout=record.layout))
    rows = [("Method", record.method + strength), *build_leakage_rows(record.held_out, get_hidden_attributes(record))]
    rows += [
        *build_accuracy_rows(record.get_thresholds(), score_name),
        *_build_search_rows(record),
        ("Key", describe_key_status(record)),
    ]
    notes = [*list_tuning_advice(record), *([SYNTHETIC_DATA_NOTE] if record.drawn else [])]
    return "\n".join([format_labelled_rows(rows), *map(wrap_text, notes)])


def build_leakage_rows(held_out: HeldOutMetrics | None, hidden_attributes: list[str]) -> LabelledRows:
    """Return the summary rows for the recorded leakage, and one for any of `hidden_attributes` that has none."""
    rows: LabelledRows = []
    if held_out and held_out.attributes is None:
        rows.append(
            (
                "Leakage",
                f"{GENDER}: {format_estimate(held_out.leakage, held_out.interval)}, by an older and weaker audit",
            )
        )
        hidden_attributes = []
    leakage_by_attribute = (held_out and held_out.attributes) or {}
    for name, leakage in leakage_by_attribute.items():
        label_note = ", model-labelled estimate" if leakage.model_labelled else ""
        rows += [
            (
                "Leakage",
                f"{name}{label_note}, with a chance level of {format_chance_level(leakage.chance)} "
                f"({format_counts(leakage.people)})",
            ),
            ("  held-out", f"{format_estimate(leakage.leakage, leakage.interval)} on held-out subjects"),
            (
                "  training",
                f"{format_estimate(leakage.fitted, leakage.fitted_interval)} on training subjects"
                if leakage.fitted
                else "",
            ),
            ("  estimate", f"{format_estimate(leakage.projected, leakage.projected_interval)} extrapolated leakage"),
        ]
    if unmeasured_attributes := [name for name in hidden_attributes if name not in leakage_by_attribute]:
        rows.append(
            (
                "Unmeasured",
                f"{format_list(unmeasured_attributes)}: hidden, but the remaining leakage was not measured. Audit the "
                "head.",
            )
        )
    return rows


def build_accuracy_rows(metrics: Thresholds | None, score_name: str = COSINE_SIMILARITY) -> LabelledRows:
    """Return the summary rows for the EER, the FNMR at each FMR, and the thresholds on the score `score_name`."""
    if metrics is None:
        return []
    rows, unprotected_fnmrs = [], metrics.unprotected_fnmr_at_far or {}
    intervals = metrics.fnmr_interval_at_far or {}
    if isinstance(metrics, HeldOutMetrics) and metrics.eer is not None and metrics.unprotected_eer is not None:
        rows.append(
            (
                "EER",
                f"{format_percent(metrics.eer, 2)}, against {format_percent(metrics.unprotected_eer, 2)} unprotected",
            )
        )
    for index, (fmr, fnmr) in enumerate(sort_by_descending_fmr(metrics.fnmr_at_far)):
        comparison = (
            f", against {format_percent(unprotected_fnmrs[fmr], 2)} unprotected" if fmr in unprotected_fnmrs else ""
        )
        text = f"{format_estimate(fnmr, intervals.get(fmr), 2)} at {format_rate(fmr)} FMR{comparison}"
        rows.append(("" if index else "FNMR", text))
    thresholds = format_thresholds(metrics.threshold, metrics.threshold_at_far)
    return [*rows, *_build_modelled_rows(metrics.modelled), ("Threshold", thresholds and f"{score_name}: {thresholds}")]


def _build_search_rows(record: HeadRecord) -> LabelledRows:
    """Return the row of the identification threshold for a gallery of the training subjects."""
    if (tail := record.get_thresholds().non_mated_tail) is None:
        return []
    subject_count = sum(record.people.values())
    result = tail.compute_gallery_threshold(DEFAULT_FPIR, subject_count)
    return [
        (
            "Search",
            f"threshold {result.threshold:.3f} for {subject_count:,} subjects, at an FPIR of "
            f"{format_estimate(DEFAULT_FPIR, result.false_alarm_interval)}",
        )
    ]


def _build_modelled_rows(modelled: ModelledAccuracy | None) -> LabelledRows:
    """Return the rows of the modelled FNMR, where no FNMR was measured for the way in which subjects are enrolled."""
    if modelled is None or (modelled.has_mated_pairs and modelled.enrollment_samples == 1):
        return []
    text = f"{format_percent(modelled.fnmr)} at {format_rate(modelled.fmr)} FMR"
    if modelled.enrollment_samples > 1:
        text += f", with {modelled.enrollment_samples} samples averaged in each reference"
    if modelled.has_mated_pairs:
        return [("Modelled", f"FNMR {text}")]
    by_score = ", ".join(f"{format_percent(fnmr)} at {score}" for score, fnmr in modelled.fnmr_by_score.items())
    return [
        ("Modelled", f"FNMR by a mated pair's unprotected cosine similarity: {by_score}"),
        ("", f"That is {text}, if your mated scores are like LFW's. The store has too few mated pairs to measure it."),
    ]
