"""Which snapshots are kept: the `keep` rules, tags, and explicit deletion. For the run's owner only."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from growable.checkpoint.metadata import ANNOTATIONS_LOCK, SnapshotMetadata, edit_annotations
from growable.checkpoint.store import CheckpointStore
from growable.errors import Refused
from growable.formatting import format_suggestion

UNDO_REASON_PREFIX = "before "  # of the `reason` of a snapshot that undoes a change
ROLLING_SERIES_PREFIX = "rows-"  # of a `series` whose validation data changes with each new row
TRIAL_TAG_PREFIX = "try-"  # of the tag that an architecture search gives a trial
# These undo snapshots are never shown to the user in a rollback hint, so UNDO_RETENTION_SECONDS does not apply.
AUTOMATIC_UNDO_REASONS = (UNDO_REASON_PREFIX + "autopilot", UNDO_REASON_PREFIX + "trials")
MANUAL = "manual"  # the `reason` of a snapshot from `growable snapshot`
TRACKER = "tracker"  # the `reason` of a snapshot from `Tracker.snapshot` without a loss
UNDO_RETENTION_SECONDS = 86_400
MAX_TRACKER_SNAPSHOTS = 20  # kept for UNDO_RETENTION_SECONDS; a training loop may take one at every step


class RetentionRules(NamedTuple):
    last: int
    hourly: int
    daily: int
    max_size: int | None = None

    def __or__(self, other: RetentionRules) -> RetentionRules:
        """Return rules that keep every snapshot that either operand keeps."""
        max_size = max(self.max_size, other.max_size) if self.max_size and other.max_size else None
        return RetentionRules(
            max(self.last, other.last), max(self.hourly, other.hourly), max(self.daily, other.daily), max_size
        )


def select_expired_snapshots(
    entries: Sequence[SnapshotMetadata],
    rules: RetentionRules,
    pinned_ids: Collection[str] = (),
    restored_at: Mapping[str, float] | None = None,
) -> set[str]:
    """Return the ids among `entries` (oldest first) that `rules` do not keep.

    Recency is by id, and only periods that have a snapshot are counted, so a jump of the clock prunes nothing recent.
    `restored_at` maps a snapshot's id to the time of the last rollback to it.
    """
    main_branch = [entry for entry in reversed(entries) if not entry.branch]  # newest first
    undo_entries = [entry for entry in main_branch if _is_undo(entry)]
    recent_undo_ids = [
        entry.id
        for entry in undo_entries
        if entry.reason not in AUTOMATIC_UNDO_REASONS and entries[-1].time - entry.time < UNDO_RETENTION_SECONDS
    ]
    requested_ids = _find_requested(entries, restored_at or {})
    protected_ids = {  # kept even above `max_size`
        *pinned_ids,
        *recent_undo_ids[:1],
        *requested_ids[-1:],
        *(entry.id for entry in main_branch[:1]),
        *(entry.id for entry in entries if _has_user_tag(entry)),
        *_find_best(entries, main_branch[0].series if main_branch else None),
    }

    last_round_by_trial = {entry.tag: entry.id for entry in entries if entry.branch and entry.tag}
    kept_ids = {
        *protected_ids,
        *recent_undo_ids,
        *requested_ids,
        *last_round_by_trial.values(),
        *(entry.id for entry in (*main_branch[: rules.last], *undo_entries[: rules.last])),
    }
    for period_seconds, period_count in ((3600, rules.hourly), (86400, rules.daily)):
        newest_by_period: dict[float, str] = {}
        for entry in main_branch:
            newest_by_period.setdefault(entry.time // period_seconds, entry.id)
        kept_ids.update(list(newest_by_period.values())[:period_count])

    if rules.max_size is not None:
        # Eviction order: trials, other snapshots, recent undo snapshots, requested snapshots; oldest first in each.
        priority = {snapshot_id: rank for rank, snapshot_id in enumerate([*recent_undo_ids[::-1], *requested_ids], 1)}
        total_bytes = sum(entry.bytes for entry in entries if entry.id in kept_ids)
        for entry in sorted(entries, key=lambda entry: (priority.get(entry.id, 0), not entry.branch)):
            if total_bytes > rules.max_size and entry.id in kept_ids and entry.id not in protected_ids:
                kept_ids.remove(entry.id)
                total_bytes -= entry.bytes
    return {entry.id for entry in entries} - kept_ids


def _find_best(entries: Sequence[SnapshotMetadata], current_series: str | None) -> list[str]:
    """Return the id with the lowest validation loss in each series. Of rolling series, only the current one counts."""
    best_losses: dict[str, float] = {}
    best_ids: dict[str, str] = {}
    for entry in entries:
        if entry.series != current_series and _has_rolling_series(entry):
            continue
        if entry.validation_loss is not None and entry.validation_loss < best_losses.get(entry.series, math.inf):
            best_losses[entry.series] = entry.validation_loss
            best_ids[entry.series] = entry.id
    return list(best_ids.values())


def _find_requested(entries: Sequence[SnapshotMetadata], restored_at: Mapping[str, float]) -> list[str]:
    """Return the ids that the user took or restored within UNDO_RETENTION_SECONDS, least recently used first."""
    tracker_entries = [entry for entry in entries if entry.reason == TRACKER][-MAX_TRACKER_SNAPSHOTS:]
    manual_entries = [entry for entry in entries if entry.reason == MANUAL]
    used_at = {entry.id: entry.time for entry in (*tracker_entries, *manual_entries)}
    used_at |= {entry.id: restored_at[entry.id] for entry in entries if entry.id in restored_at}
    return [
        snapshot_id
        for snapshot_id in sorted(used_at, key=used_at.__getitem__)
        if entries[-1].time - used_at[snapshot_id] < UNDO_RETENTION_SECONDS
    ]


def _is_undo(entry: SnapshotMetadata) -> bool:
    return entry.reason.startswith(UNDO_REASON_PREFIX)


def _has_rolling_series(entry: SnapshotMetadata) -> bool:
    return entry.series.startswith(ROLLING_SERIES_PREFIX)


def _has_user_tag(entry: SnapshotMetadata) -> bool:
    """The tag that an architecture search gives a trial does not protect it."""
    return bool(entry.tag) and not (entry.branch and str(entry.tag).startswith(TRIAL_TAG_PREFIX))


def check_tag(tag: str) -> None:
    if (
        not isinstance(tag, str)
        or not re.fullmatch(r"\w[\w.+ -]{0,99}", tag)
        or tag.isdigit()
        or tag in ("latest", "best")
    ):
        raise Refused(f'"{tag}" cannot be a tag. Use letters, digits, . _ and -; not a number, "latest" or "best".')


def find_tagged_snapshot(store: CheckpointStore, tag: str) -> str | None:
    return next((entry.id for entry in reversed(store.list_entries()) if tag in entry.tags), None)


def add_tag(store: CheckpointStore, snapshot_name: str, tag: str) -> tuple[str, str | None]:
    """Return the id of the tagged snapshot, and the id of the snapshot that had `tag` before, if any."""
    check_tag(tag)
    with edit_annotations(store.directory) as annotations:
        snapshot_id = store.find_candidates(snapshot_name)[0].id
        previous_ids = [entry.id for entry in store.list_entries() if tag in entry.tags and entry.id != snapshot_id]
        annotations.tags.pop(tag, None)  # reinserted, so that it becomes the newest tag
        annotations.tags[tag] = snapshot_id, store.get_next_number()
    return snapshot_id, previous_ids[-1] if previous_ids else None


def remove_tag(store: CheckpointStore, tag: str) -> str:
    """Return the id of the snapshot that had `tag`."""
    with edit_annotations(store.directory) as annotations:
        if (snapshot_id := find_tagged_snapshot(store, tag)) is None:
            existing_tags = [existing for entry in store.list_entries() for existing in entry.tags]
            raise Refused(f'No snapshot has the tag "{tag}".{format_suggestion(tag, existing_tags)}')
        annotations.tags[tag] = None, store.get_next_number()
    return snapshot_id


def delete_named_snapshots(store: CheckpointStore, names: Sequence[str], pinned_ids: Collection[str]) -> list[str]:
    """Delete the snapshots `names` and return their ids. If one is the latest or is pinned, delete none."""
    with ANNOTATIONS_LOCK:
        snapshot_ids = list(dict.fromkeys(store.find_candidates(name)[0].id for name in names))
        latest_id = next((entry.id for entry in store.find_candidates("latest") if entry.reason != "unreadable"), None)
        if latest_id in snapshot_ids:
            raise Refused(f"The run resumes from snapshot {latest_id}, so it cannot be forgotten. Roll back first.")
        if required_ids := [snapshot_id for snapshot_id in snapshot_ids if snapshot_id in pinned_ids]:
            raise Refused(f"A running trial may still restore snapshot {required_ids[0]}. Wait until it ends.")
        with edit_annotations(store.directory) as annotations:
            annotations.next_number = store.get_next_number()
        store.delete_snapshots(snapshot_ids, include_corrupt=True)
    return snapshot_ids
