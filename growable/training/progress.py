"""The part of the training state that is plain numbers. This module does not import torch.

Each field of `Progress` is immutable, and is assigned only by the module that is named beside it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from growable.runtime.edit_evaluation import EditEvaluation, PendingEvaluation
from growable.serialization import decode_value

MAX_RESTARTS = 3  # consecutive restarts without improvement, after which early stopping ends training


@dataclass(frozen=True)
class Counters:
    timestep_count: int = 0  # timesteps trained on
    work: float = 0.0  # estimated multiplications; a proxy for training time that is the same on every machine
    epoch_count: float = 0.0  # over the current training data
    cursor: tuple[int, int] = (0, 0)  # a `DataCursor`
    loss_sum: float = 0.0  # exponentially weighted sum of recent training losses
    loss_weight: float = 0.0  # the same sum of their timestep counts

    @property
    def training_loss(self) -> float | None:
        return self.loss_sum / self.loss_weight if self.loss_weight else None


@dataclass(frozen=True)
class Timing:
    """Wall-clock measurements, which differ between otherwise identical runs."""

    seconds: float = 0.0  # spent in training steps
    timesteps_per_second: float | None = None  # over recent steps of the current architecture
    seconds_per_step: float | None = None  # over recent steps


@dataclass(frozen=True)
class ScheduleState:
    step: float = 0.0  # the position in the learning-rate schedule; growth and new data rewind it
    rate_scale: float = 1.0  # multiplies the learning rate; lowered after a divergence or a restart
    is_rate_fixed: bool = False  # the user set the learning rate during the run, so it does not decay
    extra_regularization: float = 0.0  # added by model selection
    settings: dict[str, float | int | str | None] = field(default_factory=dict)  # resolved values, for `status`
    automatic_settings: tuple[str, ...] = ()  # the policy keys whose value is `auto`


class Evaluation(NamedTuple):
    step: int
    work: float
    validation_loss: float
    training_loss: float  # of the same averaged weights, on an excerpt of the training data

    @property
    def generalization_gap(self) -> float:
        return self.validation_loss - self.training_loss


@dataclass(frozen=True)
class LearningCurve:
    evaluations: tuple[Evaluation, ...] = ()  # since the last distribution shift in the data
    start_work: float = 0.0  # `Counters.work` at that shift
    last_timestep_count: int = 0  # `Counters.timestep_count` at the last evaluation

    @property
    def midpoint_evaluation(self) -> Evaluation | None:
        """The last evaluation in the first half of the curve, measured in work."""
        if len(self.evaluations) < 2:
            return None
        midpoint = (self.evaluations[0].work + self.evaluations[-1].work) / 2
        return next(evaluation for evaluation in reversed(self.evaluations) if evaluation.work <= midpoint)


@dataclass(frozen=True)
class EarlyStoppingState:
    start_step: int = 0
    last_improvement_step: int = 0
    reference_loss: float = 0.0  # the validation loss at `last_improvement_step`
    loss_bound: float = 0.0  # the best network's validation loss plus its selection margin
    restart_count: int = 0  # since `last_improvement_step`
    dataset_size: int = 0  # at `start_step`


@dataclass(frozen=True)
class GrowthTrial:
    """An automatic architecture change that has not been evaluated yet."""

    move: str
    undo_snapshot: str
    expected_loss: float  # the validation loss predicted at `end_work` without the change
    end_work: float
    uncertainty: float  # of `expected_loss`


@dataclass(frozen=True)
class GrowthState:
    trial: GrowthTrial | None = None
    failed_moves: dict[str, float] = field(default_factory=dict)  # move -> the work at which it was reverted
    cooldown_end_work: float = 0.0  # no change is proposed before this much work


@dataclass(frozen=True)
class RecoveryState:
    undo_snapshot: str | None = None  # the snapshot before an edit that has not completed a training step


@dataclass(frozen=True)
class EditEvaluationState:
    last_edit_work: float = 0.0  # `Counters.work` at the last evaluated edit
    pending: PendingEvaluation | None = None
    result: EditEvaluation | None = None  # the latest


@dataclass(frozen=True)
class OnlineMetrics:
    """Losses on data that arrived during the run, each measured before the network trained on that data."""

    timestep_count: int = 0
    losses: dict[str, float] = field(default_factory=dict)  # the means of "loss" and of each baseline

    def add_losses(self, timestep_count: int, losses: Mapping[str, float]) -> OnlineMetrics:
        total_count = self.timestep_count + timestep_count
        weight = timestep_count / max(total_count, 1)
        means = {name: (1 - weight) * self.losses.get(name, 0.0) + weight * loss for name, loss in losses.items()}
        return OnlineMetrics(total_count, self.losses | means)


@dataclass(frozen=True)
class DatasetSummary:
    """What the schedule and `status` need from the `Dataset`, which a snapshot does not store."""

    checksum: str = ""
    size: int = 0
    item_length: float = 0.0
    baselines: dict[str, float] = field(default_factory=dict)
    online_metrics: OnlineMetrics = field(default_factory=OnlineMetrics)


@dataclass(frozen=True)
class FineTuningOrigin:
    """The field names are the keys of `origin` in the JSON status."""

    name: str  # NAME@SNAPSHOT of the source run
    step: int
    first_loss: float  # on this run's validation data, before fine-tuning
    old_loss_before: float  # on the source run's validation data, before fine-tuning
    old_loss: float  # on the source run's validation data, at the last measurement


@dataclass(slots=True)
class Progress:
    counters: Counters = Counters()  # step_runner
    timing: Timing = Timing()  # step_runner
    schedule: ScheduleState = field(default_factory=ScheduleState)  # schedule
    curve: LearningCurve = LearningCurve()  # learning_curve
    best_loss: float | None = None  # state; the validation loss of `TrainingState.best`
    early_stopping: EarlyStoppingState = EarlyStoppingState()  # early_stopping
    growth: GrowthState = field(default_factory=GrowthState)  # growth_planner
    recovery: RecoveryState = RecoveryState()  # recovery
    edit_evaluation: EditEvaluationState = EditEvaluationState()  # edit_evaluation
    dataset_summary: DatasetSummary = field(default_factory=DatasetSummary)  # dataset_change
    fine_tuning: FineTuningOrigin | None = None  # fine_tuning

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> Progress:
        return decode_value(Progress, record["progress"])

    @property
    def is_converged(self) -> bool:
        return self.early_stopping.restart_count >= MAX_RESTARTS

    def drop_snapshot_references(self) -> Progress:
        """Return a copy that names no snapshot, for a run with another history."""
        return replace(
            self,
            growth=replace(self.growth, trial=None),
            recovery=RecoveryState(),
            edit_evaluation=replace(self.edit_evaluation, pending=None, result=None),
        )
