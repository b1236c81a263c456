"""Block-sparse connections: the source nodes that each tile of a sparse layer reads.

Distances between nodes are measured on a ring. The sparse indices have one row for each tile of adjacent consumer
nodes, so that a sparse connection is a batch of small dense matrix products.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from growable.model.architecture import TILE_SIZE, Layer, ParameterSpec


def count_tiles(width: int) -> int:
    return -(-width // TILE_SIZE)


def score_source_nodes(consumer: Layer, source_width: int, tile: int, generator: torch.Generator) -> Tensor:
    """Return a score for each source node. A tile reads the `fan_in` nodes that score highest."""
    center = (tile * TILE_SIZE + min((tile + 1) * TILE_SIZE, consumer.width)) / 2
    offset = (torch.arange(source_width) + 0.5 - center * source_width / consumer.width).abs()
    distance = torch.minimum(offset, source_width - offset)
    if consumer.wiring == "local":
        return -distance
    # The nearest third of the fan-in is always selected. Beyond it, Gumbel noise turns the ranking into sampling
    # without replacement, with probabilities that decay exponentially with distance.
    length_scale = max(consumer.fan_in / 2, source_width / 16)
    noise = -torch.empty(source_width).exponential_(generator=generator).log()
    return torch.where(distance <= consumer.fan_in / 6, 100.0, noise - distance / length_scale)


def select_source_nodes(scores: Tensor, fan_in: int) -> Tensor:
    return scores.topk(fan_in).indices.sort().values


def create_sparse_indices(spec: ParameterSpec, source_width: int, generator: torch.Generator) -> Tensor:
    """Return the (tiles, fan_in) source indices of a new sparse connection."""
    scores = (
        score_source_nodes(spec.consumer, source_width, tile, generator)
        for tile in range(count_tiles(spec.consumer.width))
    )
    return torch.stack([select_source_nodes(tile_scores, spec.shape[1]) for tile_scores in scores])


def group_rows_by_tile(weight: Tensor, layer: Layer) -> Tensor:
    """Group rows by tile: (gates * width, columns) -> (tiles, gates * TILE, columns), zero-padded."""
    rows = weight.view(-1, layer.width, weight.numel() // len(weight))
    if padding := -layer.width % TILE_SIZE:
        rows = F.pad(rows, (0, 0, 0, padding))
    return rows.unflatten(1, (-1, TILE_SIZE)).transpose(0, 1).flatten(1, 2)


def ungroup_rows_by_tile(tiles: Tensor, layer: Layer) -> Tensor:
    """Undo the grouping by tile: (tiles, gates * TILE, columns) -> (gates * width, columns)."""
    rows = tiles.unflatten(1, (layer.gate_count, TILE_SIZE)).transpose(0, 1).flatten(1, 2)
    return rows[:, : layer.width].flatten(0, 1)


def to_dense_weight(weight: Tensor, layer: Layer, indices: Tensor | None, source_width: int) -> Tensor:
    """Return `weight` as a dense (gates * width, source_width) matrix, with zeros for absent connections."""
    if indices is None:
        return weight
    column_indices = indices.repeat_interleave(TILE_SIZE, 0)[: layer.width].repeat(layer.gate_count, 1)
    return weight.new_zeros(len(weight), source_width).scatter(1, column_indices, weight)


def split_gru_candidate(weight: Tensor, spec: ParameterSpec) -> Tensor:
    """Return `weight` with one block of rows for each pre-activation that the cell needs.

    A GRU's reset gate acts on the recurrent part of its candidate alone, so that part gets a fourth block of rows.
    """
    if spec.consumer.cell != "gru":
        return weight
    gates, candidate = weight.split(2 * spec.consumer.width)
    blocks = [candidate, torch.zeros_like(candidate)]
    return torch.cat([gates, *(blocks[::-1] if spec.producer == spec.consumer.name else blocks)])
