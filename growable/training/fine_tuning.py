"""Fine-tuning: a new run that starts from another run's weights, and how much it forgets of that run's data."""

from dataclasses import replace
from typing import NamedTuple

from growable.errors import Refused
from growable.model.forward import RecurrentState
from growable.model.state import AVERAGE, BASE_EMBEDDING, EMBEDDING_HISTORY, WEIGHTS, ModelState
from growable.policy.parser import PolicyDocument
from growable.policy.schema import Policy
from growable.training.dataset_change import attach_dataset
from growable.training.progress import FineTuningOrigin, Progress
from growable.training.schedule import start_fine_tuning_schedule
from growable.training.state import TrainingState
from growable.training.step_runner import run_evaluation
from growable.training.task import Dataset, SupportsFineTuning, SupportsReadoutInitialization
from growable.training.transitions import redesign_state


class FineTuningSource(NamedTuple):
    name: str  # NAME@SNAPSHOT
    state: TrainingState
    policy: Policy


def create_fine_tuned_state(document: PolicyDocument, dataset: Dataset, source: FineTuningSource) -> TrainingState:
    """New characters and columns are added by surgery, as are layers that `document` declares and `source` lacks."""
    training = document.policy.training
    source_state = source.state.get_inference_state()
    task, source_task = dataset.task, source_state.task
    if not isinstance(source_task, SupportsFineTuning):
        raise Refused(f"{source.name} is a {source_task.name} run, which cannot be fine-tuned.")
    network = task.adapt_network(source_state.network, source_state.task, training.seed)[0]
    network = replace(network, recurrent_state=RecurrentState())
    if isinstance(task, SupportsReadoutInitialization):
        task.initialize_readout(network, source_task)
    _start_from_average(network)
    state = TrainingState(network, task, Progress(), training.precision, source_task=source_task.to_source_task())
    attach_dataset(state, dataset)
    state = redesign_state(state, source.policy, document)
    start_fine_tuning_schedule(state.progress, source_state.progress)
    state.model_selection.on_start(state)

    evaluations = state.progress.curve.evaluations
    first_loss = (evaluations[-1] if evaluations else run_evaluation(state)).validation_loss
    source_loss = source_task.compute_loss_on(source_task, source_state.network)
    state.progress.fine_tuning = FineTuningOrigin(source.name, state.step, first_loss, source_loss, source_loss)
    measure_forgetting(state)
    return state


def _start_from_average(network: ModelState) -> None:
    """Set the weights and the sparse embeddings' base to the averaged weights, and drop the embeddings' history."""
    average = network.tensor_groups[AVERAGE]
    for group in (BASE_EMBEDDING, *EMBEDDING_HISTORY):
        network.tensor_groups.pop(group, None)
    network.tensor_groups[WEIGHTS] = {key: weight.clone() for key, weight in average.items()}
    if base := {spec.key: average[spec.key].half() for spec in network.architecture.lookups if spec.sparse}:
        network.tensor_groups[BASE_EMBEDDING] = base


def measure_forgetting(state: TrainingState) -> None:
    """Update a fine-tuned run's loss on the source run's validation data."""
    origin = state.progress.fine_tuning
    if origin and state.source_task and isinstance(state.task, SupportsFineTuning):
        loss = state.task.compute_loss_on(state.source_task, state.get_inference_state().network)
        state.progress.fine_tuning = replace(origin, old_loss=loss)
