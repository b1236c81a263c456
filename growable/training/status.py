"""Builds a training run's status, and its JSON. This module does not import torch."""

from dataclasses import asdict, replace
from typing import Any

from growable.model.architecture import Architecture
from growable.runtime.status import RunStatus
from growable.training.diagnostics import diagnose_run
from growable.training.progress import Progress
from growable.training.task_spec import TaskSpec, TrainingSpec


def build_training_status(
    task_name: str, spec: TrainingSpec, architecture: Architecture, progress: Progress, step: int, loss: float | None
) -> RunStatus:
    online = progress.dataset_summary.online_metrics
    pending = progress.edit_evaluation.pending
    return replace(
        RunStatus.from_architecture(architecture),
        task=task_name,
        step=step,
        validation_loss=loss,
        training_loss=progress.counters.training_loss,
        seen=progress.counters.timestep_count,
        passes=progress.counters.epoch_count,
        seconds=progress.timing.seconds,
        speed=progress.timing.timesteps_per_second,
        live={"count": online.timestep_count, **online.losses} if online.timestep_count else {},
        waiting=progress.is_converged,
        settings=progress.schedule.settings,
        effect=progress.edit_evaluation.result,
        watching=pending.edit if pending and not pending.reported_verdict else None,
        origin=asdict(progress.fine_tuning) if progress.fine_tuning else None,
        baselines=progress.dataset_summary.baselines,
        diagnosis=diagnose_run(spec, progress, loss, step),
    )


def encode_status(status: RunStatus, spec: TaskSpec) -> dict[str, Any]:
    """Return the JSON status, with the keys that `spec` names."""
    keys = {"seen": spec.count_key, "speed": spec.speed_key, "outputs": spec.outputs_key, "lookups": spec.lookups_key}
    fields = {keys.get(name, name): value for name, value in asdict(status).items()}
    if status.pid is None:
        fields = {key: value for key, value in fields.items() if key not in ("pid", "host", "time")}
    alerts = fields.pop("notices")
    fields["readout"] = list(status.readout)
    fields["layers"] = {name: {**layer, "reads": list(layer["reads"])} for name, layer in fields["layers"].items()}
    baselines = {key: status.baselines.get(key) for key in spec.baselines}
    return {**fields, **alerts, "design": status.design, "baselines": baselines}
