"""Loads changes to the training files in a background thread, while training continues.

An append is loaded at once, and then at most once per `APPEND_INTERVAL`. A rewrite is loaded when the files stop
changing, or after `REWRITE_TIMEOUT`.
"""

import math
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from growable.data.file_cursor import UNTERMINATED_LINE_TIMEOUT, FileAuditor
from growable.errors import to_user_error
from growable.training.task import Dataset
from growable.training.thread_pool import set_intra_op_threads

# In seconds
CHECK_INTERVAL = 1.0
APPEND_INTERVAL = 5.0
NOTICE_DELAY = 5.0  # for which files that keep changing may be unusable before an alert is raised
REWRITE_TIMEOUT = 60.0
MAX_INTERVAL = 300.0

COST_FACTOR = 10  # the interval between loads is at least this multiple of their duration
AUDIT_BLOCKS = 64  # verified per check


class WatchedDataset(NamedTuple):
    key: object  # a loaded result is valid only while this stays the same
    dataset: Dataset  # the live one
    get_signature: Callable[[], str]
    load: Callable[[Dataset | None, bool], Dataset]  # takes `PreviousData.extendable` and `is_growing`


class DatasetUpdate(NamedTuple):
    key: object
    dataset: Dataset
    is_append: bool


class DataReloader(threading.Thread):
    def __init__(self, watch: WatchedDataset, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(daemon=True)
        self.watch = watch
        self.closing = threading.Event()
        self.problem: str | None = None
        self._clock = clock
        self._update: DatasetUpdate | None = None
        self._auditor = FileAuditor(watch.dataset.cursors)
        self._modified_signature: str | None = None  # of the live dataset, if the auditor found its files modified
        self._signature = watch.dataset.signature  # at the last check
        self._changed_at = -math.inf  # when `_signature` last changed
        self._stale_since: float | None = None  # when the files first differed from the live dataset
        self._last_attempt: object = None
        self._load_error: str | None = None  # of `_last_attempt`
        self._loaded_at = -math.inf
        self._durations = (0.0, 0.0)  # of the last two loads

    def get_update(self) -> DatasetUpdate | None:
        """Return the changed data, if any. Call `finish_update` after acting on it."""
        if self._update is not None and self._update.key != self.watch.key:
            self._update = None
        return self._update

    def finish_update(self, duration: float, error: Exception | None = None) -> None:
        """`duration` is how long applying the update paused training."""
        self._durations = self._durations[0], self._durations[1] + duration
        self._loaded_at = self._clock()
        self._load_error = self.problem = describe_failure(error) if error else None
        self._stale_since = self._stale_since if error else None
        self._update = None

    def run(self) -> None:
        set_intra_op_threads(1)
        interval = CHECK_INTERVAL
        while not self.closing.wait(interval):
            started_at, durations = self._clock(), self._durations
            self.check_files()
            if self._durations is durations:  # listing many files is slow; loads have their own interval
                interval = max(CHECK_INTERVAL, min(MAX_INTERVAL, COST_FACTOR * (self._clock() - started_at)))

    def check_files(self) -> None:
        if self._update is None:
            try:
                self._check_watch(self.watch)
            except Exception as error:
                self._report_problem(describe_failure(error))

    def _check_watch(self, watch: WatchedDataset) -> None:
        now, dataset = self._clock(), watch.dataset
        signature = watch.get_signature()
        is_changing = signature != self._signature
        if is_changing:
            self._signature, self._changed_at = signature, now
        is_idle = now - self._changed_at >= UNTERMINATED_LINE_TIMEOUT

        if self._modified_signature != dataset.signature:
            is_verified = self._auditor.verify_next(dataset.cursors, AUDIT_BLOCKS)
            self._modified_signature = None if is_verified else dataset.signature
        has_unread_line = any(cursor.offset < cursor.stat.size for cursor in dataset.cursors)
        if signature == dataset.signature and not self._modified_signature and not (is_idle and has_unread_line):
            self.problem = self._stale_since = self._load_error = self._last_attempt = None
            return

        if self._stale_since is None:
            self._stale_since = now
        may_report = not is_changing or now - self._stale_since >= NOTICE_DELAY
        if may_report and self._load_error:
            self._report_problem(self._load_error)
        # The shorter duration counts, so that an occasional full read does not delay the appends after it.
        if now - self._loaded_at < min(MAX_INTERVAL, COST_FACTOR * min(self._durations)):
            return
        if self._last_attempt == (watch.key, signature, is_idle, self._modified_signature):
            return
        rewritten = next((cursor.path for cursor in dataset.cursors if not cursor.is_intact()), None)
        is_append = rewritten is None and not self._modified_signature
        if rewritten and is_changing and now - self._stale_since < REWRITE_TIMEOUT:
            if may_report and not self._load_error:
                self._report_problem(
                    f"{rewritten} is being rewritten. It is read when it stops changing, or after "
                    f"{REWRITE_TIMEOUT:.0f} s. Training continues on the data as it was."
                )
            return
        if (is_append or is_changing) and now - self._loaded_at < APPEND_INTERVAL:
            return
        self._last_attempt = watch.key, signature, is_idle, self._modified_signature
        is_growing = is_changing if rewritten else not is_idle
        self._load_update(watch, is_append, is_growing)
        if may_report and self._load_error:
            self._report_problem(self._load_error)

    def _load_update(self, watch: WatchedDataset, is_append: bool, is_growing: bool) -> None:
        started_at = self._clock()
        update = self._load_error = None
        try:
            update = DatasetUpdate(watch.key, watch.load(watch.dataset if is_append else None, is_growing), is_append)
        except Exception as error:
            self._load_error = describe_failure(error)
        self._loaded_at = self._clock()
        self._durations = self._durations[1], self._loaded_at - started_at
        if update and not is_append:
            self._auditor, self._modified_signature = FileAuditor(update.dataset.cursors), None
        self._update = update

    def _report_problem(self, problem: str) -> None:
        """Each new `problem` is a journal line, so one that differs only in its numbers is ignored."""
        if re.sub(r"[\d,]+", "", problem) != re.sub(r"[\d,]+", "", self.problem or ""):
            self.problem = problem


def describe_failure(error: Exception) -> str:
    return f"{to_user_error(error)} Training continues on the data as it was."
