"""Every command and Python call, for each task, on small and large runs. Each is a process, and its start counts."""

import json
import os
import shutil
import sys
import time
from dataclasses import replace

import duckdb
import psutil

from benchmarks.common import (
    SCRATCH_DIRECTORY,
    create_home,
    declare_layers,
    print_table,
    read_text,
    run_parts,
    time_command,
    time_process,
    write_scratch_file,
)
from growable.checkpoint.store import CheckpointStore, _encode_with_checksum
from growable.paths import Home
from growable.tasks import parse_policy
from growable.tasks.series.task import SeriesTask
from growable.training.task import PreviousData

RETENTION = {"snapshots": {"keep": {"last": 20_000}}}
# A list is a command's words, and a string is Python. They run in this order, and later ones use what earlier ones did.
READ_ONLY_JOBS = [
    ["status"],
    ["log"],
    ["list"],
    ["watch"],
    ["stop"],
    ["verify"],
    ["plan"],
    ["nodes"],
    ["nodes", "--node", 3],
]
READ_ONLY_JOBS += [["diff", 1, "latest"], ["compare", "run", "run@2"], ["report"], ["report", "run", "run@2"]]
READ_ONLY_JOBS += ["status('run')", "log('run')", "list_runs()", "watch('run').__next__()", "compare('run', 'run@2')"]
READ_ONLY_JOBS += ["write_report('run')", "node_history('run', 3)"]
EDIT_JOBS = [["snapshot"], ["apply"], ["pin"], ["cull", "--fraction", 0.02], ["rollback", 2]]
HISTORY_JOBS = [["tag", 2, "a"], ["untag", "a"], ["forget", 2], "tag('run', '1', 'a')", "untag('run', 'a')"]
HISTORY_JOBS += ["forget('run', '1')", ["fork", "run", "twin"], "fork('run', 'other')"]
TRAINER_JOBS = [["run", "--steps", 1], ["export", "run.safetensors"], ["export", "run.onnx"], "load('run')"]
TRIAL_JOBS = [["try", "run", "policies/twin.yaml", "--for", 0.1]]

MODEL_SCRIPT = """
import growable, torch
class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rnn, self.head = torch.nn.LSTM(16, width, 2, batch_first=True), torch.nn.Linear(width, 4)
    def forward(self, x):
        return self.head(self.rnn(x)[0])
width = {}
model, x = Model(width), list(torch.randn(4, 16, 50, 16))
optimizer = torch.optim.AdamW(model.parameters())
model(x[0]).sum().backward(), optimizer.step()
"""
TRACKER_CALL = "Tracker('run', model, optimizer=optimizer, inputs=x)"
RESIZE_JOBS = [f"resize(model, 'rnn', {width}, inputs=x)" for width in ("2 * width", "width // 2")]
RESIZE_JOBS += [
    "cull(model, 'rnn', 0.1, inputs=x)",
    "usefulness(model, 'rnn', inputs=x)",
    "add_inputs(model, 'rnn', 2)",
]
RESIZE_JOBS += ["add_outputs(model, 'head', 1)", "load_state_dict(model, Model(width // 2).state_dict())"]
RESIZE_JOBS += [
    f"LSTM.from_torch(model.rnn).{call}" for call in ("to_torch()", "insert(1, width)", "resize(0, 2 * width)")
]
RESIZE_JOBS += ["LSTM.from_torch(model.rnn).resize(0, width // 2, inputs=x[0])"]


def extend_history(home, snapshots, lines=0):
    """Makes a long history of copies of the latest snapshot, an hour apart, that share its files."""
    store = CheckpointStore(home / "checkpoints/run")
    latest = store.list_entries()[-1]
    record, first = store.read_record(latest.id), store.get_next_number()
    for number in range(first, snapshots + 1):
        entry = replace(latest, id=f"{number:06d}", parent=f"{number - 1:06d}")
        entry.time = time.time() - 3600 * (snapshots - number)
        directory = shutil.copytree(store.directory / latest.id, store.directory / entry.id, copy_function=os.link)
        (directory / "zarr.json").unlink()
        (directory / "zarr.json").write_bytes(_encode_with_checksum(record | {"entry": vars(entry)}))
    store.clean_up()
    journal = home / "runs/run/journal.jsonl"
    line = json.loads(journal.read_text().splitlines()[-1])
    with journal.open("a") as file:
        file.writelines([json.dumps(line) + "\n"] * lines)


