"""This checkout beside an earlier commit: the CPU time of the same jobs, as real processes with the same libraries.

Both versions of a job run at the same time, on one thread each, so that a drift in the machine's speed affects both.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import SCRATCH_DIRECTORY, parse_arguments, print_table, read_text

REPOSITORY = Path(__file__).parents[1]
RESIZE_SCRIPT = """
import growable, torch
torch.manual_seed(0)
model = torch.nn.ModuleDict({"rnn": torch.nn.LSTM(16, 64, 2), "head": torch.nn.Linear(64, 4)})
inputs = list(torch.randn(4, 50, 16, 16))
for width in (128, 32):
    growable.resize(model, "rnn", width, inputs=inputs, forward=lambda x: model.head(model.rnn(x)[0]))
"""
# In this order: later jobs use the runs that earlier ones create.
JOBS = {
    "text: a new run of 100 steps": "run book.txt --steps 100",
    "text: status": "status book",
    "text: log": "log book",
    "text: sample": "sample book",
    "text: cull": "cull book --fraction 0.1",
    "text: rollback": "rollback book 2",
    "text: report": "report book",
    "table of 300,000 rows: a new run of 20 steps": "run load.csv --predict load --group site --steps 20",
    "table: forecast": "forecast load",
    "nn.LSTM: widen and shrink": None,
}


def export_commit(commit: str) -> Path:
    directory = SCRATCH_DIRECTORY / commit
    directory.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "growable"], cwd=REPOSITORY)
    subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
    return directory


def write_inputs(directory: Path, text: str) -> None:
    directory.mkdir()
    (directory / "book.txt").write_text(text, encoding="utf-8")
    hours, sites = np.divmod(np.arange(300_000), 15)
    load = 100 + 10 * np.sin(hours * np.pi / 12) + np.random.default_rng(0).normal(size=len(hours))
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(hours, "h")
    pd.DataFrame({"date": dates, "site": sites, "load": load.round(2)}).to_csv(directory / "load.csv", index=False)


def time_jobs(sources: list[Path], inputs: Path) -> list[list[float]]:
    """Return the CPU seconds of each of `JOBS` with the package in each of `sources`, in fresh copies of `inputs`."""
    homes = [shutil.copytree(inputs, SCRATCH_DIRECTORY / f"home-{index}") for index in range(len(sources))]
    durations = []
    for job in JOBS.values():
        command = [sys.executable, *(["-m", "growable", *job.split()] if job else ["-c", RESIZE_SCRIPT])]
        processes = [
            subprocess.Popen(
                command,
                cwd=home,
                env=os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"},
                stdout=subprocess.DEVNULL,
            )
            for source, home in zip(sources, homes)
        ]
        durations.append([wait_for_cpu_seconds(process) for process in processes])
    for home in homes:
        shutil.rmtree(home)
    return durations


def wait_for_cpu_seconds(process: subprocess.Popen) -> float:
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, process.args
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    args = parse_arguments(__doc__, commit="2f90784", rounds=3)
    sources = {args.commit: export_commit(args.commit), "this checkout": REPOSITORY}
    for source in sources.values():
        subprocess.run([sys.executable, "-m", "compileall", "-q", source / "growable"], check=True)
    write_inputs(inputs := SCRATCH_DIRECTORY / "inputs", read_text(args, "war_and_peace"))
    rounds = [time_jobs(list(sources.values()), inputs) for _ in range(args.rounds)]
    earlier, current = np.median(rounds, axis=0).T.tolist()
    rows = [[job, before, after, after / before] for job, before, after in zip(JOBS, earlier, current)]
    print_table(["median CPU seconds", *sources, "ratio"], rows)
