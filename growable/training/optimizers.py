"""Muon, AdamW and Adagrad, as functions of a network's own optimizer state.

`prepare_update` runs on the host. The functions that take its `UpdateVariant` run on the device: they read every
hyperparameter from `OptimizerBuffers`, write in place, and never synchronize.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from growable.model.architecture import INPUT, READOUT, TILE_SIZE, Architecture, ParameterSpec
from growable.model.block_sparse import count_tiles, group_rows_by_tile, ungroup_rows_by_tile
from growable.model.forward import TensorDict
from growable.model.state import (
    ADAGRAD_ACCUMULATOR,
    AVERAGE,
    BASE_EMBEDDING,
    EMBEDDING_HISTORY,
    MOMENTUM,
    VARIANCE,
    ModelState,
)
from growable.training.hyperparameters import StepHyperparameters
from growable.training.thread_pool import parallel_map, suspend_thread_pool

WARMUP_STEPS = 10  # counted for each parameter from its first update
AVERAGING_INTERVAL = 4  # steps
MIN_PARAMETERS_FOR_THREAD_POOL = 300_000  # below it, small operations only contend for the GIL
MIN_PARAMETERS_FOR_INTRA_OP_THREADS = 1_200_000
ADAGRAD_INITIAL_ACCUMULATOR = 4  # added to each row's sum of squared gradients; limits the step size of rare rows
FREQUENT_ROW_COUNT = 300  # lookups per epoch above which an embedding row is hardly forgotten
# Quintics whose composition maps singular values in (0, 1] close to 1. From modded-nanogpt.
NEWTON_SCHULZ_COEFFICIENTS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


class ParameterScalars[T](NamedTuple):
    """The hyperparameters of one dense parameter, as floats on the host or 0-d tensors on the device."""

    update_count: T  # including this update
    learning_rate: T
    decay_factor: T


class SharedScalars[T](NamedTuple):
    """The hyperparameters that all parameters share."""

    averaging_weight: T
    embedding_averaging_weight: T
    embedding_learning_rate: T
    forgetting_fraction: T
    accumulator_decay_factor: T


class UpdateVariant(NamedTuple):
    """Everything that selects the operations of one update."""

    adam_groups: tuple[tuple[str, ...], ...]  # keys with equal update counts, and so one learning rate
    refreshed_keys: frozenset[str]  # whose Muon preconditioner is recomputed
    updates_average: bool
    updates_embedding_average: bool
    history_lengths: tuple[int, ...] | None  # when forgetting: the stored earlier copies of each sparse embedding


class MuonSpec(NamedTuple):
    preconditioner_shape: tuple[int, int, int]
    learning_rate_scale: float


class OptimizerBuffers:
    """The device tensor of hyperparameters, with named views, and the update rule of each parameter."""

    def __init__(self, architecture: Architecture, optimizer: str, device: torch.device) -> None:
        self.optimizer = optimizer
        self.sparse_keys = [embedding.key for embedding in architecture.lookups if embedding.sparse]
        self.dense_keys = [key for key in architecture.parameter_specs if key not in self.sparse_keys]
        self.muon_specs = {
            key: MuonSpec(_get_preconditioner_shape(spec), _compute_learning_rate_scale(architecture, spec))
            for key, spec in architecture.parameter_specs.items()
            if optimizer == "muon" and spec.producer is not None and spec.consumer.name != READOUT
        }
        shared_count = len(SharedScalars._fields)
        shape = (len(self.dense_keys), len(ParameterScalars._fields))
        # Fused AdamW reads its learning rate as a double on the CPU, and requires a float on CUDA.
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        self.scalars = torch.empty(shared_count + shape[0] * shape[1], dtype=dtype, device=device)
        self.shared = SharedScalars(*self.scalars[:shared_count])
        rows = self.scalars[shared_count:].view(shape)
        self.by_key = {key: ParameterScalars(*row) for key, row in zip(self.dense_keys, rows)}


def fill_buffer(buffer: Tensor, values: Tensor) -> None:
    """Copy the host tensor `values` into `buffer` without waiting for the device."""
    buffer.copy_(values.to(buffer.dtype).contiguous().pin_memory() if buffer.is_cuda else values, non_blocking=True)


def prepare_update(network: ModelState, recipe: StepHyperparameters, buffers: OptimizerBuffers) -> UpdateVariant:
    """Fill `buffers` for the next update, allocate missing optimizer state, and return the update's variant."""
    interval = AVERAGING_INTERVAL if recipe.averaging_weight < 0.1 else 1
    embedding_interval = min(32, 1 << max(1, int(0.2 / recipe.averaging_weight).bit_length()))
    scalars = list(
        SharedScalars(
            averaging_weight=interval * recipe.averaging_weight,
            embedding_averaging_weight=1 - (1 - recipe.averaging_weight) ** embedding_interval,
            embedding_learning_rate=recipe.embedding_learning_rate,
            forgetting_fraction=recipe.forgetting_fraction,
            accumulator_decay_factor=1 - recipe.forgetting_fraction / (len(EMBEDDING_HISTORY) + 1),
        )
    )
    weights = network.weights
    adam_groups: dict[int, list[str]] = {}
    refreshed_keys = []
    for key in buffers.dense_keys:
        weight = weights[key]
        update_count = network.update_counts.get(key, 0) + 1
        learning_rate = recipe.learning_rate * min(1, update_count / WARMUP_STEPS)
        decay_factor = 1 - learning_rate * recipe.weight_decay if weight.dim() > 1 else 1.0
        if muon := buffers.muon_specs.get(key):
            learning_rate *= muon.learning_rate_scale
            _allocate_moments(network, key, MOMENTUM)
            period = network.architecture.parameter_specs[key].consumer.every
            refresh_interval = min(
                64, max(8, round(128 * muon.preconditioner_shape[2] * period / recipe.timesteps_per_batch))
            )
            if (
                key not in network.preconditioners
                or update_count <= WARMUP_STEPS
                or update_count % refresh_interval == 0
            ):
                refreshed_keys.append(key)
            if key not in network.preconditioners:
                network.preconditioners[key] = weight.new_zeros(muon.preconditioner_shape)
        elif buffers.optimizer == "adagrad":
            _allocate_moments(network, key, VARIANCE)
        else:
            _allocate_moments(network, key, MOMENTUM, VARIANCE)
            adam_groups.setdefault(update_count, []).append(key)
        scalars += (update_count, learning_rate, decay_factor)
    fill_buffer(buffers.scalars, torch.tensor(scalars, dtype=buffers.scalars.dtype))
    for key in buffers.sparse_keys:
        if key not in (accumulators := network.tensor_groups.setdefault(ADAGRAD_ACCUMULATOR, {})):
            accumulators[key] = weights[key].new_zeros(len(weights[key]))
    forgotten_keys = buffers.sparse_keys if recipe.forgetting_fraction else []
    return UpdateVariant(
        adam_groups=tuple(map(tuple, adam_groups.values())),
        refreshed_keys=frozenset(refreshed_keys),
        updates_average=(network.step + 1) % interval == 0,
        updates_embedding_average=bool(buffers.sparse_keys) and (network.step + 1) % embedding_interval == 0,
        history_lengths=tuple(_extend_history(network, key) for key in forgotten_keys) or None,
    )


