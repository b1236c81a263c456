"""Attaches training data to a state, at the start and whenever the files or the policy change."""

from collections.abc import Sequence
from dataclasses import replace

from growable.errors import Refused
from growable.runtime.protocols import StateChange
from growable.surgery.edits import Edit
from growable.training.edit_evaluation import cancel_edit_evaluation, shift_edit_evaluation
from growable.training.growth_planner import reset_growth, shift_growth_trial
from growable.training.learning_curve import reset_curve, shift_curve
from growable.training.model_selection import NOVELTY_THRESHOLD, DataChange
from growable.training.schedule import DATA_REWIND_FACTOR, rewind_schedule, rewind_schedule_for_distribution_shift
from growable.training.state import TrainingState
from growable.training.step_runner import reset_cursor, run_evaluation, scale_epoch_count
from growable.training.task import Dataset, SupportsOnlineEvaluation

DISTRIBUTION_SHIFT_THRESHOLD = 15  # loss resolutions by which new data must be harder to count as a shift
MIN_SHIFT_NOVELTY = 0.02  # below this, a higher loss is attributed to the choice of excerpt
SMALL_DATASET_SIZE = 1000  # timesteps; below this, data must keep half of its previous size instead of a tenth


def check_not_truncated(dataset: Dataset, previous_size: int, patterns: Sequence[str]) -> None:
    """Refuse data that is a small fraction of `previous_size`, as a log is after rotation."""
    min_size = max(previous_size // 10, min(previous_size // 2, SMALL_DATASET_SIZE))
    if dataset.size < min_size:
        unit = dataset.task.spec.timestep_name
        raise Refused(
            f"{', '.join(patterns)}: the training data shrank from {previous_size:,} {unit}s "
            f"to fewer than {min_size:,}, as after a log rotation, and is not used until it has that many. "
            "Change `data.train` to a glob that includes the rotated files, or to another path to accept less data."
        )


def attach_dataset(state: TrainingState, dataset: Dataset) -> None:
    state.task = dataset.task
    state.dataset = dataset
    state.progress.dataset_summary = replace(
        state.progress.dataset_summary,
        checksum=dataset.checksum,
        size=dataset.size,
        item_length=dataset.item_length,
        baselines=dataset.compute_baselines(),
    )


def prepare_dataset_change(
    state: TrainingState, dataset: Dataset, seed: int, is_append: bool = False
) -> StateChange[TrainingState]:
    """Return `state` adapted for training on `dataset`. New inputs and outputs are added by surgery."""
    task = dataset.task
    previous = state.progress.dataset_summary
    has_new_validation = task.validation_id != state.validation_id
    has_new_training = dataset.checksum != previous.checksum
    has_new_axes = task.io_architecture.task_axis_sizes != state.architecture.task_axis_sizes
    if not (has_new_training or has_new_validation or has_new_axes):
        return StateChange(replace(state, task=task, dataset=dataset))

    before = state.model_selection.select_state_to_adapt(state, dataset, is_append)
    after, network_edits = _adapt_state(before, dataset, seed)
    edits = []
    if has_new_training:
        comparison = f"previously {previous.size:,}" if previous.size != dataset.size else "with changed content"
        edits.append(Edit("data", f"train on {dataset.size:,} {task.spec.timestep_name}s, {comparison}"))
        scale_epoch_count(after.progress, min(previous.size / dataset.size, 1 - dataset.novelty))
    if has_new_validation:
        edits.append(Edit("series", "start a new series of validation losses", exact=False))
    if bool(dataset.item_length) != bool(previous.item_length):
        reset_cursor(after.progress)

    may_have_shifted = has_new_validation or dataset.novelty > MIN_SHIFT_NOVELTY
    change = DataChange(
        edits=network_edits,
        is_append=is_append,
        is_novel=dataset.novelty > NOVELTY_THRESHOLD,
        has_new_validation=has_new_validation,
        has_distribution_shift=may_have_shifted and _is_much_harder(before, after),
        seed=seed,
    )
    _update_history(before, after, change)
    after.model_selection.on_data_change(before, after, change)
    return StateChange(after, edits + network_edits)


def _adapt_state(state: TrainingState, dataset: Dataset, seed: int) -> tuple[TrainingState, list[Edit]]:
    """Adapt the live network and the one that predicts, and score the new rows before any training on them."""
    network, edits = dataset.task.adapt_network(state.network, state.task, seed)
    adapted = state.with_network(network)
    adapted.clear_best()
    if state.model_selection.get_selected_network(state):
        adapted.set_best(state.adapt_best(dataset.task, seed), state.progress.best_loss)
    attach_dataset(adapted, dataset)
    if isinstance(dataset, SupportsOnlineEvaluation):
        summary = adapted.progress.dataset_summary
        metrics = summary.online_metrics.add_losses(*dataset.evaluate_new_rows(adapted.build_model()))
        adapted.progress.dataset_summary = replace(summary, online_metrics=metrics)
    return adapted, edits


def _is_much_harder(before: TrainingState, after: TrainingState) -> bool:
    threshold = DISTRIBUTION_SHIFT_THRESHOLD * after.task.spec.loss_resolution
    return after.compute_quick_loss(after.task.excerpt) > before.compute_quick_loss(before.task.excerpt) + threshold


def _update_history(before: TrainingState, after: TrainingState, change: DataChange) -> None:
    """Reset or shift the parts of `after.progress` that were measured on the previous data."""
    progress = after.progress
    if not change.is_exact:
        rewind_schedule(progress, DATA_REWIND_FACTOR)
    if change.has_distribution_shift:
        rewind_schedule_for_distribution_shift(progress)
        scale_epoch_count(progress, 0.0)
    if change.has_distribution_shift or change.is_novel:
        reset_curve(progress)
        reset_growth(progress)
        cancel_edit_evaluation(progress)
        run_evaluation(after)
    elif change.has_new_validation:  # carry the trend over, so that the growth planner need not start again
        shift = after.compute_validation_loss() - before.compute_validation_loss()
        shift_curve(progress, shift)
        shift_growth_trial(progress, shift)
        shift_edit_evaluation(progress, shift)
