"""The contents of a Tracker's snapshot, with state dicts serialized as a JSON tree and tensors, without pickle."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from growable.checkpoint.store import Arrays, Record
from growable.checkpoint.tensors import pack_network, unpack_network
from growable.errors import Refused
from growable.migrations.state_dicts import extract_tracked_network
from growable.model.architecture import Architecture
from growable.model.state import AVERAGE, ModelState
from growable.runtime.messages import CullRequest
from growable.serialization import decode_value
from growable.tasks.external import TASK_NAME

NETWORK_ARRAY_PREFIXES = (AVERAGE, "tables", "nodes")


def get_storage_dtype(dtype: torch.dtype) -> torch.dtype:
    """NumPy has no bfloat16, and float32 represents it exactly."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


def extract_tensors(root: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return `root` as JSON with each tensor replaced by a path, and the tensors by path. Tied tensors share a path."""
    tensors: dict[str, Tensor] = {}
    paths_by_view: dict[object, str] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensor = value.detach().to_dense()
            path = f"{str(get_storage_dtype(tensor.dtype)).removeprefix('torch.')}/{len(tensors)}"
            path = paths_by_view.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), path)
            tensors[path] = tensor
            return {"tensor": path}
        if isinstance(value, dict):
            type_tag = "counter" if isinstance(value, Counter) else "dict"
            return {type_tag: [[key, encode_value(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [encode_value(item) for item in value]}
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, str | int | float | None):
            raise Refused(f"A state_dict contains a {type(value).__name__}, which cannot be saved without pickle.")
        return {"float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value

    return encode_value(root), tensors


def insert_tensors(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """The inverse of `extract_tensors`."""
    if not isinstance(tree, dict):
        return tree
    [(type_tag, content)] = tree.items()
    if type_tag == "tensor":
        return tensors[content]
    if type_tag == "float":
        return float(content)
    if type_tag in ("list", "tuple"):
        items = [insert_tensors(item, tensors) for item in content]
        return items if type_tag == "list" else tuple(items)
    mapping = {key: insert_tensors(item, tensors) for key, item in content}
    return Counter(mapping) if type_tag == "counter" else mapping


@dataclass(frozen=True)
class TrackerState:
    """While `is_live` is True, the tensors share memory with the user's model."""

    tree: Any  # the state dicts, from `extract_tensors`
    tensors: dict[str, Tensor]
    architecture: Architecture  # the layers that the policy describes
    network: ModelState  # the recurrent layers and their nodes, which commands read without the user's code
    parameters: int
    training_loss: float | None = None
    pending_culls: tuple[CullRequest, ...] = ()  # requested while the loop was stopped
    is_live: bool = False
    validation_id = "own"  # all validation losses from the user are treated as comparable
    required_snapshots = frozenset[str]()

    @property
    def step(self) -> int:
        return self.network.step

    @property
    def next_node_id(self) -> int:
        return self.network.next_node_id

    def copy(self) -> TrackerState:
        def copy_to_cpu(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", get_storage_dtype(tensor.dtype), copy=True)

        tensors = {path: copy_to_cpu(tensor) for path, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, network=self.network.map_tensors(copy_to_cpu), is_live=False)

    def pack(self) -> tuple[Record, Arrays]:
        record, arrays = pack_network(self.network)
        record |= {
            "task": TASK_NAME,
            "tracked": self.tree,
            "design": self.architecture.to_json(),
            "training_loss": self.training_loss,
            "waiting": [asdict(request) for request in self.pending_culls],
        }
        return record, arrays | {path: tensor.numpy() for path, tensor in self.tensors.items()}

    @staticmethod
    def unpack(record: Record, arrays: Arrays) -> TrackerState:
        network_arrays = {path: array for path, array in arrays.items() if path.startswith(NETWORK_ARRAY_PREFIXES)}
        tensors = {path: torch.tensor(array) for path, array in arrays.items() if path not in network_arrays}
        tree = record["tracked"]
        metadata = record["entry"]
        if "network" not in record:
            model = insert_tensors(tree, tensors)["model"]
            model_state = ModelState.from_flat_tensors(*extract_tracked_network(model, metadata["step"]))
            return TrackerState(tree, tensors, model_state.architecture, model_state, metadata["parameters"])
        return TrackerState(
            tree=tree,
            tensors=tensors,
            architecture=Architecture.from_json(record["design"]),
            network=unpack_network(record, network_arrays),
            parameters=metadata["parameters"],
            training_loss=record["training_loss"],
            pending_culls=tuple(decode_value(CullRequest, request) for request in record["waiting"]),
        )

    def compute_validation_loss(self) -> None:
        """Only the user's code can compute it."""
