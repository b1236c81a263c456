"""Writes snapshots in submission order on a background thread, and retries after a failure."""

import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from growable.errors import GrowableError

RETRY_SECONDS = 2.0


class AsyncWriter[Job]:
    """Submitted jobs wait for `flush` until `start` is called; after that a thread writes them."""

    def __init__(self, write_job: Callable[[Job], None], directory: Path) -> None:
        self.failure: str | None = None  # the error message of the last queued write, if it failed
        self.last_write_seconds = 0.0
        self.submitted_count = 0
        self.written_count = 0
        self._write_job = write_job
        self._directory = directory
        self._jobs: deque[Job] = deque()
        self._write_lock = threading.Lock()
        self._wakeup = threading.Event()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def backlog(self) -> int:
        return len(self._jobs)

    def start(self, initialize_thread: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._run_worker, args=(initialize_thread,), daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self.submitted_count += 1
        self._jobs.append(job)
        self._wakeup.set()

    def flush(self) -> None:
        """Write all queued jobs in the calling thread. On failure raise `GrowableError` and keep them queued."""
        with self._write_lock:
            while self._jobs:
                if not self._write_first():
                    raise GrowableError(self.failure)

    def write_now(self, job: Job) -> None:
        """Flush, then write `job` synchronously. If that fails, raise `GrowableError` and never retry it."""
        self.flush()
        with self._write_lock:
            if failure := self._try_write(job):
                raise GrowableError(failure)

    def close(self) -> None:
        self._closing.set()
        self._wakeup.set()
        if self._thread:
            self._thread.join()

    def _run_worker(self, initialize_thread: Callable[[], None]) -> None:
        initialize_thread()
        while not self._closing.is_set():
            self._wakeup.clear()
            with self._write_lock:
                if self._jobs:
                    self._write_first()
            if self.failure:
                self._closing.wait(max(RETRY_SECONDS, 20 * self.last_write_seconds))
            elif not self._jobs and not self._closing.is_set():
                self._wakeup.wait()

    def _write_first(self) -> bool:
        self.failure = self._try_write(self._jobs[0])
        if not self.failure:
            self.written_count += 1
            self._jobs.popleft()
        return not self.failure

    def _try_write(self, job: Job) -> str | None:
        """Return an error message, or None on success."""
        start_time = time.perf_counter()
        try:
            self._write_job(job)
        except Exception as error:  # no error may end the thread: the owner reports it and continues
            return f"Cannot write a snapshot in {self._directory}: {getattr(error, 'strerror', None) or repr(error)}."
        self.last_write_seconds = time.perf_counter() - start_time
        return None
