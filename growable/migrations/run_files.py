"""Upgrades a run's notes.json, journal and next-policy.json from earlier releases, each time that they are read."""

from collections.abc import Iterable, Iterator
from typing import Any

Record = dict[str, Any]


def migrate_annotations(fields: Record, version: int) -> Record:
    """Format 1 of notes.json has no rollback times."""
    return {"restored_at": {}, **fields} if version < 2 else fields


def migrate_staged_rewrite(fields: Record) -> Record:
    """An old next-policy.json has neither the previous policy's text nor the merge flag."""
    return {"was": "", "merging": False, **fields}


def migrate_journal(records: Iterable[Record]) -> Iterator[Record]:
    """Give each change in `records`, which are in journal order, the fields that old journals lack.

    `left_at`, the step before the change, is now written only for a restore. Where it is missing it is computed from
    `total_steps`: the two counters advance together between the records that have `widths`.
    """
    step_offset = 0  # `total_steps` minus `step`
    for record in records:
        if "edits" in record:
            record = {"is_sampled": True, "series": None, "left_at": record["total_steps"] - step_offset, **record}
        if "widths" in record:
            step_offset = record["total_steps"] - record["step"]
        yield record
