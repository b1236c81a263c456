"""Maintains `Progress.curve`, a bounded history of evaluations. This module does not import torch."""

import math
from collections.abc import Sequence
from dataclasses import replace

from growable.runtime.edit_evaluation import LossPoint
from growable.training.progress import Evaluation, Progress

MAX_EVALUATIONS = 96
RECENT_EVALUATION_COUNT = 8  # the latest evaluations, which are never dropped


def add_evaluation(progress: Progress, evaluation: Evaluation) -> None:
    """Append `evaluation`, and thin the curve evenly in log(work) so that it keeps a point near its midpoint."""
    evaluations = [*progress.curve.evaluations, evaluation]
    if len(evaluations) > MAX_EVALUATIONS:
        best = min(evaluations, key=lambda each: each.validation_loss)
        ages = [math.log1p(each.work - evaluations[0].work) for each in evaluations]
        droppable = [i for i in range(2, len(evaluations) - RECENT_EVALUATION_COUNT) if evaluations[i] is not best]
        del evaluations[min(droppable, key=lambda i: ages[i + 1] - ages[i - 1])]
    progress.curve = replace(
        progress.curve, evaluations=tuple(evaluations), last_timestep_count=progress.counters.timestep_count
    )


def replace_last_evaluation(progress: Progress, validation_loss: float, training_loss: float) -> None:
    *earlier, last = progress.curve.evaluations
    last = last._replace(validation_loss=validation_loss, training_loss=training_loss)
    progress.curve = replace(progress.curve, evaluations=(*earlier, last))


def reset_curve(progress: Progress) -> None:
    progress.curve = replace(progress.curve, evaluations=(), start_work=progress.counters.work)


def shift_curve(progress: Progress, shift: float) -> None:
    """Add `shift` to every validation loss."""
    evaluations = (each._replace(validation_loss=each.validation_loss + shift) for each in progress.curve.evaluations)
    progress.curve = replace(progress.curve, evaluations=tuple(evaluations))


def get_loss_points(progress: Progress) -> list[LossPoint]:
    return [LossPoint(evaluation.work, evaluation.validation_loss) for evaluation in progress.curve.evaluations]


def set_current_loss(points: Sequence[LossPoint], work: float, loss: float | None) -> list[LossPoint]:
    """Return `points` ending in (`work`, `loss`), or unchanged if `loss` is None."""
    if loss is None:
        return list(points)
    return [*(point for point in points if point.cost < work), LossPoint(work, loss)]
