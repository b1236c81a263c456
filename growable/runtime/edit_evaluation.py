"""Evaluates an edit: compares the loss after it with the extrapolated loss trend from before it, at equal cost.

The autopilot, the trainer and the Tracker all use this. A cost is training time, or a proxy such as a step count.
Trends are fitted against log2(cost). This module must not import torch.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from growable.formatting import format_duration
from growable.paths import RunPaths
from growable.surgery.edits import Edit

EVALUATION_HORIZON = 1.5  # an edit is evaluated for this multiple of the cost before it
FIRST_REPORT_FRACTION = 0.5  # the first result is due after this multiple of that cost
MAX_REPORT_DELAY_SECONDS = 600  # or after this time, in a long run
GAIN_DECAY = 0.7  # the default ratio of the gain from a doubling of the cost to the gain from the previous doubling
MIN_GAIN_DECAY = 0.3
MAX_GAIN_DECAY = 0.8
RELATIVE_GAIN_UNCERTAINTY = 0.25  # of an extrapolated gain
# In units of the task's loss resolution:
SEED_NOISE = 0.4  # the loss difference between random seeds
NEW_NODE_TOLERANCE = 3.0  # a bound on the temporary loss increase that new nodes cause
Verdict = Literal["helped", "hurt", "unclear"]


class LossPoint(NamedTuple):
    cost: float
    loss: float


@dataclass(frozen=True)
class LossTrend:
    age: float  # the cost so far
    loss: float
    loss_resolution: float
    noise: float
    gain: float | None = None  # the expected loss decrease from the next doubling of the cost; None if unknown
    gain_uncertainty: float = 0.0
    gain_decay: float = GAIN_DECAY  # the factor by which `gain` decays at each doubling

    @property
    def horizon(self) -> float:
        return EVALUATION_HORIZON * self.age

    def _count_discounted_doublings(self, spent: float) -> float:
        """Return the number of doublings of the cost in `spent`, each discounted by `gain_decay`."""
        return (1 - self.gain_decay ** math.log2(1 + spent / self.age)) / (1 - self.gain_decay)

    def predict_loss(self, spent: float) -> float:
        return self.loss - (self.gain or 0) * self._count_discounted_doublings(spent)

    def estimate_uncertainty(self, spent: float) -> float:
        return self.noise + self.gain_uncertainty * self._count_discounted_doublings(spent)


def fit_trend(points: Sequence[LossPoint], start_cost: float, edit_cost: float, resolution: float) -> LossTrend:
    """Fit a trend to the `points` after `start_cost`, the last of which is current.

    The previous edit, at `edit_cost`, is a breakpoint: no slope is measured across it.
    """
    curve = [LossPoint(math.log2(cost - start_cost), loss) for cost, loss in points if cost > start_cost]
    trend = LossTrend(max(points[-1].cost - start_cost, 1e-9), points[-1].loss, resolution, SEED_NOISE * resolution)
    if len(curve) < 2 or curve[-1].cost - curve[0].cost < 0.3:
        return trend
    end = curve[-1].cost
    edit_position = math.log2(edit_cost - start_cost) if edit_cost > start_cost else -math.inf
    is_edit_recent = edit_position > end - 1
    before_edit = [point for point in curve if point.cost <= edit_position]
    after_edit = [point for point in curve if point.cost > edit_position]
    noise = trend.noise + _estimate_noise([point for point in after_edit if point.cost > end - 1])
    # A loss increase from a recent edit may still grow or vanish, so it counts as noise.
    loss_increase = max(0.0, trend.loss - before_edit[-1].loss) if is_edit_recent and before_edit else 0.0
    trend = replace(trend, noise=noise + loss_increase)

    gain_estimates = []
    decay = GAIN_DECAY
    if (slope := _compute_slope(after_edit, end - 1, end)) is not None:
        previous_slope = _compute_slope(after_edit, end - 2, end - 1) if edit_position < end - 2 else None
        if previous_slope and min(previous_slope, slope) > 0:
            ratio = slope / previous_slope
            decay = (ratio + GAIN_DECAY) / 2 if slope > previous_slope / 2 else ratio
            decay = min(MAX_GAIN_DECAY, max(MIN_GAIN_DECAY, decay))
        # The recovery from a recent edit is short-lived, so its slope is discounted again.
        gain_estimates.append(max(slope, 0) * decay * (GAIN_DECAY if is_edit_recent else 1))
    if is_edit_recent and before_edit and loss_increase < resolution:
        old_end = before_edit[-1].cost
        if (slope := _compute_slope(before_edit, old_end - 1, old_end)) is not None:
            gain_estimates.append(max(slope, 0) * GAIN_DECAY ** (1 + end - old_end))
    if not gain_estimates:
        return trend
    gain = sum(gain_estimates) / len(gain_estimates)
    uncertainty = RELATIVE_GAIN_UNCERTAINTY * gain * (2 if len(gain_estimates) == 1 and is_edit_recent else 1)
    uncertainty += (max(gain_estimates) - min(gain_estimates)) / 2
    return replace(trend, gain=gain, gain_uncertainty=uncertainty, gain_decay=decay)


def _compute_slope(curve: Sequence[LossPoint], start: float, end: float) -> float | None:
    """Return the loss decrease per doubling between `start` and `end`, or None if `curve` covers too little of it."""
    if len(curve) < 2:
        return None
    start = max(start, curve[0].cost)
    end = min(end, curve[-1].cost)
    if end - start < 0.15:
        return None
    return (_interpolate_loss(curve, start) - _interpolate_loss(curve, end)) / (end - start)


def _interpolate_loss(curve: Sequence[LossPoint], cost: float) -> float:
    index = min(max(1, bisect.bisect(curve, (cost,))), len(curve) - 1)
    left, right = curve[index - 1 : index + 1]
    if right.cost <= left.cost:
        return right.loss
    return left.loss + (right.loss - left.loss) * (cost - left.cost) / (right.cost - left.cost)


def _estimate_noise(curve: Sequence[LossPoint]) -> float:
    """Return 1.5 times the RMS distance of each point from the line between its neighbors."""
    squared_errors = [
        (middle.loss - _interpolate_loss([left, right], middle.cost)) ** 2
        for left, middle, right in zip(curve, curve[1:], curve[2:])
    ]
    return 1.5 * math.sqrt(sum(squared_errors) / len(squared_errors)) if squared_errors else 0.0


def adds_nodes(edits: Sequence[Edit]) -> bool:
    return any(edit.kind in ("widen", "insert", "cull", "cell") for edit in edits)


def classify_gap(gap: float, uncertainty: float) -> Verdict:
    """`gap` is the measured loss minus the predicted loss."""
    if gap > uncertainty:
        return "hurt"
    return "helped" if gap < -uncertainty else "unclear"


@dataclass(frozen=True)
class EditEvaluation:
    verdict: Verdict
    loss_change: float  # relative to the trend
    doubt: float  # the uncertainty of `loss_change`
    seconds: float  # of training since the edit
    steps: int
    step_time: float | None  # relative to the step time before the edit
    edit: str
    entry: str  # the snapshot after the edit
    undo: str  # the snapshot before the edit
    may_catch_up: bool = False

    def format_message(self, run: RunPaths, briefly: bool = False) -> str:
        """Return the verdict, with a rollback hint if the edit hurt. `briefly` omits the edit's description."""
        verdict = "unclear" if self.verdict == "unclear" else f"it {self.verdict}"
        prefix = f"{verdict}:" if briefly else f"{self.edit}: {verdict},"
        message = f"{prefix} {self._format_measurements()}."
        if self.verdict == "hurt":
            message += f" `{run.format_command('rollback', self.undo)}` undoes it."
        return message

    def _format_measurements(self) -> str:
        digits = max(3, -math.floor(math.log10(max(self.doubt, 1e-12))))
        text = f"{abs(self.loss_change):.{digits}f}"
        if self.verdict == "unclear" and not self.may_catch_up:
            text += f" ± {self.doubt:.{digits}f}"
        direction = "better" if self.loss_change < 0 else "worse"
        text += f" {direction} than the trend after {format_duration(self.seconds)}"
        if self.step_time:
            text += f", at {self.step_time:.1f}× the time a step"
        if self.may_catch_up:
            text += "; it may yet catch up"
        return text


