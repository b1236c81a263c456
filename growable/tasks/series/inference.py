"""Forecasts past the end of a table, and scores a rolling-origin backtest within one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from growable.data.table_reader import Source, open_table
from growable.errors import Refused
from growable.model.forward import FunctionalModel
from growable.paths import RunPaths
from growable.policy.parser import Document, parse_document, read_policy_text
from growable.tasks.series.frequency import FloatArray
from growable.tasks.series.grid import read_grid
from growable.tasks.series.loader import list_data_files
from growable.tasks.series.model import Forecaster, Forecasts
from growable.tasks.series.schema import SeriesPolicy
from growable.tasks.series.table import SeriesTable

SCORED_METHODS = ("network", "last", "seasonal")


def _read_current_policy(run: RunPaths, stored_policy: str) -> Document[SeriesPolicy]:
    """Parse the run's policy file, or `stored_policy` if that file is missing or invalid."""
    try:
        return parse_document(SeriesPolicy, read_policy_text(run.policy_path), run.policy_path)
    except Refused:
        return parse_document(SeriesPolicy, stored_policy, run.policy_path)


def list_run_files(run: RunPaths, stored_policy: str) -> list[Path]:
    """Return the run's training and validation files."""
    return [path for paths in list_data_files(_read_current_policy(run, stored_policy), run) for path in paths]


def get_default_source(run: RunPaths, stored_policy: str) -> tuple[Callable[[], list[Path]], str]:
    """Return a function that lists the run's training and validation files, and their encoding."""
    encoding = _read_current_policy(run, stored_policy).policy.data.encoding
    return lambda: list_run_files(run, stored_policy), encoding


def read_table(
    forecaster: Forecaster, paths: Sequence[Source], encoding: str, name: str | None = None
) -> tuple[SeriesTable, list[str]]:
    """Return the table in `paths` and the warnings about it. Without the group column, it is a single series."""
    with open_table(paths, encoding, None, name) as raw_table:
        spec = forecaster.column_spec
        if spec.group not in raw_table.header:
            spec = replace(spec, group=None)
        return read_grid(raw_table, spec, None).table, raw_table.warnings


@dataclass(frozen=True)
class ForecastResult:
    table: SeriesTable
    targets: tuple[str, ...]
    forecasts: Forecasts
    warnings: list[str]

    def to_columns(self, as_text: bool) -> dict[str, list[Any]]:
        """Return the output table, with a row for each series and step. With `as_text`, calendar times are strings."""
        forecasts = self.forecasts
        frequency = self.table.frequency
        horizon = forecasts.values.shape[2]
        steps, step_indices = np.unique(forecasts.step[:, None] + np.arange(1, horizon + 1), return_inverse=True)
        times = frequency.format_steps(steps) if as_text else frequency.to_values(steps)
        columns: dict[str, list[Any]] = {"time": [times[index] for index in step_indices.ravel()]}
        if any(self.table.groups):
            columns["group"] = [self.table.groups[index] for index in forecasts.group.repeat(horizon)]
        columns["column"] = [self.targets[index] for index in forecasts.target.repeat(horizon)]
        for index, name in enumerate(("forecast", "low", "high")):
            columns[name] = forecasts.values[:, index].ravel().tolist()
        return columns


def forecast_table(forecaster: Forecaster, network: FunctionalModel, table: SeriesTable, name: str) -> ForecastResult:
    """Forecast each series from its group's last row with a target value. `name` identifies `table` in messages."""
    layout = forecaster.layout
    target_names = ", ".join(layout.targets)
    lacks_future_rows = table.last + layout.horizon >= table.first + table.sizes
    if layout.known_covariates and lacks_future_rows.any():
        index = int(lacks_future_rows.argmax())
        columns = ", ".join(dict.fromkeys(f'"{covariate.column}"' for covariate in layout.known_covariates))
        [required_time] = table.frequency.format_steps(table.last[index : index + 1] + layout.horizon)
        rows = f'the rows of "{table.groups[index]}"' if any(table.groups) else "the rows"
        raise Refused(
            f"{name}: the run needs the future values of {columns}, but {rows} end before the horizon does. "
            f"Add rows with those values up to {required_time}, and leave {target_names} empty in them."
        )
    blocks = [block[:5] for block in forecaster.forecast_range(network, table, table.last, table.last)]
    group, target, step, values, actual = map(np.concatenate, zip(*blocks))
    if not len(step):
        raise Refused(f"{name}: {target_names} has no values to forecast from.")
    warnings = []
    if omitted_count := len(table.groups) * len(layout.targets) - len(step):
        warnings.append(
            f"{omitted_count:,} series have no value in their last {layout.lookback:,} steps, and are left out"
        )
    return ForecastResult(table, layout.targets, Forecasts(group, target, step, values, actual, {}), warnings)


def score_table(
    forecaster: Forecaster,
    network: FunctionalModel,
    table: SeriesTable,
    last: int | None,
    name: str,
    since: int | None = None,
) -> dict[str, Any]:
    """Score each forecast whose horizon lies within the `last` steps of its series, and not before the step `since`."""
    layout = forecaster.layout
    first_origins = table.first if last is None else np.maximum(table.first, table.last - last)
    if since is not None:
        first_origins = np.maximum(first_origins, since - 1)
    # For each target: the value count, the covered count, and each method's squared and absolute error.
    totals = np.zeros((len(layout.targets), 2 + 2 * len(SCORED_METHODS)))
    origin_cells = []
    for forecasts in forecaster.forecast_range(network, table, first_origins, table.last - layout.horizon):
        actual = forecasts.actual
        is_observed = ~np.isnan(actual)
        statistics = [is_observed, (forecasts.values[:, 1] <= actual) & (actual <= forecasts.values[:, 2])]
        predictions = {"network": forecasts.values[:, 0], **forecasts.baselines}
        for method in SCORED_METHODS:
            error = actual - predictions[method]
            statistics += [error**2, np.abs(error)]
        np.add.at(totals, forecasts.target, np.stack([np.nansum(statistic, 1) for statistic in statistics], 1))
        is_scored = is_observed.any(1)
        groups = forecasts.group[is_scored]
        origin_cells.append(np.unique(forecasts.step[is_scored] - table.first[groups] + table.bounds[groups]))
    if not totals[:, 0].any():
        if last:
            scope = f"its last {last:,} rows"
        elif since is not None:
            scope = "the validation rows"
        else:
            scope = "it"
        raise Refused(f"{name}: no forecast of {layout.horizon} steps fits in {scope}, with a value before it.")
    forecast_count = len(np.unique(np.concatenate(origin_cells)))
    columns = {target: _compute_metrics(row) for target, row in zip(layout.targets, totals) if row[0]}
    return {**_compute_metrics(totals.sum(0)), "forecasts": forecast_count, "columns": columns}


def _compute_metrics(totals: FloatArray) -> dict[str, Any]:
    coverage, *errors = (totals[1:] / totals[0]).tolist()
    metrics = {method: {"mse": mse, "mae": mae} for method, mse, mae in zip(SCORED_METHODS, errors[::2], errors[1::2])}
    return {**metrics.pop("network"), "coverage": coverage, "values": int(totals[0]), "baselines": metrics}
