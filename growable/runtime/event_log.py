"""Append-only JSON lines: the journal of events, and the metrics. No read loads the whole file."""

import contextlib
import json
import re
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

FORMAT = 1
MAX_SEARCHED_BYTES = 1 << 24
LogRecord = dict[str, Any]


class EventLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._pending_lines: deque[str] = deque(maxlen=10_000)
        self._lock = threading.Lock()

    def append(self, **fields: Any) -> None:
        """Append a record. If the write fails, as on a full disk, it is retried at the next append."""
        self._pending_lines.append(json.dumps({"format": FORMAT, "time": round(time.time(), 3), **fields}) + "\n")
        with self._lock, contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b", buffering=0) as file:
                file.seek(max(file.tell() - 1, 0))
                if file.read(1) not in (b"", b"\n"):  # the last line was truncated
                    file.write(b"\n")
                while self._pending_lines:
                    line = self._pending_lines[0].encode()
                    if file.write(line) < len(line):
                        break
                    self._pending_lines.popleft()

    def read_tail(self, byte_count: int = 1 << 20) -> list[LogRecord]:
        """Return the records in the last `byte_count` bytes."""
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - byte_count))
            return _parse_records(file)

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def read_since(self, offset: int) -> tuple[list[LogRecord], int]:
        """Return the complete records after the byte `offset`, and the offset of their end."""
        if self.size <= offset:
            return [], offset
        with self.path.open("rb") as file:
            file.seek(offset)
            complete_lines, newline, _ = file.read().rpartition(b"\n")
        return _parse_records(complete_lines.splitlines()), offset + len(complete_lines + newline)

    def find_records(self, *keys: str) -> Iterator[LogRecord]:
        """Yield the records in the last MAX_SEARCHED_BYTES that have any of `keys`."""
        pattern = re.compile(b"|".join(f'"{key}": '.encode() for key in keys))
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(max(0, self.size - MAX_SEARCHED_BYTES))
            yield from (record for line in filter(pattern.search, file) for record in _parse_records([line]))

    def sample_records(self, count: int) -> list[LogRecord]:
        """Return about `count` records, evenly spaced through the file, and the last one."""
        size = self.size
        if size < 300 * count:
            return self.read_tail(size)
        lines = []
        with self.path.open("rb") as file:
            for i in range(count):
                file.seek(i * size // count)
                # After a seek the first line is usually partial, so it is discarded.
                first_line = file.readline()
                if i == 0:
                    lines.append(first_line)
                lines.append(file.readline())
        return _parse_records(dict.fromkeys(lines)) + self.read_tail(4096)[-1:]


def _parse_records(lines: Iterable[bytes]) -> list[LogRecord]:
    records = []
    for line in lines:
        with contextlib.suppress(ValueError):
            if isinstance(value := json.loads(line), dict):
                records.append(value)
    return records
