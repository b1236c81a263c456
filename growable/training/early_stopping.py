"""Model selection for data that is fitted quickly: predict with the best network, and stop when it stops improving."""

from dataclasses import replace
from itertools import accumulate
from typing import ClassVar

from growable.runtime.edit_evaluation import LossPoint
from growable.runtime.status import Diagnosis
from growable.surgery.edits import Edit
from growable.training.diagnostics import compare_with_baselines
from growable.training.learning_curve import get_loss_points, set_current_loss
from growable.training.model_selection import NOVELTY_THRESHOLD, DataChange
from growable.training.progress import MAX_RESTARTS, EarlyStoppingState, Progress
from growable.training.task_spec import QUICK_EVALUATION_SIZE, TaskSpec
lazy from growable.model.state import ModelState
lazy from growable.policy.schema import Policy
lazy from growable.runtime.protocols import StateChange
lazy from growable.training.schedule import reset_schedule, scale_learning_rate, set_extra_regularization
lazy from growable.training.state import TrainingState
lazy from growable.training.step_runner import is_evaluation_due, run_evaluation
lazy from growable.training.task import Dataset, SupportsIntervalCalibration

EARLY_STOPPING_PATIENCE = 64  # the minimum number of steps without improvement before a restart
MIN_IMPROVEMENT = 0.2  # in loss resolutions
RESTART_RATE_FACTOR = 0.5
RESTART_REGULARIZATION = 0.5  # added at each restart
RESUME_FRACTION = 0.02  # of the training data, that must be appended for a converged run to resume
MAX_RESUME_TIMESTEPS = 4096  # appended timesteps that always suffice


