"""Describes which indices of a tensor belong to the nodes of recurrent modules, and remaps tensors accordingly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from growable.errors import Refused
from growable.nn.module_sizes import RecurrentModule
from growable.nn.state_dict import PARAMETER_KINDS
from growable.surgery.remap import NEW_NODE, NodeMapping, remap_axis

FUSED_SEQUENCE_OPS: tuple[Callable[..., Any], ...] = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
SEQUENCE_OP_BY_CELL_OP = dict(
    zip((torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell), FUSED_SEQUENCE_OPS)
)


class NodeGroup(NamedTuple):
    """The nodes of one direction of one layer. `state_index` is their row in the module's state."""

    module: RecurrentModule
    state_index: int

    @property
    def width(self) -> int:
        return self.module.hidden_size

    @property
    def direction_count(self) -> int:
        return count_directions(self.module)

    @property
    def parameter_names(self) -> list[str]:
        """The group's parameter names, in the order of `PARAMETER_KINDS`."""
        layer, is_reverse = divmod(self.state_index, self.direction_count)
        direction_suffix = "_reverse" if is_reverse else ""
        suffix = f"_l{layer}{direction_suffix}" if isinstance(self.module, nn.RNNBase) else ""
        return [kind + suffix for kind in PARAMETER_KINDS[: 4 if self.module.bias else 2]]

    @property
    def parameters(self) -> list[Tensor]:
        return [getattr(self.module, name) for name in self.parameter_names]

    @property
    def input_groups(self) -> list[NodeGroup]:
        layer_start = self.state_index - self.state_index % self.direction_count
        return get_node_groups(self.module)[max(0, layer_start - self.direction_count) : layer_start]


def count_directions(module: RecurrentModule) -> int:
    return 2 if getattr(module, "bidirectional", False) else 1


def get_node_groups(module: RecurrentModule) -> list[NodeGroup]:
    return [NodeGroup(module, index) for index in range(getattr(module, "num_layers", 1) * count_directions(module))]


def find_recurrent_modules(model: nn.Module) -> dict[str, RecurrentModule]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.RNNBase | nn.RNNCellBase)}


def get_unsupported_reason(module: RecurrentModule) -> str | None:
    """Return why `module` cannot be edited, or None if it can."""
    if getattr(module, "proj_size", 0):
        return "has projections (proj_size), which growable does not edit"
    for name in (name for group in get_node_groups(module) for name in group.parameter_names):
        if not isinstance(module._parameters.get(name), nn.Parameter):
            return f"computes {name} from other tensors, as weight_norm and prune do. Remove that first"
    return None


def check_editable(name: str, module: RecurrentModule) -> None:
    if cause := get_unsupported_reason(module):
        raise Refused(f'"{name}" {cause}.')


