"""Runs the network one timestep at a time, for sampling, search and export.

Each sequence's state includes the slow layers' clocks, so sequences in a batch may be at different timesteps.
"""

import torch
from torch import Tensor, nn

from growable.model.architecture import INPUT, READOUT, Layer, get_bias_key, get_connection_key
from growable.model.block_sparse import group_rows_by_tile, split_gru_candidate
from growable.model.forward import FunctionalModel, TensorDict, concatenate_tensors, get_state_owners


class DecodeStep(nn.Module):
    """One timestep, computed in `dtype`. `state_sizes` gives the width of each state tensor; all start as zeros."""

    def __init__(self, model: FunctionalModel, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model = model
        self.architecture = model.architecture
        self.dtype = dtype
        self.state_sizes = {
            key: self.architecture.get_width(owner) for key, owner in get_state_owners(self.architecture).items()
        }
        self.state_sizes |= {f"{layer.name}/clock": 1 for layer in self.architecture.layers if layer.every > 1}
        self.gate_weights = {
            layer.name: self._prepare_weights(layer) for layer in self.architecture.layers_by_name.values()
        }

    def run_timestep(self, features: Tensor, state: TensorDict) -> Tensor:
        """Map `features` (batch, inputs) to (batch, outputs), and update `state` in place."""
        outputs = {INPUT: features}
        for layer in self.architecture.layers:
            inputs = [outputs[source] for source in layer.reads]
            update_layer = self._update_cell if layer.every == 1 else self._update_slow_layer
            state |= update_layer(layer, inputs, state)
            outputs[layer.name] = state[f"{layer.name}/h"]
        readout = self.architecture.layers_by_name[READOUT]
        return self._compute_gates(readout, [outputs[source] for source in readout.reads])[0]

    def _prepare_weights(self, layer: Layer) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the concatenated weight of all connections into `layer`, its bias, and its sparse indices if any."""
        connections = list(self.architecture.iter_connections(layer))
        weights = [split_gru_candidate(self.model.weights[spec.key], spec) for spec in connections]
        weight = concatenate_tensors(weights).to(self.dtype)
        bias_key = get_bias_key(layer.name)
        bias = split_gru_candidate(self.model.weights[bias_key], self.architecture.parameter_specs[bias_key])
        bias = bias.to(self.dtype).view(-1, 1, layer.width)
        if not any(spec.is_sparse for spec in connections):
            return weight.unflatten(0, (len(bias), -1)).mT.contiguous(), bias, None
        weight = group_rows_by_tile(weight, layer)
        indices = []
        offset = 0
        for producer in self.architecture.get_producers(layer):
            width = self.architecture.get_width(producer)
            all_nodes = torch.arange(width, device=weight.device).expand(len(weight), -1)
            indices.append(self.model.sparse_indices.get(get_connection_key(layer.name, producer), all_nodes) + offset)
            offset += width
        return weight.mT.contiguous(), bias, concatenate_tensors(indices)

    def _compute_gates(self, layer: Layer, inputs: list[Tensor]) -> Tensor:
        """Return pre-activations (gates, batch, width). One matmul per gate lets one sequence use several cores."""
        weight, bias, sparse_indices = self.gate_weights[layer.name]
        features = concatenate_tensors(inputs).to(self.dtype)
        if sparse_indices is None:
            return torch.baddbmm(bias, features.expand(len(bias), -1, -1), weight).float()
        tiles = torch.bmm(features[:, sparse_indices].transpose(0, 1), weight).unflatten(2, (len(bias), -1))
        return (tiles.permute(2, 1, 0, 3).flatten(2)[..., : layer.width] + bias).float()

    def _update_cell(self, layer: Layer, inputs: list[Tensor], state: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden_key, cell_key = f"{layer.name}/h", f"{layer.name}/c"
        gates = self._compute_gates(layer, [*inputs, state[hidden_key]])
        if layer.cell == "tanh":
            return {hidden_key: gates[0].tanh()}
        if layer.cell == "gru":
            reset, update = gates[:2].sigmoid().unbind()
            candidate = torch.addcmul(gates[2], reset, gates[3]).tanh()
            return {hidden_key: torch.addcmul(candidate, update, state[hidden_key] - candidate)}
        input_gate, forget_gate, _, output_gate = gates.sigmoid().unbind()
        cell = torch.addcmul(forget_gate * state[cell_key], input_gate, gates[2].tanh())
        return {hidden_key: output_gate * cell.tanh(), cell_key: cell}

    def _update_slow_layer(self, layer: Layer, inputs: list[Tensor], state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Accumulate `inputs`, and update the cell on their mean once per `layer.every` timesteps."""
        clock_key = f"{layer.name}/clock"
        sum_keys = [f"{layer.name}/sum/{source}" for source in layer.reads]
        accumulated = {clock_key: state[clock_key] + 1}
        accumulated |= {key: state[key] + features for key, features in zip(sum_keys, inputs)}
        is_due = accumulated[clock_key] >= layer.every
        if not torch.compiler.is_exporting() and not is_due.any():
            return accumulated
        updated = self._update_cell(layer, [accumulated[key] / layer.every for key in sum_keys], state)
        outputs = {key: torch.where(is_due, value, state[key]) for key, value in updated.items()}
        return outputs | {key: value * ~is_due for key, value in accumulated.items()}
