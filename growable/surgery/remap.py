"""Index mappings from new nodes to old ones, and their application to tensors and to a whole `ModelState`.

`remap_axis` and `remap_role` work on bare tensors, and serve both a `ModelState` and a user's own model. For a
`ModelState`, the parameter specs determine which tensors a mapping affects. A role is the name of a tensor group: a set
of weights, a gradient, or an optimizer moment.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from growable.model.architecture import INPUT, TILE_SIZE, Architecture, ParameterSpec
from growable.model.block_sparse import count_tiles, score_source_nodes, select_source_nodes
from growable.model.forward import RecurrentState, TensorDict, get_state_owners
from growable.model.state import (
    ADAGRAD_ACCUMULATOR,
    AVERAGE,
    VARIANCE,
    WEIGHTS,
    ModelState,
    create_node_records,
    initialize_parameter,
)
from growable.surgery.edits import is_denser

NEW_NODE = -1
SHARE_NOISE_STD = 0.3  # of the copies' shares around an equal split; see docs/surgery.md

# Roles that are sets of weights, and roles that divide an update and so must not start at zero. The
# lower-case names are those of torch's own optimizers.
WEIGHT_ROLES = {WEIGHTS, AVERAGE, "ax"}
SCALE_ROLES = {VARIANCE, "exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum", "exp_inf", "acc_delta"}
SCALE_ROLES |= {"step_size", "row_var", "col_var"}
EXTRA_OPTIMIZER_SUFFIX = "'"  # appended to the roles of each further optimizer of the same parameter


def is_weight_role(role: str) -> bool:
    return role.rstrip(EXTRA_OPTIMIZER_SUFFIX) in WEIGHT_ROLES


def get_initial_moment(role: str, values: Tensor) -> Tensor:
    """Return a new connection's initial value in `role`, whose existing connections have `values`."""
    return values.mean() if role.rstrip(EXTRA_OPTIMIZER_SUFFIX) in SCALE_ROLES else values.new_zeros(())


class NodeMapping(NamedTuple):
    """The index mapping of one group of nodes."""

    old_width: int  # the node count before the edit
    source_indices: Tensor  # the old index of each new node, or NEW_NODE

    def compose_with(self, later: NodeMapping) -> NodeMapping:
        """Return the mapping that has the effect of this one followed by `later`."""
        return NodeMapping(self.old_width, compose_indices(self.source_indices, later.source_indices))

    def invert_mapping(self) -> NodeMapping:
        """Return the mapping from each old node to its first copy, or to NEW_NODE if it was removed."""
        indices = torch.arange(len(self.source_indices))
        first_copies = indices.new_full((self.old_width + 1,), NEW_NODE)
        first_copies.scatter_reduce_(0, self.source_indices + 1, indices, "amin", include_self=False)
        return NodeMapping(len(self.source_indices), first_copies[1:])


def compose_indices(first: Tensor | None, second: Tensor) -> Tensor:
    """Return the source indices of the mapping `first` followed by `second`. None is the identity."""
    return second if first is None else remap_axis(first, second, fill=NEW_NODE)


def extend_indices(old_length: int, new_length: int) -> Tensor:
    """Return source indices that keep the first `old_length` entries in order, followed by NEW_NODE."""
    indices = torch.arange(new_length)
    return torch.where(indices < old_length, indices, NEW_NODE)


def match_node_ids(old_ids: Tensor, new_ids: Tensor) -> Tensor:
    """Return the index in `old_ids` of each of `new_ids`, or NEW_NODE."""
    index_by_id = {node_id: index for index, node_id in enumerate(old_ids.tolist())}
    return torch.tensor([index_by_id.get(node_id, NEW_NODE) for node_id in new_ids.tolist()])


def broadcast_along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    """Reshape `values` to broadcast against `like`: a vector along `axis`, a matrix along the last two axes."""
    if values.dim() == 1:
        values = values.view([-1 if index == axis % like.dim() else 1 for index in range(like.dim())])
    return values.to(like.device)


def remap_axis(values: Tensor, source_indices: Tensor, axis: int = -1, fill: Tensor | float = 0) -> Tensor:
    """Return a copy of `values` with the entries `source_indices` along `axis`, and `fill` for each NEW_NODE.

    `source_indices` is a vector, or for the last axis a matrix with one mapping for each index of the axis before it.
    `fill` broadcasts against the result.
    """
    indices = source_indices.to(values.device).clamp_min(0)
    if indices.dim() == 1:
        result = values.index_select(axis, indices)
    else:
        result = values.gather(-1, indices.expand(*values.shape[:-1], -1))
    is_new = source_indices == NEW_NODE
    if not is_new.any():
        return result
    fill = torch.as_tensor(fill, dtype=result.dtype, device=result.device)
    return torch.where(broadcast_along(is_new, axis, result), fill, result)


