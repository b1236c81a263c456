import contextlib
import io
import itertools
import os
import random
import shutil
import signal
import threading
import time

import pytest

from growable.cli.main import main
from growable.runtime import async_writer
from growable.training.step_runner import StepRunner
from tests.support.faults import inject_before_writes, raise_disk_full
from tests.support.home import REPOSITORY, Home, wait_until

FAULT_INJECTOR = str(REPOSITORY / "tests/support/faults.py")
SMALL = {"a": 4}
WIDE = {"a": 6}
MINIMAL_RETENTION = {"keep": {"last": 1, "hourly": 0, "daily": 0}}


@pytest.fixture
def widened(home):
    """A run that was widened after the snapshot `small`, and that prunes at every snapshot."""
    home.write("text.txt", (home.path / "text.txt").read_text()[:3000])
    home.write_policy(SMALL, snapshots=MINIMAL_RETENTION)
    home("snapshot", "--tag", "small")
    home.write_policy(WIDE, snapshots=MINIMAL_RETENTION)
    home("apply")
    return home


def assert_consistent(home):
    assert home("verify")["damaged"] == []
    assert home("apply")["edits"] == []  # the network is the one that the policy file declares
    assert home.get_widths() in (SMALL, WIDE)
    assert home.file.read_text() == home.load_snapshot().policy


def test_a_crash_or_a_failure_at_each_write_of_a_rollback_leaves_a_consistent_run(widened, tmp_path, monkeypatch):
    """A copy of the home, made just before a write, is what a crash at that moment would leave."""
    pristine = shutil.copytree(widened.path, tmp_path / "pristine")
    crashes = []
    lock = threading.Lock()
    seen_states = set()

    def copy_home():
        with lock:  # states that differ only inside a partly written snapshot are equivalent on restart
            paths = frozenset(widened.path.glob("*/*/*")) | frozenset(widened.path.glob("*/*"))
            if (key := (paths, widened.file.read_text())) not in seen_states:
                seen_states.add(key)
                crashes.append(Home(shutil.copytree(widened.path, tmp_path / f"crash{len(crashes)}")))

    with monkeypatch.context() as patch:
        inject_before_writes(copy_home, patch.setattr)
        widened("rollback", "small")
    assert len(crashes) > 8
    for crashed in crashes:
        assert_consistent(crashed)
    assert {crashed.get_widths()["a"] for crashed in crashes} == {4, 6}

    monkeypatch.setattr(async_writer, "RETRY_SECONDS", 0.01)
    for failure_index in itertools.count():
        home = Home(shutil.copytree(pristine, tmp_path / f"fail{failure_index}"))
        counter = itertools.count()
        with monkeypatch.context() as patch, contextlib.redirect_stderr(io.TextIOWrapper(io.BytesIO())):
            inject_before_writes(lambda c=counter, n=failure_index: next(c) == n and raise_disk_full(), patch.setattr)
            assert main(["rollback", "small", "--home", str(home.path)]) in (0, 1)
        assert_consistent(home)
        if next(counter) <= failure_index:
            break
    assert failure_index > 40


def test_a_kill_during_an_edit_leaves_a_consistent_run(widened):
    widened.write_policy(SMALL, snapshots=MINIMAL_RETENTION)
    assert widened.spawn("apply", launcher=(FAULT_INJECTOR, "kill", "95")).wait() == -signal.SIGKILL
    assert widened("run", "--steps", 1)["layers"]["a"]["width"] == 4
    assert_consistent(widened)
    assert not list(widened.checkpoints.glob(".*"))


def test_a_full_disk_is_reported_and_saving_resumes_afterwards(trained):
    trained.write_policy({"lower": 48, "upper": 40}, snapshots={"every": "20 steps", **MINIMAL_RETENTION})
    flag = trained.path / "full"
    trainer = trained.start(launcher=(FAULT_INJECTOR, "full", str(flag)))
    flag.touch()
    assert "No space left" in wait_until(lambda: trained("status")["save_failure"])
    log_before = trained("log")
    trained.wait_for_steps(60)
    assert "No space left" in trained("snapshot", status=1)["error"]
    assert trained("log") == log_before
    assert trained("verify")["damaged"] == []
    flag.unlink()
    wait_until(
        lambda: not trained("status")["save_failure"] and trained("log")[-1]["step"] > log_before[-1]["step"] + 60
    )
    flag.touch()
    trainer.terminate()
    assert "will resume from its last complete snapshot" in trainer.communicate()[1]
    assert trainer.returncode == 1


