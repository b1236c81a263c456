"""`growable demo`: a run in a temporary home, with each command shown as it is executed."""

import itertools
import math
import os
import random
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Annotated, Any, TextIO
lazy from pydoc_data.topics import topics

import typer

from growable.cli.commands.edit import apply_policy
from growable.cli.commands.history import roll_back, take_snapshot
from growable.cli.commands.predict import sample_text, write_forecast
from growable.cli.commands.train import show_status, start_training, stop_training
from growable.cli.options import declare_duration_option
from growable.cli.output import CommandOutput, print_output
from growable.errors import GrowableError
from growable.formatting import format_loss
from growable.paths import Home
from growable.runtime.status import RunStatus
from growable.serialization import write_atomically
from growable.tasks.status import read_status
lazy from growable.policy.writer import replace_sections
lazy from growable.tasks.output_guard import check_output_path
lazy from growable.tasks.text.schema import create_text_policy

TABLE_ROW_COUNT = 24 * 120  # hourly
APPENDED_ROW_COUNT = 24 * 14


class DemoSession:
    """The demo's run, under a name that no existing file has, and the stream for its narration."""

    def __init__(self, home: str | None, stream: TextIO, data_suffix: str) -> None:
        run_home = Home.from_path(home or tempfile.mkdtemp(prefix="growable-demo-"))
        for index in itertools.count():
            self.run = run = run_home.get_run(f"demo{index or ''}")
            data_path = run_home.path / f"{run.name}{data_suffix}"
            if not any(map(os.path.lexists, (data_path, run.policy_path, run.checkpoint_directory, run.directory))):
                break
        self.data_path = check_output_path(data_path, run_home.path)
        self.name = run.name
        self.home = str(run_home.path)
        self.stream = stream

    def print_message(self, text: str) -> None:
        print_output(text, self.stream)

    def echo_command(self, command: str, *arguments: str) -> None:
        self.print_message(f"$ {shlex.join(['growable', command, self.name, *arguments])}")

    def write_policy(self, **sections: Any) -> None:
        policy_path = self.run.policy_path
        write_atomically(
            policy_path, replace_sections(policy_path.read_text(encoding="utf-8"), policy_path, **sections)
        )

    def apply_edit(self, **sections: Any) -> None:
        self.write_policy(**sections)
        self.echo_command("apply")
        self.print_message(apply_policy(self.name, self.home).text)

    @contextmanager
    def run_trainer(self, seconds: float) -> Generator[None]:
        try:
            self.echo_command("run", "--detach")
            start_training(self.name, seconds + 300, detach=True, home=self.home)
            yield
        finally:
            stop_training(self.name, self.home)

    def poll_status(self, echo: bool = True) -> RunStatus:
        status = read_status(self.run)
        if not status.running:
            raise GrowableError(f"The trainer stopped. See {self.run.directory / 'trainer.log'}.")
        if echo:
            self.print_message(
                f"  step {status.step:,}  validation loss {format_loss(status.validation_loss)}  {status.design}"
            )
        return status

    def create_summary(self, summary: str, **fields: Any) -> CommandOutput:
        report_path = self.run.directory / "report.html"
        summary = f"\nOne run, never restarted: {summary}.\nIts report: {report_path.as_uri()}"
        summary += f"\nTo resume it: {self.run.format_command('run')}"
        return CommandOutput({"home": self.home, "name": self.name, **fields, "report": str(report_path)}, summary)


def run_demo(
    seconds: Annotated[float, declare_duration_option("Total training time, in seconds or with a unit.")] = 36.0,
    series: Annotated[bool, typer.Option("--series", description="Forecast a synthetic table instead.")] = False,
    home: str | None = None,
    as_json: bool = False,
) -> CommandOutput:
    """Train, grow and roll back a network in about a minute, on the English text that ships with Python."""
    session = DemoSession(home, sys.stderr if as_json else sys.stdout, ".csv" if series else ".txt")
    return (_run_series_demo if series else _run_text_demo)(session, seconds)


