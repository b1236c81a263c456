"""Choose a table's validation rows, and the rows that a snapshot keeps."""

from collections.abc import Sequence

import numpy as np

from growable.tasks.series.frequency import IndexArray
from growable.tasks.series.layout import FeatureLayout
from growable.tasks.series.summary import TableSummary, find_scorable
from growable.tasks.series.table import SeriesTable
from growable.tasks.series.windows import TimeRange, expand_counts

VALIDATION_FRACTION = 0.15  # of the rows
MAX_VALIDATION_ROWS = 2048  # raised to four horizons per group, if that is more
MAX_COMPARED_GROUPS = 16
# A snapshot stores the validation rows and an excerpt of the training rows. These limits apply to each.
MAX_STORED_VALUES = 1 << 20
MAX_STORED_STEPS = 1 << 14


def choose_validation_start(summary: TableSummary, group_count: int, horizon: int) -> int:
    """Return the first validation step. It counts rows that can be scored, so gaps have no effect."""
    max_rows = min(VALIDATION_FRACTION * summary.observed.total, max(MAX_VALIDATION_ROWS, 4 * horizon * group_count))
    histogram = summary.eligible
    step_count = int((histogram.counts[::-1].cumsum() <= max_rows).sum())
    return int(histogram.steps[-max(1, step_count)])


def find_training_stop(summary: TableSummary, validation_start: int) -> int:
    """Return the step after the last training row, which precedes any gap before `validation_start`."""
    steps = summary.eligible.steps[summary.eligible.steps < validation_start]
    return int(steps[-1]) + 1 if len(steps) else validation_start


def copy_validation(
    table: SeriesTable, summary: TableSummary, layout: FeatureLayout, validation_start: int
) -> TimeRange | None:
    """Return None if no value from the step `validation_start` on can be scored."""
    for histogram in (summary.eligible, summary.observed):
        steps = histogram.steps[histogram.steps >= validation_start][-MAX_STORED_STEPS:]
        if validation := _copy_steps(table, layout, steps):
            return validation
    return None


def copy_excerpt(
    table: SeriesTable, summary: TableSummary, layout: FeatureLayout, validation_start: int
) -> TimeRange | None:
    """Return the last training rows, or None if none of them can be scored."""
    step_count = max(1024, 4 * layout.horizon)
    steps = summary.eligible.steps[summary.eligible.steps < validation_start]
    if len(steps):
        return _copy_steps(table, layout, steps[-step_count:])
    # The validation file has more steps than the histogram holds.
    stop = int(np.minimum(table.last + 1, validation_start)[table.first < validation_start].max())
    return _copy_steps(table, layout, np.arange(stop - step_count, stop))


def compute_overlap(stored: SeriesTable, table: SeriesTable, targets: Sequence[str]) -> float | None:
    """Return the fraction of target values that are equal in both tables, or None if they share no cell.

    Cells that are zero in both do not count, since unrelated series share them too.
    """
    indices_by_name = {name: index for index, name in enumerate(table.groups)}
    shared_groups = [(index, name) for index, name in enumerate(stored.groups) if name in indices_by_name]
    equal_count = compared_count = 0
    for index, name in shared_groups[:MAX_COMPARED_GROUPS]:
        start = stored.first[index : index + 1]
        length = int(stored.sizes[index])
        stored_values, values = (
            source.gather_windows(source.get_column_indices(targets)[None], np.array([group]), start, length)
            for source, group in ((stored, index), (table, indices_by_name[name]))
        )
        is_compared = np.abs(stored_values) + np.abs(values) > 0
        equal_count += int((np.isclose(stored_values, values, rtol=1e-4, atol=0) & is_compared).sum())
        compared_count += int(is_compared.sum())
    return equal_count / compared_count if compared_count else None


def _copy_steps(table: SeriesTable, layout: FeatureLayout, steps: IndexArray) -> TimeRange | None:
    """Copy the cells that forecasts of `steps` read, or returns None if no value at `steps` can be scored.

    A group becomes several segments of the same name where `steps` has a gap longer than a forecast looks back.
    Beyond `MAX_STORED_VALUES`, groups are chosen by the hash of their names, which is stable as groups are added.
    """
    if not len(steps):
        return None
    max_gap = layout.horizon + layout.history_length
    splits = np.flatnonzero(np.diff(steps) > max_gap)
    stops = np.append(steps[splits], steps[-1]) + 1
    starts = np.maximum(np.append(steps[0], steps[splits + 1]), stops - MAX_STORED_STEPS)
    first_intervals = stops.searchsorted(table.first, "right")
    groups, interval_offsets = expand_counts((starts.searchsorted(table.last, "right") - first_intervals).clip(0))
    intervals = first_intervals[groups] + interval_offsets
    lows = np.maximum(table.first[groups], starts[intervals] - max_gap)
    highs = np.minimum(table.last[groups] + 1, stops[intervals])
    candidates = np.lexsort((-intervals, table.group_hashes[groups]))
    while len(candidates):
        count = max(1, int(((highs - lows)[candidates].cumsum() * len(table.columns) <= MAX_STORED_VALUES).sum()))
        chosen = np.sort(candidates[:count])
        candidates = candidates[count:]
        copy = table.select(groups[chosen], lows[chosen], stops[intervals[chosen]]).copy()
        segments, positions = expand_counts(copy.sizes)
        is_scorable = find_scorable(
            ~np.isnan(copy.values[copy.get_column_indices(layout.targets)]), positions, layout.lookback - 1
        )
        is_scorable &= copy.first[segments] + positions >= starts[0]
        if is_scorable.any():
            copy = copy.select(np.unique(segments[is_scorable]), int(copy.first.min()), int(stops[-1])).copy()
            return TimeRange(copy, int(starts[0]), int(stops[-1]), layout.targets, layout.horizon)
    return None
