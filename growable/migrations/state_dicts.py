"""Reads the state dicts of formats 1 and 2: a `growable.LSTM`'s, and those in a Tracker's snapshot.

In those formats each connection was a parameter of its own, named `weights.CONSUMER/from/PRODUCER`, and a Tracker
always had a `growable.LSTM`, at most one optimizer and at most one scheduler.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from growable.migrations.snapshots import migrate_network_format_1

CONNECTION_PREFIX = "weights."
TRACKED_LSTM_PREFIX = "lstm."
AVERAGED_WEIGHTS_KEY = "ax"  # ASGD's; the only optimizer state that is a set of weights


def decode_lstm_metadata(design: Tensor) -> dict[str, Any]:
    """Decode the `design` entry of a `growable.LSTM`'s state dict of any format, with the current field names."""
    metadata = json.loads(design.cpu().numpy().tobytes())
    return migrate_network_format_1(metadata) if metadata["format"] == 1 else metadata


def migrate_lstm_weights(weights: Mapping[str, Tensor], metadata: dict[str, Any]) -> dict[str, Tensor]:
    """Return `weights` with any per-connection parameters merged into `nn.LSTM`'s parameters."""
    connections = _select_by_prefix(weights, CONNECTION_PREFIX)
    others = {key: weight for key, weight in weights.items() if not key.startswith(CONNECTION_PREFIX)}
    return others | _merge_connections(connections, metadata) if connections else others


def extract_tracked_network(model: Mapping[str, Tensor], step: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the metadata and flat tensors of the `ModelState` in an old Tracker snapshot's `model` state dict."""
    lstm = _select_by_prefix(model, TRACKED_LSTM_PREFIX)
    tensors = {f"average/{key}": weight for key, weight in _select_by_prefix(lstm, CONNECTION_PREFIX).items()}
    tensors |= {path: tensor for path, tensor in lstm.items() if path.startswith(("tables/", "nodes/"))}
    return decode_lstm_metadata(lstm["design"]) | {"step": step}, tensors


def migrate_tracker_state_dicts(state_dicts: dict[str, Any]) -> dict[str, Any]:
    """Return the state dicts of a Tracker's snapshot in the current format."""
    if "optimizers" in state_dicts:
        return state_dicts
    return {
        "model": state_dicts["model"],
        "attributes": [],
        "optimizers": [_migrate_optimizer(state_dicts)] if state_dicts["optimizer"] else [],
        "schedulers": [{"kind": None, "state": state_dicts["scheduler"]}] if state_dicts["scheduler"] else [],
    }


def _select_by_prefix[Value](entries: Mapping[str, Value], prefix: str) -> dict[str, Value]:
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}


def _merge_connections(
    connections: Mapping[str, Tensor], metadata: dict[str, Any], is_weight: bool = True
) -> dict[str, Tensor]:
    """Name `connections` as `nn.LSTM` does. The second bias is zero if `is_weight`, and otherwise equals the first."""
    parameters = {}
    for index, layer in enumerate(metadata["architecture"]["layers"]):
        name = layer["name"]
        input_weights = [connections[f"{name}/from/{producer}"] for producer in layer["reads"]]
        parameters[f"weight_ih_l{index}"] = torch.cat(input_weights, -1)
        parameters[f"weight_hh_l{index}"] = connections[f"{name}/from/{name}"]
        if (bias := connections.get(f"{name}/bias")) is not None:
            parameters[f"bias_ih_l{index}"] = bias
            parameters[f"bias_hh_l{index}"] = torch.zeros_like(bias) if is_weight else bias
    return parameters


def _migrate_optimizer(state_dicts: dict[str, Any]) -> dict[str, Any]:
    """Add the LSTM's current parameters to the first group, with their state assembled from the connections'."""
    optimizer = state_dicts["optimizer"]
    names = [list(group_names) for group_names in state_dicts["groups"]]
    groups = [{**group, "params": list(group["params"])} for group in optimizer["param_groups"]]
    states_by_name = {
        name: optimizer["state"].get(index, {})
        for group_names, group in zip(names, groups)
        for name, index in zip(group_names, group["params"])
        if name
    }
    parameter_states = _assemble_parameter_states(
        _select_by_prefix(state_dicts["model"], TRACKED_LSTM_PREFIX),
        _select_by_prefix(states_by_name, TRACKED_LSTM_PREFIX + CONNECTION_PREFIX),
    )
    names[0] += parameter_states
    groups[0]["params"] += parameter_states
    return {"kind": None, "names": names, "param_groups": groups, "state": optimizer["state"] | parameter_states}


def _assemble_parameter_states(
    lstm: Mapping[str, Tensor], connection_states: dict[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    metadata = decode_lstm_metadata(lstm["design"])
    weights = _select_by_prefix(lstm, CONNECTION_PREFIX)
    parameter_states: dict[str, dict[str, Any]] = {name: {} for name in _merge_connections(weights, metadata)}
    first_state: dict[str, Any] = next((state for state in connection_states.values() if state), {})
    for state_key in dict.fromkeys(key for state in connection_states.values() for key in state):
        old_values = [state.get(state_key) for state in connection_states.values()]
        if any(isinstance(value, Tensor) and value.dim() for value in old_values):
            tensors = {
                key: connection_states.get(key, {}).get(state_key, torch.zeros(())).expand_as(weight)
                for key, weight in weights.items()
            }
            values: dict[str, Any] = _merge_connections(tensors, metadata, state_key == AVERAGED_WEIGHTS_KEY)
        else:  # a scalar, such as the step count
            values = dict.fromkeys(parameter_states, first_state.get(state_key))
        for name, value in values.items():
            parameter_states[name][state_key] = value.clone() if isinstance(value, Tensor) else value
    return {TRACKED_LSTM_PREFIX + name: state for name, state in parameter_states.items()}
