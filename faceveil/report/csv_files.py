"""CSV output whose text a spreadsheet does not evaluate as a formula."""

import csv
from collections.abc import Sequence
from pathlib import Path

from faceveil.core.records import FORMAT_VERSION, Json
from faceveil.evaluation.results import Audit
from faceveil.io.files import write_atomically

FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_csv(rows: Sequence[Json], output: Path, force: bool = True) -> None:
    """Write `rows` to the CSV file `output`, with a column for each key. Text is escaped for spreadsheets."""
    rows = [row | {"format_version": FORMAT_VERSION} for row in rows]
    with (
        write_atomically(output, force=force) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        # Quoted, so that a spreadsheet which splits at semicolons cannot find a formula inside a name.
        writer = csv.DictWriter(file, list(rows[0] if rows else ()), quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows({key: _escape_formula(value) for key, value in row.items()} for row in rows)


def write_suspects(audit: Audit, output: Path, force: bool = False) -> None:
    """Write the pairs of samples that suggest label errors to the CSV file `output`.

    An existing file that may hold protected templates is replaced only with `force`.
    """
    rows = []
    for kind, pairs in (audit.unprotected or audit).suspects.items():
        for pair in pairs:
            row: Json = {"kind": kind, "score": round(pair.score, 4)}
            identities, paths = pair.identities or ["", ""], pair.paths or ["", ""]
            for position, identity, path in zip(("first", "second"), identities, paths, strict=True):
                row |= {f"{position}_identity": identity, f"{position}_path": path}
            rows.append(row | {"drawn": audit.drawn})
    write_csv(rows, output, force)


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES) else value
