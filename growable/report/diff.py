"""Computes the differences between two snapshots."""

import difflib
from dataclasses import asdict
from typing import Any

from growable.surgery.edits import Edit, diff_architectures
from growable.surgery.operations import compute_weight_change, find_renames_by_node_id
from growable.tasks.snapshots import AnySnapshot
from growable.training.state import TrainingState


def diff_snapshots(old: AnySnapshot, new: AnySnapshot) -> dict[str, Any]:
    """Return the value of `growable diff --json`. `loss_change` is None unless both losses are on the same data."""
    old_entry, old_state, old_policy = old
    new_entry, new_state, new_policy = new
    renames = find_renames_by_node_id(old_state.network, new_state.network)
    edits = diff_architectures(old_state.architecture, new_state.architecture, renames)
    if isinstance(old_state, TrainingState):
        old_width = old_state.architecture.readout.width
        new_width = new_state.architecture.readout.width
        if old_width != new_width:
            label = old_state.task.spec.outputs_key
            edits.append(Edit(label, f"change the {label} from {old_width} to {new_width}"))
    old_ids = _collect_node_ids(old)
    new_ids = _collect_node_ids(new)
    loss_change = None
    if (
        old_entry.series == new_entry.series
        and old_entry.validation_loss is not None
        and new_entry.validation_loss is not None
    ):
        loss_change = new_entry.validation_loss - old_entry.validation_loss
    policy_diff = difflib.unified_diff(
        old_policy.splitlines(), new_policy.splitlines(), old_entry.id, new_entry.id, n=1, lineterm=""
    )
    return {
        "a": vars(old_entry),
        "b": vars(new_entry),
        "edits": [asdict(edit.to_summary()) for edit in edits],
        "nodes": {"kept": len(old_ids & new_ids), "added": len(new_ids - old_ids), "removed": len(old_ids - new_ids)},
        "policy": "\n".join(policy_diff),
        "loss_change": loss_change,
        "weight_change": compute_weight_change(old_state.network, new_state.network),
    }


def _collect_node_ids(snapshot: AnySnapshot) -> set[int]:
    return {node_id for nodes in snapshot.state.network.nodes.values() for node_id in nodes["id"].tolist()}
