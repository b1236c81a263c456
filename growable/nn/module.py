"""The forward pass and the state dict of `growable.LSTM`. `lstm.py` adds the edits."""

import json
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from growable.errors import Refused
from growable.migrations.pickles import rename_module_attributes
from growable.model.architecture import INPUT, Architecture, Layer
from growable.model.forward import FunctionalModel, LayerOutput, RecurrentState, TensorDict, concatenate_tensors
from growable.model.state import WEIGHTS, ModelState, create_model_state
from growable.nn.binding import LayerParameters
from growable.nn.hidden_state import LSTMState, get_output_size, to_lstm_state, to_recurrent_state
from growable.nn.input_buffer import (
    get_input_buffer,
)
from growable.nn.state_dict import (
    STATE_DICT_FORMAT,
    get_parameter_names,
    merge_into_parameters,
    parse_state_dict,
    split_into_connections,
)
from growable.nn.transaction import ParameterTransaction


class RecurrentLayers(nn.Module):
    bidirectional = False
    proj_size = 0
    mode = "LSTM"

    def __init__(self, model_state: ModelState, bias: bool, batch_first: bool, dropout: float) -> None:
        super().__init__()
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = dropout
        architecture = model_state.architecture
        parameters = LayerParameters()
        for layer in architecture.layers:
            weights = merge_into_parameters(architecture, layer, model_state.weights)[: 4 if bias else 2]
            parameters[layer.name] = [nn.Parameter(weight.contiguous()) for weight in weights]
        self._metadata = _strip_weights(model_state, parameters)
        self._parameters = self._name_parameters(parameters)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_module_attributes(state))

    def _name_parameters(self, parameters: LayerParameters) -> dict[str, Any]:
        return {
            name: parameter
            for index, layer_parameters in enumerate(parameters.values())
            for name, parameter in zip(get_parameter_names(index), layer_parameters)
        }

    def _install_state(
        self, transaction: ParameterTransaction, model_state: ModelState, parameters: LayerParameters
    ) -> None:
        old_parameters = self._parameters
        new_parameters = self._name_parameters(parameters)
        kinds = {
            parameter: name.rpartition("_")[0] for name, parameter in (*old_parameters.items(), *new_parameters.items())
        }
        transaction.update_parameter_groups(list(self.parameters()), list(new_parameters.values()), kinds.__getitem__)
        transaction.set_attribute(self, "_parameters", new_parameters)
        transaction.set_attribute(self, "_metadata", _strip_weights(model_state, parameters))
        get_input_buffer(self).last_layer_outputs = {}

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [
            [getattr(self, name) for name in get_parameter_names(index, self.bias)] for index in range(self.num_layers)
        ]

    def _get_parameters_by_layer(self) -> LayerParameters:
        return {layer.name: parameters for layer, parameters in zip(self.layers, self.all_weights)}

    def reset_parameters(self) -> None:
        """Reinitialize the weights as for a new module of this architecture, and clear the nodes' usefulness."""
        weights = create_model_state(self.architecture, torch.default_generator).weights
        with torch.no_grad():
            for layer, parameters in zip(self.layers, self.all_weights):
                for parameter, value in zip(parameters, merge_into_parameters(self.architecture, layer, weights)):
                    parameter.copy_(value)
        for nodes in self._metadata.nodes.values():
            nodes["usefulness"].zero_()
            nodes["measured"].zero_()

    def _apply(self, fn: Any, recurse: bool = True) -> RecurrentLayers:
        super()._apply(fn, recurse)
        self._metadata = self._metadata.map_tensors(lambda tensor: tensor.to(next(self.parameters()).device))
        return self

    @property
    def architecture(self) -> Architecture:
        return self._metadata.architecture

    @property
    def next_node_id(self) -> int:
        """The id that the next new node gets."""
        return self._metadata.next_node_id

    def reserve_node_ids(self, next_node_id: int, step: int | None = None) -> None:
        """Give new nodes ids of at least `next_node_id`, and record `step` as their creation step."""
        self._metadata.next_node_id = max(self._metadata.next_node_id, next_node_id)
        self._metadata.step = self._metadata.step if step is None else step

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.architecture.layers

    @property
    def input_size(self) -> int:
        return self.architecture.inputs

    @property
    def hidden_size(self) -> int:
        """The widest layer's width."""
        return max(layer.width for layer in self.layers)

    @property
    def output_size(self) -> int:
        return get_output_size(self.architecture)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def flatten_parameters(self) -> None:
        """Do nothing. Code written for `nn.LSTM` calls this, but each pass flattens the weights for cuDNN."""

    def extra_repr(self) -> str:
        return f"{self.input_size} → {self.architecture}"

    def _build_functional_model(self) -> FunctionalModel:
        weights = TensorDict()
        for layer, parameters in zip(self.layers, self.all_weights):
            weights |= split_into_connections(self.architecture, layer, parameters)
        return FunctionalModel(self.architecture, weights, self._metadata.sparse_indices)

    def forward(self, input: Tensor | PackedSequence, hx: LSTMState | None = None) -> tuple[Any, LSTMState]:
        if torch.compiler.is_dynamo_compiling():  # Dynamo runs nn.LSTM eagerly in the same way
            return torch.compiler.disable(self._forward_eager)(input, hx)
        return self._forward_eager(input, hx)

    def _forward_eager(self, input: Tensor | PackedSequence, hx: LSTMState | None) -> tuple[Any, LSTMState]:
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        if input.dim() == 2:
            outputs, (h, c) = self._forward_batched(input[:, None], hx and (hx[0][:, None], hx[1][:, None]))
            return outputs[:, 0], (h[:, 0], c[:, 0])
        outputs, state = self._forward_batched(input.transpose(0, 1) if self.batch_first else input, hx)
        return outputs.transpose(0, 1) if self.batch_first else outputs, state

    def _forward_batched(self, inputs: Tensor, state: LSTMState | None) -> tuple[Tensor, LSTMState]:
        self._check_input_shape(inputs, 3)
        recurrent_state = (
            RecurrentState() if state is None else to_recurrent_state(self.architecture, state, inputs.shape[1])
        )
        outputs, recurrent_state = self._run_layers(inputs, recurrent_state)
        final_state = to_lstm_state(self.architecture, recurrent_state, outputs[0])
        if _is_eager():
            get_input_buffer(self).add_call(inputs, None, state, final_state[0])
        return outputs, final_state

    def _forward_packed(self, packed: PackedSequence, state: LSTMState | None) -> tuple[PackedSequence, LSTMState]:
        """Run one ordinary pass for each segment of time in which the batch size is constant."""
        data, batch_sizes, sorted_indices, unsorted_indices = packed
        self._check_input_shape(data, 2)
        if state is not None and sorted_indices is not None:
            state = state[0][:, sorted_indices], state[1][:, sorted_indices]
        recurrent_state = (
            RecurrentState() if state is None else to_recurrent_state(self.architecture, state, int(batch_sizes[0]))
        )
        segments = [(batch_size, len(list(timesteps))) for batch_size, timesteps in groupby(batch_sizes.tolist())]
        chunks = data.split([batch_size * length for batch_size, length in segments])
        next_batch_sizes = [batch_size for batch_size, _ in segments[1:]] + [0]
        outputs: list[Tensor] = []
        final_states = []
        for (batch_size, length), chunk, next_batch_size in zip(segments, chunks, next_batch_sizes):
            inputs = chunk.unflatten(0, (length, batch_size))
            recurrent_state = recurrent_state.slice_batch(batch_size)
            output, recurrent_state = self._run_layers(inputs, recurrent_state, is_first=not outputs)
            outputs.append(output.flatten(0, 1))
            final_states.append(
                [part[:, next_batch_size:] for part in to_lstm_state(self.architecture, recurrent_state, output[0])]
            )
        h, c = (torch.cat(parts[::-1], 1) for parts in zip(*final_states))
        if _is_eager():
            get_input_buffer(self).add_call(data, batch_sizes, None, h)
        final_state = (h, c) if unsorted_indices is None else (h[:, unsorted_indices], c[:, unsorted_indices])
        return PackedSequence(torch.cat(outputs), batch_sizes, sorted_indices, unsorted_indices), final_state

    def _check_input_shape(self, inputs: Tensor, dimension_count: int) -> None:
        if inputs.dim() != dimension_count or inputs.shape[-1] != self.input_size or not len(inputs):
            raise Refused(
                f"The input should be sequences of {self.input_size} features, but its shape is {tuple(inputs.shape)}."
            )

    def _run_layers(
        self, inputs: Tensor, recurrent_state: RecurrentState, is_first: bool = True
    ) -> tuple[Tensor, RecurrentState]:
        def apply_dropout(source: str, values: Tensor) -> Tensor:
            return values if source == INPUT else F.dropout(values, self.dropout)

        device_type = inputs.device.type
        model = self._build_functional_model()
        dropout = apply_dropout if self.training and self.dropout else None
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            with torch.autocast(device_type, enabled=False):
                layer_outputs, recurrent_state = model(
                    inputs.to(torch.get_autocast_dtype(device_type)), recurrent_state, dropout
                )
        else:
            layer_outputs, recurrent_state = model(
                inputs.to(next(iter(model.weights.values())).dtype), recurrent_state, dropout
            )
        if is_first and torch.is_grad_enabled() and _is_eager():
            get_input_buffer(self).last_layer_outputs = {
                name: LayerOutput(values.detach(), value_indices)
                for name, (values, value_indices) in layer_outputs.items()
            }
        if _is_eager() and (captured := get_input_buffer(self).captured_outputs) is not None:
            captured.append(layer_outputs)
        outputs = [layer_outputs[name].expand_to_timesteps() for name in self.architecture.readout.reads]
        return concatenate_tensors(outputs), recurrent_state

    # A state_dict holds tensors only, so that safetensors and `weights_only` can store it.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = json.dumps({"format": STATE_DICT_FORMAT, **self._metadata.get_metadata()}).encode()
        destination[f"{prefix}design"] = torch.frombuffer(bytearray(metadata), dtype=torch.uint8)
        destination.update({prefix + path: tensor for path, tensor in self._metadata.get_flat_tensors().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Adopt the saved architecture, or the sizes of a saved `nn.LSTM`, and then let torch load the weights."""
        entries = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        get_input_buffer(self).is_untrained = False
        try:
            model_state, weights = parse_state_dict(entries, self._metadata)
            if model_state is not None:
                self._adopt_architecture(model_state, weights)
        except Refused as error:
            error_messages = args[-1]
            error_messages.append(f"{prefix}{error}")
            return
        super()._load_from_state_dict({prefix + key: tensor for key, tensor in weights.items()}, prefix, *args)

    def _adopt_architecture(self, model_state: ModelState, weights: TensorDict) -> None:
        template = next(self.parameters())
        parameters = LayerParameters()
        with ParameterTransaction([self]) as transaction:
            for index, layer in enumerate(model_state.architecture.layers):
                if missing := [name for name in get_parameter_names(index, self.bias) if name not in weights]:
                    raise Refused(f"{missing[0]} is missing.")
                parameters[layer.name] = []
                for name in get_parameter_names(index, self.bias):
                    parameter = self._parameters.get(name)
                    if parameter is not None and parameter.shape != weights[name].shape:
                        transaction.write_parameter(parameter, {WEIGHTS: weights[name]})
                    parameters[layer.name].append(
                        nn.Parameter(weights[name].to(template, copy=True)) if parameter is None else parameter
                    )
            self._install_state(transaction, model_state.copy(), parameters)


def _is_eager() -> bool:
    return not (
        torch._C._get_tracing_state() or torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active()
    )


def _strip_weights(model_state: ModelState, parameters: LayerParameters) -> ModelState:
    """Return `model_state` without weights, readout and embeddings, on the device of `parameters`."""
    architecture = replace(model_state.architecture.replace_output_size(0), lookups=())
    device = next(iter(parameters.values()))[0].device
    stripped = ModelState(
        architecture,
        {},
        model_state.sparse_indices,
        model_state.nodes,
        step=model_state.step,
        next_node_id=model_state.next_node_id,
    )
    return stripped.map_tensors(lambda tensor: tensor.to(device))
