"""Places the rows of a `RawTable` on a regular time grid, in a full read or after an append."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from growable import limits
from growable.data.table_reader import RawTable
from growable.data.tables.parts import NotResumableError, quote_literal
from growable.errors import Refused
from growable.tasks.series.appending import append_cells, merge_groups
from growable.tasks.series.frequency import DAY, HOUR, SECOND, FloatArray, Frequency, IndexArray, infer_frequency
from growable.tasks.series.parsing import (
    TimeColumn,
    build_is_present_sql,
    is_numeric,
    parse_number_columns,
    parse_time_columns,
)
from growable.tasks.series.table import SeriesTable, allocate_array, release_pages
from growable.tasks.series.time_sample import TimeSample

MAX_CATEGORIES = 16  # per column; all rarer categories share the index -1
CHUNK_CELLS = 1 << 21
MAX_COLLISION_FRACTION = 0.2  # of rows that may share a step with another row
MAX_STEPS_PER_ROW = 100  # on average


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to read, and what an earlier read inferred about them. The fields are stored in snapshots."""

    time: tuple[str, ...]
    group: str | None
    targets: tuple[str, ...]
    others: tuple[str, ...]  # the covariates
    time_format: str | None = None  # from the policy
    found_format: str | None = None  # inferred
    clock: Frequency | None = None
    words: Mapping[str, Sequence[str] | None] = field(default_factory=dict)  # categories; None for a numeric column


@dataclass(frozen=True, eq=False)
class GridResult:
    """A table, and what `read_appended` needs to extend it."""

    table: SeriesTable
    found_format: str | None
    sample: TimeSample
    latest: tuple[float, int]  # the latest time, and its UTC offset in minutes
    row_count: int
    spans: Mapping[int, tuple[int, int]]  # by file index: its first step, and its last with a target value

    def crop_isolated_start(self) -> SeriesTable:
        """Return the table without the isolated rows at its start, and without the gap after them."""
        table = self.table
        low, _ = self.sample.regular_range
        if low == self.sample.earliest[0]:
            return table
        margin = 0 if table.frequency.offset is None else DAY  # `low` is a local time
        [start] = table.frequency.to_steps(np.array([low - margin])).tolist()
        return table.crop(start, int((table.first + table.sizes).max())) if start < table.end else table


def read_grid(
    raw_table: RawTable, spec: ColumnSpec, scratch_directory: Path | None, is_appendable: bool = False
) -> GridResult:
    times, expressions, categories = _parse_cells(raw_table, spec)
    names = _create_typed_tables(raw_table, spec, times, expressions)
    sample = TimeSample.query(raw_table)
    latest = _query_latest(raw_table, times)
    isolated_warnings = [_describe_isolated(raw_table, spec, time, sample) for time in sample.isolated_times]
    raw_table.warnings += isolated_warnings
    raw_table.run_query("DROP TABLE cells")
    frequency = _find_frequency(raw_table, sample, times, latest[1], spec.clock)
    table = _query_shape(raw_table, spec, frequency, names, categories)
    row_count = raw_table.row_count
    if _exceeds_limits(table, int(table.bounds[-1]), row_count):
        first_time, last_time = frequency.format_steps(
            np.array([table.first.min(), (table.first + table.sizes).max() - 1])
        )
        message = (
            f"{raw_table.name}: its {row_count:,} rows run from {first_time} to {last_time}, which is "
            f"{table.bounds[-1]:,} steps of {frequency}. That is too many or too sparse: the limits are "
            f"{limits.MAX_TABLE_CELLS:,} values, and {MAX_STEPS_PER_ROW} steps per row"
        )
        raise Refused("\n".join(f"{line}." for line in (message, *isolated_warnings)))
    table = table.allocate_values(scratch_directory, is_appendable)
    _GridWriter(raw_table, table, spec, scratch_directory).write_rows()
    return GridResult(table, times.format, sample, latest, row_count, _query_spans(raw_table, spec, frequency))


