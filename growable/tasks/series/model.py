"""The state that a network needs besides its weights to forecast, and how it is derived from a table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from growable import limits
from growable.errors import Refused
from growable.model.forward import FunctionalModel
from growable.tasks.series.baseline import NAIVE_BASELINE_INDICES, FutureValues, compute_future_values, fit_baseline
from growable.tasks.series.features import (
    BaselineModel,
    Features,
    compute_features,
    decode_forecasts,
    get_future_values,
    pack_targets,
)
from growable.tasks.series.frequency import MAX_AUTO_SEASON, FloatArray, IndexArray
from growable.tasks.series.grid import ColumnSpec
from growable.tasks.series.head import ForecastHead, compute_outputs
from growable.tasks.series.layout import (
    BASELINE_NAMES,
    Covariate,
    FeatureLayout,
    FeatureName,
    select_calendar_harmonics,
)
from growable.tasks.series.schema import SeriesPolicy
from growable.tasks.series.table import SeriesTable
from growable.tasks.series.windows import TimeRange, Windows, create_covering_windows
from growable.training.task import Batch

DEFAULT_CONTEXT = 16
MAX_STRIDE = 24
MAX_PATCH = 96


class Forecasts(NamedTuple):
    """One row for each series and forecast origin, in the series' units."""

    group: IndexArray
    target: IndexArray
    step: IndexArray  # the origin: the last step that was read
    values: FloatArray  # (rows, [forecast, low, high], horizon)
    actual: FloatArray  # (rows, horizon)
    baselines: Mapping[str, FloatArray]  # the naive forecasts, each shaped like `actual`


@dataclass(frozen=True, eq=False)
class Forecaster(ForecastHead):
    layout: FeatureLayout
    baseline: BaselineModel
    column_spec: ColumnSpec
    nonnegative_targets: frozenset[str]  # the targets that had no negative value in the training rows

    @cached_property
    def lower_bounds(self) -> Tensor:
        bounds = [0 if target in self.nonnegative_targets else -np.inf for target in self.layout.targets]
        return torch.tensor(bounds).double()

    def prepare_batch(self, time_range: TimeRange, windows: Windows) -> tuple[Batch, Features, FutureValues]:
        data = windows.read_values(time_range.table, self.layout, time_range.stop)
        features = compute_features(data, self.layout, self.baseline)
        future = compute_future_values(time_range, self.layout, windows, data, features.history)
        residual = (future.values - features.baseline) / self.baseline.loss_unit
        targets = pack_targets(features, self.baseline, residual, future.weight)
        return Batch(features.inputs.contiguous(), targets, future.weight.any(2).T), features, future

    def compute_naive_losses(self, features: Features, future: FutureValues) -> dict[str, float]:
        """Return each naive forecast's summed loss, comparable with the network's."""
        errors = {name: (naive - future.values).abs() for name, naive in _get_naive_forecasts(features).items()}
        return {name: float((error * future.weight).sum()) / self.baseline.loss_unit for name, error in errors.items()}

    def forecast_range(
        self, network: FunctionalModel, table: SeriesTable, first_origins: IndexArray, last_origins: IndexArray
    ) -> Iterator[Forecasts]:
        """Yield, in blocks, the forecasts at each group's origins from `first_origins` to `last_origins`."""
        targets = np.arange(len(self.layout.targets))
        windows = create_covering_windows(self.layout, first_origins, last_origins, targets)
        for block in windows.split_into_blocks(self.layout):
            yield self.forecast_windows(network, table, block)

    @torch.no_grad()
    def forecast_windows(self, network: FunctionalModel, table: SeriesTable, windows: Windows) -> Forecasts:
        """Forecast at the origins of `windows`, except those without an observed value in their lookback."""
        layout = self.layout
        data = windows.read_values(table, layout)
        features = compute_features(data, layout, self.baseline)
        is_origin = windows.get_origin_mask(layout) & (features.history.observation_count > 0)
        outputs = compute_outputs(network, features.inputs)
        values = decode_forecasts(outputs, features, self.baseline, self.lower_bounds[data.target])
        window_indices = is_origin.nonzero()[:, 0].numpy()
        return Forecasts(
            group=windows.group[window_indices],
            target=windows.target[window_indices],
            step=windows.get_steps(layout)[is_origin.numpy()],
            values=values[is_origin].numpy(),
            actual=get_future_values(data, layout)[is_origin].numpy(),
            baselines={
                name: naive.expand_as(features.baseline)[is_origin].numpy()
                for name, naive in features.history.naive_forecasts.items()
            },
        )


