"""Fits the baseline model, a linear regression for each step of the horizon, whose residuals the network learns."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from growable.tasks.series.features import (
    MIN_OBSERVATIONS,
    VALUE_CLIP,
    BaselineModel,
    HistoryFeatures,
    WindowData,
    compute_history_features,
    get_future_values,
)
from growable.tasks.series.head import TAIL_PROBABILITY
from growable.tasks.series.layout import BASELINE_NAMES, SUMMARY_FEATURE_NAMES, FeatureLayout
from growable.tasks.series.windows import TimeRange, Windows, create_evaluation_windows

NAIVE_BASELINE_INDICES = {
    "last": len(BASELINE_NAMES) + SUMMARY_FEATURE_NAMES.index("last"),
    "seasonal": BASELINE_NAMES.index("seasonal"),
}
MAX_FITTED_VALUES = 1 << 18  # forecasts times the horizon
FOLD_COUNT = 5
MAX_FOLD_LOSS_RATIO = 2.0  # keeps one volatile fold from dominating the others
RIDGE_STRENGTHS = (1e6, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-5)  # the first leaves the naive forecast unchanged
REWEIGHTING_ITERATIONS = 3


class FutureValues(NamedTuple):
    """The values after each origin, as (windows, timesteps, horizon)."""

    values: Tensor  # normalized
    weight: Tensor  # equal for all scored values, and sums to the number of timesteps that have any


def compute_future_values(
    time_range: TimeRange, layout: FeatureLayout, windows: Windows, data: WindowData, history: HistoryFeatures
) -> FutureValues:
    values = ((get_future_values(data, layout) - history.level[..., None]) / history.scale[..., None]).float()
    origins = torch.from_numpy(windows.get_steps(layout))[..., None]
    leads = torch.arange(1, layout.horizon + 1)
    is_valid_origin = windows.get_origin_mask(layout) & (history.observation_count >= MIN_OBSERVATIONS)
    is_scored = (leads >= time_range.start - origins) & (leads <= time_range.horizon)
    is_scored &= is_valid_origin[..., None] & ~values.isnan()
    weight = is_scored * (is_scored.any(2).sum() / is_scored.sum().clamp_min(1))
    return FutureValues(values.nan_to_num_(0.0).clamp_(-VALUE_CLIP, VALUE_CLIP), weight)


class RegressionData(NamedTuple):
    regressors: Tensor  # (horizon, forecasts, BASELINE_NAMES + SUMMARY_FEATURE_NAMES)
    values: Tensor  # (horizon, forecasts), as is `weight`
    weight: Tensor
    origins: Tensor  # (forecasts,), as is `volatility`
    volatility: Tensor

    def compute_naive_errors(self) -> dict[str, float]:
        """Return each naive forecast's normalized mean absolute error."""
        errors = {name: (self.regressors[..., i] - self.values).abs() for name, i in NAIVE_BASELINE_INDICES.items()}
        return {name: float((error * self.weight).sum()) / max(len(self.origins), 1) for name, error in errors.items()}


def build_regression_data(time_range: TimeRange, layout: FeatureLayout, max_forecasts: int) -> RegressionData | None:
    """Return None if `time_range` has no forecast origin."""
    blocks = []
    for windows in create_evaluation_windows(time_range, layout, max_forecasts).split_into_blocks(layout):
        data = windows.read_values(time_range.table, layout, time_range.stop)
        history = compute_history_features(data.values[:, : -layout.horizon], layout, 2 * layout.context)
        values, weight = compute_future_values(time_range, layout, windows, data, history)
        is_scored = weight.any(2)
        summary = history.summary[is_scored][:, None].expand(-1, layout.horizon, -1)
        baselines = torch.stack([baseline[is_scored] for baseline in history.baselines], 2)
        blocks.append(
            RegressionData(
                regressors=torch.cat([baselines, summary], 2).transpose(0, 1),
                values=values[is_scored].T,
                weight=weight[is_scored].T,
                origins=torch.from_numpy(windows.get_steps(layout))[is_scored],
                volatility=history.volatility[is_scored],
            )
        )
    if not blocks:
        return None
    return RegressionData(*(torch.cat(parts, min(1, parts[0].dim() - 1)) for parts in zip(*blocks)))


