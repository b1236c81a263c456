"""An acknowledged change is never lost, whatever other requests or failures surround it."""

import contextlib
import io
import itertools
import json
import re
import shlex

import pytest
import torch

import growable
from growable.cli.main import main
from growable.paths import RunPaths
from growable.runtime.client import post_request
from growable.runtime.messages import ApplyRequest, RollbackRequest, SnapshotRequest, StopRequest
from growable.training.step_runner import StepRunner
from tests.support.home import OTHER_TEXT, fail_growth_trials, wait_until

TRAINED_WIDTHS = {"lower": 48, "upper": 40}
MINIMAL_RETENTION = {"last": 1, "hourly": 0, "daily": 0}


def get_snapshot_ids(home):
    return {entry["id"] for entry in home("log")}


def run_after_step(monkeypatch, number, action):
    original = StepRunner.run_step
    call_counter = itertools.count(1)

    def run_step(self, state, policy):
        original(self, state, policy)
        if next(call_counter) == number:
            action(state)

    monkeypatch.setattr(StepRunner, "run_step", run_step)


@pytest.mark.parametrize(
    "next_request", [SnapshotRequest(), ApplyRequest(), None], ids=["snapshot", "apply", "only a stop"]
)
def test_a_rollback_to_a_worse_network_is_not_treated_as_divergence(trained, monkeypatch, next_request):
    trained("rollback", "1")
    trained("run", "--steps", 2)
    early_id = trained("snapshot", "--tag", "early")["id"]
    requests = [
        RollbackRequest(early_id),
        *filter(None, [next_request]),
        StopRequest(),
    ]
    trained.write_policy({"lower": 56, "upper": 40})
    run_after_step(
        monkeypatch, 300, lambda _: [post_request(RunPaths(trained.path, "bard"), request) for request in requests]
    )
    status = trained("run", "--for", "60s")
    assert status["step"] < 100
    assert trained.get_widths() == TRAINED_WIDTHS
    assert not trained.read_events("divergence")
    assert trained("diff", early_id, "latest")["edits"] == []


@pytest.mark.parametrize("applied", [True, False])
def test_retention_stays_as_the_user_last_set_it(trained, applied):
    trained.write_policy(TRAINED_WIDTHS, snapshots={"keep": MINIMAL_RETENTION | {"last": 8}, "every": "2 steps"})
    trained("apply")
    trained("snapshot", "--tag", "early")
    trained("run", "--steps", 12)
    trained.write_policy(TRAINED_WIDTHS, snapshots={"keep": {"last": 1000}, "every": "2 steps"})
    if applied:
        trained("run", "--steps", 30)
    before = get_snapshot_ids(trained)
    trained("snapshot")
    trained("rollback", "early")
    trained("run", "--steps", 30)
    assert before <= get_snapshot_ids(trained)
    assert "1000" in trained.file.read_text()


def test_a_winning_draft_does_not_change_retention(home):
    home.write_policy({"a": 3}, snapshots={"keep": {"last": 1000}})
    assert home("try", "bard", home.write_policy({"a": 48}, to="drafts/wide.yaml"), "--for", "2s")["winner"] == "wide"
    assert "1000" in home.file.read_text()
    assert home("apply")["edits"] == []


@pytest.mark.parametrize("name", ["my book", "-x", "best", "it's $HOME", "a.yaml"])
def test_the_printed_rollback_command_works_for_any_run_name(trained, name, monkeypatch, tmp_path):
    def run_command_line(*arguments):
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), write_through=True)) as out:
            assert main(arguments) == 0
        return out.buffer.getvalue().decode()

    monkeypatch.chdir(tmp_path)
    for width in (4, 6):
        path = trained.write_policy(
            {"a": width}, to=f"policies/{name}.yaml", snapshots={"keep": MINIMAL_RETENTION, "every": "1 step"}
        )
        printed = run_command_line("apply", "--home", str(trained.path), "--", name)
    run_command_line("cull", "--node", "0", "--home", str(trained.path), "--", name)
    run_command_line("run", "--steps", "5", "--home", str(trained.path), "--", name)
    assert "Back at snapshot" in run_command_line(*shlex.split(re.search("`growable (.*)`", printed)[1]))
    assert '"width": 4' in path.read_text()


@pytest.mark.parametrize("max_size", [20, "500", "20kB"])
def test_a_max_size_below_one_snapshot_is_refused(trained, max_size):
    before = get_snapshot_ids(trained)
    trained.write_policy(TRAINED_WIDTHS, snapshots={"max_size": max_size})
    assert "bard.yaml:4: snapshots.max_size" in (error := trained.expect_refusal("apply"))
    assert "such as 20GB" in error
    trained("snapshot")
    assert before < get_snapshot_ids(trained)