def test_a_nan_is_reverted_and_the_learning_rate_is_lowered(trained, monkeypatch):
    original = StepRunner.run_step
    call_counter = itertools.count()

    def run_step(self, state, policy):
        if next(call_counter) == 20:
            state.network.weights["lower/bias"][0] = float("nan")
        original(self, state, policy)

    monkeypatch.setattr(StepRunner, "run_step", run_step)
    before = trained("status")["validation_loss"]
    assert trained("run", "--steps", 80)["validation_loss"] < before
    assert len(trained.read_events("divergence")) == 1
    assert trained.load_state().progress.schedule.rate_scale < 0.5


def test_repeated_divergence_stops_the_run_and_keeps_the_good_state(trained):
    before = trained("status")["validation_loss"]
    trained.write_policy({"lower": 48, "upper": 40}, training={"learning_rate": 1e9})
    process = trained.spawn("run", "--steps", 2000)
    error = process.communicate()[1]
    assert process.returncode == 1
    assert "diverged 6 times" in error
    assert "Traceback" not in error
    status = trained("status")
    assert status["validation_loss"] == pytest.approx(before)
    assert "learning_rate" in status["failure"]
    trained.write_policy({"lower": 48, "upper": 40})
    assert trained("run", "--steps", 50)["validation_loss"] < before


def test_harder_text_is_not_treated_as_divergence(trained):
    trained.write("text.txt", "".join(random.Random(0).choices("αβγδεζηθικλμνξοπρστυφχψω", k=12_000)))
    assert trained("run", "--steps", 100)["step"] == 400
    assert not trained.read_events("divergence")


def test_a_jumping_clock_changes_nothing(trained, monkeypatch):
    times = itertools.cycle([4e9, 1e5, 2e9])
    monkeypatch.setattr(time, "time", lambda: next(times))
    trained.write_policy({"lower": 48, "upper": 40}, snapshots={"every": "10 steps"})
    assert trained("run", "--steps", 35)["step"] == 335
    assert [entry["step"] for entry in trained("log")][-4:] == [310, 320, 330, 335]


def test_a_deleted_policy_is_restored_and_a_truncated_journal_is_repaired(trained):
    text = trained.file.read_text()
    journal = trained.path / "runs/bard/journal.jsonl"
    shutil.rmtree(trained.file.parent)
    os.truncate(journal, journal.stat().st_size - 9)
    assert trained("run", "bard", "--steps", 1)["step"] == 301
    assert trained.file.read_text() == text
    assert len(trained.read_events("policy")) == 1


def test_a_run_from_a_gpu_machine_resumes_on_a_cpu(trained, monkeypatch):
    trained.write_policy({"lower": 48, "upper": 40}, training={"device": "cuda:9"})
    assert "which this machine does not have" in trained.expect_refusal("apply")
    with monkeypatch.context() as patch:
        patch.setattr("growable.training.transitions.has_device", lambda setting: True)
        trained("apply")
    assert trained("run", "--steps", 2)["step"] == 302


def test_the_journal_reports_an_edit_whose_snapshot_was_never_written(trained):
    trained("cull", "--node", 3)
    trained("apply")
    assert trained.read_events("recovered") == []
    shutil.rmtree(trained.checkpoints / trained("status")["snapshot"])
    for _ in range(2):
        trained("apply")
    assert len(trained.read_events("recovered")) == 1
    assert 3 in [node["id"] for node in trained("nodes")]


def test_the_journal_records_a_rollback_that_a_crash_left_unlogged(widened):
    journal = widened.path / "runs/bard/journal.jsonl"
    before = journal.read_bytes()
    widened("rollback", "small")
    journal.write_bytes(before)
    widened("apply")
    assert [line["widths"] for line in widened.read_events("recovered")] == [widened.get_widths()]
