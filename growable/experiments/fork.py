"""Starts new runs from another run's snapshot, by forking or fine-tuning. This module does not import torch."""

import json
import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from growable.checkpoint.store import CheckpointStore
from growable.errors import GrowableError, Refused
from growable.experiments.runs import HomePath
from growable.paths import Home, RunPaths, get_display_path
from growable.runtime import locks
from growable.runtime.client import send_request
from growable.runtime.event_log import EventLog
from growable.runtime.locks import acquire_trainer_lock
from growable.runtime.messages import SnapshotRequest, SnapshotResult
from growable.serialization import write_atomically
lazy from growable.policy.parser import load_yaml_tree
lazy from growable.policy.writer import replace_sections
lazy from growable.training.progress import Progress


def resolve_current_snapshot(run: RunPaths, at: str) -> str:
    """Return the snapshot reference `at`. For "latest" of a running trainer, take a snapshot and return its id."""
    if at == "latest" and locks.is_running(run):
        return send_request(run, SnapshotRequest(), lambda: SnapshotResult(at, 0, None)).id
    return at


def fork(
    name: str | None, new: str, at: str = "latest", home: HomePath = None, warn: Callable[[str], None] = warnings.warn
) -> dict[str, Any]:
    """Create a run that continues from a snapshot, with its weights, optimizer state and policy. Do not start it.

    Args:
        name: The source run. None selects the only run in `home`.
        new: The new run's name.
        at: The source snapshot: an id, a tag, "latest" or "best". If the source is training, "latest" takes a snapshot.
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.
        warn: Called with a message for each damaged snapshot that is skipped.

    Returns:
        A dict with the new run's `name`, its source as `from` (NAME@ID), its `step`, and the path of its `policy`.

    Raises:
        Refused: If the source run or the snapshot does not exist, or the name `new` is invalid or in use.
        GrowableError: If the snapshot is damaged.
    """
    run_home = Home.from_path(home)
    source = run_home.find_run(name)
    run = run_home.get_run(new)
    for path in (run.policy_path, run.checkpoint_directory):
        if path.exists():
            raise Refused(f"There is a run named {new} already: {get_display_path(path)}.")
    source_store = CheckpointStore(source.checkpoint_directory)
    reference = resolve_current_snapshot(source, str(at))
    entry, record = source_store.open_snapshot(reference, source_store.verify_snapshot, warn)
    origin = f"{source.name}@{entry.id}"
    record["policy"] = _relocate_policy(record["policy"], source, run)
    progress = Progress.from_record(record) if "progress" in record else None  # a Tracker has none
    if progress:
        record["progress"] = asdict(progress.drop_snapshot_references())
    first_entry = replace(
        entry,
        id="000001",
        reason="fork",
        parent=None,
        total_steps=entry.step,
        next_node=source_store.get_next_node_id(),
        time=time.time(),
        tag=None,
        tags=[],
        branch=False,
        edits=[f"go on from {origin}"],
        effect=None,
    )
    with acquire_trainer_lock(run):
        try:
            CheckpointStore(run.checkpoint_directory).copy_snapshot(source_store, entry.id, first_entry, record)
            write_atomically(run.policy_path, record["policy"])
        except BaseException:
            shutil.rmtree(run.checkpoint_directory, ignore_errors=True)
            raise
    steps = {"step": entry.step, "total_steps": entry.step}
    EventLog(run.directory / "journal.jsonl").append(
        event="created", message=f"forked from {origin}", source=origin, widths=entry.widths, **steps
    )
    EventLog(run.directory / "metrics.jsonl").append(
        **steps,
        validation_loss=entry.validation_loss,
        series=entry.series,
        parameters=entry.parameters,
        seconds=progress.timing.seconds if progress else None,
    )
    return {"name": new, "from": origin, "step": entry.step, "policy": str(run.policy_path)}


def _relocate_policy(policy_text: str, source: RunPaths, run: RunPaths) -> str:
    """Rewrite the relative data paths of `source`'s policy for the directory of `run`'s policy."""
    if source.policy_path.parent.resolve() == run.policy_path.parent.resolve():
        return policy_text

    def relocate_path(path: str) -> str:
        if path == "auto" or path.startswith(("/", "~")):
            return path
        return os.path.relpath(source.policy_path.parent / path, run.policy_path.parent)

    data = load_yaml_tree(policy_text, source.policy_path).get("data")
    if not data:
        return policy_text
    for key in data.keys() & {"train", "validation"}:
        data[key] = relocate_path(data[key]) if isinstance(data[key], str) else list(map(relocate_path, data[key]))
    return replace_sections(policy_text, run.policy_path, data=data)


def fine_tune(
    file: str | Path, source: str, seconds: float, name: str | None = None, home: HomePath = None, **options: Any
) -> dict[str, Any]:
    """Train a new run from another run's weights, and wait for it to finish.

    This runs `growable run FILE --from SOURCE --for SECONDS` in a subprocess. Repeating the call resumes the run.

    Args:
        file: The text or table to train on.
        source: The initial weights, as NAME or NAME@SNAPSHOT.
        seconds: The training time.
        name: The new run's name. Default: the stem of `file`.
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.
        **options: Other options of `growable run`, such as `lines=True` or `predict=["load"]`.

    Returns:
        The new run's status, with the keys that `status` returns. Its `origin` has the source's `name`, the
        `first_loss` on the new data, and the loss on the source's data before and after: `old_loss_before`, `old_loss`.

    Raises:
        Refused: If the command refuses `file`, `source` or an option.
        GrowableError: If training fails.
    """
    options = {"from": source, "for": f"{seconds:f}", "name": name, "home": Home.from_path(home).path, **options}
    command = [sys.executable, "-m", "growable", "run", "--json"]
    for key, option in options.items():
        flag = f"--{key.replace('_', '-')}"
        for value in option if isinstance(option, list) else [option]:
            if value is True:
                command.append(flag)
            elif value is not None and value is not False:
                command.append(f"{flag}={value}")
    process = subprocess.run([*command, "--", str(file)], capture_output=True, text=True)
    result = json.loads(process.stdout or "{}")
    if process.returncode:
        error_type = Refused if process.returncode == 2 else GrowableError
        raise error_type(result.get("error", process.stderr))
    return result
