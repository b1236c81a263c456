"""Upgrades snapshots of earlier formats each time that they are read. Stored files are never rewritten.

Each step uses only the names and constants of its own two formats, so later changes to the code cannot affect it.
"""

from collections.abc import Mapping
from typing import Any

lazy import numpy as np

Record = dict[str, Any]

# The values of the keys that were added to `progress` during formats 1 to 3.
FORMAT_3_PROGRESS_DEFAULTS: Record = {
    "pace": None,
    "settings": {},
    "automatic": [],
    "holds_rate": False,
    "began_at": 0.0,
    "edited_at": 0.0,
    "unproven": None,
    "watch": None,
    "effect": None,
    "origin": None,
    "search": {"began": 0, "gained_at": 0, "loss": 0.0, "bound": 0.0, "tries": 0},
    "live": {"count": 0, "losses": {}},
}


def migrate_record(record: Record, version: int) -> Record:
    """Return `record`, which was stored in format `version`, in the current format."""
    for migrate in (_migrate_format_1, _migrate_format_2, _migrate_format_3)[max(version, 1) - 1 :]:
        record = migrate(record)
    return record


def migrate_arrays(record: Record, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arrays`, which may be a subset of a snapshot's, with those added that format 1 lacks.

    This tests the layout instead of the version, because `fork` writes a current record beside unchanged arrays.
    """
    migrated = dict(arrays)
    if record.get("task") != "text":
        return migrated
    if "known" in arrays and "read" not in record["layout"]:
        migrated["read"] = arrays["known"][: 1 << 16].astype(np.uint64)
    if "texts/validation" in arrays:
        migrated.setdefault("texts/reserve", np.zeros(0, np.uint8))
        if "phrases" not in record["layout"]:
            migrated["phrases"] = np.full((1, 8), -2, np.int32)  # an n-gram table with only its padding row
    has_best_nodes = any(path.startswith("best_nodes/") for path in record["layout"])
    if not has_best_nodes and any(path.startswith("best/") for path in arrays):  # they were always the live nodes
        migrated |= {f"best_{path}": array for path, array in arrays.items() if path.startswith("nodes/")}
    return migrated


def _migrate_format_1(record: Record) -> Record:
    if "tracked" in record:
        return {**record, "task": "tracked"}
    network = migrate_network_format_1(record["network"])
    return {
        **record,
        "task": "text",
        "entry": {**record["entry"], "next_node": network["next_id"]},
        "network": network,
        "progress": _migrate_progress_format_1(record["progress"]),
    }


def migrate_network_format_1(metadata: Record) -> Record:
    """Format 1 has the flag `embedded` instead of `lookups`. It means one embedding with a row for each output."""
    architecture = dict(metadata["architecture"])
    is_embedded = architecture.pop("embedded")
    lookups = [{"key": "readout/embedding", "rows": architecture["readout"]["width"]}] if is_embedded else []
    return {**metadata, "architecture": {**architecture, "lookups": lookups}}


def _migrate_progress_format_1(old: Record) -> Record:
    new_keys = {"chars": "seen", "corpus": "data_id", "corpus_chars": "data_size", "chars_per_item": "item_length"}
    growth = {key: value for key, value in old["pilot"].items() if key in ("failed", "rest")}
    if "until" in old["pilot"]:
        growth["trial"] = {key: old["pilot"][key] for key in ("move", "snapshot", "expected", "until")}
    baselines = dict(zip(("letter_frequency", "letter_pair"), old["baselines"] or ()))
    return _rename_keys(old, new_keys) | {"pilot": growth, "baselines": baselines}


def _migrate_format_2(record: Record) -> Record:
    if not (evaluations := record.get("progress", {}).get("evaluations")):
        return record
    return {**record, "progress": {**record["progress"], "began_at": evaluations[0][1]}}


def _migrate_format_3(record: Record) -> Record:
    if "progress" not in record:  # a Tracker's snapshot
        return record
    record = {**record, "progress": _migrate_progress_format_3(record["progress"])}
    if record["task"] == "text":
        record = _migrate_text_format_3(record)
        if "former" in record:
            record["former"] = _migrate_text_format_3(record["former"])
    return record


def _migrate_text_format_3(old: Record) -> Record:
    record = {"phrases": {"slots": 1, "counted": None}, **old}
    by_line = record.pop("held_by_line", False)
    record["holdout"] = {"stride": 0, "source": "", **old.get("holdout", {}), "by_line": by_line}
    return record


def _migrate_progress_format_3(stored: Record) -> Record:
    """Format 3 has one flat mapping where format 4 has a section for each part of the trainer."""
    old = FORMAT_3_PROGRESS_DEFAULTS | stored
    search = old["search"]
    return {
        "counters": {
            "timestep_count": old["seen"],
            "work": old["work"],
            "epoch_count": old["passes"],
            "cursor": old["cursor"],
            "loss_sum": old["recent"][0],
            "loss_weight": old["recent"][1],
        },
        "timing": {"seconds": old["seconds"], "timesteps_per_second": old["speed"], "seconds_per_step": old["pace"]},
        "schedule": {
            "step": old["clock"],
            "rate_scale": old["rate_scale"],
            "is_rate_fixed": old["holds_rate"],
            "extra_regularization": old["caution"],
            "settings": old["settings"],
            "automatic_settings": old["automatic"],
        },
        "curve": {
            "evaluations": old["evaluations"],
            "start_work": old["began_at"],
            "last_timestep_count": old["evaluated_at"],
        },
        "best_loss": old["best"],
        "early_stopping": {
            "start_step": search["began"],
            "last_improvement_step": search["gained_at"],
            "reference_loss": search["loss"],
            "loss_bound": search["bound"],
            "restart_count": search["tries"],
            "dataset_size": search.get("data_size", 0),
        },
        "growth": _migrate_growth_format_3(old["pilot"]),
        "recovery": {"undo_snapshot": old["unproven"]},
        "edit_evaluation": {
            "last_edit_work": old["edited_at"],
            "pending": _migrate_pending_format_3(old["watch"]),
            "result": old["effect"],
        },
        "dataset_summary": {
            "checksum": old["data_id"],
            "size": old["data_size"],
            "item_length": old["item_length"],
            "baselines": old["baselines"],
            "online_metrics": {"timestep_count": old["live"]["count"], "losses": old["live"]["losses"]},
        },
        "fine_tuning": old["origin"],
    }


def _migrate_pending_format_3(old: Record | None) -> Record | None:
    if old is None:
        return None
    trend_keys = {"grain": "loss_resolution", "unsure": "gain_uncertainty", "fading": "gain_decay"}
    keys = {
        "pace": "seconds_per_step",
        "rate": "cost_per_second",
        "leaning": "latest_verdict",
        "said": "reported_verdict",
    }
    return _rename_keys(old, keys) | {"trend": _rename_keys(old["trend"], trend_keys)}


def _rename_keys(record: Record, new_keys: Mapping[str, str]) -> Record:
    return {new_keys.get(key, key): value for key, value in record.items()}


def _migrate_growth_format_3(old: Record) -> Record:
    growth = {"trial": None, "failed_moves": old.get("failed", {}), "cooldown_end_work": old.get("rest", 0.0)}
    if trial := old.get("trial"):
        growth["trial"] = {
            "move": trial["move"],
            "undo_snapshot": trial["snapshot"],
            "expected_loss": trial["expected"],
            "end_work": trial["until"],
            "uncertainty": trial.get("doubt", 0.003),
        }
    return growth
