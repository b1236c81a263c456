"""Users' files and frames as one DuckDB table of text cells, with each row's location in its source."""

import os
import shutil
import tempfile
import threading
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb

from growable import limits
from growable.data.files import JSON_LINES_SUFFIXES, strip_compression_suffix
from growable.data.tables import delimited, json_lines, parquet
from growable.data.tables.parts import (
    NotResumableError,
    TableCursor,
    TablePart,
    check_column_count,
    check_row_count,
    normalize_cell,
)
from growable.data.tables.text_source import TextSource
from growable.errors import Refused
from growable.formatting import format_suggestion
lazy from growable.data.tables.frames import Frame

type Source = Path | Frame

MEMORY_LIMIT_MB = 400  # beyond it, tables spill into the scratch directory
MEMORY_PER_COLUMN_MB = 1  # DuckDB pins buffers for each column that it scans or inserts
MAX_SEPARATE_EXPRESSIONS = 256  # beyond it, one expression over a list of the cells is faster to plan
DUCKDB_SETTINGS: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


class RawTable:
    """Sources that are read as one table. `load_columns` loads some of its columns into the SQL table `cells`.

    `decisions` holds the choices that depend on a whole column, such as its decimal mark. Code that interprets the
    cells records them there. If `is_resumed`, they come from the earlier read and must be followed.
    """

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        parts: Sequence[TablePart],
        cursors: Sequence[TableCursor],
        holds_prose: bool,
    ) -> None:
        self.database = database
        self.parts = parts
        self.name = parts[-1].name
        self.is_resumed = bool(cursors)
        self.decisions: dict[str, Any] = {key: value for cursor in cursors for key, value in cursor.decisions.items()}
        names = [*self.decisions.get("header", ()), *(name for part in parts for name in part.header if name)]
        self.header = self.decisions["header"] = tuple(dict.fromkeys(names))
        self.warnings: list[str] = []
        self.row_count = 0  # in `cells`
        self._holds_prose = holds_prose
        self._cell_names = {column: f"c{index}" for index, column in enumerate(self.header)}
        self._truncated_parts: set[int] = set()  # whose unterminated last row was dropped

    def run_query(self, query: str) -> list[tuple[Any, ...]]:
        return self.database.execute(query).fetchall()

    def get_sql_name(self, column: str) -> str:
        """Return the SQL identifier of `column`, or raise `Refused` if the table has no such column."""
        if column not in self._cell_names:
            hint = format_suggestion(column, self.header) or f" Its columns are: {', '.join(self.header[:30])}."
            raise Refused(f'{self.name} has no column "{column}".{hint}')
        return self._cell_names[column]

    def check_columns(self, columns: Iterable[str | None]) -> None:
        for column in filter(None, columns):
            self.get_sql_name(column)

    def load_columns(self, columns: Sequence[str], row_limit: int | None = None) -> None:
        """Load `columns` into `cells`. With `row_limit`, only that many rows from the start of each source."""
        columns = list(dict.fromkeys(columns))
        names = ", ".join(f"{self.get_sql_name(column)} VARCHAR" for column in columns)
        self.run_query(f"CREATE OR REPLACE TABLE cells (part INTEGER, record BIGINT, misfit TINYINT, {names})")
        self._truncated_parts.clear()
        for index, part in enumerate(self.parts):
            self._insert_rows(index, columns, row_limit or limits.MAX_TABLE_ROWS)
            if part.file_copy and part.file_copy.has_unterminated_record and part.dialect:
                self._drop_truncated_row(index, columns)
            is_incomplete = index in self._truncated_parts or (part.file_copy and part.file_copy.has_omitted_record)
            if is_incomplete and not row_limit and not self.is_resumed:
                self.warnings.append(f"the last row of {part.name} looks half written, and is left out")
        if self.has_matching_row("misfit <> 0"):
            if self.is_resumed:
                raise NotResumableError(f"{self.name}: an appended row has more or fewer cells than the header.")
            # Rows from before a column was added to the header lack it.
            first_full = "(SELECT min(record) FROM cells AS other WHERE other.part = cells.part AND misfit = 0)"
            if mismatch := self.find_first_row(f"misfit > 0 OR misfit < 0 AND record > {first_full}", "NULL"):
                raise Refused(f"{mismatch[0]}: this row has more or fewer cells than the header.")
        [(self.row_count,)] = self.run_query("SELECT count(*) FROM cells")
        if not self.row_count and not self.is_resumed:
            raise Refused(f"{self.name}: the table has no rows.")

    def get_cursors(self) -> list[TableCursor | None]:
        """Return a cursor for each source, for a later `open_table`. Call it after loading and parsing the cells.

        It is None for a source that cannot be resumed: Parquet, a frame, a compressed file, UTF-16 or UTF-32 text,
        or a file without data rows, whose dialect is not yet known.
        """
        cursors: list[TableCursor | None] = []
        for index, part in enumerate(self.parts):
            cursor = None
            if file_copy := part.file_copy:
                is_tail_read = file_copy.has_unterminated_record and index not in self._truncated_parts
                cursor = file_copy.unterminated_end if is_tail_read else file_copy.end
            if cursor and cursor.record_count > (part.dialect.header_row_count if part.dialect else 0):
                cursors.append(
                    replace(cursor, header=part.header, dialect=part.dialect, decisions=dict(self.decisions))
                )
            else:
                cursors.append(None)
        return cursors

    def _insert_rows(self, index: int, columns: Sequence[str], row_limit: int) -> None:
        part = self.parts[index]
        if duplicates := [column for column in columns if part.header.count(column) > 1]:
            raise Refused(f'{part.name}: the header names the column "{duplicates[0]}" twice.')
        indices = {column: part.header.index(column) for column in columns if column in part.header}
        cells = [f"c{indices[column]}" if column in indices else "NULL::VARCHAR" for column in columns]
        try:
            rows = part.build_query(list(indices.values()), row_limit)
            if len(cells) <= MAX_SEPARATE_EXPRESSIONS:
                cells = list(map(normalize_cell, cells))
            else:
                normalized = f"list_transform([{', '.join(cells)}], lambda cell: {normalize_cell('cell')})"
                rows = f"SELECT record, misfit, {normalized} AS normalized FROM ({rows})"
                cells = [f"normalized[{number}]" for number in range(1, len(cells) + 1)]
            selected = f"{index}, record, misfit, {', '.join(cells)}"
            self.run_query(f"INSERT INTO cells SELECT {selected} FROM ({rows}) LIMIT {row_limit}")
        except duckdb.Error as error:
            raise _create_read_error(part.name, error) from None

    def _drop_truncated_row(self, index: int, columns: Sequence[str]) -> None:
        """Drop the unterminated last row if it lacks cells, or its last is shorter than in the 100 rows before."""
        part = self.parts[index]
        assert part.file_copy and part.dialect
        length = f"coalesce(length({self.get_sql_name(part.header[-1])}), 0)" if part.header[-1] in columns else "0"
        rows = self.run_query(
            f"SELECT record, misfit, {length} FROM cells WHERE part = {index} ORDER BY 1 DESC LIMIT 101"
        )
        if not rows or rows[0][0] != part.file_copy.record_count:
            return
        record, misfit, last_length = rows[0]
        is_short = not self._holds_prose and last_length < min((row[2] for row in rows[1:]), default=0)
        if misfit < 0 or is_short:
            self.run_query(f"DELETE FROM cells WHERE part = {index} AND record = {record}")
            self._truncated_parts.add(index)

    def find_first_row(self, condition: str, cell: str) -> tuple[str, str] | None:
        """Return the location of the first row that meets `condition`, and its value of the expression `cell`."""
        rows = self.run_query(f"SELECT part, record, {cell} FROM cells WHERE {condition} LIMIT 1")
        if not rows:
            return None
        [(part_index, record, value)] = rows
        return self.parts[part_index].format_location(record), str(value)[:60]

    def has_matching_row(self, condition: str) -> bool:
        return bool(self.run_query(f"SELECT 1 FROM cells WHERE {condition} LIMIT 1"))


