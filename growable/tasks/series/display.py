"""Forecasts and scores for display: in a terminal, as a delimited table, and as plot data for the report."""

import csv
import io
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from growable.formatting import format_table
from growable.model.forward import FunctionalModel
from growable.tasks.series.frequency import FloatArray
from growable.tasks.series.inference import ForecastResult
from growable.tasks.series.model import Forecaster
from growable.tasks.series.windows import TimeRange, Windows

PLOT_WIDTH = 66
PLOT_HEIGHT = 9
MAX_DISPLAYED_SERIES = 4
MAX_DISPLAYED_ROWS = 48
MAX_DISPLAYED_COLUMNS = 40
MAX_PANELS = 6
MAX_PANEL_STEPS = 400
SPARKLINE_WIDTH = 48
SPARKLINE_BARS = "▁▂▃▄▅▆▇█"


def _escape_formula(cell: object) -> object:
    """Prefix a quote to a cell that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"[+-]?[\d.]+", cell):
        return f"'{cell}"
    return cell


def format_delimited(columns: Mapping[str, list[Any]], delimiter: str) -> str:
    output = io.StringIO()
    rows = zip(*([_escape_formula(cell) for cell in column] for column in columns.values()))
    csv.writer(output, delimiter=delimiter, lineterminator="\n").writerows([list(columns), *rows])
    return output.getvalue()


def _choose_number_format(values: FloatArray) -> str:
    """Return a format specification with enough decimals to show the differences between `values`."""
    value_range = float(np.nanmax(values) - np.nanmin(values)) or abs(float(np.nanmax(values))) or 1.0
    if not 1e-9 < value_range < 1e15:
        return ".4g"
    return f".{max(0, 2 - int(np.floor(np.log10(value_range))))}f"


def _format_title(group_name: str, target_name: str) -> str:
    return f"{group_name}, {target_name}" if group_name else target_name


def format_forecast(result: ForecastResult) -> str:
    series_count = len(result.forecasts.step)
    sections = [_format_series(result, index) for index in range(min(series_count, MAX_DISPLAYED_SERIES))]
    footer = "low and high bound the 80% prediction interval."
    if series_count > MAX_DISPLAYED_SERIES:
        footer += f" `-o FILE` also writes the other {series_count - MAX_DISPLAYED_SERIES:,} series."
    return "\n\n".join([*sections, footer])


def _format_series(result: ForecastResult, index: int) -> str:
    table = result.table
    forecasts = result.forecasts
    values = forecasts.values[index]
    horizon = values.shape[1]
    group = forecasts.group[index]
    origin = forecasts.step[index]
    target_name = result.targets[forecasts.target[index]]
    columns = table.get_column_indices([target_name])[None]
    history = table.gather_windows(columns, group[None], origin[None] + 1 - 2 * horizon, 2 * horizon)[0, 0]
    times = table.frequency.format_steps(origin + 1 + np.arange(horizon))
    number_format = _choose_number_format(values)
    rows = [[time, *(format(value, number_format) for value in row)] for time, row in zip(times, values.T)]
    if horizon > MAX_DISPLAYED_ROWS:
        rows[MAX_DISPLAYED_ROWS // 2 : -3] = [["…", "", "", ""]]
    title = _format_title(table.groups[group], target_name)
    return f"{title}\n{format_table(['time', 'forecast', 'low', 'high'], rows)}\n\n{_draw_plot(history, values)}"


def _draw_plot(history: FloatArray, forecast: FloatArray) -> str:
    """Plot `history`, followed by `forecast`, which is ([forecast, low, high], horizon)."""
    all_values = np.append(history, forecast)
    minimum = np.nanmin(all_values)
    maximum = np.nanmax(all_values)
    step_count = len(history) + forecast.shape[1]
    width = min(PLOT_WIDTH, 2 * step_count)
    canvas = np.full((PLOT_HEIGHT, width), " ")

    def to_row(value: float) -> int:
        return round((maximum - value) / ((maximum - minimum) or 1) * (PLOT_HEIGHT - 1))

    for column, step in enumerate(np.arange(width) * step_count // width):
        if step >= len(history):
            median, low, high = forecast[:, step - len(history)]
            canvas[to_row(high) : to_row(low) + 1, column] = "░"
            canvas[to_row(median), column] = "●"
        elif not np.isnan(history[step]):
            canvas[to_row(history[step]), column] = "·"
    number_format = _choose_number_format(all_values)
    labels = [format(maximum, number_format), *[""] * (PLOT_HEIGHT - 2), format(minimum, number_format)]
    label_width = max(map(len, labels))
    return "\n".join(f"{label:>{label_width}} ┤{''.join(line)}".rstrip() for label, line in zip(labels, canvas))


def format_scores(scores: Mapping[str, Any]) -> str:
    named_scores = list(scores["columns"].items())[:MAX_DISPLAYED_COLUMNS]
    if len(named_scores) > 1:
        named_scores.append(("all", scores))
    rows = []
    for name, metrics in named_scores:
        methods = [metrics, *metrics["baselines"].values()]
        errors = [f"{method[key]:.5g}" for key in ("mae", "mse") for method in methods]
        rows.append([name, *errors, f"{metrics['coverage']:.0%}"])
    header = ["column", "mae", "last value", "seasonal", "mse", "last value", "seasonal", "coverage"]
    lines = [f"{scores['forecasts']:,} forecasts, in the table's own units.", format_table(header, rows)]
    if scores["mae"] >= min(baseline["mae"] for baseline in scores["baselines"].values()):
        lines.append("On these rows the run is no better than a naive baseline.")
    return "\n".join(lines)


def _forecast_consecutively(
    forecaster: Forecaster, network: FunctionalModel, time_range: TimeRange, series_index: int, step_count: int
) -> tuple[str, int, FloatArray]:
    """Cover a series' last `step_count` steps with non-overlapping forecasts.

    Return its title, the first step, and (steps, [actual, forecast, low, high]).
    """
    layout = forecaster.layout
    table = time_range.table
    group, target = divmod(series_index, len(layout.targets))
    last = int(table.last[group])
    start = max(time_range.start, int(table.first[group]) + 1, last + 1 - max(layout.horizon, step_count))
    origins = np.arange(start - 1, last, layout.horizon)
    windows = Windows.for_origins(layout, np.full_like(origins, group), np.full_like(origins, target), origins)
    forecasts = forecaster.forecast_windows(network, table, windows)
    curves = np.full((len(origins), layout.horizon, 4), np.nan)
    actual_and_forecast = np.concatenate([forecasts.actual[:, None], forecasts.values], 1)
    curves[origins.searchsorted(forecasts.step)] = actual_and_forecast.transpose(0, 2, 1)
    title = _format_title(table.groups[group], layout.targets[target])
    return title, start, curves.reshape(-1, 4)[: last + 1 - start]


def create_panels(forecaster: Forecaster, network: FunctionalModel, time_range: TimeRange) -> list[dict[str, Any]]:
    """Return the report's plot data for the first `MAX_PANELS` series."""
    panels = []
    series_count = len(time_range.table.groups) * len(forecaster.layout.targets)
    for series_index in range(min(MAX_PANELS, series_count)):
        title, start, curves = _forecast_consecutively(forecaster, network, time_range, series_index, MAX_PANEL_STEPS)
        lines = [[None if np.isnan(value) else float(f"{value:.7g}") for value in curve] for curve in curves.T]
        times = time_range.table.frequency.format_steps(start + np.arange(len(curves)))
        panels.append({"title": title, "times": times, **dict(zip(("actual", "forecast", "low", "high"), lines))})
    return panels


def format_sparklines(forecaster: Forecaster, network: FunctionalModel, time_range: TimeRange) -> str:
    title, _, curves = _forecast_consecutively(forecaster, network, time_range, 0, SPARKLINE_WIDTH)
    curves = curves[:: math.ceil(len(curves) / SPARKLINE_WIDTH), :2]
    observed = curves[~np.isnan(curves)]
    value_range = np.ptp(observed) if observed.size else 0
    heights = (curves - observed.min(initial=np.inf)) / (value_range or 1) * (len(SPARKLINE_BARS) - 1)
    actual, forecast = (
        "".join(" " if np.isnan(height) else SPARKLINE_BARS[round(height)] for height in line) for line in heights.T
    )
    return f"{title}\nactual    {actual}\nforecast  {forecast}"