def test_trials_are_kept_until_max_size_is_reached(trained):
    draft = trained.write_policy({"lower": 48, "upper": 41}, to="drafts/other.yaml")
    trials = {trial["snapshot"] for trial in trained("try", draft, "--for", "0.1s")["trials"]}
    trained("run", "--steps", 100)
    assert trials <= get_snapshot_ids(trained)
    trained.write_policy(trained.get_widths(), snapshots={"max_size": int(4.5 * trained("log")[-1]["bytes"])})
    trained("apply")
    assert not trials & get_snapshot_ids(trained)
    assert len(get_snapshot_ids(trained)) >= 4


def test_no_node_id_is_used_twice_across_branches(trained):
    used_ids = {node["id"] for node in trained("nodes")}
    base = trained("snapshot")["id"]
    for layers in ({"lower": 48, "z": 9, "upper": 40}, {"lower": 48, "x": 3, "y": 4, "upper": 44}):
        trained.write_policy(layers)
        trained("apply")
        new = {node["id"] for node in trained("nodes")} - set(range(88))
        assert new
        assert not new & used_ids
        used_ids |= new
        trained("rollback", base)
    draft = trained.write_policy({"lower": 50, "upper": 40}, to="drafts/wide.yaml")
    trial = trained("try", draft, "--for", "0.1s")["trials"][1]["snapshot"]
    assert len({node["id"] for node in trained("nodes", "--at", trial)} - used_ids) == 2


def test_a_rollback_to_a_deleted_text_is_refused_and_training_continues(trained):
    trained("snapshot", "--tag", "old")
    trained.write("other.txt", OTHER_TEXT)
    trained.write_policy(TRAINED_WIDTHS, data={"train": "../other.txt"})
    trained.start()
    (trained.path / "text.txt").unlink()
    assert "text.txt: no such file" in trained.expect_refusal("rollback", "old")
    assert "other.txt" in trained.file.read_text()
    trained.wait_for_steps()
    trained("stop")
    trained("rollback", "old")  # the workaround that the error message suggests
    trained.write_policy(TRAINED_WIDTHS, data={"train": "../other.txt"})
    assert trained("run", "--steps", 2)["step"] == 302


@pytest.mark.parametrize("is_valid", [True, False])
def test_a_policy_saved_during_an_architecture_search_is_not_lost(home, monkeypatch, is_valid):
    user_text = home.write_policy({"a": 3}, training={"dropout": 0.123}).read_text() + ("" if is_valid else "cull: {")
    home.write_policy({"a": 3})
    run_after_step(monkeypatch, 3, lambda _: home.file.write_text(user_text))
    out, _ = home.run_command("try", "bard", home.write_policy({"a": 48}, to="drafts/wide.yaml"), "--for", "2s")
    assert "Kept: wide" in out
    if is_valid:
        assert [edit["description"] for edit in home("apply")["edits"]] == [
            "change training.dropout from auto to 0.123"
        ]
    else:
        [backup_path] = home.path.glob("runs/bard/policy-before-*")
        assert backup_path.read_text() == user_text
        assert backup_path.name in out
    assert home.get_widths() == {"a": 48}


@pytest.mark.parametrize("user_action", ["cull", "setting", "rollback"])
def test_the_autopilot_never_reverts_a_users_change(home, monkeypatch, user_action):
    autopilot_limits = {"max_parameters": "6k"}
    fail_growth_trials(monkeypatch)
    home.write_policy({"a": 6}, autopilot=autopilot_limits)
    home("run", "bard", "--steps", 1)
    home.write_policy("auto", training={"batch": 64}, autopilot=autopilot_limits)
    wait_until(lambda: home("run", "--steps", 100) and home.load_state().progress.growth.trial)
    undo = home.load_state().progress.growth.trial.undo_snapshot
    seed = {"seed": 1} if user_action == "setting" else {}
    home.write_policy("auto", training={"batch": 64, **seed}, autopilot=autopilot_limits)
    home(*{"cull": ["cull", "--node", 0], "setting": ["apply"], "rollback": ["rollback", "latest"]}[user_action])
    home("run", "--steps", 600)
    assert user_action != "cull" or 0 not in [node["id"] for node in home("nodes")]
    assert undo not in [event.get("origin") for event in home.read_events("autopilot")]


