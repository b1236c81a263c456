"""Reads the race.json of an architecture search that an earlier release left unfinished."""

from typing import Any


def migrate_search_state(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] > 1:
        return stored
    return {
        "request": {**stored["request"], "origin": stored["request"]["from"]},
        "base_snapshot": stored["base"],
        "head_snapshot": stored["line"],
        "trials": [{**trial, "sequence_losses": trial["rows"]} for trial in stored["trials"]],
        "round_count": stored["rounds"],
    }
