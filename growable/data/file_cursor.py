"""Tracks how many bytes of a file were consumed, and detects whether the file was only appended to since.

`FileCursor.is_intact` reads a bounded number of bytes, so it can miss a same-length edit in the middle of a large
file that also grew. `FileAuditor`, which the reloader runs in the background, finds those.
"""

import os
import time
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

BLOCK_BYTES = 1 << 18
FULLY_VERIFIED_BLOCKS = 16  # `is_intact` verifies a prefix of up to this many blocks completely
UNTERMINATED_LINE_TIMEOUT = 60.0  # seconds without a write, after which a last line counts as complete


class FileStat(NamedTuple):
    inode: int
    size: int
    mtime_ns: int

    @classmethod
    def read(cls, path: Path) -> Self:
        stat = path.stat()
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns)

    def is_recent(self) -> bool:
        """Return whether the file was modified so recently that its writer may still complete the last line."""
        return time.time() - self.mtime_ns / 1e9 < UNTERMINATED_LINE_TIMEOUT


@dataclass(frozen=True)
class FileCursor:
    """An immutable position in a file's raw bytes, with checksums of everything before it."""

    path: Path
    stat: FileStat  # taken before the consumed bytes were read
    offset: int = 0
    checksums: tuple[int, ...] = ()  # CRC-32 of each block before `offset`; the last block may be partial

    @classmethod
    def start(cls, path: Path) -> Self:
        return cls(path, FileStat.read(path))

    @classmethod
    def scan(cls, path: Path, end: int | None = None) -> Self:
        """Return a cursor at `end`, by default the file size.

        Call it before parsing the same bytes, so that a write between the two reads is detected later.
        """
        cursor = cls.start(path)
        end = cursor.stat.size if end is None else end
        with path.open("rb") as file:
            while data := file.read(min(16 * BLOCK_BYTES, end - cursor.offset)):
                cursor = cursor.advance(data)
        return cursor

    def advance(self, data: bytes) -> Self:
        """Return the cursor after `data`, which must be the bytes at `offset`."""
        checksums = list(self.checksums)
        view = memoryview(data)
        if used := self.offset % BLOCK_BYTES:
            checksums[-1] = zlib.crc32(view[: BLOCK_BYTES - used], checksums[-1])
            view = view[BLOCK_BYTES - used :]
        checksums += [zlib.crc32(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)]
        return replace(self, offset=self.offset + len(data), checksums=tuple(checksums))

    def read_appended(self) -> tuple[bytes, Self]:
        """Return all bytes after `offset`, and this cursor with a fresh `stat`. `advance` it by what is consumed."""
        stat = FileStat.read(self.path)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(max(0, stat.size - self.offset)), replace(self, stat=stat)

    def is_intact(self) -> bool:
        """Return whether the file still starts with the consumed bytes. False if it is missing or unreadable."""
        try:
            stat = FileStat.read(self.path)
        except OSError:
            return False
        if stat == self.stat:
            return True
        if stat.size < self.offset:
            return False
        block_count = len(self.checksums)
        has_grown_in_place = stat.inode == self.stat.inode and stat.size > self.stat.size
        if has_grown_in_place and block_count > FULLY_VERIFIED_BLOCKS:
            # The last block can be a few bytes long, so the one before it is needed to detect a shift.
            return self.verify_blocks([0, block_count - 2, block_count - 1])
        return self.verify_blocks(range(block_count))

    def verify_blocks(self, indices: Iterable[int]) -> bool:
        try:
            with self.path.open("rb", buffering=0) as file:
                for index in indices:
                    start = index * BLOCK_BYTES
                    data = os.pread(file.fileno(), min(BLOCK_BYTES, self.offset - start), start)
                    if zlib.crc32(data) != self.checksums[index]:
                        return False
        except OSError:
            return False
        return True


def find_last_line_end(path: Path) -> int:
    """Return the offset after the file's last line feed byte, or 0 if it has none."""
    with path.open("rb") as file:
        for start in reversed(range(0, file.seek(0, os.SEEK_END), BLOCK_BYTES)):
            file.seek(start)
            if (index := file.read(BLOCK_BYTES).rfind(b"\n")) >= 0:
                return start + index + 1
    return 0


class FileAuditor:
    """Verifies every block of each file that changed, a few blocks per call, in rotation."""

    def __init__(self, cursors: Sequence[FileCursor]) -> None:
        """`cursors` are from a full read, so they need no verification until their files change."""
        self._stats = {cursor.path: cursor.stat for cursor in cursors}
        self._next_index: dict[Path, int] = {}
        self._pending_count: dict[Path, int] = {}  # blocks left to verify, in round-robin order

    def verify_next(self, cursors: Sequence[FileCursor], block_budget: int) -> bool:
        """Return False if a block differs from its checksum. Read at most `block_budget` blocks."""
        by_path = {cursor.path: cursor for cursor in cursors if cursor.checksums}
        for path, cursor in by_path.items():
            if self._stats.get(path) != cursor.stat:
                self._stats[path] = cursor.stat
                self._pending_count[path] = len(cursor.checksums)
        for path in list(self._pending_count):
            if not block_budget:
                break
            pending_count = self._pending_count.pop(path)
            if path not in by_path:
                continue
            block_count = len(by_path[path].checksums)
            first = self._next_index.get(path, 0)
            count = min(pending_count, block_budget)
            if not by_path[path].verify_blocks((first + i) % block_count for i in range(count)):
                return False
            self._next_index[path] = (first + count) % block_count
            block_budget -= count
            if count < pending_count:
                self._pending_count[path] = pending_count - count
        return True
