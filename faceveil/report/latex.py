"""Conversion of text and tables to LaTeX, with all user-supplied text escaped."""

import unicodedata
from collections.abc import Sequence

from faceveil.report.comparison_tables import ComparisonTable
from faceveil.report.formatting import escape_control_characters

# Beside the special characters: those that TeX's first font lacks or joins, and those that `\\` reads as its option.
SYMBOLS = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "-": "-{}",
    "[": "{[}",
    "*": "{*}",
    "–": "--{}",
    "×": r"$\times$",
    "ß": r"\ss{}",
    **{letter: f"\\{name}{{}}" for letter, name in zip("æÆøØłŁ", ("ae", "AE", "o", "O", "l", "L"), strict=True)},
}
# Combining marks, and the commands that set them.
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0327", "`'^~=u.\"rvc", strict=True))
# The gap between the preview's two columns, and the width of an A4 page.
GUTTER_MM, PAGE_WIDTH_MM = 5, 210


def escape_latex(text: str) -> str:
    """Return `text` as LaTeX. A character that pdfLaTeX cannot typeset becomes its code point, such as U+4E2D."""
    return "".join(map(_escape_character, unicodedata.normalize("NFC", escape_control_characters(text)))).replace(
        " \\%", "\\,\\%"
    )


def _escape_character(character: str) -> str:
    if character in SYMBOLS or character.isascii():
        return SYMBOLS.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{letter}}}"
    return f"U+{ord(character):04X}"


def format_tabular(table: ComparisonTable, note: str = "") -> str:
    """Return `table` as a `tabular` environment that needs no package, with `note` as its last row.

    There is no float around it, so that the author chooses its position and caption.
    """
    header, *rows = table.to_text_rows()
    key_column_count = len(table.key_headings)
    column_alignments = "l" * key_column_count + "r" * (len(header) - key_column_count)
    body = [
        [*map(escape_latex, row[:key_column_count]), *map(_format_numeric_cell, row[key_column_count:])] for row in rows
    ]
    lines = [" & ".join(row) + r" \\" for row in [list(map(escape_latex, header)), *body]]
    return "\n".join(
        [
            f"% {escape_latex(table.caption)}",
            rf"\begin{{tabular}}{{{column_alignments}}}",
            *(r"\hline", lines[0], r"\hline", *lines[1:], r"\hline"),
            *([rf"\multicolumn{{{len(header)}}}{{l}}{{{escape_latex(note)}}}"] if note else []),
            r"\end{tabular}",
            "",
        ]
    )


def _format_numeric_cell(cell: str) -> str:
    return f"$-${escape_latex(cell[1:])}" if cell.startswith("-") else escape_latex(cell)


def format_preview_document(
    protocol_file: str, tables: Sequence[ComparisonTable], captions: dict[str, str], column_mm: float
) -> str:
    """Return a LaTeX document that shows the protocol, every table, and every figure at its printed size.

    Args:
        protocol_file: The stem of the file that holds the protocol paragraph.
        tables: The tables, each of which is read from the file of its name.
        captions: The caption of each figure, by the stem of its file.
        column_mm: The width of a column in millimetres.
    """
    has_two_columns = 2 * column_mm + GUTTER_MM < PAGE_WIDTH_MM
    text_width_mm = 2 * column_mm + GUTTER_MM if has_two_columns else column_mm
    table_floats = (
        rf"\begin{{table*}}[p]\centering\footnotesize\caption{{{escape_latex(table.caption)}}}\smallskip"
        rf"\fitted{{\input{{{table.name}}}}}\end{{table*}}"
        for table in tables
    )
    # The figures are not floats, because LaTeX limits the number of pending floats.
    figure_boxes = (
        rf"\noindent\parbox{{\columnwidth}}{{\includegraphics{{{name}}}"
        rf"\par\footnotesize {escape_latex(caption)}}}\par\bigskip"
        for name, caption in captions.items()
    )
    return "\n".join(
        [
            rf"\documentclass[a4paper{',twocolumn' * has_two_columns}]{{article}}",
            r"\usepackage{graphicx}",
            rf"\textwidth={text_width_mm:g}mm \columnsep={GUTTER_MM}mm \textheight=250mm \topmargin=-15mm",
            rf"\oddsidemargin=\dimexpr({PAGE_WIDTH_MM}mm-\textwidth)/2-1in\relax",
            r"\newcommand{\fitted}[1]{\sbox0{#1}\ifdim\wd0>\textwidth\resizebox{\textwidth}{!}{\usebox0}\else\usebox0\fi}",
            r"\begin{document}\sloppy\raggedbottom",
            rf"\input{{{protocol_file}}}\par\bigskip",
            *figure_boxes,
            *table_floats,
            r"\end{document}",
            "",
        ]
    )
