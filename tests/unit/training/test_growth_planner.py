"""The growth planner's decisions on synthetic learning curves."""

from dataclasses import replace

import pytest

from growable.model.architecture import Layer
from growable.tasks.text.schema import POLICY
from growable.tasks.text.spec import SPEC
from growable.training.edit_evaluation import fit_progress_trend
from growable.training.growth_planner import decide_growth, finish_trial, start_trial
from growable.training.learning_curve import MAX_EVALUATIONS, add_evaluation
from growable.training.progress import (
    Counters,
    DatasetSummary,
    EditEvaluationState,
    Evaluation,
    GrowthState,
    LearningCurve,
    Progress,
)
from tests.support.reference import create_empty_architecture

DEFAULT_POLICY = POLICY(data={"train": "a"})
FLAT_CURVE = LearningCurve(tuple(Evaluation(work, work, 1.5, 1.45) for work in (1, 2, 4)))


def create_architecture(width):
    return create_empty_architecture().replace_layers([Layer("a", width), Layer("b", width)])


def test_idle_nodes_are_culled_first_and_each_failed_move_is_followed_by_another():
    progress = Progress(Counters(timestep_count=10**8, work=4), curve=FLAT_CURVE)
    moves = []
    while decision := decide_growth(SPEC, create_architecture(64), progress, DEFAULT_POLICY, idle_fraction=0.15):
        moves.append(decision.move)
        progress.growth = GrowthState(failed_moves=dict.fromkeys(moves, 4))
    assert moves == ["cull", "widen", "deepen", "slow", "super"]


@pytest.mark.parametrize(("dataset_size", "grows"), [(20_000, False), (2_000_000, True)])
def test_after_many_epochs_the_network_grows_only_if_the_dataset_is_large(dataset_size, grows):
    progress = Progress(
        Counters(timestep_count=50 * dataset_size + 10**7, work=4, epoch_count=50),
        curve=FLAT_CURVE,
        dataset_summary=DatasetSummary(size=dataset_size),
    )
    decision = decide_growth(SPEC, create_architecture(64), progress, DEFAULT_POLICY, idle_fraction=0)
    assert (decision is not None) == grows


@pytest.mark.parametrize("start_work", [0, 1e15], ids=["a new run", "new data after a long run"])
def test_the_thinned_curve_keeps_its_midpoint_and_good_changes_are_kept(start_work):
    """The loss falls as a power of the work, and each change lowers it by 0.01."""
    architecture = create_architecture(32)
    progress = Progress(
        Counters(work=start_work),
        curve=LearningCurve(start_work=start_work),
        dataset_summary=DatasetSummary(size=10**10),
    )
    improvement = 0.0
    actions = []
    for step in range(1, 10_001):
        work = progress.counters.work + 400_000 * architecture.macs_per_timestep
        progress.counters = replace(progress.counters, timestep_count=400_000 * step, work=work)
        loss = 1 + ((work - start_work) / 1e9) ** -0.3 - improvement
        add_evaluation(progress, Evaluation(step, work, loss, loss))
        if step > 20:
            assert 0.35 < (progress.curve.midpoint_evaluation.work - start_work) / (work - start_work) < 0.53
        if decision := decide_growth(SPEC, architecture, progress, DEFAULT_POLICY, idle_fraction=0):
            actions.append(decision.action)
            if decision.target:
                architecture = decision.target
                improvement += 0.01
                start_trial(progress, fit_progress_trend(progress, SPEC), decision.move, "1")
                progress.edit_evaluation = EditEvaluationState(last_edit_work=work)
            else:
                finish_trial(progress, progress.growth, decision.action == "keep")
    assert len(progress.curve.evaluations) <= MAX_EVALUATIONS
    assert set(actions) == {"change", "keep"}
    assert 1e6 < architecture.parameter_count <= DEFAULT_POLICY.autopilot.max_parameters