def _get_naive_forecasts(features: Features) -> dict[str, Tensor]:
    """Return the naive forecasts, normalized."""
    return {
        "last": features.history.summary[..., NAIVE_BASELINE_INDICES["last"] - len(BASELINE_NAMES), None],
        "seasonal": features.history.baselines[NAIVE_BASELINE_INDICES["seasonal"]],
    }


def create_forecaster(
    policy: SeriesPolicy, spec: ColumnSpec, table: SeriesTable, stop: int, previous: Forecaster | None, refit: bool
) -> Forecaster:
    """Derive a forecaster from the steps of `table` before `stop`.

    Whatever the network has learned to rely on is taken from `previous`. With `refit`, the seasons and the baseline
    model are fitted again.
    """
    layout = _create_layout(policy, spec, table, stop, previous.layout if previous else None, refit)
    if layout.horizon * len(layout.term_names) > limits.MAX_KNOWN_VALUES:
        raise Refused(
            "the horizon times the number of numeric columns and categories in `known` is over "
            f"{limits.MAX_KNOWN_VALUES // 2:,}, the limit."
        )
    baseline = _extend_baseline(previous.baseline if previous and not refit else None, table, stop, layout)

    def is_nonnegative(target: str) -> bool:
        if previous and target in previous.layout.targets:
            return target in previous.nonnegative_targets
        return bool((table.sample_column(target, stop) >= 0).all())

    nonnegative_targets = frozenset(filter(is_nonnegative, layout.targets))
    return Forecaster(layout, baseline, replace(spec, targets=layout.targets), nonnegative_targets)