def count_update(network: ModelState, buffers: OptimizerBuffers) -> None:
    """Advance the host's counters after an update."""
    for key in buffers.dense_keys:
        network.update_counts[key] = network.update_counts.get(key, 0) + 1
    network.step += 1


def _allocate_moments(network: ModelState, key: str, *groups: str) -> None:
    for group in groups:
        if key not in (moments := network.tensor_groups.setdefault(group, {})):
            moments[key] = torch.zeros_like(network.weights[key])


def _extend_history(network: ModelState, key: str) -> int:
    """Allocate the next missing earlier copy of the embedding `key`. Return how many copies existed before."""
    missing = [
        copies for group in EMBEDDING_HISTORY if key not in (copies := network.tensor_groups.setdefault(group, {}))
    ]
    if missing:
        missing[0][key] = torch.zeros_like(network.weights[key], dtype=torch.float16)
    return len(EMBEDDING_HISTORY) - len(missing)


def _get_preconditioner_shape(spec: ParameterSpec) -> tuple[int, int, int]:
    row_count, column_count = spec.shape
    size = min(spec.consumer.gate_count * TILE_SIZE if spec.is_sparse else row_count, column_count)
    return count_tiles(spec.consumer.width) if spec.is_sparse else 1, size, size


def _compute_learning_rate_scale(architecture: Architecture, spec: ParameterSpec) -> float:
    """Return 1, or less for a connection with fewer columns than its layer's widest non-slow input."""
    if spec.producer == spec.consumer.name:
        return 1.0
    max_column_count = max(
        other.shape[1]
        for other in architecture.iter_connections(spec.consumer)
        if other == spec
        or (
            other.producer != spec.consumer.name
            and (other.producer == INPUT or architecture.layers_by_name[str(other.producer)].every == 1)
        )
    )
    return (spec.shape[1] / max_column_count) ** 0.5


