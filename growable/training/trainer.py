"""The training loop. Between two steps it checks for divergence, evaluates, serves requests and takes new data."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from growable.checkpoint.metadata import SnapshotMetadata
from growable.errors import GrowableError, Refused
from growable.runtime.actions import reload_if_changed
from growable.runtime.messages import ErrorReply, SearchResult, TryRequest
from growable.runtime.protocols import ChangeCause, LoopCallbacks, StateChange
from growable.runtime.server import RequestServer
from growable.runtime.status import RunStatus
from growable.surgery.edits import Edit
from growable.training.architecture_search import ArchitectureSearch
from growable.training.backend import TrainerBackend, TrainingController
from growable.training.best_snapshots import BestSnapshotSaver
from growable.training.data_updater import DataUpdater
from growable.training.edit_evaluation import update_edit_evaluation
from growable.training.fine_tuning import measure_forgetting
from growable.training.first_step_guard import EditReverted, guard_first_step
from growable.training.growth_executor import run_growth_planner
from growable.training.interval_timer import IntervalTimer
from growable.training.recovery import (
    DIVERGENCE_CHECK_INTERVAL,
    MAX_DIVERGENCES,
    NON_FINITE_REASON,
    DivergenceMonitor,
    is_finite,
)
from growable.training.reporter import ProgressReporter
from growable.training.state import TrainingState
from growable.training.step_runner import StepRunner, is_evaluation_due, run_evaluation
from growable.training.thread_pool import stop_thread_pool
from growable.training.train_step import StepExecutor

STATUS_INTERVAL_SECONDS = 0.5
IDLE_POLL_SECONDS = 0.05
HEARTBEAT_INTERVAL_SECONDS = 5.0


@dataclass
class TrainerHooks:
    """The caller's callbacks. An exception in one does not stop training."""

    on_status: Callable[[RunStatus, float | None], None] = lambda status, fraction_complete: None
    on_sample: Callable[[str], None] | None = None
    on_snapshot_written: Callable[[], None] = lambda: None  # called in the writer thread
    on_state_replaced: Callable[[], None] = lambda: None  # called after an edit or a rollback
    stop_event: threading.Event = field(default_factory=threading.Event)


