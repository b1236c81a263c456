"""Resolves each `auto` training setting, and maintains `Progress.schedule`. docs/training.md gives the reasons."""

import math
from dataclasses import replace

from growable.model.architecture import Architecture
from growable.policy.planner import GPU_STEP_MULTIPLIER
from growable.policy.schema import Policy, TrainingSettings
from growable.training.hyperparameters import StepHyperparameters
from growable.training.progress import Progress
from growable.training.state import TrainingState
from growable.training.task_spec import TrainingSpec

# Optimizer -> the initial learning rate, and the step count after which it decays as 1/√steps.
SCHEDULES = {"muon": (0.05, 50.0), "adamw": (0.012, 600.0), "adagrad": (0.1, math.inf)}
AVERAGING_FRACTION = 0.15  # the length of the weights' moving average, as a fraction of the schedule step
MIN_SCHEDULE_STEP = 100  # a rewind stops here, since the first learning rates are too high for a trained network
MAX_FINE_TUNING_SCHEDULE_STEP = 200  # the latest schedule step at which a fine-tuned run starts
MAX_SHIFTED_SCHEDULE_STEP = 2000  # the latest schedule step after a distribution shift
GROWTH_REWIND_FACTOR = 0.35  # multiplies the schedule step when a network doubles
DATA_REWIND_FACTOR = 0.1  # multiplies it when new data invalidates what the network has learned
RATE_RECOVERY_FACTOR = 1.01  # multiplies a lowered `rate_scale` at each evaluation
MIN_STEP_MACS = 5e8  # multiplications in a forward pass, below which a step is mostly overhead
DEFAULT_BATCH_SIZE = 128
EMBEDDING_LEARNING_RATE = 0.08
DECAY_SEGMENT_COUNT = 3  # partitions of the data, whose updates a sparse embedding forgets one at a time


def resolve_auto[T: (int, float)](setting: T | str, default: T) -> T:
    return default if isinstance(setting, str) else setting


def update_hyperparameters(state: TrainingState, policy: Policy) -> StepHyperparameters:
    """Return the next step's hyperparameters, and record them so that `status` does not need the policy."""
    progress = state.progress
    is_gpu = state.network.device.type == "cuda"
    hyperparameters = compute_hyperparameters(
        policy.training, state.architecture, progress, state.step, is_gpu, state.task.spec
    )
    declared = (*vars(policy.training).items(), ("layers", policy.layers))
    progress.schedule = replace(
        progress.schedule,
        settings={
            "learning_rate": hyperparameters.learning_rate,
            "batch": hyperparameters.batch_size,
            "window": hyperparameters.window,
            "dropout": hyperparameters.dropout,
            "optimizer": hyperparameters.optimizer,
        },
        automatic_settings=tuple(key for key, value in declared if value == "auto"),
    )
    return hyperparameters


def compute_hyperparameters(
    training: TrainingSettings,
    architecture: Architecture,
    progress: Progress,
    step: int,
    is_gpu: bool,
    spec: TrainingSpec,
) -> StepHyperparameters:
    schedule = progress.schedule
    item_length = progress.dataset_summary.item_length
    batch_size, window = _resolve_batch_shape(training, architecture, progress, is_gpu, spec)
    timesteps_per_batch = batch_size * (item_length or window)

    auto_rate, decay_steps = SCHEDULES[training.optimizer]
    auto_rate *= spec.learning_rate_scale
    if decay_steps < math.inf:  # a larger batch has less gradient noise, and allows a higher rate
        auto_rate *= min(1.4, max(0.25, math.sqrt(timesteps_per_batch / 2048)))
    if architecture.sparse_parameter_count and training.optimizer == "muon":
        auto_rate *= 0.65
    base_rate = resolve_auto(training.learning_rate, auto_rate) * schedule.rate_scale
    decay = math.sqrt(1 + schedule.step / decay_steps)
    if schedule.is_rate_fixed:
        base_rate *= decay
    embedding_scale = min(1.0, base_rate / auto_rate)  # a lowered rate applies to sparse embeddings too

    epoch_count = progress.counters.epoch_count
    next_epoch_count = epoch_count + timesteps_per_batch / progress.dataset_summary.size
    ends_segment = DECAY_SEGMENT_COUNT * next_epoch_count >= int(DECAY_SEGMENT_COUNT * epoch_count) + 1
    averaged_steps = max(schedule.step, min(step, MIN_SCHEDULE_STEP))
    if progress.fine_tuning:  # the source run's weights should leave the average quickly
        averaged_steps = min(averaged_steps, step - progress.fine_tuning.step)

    regularization = compute_regularization(architecture, progress)
    auto_weight_decay = 0.0 if training.optimizer == "adagrad" else 0.02 + 0.08 * regularization
    auto_dropout = min(0.5, 0.1 * regularization) if regularization > 0.2 else 0.0
    return StepHyperparameters(
        optimizer=training.optimizer,
        learning_rate=base_rate / decay,
        weight_decay=resolve_auto(training.weight_decay, auto_weight_decay),
        dropout=resolve_auto(training.dropout, auto_dropout),
        clip_norm=training.clip.norm,
        clip_value=training.clip.value,
        averaging_weight=1 / (1 + AVERAGING_FRACTION * averaged_steps),
        embedding_learning_rate=EMBEDDING_LEARNING_RATE * embedding_scale,
        forgetting_fraction=embedding_scale if ends_segment else 0.0,
        batch_size=batch_size,
        window=window,
        timesteps_per_batch=timesteps_per_batch,
        is_stateful=not item_length,
        precision=training.precision,
        seed=training.seed,
    )


