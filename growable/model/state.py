"""The state of a model: its architecture, weights, optimizer state, node records and recurrent state."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from growable.migrations.pickles import restore_pickled_fields
from growable.model.architecture import INPUT, READOUT, Architecture, ParameterSpec
from growable.model.block_sparse import create_sparse_indices
from growable.model.forward import FunctionalModel, RecurrentState, TensorDict

WEIGHTS = "weights"
AVERAGE = "average"
MOMENTUM = "momentum"
VARIANCE = "variance"
ADAGRAD_ACCUMULATOR = "squares"  # a sparse embedding's sum of squared gradients, one per row
BASE_EMBEDDING = "base"  # a sparse embedding at the start of fine-tuning, which is never forgotten
EMBEDDING_HISTORY = ("earlier", "earliest")  # a sparse embedding at the start of each of the last two data partitions


@dataclass
class ModelState:
    architecture: Architecture
    # Group -> key -> tensor, shaped as the key's parameter spec says. A group is a set of weights or one of an
    # optimizer's moments, and may lack keys.
    tensor_groups: dict[str, TensorDict]
    sparse_indices: TensorDict = field(default_factory=dict)  # connection key -> (tiles, fan_in) source indices
    nodes: dict[str, TensorDict] = field(default_factory=dict)  # layer name -> field -> one value per node
    recurrent_state: RecurrentState = field(default_factory=RecurrentState)
    preconditioners: TensorDict = field(default_factory=dict)  # Muon's cached preconditioners; an edit clears them
    update_counts: dict[str, int] = field(default_factory=dict)  # key -> optimizer updates so far
    step: int = 0
    next_node_id: int = 0

    __setstate__ = restore_pickled_fields

    @property
    def weights(self) -> TensorDict:
        return self.tensor_groups.get(WEIGHTS) or self.tensor_groups[AVERAGE]

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    def to_functional_model(self, group: str = AVERAGE, dtype: torch.dtype | None = None) -> FunctionalModel:
        """Return the model with the weights of `group`, if present, in `dtype`. Embeddings are large and not cast."""
        weights = self.tensor_groups.get(group, self.weights)
        specs = self.architecture.parameter_specs
        cast = {key: value if specs[key].embedding else value.to(dtype) for key, value in weights.items()}
        return FunctionalModel(self.architecture, cast, self.sparse_indices)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> ModelState:
        def map_values(tensors: TensorDict) -> TensorDict:
            return {key: function(value) for key, value in tensors.items()}

        return replace(
            self,
            tensor_groups={group: map_values(tensors) for group, tensors in self.tensor_groups.items()},
            sparse_indices=map_values(self.sparse_indices),
            nodes={layer: map_values(fields) for layer, fields in self.nodes.items()},
            recurrent_state=self.recurrent_state.map_tensors(function),
            preconditioners=map_values(self.preconditioners),
            update_counts=dict(self.update_counts),
        )

    def copy(self, device: torch.device | str | None = None) -> ModelState:
        return self.map_tensors(lambda tensor: tensor.to(device, copy=True))

    def to_averaged_state(self) -> ModelState:
        """Return only what inference needs: the averaged weights and the node records."""
        return replace(
            self,
            tensor_groups={AVERAGE: self.tensor_groups[AVERAGE]},
            recurrent_state=RecurrentState(),
            preconditioners={},
            update_counts={},
        )

    def get_flat_tensors(self) -> TensorDict:
        """Return every tensor, keyed by a path that starts with its group."""
        groups = {
            **self.tensor_groups,
            "tables": self.sparse_indices,
            "carry": self.recurrent_state.tensors,
            "factors": self.preconditioners,
        }
        groups |= {f"nodes/{layer}": fields for layer, fields in self.nodes.items()}
        return {f"{group}/{key}": value for group, tensors in groups.items() for key, value in tensors.items()}

    def get_metadata(self) -> dict[str, object]:
        """Return all state other than tensors, as JSON values."""
        counters = {
            "ages": self.update_counts,
            "step": self.step,
            "next_id": self.next_node_id,
            "clock": self.recurrent_state.timestep_offset,
        }
        return {"architecture": self.architecture.to_json(), **counters}

    @staticmethod
    def from_flat_tensors(metadata: dict[str, Any], flat_tensors: TensorDict) -> ModelState:
        groups: dict[str, TensorDict] = {}
        nodes: dict[str, TensorDict] = {}
        for path, tensor in flat_tensors.items():
            group, key = path.split("/", 1)
            if group == "nodes":
                layer, name = key.split("/")
                nodes.setdefault(layer, {})[name] = tensor
            else:
                groups.setdefault(group, {})[key] = tensor
        sparse_indices, state_tensors, preconditioners = (
            groups.pop(group, {}) for group in ("tables", "carry", "factors")
        )
        return ModelState(
            Architecture.from_json(metadata["architecture"]),
            groups,
            sparse_indices,
            nodes,
            RecurrentState(state_tensors, metadata["clock"]),
            preconditioners,
            dict(metadata["ages"]),
            metadata["step"],
            metadata["next_id"],
        )


def create_generator(*numbers: int) -> torch.Generator:
    """Return a generator seeded by `numbers` alone, so that no random state needs to be saved."""
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest))


def create_node_records(count: int, first_id: int, step: int) -> TensorDict:
    return {
        "id": torch.arange(first_id, first_id + count),
        "parent": torch.full((count,), -1),  # the id of the node that it was copied from
        "born": torch.full((count,), step),
        "usefulness": torch.zeros(count),
        "measured": torch.zeros(count),  # the number of measurements averaged in `usefulness`
    }


def initialize_parameter(spec: ParameterSpec, architecture: Architecture, generator: torch.Generator) -> Tensor:
    """Return initial values for the parameter `spec`."""
    layer = spec.consumer
    if spec.embedding:
        std = spec.embedding.spread
        return torch.randn(spec.shape, generator=generator) * std if std else torch.zeros(spec.shape)
    if layer.name == READOUT:
        return torch.zeros(spec.shape)
    if spec.producer is None:
        bias = torch.zeros(layer.gate_count, layer.width)
        if layer.every > 1 and layer.gate_count > 1:
            # Forget gates, or a GRU's update gates, start near 1. Otherwise gradients vanish over many updates.
            bias[1] = torch.linspace(1, 2, layer.width)
        return bias.flatten()
    input_size = sum(other.shape[1] for other in architecture.iter_connections(layer) if other.producer != layer.name)
    fan_in = spec.shape[1] if spec.producer == layer.name else input_size
    pool_size = 1 if spec.producer in (layer.name, INPUT) else layer.every  # pooling reduces the variance
    return (torch.rand(spec.shape, generator=generator) * 2 - 1) * (fan_in / pool_size) ** -0.5


def create_model_state(architecture: Architecture, generator: torch.Generator) -> ModelState:
    weights = {
        key: initialize_parameter(spec, architecture, generator) for key, spec in architecture.parameter_specs.items()
    }
    model_state = ModelState(architecture, {WEIGHTS: weights})
    for key, spec in architecture.parameter_specs.items():
        if spec.is_sparse and spec.producer:
            model_state.sparse_indices[key] = create_sparse_indices(
                spec, architecture.get_width(spec.producer), generator
            )
    for layer in architecture.layers:
        model_state.nodes[layer.name] = create_node_records(layer.width, model_state.next_node_id, 0)
        model_state.next_node_id += layer.width
    return model_state
