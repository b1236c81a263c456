"""Commands that change the network."""

import itertools
import sys
import tempfile
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from growable.checkpoint.store import CheckpointStore
from growable.cli.common import (
    execute_request,
    format_edit_result,
    format_undo_hint,
    open_for_inference,
    open_for_inspection,
)
from growable.cli.options import (
    MAX_NODE_ID,
    NameArgument,
    declare_arguments,
    declare_duration_option,
    declare_number_option,
)
from growable.cli.output import CommandOutput, print_warning
from growable.cli.process import configure_process
from growable.errors import Refused
from growable.formatting import format_count, format_loss, format_table
from growable.model.architecture import Architecture
from growable.paths import POLICY_SUFFIXES, Home, RunPaths, get_display_path
from growable.runtime.client import send_request
from growable.runtime.locks import acquire_trainer_lock
from growable.runtime.messages import (
    SEARCH_INTERRUPTED,
    ApplyRequest,
    CullRequest,
    ErrorReply,
    PinRequest,
    SearchResult,
    TryRequest,
)
from growable.surgery.edits import Edit, compute_edited_architecture, diff_architectures
from growable.tasks import get_task_class, get_task_spec, parse_policy
from growable.tasks.status import is_tracked, read_status
lazy from growable.cli.display import ProgressDisplay
lazy from growable.cli.launcher import run_trainer
lazy from growable.experiments.runs import RunFollower
lazy from growable.policy.parser import PolicyDocument, read_policy_text
lazy from growable.policy.planner import plan_policy_edits
lazy from growable.policy.writer import relocate_draft
lazy from growable.tasks.external.schema import parse_tracker_policy, plan_tracker_edits
lazy from growable.training.task import PreviousData
lazy from growable.training.transitions import create_initial_architecture, prepare_policy_change

POLLS_PER_DISPLAY_UPDATE = 10  # while `try` waits for a trainer in another process


class PlanResult(NamedTuple):
    architecture: Architecture  # after the edits
    edits: list[Edit]
    losses: tuple[float, float] | None = None  # before and after the edits, if they were measured


def show_plan(
    name: NameArgument = None,
    draft: Annotated[
        str | None, typer.Argument(metavar="[DRAFT]", description="A policy file; by default the run's own.")
    ] = None,
    home: str | None = None,
) -> CommandOutput:
    """Show the edits that a policy would cause, and their cost."""
    if draft is None and name and Path(name).suffix in POLICY_SUFFIXES:
        name, draft = None, name
    run = Home.from_path(home).find_run(name)
    store = CheckpointStore(run.checkpoint_directory)
    path = Path(draft).resolve() if draft else run.policy_path
    if is_tracked(run):
        return _plan_tracker_run(run, read_policy_text(path), path)
    record = store.open_snapshot("latest", store.read_record, print_warning)[1] if store.list_entries() else None
    document = parse_policy(read_policy_text(path), path, record["task"] if record else None)
    current = Architecture.from_json(record["network"]["architecture"]) if record else None
    with tempfile.TemporaryDirectory() as cache_directory:  # the run's own data cache must not change
        if record and current:
            previous = parse_policy(record["policy"], run.policy_path, record["task"])
            target, edits, losses = _plan_existing_run(run, current, previous, document, Path(cache_directory))
        else:
            target, edits, losses = _plan_new_run(run, document, Path(cache_directory))
    loss_change = losses[1] - losses[0] if losses else 0.0
    parameters_before = current.parameter_count if current else 0
    result = {"edits": [asdict(edit.to_summary()) for edit in edits], "cost": loss_change}
    if losses:
        result |= {"loss_before": losses[0], "loss_after": losses[1]}
    result |= {"parameters_before": parameters_before, "parameters_after": target.parameter_count}
    if not edits:
        return CommandOutput(result, "Nothing to change.")
    lines = [edit.description for edit in edits]
    lines.append(f"Parameters: {format_count(parameters_before)} → {format_count(target.parameter_count)}.")
    if record and current:
        compute_ratio = target.macs_per_timestep / current.macs_per_timestep
        lines[-1] += f" Compute per {get_task_spec(record['task']).timestep_name}: ×{compute_ratio:.2f}."
        lines.append(f"Loss: {loss_change:+.4f} on the latest snapshot." if losses else "Loss: unchanged.")
    return CommandOutput(result, "\n".join(lines))


def _plan_tracker_run(run: RunPaths, policy_text: str, path: Path) -> CommandOutput:
    _, state, previous_text = open_for_inspection(run, "latest")
    previous = parse_tracker_policy(previous_text, run.policy_path)
    edits = plan_tracker_edits(state.architecture, previous, parse_tracker_policy(policy_text, path))
    is_exact = all(edit.exact for edit in edits)
    cost = "Output: unchanged." if is_exact else "The cost is measured when it is applied, since that needs the model."
    lines = [*(edit.description for edit in edits), cost if edits else "Nothing to change."]
    result = {"edits": [asdict(edit.to_summary()) for edit in edits], "cost": 0.0 if is_exact else None}
    return CommandOutput(result, "\n".join(lines))


