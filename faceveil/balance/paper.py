"""The tables and figures of Albiero et al. 2020, from the balance study's evaluations."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from faceveil.balance.params import BalanceParams
from faceveil.balance.results import Estimate, ResultCell, ResultGrid, estimate_gender_specific_tmr
from faceveil.balance.subsets import BALANCED, CONTROL, FULL, MALE_FRACTIONS
from faceveil.core.records import Json
from faceveil.io.genders import FEMALE, GENDERS, MALE
from faceveil.report.comparison_tables import Cell, ComparisonTable
from faceveil.report.formatting import escape_control_characters, format_percent, format_rate
from faceveil.report.panels import PanelFigure, build_number_cell, write_numbered_outputs
from faceveil.report.plots import COLOURS, PERCENT_FORMATTER, draw_histograms

# The width of a text column in the paper's two-column format.
COLUMN_MM = 83
SIZE_HEADINGS = {
    "male_people": "Male subjects",
    "female_people": "Female subjects",
    "male_photos": "Male samples",
    "female_photos": "Female samples",
}
GENDER_COLOURS = dict(zip(GENDERS, COLOURS, strict=False))
RING_WIDTH = 0.32


def write_albiero_outputs(grid: ResultGrid, plan: Json, params: BalanceParams, output_directory: Path) -> None:
    """Write the paper's Tables 1 to 8 and Figures 4 to 6 to `output_directory`, as LaTeX, CSV, PDF and SVG."""
    tables = [
        _build_size_table(plan),
        _build_validation_table(grid, params),
        _build_tmr_table("table-4", grid, params, [FULL, BALANCED, CONTROL]),
        _build_tmr_table("tables-5-8", grid, params, list(MALE_FRACTIONS)),
        _build_cluster_table(grid),
    ]
    figures = [_create_distribution_figure(grid, params), _create_matcher_figure(grid, params)]
    figures += _list_cluster_figures(grid, params)
    note = "Quick mode: only a head was trained" if params.network == "head" else ""
    write_numbered_outputs(tables, figures, output_directory, COLUMN_MM, plan["drawn"], note)


def _build_size_table(plan: Json) -> ComparisonTable:
    rows: dict[tuple[str, ...], dict[str, Cell]] = {
        (train_set, description["labels"], subset): {
            heading: build_number_cell(sizes[key], ",") for key, heading in SIZE_HEADINGS.items()
        }
        for train_set, description in plan["train_sets"].items()
        for subset, sizes in description["subsets"].items()
    }
    return ComparisonTable("tables-1-2", "The training subsets.", ("Training set", "Labels", "Subset"), rows)


def _build_validation_table(grid: ResultGrid, params: BalanceParams) -> ComparisonTable:
    rows: dict[tuple[str, ...], dict[str, Cell]] = {}
    for train_set in params.train_sets:
        for loss, cells in grid[train_set, params.test_sets[0]].items():
            for subset in (subset for subset in cells if subset != "untrained"):
                tmr = cells[subset].validation_tmr
                rows.setdefault((train_set, subset), {})[loss] = build_number_cell(tmr, ".2f", 100)
    caption = (
        f"TMR (%) at an FMR of 0.1 % on the validation set {params.validation_set}, as the mean over seeds. The "
        "checkpoints were selected by this value, so it is optimistic."
    )
    return ComparisonTable("table-3", caption, ("Training set", "Subset"), rows)


def _build_tmr_table(name: str, grid: ResultGrid, params: BalanceParams, subsets: list[str]) -> ComparisonTable:
    rows: dict[tuple[str, ...], dict[str, Cell]] = {}
    for (train_set, test_set), cells_by_loss in grid.items():
        for loss, cells in cells_by_loss.items():
            for subset in (subset for subset in subsets if subset in cells):
                estimates = {gender: cells[subset].estimate_tmr(gender) for gender in (MALE, FEMALE)}
                for gender, estimate in (estimates | {"mean": cells[subset].mean_tmr}).items():
                    rows.setdefault((test_set, train_set, loss, gender), {})[subset] = _build_estimate_cell(estimate)
    caption = f"TMR (%) at an FMR of {format_rate(params.far)}, by training subset. The CSV file has 95 % intervals."
    return ComparisonTable(name, caption, ("Test set", "Training set", "Loss", "Gender"), rows)


def _build_estimate_cell(estimate: Estimate) -> Cell:
    mean, half_width = estimate.mean, estimate.half_width
    interval = None if mean is None or half_width is None else (max(0, mean - half_width), min(1, mean + half_width))
    return Cell(build_number_cell(mean, ".2f", 100).text, mean, interval)


