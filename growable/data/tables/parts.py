"""The types that every table reader returns."""

import csv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from growable import limits
from growable.errors import Refused


class NotResumableError(Exception):
    """The appended rows cannot be read independently of the earlier rows. The caller must read the whole table."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    header_row_count: int  # records before the first data row: titles and the header


@dataclass(frozen=True)
class TableCursor:
    """The state from which `open_table` reads the records appended to one file."""

    byte_offset: int = 0  # after the last record that was read
    record_count: int = 0  # before `byte_offset`, including titles and the header
    line_count: int = 0  # line terminators before `byte_offset`
    is_terminated: bool = True  # False if the last record that was read had no line terminator
    header: tuple[str, ...] = ()
    dialect: Dialect | None = None  # None for JSON Lines
    decisions: Mapping[str, Any] = field(default_factory=dict)  # `RawTable.decisions`


@dataclass(frozen=True)
class FileCopy:
    """A text file's records from `start` on, copied to `path` as UTF-8 with LF line terminators."""

    path: Path
    start: TableCursor
    record_count: int  # including those before `start`
    end: TableCursor | None  # after the last terminated record; None if the file is not resumable
    unterminated_end: TableCursor | None  # after the record that follows `end`, if it was copied
    has_unterminated_record: bool
    has_omitted_record: bool  # an incomplete last record was not copied


@dataclass(frozen=True)
class TablePart:
    """One file or frame.

    `build_query(indices, row_limit)` returns SQL for the columns `record`, `misfit` (-1 for a row with too few cells,
    1 for too many) and the VARCHAR `c{index}` for each index into `header`. It may return more than `row_limit` rows.
    """

    name: str
    header: tuple[str, ...]
    row_count: int
    build_query: Callable[[Sequence[int], int], str]
    decimal_point_columns: frozenset[str] = frozenset()  # in which 1.234 is a fraction, whatever other columns hold
    file_copy: FileCopy | None = None
    dialect: Dialect | None = None

    def format_location(self, record: int) -> str:
        """The location of `record` for an error message: a line number in a text file, otherwise a row number."""
        if self.file_copy is None:
            return f"{self.name}: row {record:,}"
        start = self.file_copy.start
        with self.file_copy.path.open(encoding="utf-8", newline="") as file:
            if self.dialect:
                reader = csv.reader(file, delimiter=self.dialect.delimiter, skipinitialspace=True)
                line_numbers = (reader.line_num for row in reader if row)
            else:
                line_numbers = (number for number, line in enumerate(file, 1) if line.strip())
            line_number = next(islice(line_numbers, record - start.record_count - 1, None), None)
        return f"{self.name}:{start.line_count + line_number}" if line_number else f"{self.name}: row {record:,}"


def quote_literal(text: object) -> str:
    """Quote `text` for SQL. Binding it as a parameter would import pandas, which is slower than most table reads."""
    return "'" + str(text).replace("'", "''") + "'"


def check_row_count(name: str, row_count: int) -> None:
    if row_count > limits.MAX_TABLE_ROWS:
        raise Refused(f"{name}: the table has more than {limits.MAX_TABLE_ROWS:,} rows, the limit.")


def check_column_count(name: str, column_count: int) -> None:
    if column_count > limits.MAX_TABLE_COLUMNS:
        raise Refused(f"{name}: the table has more than {limits.MAX_TABLE_COLUMNS:,} columns, the limit.")


def format_zoned_time(local_time: str, utc_time: str) -> str:
    """SQL for the ISO 8601 text of a local time with its UTC offset. Both arguments are SQL for a TIMESTAMP."""
    minutes = f"((epoch_us({local_time}) - epoch_us({utc_time})) // 60000000)"
    offset = f"printf('%s%02d:%02d', if({minutes} < 0, '-', '+'), abs({minutes}) // 60, abs({minutes}) % 60)"
    return f"({local_time}::VARCHAR || {offset})"


def normalize_cell(cell: str) -> str:
    """SQL that trims and NFC-normalizes `cell`. That costs as much as parsing, so unpadded ASCII skips it."""
    is_plain = f"strlen({cell}) = length({cell}) AND NOT prefix({cell}, ' ') AND NOT suffix({cell}, ' ')"
    return f"if({is_plain}, {cell}, nfc_normalize(trim({cell})))"
