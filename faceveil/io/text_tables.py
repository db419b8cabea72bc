"""Read delimited text and workbooks as rows of strings, and detect the separator and the header.

Label tables, manifests and tables of templates share this reader. It uses the standard library's parser, because
pyarrow's cannot skip spaces before an opening quote or pad a short row, and because pyarrow is slow to import.
"""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from faceveil.core.attributes import normalize_column_name
from faceveil.core.errors import FaceveilError
from faceveil.io.cells import normalize_unicode

MAX_TABLE_BYTES = 1 << 30
# One cell can hold a whole template, which exceeds the csv module's default limit of 128 KiB.
MAX_CELL_CHARACTERS = 16 << 20
# In order of priority. The comma is last, because it can also be a decimal mark or part of a name.
SEPARATORS = "|\t;,"
SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx")
# The header must be among this many non-blank rows at the start of a table.
MAX_LEADING_ROW_COUNT = 100

Row = list[str]
# The cells of a row, and the text from which they were parsed.
CsvRecord = tuple[Row, str]


class TableStart(NamedTuple):
    """The index of the first data row among the non-blank rows, and whether the row above it is a header."""

    row_index: int
    has_header: bool


# Returns where the data start in a table's leading rows, or None if it does not recognise them.
StartDetector = Callable[[list[Row]], TableStart | None]


@dataclass(frozen=True)
class DelimitedReader:
    """A streaming reader of a UTF-8 text file with one separator."""

    path: Path
    separator: str
    # Whether spaces after a separator are excluded from the next cell.
    skip_initial_space: bool = True
    # Applied to each line before it is parsed.
    preprocess_line: Callable[[str], str] = str

    @cached_property
    def leading_rows(self) -> list[Row]:
        """The first MAX_LEADING_ROW_COUNT non-blank rows."""
        with closing(self.iterate_records()) as records:
            return [row for row, _ in islice(records, MAX_LEADING_ROW_COUNT)]

    def iterate_rows(self) -> Iterator[Row]:
        """Yield the cells of each non-blank row."""
        return (row for row, _ in self.iterate_records())

    def iterate_records(self) -> Generator[CsvRecord, None, None]:
        """Yield the cells and the source text of each non-blank row."""
        record_lines: list[str] = []

        def collect_line(line: str) -> str:
            record_lines.append(self.preprocess_line(line))
            return record_lines[-1]

        with closing(_iterate_lines(self.path)) as lines:
            for row in self._parse_lines(map(collect_line, lines)):
                if any(map(str.strip, row)):
                    yield row, "".join(record_lines)
                record_lines.clear()

    def get_nullable_cell(self, record: CsvRecord, column_index: int) -> str | None:
        """Return one cell, or None if it is empty and unquoted. PostgreSQL writes NULL so, and empty text as `""`."""
        row, text = record
        if row[column_index] or '""' not in text:
            return row[column_index] or None
        # The csv module parses both as empty. With the quotes doubled, only the quoted cell has content.
        doubled_row = next(self._parse_lines([text.replace('""', '""""')]))
        return "" if any(doubled_row[column_index : column_index + 1]) else None

    def _parse_lines(self, lines: Iterable[str]) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
        parser = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.skip_initial_space)
        try:
            yield from parser
        except csv.Error as error:
            raise FaceveilError(f"{self.path}, line {parser.line_num}: {error}.") from None


@dataclass(frozen=True)
class WorksheetReader:
    """The non-blank rows of one worksheet, with the interface of `DelimitedReader`."""

    rows: list[Row]

    @property
    def leading_rows(self) -> list[Row]:
        """The first MAX_LEADING_ROW_COUNT non-blank rows."""
        return self.rows[:MAX_LEADING_ROW_COUNT]

    def iterate_rows(self) -> Iterator[Row]:
        """Yield the cells of each non-blank row."""
        return iter(self.rows)


Reader = TypeVar("Reader", bound=DelimitedReader | WorksheetReader)


