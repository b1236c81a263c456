"""The layers of a network, and the table that maps each parameter axis to a layer.

This module does not import torch, so that read-only commands start quickly.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal

from growable.errors import Refused
from growable.formatting import format_suggestion
from growable.migrations.pickles import restore_pickled_fields

INPUT = "input"
READOUT = "readout"
DEFAULT_FAN_IN = 192
GATE_COUNTS = {"lstm": 4, "gru": 3}  # in torch's order; any other cell type has one
TILE_SIZE = 32  # adjacent nodes of a sparse layer that share one list of source indices

CellType = Literal["lstm", "gru", "tanh"]
Wiring = Literal["dense", "local", "exponential"]


class InvalidArchitectureError(Refused):
    """A list of layers that cannot be built. `layer` is the name of the invalid one."""

    def __init__(self, layer: str, cause: str) -> None:
        super().__init__(f"{layer} {cause}")
        self.layer_name = layer


@dataclass(frozen=True)
class Layer:
    name: str
    width: int
    cell: str = "lstm"
    every: int = 1
    super: bool = False
    wiring: Wiring = "dense"
    fan_in: int = DEFAULT_FAN_IN
    reads: tuple[str, ...] = ()  # source names; before they are resolved, empty selects the default sources

    @property
    def gate_count(self) -> int:
        return GATE_COUNTS.get(self.cell, 1)

    @property
    def type_label(self) -> str:
        """Such as "slow/10 local/192"; empty for a plain LSTM layer."""
        traits = [
            self.cell if self.cell != "lstm" else "",
            f"slow/{self.every}" if self.every > 1 else "",
            "super" if self.super else "",
            f"{self.wiring}/{self.fan_in}" if self.wiring != "dense" else "",
        ]
        return " ".join(filter(None, traits))

    def __str__(self) -> str:
        return f"{self.name} {self.width}" + (f" ({self.type_label})" if self.type_label else "")


@dataclass(frozen=True)
class EmbeddingSpec:
    """An embedding table that a task's encoder declares. It has one column for each input of the network."""

    key: str
    rows: int
    spread: float = 1.0  # standard deviation of new rows
    sparse: bool = False  # a step updates only the rows that it looks up; row 0 stays zero


@dataclass(frozen=True)
class ParameterSpec:
    """The axes of one parameter, whose shape is (gates * consumer width, columns)."""

    key: str
    consumer: Layer  # the consumer: the layer whose nodes index the rows
    producer: str | None = None  # the producer: the layer whose nodes index the columns
    column_count: int | None = None  # None for a bias
    is_sparse: bool = False  # whether sparse indices map each column to a source node
    embedding: EmbeddingSpec | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        row_count = self.consumer.gate_count * self.consumer.width
        return (row_count,) if self.column_count is None else (row_count, self.column_count)


def get_connection_key(consumer: str, source: str) -> str:
    return f"{consumer}/from/{source}"


def get_bias_key(consumer: str) -> str:
    return f"{consumer}/bias"