def _resolve_batch_shape(
    training: TrainingSettings, architecture: Architecture, progress: Progress, is_gpu: bool, spec: TrainingSpec
) -> tuple[int, int]:
    """Return the batch size and the window."""
    summary = progress.dataset_summary
    trained_count = progress.counters.timestep_count
    multiplier = GPU_STEP_MULTIPLIER if is_gpu else 1
    max_timesteps = max(spec.min_step_timesteps, 1 << (summary.size // 48).bit_length() >> 1)
    timesteps = min(_choose_timesteps_per_step(architecture, trained_count) * multiplier, max_timesteps)
    if training.batch == "auto":
        # The window grows, not the batch size: that would move each sequence's start, and so repeat some data.
        auto_window = timesteps // max(1, min(DEFAULT_BATCH_SIZE * multiplier, max_timesteps // 32))
    else:
        auto_window = 64 if trained_count >= 8e6 else 32
    max_period = max(layer.every for layer in architecture.layers)
    auto_window = 256 if summary.item_length else max(auto_window, min(8 * max_period, 1024))
    window = resolve_auto(training.window, auto_window)
    min_batch_size = 16 if timesteps > 512 else 4
    auto_batch_size = min(max(round(timesteps / (summary.item_length or window)), min_batch_size), 1024)
    return resolve_auto(training.batch, auto_batch_size), window


def _choose_timesteps_per_step(architecture: Architecture, trained_count: int) -> int:
    """Small batches learn fastest at first. Large ones are more efficient later, and in tiny or large networks."""
    timesteps = 2048 if trained_count < 1e6 else 4096 if trained_count < 4e6 else 8192
    timesteps = max(timesteps, min(4096, 1 << int(MIN_STEP_MACS / architecture.macs_per_timestep).bit_length()))
    if architecture.parameter_count > 1.5e6:
        timesteps = max(timesteps, 4096 if architecture.parameter_count < 2 * architecture.macs_per_timestep else 8192)
    return timesteps


def compute_regularization(architecture: Architecture, progress: Progress) -> float:
    """Zero in the first epoch. It rises with each doubling of the epochs, faster in a network large for its data."""
    capacity = min(architecture.parameter_count / max(progress.dataset_summary.size, 1), 4.0) ** 0.5
    doublings = math.log2(max(1.0, min(progress.counters.epoch_count, 256)))
    return max(0.0, 0.33 * capacity * doublings + progress.schedule.extra_regularization)


def advance_schedule(progress: Progress) -> None:
    progress.schedule = replace(progress.schedule, step=progress.schedule.step + 1)


def scale_learning_rate(progress: Progress, factor: float) -> None:
    """Multiply `rate_scale` by `factor`, up to 1."""
    progress.schedule = replace(progress.schedule, rate_scale=min(1.0, progress.schedule.rate_scale * factor))


def set_extra_regularization(progress: Progress, strength: float) -> None:
    progress.schedule = replace(progress.schedule, extra_regularization=strength)


def reset_schedule(progress: Progress) -> None:
    """Return to the highest learning rate that suits a trained network, with no extra regularization."""
    step = min(progress.schedule.step, MIN_SCHEDULE_STEP)
    progress.schedule = replace(progress.schedule, step=step, rate_scale=1.0, extra_regularization=0.0)


def start_fine_tuning_schedule(progress: Progress, source: Progress) -> None:
    progress.schedule = replace(progress.schedule, step=min(source.schedule.step, MAX_FINE_TUNING_SCHEDULE_STEP))


def apply_rate_change(progress: Progress, before: TrainingSettings, after: TrainingSettings, step: int) -> None:
    """Make a learning rate or an optimizer that the user changed at `step` take effect as written."""
    if (after.optimizer, after.learning_rate) != (before.optimizer, before.learning_rate):
        progress.schedule = replace(progress.schedule, rate_scale=1.0)
    if after.learning_rate != before.learning_rate:
        progress.schedule = replace(progress.schedule, is_rate_fixed=after.learning_rate != "auto" and step > 0)


def rewind_schedule(progress: Progress, factor: float, max_step: float = math.inf) -> None:
    step = progress.schedule.step
    step = max(step * factor, min(step, MIN_SCHEDULE_STEP))
    progress.schedule = replace(progress.schedule, step=min(step, max_step))


def rewind_schedule_for_growth(progress: Progress, before: Architecture, after: Architecture) -> None:
    """New nodes need a higher learning rate and a shorter moving average than the schedule has reached."""
    doublings = math.log2(after.macs_per_timestep / before.macs_per_timestep)
    rewind_schedule(progress, GROWTH_REWIND_FACTOR ** min(1.5, max(0.0, doublings)))


def rewind_schedule_for_distribution_shift(progress: Progress) -> None:
    rewind_schedule(progress, DATA_REWIND_FACTOR, MAX_SHIFTED_SCHEDULE_STEP)
    set_extra_regularization(progress, 0.0)