def read_appended(
    raw_table: RawTable,
    spec: ColumnSpec,
    previous: GridResult,
    file_indices: IndexArray,
    scratch_directory: Path | None,
) -> tuple[GridResult, IndexArray, IndexArray]:
    """Extend `previous` by `raw_table`, which holds the rows that were appended to its files at `file_indices`.

    Return the result, the indices of the groups that grew, and the first new step of each. In the result, `spans`
    covers only the appended rows.

    Raises:
        NotResumableError, Refused: Only a full read gives the right table, or the right message.
    """
    times, expressions, categories = _parse_cells(raw_table, spec)
    if not raw_table.row_count:
        return replace(previous, spans={}), np.zeros(0, np.int64), np.zeros(0, np.int64)
    if categories != previous.table.categories:
        raise NotResumableError("A column has a new category.")
    frequency = previous.table.frequency
    names = _create_typed_tables(raw_table, spec, times, expressions)
    row_count = previous.row_count + raw_table.row_count
    tail = _query_shape(raw_table, spec, frequency, names, categories)
    table, indices = merge_groups(previous.table, names, tail.first)
    starts = table.first[indices] + table.sizes[indices]
    if not spec.time:  # the time is the row number within the group
        counts = ", ".join(map(str, table.sizes[indices].tolist()))
        raw_table.run_query(
            f"UPDATE typed SET time = time + [{counts}][id + 1] FROM names WHERE typed.name = names.name"
        )
        tail = _query_shape(raw_table, spec, frequency, names, categories)
    cell_count = int(table.bounds[-1] + (tail.first + tail.sizes - starts).sum())
    if (tail.first < starts).any() or _exceeds_limits(table, cell_count, row_count):
        raise NotResumableError("A row is not after the last one of its group, or the table exceeds a limit.")

    tail_sample = TimeSample.query(raw_table)
    tail_sample = replace(tail_sample, parts=file_indices[tail_sample.parts])
    sample = previous.sample.merge(tail_sample, np.flatnonzero(table.sizes), indices)
    latest = max(previous.latest, _query_latest(raw_table, times))
    if sample is None or _find_frequency(raw_table, sample, times, latest[1], frequency) != frequency:
        raise NotResumableError("The frequency may have changed.")
    for time in sorted({*sample.isolated_times} - {*previous.sample.isolated_times}):
        if time not in (*tail_sample.earliest, *tail_sample.latest):
            raise NotResumableError("An earlier row has become isolated.")
        raw_table.warnings.append(_describe_isolated(raw_table, spec, time, sample))

    tail = tail.allocate_values(scratch_directory, is_appendable=False)
    writer = _GridWriter(raw_table, tail, spec, scratch_directory)
    writer.write_rows()
    if writer.collision_count or writer.repeated_hour_count:
        raise NotResumableError("Rows share a step.")
    has_target = ~np.isnan(tail.values[: len(spec.targets), tail.starts + tail.last - tail.first]).all(0)
    last = table.last.copy()
    last[indices[has_target]] = tail.last[has_target]
    table = append_cells(table, tail, indices, last, scratch_directory)
    spans = {int(file_indices[part]): span for part, span in _query_spans(raw_table, spec, frequency).items()}
    result = replace(previous, table=table, sample=sample, latest=latest, row_count=row_count, spans=spans)
    return result, indices, starts


def _list_columns(spec: ColumnSpec) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*spec.targets, *spec.others)))


def _parse_cells(raw_table: RawTable, spec: ColumnSpec) -> tuple[TimeColumn, dict[str, str], dict[str, list[str]]]:
    """Fill the SQL table `cells`. Return SQL for the time and for each column, and the categories."""
    columns = _list_columns(spec)
    raw_table.load_columns([*spec.time, *filter(None, [spec.group]), *columns])
    times = parse_time_columns(raw_table, spec.time, spec.time_format, spec.found_format)
    return times, *_build_value_sql(raw_table, spec, columns)


