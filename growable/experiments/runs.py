"""Lists and follows runs, and tags and deletes their snapshots. This module does not import torch."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from growable.checkpoint.retention import check_tag
from growable.checkpoint.store import CheckpointStore
from growable.errors import GrowableError
from growable.paths import Home, RunPaths
from growable.runtime.event_log import EventLog
lazy from growable.runtime.client import send_request
lazy from growable.runtime.messages import ForgetRequest, Request, TagRequest, UntagRequest, serve_history_request
lazy from growable.runtime.status import RunStatus
lazy from growable.tasks.status import encode_run_status, read_status
lazy from growable.training.progress import Progress

HomePath = str | Path | None
POLL_SECONDS = 0.25


def list_runs(home: HomePath = None) -> list[dict[str, Any]]:
    """Return the status of every run, as `growable list --json` prints it.

    Args:
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.

    Returns:
        One dict for each run, with the keys that `status` returns. A run that cannot be read has only `name`,
        `running`, `step`, `parameters`, `validation_loss`, `design` and `failure`, which gives the cause.
    """
    return [_summarize_run(run) for run in Home.from_path(home).list_runs()]


def _summarize_run(run: RunPaths) -> dict[str, Any]:
    try:
        return encode_run_status(run, read_status(run))
    except GrowableError as error:  # one run from a newer release must not hide the others
        unknown = dict.fromkeys(("step", "parameters", "validation_loss"))
        return {"name": run.name, "running": False, **unknown, "design": "", "failure": str(error)}


def status(name: str | None = None, home: HomePath = None) -> dict[str, Any]:
    """Return one run's status, as `growable status NAME --json` prints it.

    Args:
        name: The run. None selects the only run in `home`; use `list_runs` if there are several.
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.

    Returns:
        A dict whose keys include `name`, `task`, `running`, `step`, `total_steps`, `snapshot`, `parameters`,
        `layers`, `design`, `training_loss`, `validation_loss`, `baselines`, `settings`, `effect`, `diagnosis` and
        `failure`. It is current if the run is training, and otherwise describes the latest snapshot. `layers` is
        empty if the run has not started. A loss that is not finite stays a float, where the command prints null.

    Raises:
        Refused: If `name` does not identify one run, or a newer release wrote its snapshots.
    """
    run = Home.from_path(home).find_run(name)
    return encode_run_status(run, read_status(run))


def log(name: str | None = None, home: HomePath = None) -> list[dict[str, Any]]:
    """Return the metadata of a run's snapshots, as `growable log --json` prints it.

    Args:
        name: The run. None selects the only run in `home`.
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.

    Returns:
        One dict for each snapshot, oldest first, with the keys `id`, `reason`, `parent`, `step`, `total_steps`,
        `next_node`, `time`, `tag`, `tags`, `branch`, `validation_loss`, `series`, `parameters`, `widths`, `edits`
        and `bytes`. The snapshot after an evaluated edit also has `effect`. Losses are comparable only between
        snapshots with the same `series`.

    Raises:
        Refused: If `name` does not identify one run.
    """
    entries = CheckpointStore(Home.from_path(home).find_run(name).checkpoint_directory).list_entries()
    return [{key: value for key, value in vars(entry).items() if key != "effect" or value} for entry in entries]


def tag(name: str | None, snapshot: str, tag: str, home: HomePath = None) -> dict[str, Any]:
    """Tag a snapshot, which protects it from pruning. The run may be training.

    Args:
        name: The run. None selects the only run in `home`.
        snapshot: An id, a tag, "latest" or "best".
        tag: The tag to add. If another snapshot has it, it moves.
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.

    Returns:
        A dict with the snapshot's `id`, the `tag`, and `moved_from`: the id of the snapshot that had the tag, or None.

    Raises:
        Refused: If the run or the snapshot does not exist, or `tag` is not a valid tag.
    """
    check_tag(tag)
    return asdict(_send_history_request(Home.from_path(home).find_run(name), TagRequest(str(snapshot), tag)))


def untag(name: str | None, tag: str, home: HomePath = None) -> dict[str, Any]:
    """Remove a tag. The snapshot stays until it is pruned.

    Args:
        name: The run. None selects the only run in `home`.
        tag: The tag to remove.
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.

    Returns:
        A dict with the `id` of the snapshot that had the tag, the `tag`, and `moved_from`, which is always None.

    Raises:
        Refused: If the run does not exist, or no snapshot has `tag`.
    """
    return asdict(_send_history_request(Home.from_path(home).find_run(name), UntagRequest(tag)))


def forget(name: str | None, *snapshots: str, home: HomePath = None) -> dict[str, Any]:
    """Delete snapshots permanently, including tagged ones.

    Args:
        name: The run. None selects the only run in `home`.
        *snapshots: Ids or tags.
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.

    Returns:
        A dict whose `forgotten` lists the ids of the deleted snapshots.

    Raises:
        Refused: If a snapshot does not exist, or the run still needs it, as it does the latest. Nothing is deleted.
    """
    return asdict(_send_history_request(Home.from_path(home).find_run(name), ForgetRequest(tuple(map(str, snapshots)))))


def _send_history_request[R](run: RunPaths, request: Request[R]) -> R:
    """Send `request` to the process that owns `run`, or serve it here without loading the model."""

    def serve_locally() -> R:
        assert isinstance(request, TagRequest | UntagRequest | ForgetRequest)
        store = CheckpointStore(run.checkpoint_directory)
        record = store.open_snapshot("latest", store.read_record, lambda _: None)[1]
        trial = None
        if isinstance(request, ForgetRequest) and "progress" in record:  # decoding is slow, and tags do not need it
            trial = Progress.from_record(record).growth.trial
        return cast(R, serve_history_request(store, request, [trial.undo_snapshot] if trial else []))

    return send_request(run, request, serve_locally)


class RunFollower:
    """Reads the status and the new journal messages of a run that trains in another process."""

    def __init__(self, run: RunPaths) -> None:
        self.run = run
        self._event_log = EventLog(run.directory / "journal.jsonl")
        self._offset = self._event_log.size

    def poll(self) -> tuple[list[str], RunStatus]:
        """Return the journal messages since the previous call, and the current status."""
        run_status = read_status(self.run)
        records, self._offset = self._event_log.read_since(self._offset)
        return [f"step {record['step']}: {record['message']}" for record in records if "step" in record], run_status


def follow_run(run: RunPaths) -> Iterator[tuple[list[str], RunStatus]]:
    """Yield the result of `RunFollower.poll` every `POLL_SECONDS`, until the run stops."""
    follower = RunFollower(run)
    while True:
        messages, run_status = follower.poll()
        yield messages, run_status
        if not run_status.running:
            return
        time.sleep(POLL_SECONDS)


def watch(name: str | None = None, home: HomePath = None) -> Iterator[dict[str, Any]]:
    """Follow a run until it stops.

    Args:
        name: The run. None selects the only run in `home`.
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.

    Returns:
        An iterator that yields a dict about four times a second. Each has the keys that `status` returns, and
        `messages`: the journal lines since the previous one. The last has `running` false, so a stopped run yields one.

    Raises:
        Refused: If `name` does not identify one run.
    """
    run = Home.from_path(home).find_run(name)
    return ({**encode_run_status(run, run_status), "messages": messages} for messages, run_status in follow_run(run))