@dataclass(frozen=True)
class Architecture:
    inputs: int
    layers: tuple[Layer, ...]
    readout: Layer  # one linear node per output; width 0 if the layers' outputs are returned directly
    lookups: tuple[EmbeddingSpec, ...] = ()

    __setstate__ = restore_pickled_fields

    @cached_property
    def layers_by_name(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in (*self.layers, self.readout)}

    @cached_property
    def parameter_specs(self) -> dict[str, ParameterSpec]:
        return {spec.key: spec for spec in self._iter_parameter_specs()}

    def _iter_parameter_specs(self) -> Iterator[ParameterSpec]:
        for layer in self.layers:
            yield from self.iter_connections(layer)
            yield ParameterSpec(get_bias_key(layer.name), layer)
        if self.readout.width:
            yield from self.iter_connections(self.readout)
            yield ParameterSpec(get_bias_key(READOUT), self.readout)
        for lookup in self.lookups:
            yield ParameterSpec(
                lookup.key, Layer(lookup.key, lookup.rows, "lookup"), None, self.inputs, embedding=lookup
            )

    @property
    def task_axis_sizes(self) -> dict[str, int]:
        """The lengths of the axes that belong to the task and not to a layer."""
        return {INPUT: self.inputs, READOUT: self.readout.width} | {lookup.key: lookup.rows for lookup in self.lookups}

    def get_width(self, name: str) -> int:
        return self.inputs if name == INPUT else self.layers_by_name[name].width

    def get_producers(self, consumer: Layer) -> tuple[str, ...]:
        """Return the inputs of `consumer`'s gates: its sources, followed by itself if it is recurrent."""
        return consumer.reads if consumer.name == READOUT else (*consumer.reads, consumer.name)

    def iter_connections(self, consumer: Layer) -> Iterator[ParameterSpec]:
        for source in self.get_producers(consumer):
            width = self.get_width(source)
            is_from_super = source != INPUT and self.layers_by_name[source].super
            is_fully_connected = source != consumer.name and (consumer.super or is_from_super)
            is_sparse = consumer.wiring != "dense" and width > consumer.fan_in and not is_fully_connected
            column_count = consumer.fan_in if is_sparse else width
            yield ParameterSpec(get_connection_key(consumer.name, source), consumer, source, column_count, is_sparse)

    @cached_property
    def parameter_count(self) -> int:
        """The parameter count without sparse embeddings, whose cost per step is negligible."""
        return (
            sum(spec.shape[0] * (spec.column_count or 1) for spec in self.parameter_specs.values())
            - self.sparse_parameter_count
        )

    @cached_property
    def sparse_parameter_count(self) -> int:
        """The parameter count of the sparse embeddings."""
        return sum(lookup.rows for lookup in self.lookups if lookup.sparse) * self.inputs

    @cached_property
    def macs_per_timestep(self) -> float:
        """Multiply-accumulate operations per timestep of a forward pass."""
        total = 0.0
        for spec in self.parameter_specs.values():
            if spec.producer is not None:
                source_period = 1 if spec.producer == INPUT else self.layers_by_name[spec.producer].every
                total += spec.shape[0] * spec.shape[1] / max(spec.consumer.every, source_period)
        return total

    @property
    def widths(self) -> dict[str, int]:
        return {layer.name: layer.width for layer in self.layers}

    @property
    def node_count(self) -> int:
        return sum(layer.width for layer in self.layers)

    def __str__(self) -> str:
        return " → ".join(map(str, self.layers))

    def replace_layers(self, layers: Sequence[Layer], readout: Sequence[str] = ()) -> Architecture:
        """Return this architecture with its layers replaced by `layers`, and all sources resolved.

        A layer that names no sources gets the default ones and keeps its current ones. That makes an insertion
        function-preserving: the old connection remains in parallel with the new layer.
        """
        resolved: list[Layer] = []
        for layer in (*layers, replace(self.readout, reads=tuple(readout))):
            preceding = [INPUT, *(earlier.name for earlier in resolved)]
            for source in layer.reads:
                if source not in preceding:
                    cause = f'reads "{source}", which is neither "{INPUT}" nor a layer before it.'
                    raise InvalidArchitectureError(layer.name, cause + format_suggestion(source, preceding))
            current = self.layers_by_name[layer.name].reads if layer.name in self.layers_by_name else ()
            selected = {*(layer.reads or (*_get_default_sources(resolved), *current))}
            selected |= {earlier.name for earlier in resolved if earlier.super}
            # Without a connection to the readout, a new slow layer's gradient is too small.
            if layer.name == READOUT and layer.width and not layer.reads:
                selected |= {
                    earlier.name
                    for earlier in resolved
                    if earlier.every > 1 and earlier.name not in self.layers_by_name
                }
            resolved.append(replace(layer, reads=tuple(name for name in preceding if name in selected or layer.super)))
        consumed = {source for layer in resolved for source in layer.reads}
        for layer in layers:
            if layer.name not in consumed:
                raise InvalidArchitectureError(layer.name, "is read by no layer and not by the readout.")
        return replace(self, layers=tuple(resolved[:-1]), readout=resolved[-1])

    def get_unresolved_layers(self) -> list[Layer]:
        """Return the layers with their sources unresolved, so that they can be edited and resolved again."""
        return [replace(layer, reads=()) for layer in self.layers]

    def rename_layers(self, names: Mapping[str, str]) -> Architecture:
        def rename_layer(layer: Layer) -> Layer:
            reads = tuple(names.get(source, source) for source in layer.reads)
            return replace(layer, name=names.get(layer.name, layer.name), reads=reads)

        return replace(self, layers=tuple(map(rename_layer, self.layers)), readout=rename_layer(self.readout))

    def replace_output_size(self, output_size: int) -> Architecture:
        return replace(self, readout=replace(self.readout, width=output_size))

    def replace_task_axes(self, other: Architecture) -> Architecture:
        """Return these layers with the inputs, embeddings and outputs of `other`."""
        return replace(self.replace_output_size(other.readout.width), inputs=other.inputs, lookups=other.lookups)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(value: Mapping[str, Any]) -> Architecture:
        def parse_layer(fields: Mapping[str, Any]) -> Layer:
            return Layer(**{**fields, "reads": tuple(fields["reads"])})

        layers = tuple(map(parse_layer, value["layers"]))
        lookups = tuple(EmbeddingSpec(**fields) for fields in value["lookups"])
        return Architecture(value["inputs"], layers, parse_layer(value["readout"]), lookups)

    @staticmethod
    def create_empty(input_size: int, output_size: int = 0, lookups: Sequence[EmbeddingSpec] = ()) -> Architecture:
        return Architecture(input_size, (), Layer(READOUT, output_size, "linear"), tuple(lookups))


def _get_default_sources(preceding: Sequence[Layer]) -> list[str]:
    """Return the nearest preceding layer that is neither slow nor super, and all layers after it."""
    sources = []
    for layer in reversed(preceding):
        sources.append(layer.name)
        if layer.every == 1 and not layer.super:
            return sources
    return [*sources, INPUT]