def _create_typed_tables(
    raw_table: RawTable, spec: ColumnSpec, times: TimeColumn, expressions: Mapping[str, str]
) -> tuple[str, ...]:
    """Create the SQL tables `typed` and `names`, and return the sorted group names."""
    group = f"coalesce({raw_table.get_sql_name(spec.group)}, '')" if spec.group else "''"
    time = times.sql if spec.time else f"(row_number() OVER (PARTITION BY {group} ORDER BY rowid))::DOUBLE"
    values = [expressions[column] for column in _list_columns(spec)]
    cells = ", ".join(f"coalesce({value}, 'NaN') AS v{index}" for index, value in enumerate(values))
    raw_table.run_query(
        f"CREATE TABLE typed AS SELECT part, record, {group} AS name, {time} AS time, {times.offset or 0} AS zone, "
        f"{cells} FROM cells"
    )
    raw_table.run_query(
        "CREATE TABLE names AS SELECT name, row_number() OVER (ORDER BY name) - 1 AS id FROM typed GROUP BY name"
    )
    names = tuple(
        name for (name,) in raw_table.run_query(f"SELECT name FROM names ORDER BY id LIMIT {limits.MAX_GROUPS + 1}")
    )
    if len(names) > limits.MAX_GROUPS:
        raise Refused(f'{raw_table.name}: "{spec.group}" names more than {limits.MAX_GROUPS:,} series, the limit.')
    return names


def _query_latest(raw_table: RawTable, times: TimeColumn) -> tuple[float, int]:
    """Return `GridResult.latest`, which is only needed if the times have UTC offsets."""
    if times.offset is None:
        return 0.0, 0
    [(time, offset)] = raw_table.run_query("SELECT time, zone FROM typed ORDER BY ALL DESC LIMIT 1")
    return time, offset


def _describe_isolated(raw_table: RawTable, spec: ColumnSpec, time: float, sample: TimeSample) -> str:
    [(part, record)] = raw_table.run_query(f"SELECT part, record FROM typed WHERE time = '{time!r}'::DOUBLE LIMIT 1")
    text = f"concat_ws(' ', {', '.join(map(raw_table.get_sql_name, spec.time))})"
    location, value = raw_table.find_first_row(f"part = {part} AND record = {record}", text) or ("", "")
    side = "before" if time < sample.regular_range[0] else "after"
    column = ", ".join(spec.time)
    return f'{location}: "{value}" in the column "{column}" is far {side} the other times, and may be mistyped'


def _query_extents(raw_table: RawTable, spec: ColumnSpec, frequency: Frequency, key: str) -> IndexArray:
    """Return (3, values of the SQL column `key`): the first step, the last with a target value, and the last."""
    time = _get_time_sql(frequency)
    has_target = " OR ".join(f"NOT isnan(v{i})" for i in range(len(spec.targets)))
    extents = f"min({time}), coalesce(max({time}) FILTER ({has_target}), min({time})), max({time})"
    rows = raw_table.run_query(f"SELECT {extents} FROM typed GROUP BY {key} ORDER BY {key}")
    return frequency.to_steps(np.array(rows).T.copy())


def _query_spans(raw_table: RawTable, spec: ColumnSpec, frequency: Frequency) -> dict[int, tuple[int, int]]:
    first, last, _ = _query_extents(raw_table, spec, frequency, "part").tolist()
    parts = [part for (part,) in raw_table.run_query("SELECT DISTINCT part FROM typed ORDER BY part")]
    return dict(zip(parts, zip(first, last)))


def _query_shape(
    raw_table: RawTable,
    spec: ColumnSpec,
    frequency: Frequency,
    names: tuple[str, ...],
    categories: Mapping[str, Sequence[str]],
) -> SeriesTable:
    """Return a table whose `values` are not allocated yet."""
    first, last, final = _query_extents(raw_table, spec, frequency, "name")
    bounds = np.append(0, (final - first + 1).cumsum())
    return SeriesTable(frequency, _list_columns(spec), names, first, last, bounds, np.zeros((0, 0)), categories)


