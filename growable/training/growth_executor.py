"""Applies the growth planner's decisions."""

from dataclasses import replace

import torch

from growable.errors import GrowableError
from growable.model.state import ModelState
from growable.runtime.messages import CullRequest
from growable.runtime.protocols import ChangeCause, StateChange
from growable.surgery.edits import Edit, diff_architectures
from growable.surgery.importance import get_young_node_mask
from growable.training.backend import TrainerBackend, TrainingController, move_to_device
from growable.training.device import get_available_memory
from growable.training.edit_evaluation import fit_progress_trend
from growable.training.growth_planner import (
    IDLE_USEFULNESS_RATIO,
    GrowthDecision,
    decide_growth,
    finish_trial,
    postpone_growth,
    start_trial,
)
from growable.training.state import TrainingState
from growable.training.transitions import apply_edits, prepare_cull


def compute_idle_fraction(network: ModelState) -> float:
    idle_masks = []
    for layer, nodes in network.nodes.items():
        is_idle = nodes["usefulness"] < IDLE_USEFULNESS_RATIO * nodes["usefulness"].median()
        idle_masks.append(is_idle & ~get_young_node_mask(network, layer))
    return float(torch.cat(idle_masks).float().mean())


def run_growth_planner(controller: TrainingController, backend: TrainerBackend) -> None:
    """Call after each evaluation of a run with `layers: auto`."""
    state = controller.state
    decision = decide_growth(
        state.task.spec,
        state.architecture,
        state.progress,
        controller.policy,
        compute_idle_fraction(state.network),
        get_available_memory(state.network.device),
    )
    if decision is None or controller.writer.failure:
        return
    controller.events.log_event(
        "autopilot", f"autopilot: {decision.reason}", action=decision.action, reason=decision.reason
    )
    try:
        if decision.action == "keep":
            finish_trial(state.progress, state.progress.growth, is_kept=True)
        elif decision.action == "revert":
            revert_growth(controller, backend)
        else:
            controller.commit_change(
                ChangeCause.AUTOPILOT,
                lambda: _prepare_growth(
                    state, decision, controller.policy.training.seed, controller.snapshots.next_snapshot_id
                ),
            )
    except GrowableError as error:
        postpone_growth(controller.state.progress)
        controller.events.log_event("autopilot", f"autopilot: the architecture is unchanged. {error}")


def _prepare_growth(
    state: TrainingState, decision: GrowthDecision, seed: int, undo_snapshot: str
) -> StateChange[TrainingState]:
    if decision.target is None:
        change = prepare_cull(state, seed, CullRequest(decision.cull_fraction), by_rule=True)
    else:
        edits = diff_architectures(state.architecture, decision.target)
        change = state.measure_change(apply_edits(state, edits, seed), edits)
    if change.edits:
        trend = fit_progress_trend(state.progress, state.task.spec)
        start_trial(change.state.progress, trend, decision.move, undo_snapshot)
    return change


def revert_growth(controller: TrainingController, backend: TrainerBackend) -> None:
    """Restore the snapshot before the trial. Its settings are the current ones, since a user's edit cancels a trial."""
    growth = controller.state.progress.growth
    assert growth.trial is not None
    entry, restored, _ = controller.snapshots.load_snapshot(growth.trial.undo_snapshot)
    finish_trial(restored.progress, growth, is_kept=False)

    def prepare_change() -> StateChange[TrainingState]:
        change = backend.prepare_data(move_to_device(restored, controller.document), controller.document)
        edit = Edit("rollback", f"roll back to snapshot {entry.id}, {restored.architecture}")
        return replace(change, edits=[edit, *change.edits])

    controller.commit_change(ChangeCause.AUTOPILOT, prepare_change, origin=entry)
