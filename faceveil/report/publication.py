"""The output directory for a paper: figures as PDF and SVG, tables as LaTeX and CSV, and the protocol paragraph."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes

from faceveil.core.errors import FaceveilError, format_truncated_list
from faceveil.evaluation.comparison import UNPROTECTED, MethodComparison
from faceveil.io.files import read_json, write_atomically, write_json
from faceveil.report.comparison_tables import build_comparison_tables
from faceveil.report.comparison_text import describe_protocol
from faceveil.report.csv_files import write_csv
from faceveil.report.figures import FigureSpecification, save_figure
from faceveil.report.formatting import escape_control_characters
from faceveil.report.latex import escape_latex, format_preview_document, format_tabular
from faceveil.report.plots import (
    GREY,
    draw_audited_heads,
    draw_det,
    draw_histograms,
    draw_learning_curves,
    draw_trials,
    draw_tsne_map,
    get_class_rates,
    get_informative_trials,
)

# The manifest lists the files that faceveil wrote. A later run replaces no other file.
MANIFEST_NAME = ".faceveil-paper.json"
MIN_COLUMN_MM, MAX_COLUMN_MM = 60, 200


def list_figures(comparison: MethodComparison) -> Iterator[FigureSpecification]:
    """Yield the specification of each figure that `comparison` has data for."""
    audits = list(comparison.audits.values())
    attribute = next(iter(comparison.unprotected.attributes), None)
    if audits and attribute:
        caption = f"Leakage of {attribute} against EER: the highest of its estimates. Lower left is better."
        yield FigureSpecification("privacy-accuracy", caption, partial(draw_audited_heads, audits=audits))
    if any(map(get_informative_trials, audits)):
        caption = (
            "Every strength that was tried, as each head's own tuning estimated it, and not on the tested subjects."
        )
        yield FigureSpecification("strengths", caption, partial(draw_trials, audits=audits))
    yield FigureSpecification(
        "det", "FNMR against FMR at every threshold.", partial(_draw_method_det_curves, comparison=comparison)
    )
    for index, (name, audit) in enumerate(comparison.sides.items()):
        # The index distinguishes method names that differ only in characters that a file name omits.
        file_suffix = "-".join([str(index), *re.findall(r"[a-z0-9]+", name.lower()[:40])])
        if attribute and (leakage := audit.primary_leakage):
            caption = (
                f"Leakage of {attribute} against the number of subjects in the attacker's training data, with 95 % "
                f"intervals: {name}."
            )
            yield FigureSpecification(
                f"learning-{file_suffix}",
                caption,
                partial(draw_learning_curves, leakage_by_name={name: leakage}, attribute=attribute),
            )
        if by_class := {
            class_name: rates.histogram for class_name, rates in get_class_rates(audit).items() if rates.histogram
        }:
            yield FigureSpecification(
                f"scores-{file_suffix}",
                f"Mated and non-mated scores: {name}.",
                partial(draw_histograms, by_class=by_class),
            )
        if audit.tsne:
            yield FigureSpecification(
                f"map-{file_suffix}", f"A t-SNE map: {name}.", partial(draw_tsne_map, by_class=audit.tsne)
            )


def _draw_method_det_curves(axes: Axes, comparison: MethodComparison) -> None:
    # The unprotected side comes last, so that each method keeps its colour.
    draw_det(axes, {"": {name: comparison.sides[name].verification for name in (*comparison.audits, UNPROTECTED)}})
    for line in (line for line in axes.lines if line.get_label() == UNPROTECTED):
        line.set(color=GREY, linestyle="--")


def check_publication_directory(output_directory: Path, column_mm: float) -> None:
    """Raise FaceveilError if `column_mm` is out of range, or if faceveil did not write the non-empty directory.

    Callers use this to fail before the audit runs.
    """
    if not MIN_COLUMN_MM <= column_mm <= MAX_COLUMN_MM:
        raise FaceveilError(f"column_mm must be from {MIN_COLUMN_MM} to {MAX_COLUMN_MM} mm, but it is {column_mm:g}.")
    if output_directory.exists() and (
        not output_directory.is_dir() or (any(output_directory.iterdir()) and not _read_manifest(output_directory))
    ):
        raise FaceveilError(
            f"{output_directory} holds other files. Choose a new directory for the paper's figures and tables."
        )


def write_publication(comparison: MethodComparison, output_directory: Path, column_mm: float) -> None:
    """Write the figures, tables and protocol of `comparison`, for a column `column_mm` millimetres wide.

    The files of an earlier run in `output_directory` are replaced or removed. Other files are never changed.
    """
    check_publication_directory(output_directory, column_mm)
    with tempfile.TemporaryDirectory() as staging_directory:
        _write_files(comparison, Path(staging_directory), column_mm)
        names, previous_names = (
            {file.name for file in Path(staging_directory).iterdir()},
            _read_manifest(output_directory),
        )
        if conflicting_names := sorted(name for name in names - previous_names if (output_directory / name).exists()):
            raise FaceveilError(
                f"{output_directory} has files of yours that would be replaced: "
                f"{format_truncated_list(conflicting_names)}. Move them."
            )
        # The manifest is written first, so that an interrupted run leaves no unlisted file.
        write_json(output_directory / MANIFEST_NAME, {"files": sorted(names | previous_names)})
        for name in names:
            with write_atomically(output_directory / name, private=False) as temporary_path:
                shutil.copyfile(Path(staging_directory, name), temporary_path)
    for name in previous_names - names:
        (output_directory / name).unlink()
    write_json(output_directory / MANIFEST_NAME, {"files": sorted(names)})


def _read_manifest(output_directory: Path) -> set[str]:
    """Return the names of the existing files that an earlier run wrote to `output_directory`."""
    try:
        return {file.name for file in output_directory.iterdir()} & set(
            read_json(output_directory / MANIFEST_NAME)["files"]
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return set()


def _write_files(comparison: MethodComparison, output_directory: Path, column_mm: float) -> None:
    tables, captions, paragraph = build_comparison_tables(comparison), {}, describe_protocol(comparison)
    note = "From synthetic faces" if comparison.unprotected.drawn else ""
    for figure in list_figures(comparison):
        save_figure(figure, output_directory, column_mm, note)
        captions[figure.name] = figure.caption
    for table in tables:
        write_csv(
            [row | {"drawn": comparison.unprotected.drawn} for row in table.to_tidy_rows()],
            output_directory / f"{table.name}.csv",
        )
    texts = {f"{table.name}.tex": format_tabular(table, note) for table in tables} | {
        "protocol.txt": f"{escape_control_characters(paragraph)}\n",
        "protocol.tex": f"{escape_latex(paragraph)}\n",
        "preview.tex": format_preview_document("protocol", tables, captions, column_mm),
    }
    for name, text in texts.items():
        (output_directory / name).write_text(text, encoding="utf-8")
