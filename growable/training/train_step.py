"""One training step: truncated backpropagation, clipping, the optimizer, and the usefulness counters.

A step has three parts, so that the middle one can be captured as a CUDA graph:

1. `prepare_step`, on the host, fills the `StepBuffers`, allocates missing state, and returns a `StepVariant`.
2. `execute_step`, on the device, reads the buffers and updates the network in place. It never synchronizes, and for
   given buffers and tensors of the network, equal variants run identical operations on identical addresses.
3. `finish_step`, on the host, advances the integer counters.

The buffers are refilled for every step, so they hold no state that a snapshot would need. They are rebuilt whenever
the `StepConfig` changes. Batches of variable length change it on most steps, and so are not worth capturing.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from growable.model.architecture import INPUT, Architecture
from growable.model.forward import DropoutFunction, FunctionalModel, RecurrentState, TensorDict, get_state_owners
from growable.model.state import WEIGHTS, ModelState, create_generator
from growable.surgery.importance import compute_mean_activations, update_importance
from growable.training import optimizers
from growable.training.centering import center_inputs, find_centered_connections
from growable.training.device import select_dtype
from growable.training.hyperparameters import StepHyperparameters
from growable.training.optimizers import OptimizerBuffers, UpdateVariant, fill_buffer
from growable.training.task import Batch, Task, TaskHead
from growable.training.thread_pool import get_core_count, get_pool_size, parallel_map, start_thread_pool

USEFULNESS_INTERVAL = 2  # steps
MIN_SEQUENCES_PER_THREAD = 8
MIN_MACS_PER_THREAD = 2e7  # of a forward pass
MIN_MACS_PER_INTRA_OP_THREAD = 5e8
MAX_THREAD_COUNT = 4  # more would contend for the GIL


class RankInfo(NamedTuple):
    """The processes that share a step. Each takes every `size`-th sequence of the batch."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[list[Tensor]], None] = lambda tensors: None  # sums in place over all ranks


SINGLE_RANK = RankInfo()


class StepConfig(NamedTuple):
    """Everything that is constant for the lifetime of a `StepBuffers`."""

    architecture: Architecture
    optimizer: str
    device: torch.device
    dtype: torch.dtype
    batch_layout: tuple[tuple[torch.Size, torch.dtype], ...]  # of each field of a `Batch`
    window: int
    loss_divisor: float
    is_stateful: bool
    has_dropout: bool
    clip_norm: float | None
    clip_value: float | None
    ranks: RankInfo


class BatchShard(NamedTuple):
    """The sequences that one thread processes."""

    sequences: slice
    active_counts: tuple[int | None, ...]  # for each window, how many have not ended; None for all


class StepVariant(NamedTuple):
    """Everything besides the `StepConfig` that selects the operations of a step. It is hashable."""

    measures_usefulness: bool
    phase: int  # the timestep offset, modulo the common period of the slow layers
    shards: tuple[BatchShard, ...]
    update: UpdateVariant


class BackwardResult(NamedTuple):
    loss: Tensor  # summed
    gradients: TensorDict  # of the mean loss, for all parameters except sparse embeddings
    means: TensorDict  # each layer's mean output, if usefulness or centering needs it
    input_gradient: Tensor | None  # (timesteps, batch, inputs), if there is a sparse embedding


class StepBuffers:
    """The fixed device tensors through which a step receives its inputs and returns its loss."""

    def __init__(self, config: StepConfig, optimizer: OptimizerBuffers) -> None:
        architecture = config.architecture
        allocate = partial(torch.empty, device=config.device)
        self.config = config
        self.optimizer = optimizer
        self.batch = Batch(*(allocate(shape, dtype=dtype) for shape, dtype in config.batch_layout))
        self.timestep_count, self.batch_size = self.batch.loss_mask.shape
        self.dropout_masks = {
            layer.name: allocate(self.batch_size, layer.width, dtype=config.dtype)
            for layer in architecture.layers
            if config.has_dropout
        }
        self.step = allocate((), dtype=torch.long)
        self.reset_index = allocate(1, dtype=torch.long)  # the sequence whose recurrent state is zeroed
        self.loss = allocate(())
        self.centered_connections = find_centered_connections(architecture)
        self.state_widths = {
            key: architecture.get_width(owner) for key, owner in get_state_owners(architecture).items()
        }
        self.period = math.lcm(*(layer.every for layer in architecture.layers))


