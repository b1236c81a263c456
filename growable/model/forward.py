"""The forward pass through a stack of layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from growable.migrations.pickles import restore_pickled_fields
from growable.model.architecture import (
    INPUT,
    TILE_SIZE,
    Architecture,
    Layer,
    ParameterSpec,
    get_bias_key,
    get_connection_key,
)
from growable.model.block_sparse import count_tiles, group_rows_by_tile, split_gru_candidate
from growable.model.scan import RecurrentScan

TensorDict = dict[str, Tensor]
DropoutFunction = Callable[[str, Tensor], Tensor]

CHUNK_ELEMENT_COUNT = 1 << 21  # elements processed per chunk, so that they stay in the CPU cache
SCAN_STEP_OVERHEAD_MACS = 6e6  # what the fused operator computes while Python runs one timestep


@dataclass(frozen=True)
class RecurrentState:
    """The recurrent state between windows: (batch, width) tensors. A missing key means zeros."""

    tensors: TensorDict = field(default_factory=dict)
    timestep_offset: int = 0  # timesteps processed, which determines when slow layers update

    __setstate__ = restore_pickled_fields

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> RecurrentState:
        return RecurrentState({key: function(value) for key, value in self.tensors.items()}, self.timestep_offset)

    def slice_batch(self, sequence_count: int) -> RecurrentState:
        return self.map_tensors(lambda value: value[:sequence_count])


def get_state_owners(architecture: Architecture) -> dict[str, str]:
    """Map each key of the recurrent state to the layer whose nodes index its columns."""
    keys = {}
    for layer in architecture.layers:
        keys[f"{layer.name}/h"] = layer.name
        if layer.cell == "lstm":
            keys[f"{layer.name}/c"] = layer.name
        if layer.every > 1:
            keys |= {f"{layer.name}/sum/{source}": source for source in layer.reads}
    return keys


class LayerOutput(NamedTuple):
    """A layer's output. A slow layer has its initial value, followed by one value per update."""

    values: Tensor  # (timesteps or 1 + updates, batch, width)
    value_indices: Tensor | None = None  # for a slow layer, each timestep's index into `values`

    def expand_to_timesteps(self) -> Tensor:
        return self.values if self.value_indices is None else self.values.index_select(0, self.value_indices)


def concatenate_tensors(tensors: Sequence[Tensor], dim: int = -1) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def select_slow_sources(layer_outputs: Mapping[str, LayerOutput]) -> list[str]:
    """Return the sources to project once per update. At least one source is left to be read at every timestep."""
    slow = [source for source, output in layer_outputs.items() if output.value_indices is not None]
    return slow if len(slow) < len(layer_outputs) else slow[1:]


