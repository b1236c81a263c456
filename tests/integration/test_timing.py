"""When the training loop's periodic jobs run has no effect on the state."""

import shutil

import pytest

from growable.training.interval_timer import IntervalTimer
from tests.support.home import Home, assert_same_state, generate_names


def set_timers_due(monkeypatch, is_due):
    monkeypatch.setattr("growable.tasks.text.task.generate_preview", lambda model: "")  # too slow for every step
    monkeypatch.setattr(IntervalTimer, "is_due", lambda self, interval_seconds: is_due)
    monkeypatch.setattr("growable.training.data_reloader.CHECK_INTERVAL", 0.01 if is_due else 1000)


@pytest.mark.parametrize(
    "settings",
    [
        {"data": {"train": "../names.txt", "mode": "lines"}},
        {"training": {"dropout": 0.2, "optimizer": "adamw"}, "cull": {"every": "7 steps", "fraction": 0.1}},
    ],
    ids=["unterminated list", "dropout and culls"],
)
def test_the_state_is_the_same_whether_timers_always_or_never_expire(home, tmp_path, monkeypatch, settings):
    home.write("names.txt", "\n".join(generate_names(200)))
    home.write_policy({"a": 16}, **settings)
    other = Home(shutil.copytree(home.path, tmp_path / "other"))
    for run_home, is_due in ((home, True), (other, False)):
        set_timers_due(monkeypatch, is_due)
        run_home("run", "bard", "--steps", 45)
    assert_same_state(home.load_state(), other.load_state())


def test_a_best_snapshot_at_the_last_step_has_all_that_its_evaluation_updated(home, monkeypatch):
    """No stop snapshot follows it, so the run resumes from it."""
    home.write_policy({"a": 8}, phrases=False)
    home("run", "bard", "--steps", 5)
    home.write_policy({"a": 12}, phrases=False)
    home("apply")
    set_timers_due(monkeypatch, True)
    monkeypatch.setattr("growable.training.trainer.is_evaluation_due", lambda state: state.step == 55)
    home("run", "--steps", 50)
    entry, state, _ = home.load_snapshot()
    assert (entry.reason, entry.step) == ("best", 55)
    assert state.progress.edit_evaluation.result or state.progress.edit_evaluation.pending.gaps
