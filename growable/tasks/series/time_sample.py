"""A bounded sample of a table's times, from which its frequency and its isolated times are inferred."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from growable.data.table_reader import RawTable
from growable.tasks.series.frequency import FloatArray, IndexArray

SAMPLED_GROUPS = 200
SAMPLED_ROWS = 200_000
MAX_ISOLATED_ROWS = 3  # at each end of the table
# A time is isolated beyond a gap that exceeds both of these multiples of the other gaps.
MEDIAN_GAP_FACTOR = 10
MAX_GAP_FACTOR = 3


@dataclass(frozen=True, eq=False)
class TimeSample:
    """The first `SAMPLED_ROWS` rows of the first `SAMPLED_GROUPS` groups, and the extreme times of all rows."""

    parts: IndexArray  # the file index of each row
    groups: IndexArray
    times: FloatArray
    earliest: FloatArray  # ascending
    latest: FloatArray  # descending

    @classmethod
    def query(cls, raw_table: RawTable) -> Self:
        """Read the SQL tables `typed` and `names`."""
        rows = raw_table.database.execute(
            f"SELECT part, id, time FROM typed JOIN names USING (name) WHERE id < {SAMPLED_GROUPS} "
            f"ORDER BY typed.rowid LIMIT {SAMPLED_ROWS}"
        ).fetchnumpy()
        count = MAX_ISOLATED_ROWS + 1
        [(earliest, latest)] = raw_table.run_query(f"SELECT min(time, {count}), max(time, {count}) FROM typed")
        parts, groups, times = (np.asarray(column) for column in rows.values())
        return cls(parts, groups, times, np.array(earliest), np.array(latest))

    def merge(self, tail: Self, own_indices: IndexArray, tail_indices: IndexArray) -> Self | None:
        """Return the sample of both tables together, or None if that needs rows which this sample lacks.

        `own_indices` and `tail_indices` map each sample's groups to those of the combined table.
        """
        groups = np.append(own_indices[self.groups], tail_indices[tail.groups])
        if len(self.groups) == SAMPLED_ROWS and groups[:SAMPLED_ROWS].max() >= SAMPLED_GROUPS:
            return None
        if len(tail.groups) == SAMPLED_ROWS > len(self.groups):
            return None
        parts = np.append(self.parts, tail.parts)
        rows = np.argsort(parts, kind="stable")
        rows = rows[groups[rows] < SAMPLED_GROUPS][:SAMPLED_ROWS]
        earliest = np.sort(np.append(self.earliest, tail.earliest))[: MAX_ISOLATED_ROWS + 1]
        latest = np.sort(np.append(self.latest, tail.latest))[::-1][: MAX_ISOLATED_ROWS + 1]
        return type(self)(parts[rows], groups[rows], np.append(self.times, tail.times)[rows], earliest, latest)

    @cached_property
    def _sorted_rows(self) -> tuple[IndexArray, FloatArray]:
        order = np.lexsort((self.times, self.groups))
        groups, times = self.groups[order], self.times[order]
        is_distinct = np.append(True, (np.diff(groups) != 0) | (np.diff(times) != 0))
        return groups[is_distinct], times[is_distinct]

    def get_times_and_gaps(self, low: float, high: float) -> tuple[FloatArray, FloatArray]:
        """Return the times from `low` to `high`, and the gaps between consecutive ones of the same group."""
        groups, times = self._sorted_rows
        is_inside = (low <= times) & (times <= high)
        if is_inside.any():
            groups, times = groups[is_inside], times[is_inside]
        return times, np.diff(times)[np.diff(groups) == 0]

    @cached_property
    def regular_range(self) -> tuple[float, float]:
        """The first and last time that is not isolated, i.e. not beyond a gap far longer than any other."""
        gaps = self.get_times_and_gaps(self.earliest[-1], self.latest[-1])[1]
        if len(gaps) <= MAX_ISOLATED_ROWS:
            return float(self.earliest[0]), float(self.latest[0])
        threshold = max(MEDIAN_GAP_FACTOR * np.median(gaps), MAX_GAP_FACTOR * gaps.max())
        low, high = (
            float(times[1 + np.flatnonzero(np.abs(np.diff(times)) > threshold).max(initial=-1)])
            for times in (self.earliest, self.latest)
        )
        return low, high

    @property
    def isolated_times(self) -> list[float]:
        low, high = self.regular_range
        return sorted({*self.earliest[self.earliest < low].tolist(), *self.latest[self.latest > high].tolist()})
