"""Writes self-contained HTML reports for one run or several. The .js files in this package draw the embedded data."""

import base64
import json
from collections.abc import Callable
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from growable.checkpoint.node_history import list_ancestors, read_usefulness_history
from growable.checkpoint.store import CheckpointStore
from growable.formatting import escape_controls
from growable.paths import RunPaths
from growable.report.advice import advise_on_nodes, advise_on_run
from growable.report.nodes import NodeReport, compute_activations, inspect_nodes
from growable.report.timeline import read_curves, read_timeline
from growable.serialization import write_atomically
from growable.tasks.external.spec import SPEC
from growable.tasks.output_guard import check_output_path
from growable.tasks.snapshots import open_any_snapshot
from growable.tasks.status import describe_snapshot, format_fine_tuning
from growable.training.state import TrainingState
from growable.training.status import encode_status
from growable.training.task import SupportsPlots
from growable.training.task_spec import TaskSpec

# These bound the page's size, whatever the run's.
MAX_NODES = 10_000
MAX_HISTORY_SNAPSHOTS = 48  # columns of the usefulness heatmap
MAX_SNAPSHOTS = 1000
MAX_ACTIVATIONS = 1_400_000
MAX_PASSAGE_LENGTH = 700


def write_run_page(
    run: RunPaths, path: Path | None = None, warn: Callable[[str], None] = lambda message: None, passages: bool = False
) -> Path:
    """Write the report of one run, and return its path. It contains the user's text only if `passages` is true."""
    path = check_output_path(path or run.directory / "report.html", run.home)
    return write_html(path, "run", collect_page_data(run, warn, passages))


def write_comparison_page(runs: list[RunPaths], rows: list[dict[str, Any]], caption: str, path: Path) -> Path:
    """Write the curves of `runs`, below a table of the `rows` that `compare` returns."""
    curves = [{"name": escape_controls(run.name), "metrics": read_curves(run), **read_timeline(run)} for run in runs]
    rows = [{**row, "name": escape_controls(row["name"])} for row in rows]
    return write_html(path, "comparison", {"runs": curves, "rows": rows, "caption": escape_controls(caption)})


def write_html(path: Path, page_name: str, data: dict[str, Any]) -> Path:
    """Fill the `@@KEY@@` placeholders of base.html with `data` and the files `page_name`.html and `page_name`.js."""
    substitutions = {
        "BODY": _read_resource(f"{page_name}.html"),
        # With "<" escaped, no user text can close the script element.
        "DATA": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        "PLOTLY": _read_resource("package_data/plotly.min.js", "plotly"),
        "SCRIPT": _read_resource("base.js") + _read_resource(f"{page_name}.js"),
    }
    segments = _read_resource("base.html").split("@@")
    segments[1::2] = [substitutions[key] for key in segments[1::2]]
    write_atomically(path, "".join(segments))
    return path


def _read_resource(name: str, package: str = "growable.report") -> str:
    return resources.files(package).joinpath(name).read_text(encoding="utf-8")


