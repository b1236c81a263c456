"""Stores series on a regular time grid, with the cells of all groups concatenated in one array."""

import mmap
import tempfile
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from growable.checkpoint.store import Arrays, Record
from growable.tasks.series.frequency import FloatArray, Frequency, IndexArray

IN_MEMORY_BYTES = 1 << 26
CHUNK_VALUES = 1 << 18
SAMPLED_CELLS = 1 << 18
INDEX_FIELDS = ("first", "last", "bounds")


def allocate_array(shape: tuple[int, int], dtype: type, scratch_directory: Path | None) -> NDArray[Any]:
    """Return zeros. Beyond `IN_MEMORY_BYTES`, they are memory-mapped from an unnamed temporary file."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile(dir=scratch_directory) as file:
        for _ in range(0, size, 1 << 22):  # not a sparse file, so a full disk raises here instead of a SIGBUS later
            file.write(bytes(1 << 22))
        file.flush()
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0))


def release_pages(array: NDArray[Any]) -> None:
    """Drop the resident pages of a memory-mapped array from `allocate_array`."""
    if isinstance(array.base, mmap.mmap):
        array.base.madvise(mmap.MADV_DONTNEED)


def reserve_capacity[T: (int, IndexArray)](size: T) -> T:
    """Return `size` plus a fixed fraction, which makes the copying for appends amortized constant per cell."""
    return size + size // 8 + 8


@dataclass(frozen=True, eq=False)
class Allocation:
    """The spare capacity in a table's `values`."""

    capacities: IndexArray  # cells reserved for each group
    used: int  # the cells from this index on are reserved for no group
    claim: threading.Lock = field(default_factory=threading.Lock)  # held forever by the one append that writes here


