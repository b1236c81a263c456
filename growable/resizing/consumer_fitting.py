"""Pairs each weight of a user's model that read removed nodes with its sampled inputs, for `reconstruct_linear`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from growable.model.architecture import Layer
from growable.model.state import WEIGHTS
from growable.nn.module_sizes import get_cell_type
from growable.nn.transaction import ParameterTransaction
from growable.resizing.activations import ActivationSamples, capture_activations
from growable.resizing.dependency_graph import DependencyGraph
from growable.resizing.index_mapping import (
    IndexLayout,
    NodeGroup,
    NodeMappings,
    compute_source_indices,
    get_node_groups,
)
from growable.resizing.parameter_remap import AxisRole, find_affected_tensors
from growable.resizing.runner import ModelRunner
from growable.surgery.reconstruction import AffineMap, correct_linear, fit_ridge, group_gate_sources, reconstruct_linear
from growable.surgery.remap import NEW_NODE, compose_indices, remap_axis

MIN_HOLDOUT_FIT_SAMPLES = 12  # with fewer samples, a fit cannot be validated


class _GateSum(NamedTuple):
    """Weights whose products are summed, so that the inputs of one can substitute for those of another."""

    weights: list[Tensor]
    bias: Tensor | None
    gates: slice  # of the `gate_count` blocks of rows
    gate_count: int


class ConsumerFitter:
    """Create it before the edit. Every fit starts from the original weights, so that errors do not accumulate."""

    def __init__(
        self,
        transaction: ParameterTransaction,
        runner: ModelRunner,
        graph: DependencyGraph,
        identity_mappings: NodeMappings,
    ) -> None:
        self.transaction = transaction
        self.runner = runner
        self.graph = graph
        self.modules = {group.module for group in identity_mappings}
        self.original_samples = capture_activations(runner, graph, self.modules)
        self._axis_roles = find_affected_tensors(graph, identity_mappings)
        consumers = [
            owner
            for owner, axes in self._axis_roles.items()
            if isinstance(owner, Tensor) and AxisRole.CONSUMER in dict(axes)
        ]
        self._groups = [
            node_group
            for owner in graph.timestep_counts
            for node_group in get_node_groups(owner)
            if set(consumers).intersection(node_group.parameters)
        ]
        recurrent_parameters = {parameter for group in self._groups for parameter in group.parameters}
        self._heads = [weight for weight in consumers if weight not in recurrent_parameters]
        parameters = {*recurrent_parameters, *self._heads, *(graph.biases.get(weight) for weight in self._heads)}
        self._original_weights = {
            owner: owner.detach().to("cpu", torch.float32, copy=True) for owner in parameters if owner is not None
        }

    def fit_consumers(self, mappings: NodeMappings, corrects_upstream: bool) -> None:
        """`mappings` lead from the original. If `corrects_upstream`, each layer also corrects earlier errors."""
        for group in self._groups:
            self._fit_group(group, mappings, None)
        for weight in self._heads:
            self._fit_head(weight, mappings, None)
        if corrects_upstream:
            for group in self._groups:
                if not group.state_index % group.direction_count:
                    current_samples = self._capture_current_samples()
                self._fit_group(group, mappings, current_samples)
            self.fit_heads(mappings)

    def fit_heads(self, mappings: NodeMappings) -> None:
        current_samples = self._capture_current_samples()
        for weight in self._heads:
            self._fit_head(weight, mappings, current_samples)

    def _capture_current_samples(self) -> ActivationSamples | None:
        """Return None if the model's control flow changed, so that its samples do not match the original's."""
        current_samples = capture_activations(self.runner, self.graph, self.modules)
        return (
            current_samples
            if all(
                len(inputs) == len(current_samples.inputs.get(weight, ()))
                for weight, inputs in self.original_samples.inputs.items()
            )
            else None
        )

    def _get_source_indices(self, weight: Tensor, axis: int, mappings: NodeMappings) -> Tensor:
        layouts = [layout for _, layout in self._axis_roles.get(weight, ()) if layout.axis == axis]
        return compute_source_indices(layouts[0].slices[0], mappings) if layouts else torch.arange(weight.shape[axis])

    def _fit_group(self, group: NodeGroup, mappings: NodeMappings, current_samples: ActivationSamples | None) -> None:
        for weights, bias, gates, gate_count in _iterate_gate_sums(group):
            rows = self._get_source_indices(weights[0], 0, mappings)
            kept_rows = torch.arange(len(rows)).view(gate_count, -1)[gates].flatten()
            kept_rows = kept_rows[rows[kept_rows] != NEW_NODE]
            columns = [self._get_source_indices(weight, 1, mappings) for weight in weights]
            original = [self._original_weights[weight][rows[kept_rows]] for weight in weights]
            old_columns = torch.arange(sum(tensor.shape[1] for tensor in original)).split(
                [tensor.shape[1] for tensor in original]
            )
            fitted = reconstruct_linear(
                torch.cat(original, 1),
                torch.cat([compose_indices(old, new) for old, new in zip(old_columns, columns)]),
                torch.cat([self.original_samples.inputs[weight] for weight in weights], 1),
                None
                if current_samples is None
                else torch.cat([current_samples.inputs[weight] for weight in weights], 1),
                bias is not None,
            )
            for weight, part in zip(weights, fitted.weight.split([len(tensor) for tensor in columns], 1)):
                self._write_rows(weight, kept_rows, part)
            if bias is not None:
                self._write_rows(bias, kept_rows, self._original_weights[bias][rows[kept_rows]] + fitted.bias)

    def _write_rows(self, parameter: Tensor, rows: Tensor, values: Tensor) -> None:
        weight = parameter.detach().clone()
        weight[rows] = values.to(weight)
        self.transaction.write_parameter(parameter, {WEIGHTS: weight})

    def _fit_head(self, weight: Tensor, mappings: NodeMappings, current_samples: ActivationSamples | None) -> None:
        """A head may get only one sample per sequence, so the nodes' outputs at every timestep give the initial fit."""
        layout = self.graph.consumers[weight]
        bias = self.graph.biases.get(weight)
        columns = compute_source_indices(layout.slices[0], mappings)
        rows = self._get_source_indices(weight, 1 - layout.axis, mappings)
        # (outputs, ..., features)
        original = self._original_weights[weight].movedim(layout.axis, -1)[rows.clamp_min(0)]
        offset = torch.zeros(len(rows)) if bias is None else self._original_weights[bias][rows.clamp_min(0)]
        candidates = [AffineMap(remap_axis(original, columns), offset)]
        if (
            not any(other.groups & layout.groups for other in self.graph.per_node_modules.values())
            or current_samples is not None
        ):
            reconstructed = self._reconstruct_head(original, layout, mappings, bias is not None, current_samples)
            candidates.insert(0, AffineMap(reconstructed.weight, offset + reconstructed.bias))
        fitted = candidates[0]
        if current_samples is not None and len(self.original_samples.inputs.get(weight, ())) >= MIN_HOLDOUT_FIT_SAMPLES:
            targets = AffineMap(original, offset).predict_outputs(self.original_samples.inputs[weight])
            fitted = correct_linear(
                candidates, current_samples.inputs[weight] * (columns != NEW_NODE), targets, bias is not None
            )
        kept_rows = (rows != NEW_NODE).nonzero()[:, 0]
        new_weight = weight.detach().movedim(layout.axis, -1).clone()
        new_weight[kept_rows] = fitted.weight[kept_rows].to(new_weight)
        self.transaction.write_parameter(weight, {WEIGHTS: new_weight.movedim(-1, layout.axis)})
        if bias is not None:
            self._write_rows(bias, kept_rows, fitted.bias[kept_rows])

    def _reconstruct_head(
        self,
        original: Tensor,
        layout: IndexLayout,
        mappings: NodeMappings,
        intercept: bool,
        current_samples: ActivationSamples | None,
    ) -> AffineMap:
        """Reconstruct each column range of `original`, (outputs, ..., features), from its nodes' outputs."""
        weights = []
        bias = torch.zeros(len(original))
        start = 0
        for group, size in layout.slices[0]:
            width = 1 if group is None else mappings[group].old_width if group in mappings else group.width
            block = original[..., start : start + width * size]
            start += width * size
            if group is not None and group in mappings:
                by_node = block.unflatten(-1, (width, size)).mT
                new_outputs = None if current_samples is None else current_samples.outputs[group]
                fitted = reconstruct_linear(
                    by_node,
                    mappings[group].source_indices,
                    self.original_samples.outputs[group],
                    new_outputs,
                    intercept,
                )
                block = fitted.weight.mT.flatten(-2)
                bias += fitted.bias.flatten(1).sum(1)
            weights.append(block)
        return AffineMap(torch.cat(weights, -1), bias)

    def compensate_norm_shift(self, mappings: NodeMappings) -> None:
        """Correct the heads after zero-output nodes join a norm. Their normalized value measures the mean's shift."""
        current_samples = self._capture_current_samples()
        if current_samples is None:
            return
        for weight in (head for head in self._heads if head in current_samples.inputs):
            is_new = self._get_source_indices(weight, 1, mappings) == NEW_NODE
            current_weight = weight.detach().to("cpu", torch.float32, copy=True)
            new_inputs = current_samples.inputs[weight]
            if len(current_weight) == len(self._original_weights[weight]) and len(new_inputs) > 2:
                errors = (
                    self.original_samples.inputs[weight] @ self._original_weights[weight].T
                    - new_inputs @ current_weight.T
                )
                slopes = fit_ridge(new_inputs[:, is_new].mean(1, keepdim=True), errors, intercept=False).weight
                current_weight[:, is_new] += slopes / is_new.sum()
                self.transaction.write_parameter(weight, {WEIGHTS: current_weight})


def _iterate_gate_sums(group: NodeGroup) -> Iterator[_GateSum]:
    layer = Layer("own", 1, get_cell_type(group.module))
    weight_ih, weight_hh, *biases = group.parameters
    for gates, summed_producers in group_gate_sources(layer, {"below", "own"}):
        weights = [weight for name, weight in (("below", weight_ih), ("own", weight_hh)) if name in summed_producers]
        yield _GateSum(weights, biases[None not in summed_producers] if biases else None, gates, layer.gate_count)
