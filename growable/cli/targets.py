"""Resolves `growable run TARGET` and `--from` to a run. For a file that has no policy yet, it writes one."""

import os
import shutil
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from growable.checkpoint.store import CheckpointStore, Record
from growable.cli.output import print_warning
from growable.data.files import are_tables, find_files, has_columns, strip_compression_suffix
from growable.errors import PolicyError, Refused
from growable.experiments.fork import resolve_current_snapshot
from growable.model.architecture import Architecture
from growable.paths import POLICY_SUFFIXES, Home, RunPaths, get_display_path
from growable.policy.parser import read_policy_text
from growable.policy.schema import Policy, is_encoding
from growable.policy.writer import replace_sections, write_pinned_layers
from growable.runtime.locks import is_running
from growable.serialization import expand_user, write_atomically
from growable.tasks import get_task_spec, parse_policy
from growable.tasks.status import read_status
from growable.tasks.text.reader import TextReader
lazy from growable.tasks.series.initial_policy import create_series_policy
lazy from growable.tasks.snapshots import open_snapshot
lazy from growable.tasks.text.schema import create_text_policy
lazy from growable.training.fine_tuning import FineTuningSource

TEXT_DATA_KEYS = ("mode", "column", "separator")
MAX_ITEM_CELL_CHARS = 2000  # a column with a longer cell is learned as running text, not as a list of items
GENERATED_POLICY_VARIABLE = "_GROWABLE_GENERATED_POLICY"  # tells a detached trainer that its parent wrote the policy


@dataclass(frozen=True)
class SourceSnapshot:
    """The snapshot that `--from` names, whose weights initialize a new run."""

    run: RunPaths
    snapshot: str
    record: Record
    policy: Policy

    @staticmethod
    def from_reference(home: Home, reference: str) -> SourceSnapshot:
        """Resolve `reference`, which is NAME or NAME@SNAPSHOT."""
        run, snapshot = home.find_snapshot(reference)
        store = CheckpointStore(run.checkpoint_directory)
        entry, record = store.open_snapshot(resolve_current_snapshot(run, snapshot), store.read_record, print_warning)
        policy = parse_policy(record["policy"], run.policy_path, record["task"]).policy
        return SourceSnapshot(run, entry.id, record, policy)

    @property
    def name(self) -> str:
        return f"{self.run.name}@{self.snapshot}"

    @property
    def data_settings(self) -> dict[str, Any]:
        """The effective `data` settings of a forecasting run; empty for a text run."""
        layout = self.record.get("series", {}).get("layout")
        return {**dict(self.policy.data), "predict": layout["targets"], "horizon": layout["horizon"]} if layout else {}

    def inherit_layers(self, text: str, run: RunPaths, auto: bool) -> str:
        """Return the new policy `text` with this snapshot's `phrases` setting and, unless `auto`, its layers."""
        if parse_policy(text, run.policy_path).policy.task != self.policy.task:
            return text  # the trainer reports the mismatch
        if getattr(self.policy, "phrases", None) is False:
            text = replace_sections(text, run.policy_path, phrases=False)
        if auto:
            return text
        architecture = Architecture.from_json(self.record["network"]["architecture"])
        return write_pinned_layers(text, run.policy_path, architecture)

    def check_origin(self, run: RunPaths) -> None:
        """Refuse an existing `run` unless it was started from this source run, so that the same command resumes it."""
        origin = read_status(run).origin
        if not origin or str(origin["name"]).rpartition("@")[0] != self.run.name:
            raise Refused(
                f"The run {run.name} has already started, so it cannot start from {self.name}. Pass `--name NEW`."
            )

    def load(self) -> FineTuningSource:
        store = CheckpointStore(self.run.checkpoint_directory)
        state = open_snapshot(store, self.snapshot, print_warning, whole=True).state
        return FineTuningSource(self.name, state, self.policy)


class NewRunOptions(NamedTuple):
    """The command-line options from which a new run's policy is generated."""

    auto: bool
    data: dict[str, Any]  # the policy's `data` settings
    name: str | None = None
    source: SourceSnapshot | None = None

    @property
    def is_for_series(self) -> bool:
        return bool(self.data.keys() - {"encoding", *TEXT_DATA_KEYS})


class ResolvedTarget(NamedTuple):
    run: RunPaths
    generated_policy: str | None = None  # the policy's text, if this command generates it


@contextmanager
def resolve_target(
    home: Home, target: str | None, options: NewRunOptions, print_message: Callable[[str], None]
) -> Generator[ResolvedTarget]:
    """Yield the run for `target`, after writing its policy if it has none.

    If the first start is refused, delete the generated policy, so that a retry with other options generates another.
    The error then omits its location in that file.
    """
    resolved = _resolve_run(home, target, options)
    run, generated_policy = resolved
    if options.name not in (None, run.name):
        raise Refused(
            "--name is for a text or table that has no policy yet. Otherwise a run is named after its policy."
        )
    if options.source and run.checkpoint_directory.exists():
        options.source.check_origin(run)
    if generated_policy:
        write_atomically(run.policy_path, generated_policy)
        print_message(f"Wrote {get_display_path(run.policy_path)}. Save an edit to it at any time to change the run.")
    try:
        yield resolved
    except Refused as error:
        if run.checkpoint_directory.exists():
            raise
        omit_location = GENERATED_POLICY_VARIABLE in os.environ
        if generated_policy and not is_running(run) and read_policy_text(run.policy_path) == generated_policy:
            run.policy_path.unlink()
            shutil.rmtree(run.directory, ignore_errors=True)
            omit_location = True
        if omit_location and isinstance(error, PolicyError):
            raise Refused(error.cause) from None
        raise


