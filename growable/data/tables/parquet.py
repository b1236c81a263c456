"""Reads Parquet files."""

import json
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import duckdb

from growable.data.tables import arrow_schema
from growable.data.tables.parts import TablePart, format_zoned_time, quote_literal
from growable.errors import Refused


def open_part(database: duckdb.DuckDBPyConnection, path: Path, link: Path, name: str) -> TablePart:
    database.execute("SET TimeZone = 'UTC'")
    link.symlink_to(path.resolve())  # DuckDB would expand brackets and asterisks in `path` as a glob
    source = f"read_parquet({quote_literal(link)}, hive_partitioning = false)"
    types = {row[0]: row[1] for row in database.execute(f"DESCRIBE FROM {source}").fetchall()}
    header = tuple(types)
    [(row_count,)] = database.execute(f"SELECT num_rows FROM parquet_file_metadata({quote_literal(link)})").fetchall()

    def build_query(indices: Sequence[int], row_limit: int) -> str:
        zoned = [index for index in indices if types[header[index]] == "TIMESTAMP WITH TIME ZONE"]
        zones = _read_time_zones(database, link, name) if zoned else {}
        cells = {index: f"#{index + 1}::VARCHAR" for index in indices}
        for index in zoned:
            cells[index] = _format_in_zone(f"#{index + 1}", zones.get(header[index], "UTC"))
        selected = "".join(f", {cell} AS c{index}" for index, cell in cells.items())
        return f"SELECT row_number() OVER () AS record, 0 AS misfit{selected} FROM {source}"

    return TablePart(name, header, row_count, build_query, frozenset(x for x in header if types[x] != "VARCHAR"))


def _read_time_zones(database: duckdb.DuckDBPyConnection, path: Path, name: str) -> dict[str, str]:
    metadata = dict(database.execute(f"SELECT key, value FROM parquet_kv_metadata({quote_literal(path)})").fetchall())
    try:
        if b"ARROW:schema" in metadata:
            return arrow_schema.parse_time_zones(metadata[b"ARROW:schema"])
        columns = json.loads(metadata.get(b"pandas", "{}")).get("columns", [])  # all that fastparquet writes
        return {x["name"]: zone for x in columns if (zone := (x.get("metadata") or {}).get("timezone"))}
    except ValueError, KeyError, AttributeError, struct.error:
        raise Refused(f"{name}: the metadata that holds the columns' time zones is corrupt.") from None


def _format_in_zone(instant: str, zone: str) -> str:
    """`zone` is an IANA name or a fixed offset such as +05:30."""
    utc_time = f"{instant}::TIMESTAMP"
    if offset := re.fullmatch(r"(?:UTC)?([+-])(\d\d):?(\d\d)", zone):
        minutes = int(offset[2]) * 60 + int(offset[3])
        return format_zoned_time(f"({utc_time} {offset[1]} to_minutes({minutes}))", utc_time)
    return format_zoned_time(utc_time if zone == "UTC" else f"timezone({quote_literal(zone)}, {instant})", utc_time)
