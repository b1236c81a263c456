"""Forecasts beside other forecasters', and a continued run against retraining.

Every contender is a real process with the machine to itself, and its seconds include its start.
"""

import json
import resource
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from benchmarks.common import create_home, print_table, run_command, run_parts, write_scratch_file

PEERS_ENVIRONMENT = Path(__file__).parents[1] / ".venv/peers"  # created by `./dev bench forecasting`


def read_beijing(args):
    frame = pd.read_csv(args.data / "beijing_pm25.csv")
    return frame.assign(date=pd.to_datetime(frame[["year", "month", "day", "hour"]]))


def iterate_tables(args):
    """Each with its horizon, validation rows, test rows and season."""
    ett = pd.read_csv(args.data / "ETTh1.csv", index_col="date")[:14_400]
    yield "ETTh1", ((ett - ett[:8640].mean()) / ett[:8640].std(ddof=0)).reset_index(), (96, 2880, 2880, 24)
    yield "Beijing", read_beijing(args)[["date", "pm2.5"]], (24, 4380, 8760, 24)
    yield (
        "airline",
        pd.read_csv(args.data / "airline.csv").rename(columns={"Month": "date"}),
        (12, 18, 24, 12),
    )


def save_frame(name, frame):
    return write_scratch_file(name, frame.to_csv(index=False))


def measure_cpu_time(function):
    """Its result, and the processor seconds of the processes that it ran."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return function(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def find_peer_interpreters():
    """Peer name -> the Python that runs it."""
    interpreters = {"ridge": sys.executable}
    if (PEERS_ENVIRONMENT / "installed").exists():
        return interpreters | dict.fromkeys(("LSTM", "NHITS"), PEERS_ENVIRONMENT / "bin/python")
    print("Skipping neuralforecast's LSTM and NHITS: run `./dev bench forecasting` with python3.14 on the PATH.\n")
    return interpreters


def measure_peers(args):
    interpreters = find_peer_interpreters()
    for name, frame, sizes in iterate_tables(args):
        (horizon, validation, test, _), table_path, rows = sizes, save_frame("whole.csv", frame), []
        data = {"train": save_frame("train.csv", frame[: -validation - test]), "horizon": horizon}
        data["validation"] = save_frame("validation.csv", frame[-validation - test : -test])
        for title, limit, seeds in (("before training", ["--steps", 0], 1), ("20 s", ["--for", 20], args.seeds)):
            for seed in range(seeds):
                home = create_home("run", data=data, layers={"lower": {"width": 64}}, training={"seed": seed})
                seconds = measure_cpu_time(lambda: run_command(home, "run", *limit))[1]  # noqa: B023
                results, more = measure_cpu_time(lambda: run_command(home, "score", table_path, "--last", test))  # noqa: B023
                rows.append(
                    [
                        f"growable, {title}, seed {seed}",
                        results["mse"],
                        results["mae"],
                        results["coverage"],
                        seconds + more,
                    ]
                )
        rows += [[baseline_name, x["mse"], x["mae"], "", ""] for baseline_name, x in results["baselines"].items()]
        for peer, python in interpreters.items():
            command = [python, "-m", "benchmarks.peers", peer, table_path, *map(str, sizes)]
            output, seconds = measure_cpu_time(
                lambda command=command: subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            )
            rows.append([peer, *json.loads(output.splitlines()[-1]).values(), "", seconds])
        print_table([name, "mse", "mae", "coverage", "processor seconds"], rows)


class DetachedRun:
    """A detached run, and the processor time that it has used."""

    def __init__(self, data):
        self.home, self.data = create_home("run", **self._create_policy(data)), data
        self.process = psutil.Process(run_command(self.home, "run", "--detach")["pid"])

    def _create_policy(self, data):
        return {"data": data, "layers": {"lower": {"width": 64}}}

    def edit(self, **more):
        (self.home / "policies/run.yaml").write_text(json.dumps(self._create_policy(self.data | more)) + "\n")
        run_command(self.home, "apply")

    def wait_until_converged(self, appended_count=0):
        """Once it waits for more than the `arrived` new rows."""
        while not (
            (status := run_command(self.home, "status"))["waiting"] and status["live"].get("count", 0) >= appended_count
        ):
            time.sleep(1)
        run_command(self.home, "snapshot")
        return sum(self.process.cpu_times()[:2])


def measure_monthly(args):
    """Each month of 2014 is forecast by a run that has had all before it. The wind joins the table in July."""
    frame, rows = read_beijing(args)[["date", "pm2.5", "DEWP", "TEMP", "cbwd"]], []
    starts = frame["date"].searchsorted(pd.date_range("2013-12", periods=14, freq="MS"))
    data = {
        "train": save_frame("growing.csv", frame[: starts[0]].drop(columns="cbwd")),
        "predict": "pm2.5",
        "horizon": 24,
    }
    continued = DetachedRun(data := data | {"inputs": ["DEWP", "TEMP"]})
    elapsed_seconds = continued.wait_until_converged()
    for month, (start, stop) in enumerate(pairwise(starts[1:]), 1):
        save_frame("growing.csv", frame[:start] if month >= 7 else frame[:start].drop(columns="cbwd"))
        if month == 7:
            continued.edit(**(data := data | {"inputs": ["DEWP", "TEMP", "cbwd"]}))
        before, elapsed_seconds = elapsed_seconds, continued.wait_until_converged(start - starts[0])
        continued.process.suspend()  # waiting costs a little, and a month's wait is not simulated
        fresh, row = DetachedRun(data), [month]
        for trainer, seconds in ((continued, elapsed_seconds - before), (fresh, fresh.wait_until_converged())):
            results = run_command(trainer.home, "score", save_frame("later.csv", frame[:stop]), "--last", stop - start)
            row += [results["mae"], results["mse"], seconds]
        run_command(fresh.home, "stop")
        continued.process.resume()
        rows.append(row)
    run_command(continued.home, "stop")
    header = ["month", *(f"{who} {what}" for who in ("continued", "retrained") for what in ("mae", "mse", "seconds"))]
    print_table(header, [*rows, ["mean", *np.mean(rows, 0)[1:]]])


if __name__ == "__main__":
    run_parts(__doc__, measure_peers, measure_monthly, seeds=3)
