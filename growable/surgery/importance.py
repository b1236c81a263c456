"""Estimates the importance of nodes from activations and gradients, and selects the nodes to prune."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from growable.model.architecture import INPUT, Layer, get_bias_key, get_connection_key
from growable.model.block_sparse import group_rows_by_tile
from growable.model.forward import (
    FunctionalModel,
    LayerOutput,
    RecurrentState,
    TensorDict,
    concatenate_tensors,
    pool_timesteps,
)
from growable.model.state import WEIGHTS, ModelState, create_generator

IMPORTANCE_AVERAGE_WINDOW = 400  # measurements in the running average
PROJECTION_COUNT = 40  # backward passes of an estimate without a loss
SEQUENCES_PER_PROJECTION = 8
MIN_CULL_AGE_STEPS = 500  # steps for which a new node is protected from culling
MAX_BLOCK_WIDTH = 2048  # wider layers are searched for redundancy in blocks of half as many nodes
MASK_MAGNITUDE = 1e8  # outputs of a larger magnitude are masks, such as the logit of a forbidden class


class CalibrationBatch(NamedTuple):
    """Sample sequences, each starting from the zero state, to which inexact edits are fitted."""

    inputs: Tensor  # (time, batch, features), in the compute dtype
    loss_mask: Tensor  # (time, batch): False for padding and warm-up timesteps


BatchLayerOutputs = list[dict[str, LayerOutput]]  # one entry for each calibration batch


class ActivationCache:
    """A model's activations on calibration batches, computed lazily because exact edits need none."""

    def __init__(self, model_state: ModelState, create_batches: Callable[[], Sequence[CalibrationBatch]]) -> None:
        self.model_state = model_state
        self._create_batches = create_batches

    @cached_property
    def calibration_batches(self) -> Sequence[CalibrationBatch]:
        return self._create_batches()

    @cached_property
    def layer_outputs(self) -> BatchLayerOutputs:
        model = self.model_state.to_functional_model(dtype=self.calibration_batches[0].inputs.dtype)
        with torch.no_grad():
            return [model(batch.inputs, RecurrentState())[0] for batch in self.calibration_batches]

    def get_activations(self, layer: str) -> Tensor:
        """Return the (unmasked timesteps, nodes) activations of `layer`."""
        parts = [
            outputs[layer].expand_to_timesteps()[batch.loss_mask]
            for outputs, batch in zip(self.layer_outputs, self.calibration_batches)
        ]
        return concatenate_tensors(parts, 0).float()

    def get_consumer_inputs(self, consumer: Layer, producer: str, layer_outputs: BatchLayerOutputs) -> Tensor:
        """Return the inputs of `consumer`'s gates from `producer`, as (unmasked updates, producer nodes)."""
        parts = []
        every = consumer.every
        for outputs, batch in zip(layer_outputs, self.calibration_batches):
            values = outputs[producer].expand_to_timesteps()
            if producer == consumer.name:
                values = F.pad(values, (0, 0, 0, 0, 1, -1))[every - 1 :: every]
            elif every > 1:
                values = pool_timesteps(values, every, 0, None)[0]
            parts.append(values[batch.loss_mask[every - 1 :: every]])
        return concatenate_tensors(parts, 0)


def compute_gram_matrix(left: Tensor, right: Tensor) -> Tensor:
    """Return leftᵀ right for tall fp32 matrices. On some CPUs oneDNN is three times as fast as `torch.mm`."""
    if torch.backends.mkldnn.is_available() and left.numel() and right.numel():
        transposed = left.T.contiguous()
        return torch.ops.mkldnn._linear_pointwise(
            transposed, transposed if right is left else right.T.contiguous(), None, "none", [], ""
        )
    return left.T @ right


