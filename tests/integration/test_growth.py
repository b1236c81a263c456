"""Architecture search, automatic growth and the overfitting guard."""

import json
import shutil
import signal

import pytest

from tests.support.home import TEXT, Home, assert_same_state, fail_growth_trials, wait_until

CURRENT_LAYERS = {"lower": 48, "upper": 40}


def test_a_better_draft_wins_and_the_other_trials_stay_in_the_history(home):
    home.write_policy({"a": 3})
    home("run", "bard", "--steps", 50)
    drafts = [home.write_policy({"a": width}, to=f"drafts/{name}.yaml") for name, width in (("wide", 48), ("thin", 1))]
    result = home("try", "bard", *drafts, "--for", "1s")
    assert result["winner"] == "wide"
    assert home.get_widths() == {"a": 48}
    assert home("apply")["edits"] == []
    assert all(trial["seconds"] / result["rounds"] >= 1 for trial in result["trials"])
    log = {entry["id"]: entry for entry in home("log")}
    assert all(log[trial["snapshot"]]["branch"] for trial in result["trials"])
    assert "├ trial thin" in home.run_command("log")[0]
    home("rollback", result["snapshot"])
    assert home.get_widths() == {"a": 3}


def test_a_search_on_a_live_trainer_is_interrupted_and_resumed(trained):
    draft = trained.write_policy(CURRENT_LAYERS, to="drafts/frozen.yaml", training={"learning_rate": 0})
    trainer = trained.start()
    client = trained.spawn("try", draft, "--for", "3s", "--json")
    wait_until(lambda: trained("status").get("trial") == "frozen")
    trainer.send_signal(signal.SIGINT)
    assert "interrupted" in json.loads(client.communicate()[0])["error"]
    assert trainer.wait() == 0
    [finished_snapshot] = [entry["id"] for entry in trained("log") if entry["reason"] == "trial unchanged"]
    result = trained("try", draft, "--for", "3s")
    assert result["trials"][0]["snapshot"] == finished_snapshot
    assert result["trials"][1]["seconds"] >= 3
    assert trained("status")["step"] > 300


def test_a_draft_with_other_data_is_refused(trained):
    draft = trained.write_policy(CURRENT_LAYERS, to="drafts/other.yaml", data={"mode": "lines"})
    assert "other.yaml:1: a draft must have the run's own `data`" in trained.expect_refusal("try", draft)


def write_auto_policy(home, layers="auto"):
    home.write_policy(layers, training={"batch": 64}, autopilot={"max_parameters": "6k"})


def test_auto_grows_the_current_network_and_can_be_pinned(home, tmp_path):
    write_auto_policy(home, {"a": 6})
    home("run", "bard", "--steps", 10)
    write_auto_policy(home)
    resumed = Home(shutil.copytree(home.path, tmp_path / "resumed"))
    initial_parameters = home("status")["parameters"]
    status = home("run", "--steps", 1000)
    assert initial_parameters < status["parameters"] <= 6000
    assert "a" in status["layers"]
    assert "characters trained for each parameter" in home.read_events("autopilot")[0]["reason"]
    for steps in (430, 570):
        resumed("run", "--steps", steps)
    assert_same_state(home.load_state(), resumed.load_state())
    home("pin")
    assert home("apply")["edits"] == []
    assert 'layers: "auto"' not in home.file.read_text()
    assert home.get_widths() == resumed.get_widths()


def test_auto_reverts_a_change_that_hurt(home, monkeypatch):
    write_auto_policy(home, {"a": 6})
    home("run", "bard", "--steps", 1)
    write_auto_policy(home)
    fail_growth_trials(monkeypatch)
    home("run", "--steps", 700)
    assert [event["action"] for event in home.read_events("autopilot") if "action" in event] == ["change", "revert"]
    assert home.get_widths() == {"a": 6}


@pytest.mark.parametrize("dropout", ["auto", 0])
def test_a_small_text_overfits_only_if_the_user_disables_the_guard(home, dropout):
    home.write("text.txt", TEXT[:6000])
    home.write_policy({"a": 96}, training={"dropout": dropout, "weight_decay": dropout, "batch": 32})
    status = home("run", "bard", "--steps", 1500)
    rise = status["validation_loss"] - min(entry["validation_loss"] for entry in home("log"))
    if dropout == "auto":
        assert rise < 0.01
    else:
        assert rise > 0.1
        assert status["diagnosis"]["kind"] == "memorising"