class StepExecutor:
    """Runs training steps on this process's threads, and keeps the buffers between them."""

    def __init__(self, ranks: RankInfo = SINGLE_RANK) -> None:
        self.ranks = ranks
        self._buffers: StepBuffers | None = None

    def run_step(self, task: Task, network: ModelState, batch: Batch, recipe: StepHyperparameters) -> Tensor:
        """Update `network` in place, and return the summed loss without waiting for the device."""
        return self.run_rank_step(task, network, batch, recipe)

    def run_rank_step(self, head: TaskHead, network: ModelState, batch: Batch, recipe: StepHyperparameters) -> Tensor:
        """Run this rank's part of a step, which needs only the task's `head` and none of its data."""
        self._buffers = buffers = get_step_buffers(self._buffers, network, batch, recipe, self.ranks)
        if buffers.config.device.type == "cpu":
            start_thread_pool(*_choose_thread_counts(network.architecture, recipe, self.ranks))
            buffers.batch = batch  # nothing is captured on the CPU, and a forecaster's targets are slow to copy
        execute_step(head, network, buffers, prepare_step(network, batch, recipe, buffers))
        return finish_step(network, buffers)

    def send_heartbeat(self) -> None:
        """Called periodically while no steps run."""

    def reset_buffers(self) -> None:
        """Called when anything other than a step has changed the network."""
        self._buffers = None


