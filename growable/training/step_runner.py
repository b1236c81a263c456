"""Runs training steps and evaluations. It reads no file but the training data, and no decision depends on a clock."""

import time
from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from growable.policy.schema import Policy
from growable.training.learning_curve import add_evaluation
from growable.training.progress import Evaluation, Progress
from growable.training.schedule import (
    RATE_RECOVERY_FACTOR,
    advance_schedule,
    scale_learning_rate,
    update_hyperparameters,
)
from growable.training.state import STEP_OVERHEAD, TrainingState
from growable.training.train_step import StepExecutor

LOSS_DECAY = 0.96  # per step, in the moving average of the training loss


class StepRunner:
    def __init__(self, executor: StepExecutor | None = None) -> None:
        self.executor = executor or StepExecutor()
        self._pending_losses: list[tuple[Tensor, int]] = []  # each step's summed loss and timestep count
        self._step_timings: deque[tuple[int, float]] = deque(maxlen=256)  # each step's timestep count and seconds

    def reset(self) -> None:
        """Call when anything but a step has changed the state, or before training another state."""
        self._pending_losses.clear()
        self._step_timings.clear()
        self.executor.reset_buffers()

    def run_step(self, state: TrainingState, policy: Policy) -> None:
        start_time = time.perf_counter()
        progress = state.progress
        counters = progress.counters
        hyperparameters = update_hyperparameters(state, policy)
        assert state.dataset is not None
        batch, cursor = state.dataset.next_batch(
            counters.cursor, hyperparameters.batch_size, hyperparameters.window, hyperparameters.seed
        )
        timestep_count = int(batch.loss_mask.sum())
        loss = self.executor.run_step(state.task, state.network, batch, hyperparameters)
        self._pending_losses.append((loss, timestep_count))
        advance_schedule(progress)
        progress.counters = replace(
            counters,
            cursor=cursor,
            timestep_count=counters.timestep_count + timestep_count,
            epoch_count=counters.epoch_count + timestep_count / progress.dataset_summary.size,
            work=counters.work + timestep_count * (state.architecture.macs_per_timestep + STEP_OVERHEAD),
        )
        duration = time.perf_counter() - start_time
        self._step_timings.append((timestep_count, duration))
        progress.timing = replace(progress.timing, seconds=progress.timing.seconds + duration)

    def sync_metrics(self, state: TrainingState) -> None:
        """Update the training loss and the speed. This synchronizes with the device, so `run_step` does not do it."""
        if not self._pending_losses:
            return
        progress = state.progress
        loss_tensors, timestep_counts = zip(*self._pending_losses)
        self._pending_losses.clear()
        start_time = time.perf_counter()
        losses = torch.stack(loss_tensors).tolist()
        wait_seconds = time.perf_counter() - start_time  # a GPU was still running those steps

        loss_sum = progress.counters.loss_sum
        loss_weight = progress.counters.loss_weight
        for loss, timestep_count in zip(losses, timestep_counts):
            loss_sum = LOSS_DECAY * loss_sum + loss
            loss_weight = LOSS_DECAY * loss_weight + timestep_count
        progress.counters = replace(progress.counters, loss_sum=loss_sum, loss_weight=loss_weight)

        last_count, last_duration = self._step_timings[-1]
        self._step_timings[-1] = last_count, last_duration + wait_seconds
        recent_seconds = sum(duration for _, duration in self._step_timings)
        progress.timing = replace(
            progress.timing,
            seconds=progress.timing.seconds + wait_seconds,
            timesteps_per_second=sum(count for count, _ in self._step_timings) / recent_seconds,
            seconds_per_step=recent_seconds / len(self._step_timings),
        )


def scale_epoch_count(progress: Progress, factor: float) -> None:
    progress.counters = replace(progress.counters, epoch_count=progress.counters.epoch_count * factor)


def reset_cursor(progress: Progress) -> None:
    progress.counters = replace(progress.counters, cursor=(0, 0))


def reset_speed(progress: Progress) -> None:
    progress.timing = replace(progress.timing, timesteps_per_second=None)


def is_evaluation_due(state: TrainingState) -> bool:
    trained_count = state.progress.counters.timestep_count - state.progress.curve.last_timestep_count
    return trained_count >= state.model_selection.compute_evaluation_interval(state)


def run_evaluation(state: TrainingState) -> Evaluation:
    """Evaluate the live averaged weights, and add the result to the learning curve."""
    live_state = replace(state, best=None)
    evaluation = Evaluation(
        state.step,
        state.progress.counters.work,
        live_state.compute_validation_loss(),
        live_state.compute_quick_loss(state.task.excerpt),
    )
    add_evaluation(state.progress, evaluation)
    scale_learning_rate(state.progress, RATE_RECOVERY_FACTOR)
    return evaluation
