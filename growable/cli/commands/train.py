"""Commands that start, stop and follow training."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any

import typer

from growable import limits
from growable.cli.options import NameArgument, declare_duration_option, declare_number_option
from growable.cli.output import CommandOutput
from growable.errors import GrowableError, Refused
from growable.formatting import format_count, format_duration, format_loss
from growable.paths import Home, RunPaths, get_display_path
from growable.runtime.locks import acquire_owner_lock, acquire_trainer_lock, create_already_running_error, is_running
from growable.runtime.status import RunStatus, read_published_status
from growable.tasks.status import encode_run_status, format_fine_tuning, get_status_spec, read_status
lazy from growable.cli.commands.runs import show_runs
lazy from growable.cli.display import ProgressDisplay
lazy from growable.cli.launcher import run_trainer, run_worker_rank
lazy from growable.cli.targets import (
    GENERATED_POLICY_VARIABLE,
    NewRunOptions,
    ResolvedTarget,
    SourceSnapshot,
    resolve_target,
)
lazy from growable.experiments.runs import follow_run
lazy from growable.runtime.client import send_request
lazy from growable.runtime.messages import StopRequest, StopResult

POLL_SECONDS = 0.02  # while waiting for a trainer to start or stop


def _declare_table_option(flag: str, metavar: str, description: str) -> Any:
    return typer.Option(flag, metavar=metavar, description=f"For a new table: {description}.")


def start_training(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[TARGET]", description="A run's name, a policy, or a text or table to write a policy for."
        ),
    ] = None,
    seconds: Annotated[float | None, declare_duration_option("Stop after this long, such as 90s or 2h.")] = None,
    steps: Annotated[int | None, declare_number_option("--steps", "Stop after this many more steps.", 0)] = None,
    detach: Annotated[bool, typer.Option("--detach", description="Train in the background.")] = False,
    lines: Annotated[
        bool, typer.Option("--lines", description="For a new policy: the text has one item a line.")
    ] = False,
    column: Annotated[str | None, _declare_table_option("--column", "NAME", "learn this column as text")] = None,
    separator: Annotated[
        str | None,
        typer.Option(metavar="MARK", description="For a new policy: the line between items, or `blank`, or `file`."),
    ] = None,
    auto: Annotated[
        bool, typer.Option("--auto", description="For a new policy: choose the architecture automatically.")
    ] = False,
    encoding: Annotated[
        str | None, typer.Option(description="For a new policy: the file's encoding, if not utf-8.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="NAME[@SNAPSHOT]", description="For a new run: start from those weights."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(description="For a new policy: the run's name, if not the file's.")
    ] = None,
    predict: Annotated[
        list[str] | None, _declare_table_option("--predict", "COLUMN…", "the columns to forecast")
    ] = None,
    horizon: Annotated[
        int | None,
        declare_number_option("--horizon", "For a new table: the forecast horizon, in steps.", 1, limits.MAX_HORIZON),
    ] = None,
    time_columns: Annotated[
        list[str] | None, _declare_table_option("--time", "COLUMN…", "the time columns, if they are not detected")
    ] = None,
    time_format: Annotated[
        str | None, _declare_table_option("--time-format", "FORMAT", "the time format, such as %d/%m/%Y")
    ] = None,
    group: Annotated[
        str | None, _declare_table_option("--group", "COLUMN", "the column that identifies each series")
    ] = None,
    home: str | None = None,
    as_json: bool = False,
) -> CommandOutput:
    """Start or resume training."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1 and os.environ.get("RANK") != "0":
        run_worker_rank()
        return CommandOutput()
    if detach and world_size > 1:
        raise Refused("--detach does not work under torchrun. Put torchrun itself in the background.")
    display = ProgressDisplay(sys.stderr if as_json else sys.stdout)
    data_settings = {
        "mode": "lines" if lines else None,
        "encoding": encoding,
        "predict": predict,
        "horizon": horizon,
        "time": time_columns,
        "time_format": time_format,
        "group": group,
        "column": column,
        "separator": separator,
    }
    run_home = Home.from_path(home)
    source_snapshot = SourceSnapshot.from_reference(run_home, source) if source else None
    options = NewRunOptions(auto, {key: value for key, value in data_settings.items() if value}, name, source_snapshot)
    with resolve_target(run_home, target, options, display.print_message) as resolved:
        if detach:
            return _start_detached(resolved, seconds, steps, source_snapshot.name if source_snapshot else None)
        run = resolved.run
        with acquire_trainer_lock(run), acquire_owner_lock(run, wait=True):
            run_trainer(run, display, seconds, steps, world_size=world_size, source=source_snapshot)
    status = read_status(run)
    text = f"Fine-tuned {format_fine_tuning(status)}.\n" if status.origin else ""
    text += (
        f"Stopped at step {status.step:,}: validation loss {format_loss(status.validation_loss)}, "
        f"snapshot {status.snapshot}. `{run.format_command('run')}` resumes it."
    )
    return CommandOutput(encode_run_status(run, status), text)


