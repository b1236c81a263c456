"""Edits, culls and rolls back a real trainer for a long time, and fails if memory, open files or step time grow."""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from growable.checkpoint.store import CheckpointStore
from growable.errors import GrowableError
from growable.formatting import format_table
from growable.paths import Home
from growable.runtime.client import send_request
from growable.runtime.messages import ApplyRequest, CullRequest, RollbackRequest
from growable.runtime.status import read_published_status
from growable.serialization import write_atomically

MAX_HISTORY_BYTES = 12_000_000
SNAPSHOTS = {"every": "5s", "keep": {"last": 10, "hourly": 2, "daily": 1}, "max_size": MAX_HISTORY_BYTES}


def create_random_policy(rng, widths=(8, 40), **sections):
    layers = {name: {"width": rng.randint(*widths)} for name in "abc" if name == "a" or rng.random() < 0.6}
    for name, settings in (("b", {"every": rng.choice([2, 5])}), ("c", {"wiring": "local", "fan_in": 16})):
        if name in layers and rng.random() < 0.5:
            layers[name] |= settings
    snapshots = {"every": "10 steps", "keep": {"last": 3, "hourly": 0, "daily": 0}}
    policy = {"data": {"train": "../manual.txt"}, "layers": layers, "training": {"batch": 16, "window": 16}}
    return json.dumps(policy | {"snapshots": snapshots} | sections) + "\n"


def prepare_run(home, policy):
    run = Home.from_path(home).get_run("bard")
    if not run.policy_path.exists():
        write_atomically(run.home / "manual.txt", "".join(topics.values())[:60_000])
        write_atomically(run.policy_path, policy)
    return run


def start_trainer(run):
    command = [sys.executable, "-m", "growable", "run", run.name, "--for", "2h", "--home", run.home]
    trainer = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while not ((status := read_published_status(run)).pid == trainer.pid and status.layers):
        assert trainer.poll() is None, "the trainer did not start"
        time.sleep(0.02)
    return trainer


def send_random_request(run, rng, policy):
    """An edit, a cull or a rollback, served by the trainer alone. Returns which, or None if it was not done."""
    kind = rng.choice(["apply", "cull", "rollback"])
    if kind == "apply":
        write_atomically(run.policy_path, policy)
    targets = [entry.id for entry in CheckpointStore(run.checkpoint_directory).list_entries()[-3:]] or ["latest"]
    request = {"apply": ApplyRequest(), "cull": CullRequest(0.1), "rollback": RollbackRequest(rng.choice(targets))}[
        kind
    ]
    with contextlib.suppress(GrowableError):  # such as a target that was pruned meanwhile
        return kind if send_request(run, request, lambda: None) else None


def measure_resources(run, trainer):
    """Always on the same design. Step time is in processor time, so that other programs do not count."""
    write_atomically(run.policy_path, create_random_policy(random.Random(0), (48, 48), snapshots=SNAPSHOTS))
    send_request(run, ApplyRequest(), None)
    times = []
    for _ in range(4):
        steps, cpu_seconds = read_published_status(run).total_steps, sum(trainer.cpu_times()[:2])
        while (status := read_published_status(run).total_steps) < steps + 200:
            time.sleep(0.01)
        times.append((sum(trainer.cpu_times()[:2]) - cpu_seconds) / (status - steps))
    history = sum(entry.bytes for entry in CheckpointStore(run.checkpoint_directory).list_entries())
    return trainer.memory_info().rss / 1e6, trainer.num_fds(), min(times[1:]) * 1e3, history / 1e6


def run_soak_test(home, minutes, min_change_count):
    rng, request_counts, rows = random.Random(0), Counter(), []
    run = prepare_run(home, create_random_policy(rng, snapshots=SNAPSHOTS))
    trainer, start_time = start_trainer(run), time.monotonic()
    try:
        while time.monotonic() - start_time < minutes * 60 or request_counts.total() < min_change_count:
            for _ in range(50):
                if kind := send_random_request(run, rng, create_random_policy(rng, (16, 96), snapshots=SNAPSHOTS)):
                    request_counts[kind] += 1
                time.sleep(rng.uniform(0, 1))
            assert trainer.poll() is None, "the trainer died"
            rows.append(((time.monotonic() - start_time) / 60, *measure_resources(run, psutil.Process(trainer.pid))))
    finally:
        trainer.terminate()
    assert trainer.wait() == 0
    for entry in CheckpointStore(run.checkpoint_directory).list_entries():
        CheckpointStore(run.checkpoint_directory).verify_snapshot(entry.id)
    return request_counts, rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--changes", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        request_counts, rows = run_soak_test(Path(directory), args.minutes, args.changes)
    size = max(1, len(rows) // 4)
    quarters = [[statistics.median(x) for x in zip(*rows[i * len(rows) // 4 :][:size])] for i in range(4)]
    header = ["minute", "memory MB", "open files", "step ms", "history MB"]
    print(dict(request_counts), format_table(header, [[f"{x:.2f}" for x in quarter] for quarter in quarters]), sep="\n")
    _, memory, open_files, step, _ = (last / second for second, last in zip(quarters[1], quarters[3]))
    assert memory < 1.1 and open_files < 1.2 and step < 1.25, "memory, open files or step time grew"
    assert max(row[4] for row in rows) * 1e6 < 1.2 * MAX_HISTORY_BYTES, "the history outgrew its cap"
