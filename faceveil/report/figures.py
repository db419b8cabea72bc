"""Layout and export of matplotlib figures: SVG data URLs for the HTML report, and PDF and SVG files for print."""

import base64
import io
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from faceveil.report.formatting import escape_control_characters

# A `$` in a user's label must not start mathtext. The fixed salt makes the SVG output reproducible.
STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "faceveil",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
# In inches, narrow enough for a phone. Fixed margins avoid matplotlib's layout engines, which draw everything twice.
PANEL_WIDTH, AXES_HEIGHT, LEGEND_ROW_HEIGHT = 4.2, 2.1, 0.19
LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 0.85, 0.25, 0.3, 0.5
# In characters: the longest label of which two fit side by side, and the longest that fits at all.
MAX_TWO_COLUMN_LABEL_LENGTH, MAX_LABEL_LENGTH = 24, 56

MM_PER_INCH = 25.4
# Journals ask for about 8 points, and for fonts that are embedded as outlines.
PRINT_STYLE = STYLE | {"font.size": 8, "legend.fontsize": 7, "pdf.fonttype": 42, "lines.linewidth": 1.2}
# The height of the axes as a fraction of the figure's width.
PRINT_ASPECT_RATIO = 0.68
# In inches.
PRINT_LEGEND_ROW_HEIGHT, LEGEND_CHARACTER_WIDTH = 0.15, 0.058
# The width of a legend entry's line and gap, in characters.
HANDLE_CHARACTER_COUNT = 7
# Without a date, the same figure gives the same bytes.
METADATA = {".pdf": {"CreationDate": None, "Creator": None}, ".svg": {"Date": None, "Creator": None}}


def render_svg_figure(*draw_functions: Callable[[Axes], object]) -> str:
    """Return an SVG data URL of a figure with one panel for each of `draw_functions`.

    The first panel's legend is below the panels, where it cannot cover a curve.
    """
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # The text stays text, and the browser has fonts that matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure()
        panels = figure.subplots(1, len(draw_functions), squeeze=False)[0]
        for draw, axes in zip(draw_functions, panels, strict=True):
            draw(axes)
        line_by_label = {
            _truncate_label(escape_control_characters(label), MAX_LABEL_LENGTH): line
            for line, label in zip(*panels[0].get_legend_handles_labels(), strict=True)
        }
        column_count = 2 if all(len(label) <= MAX_TWO_COLUMN_LABEL_LENGTH for label in line_by_label) else 1
        bottom_height = (
            BOTTOM_MARGIN * bool(panels[0].get_xlabel())
            + LEGEND_ROW_HEIGHT * math.ceil(len(line_by_label) / column_count)
            + LEGEND_ROW_HEIGHT / 2
        )
        width, height = PANEL_WIDTH * len(draw_functions), TOP_MARGIN + AXES_HEIGHT + bottom_height
        figure.set_size_inches(width, height)
        gap = (LEFT_MARGIN + RIGHT_MARGIN) / (PANEL_WIDTH - LEFT_MARGIN - RIGHT_MARGIN)
        figure.subplots_adjust(
            LEFT_MARGIN / width, bottom_height / height, 1 - RIGHT_MARGIN / width, 1 - TOP_MARGIN / height, gap
        )
        if line_by_label:
            figure.legend(
                line_by_label.values(),
                line_by_label,
                loc="lower center",
                ncols=column_count,
                fontsize=8.5,
                borderaxespad=0,
            )
        figure.savefig(svg := io.BytesIO(), format="svg", metadata=METADATA[".svg"])
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


@dataclass(frozen=True)
class FigureSpecification:
    """A figure for print: the stem of its file names, its caption, and the function that draws it."""

    name: str
    caption: str
    draw: Callable[[Axes], object]


def save_figure(specification: FigureSpecification, output_directory: Path, column_mm: float, title: str = "") -> None:
    """Write the figure to `output_directory` as PDF and SVG, `column_mm` millimetres wide."""
    width = column_mm / MM_PER_INCH
    with matplotlib.rc_context(PRINT_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(layout="constrained")
        specification.draw(axes := figure.subplots())
        if axes.lines:  # The caption replaces the title. An empty plot keeps the title that explains it.
            axes.set_title(title, fontsize="medium")
        max_character_count = int(width / LEGEND_CHARACTER_WIDTH)
        lines, labels = axes.get_legend_handles_labels()
        line_by_label = {
            _truncate_label(label, max_character_count - HANDLE_CHARACTER_COUNT): line
            for line, label in zip(lines, labels, strict=True)
        }
        column_count = max(1, max_character_count // (HANDLE_CHARACTER_COUNT + max(map(len, line_by_label), default=0)))
        if line_by_label:
            figure.legend(
                line_by_label.values(), line_by_label, loc="outside lower center", ncols=column_count, columnspacing=1
            )
        figure.set_size_inches(
            width, PRINT_ASPECT_RATIO * width + PRINT_LEGEND_ROW_HEIGHT * math.ceil(len(line_by_label) / column_count)
        )
        for suffix, metadata in METADATA.items():
            figure.savefig(output_directory / f"{specification.name}{suffix}", metadata=metadata)


def _truncate_label(label: str, max_length: int) -> str:
    return label if len(label) <= max_length else f"{label[: max_length // 2]}…{label[-(max_length // 2) :]}"
