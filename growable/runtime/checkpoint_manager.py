"""Takes, loads and pins a live run's snapshots, and applies the retention rules after each write."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from growable.checkpoint.metadata import ANNOTATIONS_LOCK, SnapshotMetadata, read_annotations
from growable.checkpoint.retention import (
    UNDO_REASON_PREFIX,
    RetentionRules,
    add_tag,
    find_tagged_snapshot,
    select_expired_snapshots,
)
from growable.checkpoint.store import MAX_LISTED_EDITS, CheckpointStore, Record
from growable.policy.parser import Document
from growable.runtime.async_writer import AsyncWriter
from growable.runtime.event_reporter import EventReporter
from growable.runtime.loss_tracker import LossTracker
from growable.runtime.messages import SnapshotResult
from growable.runtime.protocols import ModelBackend, OwnerPolicy, StoredState


class LoadedSnapshot[S: StoredState, P: OwnerPolicy](NamedTuple):
    entry: SnapshotMetadata
    state: S
    document: Document[P]


@dataclass
class SnapshotJob[S: StoredState]:
    entry: SnapshotMetadata
    state: S  # a copy that is never modified
    policy_text: str
    pinned_snapshots: frozenset[str]  # exempt from the pruning that follows this write
    extra_fields: Record | None = None  # computed on the first attempt, and reused by retries


class CheckpointManager[S: StoredState, P: OwnerPolicy]:
    """`get_retention_rules` and `on_written` are called in the writer thread."""

    def __init__(
        self,
        store: CheckpointStore,
        backend: ModelBackend[S, P],
        events: EventReporter,
        losses: LossTracker,
        *,
        get_document: Callable[[], Document[P]],
        get_total_steps: Callable[[], int],
        get_retention_rules: Callable[[], RetentionRules],
        on_written: Callable[[SnapshotMetadata], None],
    ) -> None:
        self.writer = AsyncWriter[SnapshotJob[S]](self._write_snapshot, store.directory)
        self.entry: SnapshotMetadata | None = None  # the snapshot that the live state descends from
        self.has_unsaved_changes = False  # whether the live state differs from `entry`
        self.last_written_id: str | None = None  # the newest main-branch snapshot that is on disk
        self.next_node_id = store.get_next_node_id()  # never decreases, even at a rollback
        self._store = store
        self._backend = backend
        self._events = events
        self._losses = losses
        self._get_document = get_document
        self._get_total_steps = get_total_steps
        self._get_retention_rules = get_retention_rules
        self._on_written = on_written
        self._next_number = store.get_next_number()
        self._unsaved_edits: list[str] = []  # descriptions of the edits since `entry`
        self._pinned_snapshots: frozenset[str] = frozenset()

    @property
    def next_snapshot_id(self) -> str:
        return f"{self._next_number:06d}"

    @property
    def required_snapshots(self) -> frozenset[str]:
        """The snapshots that the run may still restore automatically."""
        return self._pinned_snapshots | self._backend.state.required_snapshots

    def pin_snapshots(self, snapshot_ids: Collection[str]) -> None:
        """Exempt `snapshot_ids` from pruning until `unpin_snapshots`."""
        self._pinned_snapshots = self._pinned_snapshots.union(snapshot_ids)

    def unpin_snapshots(self) -> None:
        self._pinned_snapshots = frozenset()

    def load_snapshot(self, name: str) -> LoadedSnapshot[S, P]:
        def read_state(snapshot_id: str) -> tuple[S, Document[P]]:
            record, arrays = self._store.read_snapshot(snapshot_id)
            return self._backend.unpack_state(record, arrays), self._backend.parse_policy(record["policy"])

        self.writer.flush()
        entry, (state, document) = self._store.open_snapshot(name, read_state, self._events.log_corruption)
        return LoadedSnapshot(entry, state, document)

    def mark_saved(self, entry: SnapshotMetadata) -> None:
        """Record that the live state equals the main-branch snapshot `entry`, which is on disk."""
        self.entry = entry
        self.last_written_id = entry.id
        self.has_unsaved_changes = False
        self._unsaved_edits = []

    def record_edits(self, descriptions: Iterable[str]) -> None:
        """Add `descriptions` to the edits that the next snapshot lists."""
        self._unsaved_edits = [*self._unsaved_edits, *descriptions][-MAX_LISTED_EDITS:]

    def reserve_node_ids(self, state: S) -> None:
        """Prevent the node ids of `state` from being reused."""
        self.next_node_id = max(self.next_node_id, state.next_node_id)
        self._backend.reserve_node_ids(self.next_node_id)

    def queue_snapshot(self, reason: str, state: S | None = None, **fields: Any) -> SnapshotMetadata:
        """Queue a snapshot of the live state, or of `state`, an earlier copy of it. `fields` override its metadata."""
        job = self.create_job(reason, state or self._backend.state.copy(), self._get_document(), **fields)
        if job.entry.step == self._backend.step:
            if self.entry and not self.has_unsaved_changes and job.entry.validation_loss is None:
                job.entry.validation_loss = self.entry.validation_loss
            self._losses.await_snapshot(job.entry)
            self.has_unsaved_changes = False
        self.writer.submit(job)
        self.entry = job.entry
        self._unsaved_edits = []
        return job.entry

    def queue_undo_snapshot(self, event: str, state: S, origin: SnapshotMetadata | None) -> SnapshotMetadata:
        """Queue `state` as the snapshot that undoes `event`. Its write does not prune `origin`."""
        pinned_before = self._pinned_snapshots
        self.pin_snapshots([origin.id] if origin else [])
        entry = self.queue_snapshot(UNDO_REASON_PREFIX + event, state)
        self._pinned_snapshots = pinned_before
        return entry

    def take_snapshot(self, reason: str, tag: str | None, **fields: Any) -> SnapshotResult:
        """Queue a snapshot for the user. Tags are unique, so `tag` moves from any snapshot that has it."""
        if tag is not None:
            self.writer.flush()
        previous_id = tag and find_tagged_snapshot(self._store, tag)
        entry = self.queue_snapshot(reason, tag=tag, **fields)
        if tag and previous_id:
            self.writer.flush()
            add_tag(self._store, entry.id, tag)
        return SnapshotResult(entry.id, entry.step, tag, previous_id)

    def save_trial(self, reason: str, state: S, document: Document[P], **fields: Any) -> SnapshotMetadata:
        """Write and pin a snapshot that is not on the main branch."""
        self.pin_snapshots([self.next_snapshot_id])
        job = self.create_job(reason, state, document, branch=True, **fields)
        self.writer.write_now(job)
        return job.entry

    def create_job(self, reason: str, state: S, document: Document[P], **fields: Any) -> SnapshotJob[S]:
        """Assign the next snapshot id to `state`. `fields` override the metadata."""
        self.reserve_node_ids(state)
        entry = SnapshotMetadata(
            self.next_snapshot_id,
            reason,
            parent=self.entry.id if self.entry else None,
            step=state.step,
            total_steps=self._get_total_steps(),
            next_node=self.next_node_id,
            time=time.time(),
            series=state.validation_id,
            parameters=state.parameters,
            widths=state.architecture.widths,
            edits=self._unsaved_edits,
        )
        self._next_number += 1
        pinned_snapshots = state.required_snapshots | self._pinned_snapshots
        return SnapshotJob(replace(entry, **fields), state, document.text, pinned_snapshots)

    def _write_snapshot(self, job: SnapshotJob[S]) -> None:
        entry = job.entry
        suppress_errors = self._events.suppress_noncritical_errors
        if job.extra_fields is None:
            job.extra_fields = {}
            with suppress_errors("a snapshot's validation loss"):
                if entry.validation_loss is None and (loss := job.state.compute_validation_loss()) is not None:
                    entry.validation_loss = loss if math.isfinite(loss) else None
            with suppress_errors("a snapshot's sample and weight change"):
                job.extra_fields = self._backend.annotate_snapshot(entry, job.state)
        record, arrays = job.state.pack()
        self._store.write_snapshot(entry, {**record, **job.extra_fields, "policy": job.policy_text}, arrays)
        if not entry.branch:
            self.last_written_id = entry.id
        # Prune only after the write, never to make room for it. If pruning fails, the next write prunes again.
        with suppress_errors("pruning"), contextlib.suppress(OSError), ANNOTATIONS_LOCK:
            self._on_written(entry)
            restored_at = read_annotations(self._store.directory).restored_at
            expired_ids = select_expired_snapshots(
                self._store.list_entries(), self._get_retention_rules(), job.pinned_snapshots, restored_at
            )
            self._store.delete_snapshots(expired_ids)
