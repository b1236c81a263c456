"""Commands that list, fork and compare runs."""

from typing import Annotated, Any

import typer

from growable.cli.options import SnapshotOption, declare_arguments, split_run_name
from growable.cli.output import CommandOutput, print_warning
from growable.experiments.runs import list_runs
from growable.formatting import format_count, format_duration, format_loss, format_table
from growable.paths import Home, get_display_path
lazy from growable.cli.process import configure_process
lazy from growable.experiments.comparison import compare_snapshots
lazy from growable.experiments.fork import fork


def show_runs(home: str | None = None) -> CommandOutput:
    """List the home's runs."""
    if not (runs := list_runs(home)):
        return CommandOutput([], f"{Home.from_path(home).path} has no runs. Start one with `growable run FILE`.")
    rows = [
        [
            status["name"],
            _format_run_state(status),
            f"{status['step'] or 0:,}",
            format_loss(status["validation_loss"]),
            format_count(status["parameters"] or 0),
            status["design"] or status["failure"] or "",
        ]
        for status in runs
    ]
    return CommandOutput(runs, format_table(["name", "", "step", "loss", "parameters", "network"], rows))


def _format_run_state(status: dict[str, Any]) -> str:
    if status["failure"]:
        return "failed"
    if status["running"]:
        return "running"
    return "stopped" if status["design"] else "not started"


def fork_run(
    arguments: Annotated[list[str], declare_arguments("NEW", "The new run's name.")],
    snapshot: SnapshotOption = "latest",
    home: str | None = None,
) -> CommandOutput:
    """Create a new run that continues from a snapshot."""
    name, [new_name] = split_run_name(arguments, 1)
    if name and snapshot == "latest":
        source, snapshot = Home.from_path(home).find_snapshot(name)
        name = source.name
    result = fork(name, new_name, snapshot, home, print_warning)
    run = Home.from_path(home).get_run(new_name)
    hint = f"Its policy is {get_display_path(run.policy_path)}, and `{run.format_command('run')}` starts it."
    return CommandOutput(result, f"{new_name} continues from {result['from']}, step {result['step']:,}. {hint}")


def compare_runs(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME[@SNAPSHOT]...", description="Two or more runs or snapshots.")
    ],
    data_path: Annotated[
        str | None,
        typer.Option("--on", metavar="FILE", description="The data to score. Default: their validation data."),
    ] = None,
    home: str | None = None,
) -> CommandOutput:
    """Show runs or snapshots side by side, on the same data."""
    for name in names:  # refuse an unknown run before the slow import of torch
        Home.from_path(home).find_snapshot(name)
    configure_process()
    results, loss_description = compare_snapshots(Home.from_path(home), names, data_path, print_warning)
    best_loss = min((row["loss"] for row in results if row["loss"] is not None), default=0.0)
    rows = [
        [
            row["name"],
            format_loss(row["loss"]),
            _format_loss_gap(row["loss"], best_loss),
            format_count(row["parameters"]),
            f"{row['step']:,}",
            "-" if row["seconds"] is None else format_duration(row["seconds"]),
            row["design"],
        ]
        for row in results
    ]
    table = format_table(["name", "loss", "", "parameters", "step", "trained", "network"], rows)
    return CommandOutput(results, f"{table}\n{loss_description}.")


def _format_loss_gap(loss: float | None, best_loss: float) -> str:
    if loss is None:
        return ""
    return "best" if loss == best_loss else f"{loss - best_loss:+.4f}"