def clip_gradients(gradients: TensorDict, max_norm: float | None, max_value: float | None) -> None:
    values = list(gradients.values())
    if max_value is not None:
        for gradient in values:
            gradient.clamp_(-max_value, max_value)
    if max_norm is not None:
        norm = torch.stack(torch._foreach_norm(values)).norm()
        torch._foreach_mul_(values, (max_norm / (norm + 1e-12)).clamp_max(1))


def apply_update(
    network: ModelState,
    gradients: TensorDict,
    buffers: OptimizerBuffers,
    variant: UpdateVariant,
    dtype: torch.dtype,
    extra_jobs: Sequence[Callable[[], None]] = (),
) -> None:
    """Update the dense parameters in place, overwriting `gradients`. `extra_jobs` run in the same thread pool."""
    parameter_count = network.architecture.parameter_count
    groups = [gradients]
    if parameter_count > MIN_PARAMETERS_FOR_THREAD_POOL and network.device.type == "cpu":
        groups = [{key: gradients[key]} for key in sorted(gradients, key=lambda key: -gradients[key].numel())]
    jobs: list[Callable[[], None]] = [
        partial(_update_parameters, network, group, buffers, variant, dtype) for group in groups
    ]
    with suspend_thread_pool() if parameter_count > MIN_PARAMETERS_FOR_INTRA_OP_THREADS else nullcontext():
        parallel_map(lambda job: job(), [*jobs, *extra_jobs])


@torch.no_grad()
def _update_parameters(
    network: ModelState, gradients: TensorDict, buffers: OptimizerBuffers, variant: UpdateVariant, dtype: torch.dtype
) -> None:
    weights = network.weights
    for key, gradient in gradients.items():
        weight = weights[key]
        scalars = buffers.by_key[key]
        if weight.dim() > 1:
            weight.mul_(scalars.decay_factor)
        if key in buffers.muon_specs:
            nesterov = gradient.lerp_(network.tensor_groups[MOMENTUM][key].lerp_(gradient, 0.05), 0.95)
            gradient.copy_(_orthogonalize(network, key, nesterov.to(dtype), key in variant.refreshed_keys))
            denominator = torch.linalg.vector_norm(gradient, dim=1, keepdim=True).add_(1e-12)
        elif buffers.optimizer == "adagrad":
            denominator = network.tensor_groups[VARIANCE][key].addcmul_(gradient, gradient).sqrt().add_(1e-8)
        else:
            continue
        weight.addcdiv_(gradient.mul_(scalars.learning_rate), denominator, value=-1)
    for group in variant.adam_groups:
        if keys := [key for key in group if key in gradients]:
            operands = (weights, gradients, network.tensor_groups[MOMENTUM], network.tensor_groups[VARIANCE])
            parameters, grads, first_moments, second_moments = ([each[key] for key in keys] for each in operands)
            update_count, learning_rate, _ = buffers.by_key[keys[0]]
            apply_adamw(parameters, grads, first_moments, second_moments, update_count, learning_rate, 0.0)
    if variant.updates_average:
        for key in gradients:
            network.tensor_groups[AVERAGE][key].lerp_(weights[key], buffers.shared.averaging_weight)


def apply_adamw(
    weights: list[Tensor],
    gradients: list[Tensor],
    first_moments: list[Tensor],
    second_moments: list[Tensor],
    update_count: int | Tensor,
    learning_rate: float | Tensor,
    weight_decay: float,
) -> None:
    """Call torch's fused AdamW kernel. Its `Optimizer` classes would add a second of imports to every start."""
    count = update_count if isinstance(update_count, Tensor) else weights[0].new_full((), update_count)
    options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False, "maximize": False}
    options |= {"lr": learning_rate, "weight_decay": weight_decay}
    torch._fused_adamw_(weights, gradients, first_moments, second_moments, [], [count] * len(weights), **options)