def compute_precision_matrix(outputs: Tensor) -> Tensor:
    """Return the inverse correlation of the nodes. Its diagonal is 1 / (each node's unexplained variance ratio)."""
    centred = outputs - outputs.mean(0)
    standardized = centred / centred.square().mean(0).sqrt().clamp_min(1e-4)
    correlation = compute_gram_matrix(standardized, standardized).double() / len(outputs)
    # The ridge grows when there are so few samples that every node would be explained by chance.
    correlation.diagonal().fill_(1 + 1e-3 + 0.02 * outputs.shape[1] / len(outputs))
    return torch.cholesky_inverse(torch.linalg.cholesky(correlation))


def compute_model_outputs(model: FunctionalModel, layer_outputs: Mapping[str, LayerOutput]) -> Tensor:
    """Return the readout's outputs, or if it has width 0, the activations of its producers."""
    readout = model.architecture.readout
    nodes = concatenate_tensors([layer_outputs[producer].expand_to_timesteps() for producer in readout.reads])
    if not readout.width:
        return nodes
    weight = concatenate_tensors(
        [model.weights[get_connection_key(readout.name, producer)] for producer in readout.reads]
    )
    return F.linear(nodes, weight, model.weights.get(get_bias_key(readout.name)))


def split_into_blocks(width: int, block_size: int) -> Sequence[Tensor]:
    return torch.arange(width).tensor_split(-(-width // block_size))


def compute_activation_statistics(outputs: Tensor, every: int = 1) -> dict[str, Tensor]:
    """Return per-node statistics of (timesteps, nodes) `outputs`. "pinned" is the saturated share of timesteps."""
    # With few samples per node, the other nodes would explain every node by chance.
    blocks = split_into_blocks(outputs.shape[1], min(1024, max(8, len(outputs) // every // 4)))
    unexplained = torch.cat([1 / compute_precision_matrix(outputs[:, block]).diagonal() for block in blocks])
    return {
        "mean": outputs.mean(0),
        "spread": outputs.std(0, correction=0),
        "unexplained": unexplained.clamp_max(1).float(),
        "pinned": (outputs.abs() > 0.95).float().mean(0),
    }


class ImportanceEstimator[Key]:
    """Estimates, without a loss, the squared output change if a node were held at its mean, relative to the output.

    The squared derivative of a random projection of the output by a node's gate has that expectation. A `Key` names
    a group of nodes.
    """

    def __init__(self) -> None:
        self.generator = create_generator(0)
        self._squared_derivatives: dict[Key, Tensor] = {}
        self._squared_outputs = 1e-30

    def add_projection(
        self,
        outputs: Sequence[Tensor],
        leaves: Sequence[Tensor],
        compute_gate_derivatives: Callable[[Sequence[Tensor]], Mapping[Key, Tensor]],
    ) -> None:
        """Differentiate one random projection of `outputs` by `leaves`. The graph is retained for further calls.

        `compute_gate_derivatives` converts the gradients of `leaves` to one (independent samples, nodes) tensor for
        each group.
        """
        masks = [output.detach().abs() < MASK_MAGNITUDE for output in outputs]
        signs = [(torch.randint(2, tensor.shape, generator=self.generator) * 2 - 1).to(tensor) for tensor in outputs]
        directions = [sign * mask for sign, mask in zip(signs, masks)]
        gradients = torch.autograd.grad(outputs, leaves, directions, retain_graph=True, materialize_grads=True)
        for key, derivatives in compute_gate_derivatives(gradients).items():
            self._squared_derivatives[key] = self._squared_derivatives.get(key, 0) + derivatives.square().sum(0).cpu()
        for output, mask in zip(outputs, masks):
            self._squared_outputs += float(torch.where(mask, output.detach(), 0).float().square().sum())

    def get_importance(self) -> dict[Key, Tensor]:
        return {key: total / self._squared_outputs for key, total in self._squared_derivatives.items()}


def compute_gate_terms(gradients: Tensor, activations: Tensor, mean: Tensor) -> Tensor:
    """Return each timestep's term of the derivative by each node's gate, from the gradients of its activations."""
    return (gradients * (activations.detach() - mean)).float().nan_to_num_(0, 0, 0)


def compute_mean_activations(layer_outputs: Mapping[str, LayerOutput], loss_mask: Tensor | None = None) -> TensorDict:
    def compute_mean(output: LayerOutput) -> Tensor:
        if loss_mask is None:
            return output.values.detach().mean((0, 1)).float()
        total = (output.expand_to_timesteps().detach() * loss_mask[..., None]).sum((0, 1))
        return total.float() / loss_mask.sum().clamp_min(1)

    return {name: compute_mean(output) for name, output in layer_outputs.items() if name != INPUT}


@torch.no_grad()
def compute_gate_derivatives(model_state: ModelState, gradients: TensorDict, means: TensorDict) -> TensorDict:
    """Return, for each layer, the derivative of the loss with respect to a multiplicative gate on each node."""
    derivatives = {name: torch.zeros_like(mean) for name, mean in means.items()}
    for key, spec in model_state.architecture.parameter_specs.items():
        if spec.producer in (None, INPUT) or key not in gradients:
            continue
        assert spec.producer is not None
        weight = model_state.weights[key]
        mean = means[spec.producer]
        bias_gradient = gradients.get(get_bias_key(spec.consumer.name), weight.new_zeros(len(weight)))
        if spec.is_sparse:
            sparse_indices = model_state.sparse_indices[key]
            weight_terms = group_rows_by_tile(weight * gradients[key], spec.consumer).sum(1)
            bias_terms = group_rows_by_tile(weight * bias_gradient[:, None], spec.consumer).sum(1)
            derivatives[spec.producer].index_add_(
                0, sparse_indices.flatten(), (weight_terms - bias_terms * mean[sparse_indices]).flatten().float()
            )
        else:
            derivatives[spec.producer] += (weight * gradients[key]).sum(0) - (bias_gradient @ weight) * mean
    return derivatives


def update_importance(model_state: ModelState, gradients: TensorDict, means: TensorDict, timestep_count: float) -> None:
    """Add one measurement to each node's running average. `gradients` are of the mean loss over `timestep_count`."""
    for name, derivative in compute_gate_derivatives(model_state, gradients, means).items():
        nodes = model_state.nodes[name]
        cost = derivative.square() * (timestep_count / 2)
        is_finite = cost.isfinite().all()  # a gradient scaler overflows occasionally, by design
        nodes["measured"] += is_finite
        average = nodes["usefulness"].lerp(cost, 1 / nodes["measured"].clamp_max(IMPORTANCE_AVERAGE_WINDOW))
        nodes["usefulness"].copy_(torch.where(is_finite, average, nodes["usefulness"]))


def estimate_output_importance(model_state: ModelState, batches: Sequence[CalibrationBatch]) -> TensorDict:
    """Return the `ImportanceEstimator` result for each layer of `model_state`, on `batches`."""
    weights = model_state.to_functional_model(WEIGHTS, batches[0].inputs.dtype).weights
    leaves = {key: weight.detach().requires_grad_() for key, weight in weights.items()}
    model = FunctionalModel(model_state.architecture, leaves, model_state.sparse_indices)
    chunks = [
        CalibrationBatch(*chunk)
        for batch in batches
        for chunk in zip(*(tensor.split(SEQUENCES_PER_PROJECTION, 1) for tensor in batch))
    ]
    estimator = ImportanceEstimator[str]()
    for index in range(PROJECTION_COUNT):
        inputs, loss_mask = chunks[index * max(len(chunks), PROJECTION_COUNT) // PROJECTION_COUNT % len(chunks)]
        with torch.enable_grad():
            layer_outputs = model(inputs, RecurrentState())[0]
            outputs = compute_model_outputs(model, layer_outputs)[loss_mask]
        compute_derivatives = partial(
            _compute_layer_derivatives,
            model_state,
            list(leaves),
            outputs,
            compute_mean_activations(layer_outputs, loss_mask),
        )
        estimator.add_projection([outputs], [*leaves.values(), outputs], compute_derivatives)
    return {name: importance.float() for name, importance in estimator.get_importance().items()}


def _compute_layer_derivatives(
    model_state: ModelState, keys: Sequence[str], outputs: Tensor, means: TensorDict, gradients: Sequence[Tensor]
) -> TensorDict:
    """`gradients` are those of the weights `keys`, followed by that of `outputs`."""
    derivatives = compute_gate_derivatives(
        model_state, {key: gradient.to(model_state.weights[key]) for key, gradient in zip(keys, gradients)}, means
    )
    readout = model_state.architecture.readout
    if not readout.width:  # the nodes are the output, so they also act on it through no weight
        terms = compute_gate_terms(gradients[-1], outputs, torch.cat([means[name] for name in readout.reads]))
        for name, direct in zip(readout.reads, terms.sum(0).split([len(means[name]) for name in readout.reads])):
            derivatives[name] += direct
    return {name: derivative[None] for name, derivative in derivatives.items()}


def get_young_node_mask(model_state: ModelState, layer: str) -> Tensor:
    birth_steps = model_state.nodes[layer]["born"]
    return (birth_steps > 0) & (model_state.step - birth_steps < MIN_CULL_AGE_STEPS)


def select_layer_nodes_to_prune(
    model_state: ModelState, layer: str, outputs: Tensor, count: int, is_protected: Tensor | None = None
) -> Tensor:
    """Return the indices of the `count` nodes that cost least to remove together. `is_protected` nodes come last."""
    importance = model_state.nodes[layer]["usefulness"]
    if not importance.any():
        importance = _compute_outgoing_squared_norms(model_state, layer) * outputs.var(0, correction=0)
    return select_nodes_to_prune(importance, outputs, count, is_protected)


def select_nodes_to_prune(
    importance: Tensor, outputs: Tensor, count: int, is_protected: Tensor | None = None
) -> Tensor:
    """Return the indices of `count` nodes to remove, from their `importance` and their (timesteps, nodes) `outputs`."""
    importance = importance.double()
    importance = importance + 1e-6 * importance.mean() + 1e-30
    penalty = torch.zeros_like(importance) if is_protected is None else is_protected * 1e9
    selected = []
    width = len(importance)
    for block in split_into_blocks(width, MAX_BLOCK_WIDTH if width <= MAX_BLOCK_WIDTH else MAX_BLOCK_WIDTH // 2):
        block_count = (count * (int(block[-1]) + 1)) // width - (count * int(block[0])) // width
        selected.append(
            block[
                _eliminate_greedily(
                    compute_precision_matrix(outputs[:, block]), importance[block], penalty[block], block_count
                )
            ]
        )
    return torch.cat(selected)


def _eliminate_greedily(precision: Tensor, importance: Tensor, penalty: Tensor, count: int) -> Tensor:
    """Select `count` nodes, one at a time. A node's cost is `importance` times its unexplained variance ratio.

    When one of two duplicates is removed, the other becomes unexplained and inherits its importance.
    """
    diagonal = precision.diagonal().clone()
    removed = precision.new_zeros(count, len(importance))
    selected = torch.zeros(count, dtype=torch.long)
    for i in range(count):
        node = selected[i] = (importance / diagonal.clamp_min(1e-9) + penalty).argmin()
        column = precision[node] - removed[:i, node] @ removed[:i]
        importance += importance[node] * (column / column[node]).square()
        removed[i] = column / column[node].sqrt()
        diagonal -= removed[i].square()
        penalty[node] = torch.inf
    return selected


def _compute_outgoing_squared_norms(model_state: ModelState, layer: str) -> Tensor:
    """Return the squared norm of each node's outgoing weights, a proxy for importance that was never measured."""
    squared_norms = torch.zeros(model_state.architecture.get_width(layer))
    for key, spec in model_state.architecture.parameter_specs.items():
        if spec.producer == layer:
            squares = model_state.weights[key].float().square()
            if spec.is_sparse:
                tile_sums = group_rows_by_tile(squares, spec.consumer).sum(1)
                squared_norms.index_add_(0, model_state.sparse_indices[key].flatten(), tile_sums.flatten())
            else:
                squared_norms += squares.sum(0)
    return squared_norms
