"""Device selection and resource limits. GPUs and out-of-memory errors are simulated."""

import json
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from growable.checkpoint.metadata import SnapshotMetadata
from growable.checkpoint.store import CheckpointStore
from growable.policy.planner import get_memory_limit
from growable.serialization import write_atomically
from growable.training import device, train_step, transitions
from growable.training.device import select_device
from growable.training.train_step import compute_gradients
from tests.support.home import wait_until


def test_a_gpu_that_is_counted_but_unusable_is_skipped_or_refused(home, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU works")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    home.write_policy({"a": 8}, training={"device": "cuda"})
    assert "cannot use" in home.expect_refusal("run", "bard")
    home.write_policy({"a": 8}, training={"device": "auto"})
    assert home("run", "bard", "--steps", 2)["step"] == 2


@pytest.mark.parametrize(
    ("setting", "ranks", "expected"),
    [
        ("cuda:1", 2, ["cuda:1", "cuda:2"]),
        ("auto", 2, ["cuda:0", "cuda:1"]),
        ("auto", 4, ["cpu"] * 4),
        ("cpu", 2, ["cpu"] * 2),
    ],
)
def test_no_two_ranks_share_one_of_three_gpus(setting, ranks, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(device, "_is_gpu_usable", lambda index: True)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    for rank, expected_device in zip(range(ranks), expected, strict=True):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert str(select_device(setting)) == expected_device


def test_the_memory_check_looks_at_the_gpu_and_its_larger_step(trained, monkeypatch):
    monkeypatch.setattr(transitions, "get_available_memory", lambda _: 10**9)
    trained.write_policy({"lower": 300, "upper": 40}, training={"batch": "auto"})
    assert "the GPU has 1GB" in trained.expect_refusal("apply")


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/system.slice/growable.service", "system.slice/memory.max"),
        ("4:cpu:/\n3:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("3:memory:/docker/abc", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_memory_limit_is_found_in_any_cgroup_above_the_process(groups, file, tmp_path):
    write_atomically(tmp_path / "proc/self/cgroup", groups)
    write_atomically(tmp_path / "sys/fs/cgroup/memory.max", "max\n")
    write_atomically(tmp_path / "sys/fs/cgroup" / file, "123456789\n")
    assert get_memory_limit(tmp_path) == 123_456_789


@pytest.fixture
def small_memory(monkeypatch):
    def compute_with_memory_limit(head, network, *arguments):
        if network.architecture.node_count > 100:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return compute_gradients(head, network, *arguments)

    monkeypatch.setattr(train_step, "compute_gradients", compute_with_memory_limit)


def test_an_edit_that_runs_out_of_memory_is_reverted_and_refused_at_every_start(trained, small_memory):
    trained.write_policy({"lower": 200, "upper": 40})
    assert trained("apply")["applied"]
    for steps in (305, 310):
        status = trained("run", "--steps", 5)
        assert status["step"] == steps
        assert "ran out of memory" in status["last_rejection"]
        assert trained.get_widths()["lower"] == 48
    assert '"width": 200' in trained.file.read_text()


def test_apply_is_refused_when_a_running_trainer_reverts_the_edit(trained, small_memory):
    replies = []

    def edit():
        wait_until(lambda: trained.read_events(None) and (trained.path / "runs/bard/requests").exists())
        trained.write_policy({"lower": 200, "upper": 40})
        replies.extend(
            json.loads(trained.spawn(command, "--json").communicate()[0]) for command in ("apply", "apply", "stop")
        )

    (user := threading.Thread(target=edit)).start()
    trained("run", "--for", 60)
    user.join()
    assert all(not reply["applied"] and "ran out of memory" in reply["error"] for reply in replies[:2])


def test_the_autopilots_change_is_reverted_too(home, small_memory):
    home.write_policy({"lower": 96}, phrases=False)
    home("run", "bard", "--steps", 0)
    home.write_policy("auto", training={"batch": 128, "window": 16}, phrases=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("growable.training.growth_planner.MIN_TIMESTEPS_PER_PARAMETER", 1)
        assert home("run", "--steps", 40)["layers"]["lower"]["width"] == 96
    assert any("ran out of memory" in event["message"] for event in home.read_events("autopilot"))


def test_an_edit_whose_first_step_gets_the_trainer_killed_twice_is_reverted(trained):
    trained.write_policy({"lower": 200, "upper": 40})
    trained("apply")
    program = "import os, sys; from growable.cli.main import main; import growable.training.train_step as s; "
    program += "s.compute_gradients = lambda *_: os.kill(os.getpid(), 9); main(sys.argv[1:])"
    assert [trained.spawn("run", launcher=["-c", program]).wait() for _ in range(2)] == [-9, -9]
    assert "died in its first step" in trained("run", "--steps", 2)["last_rejection"]
    assert trained.get_widths()["lower"] == 48
    assert '"width": 48' in trained.file.read_text()


def test_a_directory_named_tensorboard_is_not_mistaken_for_the_package(tmp_path):
    (tmp_path / "tensorboard").mkdir()
    program = "import sys, pathlib, growable.training.tensorboard as t; sys.path[:] = ['.']; "
    program += (
        "logger = t.TensorBoardLogger(pathlib.Path('events'), lambda: True); logger.log_text(0, 'a'); logger.close()"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0
    assert not (tmp_path / "events").exists()


def test_a_snapshots_attributes_are_strict_json(tmp_path):
    CheckpointStore(tmp_path).write_snapshot(
        SnapshotMetadata("000001"), {"bound": float("inf"), "loss": [float("nan")]}, {}
    )
    assert (
        json.loads((tmp_path / "000001/zarr.json").read_text(), parse_constant=pytest.fail)["attributes"]["bound"]
        == "Infinity"
    )


def test_the_report_leaves_the_last_space_to_the_snapshots(home, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=6_000_000))
    home.write_policy({"a": 8})
    assert home("run", "bard", "--steps", 2)["snapshot"]
    assert not (home.path / "runs/bard/report.html").exists()
