"""Rezgui et al.'s Figures 2 and 5 to 7."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, MultipleLocator

from faceveil.evaluation.results import Audit
from faceveil.report.panels import DrawFunction, PanelFigure
from faceveil.report.plots import COLOURS, GREY, MARKERS, PERCENT_FORMATTER, draw_tsne_map
from faceveil.report.rezgui.results import ANGULAR, CLASSIFIER_NAMES, RezguiResults, TradeoffPoint

CHANCE_LEVEL = 0.5
LEAKAGE_NOTE = "ACC_G is the mean balanced accuracy of three gender classifiers, and stronger attackers may exceed it."
# The points of one panel, by training set and method.
PanelPoints = Mapping[tuple[str, str], TradeoffPoint]


def list_figures(results: RezguiResults) -> list[PanelFigure]:
    """Return Figure 2 for each backbone and training set, and Figures 5 to 7 with a column for each backbone."""
    backbones, test_sets, training_sets, methods = (
        list(dict.fromkeys(names)) for names in zip(*results.points, strict=True)
    )
    colours, markers = _assign_styles(methods, COLOURS), _assign_styles(training_sets, MARKERS)

    def create_tradeoff_panel(points: Mapping, prefix: tuple[str, ...], title: str) -> DrawFunction | None:
        selected = {key[len(prefix) :]: point for key, point in points.items() if key[: len(prefix)] == prefix}
        return (
            partial(_draw_tradeoff, points=selected, colours=colours, markers=markers, title=title)
            if selected
            else None
        )

    test_set_colours, averages = _assign_styles(test_sets, COLOURS), results.average_test_sets()
    unprotected_panels = [
        partial(_draw_unprotected, audits=results.unprotected_audits, backbone=backbone, colours=test_set_colours)
        for backbone in backbones
    ]
    test_set_panels = [
        [
            create_tradeoff_panel(results.points, (backbone, name), f"{backbone}, tested on {name}")
            for backbone in backbones
        ]
        for name in test_sets
    ]
    average_panels = [create_tradeoff_panel(averages, (name,), f"{name}, mean over test sets") for name in backbones]
    return [
        *_list_tsne_figures(results),
        PanelFigure("figure-5", "EER_V and each gender classifier's accuracy before protection.", [unprotected_panels]),
        PanelFigure(
            "figure-6",
            f"Each method and training set on each test set, from one seed. Lower left is better. {LEAKAGE_NOTE}",
            test_set_panels,
        ),
        PanelFigure(
            "figure-7",
            f"The mean of Figure 6 over test sets, for each method and single training set. {LEAKAGE_NOTE}",
            [average_panels] if averages else [],
        ),
    ]


def _list_tsne_figures(results: RezguiResults) -> Iterator[PanelFigure]:
    methods = [audit.variant for audit in results.audits]
    method, groups = ANGULAR if ANGULAR in methods else methods[0], defaultdict(list)
    for audit in results.audits:
        if audit.variant == method:
            groups[audit.backbone_name, str(audit.trained_on).replace(" ", "")].append(audit)
    for (backbone, training_set), audits in groups.items():
        sides = {"unprotected": [audit.unprotected or audit for audit in audits], method: audits}
        yield PanelFigure(
            f"figure-2-{backbone}-{training_set}",
            f"t-SNE maps of {backbone}, one sample per subject, before and after {method} trained on {training_set}.",
            [
                [partial(draw_tsne_map, by_class=audit.tsne or {}, title=f"{audit.tested_on}, {side}") for audit in row]
                for side, row in sides.items()
            ],
        )


def _draw_unprotected(
    axes: Axes, audits: Mapping[tuple[str, str], Audit], backbone: str, colours: Mapping[str, str]
) -> None:
    for (audit_backbone, test_set), audit in audits.items():
        if audit_backbone == backbone and audit.leakage and audit.protocol:
            for (name, label), marker in zip(CLASSIFIER_NAMES.items(), MARKERS, strict=False):
                point = audit.protocol.eer or 0, audit.leakage.paper_classifiers[name]
                axes.plot(*point, marker, color=colours[test_set], fillstyle="none", label=f"{test_set}, {label}")
    _configure_axes(axes, f"{backbone}, unprotected", "Gender balanced accuracy")


def _draw_tradeoff(
    axes: Axes, points: PanelPoints, colours: Mapping[str, str], markers: Mapping[str, str], title: str
) -> None:
    for (training_set, method), point in points.items():
        marker = markers[training_set]
        axes.plot(*point.before, marker, color=GREY, fillstyle="none", label="unprotected")
        axes.plot(*point.after, marker, color=colours[method], markersize=5, label=f"{method}, {training_set}")
    _configure_axes(axes, title, "ACC_G (three classifiers)")


def _configure_axes(axes: Axes, title: str, y_label: str) -> None:
    axes.axhline(CHANCE_LEVEL, color=GREY, ls=":", lw=1, label="Chance level")
    lowest_accuracy, highest_eer = min(CHANCE_LEVEL, axes.dataLim.y0), max(axes.dataLim.x1, 0.001)
    axes.set(title=title, xlabel="EER_V", ylabel=y_label)
    axes.set(xlim=(-0.03 * highest_eer, 1.1 * highest_eer), ylim=(lowest_accuracy - 0.04, 1.03))
    axes.xaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]), major_formatter=PERCENT_FORMATTER)
    axes.yaxis.set(major_locator=MultipleLocator(0.1), major_formatter=PERCENT_FORMATTER)


def _assign_styles(names: Iterable[str], styles: Iterable[str]) -> dict[str, str]:
    return dict(zip(names, cycle(styles), strict=False))
