"""The tables of audit results, as rows of text whose first row is the header."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from faceveil.attacks.outcomes import AttackAccuracy
from faceveil.core.attributes import GENDER
from faceveil.evaluation.results import Audit, Leakage, SuspectPair
from faceveil.metrics.results import Differentials, GroupRates, SearchRates
from faceveil.report.error_rates import get_group_rates
from faceveil.report.formatting import (
    HELD_OUT_LEAKAGE,
    MEASURED_LEAKAGE,
    MULTI_TEMPLATE_LEAKAGE,
    TRAINING_LEAKAGE,
    escape_control_characters,
    format_estimate,
    format_number,
    format_percent,
    format_rate,
    get_audit_sides,
    get_backbone_name,
    get_method_name,
)

Table = list[list[str]]
COLUMN_GAP = 3
DATASET_NAMES = {"fitted_people": "the training subjects", "attacker_data": "the auxiliary data"}


def format_text_table(table: Table) -> str:
    """Return `table` as aligned plain text, with the first column to the left and the others to the right."""
    table = [list(map(escape_control_characters, row)) for row in table]
    name_width, *cell_widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        (name.ljust(name_width) + "".join(map(str.rjust, row, (width + COLUMN_GAP for width in cell_widths)))).rstrip()
        for name, *row in table
    )


def build_table_from_columns(first_heading: str, columns: Mapping[str, Mapping[str, str]]) -> Table:
    """Return a table of `columns`, which holds the cells by column heading and then by row name.

    The last column sets the order of the rows, and a missing cell is "n/a".
    """
    row_names = dict.fromkeys(name for cells in reversed(list(columns.values())) for name in cells)
    return [
        [first_heading, *columns],
        *([name, *(cells.get(name, "n/a") for cells in columns.values())] for name in row_names),
    ]


def build_table_by_side(first_heading: str, audit: Audit, build_cells: Callable[[Audit], Mapping[str, str]]) -> Table:
    """Return a table with a column for each side of `audit`, whose cells `build_cells` returns by row name."""
    return build_table_from_columns(
        first_heading, {name: build_cells(side) for name, side in get_audit_sides(audit).items()}
    )


def get_leakage_by_side(audit: Audit, attribute: str) -> dict[str, Leakage]:
    """Return the leakage of `attribute` for each side of `audit` that measured it, by the side's name."""
    return {
        name: side.attributes[attribute]
        for name, side in get_audit_sides(audit).items()
        if attribute in side.attributes
    }


def build_attack_table(audit: Audit, attribute: str) -> Table:
    """Return the balanced accuracy for `attribute` under each attack setting."""

    def build_cells(leakage: Leakage) -> dict[str, str]:
        attacks: dict[str, AttackAccuracy | None] = {MEASURED_LEAKAGE: leakage}
        if leakage.fitted:
            attacks |= {HELD_OUT_LEAKAGE: leakage.new, TRAINING_LEAKAGE: leakage.fitted}
        attacks |= {MULTI_TEMPLATE_LEAKAGE: leakage.multi_template}
        attacks |= {
            f"Averaging {attack.templates} templates ({attack.people:,} subjects)": attack
            for attack in leakage.averaged
        }
        attacks |= {
            f"Trained on {DATASET_NAMES.get(name, name.replace('_', ' '))} alone": attack
            for name, attack in leakage.other_datasets.items()
        }
        cells = {name: format_estimate(attack.strongest, attack.interval) for name, attack in attacks.items() if attack}
        cells["With shuffled labels"] = format_percent(leakage.floor)
        return cells | ({} if leakage.paper is None else {"Rezgui et al.'s classifiers": format_percent(leakage.paper)})

    return build_table_from_columns(
        "Attack", {name: build_cells(leakage) for name, leakage in get_leakage_by_side(audit, attribute).items()}
    )


def build_attacker_table(audit: Audit, attribute: str) -> Table:
    """Return each attacker's balanced accuracy for `attribute`, in descending order."""

    def build_cells(leakage: Leakage) -> dict[str, str]:
        return {
            name: format_percent(value) for name, value in sorted(leakage.attackers.items(), key=lambda item: -item[1])
        }

    return build_table_from_columns(
        "Attacker", {name: build_cells(leakage) for name, leakage in get_leakage_by_side(audit, attribute).items()}
    )