def _choose_thread_counts(architecture: Architecture, recipe: StepHyperparameters, ranks: RankInfo) -> tuple[int, int]:
    """Return the pool size and the intra-op thread count. Neither depends on timing, so a resumed run is identical."""
    core_count = get_core_count()
    macs = architecture.macs_per_timestep * recipe.timesteps_per_batch / ranks.size
    max_shard_count = min(recipe.batch_size // ranks.size // MIN_SEQUENCES_PER_THREAD, int(macs / MIN_MACS_PER_THREAD))
    pool_size = max(1, min(core_count, MAX_THREAD_COUNT, max_shard_count))
    return pool_size, max(1, min(core_count // pool_size, int(macs / pool_size / MIN_MACS_PER_INTRA_OP_THREAD)))


def get_step_buffers(
    previous: StepBuffers | None,
    network: ModelState,
    batch: Batch,
    recipe: StepHyperparameters,
    ranks: RankInfo = SINGLE_RANK,
) -> StepBuffers:
    """Return `previous` if it fits the step, or else new buffers."""
    device = network.device
    config = StepConfig(
        architecture=network.architecture,
        optimizer=recipe.optimizer,
        device=device,
        dtype=select_dtype(recipe.precision, device),
        batch_layout=tuple((tensor.shape, tensor.dtype) for tensor in batch),
        window=recipe.window,
        loss_divisor=recipe.timesteps_per_batch,
        is_stateful=recipe.is_stateful,
        has_dropout=recipe.dropout > 0,
        clip_norm=recipe.clip_norm,
        clip_value=recipe.clip_value,
        ranks=ranks,
    )
    if previous is not None and previous.config == config:
        return previous
    if previous is not None and previous.config._replace(batch_layout=config.batch_layout) == config:
        return StepBuffers(config, previous.optimizer)
    return StepBuffers(config, OptimizerBuffers(network.architecture, recipe.optimizer, device))


def prepare_step(network: ModelState, batch: Batch, recipe: StepHyperparameters, buffers: StepBuffers) -> StepVariant:
    """Fill `buffers` from host data, allocate the state that `network` lacks, and return the step's variant."""
    for buffer, values in zip(buffers.batch, batch):
        if buffer is not values:
            fill_buffer(buffer, values)
    if buffers.dropout_masks:  # one mask per sequence and layer, shared by all timesteps
        generator = create_generator(recipe.seed, network.step)
        for mask in buffers.dropout_masks.values():
            fill_buffer(mask, (torch.rand(mask.shape, generator=generator) >= recipe.dropout) / (1 - recipe.dropout))
    if buffers.centered_connections:
        buffers.step.fill_(network.step)
    if recipe.is_stateful:
        buffers.reset_index.fill_(network.step % buffers.batch_size)
        _allocate_recurrent_state(network, buffers)
    return StepVariant(
        measures_usefulness=network.step % USEFULNESS_INTERVAL == 0,
        phase=network.recurrent_state.timestep_offset % buffers.period if recipe.is_stateful else 0,
        shards=_split_batch(batch.loss_mask, buffers.config),
        update=optimizers.prepare_update(network, recipe, buffers.optimizer),
    )


def _allocate_recurrent_state(network: ModelState, buffers: StepBuffers) -> None:
    """Give `network` every recurrent state tensor. After a change of batch size, the sequences are resampled."""
    device = buffers.config.device
    tensors = {}
    for key, width in buffers.state_widths.items():
        state = network.recurrent_state.tensors.get(key)
        if state is None:
            state = torch.zeros(buffers.batch_size, width, device=device)
        elif state.shape[0] != buffers.batch_size:
            state = state[torch.arange(buffers.batch_size, device=device) * len(state) // buffers.batch_size]
        tensors[key] = state
    network.recurrent_state = RecurrentState(tensors, network.recurrent_state.timestep_offset)


def _split_batch(loss_mask: Tensor, config: StepConfig) -> tuple[BatchShard, ...]:
    """Return one shard for each thread of this rank. Independent sequences are sorted longest first."""
    timestep_count, batch_size = loss_mask.shape
    ranks = config.ranks
    shard_count = min(get_pool_size(), -(-(batch_size - ranks.rank) // ranks.size))
    shards = []
    for index in range(shard_count):
        sequences = slice(ranks.rank + index * ranks.size, None, shard_count * ranks.size)
        active_counts = tuple(
            None if config.is_stateful else max(1, int(loss_mask[start, sequences].sum()))
            for start in range(0, timestep_count, config.window)
        )
        shards.append(BatchShard(sequences, active_counts))
    return tuple(shards)


def execute_step(head: TaskHead, network: ModelState, buffers: StepBuffers, variant: StepVariant) -> None:
    """Update every tensor of `network` in place, and write the summed loss to `buffers.loss`."""
    config = buffers.config
    loss, gradients, means, input_gradient = compute_gradients(head, network, buffers, variant)
    embedding_jobs = [
        partial(optimizers.update_embedding, network, key, indices, input_gradient, buffers.optimizer, variant.update)
        for key, indices in head.get_embedding_rows(buffers.batch.inputs).items()
        if input_gradient is not None
    ]
    with torch.no_grad():
        buffers.loss.copy_(loss)
        if variant.measures_usefulness:
            update_importance(network, gradients, means, config.loss_divisor)
        with center_inputs(network, buffers.centered_connections, gradients, means, buffers.step):
            optimizers.clip_gradients(gradients, config.clip_norm, config.clip_value)
            optimizers.apply_update(network, gradients, buffers.optimizer, variant.update, config.dtype, embedding_jobs)


def finish_step(network: ModelState, buffers: StepBuffers) -> Tensor:
    """Advance the counters of `network`, and return a copy of the summed loss."""
    optimizers.count_update(network, buffers.optimizer)
    if buffers.config.is_stateful:
        network.recurrent_state = RecurrentState(
            network.recurrent_state.tensors, network.recurrent_state.timestep_offset + buffers.timestep_count
        )
    return buffers.loss.clone()


def compute_gradients(
    head: TaskHead, network: ModelState, buffers: StepBuffers, variant: StepVariant
) -> BackwardResult:
    """Compute the gradients, summed over threads and ranks, and advance the recurrent state in place."""
    config = buffers.config
    states = network.recurrent_state.tensors if config.is_stateful else {}
    for state in states.values():  # resetting one sequence per step also trains the network on a zero initial state
        state.index_fill_(0, buffers.reset_index, 0)
    input_gradient = None
    if buffers.optimizer.sparse_keys:
        input_gradient = torch.zeros(*buffers.batch.loss_mask.shape, config.architecture.inputs, device=config.device)
    model = network.to_functional_model(WEIGHTS, config.dtype)
    run_shard = partial(_backpropagate_shard, head, model, states, buffers, variant, input_gradient)
    results = parallel_map(run_shard, variant.shards)
    loss, gradients, means, _ = results[0]
    for result in results[1:]:
        loss = loss + result.loss
        gradients = _accumulate_gradients(gradients, result.gradients)
        means = {name: mean + result.means[name] for name, mean in means.items()}
    # Only now may the state be overwritten: every shard's autograd graph held a view of it.
    for key, state in states.items():
        for shard, result in zip(variant.shards, results):
            state[shard.sequences] = result.final_state[key]
    if config.ranks.size > 1:
        is_remote = torch.arange(buffers.batch_size, device=config.device) % config.ranks.size != config.ranks.rank
        local_states = [state.masked_fill_(is_remote[:, None], 0) for state in states.values()]
        tensors = [loss, *gradients, *means.values(), *local_states]
        config.ranks.all_reduce(tensors if input_gradient is None else [*tensors, input_gradient])
    return BackwardResult(loss, dict(zip(buffers.optimizer.dense_keys, gradients)), means, input_gradient)


class _ShardResult(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]
    means: TensorDict  # weighted by the shard's fraction of the batch
    final_state: TensorDict


@torch.enable_grad()
def _backpropagate_shard(
    head: TaskHead,
    model: FunctionalModel,
    states: TensorDict,
    buffers: StepBuffers,
    variant: StepVariant,
    input_gradient: Tensor | None,
    shard: BatchShard,
) -> _ShardResult:
    """Run the forward and backward passes of `shard`, and write its sequences of `input_gradient`."""
    config = buffers.config
    leaves = {key: model.weights[key].detach().requires_grad_() for key in buffers.optimizer.dense_keys}
    model = FunctionalModel(model.architecture, {**model.weights, **leaves}, model.sparse_indices)
    state = RecurrentState({key: tensor[shard.sequences] for key, tensor in states.items()}, variant.phase)
    losses = []
    gradients: list[Tensor] = []
    means: TensorDict = {}
    # Only sequences longer than the window need more than one iteration.
    for index, active_count in enumerate(shard.active_counts):
        timesteps = slice(index * config.window, (index + 1) * config.window)
        inputs, targets, loss_mask = (tensor[timesteps, shard.sequences][:, :active_count] for tensor in buffers.batch)
        masks = {name: mask[shard.sequences][:active_count] for name, mask in buffers.dropout_masks.items()}
        dropout = _create_dropout(masks)
        encoded = head.encode_inputs(model, inputs)
        outputs, state = model(encoded, state if active_count is None else state.slice_batch(active_count), dropout)
        loss = head.compute_summed_loss(model, outputs, targets, loss_mask, dropout)
        variables = [*leaves.values()] if input_gradient is None else [*leaves.values(), encoded]
        # A slow layer that did not update in this window has no gradient.
        window_gradients = torch.autograd.grad(loss / config.loss_divisor, variables, materialize_grads=True)
        gradients = _accumulate_gradients(gradients, window_gradients[: len(leaves)])
        if input_gradient is not None:
            input_gradient[timesteps, shard.sequences][:, :active_count] = window_gradients[-1]
        losses.append(loss.detach())
        state = state.map_tensors(Tensor.detach)
        if index == 0 and (variant.measures_usefulness or buffers.centered_connections):
            means = compute_mean_activations(outputs, None if config.is_stateful else loss_mask)
            if len(variant.shards) * config.ranks.size > 1:
                fraction = loss_mask.sum() / buffers.batch.loss_mask[timesteps].sum().clamp_min(1)
                means = {name: mean * fraction for name, mean in means.items()}
    return _ShardResult(sum(losses[1:], losses[0]), gradients, means, state.tensors)


def _accumulate_gradients(totals: list[Tensor], addends: Sequence[Tensor]) -> list[Tensor]:
    if not totals:
        return [gradient.to(torch.float32, memory_format=torch.contiguous_format).contiguous() for gradient in addends]
    torch._foreach_add_(totals, list(addends))
    return totals


def _create_dropout(masks: TensorDict) -> DropoutFunction | None:
    return (lambda name, values: values if name == INPUT else values * masks[name]) if masks else None
