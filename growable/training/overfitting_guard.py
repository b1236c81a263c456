"""Model selection for data that takes long to fit: train without end, and undo overfitting when it occurs."""

from typing import ClassVar

from growable.runtime.edit_evaluation import LossPoint
from growable.runtime.status import Diagnosis
from growable.surgery.edits import Edit
from growable.training.diagnostics import MIN_EPOCHS_TO_OVERFIT, diagnose_learning_curve
from growable.training.learning_curve import get_loss_points, replace_last_evaluation, set_current_loss
from growable.training.model_selection import BEST_PREFIX, DataChange
from growable.training.progress import Progress
from growable.training.task_spec import QUICK_EVALUATION_SIZE, TaskSpec
lazy from growable.model.state import ModelState
lazy from growable.policy.schema import Policy
lazy from growable.runtime.protocols import StateChange
lazy from growable.training.schedule import set_extra_regularization
lazy from growable.training.state import TrainingState
lazy from growable.training.task import Dataset

OVERFIT_TOLERANCE = 0.5  # loss resolutions by which the validation loss may exceed the best
EVALUATION_SPACING = 12  # timesteps trained for each one evaluated; a forward pass is a third of a step's work


class OverfittingGuard:
    """The live averaged weights predict. The best network is only a state to go back to."""

    training_only_arrays: ClassVar[tuple[str, ...]] = (BEST_PREFIX,)

    def get_selected_network(self, state: TrainingState) -> ModelState | None:
        return None

    def get_selected_loss(self, progress: Progress) -> float | None:
        return None

    def compute_evaluation_interval(self, state: TrainingState) -> int:
        progress = state.progress
        evaluation_size = len(state.task.validation) + min(QUICK_EVALUATION_SIZE, len(state.task.excerpt))
        return min(
            EVALUATION_SPACING * max(evaluation_size, 12_000),
            max(3 * progress.dataset_summary.size, 3 * evaluation_size, 20_000),  # small data overfits in few epochs
            max(2 * evaluation_size, progress.curve.last_timestep_count // 2),  # the loss changes fast at first
        )

    def on_start(self, state: TrainingState) -> None:
        state.clear_best()

    def on_network_change(self, state: TrainingState) -> None:
        state.clear_best()

    def on_settings_change(self, state: TrainingState) -> None:
        """The best network remains valid under any settings."""

    def on_evaluation(self, state: TrainingState, policy: Policy) -> StateChange[TrainingState] | None:
        """Act only once the data has been repeated, and if `training.dropout` is `auto`."""
        progress = state.progress
        best_loss = progress.best_loss
        latest = progress.curve.evaluations[-1]
        if policy.training.dropout != "auto" or progress.counters.epoch_count < MIN_EPOCHS_TO_OVERFIT:
            state.clear_best()
            return None
        if state.best is None or best_loss is None or latest.validation_loss < best_loss:
            state.set_best(state.network.to_averaged_state().copy(), latest.validation_loss)
            return None
        if latest.validation_loss < best_loss + OVERFIT_TOLERANCE * state.task.spec.loss_resolution:
            return None

        restored = state.restore_best()
        # Too much regularization also raises the validation loss, but then the training loss rises with it.
        best = min(progress.curve.evaluations, key=lambda evaluation: evaluation.validation_loss)
        is_overfitting = latest.generalization_gap > best.generalization_gap
        regularization = progress.schedule.extra_regularization + (0.25 if is_overfitting else -0.1)
        set_extra_regularization(restored.progress, min(4.0, max(-1.0, regularization)))
        replace_last_evaluation(restored.progress, best_loss, best.training_loss)
        message = (
            f"validation loss rose to {latest.validation_loss:.4f}, so the run restored its best weights "
            f"({best_loss:.4f}) with {'more' if is_overfitting else 'less'} regularisation"
        )
        return StateChange(restored, [Edit("retreat", message, exact=False)])

    def on_trial_step(self, state: TrainingState) -> StateChange[TrainingState] | None:
        """Trials are compared on their live weights."""
        return None

    def select_state_to_adapt(self, state: TrainingState, dataset: Dataset, is_append: bool) -> TrainingState:
        return state

    def on_data_change(self, before: TrainingState, after: TrainingState, change: DataChange) -> None:
        """Keep the best network only if its loss is still comparable."""
        is_major = change.has_new_validation or change.has_distribution_shift or change.is_novel
        if before.best and change.is_exact and not is_major:
            after.set_best(before.adapt_best(after.task, change.seed), before.progress.best_loss)
        else:
            after.clear_best()

    def get_trend_points(self, progress: Progress, current_loss: float | None) -> list[LossPoint]:
        return set_current_loss(get_loss_points(progress), progress.counters.work, current_loss)

    def diagnose(self, spec: TaskSpec, progress: Progress, loss: float, step: int) -> Diagnosis | None:
        return diagnose_learning_curve(spec, progress, loss, step)