def time_jobs(home, jobs, setup="import growable"):
    """Each job's seconds and peak megabytes."""
    results = {}
    for job in jobs:
        if isinstance(job, str):
            script = f"{setup}\ngrowable.{job}" if job else setup
            name, cost = job or "the program without growable", time_process([sys.executable, "-c", script], home)
        else:
            name, cost = " ".join(map(str, job)), time_command(home, *job)
        results[name] = "{:.2f} s, {:.0f} MB".format(*cost)
        print(f"  {name}: {results[name]}", file=sys.stderr, flush=True)
    return results


def print_columns(columns):
    print_table(
        ["", *columns], ([job, *(each[job] for each in columns.values())] for job in next(iter(columns.values())))
    )


def measure_texts(args):
    shakespeare, columns = read_text(args, "tinyshakespeare"), {}
    policy = {"data": {"train": write_scratch_file("plays", shakespeare[:60_000])}, "phrases": False, **RETENTION}
    inference_jobs = [
        ["sample"],
        ["sample", "--search", "astar", "--length", 50],
        ["score", "held.txt"],
        "load('run').sample()",
    ]
    inference_jobs += ["load('run').score(open('held.txt').read())"]
    fine_tuning_jobs = [
        ["run", "held.txt", "--from", "run", "--steps", 1],
        "fine_tune('held.txt', 'run', 0.01, name='tuned')",
    ]
    for name, layers, snapshots, lines in (
        ("2×192", declare_layers(192, 192), 0, 0),
        ("10,000 snapshots, 1M journal lines", declare_layers(192, 192), 10_000, 1_000_000),
        ("10,000 nodes, 100 snapshots", declare_layers(5000, 5000, wiring="local", fan_in=32), 100, 0),
    ):
        home = create_home("run", layers=layers, training={"batch": 16, "window": 32}, **policy)
        (home / "held.txt").write_text(shakespeare[-10_000:])
        time_command(home, "run", "--steps", 4)
        extend_history(home, snapshots, lines)
        columns[name] = time_jobs(
            home,
            [
                *READ_ONLY_JOBS,
                *TRAINER_JOBS,
                *inference_jobs,
                *EDIT_JOBS,
                *HISTORY_JOBS,
                *TRIAL_JOBS,
                *fine_tuning_jobs,
            ],
        )
        shutil.rmtree(home)
    print_columns(columns)


def measure_tables(args):
    """Made-up hourly loads with one input, for 20,000 hours at each site."""
    inference_jobs, columns = [["forecast", "-o", "next.csv"], ["score", "load.csv", "--last", 100]], {}
    inference_jobs += ["load('run').forecast()", "load('run').score(last=100)"]
    inference_jobs += ["load('run').forecast(__import__('pandas').read_csv('load.csv', parse_dates=['date']))"]
    for rows in (100_000, 10_000_000):
        data = {"train": "../load.csv", "group": "site", "predict": "load", "inputs": "heat"}
        home, sites = create_home("run", data=data, layers=declare_layers(64), **RETENTION), rows // 20_000
        hour, site = f"(range // {sites})", f"(range % {sites})"
        duckdb.sql(
            f"COPY (SELECT TIMESTAMP '2020-01-01' + to_hours({hour}) AS date, 's' || {site} AS site, "
            f"round(random(), 3) AS heat, round(100 + {site} * sin({hour} * pi() / 12) + 9 * random(), 2) AS load "
            f"FROM range({rows})) TO '{home / 'load.csv'}'"
        )
        jobs = [
            ["run", "--steps", 100],
            *READ_ONLY_JOBS,
            *TRAINER_JOBS,
            *inference_jobs,
            *EDIT_JOBS,
            *HISTORY_JOBS,
            *TRIAL_JOBS,
        ]
        columns[f"{rows:,} rows"] = time_jobs(home, jobs)
        shutil.rmtree(home)
    print_columns(columns)


