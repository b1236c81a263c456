"""A table's regular time grid. A time is a float: microseconds since 1970, or the value of a numeric time column."""

from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Literal

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.int64]

SECOND = 1e6
HOUR = 3600 * SECOND
DAY = 86400 * SECOND
MONTH = 30.436875 * DAY
YEAR = 365.2425 * DAY
COMMON_STEP_SECONDS = np.array(
    [1, 2, 5, 10, 15, 20, 30, 60, 120, 180, 300, 600, 900, 1200, 1800, 3600, 7200, 10800, 21600, 86400]
)
MAX_AUTO_SEASON = 1440
MIN_MODE_FRACTION = 0.2  # if the most common gap or phase is rarer than this, the times have jitter


@dataclass(frozen=True)
class Frequency:
    unit: Literal["number", "time", "weekday", "month"]
    size: float  # of a step, in that unit
    phase: float = 0.0  # the time of step 0, in that unit
    day: int = 1  # of the month, for monthly steps; 31 is always the last
    offset: int | None = None  # minutes east of UTC for output, if the times have UTC offsets

    def to_steps(self, times: FloatArray) -> IndexArray:
        return np.rint((_count_units(self.unit, times) - self.phase) / self.size).astype(np.int64)

    def to_times(self, steps: IndexArray) -> FloatArray:
        counts = steps * self.size + self.phase
        if self.unit == "weekday":
            return np.busday_offset(np.datetime64(0, "D"), counts.astype(int)).astype(int) * DAY
        if self.unit == "month":
            months = counts.astype(int).astype("M8[M]")
            first_days = months.astype("M8[D]").astype(int)
            last_days = (months + np.timedelta64(1, "M")).astype("M8[D]").astype(int) - 1
            return np.minimum(first_days + self.day - 1, last_days) * DAY
        return counts.astype(float)

    def to_values(self, steps: IndexArray) -> list[datetime] | list[float]:
        times = self.to_times(steps).tolist()
        if self.unit == "number":
            return [int(time) if self.size % 1 == self.phase % 1 == 0 else float(f"{time:.14g}") for time in times]
        zone = None if self.offset is None else timezone(timedelta(minutes=self.offset))
        epoch = datetime(1970, 1, 1, tzinfo=zone)
        return [epoch + timedelta(minutes=self.offset or 0, microseconds=time) for time in times]

    def format_steps(self, steps: IndexArray) -> list[str] | list[float]:
        """Return calendar times as strings, and other times as numbers, for display and JSON."""
        has_hours = self.unit == "time" and (self.size % DAY or self.phase % DAY)
        return [
            str(time if has_hours else time.date()) if isinstance(time, datetime) else time
            for time in self.to_values(steps)
        ]  # type: ignore[return-value]

    @property
    def step_microseconds(self) -> float:
        """The approximate duration of a step; 0 for numeric times."""
        return self.size * {"number": 0, "time": 1, "weekday": 1.4 * DAY, "month": MONTH}[self.unit]

    @property
    def seasons(self) -> tuple[int, ...]:
        """The calendar's periods in steps, shortest first: the day and the week if they fit, or else the year."""
        if not self.step_microseconds:
            return ()
        day, week, year = (round(period / self.step_microseconds, 2) for period in (DAY, 7 * DAY, YEAR))
        seasons = tuple(int(steps) for steps in (day, week) if steps % 1 == 0 and 1 < steps <= MAX_AUTO_SEASON)
        if not seasons and 1.5 < year < 60:
            return (round(year),)
        return seasons

    def __str__(self) -> str:
        if self.unit == "number":
            return f"{self.size:g}"
        name: str = self.unit
        count = self.size
        if self.unit == "time":
            units = {"day": DAY, "hour": HOUR, "minute": 60 * SECOND, "second": SECOND}
            name = next((name for name, length in units.items() if self.size % length == 0), "second")
            count /= units[name]
        return f"1 {name}" if count == 1 else f"{count:g} {name}s"


