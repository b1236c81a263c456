"""Compensates for removed connections by ridge regression on the inputs that remain.

`fit_ridge`, `reconstruct_linear` and `correct_linear` work on bare tensors. `reconstruct_weights` applies them to a
`ModelState`.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from growable.model.architecture import INPUT, TILE_SIZE, Layer, get_bias_key, get_connection_key
from growable.model.forward import LayerOutput, RecurrentState, TensorDict, concatenate_tensors, get_layer_inputs
from growable.model.state import ModelState
from growable.surgery.importance import ActivationCache, BatchLayerOutputs, compute_gram_matrix
from growable.surgery.remap import NEW_NODE, IndexMapping, is_weight_role, remap_axis

DEFAULT_RIDGE = 1e-3
# Slow nodes hardly change within a sequence, so few sequences need a strong ridge however long they are.
RIDGE_CANDIDATES = (DEFAULT_RIDGE, 0.01, 0.03, 0.1, 0.3, 1.0)
MAX_REGRESSION_INPUTS = 2048
SELECTED_INPUT_COUNT = 1024


class AffineMap(NamedTuple):
    """outputs = inputs @ weightᵀ + bias."""

    weight: Tensor  # (..., inputs)
    bias: Tensor  # (...)

    def predict_outputs(self, inputs: Tensor) -> Tensor:
        return compute_gram_matrix(inputs.T, self.weight.T) + self.bias

    def compose_with(self, consumer_weight: Tensor) -> AffineMap:
        """Return this map followed by `consumer_weight`, which is (..., this map's outputs)."""
        weight = compute_gram_matrix(consumer_weight.flatten(0, -2).T, self.weight)
        return AffineMap(weight.unflatten(0, consumer_weight.shape[:-1]), consumer_weight @ self.bias)


class _RidgeProblem:
    """The normal equations for regressing (samples, targets) on (samples, inputs)."""

    def __init__(self, inputs: Tensor, targets: Tensor, intercept: bool) -> None:
        self._input_mean = inputs.mean(0) * intercept
        self._target_mean = targets.mean(0) * intercept
        self._inputs = inputs - self._input_mean
        self._targets = targets - self._target_mean
        self._columns = torch.arange(inputs.shape[1])
        cross = compute_gram_matrix(self._inputs, self._targets)
        if inputs.shape[1] > MAX_REGRESSION_INPUTS:
            # The cost is quadratic in the input count, so keep the inputs that correlate most with a target.
            correlation = cross.abs() / (self._inputs.norm(dim=0)[:, None] * self._targets.norm(dim=0) + 1e-12)
            relevance = (correlation / correlation.amax(0).clamp_min(1e-12)).amax(1)
            self._columns = relevance.topk(SELECTED_INPUT_COUNT).indices
            self._inputs = self._inputs.T[self._columns].T
        self._normal = compute_gram_matrix(self._inputs, self._inputs).double()
        self._cross = cross[self._columns].double()

    def _solve_system(self, normal: Tensor, cross: Tensor, ridge: float) -> Tensor:
        # The penalty scales with each input's variance, with a floor so that near-constant inputs get no huge weights.
        variance = normal.diagonal()
        penalty = (ridge + 0.02 * len(normal) / len(self._inputs)) * (variance + 0.1 * variance.mean()) + 1e-9
        return torch.cholesky_solve(cross, torch.linalg.cholesky(normal + penalty.diag()))

    def compute_holdout_errors(self, ridges: Sequence[float]) -> list[float]:
        """Return, for each of `ridges`, the squared error on the held-out samples of a fit to the others."""
        inputs = _get_holdout(self._inputs)
        targets = _get_holdout(self._targets)
        normal = compute_gram_matrix(inputs, inputs).double()
        cross = compute_gram_matrix(inputs, targets).double()
        total = float(targets.square().sum())
        solutions = (self._solve_system(self._normal - normal, self._cross - cross, ridge) for ridge in ridges)
        return [total + float((slopes * (normal @ slopes - 2 * cross)).sum()) for slopes in solutions]

    def solve_with(self, ridge: float) -> AffineMap:
        weight = self._inputs.new_zeros(len(self._target_mean), len(self._input_mean))
        weight[:, self._columns] = self._solve_system(self._normal, self._cross, ridge).T.float()
        return AffineMap(weight, self._target_mean - weight @ self._input_mean)


def _get_holdout(samples: Tensor) -> Tensor:
    return samples[len(samples) * 3 // 4 :]


def fit_ridge(
    inputs: Tensor, targets: Tensor, intercept: bool = True, ridges: Sequence[float] = (DEFAULT_RIDGE,)
) -> AffineMap:
    """Regress (samples, targets) on (samples, inputs). The last quarter of the samples selects among `ridges`."""
    problem = _RidgeProblem(inputs, targets, intercept)
    errors = problem.compute_holdout_errors(ridges) if len(ridges) > 1 else [0.0]
    return problem.solve_with(min(zip(errors, ridges))[1])


def reconstruct_linear(
    weight: Tensor, source_indices: Tensor, old_inputs: Tensor, new_inputs: Tensor | None, intercept: bool
) -> AffineMap:
    """Fit a linear map on the inputs after an edit that reproduces what `weight` gave on the inputs before it.

    Args:
        weight: (..., old features).
        source_indices: The old feature behind each new one. A NEW_NODE feature gets zero weights.
        old_inputs: (samples, old features).
        new_inputs: The same samples after the edit, (samples, new features). None assumes that the remaining
            features kept their values.
        intercept: Whether the consumer has a bias.

    Returns:
        The new weight, (..., new features), and the amount to add to the bias.
    """
    is_kept = source_indices != NEW_NODE
    kept_indices = source_indices[is_kept]
    kept_inputs = old_inputs[:, kept_indices] if new_inputs is None else new_inputs[:, is_kept]
    residuals = old_inputs.index_add(1, kept_indices, kept_inputs, alpha=-1)
    is_changed = residuals.any(0)
    new_weight = remap_axis(weight, source_indices)
    if not is_changed.any():
        return AffineMap(new_weight, weight.new_zeros(weight.shape[:-1]))
    regression = fit_ridge(kept_inputs, residuals[:, is_changed], intercept, RIDGE_CANDIDATES)
    update = regression.compose_with(weight[..., is_changed])
    new_weight[..., is_kept] += update.weight
    return AffineMap(new_weight, update.bias)


def correct_linear(candidates: Sequence[AffineMap], inputs: Tensor, targets: Tensor, intercept: bool) -> AffineMap:
    """Return the candidate that best predicts held-out `targets`, with a ridge correction if that lowers its error."""
    stride = max(1, len(inputs) // (8 * inputs.shape[1]))
    scored: list[tuple[float, AffineMap, float | None]] = []
    for candidate in candidates:
        residuals = targets[::stride] - candidate.predict_outputs(inputs[::stride])
        scored.append((float(_get_holdout(residuals).square().sum()), candidate, None))
        errors = _RidgeProblem(inputs[::stride], residuals, intercept).compute_holdout_errors(RIDGE_CANDIDATES[::2])
        scored += [(error, candidate, ridge) for error, ridge in zip(errors, RIDGE_CANDIDATES[::2])]
    _, best, ridge = min(scored, key=lambda entry: entry[0])
    if ridge is None:
        return best
    correction = fit_ridge(inputs, targets - best.predict_outputs(inputs), intercept, [ridge])
    return AffineMap(best.weight + correction.weight, best.bias + correction.bias)


@torch.no_grad()
def reconstruct_weights(
    model_state: ModelState, mapping: IndexMapping, removed_masks: TensorDict, activations: ActivationCache
) -> None:
    """Compensate in place for `removed_masks`. `model_state` is `activations.model_state` after `remap_state`."""
    layer_outputs: BatchLayerOutputs = [
        {INPUT: LayerOutput(remap_axis(old_outputs[INPUT].values, mapping.source_indices[INPUT]))}
        for old_outputs in activations.layer_outputs
    ]
    dtype = activations.calibration_batches[0].inputs.dtype
    for layer in model_state.architecture.layers:
        source_indices = mapping.source_indices[layer.name]
        is_new = bool((source_indices == NEW_NODE).all())
        if not is_new:
            for new_outputs, old_outputs in zip(layer_outputs, activations.layer_outputs):
                output = old_outputs[layer.name]
                new_outputs[layer.name] = LayerOutput(remap_axis(output.values, source_indices), output.value_indices)
            _reconstruct_consumer(model_state, layer, source_indices, removed_masks, activations, layer_outputs)
        if is_new or layer.name in mapping.altered_layers:
            model = model_state.to_functional_model(dtype=dtype)
            for new_outputs in layer_outputs:
                new_outputs[layer.name] = model.run_layer(
                    layer, get_layer_inputs(layer, new_outputs, None), RecurrentState()
                )[0]
    readout = model_state.architecture.readout
    _reconstruct_consumer(
        model_state, readout, mapping.source_indices[readout.name], removed_masks, activations, layer_outputs
    )


def _reconstruct_consumer(
    model_state: ModelState,
    consumer: Layer,
    source_indices: Tensor,
    removed_masks: TensorDict,
    activations: ActivationCache,
    layer_outputs: BatchLayerOutputs,
) -> None:
    old_state = activations.model_state
    old_consumer = old_state.architecture.layers_by_name[consumer.name]
    producers = [
        name
        for name in old_state.architecture.get_producers(old_consumer)
        if get_connection_key(consumer.name, name) in removed_masks
    ]
    if not producers:
        return
    specs = list(model_state.architecture.iter_connections(consumer))
    old_inputs = {
        producer: activations.get_consumer_inputs(consumer, producer, activations.layer_outputs).T.contiguous()
        for producer in producers
    }
    new_inputs: dict[str | None, Tensor] = {
        producer: activations.get_consumer_inputs(consumer, producer, layer_outputs).T.contiguous()
        for producer in model_state.architecture.get_producers(consumer)
    }
    if not new_inputs[specs[0].producer].shape[1]:  # the layer's period exceeds the length of the calibration batches
        return
    bias_key = get_bias_key(consumer.name)
    block_size = TILE_SIZE if any(spec.is_sparse for spec in specs) else consumer.width
    for (tile, nodes), (gates, summed_producers) in product(
        enumerate(torch.arange(consumer.width).split(block_size)),
        group_gate_sources(consumer, {*old_inputs, *new_inputs}),
    ):
        nodes = nodes[source_indices[nodes] != NEW_NODE]
        removals = {
            producer: _RemovedConnections(old_state, consumer, producer, source_indices, nodes, removed_masks)
            for producer in old_inputs
            if producer in summed_producers
        }
        if not any(len(removal.sources) for removal in removals.values()):
            continue
        summed_specs = [spec for spec in specs if spec.producer in summed_producers]
        keys = [spec.key for spec in summed_specs]
        if bias_key in model_state.weights and None in summed_producers:
            keys.append(bias_key)
        inputs = concatenate_tensors(
            [
                new_inputs[connection.producer][model_state.sparse_indices[connection.key][tile]]
                if connection.is_sparse
                else new_inputs[connection.producer]
                for connection in summed_specs
            ],
            0,
        )
        targets = concatenate_tensors(
            [old_inputs[producer][removal.sources] for producer, removal in removals.items()], 0
        )
        regression = fit_ridge(inputs.float().T, targets.float().T, bias_key in keys)
        for role in filter(is_weight_role, model_state.tensor_groups):
            update = regression.compose_with(
                concatenate_tensors([removal.get_weights(role)[gates] for removal in removals.values()]).float()
            )
            parts = [*update.weight.split([spec.shape[1] for spec in summed_specs], 2), update.bias[..., None]]
            for key, part in zip(keys, parts):
                tensor = model_state.tensor_groups[role][key]
                tensor.view(consumer.gate_count, consumer.width, -1)[gates, nodes] += part.to(tensor.dtype)


def group_gate_sources(consumer: Layer, producers: set[str | None]) -> list[tuple[slice, set[str | None]]]:
    """Return each slice of gates with the producers that are summed in it, and so can substitute for each other.

    None stands for the bias.
    """
    if consumer.cell != "gru":
        return [(slice(None), {*producers, None})]
    candidate = slice(2, 3)  # its recurrent part is multiplied by the reset gate
    return [
        (slice(2), {*producers, None}),
        (candidate, {*producers, None} - {consumer.name}),
        (candidate, {consumer.name}),
    ]


class _RemovedConnections:
    """The removed connections from one producer to some nodes of a consumer."""

    def __init__(
        self,
        old_state: ModelState,
        consumer: Layer,
        producer: str,
        source_indices: Tensor,
        nodes: Tensor,
        removed_masks: TensorDict,
    ) -> None:
        self.old_state = old_state
        self.gate_count = consumer.gate_count
        self.source_rows = source_indices[nodes]
        self.key = get_connection_key(consumer.name, producer)
        self.mask = removed_masks[self.key].expand(consumer.width, -1)[nodes]
        self.sparse_indices = old_state.sparse_indices.get(self.key)
        if self.sparse_indices is None:
            self.sources = self.mask.any(0).nonzero()[:, 0]
        else:
            self.sparse_indices = self.sparse_indices[self.source_rows // TILE_SIZE]
            self.sources = self.sparse_indices[self.mask].unique()

    def get_weights(self, role: str) -> Tensor:
        """Return the removed weights in `role`, as (gates, nodes, sources)."""
        old_weights = self.old_state.tensor_groups[role][self.key].unflatten(0, (self.gate_count, -1))[
            :, self.source_rows
        ]
        if self.sparse_indices is None or not len(self.sources):
            return old_weights[:, :, self.sources] * self.mask[:, self.sources]
        columns = torch.searchsorted(self.sources, self.sparse_indices).clamp_max(len(self.sources) - 1)
        weights = old_weights.new_zeros(*old_weights.shape[:2], len(self.sources))
        return weights.scatter_add_(2, columns.expand_as(old_weights), old_weights * self.mask)
