"""Rewrites a run's HTML report in the background while it trains."""

import contextlib
import threading
import time
from collections.abc import Callable

from growable.checkpoint.store import CheckpointStore
from growable.errors import GrowableError
from growable.paths import RunPaths
from growable.report.html import write_run_page
from growable.serialization import has_free_space
from growable.training.thread_pool import set_intra_op_threads

PAGE_BYTES = 10_000_000  # disk space reserved for one page


class ReportRefresher(threading.Thread):
    """Rewrites the page after new snapshots, using at most about 1% of the wall time."""

    def __init__(
        self, run: RunPaths, suppress_errors: Callable[[str], contextlib.AbstractContextManager[None]]
    ) -> None:
        super().__init__(daemon=True)
        self._run = run
        self._suppress_errors = suppress_errors
        self._closing = threading.Event()
        self._is_stale = not (run.directory / "report.html").exists()
        self.start()

    def mark_stale(self) -> None:
        self._is_stale = True

    def run(self) -> None:
        set_intra_op_threads(1)
        interval_seconds = 15.0
        while not self._closing.wait(interval_seconds):
            start_time = time.perf_counter()
            self._refresh()
            interval_seconds = max(2.0, 150 * (time.perf_counter() - start_time))

    def _refresh(self) -> None:
        if self._is_stale and self._has_free_space():
            self._is_stale = False
            # Snapshot and disk errors are reported by the checkpoint writer.
            with self._suppress_errors("its report"), contextlib.suppress(GrowableError, OSError):
                write_run_page(self._run)

    def _has_free_space(self) -> bool:
        """Return whether the disk has space for the page and for the two snapshots of a later edit."""
        with contextlib.suppress(GrowableError, OSError):
            recent_entries = CheckpointStore(self._run.checkpoint_directory).list_entries()[-4:]
            snapshot_bytes = max((entry.bytes for entry in recent_entries), default=0)
            return has_free_space(self._run.directory, PAGE_BYTES + 2 * snapshot_bytes)
        return False

    def close(self) -> None:
        self._closing.set()
        self.join()
        self._refresh()
