"""Formats the journal record of a change, and detects a crash from the journal's last records."""

from dataclasses import asdict
from typing import Any

from growable.checkpoint.metadata import SnapshotMetadata
from growable.paths import RunPaths
from growable.runtime.event_log import EventLog, LogRecord
from growable.runtime.messages import EditResult
from growable.runtime.protocols import StateChange

UNLOGGED_FIELDS = ("pause_seconds", "kept_aside", "deferred")
MIN_REPORTED_OUTPUT_CHANGE = 5e-5  # a smaller one would be printed as 0.00%


def format_change_event(
    result: EditResult, change: StateChange[Any], previous: SnapshotMetadata | None, written: SnapshotMetadata | None
) -> tuple[str, LogRecord]:
    """Return the record's message and fields. A restore replaces the snapshot `previous` with `written`."""
    message = "; ".join(edit.description for edit in result.edits)
    if result.loss_after is not None:
        sample_note = " on a sample" if change.is_sampled else ""
        message += f" (loss {result.loss_before:.4f} → {result.loss_after:.4f}{sample_note})"
    elif result.output_change is not None and result.output_change >= MIN_REPORTED_OUTPUT_CHANGE:
        message += f" (the output moved by {result.output_change:.2%})"
    fields = {key: value for key, value in asdict(result).items() if key not in UNLOGGED_FIELDS}
    fields |= {
        "widths": change.state.architecture.widths,
        "is_sampled": change.is_sampled,
        "series": change.state.validation_id,
    }
    if previous and written:
        fields |= {
            "entry": written.id,
            "origin": written.parent,
            "loss_after": written.validation_loss,
            "left_at": previous.step,
        }
    return message, fields


def detect_recovery(run: RunPaths, entry: SnapshotMetadata) -> tuple[int, str | None]:
    """Return the highest logged `total_steps`, and a message if the journal disagrees with the snapshot `entry`."""
    records = [
        record
        for name in ("journal", "metrics")
        for record in EventLog(run.directory / f"{name}.jsonl").read_tail(8192)
    ]
    # Edits are logged before their snapshots and rollbacks after, so after a crash the journal can be ahead or behind.
    last = next((record for record in reversed(records) if "widths" in record), {})
    is_ahead = "edits" in last and (
        last["total_steps"] > entry.total_steps or int(last.get("snapshot") or 0) >= int(entry.id)
    )
    logged_steps = max((record.get("total_steps", 0) for record in records), default=0)
    message = f"resumed from snapshot {entry.id} ({entry.reason})"
    if is_ahead:
        return logged_steps, f"{message}; later edits were lost"
    return logged_steps, message if last.get("widths", entry.widths) != entry.widths else None