def _start_detached(
    target: ResolvedTarget, seconds: float | None, steps: int | None, source: str | None
) -> CommandOutput:
    """Start a trainer in a new session, and wait until it has built its network or exited."""
    run = target.run
    if is_running(run):
        raise create_already_running_error(run)
    command = [sys.executable, "-m", "growable", "run", f"--home={run.home}", str(run.policy_path)]
    if seconds:
        command.append(f"--for={seconds:f}")
    if steps is not None:
        command.append(f"--steps={steps}")
    if source:
        command.append(f"--from={source}")
    environment = dict(os.environ)
    if target.generated_policy:
        environment[GENERATED_POLICY_VARIABLE] = "1"
    run.directory.mkdir(parents=True, exist_ok=True)
    log_path = run.directory / "trainer.log"
    with log_path.open("wb") as file:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    while child.poll() is None:
        status = read_published_status(run)
        if status.pid == child.pid and status.layers:
            break
        time.sleep(POLL_SECONDS)
    if child.returncode:
        error_type = Refused if child.returncode == 2 else GrowableError
        raise error_type(log_path.read_text(errors="replace").strip())
    text = (
        f"{run.name} is training in the background. `{run.format_command('watch')}` follows it, "
        f"and `{run.format_command('stop')}` stops it. Its log is {get_display_path(log_path)}."
    )
    return CommandOutput({**encode_run_status(run, read_status(run)), "pid": child.pid}, text)


def stop_training(name: NameArgument = None, home: str | None = None) -> CommandOutput:
    """Save and stop the trainer."""
    run = Home.from_path(home).find_run(name)
    if was_running := is_running(run):
        _stop_trainer(run)
    status = read_status(run)
    if was_running and status.notices.save_failure:
        raise GrowableError(f"{run.name} stopped, but could not save. {status.notices.save_failure}")
    text = f"stopped at step {status.step:,}, snapshot {status.snapshot}" if was_running else "is not running"
    return CommandOutput({**encode_run_status(run, status), "stopped": was_running}, f"{run.name} {text}.")


def _stop_trainer(run: RunPaths) -> None:
    try:
        send_request(run, StopRequest(), StopResult)
    except OSError:  # the request file cannot be written, as on a full disk
        trainer = read_published_status(run)
        if trainer.host != socket.gethostname() or not trainer.task or not trainer.pid or not is_running(run):
            raise
        os.kill(trainer.pid, signal.SIGTERM)
    while is_running(run):
        time.sleep(POLL_SECONDS)


def show_status(name: NameArgument = None, home: str | None = None) -> CommandOutput:
    """Show a run's status. With several runs and no NAME, list them."""
    if name is None and len(Home.from_path(home).list_runs()) > 1:
        return show_runs(home)
    run = Home.from_path(home).find_run(name)
    status = read_status(run)
    return CommandOutput(encode_run_status(run, status), "\n".join(_format_status_lines(run, status)))


