"""Finds the tensors of a user's model that an index mapping touches, and passes them to `remap_role`."""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from growable.model.architecture import GATE_COUNTS
from growable.model.state import WEIGHTS
from growable.nn.module_sizes import get_cell_type
from growable.nn.transaction import ParameterTransaction
from growable.resizing.dependency_graph import LAYER_NORM_TYPES, DependencyGraph, TensorReference
from growable.resizing.index_mapping import IndexLayout, IndexRange, NodeGroup, NodeMappings, compute_source_indices
from growable.resizing.runner import ModelRunner, map_float_tensors
from growable.surgery.remap import NEW_NODE, broadcast_along, remap_role, sample_copy_shares


class AxisRole(Enum):
    """What a tensor does with the nodes along one of its axes."""

    PRODUCER = auto()
    CONSUMER = auto()
    SCALE = auto()
    STATE = auto()  # a state, or an additive term


def iterate_group_layouts(group: NodeGroup) -> Iterator[tuple[Tensor, AxisRole, IndexLayout]]:
    gate_layout = IndexLayout(0, ((IndexRange(group),) * GATE_COUNTS.get(get_cell_type(group.module), 1),))
    weight_ih, weight_hh, *_ = group.parameters
    yield from ((parameter, AxisRole.PRODUCER, gate_layout) for parameter in group.parameters)
    yield weight_hh, AxisRole.CONSUMER, IndexLayout(1, ((IndexRange(group),),))
    if group.input_groups:
        yield weight_ih, AxisRole.CONSUMER, IndexLayout(1, (tuple(map(IndexRange, group.input_groups)),))


def find_affected_tensors(
    graph: DependencyGraph, mappings: NodeMappings
) -> dict[Tensor | TensorReference, list[tuple[AxisRole, IndexLayout]]]:
    """Return every tensor that `mappings` affects, with the role and layout of each affected axis."""
    affected = defaultdict[Tensor | TensorReference, list[tuple[AxisRole, IndexLayout]]](list)
    for group in mappings:
        for parameter, axis_role, layout in iterate_group_layouts(group):
            affected[parameter].append((axis_role, layout))
    others: list[tuple[Tensor | TensorReference, AxisRole, IndexLayout]] = [
        (weight, AxisRole.CONSUMER, layout) for weight, layout in graph.consumers.items()
    ]
    others += [(location, AxisRole.STATE, layout) for location, layout in graph.initial_states.items()]
    for module, layout in graph.per_node_modules.items():
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            location: Tensor | TensorReference = (
                tensor if isinstance(tensor, nn.Parameter) else TensorReference(module, name, 0)
            )
            axis_role = AxisRole.SCALE if name in ("weight", "running_var") else AxisRole.STATE
            if tensor.dim():
                others.append((location, axis_role, IndexLayout(-1, layout.slices)))
    for location, axis_role, layout in others:
        if layout.groups & mappings.keys():
            affected[location].append((axis_role, layout))
    return affected


def remap_model(
    transaction: ParameterTransaction,
    runner: ModelRunner,
    graph: DependencyGraph,
    mappings: NodeMappings,
    generator: torch.Generator,
    zero_outputs: bool = False,
) -> None:
    """Apply `mappings` to the model. New nodes have zero outgoing weights, or if `zero_outputs`, zero outputs."""
    for location, axes in find_affected_tensors(graph, mappings).items():
        if isinstance(location, TensorReference):
            remap_referenced_tensor(transaction, runner, location, *axes[0], mappings)
            continue
        tensors_by_role = transaction.read_parameter(location)
        for axis_role, layout in axes:
            shares = sample_copy_shares(compute_source_indices(layout.slices[0], mappings)[None], generator)[0]
            remap = partial(
                remap_role,
                axis=layout.axis,
                new_weights=_initialize_new_nodes(
                    tensors_by_role[WEIGHTS], axis_role, layout, mappings, generator, zero_outputs
                ),
                shares=shares if axis_role is AxisRole.CONSUMER else None,
            )
            for role, tensor in tensors_by_role.items():
                tensors_by_role[role] = layout.map_slices(tensor, mappings, partial(remap, role=role))
        transaction.write_parameter(location, tensors_by_role)
    for module, layout in graph.per_node_modules.items():
        if layout.groups & mappings.keys():
            _resize_norm(transaction, module, compute_source_indices(layout.slices[0], mappings), zero_outputs)


def _initialize_new_nodes(
    old_values: Tensor,
    axis_role: AxisRole,
    layout: IndexLayout,
    mappings: NodeMappings,
    generator: torch.Generator,
    zero_outputs: bool,
) -> Tensor:
    """Return the values of new nodes, in a shape that broadcasts against the remapped tensor."""
    source_indices = compute_source_indices(layout.slices[0], mappings)
    if axis_role is AxisRole.SCALE:
        return old_values.mean()
    if (
        axis_role is AxisRole.STATE
        or (axis_role is AxisRole.CONSUMER and not zero_outputs)
        or not (source_indices == NEW_NODE).any()
    ):
        return old_values.new_zeros(())
    shape = [len(source_indices) if axis == layout.axis else size for axis, size in enumerate(old_values.shape)]
    values = torch.rand(shape, generator=generator) * 2 - 1
    if axis_role is AxisRole.CONSUMER:  # zero-sum, since a norm may shift all new outputs to one nonzero value
        is_new = broadcast_along(source_indices == NEW_NODE, layout.axis, values)
        mean = (values * is_new).sum(layout.axis, keepdim=True) / is_new.sum()
        return ((values - mean * (is_new.sum() > 1)) * float(old_values.float().square().mean().sqrt())).to(old_values)
    gate_count = len(layout.slices[0])
    values *= (len(source_indices) / gate_count) ** -0.5
    if zero_outputs:  # zero the candidate gate, which is the third or the only one
        values.unflatten(0, (gate_count, -1))[min(2, gate_count - 1)] = 0
    return values.to(old_values)


def remap_referenced_tensor(
    transaction: ParameterTransaction,
    runner: ModelRunner,
    location: TensorReference,
    axis_role: AxisRole,
    layout: IndexLayout,
    mappings: NodeMappings,
) -> None:
    def remap_value(value: Any) -> Any:
        tensor_indices = count()

        def remap_tensor(tensor: Tensor) -> Tensor:
            fill = tensor.mean() if axis_role is AxisRole.SCALE else 0.0
            return (
                layout.remap_tensor(tensor.detach(), mappings, fill)
                if next(tensor_indices) == location.tensor_index
                else tensor
            )

        return map_float_tensors(value, remap_tensor)

    if location.module is None:
        transaction.set_attribute(runner, "batches", [remap_value(batch) for batch in runner.batches])
    else:
        transaction.set_attribute(location.module, location.name, remap_value(getattr(location.module, location.name)))


def _resize_norm(
    transaction: ParameterTransaction, module: nn.Module, source_indices: Tensor, zero_outputs: bool
) -> None:
    if isinstance(module, LAYER_NORM_TYPES):
        transaction.set_attribute(module, "normalized_shape", (*module.normalized_shape[:-1], len(source_indices)))
        if zero_outputs and module.weight is not None:  # zero outputs lower the standard deviation
            scale = (source_indices != NEW_NODE).float().mean().sqrt().item()
            transaction.write_parameter(module.weight, {WEIGHTS: module.weight.detach() * scale})
    elif isinstance(module, _NormBase):
        transaction.set_attribute(module, "num_features", len(source_indices))
