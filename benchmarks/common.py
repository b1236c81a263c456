"""What the benchmarks share: the texts, the baseline, and a run that lives in this process."""

import argparse
import copy
import json
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

from growable.cli.process import configure_process
lazy from growable import tasks
lazy from growable.formatting import format_table
lazy from growable.paths import Home
lazy from growable.runtime.controller import RunController
lazy from growable.tasks.text.task import get_character_model
lazy from growable.training.backend import TrainerBackend
lazy from growable.training.step_runner import StepRunner, is_evaluation_due, run_evaluation
lazy from growable.training.transitions import create_training_state

configure_process()  # before the lazy imports load torch

_SCRATCH_DIRECTORY = tempfile.TemporaryDirectory(prefix="growable-benchmark-")
SCRATCH_DIRECTORY = Path(_SCRATCH_DIRECTORY.name)


def parse_arguments(description: str | None, parts: Iterable[str] = (), **options: Any) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("data"), help="see docs/benchmarks.md")
    if parts := list(parts):
        parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name, default in options.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_args()


def read_text(args: argparse.Namespace, name: str) -> str:
    """One of the texts in the data directory, or "python" for the source of the standard library."""
    if name == "python":
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return "".join(path.read_text(encoding="utf-8") for path in sources)
    return (args.data / f"{name}.txt").read_text(encoding="utf-8")


def write_scratch_file(name: str, content: str) -> str:
    (SCRATCH_DIRECTORY / name).write_text(content, encoding="utf-8")
    return str(SCRATCH_DIRECTORY / name)


def split_text(args: argparse.Namespace, name: str) -> dict[str, str]:
    """A policy's `data`: the first 90% to train on, and the rest to validate on."""
    full_text = read_text(args, name)
    split_index = len(full_text) * 9 // 10
    return {
        "train": write_scratch_file(f"{name}.train", full_text[:split_index]),
        "validation": write_scratch_file(f"{name}.rest", full_text[split_index:]),
    }


def declare_layers(*widths: int, **settings: Any) -> dict[str, dict[str, Any]]:
    return {f"l{i}": {"width": width, **settings} for i, width in enumerate(widths)}


def run_baseline(args: argparse.Namespace, files: dict[str, str], *options: object) -> dict[str, float]:
    script = Path(__file__).with_name("baseline.py")
    command = [sys.executable, script, files["train"], files["validation"], *map(str, options)]
    return json.loads(subprocess.check_output(command))


def run_command(home: Path, *arguments: object) -> Any:
    command = [sys.executable, "-m", "growable", *map(str, arguments), "--home", home, "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def time_command(home: Path, *arguments: object) -> tuple[float, float]:
    return time_process([sys.executable, "-m", "growable", *map(str, arguments)], home)


def time_process(command: list[str], directory: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of a process that starts in `directory`."""
    start_time, memory = time.perf_counter(), 0
    child = psutil.Popen(command, stdout=subprocess.DEVNULL, cwd=directory)
    while child.poll() is None:
        memory = max(memory, child.memory_info().rss)
        time.sleep(0.01)
    assert child.returncode == 0, command
    return time.perf_counter() - start_time, memory / 1e6


def measure_interleaved(contenders: dict[Any, Callable[[], float]], rounds: int = 3) -> dict[Any, float]:
    """Return each contender's median. Measurements are interleaved, since a shared machine's speed drifts."""
    results = [[measure() for measure in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*results))))


def create_home(name: str, **policy: Any) -> Path:
    """A home with one policy, for the real program."""
    home = Path(tempfile.mkdtemp(dir=SCRATCH_DIRECTORY))
    (home / "policies").mkdir()
    (home / "policies" / f"{name}.yaml").write_text(json.dumps(policy) + "\n")
    return home


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    print(
        format_table(header, ([f"{x:.4f}" if isinstance(x, float) else x for x in row] for row in rows)),
        "\n",
        flush=True,
    )


def run_parts(description: str | None, *parts: Callable[[argparse.Namespace], None], **options: Any) -> None:
    """Run the `parts` that `--only` selects. A part's name is its function's, without the prefix `measure_`."""
    parts_by_name = {part.__name__.removeprefix("measure_"): part for part in parts}
    args = parse_arguments(description, parts_by_name, **options)
    for name, part in parts_by_name.items():
        if name in args.only:
            part(args)


def open_run(home: Path, name: str = "run") -> tuple[RunController, TrainerBackend]:
    """A home's run, owned by this process."""
    run = Home(home).get_run(name)
    return RunController(run, backend := TrainerBackend(run, tasks), lambda message: None), backend


class InProcessRun:
    """The trainer's steps, evaluations and edits, without its files, and without phrases unless they are asked for."""

    def __init__(self, **policy: Any) -> None:
        policy = {key: value for key, value in {"phrases": False, **policy}.items() if value is not None}
        self.settings, self.backend, self.step_runner = (
            policy,
            TrainerBackend(Home(SCRATCH_DIRECTORY).get_run("lab"), tasks),
            StepRunner(),
        )
        self.document = self.backend.parse_policy(json.dumps(policy))
        self.state = create_training_state(self.document, self.backend.load_dataset(self.document, None))

    def fork(self, **policy: Any) -> InProcessRun:
        """A copy under a changed policy."""
        other = copy.copy(self)
        other.settings, other.step_runner = self.settings | policy, StepRunner()
        other.document = self.backend.parse_policy(json.dumps(other.settings))
        other.state = self.backend.prepare_policy_change_from(self.state.copy(), self.document, other.document).state
        return other

    def train(
        self,
        seconds: float = float("inf"),
        steps: int | None = None,
        with_evaluation: bool = False,
        on_evaluation: Any = None,
    ) -> InProcessRun:
        """Train until a limit or early stopping. `on_evaluation` receives the state and its validation loss."""
        start_time, first = time.perf_counter(), self.state.network.step
        while time.perf_counter() - start_time < seconds and self.state.network.step - first != steps:
            if with_evaluation and self.state.progress.is_converged:
                break
            self.step_runner.run_step(self.state, self.document.policy)
            if with_evaluation and is_evaluation_due(self.state):
                run_evaluation(self.state)
                if change := self.state.model_selection.on_evaluation(self.state, self.document.policy):
                    self.state = change.state
                if on_evaluation:
                    on_evaluation(self.state, self.state.evaluated_loss)
        self.step_runner.sync_metrics(self.state)
        return self

    def warm_up(self) -> InProcessRun:
        """Run the first steps, which have one-off costs."""
        self.train(steps=1)
        self.state.network.update_counts = dict.fromkeys(self.state.network.update_counts, 64)
        return self.train(steps=1)

    def measure_speed(self, seconds: float) -> float:
        """Characters a second."""
        start_time, before = time.perf_counter(), self.state.progress.counters.timestep_count
        self.train(seconds)
        return (self.state.progress.counters.timestep_count - before) / (time.perf_counter() - start_time)

    @property
    def model(self) -> Any:
        return get_character_model(self.state)

    @property
    def loss(self) -> float:
        return self.state.compute_validation_loss()
