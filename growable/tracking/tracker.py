"""The public `Tracker` class."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from growable.checkpoint.retention import TRACKER, check_tag
from growable.errors import GrowableError, Refused
from growable.nn.outcome import Outcome
from growable.nn.owners import Optimizers, to_optimizer_list
from growable.paths import Home, get_display_path
from growable.runtime.actions import apply_cull, reload_if_changed, roll_back
from growable.runtime.controller import RunController
from growable.runtime.event_log import EventLog
from growable.runtime.locks import acquire_owner_lock, acquire_trainer_lock
from growable.runtime.protocols import ChangeCause, LoopCallbacks, StateChange
from growable.runtime.server import RequestServer
from growable.surgery.edits import Edit
from growable.tasks.external.schema import pin_tracker_layers, plan_layer_edits
from growable.tasks.external.spec import SPEC
from growable.tracking.adapters import create_adapter
from growable.tracking.backend import TrackerBackend, compute_finite_mean
from growable.tracking.state import TrainingObjects

logger = logging.getLogger("growable")

# A user's step may take only a millisecond, so periodic work is scheduled by time.
POLL_INTERVAL_SECONDS = 0.3
PUBLISH_INTERVAL_SECONDS = 0.8
MAX_METRICS_INTERVAL_SECONDS = 30.0
METRICS_INTERVAL_SECONDS_PER_STEP = 1e-4  # the interval grows with the length of the run
MAX_LOSS_SAMPLES = 64  # averaged for one line of metrics
# Nodes are measured again once the step has changed by this fraction, or the time budget allows it.
STALE_STEP_FRACTION = 0.1
MEASUREMENT_TIME_FRACTION = 0.01


class Tracker(LoopCallbacks):
    """Adds a watched policy file, a snapshot history and rollback to a training loop of your own.

    The Tracker locks the run until it is closed. As a context manager it closes on exit, and saves a final snapshot
    unless an exception other than `KeyboardInterrupt` is propagating.

    Args:
        name: The run's name. Its policy is `policies/NAME.yaml`, which is created if it is missing.
        network: The whole model, or a `growable.LSTM` whose readers are listed in `readers`.
        readers: The `nn.Linear` modules that read the output of a `growable.LSTM` passed as `network`. For a whole
            model they are found by tracing.
        optimizer: An optimizer or a list of them. Their state is saved, and follows each edit.
        scheduler: A learning-rate scheduler or a list of them, saved through `state_dict`.
        model: A module that contains `network`, and whose other weights are saved too.
        home: The directory that contains `policies/`, `checkpoints/` and `runs/`. Defaults to `$GROWABLE_HOME`,
            or the working directory.
        inputs: Sample inputs on which edits are calibrated and verified, as for `growable.resize`. The default is
            the model's first eight calls, or the recent inputs of a `growable.LSTM` passed as `network`.
        forward: A function to call in place of the model, such as `model.encode`; see `growable.resize`.
        resume: Whether to restore the latest snapshot of an existing run. If False, the model keeps its weights and
            the history continues from them.

    Raises:
        Refused: The model contains no recurrent module, an argument has the wrong type, the run belongs to
            `growable run` or is in use, or its snapshot does not match the model.
        GrowableError: The history cannot be read or written.
    """

    def __init__(
        self,
        name: str,
        network: nn.Module | None = None,
        readers: Sequence[nn.Linear] = (),
        optimizer: Optimizers = None,
        scheduler: Any = None,
        model: nn.Module | None = None,
        home: str | Path | None = None,
        *,
        inputs: Any = None,
        forward: Callable[..., Any] | None = None,
        resume: bool = True,
    ) -> None:
        run = Home.from_path(home).get_run(name)
        optimizers = to_optimizer_list(optimizer)
        self._name = run.name
        self._metrics_log = EventLog(run.directory / "metrics.jsonl")
        self._unlogged_losses: list[Tensor | float] = []
        self._synced_fingerprint: object = None  # of the architecture that the policy is known to describe
        with contextlib.ExitStack() as exit_stack:
            self._adapter = create_adapter(
                network, readers=readers, model=model, optimizers=optimizers, inputs=inputs, forward=forward
            )
            exit_stack.callback(self._adapter.close)
            objects = TrainingObjects(self._adapter.saved_modules, optimizers, _to_scheduler_list(scheduler))
            self._backend = TrackerBackend(run, self._adapter, objects, resume)
            exit_stack.enter_context(acquire_trainer_lock(run))
            exit_stack.enter_context(acquire_owner_lock(run, wait=True))
            has_history = run.checkpoint_directory.exists()
            start_time = time.monotonic()
            # Events are logged as warnings, because `logging` hides lower levels by default.
            self._controller = RunController(
                run, self._backend, self._log_info, self._log_warning, is_warning=lambda event: event != "created"
            )
            exit_stack.callback(self._controller.close)
            self._record_measurement(start_time)
            self._last_publish_time = time.monotonic()
            self._last_metrics_time = time.monotonic()
            self._last_metrics_total_steps = self._controller.total_steps
            self._start_run(has_history, resume)
            self._server = exit_stack.enter_context(
                contextlib.closing(RequestServer(self._controller, POLL_INTERVAL_SECONDS))
            )
            self._controller.attach_loop(self)
            self._controller.publish_status()
            self._exit_stack: contextlib.ExitStack | None = exit_stack.pop_all()

    def _start_run(self, has_history: bool, resume: bool) -> None:
        """Report a resume, then apply the culls and policy changes that were requested while the loop was stopped."""
        controller = self._controller
        backend = self._backend
        backend.loads_weights = True
        if controller.snapshots.entry and has_history and resume:
            message = f"resumed from snapshot {controller.snapshots.entry.id}, at step {backend.step:,}"
            self._log_warning("; ".join([message, *backend.restore_warnings]))
            if backend.restore_warnings:  # measuring also detects whether the model stores a state of its old width
                self._measure_nodes()
        if not resume:
            controller.mark_unsaved()
        self._sync_policy_with_model()
        for request in backend.pending_culls:
            with controller.events.suppress_noncritical_errors("a deferred cull"):
                apply_cull(controller, request)
        reload_if_changed(controller)
        self._sync_policy_with_model()
        controller.writer.flush()
        backend.last_outcome = None

    @property
    def steps(self) -> int:
        """The number of `step` calls in the model's history. Resuming and rolling back restore it."""
        return self._backend.step

    @property
    def last_rejection(self) -> str | None:
        """The error message for the policy file if its latest version was refused, otherwise None."""
        return self._controller.events.alerts.last_rejection

    def step(self, loss: Tensor | float | None = None) -> Outcome | None:
        """Count one training step, apply policy changes, serve commands, and take a snapshot if one is due.

        Call it after `optimizer.step()`. A refused policy or a failed save is logged, and never raised.

        Args:
            loss: The training loss, for the metrics and for evaluating edits. A tensor with several elements is
                averaged.

        Returns:
            The outcome of the edit that this call applied, or None.

        Raises:
            GrowableError: The Tracker is closed.
        """
        self._check_open()
        controller = self._controller
        backend = self._backend
        backend.step += 1
        controller.count_step()
        try:
            if loss is not None:
                scalar_loss = _to_scalar(loss)
                self._unlogged_losses.append(scalar_loss)
                controller.record_evaluation(backend.evaluator.record_loss(backend.step, scalar_loss))
            if self._adapter.fingerprint != self._synced_fingerprint:
                self._sync_policy_with_model()
            controller.run_scheduled_tasks()
            if backend.last_outcome is None and self._server.watcher.is_due():
                self._run_periodic_tasks()
        except Exception:  # the context manager is entered only on failure, to keep it out of every step
            with controller.events.suppress_noncritical_errors("following its policy"):
                raise
        outcome = backend.last_outcome
        backend.last_outcome = None
        return outcome

    def snapshot(self, tag: str | None = None, loss: Tensor | float | None = None, reason: str | None = None) -> str:
        """Save a snapshot, and wait until it is on disk.

        Args:
            tag: A name for the snapshot, which exempts it from pruning. A tag in use moves to this snapshot.
            loss: The validation loss. The snapshot with the lowest is "best". A non-finite value is ignored.
            reason: The reason that `growable log` shows. Defaults to "validation" with a `loss`, else "tracker".

        Returns:
            The snapshot's id.

        Raises:
            Refused: `tag` is not a valid tag, or a state dict contains a value that requires pickle.
            GrowableError: The Tracker is closed, or the snapshot cannot be written.
        """
        self._check_open()
        if tag is not None:
            check_tag(tag)
        reason = reason or (TRACKER if loss is None else "validation")
        validation_loss = None if loss is None else torch.as_tensor(loss, dtype=torch.float64).item()
        if validation_loss is not None and not math.isfinite(validation_loss):
            validation_loss = None
        self._sync_policy_with_model()
        self.prepare_for_snapshot()
        self._write_metrics(validation_loss)
        self._controller.mark_unsaved()
        reply = self._controller.snapshots.take_snapshot(reason, tag, validation_loss=validation_loss)
        if reply.moved_from:
            self._log_warning(f'the tag "{tag}" has moved from snapshot {reply.moved_from} to {reply.id}')
        self._controller.writer.flush()
        self._controller.publish_status()
        return reply.id

    def rollback(self, snapshot: str) -> str:
        """Restore the model, optimizers, schedulers and policy file from a snapshot, in place.

        Args:
            snapshot: A snapshot id, a tag, "latest" or "best".

        Returns:
            The id of a snapshot of the state before the rollback. Rolling back to it undoes this call.

        Raises:
            Refused: `snapshot` does not exist, or does not match the model.
            GrowableError: The Tracker is closed, or the history cannot be read or written.
        """
        self._check_open()
        self._sync_policy_with_model()
        self._controller.mark_unsaved()
        undo_id = roll_back(self._controller, str(snapshot)).snapshot
        self._controller.publish_status()
        return undo_id

    def close(self, save: bool = True) -> None:
        """Remove the Tracker's hooks from the model and unlock the run. Further calls do nothing.

        Args:
            save: Whether to save a final snapshot first.

        Raises:
            GrowableError: A snapshot cannot be written. The run is still unlocked.
        """
        if self._exit_stack:
            with self._exit_stack:
                try:
                    if save:
                        self.snapshot(reason="stop")
                finally:
                    self._exit_stack = None

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self.close(save=exception_type in (None, KeyboardInterrupt))

    # Callbacks of the run's controller; not part of the public API.

    def prepare_for_snapshot(self) -> bool:
        """Measure the nodes if their statistics are stale. Only snapshots need them, so a step never measures."""
        step_change = abs(self.steps - self._last_measurement_step)
        elapsed_seconds = time.monotonic() - self._last_measurement_time
        is_stale = step_change > STALE_STEP_FRACTION * self._last_measurement_step
        is_within_budget = elapsed_seconds * MEASUREMENT_TIME_FRACTION > self._last_measurement_seconds
        if step_change and (is_stale or is_within_budget):
            self._measure_nodes()
        return True

    def on_commit(self, cause: ChangeCause) -> None:
        self._write_metrics()
        self._synced_fingerprint = None
        if cause is ChangeCause.ROLLBACK:
            self._backend.evaluator.reset_history()
            if self._backend.restore_warnings:
                self._log_warning("; ".join(self._backend.restore_warnings))
        elif cause in (ChangeCause.EDIT, ChangeCause.CULL) and self._backend.last_outcome:
            self._measure_nodes()

    # Internals

    def _run_periodic_tasks(self) -> None:
        self._server.serve_pending()
        if self._synced_fingerprint is None:
            self._sync_policy_with_model()
        now = time.monotonic()
        if now - self._last_publish_time > PUBLISH_INTERVAL_SECONDS:
            self._last_publish_time = now
            self._adapter.release_idle_hooks()
            metrics_interval = self._controller.total_steps * METRICS_INTERVAL_SECONDS_PER_STEP
            if now - self._last_metrics_time > min(metrics_interval, MAX_METRICS_INTERVAL_SECONDS):
                self._write_metrics()
            self._controller.publish_status()

    def _write_metrics(self, validation_loss: float | None = None) -> None:
        backend = self._backend
        total_steps = self._controller.total_steps
        metrics: dict[str, Any] = {}
        if validation_loss is not None:
            metrics |= {"validation_loss": validation_loss, "series": "own"}
        if (step_count := total_steps - self._last_metrics_total_steps) > 0:
            metrics[SPEC.speed_key] = step_count / (time.monotonic() - self._last_metrics_time)
        stride = 1 + len(self._unlogged_losses) // MAX_LOSS_SAMPLES
        if (training_loss := compute_finite_mean(self._unlogged_losses[::stride])) is not None:
            backend.training_loss = training_loss
            metrics["training_loss"] = training_loss
        self._unlogged_losses = []
        self._last_metrics_time = time.monotonic()
        self._last_metrics_total_steps = total_steps
        if metrics:
            metrics |= backend.objects.optimizer_settings
            self._metrics_log.append(
                step=backend.step, total_steps=total_steps, parameters=backend.objects.parameter_count, **metrics
            )

    def _sync_policy_with_model(self) -> None:
        """Rewrite the policy if the user's code changed the architecture, so that the policy does not revert it."""
        controller = self._controller
        architecture = self._adapter.architecture
        self._synced_fingerprint = self._adapter.fingerprint
        with contextlib.suppress(Refused):
            if not plan_layer_edits(architecture, controller.document):
                return
        policy_path = controller.run.policy_path
        document = self._backend.parse_policy(pin_tracker_layers(controller.document.text, policy_path, architecture))
        edit = Edit("pin", f"update {get_display_path(policy_path)} to match the model, which is now {architecture}")
        controller.commit_change(ChangeCause.PIN, lambda: StateChange(self._backend.state, [edit]), document)
        self._synced_fingerprint = self._adapter.fingerprint

    def _measure_nodes(self) -> None:
        start_time = time.monotonic()
        with self._controller.events.suppress_noncritical_errors("measuring usefulness"):
            self._backend.measure_nodes()
        self._record_measurement(start_time)

    def _record_measurement(self, start_time: float) -> None:
        self._last_measurement_step = self.steps
        self._last_measurement_time = time.monotonic()
        self._last_measurement_seconds = self._last_measurement_time - start_time

    def _log_info(self, message: str) -> None:
        logger.info("%s: %s", self._name, message)

    def _log_warning(self, message: str) -> None:
        logger.warning("%s: %s", self._name, message)

    def _check_open(self) -> None:
        if self._exit_stack is None:
            raise GrowableError(f"The Tracker of {self._name} is closed.")


def _to_scheduler_list(scheduler: Any) -> list[Any]:
    if scheduler is None:
        return []
    return list(scheduler) if isinstance(scheduler, Sequence) else [scheduler]


def _to_scalar(loss: Tensor | float) -> Tensor | float:
    """A loss on an accelerator stays a tensor, because `item` would synchronize with the device."""
    if not isinstance(loss, Tensor):
        return float(loss)
    loss = loss.detach().mean() if loss.dim() else loss
    return loss.item() if loss.is_cpu else loss.detach()
