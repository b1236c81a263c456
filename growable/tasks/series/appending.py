"""Appends cells to a `SeriesTable` in amortized time proportional to their number, without changing the old table.

Both tables share one array. New cells go into spare capacity that the old table never reads.
"""

import bisect
from dataclasses import replace
from pathlib import Path

import numpy as np

from growable.tasks.series.frequency import IndexArray
from growable.tasks.series.table import Allocation, SeriesTable, iterate_cells, release_pages, reserve_capacity


def merge_groups(table: SeriesTable, names: tuple[str, ...], first: IndexArray) -> tuple[SeriesTable, IndexArray]:
    """Return `table` with an empty group at step `first` for each new name, and the index of each of `names`.

    Both `table.groups` and `names` are sorted.
    """
    positions = np.array([bisect.bisect_left(table.groups, name) for name in names], np.int64)
    is_new = np.array([table.groups[i : i + 1] != (name,) for i, name in zip(positions.tolist(), names)])
    indices = positions + is_new.cumsum() - is_new
    if not is_new.any():
        return table, indices
    assert table.allocation is not None
    insert_positions = positions[is_new]
    merged = replace(
        table,
        groups=tuple(sorted([*table.groups, *(name for name, new in zip(names, is_new) if new)])),
        first=np.insert(table.first, insert_positions, first[is_new]),
        last=np.insert(table.last, insert_positions, first[is_new]),
        bounds=np.insert(table.bounds, insert_positions, table.bounds[insert_positions]),
        offsets=np.insert(table.starts, insert_positions, 0),
        allocation=replace(table.allocation, capacities=np.insert(table.allocation.capacities, insert_positions, 0)),
    )
    return merged, indices


def append_cells(
    table: SeriesTable, tail: SeriesTable, indices: IndexArray, last: IndexArray, scratch_directory: Path | None
) -> SeriesTable:
    """Return `table` followed by `tail`, with NaN in any steps between them.

    `indices` maps the groups of `tail` to those of `table`, and each must start after its counterpart's cells.
    `last` is the result's `SeriesTable.last`.
    """
    sizes = table.sizes.copy()
    sizes[indices] = tail.first + tail.sizes - table.first[indices]
    grown = replace(_grow_storage(table, sizes, scratch_directory), last=last)
    old_sizes = table.sizes[indices]
    added = grown.select(indices, table.first[indices] + old_sizes, tail.first + tail.sizes)
    for groups, positions in iterate_cells(added):
        grown.values[:, added.starts[groups] + positions] = np.nan
        release_pages(grown.values)
    _copy_cells(tail, grown.select(indices, tail.first, tail.first + tail.sizes))
    return grown


def _grow_storage(table: SeriesTable, sizes: IndexArray, scratch_directory: Path | None) -> SeriesTable:
    """Return a table with the cells of `table`, and uninitialized ones up to `sizes` cells per group."""
    allocation = table.allocation
    assert allocation is not None
    moved = np.flatnonzero(sizes > allocation.capacities)
    capacities = allocation.capacities.copy()
    capacities[moved] = reserve_capacity(sizes[moved])
    ends = allocation.used + np.append(0, capacities[moved].cumsum())
    grown = replace(table, bounds=np.append(0, sizes.cumsum()))
    if ends[-1] <= table.values.shape[1] and allocation.claim.acquire(blocking=False):
        offsets = table.starts.copy()
        offsets[moved] = ends[:-1]
        grown = replace(grown, offsets=offsets, allocation=Allocation(capacities, int(ends[-1])))
    else:
        grown = grown.allocate_values(scratch_directory, is_appendable=True)
        moved = np.arange(len(sizes))
    starts = table.first[moved]
    stops = starts + table.sizes[moved]
    _copy_cells(table.select(moved, starts, stops), grown.select(moved, starts, stops))
    return grown


def _copy_cells(source: SeriesTable, destination: SeriesTable) -> None:
    for groups, positions in iterate_cells(source):
        values = source.values[:, source.starts[groups] + positions]
        destination.values[:, destination.starts[groups] + positions] = values
        release_pages(source.values)
        release_pages(destination.values)
