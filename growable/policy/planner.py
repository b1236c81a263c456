"""Plans the edits from the current architecture to a policy's, and checks its memory and storage limits."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel

from growable.formatting import format_count
from growable.model.architecture import READOUT, Architecture, InvalidArchitectureError, Layer
from growable.policy.parser import Document, PolicyDocument
from growable.policy.schema import Policy, SnapshotSettings, TrainingSettings
from growable.surgery.edits import ChangeSetting, Edit, compute_edited_architecture, diff_architectures, find_renames

# Weights, their average, the best weights, moments and gradient, plus the copies for a snapshot and for recovery.
BYTES_PER_PARAMETER = 64
BYTES_PER_ACTIVATION = 48
MAX_AUTO_STEP_TIMESTEPS = 8192  # batch × window, with `batch: auto`
GPU_STEP_MULTIPLIER = 8  # scales MAX_AUTO_STEP_TIMESTEPS on a GPU
SNAPSHOT_OVERHEAD_BYTES = 10_000
SNAPSHOT_BYTES_PER_PARAMETER = 12


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the smallest of the physical memory, the cgroup limits and the Slurm limit, in bytes."""
    limits = [psutil.virtual_memory().total, *_read_cgroup_limits(root)]
    slurm_megabytes = os.environ.get("SLURM_MEM_PER_NODE", "")
    if slurm_megabytes.isdigit() and int(slurm_megabytes):
        limits.append(int(slurm_megabytes) << 20)
    return min(limits)


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of its ancestors, for cgroups v1 and v2."""
    membership_path = root / "proc/self/cgroup"
    if not membership_path.exists():
        return
    for line in membership_path.read_text().splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        subdirectory, file_name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        cgroup = Path(cgroup_name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            limit_path = root / "sys/fs/cgroup" / subdirectory / ancestor / file_name
            if os.access(limit_path, os.R_OK) and (limit := limit_path.read_text().strip()).isdigit():
                yield int(limit)


def estimate_training_memory(
    architecture: Architecture, training: TrainingSettings, gpu: bool = False
) -> tuple[float, float]:
    """Return the bytes for the parameters with their optimizer state, and the bytes for one step's activations."""
    max_period = max(layer.every for layer in architecture.layers)
    window = max(128, min(8 * max_period, 1024)) if isinstance(training.window, str) else training.window
    if isinstance(training.batch, str):
        timestep_count = max(MAX_AUTO_STEP_TIMESTEPS * (GPU_STEP_MULTIPLIER if gpu else 2), 16 * window)
    else:
        timestep_count = training.batch * window
    node_count = architecture.inputs + sum(layer.width / layer.every for layer in architecture.layers)
    parameter_bytes = (architecture.parameter_count + architecture.sparse_parameter_count / 2) * BYTES_PER_PARAMETER
    return parameter_bytes, timestep_count * node_count * BYTES_PER_ACTIVATION


def check_memory(
    architecture: Architecture, training: TrainingSettings, document: Document[Any], gpu_bytes: int | None = None
) -> None:
    """Refuse a policy whose training needs more than `gpu_bytes`, or by default, more than the machine's memory."""
    parameter_bytes, activation_bytes = estimate_training_memory(architecture, training, bool(gpu_bytes))
    required_bytes = parameter_bytes + activation_bytes
    available_bytes = gpu_bytes or get_memory_limit()
    if required_bytes <= available_bytes:
        return
    if activation_bytes > parameter_bytes and (training.batch != "auto" or training.window != "auto"):
        key_path = ["training", "window" if training.batch == "auto" else "batch"]
        workload = "this batch and window"
    else:
        key_path = ["layers", max(architecture.layers, key=lambda layer: layer.width).name, "width"]
        workload = f"a network of {format_count(architecture.parameter_count)} parameters"
    device = "the GPU" if gpu_bytes else "this machine"
    raise document.create_error(
        key_path,
        f"{'.'.join(key_path)} is too large: training {workload} needs about {format_count(required_bytes)}B of "
        f"memory, and {device} has {format_count(available_bytes)}B.",
    )


def plan_layers(
    current: Architecture, layers: Sequence[Layer], readout: Sequence[str], document: Document[Any]
) -> list[Edit]:
    renames = find_renames(current, layers)
    try:
        return diff_architectures(current, current.rename_layers(renames).replace_layers(layers, readout), renames)
    except InvalidArchitectureError as error:
        key_path = [READOUT] if error.layer_name == READOUT else ["layers", error.layer_name, "reads"]
        raise document.create_error(key_path, str(error)) from None


def plan_policy_edits(current: Architecture, old_policy: Policy | None, document: PolicyDocument) -> list[Edit]:
    """Return the edits that `document` declares: those to the layers, then its differences from `old_policy`."""
    policy = document.policy
    edits = []
    if policy.declared_layers is not None:
        edits = plan_layers(current, policy.declared_layers, policy.readout or (), document)
    elif policy.readout:
        raise document.create_error([READOUT], "readout cannot be set while `layers` is auto.")
    edited = compute_edited_architecture(current, edits)
    check_memory(edited, policy.training, document)
    check_history_size_limit(edited, old_policy.snapshots if old_policy else None, policy.snapshots, document)
    if old_policy is None:
        return edits
    return edits + list(diff_settings(old_policy, policy))


def check_history_size_limit(
    architecture: Architecture, old: SnapshotSettings | None, new: SnapshotSettings, document: Document[Any]
) -> None:
    """Refuse a changed `max_size` below the size of one snapshot: it is probably a typo, and would prune everything."""
    parameter_count = architecture.parameter_count + architecture.sparse_parameter_count // 2
    min_bytes = SNAPSHOT_OVERHEAD_BYTES + parameter_count * SNAPSHOT_BYTES_PER_PARAMETER
    if new.max_size is not None and new.max_size < min_bytes and (old is None or old.max_size != new.max_size):
        raise document.create_error(
            ["snapshots", "max_size"],
            f"snapshots.max_size is {new.max_size:,} bytes, and one snapshot takes at least "
            f"{format_count(min_bytes)}B. Write it with its unit, such as 20GB.",
        )


def diff_settings(old: BaseModel, new: BaseModel) -> Iterator[ChangeSetting]:
    old_settings = dict(_flatten_settings(old))
    new_settings = dict(_flatten_settings(new))
    for key in old_settings | new_settings:
        old_value = old_settings.get(key, "unset")
        new_value = new_settings.get(key, "unset")
        if old_value != new_value:
            yield ChangeSetting("setting", f"change {key} from {old_value} to {new_value}", key=key)


def _flatten_settings(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield (dotted key, formatted value) pairs. Individual layers and the readout are compared by `plan_layers`."""
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        elif name == "layers":
            yield name, value if isinstance(value, str) else "explicit layers"
        elif value not in (None, []) and name != READOUT:
            yield prefix + name, ", ".join(value) if isinstance(value, list) else _format_setting(value)


def _format_setting(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
