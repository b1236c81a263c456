"""How far each file of a table has been read."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from growable.data.file_cursor import FileCursor, FileStat, find_last_line_end
from growable.data.tables.parts import TableCursor, TablePart


class FilePosition(NamedTuple):
    file: FileCursor  # verifies the bytes that were read
    records: TableCursor | None  # resumes parsing; None for a file that can only be read in full

    @property
    def has_changed(self) -> bool:
        return FileStat.read(self.file.path) != self.file.stat

    @property
    def has_unread_bytes(self) -> bool:
        return self.records is not None and self.records.byte_offset < self.file.stat.size


def scan_complete_lines(path: Path) -> FileCursor:
    """Call before parsing, so that a write between the two reads is detected later."""
    return FileCursor.scan(path, find_last_line_end(path))


def advance_position(file: FileCursor, records: TableCursor | None) -> FilePosition:
    """Move `file` up to where parsing stopped. Without `records`, that is the end of the file."""
    end = file.stat.size if records is None else records.byte_offset
    if end > file.offset:
        file = file.advance(file.read_appended()[0][: end - file.offset])
    return FilePosition(file, records)


def omit_unterminated_record(part: TablePart) -> TablePart:
    """Return `part` without a last record that has no line terminator yet, which a writer may still extend."""
    file_copy = part.file_copy
    if not (file_copy and file_copy.end and file_copy.has_unterminated_record):
        return part
    return replace(
        part,
        build_query=lambda *options: f"FROM ({part.build_query(*options)}) WHERE record < {file_copy.record_count}",
        file_copy=replace(file_copy, has_unterminated_record=False, has_omitted_record=True),
    )
