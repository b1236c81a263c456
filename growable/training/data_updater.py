"""Commits the datasets that the `DataReloader` has loaded, between two training steps."""

import time
from collections.abc import Callable

from growable.errors import GrowableError
from growable.runtime.controller import MAX_PENDING_SNAPSHOTS
from growable.runtime.protocols import ChangeCause, StateChange
from growable.training.backend import TrainerBackend, TrainingController
from growable.training.data_reloader import DataReloader, DatasetUpdate, WatchedDataset
from growable.training.dataset_change import prepare_dataset_change
from growable.training.interval_timer import IntervalTimer
from growable.training.model_selection import NOVELTY_THRESHOLD
from growable.training.state import TrainingState
from growable.training.task import Dataset, PreviousData

APPEND_LOG_INTERVAL = 300.0  # seconds between journal lines about appended data


class DataUpdater:
    def __init__(self, controller: TrainingController, backend: TrainerBackend, is_healthy: Callable[[], bool]) -> None:
        """`is_healthy` checks the live state for divergence, and recovers from it."""
        self._controller = controller
        self._backend = backend
        self._is_healthy = is_healthy
        self._append_log_timer = IntervalTimer(is_expired=True)
        self._logged_warnings: set[str] = set()
        self._reloader = DataReloader(self._create_watch())
        self._log_warnings()

    def start(self) -> None:
        self._reloader.start()

    def close(self) -> None:
        self._reloader.closing.set()

    def on_commit(self) -> None:
        self._reloader.watch = self._create_watch()
        self._log_warnings()

    def apply_pending_update(self) -> None:
        controller = self._controller
        writer = controller.writer
        is_blocked = controller.callbacks.is_searching or writer.backlog > MAX_PENDING_SNAPSHOTS or writer.failure
        if (update := self._reloader.get_update()) and not is_blocked:
            start_time = time.monotonic()
            try:
                if self._prepare_state(update):
                    controller.commit_change(ChangeCause.DATA, lambda: self._prepare_change(update))
                    self._reloader.finish_update(time.monotonic() - start_time)
            except GrowableError as error:
                self._reloader.finish_update(time.monotonic() - start_time, error)
        controller.events.set_alert("data_problem", self._reloader.problem)

    def _prepare_state(self, update: DatasetUpdate) -> bool:
        """Return False if the state had diverged. Save the best state if `update` makes its loss incomparable."""
        if update.is_append and update.dataset.task.validation_id == self._controller.state.validation_id:
            return self._is_healthy()
        return self._controller.callbacks.prepare_for_snapshot()

    def _prepare_change(self, update: DatasetUpdate) -> StateChange[TrainingState]:
        """Drop the edits of most routine appends, so that they do not fill the journal."""
        controller = self._controller
        seed = controller.policy.training.seed
        change = prepare_dataset_change(controller.state, update.dataset, seed, update.is_append)
        is_routine = (
            update.is_append
            and update.dataset.novelty <= NOVELTY_THRESHOLD
            and all(edit.kind in ("data", "series") for edit in change.edits)
        )
        if change.edits and is_routine and not self._append_log_timer.is_due(APPEND_LOG_INTERVAL):
            controller.mark_unsaved()
            return StateChange(change.state)
        return change

    def _create_watch(self) -> WatchedDataset:
        document = self._controller.document
        task = self._controller.state.task
        dataset = self._controller.state.dataset
        assert dataset is not None
        size = dataset.size

        def load_dataset(extendable: Dataset | None, is_growing: bool) -> Dataset:
            previous = PreviousData(task, document.policy, extendable=extendable, is_growing=is_growing)
            return self._backend.load_dataset(document, previous, size)

        key = (
            document.policy.data_settings,
            dataset.signature,
            dataset.checksum,
            task.validation_id,
            task.io_architecture,
        )
        return WatchedDataset(key, dataset, lambda: task.compute_signature(document, self._backend.run), load_dataset)

    def _log_warnings(self) -> None:
        assert self._controller.state.dataset is not None
        for warning in self._controller.state.dataset.warnings:
            if warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                self._controller.events.log_event("data", warning)
