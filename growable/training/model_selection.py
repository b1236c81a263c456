"""The strategy that decides which weights a run keeps and predicts with. Each task's spec names one.

`status` calls a strategy without loading torch, so this module and the implementations import the state lazily.
"""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

from growable.runtime.edit_evaluation import LossPoint
from growable.runtime.status import Diagnosis
from growable.surgery.edits import Edit
from growable.training.progress import Progress
lazy from growable.model.state import ModelState
lazy from growable.policy.schema import Policy
lazy from growable.runtime.protocols import StateChange
lazy from growable.training.state import TrainingState
lazy from growable.training.task import Dataset
lazy from growable.training.task_spec import TaskSpec

BEST_PREFIX = "best"  # of the snapshot arrays that hold `TrainingState.best`
NOVELTY_THRESHOLD = 0.25  # the fraction of unseen data above which a dataset counts as new


class DataChange(NamedTuple):
    """How a new dataset differs from the previous one."""

    edits: Sequence[Edit]  # that adapted the network's inputs and outputs to it
    is_append: bool
    is_novel: bool  # its novelty exceeds `NOVELTY_THRESHOLD`
    has_new_validation: bool
    has_distribution_shift: bool
    seed: int

    @property
    def is_exact(self) -> bool:
        return all(edit.exact for edit in self.edits)


class ModelSelection(Protocol):
    """Stateless: the `on_` methods modify the `TrainingState` that they are given, except where they return one."""

    training_only_arrays: ClassVar[tuple[str, ...]]  # prefixes of its snapshot arrays that inference does not read

    def get_selected_network(self, state: TrainingState) -> ModelState | None:
        """Return the network that predicts and that edits start from; None means the live averaged weights."""

    def get_selected_loss(self, progress: Progress) -> float | None:
        """Return the validation loss of the result of `get_selected_network`."""

    def compute_evaluation_interval(self, state: TrainingState) -> int:
        """Return the number of timesteps to train on between evaluations."""

    def on_start(self, state: TrainingState) -> None:
        """Initialize a new or fine-tuned run."""

    def on_network_change(self, state: TrainingState) -> None:
        """Discard the best network from before an edit, since restoring it would undo the edit."""

    def on_settings_change(self, state: TrainingState) -> None:
        """React to a change in the policy's `training` section."""

    def on_evaluation(self, state: TrainingState, policy: Policy) -> StateChange[TrainingState] | None:
        """Track the best network. Return a change if training should go back to it."""

    def on_trial_step(self, state: TrainingState) -> StateChange[TrainingState] | None:
        """Like `on_evaluation`, after each step of a `growable try` trial, for which the loop runs no evaluations."""

    def select_state_to_adapt(self, state: TrainingState, dataset: Dataset, is_append: bool) -> TrainingState:
        """Return the state from which training on `dataset` continues."""

    def on_data_change(self, before: TrainingState, after: TrainingState, change: DataChange) -> None:
        """Update `after`, which is `before` adapted to a new dataset. `before` is from `select_state_to_adapt`."""

    def get_trend_points(self, progress: Progress, current_loss: float | None) -> list[LossPoint]:
        """Return the losses that an edit is compared with. `current_loss` is one measured since the last evaluation."""

    def diagnose(self, spec: TaskSpec, progress: Progress, loss: float, step: int) -> Diagnosis | None: ...