@dataclass(frozen=True)
class Spreadsheet:
    """A table of strings in memory. `first_row` is the header as written, and each row is at least as long."""

    first_row: Row
    rows: list[Row]

    @property
    def header(self) -> list[str]:
        """The normalised column names."""
        return list(map(normalize_column_name, self.first_row))

    @property
    def columns(self) -> dict[str, list[str]]:
        """The cells by normalised column name. If a name repeats, its first column is used."""
        header = self.header
        index_by_name = {name: header.index(name) for name in header if name}
        return {name: [row[index] for row in self.rows] for name, index in index_by_name.items()}


def find_table_start(searches: Iterable[tuple[StartDetector, Iterable[Reader]]]) -> tuple[Reader, TableStart] | None:
    """Return the first reader whose leading rows a detector recognises, and where its data start.

    Args:
        searches: Each detector with its candidate readers, such as one for each separator. The most specific
            detector must come first, because a title row can satisfy a less specific one.

    Returns:
        The reader and the start, or None if no detector recognises any candidate.
    """
    for detect_start, readers in searches:
        for reader in readers:
            if start := detect_start(reader.leading_rows):
                return reader, start
    return None


def read_spreadsheet(path: Path, *header_tests: Callable[[list[str]], bool]) -> Spreadsheet | None:
    """Read a delimited text file or an `.xlsx` workbook into memory, without title rows and repeated headers.

    Args:
        path: The file.
        header_tests: Predicates of a row's normalised cells that identify the header, the most specific first.

    Returns:
        The table below the first accepted row, with any separator or on any worksheet. None if there is none.
    """
    match = find_table_start((partial(_detect_header, test), _iterate_readers(path)) for test in header_tests)
    if match is None:
        return None
    reader, start = match
    header, *rows = map(trim_row, islice(reader.iterate_rows(), start.row_index - 1, None))
    return Spreadsheet(header, [pad_row(row, len(header)) for row in rows if row != header])


def read_text(path: Path) -> str:
    """Return the content of a UTF-8 file, with normalised line endings and Unicode."""
    _check_size(path, path.stat().st_size)
    return _normalize_text("".join(_iterate_lines(path)))


def trim_row(row: Row) -> Row:
    """Return `row` without whitespace around its cells, and without trailing empty cells."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def pad_row(row: Row, column_count: int) -> Row:
    """Return `row`, extended with empty cells to at least `column_count`."""
    return row + [""] * (column_count - len(row))


def _detect_header(is_header: Callable[[list[str]], bool], rows: list[Row]) -> TableStart | None:
    for index, row in enumerate(rows):
        if is_header(list(map(normalize_column_name, trim_row(row)))):
            return TableStart(index + 1, has_header=True)
    return None


def _iterate_readers(path: Path) -> Iterator[DelimitedReader | WorksheetReader]:
    """Yield a reader for each worksheet of a workbook, or for each possible separator of a text file."""
    if path.suffix.lower() == ".xlsx":
        yield from _iterate_worksheets(path)
        return
    _check_size(path, path.stat().st_size)
    for separator in SEPARATORS:
        yield DelimitedReader(path, separator, preprocess_line=_normalize_text)


def _iterate_worksheets(path: Path) -> Iterator[WorksheetReader]:
    import openpyxl  # Slow to import.

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        for worksheet in workbook.worksheets:
            worksheet.reset_dimensions()  # Some programs record dimensions that exclude rows.
            rows = (
                ["" if cell is None else normalize_unicode(str(cell)) for cell in row]
                for row in worksheet.iter_rows(values_only=True)
            )
            yield WorksheetReader(list(filter(trim_row, rows)))
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise FaceveilError(f"{path} cannot be read as a workbook: {error}.") from None


def _iterate_lines(path: Path) -> Generator[str, None, None]:
    """Yield the lines of a UTF-8 file with their original endings."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError:
        raise FaceveilError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _normalize_text(text: str) -> str:
    return normalize_unicode(re.sub("\r\n?", "\n", text))


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise FaceveilError(f"{path} is larger than the limit of {MAX_TABLE_BYTES >> 30} GiB for a table.")
