"""Reads JSON Lines files. A string gives its own text, and any other value its JSON text."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import duckdb

from growable import limits
from growable.data.tables.parts import TablePart, quote_literal
from growable.data.tables.text_source import Records, TextSource, count_records
from growable.errors import Refused

BLANK_LINES = re.compile(rb"\n\s*\n")


class _JsonLinesSyntax:
    def measure_first(self, data: bytes) -> int:
        return len(data.partition(b"\n")[0])

    def split(self, data: bytes) -> Records:
        lines = data[: data.rfind(b"\n") + 1]
        return Records(len(lines), lines, *count_records(lines, BLANK_LINES))

    def accepts_tail(self, tail: bytes, location: str, is_resumed: bool) -> bool:
        if not tail.lstrip().startswith(b"{"):
            raise _make_line_error(location)
        return _is_object(tail)


def open_part(database: duckdb.DuckDBPyConnection, source: TextSource, copy: Path, earlier_row_count: int) -> TablePart:
    snapshot = source.copy_records(copy, _JsonLinesSyntax(), earlier_row_count)
    objects = f"read_ndjson_objects({quote_literal(copy)}, maximum_object_size = {limits.MAX_TABLE_ROW_BYTES + 1})"
    # The keys in the order of their first occurrence, with NULL for a line that is not an object.
    keys = "if(json_type(json) = 'OBJECT', json_keys(json), [NULL])"
    key_lists = f"SELECT keys, min(record) AS record FROM (SELECT {keys} AS keys, row_number() OVER () AS record"
    query = (
        f"SELECT key FROM ({key_lists} FROM {objects}) GROUP BY keys), unnest(keys) WITH ORDINALITY AS t(key, index) "
        f"GROUP BY key ORDER BY min((record, index)) LIMIT {limits.MAX_TABLE_COLUMNS + 1}"
    )
    try:
        found_keys = [key for (key,) in database.execute(query).fetchall()]
    except duckdb.Error:  # its own line numbers are inaccurate
        _check_lines(copy, source.name, snapshot.start.line_count)
        raise
    if None in found_keys:
        _check_lines(copy, source.name, snapshot.start.line_count)
    header = tuple(dict.fromkeys([*snapshot.start.header, *found_keys]))

    def build_query(indices: Sequence[int], row_limit: int) -> str:
        pointers = ", ".join(quote_literal("/" + header[i].replace("~", "~0").replace("/", "~1")) for i in indices)
        cells = "".join(f", cells[{position}] AS c{index}" for position, index in enumerate(indices, 1))
        return (
            f"SELECT record, 0 AS misfit{cells} FROM (SELECT {snapshot.start.record_count} + row_number() OVER () "
            f"AS record, {f'json ->> [{pointers}]' if indices else 'NULL'} AS cells FROM {objects})"
        )

    return TablePart(source.name, header, snapshot.record_count, build_query, frozenset(header), snapshot)


def _check_lines(path: Path, name: str, line_offset: int) -> None:
    with path.open("rb") as file:
        for line_number, line in enumerate(file, line_offset + 1):
            if line.strip() and not _is_object(line):
                raise _make_line_error(f"{name}:{line_number}") from None


def _make_line_error(location: str) -> Refused:
    return Refused(f'{location}: each line should be one JSON object, such as {{"name": "Ada"}}.')


def _is_object(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError, RecursionError:
        return False
