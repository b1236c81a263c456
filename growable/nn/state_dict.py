"""Converts between a model's connections and `nn.LSTM`'s parameters.

Layer i has `weight_ih_li`, which concatenates the columns of all its producers, `weight_hh_li`, and two biases of which
only the sum is used.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from growable.errors import Refused
from growable.migrations.state_dicts import decode_lstm_metadata, migrate_lstm_weights
from growable.model.architecture import INPUT, Architecture, Layer, get_bias_key
from growable.model.block_sparse import to_dense_weight
from growable.model.forward import FunctionalModel, TensorDict, concatenate_tensors
from growable.model.state import ModelState, create_model_state

STATE_DICT_FORMAT = 3
PARAMETER_KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def get_parameter_names(layer_index: int, bias: bool = True) -> list[str]:
    return [f"{kind}_l{layer_index}" for kind in PARAMETER_KINDS[: 4 if bias else 2]]


def split_into_connections(
    architecture: Architecture, layer: Layer, tensors: list[Tensor], is_weight: bool = True
) -> TensorDict:
    """Return `tensors`, which are in the order of `PARAMETER_KINDS`, by connection key.

    The two biases are summed if `is_weight`. They have the same gradient, so in any other role the larger is taken.
    """
    *input_specs, recurrent_spec = architecture.iter_connections(layer)
    parts = tensors[0].split([spec.shape[1] for spec in input_specs], 1) if len(input_specs) > 1 else tensors[:1]
    connections = {spec.key: part for spec, part in zip(input_specs, parts)} | {recurrent_spec.key: tensors[1]}
    if len(tensors) > 2:
        bias_ih, bias_hh = tensors[2:]
        connections[get_bias_key(layer.name)] = (
            bias_ih + bias_hh if is_weight else torch.where(bias_ih.abs() < bias_hh.abs(), bias_hh, bias_ih)
        )
    return connections


def merge_into_parameters(
    architecture: Architecture, layer: Layer, connections: Mapping[str, Tensor], is_weight: bool = True
) -> list[Tensor]:
    """Invert `split_into_connections`. If `is_weight`, the whole bias goes into `bias_ih`."""
    *input_specs, recurrent_spec = architecture.iter_connections(layer)
    weights = [concatenate_tensors([connections[spec.key] for spec in input_specs]), connections[recurrent_spec.key]]
    if (bias := connections.get(get_bias_key(layer.name))) is None:
        return weights
    return [*weights, bias, torch.zeros_like(bias) if is_weight else bias]


def parse_state_dict(
    state_dict: Mapping[str, Any], current: ModelState | None = None
) -> tuple[ModelState | None, TensorDict]:
    """Return the saved architecture and node records, or None to keep those of `current`, and the saved weights."""
    if "design" not in state_dict:
        return _infer_state_from_torch_lstm(state_dict, current), dict(state_dict)
    metadata = decode_lstm_metadata(state_dict["design"])
    if metadata["format"] > STATE_DICT_FORMAT:
        raise Refused(f"design has format version {metadata['format']}, from a newer growable.")
    records = {key: tensor for key, tensor in state_dict.items() if key.startswith(("tables/", "nodes/"))}
    weights = {key: tensor for key, tensor in state_dict.items() if key not in records and key != "design"}
    return ModelState.from_flat_tensors(metadata, records), migrate_lstm_weights(weights, metadata)


def _infer_state_from_torch_lstm(state_dict: Mapping[str, Any], current: ModelState | None) -> ModelState | None:
    """Return None if `state_dict` is not that of a supported `nn.LSTM`; torch then reports the mismatched keys."""
    layer_count = next(index for index in range(len(state_dict) + 1) if f"weight_hh_l{index}" not in state_dict)
    is_unsupported = "weight_hh_l0_reverse" in state_dict or "weight_hr_l0" in state_dict
    if not layer_count or "weight_ih_l0" not in state_dict or is_unsupported:
        return None
    shapes = [state_dict[f"weight_hh_l{index}"].shape for index in range(layer_count)]
    if any(row_count != 4 * width for row_count, width in shapes):
        return None
    names = [layer.name for layer in current.architecture.layers] if current else []
    if len(names) != layer_count:
        names = [f"l{index}" for index in range(layer_count)]
    layers = [Layer(name, width) for name, (_, width) in zip(names, shapes)]
    architecture = Architecture.create_empty(state_dict["weight_ih_l0"].shape[1]).replace_layers(layers)
    model_state = create_model_state(architecture, torch.Generator())
    next_node_id = current.next_node_id if current else 0
    first_id = next_node_id if current and current.architecture != architecture else 0
    for nodes in model_state.nodes.values():
        nodes["id"] += first_id
    return replace(model_state, next_node_id=max(model_state.next_node_id + first_id, next_node_id))


def check_supported_options(bidirectional: bool, proj_size: int) -> None:
    if bidirectional:
        raise Refused("growable.LSTM cannot be bidirectional.")
    if proj_size:
        raise Refused("growable.LSTM cannot have projected layers (proj_size).")


def get_effective_weights(lstm: nn.LSTM) -> TensorDict:
    """Return the weights that the next call would use. weight_norm and prune recompute them in a hook."""
    template = next(lstm.parameters())
    with torch.no_grad():
        for hook in lstm._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                hook(lstm, ())
    names = [name for index in range(lstm.num_layers) for name in get_parameter_names(index, lstm.bias)]
    return {name: getattr(lstm, name).detach().to(template, copy=True) for name in names}


@torch.no_grad()
def build_torch_lstm(model: FunctionalModel, bias: bool, batch_first: bool, dropout: float) -> nn.LSTM:
    architecture = model.architecture
    previous_name = INPUT
    for layer in (*architecture.layers, architecture.readout):
        if layer.every > 1 or layer.cell not in ("lstm", "linear"):
            raise Refused(f"nn.LSTM cannot express {layer.name}, a {'slow' if layer.every > 1 else layer.cell} layer.")
        if layer.reads != (previous_name,):
            raise Refused(
                f"nn.LSTM cannot express {layer.name}, which reads {', '.join(layer.reads)} and not just "
                f'{previous_name}. `rewire("{layer.name}", reads=["{previous_name}"])` removes the other connections.'
            )
        previous_name = layer.name
    width = max(layer.width for layer in architecture.layers)
    template = next(iter(model.weights.values()))
    lstm = nn.LSTM(
        architecture.inputs,
        width,
        len(architecture.layers),
        bias,
        batch_first,
        dropout,
        device="meta",
        dtype=template.dtype,
    )
    lstm = lstm.to_empty(device=template.device)
    # A node with no weights and no bias outputs exactly zero, so padding changes nothing.
    for index, layer in enumerate(architecture.layers):
        for name, spec in zip(("weight_ih", "weight_hh"), architecture.iter_connections(layer)):
            source_count = architecture.get_width(str(spec.producer))
            target = getattr(lstm, f"{name}_l{index}")
            dense = to_dense_weight(model.weights[spec.key], layer, model.sparse_indices.get(spec.key), source_count)
            padding = (0, target.shape[1] - source_count, 0, width - layer.width)
            target.copy_(F.pad(dense.view(4, layer.width, -1), padding).flatten(0, 1))
        if bias:
            gate_biases = model.weights[get_bias_key(layer.name)].view(4, -1)
            getattr(lstm, f"bias_ih_l{index}").copy_(F.pad(gate_biases, (0, width - layer.width)).flatten())
            getattr(lstm, f"bias_hh_l{index}").zero_()
    return lstm