def _exceeds_limits(table: SeriesTable, cell_count: int, row_count: int) -> bool:
    return (
        cell_count > max(MAX_STEPS_PER_ROW * row_count, 100_000)
        or cell_count * len(table.columns) > limits.MAX_TABLE_CELLS
        or len(table.groups) > limits.MAX_GROUPS
        or row_count > limits.MAX_TABLE_ROWS
    )


def _build_value_sql(
    raw_table: RawTable, spec: ColumnSpec, columns: Sequence[str]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Return SQL for each column, and the categories of the categorical ones. Known categories keep their indices."""
    expressions = {}
    categories = {}
    for column in spec.others:
        cell = raw_table.get_sql_name(column)
        known = spec.words.get(column)
        is_categorical = known is not None if column in spec.words else not is_numeric(raw_table, column)
        if is_categorical and column not in spec.targets:
            rows = raw_table.run_query(
                f"SELECT {cell} FROM cells WHERE {build_is_present_sql(cell)} "
                f"GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT {MAX_CATEGORIES}"
            )
            most_common = [category for (category,) in rows]
            categories[column] = list(dict.fromkeys([*(known or ()), *most_common]))[:MAX_CATEGORIES]
            category_list = f"[{', '.join(map(quote_literal, categories[column]))}]::VARCHAR[]"
            expressions[column] = f"coalesce(list_position({category_list}, {cell}) - 1, -1)::DOUBLE"
    numeric_columns = [column for column in columns if column not in categories]
    return expressions | parse_number_columns(raw_table, numeric_columns), categories


def _find_frequency(
    raw_table: RawTable, sample: TimeSample, times: TimeColumn, offset: int, previous: Frequency | None
) -> Frequency:
    """Infer the frequency, ignoring isolated times. Steps of a day or more use local time, and shorter ones UTC."""
    sampled_times, gaps = sample.get_times_and_gaps(*sample.regular_range)
    frequency = infer_frequency(sampled_times, gaps, times.is_calendar, previous)
    if previous and (frequency.unit, frequency.size) != (previous.unit, previous.size):
        raise Refused(
            f"{raw_table.name}: its rows are {frequency} apart, and this run has learned steps of {previous}."
        )
    if times.offset is None or frequency.step_microseconds >= DAY:
        return frequency
    return replace(infer_frequency(sampled_times - offset * 60 * SECOND, gaps, True, previous), offset=offset)


def _get_time_sql(frequency: Frequency) -> str:
    return "time" if frequency.offset is None else f"time - zone * {60 * SECOND}"


class _GridWriter:
    """Writes the rows of the SQL table `typed` into `table.values`, and merges rows that fall on the same cell."""

    def __init__(
        self, raw_table: RawTable, table: SeriesTable, spec: ColumnSpec, scratch_directory: Path | None
    ) -> None:
        self.raw_table = raw_table
        self.table = table
        self.spec = spec
        self.cell_times = allocate_array(
            (1, table.values.shape[1]), float, scratch_directory
        )  # of the latest row in each cell
        self.collision_count = 0  # rows that share a cell with a row of another time
        self.repeated_hour_count = 0  # rows whose local time repeats at the end of daylight saving time

    def write_rows(self) -> None:
        table = self.table
        chunk_size = max(1024, CHUNK_CELLS // (len(table.columns) + 6))
        for array in (table.values, self.cell_times):
            for start in range(0, array.shape[1], chunk_size):
                array[:, start : start + chunk_size] = np.nan
                release_pages(array)
        time = _get_time_sql(table.frequency)
        for start in range(0, self.raw_table.row_count, chunk_size):
            query = (
                f"SELECT typed.* EXCLUDE (name, time), {time} AS time, id FROM typed JOIN names USING (name) "
                f"WHERE typed.rowid >= {start} AND typed.rowid < {start + chunk_size}"
            )
            self._write_chunk(self.raw_table.database.execute(query).fetchnumpy())
            release_pages(table.values)
            release_pages(self.cell_times)
        name = self.raw_table.name
        warnings = self.raw_table.warnings
        if self.collision_count:
            warnings.append(f"{name}: {self.collision_count:,} rows share a step of {table.frequency} with a later one")
        if self.repeated_hour_count:
            warnings.append(f"{name}: an hour repeats at the end of daylight saving time, and its values are averaged")

    def _write_chunk(self, rows: Mapping[str, NDArray[Any]]) -> None:
        table = self.table
        groups = np.asarray(rows["id"])
        cells = table.frequency.to_steps(rows["time"]) - table.first[groups] + table.starts[groups]
        values = np.stack([rows[f"v{index}"] for index in range(len(table.columns))])
        pending = np.lexsort((rows["record"], rows["part"]))
        while len(pending):  # each pass writes the first pending row of each cell
            first_positions = np.unique(cells[pending], return_index=True)[1]
            selected = pending[first_positions]
            pending = np.delete(pending, first_positions)
            selected_cells = cells[selected]
            new_values = values[:, selected]
            old_times = self.cell_times[0, selected_cells]
            if not np.isnan(old_times).all():
                selected_rows = {name: column[selected] for name, column in rows.items()}
                new_values = self._merge_values(table.values[:, selected_cells], old_times, new_values, selected_rows)
                if self.collision_count > MAX_COLLISION_FRACTION * self.raw_table.row_count:
                    cause = f"the rows are not evenly spaced. Most are {table.frequency} apart"
                    raise self._create_error(rows, selected[0], cause)
            table.values[:, selected_cells] = new_values
            self.cell_times[0, selected_cells] = np.fmax(old_times, rows["time"][selected])

    def _merge_values(
        self, old_values: FloatArray, old_times: FloatArray, new_values: FloatArray, rows: Mapping[str, Any]
    ) -> FloatArray:
        """Return the later row's values, with the missing ones filled from the other row.

        Rows with the same time must not differ, except in a repeated hour, where numeric values are averaged.
        """
        times = rows["time"]
        self.collision_count += int((np.abs(times - old_times) > 0).sum())
        is_conflict = (np.nan_to_num(old_values - new_values) != 0).any(0) & (times == old_times)
        is_invalid = is_conflict & ~_may_be_repeated_hour(times, self.table.frequency)
        if is_invalid.any():
            cause = "an earlier row has this time too, with other values"
            if not self.spec.group:
                cause += (
                    ". If the table holds several series, name the column that identifies them in `data.group`, "
                    "or with `--group`"
                )
            raise self._create_error(rows, int(is_invalid.argmax()), cause)
        self.repeated_hour_count += int(is_conflict.sum())
        is_number = np.array([column not in self.table.categories for column in self.table.columns])[:, None]
        later_values = np.where(old_times > times, old_values, new_values)
        merged = np.where(is_conflict & is_number, (old_values + new_values) / 2, later_values)
        return np.where(np.isnan(merged), np.fmax(old_values, new_values), merged)

    def _create_error(self, rows: Mapping[str, Any], index: int, cause: str) -> Refused:
        location = self.raw_table.parts[rows["part"][index]].format_location(int(rows["record"][index]))
        [time] = self.table.frequency.format_steps(self.table.frequency.to_steps(rows["time"][index : index + 1]))
        return Refused(f'{location}: at {time} in the column "{", ".join(self.spec.time)}", {cause}.')


def _may_be_repeated_hour(times: FloatArray, frequency: Frequency) -> NDArray[np.bool_]:
    """Mark the local times at which daylight saving time can end: early on a Sunday in spring or autumn."""
    if frequency.offset is not None or not 0 < frequency.step_microseconds <= HOUR:
        return np.zeros(len(times), bool)
    months = times.astype(np.int64).astype("M8[us]").astype("M8[M]").astype(int) % 12 + 1
    is_sunday = (times // DAY + 3) % 7 == 6
    return np.asarray(is_sunday & (times % DAY < 4 * HOUR) & np.isin(months, (3, 4, 9, 10, 11)))
