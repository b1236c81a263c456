"""Edits as pure functions: each takes a `ModelState` and returns an edited copy."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from growable.errors import Refused
from growable.model.architecture import TILE_SIZE, Architecture, Layer
from growable.model.block_sparse import count_tiles
from growable.model.forward import RecurrentState, TensorDict
from growable.model.state import AVERAGE, WEIGHTS, ModelState, create_generator
from growable.surgery.edits import Edit, collect_renames, compute_edited_architecture
from growable.surgery.importance import (
    ActivationCache,
    CalibrationBatch,
    compute_model_outputs,
    estimate_output_importance,
    get_young_node_mask,
    select_layer_nodes_to_prune,
)
from growable.surgery.reconstruction import reconstruct_weights
from growable.surgery.remap import (
    NEW_NODE,
    IndexMapping,
    align_weights,
    compose_indices,
    create_identity_indices,
    map_inputs_and_outputs,
    match_node_ids,
    remap_axis,
    remap_state,
)

MIN_KEEP_RATIO = 0.8  # the share of the nodes that one pruning stage keeps; less once MAX_STAGES caps the count
MAX_STAGES = 6
# Creates sample inputs on the CPU. It is called only if an edit needs them.
CalibrationBatchFactory = Callable[[ModelState], Sequence[CalibrationBatch]]


def execute_edits(
    model_state: ModelState, edits: Sequence[Edit], create_batches: CalibrationBatchFactory, seed: int = 0
) -> tuple[ModelState, IndexMapping]:
    """Apply `edits` in one pass, and return the edited state and the index mapping that leads to it."""
    return reshape_state(
        rename_layers(model_state, collect_renames(edits)),
        compute_edited_architecture(model_state.architecture, edits),
        create_batches,
        seed,
    )


def execute_edits_in_stages(
    model_state: ModelState, edits: Sequence[Edit], create_batches: CalibrationBatchFactory, seed: int = 0
) -> tuple[ModelState, IndexMapping]:
    """Like `execute_edits`, but shrink layers without measured importance in stages, estimating it at each."""
    target = compute_edited_architecture(model_state.architecture, edits)
    model_state = rename_layers(model_state, collect_renames(edits))
    old = model_state.architecture
    new_widths = {
        layer.name: layer.width
        for layer in target.layers
        if layer.name in old.layers_by_name and layer.width < old.get_width(layer.name)
    }
    if all(model_state.nodes[name]["measured"].any() for name in new_widths):
        return reshape_state(model_state, target, create_batches, seed)
    stage_count = max(len(compute_pruning_schedule(old.get_width(name), width)) for name, width in new_widths.items())
    schedules = {
        name: compute_pruning_schedule(old.get_width(name), width, stage_count) for name, width in new_widths.items()
    }
    source_indices = TensorDict()
    for stage in range(stage_count):
        layers = tuple(
            replace(layer, width=schedules[layer.name][stage]) if layer.name in schedules else layer
            for layer in old.layers
        )
        stage_target = replace(old, layers=layers) if stage < stage_count - 1 else target
        model_state, mapping = reshape_state(
            fill_missing_importance(model_state, create_batches), stage_target, create_batches, seed
        )
        source_indices = {
            name: compose_indices(source_indices.get(name), indices) for name, indices in mapping.source_indices.items()
        }
    return model_state, replace(mapping, source_indices=source_indices)


def compute_pruning_schedule(old_width: int, new_width: int, stage_count: int | None = None) -> list[int]:
    """Return the layer width after each pruning stage, spaced geometrically from `old_width` to `new_width`.

    Importance changes as nodes are removed, so each stage measures it again. `stage_count` defaults to the fewest
    stages that each keep `MIN_KEEP_RATIO` of the nodes before rounding, up to `MAX_STAGES`.
    """
    stage_count = stage_count or min(
        MAX_STAGES, old_width - new_width, math.ceil(math.log(new_width / old_width, MIN_KEEP_RATIO))
    )
    return [round(old_width * (new_width / old_width) ** ((stage + 1) / stage_count)) for stage in range(stage_count)]


def fill_missing_importance(model_state: ModelState, create_batches: CalibrationBatchFactory) -> ModelState:
    """Return `model_state` with estimated importance in each layer that has no measurement from training."""
    if all(nodes["measured"].any() for nodes in model_state.nodes.values()):
        return model_state
    cpu_state = model_state.map_tensors(Tensor.cpu)
    importance = estimate_output_importance(cpu_state, create_batches(cpu_state))
    nodes = {
        name: records
        if records["measured"].any()
        else records | {"usefulness": importance[name].to(records["usefulness"])}
        for name, records in model_state.nodes.items()
    }
    return replace(model_state, nodes=nodes)


def reshape_state(
    model_state: ModelState,
    target: Architecture,
    create_batches: CalibrationBatchFactory,
    seed: int = 0,
    task_axis_indices: TensorDict | None = None,
) -> tuple[ModelState, IndexMapping]:
    """Convert `model_state` to `target` in one pass: widen, shrink, insert, remove and rewire layers.

    Layers are matched by name. `task_axis_indices` gives the source indices of inputs, outputs or embedding rows that
    do not keep their indices.
    """
    activations = _create_activation_cache(model_state, create_batches)
    old = model_state.architecture
    source_indices = map_inputs_and_outputs(old, target) | (task_axis_indices or {})
    for layer in target.layers:
        old_layer = old.layers_by_name.get(layer.name)
        if old_layer is None or old_layer.cell != layer.cell:
            source_indices[layer.name] = torch.full((layer.width,), NEW_NODE)
        elif layer.width < old_layer.width:
            count = old_layer.width - layer.width
            removed_indices = select_layer_nodes_to_prune(
                activations.model_state, layer.name, activations.get_activations(layer.name), count
            )
            source_indices[layer.name] = get_kept_indices(removed_indices, old_layer.width)
        else:
            source_indices[layer.name] = select_nodes_to_copy(
                old_layer, layer.width, activations.model_state.nodes[layer.name]["usefulness"]
            )
    altered_layers = [
        layer.name
        for layer in target.layers
        if layer.name in old.layers_by_name and old.layers_by_name[layer.name].every != layer.every
    ]
    mapping = IndexMapping(target, source_indices, frozenset(altered_layers))
    return _remap_and_reconstruct(activations, mapping, seed).copy(model_state.device), mapping


def replace_nodes(
    model_state: ModelState,
    create_batches: CalibrationBatchFactory,
    seed: int = 0,
    *,
    fraction: float = 0,
    ids: Sequence[int] = (),
    strict: bool = False,
) -> tuple[ModelState, IndexMapping, list[Edit]]:
    """Replace the nodes `ids`, or the least useful `fraction` of each layer, with newly initialized ones.

    Nodes younger than `MIN_CULL_AGE_STEPS` are selected last, or if `strict`, never.
    """
    activations = _create_activation_cache(model_state, create_batches)
    nodes = activations.model_state.nodes
    check_node_ids(model_state, ids)
    source_indices = create_identity_indices(model_state.architecture)
    edits = []
    for layer in model_state.architecture.layers:
        name = layer.name
        if ids:
            removed_indices = torch.isin(nodes[name]["id"], torch.tensor(list(ids))).nonzero()[:, 0]
        else:
            is_young = get_young_node_mask(activations.model_state, name)
            eligible_count = layer.width - int(is_young.sum()) if strict else layer.width
            count = min(round(fraction * layer.width), eligible_count)
            # A small fraction rounds to zero in narrow layers, so the widest layer loses at least one node.
            if (
                not count
                and not strict
                and layer is max(model_state.architecture.layers, key=lambda candidate: candidate.width)
            ):
                count = 1
            removed_indices = select_layer_nodes_to_prune(
                activations.model_state, name, activations.get_activations(name), count, is_young
            )
        if len(removed_indices):
            source_indices[name][removed_indices] = NEW_NODE
            edits.append(Edit("cull", f"replace {len(removed_indices)} of {layer.width} nodes in {name}", name, False))
    mapping = IndexMapping(model_state.architecture, source_indices, frozenset())
    return _remap_and_reconstruct(activations, mapping, seed).copy(model_state.device), mapping, edits


def check_node_ids(model_state: ModelState, ids: Sequence[int]) -> None:
    if unknown_ids := set(ids) - {node_id for nodes in model_state.nodes.values() for node_id in nodes["id"].tolist()}:
        raise Refused(f"The network has no node {', '.join(map(str, sorted(unknown_ids)))}.")


def rename_key(key: str, names: Mapping[str, str]) -> str:
    parts = key.split("/")  # such as "CONSUMER/from/PRODUCER" or "LAYER/bias"
    parts[::2] = [names.get(part, part) for part in parts[::2]]
    return "/".join(parts)


def rename_layers(model_state: ModelState, names: Mapping[str, str]) -> ModelState:
    rename = partial(rename_key, names=names)

    def rename_keys(tensors: TensorDict) -> TensorDict:
        return {rename(key): value for key, value in tensors.items()}

    return replace(
        model_state,
        architecture=model_state.architecture.rename_layers(names),
        tensor_groups={role: rename_keys(tensors) for role, tensors in model_state.tensor_groups.items()},
        sparse_indices=rename_keys(model_state.sparse_indices),
        nodes={rename(layer): fields for layer, fields in model_state.nodes.items()},
        recurrent_state=RecurrentState(
            rename_keys(model_state.recurrent_state.tensors), model_state.recurrent_state.timestep_offset
        ),
        preconditioners=rename_keys(model_state.preconditioners),
        update_counts={rename(key): count for key, count in model_state.update_counts.items()},
    )


def _create_activation_cache(model_state: ModelState, create_batches: CalibrationBatchFactory) -> ActivationCache:
    cpu_state = model_state.map_tensors(Tensor.cpu)
    return ActivationCache(cpu_state, lambda: create_batches(cpu_state))


def _remap_and_reconstruct(activations: ActivationCache, mapping: IndexMapping, seed: int) -> ModelState:
    old_state = activations.model_state
    model_state, removed_masks = remap_state(
        old_state, mapping, create_generator(seed, old_state.step, old_state.next_node_id)
    )
    if removed_masks:
        reconstruct_weights(model_state, mapping, removed_masks, activations)
    return model_state


def get_kept_indices(removed_indices: Tensor, width: int) -> Tensor:
    """Return the source indices of a layer of `width` nodes after the nodes `removed_indices` are removed."""
    return torch.ones(width).index_fill(0, removed_indices, 0).nonzero()[:, 0]


def select_nodes_to_copy(layer: Layer, width: int, usefulness: Tensor) -> Tensor:
    """Return the source indices of `layer` widened to `width`. A dense layer copies its most useful nodes first."""
    if layer.wiring == "dense":
        ranking = usefulness.argsort(descending=True, stable=True)
        return torch.cat([torch.arange(layer.width), ranking[torch.arange(width - layer.width) % layer.width]])
    # A tile's nodes share their sources, so a copy stays exact only in a copy of its original's tile.
    # That tile is placed next to the original, which preserves locality.
    old_tile_count = count_tiles(layer.width)
    new_tile_count = count_tiles(width)
    indices = torch.arange(width)
    tile_starts = (-(-(indices // TILE_SIZE + 1) * old_tile_count // new_tile_count) - 1) * TILE_SIZE
    return tile_starts + indices % TILE_SIZE % (layer.width - tile_starts).clamp_max(TILE_SIZE)


def find_renames_by_node_id(old_state: ModelState, new_state: ModelState) -> dict[str, str]:
    """Map each layer of `old_state` whose nodes are in a differently named layer of `new_state` to that name."""
    renames: dict[str, str] = {}
    for old_name, old_nodes in old_state.nodes.items():
        for new_name, new_nodes in new_state.nodes.items():
            # One to one, since branches in a store of format 1 can have used an id twice.
            is_unmatched = old_name not in {*new_state.nodes, *renames} and new_name not in {
                *old_state.nodes,
                *renames.values(),
            }
            if is_unmatched and torch.isin(old_nodes["id"], new_nodes["id"]).any():
                renames[old_name] = new_name
    return renames


def compute_weight_change(old_state: ModelState, new_state: ModelState) -> dict[str, float]:
    """Return, for each consumer, |new - old| / |old| of the averaged weights over the connections in both states."""
    old_state = rename_layers(old_state, find_renames_by_node_id(old_state, new_state))
    source_indices = map_inputs_and_outputs(old_state.architecture, new_state.architecture)
    for name, nodes in new_state.nodes.items():
        source_indices[name] = match_node_ids(
            old_state.nodes[name]["id"] if name in old_state.nodes else nodes["id"][:0], nodes["id"]
        )
    mapping = IndexMapping(new_state.architecture, source_indices, frozenset())
    squared_norms = dict[str, Tensor]()
    for key, spec in new_state.architecture.parameter_specs.items():
        old_spec = old_state.architecture.parameter_specs.get(key)
        if (
            spec.producer is not None
            and old_spec is not None
            and key in new_state.tensor_groups[AVERAGE]
            and old_spec.consumer.cell == spec.consumer.cell
        ):
            old_weights, is_shared = align_weights(old_state, AVERAGE, spec, mapping, new_state.sparse_indices.get(key))
            difference = new_state.tensor_groups[AVERAGE][key].view_as(old_weights) - old_weights
            norms = torch.stack([(difference * is_shared).norm(), (old_weights * is_shared).norm()])
            squared_norms[spec.consumer.name] = squared_norms.get(spec.consumer.name, 0) + norms.square()
    return {name: float((change / size).sqrt()) for name, (change, size) in squared_norms.items() if size > 0}


@torch.no_grad()
def compute_output_change(old_state: ModelState, new_state: ModelState, batches: Sequence[CalibrationBatch]) -> float:
    """Return |new - old| / |old| of the outputs. If those are node activations, a removed node counts as zero."""

    def compute_outputs(model_state: ModelState) -> Tensor:
        model = model_state.copy("cpu").to_functional_model(WEIGHTS, batches[0].inputs.dtype)
        return torch.cat(
            [compute_model_outputs(model, model(inputs, RecurrentState())[0])[mask] for inputs, mask in batches]
        )

    def get_output_ids(model_state: ModelState) -> Tensor:
        return torch.cat([model_state.nodes[name]["id"] for name in model_state.architecture.readout.reads])

    old_outputs = compute_outputs(old_state)
    new_outputs = compute_outputs(new_state)
    if not old_state.architecture.readout.width:
        new_outputs = remap_axis(new_outputs, match_node_ids(get_output_ids(new_state), get_output_ids(old_state)))
    return float((new_outputs - old_outputs).norm() / old_outputs.norm().clamp_min(1e-30))
