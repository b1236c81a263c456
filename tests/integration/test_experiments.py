"""Edit evaluation, forks, comparisons, tags and fine-tuning, through the commands."""

import json
import signal
from unittest.mock import ANY

import pytest
import torch

import growable
from tests.support.home import OTHER_TEXT, TEXT, assert_same_state, wait_until
from tests.support.models import generate_waves
from tests.support.state_machine import generate_words
from tests.support.tables import generate_load_table, save_table, write_series_policy
from tests.support.training import create_trained_model, train_model


def test_a_rollback_to_the_best_snapshot_reverts_a_harmful_setting(trained):
    trained.write_policy({"lower": 48, "upper": 40}, training={"learning_rate": 5.0})
    trained("apply")
    trained("rollback", "best")
    assert trained("status")["settings"]["learning_rate"] < 0.1


def test_run_log_status_and_report_agree_on_an_edits_loss_and_verdict(trained):
    trained.write_policy({"lower": 2, "upper": 40})
    result = trained("apply")
    *_, before, after = trained("log")
    assert (before["validation_loss"], after["validation_loss"]) == (result["loss_before"], result["loss_after"])
    assert "effect" not in after
    assert "too early to tell" in trained.run_command("status")[0]
    output = trained.run_command("run", "--steps", 900)[0]
    undo_hint = f"bard {result['snapshot']}` undoes it"
    [effect] = [entry["effect"] for entry in trained("log") if "effect" in entry]
    assert effect["verdict"] == "hurt"
    assert effect["loss_change"] > 0.05
    assert effect["edit"] == "shrink lower from 48 to 2"
    assert all(
        "it hurt" in text and undo_hint in text
        for text in (output, trained.run_command("log")[0], trained.run_command("status")[0])
    )
    trained("report", "-o", page := trained.path / "page.html")
    assert '"verdict":"hurt"' in page.read_text()


def test_raising_a_far_too_low_learning_rate_helps_and_a_snapshot_setting_is_not_evaluated(home):
    home.write_policy({"lower": 32}, training={"learning_rate": 1e-5})
    assert home("run", "bard", "--steps", 400)["settings"]["learning_rate"] < 0.4e-5  # from the start, it decays
    home.write_policy({"lower": 32}, training={"learning_rate": 0.005})
    home("apply")
    home.write_policy({"lower": 32}, training={"learning_rate": 0.005}, snapshots={"every": "1h"})
    status = home("run", "--steps", 400)
    assert status["settings"] == {
        "learning_rate": 0.005,
        "batch": 16,
        "window": 16,
        "dropout": ANY,
        "optimizer": "muon",
    }
    assert (status["effect"]["verdict"], status["effect"]["entry"]) == ("helped", "000004")
    assert json.loads((home.path / "runs/bard/metrics.jsonl").read_text().splitlines()[-1])["learning_rate"] == 0.005


def test_a_trackers_edit_is_evaluated_on_the_training_loss(home):
    torch.manual_seed(0)
    model, optimizer, _ = create_trained_model("every step")
    inputs = generate_waves()
    with growable.Tracker("mine", model, optimizer=optimizer, inputs=inputs, home=home.path) as tracker:
        for step in range(200):
            tracker.step(1 + 3 * (step + 1) ** -0.5)
        home.write("policies/mine.yaml", "layers: {rnn: {width: 14}}\n")
        wait_until(tracker.step)
        for _ in range(2000):
            tracker.step(0.5)
        assert growable.tag("mine", "latest", "from within", home=home.path)["id"]  # must not deadlock
        assert growable.fork("mine", "twin", home=home.path)["step"] == tracker.steps
    assert [entry["effect"]["verdict"] for entry in home("log", "mine") if "effect" in entry] == ["helped"]
    forked_model, forked_optimizer, _ = create_trained_model("every step")
    with growable.Tracker("twin", forked_model, optimizer=forked_optimizer, inputs=inputs, home=home.path):
        assert train_model(forked_model, [forked_optimizer], 2, inputs) == train_model(model, [optimizer], 2, inputs)
    assert [row["name"] for row in home("compare", "mine", "twin")] == ["mine", "twin"]


