"""A home in a temporary directory, a driver for the commands, and assertions on its states."""

import contextlib
import io
import json
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch

from growable.checkpoint.store import CheckpointStore
from growable.cli.main import main
from growable.runtime.event_log import EventLog
from growable.tasks.snapshots import open_snapshot
from growable.training.growth_planner import start_trial

REPOSITORY = Path(__file__).parents[2]
FIXTURES = REPOSITORY / "tests/fixtures"

ENGLISH_TEXT = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
TEXT, OTHER_TEXT = ENGLISH_TEXT[:90_000] + "\n", ENGLISH_TEXT[100_000:130_000] + "\n"

WALL_CLOCK_FIELDS = {
    "progress.timing.seconds",
    "progress.timing.timesteps_per_second",
    "progress.timing.seconds_per_step",
    "progress.edit_evaluation.pending.seconds",
    "progress.edit_evaluation.pending.seconds_per_step",
    "progress.edit_evaluation.pending.cost_per_second",
    "progress.edit_evaluation.result.seconds",
    "progress.edit_evaluation.result.step_time",
}
# Each stop takes a snapshot, so a resumed run numbers its snapshots differently. Only their presence is compared.
SNAPSHOT_ID_FIELDS = {
    "progress.growth.trial.undo_snapshot",
    "progress.recovery.undo_snapshot",
    "progress.edit_evaluation.pending.entry",
    "progress.edit_evaluation.pending.undo",
    "progress.edit_evaluation.result.entry",
    "progress.edit_evaluation.result.undo",
}


def generate_names(count=3000, seed=0):
    """Return random names, some of them repeated."""
    rng = random.Random(seed)
    syllables = [a + b for a in "bdklmnrst" for b in "aeio"]
    return ["".join(rng.choices(syllables, k=rng.randint(2, 4))) + rng.choice(["", "n", "th"]) for _ in range(count)]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def flatten_fields(value, path):
    """Return the leaves of nested dictionaries by dotted path."""
    if not isinstance(value, dict):
        return {path: value}
    return {leaf: item for key in value for leaf, item in flatten_fields(value[key], f"{path}.{key}").items()}


def assert_same_network(first, second):
    first_tensors, second_tensors = first.get_flat_tensors(), second.get_flat_tensors()
    assert first_tensors.keys() == second_tensors.keys()
    assert [path for path in first_tensors if not torch.equal(first_tensors[path], second_tensors[path])] == []
    assert first.get_metadata() == second.get_metadata()


def assert_same_state(first, second, ignore=()):
    """Compare all that a snapshot stores, except `WALL_CLOCK_FIELDS` and the dotted prefixes in `ignore`."""
    (first_record, first_arrays), (second_record, second_arrays) = first.pack(), second.pack()
    assert first_arrays.keys() == second_arrays.keys()
    assert [
        path
        for path, array in first_arrays.items()
        if (array.shape, array.tobytes()) != (second_arrays[path].shape, second_arrays[path].tobytes())
    ] == []

    def select_fields(record):
        fields = {path.removeprefix("."): value for path, value in flatten_fields(record, "").items()}
        return {
            path: bool(value) if path in SNAPSHOT_ID_FIELDS else value
            for path, value in fields.items()
            if path not in WALL_CLOCK_FIELDS and not path.startswith(tuple(ignore))
        }

    assert select_fields(first_record) == select_fields(second_record)


def fail_growth_trials(monkeypatch):
    """Make the growth planner expect a loss that no change can reach."""

    def start_failing_trial(progress, *arguments):
        start_trial(progress, *arguments)
        progress.growth = replace(progress.growth, trial=replace(progress.growth.trial, expected_loss=0))

    monkeypatch.setattr("growable.training.growth_executor.start_trial", start_failing_trial)


class Home:
    def __init__(self, path):
        self.path = path
        self.processes = []
        (path / "policies").mkdir(parents=True, exist_ok=True)
        self.file = path / "policies/bard.yaml"
        self.checkpoints = path / "checkpoints/bard"
        self.write("text.txt", TEXT)

    def write(self, name, content):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.path / name

    def write_policy(self, layers, to=None, data=None, training=None, **sections):
        if isinstance(layers, dict):
            layers = {name: {"width": x} if isinstance(x, int) else x for name, x in layers.items()}
        sections = {
            "data": {"train": "../text.txt", **(data or {})},
            "layers": layers,
            "training": {"batch": 16, "window": 16, "device": "cpu", **(training or {})},
            **sections,
        }
        return self.write(to or self.file, "".join(f"{k}: {json.dumps(v)}\n" for k, v in sections.items()))

    def run_command(self, *arguments, status=0):
        """Run a command in this process. Return its standard output and error."""
        streams = [io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2)]
        with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
            try:
                code = main([*map(str, arguments), "--home", str(self.path)])
            except SystemExit as error:
                code = error.code
        out, err = (stream.buffer.getvalue().decode() for stream in streams)
        assert code == status, out + err
        return out, err

    def __call__(self, *arguments, status=0):
        return json.loads(self.run_command(*arguments, "--json", status=status)[0])

    def expect_refusal(self, *arguments):
        return self.run_command(*arguments, status=2)[1]

    def spawn(self, *arguments, launcher=("-m", "growable"), **options):
        command = [sys.executable, *launcher, *map(str, arguments), "--home", str(self.path)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        self.processes.append(subprocess.Popen(command, **options))
        return self.processes[-1]

    def start(self, *arguments, **options):
        """Start a trainer process, and return it once it is training."""
        process = self.spawn("run", "bard", "--for", "200s", *arguments, **options)

        def is_training():
            assert process.poll() is None, process.communicate()
            return (status := self("status", "bard"))["running"] and "pid" in status

        wait_until(is_training)
        return process

    def wait_for_steps(self, steps=20):
        target_steps = self("status")["total_steps"] + steps
        wait_until(lambda: self("status")["total_steps"] >= target_steps)

    def get_widths(self):
        return {name: layer["width"] for name, layer in self("status")["layers"].items()}

    def load_snapshot(self, at="latest"):
        return open_snapshot(CheckpointStore(self.checkpoints), at, print, whole=True)

    def load_state(self, at="latest"):
        return self.load_snapshot(at).state

    def read_events(self, kind, name="bard"):
        lines = EventLog(self.path / "runs" / name / "journal.jsonl").read_tail()
        return [line for line in lines if kind in (None, line["event"])]

    def kill_all(self):
        for process in self.processes:
            with process:
                process.terminate() if "torch.distributed.run" in process.args else process.kill()