def _format_status_lines(run: RunPaths, status: RunStatus) -> list[str]:
    """Return the lines of `growable status`. `status.task` is None for a Tracker's run, which has fewer."""
    if not status.layers:
        return [f"{run.name}: {'starting' if status.running else 'not started'}"]
    spec = get_status_spec(status)

    def format_baselines(losses: dict[str, float]) -> str:
        return ", ".join(f"{label} {format_loss(losses.get(key))}" for key, label in spec.baselines.items())

    lines = [f"{run.name}: {'running' if status.running else 'stopped'} at step {status.step:,}"]
    if status.trial:
        lines[-1] += f", in trial {status.trial}"
    elif status.waiting and status.running:
        lines[-1] += f", and waits for the {spec.data_name} to grow"
    lines.append(f"network     {status.design}, {format_count(status.parameters)} parameters")
    if status.lookups:
        lines[-1] += f", and embeddings for {format_count(status.lookups)} {spec.lookups_key}"
    if status.task:
        lines.append(f"reads       {_format_connections(status)}")
    validation_loss = format_loss(status.validation_loss) + _format_loss_age(status)
    lines.append(f"loss        validation {validation_loss}, training {format_loss(status.training_loss)}")
    if status.task:
        lines[-1] += f" ({spec.loss_unit})"
    if status.origin:
        lines.append(f"fine-tuned  {format_fine_tuning(status)}")
    if status.settings:
        settings = (
            f"{key.replace('_', ' ')} {value:.3g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in status.settings.items()
        )
        lines.append(f"settings    {', '.join(settings)}")
    if status.task:
        lines.append(f"baselines   {format_baselines(status.baselines)}")
        if status.live:
            scope = f"on {status.live['count']:,.0f} new {spec.timestep_name}s, before they were learned"
            lines.append(f"live        {format_loss(status.live['loss'])} {scope}; {format_baselines(status.live)}")
        lines += [
            f"trained     {format_count(status.seen)} {spec.timestep_name}s in {format_duration(status.seconds)}, "
            f"{status.passes:.1f} epochs",
            f"speed       {format_count(status.speed) if status.speed else '-'} {spec.count_key}/s",
        ]
    if status.effect:
        lines.append(f"last edit   {status.effect.format_message(run)}")
    elif status.watching:
        lines.append(f"last edit   {status.watching}: too early to tell")
    lines.append(f"snapshot    {status.snapshot}")
    if status.diagnosis:
        lines.append(status.diagnosis.message)
    return lines + [f"{kind.replace('_', ' ')}: {text}" for kind, text in asdict(status.notices).items() if text]


def _format_connections(status: RunStatus) -> str:
    sources = {name: layer.reads for name, layer in status.layers.items()} | {"readout": status.readout}
    return "; ".join(f"{name} ← {', '.join(reads)}" for name, reads in sources.items())


def _format_loss_age(status: RunStatus) -> str:
    is_stale = status.validation_loss is not None and status.validation_step not in (None, status.step)
    return f" (at step {status.validation_step:,})" if is_stale else ""


def watch_run(name: NameArgument = None, home: str | None = None, as_json: bool = False) -> CommandOutput:
    """Follow a detached run. Ctrl-C leaves it running."""
    run = Home.from_path(home).find_run(name)
    try:
        with closing(ProgressDisplay(sys.stderr if as_json else sys.stdout)) as display:
            for messages, status in follow_run(run):
                display.relay_progress(messages, status)
    except KeyboardInterrupt:
        return CommandOutput(
            encode_run_status(run, read_status(run)),
            f"{run.name} is still running. `{run.format_command('stop')}` stops it.",
        )
    text = f"{run.name} is stopped, at step {status.step:,}: validation loss {format_loss(status.validation_loss)}."
    return CommandOutput(encode_run_status(run, status), text, status.notices.failure or "")
