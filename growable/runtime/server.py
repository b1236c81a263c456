"""Feeds a `RunController` its two inputs: changes to the policy file, and requests from commands."""

import contextlib
import threading
from pathlib import Path
from typing import Any, NamedTuple, cast

from growable.checkpoint.retention import MANUAL
from growable.errors import GrowableError
from growable.policy.watcher import POLL_INTERVAL_SECONDS, PolicyWatcher
from growable.runtime.actions import (
    apply_cull,
    apply_policy,
    create_rejection_error,
    pin_architecture,
    reload_policy,
    roll_back,
    was_reverted,
)
from growable.runtime.client import (
    IN_PROCESS_SERVERS,
    claim_request,
    clear_requests,
    get_request_directory,
    list_pending_requests,
    write_reply,
)
from growable.runtime.controller import MAX_PENDING_SNAPSHOTS, RunController
from growable.runtime.messages import (
    SEARCH_INTERRUPTED,
    ApplyRequest,
    CullRequest,
    EditResult,
    ErrorReply,
    ForgetRequest,
    PinRequest,
    Reply,
    Request,
    RollbackRequest,
    SnapshotRequest,
    StopRequest,
    StopResult,
    TagRequest,
    TryRequest,
    UntagRequest,
    serve_history_request,
)


def dispatch_request(controller: RunController[Any, Any], request: Request[Any]) -> Reply | None:
    """Execute `request`. The reply is valid once queued snapshots are written; it is None for a `TryRequest`."""
    if isinstance(request, StopRequest):
        controller.callbacks.stop()
        return StopResult()
    if controller.writer.failure:
        controller.writer.flush()
    controller.callbacks.prepare_for_snapshot()
    match request:
        case ApplyRequest():
            return apply_policy(controller)
        case CullRequest():
            return apply_cull(controller, request)
        case RollbackRequest(snapshot):
            return roll_back(controller, snapshot)
        case PinRequest():
            return pin_architecture(controller)
        case SnapshotRequest(tag):
            return controller.snapshots.take_snapshot(MANUAL, tag)
        case TagRequest() | UntagRequest() | ForgetRequest():
            controller.writer.flush()
            return serve_history_request(controller.store, request, controller.snapshots.required_snapshots)
        case TryRequest():
            controller.callbacks.start_search(request)
            return None
    raise AssertionError(request)


def serve_once[R](controller: RunController[Any, Any], request: Request[R]) -> R:
    """Execute `request` and close `controller`. For a command that became the owner because the run had none."""
    with contextlib.closing(controller):
        reply = dispatch_request(controller, request)
        if controller.snapshots.has_unsaved_changes:
            controller.snapshots.queue_snapshot("policy")
    return cast(R, controller.losses.fill_full_losses(reply) if isinstance(reply, EditResult) else reply)


class PendingReply(NamedTuple):
    path: Path
    reply: Reply
    required_count: int  # it is sent when the writer's `written_count` reaches this


class RequestServer:
    """A reply is sent only after its changes are on disk and in the published status."""

    def __init__(self, controller: RunController[Any, Any], poll_interval: float = POLL_INTERVAL_SECONDS) -> None:
        self.controller = controller
        clear_requests(controller.run)
        self.watcher = PolicyWatcher(controller.run.policy_path, [get_request_directory(controller.run)], poll_interval)
        self._replies: list[PendingReply] = []
        self._search_requests: list[Path] = []
        IN_PROCESS_SERVERS[controller.run, threading.get_ident()] = self._serve_in_process

    def _serve_in_process(self, request: Request[Any]) -> Reply | None:
        reply = dispatch_request(self.controller, request)
        self.controller.writer.flush()
        return reply

    def serve_pending(self) -> None:
        controller = self.controller
        writer = controller.writer
        is_stable, content = self.watcher.read_debounced()
        can_reload = (
            not controller.callbacks.is_searching and writer.backlog <= MAX_PENDING_SNAPSHOTS and not writer.failure
        )
        if can_reload and is_stable and controller.policy_file.has_changed(content):
            controller.callbacks.prepare_for_snapshot()
            reload_policy(controller, content)
            controller.publish_status()
        for path, request in list_pending_requests(controller.run):
            is_deferred = controller.callbacks.is_searching and not isinstance(request, StopRequest | TryRequest)
            if not is_deferred and (writer.backlog <= MAX_PENDING_SNAPSHOTS or writer.failure) and claim_request(path):
                try:
                    reply = dispatch_request(controller, request)
                except Exception as error:
                    reply = ErrorReply.from_error(controller.events.log_error(error))
                if reply is None:
                    self._search_requests.append(path)
                else:
                    self._replies.append(PendingReply(path, reply, writer.submitted_count))
        controller.events.set_alert("save_failure", writer.failure)
        self._send_replies()

    def finish_search(self, reply: Reply) -> None:
        """Queue `reply` for every request that is waiting for the architecture search."""
        required_count = self.controller.writer.submitted_count
        self._replies += [PendingReply(path, reply, required_count) for path in self._search_requests]
        self._search_requests = []

    def _send_replies(self) -> None:
        controller = self.controller
        written_count = controller.writer.written_count
        failure = controller.writer.failure
        ready_replies = [pending for pending in self._replies if pending.required_count <= written_count or failure]
        if ready_replies:
            controller.publish_status()
        for pending in ready_replies:
            self._replies.remove(pending)
            reply = pending.reply
            if pending.required_count > written_count and not isinstance(reply, ErrorReply | StopResult):
                reply = ErrorReply(f"{failure} The trainer keeps the result in memory, and retries.")
            elif isinstance(reply, EditResult) and was_reverted(controller, reply):
                reply = ErrorReply.from_error(create_rejection_error(controller))
            elif isinstance(reply, EditResult):
                reply = controller.losses.fill_full_losses(reply)
            write_reply(pending.path, reply)

    def close(self) -> None:
        IN_PROCESS_SERVERS.pop((self.controller.run, threading.get_ident()), None)
        self.watcher.close()
        self.finish_search(SEARCH_INTERRUPTED)
        with contextlib.suppress(GrowableError):  # `RunController.close` reports it
            self.controller.writer.flush()
        self._send_replies()