@dataclass(frozen=True, eq=False)
class SeriesTable:
    frequency: Frequency
    columns: tuple[str, ...]
    groups: tuple[str, ...]  # ("",) if the table has no group column
    first: IndexArray  # for each group, the step of its first cell
    last: IndexArray  # and of its last target value; known-future covariates may extend further
    bounds: IndexArray  # the cumulative cell counts of the groups, from 0
    values: FloatArray  # (columns, cells); NaN where missing; a category is its index in `categories`
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    offsets: IndexArray | None = None  # each group's first index in `values`; None if the groups are contiguous
    allocation: Allocation | None = None  # only in a table that can be appended to

    @property
    def starts(self) -> IndexArray:
        """Each group's first index in `values`."""
        return self.bounds[:-1] if self.offsets is None else self.offsets

    @cached_property
    def sizes(self) -> IndexArray:
        """Each group's cell count."""
        return np.diff(self.bounds)

    @cached_property
    def group_hashes(self) -> NDArray[np.uint64]:
        return _hash_names(self.groups)

    def allocate_values(self, scratch_directory: Path | None, is_appendable: bool) -> SeriesTable:
        """Return a table of the same shape with new, zeroed `values`."""
        if not is_appendable:
            values = allocate_array((len(self.columns), int(self.bounds[-1])), float, scratch_directory)
            return replace(self, values=values, offsets=None, allocation=None)
        capacities = reserve_capacity(self.sizes)
        used = int(capacities.sum())
        values = allocate_array((len(self.columns), reserve_capacity(used)), float, scratch_directory)
        offsets = capacities.cumsum() - capacities
        return replace(self, values=values, offsets=offsets, allocation=Allocation(capacities, used))

    @property
    def end(self) -> int:
        """The step after the last target value."""
        return int(self.last.max()) + 1

    def get_lengths(self, stop: int) -> IndexArray:
        """Return each group's number of steps before `stop`, up to its last target value."""
        return (np.minimum(self.last + 1, stop) - self.first).clip(0)

    def get_column_indices(self, columns: Sequence[str]) -> IndexArray:
        """Return -1 for a column that the table lacks."""
        return np.array([self.columns.index(name) if name in self.columns else -1 for name in columns], np.int64)

    def gather_windows(
        self, columns: IndexArray, groups: IndexArray, starts: IndexArray, length: int, stop: int | None = None
    ) -> FloatArray:
        """Return (windows, columns, length), with NaN outside a group's cells and from the step `stop` on.

        `columns` is (windows, columns) indices. `groups` and `starts` give each window's group and first step.
        """
        positions = (starts - self.first[groups])[:, None] + np.arange(length)
        sizes = self.sizes[groups] if stop is None else np.minimum(self.sizes[groups], stop - self.first[groups])
        is_outside = (positions < 0) | (positions >= sizes[:, None])
        cells = self.starts[groups, None] + positions
        windows = self.values.take(columns[..., None] * self.values.shape[1] + cells[:, None], mode="clip")
        np.copyto(windows, np.nan, where=is_outside[:, None] | (columns < 0)[..., None])
        release_pages(self.values)
        return windows

    def sample_column(self, name: str, stop: int) -> FloatArray:
        """Return the observed values before the step `stop`, among `SAMPLED_CELLS` evenly spaced cells of a column."""
        cells = np.linspace(0, self.bounds[-1] - 1, min(SAMPLED_CELLS, self.bounds[-1])).astype(np.int64)
        groups = self.bounds.searchsorted(cells, "right") - 1
        positions = cells - self.bounds[groups]
        cells = (self.starts[groups] + positions)[positions + self.first[groups] < stop]
        values = self.values[self.columns.index(name), cells]
        release_pages(self.values)
        return values[~np.isnan(values)]

    def find_first_values(self, name: str, count: int) -> FloatArray:
        """Return the first `count` observed values of a column, or all of them if it has fewer."""
        column = self.values[self.columns.index(name)]
        observed = np.zeros(0)
        for groups, positions in iterate_cells(self):
            values = column[self.starts[groups] + positions]
            release_pages(self.values)
            observed = np.append(observed, values[~np.isnan(values)])
            if len(observed) >= count:
                break
        return observed[:count]

    def select(self, groups: IndexArray, start: IndexArray | int, stop: IndexArray | int) -> SeriesTable:
        """Return a view of the steps in [`start`, `stop`) of `groups`, which may repeat. A range may be empty."""
        first = np.maximum(self.first[groups], start)
        sizes = (np.minimum(self.first[groups] + self.sizes[groups], stop) - first).clip(0)
        return replace(
            self,
            groups=tuple(map(self.groups.__getitem__, groups.tolist())),
            first=first,
            last=np.minimum(self.last[groups], stop - 1),
            bounds=np.append(0, sizes.cumsum()),
            offsets=self.starts[groups] + first - self.first[groups],
            allocation=None,
        )

    def crop(self, start: int, stop: int) -> SeriesTable:
        """Return a view of the steps in [`start`, `stop`), without the groups that have none there."""
        return self.select(np.flatnonzero((self.last >= start) & (self.first < stop)), start, stop)

    def copy(self) -> SeriesTable:
        """Return a contiguous copy in memory."""
        values = self.values[:, np.arange(self.bounds[-1]) + (self.starts - self.bounds[:-1]).repeat(self.sizes)]
        release_pages(self.values)
        return replace(self, values=values, offsets=None, allocation=None)

    def pack(self, name: str) -> tuple[Record, Arrays]:
        record = {
            "clock": asdict(self.frequency),
            "columns": self.columns,
            "groups": self.groups,
            "words": self.categories,
        }
        index_arrays = {f"{name}_steps/{key}": getattr(self, key) for key in INDEX_FIELDS}
        return record, {f"{name}/values": self.values, **index_arrays}

    @staticmethod
    def unpack(name: str, record: Record, arrays: Arrays) -> SeriesTable:
        first, last, bounds = (arrays.pop(f"{name}_steps/{key}") for key in INDEX_FIELDS)
        values = arrays.pop(f"{name}/values")
        columns = tuple(record["columns"])
        groups = tuple(record["groups"])
        return SeriesTable(Frequency(**record["clock"]), columns, groups, first, last, bounds, values, record["words"])


@lru_cache(maxsize=2)  # an append usually leaves the names as they were
def _hash_names(names: tuple[str, ...]) -> NDArray[np.uint64]:
    return np.array([zlib.crc32(name.encode()) for name in names], np.uint64)


def iterate_cells(table: SeriesTable, overlap: int = 0) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield each cell's group and its index within that group, in chunks that repeat the last `overlap` cells."""
    chunk_size = max(CHUNK_VALUES // len(table.columns), 4 * overlap, 1)
    for start in range(0, table.bounds[-1], chunk_size):
        cells = np.arange(max(0, start - overlap), min(start + chunk_size, table.bounds[-1]))
        groups = table.bounds.searchsorted(cells, "right") - 1
        yield groups, cells - table.bounds[groups]
