"""Reads a run's curves and events from its metrics and journal, which outlive pruned snapshots."""

from collections import deque
from typing import Any

from growable.formatting import escape_controls
from growable.migrations.run_files import migrate_journal
from growable.paths import RunPaths
from growable.runtime.event_log import EventLog, LogRecord

MAX_EVENTS = 400
MAX_WIDTH_CHANGES = 4000
MAX_CURVE_POINTS = 1500
MAX_DESCRIPTION_CHARS = 300
RESTORE_EDIT_KINDS = ("rollback", "try")  # these restore a stored state
EVALUATION_KEYS = ("verdict", "loss_change", "doubt", "steps", "step_time", "may_catch_up")  # those that run.js shows


def read_curves(run: RunPaths) -> list[LogRecord]:
    """Return about `MAX_CURVE_POINTS` metrics records, sampled evenly from the whole run."""
    records = EventLog(run.directory / "metrics.jsonl").sample_records(MAX_CURVE_POINTS)
    return [record for record in records if "total_steps" in record]


def read_timeline(run: RunPaths) -> dict[str, Any]:
    """Return `events`, the edits and rollbacks, and `widths`, the layer widths after each change of them.

    An event that has been evaluated has an `evaluation`, with the `EVALUATION_KEYS` of its latest `effect` record.
    """
    events = deque[dict[str, Any]](maxlen=MAX_EVENTS)
    widths = deque[dict[str, Any]](maxlen=MAX_WIDTH_CHANGES)
    evaluations: dict[str, LogRecord] = {}  # by the id of the snapshot after the edit
    for record in migrate_journal(EventLog(run.directory / "journal.jsonl").find_records("widths", "effect")):
        if "effect" in record:
            evaluations[record["effect"]["entry"]] = record["effect"]
            continue
        if not widths or widths[-1]["widths"] != record["widths"]:
            widths.append({"total_steps": record["total_steps"], "step": record["step"], "widths": record["widths"]})
        if "edits" in record:
            events.append(_create_event(record))
    evaluations_by_undo_id = {
        evaluation["undo"]: {key: evaluation.get(key) for key in EVALUATION_KEYS} for evaluation in evaluations.values()
    }
    for event in events:
        event["evaluation"] = evaluations_by_undo_id.get(event["undo_id"])
    return {"events": list(events), "widths": list(widths)}


def _create_event(record: LogRecord) -> dict[str, Any]:
    description = "; ".join(edit["description"] for edit in record["edits"])
    is_restore = any(edit["kind"] in RESTORE_EDIT_KINDS for edit in record["edits"])
    return {
        "total_steps": record["total_steps"],
        "step": record["step"],
        "previous_step": record["left_at"],  # differs from `step` after a restore
        "kind": record["event"],
        "description": escape_controls(description)[:MAX_DESCRIPTION_CHARS],
        "loss_before": record.get("loss_before"),
        "loss_after": record.get("loss_after"),
        "is_sampled": record["is_sampled"],
        "series": record["series"],
        "is_restore": is_restore,
        "undo_id": record.get("snapshot"),  # the snapshot before the event
        "snapshot_id": record.get("entry"),  # the snapshot after a restore
        "restored_id": record.get("origin") if is_restore else None,
    }
