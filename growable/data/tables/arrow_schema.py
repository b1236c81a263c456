"""Reads time zones from the Arrow schema that pandas, polars and pyarrow store in a Parquet file.

Parquet itself stores UTC instants only, and DuckDB ignores this schema. It is a FlatBuffers message, defined by
Message.fbs and Schema.fbs of the Arrow format.
"""

import base64
import struct

MESSAGE_HEADER_SLOT = 2
SCHEMA_FIELDS_SLOT = 1
FIELD_NAME_SLOT = 0
FIELD_TYPE_TAG_SLOT = 2
FIELD_TYPE_SLOT = 3
TIMESTAMP_ZONE_SLOT = 1
TIMESTAMP_TYPE_TAG = 10
CONTINUATION_MARKER = b"\xff\xff\xff\xff"


def parse_time_zones(encoded_schema: bytes) -> dict[str, str]:
    """Map the name of each top-level timestamp column that has a time zone to that zone.

    Raises `ValueError` or `struct.error` if `encoded_schema` is corrupt.
    """
    buffer = base64.b64decode(encoded_schema).removeprefix(CONTINUATION_MARKER)[4:]  # without the length prefix

    def read_integer(format: str, position: int) -> int:
        return int(struct.unpack_from(format, buffer, position)[0])

    def dereference(position: int) -> int:
        return position + read_integer("<I", position)

    def find_slot(table: int, slot: int) -> int:
        """The position of the slot's value, or 0 if it is absent."""
        vtable = table - read_integer("<i", table)
        entry = 4 + 2 * slot
        offset = read_integer("<H", vtable + entry) if entry < read_integer("<H", vtable) else 0
        return offset and table + offset

    def read_string(table: int, slot: int) -> str:
        if not (position := find_slot(table, slot)):
            return ""
        start = dereference(position) + 4
        return buffer[start : start + read_integer("<I", start - 4)].decode()

    schema = dereference(find_slot(dereference(0), MESSAGE_HEADER_SLOT))
    fields = dereference(find_slot(schema, SCHEMA_FIELDS_SLOT))
    zones = {}
    for index in range(read_integer("<I", fields)):
        field = dereference(fields + 4 + 4 * index)
        if read_integer("<B", find_slot(field, FIELD_TYPE_TAG_SLOT)) != TIMESTAMP_TYPE_TAG:
            continue
        if zone := read_string(dereference(find_slot(field, FIELD_TYPE_SLOT)), TIMESTAMP_ZONE_SLOT):
            zones[read_string(field, FIELD_NAME_SLOT)] = zone
    return zones
