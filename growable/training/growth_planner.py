"""`layers: auto`: decides from a run's measurements what to change and whether to keep it. Owns `Progress.growth`.

`growth_executor` applies the decisions. Time is measured as `Counters.work`, so a resumed run decides the same.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from growable import limits
from growable.formatting import format_count
from growable.model.architecture import Architecture, Layer
from growable.policy.planner import estimate_training_memory, get_memory_limit
from growable.policy.schema import AutopilotSettings, Policy
from growable.runtime.edit_evaluation import LossTrend, classify_gap
from growable.training.progress import GrowthState, GrowthTrial, Progress
from growable.training.task_spec import TaskSpec

MIN_TIMESTEPS_PER_PARAMETER = 48  # trained timesteps per parameter, from which a larger network learns faster
INITIAL_WIDTH = 128
WIDTH_GROWTH_FACTOR = 1.55
MAX_WIDTH_PER_LAYER = 512  # width per existing layer, beyond which another layer gains more than more width
MAX_GENERALIZATION_GAP = 30  # in loss resolutions; beyond it, more capacity only overfits
IDLE_USEFULNESS_RATIO = 0.05  # of the layer's median usefulness, below which a node is idle
RETRY_WORK_FACTOR = 8  # a failed move is retried once the run's work has grown by this factor


@dataclass(frozen=True)
class GrowthDecision:
    action: Literal["change", "cull", "keep", "revert"]
    reason: str
    move: str = ""
    target: Architecture | None = None
    cull_fraction: float = 0.0


def create_initial_design(io_architecture: Architecture, settings: AutopilotSettings) -> Architecture:
    """Return about the best network for the first seconds, with room to grow within `settings.max_parameters`."""
    width = INITIAL_WIDTH
    while True:
        design = io_architecture.replace_layers([Layer("lower", width)])
        if design.parameter_count <= settings.max_parameters / 2 or width <= 4:
            return design
        width = width * 3 // 4


def decide_growth(
    spec: TaskSpec,
    architecture: Architecture,
    progress: Progress,
    policy: Policy,
    idle_fraction: float,
    gpu_memory: int | None = None,
) -> GrowthDecision | None:
    """Call after each evaluation. `idle_fraction` is that of mature, idle nodes; `gpu_memory` is in bytes."""
    growth = progress.growth
    work = progress.counters.work
    latest = progress.curve.evaluations[-1]
    if growth.trial:
        return _evaluate_trial(growth.trial, latest.validation_loss) if work >= growth.trial.end_work else None
    midpoint = progress.curve.midpoint_evaluation
    timesteps_per_parameter = progress.counters.timestep_count / architecture.parameter_count
    if midpoint is None or timesteps_per_parameter < MIN_TIMESTEPS_PER_PARAMETER or work < growth.cooldown_end_work:
        return None
    failed_moves = {move for move, failed_at in growth.failed_moves.items() if work < RETRY_WORK_FACTOR * failed_at}
    if idle_fraction > 0.1 and "cull" not in failed_moves:
        reason = f"{idle_fraction:.0%} of the nodes are idle"
        return GrowthDecision("cull", reason, "cull", cull_fraction=min(idle_fraction, 0.2))
    if _is_data_limited(spec, architecture, progress):
        return None
    for move, target in _generate_moves(architecture):
        if move not in failed_moves and target != architecture and _is_within_limits(target, policy, gpu_memory):
            reason = (
                f"{timesteps_per_parameter:.0f} {spec.timestep_name}s trained for each parameter, the last doubling of "
                f"training gained {midpoint.validation_loss - latest.validation_loss:.3f}, and validation loss is "
                f"{latest.generalization_gap:+.3f} from training loss; "
                f"growing to {format_count(target.parameter_count)} parameters"
            )
            return GrowthDecision("change", reason, move, target)
    return None


def _is_data_limited(spec: TaskSpec, architecture: Architecture, progress: Progress) -> bool:
    """Return whether more capacity would only overfit."""
    dataset_size = progress.dataset_summary.size
    if progress.counters.epoch_count <= 2:
        return False
    if architecture.sparse_parameter_count:  # a sparse embedding opens a gap whatever the size of the layers
        return architecture.parameter_count > dataset_size / 2
    gap = progress.curve.evaluations[-1].generalization_gap
    return gap > MAX_GENERALIZATION_GAP * spec.loss_resolution or architecture.parameter_count > dataset_size


def _is_within_limits(target: Architecture, policy: Policy, gpu_memory: int | None) -> bool:
    return (
        target.parameter_count <= policy.autopilot.max_parameters
        and len(target.layers) <= policy.autopilot.max_layers
        and sum(estimate_training_memory(target, policy.training)) < get_memory_limit() / 2
        and (not gpu_memory or sum(estimate_training_memory(target, policy.training, True)) < gpu_memory / 2)
    )


def _round_width(width: float) -> int:
    multiple = 32 if width > 96 else 16 if width > 48 else 2
    return min(limits.MAX_WIDTH, round(width / multiple) * multiple)


def _generate_moves(architecture: Architecture) -> Iterator[tuple[str, Architecture]]:
    """Yield each candidate's name and architecture, the most promising first."""
    layers = architecture.get_unresolved_layers()
    plain_layers = [layer for layer in layers if layer.every == 1 and not layer.super] or layers
    top = plain_layers[-1]

    def choose_name(stem: str) -> str:
        return next(name for i in range(1, 99) if (name := f"{stem}{i}") not in architecture.layers_by_name)

    def widen_layers(factor: float) -> Architecture:
        widths = {layer.name: max(layer.width, _round_width(layer.width * factor)) for layer in plain_layers}
        return architecture.replace_layers(
            [replace(layer, width=widths.get(layer.name, layer.width)) for layer in layers]
        )

    def insert_layer(layer: Layer) -> Architecture:
        """Insert `layer` below the top plain layer, or above it if that is the only one."""
        index = layers.index(top) + (len(plain_layers) == 1)
        return architecture.replace_layers([*layers[:index], layer, *layers[index:]])

    deepen = "deepen", architecture.replace_layers([*layers, Layer(choose_name("deep"), top.width)])
    # A sparse embedding does much of a first layer's work.
    width_per_layer = MAX_WIDTH_PER_LAYER if architecture.sparse_parameter_count else MAX_WIDTH_PER_LAYER // 2
    prefers_depth = top.width > width_per_layer * len(plain_layers)
    if prefers_depth:
        yield deepen
    yield "widen", widen_layers(WIDTH_GROWTH_FACTOR)
    yield "widen", widen_layers(math.sqrt(WIDTH_GROWTH_FACTOR))
    if not prefers_depth:
        yield deepen
    if all(layer.every == 1 for layer in layers):
        yield "slow", insert_layer(Layer(choose_name("drift"), top.width, every=8))
    if not any(layer.super for layer in layers):
        yield "super", insert_layer(Layer(choose_name("hub"), 16, super=True))


