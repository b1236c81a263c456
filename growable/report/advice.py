"""Suggests next steps from a run's diagnosis and its node statistics."""

from collections.abc import Sequence

from growable.checkpoint.metadata import SnapshotMetadata
from growable.report.nodes import NodeReport
from growable.surgery.importance import MIN_CULL_AGE_STEPS
from growable.tasks.external.spec import SPEC
from growable.tasks.external.state import TrackerState
from growable.training.diagnostics import diagnose_run
from growable.training.state import TrainingState

REMOVAL_FRACTIONS = (1 / 2, 1 / 3, 1 / 4, 1 / 5, 1 / 10)  # of a layer's nodes, tried in this order
NEW_NODE_AGE_FRACTION = 0.25  # of the run's steps; a node that was added more recently is too new to evaluate


def advise_on_run(state: TrainingState | TrackerState, entry: SnapshotMetadata, best: SnapshotMetadata) -> list[str]:
    """Return the diagnosis of the latest snapshot `entry`, and point to `best` if its loss is clearly lower."""
    if isinstance(state, TrackerState):
        return []
    spec = state.task.spec
    diagnosis = diagnose_run(spec, state.progress, entry.validation_loss, entry.step)
    advice = [diagnosis.message if diagnosis else "The run shows no sign of stalling or overfitting."]
    loss_gap = (entry.validation_loss or 0) - (best.validation_loss or 0)
    if not state.progress.edit_evaluation.pending and loss_gap > spec.loss_resolution:
        advice.append(f"Snapshot {best.id} was better than the latest by {loss_gap:.3f}; `--at best` uses it.")
    return advice


def advise_on_nodes(state: TrainingState | TrackerState, nodes: Sequence[NodeReport]) -> list[str]:
    """Return one line of advice for each layer."""
    if state.step < MIN_CULL_AGE_STEPS // 5 and isinstance(state, TrainingState):
        return ["The run has trained for too few steps to evaluate its nodes."]
    nodes_by_layer: dict[str, list[NodeReport]] = {}
    for node in nodes:
        nodes_by_layer.setdefault(node.layer, []).append(node)
    return [f"`{layer}`: {_advise_on_layer(state, layer_nodes)}" for layer, layer_nodes in nodes_by_layer.items()]


def _advise_on_layer(state: TrainingState | TrackerState, nodes: Sequence[NodeReport]) -> str:
    width = len(nodes)
    mature_age = min(state.step, max(MIN_CULL_AGE_STEPS, NEW_NODE_AGE_FRACTION * state.step))
    new_nodes = [node for node in nodes if node.age < mature_age]
    if len(new_nodes) > width / 10:
        max_age = max(node.age for node in new_nodes)
        return f"{len(new_nodes)} of its {width} nodes are only {max_age:,} steps old. Train longer to evaluate it."
    if not any(node.usefulness for node in nodes):
        return "its nodes have not been measured."
    # A node that others explain is cheap to remove, but the last of a redundant group is not: hence the floor of 0.5.
    costs = sorted(node.usefulness * (node.unexplained if node.unexplained > 0.5 else 0.5) for node in nodes)
    tolerance = (state.task.spec if isinstance(state, TrainingState) else SPEC).loss_resolution
    counts = (int(fraction * width) for fraction in REMOVAL_FRACTIONS)
    removable_count = next((count for count in counts if count and sum(costs[:count]) <= tolerance), 0)
    count = removable_count or max(1, width // 10)
    cost = sum(costs[:count])
    if isinstance(state, TrainingState):
        effect = f"add about {cost:.3f} to the loss"
    else:
        effect = f"change the output by about {cost**0.5:.1%}"
    if removable_count:
        is_auto = isinstance(state, TrainingState) and "layers" in state.progress.schedule.automatic_settings
        remedy = "The autopilot controls its width." if is_auto else f"For speed, set its width to {width - count}."
        advice = f"{count} of its {width} nodes contribute little: removing them would {effect}. {remedy}"
    else:
        advice = f"all {width} nodes are useful. Removing even {count} would {effect}."
    if inactive_count := sum(node.mark in ("dead", "saturated") for node in nodes):
        advice += f" {inactive_count} are dead or saturated; `growable cull` replaces the least useful."
    return advice