def test_a_fork_trains_as_its_source_would_and_the_two_compare(trained):
    trained.write_policy({"lower": 48, "upper": 44})
    trained("apply")
    assert trained("fork", "bard", "twin")["name"] == "twin"
    assert trained("fork", "bard@1", "young")["step"] == 0
    assert "already" in trained.expect_refusal("fork", "bard", "twin")
    for name in ("bard", "twin"):
        trained("run", name, "--steps", 20)
    first = trained.load_state()
    trained.checkpoints = trained.path / "checkpoints/twin"
    assert_same_state(first, trained.load_state(), ignore=["progress.edit_evaluation"])  # not forked
    assert trained("status") == trained("list") == growable.list_runs(trained.path)
    assert [(run["name"], run["step"]) for run in trained("list")] == [("bard", 320), ("twin", 320), ("young", 0)]
    losses = [row["loss"] for row in trained("compare", "bard", "twin", "young", "bard@1")]
    assert losses[0] == losses[1] == trained("status", "bard")["validation_loss"] < losses[2] == losses[3]
    other = trained.write("other.txt", OTHER_TEXT[:3000])
    [row, _] = growable.compare("twin", "young", on=other, home=trained.path)
    assert row["loss"] == pytest.approx(trained("score", "twin", other)["nats_per_char"])
    assert trained("verify", "twin")["damaged"] == []
    assert trained("report", "bard", "twin")["file"].endswith(".html")


@pytest.mark.parametrize("mode", ["stream", "lines"])
def test_runs_are_compared_only_on_text_that_none_has_trained_on(home, mode):
    first, second, third = (generate_words(i, 9000).replace(" ", "\n" if mode == "lines" else " ") for i in (1, 2, 3))
    texts = {"one": first, "two": second, "three": third}
    for name, text in texts.items():
        home.write(f"{name}.txt", text)
    for name, files, validation in (
        ("a", ["one"], "auto"),
        ("b", ["two"], "auto"),
        ("c", ["one"], "three"),
        ("d", ["one", "three"], "two"),
        ("e", ["one", "two"], "three"),
    ):
        data = {"train": [f"../{stem}.txt" for stem in files], "mode": mode}
        data |= {} if validation == "auto" else {"validation": f"../{validation}.txt"}
        home("run", home.write_policy({"a": 4}, f"policies/{name}.yaml", data, phrases=False), "--steps", 1)
    assert "on a's validation text" in home.run_command("compare", "a", "b")[0]
    # c has trained on all that a holds out, so c's own validation text is the unbiased one.
    assert [row["loss"] for row in home("compare", "a", "c")] == [
        row["loss"] for row in home("compare", "a", "c", "--on", home.path / "three.txt")
    ]
    assert "--on FILE" in home.expect_refusal("compare", "d", "e")
    assert home("report", "d", "e")["file"]


def test_a_fork_of_a_run_whose_policy_is_elsewhere_finds_the_same_text(home):
    home("run", home.write_policy({"a": 8}, to="deep/er/far.yaml", data={"train": "../../text.txt"}), "--steps", 3)
    home("fork", "far", "near")
    assert home("run", "near", "--steps", 3)["step"] == 6
    assert len(home("log", "near")) == 2


@pytest.mark.parametrize("is_running", [False, True])
def test_a_tag_names_one_snapshot_and_protects_it_from_pruning_but_not_from_forget(trained, is_running):
    def get_tags():
        return {tag: entry["id"] for entry in trained("log") for tag in entry["tags"]}

    first, second = (trained("snapshot")["id"] for _ in range(2))
    trained("tag", first, "keep")
    trained("tag", first, "too")
    trained.write_policy({"lower": 48, "upper": 40}, snapshots={"keep": {"last": 0, "hourly": 0, "daily": 0}})
    trained("tag", second, "other")
    if is_running:
        trained.start()
    assert f"moved from snapshot {first}" in trained.run_command("tag", second, "keep")[0]
    third = trained("snapshot", "--tag", "keep")
    assert third["moved_from"] == second
    assert get_tags() == {"too": first, "other": second, "keep": third["id"]}
    assert trained("untag", "other")["id"] == second
    assert 'no snapshot "other"' in trained.expect_refusal("forget", "too", "other")
    assert "cannot be forgotten" in trained.expect_refusal("forget", "latest")
    assert "cannot be a tag" in trained.expect_refusal("tag", 1, "best")
    trained("snapshot")
    assert trained("forget", "bard", "too", "keep")["forgotten"] == [first, third["id"]]
    assert get_tags() == {}
    assert not {first, third["id"]} & {entry["id"] for entry in trained("log")}
    assert trained("verify")["damaged"] == []


