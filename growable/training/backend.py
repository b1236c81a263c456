"""The trainer's state as the `ModelBackend` of a `RunController`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from growable.checkpoint.metadata import SnapshotMetadata
from growable.checkpoint.store import Arrays, Record
from growable.errors import Refused
from growable.model.state import AVERAGE, ModelState
from growable.paths import RunPaths
from growable.policy.parser import PolicyDocument, read_policy_text
from growable.policy.schema import Policy
from growable.runtime.controller import RunController
from growable.runtime.edit_evaluation import EditEvaluation
from growable.runtime.messages import CullRequest
from growable.runtime.protocols import ChangeCause, StateChange
from growable.runtime.status import RunStatus
from growable.surgery.operations import compute_weight_change
from growable.training.dataset_change import check_not_truncated, prepare_dataset_change
from growable.training.device import select_device
from growable.training.edit_evaluation import can_affect_loss, start_edit_evaluation
from growable.training.fine_tuning import FineTuningSource, create_fine_tuned_state
from growable.training.growth_planner import cancel_growth_trial
from growable.training.recovery import set_undo_snapshot
from growable.training.schedule import update_hyperparameters
from growable.training.state import TrainingState
from growable.training.status import build_training_status
from growable.training.task import Dataset, PreviousData, SupportsRedaction, TaskRegistry
from growable.training.tensorboard import TensorBoardLogger
from growable.training.thread_pool import get_core_count, set_intra_op_threads
from growable.training.transitions import (
    create_training_state,
    prepare_cull,
    prepare_policy_change,
)

TrainingController = RunController[TrainingState, Policy]


class TrainerBackend:
    state: TrainingState
    _policy: Policy
    _task_name: str | None = None  # never changes once it is set

    def __init__(
        self, run: RunPaths, tasks: TaskRegistry, load_source: Callable[[], FineTuningSource] | None = None
    ) -> None:
        """With `load_source`, a new run is fine-tuned from its result."""
        self.run = run
        self.tasks = tasks
        self.tensorboard = TensorBoardLogger(run.directory / "tensorboard", lambda: self._policy.tensorboard)
        self._load_source = load_source
        # The snapshot id and the weights that the next snapshot's weight change is measured from.
        self._reference_snapshot: str | None = None
        self._reference_weights: ModelState | None = None
        get_core_count()  # initializes this thread's intra-op thread count before another thread lowers the default

    @property
    def step(self) -> int:
        return self.state.step

    def preserve_state(self) -> TrainingState:
        """Every edit returns new tensors, so the pause for an edit needs no copy of the old ones."""
        return self.state

    def parse_policy(self, text: str, path: Path | None = None) -> PolicyDocument:
        return self.tasks.parse_policy(text, path or self.run.policy_path, self._task_name)

    def load_dataset(self, document: PolicyDocument, previous: PreviousData | None, previous_size: int = 0) -> Dataset:
        """`previous_size` is the size of the run's data under `previous.policy`."""
        task_class = self.tasks.get_task_class(document.policy.task)
        dataset = task_class.load_dataset(document, self.run, self.run.directory / "cache", previous)
        if previous and previous.policy.data == document.policy.data:
            check_not_truncated(dataset, previous_size, document.policy.data.train)
        return dataset

    def create_state(self) -> tuple[TrainingState, PolicyDocument]:
        document = self.parse_policy(read_policy_text(self.run.policy_path))
        self._task_name = document.policy.task
        if self._load_source is None:
            return create_training_state(document, self.load_dataset(document, None)), document
        source = self._load_source()
        if source.policy.task != self._task_name:
            source_data = source.state.task.spec.data_name
            new_data = self.tasks.get_task_class(self._task_name).spec.data_name
            raise Refused(
                f"{source.name} is trained on a {source_data}, so a run on a {new_data} cannot be fine-tuned from it."
            )
        dataset = self.load_dataset(document, PreviousData(source.state.task, source.policy, is_other_run=True))
        return create_fine_tuned_state(document, dataset, source), document

    def unpack_state(self, record: Record, arrays: Arrays) -> TrainingState:
        self._task_name = record["task"]
        return TrainingState.unpack(self.tasks.get_task_class(record["task"]), record, arrays)

    def install_state(self, state: TrainingState, document: PolicyDocument) -> None:
        self.state = move_to_device(state, document)
        self._policy = document.policy
        update_hyperparameters(self.state, self._policy)
        if self._reference_weights is None:
            self._reference_weights = _copy_layer_weights(state)

    def reserve_node_ids(self, next_node_id: int) -> None:
        self.state.network.next_node_id = max(self.state.network.next_node_id, next_node_id)

    def prepare_policy_change(self, before: PolicyDocument, after: PolicyDocument) -> StateChange[TrainingState]:
        return self.prepare_policy_change_from(self.state, before, after)

    def prepare_policy_change_from(
        self, state: TrainingState, before: PolicyDocument, after: PolicyDocument
    ) -> StateChange[TrainingState]:
        previous = PreviousData(state.task, before.policy, reusable=state.dataset)
        previous_size = state.progress.dataset_summary.size
        return prepare_policy_change(
            state, before.policy, after, lambda: self.load_dataset(after, previous, previous_size)
        )

    def prepare_cull(self, document: PolicyDocument, request: CullRequest, by_rule: bool) -> StateChange[TrainingState]:
        return prepare_cull(self.state, document.policy.training.seed, request, by_rule)

    def start_edit_evaluation(
        self,
        before: TrainingState,
        change: StateChange[TrainingState],
        cause: ChangeCause,
        undo_snapshot: str,
        edit_snapshot: str,
    ) -> EditEvaluation | None:
        if not any(map(can_affect_loss, change.edits)):
            return None
        set_undo_snapshot(change.state.progress, before.progress.recovery.undo_snapshot or undo_snapshot)
        use_wall_clock = cause is not ChangeCause.AUTOPILOT
        return start_edit_evaluation(before, change, undo_snapshot, edit_snapshot, use_wall_clock)

    def prepare_restore(self, state: TrainingState, document: PolicyDocument) -> StateChange[TrainingState]:
        """Load the snapshot's data only if the run is training."""
        state = move_to_device(state, document)
        cancel_growth_trial(state.progress)
        try:
            return self.prepare_data(state, document) if self.state.dataset else StateChange(state)
        except Refused as error:
            raise Refused(
                f"That snapshot's training data cannot be read, so nothing changed.\n{error}\n"
                "Restore the data; or stop the trainer, roll back, and then name other data in the policy."
            ) from None

    def prepare_data(self, state: TrainingState, document: PolicyDocument) -> StateChange[TrainingState]:
        """Return `state` with the dataset that `document` names."""
        previous = PreviousData(state.task, document.policy, reusable=self.state.dataset)
        dataset = self.load_dataset(document, previous, state.progress.dataset_summary.size)
        return prepare_dataset_change(state, dataset, document.policy.training.seed)

    def build_status(self, loss: float | None) -> RunStatus:
        state = self.state
        return build_training_status(
            state.task.name, state.task.spec, state.architecture, state.progress, state.step, loss
        )

    def annotate_snapshot(self, entry: SnapshotMetadata, state: TrainingState) -> Record:
        sample = state.task.format_preview(state.get_inference_state().network, state.precision)
        redacted_sample = state.task.redact(sample) if isinstance(state.task, SupportsRedaction) else sample
        annotations: Record = {"sample": sample, "redacted_sample": redacted_sample}
        if not entry.branch:
            weights = _copy_layer_weights(state)
            since, reference_weights = self._reference_snapshot, self._reference_weights
            self._reference_snapshot = entry.id
            self._reference_weights = weights
            if reference_weights and entry.parent:
                layers = compute_weight_change(reference_weights, weights)
                annotations["weight_change"] = {"since": since or entry.parent, "layers": layers}
        return annotations

    def initialize_writer_thread(self) -> None:
        set_intra_op_threads(1)

    def on_event(self, total_steps: int, message: str) -> None:
        self.tensorboard.log_text(total_steps, message)

    def close(self) -> None:
        self.tensorboard.close()


def move_to_device(state: TrainingState, document: PolicyDocument) -> TrainingState:
    device = select_device(document.policy.training.device)
    return state if state.network.device == device else replace(state, network=state.network.copy(device))


def _copy_layer_weights(state: TrainingState) -> ModelState:
    """Return the averaged weights without the embeddings, on the CPU."""
    network = state.network.to_averaged_state()
    specs = state.architecture.parameter_specs
    weights = {key: weight for key, weight in network.weights.items() if not specs[key].embedding}
    return replace(network, tensor_groups={AVERAGE: weights}).copy("cpu")
