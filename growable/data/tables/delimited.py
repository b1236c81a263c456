"""Reads CSV and TSV files."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from growable import limits
from growable.data.tables.parts import Dialect, TablePart, check_column_count, normalize_cell, quote_literal
from growable.data.tables.text_source import Records, TextSource, count_records
from growable.errors import Refused

DELIMITERS = "\t;,|"  # in order of preference: decimal commas can split rows as evenly as the semicolons between them
NO_DELIMITER = "\x1f"  # for a single column, whose cells may hold unquoted commas
TITLE_ROWS = 30  # that may precede the header
SAMPLE_ROWS = 200
BLANK_LINES = re.compile(rb"\n\n+")
DECIMAL_COMMA_NUMBER = re.compile(r"[+-]?\d+(,\d+)?")

type Rows = list[list[str]]


class _DelimitedSyntax:
    """A quoted cell starts after at most one space, as in DuckDB, and only spaces follow its closing quote.

    Any other quote is text, as in the unquoted TSV cell `"Yes," she said`.
    """

    def __init__(self, delimiter: str, column_count: int) -> None:
        self._delimiter = delimiter.encode()
        self._column_count = column_count
        boundary = re.escape(self._delimiter) + rb"\n"
        opening = rb'"(?:(?<![^%s]")|(?<= ")(?<![^%s] "))' % (boundary, boundary)
        quoted = rb'%s[^"]*+(?:""[^"]*+)*+(?:"(?= *+(?![^%s]))|\Z)' % (opening, boundary)
        record = rb'(?:[^"\n]++|%s|")*+' % quoted
        # Matches if each quoted cell is on one line and has no inner quote, which is faster than masking the cells.
        self._simple_cells = re.compile(rb'(?:[^"]*+(?<![^%s])"[^"\n]*+"(?![^%s]))*+[^"]*+' % (boundary, boundary))
        self._opening_quote = re.compile(opening)
        self._quoted_cell = re.compile(quoted)
        self._quoted_or_stray_cell = re.compile(rb"%s|(%s[^%s]*)" % (quoted, opening, boundary))
        self._record = re.compile(record)
        self._records = re.compile(rb"(?:%s\n)*+" % record)

    def measure_first(self, data: bytes) -> int:
        return _measure_match(self._record, data)

    def split(self, data: bytes) -> Records:
        masked = text = data[: data.rfind(b"\n") + 1]
        length = len(text)
        if b'"' in text and not self._simple_cells.fullmatch(text):
            masked = self._quoted_cell.sub(b"x", text)
            if not masked.endswith(b"\n"):  # the last line terminator is inside a quoted cell
                length = _measure_match(self._records, text)
                text = text[:length]
            if self._opening_quote.search(masked):  # DuckDB would truncate such a cell, or merge rows into it
                text = self._quoted_or_stray_cell.sub(_quote_stray_cell, text)
        has_blank_lines = b"\n\n" in masked or masked.startswith(b"\n")
        return Records(length, text, *count_records(masked, BLANK_LINES if has_blank_lines else None))

    def accepts_tail(self, tail: bytes, location: str, is_resumed: bool) -> bool:
        if self._records.fullmatch(tail + b"\n"):
            return True
        # An open quote is a record that is still being written, unless the lines after it are rows themselves.
        lines = [line for line in tail.split(b"\n")[1:] if line]
        row_count = sum(line.count(self._delimiter) + 1 == self._column_count for line in lines)
        if row_count >= max(3, 0.9 * len(lines)) and (self._column_count > 1 or not is_resumed):
            raise Refused(f"{location}: a quote in this row is never closed.")
        return False


def _quote_stray_cell(match: re.Match[bytes]) -> bytes:
    return b'"%s"' % match[1].replace(b'"', b'""') if match[1] else match[0]


def _measure_match(pattern: re.Pattern[bytes], data: bytes) -> int:
    return match.end() if (match := pattern.match(data)) else 0


def open_part(source: TextSource, copy: Path, earlier_row_count: int, known_column: str | None) -> TablePart:
    """`known_column` is in the header. It identifies the header and the delimiter where the cells hold prose."""
    # The csv module has only this process-wide setting for the cell length.
    csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.MAX_TABLE_ROW_BYTES))
    if source.cursor and source.cursor.dialect:
        header, dialect = source.cursor.header, source.cursor.dialect
    else:
        header, dialect = _detect_layout(source.peek(), known_column)
    check_column_count(source.name, len(header))
    syntax = _DelimitedSyntax(dialect.delimiter, len(header))
    snapshot = source.copy_records(copy, syntax, earlier_row_count - dialect.header_row_count)

    cells = [f"c{index}" for index in range(len(header) + 1)]  # the extra cell detects rows that are too long
    row_bytes = min(limits.MAX_TABLE_ROW_BYTES, copy.stat().st_size) + 1024
    scan = (
        f"read_csv({quote_literal(copy)}, auto_detect = false, header = false, "
        f"delim = {quote_literal(dialect.delimiter)}, "
        f"""quote = '"', escape = '"', comment = '', columns = {dict.fromkeys(cells, "VARCHAR")}, """
        "null_padding = true, nullstr = chr(0), strict_mode = false, parallel = false, "
        f"max_line_size = {row_bytes}, buffer_size = {2 * row_bytes})"
    )
    last_named = max((index for index, column in enumerate(header) if column), default=0)
    query = (
        f"SELECT *, if({normalize_cell(cells[-1])} <> '', 1, if(c{last_named} IS NULL, -1, 0)) AS misfit "
        f"FROM (SELECT {snapshot.start.record_count} + row_number() OVER () AS record, * FROM {scan}) "
        f"WHERE record > {dialect.header_row_count} "
        f"AND ({normalize_cell('c0')} <> '' OR trim(concat({', '.join(cells)})) <> '')"
    )
    row_count = max(0, snapshot.record_count - dialect.header_row_count)
    return TablePart(source.name, header, row_count, lambda *_: query, file_copy=snapshot, dialect=dialect)


def _detect_layout(head: str, known_column: str | None) -> tuple[tuple[str, ...], Dialect]:
    """Return the header and the dialect of a file that starts with `head`."""
    samples = {delimiter: _parse_rows(head, delimiter) for delimiter in DELIMITERS}
    if not all(samples.values()):
        return (), Dialect(",", 0)
    named = [
        (index, -len(row), delimiter)
        for delimiter, rows in samples.items()
        for index, row in enumerate(rows[: TITLE_ROWS + 1])
        if known_column in row
    ]
    if named:
        index, _, delimiter = min(named)
        header = samples[delimiter][index]
        return tuple(header), Dialect(delimiter if len(header) > 1 else NO_DELIMITER, index + 1)

    delimiter = _choose_delimiter(samples)
    rows = samples[delimiter][: TITLE_ROWS + 1]
    index = _find_header_index(rows)
    if all(cell.lstrip("+-")[:1].isdigit() for cell in rows[index] if cell):  # a data row
        width = len(rows[index])
        if index == 0 or sum(map(bool, rows[index - 1])) < max(2, width / 2):  # the file has no header
            return tuple(f"column{number}" for number in range(1, width + 1)), Dialect(delimiter, index)
        index -= 1  # a header that is too short, which `RawTable.load_columns` reports
    return tuple(rows[index]), Dialect(delimiter, index + 1)


def _parse_rows(head: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows = islice(filter(None, reader), SAMPLE_ROWS)
    return [[cell.strip() for cell in row[: limits.MAX_TABLE_COLUMNS + 1]] for row in rows]


def _choose_delimiter(samples: dict[str, Rows]) -> str:
    """Choose the delimiter whose rows reach their usual cell count first.

    One that only occurs inside cells may split the data rows evenly too, but not the header above them.
    """
    numbers = [";".join(row) for row in samples[";"][1:]]
    has_one_name = all(len(rows[0]) == 1 for rows in samples.values())
    if has_one_name and all(map(DECIMAL_COMMA_NUMBER.fullmatch, numbers)):
        return ";"  # a single column of numbers, in which a comma is the decimal mark
    first_indices = {}
    for delimiter, rows in samples.items():
        widths = [len(row) for row in rows]
        usual_width = max(statistics.multimode(widths))
        if usual_width > 1:
            regular = [width == usual_width for width in widths]
            first_indices[delimiter] = min(
                range(len(rows)), key=lambda i: (not all(regular[i : i + 2]), not regular[i])
            )
    if first_indices:
        return min(first_indices, key=first_indices.__getitem__)
    return max(",\t;|", key=lambda delimiter: len(samples[delimiter][0]))


def _find_header_index(rows: Sequence[Sequence[str]]) -> int:
    """The header is the first row that extends as far as the rows below it and is at least half filled."""
    filled = [[number for number, cell in enumerate(row, 1) if cell] or [0] for row in rows]
    usual_width = statistics.median_low(numbers[-1] for numbers in filled[len(filled) // 2 :])
    return next((i for i, numbers in enumerate(filled) if numbers[-1] >= usual_width <= 2 * len(numbers)), 0)