class EarlyStopping:
    """When the loss stalls, restart from the best network with a lower learning rate, up to `MAX_RESTARTS` times."""

    training_only_arrays: ClassVar[tuple[str, ...]] = ()

    def get_selected_network(self, state: TrainingState) -> ModelState | None:
        return state.best

    def get_selected_loss(self, progress: Progress) -> float | None:
        return progress.best_loss

    def compute_evaluation_interval(self, state: TrainingState) -> int:
        task = state.task
        min_interval = 2 * sum(min(QUICK_EVALUATION_SIZE, len(part)) for part in (task.validation, task.excerpt))
        return max(min_interval, 2000, min(6 * min_interval, state.progress.counters.timestep_count // 30))

    def on_start(self, state: TrainingState) -> None:
        _reset_early_stopping(state, calibrate=True)

    def on_network_change(self, state: TrainingState) -> None:
        _reset_early_stopping(state)

    def on_settings_change(self, state: TrainingState) -> None:
        _reset_early_stopping(state)

    def on_evaluation(self, state: TrainingState, policy: Policy) -> StateChange[TrainingState] | None:
        return _update_early_stopping(state)

    def on_trial_step(self, state: TrainingState) -> StateChange[TrainingState] | None:
        """Without early stopping, trials would be ranked by how much they overfit."""
        if not is_evaluation_due(state):
            return None
        run_evaluation(state)
        return _update_early_stopping(state)

    def select_state_to_adapt(self, state: TrainingState, dataset: Dataset, is_append: bool) -> TrainingState:
        """Continue from the live weights after a small append, and otherwise from the best network.

        Going back at each append would discard all training that takes longer to pay off than the time between appends.
        """
        has_same_axes = dataset.task.io_architecture.task_axis_sizes == state.architecture.task_axis_sizes
        if is_append and has_same_axes and dataset.novelty <= NOVELTY_THRESHOLD and not state.progress.is_converged:
            return state
        restored = state.restore_best()
        restored.clear_best()
        return restored

    def on_data_change(self, before: TrainingState, after: TrainingState, change: DataChange) -> None:
        progress = after.progress
        previous = progress.early_stopping
        previous_loss = before.progress.best_loss
        if after.best and previous_loss is not None and change.is_exact and not change.has_distribution_shift:
            loss = after.compute_validation_loss()
            after.set_best(after.best, loss)
            shift = loss - previous_loss
            progress.early_stopping = replace(
                previous, reference_loss=previous.reference_loss + shift, loss_bound=previous.loss_bound + shift
            )
            return

        was_converged = progress.is_converged
        _reset_early_stopping(after)
        if change.edits or change.is_novel:
            return
        current = progress.early_stopping
        threshold = min(RESUME_FRACTION * previous.dataset_size, MAX_RESUME_TIMESTEPS)
        if change.is_append and was_converged and current.dataset_size - previous.dataset_size < threshold:
            # Only re-evaluate. Otherwise a file that grows continuously would keep the run training forever.
            progress.early_stopping = replace(
                previous, reference_loss=current.reference_loss, loss_bound=current.loss_bound
            )
        else:  # after a small change, one attempt is enough
            progress.early_stopping = replace(current, restart_count=MAX_RESTARTS - 1)

    def get_trend_points(self, progress: Progress, current_loss: float | None) -> list[LossPoint]:
        """Return the running minimum since the last edit, which is the loss of the network that predicts."""
        points = [point for point in get_loss_points(progress) if point.cost >= progress.edit_evaluation.last_edit_work]
        minima = accumulate((point.loss for point in points), min)
        points = [LossPoint(point.cost, minimum) for point, minimum in zip(points, minima)]
        if progress.is_converged:
            points = points[-1:]
        return set_current_loss(points, progress.counters.work, progress.best_loss)

    def diagnose(self, spec: TaskSpec, progress: Progress, loss: float, step: int) -> Diagnosis | None:
        """Only the best network's loss matters, and only once it has stalled."""
        return compare_with_baselines(spec, progress, loss) if progress.early_stopping.restart_count else None


def _compute_selection_margin(state: TrainingState, network: ModelState, calibrate: bool) -> float:
    task = state.task
    return task.calibrate_intervals(network, calibrate) if isinstance(task, SupportsIntervalCalibration) else 0.0


def _reset_early_stopping(state: TrainingState, calibrate: bool = False) -> None:
    """Make the live network the best one. Do not `calibrate` after an edit, which must not change any prediction."""
    progress = state.progress
    if progress.early_stopping.restart_count:
        reset_schedule(progress)
    best = state.network.to_averaged_state().copy()
    loss = run_evaluation(state).validation_loss
    state.set_best(best, loss)
    progress.early_stopping = EarlyStoppingState(
        start_step=state.step,
        last_improvement_step=state.step,
        reference_loss=loss,
        loss_bound=loss + _compute_selection_margin(state, best, calibrate),
        dataset_size=progress.dataset_summary.size,
    )


def _update_early_stopping(state: TrainingState) -> StateChange[TrainingState] | None:
    progress = state.progress
    loss = progress.curve.evaluations[-1].validation_loss
    if loss < progress.early_stopping.loss_bound:
        candidate = state.network.to_averaged_state().copy()
        loss_bound = loss + _compute_selection_margin(state, candidate, calibrate=True)
        if loss_bound < progress.early_stopping.loss_bound:
            state.set_best(candidate, loss)
            progress.early_stopping = replace(progress.early_stopping, loss_bound=loss_bound)

    current = progress.early_stopping
    if loss < current.reference_loss - MIN_IMPROVEMENT * state.task.spec.loss_resolution:
        progress.early_stopping = replace(
            current, last_improvement_step=state.step, reference_loss=loss, restart_count=0
        )
        return None
    improving_steps = current.last_improvement_step - current.start_step
    stalled_steps = state.step - current.last_improvement_step
    if progress.is_converged or stalled_steps < max(EARLY_STOPPING_PATIENCE, improving_steps / 2):
        return None

    restored = state.restore_best()
    restored.progress.early_stopping = replace(
        current,
        start_step=state.step - improving_steps,
        last_improvement_step=state.step,
        restart_count=current.restart_count + 1,
    )
    scale_learning_rate(restored.progress, RESTART_RATE_FACTOR)
    set_extra_regularization(restored.progress, progress.schedule.extra_regularization + RESTART_REGULARIZATION)
    if restored.progress.is_converged:
        action = f"stops early, until the {state.task.spec.data_name} grows"
    else:
        action = "lowers its learning rate"
    message = (
        f"validation loss has stopped falling, so the run restores its best ({progress.best_loss:.4f}) and {action}"
    )
    return StateChange(restored, [Edit("retreat", message, exact=False)])
