"""Copies a text table's complete records to a temporary UTF-8 file, enforcing the limits while it streams.

DuckDB scans the copy several times, so a file that is appended to or replaced meanwhile gives a consistent table.
"""

import codecs
import io
import re
import shutil
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol

from growable import limits
from growable.data import files
from growable.data.files import WIDE_BOMS, read_text_chunks, strip_compression_suffix
from growable.data.tables.parts import FileCopy, NotResumableError, TableCursor, check_row_count
from growable.errors import Refused

HEAD_LINE_COUNT = 1000
RESERVED_DISK_BYTES = 64 << 20


class Records(NamedTuple):
    length: int  # in the input
    text: bytes  # for DuckDB
    record_count: int
    blank_line_count: int


class RecordSyntax(Protocol):
    """Locates records in UTF-8 `data` that starts at a record boundary."""

    def measure_first(self, data: bytes) -> int:
        """Return the length of the first record, complete or not."""

    def split(self, data: bytes) -> Records:
        """Return the terminated records."""

    def accepts_tail(self, tail: bytes, location: str, is_resumed: bool) -> bool:
        """Whether the bytes after the last terminated record can be a complete record. May raise `Refused`."""


class TextSource:
    """A file's text with LF line terminators, from `cursor` up to the size that the file had when it was opened."""

    def __init__(self, path: Path, encoding: str, name: str, cursor: TableCursor | None) -> None:
        self.name = name
        self.cursor = cursor
        self._path = path
        self._encoding = encoding
        self._start = cursor or TableCursor()
        self._end_offset = self._start.byte_offset
        self._has_partial_character = False
        self._raw_chunks: deque[bytes] = deque()  # the last ones, which cover the incomplete record
        is_ascii_compatible = b"\r\n".decode(encoding, "ignore") == "\r\n"
        self._is_resumable = is_ascii_compatible and strip_compression_suffix(path) == path
        if cursor and not self._is_resumable:
            raise NotResumableError(f"{name} is compressed, or its encoding {encoding} is not ASCII-compatible.")
        self._chunks = self._decode_range() if self._is_resumable else read_text_chunks(path, encoding)

    def peek(self) -> str:
        """Return the start of the text, which `copy_records` still includes."""
        head: list[str] = []
        line_count = length = 0
        for chunk in self._chunks:
            head.append(chunk)
            line_count += chunk.count("\n")
            length += len(chunk)
            if line_count >= HEAD_LINE_COUNT or length > 2 * limits.MAX_TABLE_ROW_BYTES:
                break
        self._chunks = chain(head, self._chunks)
        return "".join(head)

    def copy_records(self, destination: Path, syntax: RecordSyntax, row_count: int) -> FileCopy:
        """`row_count` is added to this file's record count when `limits.TABLE_ROWS` is checked."""
        record_count = self._start.record_count
        line_count = self._start.line_count
        blank_count = byte_count = 0
        tail = b""
        with destination.open("wb") as file:
            for chunk in self._chunks:
                data = tail + chunk.encode()
                if len(data) > limits.MAX_TABLE_ROW_BYTES and syntax.measure_first(data) > limits.MAX_TABLE_ROW_BYTES:
                    raise Refused(
                        f"{self.name}:{line_count + 1}: the row is longer than {limits.MAX_TABLE_ROW_BYTES:,} bytes, "
                        "the limit. Check it for an unclosed quote."
                    )
                length, text, records, blanks = syntax.split(data)
                record_count += records
                blank_count += blanks
                line_count += data.count(b"\n", 0, length)
                byte_count += length
                check_row_count(self.name, max(row_count + record_count, blank_count))
                self._check_space(byte_count, length, destination.parent)
                file.write(text)
                tail = data[length:]
                self._discard_raw_chunks(len(tail))
            has_tail = bool(tail.strip()) or self._has_partial_character
            is_copied = (
                bool(tail.strip())
                and syntax.accepts_tail(tail, f"{self.name}:{line_count + 1}", self.cursor is not None)
                and not self._has_partial_character
                and self.cursor is None
            )
            if is_copied:
                file.write(syntax.split(tail + b"\n").text)
        end = unterminated_end = None
        if self._is_resumable:
            offset = self._end_offset - self._measure_raw_tail(tail)
            is_terminated = self._start.is_terminated or offset > self._start.byte_offset
            end = TableCursor(offset, record_count, line_count, is_terminated)
            if is_copied:
                unterminated_end = TableCursor(
                    self._end_offset, record_count + 1, line_count + tail.count(b"\n"), False
                )
        return FileCopy(
            path=destination,
            start=self._start,
            record_count=record_count + is_copied,
            end=end,
            unterminated_end=unterminated_end,
            has_unterminated_record=is_copied,
            has_omitted_record=has_tail and not is_copied,
        )

    def _check_space(self, byte_count: int, pending_bytes: int, directory: Path) -> None:
        if byte_count > limits.MAX_TABLE_BYTES:
            raise Refused(f"{self.name}: the table has more than {limits.MAX_TABLE_BYTES:,} bytes of text, the limit.")
        if byte_count > RESERVED_DISK_BYTES and shutil.disk_usage(directory).free < pending_bytes + RESERVED_DISK_BYTES:
            raise Refused(f"{self.name}: {directory.parent} has too little free space for a copy of the table's text.")

    def _decode_range(self) -> Iterator[str]:
        """Unlike `sources.chunks`, this tolerates a last character that is only partly written."""
        characters = codecs.getincrementaldecoder(self._encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        try:
            with self._path.open("rb", buffering=0) as file:
                size = file.seek(0, io.SEEK_END)
                if size < file.seek(self._end_offset):
                    raise NotResumableError(f"{self.name} is shorter than the cursor's byte_offset.")
                while raw := file.read(min(files.CHUNK_BYTES, size - self._end_offset)):
                    is_first = self._end_offset == self._start.byte_offset
                    if is_first and not self._start.is_terminated and not raw.startswith((b"\r", b"\n")):
                        raise NotResumableError(f"{self.name}: the last row that was read has grown.")
                    text = characters.decode(raw)
                    if "\0" in text or (self._end_offset == 0 and raw.startswith(WIDE_BOMS)):
                        raise UnicodeError("a NUL byte or a UTF-16 byte order mark")
                    if self._end_offset == 0:
                        text = text.removeprefix("\ufeff")
                    self._end_offset += len(raw)
                    self._raw_chunks.append(raw)
                    yield newlines.decode(text)
        except (UnicodeError, OSError) as error:
            if self.cursor:
                raise NotResumableError(f"{self.name}: {error}.") from None
            deque(read_text_chunks(self._path, self._encoding), maxlen=0)  # raises `Refused` with the line and cause
            raise Refused(f"{self.name}: {error}.") from None
        self._has_partial_character = bool(characters.getstate()[0])
        yield newlines.decode("", final=True)

    def _discard_raw_chunks(self, tail_length: int) -> None:
        """Keep the raw bytes of a tail. CRLF or GB18030 makes them at most twice as long as its UTF-8."""
        retained_length = sum(map(len, self._raw_chunks))
        while self._raw_chunks and retained_length - len(self._raw_chunks[0]) > 2 * tail_length + 8:
            retained_length -= len(self._raw_chunks.popleft())

    def _measure_raw_tail(self, tail: bytes) -> int:
        """Return the number of bytes that `tail` has in the file, before decoding."""
        line_count = tail.count(b"\n") + 1
        raw = b"".join(self._raw_chunks)[-2 * len(tail) - 8 :]
        return sum(map(len, (raw + b".").splitlines(keepends=True)[-line_count:])) - 1


def count_records(lines: bytes, blank_lines: re.Pattern[bytes] | None) -> tuple[int, int]:
    """Return the counts of non-blank and blank `lines`. `blank_lines` matches a terminator and the blanks after it."""
    line_count = lines.count(b"\n")
    if blank_lines is None:
        return line_count, 0
    record_count = blank_lines.sub(b"\n", b"\n" + lines).count(b"\n") - 1
    return record_count, line_count - record_count
