"""Figures that are grids of panels, and the output directory of a published paper's numbered tables and figures."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from faceveil.report.comparison_tables import Cell, ComparisonTable
from faceveil.report.csv_files import write_csv
from faceveil.report.figures import (
    HANDLE_CHARACTER_COUNT,
    LEGEND_CHARACTER_WIDTH,
    METADATA,
    MM_PER_INCH,
    PRINT_LEGEND_ROW_HEIGHT,
    PRINT_STYLE,
)
from faceveil.report.formatting import escape_control_characters
from faceveil.report.latex import GUTTER_MM, PAGE_WIDTH_MM, format_tabular

# In inches: one row of panels with its title and its axis labels, and the minimum for all rows together.
PANEL_ROW_HEIGHT, MIN_PANELS_HEIGHT = 1.9, 2.5
SYNTHETIC_NOTE = "From synthetic faces"
DrawFunction = Callable[[Axes], object]


@dataclass(frozen=True)
class PanelFigure:
    """A figure for print.

    Attributes:
        name: The stem of the figure's file names.
        caption: The sentences that explain the figure.
        panels: The function that draws each panel, by row and then by column. None leaves a panel empty.
    """

    name: str
    caption: str
    panels: Sequence[Sequence[DrawFunction | None]]


def build_number_cell(value: float | None, number_format: str, factor: float = 1) -> Cell:
    """Return a cell that holds `value`, and displays `factor * value` in `number_format`, or "n/a" for None."""
    return Cell("n/a" if value is None else format(factor * value, number_format), value)


def write_numbered_outputs(
    tables: Sequence[ComparisonTable],
    figures: Sequence[PanelFigure],
    output_directory: Path,
    column_mm: float,
    is_synthetic: bool,
    note: str = "",
) -> None:
    """Write each non-empty table as LaTeX and CSV, each figure as PDF and SVG, and all captions to `captions.txt`.

    Args:
        tables: The tables.
        figures: The figures. One with several columns of panels spans two text columns, if the page has two.
        output_directory: It is created if it does not exist.
        column_mm: The width of a text column in millimetres.
        is_synthetic: Whether the results come from synthetic faces, which every output then states.
        note: A further limitation that every LaTeX table and every figure states.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    notes = [text for text in (SYNTHETIC_NOTE * is_synthetic, note) if text]
    captions = {}
    for table in (table for table in tables if table.rows):
        write_csv(
            [row | {"drawn": is_synthetic} for row in table.to_tidy_rows()], output_directory / f"{table.name}.csv"
        )
        (output_directory / f"{table.name}.tex").write_text(format_tabular(table, ". ".join(notes)), encoding="utf-8")
        captions[table.name] = table.caption
    for figure in (figure for figure in figures if figure.panels):
        _save_panel_figure(figure, output_directory, column_mm, "\n".join(notes))
        captions[figure.name] = figure.caption
    lines = (f"{name}: {escape_control_characters(caption)}\n" for name, caption in sorted(captions.items()))
    (output_directory / "captions.txt").write_text("".join(lines), encoding="utf-8")


def _save_panel_figure(specification: PanelFigure, output_directory: Path, column_mm: float, title: str) -> None:
    row_count, column_count = len(specification.panels), len(specification.panels[0])
    spanned_mm = 2 * column_mm + GUTTER_MM
    width = (spanned_mm if column_count > 1 and spanned_mm < PAGE_WIDTH_MM else column_mm) / MM_PER_INCH
    with matplotlib.rc_context(PRINT_STYLE), matplotlib.rc_context({"axes.titlesize": 8}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(layout="constrained")
        handle_by_label: dict[str, Artist] = {}
        for row, column in ((row, column) for row in range(row_count) for column in range(column_count)):
            if draw := specification.panels[row][column]:
                draw(axes := figure.add_subplot(row_count, column_count, row * column_count + column + 1))
                handles, labels = axes.get_legend_handles_labels()
                handle_by_label |= dict(zip(labels, handles, strict=True))
        entry_length = HANDLE_CHARACTER_COUNT + max(map(len, handle_by_label), default=0)
        legend_column_count = max(1, int(width / LEGEND_CHARACTER_WIDTH) // entry_length)
        if handle_by_label:
            figure.legend(
                handle_by_label.values(),
                handle_by_label,
                loc="outside lower center",
                ncols=legend_column_count,
                columnspacing=1,
            )
        if title:
            figure.suptitle(title, fontsize="medium")
        text_row_count = math.ceil(len(handle_by_label) / legend_column_count) + len(title.splitlines())
        panels_height = max(MIN_PANELS_HEIGHT, PANEL_ROW_HEIGHT * row_count)
        figure.set_size_inches(width, panels_height + PRINT_LEGEND_ROW_HEIGHT * text_row_count)
        for suffix, metadata in METADATA.items():
            figure.savefig(output_directory / f"{specification.name}{suffix}", metadata=metadata)