@contextmanager
def open_table(
    paths: Sequence[Source],
    encoding: str,
    scratch_directory: Path | None,
    name: str | None = None,
    text_column: str | None = None,
    cursors: Sequence[TableCursor] = (),
) -> Generator[RawTable]:
    """Open files or frames as one table.

    Args:
        paths: CSV, TSV, JSON Lines or Parquet files, or `Frame`s.
        encoding: The encoding of the text files.
        scratch_directory: This process's directory for temporary files.
        name: Replaces the sources' names in messages.
        text_column: A column of free text that the header is known to contain.
        cursors: One per path, from `RawTable.get_cursors` of an earlier read, to read only appended records.
            `paths` may be a subset of the earlier ones.

    With `cursors`, no byte before `TableCursor.byte_offset` is read; the caller must check that those are unchanged.
    The table holds the terminated records after it. If there are none, `load_columns` leaves `row_count` at 0.
    A partly written record is left for the next read, from the new `get_cursors`. Record and line numbers continue
    those of the earlier read, and cells are parsed according to its `RawTable.decisions`.

    Raises:
        NotResumableError: From this function, `load_columns` or cell parsing, if a full read could differ.
            That is so if a row that was read without a line terminator has grown, or if the new rows are malformed
            or contradict a decision. Read the whole table instead.
    """
    prefix = f"table-{os.getpid()}-"
    if scratch_directory:
        scratch_directory.mkdir(parents=True, exist_ok=True)
        for stale in scratch_directory.glob("table-*"):  # left by a process that was killed
            if not stale.name.startswith(prefix):
                shutil.rmtree(stale, ignore_errors=True)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=scratch_directory) as directory,
        closing(duckdb.connect(config={**DUCKDB_SETTINGS, "temp_directory": directory})) as database,
    ):
        database.execute(f"SET enable_progress_bar = false; SET memory_limit = '{MEMORY_LIMIT_MB}MB'")
        database.execute("SET disabled_optimizers = 'common_subexpressions'")  # superlinear in the column count
        if threading.current_thread() is not threading.main_thread():  # concurrent with training steps
            database.execute("SET threads = 1")
        parts: list[TablePart] = []
        row_count = 0
        for index, path in enumerate(paths):
            cursor = cursors[index] if cursors else None
            copy_path = Path(directory, str(index))
            part_name = name or str(path)
            try:
                if not isinstance(path, Path):
                    part = path.open_part(database, f"frame{index}", part_name)
                elif path.suffix.lower() == ".parquet":
                    part = parquet.open_part(database, path, copy_path, part_name)
                elif strip_compression_suffix(path).suffix.lower() in JSON_LINES_SUFFIXES:
                    part = json_lines.open_part(
                        database, TextSource(path, encoding, part_name, cursor), copy_path, row_count
                    )
                else:
                    part = delimited.open_part(
                        TextSource(path, encoding, part_name, cursor), copy_path, row_count, text_column
                    )
            except duckdb.Error as error:
                raise _create_read_error(part_name, error) from None
            row_count += part.row_count
            check_row_count(part_name, row_count)
            check_column_count(part_name, len(part.header))
            parts.append(part)
        table = RawTable(database, parts, cursors, holds_prose=text_column is not None)
        if not table.header or not row_count:
            raise Refused(f"{table.name}: the table has no rows.")
        check_column_count(table.name, len(table.header))
        database.execute(f"SET memory_limit = '{MEMORY_LIMIT_MB + MEMORY_PER_COLUMN_MB * len(table.header)}MB'")
        try:
            yield table
        except duckdb.Error as error:
            raise _create_read_error(table.name, error) from None


def _create_read_error(name: str, error: duckdb.Error) -> Refused:
    cause = str(error).split("\n")[0].partition("Error: ")[2].split(" file ")[0]
    return Refused(f"{name}: this cannot be read as a table ({cause}).")
