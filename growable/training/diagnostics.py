"""Diagnoses a run that is stuck, has plateaued or overfits. This module does not import torch."""

from growable.runtime.status import Diagnosis
from growable.training.progress import Evaluation, Progress
from growable.training.task_spec import TaskSpec, TrainingSpec

MIN_BASELINE_IMPROVEMENT = 0.03  # the fraction by which a loss must be below the best baseline's
WARMUP_TIMESTEPS = 300_000  # that a run may take to beat the baselines
WARMUP_STEPS = 300
MIN_EPOCHS_TO_OVERFIT = 1.5
MIN_FRACTION_SINCE_EDIT = 0.3  # of the run's work, that must follow an edit before a plateau is reported


def diagnose_run(spec: TrainingSpec, progress: Progress, loss: float | None, step: int) -> Diagnosis | None:
    if loss is None or not progress.dataset_summary.baselines:
        return None
    return spec.model_selection.diagnose(spec, progress, loss, step)


def diagnose_learning_curve(spec: TaskSpec, progress: Progress, loss: float, step: int) -> Diagnosis | None:
    """Use only the evaluations since the last edit, because an edit can raise the loss by itself."""
    counters = progress.counters
    last_edit_work = progress.edit_evaluation.last_edit_work
    if counters.timestep_count < WARMUP_TIMESTEPS and step < WARMUP_STEPS:
        return None
    evaluations = [evaluation for evaluation in progress.curve.evaluations if evaluation.work > last_edit_work]
    if not evaluations:
        if last_edit_work:
            return None
        loss = min(loss, counters.training_loss or loss)  # `loss` may still be the untrained network's
    midpoint_work = (max(progress.curve.start_work, last_edit_work) + counters.work) / 2
    midpoint = next((evaluation for evaluation in reversed(evaluations) if evaluation.work <= midpoint_work), None)
    return (
        _diagnose_overfitting(spec, progress, evaluations, loss)
        or _diagnose_no_progress(spec, progress, midpoint, loss)
        or _diagnose_plateau(spec, progress, evaluations, midpoint, loss)
    )


def _diagnose_overfitting(
    spec: TaskSpec, progress: Progress, evaluations: list[Evaluation], loss: float
) -> Diagnosis | None:
    if not evaluations or progress.counters.epoch_count < MIN_EPOCHS_TO_OVERFIT:
        return None
    best = min(evaluations, key=lambda evaluation: evaluation.validation_loss)
    margin = 2 * spec.loss_resolution
    if loss <= best.validation_loss + margin or evaluations[-1].training_loss >= best.training_loss - margin:
        return None
    remedy = "Add" if "dropout" in progress.schedule.automatic_settings else "Set `training.dropout: auto`, or add"
    return Diagnosis(
        "memorising",
        f"The run is overfitting: validation loss has risen from {best.validation_loss:.3f} to {loss:.3f} while "
        f"training loss fell. {remedy} {spec.data_name}. `growable rollback NAME best` restores the best snapshot.",
    )


def _diagnose_no_progress(
    spec: TaskSpec, progress: Progress, midpoint: Evaluation | None, loss: float
) -> Diagnosis | None:
    resolution = spec.loss_resolution
    baselines = progress.dataset_summary.baselines
    automatic_settings = progress.schedule.automatic_settings
    weakest, *_, strongest = spec.baselines
    if midpoint:
        is_flat = midpoint.validation_loss - loss < 5 * resolution
    else:
        is_flat = not progress.edit_evaluation.last_edit_work
    beats_weakest = loss <= baselines[weakest] - 10 * resolution
    if not is_flat or (beats_weakest and loss <= baselines[strongest] - 3 * resolution):
        return None
    if "learning_rate" not in automatic_settings:
        remedy = "Set `training.learning_rate: auto`: a rate far too high or too low does this."
    elif not beats_weakest or _is_data_limited(spec, progress) or "layers" in automatic_settings:
        remedy = f"Check that the {spec.data_name} has something to learn, and that there is enough of it."
    else:
        remedy = "Raise `width` or `training.window`."
    key = strongest if beats_weakest else weakest
    return Diagnosis(
        "stuck",
        f"The run is stuck: the loss ({loss:.3f}) is no better than the {spec.baselines[key]} baseline's "
        f"({baselines[key]:.3f}). {remedy}",
    )


def _diagnose_plateau(
    spec: TaskSpec, progress: Progress, evaluations: list[Evaluation], midpoint: Evaluation | None, loss: float
) -> Diagnosis | None:
    work = progress.counters.work
    last_edit_work = progress.edit_evaluation.last_edit_work
    automatic_settings = progress.schedule.automatic_settings
    is_edit_recent = work - last_edit_work < MIN_FRACTION_SINCE_EDIT * (work - progress.curve.start_work)
    if midpoint is None or len(evaluations) < 4 or is_edit_recent or progress.growth.trial:
        return None
    # From the maximum, since the loss may have risen after the midpoint.
    gain = max(evaluation.validation_loss for evaluation in evaluations if evaluation.work >= midpoint.work) - loss
    if gain >= 0.4 * spec.loss_resolution:
        return None
    if _is_data_limited(spec, progress):
        remedy = f"The size of the {spec.data_name} is the limit; add more to `data.train`."
    elif "learning_rate" not in automatic_settings:
        remedy = "Set `training.learning_rate: auto`."
    elif "layers" in automatic_settings:
        remedy = f"The autopilot has no change left that helps. Add {spec.data_name}, or raise its limits."
    else:
        remedy = "Raise `width`, add a layer, or set `layers: auto`."
    period = "the training since the last edit" if last_edit_work else "the run"
    return Diagnosis(
        "stopped improving",
        f"The run has stopped improving: the second half of {period} gained {max(gain, 0):.3f}. {remedy}",
    )


def _is_data_limited(spec: TaskSpec, progress: Progress) -> bool:
    """Return whether, after several epochs, the generalization gap is large or has needed extra regularization."""
    evaluations = progress.curve.evaluations
    gap = evaluations[-1].generalization_gap if evaluations else 0.0
    is_overfitting = gap > 10 * spec.loss_resolution or progress.schedule.extra_regularization > 0
    return progress.counters.epoch_count > 2 * MIN_EPOCHS_TO_OVERFIT and is_overfitting


def compare_with_baselines(spec: TaskSpec, progress: Progress, loss: float) -> Diagnosis | None:
    baseline_loss, name = min((progress.dataset_summary.baselines[key], name) for key, name in spec.baselines.items())
    if loss < (1 - MIN_BASELINE_IMPROVEMENT) * baseline_loss:
        return None
    return Diagnosis(
        "no better",
        f"The run is no better than a baseline: its validation loss is {loss:.3f}, "
        f"and the {name} baseline's is {baseline_loss:.3f}. "
        "More rows or other columns may help. A larger network will not.",
    )