def _to_dates(times: FloatArray) -> NDArray[np.datetime64]:
    return (times // DAY).astype(np.int64).astype("M8[D]")


def _count_units(unit: str, times: FloatArray) -> FloatArray:
    if unit == "weekday":
        return np.busday_count("1970-01-01", _to_dates(times)).astype(float)
    return _to_dates(times).astype("M8[M]").astype(float) if unit == "month" else times


def _find_mode(values: FloatArray) -> tuple[float, float]:
    """Return the most common value, and its fraction of `values`."""
    distinct, counts = np.unique(values, return_counts=True)
    return float(distinct[counts.argmax()]), float(counts.max() / len(values))


def _infer_fractional_frequency(
    times: FloatArray, gaps: FloatArray, size: float, previous: Frequency | None
) -> Frequency | None:
    """Infer the step of rounded times such as 1949.083, or a spreadsheet's fractional days. Return None for others.

    Their gaps have two lengths, and a grid with the more common one would drift from the rows.
    """
    single_gaps = gaps[np.abs(gaps / size - 1) < 0.2].round(9)
    lengths = np.unique(single_gaps)
    if previous and previous.unit == "number" and len(lengths) <= 2:  # a few rows may show only one of the two
        resolution = float(np.ptp(lengths).round(9))
        if not resolution and previous.size != size:
            resolution = size / max(20, 4 * len(gaps))
        if resolution and round(abs(previous.size - size), 9) <= resolution:
            return previous
    if len(lengths) != 2:
        return None
    size = float(single_gaps.mean())
    uncertainty = 2 * np.ptp(lengths) * (1 + len(gaps) - len(single_gaps)) / len(single_gaps)
    fraction = 1 / max(1, round(1 / size))
    size = fraction if abs(fraction - size) <= uncertainty else size
    phase = float(np.angle(np.exp(2j * np.pi * times / size).mean()) / (2 * np.pi) * size)
    return Frequency("number", size, 0.0 if abs(phase) <= np.ptp(lengths) / 2 else phase)


def infer_frequency(times: FloatArray, gaps: FloatArray, is_calendar: bool, previous: Frequency | None) -> Frequency:
    """Infer the grid of `times`. `gaps` are the differences between consecutive times of each series.

    With fewer than four gaps, the step of `previous` is kept.
    """
    unit: Literal["number", "time", "weekday", "month"] = "time" if is_calendar else "number"
    size, mode_share = _find_mode(gaps.round(9)) if len(gaps) else (1.0, 1.0)
    if not is_calendar and size % 1 and (rounded := _infer_fractional_frequency(times, gaps, size, previous)):
        return rounded
    if mode_share < MIN_MODE_FRACTION:  # such as a data logger's times
        size = float(np.median(gaps))
        common_size = COMMON_STEP_SECONDS[np.abs(np.log(COMMON_STEP_SECONDS * SECOND / size)).argmin()] * SECOND
        size = float(common_size) if is_calendar and abs(common_size / size - 1) < 0.1 else float(f"{size:.3g}")
    if is_calendar and size >= 28 * DAY and (gaps % (7 * DAY)).any():
        unit = "month"
        size = round(size / MONTH)
    elif is_calendar and size == DAY and np.is_busday(_to_dates(times)).all():
        skips_weekends = previous.unit == "weekday" if previous else np.ptp(times) > 20 * DAY
        if skips_weekends:
            unit = "weekday"
            size = 1
    if previous and len(gaps) < 4 and is_calendar == (previous.unit != "number"):
        unit = previous.unit
        size = previous.size
    phase, mode_share = _find_mode((_count_units(unit, times) % size).round(9))
    if mode_share < MIN_MODE_FRACTION:
        phase = 0.0
    elif phase > size / 2:
        phase -= size
    if unit != "month":
        return Frequency(unit, size, phase)
    dates = _to_dates(times)
    day, mode_share = _find_mode((dates - dates.astype("M8[M]")).astype(float) + 1)
    is_month_end = mode_share < 0.8 and ((dates + np.timedelta64(4, "D")).astype("M8[M]") > dates.astype("M8[M]")).all()
    return Frequency(unit, size, phase, 31 if is_month_end else int(day))