def _run_text_demo(session: DemoSession, seconds: float) -> CommandOutput:
    name = session.name
    home = session.home
    losses = {}

    def train_stage(stage: str, time_fraction: float) -> None:
        for _ in range(3):
            time.sleep(seconds * time_fraction / 3)
            session.poll_status()
        session.echo_command("snapshot", "--tag", stage)
        session.print_message(take_snapshot(name, stage, home).text)
        losses[stage] = session.poll_status(echo=False).validation_loss
        session.echo_command("sample", "--prime", "The function ", "--length", "240", "--temperature", "0.6")
        text = sample_text(name, "The function ", 240, temperature=0.6, home=home, as_json=True).text
        session.print_message("  │ " + text.replace("\n", "\n  │ "))

    # Many topics repeat others' paragraphs, which would only reward overfitting.
    paragraphs = dict.fromkeys(re.split(r"\n\n+", "\n\n".join(topics.values())))
    write_atomically(session.data_path, "\n\n".join(paragraphs))
    write_atomically(session.run.policy_path, create_text_policy(f"../{session.data_path.name}", False, False, "utf-8"))
    # On so short a text, n-gram embeddings would hide the effect of growth.
    session.write_policy(layers={"lower": {"width": 24}}, phrases=False)
    session.print_message(f"1. A tiny network starts to learn Python's manual, in {home}")
    with session.run_trainer(seconds):
        train_stage("small", 0.2)
        session.print_message("\n2. While it trains, its policy is edited: a wider layer, and a second one.")
        session.apply_edit(layers={"lower": {"width": 160}, "upper": {"width": 128}})
        train_stage("grown", 0.8)
        session.print_message("\n3. Any snapshot can be restored, and so can the one that it replaced.")
        for tag in ("small", "grown"):
            session.echo_command("rollback", tag)
            session.print_message(roll_back([name, tag], home).text)
    summary = f"validation loss {losses['small']:.3f} when small, {losses['grown']:.3f} grown"
    return session.create_summary(summary, validation_loss=losses)


def _run_series_demo(session: DemoSession, seconds: float) -> CommandOutput:
    table_path = session.data_path
    rows = _generate_load_rows(TABLE_ROW_COUNT)
    data = {"train": f"../{table_path.name}", "mode": "series", "predict": "load", "horizon": 12}

    def wait_for_convergence(new_row_count: int = 0) -> float | None:
        """Wait for `new_row_count` rows and for early stopping or a timeout; return the validation loss."""
        while session.poll_status(echo=False).live.get("count", 0) < new_row_count:
            time.sleep(0.1)
        deadline = time.monotonic() + seconds / 3
        while not session.poll_status(echo=False).waiting and time.monotonic() < deadline:
            time.sleep(0.1)
        take_snapshot(session.name, None, session.home)
        return session.poll_status().validation_loss

    write_atomically(table_path, "".join(rows[:-APPENDED_ROW_COUNT]))
    write_atomically(session.run.policy_path, "layers: {lower: {width: 16}}\n")
    session.write_policy(data=data)
    session.print_message(f"1. A small network learns a building's synthetic hourly load, in {session.home}")
    with session.run_trainer(seconds):
        wait_for_convergence()
        session.print_message("\n2. Two weeks of rows are appended. They are forecast first, and then learned.")
        with table_path.open("a") as file:
            file.writelines(rows[-APPENDED_ROW_COUNT:])
        losses = {"small": wait_for_convergence(APPENDED_ROW_COUNT)}
        session.echo_command("status")
        session.print_message(show_status(session.name, session.home).text)
        session.print_message("\n3. The policy names one more column, and a wider layer. No forecast changes.")
        session.apply_edit(data=data | {"inputs": ["outside"]}, layers={"lower": {"width": 48}})
        losses["grown"] = wait_for_convergence()
        session.echo_command("forecast")
        session.print_message(write_forecast([session.name], home=session.home).text)
    summary = f"validation loss {losses['small']:.3f} from the load alone, {losses['grown']:.3f} with the weather"
    return session.create_summary(summary, validation_loss=losses)


def _generate_load_rows(row_count: int) -> list[str]:
    """Return the lines of a CSV table. The load depends on working hours and on the temperature 12 hours earlier."""
    generator = random.Random(0)
    temperatures = [0.0] * 12
    lines = ["date,outside,load\n"]
    for hour in range(row_count):
        timestamp = datetime(2025, 1, 1) + timedelta(hours=hour)
        temperatures.append(0.9 * temperatures[-1] + generator.gauss(0, 1))
        occupancy = max(0.0, math.sin((timestamp.hour - 6) * math.pi / 14)) * (timestamp.weekday() < 5)
        load = 80 + 40 * occupancy - 3 * temperatures[-13] + generator.gauss(0, 1)
        lines.append(f"{timestamp},{10 + temperatures[-1]:.1f},{load:.1f}\n")
    return lines