@dataclass(frozen=True)
class PendingEvaluation:
    """The state of an edit's evaluation. The fields from `work` to `cost_per_second` are from the time of the edit."""

    edit: str
    entry: str
    undo: str
    trend: LossTrend
    work: float  # the cost so far
    seconds: float
    step: int
    seconds_per_step: float | None
    cost_per_second: float | None
    has_new_nodes: bool = False
    gaps: tuple[LossPoint, ...] = ()  # the last few (cost since the edit, loss minus predicted loss)
    latest_verdict: Verdict | None = None  # the verdict at the last measurement
    reported_verdict: Verdict | None = None  # the verdict that was last reported


def update_evaluation(
    pending: PendingEvaluation, spent: float, loss: float, seconds: float, steps: int, is_over: bool
) -> tuple[PendingEvaluation | None, EditEvaluation | None]:
    """Add `loss`, measured at the cost `spent` since the edit.

    Return the updated state (None once the evaluation is over) and a result to report, if any. A result is reported
    when there is enough evidence, when the verdict changes, and when the evaluation ends.
    """
    trend = pending.trend
    is_over = is_over or spent >= trend.horizon
    gap = loss - trend.predict_loss(spent)
    uncertainty = trend.estimate_uncertainty(spent)
    verdict = classify_gap(gap, uncertainty)
    is_due = spent >= FIRST_REPORT_FRACTION * trend.age or seconds > MAX_REPORT_DELAY_SECONDS
    if verdict == "helped" and trend.gain is None:  # without the edit, the loss would have decreased too
        verdict = "unclear"
    may_catch_up = False
    if verdict == "hurt" and pending.reported_verdict != "hurt" and not is_over:
        # A pruned network recovers and new nodes raise the loss at first, so extrapolate the gap to the horizon.
        earlier = next((point for point in reversed(pending.gaps) if point.cost <= 0.8 * spent), None)
        closing_rate = math.inf if earlier is None else max(0.0, earlier.loss - gap) / math.log2(spent / earlier.cost)
        tolerance = NEW_NODE_TOLERANCE * trend.loss_resolution if pending.has_new_nodes and spent < trend.age else 0
        may_catch_up = gap - closing_rate * math.log2(trend.horizon / spent) <= uncertainty + tolerance
        if may_catch_up:
            verdict = "unclear"
        is_due = is_due and earlier is not None
    is_repeated = verdict == pending.latest_verdict
    should_report = (
        verdict != pending.reported_verdict
        and (is_repeated or not pending.reported_verdict)
        and (is_due or (is_repeated and verdict != "unclear"))
    )
    gaps = pending.gaps
    if not gaps or spent >= 1.1 * gaps[-1].cost:
        gaps = (*gaps[-7:], LossPoint(max(spent, 1e-9), gap))
    step_time = seconds / steps / pending.seconds_per_step if steps and pending.seconds_per_step else None
    result = EditEvaluation(
        verdict, gap, uncertainty, seconds, steps, step_time, pending.edit, pending.entry, pending.undo, may_catch_up
    )
    if is_over:
        return None, result
    updated = replace(
        pending,
        gaps=gaps,
        latest_verdict=verdict,
        reported_verdict=verdict if should_report else pending.reported_verdict,
    )
    return updated, result if should_report else None
