"""Reads and formats the status of a run of any task. This module does not import torch."""

from dataclasses import replace
from typing import Any

from growable.checkpoint.metadata import SnapshotMetadata
from growable.checkpoint.store import CheckpointStore, Record
from growable.formatting import format_loss
from growable.model.architecture import Architecture, Layer
from growable.paths import RunPaths
from growable.runtime.status import RunStatus, resolve_status
from growable.tasks import TASK_NAMES, get_task_spec
from growable.training.progress import Progress
from growable.training.status import build_training_status, encode_status
from growable.training.task_spec import TaskSpec


def read_status(run: RunPaths) -> RunStatus:
    return resolve_status(run, describe_snapshot)


def describe_snapshot(entry: SnapshotMetadata, record: Record) -> RunStatus:
    task_name = record["task"]
    if task_name in TASK_NAMES:
        architecture = Architecture.from_json(record["network"]["architecture"])
        progress = Progress.from_record(record)
        spec = get_task_spec(task_name)
        return build_training_status(task_name, spec, architecture, progress, entry.step, entry.validation_loss)
    # A Tracker's snapshot
    if "design" in record:
        status = RunStatus.from_architecture(Architecture.from_json(record["design"]))
    else:
        status = RunStatus(layers={name: Layer(name, width) for name, width in entry.widths.items()})
    return replace(
        status,
        step=entry.step,
        parameters=entry.parameters,
        training_loss=record.get("training_loss"),
        validation_loss=entry.validation_loss,
    )


def is_tracked(run: RunPaths) -> bool:
    """Return whether `run` belongs to a Tracker."""
    store = CheckpointStore(run.checkpoint_directory)
    if not store.list_entries():
        return False
    _, record = store.open_snapshot("latest", store.read_record, lambda _: None)
    return record["task"] not in TASK_NAMES


def get_status_spec(status: RunStatus) -> TaskSpec:
    return get_task_spec(status.task or TASK_NAMES[0])


def encode_run_status(run: RunPaths, status: RunStatus) -> dict[str, Any]:
    return {"name": run.name, **encode_status(status, get_status_spec(status))}


def format_fine_tuning(status: RunStatus) -> str:
    assert status.origin is not None
    first_loss, old_loss_before, old_loss = (
        float(status.origin[key]) for key in ("first_loss", "old_loss_before", "old_loss")
    )
    data_name = get_status_spec(status).data_name
    return (
        f"from {status.origin['name']}: on the new {data_name} {first_loss:.4f} → "
        f"{format_loss(status.validation_loss)}; on the old {data_name} {old_loss_before:.4f} → {old_loss:.4f}, "
        f"so {old_loss - old_loss_before:+.4f} was forgotten"
    )
