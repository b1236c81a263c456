"""A run's single owner. Every change of state goes through `RunController.commit_change`."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace

from growable.checkpoint.metadata import SnapshotMetadata, edit_annotations
from growable.checkpoint.retention import RetentionRules
from growable.checkpoint.store import CheckpointStore
from growable.errors import GrowableError, Refused
from growable.paths import RunPaths, get_display_path
from growable.policy.parser import Document, decode_policy
from growable.runtime.checkpoint_manager import CheckpointManager
from growable.runtime.edit_evaluation import EditEvaluation
from growable.runtime.event_format import detect_recovery, format_change_event
from growable.runtime.event_reporter import EventReporter
from growable.runtime.loss_tracker import LossTracker
from growable.runtime.messages import CullRequest, EditResult
from growable.runtime.policy_file import PolicyFile
from growable.runtime.protocols import ChangeCause, LoopCallbacks, ModelBackend, OwnerPolicy, StateChange, StoredState
from growable.runtime.status import RunStatus, write_status

MAX_PENDING_SNAPSHOTS = 2  # with more snapshots queued than this, work that would add another waits


class RunController[S: StoredState, P: OwnerPolicy]:
    """Create one only while holding the run's owner lock. Other code reads its fields and never sets them.

    `events` reports events and alerts, and `snapshots` takes and loads snapshots. Policy reloads and the user's
    requests are functions in `runtime.actions`, which call `commit_change`.
    """

    def __init__(
        self,
        run: RunPaths,
        backend: ModelBackend[S, P],
        print_message: Callable[[str], None],
        print_warning: Callable[[str], None] | None = None,
        is_warning: Callable[[str], bool] = lambda event: event == "rejection",
    ) -> None:
        self.run = run
        self.backend = backend
        self.total_steps = 0  # never decreases, even at a rollback
        self.store = CheckpointStore(run.checkpoint_directory)
        self.policy_file = PolicyFile(run)
        self.callbacks = LoopCallbacks()
        self.losses = LossTracker()
        self.events = EventReporter(
            run, backend, lambda: self.total_steps, print_message, print_warning or print_message, is_warning
        )
        self.snapshots = CheckpointManager[S, P](
            self.store,
            backend,
            self.events,
            self.losses,
            get_document=lambda: self.document,
            get_total_steps=lambda: self.total_steps,
            get_retention_rules=self.merge_retention_rules,
            on_written=lambda entry: self.callbacks.on_snapshot_written(entry),
        )
        self.writer = self.snapshots.writer
        self._last_cull_time = self._last_snapshot_time = time.monotonic()
        if self.store.list_entries():
            self._resume_run()
        else:
            self._create_run()

    def _create_run(self) -> None:
        self._install_state(*self.backend.create_state())
        architecture = self.state.architecture
        self.events.log_event("created", f"created {architecture}", widths=architecture.widths)
        self.snapshots.queue_snapshot("start")
        self.writer.flush()
        if self.policy_file.read_content() is None:
            self.policy_file.write(self.document.text)

    def _resume_run(self) -> None:
        entry, state, document = self.snapshots.load_snapshot("latest")
        logged_steps, recovery_message = detect_recovery(self.run, entry)
        self.total_steps = max([logged_steps, *(stored.total_steps for stored in self.store.list_entries())])
        self._install_state(state, document)
        self.snapshots.mark_saved(entry)
        self.record_loss(entry.validation_loss)
        if recovery_message:
            self.events.log_event("recovered", recovery_message, widths=entry.widths)
        with contextlib.suppress(OSError):
            self.store.clean_up()
        self.policy_file.recover_rewrite(entry.id, document.text)
        if self.policy_file.read_content() is None:
            self.policy_file.write(document.text)
            self.events.log_event(
                "policy", f"{get_display_path(self.run.policy_path)} was missing, and was restored from the snapshot"
            )

    def attach_loop(self, callbacks: LoopCallbacks) -> None:
        """Register the training loop's `callbacks`, and start writing snapshots in the background."""
        self.callbacks = callbacks
        self.writer.start(self.backend.initialize_writer_thread)

    def close(self) -> None:
        try:
            self.writer.flush()
        except GrowableError as error:
            self.events.set_alert("save_failure", str(error), quietly=True)
            raise GrowableError(f"{error} The run will resume from its last complete snapshot.") from None
        finally:
            self.writer.close()
            with self.events.suppress_noncritical_errors("TensorBoard"):
                self.backend.close()
            write_status(self.run, RunStatus(notices=self.events.alerts))

    # State and status

    @property
    def state(self) -> S:
        return self.backend.state

    @property
    def policy(self) -> P:
        return self.document.policy

    def parse_policy_file(self) -> Document[P]:
        """Return the policy that is on disk, or the active one if the file is missing or invalid."""
        content = self.policy_file.read_content()
        active_document = self.document  # read once, because the writer thread calls this too
        if content is not None and content != active_document.text.encode():
            with contextlib.suppress(Refused):
                return self.backend.parse_policy(decode_policy(content, self.run.policy_path))
        return active_document

    def merge_retention_rules(self) -> RetentionRules:
        """Return rules that keep every snapshot that either the active policy or the policy file would keep."""
        return get_retention_rules(self.policy) | get_retention_rules(self.parse_policy_file().policy)

    def record_loss(self, loss: float | None) -> None:
        self.losses.record_loss(loss, self.backend.step)

    def record_evaluation(self, evaluation: EditEvaluation | None) -> None:
        """Log the evaluation of an edit, and attach it to the snapshot after that edit."""
        if evaluation is None:
            return
        self.events.log_event("verdict", evaluation.format_message(self.run), effect=asdict(evaluation))
        with (
            self.events.suppress_noncritical_errors("saving edit evaluations"),
            edit_annotations(self.store.directory) as annotations,
        ):
            annotations.effects[evaluation.entry] = asdict(evaluation)

    def publish_status(self) -> RunStatus:
        """Write the status that `growable status` reads, and return it."""
        loss, validation_step = self.losses.latest
        status = replace(
            self.backend.build_status(loss),
            total_steps=self.total_steps,
            snapshot=self.snapshots.last_written_id,
            notices=self.events.alerts,
            validation_step=validation_step,
            trial=self.callbacks.trial_name,
            raced=self.callbacks.search_progress,
        )
        write_status(self.run, status)
        return status

    # Training steps

    def count_step(self, on_trial: bool = False) -> None:
        self.total_steps += 1
        if not on_trial:
            self.mark_unsaved()

    def mark_unsaved(self) -> None:
        """Record that the live state may differ from its last snapshot."""
        self.snapshots.has_unsaved_changes = True

    def run_scheduled_tasks(self) -> None:
        """Apply the policy's `cull` rule and `snapshots.every` interval if they are due. Call after each step."""
        step = self.backend.step
        cull_rule = self.policy.cull
        interval = self.policy.snapshots.every
        if cull_rule and cull_rule.fraction and cull_rule.every.is_due(step, time.monotonic() - self._last_cull_time):
            if not self.callbacks.prepare_for_snapshot():
                return
            request = CullRequest(cull_rule.fraction)
            with self.events.suppress_noncritical_errors("the cull rule"):
                self.commit_change(
                    ChangeCause.CULL_RULE, lambda: self.backend.prepare_cull(self.document, request, True)
                )
            self._last_cull_time = time.monotonic()
        if interval.is_due(step, time.monotonic() - self._last_snapshot_time):
            # While the writer has a backlog, a time interval is postponed and a step interval blocks.
            is_step_interval = interval.unit == "steps"
            while is_step_interval and self.writer.backlog > MAX_PENDING_SNAPSHOTS and not self.writer.failure:
                time.sleep(0.005)
            can_write = not self.writer.failure and (is_step_interval or not self.writer.backlog)
            if can_write and self.callbacks.prepare_for_snapshot():
                self._last_snapshot_time = time.monotonic()
                self.snapshots.queue_snapshot("timer")

    # The commit path

    def commit_change(
        self,
        cause: ChangeCause,
        prepare: Callable[[], StateChange[S]],
        document: Document[P] | None = None,
        origin: SnapshotMetadata | None = None,
    ) -> EditResult:
        """Install the state that `prepare` returns, with the policy `document`. On failure nothing is changed.

        `origin` is the snapshot that the new state was loaded from, if it does not derive from the live state.
        """
        start_time = time.perf_counter()
        old_document = self.document
        document = document or old_document
        old_state = self.backend.preserve_state() if cause.needs_undo_snapshot else None
        undo = written = None
        try:
            change = prepare()
            if change.losses and math.isnan(change.losses[1]):
                raise GrowableError("The network's loss would be NaN after the edit, so it was not applied.")
            if old_state is not None and change.edits:
                undo = self.snapshots.queue_undo_snapshot(cause.event, old_state, origin)
                if origin or cause.rewrites_policy:
                    written = self._write_before_install(cause, change, document, origin or undo)
                elif cause.is_evaluated:
                    next_id = self.snapshots.next_snapshot_id
                    self.record_evaluation(
                        self.backend.start_edit_evaluation(old_state, change, cause, undo.id, next_id)
                    )
            has_new_validation_data = change.state.validation_id != self.state.validation_id
            self._install_state(change.state, document)
        except Exception as error:
            if old_state is not None:
                self.backend.install_state(old_state.copy(), old_document)
            raise self.events.log_error(error) from None

        if change.edits or document.text != old_document.text:
            self.mark_unsaved()
        if written or has_new_validation_data:
            self.record_loss(written.validation_loss if written else None)
        elif undo and change.losses:
            self.record_loss(None if change.is_sampled else change.losses[1])
        state_copy = self.callbacks.on_commit(cause)

        loss_before, loss_after = change.losses or (None, None)
        result = EditResult(
            [edit.to_summary() for edit in change.edits],
            loss_before,
            loss_after,
            snapshot=undo.id if undo else None,
            output_change=change.output_change,
        )
        if change.edits:
            self._log_change(cause, result, change, written)
        if written:
            self.snapshots.mark_saved(written)
            if cause.rewrites_policy:
                result = replace(result, kept_aside=self._rewrite_policy_file(cause, written, old_document))
        elif undo and (previous_entry := self.snapshots.entry):
            self.losses.record_edit(previous_entry, self.snapshots.queue_snapshot(cause.event, state_copy))
        return replace(result, pause_seconds=time.perf_counter() - start_time)

    def _write_before_install(
        self, cause: ChangeCause, change: StateChange[S], document: Document[P], parent: SnapshotMetadata
    ) -> SnapshotMetadata:
        """Write the new state synchronously. This is the commit point of a restore or a policy rewrite."""
        self.writer.flush()
        job = self.snapshots.create_job(
            cause.event,
            change.state.copy(),
            document,
            parent=parent.id,
            edits=[edit.description for edit in change.edits],
            validation_loss=parent.validation_loss if parent.series == change.state.validation_id else None,
        )
        staging = self.policy_file.stage_rewrite(job.entry.id, self.document.text, merging=cause is ChangeCause.TRY)
        with staging if cause.rewrites_policy else contextlib.nullcontext():
            self.writer.write_now(job)
        return job.entry

    def _install_state(self, state: S, document: Document[P]) -> None:
        self.backend.install_state(state, document)
        self.document = document
        self.snapshots.reserve_node_ids(state)

    def _log_change(
        self, cause: ChangeCause, result: EditResult, change: StateChange[S], written: SnapshotMetadata | None
    ) -> None:
        message, fields = format_change_event(result, change, self.snapshots.entry, written)
        if cause.is_recovery:
            self.events.log_event(cause.event, message)
        else:
            self.events.log_event(cause.event, message, **fields)
            self.snapshots.record_edits(edit.description for edit in result.edits)

    def _rewrite_policy_file(
        self, cause: ChangeCause, written: SnapshotMetadata, old_document: Document[P]
    ) -> str | None:
        """Write the active policy to the file. Return the path of the backup of its unapplied edits, if any."""
        self.policy_file.last_result = None
        self.events.clear_rejection()
        backup_path = self.policy_file.finish_rewrite(
            written.id, old_document.text, self.document.text, merging=cause is ChangeCause.TRY
        )
        if backup_path is None:
            return None
        self.events.log_event(
            "policy", f"edits to the policy that were never applied are kept in {get_display_path(backup_path)}"
        )
        return str(backup_path)


def get_retention_rules(policy: OwnerPolicy) -> RetentionRules:
    return RetentionRules(**dict(policy.snapshots.keep), max_size=policy.snapshots.max_size)