def time_load(home, previous):
    """Returns the dataset, extending `previous` if given, with the CPU seconds and megabytes read to load it."""
    run = Home(home).get_run("run")
    document = parse_policy(run.policy_path.read_text(), run.policy_path)
    seconds, byte_count = time.process_time(), psutil.Process().io_counters().read_chars
    previous_data = None
    if previous:
        assert all(cursor.is_intact() for cursor in previous.cursors)
        previous_data = PreviousData(previous.task, document.policy, extendable=previous, is_growing=True)
    dataset = SeriesTask.load_dataset(document, run, run.directory / "cache", previous_data)
    return dataset, time.process_time() - seconds, (psutil.Process().io_counters().read_chars - byte_count) / 1e6


def measure_appends(args):
    """Loading a table of ten million rows, and then each of three appended rows."""
    results, row_count = [], 10_000_000
    for site_count in (1, 500):
        data = {"train": "../load.csv", "time": "date", "group": "site", "predict": "load", "inputs": "heat"}
        home = create_home("run", data=data, layers=declare_layers(64))
        query = (
            f"SELECT TIMESTAMP '2000-01-01' + to_minutes(range // {site_count}) AS date, "
            f"'s' || range % {site_count} AS site, round(random(), 3) AS heat, round(100 + 9 * random(), 2) AS load"
        )
        duckdb.sql(f"COPY ({query} FROM range({row_count})) TO '{home / 'load.csv'}'")
        dataset, *cost = time_load(home, None)
        results.append([site_count, "full read", *cost])
        for row in duckdb.sql(f"{query} FROM range({row_count}, {row_count + 3})").fetchall():
            with (home / "load.csv").open("a") as file:
                file.write(",".join(map(str, row)) + "\n")
            dataset, *cost = time_load(home, dataset)
            results.append([site_count, "one row appended", *cost])
        assert dataset.loaded.grid.row_count == row_count + 3
        shutil.rmtree(home)
    print_table(["series", "load", "CPU seconds", "MB read"], results)


def measure_models(args):
    """A user's two-layer nn.LSTM with a head, and a Tracker's run of it."""
    columns = {}
    for width, snapshots in ((64, 0), (512, 100)):
        home, setup = create_home("run", layers={"rnn": {"width": width}}, **RETENTION), MODEL_SCRIPT.format(width)
        results = time_jobs(home, ["", *RESIZE_JOBS, f"{TRACKER_CALL}.close()"], setup)
        extend_history(home, snapshots)
        results |= time_jobs(home, [f"{TRACKER_CALL}.rollback('1')"], setup)
        columns[f"2×{width}"] = results | time_jobs(home, [*READ_ONLY_JOBS, *EDIT_JOBS, *HISTORY_JOBS])
        shutil.rmtree(home)
    print_columns(columns)


def measure_corpus(args):
    piece, rows = read_text(args, "python").encode(), []
    for copies in (1, 10**9 // len(piece) + 1):
        with (SCRATCH_DIRECTORY / "corpus").open("wb") as file:
            file.writelines([piece] * copies)
        home = create_home("run", data={"train": str(SCRATCH_DIRECTORY / "corpus")}, layers=declare_layers(192, 192))
        rows.append(
            [
                len(piece) * copies // 10**6,
                *time_command(home, "run", "--steps", 20),
                *time_command(home, "run", "--steps", 1),
            ]
        )
    print_table(["corpus MB", "first start, s", "peak MB", "resume, step and stop, s", "peak MB"], rows)


if __name__ == "__main__":
    run_parts(__doc__, measure_texts, measure_tables, measure_appends, measure_models, measure_corpus)
