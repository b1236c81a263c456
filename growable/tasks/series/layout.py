"""The names of the network's inputs and outputs, by which surgery keeps the weights of unchanged features.

The feature names, and the fields of `Covariate` and `FeatureLayout`, are stored in snapshots and listed in exports.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from growable.tasks.series.frequency import DAY, HOUR, MONTH, YEAR, Frequency

SEASONAL_CYCLE_COUNTS = (14, 4)  # the cycles over which the short and the long seasonal profile are averaged
CATEGORY_LAG_COUNT = 2
MAX_IDENTIFIED_TARGETS = 32  # targets with a one-hot input
# Regressors of the baseline model that vary over the horizon. A "shape" is a seasonal profile.
BASELINE_NAMES = ("seasonal", "shape", "long shape")
# Regressors that are constant over the horizon.
SUMMARY_FEATURE_NAMES = ("last", "recent", "slope", "last season", "shape now", "long shape now", "mean", "one")
# The missing fraction, the short-term minus the long-term deviation, the volatility, and the level's distance from 0.
REGIME_FEATURE_NAMES = ("missing", "calm", "pace", "above zero")
# Curves over the horizon that the readout weights: 1, 1 / sqrt(lead time), the baseline, and both seasonal profiles.
READOUT_TERM_NAMES = ("one", "near", "blend", "shape", "long shape")
CALENDAR_PERIODS = {"hour": HOUR, "day": DAY, "week": 7 * DAY, "year": YEAR}

FeatureName = tuple[str | int | None, ...]


class Covariate(NamedTuple):
    """One numeric encoding of a column: its standardized value, the absolute value of that, or a category indicator."""

    column: str
    is_known: bool  # whether its future values are known
    mean: float = 0.0
    spread: float = 1.0  # the standard deviation
    is_size: bool = False  # whether the absolute value is taken
    word: int | None = None  # the index of the category

    @property
    def name(self) -> FeatureName:
        return self.column, self.is_size, self.word


@dataclass(frozen=True)
class FeatureLayout:
    """Lengths are in steps of the table, except `context`, which is in timesteps of the network."""

    targets: tuple[str, ...]
    channels: tuple[Covariate, ...]
    horizon: int
    seasons: tuple[int, ...]  # the short seasonal period, and optionally a long one
    stride: int  # between consecutive timesteps
    patch: int  # the number of latest target values that each timestep reads
    lags: int  # the same, for numeric covariates
    context: int  # a forecast is computed from between `context` and `2 * context` timesteps
    waves: tuple[tuple[str, int], ...]  # calendar features: a key of CALENDAR_PERIODS, and a harmonic

    @property
    def season(self) -> int:
        return self.seasons[0]

    @property
    def level_window(self) -> int:
        """The number of steps that the level is the mean of: `patch`, rounded up to whole seasons."""
        return self.season * -(-self.patch // self.season)

    @property
    def lookback(self) -> int:
        """The number of steps that one timestep reads."""
        return max(
            3 * self.level_window,
            *((cycles + 1) * season for cycles, season in zip(SEASONAL_CYCLE_COUNTS, self.seasons)),
        )

    @property
    def history_length(self) -> int:
        """The number of steps that one forecast reads."""
        return self.lookback + (2 * self.context - 1) * self.stride

    @property
    def known_covariates(self) -> list[Covariate]:
        return [covariate for covariate in self.channels if covariate.is_known]

    @property
    def identified_targets(self) -> tuple[str, ...]:
        return self.targets[:MAX_IDENTIFIED_TARGETS]

    def get_lag_count(self, covariate: Covariate) -> int:
        return self.lags if covariate.word is None and not covariate.is_size else CATEGORY_LAG_COUNT

    @cached_property
    def input_names(self) -> list[FeatureName]:
        """Each name starts with its covariate's column, or with None if it has none."""
        names: list[FeatureName] = [(None, "lag", lag) for lag in range(self.patch)[::-1]]
        names += [(None, name) for name in (*SUMMARY_FEATURE_NAMES[1:-1], *REGIME_FEATURE_NAMES)]
        for covariate in self.channels:
            names += [(*covariate.name, lag) for lag in reversed(range(self.get_lag_count(covariate)))]
            names += [(*covariate.name, "level"), (*covariate.name, "missing")]
        names += [(None, *wave, part) for part in ("sin", "cos") for wave in self.waves]
        return names + [(None, "target", target) for target in self.identified_targets]

    @cached_property
    def term_names(self) -> list[FeatureName]:
        covariate_terms = [
            (*covariate.name, kind) for kind in ("surprise", "value") for covariate in self.known_covariates
        ]
        return [*((None, name) for name in READOUT_TERM_NAMES), *covariate_terms]

    @cached_property
    def output_names(self) -> list[FeatureName]:
        term_weights = [(*term, part) for part in ("middle", "low", "high") for term in self.term_names]
        return [*((None, "step", step) for step in range(self.horizon)), *term_weights]

    def compute_calendar_features(self, frequency: Frequency, steps: Tensor) -> Tensor:
        """Return (*steps.shape, 2 * len(waves)): the sines of all harmonics, then the cosines."""
        unit_microseconds = {"time": 1.0, "month": MONTH}.get(frequency.unit, DAY)
        # As tensors, since ONNX would round plain numbers to float32.
        size, phase = torch.tensor([frequency.size, frequency.phase], dtype=torch.float64)
        rates = torch.tensor(
            [harmonic * unit_microseconds / CALENDAR_PERIODS[period] for period, harmonic in self.waves],
            dtype=torch.float64,
        )
        times = steps * size + phase
        if frequency.unit == "weekday":  # weekday 0 is a Thursday
            times = times + 2 * ((times + 3) / 5).floor()
        cycles = times[..., None] * rates
        angles = 2 * torch.pi * (cycles - cycles.floor()).float()
        return torch.cat([angles.sin(), angles.cos()], -1)


def select_calendar_harmonics(frequency: Frequency, step_count: int) -> tuple[tuple[str, int], ...]:
    """Return the harmonics that `frequency` can resolve, of the periods that fit twice into `step_count` steps."""
    return tuple(
        (name, harmonic)
        for name, period in CALENDAR_PERIODS.items()
        for harmonic in ((1, 2, 3) if name == "week" else (1, 2))
        if step_count * frequency.step_microseconds >= 2 * period
        and period / harmonic >= 1.9 * frequency.step_microseconds
    )