@pytest.mark.parametrize("corrupts_weights", [False, True])
def test_an_unexpected_error_saves_the_last_finite_state(trained, monkeypatch, corrupts_weights):
    def raise_error(state):
        state.network.weights["lower/bias"][0] += float("nan") if corrupts_weights else 0
        raise ZeroDivisionError("an internal error")

    run_after_step(monkeypatch, 20, raise_error)
    error = trained.run_command("run", "--steps", 50, status=1)[1]
    assert "an internal error" in error
    assert "which is saved" in error
    assert "Traceback" not in error
    assert trained("status")["step"] == (300 if corrupts_weights else 320)
    assert "ZeroDivisionError" in trained("status")["failure"]
    assert all(tensor.isfinite().all() for tensor in trained.load_state().network.get_flat_tensors().values())


@pytest.mark.parametrize(
    "target",
    [
        "growable.tasks.text.task.generate_preview",
        "growable.training.backend.compute_weight_change",
        "growable.training.tensorboard.TensorBoardLogger._queue_event",
        "growable.training.tensorboard.TensorBoardLogger._flush",
        "growable.report.refresher.write_run_page",
        "growable.cli.display.ProgressDisplay.show_status",
    ],
)
def test_a_noncritical_error_stops_neither_training_nor_snapshots(trained, monkeypatch, target):
    monkeypatch.setattr(target, lambda *_: 1 / 0)
    (trained.path / "runs/bard/report.html").unlink()
    trained.write_policy(TRAINED_WIDTHS, training={"batch": 64}, snapshots={"every": "50 steps"})
    out, _ = trained.run_command("run", "--steps", 170)
    assert out.count("The run continues without") == 1
    assert "ZeroDivisionError" in out
    assert {350, 400, 450, 470} <= {entry["step"] for entry in trained("log")}


def test_an_unexpected_error_in_an_edit_changes_nothing(trained, monkeypatch):
    monkeypatch.setattr("growable.surgery.operations.remap_state", lambda *_: {}["key"])
    trained.write_policy({"lower": 50, "upper": 40})
    status = trained("run", "--steps", 5)
    assert status["step"] == 305
    assert "KeyError" in status["last_rejection"]
    assert trained.get_widths() == TRAINED_WIDTHS


def test_background_threads_start_no_second_thread_pool(trained):
    """Each background thread uses one intra-op thread, while the training thread keeps its own count."""
    code = """if True:
        import sys, threading, torch
        from growable.cli.main import main
        from growable.tasks.text import task
        original = task.generate_preview
        thread_counts = {}
        def record_thread_count(model):
            thread_counts[threading.current_thread() is threading.main_thread()] = torch.get_num_threads()
            return original(model)
        task.generate_preview = record_thread_count
        torch.set_num_threads(2)
        main(sys.argv[1:])
        print(thread_counts[False], torch.get_num_threads())"""
    trained.write_policy(TRAINED_WIDTHS, snapshots={"every": "5 steps"})
    assert trained.spawn("run", "--steps", 40, launcher=("-c", code)).communicate()[0].split()[-2:] == ["1", "2"]


def test_plan_lists_the_same_data_changes_as_apply(trained):
    trained.write("other.txt", OTHER_TEXT.replace("e", "☃"))
    trained.write_policy({"lower": 40, "upper": 40}, data={"train": "../other.txt"})
    plan = trained("plan")
    result = trained("apply")
    assert plan["edits"] == result["edits"]
    assert {"shrink", "data", "series", "vocabulary"} < {e["kind"] for e in plan["edits"]}
    assert plan["loss_after"] == pytest.approx(result["loss_after"])
    trained.write_policy({"lower": 40, "upper": 40}, data={"train": "../nothing.txt"})
    assert trained.expect_refusal("plan") in trained.expect_refusal("apply")


def test_a_trackers_loop_serves_commands_through_the_same_owner(home):
    lstm = growable.LSTM(3, 5)
    head = torch.nn.Linear(5, 1)

    def send_command(*arguments, status=0):
        process = home.spawn(*arguments, "--json")
        wait_until(lambda: (tracker.step(), process.poll())[1] is not None)
        assert process.returncode == status
        return json.loads(process.communicate()[0])

    with growable.Tracker("mine", lstm, [head], home=home.path) as tracker:
        home.write("policies/mine.yaml", "layers: {l0: {width: 9}}\n")
        result = send_command("apply")
        assert result["edits"][0]["kind"] == "widen"
        assert head.in_features == 9
        assert home.get_widths() == {"l0": 9}
        assert send_command("cull", "--node", 2)["applied"]
        assert 2 not in lstm.node_ids(0)
        send_command("rollback", result["snapshot"])
        assert lstm.hidden_size == head.in_features == 5
        assert "width: 5" in (home.path / "policies/mine.yaml").read_text()
        lstm.resize(0, 6, readers=[head])
        assert lstm.node_ids(0)[-1] == 10
        assert "loop of your own" in send_command("stop", status=2)["error"]
    assert [event["event"] for event in home.read_events(None, "mine")][:4] == ["created", "edit", "cull", "rollback"]
