"""The plots of audit results.

A `draw_` function draws on the given axes, labels its lines, and leaves the legend to its caller. A `render_`
function returns SVG data URLs for the HTML report.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from faceveil.evaluation.differences import SIGNIFICANCE_LEVEL
from faceveil.evaluation.results import Audit, Leakage
from faceveil.evaluation.verdicts import get_hidden_attributes
from faceveil.methods.record import Trial
from faceveil.metrics.results import Histogram, VerificationRates
from faceveil.metrics.significance import compute_trend_p_value
from faceveil.report.error_rates import get_group_rates
from faceveil.report.figures import render_svg_figure
from faceveil.report.formatting import (
    HELD_OUT_LEAKAGE,
    LEAKAGE,
    TRAINING_LEAKAGE,
    TUNING_ESTIMATE,
    escape_control_characters,
    get_audit_sides,
    get_method_name,
)
from faceveil.report.tables import get_leakage_by_side

# Okabe and Ito's palette and three of Tol's colours, which colour-blind readers can distinguish.
COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255", "#999933", "#332288")
GREY, MARKERS = "#666666", "os^Dv<>PXh"
# A logarithmic axis cannot show an EER of 0.
MIN_PLOTTED_EER = 1e-4
# More labels than this would overlap.
MAX_TICK_COUNT = 4
PERCENT_FORMATTER = FuncFormatter(lambda value, _: f"{100 * value:g} %")
COUNT_FORMATTER = FuncFormatter(lambda value, _: f"{value:,.0f}")
# Kendall's test needs at least this many points to reach `SIGNIFICANCE_LEVEL`.
MIN_TRIAL_COUNT = 5
ALL_SUBJECTS = "all subjects"
# The legend's term for each field of a Histogram.
PAIR_LABELS = {"genuine": "mated", "impostor": "non-mated"}


def set_log_ticks(axis: Axis, formatter: FuncFormatter) -> None:
    """Set ticks that do not overlap on a logarithmic `axis`. Call this after drawing, as it uses the limits."""
    low, high = axis.get_view_interval()
    decades = np.log10(high / low)
    steps = (1, 2, 5) if 3 * decades <= MAX_TICK_COUNT else (1, 3) if 2 * decades <= MAX_TICK_COUNT else (1,)
    powers = np.arange(np.floor(np.log10(high)), np.floor(np.log10(low)) - 1, -np.ceil(decades / MAX_TICK_COUNT))
    ticks = sorted(tick for tick in np.outer(10**powers, steps).ravel() if low <= tick <= high)
    locator = MaxNLocator(MAX_TICK_COUNT - 1) if decades < 1 else FixedLocator(ticks)
    axis.set(major_locator=locator, major_formatter=formatter, minor_locator=NullLocator())


def draw_learning_curves(axes: Axes, leakage_by_name: Mapping[str, Leakage], attribute: str) -> None:
    """Draw the measured and extrapolated leakage of `attribute` against the attacker's training subject count."""
    for (name, leakage), colour in zip(leakage_by_name.items(), cycle(COLOURS), strict=False):
        measured = [(point.attacker_people, point.strongest, *point.interval) for point in leakage.by_training_size]
        extrapolated = [(point.attacker_people, point.projected, *point.interval) for point in leakage.projected_curve]
        for points, style, kind in ((measured, "o-", "measured"), (extrapolated, "--", "extrapolated")):
            if points:
                subject_counts, accuracies, low, high = np.transpose(points)
                axes.plot(
                    subject_counts,
                    accuracies,
                    style,
                    color=colour,
                    markersize=4,
                    label=_escape_legend_label(f"{name}, {kind}"),
                )
                axes.fill_between(subject_counts, low, high, color=colour, alpha=0.13, lw=0)
    axes.set(xscale="log", xlabel="Subjects in the attacker's training data")
    set_log_ticks(axes.xaxis, COUNT_FORMATTER)
    chance_level = min(leakage.chance for leakage in leakage_by_name.values())
    last = list(leakage_by_name.values())[-1]
    metric_name = LEAKAGE if not last.fitted else HELD_OUT_LEAKAGE if last.new else TRAINING_LEAKAGE
    label = f"{metric_name} of {escape_control_characters(attribute)}\nwith known subjects"
    _configure_leakage_axis(axes, label, chance_level)