def pool_timesteps(
    values: Tensor, period: int, timestep_offset: int, partial_sum: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Average `values` over each complete `period`. Return the means and the partial sum of the incomplete one."""
    phase = timestep_offset % period
    accumulator_dtype = torch.promote_types(values.dtype, torch.float32)
    segment_indices = (torch.arange(len(values), device=values.device) + phase) // period
    sums = values.new_zeros((len(values) + phase) // period + 1, *values.shape[1:], dtype=accumulator_dtype)
    if partial_sum is not None:
        sums[0] = partial_sum
    sums = sums.index_add(0, segment_indices, values.to(accumulator_dtype))
    return (sums[:-1] / period).to(values.dtype), sums[-1]


@dataclass(frozen=True)
class FunctionalModel:
    """An architecture with weights. It computes in the precision of its inputs."""

    architecture: Architecture
    weights: Mapping[str, Tensor]
    sparse_indices: Mapping[str, Tensor]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the layers' weights."""
        name = self.architecture.layers[0].name
        return self.weights[get_connection_key(name, name)].dtype

    def __call__(
        self, inputs: Tensor, recurrent_state: RecurrentState, dropout: DropoutFunction | None = None
    ) -> tuple[dict[str, LayerOutput], RecurrentState]:
        """Map (timesteps, batch, inputs) to every layer's output and the final state. `dropout` acts between layers."""
        layer_outputs = {INPUT: LayerOutput(inputs)}
        final_state = TensorDict()
        for layer in self.architecture.layers:
            layer_outputs[layer.name], state = self.run_layer(
                layer, get_layer_inputs(layer, layer_outputs, dropout), recurrent_state
            )
            final_state |= state
        return layer_outputs, RecurrentState(final_state, recurrent_state.timestep_offset + len(inputs))

    def run_layer(
        self, layer: Layer, sources: dict[str, LayerOutput], recurrent_state: RecurrentState
    ) -> tuple[LayerOutput, TensorDict]:
        template = next(iter(sources.values()))
        timestep_count = len(template.values if template.value_indices is None else template.value_indices)
        keys = [f"{layer.name}/h", f"{layer.name}/c"][: 1 + (layer.cell == "lstm")]
        zeros = template.values.new_zeros(template.values.shape[1], layer.width)
        state = [recurrent_state.tensors.get(key, zeros).to(zeros.dtype) for key in keys]
        if layer.every == 1:
            outputs, state = self._run_recurrence(layer, sources, state, recurrent_state.timestep_offset)
            return LayerOutput(outputs), dict(zip(keys, state))

        pooled = {}
        sums = {}
        for source, output in sources.items():
            key = f"{layer.name}/sum/{source}"
            means, sums[key] = pool_timesteps(
                output.expand_to_timesteps(),
                layer.every,
                recurrent_state.timestep_offset,
                recurrent_state.tensors.get(key),
            )
            pooled[source] = LayerOutput(means)
        values = state[0][None]
        if len(means):
            outputs, state = self._run_recurrence(layer, pooled, state, recurrent_state.timestep_offset)
            values = torch.cat([values, outputs])
        phase = recurrent_state.timestep_offset % layer.every
        value_indices = (torch.arange(1, timestep_count + 1, device=values.device) + phase) // layer.every
        return LayerOutput(values, value_indices), dict(zip(keys, state)) | sums

    def _get_bias(self, layer: Layer) -> Tensor:
        if (bias := self.weights.get(get_bias_key(layer.name))) is not None:
            return bias
        return self.weights[get_connection_key(layer.name, layer.name)].new_zeros(layer.gate_count * layer.width)

    def _run_recurrence(
        self, layer: Layer, sources: dict[str, LayerOutput], state: list[Tensor], timestep_offset: int
    ) -> tuple[Tensor, list[Tensor]]:
        is_sparse = any(spec.is_sparse for spec in self.architecture.iter_connections(layer))
        redundant_macs = (
            layer.gate_count * state[0].numel() * sum(map(self.architecture.get_width, select_slow_sources(sources)))
        )
        # cuDNN on repeated values is always faster than a Python loop on fewer of them.
        if is_sparse or (redundant_macs > SCAN_STEP_OVERHEAD_MACS and state[0].is_cpu):
            return self._run_scan(layer, sources, state, timestep_offset, is_sparse)
        inputs = concatenate_tensors([output.expand_to_timesteps() for output in sources.values()])
        parameters = [
            concatenate_tensors([self.weights[get_connection_key(layer.name, source)] for source in sources]),
            self.weights[get_connection_key(layer.name, layer.name)],
            bias := self._get_bias(layer),
            torch.zeros_like(bias),
        ]
        parameters = [parameter.to(inputs.dtype) for parameter in parameters]
        if inputs.is_cuda:  # cuDNN requires one contiguous buffer
            flat = torch.cat([parameter.flatten() for parameter in parameters])
            chunks = flat.split([parameter.numel() for parameter in parameters])
            parameters = [chunk.view_as(parameter) for chunk, parameter in zip(chunks, parameters)]
        initial_state = [tensor[None].contiguous() for tensor in state]
        options = (True, 1, 0.0, inputs.is_cuda and torch.is_grad_enabled(), False, False)
        if layer.cell == "lstm":
            outputs, *final_state = torch.lstm(inputs, initial_state, parameters, *options)
        else:
            operator = torch.gru if layer.cell == "gru" else torch.rnn_tanh
            outputs, *final_state = operator(inputs, initial_state[0], parameters, *options)
        return outputs, [tensor[0] for tensor in final_state]

    def _run_scan(
        self, layer: Layer, sources: dict[str, LayerOutput], state: list[Tensor], timestep_offset: int, is_sparse: bool
    ) -> tuple[Tensor, list[Tensor]]:
        template = state[0]
        specs = {spec.producer: spec for spec in self.architecture.iter_connections(layer)}
        tiles = count_tiles(layer.width) if is_sparse else 1

        def get_tiled_weight(key: str) -> Tensor:
            weight = self._get_bias(layer)[:, None] if key == get_bias_key(layer.name) else self.weights[key]
            weight = split_gru_candidate(weight.to(template.dtype), self.architecture.parameter_specs[key])
            return group_rows_by_tile(weight, layer) if is_sparse else weight[None]

        def get_indices(spec: ParameterSpec) -> Tensor:
            dense_indices = torch.arange(spec.shape[1], device=template.device).expand(tiles, -1)
            return self.sparse_indices[spec.key] if spec.is_sparse else dense_indices

        slow = select_slow_sources(sources)
        fast = [source for source in sources if source not in slow]
        inputs = [sources[source].expand_to_timesteps().mT for source in fast]
        timestep_count, _, batch_size = inputs[0].shape
        keys = [*(specs[source].key for source in fast), get_bias_key(layer.name), specs[layer.name].key]
        column_indices = None
        if is_sparse:
            tensors = [get_indices(specs[source]) for source in (*fast, layer.name)]
            tensors.insert(-1, torch.zeros_like(tensors[0][:, :1]))
            sizes = [0, *(values.shape[1] for values in inputs), 1]
            column_indices = torch.cat([tensor + sum(sizes[: i + 1]) for i, tensor in enumerate(tensors)], 1).flatten()

        # Slow sources are projected once per segment: a run of timesteps in which none of them updates.
        periods = [self.architecture.layers_by_name[source].every for source in slow]
        update_counts = [
            tuple((timestep_offset % period + t + 1) // period for period in periods) for t in range(timestep_count)
        ]
        segments = {counts: i for i, counts in enumerate(dict.fromkeys(update_counts))}
        slow_terms = None
        for source, indices in zip(slow, zip(*segments)):
            activations = torch.stack([sources[source].values[index] for index in indices]).flatten(0, 1).T
            spec = specs[source]
            activations = F.embedding(get_indices(spec), activations.contiguous()) if is_sparse else activations[None]
            product = (get_tiled_weight(spec.key) @ activations).unflatten(2, (-1, batch_size)).permute(2, 0, 1, 3)
            slow_terms = product.contiguous() if slow_terms is None else slow_terms + product

        padding = -layer.width % TILE_SIZE if is_sparse else 0
        h, c = [*(F.pad(tensor, (0, padding)).T.contiguous() for tensor in state), None][:2]
        outputs, c = RecurrentScan.apply(
            torch.cat([*inputs, template.new_ones(timestep_count, 1, batch_size)], 1),
            torch.cat([get_tiled_weight(key) for key in keys], 2),
            column_indices,
            h,
            c,
            slow_terms,
            [segments[counts] for counts in update_counts],
            layer.cell,
        )
        outputs = outputs[:, : layer.width].mT
        return outputs, [outputs[-1]] if c is None else [outputs[-1], c[: layer.width].T]


def get_layer_inputs(
    consumer: Layer, layer_outputs: Mapping[str, LayerOutput], dropout: DropoutFunction | None
) -> dict[str, LayerOutput]:
    """Return the outputs that `consumer` reads, after dropout."""
    sources = {source: layer_outputs[source] for source in consumer.reads}
    if dropout is None:
        return sources
    return {
        source: LayerOutput(dropout(source, output.values), output.value_indices) for source, output in sources.items()
    }
