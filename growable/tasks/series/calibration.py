"""Estimates from the validation rows the noise in the validation loss, and the calibration of the intervals."""

from collections.abc import Sequence

import torch

from growable.model.forward import FunctionalModel
from growable.tasks.series.head import (
    RESIDUAL_INDEX,
    SCALE_INDEX,
    TAIL_PROBABILITY,
    WEIGHT_INDEX,
    compute_corrections,
    compute_outputs,
    from_interval_width,
)
from growable.tasks.series.windows import TimeRange
from growable.training.task import Batch

SELECTION_MARGIN_ERRORS = 0.5  # in standard errors; the margin is larger if there are few forecasts
# The number of independent forecasts at which half of the measured shift is applied.
WIDENING_PRIOR_COUNT = 10
NARROWING_PRIOR_COUNT = 60


def estimate_margin_and_shift(
    network: FunctionalModel, batches: Sequence[Batch], time_range: TimeRange
) -> tuple[float, float]:
    """Return the selection margin of the validation loss, and the bias to add to both raw interval widths."""
    mean_correction, shift = _measure_residuals(network, batches)
    forecast_count = _count_independent_forecasts(time_range)
    prior_count = WIDENING_PRIOR_COUNT if shift > 0 else NARROWING_PRIOR_COUNT
    shrinkage = forecast_count / (forecast_count + prior_count)
    margin = mean_correction * (SELECTION_MARGIN_ERRORS / forecast_count**0.5 + 2 / forecast_count)
    return margin, shrinkage * shift


def _count_independent_forecasts(time_range: TimeRange) -> float:
    """Approximate the effective sample size: forecasts within a horizon overlap, and series are correlated."""
    table = time_range.table
    series_count = len(table.groups) * len(time_range.targets)
    mean_length = (table.last + 1 - table.first.clip(time_range.start)).mean()
    return max(1.0, float(mean_length) / max(time_range.horizon, 2)) * series_count**0.75


@torch.no_grad()
def _measure_residuals(network: FunctionalModel, batches: Sequence[Batch]) -> tuple[float, float]:
    """Return the mean absolute correction of the baseline, and the raw width shift that gives nominal coverage.

    The first bounds the standard deviation of the network's gain over the baseline in one forecast.
    """
    corrections = []
    required_shifts = []
    for batch in batches:
        targets = batch.targets[batch.loss_mask]
        outputs = compute_outputs(network, batch.inputs)[batch.loss_mask]
        correction, raw_lower, raw_upper = compute_corrections(outputs, targets)
        error = targets[:, RESIDUAL_INDEX] - correction
        is_scored = targets[:, WEIGHT_INDEX] > 0
        corrections.append(correction[is_scored].abs())
        required_width = (error.abs() / targets[:, SCALE_INDEX]).clamp(1e-3, 50)
        raw_width = torch.where(error < 0, raw_lower, raw_upper)
        required_shifts.append((from_interval_width(required_width) - raw_width)[is_scored])
    shifts = torch.cat(required_shifts)
    if not len(shifts):
        return 0.0, 0.0
    rank = round((1 - 2 * TAIL_PROBABILITY) * len(shifts))
    return float(torch.cat(corrections).mean()), float(shifts.kthvalue(rank).values)
