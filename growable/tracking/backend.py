"""A user's model, optimizers and schedulers as a run's backend, and the evaluation of edits from training losses."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from growable.nn.outcome import Outcome
from growable.paths import RunPaths
from growable.policy.parser import Document
from growable.runtime.edit_evaluation import (
    EditEvaluation,
    LossPoint,
    PendingEvaluation,
    adds_nodes,
    fit_trend,
    update_evaluation,
)
from growable.runtime.messages import CullRequest
from growable.runtime.protocols import ChangeCause, StateChange
from growable.runtime.status import RunStatus
from growable.surgery.edits import Edit
from growable.tasks.external.offline_backend import ExternalBackend
from growable.tasks.external.schema import INITIAL_POLICY, TrackerPolicy, pin_tracker_layers, plan_tracker_edits
from growable.tasks.external.state import TrackerState, extract_tensors, insert_tensors
from growable.tracking.adapters import ModelAdapter
from growable.tracking.hooks import StateHookRegistry
from growable.tracking.state import TrainingObjects

# Each point of the loss curve is the mean over a window of steps, which grows with the run.
MIN_WINDOW_STEPS = 10
WINDOW_FRACTION = 0.08  # of all steps so far
MAX_WINDOW_SAMPLES = 128
MAX_CURVE_POINTS = 64
RELATIVE_LOSS_RESOLUTION = 0.02


def compute_finite_mean(losses: Sequence[Tensor | float]) -> float | None:
    """Return the mean of the finite `losses`, or None if there are none. Synchronizes with the device once."""
    tensors = [loss for loss in losses if isinstance(loss, Tensor)]
    values = torch.stack(tensors).tolist() if tensors else []
    values += [loss for loss in losses if not isinstance(loss, Tensor)]
    finite_values = [value for value in values if math.isfinite(value)]
    return sum(finite_values) / len(finite_values) if finite_values else None


class TrainingLossEvaluator:
    """Compares the loss after an edit with the trend before it.

    Cost is measured in steps. Time after the edit is converted to steps at the speed from before the edit.
    """

    def __init__(self) -> None:
        self.reset_history()

    def reset_history(self) -> None:
        """Discard the loss curve and any pending evaluation, as a rollback requires."""
        self.pending: PendingEvaluation | None = None
        self.result: EditEvaluation | None = None
        self._curve: list[LossPoint] = []
        self._last_edit_step = 0
        self._seconds_per_step = 0.0
        self._start_window(None)

    def _start_window(self, step: int | None) -> None:
        """If `step` is None, the window starts at the next recorded loss."""
        self._window_start_step = step
        self._window_start_time = time.monotonic()
        self._window_losses: list[Tensor | float] = []

    def record_loss(self, step: int, loss: Tensor | float) -> EditEvaluation | None:
        """Add one training loss, and return the pending edit's evaluation if there is a new one."""
        if self._window_start_step is None:
            self._start_window(step)
        assert self._window_start_step is not None
        window_size = max(MIN_WINDOW_STEPS, WINDOW_FRACTION * step)
        window_steps = step - self._window_start_step
        sampling_stride = 1 + window_size // MAX_WINDOW_SAMPLES
        if window_steps % sampling_stride == 0:
            self._window_losses.append(loss)
        if window_steps < window_size:
            return None
        mean_loss = compute_finite_mean(self._window_losses)
        self._seconds_per_step = (time.monotonic() - self._window_start_time) / window_steps
        self._start_window(step)
        if mean_loss is None:
            return None
        self._curve = [*self._curve, LossPoint(step - window_steps / 2, mean_loss)][-MAX_CURVE_POINTS:]
        if (pending := self.pending) is None:
            return None
        elapsed_seconds = time.monotonic() - pending.seconds
        elapsed_steps = step - pending.step
        seconds_to_window_center = elapsed_seconds * (1 - window_steps / 2 / elapsed_steps)
        cost = pending.step - pending.work + seconds_to_window_center * (pending.cost_per_second or 0)
        self.pending, result = update_evaluation(pending, cost, mean_loss, elapsed_seconds, elapsed_steps, False)
        self.result = result or self.result
        return result

    def start_evaluation(self, step: int, edits: list[Edit], undo_id: str, snapshot_id: str) -> None:
        """Start to evaluate `edits`, which lie between the snapshots `undo_id` and `snapshot_id`."""
        self.pending = None
        self.result = None
        if self._curve and self._seconds_per_step:
            last_point = self._curve[-1]
            resolution = RELATIVE_LOSS_RESOLUTION * abs(last_point.loss)
            self.pending = PendingEvaluation(
                edit="; ".join(edit.description for edit in edits),
                entry=snapshot_id,
                undo=undo_id,
                trend=fit_trend(self._curve, 0, self._last_edit_step, resolution),
                work=last_point.cost,
                seconds=time.monotonic(),
                step=step,
                seconds_per_step=self._seconds_per_step,
                cost_per_second=1 / self._seconds_per_step,
                has_new_nodes=adds_nodes(edits),
            )
        self._last_edit_step = step
        self._start_window(None)