def draw_det(axes: Axes, by_side: Mapping[str, Mapping[str, VerificationRates]]) -> None:
    """Draw DET curves from rates by side and class, in a colour for each class. The last side's lines are solid."""
    for (side, classes), style in zip(reversed(list(by_side.items())), cycle(("-", "--", ":")), strict=False):
        for (name, rates), colour in zip(classes.items(), cycle(COLOURS), strict=False):
            if points := [(point.fmr, point.fnmr) for point in rates.det if point.fmr and point.fnmr]:
                axes.plot(
                    *np.transpose(points),
                    style,
                    color=colour,
                    label=_escape_legend_label(f"{name}, {side.lower()}" if side else name),
                )
    axes.set(xlabel="FMR", ylabel="FNMR")
    if axes.lines:
        axes.set(xscale="log", yscale="log")
        set_log_ticks(axes.xaxis, PERCENT_FORMATTER)
        set_log_ticks(axes.yaxis, PERCENT_FORMATTER)
    else:
        axes.set(xticks=[], yticks=[], title="No threshold has a non-zero FMR and FNMR")


def draw_histograms(axes: Axes, by_class: Mapping[str, Histogram | None], title: str = "") -> None:
    """Draw the mated (solid) and non-mated (dotted) score distributions of each class."""
    for (name, histogram), colour in zip(by_class.items(), cycle(COLOURS), strict=False):
        for kind, frequencies in histogram or ():
            centres = np.linspace(-1, 1, 2 * len(frequencies) + 1)[1::2]
            axes.plot(
                centres,
                frequencies,
                "-" if kind == "genuine" else ":",
                color=colour,
                label=_escape_legend_label(f"{name}, {PAIR_LABELS[kind]}"),
            )
    axes.set(
        title=escape_control_characters(title), xlabel="Score", xticks=[-0.5, 0, 0.5, 1], yticks=[], xlim=(-0.6, 1)
    )


def draw_tsne_map(axes: Axes, by_class: Mapping[str, Sequence[tuple[float, float]]], title: str = "") -> None:
    """Draw each class's two-dimensional t-SNE points."""
    for (name, points), colour in zip(by_class.items(), cycle(COLOURS), strict=False):
        axes.plot(*np.reshape(points, (-1, 2)).T, ".", markersize=4, color=colour, label=_escape_legend_label(name))
    axes.set(title=escape_control_characters(title), xticks=[], yticks=[])


def draw_audited_heads(axes: Axes, audits: Sequence[Audit]) -> None:
    """Draw the primary attribute's leakage against the EER, with colours by method and markers by test set.

    With one test set, the markers also distinguish the methods, so that the plot is legible in greyscale.
    """
    colours, has_several_test_sets = _assign_method_colours(audits), len({audit.tested_on for audit in audits}) > 1
    markers: dict[str | None, str] = defaultdict(lambda: MARKERS[len(markers) % len(MARKERS)])
    for audit in audits:
        for side in get_audit_sides(audit).values():
            if (eer := side.verification.eer) is not None and (leakage := side.primary_leakage):
                name = get_method_name(audit) if side is audit else "unprotected"
                label = f"{name}, on {audit.tested_on}" if has_several_test_sets else name
                point = (
                    max(eer, MIN_PLOTTED_EER),
                    leakage.worst,
                    markers[audit.tested_on if has_several_test_sets else name],
                )
                fill = "full" if side is audit else "none"
                axes.plot(*point, color=colours.get(name, GREY), fillstyle=fill, label=_escape_legend_label(label))
    attribute = next((name for audit in audits for name in audit.attributes), "no attribute")
    _configure_tradeoff_axes(axes, audits, "Audited heads", LEAKAGE, attribute)


def get_informative_trials(audit: Audit) -> list[Trial]:
    """Return the head's tuning trials if their leakage has a significant trend with the EER, and otherwise none."""
    trials = audit.head.selection.tried if audit.head and audit.head.selection else []
    if len(trials) < MIN_TRIAL_COUNT:
        return []
    p_value = compute_trend_p_value([trial.eer for trial in trials], [trial.leakage for trial in trials])
    return trials if p_value < SIGNIFICANCE_LEVEL else []


