"""Computes and formats the statistics of one snapshot's nodes: usefulness, activations and failure modes."""

import csv
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from growable.formatting import format_table
from growable.model.forward import FunctionalModel, RecurrentState, TensorDict
from growable.surgery.importance import (
    MIN_CULL_AGE_STEPS,
    ActivationCache,
    compute_activation_statistics,
    compute_gate_derivatives,
    compute_mean_activations,
    get_young_node_mask,
)
from growable.tasks.external.state import TrackerState
from growable.training.state import TrainingState

DEAD_STD = 0.01  # standard deviation of the output
SATURATED_FRACTION = 0.9  # of the timesteps, with the output at an end of its range
REDUNDANT_VARIANCE_FRACTION = 0.03  # of the variance, left unexplained by the layer's other nodes
EXTREME_NODE_COUNT = 5  # a layer's table lists this many of its most and of its least useful nodes


@dataclass(frozen=True)
class NodeReport:
    """One node's statistics. The field names are the keys of `growable nodes --json`."""

    id: int
    layer: str
    usefulness: float
    on_validation: float | None
    age: int  # in steps
    parent: int | None
    young: bool
    mean: float
    spread: float  # the standard deviation of the output
    unexplained: float  # the fraction of its variance that the layer's other nodes do not explain
    mark: str  # "dead", "saturated", "redundant" or ""


