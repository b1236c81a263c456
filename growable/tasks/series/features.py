"""Causal features and baseline forecasts from a table's windows, and forecasts from outputs. Uses ONNX ops only.

A step is one row of the table's grid. A timestep is one input of the network, `FeatureLayout.stride` steps after the
previous one, and its origin is the latest step that it reads. A normalized value is `(value - level) / scale`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from growable.tasks.series.head import compute_corrections, to_interval_width
from growable.tasks.series.layout import SEASONAL_CYCLE_COUNTS, Covariate, FeatureLayout

VALUE_CLIP = 30.0  # bounds normalized values
INPUT_CLIP = 6.0  # bounds the network's inputs and the readout terms
MIN_OBSERVATIONS = 3  # needed to estimate a scale


class HistoryFeatures(NamedTuple):
    """What is known of a series at each timestep. `patch`, `summary` and `baselines` are normalized."""

    level: Tensor  # (windows, timesteps), as are the next three
    scale: Tensor
    volatility: Tensor  # the typical change relative to `scale`; forecast errors are proportional to it
    observation_count: Tensor  # within the lookback
    patch: Tensor  # (windows, timesteps, lags)
    regime: Tensor  # (windows, timesteps, REGIME_FEATURE_NAMES)
    summary: Tensor  # (windows, timesteps, SUMMARY_FEATURE_NAMES)
    baselines: list[Tensor]  # for each of BASELINE_NAMES, (windows, timesteps, horizon)
    naive_forecasts: dict[str, Tensor]  # last-value and seasonal-naive, in the series' units

    def combine_baselines(self, weights: Tensor) -> Tensor:
        """Apply `BaselineModel.weights`, and return (windows, timesteps, horizon)."""
        total = self.summary @ weights[:, len(self.baselines) :].T
        for index, baseline in enumerate(self.baselines):
            total = total + baseline * weights[:, index]
        return total


class BaselineModel(NamedTuple):
    """A linear model over the history features. The network learns its residuals."""

    weights: Tensor  # (horizon, BASELINE_NAMES + SUMMARY_FEATURE_NAMES)
    error_scales: Tensor  # (horizon,): the 80% quantile of its normalized absolute error divided by the volatility
    loss_unit: float  # the normalized error that counts as a loss of 1


class WindowData(NamedTuple):
    """Windows of a table, with NaN where a value is missing. Each ends one horizon after its last origin."""

    values: Tensor  # (windows, steps) of the target series
    covariates: Tensor  # (windows, covariate columns, steps); a category is its index
    calendar: Tensor  # (windows, timesteps, calendar features)
    target: Tensor  # (windows,): indices into `FeatureLayout.targets`


class Features(NamedTuple):
    history: HistoryFeatures
    inputs: Tensor  # (timesteps, windows, `FeatureLayout.input_names`)
    baseline: Tensor  # (windows, timesteps, horizon), normalized
    terms: list[Tensor]  # for each of `FeatureLayout.term_names`, shaped like `baseline`


def select_steps(values: Tensor, indices: Tensor) -> Tensor:
    """Index (windows, steps) by (timesteps, n), and return (windows, timesteps, n)."""
    return values.index_select(1, indices.flatten()).unflatten(1, indices.shape)


def get_origin_indices(layout: FeatureLayout, timestep_count: int) -> Tensor:
    """Return (timesteps, 1): each origin's index in a window that starts with the first timestep's lookback."""
    return layout.lookback - 1 + layout.stride * torch.arange(timestep_count)[:, None]


def forward_fill(values: Tensor) -> Tensor:
    """Replace each NaN by the last observed value before it, or by the first observed value if there is none."""
    is_observed = ~values.isnan()
    counts = is_observed.long().cumsum(1)
    packed = F.pad(torch.zeros_like(values), (1, 0))
    packed = packed.scatter(1, counts * is_observed, torch.where(is_observed, values, 0))
    return packed.gather(1, counts.clamp_min(1))


def _shift_by_lag(values: Tensor, lag: int) -> Tensor:
    return torch.cat([values[:, :lag], values[:, :-lag]], 1)


def _sum_before(cumulative_sums: Tensor, origins: Tensor, size: int) -> Tensor:
    """Return (windows, timesteps, 1): the sum over the `size` steps that end at each origin."""
    return select_steps(cumulative_sums, origins) - select_steps(cumulative_sums, origins - size)


def compute_history_features(
    values: Tensor, layout: FeatureLayout, timestep_count: int, fixed_scale: float | None = None
) -> HistoryFeatures:
    """Compute the features of `values`, which is (windows, steps) in float64 with NaN where missing.

    Without `fixed_scale`, the scale is estimated at each timestep from the deviations before it.
    """
    origins = get_origin_indices(layout, timestep_count)
    season = layout.season
    observed_mask = (~values.isnan()).to(values)
    filled = forward_fill(values)
    cumulative_counts = observed_mask.cumsum(1)
    cumulative_values = (filled * observed_mask).cumsum(1)
    recent_size = max(season, 4)
    long_term_size = max(2 * layout.level_window, 4 * layout.seasons[-1])
    short_term_size = max(season, layout.level_window // 4)

    def compute_rolling_mean(size: int) -> Tensor:
        """Return (windows, steps): the mean of the last `size` steps, or the filled value if none is observed."""
        total, count = (
            sums - F.pad(sums[:, :-size], (min(size, sums.shape[1]), 0))
            for sums in (cumulative_values, cumulative_counts)
        )
        return torch.where(count > 0, total / count.clamp_min(1), filled)

    def compute_mean_at_origins(sums: Tensor, size: int) -> Tensor:
        return _sum_before(sums, origins, size) / _sum_before(cumulative_counts, origins, size).clamp_min(1)

    def compute_mean_magnitudes(differences: Tensor) -> tuple[Tensor, Tensor]:
        """Return the long-term and the short-term mean of the absolute `differences`, at each origin."""
        sums = (differences.abs() * observed_mask).cumsum(1)
        return compute_mean_at_origins(sums, long_term_size), compute_mean_at_origins(sums, short_term_size)

    levels = compute_rolling_mean(layout.level_window)
    recent_means = compute_rolling_mean(recent_size)
    level = select_steps(levels, origins)
    long_term_deviation, short_term_deviation = compute_mean_magnitudes(filled - levels)
    step_change, seasonal_change = (
        torch.add(*compute_mean_magnitudes(filled - _shift_by_lag(filled, lag))) / 2 for lag in (1, season)
    )
    observation_count = _sum_before(cumulative_counts, origins, layout.lookback - 1)
    scale = torch.full_like(long_term_deviation, fixed_scale or 0.0)
    if fixed_scale is None:  # a small sample underestimates the deviation, and a single value has none
        min_scale = level.abs() * torch.where(observation_count < MIN_OBSERVATIONS, 0.1, 1e-7) + 1e-30
        deviation = 0.75 * long_term_deviation + 0.25 * short_term_deviation
        scale = deviation * (1 + 3 / observation_count.clamp_min(1)) + min_scale
    typical_change = (step_change * seasonal_change).sqrt() + 0.1 * step_change
    volatility = torch.where(observation_count < MIN_OBSERVATIONS, 1.0, typical_change / scale + 1e-3)

    def apply_scale(differences: Tensor) -> Tensor:
        return (differences / scale).float().clamp(-VALUE_CLIP, VALUE_CLIP)

    def compute_seasonal_profile(period: int, cycle_count: int, trend: Tensor) -> Tensor:
        """Return (windows, timesteps, 1 + horizon): the mean offset from `trend` at the phase of each step."""
        start = layout.lookback - period
        size = period + (timestep_count - 1) * layout.stride
        total, count = (
            sum(series[:, start - cycle * period :][:, :size] for cycle in range(cycle_count)) + torch.zeros(())
            for series in ((filled - trend) * observed_mask, observed_mask)
        )
        same_phase = origins - start - -torch.arange(layout.horizon + 1) % period
        return apply_scale(select_steps(total / count.clamp_min(1), same_phase))

    short_profile = compute_seasonal_profile(season, SEASONAL_CYCLE_COUNTS[0], recent_means)
    if len(layout.seasons) > 1:
        long_season = layout.seasons[1]
        long_trend = compute_rolling_mean(long_season)
        long_profile = compute_seasonal_profile(long_season, SEASONAL_CYCLE_COUNTS[1], long_trend)
    else:
        long_profile = 0 * short_profile

    last_value = select_steps(filled, origins)
    previous_cycle = origins - -torch.arange(1, layout.horizon + 1) % season
    seasonal_naive = torch.where(
        select_steps(cumulative_counts > 0, previous_cycle), select_steps(filled, previous_cycle), last_value
    )
    differences = [
        last_value - level,
        select_steps(recent_means, origins) - level,
        select_steps(recent_means, origins) - select_steps(recent_means, origins - recent_size),
        select_steps(filled, origins - season) - level,
    ]
    summary = [
        apply_scale(torch.cat(differences, 2)),
        short_profile[..., :1],
        long_profile[..., :1],
        apply_scale(compute_mean_at_origins(cumulative_values, layout.lookback - 1) - level) * (observation_count > 0),
        torch.ones_like(short_profile[..., :1]),
    ]
    regime = [
        1 - _sum_before(cumulative_counts, origins, layout.stride) / layout.stride,
        (short_term_deviation - long_term_deviation) / scale,
        volatility,
        level / (level.abs() + 2 * scale),
    ]
    return HistoryFeatures(
        level=level[..., 0],
        scale=scale[..., 0],
        volatility=volatility[..., 0].float(),
        observation_count=observation_count[..., 0],
        patch=apply_scale(select_steps(filled, origins + torch.arange(1 - layout.patch, 1)) - level),
        regime=torch.cat(regime, 2).float(),
        summary=torch.cat(summary, 2),
        baselines=[apply_scale(seasonal_naive - level), short_profile[..., 1:], long_profile[..., 1:]],
        naive_forecasts={"last": last_value, "seasonal": seasonal_naive},
    )


def list_covariate_columns(layout: FeatureLayout) -> list[str]:
    return list(dict.fromkeys(covariate.column for covariate in layout.channels))


def _encode_covariate(column: Tensor, covariate: Covariate) -> Tensor:
    if covariate.word is None:
        encoded = (column - covariate.mean) / covariate.spread
    else:
        encoded = (column == covariate.word).double()
    if covariate.is_size:
        encoded = encoded.abs()
    return encoded.clamp(-1e3, 1e3) + 0 * column  # NaN where `column` is NaN


def compute_features(data: WindowData, layout: FeatureLayout, baseline_model: BaselineModel) -> Features:
    timestep_count = data.calendar.shape[1]
    leads = torch.arange(1, layout.horizon + 1)
    origins = get_origin_indices(layout, timestep_count)
    history = compute_history_features(data.values[:, : -layout.horizon], layout, timestep_count)
    baseline = history.combine_baselines(baseline_model.weights)
    inputs = [history.patch, history.summary[..., 1:-1], history.regime]
    residual_terms = []
    value_terms = []
    columns = list_covariate_columns(layout)
    for covariate in layout.channels:
        encoded = _encode_covariate(data.covariates[:, columns.index(covariate.column)], covariate)
        is_observed = ~encoded.isnan()
        filled = forward_fill(encoded)
        count = _sum_before(is_observed.to(encoded).cumsum(1), origins, layout.level_window)
        total = _sum_before(torch.where(is_observed, encoded, 0).cumsum(1), origins, layout.level_window)
        level = total / count.clamp_min(1)
        lags = torch.arange(1 - layout.get_lag_count(covariate), 1)
        lagged = (select_steps(filled, origins + lags) - level) * (count > 0)
        inputs.append(torch.cat([lagged, level, 1 - select_steps(is_observed, origins).to(encoded)], 2).float())
        if covariate.is_known:
            # The baseline is linear, so its residual on a covariate's effect is the effect of its residual on the
            # covariate.
            covariate_history = compute_history_features(encoded[:, : -layout.horizon], layout, timestep_count, 1.0)
            future = (select_steps(filled, origins + leads) - level).float()
            is_available = select_steps(is_observed, origins + leads) & (count > 0)
            residual = future - covariate_history.combine_baselines(baseline_model.weights)
            residual_terms.append((residual * is_available).clamp(-INPUT_CLIP, INPUT_CLIP))
            value_terms.append((future * is_available).clamp(-INPUT_CLIP, INPUT_CLIP))
    target_one_hot = (data.target[:, None, None] == torch.arange(len(layout.identified_targets))).float()
    inputs += [data.calendar.float(), target_one_hot.expand(-1, timestep_count, -1)]
    network_inputs = torch.cat(inputs, 2).clamp(-INPUT_CLIP, INPUT_CLIP).transpose(0, 1)
    constant_terms = [term.expand_as(baseline) for term in (torch.ones(()), leads**-0.5)]
    profile_terms = [term.clamp(-INPUT_CLIP, INPUT_CLIP) / 2 for term in (baseline, *history.baselines[1:])]
    return Features(history, network_inputs, baseline, [*constant_terms, *profile_terms, *residual_terms, *value_terms])


def get_future_values(data: WindowData, layout: FeatureLayout) -> Tensor:
    """Return (windows, timesteps, horizon): the values after each origin, in the series' units."""
    origins = get_origin_indices(layout, data.calendar.shape[1])
    return select_steps(data.values, origins + torch.arange(1, layout.horizon + 1))