def build_cluster_table(audit: Audit) -> Table:
    """Return how the classes divide between two unsupervised clusters."""

    def build_cells(side: Audit) -> dict[str, str]:
        if side.clusters is None:
            return {}
        shares = {
            f"Share of “{class_name}” in the first cluster": share
            for class_name, share in side.clusters.in_first_cluster.items()
        }
        return {
            name: format_percent(share)
            for name, share in (shares | {"Agreement with labels": side.clusters.agreement}).items()
        }

    return build_table_by_side("Two clusters", audit, build_cells)


def build_failure_table(audit: Audit) -> Table:
    """Return the number of samples that gave no template, and the causes, by class."""
    return [["", "Samples", "Failures to acquire", "Causes"]] + [
        [
            name,
            f"{failures.photos:,}",
            f"{failures.failed:,}",
            ", ".join(f"{count:,} {cause}" for cause, count in failures.causes.items()),
        ]
        for name, failures in (audit.detection_failures or {}).items()
    ]


def build_suspect_table(audit: Audit) -> Table:
    """Return the pairs that suggest label errors, from the unprotected side, whose scores are more reliable."""
    return [["Kind", "Score", "First", "Second"]] + [
        [kind.replace("_", " "), format_number(pair.score, 3), *(_describe_sample(pair, index) for index in (0, 1))]
        for kind, pairs in (audit.unprotected or audit).suspects.items()
        for pair in pairs
    ]


def _describe_sample(pair: SuspectPair, index: int) -> str:
    label = pair.genders[index] or "unlabelled"
    return f"{pair.paths[index] or pair.identities[index]} ({label})" if pair.paths and pair.identities else label


def group_by_backbone(audits: Sequence[Audit]) -> dict[str, list[Audit]]:
    """Return the audits that have a protected side, by backbone name."""
    audits_by_backbone = defaultdict(list)
    for audit in (audit for audit in audits if audit.head or audit.unprotected):
        audits_by_backbone[get_backbone_name(audit)].append(audit)
    return audits_by_backbone


def build_cross_dataset_table(audits: Sequence[Audit]) -> Table:
    """Return the leakage and the EER of each of one backbone's heads, on each test set."""
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for audit in (audit for audit in audits if audit.tested_on is not None):
        leakages = [f"{name} {format_percent(leakage.worst)}" for name, leakage in audit.attributes.items()]
        row_name = f"{get_method_name(audit)}, trained on {audit.trained_on}"
        columns[f"Tested on {audit.tested_on}"][row_name] = ", ".join(
            [*leakages, f"EER {format_percent(audit.verification.eer, 2)}"]
        )
    return build_table_from_columns("Leakage and EER", columns)


def build_timing_table(audits: Sequence[Audit]) -> Table:
    """Return the times in milliseconds for one backbone's heads, with one row for each method."""
    header = [
        "Milliseconds on one core",
        "Extract a template from a crop",
        "of which the head",
        "Compare two templates",
    ]
    if (unprotected_timings := (audits[0].unprotected or audits[0]).milliseconds) is None:
        return [header]
    timings_by_method = {"unprotected": unprotected_timings} | {
        get_method_name(audit): audit.milliseconds for audit in audits if audit.milliseconds
    }
    return [header] + [
        [
            name,
            format_number(unprotected_timings.embed + timings.protect) if unprotected_timings.embed else "n/a",
            format_number(timings.protect, 3),
            format_number(timings.compare, 3),
        ]
        for name, timings in timings_by_method.items()
    ]


def build_verification_table(audit: Audit) -> Table:
    """Return the EER, the TMR at each FMR, their thresholds, d′ and the results on the pair protocol."""

    def build_cells(side: Audit) -> dict[str, str]:
        rates = side.verification
        threshold_label = f"  threshold ({rates.score_name})"
        cells = {
            "EER": format_estimate(rates.eer, rates.eer_interval, 2),
            threshold_label: format_number(rates.threshold, 3),
        }
        for fmr, tmr in rates.tar_at_far.items():
            if fmr in rates.threshold_at_far or tmr is not None:
                cells[f"TMR at FMR {format_rate(fmr)}"] = _format_tmr(tmr)
                cells[f"{threshold_label}, {format_rate(fmr)}"] = format_number(rates.threshold_at_far.get(fmr), 3)
        cells["d′"] = format_number(rates.d_prime)
        if pairs := side.protocol:
            cells[f"10-fold accuracy, {pairs.pairs:,} {pairs.source} pairs"] = format_percent(pairs.accuracy, 2)
            cells["  pairs with an undetected face"] = f"{pairs.undetected_pairs:,}"
        return cells

    return build_table_by_side("", audit, build_cells)


