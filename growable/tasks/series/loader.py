"""Loads the table that a policy names, reading only the appended rows where that gives the same result."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from growable import limits
from growable.data.files import compute_file_signature, find_files
from growable.data.table_reader import RawTable, open_table
from growable.data.tables.parts import NotResumableError, TableCursor
from growable.errors import Refused
from growable.paths import RunPaths
from growable.policy.parser import Document, PolicyDocument
from growable.tasks.series.file_position import (
    FilePosition,
    advance_position,
    omit_unterminated_record,
    scan_complete_lines,
)
from growable.tasks.series.grid import ColumnSpec, GridResult, read_appended, read_grid
from growable.tasks.series.parsing import get_sampled_row_count, infer_column_roles
from growable.tasks.series.schema import SeriesData, SeriesPolicy
from growable.tasks.series.summary import TableSummary, summarize_table
from growable.tasks.series.table import SeriesTable

MAX_APPENDED_BYTES = 1 << 28  # held in memory; a larger append gets a full read


class LoadedTable(NamedTuple):
    grid: GridResult
    summary: TableSummary
    column_spec: ColumnSpec  # including what this read inferred
    source_key: object  # see `get_source_key`
    signature: str
    validation_start: int | None  # the first step of the validation files, if there are any
    warnings: list[str]  # after an append, only the new ones
    positions: tuple[FilePosition, ...]  # of the training files, then of the validation files


def get_series_policy(document: Document[object]) -> SeriesPolicy:
    assert isinstance(document.policy, SeriesPolicy)
    return document.policy


def list_data_files(document: PolicyDocument, run: RunPaths) -> tuple[list[Path], list[Path]]:
    """Return the training files and the validation files."""
    data = document.policy.data
    base_directory = document.path.parent
    excluded = [*run.reserved_directories, document.path]
    with document.locate_errors("data", "validation"):
        validation = [] if data.validation == "auto" else find_files([data.validation], base_directory, excluded)
    with document.locate_errors("data", "train"):
        return find_files(data.train, base_directory, excluded + validation), validation


def compute_data_signature(document: PolicyDocument, run: RunPaths) -> str:
    training, validation = list_data_files(document, run)
    return compute_file_signature(training + validation)


def get_source_key(document: PolicyDocument) -> object:
    """Return a value that changes whenever a change of the policy requires a new read."""
    return document.path.parent, get_series_policy(document).data.model_dump(exclude={"horizon", "season"})


def load_table(
    document: PolicyDocument,
    run: RunPaths,
    cache_directory: Path,
    previous_spec: ColumnSpec | None,
    previous: LoadedTable | None,
    is_growing: bool,
) -> LoadedTable:
    """Extend `previous`, whose files must be intact, by the appended rows if possible. Otherwise read all files.

    `previous_spec` has what an earlier read inferred. With `is_growing`, a writer may still extend the last line of a
    changed file, so that line is read only once it is terminated.
    """
    data = get_series_policy(document).data
    training, validation = list_data_files(document, run)
    paths = training + validation
    signature = compute_file_signature(paths)
    positions = previous.positions if previous else ()
    if previous and [position.file.path for position in positions] == paths:
        with suppress(NotResumableError, Refused):
            return _load_appended(previous, data, len(training), cache_directory, is_growing)._replace(
                signature=signature
            )
    unchanged_paths = {
        position.file.path
        for position in positions
        if position.file.path in paths and not position.has_changed and not position.has_unread_bytes
    }
    with ExitStack() as exit_stack:
        with document.locate_errors("data", "train"):
            file_cursors = [scan_complete_lines(path) for path in paths]
            raw_table = exit_stack.enter_context(open_table(paths, data.encoding, cache_directory))
        if is_growing:
            raw_table.parts = [
                part if path in unchanged_paths else omit_unterminated_record(part)
                for path, part in zip(paths, raw_table.parts)
            ]
        for key in ("time", "predict", "inputs", "known", "group"):
            with document.locate_errors("data", key):
                raw_table.check_columns([data.group] if key == "group" else getattr(data, key))
        with document.locate_errors("data", "train"):
            spec = create_column_spec(raw_table, data, previous_spec)
            result = read_grid(raw_table, spec, cache_directory, is_appendable=True)
            table = result.table
            _check_has_enough_values(table, raw_table.name)
        positions = tuple(map(advance_position, file_cursors, raw_table.get_cursors()))
    validation_start = min((first for part, (first, _) in result.spans.items() if part >= len(training)), default=None)
    if validation and (validation_start is None or not _is_split_at(result, len(training), validation_start)):
        lines = ["data.validation must have only rows later than data.train's", *raw_table.warnings]
        raise document.create_error(["data", "validation"], "\n".join(f"{line}." for line in lines))
    categories = {column: table.categories.get(column) for column in spec.others}
    spec = replace(spec, found_format=result.found_format, clock=table.frequency, words=categories)
    summary = summarize_table(table, len(spec.targets))
    return LoadedTable(
        result, summary, spec, get_source_key(document), signature, validation_start, raw_table.warnings, positions
    )


def _check_has_enough_values(table: SeriesTable, name: str) -> None:
    for column in table.columns:
        if column not in table.categories and not len(table.find_first_values(column, 1)):
            raise Refused(f'{name}: the column "{column}" has no values.')
    if (table.last - table.first).max() + 1 < limits.MIN_SERIES_ROWS:
        raise Refused(f"{name}: a series needs at least {limits.MIN_SERIES_ROWS} rows to learn from.")


def _load_appended(
    previous: LoadedTable, data: SeriesData, training_file_count: int, cache_directory: Path, is_growing: bool
) -> LoadedTable:
    """Raise `NotResumableError` or `Refused` if the result could differ from that of a full read."""
    file_positions = list(previous.positions)
    indices = [index for index, position in enumerate(file_positions) if position.has_changed]
    result = previous.grid
    summary = previous.summary
    warnings = []
    if indices:
        cursors = [_get_resumable_cursor(file_positions[index], data) for index in indices]
        if not previous.column_spec.time and indices != [len(file_positions) - 1]:
            raise NotResumableError("Without times, rows added to an earlier file renumber the later rows.")
        appended = [file_positions[index].file.read_appended() for index in indices]
        with open_table(
            [file.path for _, file in appended], data.encoding, cache_directory, cursors=cursors
        ) as raw_table:
            result, groups, starts = read_appended(
                raw_table, previous.column_spec, result, np.array(indices), cache_directory
            )
            for index, (content, file), cursor in zip(indices, appended, raw_table.get_cursors()):
                consumed = content[: max(0, cursor.byte_offset - file.offset)] if cursor else b""
                file_positions[index] = advance_position(file.advance(consumed), cursor)
        if previous.validation_start is not None and not _is_split_at(
            result, training_file_count, previous.validation_start
        ):
            raise NotResumableError("The appended rows cross the start of the validation file.")
        summary = summary.add_cells(result.table, len(previous.column_spec.targets), groups, starts)
        warnings = raw_table.warnings
    if not is_growing and any(position.has_unread_bytes for position in file_positions):
        raise NotResumableError("Only a full read decides whether an unterminated last row is complete.")
    return previous._replace(grid=result, summary=summary, warnings=warnings, positions=tuple(file_positions))


def _get_resumable_cursor(position: FilePosition, data: SeriesData) -> TableCursor:
    cursor = position.records
    if cursor is None or position.file.path.stat().st_size - cursor.byte_offset > MAX_APPENDED_BYTES:
        raise NotResumableError(f"{position.file.path} must be read in full.")
    if not (data.time and data.predict) and cursor.record_count <= get_sampled_row_count(len(cursor.header)):
        raise NotResumableError("The appended rows can change which columns are detected.")
    return cursor


def _is_split_at(result: GridResult, training_file_count: int, validation_start: int) -> bool:
    """Return whether all training targets precede `validation_start`, and no row of a validation file does."""
    return all(
        last < validation_start if part < training_file_count else first >= validation_start
        for part, (first, last) in result.spans.items()
    )


def create_column_spec(raw_table: RawTable, data: SeriesData, previous_spec: ColumnSpec | None) -> ColumnSpec:
    covariates = tuple(dict.fromkeys([*data.inputs, *data.known]))
    time = tuple(data.time)
    targets = tuple(dict.fromkeys(data.predict))
    if not time or not targets:
        roles = infer_column_roles(raw_table, time, [*targets, *covariates, data.group or ""])
        time = roles.time
        targets = targets or roles.numeric
    if not targets:
        hint = "To learn it as text, set `data.mode` to stream, or pass `--lines`."
        raise Refused(f"{raw_table.name} has no column of numbers to forecast. {hint}")
    if len(covariates) > limits.MAX_INPUT_COLUMNS:
        raise Refused(f"`inputs` and `known` name more than {limits.MAX_INPUT_COLUMNS} columns, the limit.")
    spec = ColumnSpec(time, data.group, targets, covariates, data.time_format)
    return (
        replace(spec, found_format=previous_spec.found_format, clock=previous_spec.clock, words=previous_spec.words)
        if previous_spec
        else spec
    )
