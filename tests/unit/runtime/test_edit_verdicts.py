"""Verdicts on synthetic loss curves, for which the true effect of the edit is known."""

import math

import pytest

from growable.runtime.edit_evaluation import LossPoint, PendingEvaluation, classify_gap, fit_trend, update_evaluation


def compute_unedited_loss(cost):
    return 1 + 3 * cost**-0.5


def collect_evaluations(compute_gap, age=100):
    """Return all evaluations of an edit after which the loss is `compute_gap(cost)` above an unedited run's."""
    trend = fit_trend([LossPoint(cost, compute_unedited_loss(cost)) for cost in range(5, age + 1, 5)], 0, 0, 0.01)
    pending = PendingEvaluation("edit", "3", "2", trend, age, 0, 0, 1.0, 1.0)
    evaluations = []
    for cost in range(5, 400, 5):
        if pending:
            loss = compute_unedited_loss(age + cost) + compute_gap(cost)
            pending, evaluation = update_evaluation(pending, cost, loss, cost, cost, False)
            if evaluation:
                evaluations.append(evaluation)
    assert pending is None
    return evaluations


@pytest.mark.parametrize(
    ("compute_gap", "expected_verdict"),
    [
        (lambda cost: 0, "unclear"),
        (lambda cost: -0.06, "helped"),
        (lambda cost: 0.06, "hurt"),
        (lambda cost: 0.1 - 0.045 * math.log2(cost / 5 + 1), "helped"),  # worse at first, then better
        (lambda cost: 1 / cost, "unclear"),  # a full recovery
    ],
)
def test_the_verdict_and_the_loss_change_match_the_true_effect(compute_gap, expected_verdict):
    evaluations = collect_evaluations(compute_gap)
    assert {evaluation.verdict for evaluation in evaluations} == {expected_verdict}
    for evaluation in evaluations:
        assert evaluation.loss_change == pytest.approx(compute_gap(evaluation.seconds), abs=0.005)


def test_a_rise_that_the_previous_edit_started_is_not_attributed_to_the_next():
    points = [LossPoint(cost, compute_unedited_loss(cost) + 0.01 * max(0, cost - 90)) for cost in range(5, 101, 5)]
    trend = fit_trend(points, 0, 90, 0.01)
    assert classify_gap(points[-1].loss + 0.05 - trend.predict_loss(50), trend.estimate_uncertainty(50)) == "unclear"
