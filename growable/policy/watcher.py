"""Watches a policy file, and debounces changes to it.

The file is polled, because file system events stop when a directory is replaced and never arrive on network
file systems. Events from watchdog only trigger an early poll, and indicate that a write is still in progress.
"""

import contextlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer

from growable.errors import Refused
from growable.policy.parser import read_policy_bytes

POLL_INTERVAL_SECONDS = 0.1
DEBOUNCE_SECONDS = 0.75  # without a change; doubled if the file does not end with a newline
OPEN_WRITER_TIMEOUT_SECONDS = 30.0  # how long to wait for a writer that has not closed the file


class PolicyWatcher(FileSystemEventHandler):
    """Events in `extra_directories` also make `is_due` true."""

    def __init__(
        self, path: Path, extra_directories: Sequence[Path] = (), poll_interval: float = POLL_INTERVAL_SECONDS
    ) -> None:
        self.path = path
        self._poll_interval = poll_interval
        self._has_pending_event = True
        self._next_poll_time = 0.0
        self._last_content = self._read_content()
        self._last_change_time = time.monotonic()
        self._content_at_close = self._last_content
        self._is_write_in_progress = False
        self._observer = Observer()
        with contextlib.suppress(OSError):  # the watch limit is reached or a directory is missing: rely on polling
            for directory in (path.parent, *extra_directories):
                self._observer.schedule(self, str(directory))
            self._observer.start()

    def on_any_event(self, event: FileSystemEvent) -> None:
        if event.event_type in ("opened", "closed_no_write"):
            return
        self._has_pending_event = True
        if str(self.path) in (event.src_path, event.dest_path):
            # Only Linux reports the close that ends a write.
            self._is_write_in_progress = event.event_type == "modified" and sys.platform == "linux"
            if event.event_type in ("closed", "moved"):
                self._content_at_close = self._read_content()

    def is_due(self) -> bool:
        """Return whether to poll now. This does no I/O, so it can be called at every step."""
        if not self._has_pending_event and time.monotonic() < self._next_poll_time:
            return False
        self._has_pending_event = False
        self._next_poll_time = time.monotonic() + self._poll_interval
        return True

    def read_debounced(self) -> tuple[bool, bytes | None]:
        """Return whether the content is stable, and the content, which is None if the file is unreadable."""
        content = self._read_content()
        now = time.monotonic()
        if content != self._last_content:
            self._last_content = content
            self._last_change_time = now
        delay = DEBOUNCE_SECONDS if content and content.endswith(b"\n") else 2 * DEBOUNCE_SECONDS
        if self._is_write_in_progress and content != self._content_at_close:
            delay = OPEN_WRITER_TIMEOUT_SECONDS
        return now - self._last_change_time >= delay, content

    def _read_content(self) -> bytes | None:
        try:
            return read_policy_bytes(self.path)
        except Refused:
            return None

    def close(self) -> None:
        self._observer.stop()
