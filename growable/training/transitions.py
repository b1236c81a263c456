"""Creates and edits whole training states. Each public function returns a new state and leaves its argument as is."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from growable.model.architecture import Architecture
from growable.model.state import AVERAGE, MOMENTUM, VARIANCE, ModelState, create_generator, create_model_state
from growable.policy.parser import PolicyDocument
from growable.policy.planner import check_memory, plan_policy_edits
from growable.policy.schema import Policy
from growable.runtime.messages import CullRequest
from growable.runtime.protocols import StateChange
from growable.surgery.edits import Edit, compute_edited_architecture
from growable.surgery.operations import execute_edits, replace_nodes
from growable.training.dataset_change import attach_dataset, prepare_dataset_change
from growable.training.device import get_available_memory, has_device, select_device
from growable.training.growth_planner import cancel_growth_trial, create_initial_design, reset_growth
from growable.training.progress import Progress
from growable.training.schedule import apply_rate_change, rewind_schedule_for_growth
from growable.training.state import TrainingState
from growable.training.step_runner import reset_speed
from growable.training.task import Dataset, SupportsReadoutInitialization
from growable.training.thread_pool import stop_thread_pool


def create_initial_architecture(document: PolicyDocument, dataset: Dataset) -> Architecture:
    architecture = dataset.task.io_architecture
    if document.policy.declared_layers is None:
        architecture = create_initial_design(architecture, document.policy.autopilot)
    return compute_edited_architecture(architecture, plan_policy_edits(architecture, None, document))


def create_training_state(document: PolicyDocument, dataset: Dataset) -> TrainingState:
    training = document.policy.training
    _check_device(document)
    architecture = create_initial_architecture(document, dataset)
    _check_gpu_memory(architecture, document)
    network = create_model_state(architecture, create_generator(training.seed))
    if isinstance(dataset.task, SupportsReadoutInitialization):
        dataset.task.initialize_readout(network)
    network.tensor_groups[AVERAGE] = network.weights
    state = TrainingState(network.copy(select_device(training.device)), dataset.task, Progress(), training.precision)
    attach_dataset(state, dataset)
    state.model_selection.on_start(state)
    return state


def _check_device(document: PolicyDocument) -> None:
    device = document.policy.training.device
    if has_device(device):
        return
    rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if rank_count > 1:
        cause = f"and this machine has too few GPUs from that index for {rank_count} ranks"
    else:
        cause = "which this machine does not have, or cannot use"
    raise document.create_error(["training", "device"], f"training.device is {device}, {cause}.")


def _check_gpu_memory(architecture: Architecture, document: PolicyDocument) -> None:
    if gpu_memory := get_available_memory(select_device(document.policy.training.device)):
        check_memory(architecture, document.policy.training, document, gpu_memory)


def prepare_policy_change(
    state: TrainingState, previous: Policy, document: PolicyDocument, load_dataset: Callable[[], Dataset]
) -> StateChange[TrainingState]:
    """Return `state` as `document` declares it. `load_dataset` is called only if the data settings have changed."""
    policy = document.policy
    training = policy.training
    edits = plan_policy_edits(state.architecture, previous, document)
    if not edits:
        return state.measure_change(state, [])
    if training.device != previous.training.device:
        _check_device(document)
    architecture = compute_edited_architecture(state.architecture, edits)
    if architecture != state.architecture or training != previous.training:
        _check_gpu_memory(architecture, document)
    dataset = load_dataset() if policy.data_settings != previous.data_settings else None

    edited = replace(apply_edits(state, edits, training.seed), precision=training.precision)
    if dataset is not None:
        data_change = prepare_dataset_change(edited, dataset, training.seed)
        edited = data_change.state
        edits = edits + data_change.edits
        check_memory(edited.architecture, training, document)
    _reset_optimizer_if_changed(edited, previous, policy)
    apply_rate_change(edited.progress, previous.training, training, state.step)
    if policy.declared_layers is not None:
        reset_growth(edited.progress)
    if training != previous.training:
        edited.model_selection.on_settings_change(edited)
    cancel_growth_trial(edited.progress)
    return state.measure_change(edited, edits)


def _reset_optimizer_if_changed(state: TrainingState, previous: Policy, policy: Policy) -> None:
    if previous.training.optimizer != policy.training.optimizer:
        groups = {
            name: group for name, group in state.network.tensor_groups.items() if name not in (MOMENTUM, VARIANCE)
        }
        state.network = replace(state.network, tensor_groups=groups, update_counts={}, preconditioners={})


def redesign_state(state: TrainingState, previous: Policy, document: PolicyDocument) -> TrainingState:
    """Return `state`, which another run trained under `previous`, with the layers and optimizer of `document`."""
    _check_device(document)
    state = apply_edits(state, plan_policy_edits(state.architecture, None, document), document.policy.training.seed)
    _reset_optimizer_if_changed(state, previous, document.policy)
    return state


def apply_edits(state: TrainingState, edits: Sequence[Edit], seed: int) -> TrainingState:
    state = state.get_inference_state()
    if compute_edited_architecture(state.architecture, edits) == state.architecture:
        return state.copy()
    stop_thread_pool()
    edited = _replace_network(state, execute_edits(state.network, edits, state.create_calibration_batches, seed)[0])
    rewind_schedule_for_growth(edited.progress, state.architecture, edited.architecture)
    reset_speed(edited.progress)
    return edited


def prepare_cull(state: TrainingState, seed: int, request: CullRequest, by_rule: bool) -> StateChange[TrainingState]:
    """A cull `by_rule` spares young nodes. It recurs, so it keeps the best network and any growth trial."""
    stop_thread_pool()
    state = state if by_rule else state.get_inference_state()
    network, _, edits = replace_nodes(
        state.network,
        state.create_calibration_batches,
        seed,
        fraction=request.fraction,
        ids=request.ids,
        strict=by_rule,
    )
    if not edits:
        return StateChange(state) if by_rule else state.measure_change(state, [])
    if by_rule:
        return state.measure_change(state.with_network(network), edits, force_sample=True)
    culled = _replace_network(state, network)
    cancel_growth_trial(culled.progress)
    return state.measure_change(culled, edits)


def _replace_network(state: TrainingState, network: ModelState) -> TrainingState:
    edited = state.with_network(network)
    edited.model_selection.on_network_change(edited)
    return edited