def _resolve_run(home: Home, target: str | None, options: NewRunOptions) -> ResolvedTarget:
    """Interpret `target` as a run's name, a policy file, or a data file or directory, in that order."""
    if target is None:
        return ResolvedTarget(home.find_run())
    if "/" not in target and not target.startswith(".") and home.get_run(target).policy_path.exists():
        return ResolvedTarget(home.find_run(target))
    path = expand_user(target)
    path = path if path.exists() else home.path / path
    if path.suffix in POLICY_SUFFIXES:
        return ResolvedTarget(_bind_policy_file(home.get_run(path.stem), path))
    if not path.exists():
        if (path.suffix or "/" in target) and not (home.path / "checkpoints" / path.name).exists():
            raise Refused(f"{target}: no such file.")
        return ResolvedTarget(home.find_run(target))
    path = path.resolve()
    run = home.get_run(options.name or strip_compression_suffix(path).stem)
    if run.policy_path.exists():
        _check_same_data(run, path, options)
    elif not run.checkpoint_directory.exists():
        return ResolvedTarget(run, _generate_policy(home, run, path, options))
    return ResolvedTarget(run)


def _generate_policy(home: Home, run: RunPaths, data_path: Path, options: NewRunOptions) -> str:
    is_in_home = data_path.is_relative_to(home.path)
    train_path = os.path.relpath(data_path, run.policy_path.parent) if is_in_home else str(data_path)
    find_files([str(data_path)], home.path)  # refuses an empty directory
    has_text_options = any(key in options.data for key in TEXT_DATA_KEYS)
    if not has_text_options and (options.is_for_series or are_tables([str(data_path)], home.path)):
        inherited = options.source.data_settings if options.source else {}
        text = create_series_policy(run, {"train": train_path, **options.data}, options.auto, inherited)
    else:
        text = _generate_text_policy(run, train_path, options)
    return options.source.inherit_layers(text, run, options.auto) if options.source else text


def _bind_policy_file(run: RunPaths, policy_path: Path) -> RunPaths:
    """Make `policy_path` the policy of `run`, unless the run has started with another that still exists."""
    if policy_path.resolve() != run.policy_path.resolve():
        parse_policy(read_policy_text(policy_path), policy_path, read_status(run).task)
        if run.checkpoint_directory.exists() and run.policy_path.exists():
            raise Refused(
                f"The run {run.name} already follows {get_display_path(run.policy_path)}. "
                f"Rename {get_display_path(policy_path)}."
            )
        run.set_policy_path(policy_path)
    return run


def _generate_text_policy(run: RunPaths, train_path: str, options: NewRunOptions) -> str:
    if options.is_for_series:
        raise Refused("--lines, --column and --separator are for learning text, and the other options for forecasting.")
    encoding = options.data.get("encoding", "utf-8")
    column = options.data.get("column")
    separator = options.data.get("separator")
    is_source_a_list = options.source is not None and options.source.record.get("lines")
    is_list = bool("mode" in options.data or column or separator or is_source_a_list)
    if column and "mode" not in options.data and is_encoding(encoding):
        paths = find_files([train_path], run.policy_path.parent, run.reserved_directories)
        first_table = next(filter(has_columns, paths), paths[0])
        cells = next(TextReader(encoding, column=column).read_cells(first_table), [])
        is_list = all(len(cell) <= MAX_ITEM_CELL_CHARS for _, cell in cells)
    return create_text_policy(train_path, is_list, options.auto, encoding, column=column, separator=separator)


def _check_same_data(run: RunPaths, data_path: Path, options: NewRunOptions) -> None:
    """Refuse if the run's existing policy does not train on `data_path`, or contradicts `options`."""
    try:
        policy = parse_policy(read_policy_text(run.policy_path), run.policy_path, read_status(run).task).policy
        training_files = find_files(policy.data.train, run.policy_path.parent)
    except Refused:
        return  # the trainer reports the error, and continues with the previous policy if there is one
    display_path = get_display_path(run.policy_path)
    if not any(file.is_relative_to(data_path) for file in training_files):
        data_kind = get_task_spec(policy.task).data_name
        raise Refused(f"{display_path} trains on another {data_kind}. Add {data_path.name} to it, or pass `--name`.")
    conflicts = [f"{key}: {value}" for key, value in options.data.items() if getattr(policy.data, key, None) != value]
    if options.auto and policy.declared_layers is not None:
        conflicts.append("layers: auto")
    if conflicts:
        raise Refused(f"{display_path} exists already. Write `{conflicts[0]}` in it instead.")
