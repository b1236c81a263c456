"""Helpers shared by the commands: open a snapshot, send a request to the run's owner, and format the reply."""

from dataclasses import asdict
from pathlib import Path

from growable import tasks
from growable.checkpoint.store import CheckpointStore
from growable.cli.output import CommandOutput, print_warning
from growable.paths import RunPaths, get_display_path
lazy from growable.cli.process import configure_process
lazy from growable.runtime.client import send_request
lazy from growable.runtime.controller import RunController
lazy from growable.runtime.messages import CullRequest, EditResult, Request, RollbackRequest
lazy from growable.runtime.server import serve_once
lazy from growable.tasks.external.offline_backend import serve_offline_request
lazy from growable.tasks.snapshots import AnySnapshot, TrainerSnapshot, open_any_snapshot, open_snapshot
lazy from growable.tasks.status import is_tracked
lazy from growable.training.backend import TrainerBackend


def _open_store(run: RunPaths, reference: str) -> CheckpointStore:
    """Refuse an unknown snapshot `reference` before the slow import of torch, then configure the process."""
    store = CheckpointStore(run.checkpoint_directory)
    store.find_candidates(reference)
    configure_process()
    return store


def open_for_inference(run: RunPaths, reference: str) -> TrainerSnapshot:
    """Open a trainer's snapshot, reading only the averaged weights."""
    store = _open_store(run, reference)  # first, because looking up `open_snapshot` imports torch
    return open_snapshot(store, reference, print_warning)


def open_for_inspection(run: RunPaths, reference: str) -> AnySnapshot:
    """Open a trainer's or a Tracker's snapshot."""
    store = _open_store(run, reference)
    return open_any_snapshot(store, reference, print_warning)


def execute_request[R](run: RunPaths, request: Request[R]) -> R:
    """Send `request` to the process that owns `run`, or serve it in this process if there is none."""

    def serve_locally() -> R:
        if isinstance(request, CullRequest | RollbackRequest):
            reference = request.snapshot if isinstance(request, RollbackRequest) else "latest"
            CheckpointStore(run.checkpoint_directory).find_candidates(reference)
        configure_process()
        if is_tracked(run):
            return serve_offline_request(run, request, print_warning)
        return serve_once(RunController(run, TrainerBackend(run, tasks), lambda message: None, print_warning), request)

    return send_request(run, request, serve_locally)


def format_undo_hint(run: RunPaths, snapshot_id: str, policy_backup_path: str | None = None) -> str:
    hint = f"`{run.format_command('rollback', snapshot_id)}` undoes this."
    if policy_backup_path:
        hint += f"\nUnapplied policy edits were saved to {get_display_path(Path(policy_backup_path))}."
    return hint


def format_edit_result(run: RunPaths, result: EditResult) -> CommandOutput:
    value = {"applied": not result.deferred, **asdict(result)}
    lines = [edit.description for edit in result.edits]
    if result.deferred:
        lines.append("The training loop is stopped, and this edit needs its model. It is applied at the next start.")
    elif result.snapshot is None:
        lines = ["Nothing to change."]
    else:
        lines += [_format_edit_cost(result), format_undo_hint(run, result.snapshot)]
    return CommandOutput(value, "\n".join(lines))


def _format_edit_cost(result: EditResult) -> str:
    pause = f"a pause of {result.pause_seconds:.2f}s"
    if result.loss_before is not None and result.loss_after is not None:
        loss_change = result.loss_after - result.loss_before
        return f"Loss {result.loss_before:.4f} → {result.loss_after:.4f} ({loss_change:+.4f}), after {pause}."
    if result.output_change is not None:
        return f"The output changed by {result.output_change:.2%}, after {pause}."
    return f"After {pause}."


def format_moved_tag(previous_id: str | None) -> str:
    return f" The tag has moved from snapshot {previous_id}, which can now be pruned." if previous_id else ""
