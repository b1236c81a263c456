"""Reports a run's progress: the status, metrics.jsonl, TensorBoard and samples."""

import math
from collections.abc import Callable
from typing import Any

from growable.runtime.event_log import EventLog
from growable.runtime.status import RunStatus
from growable.training.backend import TrainingController
from growable.training.interval_timer import IntervalTimer
from growable.training.state import TrainingState
from growable.training.tensorboard import TensorBoardLogger


class ProgressReporter:
    def __init__(
        self,
        controller: TrainingController,
        tensorboard: TensorBoardLogger,
        on_status: Callable[[RunStatus, float | None], None],
        on_sample: Callable[[str], None] | None,
    ) -> None:
        self._controller = controller
        self._tensorboard = tensorboard
        self._on_status = on_status
        self._on_sample = on_sample
        self._metrics_log = EventLog(controller.run.directory / "metrics.jsonl")
        self._metrics_timer = IntervalTimer()
        self._sample_timer = IntervalTimer()

    def report_progress(self, elapsed_seconds: float, fraction_complete: float | None) -> None:
        """Publish the status. Log metrics and show a sample too, at intervals that grow with `elapsed_seconds`."""
        controller, state = self._controller, self._controller.state
        with controller.events.suppress_noncritical_errors("the progress display"):
            self._on_status(controller.publish_status(), fraction_complete)
        if controller.callbacks.is_searching or state.progress.is_converged:
            return
        if self._metrics_timer.is_due(min(30.0, max(1.0, elapsed_seconds / 100))):
            self.log_metrics()
        if self._on_sample and self._sample_timer.is_due(min(300.0, max(10.0, elapsed_seconds / 3))):
            with controller.events.suppress_noncritical_errors("samples"):
                self._on_sample(state.task.format_preview(state.get_inference_state().network, state.precision))

    def log_evaluation(self, state: TrainingState) -> None:
        """`state` must be a copy that training does not modify."""
        loss = state.progress.curve.evaluations[-1].validation_loss
        self.log_metrics(validation_loss=loss, series=state.validation_id)
        with self._controller.events.suppress_noncritical_errors("TensorBoard"):
            self._tensorboard.log_usefulness(self._controller.total_steps, state.network)

    def log_metrics(self, **extra_metrics: float | str) -> None:
        controller, state = self._controller, self._controller.state
        progress = state.progress
        if not math.isfinite(progress.counters.training_loss or 0):
            return
        metrics: dict[str, Any] = {
            "step": state.step,
            "total_steps": controller.total_steps,
            "training_loss": progress.counters.training_loss,
            state.task.spec.speed_key: progress.timing.timesteps_per_second,
            "parameters": state.parameters,
            "seconds": round(progress.timing.seconds, 2),
            **progress.schedule.settings,
            **extra_metrics,
        }
        self._metrics_log.append(**metrics)
        with controller.events.suppress_noncritical_errors("TensorBoard"):
            self._tensorboard.log_scalars(controller.total_steps, metrics)