def test_fine_tuning_beats_a_new_run_and_reports_the_loss_on_the_old_data(trained):
    new = trained.write("new.txt", OTHER_TEXT[:8000].replace("e", "é"))
    source = trained.load_state()
    assert trained("run", new, "--from", "bard@best", "--steps", 0)["origin"]["name"].startswith("bard@")
    assert trained("status", "new")["layers"].keys() == {"lower", "upper"}
    tuned = trained("run", new, "--from", "bard", "--steps", 15)
    fresh = trained("run", new, "--name", "fresh", "--steps", 15)
    origin = tuned["origin"]
    assert tuned["validation_loss"] < min(origin["first_loss"], fresh["validation_loss"])
    assert tuned["vocabulary"] > len(source.task.vocabulary)
    assert origin["old_loss_before"] == pytest.approx(source.compute_validation_loss(), abs=0.02)
    assert origin["old_loss"] > origin["old_loss_before"] + 0.1
    assert "was forgotten" in trained.run_command("status", "new")[0]
    assert trained("report", "new")
    assert "--name" in trained.expect_refusal("run", new, "--name", "fresh", "--from", "bard")
    assert "is trained on a text" in trained.expect_refusal(
        "run", save_table(trained, generate_load_table(200)), "--from", "bard"
    )
    assert not (trained.path / "policies/load.yaml").exists()
    assert_same_state(source, trained.load_state())
    trained.write("third.txt", TEXT[:5000].upper())
    assert growable.fine_tune("third.txt", "new", 0.1, home=trained.path)["origin"]["name"].startswith("new@")


def test_a_forecaster_is_fine_tuned_on_other_columns_and_an_edit_of_it_is_evaluated(home):
    path = save_table(home, generate_load_table(600))
    home("run", path, "--predict", "load", "--horizon", 6, "--steps", 30)
    other = home.write("other.csv", path.read_text().replace("load", "demand"))
    status = home("run", other, "--from", "load", "--predict", "demand", "--steps", 20)
    assert len(home("forecast", "other")) == 6
    assert status["origin"]["old_loss_before"] == pytest.approx(home("status", "load")["validation_loss"], abs=0.01)
    assert "other columns" in home.expect_refusal("compare", "load", "other")
    home("fork", "load", "narrow")
    policy = home.path / "policies/narrow.yaml"
    policy.write_text(policy.read_text().replace("width: 64", "width: 4"))
    assert home("run", "narrow", "--steps", 400)["effect"]["edit"] == "shrink lower from 64 to 4"
    [row, _] = home("compare", "narrow", "load", "--on", path)
    assert row["loss"] == pytest.approx(home("score", "narrow", path)["mae"])


def test_forecasters_are_compared_only_on_rows_that_none_has_trained_on(home):
    table = generate_load_table(600)
    for name, frame in {
        "all": table,
        "early": table[:400],
        "late": table[400:],
        "far": generate_load_table(900, 1),
    }.items():
        save_table(home, frame, f"{name}.csv")
    for name, data in {"all": {}, "early": {"validation": "../late.csv"}, "far": {}}.items():
        write_series_policy(home, to=f"policies/{name}.yaml", train=f"../{name}.csv", **data)
        home("run", name, "--steps", 0)

    def compute_expected_errors(last, *names):
        return pytest.approx([home("score", name, home.path / "all.csv", "--last", last)["mae"] for name in names])

    assert [row["loss"] for row in home("compare", "early", "all")] == compute_expected_errors(90, "early", "all")
    assert [row["loss"] for row in home("compare", "early", "far")] == compute_expected_errors(200, "early", "far")
    warnings = [
        home.run_command("score", name, home.path / "all.csv", "--last", 180)[1] for name in ("all", "early", "far")
    ]
    assert "50% of these rows" in warnings[0]
    assert "last 90 steps" in warnings[0]
    assert warnings[1:] == ["", ""]


def test_watch_follows_a_detached_run_and_ctrl_c_leaves_it_running_and_try_shows_its_progress(trained):
    trained.start()
    watcher = trained.spawn("watch")
    assert "validation" in watcher.stdout.readline()
    trained.write_policy({"lower": 50, "upper": 40})
    assert any("widen lower" in line for line in watcher.stdout)
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait() == 0
    assert next(growable.watch("bard", trained.path))["running"]
    draft = trained.write_policy({"lower": 52, "upper": 40}, to="policies/draft.yaml")
    assert "trial unchanged" in trained.run_command("try", "bard", draft, "--for", 0.5)[1]
    trained("stop", "bard")
    assert "is stopped" in trained.run_command("watch", "bard")[0]
