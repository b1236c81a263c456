"""Applies `runtime.edit_evaluation` to the trainer's state, and maintains `Progress.edit_evaluation`."""

import math
from dataclasses import replace

from growable.runtime.edit_evaluation import (
    EditEvaluation,
    LossTrend,
    PendingEvaluation,
    adds_nodes,
    fit_trend,
    update_evaluation,
)
from growable.runtime.protocols import StateChange
from growable.surgery.edits import ChangeSetting, Edit
from growable.training.progress import EditEvaluationState, Progress
from growable.training.state import STEP_OVERHEAD, TrainingState
from growable.training.task_spec import TrainingSpec

# Policy keys and sections whose changes are not expected to affect the loss.
NEUTRAL_SETTINGS = {"training.device", "training.seed", "snapshots", "autopilot", "tensorboard", "layers"}


def can_affect_loss(edit: Edit) -> bool:
    if isinstance(edit, ChangeSetting):
        return NEUTRAL_SETTINGS.isdisjoint((edit.key, edit.key.partition(".")[0]))
    return edit.kind != "rename"


def fit_progress_trend(progress: Progress, spec: TrainingSpec, current_loss: float | None = None) -> LossTrend:
    """`current_loss` is the validation loss now, if that has been measured since the last evaluation."""
    points = spec.model_selection.get_trend_points(progress, current_loss)
    trend = fit_trend(points, progress.curve.start_work, progress.edit_evaluation.last_edit_work, spec.loss_resolution)
    if progress.is_converged:
        return replace(trend, gain=0.0, gain_uncertainty=0.0)
    return extrapolate_trend(trend, progress.counters.work - points[-1].cost)


def extrapolate_trend(trend: LossTrend, cost: float) -> LossTrend:
    """Return `trend` after `cost` more training, so that an edit gets no credit for steps since the last evaluation."""
    decay = trend.gain_decay ** math.log2(1 + cost / trend.age)
    return replace(
        trend,
        age=trend.age + cost,
        loss=trend.predict_loss(cost),
        noise=trend.estimate_uncertainty(cost),
        gain=None if trend.gain is None else trend.gain * decay,
        gain_uncertainty=trend.gain_uncertainty * decay,
    )


def start_edit_evaluation(
    before: TrainingState,
    change: StateChange[TrainingState],
    undo_snapshot: str,
    edit_snapshot: str,
    use_wall_clock: bool,
) -> EditEvaluation | None:
    """Start to evaluate `change`. Return the final result of the previous edit, if it has had no result yet.

    Unless `use_wall_clock`, cost is measured in work, so that a resumed run reaches the same result.
    """
    description = "; ".join(edit.description for edit in change.edits if can_affect_loss(edit))
    old, new = before.progress, change.state.progress
    previous = old.edit_evaluation.pending
    loss = change.losses[0] if change.losses and not change.is_sampled else None
    is_comparable = before.validation_id == change.state.validation_id and new.curve.start_work == old.curve.start_work
    pending = final_result = None
    if previous and previous.step == before.step:  # no training lies between the two, so they are evaluated as one
        pending = replace(previous, edit=f"{previous.edit}; {description}", entry=edit_snapshot)
    else:
        if is_comparable and before.step and (old.curve.evaluations or loss is not None):
            speed = old.timing.timesteps_per_second if use_wall_clock else None
            pending = PendingEvaluation(
                edit=description,
                entry=edit_snapshot,
                undo=undo_snapshot,
                trend=fit_progress_trend(old, before.task.spec, loss),
                work=old.counters.work,
                seconds=old.timing.seconds,
                step=before.step,
                seconds_per_step=old.timing.seconds_per_step,
                cost_per_second=speed * (before.architecture.macs_per_timestep + STEP_OVERHEAD) if speed else None,
                has_new_nodes=adds_nodes(change.edits),
            )
        if previous and not previous.reported_verdict and loss is not None:
            final_result = update_edit_evaluation(replace(old), before.step, loss, is_final=True)
    new.edit_evaluation = EditEvaluationState(old.counters.work, pending if is_comparable else None)
    return final_result


def update_edit_evaluation(progress: Progress, step: int, loss: float, is_final: bool = False) -> EditEvaluation | None:
    """Call after each evaluation. Return the pending edit's result, if it is new or has changed."""
    current = progress.edit_evaluation
    if (pending := current.pending) is None:
        return None
    seconds = progress.timing.seconds - pending.seconds
    cost = seconds * pending.cost_per_second if pending.cost_per_second else progress.counters.work - pending.work
    is_final = is_final or progress.is_converged
    pending, result = update_evaluation(pending, cost, loss, seconds, step - pending.step, is_final)
    progress.edit_evaluation = replace(current, pending=pending, result=result or current.result)
    return result


def cancel_edit_evaluation(progress: Progress) -> None:
    progress.edit_evaluation = replace(progress.edit_evaluation, pending=None)


def shift_edit_evaluation(progress: Progress, shift: float) -> None:
    """Add `shift` to the losses that the pending edit is compared with."""
    if pending := progress.edit_evaluation.pending:
        trend = replace(pending.trend, loss=pending.trend.loss + shift)
        progress.edit_evaluation = replace(progress.edit_evaluation, pending=replace(pending, trend=trend))