def remap_role(
    values: Tensor,
    source_indices: Tensor,
    axis: int,
    role: str,
    new_weights: Tensor | float = 0,
    shares: Tensor | None = None,
) -> Tensor:
    """Remap one axis of a parameter, or of the gradient or optimizer moment that `role` names.

    In a set of weights, NEW_NODE entries get `new_weights`, and the others are multiplied by `shares` (see
    `sample_copy_shares`). In any other role, NEW_NODE entries get the role's initial value, and copies inherit their
    source's whole value.
    """
    if not is_weight_role(role):
        return remap_axis(values, source_indices, axis, get_initial_moment(role, values))
    result = remap_axis(values, source_indices, axis, new_weights)
    if shares is not None:
        result *= broadcast_along(torch.where(source_indices == NEW_NODE, 1, shares), axis, result)
    return result


@dataclass(frozen=True)
class IndexMapping:
    """The index mappings from an old architecture to `target`."""

    target: Architecture
    source_indices: dict[str, Tensor]  # layer or task axis -> the old index of each new node, or NEW_NODE
    altered_layers: frozenset[str]  # layers whose outputs changed, so that their outgoing weights are reset

    def get_column_indices(self, spec: ParameterSpec) -> Tensor:
        assert spec.producer is not None
        source_indices = self.source_indices[spec.producer]
        is_reset = spec.producer in self.altered_layers and spec.producer != spec.consumer.name
        return torch.full_like(source_indices, NEW_NODE) if is_reset else source_indices


def remap_state(
    model_state: ModelState, mapping: IndexMapping, generator: torch.Generator
) -> tuple[ModelState, TensorDict]:
    """Return the remapped state, and a (new nodes, old columns) mask of removed connections by parameter key."""
    old_architecture = model_state.architecture
    target = mapping.target
    new_state = ModelState(
        target,
        {role: {} for role in model_state.tensor_groups},
        step=model_state.step,
        next_node_id=model_state.next_node_id,
    )
    removed_masks: TensorDict = {}
    for key, spec in target.parameter_specs.items():
        row_indices = mapping.source_indices[spec.consumer.name]
        slots = shares = None
        if (
            spec.embedding
            and key in old_architecture.parameter_specs
            and old_architecture.parameter_specs[key].shape == spec.shape
            and _is_identity(row_indices)
        ):
            # An embedding is large, and most edits do not affect it, so it is not copied.
            for role, tensors in model_state.tensor_groups.items():
                if key in tensors:
                    new_state.tensor_groups[role][key] = tensors[key]
            if key in model_state.update_counts:
                new_state.update_counts[key] = model_state.update_counts[key]
            continue
        if spec.embedding:
            slots = mapping.source_indices[INPUT][None]
        if spec.producer is not None:
            if spec.is_sparse:
                new_state.sparse_indices[key] = _remap_sparse_indices(model_state, mapping, spec, generator)
            slots = _compute_slot_indices(
                model_state, spec, row_indices, mapping.get_column_indices(spec), new_state.sparse_indices.get(key)
            )
            shares = sample_copy_shares(slots, generator)
            if key in old_architecture.parameter_specs:
                is_kept = torch.zeros(len(slots), old_architecture.parameter_specs[key].shape[1] + 1, dtype=torch.bool)
                removed_masks[key] = ~is_kept.scatter_(1, slots + 1, True)[:, 1:]
        inherits = key in old_architecture.parameter_specs and bool((row_indices != NEW_NODE).any())
        is_new = (row_indices == NEW_NODE).any() or (
            spec.embedding and (mapping.source_indices[INPUT] == NEW_NODE).any()
        )
        initial_values = initialize_parameter(spec, target, generator) if is_new else None
        for role, tensors in model_state.tensor_groups.items():
            if is_weight_role(role) and not inherits:
                dtype = next(iter(tensors.values())).dtype
                new_state.tensor_groups[role][key] = _initialize_connection(spec, row_indices, initial_values).to(dtype)
            elif inherits and key in tensors and role == ADAGRAD_ACCUMULATOR:
                new_state.tensor_groups[role][key] = remap_axis(tensors[key], row_indices)
            elif inherits and key in tensors:
                new_state.tensor_groups[role][key] = _remap_parameter(
                    tensors[key], role, spec, row_indices, slots, shares, initial_values
                )
        if inherits and key in model_state.update_counts:
            new_state.update_counts[key] = model_state.update_counts[key]
    for key, spec in old_architecture.parameter_specs.items():
        if (
            spec.producer is not None
            and key not in target.parameter_specs
            and spec.consumer.name in target.layers_by_name
        ):
            removed_masks[key] = torch.ones(1, spec.shape[1], dtype=torch.bool)
    for layer in target.layers:
        new_state.nodes[layer.name] = remap_node_metadata(
            model_state.nodes.get(layer.name), mapping.source_indices[layer.name], new_state
        )
    new_state.recurrent_state = remap_recurrent_state(model_state.recurrent_state, mapping)
    return new_state, {key: mask for key, mask in removed_masks.items() if mask.any()}