def inspect_nodes(
    state: TrainingState | TrackerState, timestep_count: int = 8192, with_validation: bool = False
) -> list[NodeReport]:
    """Return a report for each node, with activation statistics from about `timestep_count` timesteps.

    A Tracker's snapshot stores its statistics, since computing them needs the user's model.
    `with_validation` also computes `on_validation`.
    """
    network = state.network
    statistics = network.nodes
    validation_usefulness = TensorDict()
    if isinstance(state, TrainingState):
        cache = ActivationCache(network, lambda: state.create_calibration_batches(network, timestep_count))
        statistics = {
            layer.name: compute_activation_statistics(cache.get_activations(layer.name), layer.every)
            for layer in network.architecture.layers
        }
        if with_validation:
            validation_timesteps = min(1 << 15, round(3e10 / network.architecture.macs_per_timestep) + 2048)
            validation_usefulness = compute_validation_usefulness(state, validation_timesteps)
    reports = []
    for layer in network.architecture.layers:
        nodes = network.nodes[layer.name]
        unknown = np.full(layer.width, np.nan)
        columns: dict[str, Any] = {
            **{key: nodes[key] for key in ("id", "usefulness", "parent")},
            "on_validation": validation_usefulness.get(layer.name, np.full(layer.width, None)),
            "age": (network.step - nodes["born"]).clamp_min(0),
            "young": get_young_node_mask(network, layer.name),
            **{key: statistics[layer.name].get(key, unknown) for key in ("mean", "spread", "unexplained", "pinned")},
        }
        is_new = (nodes["born"] > 0) & (network.step - nodes["born"] < max(2 * MIN_CULL_AGE_STEPS, network.step // 4))
        columns["is_copy"] = (is_new & (nodes["parent"] >= 0)) | torch.isin(nodes["id"], nodes["parent"][is_new])
        for values in zip(*(column.tolist() for column in columns.values())):
            row = dict(zip(columns, values))
            mark = _classify_node(row.pop("pinned"), row["spread"], row["unexplained"], row.pop("is_copy"))
            row["parent"] = row["parent"] if row["parent"] >= 0 else None
            reports.append(NodeReport(layer=layer.name, mark=mark, **row))
    return reports


def _classify_node(saturated_fraction: float, std: float, unexplained_fraction: float, is_copy: bool) -> str:
    """Return the node's `mark`. `is_copy` is true for a recent copy and for its parent, which need time to diverge."""
    if saturated_fraction > SATURATED_FRACTION:
        return "saturated"
    if std < DEAD_STD:
        return "dead"
    if not is_copy and unexplained_fraction < REDUNDANT_VARIANCE_FRACTION:
        return "redundant"
    return ""


def compute_validation_usefulness(state: TrainingState, timestep_count: int) -> TensorDict:
    """Return each node's usefulness on validation data: the stored estimate minus that data's gate derivative.

    The first-order term is about zero on the training data, but on other data it can have either sign.
    The result is only displayed; culling does not use it.
    """
    network = state.network.to_averaged_state()
    task = state.task
    weights = state.build_model().weights
    specs = network.architecture.parameter_specs
    leaves = {key: weight.detach().requires_grad_() for key, weight in weights.items() if not specs[key].embedding}
    model = FunctionalModel(network.architecture, {**weights, **leaves}, network.sparse_indices)
    batches = state.create_quick_batches(task.validation, timestep_count)
    target_count = sum(int(batch.loss_mask.sum()) for batch in batches)
    derivatives: list[TensorDict] = []
    for batch in batches:
        for inputs, targets, loss_mask in zip(*(tensor.split(32, 1) for tensor in batch)):
            outputs = model(task.encode_inputs(model, inputs), RecurrentState())[0]
            loss = task.compute_summed_loss(model, outputs, targets, loss_mask)
            leaf_gradients = torch.autograd.grad(loss / target_count, list(leaves.values()), materialize_grads=True)
            gradients = {key: gradient.float() for key, gradient in zip(leaves, leaf_gradients)}
            mean_activations = compute_mean_activations(outputs, loss_mask)
            derivatives.append(compute_gate_derivatives(network, gradients, mean_activations))
    return {
        layer: nodes["usefulness"] - sum(derivative[layer] for derivative in derivatives)
        for layer, nodes in network.nodes.items()
    }


@torch.no_grad()
def compute_activations(
    state: TrainingState, timestep_count: int, spread: bool, use_generated_text: bool = False
) -> tuple[Sequence[str], dict[str, Tensor]]:
    """Return a label for each timestep of a passage, and each layer's outputs on it, of shape (labels, nodes).

    The passage is validation data or, with `use_generated_text` and a text task, a sample from the network.
    With `spread`, it is drawn from all over the validation data.
    """
    labels, batch = state.task.get_passage(timestep_count, spread, state.network if use_generated_text else None)
    model = state.network.to_functional_model()
    outputs = model(state.task.encode_inputs(model, batch.inputs), RecurrentState())[0]
    return labels, {
        layer: outputs[layer].expand_to_timesteps().transpose(0, 1)[batch.loss_mask.T] for layer in state.network.nodes
    }


def find_top_activations(
    state: TrainingState | TrackerState, layer: str, node_index: int, count: int = 6
) -> list[dict[str, float | str]]:
    """Return up to `count` validation passages, each ending where the node's output is furthest from its mean."""
    if isinstance(state, TrackerState):
        return []
    timestep_count = min(8192, max(1024, round(2e9 / state.architecture.macs_per_timestep)))
    labels, outputs = compute_activations(state, timestep_count, spread=True)
    activations = outputs[layer][:, node_index]
    deviations = (activations - activations.mean()).abs()
    passages: list[dict[str, float | str]] = []
    while len(passages) < count and deviations.max() >= 0:
        index = int(deviations.argmax())
        text = "".join(labels[max(0, index - 48) : index + 1])
        passages.append({"activation": float(activations[index]), "text": text})
        deviations[max(0, index - 24) : index + 24] = -1  # non-maximum suppression
    return passages


def format_layer_tables(nodes: Sequence[NodeReport], input_usefulness: Mapping[str, float], show_all: bool) -> str:
    sections = []
    for layer, layer_nodes in groupby(nodes, lambda node: node.layer):
        ranked = sorted(layer_nodes, key=lambda node: -node.usefulness)
        mark_counts = Counter(node.mark for node in ranked)
        rows = [
            [
                node.id,
                f"{node.usefulness:.2e}",
                "-" if node.on_validation is None else f"{node.on_validation:+.1e}",
                node.age,
                f"{node.spread:.2f}",
                f"{node.mark} young".strip() if node.young else node.mark,
            ]
            for node in ranked
        ]
        if not show_all and len(rows) > 3 * EXTREME_NODE_COUNT:
            omitted_count = len(rows) - 2 * EXTREME_NODE_COUNT
            rows[EXTREME_NODE_COUNT:-EXTREME_NODE_COUNT] = [["…", f"{omitted_count} more", "", "", "", ""]]
        counts = ", ".join(f"{mark_counts[mark]} {mark}" for mark in ("dead", "saturated", "redundant"))
        histogram = format_histogram([node.usefulness for node in ranked])
        table = format_table(["id", "usefulness", "on validation", "age", "spread", ""], rows)
        sections.append(f"{layer}: {len(ranked)} nodes; {counts}\n{histogram}\n{table}")
    if input_usefulness:
        ranked_inputs = sorted(input_usefulness.items(), key=lambda item: -item[1])
        input_rows = ([column, f"{usefulness:+.4f}"] for column, usefulness in ranked_inputs)
        sections.append(format_table(["input", "usefulness on validation"], input_rows))
    return "\n\n".join([*sections, "Usefulness estimates how much the loss would rise without the node."])


def format_histogram(values: Sequence[float]) -> str:
    counts, edges = np.histogram(np.log10(np.maximum(values, 1e-9)), 8)
    bars = ["█" * int(np.ceil(40 * count / counts.max())) for count in counts]
    return "\n".join(f"  ≥ {10**edge:.1e} {bar} {count}" for edge, bar, count in zip(edges, bars, counts))


def format_nodes_csv(nodes: Sequence[NodeReport]) -> str:
    """Return CSV. No cell needs formula escaping, because a layer name starts with a letter, a digit or `_`."""
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(
        [[field.name for field in fields(NodeReport)], *map(astuple, nodes)]
    )
    return output.getvalue().rstrip("\n")
