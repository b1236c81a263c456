"""Converts a network to a snapshot's record and arrays, and back."""

import torch

from growable.checkpoint.store import Arrays, Record
from growable.model.state import ModelState


def pack_network(network: ModelState) -> tuple[Record, Arrays]:
    arrays = {path: tensor.detach().cpu().numpy() for path, tensor in network.get_flat_tensors().items()}
    return {"network": network.get_metadata()}, arrays


def unpack_network(record: Record, arrays: Arrays) -> ModelState:
    # Each tensor is copied to its own allocation, because its alignment can change a kernel's rounding.
    return ModelState.from_flat_tensors(
        record["network"], {path: torch.tensor(array) for path, array in arrays.items()}
    )