def _is_identity(source_indices: Tensor) -> bool:
    return torch.equal(source_indices, torch.arange(len(source_indices)))


def remap_recurrent_state(recurrent_state: RecurrentState, mapping: IndexMapping) -> RecurrentState:
    tensors = {}
    for key, owner in get_state_owners(mapping.target).items():
        if key in recurrent_state.tensors and not ("/sum/" in key and key.split("/")[0] in mapping.altered_layers):
            tensors[key] = remap_axis(recurrent_state.tensors[key], mapping.source_indices[owner])
    return RecurrentState(tensors, recurrent_state.timestep_offset)


def align_weights(
    model_state: ModelState, role: str, spec: ParameterSpec, mapping: IndexMapping, sparse_indices: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the old weights of `spec` at their new indices, (gates, nodes, slots), and a mask of those present."""
    row_indices = mapping.source_indices[spec.consumer.name]
    slots = _compute_slot_indices(model_state, spec, row_indices, mapping.get_column_indices(spec), sparse_indices)
    old = remap_axis(
        model_state.tensor_groups[role][spec.key].unflatten(0, (spec.consumer.gate_count, -1)), row_indices, 1
    )
    return remap_axis(old, slots), (slots != NEW_NODE) & (row_indices != NEW_NODE)[:, None]


def _remap_sparse_indices(
    model_state: ModelState, mapping: IndexMapping, spec: ParameterSpec, generator: torch.Generator
) -> Tensor:
    """Return sparse indices that still include a copy of each old source node, as far as the fan-in allows."""
    row_indices = mapping.source_indices[spec.consumer.name]
    column_indices = mapping.get_column_indices(spec)
    old_indices = model_state.sparse_indices.get(spec.key)
    old_spec = model_state.architecture.parameter_specs.get(spec.key)
    if old_spec is not None and old_indices is not None:
        is_same_layout = old_spec.shape == spec.shape and old_spec.consumer.wiring == spec.consumer.wiring
        assert spec.producer is not None
        is_in_order = all(
            ((indices == torch.arange(len(indices))) | (indices == NEW_NODE)).all()
            for indices in (row_indices, column_indices)
        )
        if is_same_layout and is_in_order and model_state.architecture.get_width(spec.producer) == len(column_indices):
            return old_indices
        if old_spec.consumer.wiring != spec.consumer.wiring and not is_denser(old_spec.consumer, spec.consumer):
            old_spec = None
    tile_indices = []
    for tile in range(count_tiles(spec.consumer.width)):
        scores = score_source_nodes(spec.consumer, len(column_indices), tile, generator).double()
        source_rows = row_indices[tile * TILE_SIZE : (tile + 1) * TILE_SIZE]
        source_rows = source_rows[source_rows != NEW_NODE]
        if old_spec is not None and old_spec.producer is not None and len(source_rows):
            source_count = model_state.architecture.get_width(old_spec.producer)
            consumer_counts = (
                torch.ones(source_count)
                if old_indices is None
                else old_indices[source_rows // TILE_SIZE].flatten().bincount(minlength=source_count)
            )
            # One copy of each source is enough. Each tile draws its own, so that all copies get read.
            priorities = torch.randperm(len(column_indices), generator=generator)
            top_priorities = priorities.new_zeros(source_count + 1).scatter_reduce(
                0, column_indices + 1, priorities, "amax"
            )
            scores += (
                1e6 * remap_axis(consumer_counts, column_indices) * (top_priorities[column_indices + 1] == priorities)
            )
        tile_indices.append(select_source_nodes(scores, spec.shape[1]))
    return torch.stack(tile_indices)


def _compute_slot_indices(
    model_state: ModelState,
    spec: ParameterSpec,
    row_indices: Tensor,
    column_indices: Tensor,
    sparse_indices: Tensor | None,
) -> Tensor:
    """Return the old weight column (slot) of each new one, or NEW_NODE: (new nodes or 1, new slots)."""
    required_sources = (
        column_indices[None]
        if sparse_indices is None
        else column_indices[sparse_indices].repeat_interleave(TILE_SIZE, 0)[: len(row_indices)]
    )
    if spec.key not in model_state.architecture.parameter_specs:
        return torch.full_like(required_sources, NEW_NODE)
    if spec.key not in model_state.sparse_indices:
        return required_sources
    old_sources = model_state.sparse_indices[spec.key][row_indices.clamp_min(0) // TILE_SIZE]
    required_sources = required_sources.expand(len(row_indices), -1).contiguous()
    slot_indices = torch.searchsorted(old_sources, required_sources).clamp_max(old_sources.shape[1] - 1)
    return torch.where(old_sources.gather(1, slot_indices) == required_sources, slot_indices, NEW_NODE)


def sample_copy_shares(slots: Tensor, generator: torch.Generator) -> Tensor:
    """Return each copy's share of its source node's outgoing weight."""
    # Shares sum to one, so consumers get the same total. They are unequal, because equal copies would
    # get equal gradients and never diverge.
    groups = slots + 1
    noise = (torch.randn(slots.shape[1], generator=generator) * SHARE_NOISE_STD).expand(slots.shape)

    def sum_over_copies(values: Tensor) -> Tensor:
        sums = values.new_zeros(len(slots), int(groups.max()) + 1)
        return sums.scatter_add_(1, groups, values).gather(1, groups)

    copy_counts = sum_over_copies(torch.ones_like(noise))
    return 1 / copy_counts + (noise - sum_over_copies(noise) / copy_counts)


def _initialize_connection(spec: ParameterSpec, row_indices: Tensor, initial_values: Tensor | None) -> Tensor:
    """Return a new connection's weights: `initial_values` in the rows of new nodes, and zero in the others."""
    if initial_values is None:
        return torch.zeros(spec.shape)
    return (
        initial_values.view(spec.consumer.gate_count, len(row_indices), -1) * (row_indices == NEW_NODE)[:, None]
    ).view(spec.shape)


def _remap_parameter(
    old_values: Tensor,
    role: str,
    spec: ParameterSpec,
    row_indices: Tensor,
    slots: Tensor | None,
    shares: Tensor | None,
    initial_values: Tensor | None,
) -> Tensor:
    gate_count = spec.consumer.gate_count
    new_values = remap_role(old_values.reshape(gate_count, len(old_values) // gate_count, -1), row_indices, 1, role)
    if slots is not None:
        # No consumer reads an embedding's new columns yet, so they can start at random values.
        new_values = remap_role(
            new_values, slots, -1, role, initial_values if spec.embedding and initial_values is not None else 0, shares
        )
    if is_weight_role(role) and initial_values is not None:
        new_values[:, row_indices == NEW_NODE] = initial_values.view_as(new_values)[:, row_indices == NEW_NODE].to(
            new_values.dtype
        )
    return new_values.view(spec.shape)


def remap_node_metadata(old_nodes: TensorDict | None, source_indices: Tensor, model_state: ModelState) -> TensorDict:
    """Return a layer's node records. A node's first copy keeps its record; others get ids from `model_state`."""
    first_copies = (
        NodeMapping(int(source_indices.max().clamp_min(0)) + 1, source_indices).invert_mapping().source_indices
    )
    is_new = compose_indices(first_copies, source_indices) != torch.arange(len(source_indices))
    new_records = create_node_records(int(is_new.sum()), model_state.next_node_id, model_state.step)
    model_state.next_node_id += len(new_records["id"])
    if old_nodes is None:
        return new_records
    nodes = {name: remap_axis(values, source_indices) for name, values in old_nodes.items()}
    new_records["parent"] = torch.where(source_indices == NEW_NODE, NEW_NODE, nodes["id"])[is_new]
    new_records["usefulness"] = nodes["usefulness"][is_new]
    for name, values in new_records.items():
        nodes[name][is_new] = values.to(nodes[name].dtype)
    nodes["usefulness"] /= (source_indices + 1).bincount()[source_indices + 1]
    return nodes


def map_inputs_and_outputs(old: Architecture, new: Architecture) -> dict[str, Tensor]:
    """Return source indices for the task axes of `new`. Existing entries keep their indices."""
    return {
        name: extend_indices(old.task_axis_sizes.get(name, 0), length) for name, length in new.task_axis_sizes.items()
    }


def create_identity_indices(architecture: Architecture) -> dict[str, Tensor]:
    layer_indices = {layer.name: torch.arange(layer.width) for layer in architecture.layers}
    return map_inputs_and_outputs(architecture, architecture) | layer_indices