def pack_targets(features: Features, baseline_model: BaselineModel, residual: Tensor, weight: Tensor) -> Tensor:
    """Stack a batch's targets in the order of the `*_INDEX` constants in `head`."""
    error_scale = features.history.volatility[..., None] * (baseline_model.error_scales / baseline_model.loss_unit)
    return torch.stack([part.transpose(0, 1) for part in (residual, weight, error_scale, *features.terms)], 2)


def decode_forecasts(
    outputs: Tensor, features: Features, baseline_model: BaselineModel, lower_bounds: Tensor
) -> Tensor:
    """Convert the network's outputs to (windows, timesteps, [forecast, low, high], horizon), in the series' units.

    `lower_bounds` has one value per window. It does not apply where the patch has a value below it.
    """
    history = features.history
    zeros = torch.zeros_like(features.baseline)
    corrections = compute_corrections(outputs, pack_targets(features, baseline_model, zeros, zeros))
    correction, *raw_widths = (part.transpose(0, 1) for part in corrections)
    median = features.baseline + correction * baseline_model.loss_unit
    lower_width, upper_width = (
        history.volatility[..., None] * baseline_model.error_scales * to_interval_width(raw) for raw in raw_widths
    )
    level = history.level[..., None, None]
    scale = history.scale[..., None, None]
    values = level + scale * torch.stack([median, median - lower_width, median + upper_width], 2)
    lower_bound = lower_bounds[:, None, None, None]
    is_bounded = level + scale * (history.patch.amin(2)[..., None, None] + 1e-3) >= lower_bound
    return torch.where(is_bounded, torch.maximum(values, lower_bound), values)
