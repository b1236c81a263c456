"""Snapshot metadata: what the log shows, and the tags and evaluations that are added after a snapshot is written."""

import json
import threading
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from growable.errors import CorruptSnapshotError, Refused
from growable.migrations.run_files import migrate_annotations
from growable.paths import get_display_path
from growable.serialization import write_json

ANNOTATIONS_FORMAT = 2
ANNOTATIONS_LOCK = threading.RLock()  # held while the annotations are changed, or used to select snapshots to delete


@dataclass
class SnapshotMetadata:
    id: str
    reason: str = "unreadable"
    parent: str | None = None
    step: int = 0
    total_steps: int = 0  # unlike `step`, it does not decrease at a rollback
    next_node: int | None = None  # above the id of every node created so far, on any branch
    time: float = 0.0
    tag: str | None = None  # the newest of `tags`
    branch: bool = False  # true for a trial's snapshot, from which a run never resumes
    validation_loss: float | None = None
    series: str = ""  # identifies the validation data; losses are comparable only within a series
    parameters: int = 0
    widths: dict[str, int] = field(default_factory=dict)
    edits: list[str] = field(default_factory=list)  # since the parent
    bytes: int = 0
    # These two are filled in from `Annotations`.
    tags: list[str] = field(default_factory=list)
    effect: dict[str, Any] | None = None


@dataclass
class Annotations:
    """The mutable metadata of a store, in notes.json. Snapshots themselves are immutable."""

    # Tag -> (the snapshot that has it, if any; the first snapshot number whose stored `tag` overrides this entry).
    tags: dict[str, tuple[str | None, int]] = field(default_factory=dict)
    effects: dict[str, dict[str, Any]] = field(default_factory=dict)  # snapshot id -> a serialized `EditEvaluation`
    next_number: int = 1  # so that the id of a deleted snapshot is not reused
    restored_at: dict[str, float] = field(default_factory=dict)  # snapshot id -> the time of the last rollback to it

    def annotate_entries(self, entries: Sequence[SnapshotMetadata]) -> list[SnapshotMetadata]:
        """Return `entries` with their current `tag`, `tags` and `effect`."""
        overridden_tags = {entry.tag for entry in entries if entry.tag in self.tags and self._keeps_stored_tag(entry)}
        added_tags: dict[str | None, list[str]] = {}
        for tag, (snapshot_id, _) in self.tags.items():
            if tag not in overridden_tags:
                added_tags.setdefault(snapshot_id, []).append(tag)

        def annotate_entry(entry: SnapshotMetadata) -> SnapshotMetadata:
            if not (entry.tag or entry.id in added_tags or entry.id in self.effects):
                return entry
            tags = [entry.tag] if entry.tag and self._keeps_stored_tag(entry) else []
            tags += added_tags.get(entry.id, [])
            return replace(entry, tag=tags[-1] if tags else None, tags=tags, effect=self.effects.get(entry.id))

        return [annotate_entry(entry) for entry in entries]

    def _keeps_stored_tag(self, entry: SnapshotMetadata) -> bool:
        """Return False if the tag that `entry` was written with has since been moved or removed."""
        return entry.tag not in self.tags or int(entry.id) >= self.tags[entry.tag][1]


def read_annotations(directory: Path) -> Annotations:
    path = directory / "notes.json"
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) <= ANNOTATIONS_FORMAT:
            return Annotations(**migrate_annotations(fields, version))
    except FileNotFoundError, NotADirectoryError:
        return Annotations()
    except ValueError, KeyError, TypeError, AttributeError:
        raise CorruptSnapshotError(
            f"{get_display_path(path)} is damaged. It holds tags and edit evaluations; repair or delete it."
        ) from None
    raise Refused(f"{get_display_path(path)} has format version {version}, from a newer growable.")


@contextmanager
def edit_annotations(directory: Path) -> Generator[Annotations]:
    with ANNOTATIONS_LOCK:
        annotations = read_annotations(directory)
        original = asdict(annotations)
        yield annotations
        if asdict(annotations) != original:
            write_json(directory / "notes.json", {"format": ANNOTATIONS_FORMAT, **asdict(annotations)})