class Trainer(LoopCallbacks):
    def __init__(
        self,
        controller: TrainingController,
        backend: TrainerBackend,
        hooks: TrainerHooks,
        executor: StepExecutor | None = None,
    ) -> None:
        reload_if_changed(controller)
        if controller.state.dataset is None:
            controller.commit_change(
                ChangeCause.DATA, lambda: backend.prepare_data(controller.state, controller.document)
            )
        self.controller = controller
        self.backend = backend
        self.hooks = hooks
        self.search_result: SearchResult | ErrorReply | None = None  # of the last architecture search
        self._search: ArchitectureSearch | None = None
        self._step_runner = StepRunner(executor)
        self._divergence_monitor = DivergenceMonitor(controller.state)
        self._data_updater = DataUpdater(controller, backend, self._is_healthy)
        self._best_saver = BestSnapshotSaver(controller)
        self._reporter = ProgressReporter(controller, backend.tensorboard, hooks.on_status, hooks.on_sample)
        self._server = RequestServer(controller)
        self._start_time = time.monotonic()
        self._status_timer = IntervalTimer(is_expired=True)
        self._heartbeat_timer = IntervalTimer()
        self._forgetting_timer = IntervalTimer()
        controller.attach_loop(self)

    def train(self, seconds: float | None = None, steps: int | None = None, search: TryRequest | None = None) -> None:
        """Train until a limit is reached, a stop is requested, or `search` is decided. Call it once."""
        events = self.controller.events
        self._data_updater.start()
        try:
            self._search = ArchitectureSearch.resume(self.controller, self.backend, self._step_runner)
            if search is not None and (self._search is None or self._search.request != search):
                self._search = ArchitectureSearch.start(self.controller, self.backend, self._step_runner, search)
            self._run_loop(seconds, steps, until_decided=search is not None)
            self._save_on_stop()
        except Exception as error:
            self._save_after_error()
            if isinstance(error, GrowableError):
                raise
            self._stop_with_failure(
                f"{events.log_error(error)}\nTraining stopped at step {self.controller.state.step:,}, which is saved."
            )
        finally:
            self._data_updater.close()
            stop_thread_pool()
            self._server.close()
        if events.alerts.failure:
            raise GrowableError(events.alerts.failure)

    def _run_loop(self, seconds: float | None, steps: int | None, until_decided: bool) -> None:
        self._start_time = time.monotonic()
        first_step = self.controller.total_steps
        while not self.hooks.stop_event.is_set() and (self._search or not until_decided):
            limits = (self._elapsed_seconds, seconds), (self.controller.total_steps - first_step, steps)
            fractions = [used / limit if limit else 1 for used, limit in limits if limit is not None]
            fraction_complete = max(fractions, default=None)
            if (fraction_complete or 0) >= 1:
                break
            if self._search is not None:
                self._advance_search(self._search)
            elif steps is None and self.controller.state.progress.is_converged:
                self._wait_for_data()
            else:
                self._run_step()
            if self._server.watcher.is_due():
                self._server.serve_pending()
                self._data_updater.apply_pending_update()
                self._report_progress(fraction_complete)

    def _run_step(self) -> None:
        controller = self.controller
        try:
            with guard_first_step(controller, self.backend):
                self._step_runner.run_step(controller.state, controller.policy)
        except EditReverted:
            return
        controller.count_step()
        if controller.state.step % DIVERGENCE_CHECK_INTERVAL == 0 and not self._is_healthy(check_tensors=False):
            return
        if is_evaluation_due(controller.state):
            if not self._is_healthy():
                return
            self._run_evaluation()
        controller.run_scheduled_tasks()

    def _run_evaluation(self) -> None:
        controller = self.controller
        run_evaluation(controller.state)
        if change := controller.state.model_selection.on_evaluation(controller.state, controller.policy):
            self._best_saver.save_candidate()
            controller.commit_change(ChangeCause.OVERFITTING, lambda: change)
        if self._forgetting_timer.is_due(min(30.0, 0.5 + self._elapsed_seconds / 5)):
            self._measure_forgetting()
        evaluated_state = controller.state
        state_copy = self._divergence_monitor.mark_healthy(evaluated_state)
        loss = state_copy.evaluated_loss
        self._reporter.log_evaluation(state_copy)
        controller.record_loss(loss)
        controller.record_evaluation(update_edit_evaluation(controller.state.progress, state_copy.step, loss))
        # Before the best snapshot, which the snapshot before a change makes unnecessary.
        if controller.policy.declared_layers is None:
            run_growth_planner(controller, self.backend)
        if controller.state is evaluated_state:
            # With the current progress: a best snapshot at the last step is the one that the run resumes from.
            self._best_saver.on_evaluation(replace(state_copy, progress=replace(evaluated_state.progress)))
        self._best_saver.save_if_due(self._elapsed_seconds)

    def _advance_search(self, search: ArchitectureSearch) -> None:
        events = self.controller.events
        try:
            self.search_result = search.advance()
        except Exception as error:
            self.search_result = ErrorReply.from_error(events.log_error(error))
            events.log_event("race", f"the trials were cancelled: {self.search_result.message}")
            search.cancel()
        if self.search_result is not None:
            self._search = None
            self._server.finish_search(self.search_result)

    def _wait_for_data(self) -> None:
        if not self.controller.writer.failure:
            self._save_if_changed("rest")
        if self._heartbeat_timer.is_due(HEARTBEAT_INTERVAL_SECONDS):
            self._step_runner.executor.send_heartbeat()
        self.hooks.stop_event.wait(IDLE_POLL_SECONDS)

    def _report_progress(self, fraction_complete: float | None) -> None:
        if self._status_timer.is_due(STATUS_INTERVAL_SECONDS):
            if not self.is_searching:
                self._step_runner.sync_metrics(self.controller.state)
            self._reporter.report_progress(self._elapsed_seconds, fraction_complete)

    def _measure_forgetting(self) -> None:
        with self.controller.events.suppress_noncritical_errors("measuring forgetting"):
            measure_forgetting(self.controller.state)

    @property
    def _elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    # Divergence and stopping

    def _is_healthy(self, check_tensors: bool = True) -> bool:
        """If the run has diverged, restore the last healthy state; after `MAX_DIVERGENCES` in a row, also stop."""
        controller = self.controller
        self._step_runner.sync_metrics(controller.state)
        if (reason := self._divergence_monitor.detect_divergence(controller.state, check_tensors)) is None:
            return True
        self._recover_from_divergence(reason)
        if self._divergence_monitor.divergence_count >= MAX_DIVERGENCES:
            self._stop_with_failure(
                f"Training diverged {MAX_DIVERGENCES} times in a row ({reason}), so it stopped. The last healthy "
                f"state is saved. Lower `training.learning_rate` in {controller.run.policy_path}, or set it to auto."
            )
        return False

    def _recover_from_divergence(self, reason: str) -> None:
        state = self._divergence_monitor.restore_last_healthy()
        scale = state.progress.schedule.rate_scale
        message = (
            f"{reason} by step {self.controller.state.step}; restored the last healthy state, "
            f"at {scale:.2g} times the learning rate"
        )
        change = StateChange(state, [Edit("retreat", message, exact=False)])
        self.controller.commit_change(ChangeCause.DIVERGENCE, lambda: change)

    def _stop_with_failure(self, message: str) -> None:
        self.controller.events.set_alert("failure", message, quietly=True)
        self.stop()

    def _save_on_stop(self) -> None:
        if self._search is not None:
            self._search.save_active_trial()
            return
        self.prepare_for_snapshot()
        self._save_if_changed("stop")

    def _save_if_changed(self, reason: str) -> None:
        if self.controller.snapshots.has_unsaved_changes:
            self._measure_forgetting()
            self._reporter.log_metrics()
            self.controller.snapshots.queue_snapshot(reason)

    def _save_after_error(self) -> None:
        """Save with as little other work as possible, since that may fail too."""
        with contextlib.suppress(Exception):
            if not is_finite(self.controller.state):
                self._recover_from_divergence(NON_FINITE_REASON)
        if self.controller.snapshots.has_unsaved_changes:
            self.controller.snapshots.queue_snapshot("stop")

    # LoopCallbacks

    @property
    def is_searching(self) -> bool:
        return self._search is not None

    @property
    def trial_name(self) -> str | None:
        return self._search.trial.name if self._search and self._search.trial else None

    @property
    def search_progress(self) -> float | None:
        return self._search.fraction_complete if self._search else None

    def prepare_for_snapshot(self) -> bool:
        is_healthy = self.is_searching or self._is_healthy()
        self._best_saver.save_candidate()
        return is_healthy

    def on_commit(self, cause: ChangeCause) -> TrainingState:
        state = self.controller.state
        self._step_runner.reset()
        state_copy = self._divergence_monitor.mark_healthy(state)
        self._status_timer.expire()
        if cause is not ChangeCause.DATA:  # `DataUpdater` has saved the candidate, unless its loss is still comparable
            self._best_saver.discard_candidate()
        if (loss := state.model_selection.get_selected_loss(state.progress)) is not None:
            self.controller.record_loss(loss)
        self._data_updater.on_commit()
        with self.controller.events.suppress_noncritical_errors("releasing memory"):
            self.hooks.on_state_replaced()
        return state_copy

    def on_snapshot_written(self, entry: SnapshotMetadata) -> None:
        self._best_saver.on_snapshot_written(entry)
        self.hooks.on_snapshot_written()

    def start_search(self, request: TryRequest) -> None:
        if self._search is None:
            self._search = ArchitectureSearch.start(self.controller, self.backend, self._step_runner, request)
        elif self._search.request != request:
            raise Refused("Another `growable try` is running. Wait for it, or stop the trainer.")

    def stop(self) -> None:
        self.hooks.stop_event.set()
