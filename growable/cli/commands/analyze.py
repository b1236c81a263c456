"""Commands that inspect a network."""

import math
from dataclasses import asdict
from typing import Annotated

import typer

from growable.checkpoint.store import CheckpointStore
from growable.cli.common import open_for_inspection
from growable.cli.options import MAX_NODE_ID, NameArgument, SnapshotOption, declare_number_option
from growable.cli.output import CommandOutput, print_warning
from growable.cli.process import configure_process
from growable.errors import Refused
from growable.formatting import format_table
from growable.model.architecture import INPUT
from growable.paths import Home, RunPaths, get_display_path
lazy from growable.checkpoint.node_history import find_node, list_main_branch, read_usefulness_history
lazy from growable.experiments.comparison import write_report
lazy from growable.report.advice import advise_on_nodes
lazy from growable.report.nodes import find_top_activations, format_layer_tables, format_nodes_csv, inspect_nodes
lazy from growable.training.state import TrainingState
lazy from growable.training.task import SupportsInputImportance

MAX_HISTORY_SNAPSHOTS = 64


def show_nodes(
    name: NameArgument = None,
    layer: Annotated[str | None, typer.Option(metavar="L", description="Show only this layer.")] = None,
    node_id: Annotated[
        int | None, declare_number_option("--node", "Show the history of the node with this id.", 0, MAX_NODE_ID)
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", description="Print every node as CSV.")] = False,
    show_all: Annotated[
        bool, typer.Option("--all", description="List every node, not only the most and least useful.")
    ] = False,
    snapshot: SnapshotOption = "latest",
    home: str | None = None,
) -> CommandOutput:
    """Show how useful each node is."""
    run = Home.from_path(home).find_run(name)
    if node_id is not None:
        return _show_node_history(run, snapshot, node_id)
    state = open_for_inspection(run, snapshot).state
    input_usefulness: dict[str, float] = {}
    if layer in (None, INPUT) and isinstance(state, TrainingState) and isinstance(state.task, SupportsInputImportance):
        input_usefulness = state.task.compute_input_usefulness(state.build_model())
    layers = [
        layer_name for layer_name in state.network.nodes if layer in (None, layer_name, layer_name.rpartition(".")[0])
    ]
    if not layers and not input_usefulness:
        raise Refused(f'There is no layer "{layer}". The layers are: {", ".join(state.network.nodes)}.')
    nodes = [node for node in inspect_nodes(state, with_validation=True) if node.layer in layers]
    input_rows = [
        {"id": column, "layer": INPUT, "usefulness": usefulness, "age": None}
        for column, usefulness in input_usefulness.items()
    ]
    if as_csv:
        text = format_nodes_csv(nodes)
    else:
        advice = "".join(f"{line}\n" for line in advise_on_nodes(state, nodes))
        text = f"{advice}\n{format_layer_tables(nodes, input_usefulness, show_all)}".lstrip()
    return CommandOutput([*map(vars, nodes), *input_rows], text)


def _show_node_history(run: RunPaths, snapshot: str, node_id: int) -> CommandOutput:
    entry, state, _ = open_for_inspection(run, snapshot)
    store = CheckpointStore(run.checkpoint_directory)
    entries = list_main_branch(store, MAX_HISTORY_SNAPSHOTS)
    history = [
        {"snapshot": past_entry.id, "step": past_entry.step, "usefulness": float(usefulness[0])}
        for past_entry, _, usefulness in read_usefulness_history(store, entries, [node_id])
        if not math.isnan(usefulness[0])
    ]
    is_alive = find_node(state.network, node_id) is not None
    if not is_alive:
        if not history:
            raise Refused(f"{run.name} has no node {node_id}. `growable nodes` lists them.")
        entry, state, _ = open_for_inspection(run, str(history[-1]["snapshot"]))
    node = next(node for node in inspect_nodes(state) if node.id == node_id)
    node_index = state.network.nodes[node.layer]["id"].tolist().index(node.id)
    passages = find_top_activations(state, node.layer, node_index)
    creation_step = entry.step - node.age
    origin = "with new weights" if node.parent is None else f"as a copy of node {node.parent}"
    summary = f"Node {node.id} of {node.layer}: created at step {creation_step:,} {origin}."
    if not is_alive:
        summary += f" Last seen in snapshot {entry.id}."
    if node.mark:
        summary += f" It is {node.mark}."
    rows = [[point["snapshot"], point["step"], f"{point['usefulness']:.2e}"] for point in history]
    lines = [
        summary,
        format_table(["snapshot", "step", "usefulness"], rows),
        f"Its mean activation is {node.mean:+.2f}.",
    ]
    if passages:
        lines[-1] += " It deviates most from that at the end of:"
        lines += [f"  {passage['activation']:+.2f}  {passage['text']!r}" for passage in passages]
    value = {**asdict(node), "born": creation_step, "alive": is_alive, "history": history, "passages": passages}
    return CommandOutput(value, "\n".join(lines))


def create_report(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", description="One run, or several to compare on one page.")
    ] = None,
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="FILE", description="Default: in runs/NAME/.")
    ] = None,
    passages: Annotated[
        bool, typer.Option("--passages", description="Include passages of your text in the page.")
    ] = False,
    home: str | None = None,
) -> CommandOutput:
    """Write one self-contained HTML page."""
    names = names or []
    if len(names) < 2:  # refuse a run without snapshots before the slow import of torch
        CheckpointStore(Home.from_path(home).find_run(*names).checkpoint_directory).find_candidates("latest")
    configure_process()
    path = write_report(*names, output=output, home=home, warn=print_warning, passages=passages)
    return CommandOutput({"file": str(path)}, f"Wrote {get_display_path(path)}.")