def _build_cluster_table(grid: ResultGrid) -> ComparisonTable:
    rows: dict[tuple[str, ...], dict[str, Cell]] = {
        (train_set, test_set, loss): {
            f"{gender.capitalize()} subjects in cluster 1 (%)": build_number_cell(
                _get_cluster_shares(cells[BALANCED]).get(gender), ".1f", 100
            )
            for gender in GENDERS
        }
        for (train_set, test_set), cells_by_loss in grid.items()
        for loss, cells in cells_by_loss.items()
    }
    return ComparisonTable("figure-6", "The values of Figure 6.", ("Training set", "Test set", "Loss"), rows)


def _create_distribution_figure(grid: ResultGrid, params: BalanceParams) -> PanelFigure:
    loss = "combined-margin" if "combined-margin" in params.losses else params.losses[0]

    def create_panel(train_set: str, test_set: str) -> partial:
        cells = grid[train_set, test_set][loss]
        subset = CONTROL if CONTROL in cells else FULL
        histograms = {gender: cells[subset].get_histogram(gender) for gender in GENDERS}
        return partial(draw_histograms, by_class=histograms, title=f"{train_set} {subset}, tested on {test_set}")

    return PanelFigure(
        "figure-4",
        f"Mated and non-mated scores under the {loss} loss, from one seed, for equal numbers of training subjects.",
        [[create_panel(train_set, test_set) for train_set in params.train_sets] for test_set in params.test_sets],
    )


def _create_matcher_figure(grid: ResultGrid, params: BalanceParams) -> PanelFigure:
    return PanelFigure(
        "figure-5",
        f"The mean of the male and female TMRs at an FMR of {format_rate(params.far)}, with 95 % intervals.",
        [
            [
                partial(_draw_matchers, cells_by_loss=grid[name, test_set], title=f"{name}, tested on {test_set}")
                for name in params.train_sets
            ]
            for test_set in _list_test_sets(grid)
        ],
    )


def _draw_matchers(axes: Axes, cells_by_loss: Mapping[str, Mapping[str, ResultCell]], title: str) -> None:
    estimates_by_label = {
        "One matcher (Balanced)": [cells[BALANCED].mean_tmr for cells in cells_by_loss.values()],
        "Two matchers (F100, M100)": list(map(estimate_gender_specific_tmr, cells_by_loss.values())),
    }
    positions = np.arange(len(cells_by_loss))
    for (label, estimates), offset, colour in zip(estimates_by_label.items(), (-0.2, 0.2), COLOURS[4:], strict=False):
        means, half_widths = np.array([(estimate.mean, estimate.half_width) for estimate in estimates], float).T
        axes.bar(positions + offset, means, 0.4, yerr=half_widths, color=colour, label=label)
        for position in positions[np.isnan(means)]:
            axes.text(position + offset, 0.05, "No result", rotation=90, ha="center")
    axes.set_xticks(positions, list(cells_by_loss))
    axes.set(title=escape_control_characters(title), ylabel="TMR", xlim=(-0.6, len(positions) - 0.4), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PERCENT_FORMATTER)


def _list_cluster_figures(grid: ResultGrid, params: BalanceParams) -> Iterator[PanelFigure]:
    for train_set in params.train_sets:
        yield PanelFigure(
            f"figure-6-{train_set}",
            f"Two hierarchical clusters of each test set and group, after training on {train_set} Balanced, from one "
            "seed. The outer ring is cluster 1 and the inner ring is cluster 2. Both genders have equal weight.",
            [
                [
                    partial(_draw_clusters, shares=_get_cluster_shares(cells[BALANCED]), title=f"{test_set}, {loss}")
                    for loss, cells in grid[train_set, test_set].items()
                ]
                for test_set in _list_test_sets(grid)
            ],
        )


def _draw_clusters(axes: Axes, shares: Mapping[str, float], title: str) -> None:
    """Draw each cluster as a ring of genders. `shares` is the fraction of each gender that is in cluster 1."""
    axes.set(title=escape_control_characters(title), frame_on=False, xticks=[], yticks=[], xlabel="No result")
    if not shares:
        return
    outer_shares = np.array([shares[gender] for gender in GENDERS])
    for radius, ring_shares in ((1.2, outer_shares), (1.15 - RING_WIDTH, 1 - outer_shares)):
        wedges, *_ = axes.pie(
            ring_shares, radius=radius, colors=list(GENDER_COLOURS.values()), wedgeprops={"width": RING_WIDTH}
        )
    for wedge, gender in zip(wedges, GENDERS, strict=True):
        wedge.set_label(gender)
    axes.set_xlabel(
        f"Outer: {format_percent(shares[FEMALE])} of women\nInner: {format_percent(1 - shares[MALE])} of men"
    )


def _get_cluster_shares(cell: ResultCell) -> dict[str, float]:
    return cell.first_results.get("in_first_cluster", {})


def _list_test_sets(grid: ResultGrid) -> list[str]:
    return list(dict.fromkeys(test_set for _, test_set in grid))