def _plan_new_run(run: RunPaths, document: PolicyDocument, cache_directory: Path) -> PlanResult:
    configure_process()
    dataset = get_task_class(document.policy.task).load_dataset(document, run, cache_directory, None)
    target = create_initial_architecture(document, dataset)
    return PlanResult(target, diff_architectures(dataset.task.io_architecture, target))


def _plan_existing_run(
    run: RunPaths, current: Architecture, previous: PolicyDocument, document: PolicyDocument, cache_directory: Path
) -> PlanResult:
    """Plan from the two policies if the edits preserve the output; otherwise apply them to a copy of the state."""
    document = relocate_draft(document, previous)
    old, new = previous.policy, document.policy
    edits = plan_policy_edits(current, old, document)
    has_same_data_and_device = old.data_settings == new.data_settings and old.training.device == new.training.device
    if has_same_data_and_device and all(edit.exact for edit in edits):
        return PlanResult(compute_edited_architecture(current, edits), edits)
    state = open_for_inference(run, "latest").state
    # Unchanged data paths are relative to the run's own policy file, not to the draft.
    data_document = replace(document, path=previous.path) if new.data == old.data else document
    change = prepare_policy_change(
        state,
        old,
        document,
        lambda: state.task.load_dataset(data_document, run, cache_directory, PreviousData(state.task, old)),
    )
    return PlanResult(change.state.architecture, change.edits, change.losses)


def apply_policy(name: NameArgument = None, home: str | None = None) -> CommandOutput:
    """Apply the policy file, and show the edits or the error."""
    try:
        run = Home.from_path(home).find_run(name)
        return format_edit_result(run, execute_request(run, ApplyRequest()))
    except Refused as error:
        return CommandOutput({"applied": False, "edits": [], "error": str(error)}, error_text=str(error), exit_status=2)


def cull_nodes(
    name: NameArgument = None,
    fraction: Annotated[
        float | None,
        declare_number_option("--fraction", "Replace this fraction of each layer, least useful first.", 0, 1, float),
    ] = None,
    node_ids: Annotated[
        list[int] | None, declare_number_option("--node", "Replace the nodes with these ids.", 0, MAX_NODE_ID)
    ] = None,
    home: str | None = None,
) -> CommandOutput:
    """Replace nodes with new ones, once."""
    if bool(fraction) == bool(node_ids) or fraction == 1:
        raise Refused("Give either --fraction (0 < X < 1) or --node with ids from `growable nodes`, but not both.")
    run = Home.from_path(home).find_run(name)
    return format_edit_result(run, execute_request(run, CullRequest(fraction or 0, tuple(node_ids or ()))))


def try_drafts(
    arguments: Annotated[list[str], declare_arguments("DRAFT...", "The run, then policy files.")],
    seconds: Annotated[float, declare_duration_option("Training time per trial, in seconds or with a unit.")] = 60.0,
    origin: Annotated[
        str, typer.Option("--from", metavar="SNAPSHOT", description="The snapshot to branch from, such as best.")
    ] = "latest",
    home: str | None = None,
) -> CommandOutput:
    """Train drafts and the current architecture, and keep the best."""
    name = None
    if len(arguments) > 1 and not (Path(arguments[0]).suffix in POLICY_SUFFIXES and Path(arguments[0]).exists()):
        name, *arguments = arguments
    run = Home.from_path(home).find_run(name)
    task = read_status(run).task
    draft_paths = [Path(argument).resolve() for argument in arguments]
    drafts = [parse_policy(read_policy_text(path), path, task) for path in draft_paths]
    request = TryRequest(tuple((str(draft.path), draft.text) for draft in drafts), seconds, origin)

    def serve_locally() -> SearchResult:
        with acquire_trainer_lock(run):
            result = run_trainer(run, ProgressDisplay(sys.stderr), None, None, request) or SEARCH_INTERRUPTED
        if isinstance(result, ErrorReply):
            raise result.to_error()
        return result

    follower = RunFollower(run)
    poll_counter = itertools.count()

    def show_progress() -> None:
        if next(poll_counter) % POLLS_PER_DISPLAY_UPDATE == 0:
            display.relay_progress(*follower.poll())

    with closing(ProgressDisplay(sys.stderr)) as display:
        result = send_request(run, request, serve_locally, show_progress)
    rows = [
        [
            trial.name,
            format_loss(trial.validation_loss),
            f"±{trial.noise:.4f}",
            format_count(trial.parameters),
            trial.steps,
            trial.snapshot,
        ]
        for trial in result.trials
    ]
    table = format_table(["design", "loss", "noise", "parameters", "steps", "snapshot"], rows)
    undo_hint = format_undo_hint(run, result.snapshot, result.kept_aside)
    return CommandOutput(asdict(result), f"{table}\nKept: {result.winner}. {undo_hint}")


def pin_design(name: NameArgument = None, home: str | None = None) -> CommandOutput:
    """Write the current architecture into the policy."""
    run = Home.from_path(home).find_run(name)
    reply = execute_request(run, PinRequest())
    undo_hint = format_undo_hint(run, reply.snapshot, reply.kept_aside)
    return CommandOutput(asdict(reply), f"{get_display_path(run.policy_path)} now declares {reply.design}. {undo_hint}")