def draw_trials(axes: Axes, audits: Sequence[Audit]) -> None:
    """Draw the estimated leakage against the EER of the informative tuning trials, for one head of each method."""
    # The audited heads' plot gives the first marker to the unprotected templates.
    for (name, colour), marker in zip(_assign_method_colours(audits).items(), cycle(MARKERS[1:]), strict=False):
        method_trials = (get_informative_trials(audit) for audit in audits if get_method_name(audit) == name)
        if trials := next(filter(None, method_trials), None):
            points = sorted((max(trial.eer, MIN_PLOTTED_EER), trial.leakage) for trial in trials)
            axes.plot(
                *np.transpose(points), marker=marker, markersize=3, color=colour, label=_escape_legend_label(name)
            )
    tuned_heads = [audit.head for audit in audits if audit.head and get_informative_trials(audit)]
    attributes = dict.fromkeys(name for head in tuned_heads for name in get_hidden_attributes(head)[:1])
    metric_name, attribute = f"{TUNING_ESTIMATE} of the\nleakage", " or ".join(attributes) or "the hidden attribute"
    _configure_tradeoff_axes(axes, audits, "Every strength that tuning tried", metric_name, attribute)


def render_learning_curves(audit: Audit, attribute: str) -> str:
    """Return the plot of the learning curves for `attribute`."""
    leakage_by_side = get_leakage_by_side(audit, attribute)
    return render_svg_figure(partial(draw_learning_curves, leakage_by_name=leakage_by_side, attribute=attribute))


def render_det_curves(audit: Audit) -> str:
    """Return the plot of the DET curves by side and class."""
    return render_svg_figure(
        partial(draw_det, by_side={name: get_class_rates(side) for name, side in get_audit_sides(audit).items()})
    )


def render_score_distributions(audit: Audit) -> list[str]:
    """Return a plot of the score distributions for each side of `audit`."""
    return [
        render_histograms({name: {key: rates.histogram for key, rates in get_class_rates(side).items()}})
        for name, side in get_audit_sides(audit).items()
    ]


def render_histograms(by_title: Mapping[str, Mapping[str, Histogram | None]]) -> str:
    """Return a plot with a panel for each title, which shows each class's mated and non-mated scores."""
    return render_svg_figure(
        *(partial(draw_histograms, by_class=by_class, title=title) for title, by_class in by_title.items())
    )


def render_tsne_maps(audit: Audit) -> list[str]:
    """Return a t-SNE plot for each side of `audit` that has one."""
    return [
        render_svg_figure(partial(draw_tsne_map, by_class=side.tsne, title=name))
        for name, side in get_audit_sides(audit).items()
        if side.tsne
    ]


def render_audited_heads(audits: Sequence[Audit]) -> str:
    """Return the plot of the audited heads' leakage against their EER."""
    return render_svg_figure(partial(draw_audited_heads, audits=audits))


def render_trials(audits: Sequence[Audit]) -> str:
    """Return the plot of the tuning trials, or "" if no head has informative ones."""
    return render_svg_figure(partial(draw_trials, audits=audits)) if any(map(get_informative_trials, audits)) else ""


def get_class_rates(audit: Audit) -> Mapping[str, VerificationRates]:
    """Return the rates of each class of the first attribute, or those of all subjects if there are no labels."""
    by_attribute = get_group_rates(audit)
    return next(iter(by_attribute.values())) if by_attribute else {ALL_SUBJECTS: audit.verification}


def _escape_legend_label(label: str) -> str:
    """Escape control characters, and a leading underscore, for which matplotlib would omit the label."""
    return escape_control_characters(f" {label}" if label.startswith("_") else label)


def _assign_method_colours(audits: Sequence[Audit]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(map(get_method_name, audits)), cycle(COLOURS), strict=False))


def _configure_leakage_axis(axes: Axes, label: str, chance_level: float) -> None:
    axes.axhline(chance_level, color=GREY, ls=":", lw=1, label="Chance level")
    axes.set(ylabel=label, ylim=(chance_level - 0.04, 1.02))
    axes.yaxis.set_major_formatter(PERCENT_FORMATTER)


def _configure_tradeoff_axes(axes: Axes, audits: Sequence[Audit], title: str, metric_name: str, attribute: str) -> None:
    axes.set(title=title, xlabel="EER")
    if axes.lines:
        axes.set_xscale("log")
        set_log_ticks(axes.xaxis, PERCENT_FORMATTER)
    chance_level = min((leakage.chance for audit in audits if (leakage := audit.primary_leakage)), default=0.5)
    _configure_leakage_axis(axes, f"{metric_name} of {escape_control_characters(attribute)}", chance_level)