@dataclass
class RecurrentCall:
    """A call of any fused recurrent operation, with packed inputs and a state of (groups, sequences, width)."""

    module: RecurrentModule
    operation: Callable[..., Any]
    inputs: Tensor  # (timesteps, features), time-major as in a `PackedSequence`
    batch_sizes: Tensor  # the number of sequences at each time
    state: list[Tensor]  # h, and c for an LSTM
    # Converts the outputs and the final state to the form that the caller expects.
    format_result: Callable[[Tensor, list[Tensor]], Any]

    @staticmethod
    def from_function_call(
        function: Any, args: Sequence[Any], modules: dict[Tensor, RecurrentModule]
    ) -> RecurrentCall | None:
        """Return None unless `function` is a recurrent operation of `modules`, keyed by their first weights."""
        if function not in FUSED_SEQUENCE_OPS and function not in SEQUENCE_OP_BY_CELL_OP:
            return None
        inputs = args[0]
        is_packed = function in FUSED_SEQUENCE_OPS and isinstance(args[3], list | tuple)
        state = args[1 + is_packed]
        weights = args[2 + is_packed]
        state = [state] if isinstance(state, Tensor) else list(state)
        if (module := modules.get(weights if function in SEQUENCE_OP_BY_CELL_OP else weights[0])) is None:
            return None
        if function in SEQUENCE_OP_BY_CELL_OP:

            def format_cell_result(_: Tensor, final_state: list[Tensor]) -> Any:
                return final_state[0][0] if len(final_state) == 1 else (final_state[0][0], final_state[1][0])

            return RecurrentCall(
                module,
                SEQUENCE_OP_BY_CELL_OP[function],
                inputs,
                torch.tensor([len(inputs)]),
                [part[None] for part in state],
                format_cell_result,
            )
        if is_packed:
            return RecurrentCall(
                module, function, inputs, args[1], state, lambda outputs, final_state: (outputs, *final_state)
            )
        time_axis = int(args[8])  # `batch_first`
        inputs = inputs.transpose(0, time_axis)

        def format_padded_result(outputs: Tensor, final_state: list[Tensor]) -> Any:
            return outputs.unflatten(0, inputs.shape[:2]).transpose(0, time_axis), *final_state

        return RecurrentCall(
            module,
            function,
            inputs.flatten(0, 1),
            torch.full((len(inputs),), inputs.shape[1]),
            state,
            format_padded_result,
        )

    @property
    def groups_by_layer(self) -> list[list[NodeGroup]]:
        groups = get_node_groups(self.module)
        direction_count = count_directions(self.module)
        return [groups[start : start + direction_count] for start in range(0, len(groups), direction_count)]

    def run_layer(self, groups: list[NodeGroup], inputs: Tensor, weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return one layer's outputs, (timesteps, directions * width), and its final state. No dropout is applied."""
        initial_state = [part[groups[0].state_index : groups[-1].state_index + 1].contiguous() for part in self.state]
        state = initial_state if len(initial_state) == 2 else initial_state[0]
        options = (bool(self.module.bias), 1, 0.0, torch.is_grad_enabled(), len(groups) == 2)
        if self.batch_sizes[0] != self.batch_sizes[-1]:
            outputs, *final_state = self.operation(inputs, self.batch_sizes, state, weights, *options)
            return outputs, final_state
        outputs, *final_state = self.operation(
            inputs.unflatten(0, (len(self.batch_sizes), -1)), state, weights, *options, False
        )
        return outputs.flatten(0, 1), final_state

    def run_all_layers(self) -> tuple[Tensor, list[Tensor]]:
        outputs = self.inputs
        final_states = []
        for groups in self.groups_by_layer:
            outputs, final_state = self.run_layer(
                groups, outputs, [parameter for group in groups for parameter in group.parameters]
            )
            final_states.append(final_state)
        return outputs, [torch.cat(parts) for parts in zip(*final_states)]

    @cached_property
    def sequence_indices(self) -> Tensor:
        """The sequence to which each packed timestep belongs."""
        offsets = self.batch_sizes.cumsum(0) - self.batch_sizes
        return torch.arange(len(self.inputs)) - offsets.repeat_interleave(self.batch_sizes)

    def get_previous_indices(self, group: NodeGroup) -> Tensor:
        """Return the index of the timestep that `group` read before each one, or -1 for a sequence's first."""
        indices = torch.arange(len(self.inputs))
        zero = self.batch_sizes.new_zeros(1)
        if group.state_index % group.direction_count:
            has_previous = self.sequence_indices < torch.cat([self.batch_sizes[1:], zero]).repeat_interleave(
                self.batch_sizes
            )
            return torch.where(has_previous, indices + self.batch_sizes.repeat_interleave(self.batch_sizes), -1)
        strides = torch.cat([zero, self.batch_sizes[:-1]]).repeat_interleave(self.batch_sizes)
        return torch.where(strides > 0, indices - strides, -1)


def index_modules_by_first_weight(model: nn.Module) -> dict[Tensor, RecurrentModule]:
    return {
        NodeGroup(module, 0).parameters[0]: module
        for module in find_recurrent_modules(model).values()
        if not get_unsupported_reason(module)
    }


NodeMappings = Mapping[NodeGroup, NodeMapping]


class IndexRange(NamedTuple):
    """A range of an axis: `size` consecutive entries per node of `group`, or if it is None, `size` other entries."""

    group: NodeGroup | None
    size: int = 1


def compute_source_indices(ranges: tuple[IndexRange, ...], mappings: NodeMappings) -> Tensor:
    """Return the old index of each new index of an axis that consists of `ranges`, or NEW_NODE."""
    parts = []
    start = 0
    for group, size in ranges:
        width = 1 if group is None else group.width
        mapping = (mappings.get(group) if group else None) or NodeMapping(width, torch.arange(width))
        source_indices = mapping.source_indices[:, None]
        parts.append(
            torch.where(
                source_indices == NEW_NODE, NEW_NODE, start + source_indices * size + torch.arange(size)
            ).flatten()
        )
        start += mapping.old_width * size
    return torch.cat(parts)


@dataclass(frozen=True)
class IndexLayout:
    axis: int
    # The ranges along `axis`: one tuple for the whole tensor, or one for each index along `slice_axis`.
    slices: tuple[tuple[IndexRange, ...], ...]
    slice_axis: int = 0

    @property
    def groups(self) -> set[NodeGroup]:
        return {index_range.group for ranges in self.slices for index_range in ranges if index_range.group}

    def remap_tensor(self, tensor: Tensor, mappings: NodeMappings, fill: Tensor | float = 0.0) -> Tensor:
        """Give each new node the values of its source node, or `fill` if it has none."""
        return self.map_slices(tensor, mappings, lambda piece, indices: remap_axis(piece, indices, self.axis, fill))

    def map_slices(self, tensor: Tensor, mappings: NodeMappings, remap: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Call `remap` with each slice of `tensor` and its source indices, and concatenate the results."""
        pieces = tensor.chunk(len(self.slices), self.slice_axis)
        return torch.cat(
            [remap(piece, compute_source_indices(ranges, mappings)) for piece, ranges in zip(pieces, self.slices)],
            self.slice_axis,
        )


def infer_index_layout(
    masks: Mapping[NodeGroup, Tensor], couple_groups: Callable[[list[NodeGroup]], None], axis: int | None = None
) -> IndexLayout | None:
    """Infer a tensor's layout from `masks`, which select the entries that depend on each group's first node.

    The other nodes are assumed to follow in order. `couple_groups` is called with groups whose nodes correspond one to
    one, as when they are added. Returns None if no layout fits.
    """
    masks = {group: mask for group, mask in masks.items() if mask.any() and mask.dim()}
    if not masks:
        return None
    axes = range(next(iter(masks.values())).dim())
    if axis is None:
        candidate_axes = [
            index
            for index in axes
            if all(
                int(_project_mask(group_mask, index).sum()) * group.width <= group_mask.shape[index]
                for group, group_mask in masks.items()
            )
        ]
        if not candidate_axes:
            return None
        axis = candidate_axes[-1]
    slice_axis = next(
        (
            index
            for index in axes
            if index != axis
            and len({tuple(_project_mask(group_mask, index).tolist()) for group_mask in masks.values()}) > 1
        ),
        None,
    )
    slice_count = 1 if slice_axis is None else next(iter(masks.values())).shape[slice_axis]
    slices = [
        _find_index_ranges(
            {
                group: _project_mask(mask.chunk(slice_count, slice_axis or 0)[index], axis)
                for group, mask in masks.items()
            },
            couple_groups,
        )
        for index in range(slice_count)
    ]
    node_slices = [ranges for ranges in slices if ranges and any(index_range.group for index_range in ranges)]
    if None in slices or not node_slices:
        return None
    return IndexLayout(
        axis,
        tuple(ranges if ranges and ranges in node_slices else node_slices[0] for ranges in slices),
        slice_axis or 0,
    )


def _project_mask(mask: Tensor, axis: int) -> Tensor:
    return mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1)


def _find_index_ranges(
    masks: Mapping[NodeGroup, Tensor], couple_groups: Callable[[list[NodeGroup]], None]
) -> tuple[IndexRange, ...] | None:
    any_mask = torch.stack(list(masks.values())).any(0)
    ranges = []
    end = 0
    while starts := any_mask[end:].nonzero()[:1, 0].tolist():
        start = end + starts[0]
        first_group = next(group for group, mask in masks.items() if mask[start])
        size = int(any_mask[start:].cumprod(0).sum()) if first_group.width > 1 else 1
        groups = [group for group, mask in masks.items() if mask[start : start + size].any()]
        if start + size * first_group.width > len(any_mask) or any(
            group.width != first_group.width for group in groups
        ):
            return None
        couple_groups(groups)
        ranges += [IndexRange(None, start - end), IndexRange(first_group, size)]
        end = start + size * first_group.width
    return tuple(index_range for index_range in (*ranges, IndexRange(None, len(any_mask) - end)) if index_range.size)
