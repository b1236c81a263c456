"""Time ranges of a table, and the windows that are read to forecast them."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from growable.tasks.series.features import WindowData, list_covariate_columns
from growable.tasks.series.frequency import IndexArray
from growable.tasks.series.layout import FeatureLayout
from growable.tasks.series.table import SeriesTable

BLOCK_VALUES = 1 << 21  # the approximate number of values that one block of windows needs


@dataclass(frozen=True, eq=False)
class TimeRange:
    """The target values of a table at the steps in [`start`, `stop`)."""

    table: SeriesTable
    start: int
    stop: int
    targets: tuple[str, ...]
    horizon: int

    def __len__(self) -> int:
        return int((self.bounds[1] + 1 - self.bounds[0]).clip(0).sum()) * len(self.targets)

    @cached_property
    def bounds(self) -> tuple[IndexArray, IndexArray]:
        """Each group's first and last forecast origin."""
        return np.maximum(self.table.first, self.start - self.horizon), np.minimum(self.table.last, self.stop - 1) - 1

    @cached_property
    def id(self) -> str:
        values = self.table.crop(self.start, self.stop).copy().values
        description = repr((self.start, self.targets, self.horizon)).encode()
        return f"{zlib.crc32(values[self.table.get_column_indices(self.targets)].tobytes() + description):08x}"


class Windows(NamedTuple):
    """Sequences of `2 * FeatureLayout.context` timesteps, each over one series. Every field has one item per window."""

    group: IndexArray
    target: IndexArray  # an index into `FeatureLayout.targets`
    start: IndexArray  # the origin of the first timestep
    low: IndexArray  # the first requested origin
    high: IndexArray  # the last requested origin

    @staticmethod
    def for_origins(layout: FeatureLayout, group: IndexArray, target: IndexArray, step: IndexArray) -> Windows:
        """Create a window for each origin in `step`.

        Windows are aligned to fixed steps, so a forecast does not depend on which other origins are requested.
        """
        period = layout.context * layout.stride
        return Windows(group, target, (step // period - 1) * period + step % layout.stride, step, step)

    def select(self, indices: slice | IndexArray) -> Windows:
        return Windows(*(field[indices] for field in self))

    def get_steps(self, layout: FeatureLayout) -> IndexArray:
        return self.start[:, None] + layout.stride * np.arange(2 * layout.context)

    def get_origin_mask(self, layout: FeatureLayout) -> Tensor:
        steps = self.get_steps(layout)
        return torch.from_numpy((steps >= self.low[:, None]) & (steps <= self.high[:, None]))

    def split_into_blocks(self, layout: FeatureLayout) -> Iterator[Windows]:
        timestep_values = len(layout.input_names) + layout.horizon * (len(layout.term_names) + 6)
        window_values = 2 * layout.context * timestep_values + layout.history_length * (4 + len(layout.channels))
        block_size = max(1, BLOCK_VALUES // window_values)
        return (self.select(slice(start, start + block_size)) for start in range(0, len(self.start), block_size))

    def read_values(self, table: SeriesTable, layout: FeatureLayout, stop: int | None = None) -> WindowData:
        """Read the windows from `table`. Values from the step `stop` on are read as missing."""
        target_columns = table.get_column_indices(layout.targets)[self.target]
        covariate_columns = table.get_column_indices(list_covariate_columns(layout))
        columns = np.column_stack([target_columns, np.tile(covariate_columns, (len(self.start), 1))])
        starts = self.start + 1 - layout.lookback
        length = layout.history_length + layout.horizon
        values = torch.from_numpy(table.gather_windows(columns, self.group, starts, length, stop))
        calendar = layout.compute_calendar_features(table.frequency, torch.from_numpy(self.get_steps(layout)))
        return WindowData(values[:, 0], values[:, 1:], calendar, torch.from_numpy(self.target))


def expand_counts(counts: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Repeat each index by its count, and number the repeats: [2, 0, 1] gives [0, 0, 2] and [0, 1, 0]."""
    indices = np.arange(len(counts)).repeat(counts)
    return indices, np.arange(len(indices)) - (counts.cumsum() - counts)[indices]


def create_covering_windows(
    layout: FeatureLayout, low: IndexArray, high: IndexArray, targets: IndexArray, max_forecasts: int | None = None
) -> Windows:
    """Create windows that cover each group's origins from `low` to `high` exactly once, for each of `targets`.

    If that is more than `max_forecasts` forecasts, return a fixed random subset with about that many.
    """
    period = layout.context * layout.stride
    # A segment is a group's origins within one aligned period. It needs a window for each phase of the stride.
    groups, period_offsets = expand_counts(np.where(high >= low, high // period - low // period + 1, 0))
    period_starts = (low[groups] // period + period_offsets) * period
    segment_lows = np.maximum(low[groups], period_starts)
    segment_highs = np.minimum(high[groups], period_starts + period - 1)
    segment_sizes = segment_highs - segment_lows + 1
    segments, phases = expand_counts(np.minimum(segment_sizes, layout.stride))
    window_count = len(segments) * len(targets)
    forecast_count = int(segment_sizes.sum()) * len(targets)
    selected = np.arange(window_count)
    if max_forecasts and forecast_count > max_forecasts:
        sample_size = max(1, window_count * max_forecasts // forecast_count)
        selected = np.sort(np.random.default_rng(0).choice(window_count, sample_size, replace=False))
    segments = segments[selected // len(targets)]
    first_origins = segment_lows[segments] + phases[selected // len(targets)]
    windows = Windows.for_origins(layout, groups[segments], targets[selected % len(targets)], first_origins)
    return windows._replace(high=segment_highs[segments])


def create_evaluation_windows(time_range: TimeRange, layout: FeatureLayout, max_forecasts: int | None) -> Windows:
    targets = np.array([i for i, target in enumerate(layout.targets) if target in time_range.targets], np.int64)
    return create_covering_windows(layout, *time_range.bounds, targets, max_forecasts)


def sample_training_windows(
    time_range: TimeRange, layout: FeatureLayout, count: int, generator: np.random.Generator
) -> Windows:
    """Sample `count` windows, such that every origin is equally likely to be in one."""
    low, high = time_range.bounds
    length = (2 * layout.context - 1) * layout.stride
    sizes = np.where(high >= low, high - low + 1 + length, 0)
    ends = sizes.cumsum()
    samples = generator.integers(ends[-1], size=count)
    group = ends.searchsorted(samples, "right")
    start = high[group] - (ends[group] - 1 - samples)
    return Windows(group, generator.integers(len(layout.targets), size=count), start, low[group], high[group])