class TrackerBackend(ExternalBackend):
    """Edits modify the model in place, so a commit that fails after an edit installs the previous state again."""

    def __init__(self, run: RunPaths, adapter: ModelAdapter, objects: TrainingObjects, resume: bool) -> None:
        super().__init__(run)
        self.adapter = adapter
        self.objects = objects
        self.evaluator = TrainingLossEvaluator()
        self.loads_weights = resume  # if False, `install` takes only the step and the training loss
        self.step = 0
        self.training_loss: float | None = None
        self.last_outcome: Outcome | None = None
        self.restore_warnings: list[str] = []  # from the last restored snapshot
        self.pending_culls: tuple[CullRequest, ...] = ()
        self._state_hooks = StateHookRegistry()

    @property
    def state(self) -> TrackerState:
        tree, tensors = extract_tensors(self.objects.collect_state_dicts())
        return TrackerState(
            tree=tree,
            tensors=tensors,
            architecture=self.adapter.architecture,
            network=self.adapter.export_network(self.step),
            parameters=self.objects.parameter_count,
            training_loss=self.training_loss,
            is_live=True,
        )

    def preserve_state(self) -> TrackerState:
        """Edits change the user's tensors in place."""
        return self.state.copy()

    def create_state(self) -> tuple[TrackerState, Document[TrackerPolicy]]:
        self.adapter.measure_nodes()
        text = pin_tracker_layers(INITIAL_POLICY, self.run.policy_path, self.adapter.architecture)
        return self.state, self.parse_policy(text)

    def install_state(self, state: TrackerState, document: Document[TrackerPolicy]) -> None:
        if state.is_live:
            return
        old_architecture = self.adapter.architecture
        if self.loads_weights:
            with self.adapter.restore_around(state):
                state_dicts = insert_tensors(state.tree, state.tensors)
                self.restore_warnings = self.objects.load_state_dicts(state_dicts)
            self.pending_culls = state.pending_culls
        self.step = state.step
        self.training_loss = state.training_loss
        if (architecture := self.adapter.architecture) != old_architecture:
            self.restore_warnings.insert(0, f"the architecture was restored to {architecture} from {old_architecture}")
            self._state_hooks.register_hooks(self.adapter.stateful_modules, None)

    def reserve_node_ids(self, next_node: int) -> None:
        self.adapter.reserve_node_ids(next_node)

    def prepare_policy_change(
        self, before: Document[TrackerPolicy], after: Document[TrackerPolicy]
    ) -> StateChange[TrackerState]:
        edits = plan_tracker_edits(self.adapter.architecture, before, after)
        layer_edits = [edit for edit in edits if edit.layer]
        setting_edits = [edit for edit in edits if not edit.layer]
        if not layer_edits:
            return StateChange(self.state, setting_edits)
        outcome = self.adapter.apply_edits(layer_edits, self.step)
        change = self._record_outcome(outcome)
        self._state_hooks.register_hooks(self.adapter.stateful_modules, outcome.carry)
        return replace(change, edits=change.edits + setting_edits)

    def prepare_cull(
        self, document: Document[TrackerPolicy], request: CullRequest, by_rule: bool
    ) -> StateChange[TrackerState]:
        return self._record_outcome(self.adapter.cull_nodes(request, self.step))

    def _record_outcome(self, outcome: Outcome) -> StateChange[TrackerState]:
        self.last_outcome = outcome
        return StateChange(self.state, outcome.edits, output_change=outcome.change)

    def start_edit_evaluation(
        self,
        before: TrackerState,
        change: StateChange[TrackerState],
        cause: ChangeCause,
        undo_id: str,
        snapshot_id: str,
    ) -> None:
        if edits := [edit for edit in change.edits if edit.layer and edit.kind != "rename"]:
            self.evaluator.start_evaluation(self.step, edits, undo_id, snapshot_id)

    def measure_nodes(self) -> None:
        self.adapter.measure_nodes()
        self._state_hooks.remove_unused_hooks(self.adapter.stateful_modules)

    def build_status(self, loss: float | None) -> RunStatus:
        pending = self.evaluator.pending
        return replace(
            RunStatus.from_architecture(self.adapter.architecture),
            step=self.step,
            parameters=self.objects.parameter_count,
            effect=self.evaluator.result,
            watching=pending.edit if pending and not pending.reported_verdict else None,
            settings=self.objects.optimizer_settings,
            validation_loss=loss,
            training_loss=self.training_loss,
        )

    def close(self) -> None:
        self._state_hooks.remove_all_hooks()
