"""Detects divergence and keeps the state to recover from, in memory and in `Progress.recovery`."""

import math

import torch

from growable.model.state import WEIGHTS
from growable.training.progress import Progress, RecoveryState
from growable.training.schedule import scale_learning_rate
from growable.training.state import TrainingState

DIVERGENCE_CHECK_INTERVAL = 16  # steps
DIVERGENCE_RATE_FACTOR = 0.25  # multiplies the learning rate at each divergence
MAX_DIVERGENCES = 6
DIVERGENCE_RESET_STEPS = 500  # healthy steps after which `divergence_count` is reset
NON_FINITE_REASON = "a weight is no longer a finite number"


def is_finite(state: TrainingState) -> bool:
    tensors = [tensor for group in state.network.tensor_groups.values() for tensor in group.values()]
    return bool(torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors]).isfinite().all())


def set_undo_snapshot(progress: Progress, snapshot: str | None) -> None:
    """Record the snapshot to restore if the next training step cannot run."""
    progress.recovery = RecoveryState(snapshot)


class DivergenceMonitor:
    def __init__(self, state: TrainingState) -> None:
        self.divergence_count = 0
        self._restored_step = 0
        self.mark_healthy(state)

    def mark_healthy(self, state: TrainingState) -> TrainingState:
        """Keep a copy of `state` as the one to restore, and return the copy."""
        self._healthy_state = state.copy()
        worst_baseline = max(state.progress.dataset_summary.baselines.values(), default=math.inf)
        self._reference_loss = state.progress.counters.training_loss or worst_baseline
        if abs(state.step - self._restored_step) > DIVERGENCE_RESET_STEPS:
            self.divergence_count = 0
        return self._healthy_state

    def detect_divergence(self, state: TrainingState, check_tensors: bool) -> str | None:
        """Return why `state` has diverged, or None. With `check_tensors`, also scan the weights and moments."""
        loss = state.progress.counters.training_loss or 0.0
        resolution = state.task.spec.loss_resolution
        if not math.isfinite(loss):
            return f"the training loss became {loss}"
        if check_tensors and not is_finite(state):
            return NON_FINITE_REASON
        if loss < 1.15 * self._reference_loss + 10 * resolution:
            return None
        # Harder data raises the training loss too. Only fixed data shows whether the network got worse.
        current_loss = state.compute_quick_loss(state.task.excerpt, WEIGHTS)
        healthy_loss = self._healthy_state.compute_quick_loss(self._healthy_state.task.excerpt, WEIGHTS)
        if not current_loss < 1.3 * healthy_loss + 30 * resolution:
            return f"the loss jumped from {healthy_loss:.3f} to {current_loss:.3f}"
        self._reference_loss = loss
        return None

    def restore_last_healthy(self) -> TrainingState:
        """Return a copy of the last healthy state, with a lower learning rate."""
        self.divergence_count += 1
        self._restored_step = self._healthy_state.step
        state = self._healthy_state.copy()
        scale_learning_rate(state.progress, DIVERGENCE_RATE_FACTOR)
        return state