def collect_page_data(run: RunPaths, warn: Callable[[str], None], passages: bool) -> dict[str, Any]:
    """Return the data that run.js draws."""
    store = CheckpointStore(run.checkpoint_directory)
    latest, state, _ = open_any_snapshot(store, "latest", warn)
    architecture = state.network.architecture
    entries = store.list_entries()
    best = store.find_candidates("best")[0]
    status = describe_snapshot(latest, store.read_record(latest.id))

    nodes = inspect_nodes(state, min(8192, max(2048, round(1e10 / (architecture.macs_per_timestep + 1)))))
    shown_indices = sorted(sorted(range(len(nodes)), key=lambda index: -nodes[index].usefulness)[:MAX_NODES])
    shown_nodes = [nodes[index] for index in shown_indices]
    ancestors = list_ancestors(store, latest, MAX_HISTORY_SNAPSHOTS)
    history = read_usefulness_history(store, ancestors, [node.id for node in shown_nodes])

    spec: TaskSpec = SPEC
    forecasts = []
    pending_undo_id = None  # of the edit whose evaluation has no result yet
    activations: dict[str, Any] = {"passage": [], "activations": ""}
    if isinstance(state, TrainingState):
        spec = state.task.spec
        if isinstance(state.task, SupportsPlots):
            forecasts = state.task.create_plots(state.network.to_functional_model())
        activations = _collect_activations(state, shown_indices, passages)
        if status.watching and state.progress.edit_evaluation.pending:
            pending_undo_id = state.progress.edit_evaluation.pending.undo

    timeline = read_timeline(run)
    widths = timeline["widths"] or [
        {"total_steps": entry.total_steps, "step": entry.step, "widths": entry.widths} for entry in entries
    ]
    advice = [*advise_on_run(state, latest, best), *advise_on_nodes(state, nodes)]
    if status.origin:
        advice.insert(0, escape_controls(f"Fine-tuned {format_fine_tuning(status)}."))
    return {
        "name": escape_controls(run.name),
        "rollback_command": escape_controls(run.format_command("rollback", at_home=True)),
        "status": encode_status(status, spec),
        "task": {
            "data": spec.data_name,
            "timestep": spec.timestep_name,
            "unit": spec.count_key,
            "outputs_key": spec.outputs_key,
            "loss_unit": spec.loss_unit,
            "baselines": spec.baselines,
            "has_rolling_validation": status.task == "series",
        },
        "series": latest.series,
        "advice": advice,
        "metrics": read_curves(run),
        "events": timeline["events"],
        "widths": widths,
        "pending_undo_id": pending_undo_id,
        "first_step": widths[0]["step"] if widths else 0,
        "latest": latest.id,
        "best": best.id,
        "omitted_snapshot_count": max(0, len(entries) - MAX_SNAPSHOTS),
        "snapshots": [
            {**vars(entry), "edits": [escape_controls(edit)[:120] for edit in entry.edits[-4:]]}
            for entry in entries[-MAX_SNAPSHOTS:]
        ],
        "columns": [
            {
                "id": entry.id,
                "step": entry.step,
                "sample": escape_controls(record.get("sample" if passages else "redacted_sample", "")),
                "weight_change": record.get("weight_change", {}).get("layers", {}),
            }
            for entry, record, _ in history
        ],
        "heatmap": _encode_usefulness(np.array([usefulness for *_, usefulness in history])),
        "layers": [asdict(layer) for layer in architecture.layers],
        "forecasts": [{**forecast, "title": escape_controls(forecast["title"])} for forecast in forecasts],
        "is_passage_generated": not passages and spec.data_name == "text",
        "nodes": _collect_node_columns(shown_nodes),
        **activations,
    }


def _encode_bytes(values: NDArray[Any]) -> str:
    return base64.b64encode(values.round().clip(0, 255).astype(np.uint8).tobytes()).decode()


def _encode_usefulness(usefulness: NDArray[Any]) -> str:
    """Quantize to bytes on a log scale: 30 levels per decade from 1e-8 at level 1, and 0 for an absent node (NaN)."""
    return _encode_bytes(np.nan_to_num((np.log10(usefulness + 1e-8) + 8) * 30 + 1))


def _collect_node_columns(nodes: list[NodeReport]) -> dict[str, list[Any]]:
    layer_indices = {layer: index for index, layer in enumerate(dict.fromkeys(node.layer for node in nodes))}
    return {
        "id": [node.id for node in nodes],
        "layers": list(layer_indices),
        "layer": [layer_indices[node.layer] for node in nodes],
        "usefulness": [float(f"{node.usefulness:.3g}") for node in nodes],
        "mark": [node.mark for node in nodes],
    }


def _collect_activations(state: TrainingState, node_indices: list[int], passages: bool) -> dict[str, Any]:
    passage_length = min(MAX_PASSAGE_LENGTH, MAX_ACTIVATIONS // len(node_indices))
    labels, outputs = compute_activations(state, passage_length, spread=False, use_generated_text=not passages)
    activations = torch.cat(list(outputs.values()), 1)[:, node_indices].T  # (nodes, timesteps)
    activations /= activations.abs().amax(1, keepdim=True).clamp_min(0.05)  # so that small activations are visible
    return {
        "passage": [escape_controls(label) for label in labels],
        "activations": _encode_bytes(activations.numpy() * 127 + 128),
    }