def build_group_table(audit: Audit) -> Table:
    """Return the FNMR, FMR and EER of each group."""
    return [["", "Subjects", "FNMR", "FMR", "EER"]] + [
        [
            label,
            f"{rates.people:,}",
            format_estimate(rates.fnmr, rates.fnmr_interval, 2),
            format_estimate(rates.fmr, rates.fmr_interval, 3),
            format_estimate(rates.eer, rates.eer_interval, 2),
        ]
        for label, rates in _list_group_rows(audit)
    ]


def build_group_detail_table(audit: Audit) -> Table:
    """Return the pair counts, d′ and the TMR at each FMR of each group."""
    fmrs = list(audit.verification.tar_at_far)
    return [["", "Mated + non-mated pairs", "d′", *(f"TMR at FMR {format_rate(fmr)}" for fmr in fmrs)]] + [
        [label, f"{rates.genuine_pairs:,} + {rates.impostor_pairs:,}", format_number(rates.d_prime)]
        + [_format_tmr(rates.tar_at_far[fmr]) for fmr in fmrs]
        for label, rates in _list_group_rows(audit)
    ]


def build_differential_table(audit: Audit) -> Table:
    """Return the demographic differentials FDR, IR and GARBE of each attribute."""

    def get_differentials(side: Audit) -> dict[str, Differentials]:
        gender_by_group = {
            f"{GENDER} within {group}": differentials for group, differentials in side.fairness.by_group.items()
        }
        return {GENDER: side.fairness, **side.fairness.by_attribute, **gender_by_group}

    return [["", "FDR", "IR", "GARBE"]] + [
        [
            _format_row_label(audit, group, side_name),
            *(format_number(value, 3) for value in (differentials.fdr, differentials.ir, differentials.garbe)),
        ]
        for group in get_differentials(audit)
        for side_name, side in get_audit_sides(audit).items()
        if (differentials := get_differentials(side).get(group)) and differentials.fdr is not None
    ]


def build_identification_table(audit: Audit) -> Table:
    """Return the rank-1 rate, FNIR and FPIR, for all subjects and for each group."""

    def get_search_rates(side: Audit) -> dict[str, SearchRates]:
        if (identification := side.identification) is None:
            return {}
        rates_by_group = {
            f"{name}: {key}": rates
            for name, classes in identification.by_attribute.items()
            for key, rates in classes.items()
        }
        return {"All subjects": identification, **rates_by_group}

    return [["", "Subjects", "Rank-1 rate", "FNIR", "FPIR"]] + [
        [
            _format_row_label(audit, key, name),
            f"{rates.people:,}",
            format_estimate(rates.rank_1, rates.rank_1_interval),
            format_estimate(rates.miss_rate, rates.miss_interval),
            format_estimate(rates.false_alarm_rate, rates.false_alarm_interval),
        ]
        for key in get_search_rates(audit)
        for name, side in get_audit_sides(audit).items()
        if (rates := get_search_rates(side).get(key))
    ]


def _list_group_rows(audit: Audit) -> list[tuple[str, GroupRates]]:
    """Return (row label, rates) for each group and side. The sides of one group are adjacent."""

    def get_rates_by_group(side: Audit) -> dict[str, GroupRates]:
        class_rates = {
            f"{attribute}: {class_name}": rates
            for attribute, classes in get_group_rates(side).items()
            for class_name, rates in classes.items()
        }
        return class_rates | {
            f"{group}, {class_name}": rates
            for group, fairness in side.fairness.by_group.items()
            for class_name, rates in fairness.classes.items()
            if rates.photos
        }

    rates_by_side = {name: get_rates_by_group(side) for name, side in get_audit_sides(audit).items()}
    return [
        (_format_row_label(audit, group, side_name), rates[group])
        for group in get_rates_by_group(audit)
        for side_name, rates in rates_by_side.items()
        if group in rates
    ]


def _format_row_label(audit: Audit, group: str, side: str) -> str:
    return f"{group}, {side.lower()}" if audit.unprotected else group


def _format_tmr(tmr: float | None) -> str:
    return "too few pairs" if tmr is None else format_percent(tmr, 2)
