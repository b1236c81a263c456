"""Opens a snapshot of any task, for inspection or inference."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from growable.checkpoint.metadata import SnapshotMetadata
from growable.checkpoint.store import CheckpointStore
from growable.model.state import AVERAGE
from growable.tasks import get_task_class
from growable.tasks.external import TASK_NAME
from growable.tasks.external.state import TrackerState
from growable.training.state import TrainingState, is_needed_for_inference


class TrainerSnapshot(NamedTuple):
    entry: SnapshotMetadata
    state: TrainingState
    policy: str


class AnySnapshot(NamedTuple):
    entry: SnapshotMetadata
    state: TrainingState | TrackerState
    policy: str


def open_any_snapshot(store: CheckpointStore, name: str, warn: Callable[[str], None]) -> AnySnapshot:
    """Open a snapshot for inspection. A Tracker's is opened without the user's state dicts."""
    entry, record = store.open_snapshot(name, store.read_record, warn)
    if record["task"] != TASK_NAME:
        return AnySnapshot(*open_snapshot(store, name, warn))

    def read_state(snapshot_id: str) -> tuple[TrackerState, str]:
        needs_all_arrays = "network" not in store.read_record(snapshot_id)
        record, arrays = store.read_snapshot(
            snapshot_id, lambda array: needs_all_arrays or array.startswith((AVERAGE, "tables", "node_"))
        )
        return TrackerState.unpack(record, arrays), record["policy"]

    entry, (state, policy) = store.open_snapshot(name, read_state, warn)
    return AnySnapshot(entry, state, policy)


def open_snapshot(
    store: CheckpointStore, name: str, warn: Callable[[str], None], whole: bool = False
) -> TrainerSnapshot:
    """Unless `whole`, read only what inference needs: no optimizer state, and the averaged weights as the weights."""

    def read_state(snapshot_id: str) -> tuple[TrainingState, str]:
        task_class = get_task_class(store.read_record(snapshot_id)["task"])
        array_filter = bool if whole else partial(is_needed_for_inference, task_class.spec)
        record, arrays = store.read_snapshot(snapshot_id, array_filter)
        state = TrainingState.unpack(task_class, record, arrays)
        return state if whole else state.get_inference_state(), record["policy"]

    entry, (state, policy) = store.open_snapshot(name, read_state, warn)
    return TrainerSnapshot(entry, state, policy)
