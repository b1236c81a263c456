"""Statistics of a table's observed values, which an append updates without reading the older cells."""

import zlib
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from growable.tasks.series.features import MIN_OBSERVATIONS
from growable.tasks.series.frequency import IndexArray
from growable.tasks.series.table import SeriesTable, iterate_cells, release_pages

LOOKBACK = 47  # steps; every layout reads at least this many before the first step that it forecasts
HISTOGRAM_STEPS = 1 << 16

Hashes = NDArray[np.uint64]


@dataclass(frozen=True, eq=False)
class Histogram:
    """Row counts of the latest `HISTOGRAM_STEPS` steps that have any row, in ascending order."""

    steps: IndexArray = field(default_factory=lambda: np.zeros(0, np.int64))
    counts: IndexArray = field(default_factory=lambda: np.zeros(0, np.int64))
    total: int = 0  # includes the rows of earlier steps

    def add_rows(self, steps: IndexArray) -> Self:
        recent = steps[steps >= self.steps[0]] if len(self.steps) == HISTOGRAM_STEPS else steps
        merged, inverse = np.unique(np.append(self.steps, recent), return_inverse=True)
        counts = np.bincount(inverse, np.append(self.counts, np.ones_like(recent))).astype(np.int64)
        return type(self)(merged[-HISTOGRAM_STEPS:], counts[-HISTOGRAM_STEPS:], self.total + len(steps))


@dataclass(frozen=True, eq=False)
class TableSummary:
    observed: Histogram = field(default_factory=Histogram)  # rows with a target value
    scorable: Histogram = field(default_factory=Histogram)  # see `find_scorable`
    value_hash: int = 0  # a sum over all values, so it does not depend on the order in which they were read

    @property
    def eligible(self) -> Histogram:
        """The rows that validation is chosen from. In a sparse table, `LOOKBACK` is too short to decide that."""
        return self.scorable if 2 * self.scorable.total > self.observed.total else self.observed

    def compute_checksum(self, table: SeriesTable) -> str:
        extent_hashes = _hash_pairs(_hash_pairs(table.group_hashes, table.first), table.sizes)
        return f"{zlib.crc32(repr((table.columns, self.value_hash, int(extent_hashes.sum()))).encode()):08x}"

    def add_cells(self, table: SeriesTable, target_count: int, groups: IndexArray, starts: IndexArray) -> Self:
        """Include the cells of `groups` from the steps `starts`. The first `target_count` columns are the targets."""
        observed = self.observed
        scorable = self.scorable
        value_hash = self.value_hash
        view = table.select(groups, starts - LOOKBACK, table.first[groups] + table.sizes[groups])
        group_hashes = table.group_hashes[groups]
        for chunk_index, (indices, positions) in enumerate(iterate_cells(view, overlap=LOOKBACK)):
            values = table.values[:, view.starts[indices] + positions]
            release_pages(table.values)
            steps = view.first[indices] + positions
            is_new = steps >= starts[indices]
            if chunk_index:
                is_new[:LOOKBACK] = False  # counted in the previous chunk
            is_present = ~np.isnan(values)
            observed = observed.add_rows(steps[is_new & is_present[:target_count].any(0)])
            scorable = scorable.add_rows(steps[is_new & find_scorable(is_present[:target_count], positions)])
            keys = _hash_pairs(_hash_pairs(group_hashes[indices], steps), np.arange(len(values))[:, None])
            value_hash += int(_hash_pairs(keys, values).sum(where=is_present & is_new))
        return type(self)(observed, scorable, value_hash % 2**64)


def summarize_table(table: SeriesTable, target_count: int) -> TableSummary:
    return TableSummary().add_cells(table, target_count, np.arange(len(table.groups)), table.first)


def find_scorable(is_present: NDArray[np.bool_], positions: IndexArray, lookback: int = LOOKBACK) -> NDArray[np.bool_]:
    """Mark the cells that can count in a loss: a target has a value there, and enough in the `lookback` before.

    `is_present` is (targets, cells), and `positions` is each cell's index within its group.
    """
    cells = np.arange(len(positions))
    counts_before = is_present.cumsum(1, np.int32) - is_present
    window_starts = (cells - np.minimum(positions, lookback)).clip(0)
    return np.asarray((is_present & (counts_before - counts_before[:, window_starts] >= MIN_OBSERVATIONS)).any(0))


def _hash_pairs(hashes: Hashes, values: NDArray[np.int64] | NDArray[np.float64]) -> Hashes:
    """Combine `hashes` with the bits of `values`, by the finalizer of SplitMix64."""
    mixed = hashes * np.uint64(0x9E3779B97F4A7C15) + values.view(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))
