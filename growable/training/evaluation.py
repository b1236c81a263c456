"""Computes a network's loss on batches whose sequences each start from a zero state."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from growable.model.forward import CHUNK_ELEMENT_COUNT, FunctionalModel, RecurrentState
from growable.training.task import Batch, TaskHead
from growable.training.thread_pool import get_pool_size, parallel_map


def compute_sequence_losses(
    head: TaskHead, model: FunctionalModel, batches: Iterable[Batch]
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return each sequence's summed loss and its number of unmasked timesteps."""
    device = next(iter(model.weights.values())).device
    max_gate_width = max(layer.gate_count * layer.width for layer in model.architecture.layers_by_name.values())

    @torch.no_grad()
    def sum_shard_losses(shard: tuple[torch.Tensor, ...]) -> NDArray[np.float64]:
        sequence_count = shard[0].shape[1]
        recurrent_state = RecurrentState()
        shard_sums = torch.zeros(sequence_count, dtype=torch.float64, device=device)
        window = min(1024, max(32, CHUNK_ELEMENT_COUNT // (max_gate_width * sequence_count)))
        for inputs, targets, loss_mask in zip(*(tensor.to(device).split(window) for tensor in shard)):
            outputs, recurrent_state = model(head.encode_inputs(model, inputs), recurrent_state)
            shard_sums += (head.compute_losses(model, outputs, targets) * loss_mask).sum(0)
        return shard_sums.cpu().numpy()

    loss_sums, timestep_counts = [], []
    for batch in batches:
        shards = list(zip(*(tensor.chunk(get_pool_size(), 1) for tensor in batch)))
        loss_sums += parallel_map(sum_shard_losses, shards)
        timestep_counts.append(batch.loss_mask.sum(0).numpy())
    return np.concatenate(loss_sums), np.concatenate(timestep_counts)


def compute_mean_loss(head: TaskHead, model: FunctionalModel, batches: Iterable[Batch]) -> float:
    loss_sums, timestep_counts = compute_sequence_losses(head, model, batches)
    return float(loss_sums.sum()) / max(int(timestep_counts.sum()), 1)
