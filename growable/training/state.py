"""The training state: everything that a snapshot stores and that the next step depends on."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import torch

from growable.checkpoint.store import Arrays, Record
from growable.checkpoint.tensors import pack_network, unpack_network
from growable.model.architecture import Architecture
from growable.model.forward import FunctionalModel
from growable.model.state import AVERAGE, BASE_EMBEDDING, EMBEDDING_HISTORY, MOMENTUM, VARIANCE, WEIGHTS, ModelState
from growable.runtime.protocols import StateChange
from growable.surgery.edits import Edit
from growable.surgery.importance import CalibrationBatch
from growable.training.device import select_dtype
from growable.training.evaluation import compute_mean_loss
from growable.training.model_selection import BEST_PREFIX, ModelSelection
from growable.training.progress import Progress
from growable.training.task import Batch, Dataset, Examples, Task
from growable.training.task_spec import QUICK_EVALUATION_SIZE, TrainingSpec

SOURCE_KEY = "former"  # the record key and the array prefix of `TrainingState.source_task`
# The prefix of a tensor's path in the best network -> its prefix in a snapshot.
BEST_ARRAY_PREFIXES = {f"{AVERAGE}/": f"{BEST_PREFIX}/", "nodes/": f"{BEST_PREFIX}_nodes/"}
TRAINING_ONLY_ARRAYS = (WEIGHTS, MOMENTUM, VARIANCE, BASE_EMBEDDING, *EMBEDDING_HISTORY, "factors", "carry")
STEP_OVERHEAD = 6e4  # the cost of a timestep apart from its matrix products, in multiplications
# Multiplications for the loss on each side of an edit, or three times as many if that covers all the validation data.
# An exact edit does not change the loss, so there the measurement is only a check.
LOSSY_EDIT_BUDGET = 1e10
EXACT_EDIT_BUDGET = 3e8


def is_needed_for_inference(spec: TrainingSpec, array_name: str) -> bool:
    if array_name.startswith(spec.model_selection.training_only_arrays):
        return False
    return array_name not in TRAINING_ONLY_ARRAYS


def get_warmup_length(architecture: Architecture) -> int:
    """Return the timesteps of context after which a sequence scores nearly as it would in one long stream."""
    return min(2048, 64 * max(layer.every for layer in architecture.layers))


def _pop_arrays(arrays: Arrays, prefix: str, new_prefix: str) -> Arrays:
    """Remove the arrays under `prefix` from `arrays`, and return them under `new_prefix`."""
    paths = [path for path in arrays if path.startswith(prefix)]
    return {new_prefix + path.removeprefix(prefix): arrays.pop(path) for path in paths}


@dataclass
class TrainingState:
    network: ModelState
    task: Task
    progress: Progress
    precision: str = "auto"
    best: ModelState | None = None  # the averaged weights and nodes that model selection keeps; never modified in place
    dataset: Dataset | None = None  # not stored, and loaded only for training
    source_task: Task | None = None  # of the run that this one was fine-tuned from

    @property
    def architecture(self) -> Architecture:
        return self.network.architecture

    @property
    def parameters(self) -> int:
        return self.architecture.parameter_count

    @property
    def step(self) -> int:
        return self.network.step

    @property
    def next_node_id(self) -> int:
        return self.network.next_node_id

    @property
    def validation_id(self) -> str:
        return self.task.validation_id

    @property
    def model_selection(self) -> ModelSelection:
        return self.task.spec.model_selection

    @property
    def evaluated_loss(self) -> float:
        """The validation loss of the network that predicts, at the last evaluation."""
        loss = self.model_selection.get_selected_loss(self.progress)
        return self.progress.curve.evaluations[-1].validation_loss if loss is None else loss

    @property
    def required_snapshots(self) -> frozenset[str]:
        trial = self.progress.growth.trial
        return frozenset(filter(None, [trial.undo_snapshot if trial else None, self.progress.recovery.undo_snapshot]))

    def copy(self) -> TrainingState:
        return self.with_network(self.network.copy())

    def with_network(self, network: ModelState) -> TrainingState:
        return replace(self, network=network, progress=replace(self.progress))

    def pack(self) -> tuple[Record, Arrays]:
        record, arrays = pack_network(self.network)
        task_record, task_arrays = self.task.pack()
        record |= {"task": self.task.name, "progress": asdict(self.progress), "precision": self.precision}
        if self.best:
            best_arrays = pack_network(self.best)[1]
            for prefix, stored_prefix in BEST_ARRAY_PREFIXES.items():
                arrays |= _pop_arrays(best_arrays, prefix, stored_prefix)
        if self.source_task:
            task_record[SOURCE_KEY], source_arrays = self.source_task.pack()
            task_arrays |= _pop_arrays(source_arrays, "", f"{SOURCE_KEY}_")
        return record | task_record, arrays | task_arrays

    @staticmethod
    def unpack(task_class: type[Task], record: Record, arrays: Arrays) -> TrainingState:
        task = task_class.unpack(record, arrays)
        source_arrays = _pop_arrays(arrays, f"{SOURCE_KEY}_", "")
        best_arrays: Arrays = {}
        for prefix, stored_prefix in BEST_ARRAY_PREFIXES.items():
            best_arrays |= _pop_arrays(arrays, stored_prefix, prefix)
        state = TrainingState(unpack_network(record, arrays), task, Progress.from_record(record), record["precision"])
        if source_arrays:
            state.source_task = task_class.unpack(record | record[SOURCE_KEY], source_arrays)
        if best_arrays:
            stored = unpack_network(record, best_arrays)
            best = replace(state.network, tensor_groups=stored.tensor_groups, nodes=stored.nodes)
            state.best = best.to_averaged_state().copy()
        return state

    def set_best(self, network: ModelState | None, loss: float | None) -> None:
        self.best = network
        self.progress.best_loss = loss

    def clear_best(self) -> None:
        self.set_best(None, None)

    def adapt_best(self, task: Task, seed: int) -> ModelState:
        """Return the best network, adapted to `task`."""
        assert self.best is not None
        best = replace(self.best, step=self.step, next_node_id=self.next_node_id)
        return task.adapt_network(best, self.task, seed)[0]

    def restore_best(self) -> TrainingState:
        """Return a copy that continues from the best network, if any. Nodes culled since then regain their ids."""
        if self.best is None:
            return self.copy()
        groups = self.network.tensor_groups | dict.fromkeys((WEIGHTS, AVERAGE), self.best.tensor_groups[AVERAGE])
        network = replace(self.network, tensor_groups=groups, nodes=self.best.nodes)
        return self.with_network(network.copy(self.network.device))

    def get_inference_state(self) -> TrainingState:
        """Return the state whose `network` predicts, and which edits start from."""
        return self.restore_best() if self.model_selection.get_selected_network(self) else self

    def build_model(self, group: str = AVERAGE) -> FunctionalModel:
        """Return the network that predicts, or with another `group` those tensors of the live network."""
        selected = self.model_selection.get_selected_network(self) if group == AVERAGE else None
        device = self.network.device
        network = (selected or self.network).map_tensors(lambda tensor: tensor.to(device))
        return network.to_functional_model(group, select_dtype(self.precision, device))

    def compute_validation_loss(self, examples: Examples | None = None) -> float:
        warmup_length = get_warmup_length(self.architecture)
        examples = self.task.validation if examples is None else examples
        batches = self.task.create_batches(examples, None, 12 * warmup_length, warmup_length)
        return compute_mean_loss(self.task, self.build_model(), batches)

    def create_quick_batches(self, examples: Examples, size: int = QUICK_EVALUATION_SIZE) -> Sequence[Batch]:
        return self.task.create_batches(examples, size, 256, 32)

    def compute_quick_loss(self, examples: Examples, group: str = AVERAGE, size: int = QUICK_EVALUATION_SIZE) -> float:
        """Return the loss on about `size` timesteps of `examples`."""
        return compute_mean_loss(self.task, self.build_model(group), self.create_quick_batches(examples, size))

    def measure_change(
        self, after: TrainingState, edits: list[Edit], force_sample: bool = False
    ) -> StateChange[TrainingState]:
        """Measure both states on the same data. Large networks get a sample of it, to keep the pause short."""
        budget = EXACT_EDIT_BUDGET if all(edit.exact for edit in edits) else LOSSY_EDIT_BUDGET
        macs = max(self.architecture.macs_per_timestep, after.architecture.macs_per_timestep)
        sample_size = round(budget / (macs + STEP_OVERHEAD))
        examples = self.task.validation
        is_sampled = force_sample or 3 * sample_size < min(len(examples), self.task.spec.max_validation_timesteps)

        def compute_loss(state: TrainingState) -> float:
            if is_sampled:
                return state.compute_quick_loss(examples, size=min(QUICK_EVALUATION_SIZE, max(1024, sample_size)))
            return state.compute_validation_loss(examples)

        loss_before = compute_loss(self)
        loss_after = loss_before if after is self else compute_loss(after)
        return StateChange(after, edits, (loss_before, loss_after), is_sampled)

    def create_calibration_batches(self, network: ModelState, size: int | None = None) -> list[CalibrationBatch]:
        """Return `size` timesteps of training data for fitting an edit; by default, what `network` reads quickly."""
        architecture = network.architecture
        size = size or max(
            QUICK_EVALUATION_SIZE if architecture.node_count <= 4096 else QUICK_EVALUATION_SIZE // 2,
            round(min(4e10 / architecture.macs_per_timestep, 4e7 / architecture.node_count)),
        )
        model = network.to_functional_model(dtype=select_dtype(self.precision, network.device))
        warmup_length = get_warmup_length(architecture) // 4
        batches = self.task.create_batches(self.task.excerpt, size, 12 * warmup_length, warmup_length)
        with torch.no_grad():
            return [
                CalibrationBatch(self.task.encode_inputs(model, batch.inputs), batch.loss_mask) for batch in batches
            ]