@torch.no_grad()
def update_embedding(
    network: ModelState,
    key: str,
    indices: Tensor,
    input_gradient: Tensor,
    buffers: OptimizerBuffers,
    variant: UpdateVariant,
) -> None:
    """Apply row-wise Adagrad to the rows of the sparse embedding `key` that the batch looked up.

    `indices` is (timesteps, batch, lookups), and `input_gradient` is (timesteps, batch, inputs).
    """
    table = network.weights[key]
    accumulator = network.tensor_groups[ADAGRAD_ACCUMULATOR][key]
    gradient = input_gradient.flatten(0, 1)
    indices = indices.flatten(0, 1)
    flat_indices = indices.flatten()
    # Gradients are normalized by their mean square, so neither the batch size nor clipping affects the update.
    squared_norms = torch.linalg.vector_norm(gradient, dim=1).square_()
    mean_square = squared_norms.mean().add_(1e-30)
    accumulator.index_add_(0, flat_indices, (squared_norms / mean_square)[:, None].expand(indices.shape).flatten())
    sums = accumulator.index_select(0, flat_indices).add_(ADAGRAD_INITIAL_ACCUMULATOR)
    scale = (sums * (mean_square / table.shape[1])).rsqrt_().mul_(buffers.shared.embedding_learning_rate).neg_()
    table.index_add_(0, flat_indices, (gradient[:, None] * scale.view(*indices.shape, 1)).flatten(0, 1))
    table[0].zero_()
    if variant.updates_embedding_average:
        network.tensor_groups[AVERAGE][key].lerp_(table, buffers.shared.embedding_averaging_weight)
    if variant.history_lengths is not None:
        history_length = variant.history_lengths[buffers.sparse_keys.index(key)]
        _forget_oldest_partition(network, key, history_length, buffers.shared)


def _forget_oldest_partition(
    network: ModelState, key: str, history_length: int, scalars: SharedScalars[Tensor]
) -> None:
    """Subtract from the rare rows what they learned an epoch ago from the data partition that comes next.

    The layers then never see a row that was fitted to the current targets, so they rely on it only as far as it
    generalizes. `history_length` is the number of earlier copies of the embedding that hold values.
    """
    table = network.weights[key]
    accumulator = network.tensor_groups[ADAGRAD_ACCUMULATOR][key]
    previous, oldest = (network.tensor_groups[group] for group in EMBEDDING_HISTORY)
    if history_length == len(EMBEDDING_HISTORY):
        fractions = (1 + (accumulator / FREQUENT_ROW_COUNT).square()).reciprocal_().mul_(scalars.forgetting_fraction)
        forgotten = oldest[key].float().mul_(fractions[:, None])
        table -= forgotten
        previous[key] -= forgotten
        accumulator *= scalars.accumulator_decay_factor
    if history_length:
        oldest[key].copy_(previous[key])
    previous[key].copy_(table - network.tensor_groups.get(BASE_EMBEDDING, {}).get(key, 0))


def _orthogonalize(network: ModelState, key: str, update: Tensor, refreshes_preconditioner: bool) -> Tensor:
    """Return `update` with its singular values equalized, tile by tile for a sparse connection.

    Newton-Schulz iteration amounts to multiplying by a small square preconditioner. That changes slowly, so it is
    cached for several steps, each of which then costs one matrix product instead of fifteen.
    """
    spec = network.architecture.parameter_specs[key]
    x = group_rows_by_tile(update, spec.consumer) if spec.is_sparse else update[None]
    is_wide = x.shape[1] < x.shape[2]
    x = x.mT if is_wide else x
    if refreshes_preconditioner:
        network.preconditioners[key].copy_(_compute_preconditioner(x))
    x = x @ network.preconditioners[key].to(x.dtype)
    x = x.mT if is_wide else x
    return ungroup_rows_by_tile(x, spec.consumer) if spec.is_sparse else x[0]


def _compute_preconditioner(x: Tensor) -> Tensor:
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-20)
    product = None
    for iteration, (a, b, c) in enumerate(NEWTON_SCHULZ_COEFFICIENTS, 1):
        gram = x.mT @ x
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        product = polynomial if product is None else product @ polynomial
        if iteration < len(NEWTON_SCHULZ_COEFFICIENTS):
            x = x @ polynomial
    assert product is not None
    return product
