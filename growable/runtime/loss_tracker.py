"""The validation loss that a run reports. A snapshot's loss is computed in the writer thread, so it arrives late."""

from dataclasses import replace

from growable.checkpoint.metadata import SnapshotMetadata
from growable.runtime.messages import EditResult

MAX_PENDING_EDITS = 8  # recent edits whose replies may still be waiting for their snapshots


class LossTracker:
    def __init__(self) -> None:
        self._last_measurement: tuple[float | None, int | None] = None, None
        self._pending_entry: SnapshotMetadata | None = None  # its loss, once computed, replaces `_last_measurement`
        # The id of an edit's undo snapshot -> the snapshots before and after the edit.
        self._edit_snapshots: dict[str | None, tuple[SnapshotMetadata, SnapshotMetadata]] = {}

    @property
    def latest(self) -> tuple[float | None, int | None]:
        """The newest loss, and the step at which it was measured."""
        entry = self._pending_entry
        if entry and entry.validation_loss is not None:
            return entry.validation_loss, entry.step
        return self._last_measurement

    def record_loss(self, loss: float | None, step: int) -> None:
        self._last_measurement = (loss, step)
        self._pending_entry = None

    def await_snapshot(self, entry: SnapshotMetadata) -> None:
        self._last_measurement = self.latest
        self._pending_entry = entry

    def record_edit(self, before: SnapshotMetadata, after: SnapshotMetadata) -> None:
        self._edit_snapshots = dict([*self._edit_snapshots.items(), (before.id, (before, after))][-MAX_PENDING_EDITS:])

    def fill_full_losses(self, result: EditResult) -> EditResult:
        """Replace the losses in `result` with those of its written snapshots, which cover all the validation data."""
        before, after = self._edit_snapshots.get(result.snapshot, (None, None))
        if not (before and after) or before.series != after.series:
            return result
        if None in (result.loss_after, before.validation_loss, after.validation_loss):
            return result
        return replace(result, loss_before=before.validation_loss, loss_after=after.validation_loss)
