"""Reads node data across snapshots: the usefulness of many nodes, or the weights of one."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from growable.checkpoint.metadata import SnapshotMetadata
from growable.checkpoint.store import CheckpointStore, Record, SnapshotPrunedError
from growable.errors import CorruptSnapshotError, Refused
from growable.model.architecture import INPUT, READOUT, TILE_SIZE, get_bias_key
from growable.model.state import AVERAGE, ModelState

Float32Array = NDArray[np.float32]
NodeIds = NDArray[np.int64]


def list_main_branch(store: CheckpointStore, max_count: int | None = None) -> list[SnapshotMetadata]:
    """Return the snapshots other than trials: at most `max_count`, evenly spaced, including the first and last."""
    return _subsample_entries([entry for entry in store.list_entries() if not entry.branch], max_count)


def list_ancestors(store: CheckpointStore, last: SnapshotMetadata, max_count: int) -> list[SnapshotMetadata]:
    """Return `last` and its ancestors, oldest first, with only the newest snapshot of each step."""
    by_id = {entry.id: entry for entry in store.list_entries()}
    ancestors = [last]
    entry: SnapshotMetadata | None = last
    while entry and (entry := by_id.pop(entry.parent or "", None)):
        if 0 < entry.step < ancestors[-1].step:
            ancestors.append(entry)
    return _subsample_entries(ancestors[::-1], max_count)


def _subsample_entries(entries: list[SnapshotMetadata], max_count: int | None) -> list[SnapshotMetadata]:
    if max_count is None or len(entries) <= max_count:
        return entries
    return [entries[round(i * (len(entries) - 1) / (max_count - 1))] for i in range(max_count)]


def read_snapshots(
    store: CheckpointStore, entries: Sequence[SnapshotMetadata], array_names: Sequence[str]
) -> Iterator[tuple[SnapshotMetadata, Record, Any]]:
    for entry in entries:
        with contextlib.suppress(CorruptSnapshotError, SnapshotPrunedError):
            yield entry, *store.read_snapshot(entry.id, lambda name: name in array_names)


def read_usefulness_history(
    store: CheckpointStore, entries: Sequence[SnapshotMetadata], ids: Sequence[int]
) -> list[tuple[SnapshotMetadata, Record, Float32Array]]:
    """Return the usefulness of each of `ids` in each intact snapshot, with NaN where the node does not exist."""
    columns = []
    for entry, record, arrays in read_snapshots(store, entries, ("node_id", "node_usefulness")):
        if not arrays:  # the snapshot has no node data
            continue
        stored_ids, values = (
            np.concatenate([array for path, array in arrays.items() if path.endswith(suffix)])
            for suffix in ("/id", "/usefulness")
        )
        order = stored_ids.argsort()
        indices = order.take(stored_ids.searchsorted(ids, sorter=order), mode="clip")
        columns.append(
            (entry, record, np.where(stored_ids[indices] == ids, values[indices], np.nan).astype(np.float32))
        )
    return columns


@dataclass(frozen=True)
class NodeHistory:
    """A node's weights and usefulness in each snapshot that has it. NaN marks a connection that did not exist.

    Attributes:
        snapshots: The snapshots' ids, oldest first. Each array below has one row for each, except the two of node ids.
        steps: The training step of each snapshot.
        usefulness: The node's usefulness.
        bias: Its biases, of shape (snapshots, gates).
        from_input: Its weights from the network's inputs, of shape (snapshots, gates, inputs).
        source_ids: The ids of the nodes that it reads in any snapshot.
        incoming: Its weights from those nodes, of shape (snapshots, gates, len(source_ids)).
        reader_ids: The ids of the nodes that read it in any snapshot.
        outgoing: Their weights from it, of shape (snapshots, 4, len(reader_ids)). Cells with fewer gates leave NaN.
        to_readout: The readout's weights from it, of shape (snapshots, outputs).
    """

    snapshots: list[str]
    steps: NDArray[np.int64]
    usefulness: Float32Array
    bias: Float32Array
    from_input: Float32Array
    source_ids: NDArray[np.int64]
    incoming: Float32Array
    reader_ids: NDArray[np.int64]
    outgoing: Float32Array
    to_readout: Float32Array


def find_node(network: ModelState, node: int) -> tuple[str, int] | None:
    """Return the name of the layer that has the node with the id `node`, and its index in that layer."""
    for layer, nodes in network.nodes.items():
        for index in (nodes["id"] == node).nonzero()[:, 0].tolist():
            return layer, index
    return None


def read_node_history(store: CheckpointStore, node: int) -> NodeHistory:
    entries = []
    rows = []
    candidates = [entry for entry in list_main_branch(store) if entry.next_node is None or entry.next_node > node]
    for entry, record, arrays in read_snapshots(store, candidates, (AVERAGE, "tables", "node_id", "node_usefulness")):
        tensors = {path: torch.from_numpy(array) for path, array in arrays.items()}
        network = ModelState.from_flat_tensors(record["network"], tensors) if "network" in record else None
        if network and (location := find_node(network, node)):
            entries.append(entry)
            rows.append(_collect_connections(network, *location))
    if not rows:
        raise Refused(f"No snapshot in {store.directory} has a node {node}.")

    def align_weights(name: str, gates: int) -> tuple[NodeIds, Float32Array]:
        """Return the sorted ids of all peers, and their (snapshots, gates, peers) weights."""
        keys = np.unique(np.concatenate([np.zeros(0, np.int64), *(ids for row in rows for ids, _ in row[name])]))
        table = np.full((len(rows), gates, len(keys)), np.nan, np.float32)
        for block, row in zip(table, rows):
            for ids, values in row[name]:
                block[: len(values), keys.searchsorted(ids)] = values
        return keys, table

    gates = len(rows[0]["bias"][0][1])
    return NodeHistory(
        [entry.id for entry in entries],
        np.array([entry.step for entry in entries]),
        align_weights("usefulness", 1)[1][:, 0, 0],
        align_weights("bias", gates)[1][..., 0],
        align_weights(INPUT, gates)[1],
        *align_weights("incoming", gates),
        *align_weights("outgoing", 4),
        align_weights(READOUT, 1)[1][:, 0],
    )


def _collect_connections(network: ModelState, layer: str, index: int) -> dict[str, list[tuple[NodeIds, Float32Array]]]:
    """Return, for each kind of connection, the ids of the peer nodes and the (gates, peers) weights."""
    weights = network.tensor_groups[AVERAGE]
    architecture = network.architecture
    connections = defaultdict[str, list[tuple[NodeIds, Float32Array]]](list)

    def get_node_ids(name: str) -> torch.Tensor:
        return network.nodes[name]["id"] if name in network.nodes else torch.arange(architecture.get_width(name))

    def add_connection(kind: str, peer_ids: torch.Tensor, values: torch.Tensor) -> None:
        # Copied, because a view would keep the whole snapshot in memory.
        connections[kind].append((peer_ids.numpy().copy(), values.numpy().copy()))

    placeholder_id = torch.zeros(1, dtype=torch.long)
    add_connection("usefulness", placeholder_id, network.nodes[layer]["usefulness"][None, index, None])
    bias = weights.get(get_bias_key(layer), torch.zeros(architecture.parameter_specs[get_bias_key(layer)].shape))
    add_connection("bias", placeholder_id, bias.view(-1, architecture.get_width(layer))[:, index, None])
    for key, spec in architecture.parameter_specs.items():
        if spec.producer is None or layer not in (spec.producer, spec.consumer.name):
            continue
        weight = weights[key].unflatten(0, (spec.consumer.gate_count, -1))
        table = network.sparse_indices[key] if spec.is_sparse else None
        if spec.consumer.name == layer:
            producer_ids = (
                get_node_ids(spec.producer) if table is None else get_node_ids(spec.producer)[table[index // TILE_SIZE]]
            )
            add_connection(INPUT if spec.producer == INPUT else "incoming", producer_ids, weight[:, index])
        if spec.producer == layer:
            kind = READOUT if spec.consumer.name == READOUT else "outgoing"
            consumer_ids = get_node_ids(spec.consumer.name)
            if table is None:
                add_connection(kind, consumer_ids, weight[..., index])
            else:
                rows, columns = (table == index).repeat_interleave(TILE_SIZE, 0)[: len(consumer_ids)].nonzero().T
                add_connection(kind, consumer_ids[rows], weight[:, rows, columns])
    return connections
