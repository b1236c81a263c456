"""Which edits are evaluated, and against which trend."""

from dataclasses import asdict

import pytest

from growable.policy.planner import diff_settings
from growable.runtime.edit_evaluation import LossTrend
from growable.tasks.text.schema import POLICY
from growable.training.edit_evaluation import can_affect_loss, extrapolate_trend


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"training": {"seed": 3}}, False),
        ({"training": {"device": "cpu"}}, False),
        ({"snapshots": {"keep": {"last": 3}}}, False),
        ({"autopilot": {"max_layers": 2}}, False),
        ({"layers": {"a": {"width": 4}}}, False),
        ({"training": {"learning_rate": 0.1}}, True),
        ({"training": {"clip": {"norm": 3}}}, True),
    ],
)
def test_only_settings_that_can_affect_the_loss_are_evaluated(sections, expected):
    common = {"data": {"train": "a"}, "layers": "auto"}
    [edit] = diff_settings(POLICY(**common), POLICY(**common | sections))
    assert can_affect_loss(edit) == expected
    assert list(asdict(edit.to_summary())) == ["kind", "description", "layer", "exact"]


def test_an_extrapolated_trend_predicts_the_same_losses():
    trend = LossTrend(age=100.0, loss=2.0, loss_resolution=0.01, noise=0.004, gain=0.1, gain_uncertainty=0.02)
    extrapolated = extrapolate_trend(trend, 40.0)
    for cost in (0.0, 30.0, 500.0):
        assert extrapolated.predict_loss(cost) == pytest.approx(trend.predict_loss(40.0 + cost))
        assert extrapolated.estimate_uncertainty(cost) == pytest.approx(trend.estimate_uncertainty(40.0 + cost))