def _evaluate_trial(trial: GrowthTrial, loss: float) -> GrowthDecision:
    comparison = f"validation loss is {loss:.4f}, and about {trial.expected_loss:.4f} was expected without it"
    if classify_gap(loss - trial.expected_loss, trial.uncertainty) != "hurt":
        return GrowthDecision("keep", f"the change ({trial.move}) is kept: {comparison}")
    return GrowthDecision("revert", f"the change ({trial.move}) is reverted: {comparison}")


def start_trial(progress: Progress, trend: LossTrend, move: str, undo_snapshot: str) -> None:
    """Record that `move` is to be compared with `trend`, the loss trend from before it."""
    trial = GrowthTrial(
        move,
        undo_snapshot,
        expected_loss=trend.predict_loss(trend.horizon),
        end_work=progress.counters.work + trend.horizon,
        uncertainty=trend.estimate_uncertainty(trend.horizon),
    )
    progress.growth = GrowthState(trial, progress.growth.failed_moves)


def finish_trial(progress: Progress, growth: GrowthState, is_kept: bool) -> None:
    """Record the outcome of `growth.trial` in `progress`, which after a revert is that of the restored snapshot.

    A reverted move is not retried until the run is much longer, and neither is any cull.
    """
    assert growth.trial is not None
    work = progress.counters.work
    failed_moves = dict(growth.failed_moves)
    if not is_kept or growth.trial.move == "cull":
        failed_moves[growth.trial.move] = work
    progress.growth = GrowthState(None, failed_moves, work if is_kept else work * 2)


def cancel_growth_trial(progress: Progress) -> None:
    """Call at a user's edit, which reverting the trial would undo."""
    progress.growth = replace(progress.growth, trial=None)


def postpone_growth(progress: Progress) -> None:
    """Call when a decision could not be applied."""
    progress.growth = replace(progress.growth, trial=None, cooldown_end_work=progress.counters.work * 1.5)


def reset_growth(progress: Progress) -> None:
    progress.growth = GrowthState()


def shift_growth_trial(progress: Progress, shift: float) -> None:
    """Add `shift` to the loss that the trial is compared with."""
    if trial := progress.growth.trial:
        progress.growth = replace(progress.growth, trial=replace(trial, expected_loss=trial.expected_loss + shift))
