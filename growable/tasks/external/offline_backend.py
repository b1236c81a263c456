"""Serves a Tracker's run while its loop is stopped. Edits need the user's model, so they are deferred."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from growable.checkpoint.metadata import SnapshotMetadata
from growable.checkpoint.store import Arrays, Record
from growable.errors import Refused
from growable.paths import RunPaths
from growable.policy.parser import Document, read_policy_text
from growable.runtime.controller import RunController
from growable.runtime.messages import ApplyRequest, CullRequest, EditResult, Request
from growable.runtime.protocols import ChangeCause, StateChange
from growable.runtime.server import serve_once
from growable.runtime.status import RunStatus
from growable.surgery.edits import Edit
from growable.surgery.operations import check_node_ids
from growable.tasks.external import TASK_NAME
from growable.tasks.external.schema import TrackerPolicy, parse_tracker_policy, plan_tracker_edits
from growable.tasks.external.state import TrackerState


class ExternalBackend:
    """The `ModelBackend` methods that do not depend on whether the user's model is loaded."""

    def __init__(self, run: RunPaths) -> None:
        self.run = run

    def parse_policy(self, text: str) -> Document[TrackerPolicy]:
        return parse_tracker_policy(text, self.run.policy_path)

    def unpack_state(self, record: Record, arrays: Arrays) -> TrackerState:
        if record["task"] != TASK_NAME:
            raise Refused(f"{self.run.name} was created by `growable run`. Use another name, or use growable.load.")
        return TrackerState.unpack(record, arrays)

    def prepare_restore(self, state: TrackerState, document: Document[TrackerPolicy]) -> StateChange[TrackerState]:
        return StateChange(state)

    def annotate_snapshot(self, entry: SnapshotMetadata, state: TrackerState) -> Record:
        return {}

    def initialize_writer_thread(self) -> None:
        """The writer thread handles only NumPy arrays, so torch needs no thread setup."""

    def on_event(self, total_steps: int, message: str) -> None:
        pass

    def close(self) -> None:
        pass


class OfflineBackend(ExternalBackend):
    state: TrackerState

    @property
    def step(self) -> int:
        return self.state.step

    def preserve_state(self) -> TrackerState:
        return self.state.copy()

    def create_state(self) -> tuple[TrackerState, Document[TrackerPolicy]]:
        raise Refused(f"{self.run.name} has no snapshots.")

    def install_state(self, state: TrackerState, document: Document[TrackerPolicy]) -> None:
        self.state = state

    def reserve_node_ids(self, next_node: int) -> None:
        pass

    def prepare_policy_change(
        self, before: Document[TrackerPolicy], after: Document[TrackerPolicy]
    ) -> StateChange[TrackerState]:
        edits = plan_tracker_edits(self.state.architecture, before, after)
        if any(edit.layer for edit in edits):
            raise Refused("The policy has deferred layer edits. Start the training loop to apply them first.")
        return StateChange(self.state, edits)

    def prepare_cull(
        self, document: Document[TrackerPolicy], request: CullRequest, by_rule: bool
    ) -> StateChange[TrackerState]:
        check_node_ids(self.state.network, request.ids)
        selection = (
            f"node {', '.join(map(str, request.ids))}" if request.ids else f"{request.fraction:.0%} of the nodes"
        )
        edit = Edit("cull", f"replace {selection} when the training loop next starts", exact=False)
        return StateChange(replace(self.state, pending_culls=(*self.state.pending_culls, request)), [edit])

    def start_edit_evaluation(
        self,
        before: TrackerState,
        change: StateChange[TrackerState],
        cause: ChangeCause,
        undo_id: str,
        snapshot_id: str,
    ) -> None:
        pass

    def build_status(self, loss: float | None) -> RunStatus:
        return RunStatus()


def serve_offline_request[R](run: RunPaths, request: Request[R], warn: Callable[[str], None]) -> R:
    """Handle one `request` without the user's model. The reply to an edit or a cull is marked as deferred."""
    backend = OfflineBackend(run)
    controller = RunController(run, backend, lambda message: None, warn)
    if isinstance(request, ApplyRequest):
        with contextlib.suppress(Refused):  # `serve_once` raises the same error, and logs it
            document = backend.parse_policy(read_policy_text(run.policy_path))
            edits = plan_tracker_edits(controller.state.architecture, controller.document, document)
            if any(edit.layer for edit in edits):
                controller.close()
                return cast(R, EditResult([edit.to_summary() for edit in edits], deferred=True))
    reply = serve_once(controller, request)
    return (
        cast(R, replace(reply, deferred=True))
        if isinstance(request, CullRequest) and isinstance(reply, EditResult)
        else reply
    )
