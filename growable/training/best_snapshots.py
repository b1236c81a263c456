"""Writes a snapshot of the state with the lowest validation loss, without writing one at every improvement."""

import math

from growable.checkpoint.metadata import SnapshotMetadata
from growable.training.backend import TrainingController
from growable.training.interval_timer import IntervalTimer
from growable.training.state import TrainingState


class BestSnapshotSaver:
    def __init__(self, controller: TrainingController) -> None:
        self._controller = controller
        self._timer = IntervalTimer()
        self._candidate: TrainingState | None = None  # better than any snapshot, and not written yet
        self._saved_losses: dict[str, float] = {}  # validation id -> the lowest loss in the history
        for entry in controller.store.list_entries():
            self.on_snapshot_written(entry)

    def on_snapshot_written(self, entry: SnapshotMetadata) -> None:
        if entry.validation_loss is not None:
            lowest = self._saved_losses.get(entry.series, math.inf)
            self._saved_losses[entry.series] = min(entry.validation_loss, lowest)

    def on_evaluation(self, state: TrainingState) -> None:
        """`state` must be a copy that training does not modify."""
        candidate_loss = self._candidate.evaluated_loss if self._candidate else math.inf
        if state.evaluated_loss < min(candidate_loss, self._saved_losses.get(state.validation_id, math.inf)):
            self._candidate = state

    def discard_candidate(self) -> None:
        self._candidate = None

    def save_if_due(self, elapsed_seconds: float) -> None:
        """Early in a run nearly every evaluation is a new best, so these snapshots are spaced out."""
        writer = self._controller.writer
        interval = max(min(120.0, max(3.0, elapsed_seconds / 2)), 30 * writer.last_write_seconds)
        if not writer.backlog and self._timer.is_due(interval):
            self.save_candidate(even_if_latest=True)

    def save_candidate(self, even_if_latest: bool = False) -> None:
        """Call before any newer snapshot, which replaces the candidate if no evaluation lies between them."""
        controller, state = self._controller, self._candidate
        if state is None or controller.writer.failure:
            return
        self._candidate = None
        is_latest = state.progress.curve.last_timestep_count >= controller.state.progress.curve.last_timestep_count
        saved_step = controller.snapshots.entry.step if controller.snapshots.entry else 0
        if (even_if_latest or not is_latest) and state.step > saved_step:
            controller.snapshots.queue_snapshot("best", state, validation_loss=state.evaluated_loss)
