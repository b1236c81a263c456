"""Compares snapshots of one run or several on the same data, and writes their report."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from growable.checkpoint.metadata import SnapshotMetadata
from growable.checkpoint.store import CheckpointStore
from growable.data.files import find_files
from growable.errors import Refused
from growable.experiments.runs import HomePath
from growable.paths import Home, RunPaths
from growable.report.html import write_comparison_page, write_run_page
from growable.tasks import parse_policy
from growable.tasks.output_guard import check_output_path
from growable.tasks.snapshots import open_any_snapshot
from growable.tasks.text.evaluation import score_text, select_untrained_text
from growable.tasks.text.model import TextContext
from growable.tasks.text.task import get_character_model
from growable.training.state import TrainingState
lazy from growable.tasks.series.inference import list_run_files, read_table, score_table
lazy from growable.tasks.series.task import get_series_task

WarningHandler = Callable[[str], None]
MIN_COMPARED_CHARS = 1000  # of a validation text that no run has trained on; half of a shorter text also suffices


class ComparedSnapshot(NamedTuple):
    name: str  # as the user wrote it
    run: RunPaths
    entry: SnapshotMetadata
    state: Any
    policy: str


class Comparison(NamedTuple):
    rows: list[dict[str, Any]]
    loss_description: str  # the metric, and the data that it was computed on


def compare(*names: str, on: str | Path | None = None, home: HomePath = None) -> list[dict[str, Any]]:
    """Score runs or snapshots on the same data, as `growable compare --json` does.

    Caveats, such as characters that a run has never seen, are issued with `warnings.warn`.

    Args:
        *names: Two or more references, each NAME or NAME@SNAPSHOT, or one list of them.
        on: The text or table to score. Default: their validation data or, where that differs, data that none of them
            has trained on.
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.

    Returns:
        One dict for each reference, in order, with the keys `name`, `snapshot`, `loss`, `parameters`, `step`,
        `seconds` (of training; None for a Tracker's run) and `design`. `loss` is in nats per character for text. For
        tables it is the validation loss if `on` is None and they share their validation data, and otherwise the mean
        absolute error. For Trackers' runs it is the loss that was passed to `snapshot`. It is None if there is none.

    Raises:
        Refused: If there are fewer than two references, one does not exist, their tasks differ, or they have no
            data to be compared on.
    """
    references = [reference for name in names for reference in ([name] if isinstance(name, str) else name)]
    return compare_snapshots(Home.from_path(home), references, on, warnings.warn).rows


def compare_snapshots(home: Home, names: Sequence[str], on: str | Path | None, warn: WarningHandler) -> Comparison:
    if len(names) < 2:
        raise Refused("Name at least two runs or snapshots, as NAME or NAME@SNAPSHOT.")
    if on is not None and not Path(on).exists():
        raise Refused(f"{on}: no such file.")
    locations = [home.find_snapshot(name) for name in names]
    snapshots = [
        ComparedSnapshot(name, run, *open_any_snapshot(CheckpointStore(run.checkpoint_directory), reference, warn))
        for name, (run, reference) in zip(names, locations)
    ]
    losses, description = _compute_losses(snapshots, on, warn)
    rows = [
        {
            "name": snapshot.name,
            "snapshot": snapshot.entry.id,
            "loss": loss,
            "parameters": snapshot.entry.parameters,
            "step": snapshot.entry.step,
            "seconds": snapshot.state.progress.timing.seconds if isinstance(snapshot.state, TrainingState) else None,
            "design": str(snapshot.state.architecture),
        }
        for snapshot, loss in zip(snapshots, losses)
    ]
    return Comparison(rows, description)


def _compute_losses(
    snapshots: list[ComparedSnapshot], on: str | Path | None, warn: WarningHandler
) -> tuple[list[float | None], str]:
    """Return each snapshot's loss on common data, and a description of the metric and the data."""
    first = snapshots[0]
    data_kind = _get_data_kind(first)
    for other in snapshots[1:]:
        if _get_data_kind(other) != data_kind:
            raise Refused(
                f"{first.name} is for a {data_kind} and {other.name} for a {_get_data_kind(other)}, "
                "so they do not compare."
            )
    stored_losses = [snapshot.entry.validation_loss for snapshot in snapshots]
    if not isinstance(first.state, TrainingState):
        if on is not None:
            raise Refused("Only your own program can run these models on a file.")
        return stored_losses, "The losses that your loop passed to `snapshot`"
    if on is None and len({snapshot.entry.series for snapshot in snapshots}) == 1:
        losses = [
            snapshot.state.compute_validation_loss() if loss is None else loss
            for snapshot, loss in zip(snapshots, stored_losses)
        ]
        return losses, f"The loss on their validation {data_kind}, in {first.state.task.spec.loss_unit}"
    if first.state.task.name == "text":
        return _compare_on_text(snapshots, on, warn)
    return _compare_on_table(snapshots, on, warn)


def _get_data_kind(snapshot: ComparedSnapshot) -> str:
    return snapshot.state.task.spec.data_name if isinstance(snapshot.state, TrainingState) else "model of your own"


def _get_data_settings(snapshot: ComparedSnapshot) -> Any:
    return parse_policy(snapshot.policy, snapshot.run.policy_path, snapshot.state.task.name).policy.data


def _compare_on_text(
    snapshots: list[ComparedSnapshot], on: str | Path | None, warn: WarningHandler
) -> tuple[list[float | None], str]:
    models = [get_character_model(snapshot.state) for snapshot in snapshots]
    if len({model.context.lines for model in models}) > 1:
        raise Refused("Some of these runs have learned a list and some running text, so their losses do not compare.")
    if on is None:
        text, description = _select_shared_validation_text(snapshots, [model.context for model in models])
    else:
        text = _get_data_settings(snapshots[0]).reader.adapt_to_file(Path(on)).read_text(Path(on))
        description = str(on)
    scores = [score_text(model, text) for model in models]
    for snapshot, score in zip(snapshots, scores):
        if score.unseen:
            warn(f"{snapshot.name} has never seen {score.unseen:,} of the {score.chars:,} characters, at 40 bits each.")
    return [score.nats_per_char for score in scores], f"The loss on {description}, in nats a character"


def _select_shared_validation_text(snapshots: list[ComparedSnapshot], contexts: list[TextContext]) -> tuple[str, str]:
    """Return the first sufficiently long part of a validation text that no run has trained on, and its description."""
    for snapshot, context in zip(snapshots, contexts):
        text = select_untrained_text(context.validation, contexts)
        if len(text) >= min(MIN_COMPARED_CHARS, len(context.validation) / 2):
            description = f"{snapshot.name}'s validation text"
            if text != context.validation:
                description = f"the {len(text):,} characters that none has trained on, of {description}"
            return text, description
    raise Refused(
        "Each one's validation text is training text of another, which would bias the comparison. "
        "Name a text that none has trained on, with `--on FILE`."
    )


def _compare_on_table(
    snapshots: list[ComparedSnapshot], on: str | Path | None, warn: WarningHandler
) -> tuple[list[float | None], str]:
    models = [get_series_task(snapshot.state) for snapshot in snapshots]
    first = snapshots[0]
    shared_targets = [
        column for column in models[0].layout.targets if all(column in model.layout.targets for model in models)
    ]
    if not shared_targets or len({model.layout.horizon for model in models}) > 1:
        raise Refused("These runs forecast other columns, or other horizons, so their errors do not compare.")
    if on is None:
        paths = list_run_files(first.run, first.policy)
    else:
        paths = find_files([str(on)], Path.cwd(), first.run.reserved_directories)
    reader_keys = [
        (repr(model.column_spec), _get_data_settings(snapshot).encoding) for snapshot, model in zip(snapshots, models)
    ]
    # Read the files once for each distinct column specification and encoding.
    results_by_key = {key: read_table(model, paths, key[1]) for key, model in dict(zip(reader_keys, models)).items()}
    tables = [results_by_key[key][0] for key in reader_keys]
    # If it is unknown whether a run trained on the table, assume so, so that none is scored on its own training rows.
    validation_starts = [
        model.validation_start for model, table in zip(models, tables) if model.was_trained_on(table) is not False
    ]
    start_step = max(validation_starts, default=None) if on is None else None
    losses: list[float | None] = []
    for snapshot, model, table in zip(snapshots, models, tables):
        scores = score_table(
            model, snapshot.state.network.to_functional_model(), table, None, str(paths[-1]), start_step
        )
        errors = [scores["columns"][column]["mae"] for column in shared_targets if column in scores["columns"]]
        losses.append(sum(errors) / len(errors) if errors else None)
        if on is not None and (leakage_warning := model.get_leakage_warning(table, None)):
            warn(f"{snapshot.name}: {leakage_warning}")
    for caveat in results_by_key[reader_keys[0]][1]:
        warn(caveat)
    description = f"The mean absolute error of {', '.join(shared_targets)}, on {paths[-1].name}"
    if start_step is not None:
        description += f", from {tables[0].frequency.format_steps(np.array([start_step]))[0]} on"
    return losses, description


def write_report(
    *names: str,
    output: str | Path | None = None,
    home: HomePath = None,
    warn: WarningHandler = warnings.warn,
    passages: bool = False,
) -> Path:
    """Write a self-contained HTML report, as `growable report` does.

    Args:
        *names: One run for its full report, or several for a page that compares them, each as NAME or NAME@SNAPSHOT.
            With none, the only run in `home`.
        output: The file to write. Default: report.html, or comparison.html, in the first run's runs/NAME/ directory.
        home: The directory that holds the runs. Default: `$GROWABLE_HOME`, or the working directory.
        warn: Called with each warning, such as a damaged snapshot or a caveat of the comparison.
        passages: Whether the page may quote the training and validation data.

    Returns:
        The page's absolute path. (`growable report --json` prints it under the key `file`.)

    Raises:
        Refused: If a run does not exist, a single run has no snapshot, or `output` is a file that a run reads or keeps.
    """
    run_home = Home.from_path(home)
    path = Path(output) if output else None
    if len(names) < 2:
        return write_run_page(run_home.find_run(*names), path, warn, passages).resolve()
    runs = [run_home.find_snapshot(name)[0] for name in names]
    caveats: list[str] = []
    path = check_output_path(path or runs[0].directory / "comparison.html", run_home.path)
    try:
        rows, description = compare_snapshots(run_home, names, None, caveats.append)
    except Refused as error:  # their curves can still be drawn
        rows = []
        description = "These runs cannot be scored on the same data"
        caveats.append(str(error))
    if caveats and not passages:  # a caveat can quote a cell or a line of the data
        for caveat in caveats:
            warn(caveat)
        caveats = ["`growable compare` prints the caveats."]
    caption = " ".join([f"{description}.", *caveats])
    return write_comparison_page(list(dict.fromkeys(runs)), rows, caption, path).resolve()
