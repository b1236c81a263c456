"""Commands that list, take, restore, tag, delete and verify a run's snapshots."""

import time
from dataclasses import asdict
from typing import Annotated

import typer

from growable.checkpoint.retention import check_tag
from growable.checkpoint.store import CheckpointStore, SnapshotPrunedError
from growable.cli.common import execute_request, format_moved_tag, format_undo_hint, open_for_inspection
from growable.cli.options import NameArgument, declare_arguments, declare_number_option, split_run_name
from growable.cli.output import CommandOutput
from growable.errors import CorruptSnapshotError
from growable.experiments.runs import forget, log, tag, untag
from growable.formatting import format_count, format_loss
from growable.paths import Home
lazy from growable.report.diff import diff_snapshots
lazy from growable.runtime.edit_evaluation import EditEvaluation
lazy from growable.runtime.messages import RollbackRequest, SnapshotRequest


def show_log(
    name: NameArgument = None,
    last: Annotated[int | None, declare_number_option("--last", "List only the newest N snapshots.", 1)] = None,
    home: str | None = None,
    as_json: bool = False,
) -> CommandOutput:
    """List the snapshots, with the edits between them."""
    if as_json:
        return CommandOutput(log(name, home)[-(last or 0) :])
    run = Home.from_path(home).find_run(name)
    entries = CheckpointStore(run.checkpoint_directory).list_entries()[-(last or 0) :]
    lines = [f"{'id':8}{'when':13}{'step':>10}  {'loss':8}{'size':7}reason"]
    previous = None
    for entry in entries:
        indent = "  ├ " if entry.branch else ""
        if previous and entry.series != previous.series and entry.series and previous.series:
            lines.append("  (the validation data changed: losses above and below do not compare)")
        lines += [f"{'':8}· {edit}" for edit in entry.edits]
        if entry.effect:
            lines.append(f"{'':10}{EditEvaluation(**entry.effect).format_message(run, briefly=True)}")
        origin = f" ← {entry.parent}" if previous and entry.parent not in (None, previous.id) else ""
        lines.append(
            f"{entry.id:8}{time.strftime('%b %d %H:%M', time.localtime(entry.time)):13}{entry.step:>10,}  "
            f"{format_loss(entry.validation_loss):8}{format_count(entry.parameters):7}"
            f"{indent}{entry.reason}{origin}" + "".join(f"  [{tag}]" for tag in entry.tags)
        )
        previous = entry
    return CommandOutput(text="\n".join(lines))


def take_snapshot(
    name: NameArgument = None,
    tag: Annotated[
        str | None, typer.Option(metavar="T", description="Tag the snapshot. A tagged snapshot is never pruned.")
    ] = None,
    home: str | None = None,
) -> CommandOutput:
    """Take a snapshot now. It is kept for at least a day."""
    if tag is not None:
        check_tag(tag)
    reply = execute_request(Home.from_path(home).find_run(name), SnapshotRequest(tag))
    return CommandOutput(
        asdict(reply), f"Snapshot {reply.id}, at step {reply.step:,}.{format_moved_tag(reply.moved_from)}"
    )


def roll_back(
    arguments: Annotated[list[str], declare_arguments("SNAPSHOT", "An id, a tag, latest or best.")],
    home: str | None = None,
) -> CommandOutput:
    """Restore a snapshot, including its policy file."""
    name, [snapshot] = split_run_name(arguments, 1)
    run = Home.from_path(home).find_run(name)
    reply = execute_request(run, RollbackRequest(snapshot))
    undo_hint = format_undo_hint(run, reply.snapshot, reply.kept_aside)
    return CommandOutput(
        asdict(reply), f"Back at snapshot {reply.id}, step {reply.step:,}, with its policy. {undo_hint}"
    )


def tag_snapshot(
    arguments: Annotated[list[str], declare_arguments("SNAPSHOT TAG", "A snapshot, and the tag to give it.")],
    home: str | None = None,
) -> CommandOutput:
    """Tag a snapshot, so that it is never pruned."""
    name, [snapshot, tag_name] = split_run_name(arguments, 2)
    reply = tag(name, snapshot, tag_name, home)
    return CommandOutput(reply, f'Snapshot {reply["id"]} is now "{tag_name}".{format_moved_tag(reply["moved_from"])}')


def untag_snapshot(
    arguments: Annotated[list[str], declare_arguments("TAG", "The tag to remove.")], home: str | None = None
) -> CommandOutput:
    """Remove a tag. The snapshot stays until it is pruned."""
    name, [tag_name] = split_run_name(arguments, 1)
    reply = untag(name, tag_name, home)
    return CommandOutput(reply, f'Snapshot {reply["id"]} is no longer "{tag_name}".')


def forget_snapshots(
    arguments: Annotated[list[str], declare_arguments("SNAPSHOT...", "Ids or tags.")], home: str | None = None
) -> CommandOutput:
    """Delete snapshots permanently."""
    name = None
    if len(arguments) > 1 and arguments[0] in [run.name for run in Home.from_path(home).list_runs()]:
        name, *arguments = arguments
    reply = forget(name, *arguments, home=home)
    return CommandOutput(reply, f"Deleted snapshot {', '.join(reply['forgotten'])}.")


def show_diff(
    arguments: Annotated[list[str], declare_arguments("A B", "Two snapshots.")], home: str | None = None
) -> CommandOutput:
    """Show what changed between two snapshots."""
    name, snapshots = split_run_name(arguments, 2)
    run = Home.from_path(home).find_run(name)
    old, new = (open_for_inspection(run, snapshot) for snapshot in snapshots)
    diff = diff_snapshots(old, new)
    losses = f"{format_loss(old.entry.validation_loss)} → {format_loss(new.entry.validation_loss)}"
    if diff["loss_change"] is None:
        loss_change = "on different data, so they do not compare"
    else:
        loss_change = f"{diff['loss_change']:+.4f}"
    lines = [
        f"snapshot      {old.entry.id} (step {old.entry.step:,}) → {new.entry.id} (step {new.entry.step:,})",
        f"architecture  {'; '.join(edit['description'] for edit in diff['edits']) or 'the same'}",
        f"parameters    {old.entry.parameters:,} → {new.entry.parameters:,}",
        f"nodes         {', '.join(f'{count} {category}' for category, count in diff['nodes'].items())}",
        f"loss          {losses} ({loss_change})",
        f"weight change {', '.join(f'{layer} {change:.1%}' for layer, change in diff['weight_change'].items())}",
        "policy        " + (f"changed\n{diff['policy']}" if diff["policy"] else "the same"),
    ]
    return CommandOutput(diff, "\n".join(lines))


def verify_snapshots(name: NameArgument = None, home: str | None = None) -> CommandOutput:
    """Check every snapshot against its checksums."""
    store = CheckpointStore(Home.from_path(home).find_run(name).checkpoint_directory)
    entries = store.list_entries()
    damaged: dict[str, str] = {}  # snapshot id -> cause
    for entry in entries:
        try:
            store.verify_snapshot(entry.id)
        except CorruptSnapshotError as error:
            damaged[entry.id] = str(error)
        except SnapshotPrunedError:
            continue
    text = "\n".join([*damaged.values(), f"{len(entries)} snapshots checked, {len(damaged)} damaged."])
    return CommandOutput(
        {"checked": len(entries), "damaged": list(damaged), "causes": damaged}, text, exit_status=int(bool(damaged))
    )