def fit_baseline(time_range: TimeRange, layout: FeatureLayout) -> BaselineModel | None:
    """Fit a robust ridge regression that is shrunk towards the better naive forecast.

    Return None if `time_range` has fewer than two forecasts to fit.
    """
    # The first forecasts have too little history to be representative.
    start = time_range.start + min(layout.lookback, (time_range.stop - time_range.start) // 4)
    max_forecasts = min(16384, max(2048, MAX_FITTED_VALUES // layout.horizon))
    data = build_regression_data(replace(time_range, start=start), layout, max_forecasts)
    if data is None or len(data.origins) < 2:
        return None
    naive_errors = data.compute_naive_errors()
    best_naive = min(naive_errors, key=lambda name: naive_errors[name])
    naive_index = NAIVE_BASELINE_INDICES[best_naive]
    loss_unit = max(naive_errors[best_naive], 0.05)
    regressors = data.regressors
    residuals = data.values - regressors[..., naive_index]
    scored_mask = (data.weight > 0).float()
    scored_count = scored_mask.sum(1).clamp_min(1)

    # Outliers in the response or in the first regressor get less weight.
    sample_weight = (
        scored_mask / (1 + (residuals / (2 * loss_unit)).square() + (regressors[..., 0] / 8).square()).sqrt()
    )
    strength = _select_ridge_strength(data, residuals, sample_weight, layout.horizon)
    for _ in range(REWEIGHTING_ITERATIONS):  # iteratively reweighted least squares, towards the least absolute error
        coefficients = _solve_ridge(regressors, residuals, sample_weight, strength)
        errors = ((regressors @ coefficients)[..., 0] - residuals).abs()
        mean_error = ((errors * scored_mask).sum(1) / scored_count)[:, None] + 1e-6
        sample_weight = scored_mask / (errors / mean_error).clamp_min(1)
    weights = coefficients[..., 0] + (torch.arange(regressors.shape[2]) == naive_index)

    recent_mask = scored_mask * (data.origins >= data.origins.double().quantile(0.4))  # earlier ones had less history
    relative_errors = torch.where(recent_mask > 0, errors / data.volatility, torch.nan)
    error_scales = relative_errors.nanquantile(1 - 2 * TAIL_PROBABILITY, 1)
    # A lead time with too few errors, such as one longer than the table, gets the largest scale.
    error_scales = torch.where(recent_mask.sum(1) >= 4, error_scales, error_scales.nan_to_num(0).max().clamp_min(2))
    return BaselineModel(weights, error_scales.clamp_min(0.1), loss_unit)


def _solve_ridge(regressors: Tensor, response: Tensor, sample_weight: Tensor, strengths: Tensor) -> Tensor:
    """Return the coefficients of a weighted ridge regression, as (horizon, regressors, strengths)."""
    weighted = (regressors * sample_weight[..., None]).mT
    gram = (weighted @ regressors).double()
    moments = (weighted @ response[..., None]).double()
    identity = torch.eye(regressors.shape[2])
    penalty = (sample_weight.sum(1) + 1)[:, None, None, None] * strengths[:, None, None] * identity
    coefficients = torch.linalg.solve(gram[:, None] + penalty, moments[:, None].expand(-1, len(strengths), -1, 1))
    return coefficients[..., 0].mT.float()


def _select_ridge_strength(data: RegressionData, response: Tensor, sample_weight: Tensor, horizon: int) -> Tensor:
    """Return (1,): the largest strength within one standard error of the best, by blocked cross-validation."""
    strengths = torch.tensor(RIDGE_STRENGTHS)
    fold_indices = data.origins.argsort().argsort() * FOLD_COUNT // len(data.origins)
    losses = []
    for fold_index in fold_indices.unique():
        is_held_out = fold_indices == fold_index
        held_out = data.origins[is_held_out]
        is_training = (data.origins < held_out.min() - horizon // 2) | (data.origins > held_out.max() + horizon // 2)
        coefficients = _solve_ridge(data.regressors, response, sample_weight * is_training, strengths)
        errors = (data.regressors[:, is_held_out] @ coefficients - response[:, is_held_out, None]).abs()
        loss = (errors * data.weight[:, is_held_out, None]).sum((0, 1))
        losses.append((loss / (loss[0] + 1e-9)).clamp_max(MAX_FOLD_LOSS_RATIO))
    best_index = sum(losses, torch.zeros(())).argmin()
    excess = torch.stack(losses) - torch.stack(losses)[:, best_index, None]
    standard_error = excess.std(0, correction=0) / (FOLD_COUNT - 1) ** 0.5
    return strengths[(excess.mean(0) <= standard_error).nonzero()[0]]