def _create_layout(
    policy: SeriesPolicy, spec: ColumnSpec, table: SeriesTable, stop: int, previous: FeatureLayout | None, refit: bool
) -> FeatureLayout:
    data = policy.data
    max_length = int(table.get_lengths(stop).max())
    previous_targets = previous.targets if previous else ()
    # Existing targets keep their order, and new ones follow.
    targets = tuple(sorted(spec.targets, key=lambda target: (*previous_targets, target).index(target)))
    seasons = previous.seasons if previous and not refit else _choose_seasons(table, stop, targets, data.season)
    horizon = data.horizon
    if isinstance(horizon, str):
        horizon = min(48, max(4, seasons[0])) if seasons[0] > 1 else 10
    harmonics = select_calendar_harmonics(table.frequency, max_length)
    if previous:
        stride = previous.stride
        patch = previous.patch
        lags = previous.lags
        harmonics = tuple(dict.fromkeys([*previous.waves, *harmonics]))
    else:
        stride = max(1, min(horizon, MAX_STRIDE, max_length // (4 * DEFAULT_CONTEXT)))
        patch = min(MAX_PATCH, max(16, 4 * horizon, 2 * seasons[0]))
        lags = min(48, max(8, 2 * horizon))
    existing = {covariate.name: covariate for covariate in previous.channels} if previous else {}
    covariates = tuple(
        existing.get(covariate.name, covariate)._replace(is_known=covariate.is_known)
        for column in spec.others
        for covariate in _create_covariates(table, stop, column, column in data.known, existing)
    )
    window = policy.training.window
    context = DEFAULT_CONTEXT if isinstance(window, str) else max(1, window // 2)
    return FeatureLayout(targets, covariates, horizon, seasons, stride, patch, lags, context, harmonics)


def _extend_baseline(
    previous: BaselineModel | None, table: SeriesTable, stop: int, layout: FeatureLayout
) -> BaselineModel:
    """Return a baseline model for `layout.horizon`. The lead times that `previous` covers keep its coefficients."""
    horizon = layout.horizon
    if previous is not None and len(previous.error_scales) >= horizon:
        return previous._replace(weights=previous.weights[:horizon], error_scales=previous.error_scales[:horizon])
    fitted = fit_baseline(TimeRange(table, int(table.first.min()), stop, layout.targets, horizon), layout)
    if fitted is None:
        raise Refused(f"{', '.join(layout.targets)} has too few consecutive values to learn from.")
    if previous is None:
        return fitted
    previous_horizon = len(previous.error_scales)
    return previous._replace(
        weights=torch.cat([previous.weights, fitted.weights[previous_horizon:]]),
        error_scales=torch.cat([previous.error_scales, fitted.error_scales[previous_horizon:]]),
    )


def _create_covariates(
    table: SeriesTable, stop: int, column: str, is_known: bool, existing: Mapping[FeatureName, Covariate]
) -> list[Covariate]:
    if column in table.categories:
        return [Covariate(column, is_known, word=index) for index in range(len(table.categories[column]))]
    names = [Covariate(column, is_known).name]
    if is_known:
        names.append(Covariate(column, is_known, is_size=True).name)
    if all(name in existing for name in names):  # an append then needs no pass over the column
        return [existing[name]._replace(is_known=is_known) for name in names]
    values = table.sample_column(column, stop)
    if len(values) < 8:  # a new column, which is empty in the training rows
        values = table.find_first_values(column, 200)
    linear = Covariate(column, is_known, float(values.mean()), float(values.std()) or 1.0)
    # The absolute value allows a V-shaped effect, such as that of temperature on electric load.
    return [linear, linear._replace(is_size=True)] if is_known and len(np.unique(values)) > 2 else [linear]


def _choose_seasons(table: SeriesTable, stop: int, targets: tuple[str, ...], setting: int | str) -> tuple[int, ...]:
    calendar_seasons = table.frequency.seasons
    if isinstance(setting, int):
        return (setting, *(season for season in calendar_seasons[1:] if season > setting and season % setting == 0))
    return calendar_seasons or (_detect_season(table, stop, targets),)


def _detect_season(table: SeriesTable, stop: int, targets: tuple[str, ...]) -> int:
    """Return the shortest lag whose differences are clearly smaller than those of shorter lags, or else 1."""
    lengths = table.get_lengths(stop)
    groups = np.argsort(-lengths, kind="stable")[:8]
    step_count = min(int(lengths.max()), 16 * MAX_AUTO_SEASON)
    columns = np.tile(table.get_column_indices(targets[:8]), (len(groups), 1))
    starts = (table.first + lengths)[groups] - step_count
    series = torch.from_numpy(table.gather_windows(columns, groups, starts, step_count)).flatten(0, 1)
    lags = range(1, min(MAX_AUTO_SEASON, step_count // 3) + 2)
    if len(lags) < 3:
        return 1
    changes = (series[:, lag:] - series[:, :-lag] for lag in lags)
    deviations = torch.stack([(change - change.nanmean(1, keepdim=True)).abs().nanmean(1) for change in changes])
    variogram = (deviations / deviations.nanmean(0)).nanmean(1).nan_to_num(1)
    drops = 1 - variogram / variogram.cummax(0).values
    if drops.max() < 0.15 + 3 / step_count**0.5:
        return 1
    index = int((drops > 0.9 * drops.max()).nonzero()[0])
    return index + 1 + int(variogram[index : index + index // 4 + 1].argmin())
