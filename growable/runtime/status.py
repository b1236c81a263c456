"""A run's status: written by its owner, read by any process. This module must not import torch."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

from growable.checkpoint.metadata import SnapshotMetadata
from growable.checkpoint.store import CheckpointStore, Record
from growable.errors import GrowableError, Refused
from growable.model.architecture import Architecture, Layer
from growable.paths import RunPaths
from growable.runtime.edit_evaluation import EditEvaluation
from growable.runtime.locks import is_running
from growable.serialization import decode_value, read_json

RESERVED_BYTES = 32_768  # status.json is padded to this size, so that it can still report a full disk


@dataclass(frozen=True)
class Alerts:
    last_rejection: str | None = None
    save_failure: str | None = None
    data_problem: str | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    message: str


@dataclass(frozen=True)
class RunStatus:
    """`layers` is empty if the run has not started. Amounts of data are in the task's unit, such as characters."""

    task: str | None = None
    running: bool = False
    step: int = 0
    total_steps: int = 0
    snapshot: str | None = None
    parameters: int = 0
    layers: dict[str, Layer] = field(default_factory=dict)
    readout: tuple[str, ...] = ()
    outputs: int = 0
    lookups: int = 0  # rows of sparse embeddings, which `parameters` excludes
    seen: int = 0  # the amount of data trained on
    passes: float = 0.0  # epochs
    seconds: float = 0.0
    speed: float | None = None
    training_loss: float | None = None
    validation_loss: float | None = None
    validation_step: int | None = None  # at which `validation_loss` was measured
    settings: dict[str, float | int | str | None] = field(default_factory=dict)  # the resolved hyperparameters
    effect: EditEvaluation | None = None  # the latest edit evaluation
    watching: str | None = None  # the edit whose evaluation is pending
    origin: dict[str, float | str] | None = None  # the pretrained run, if this one is fine-tuned
    baselines: dict[str, float] = field(default_factory=dict)
    live: dict[str, float] = field(default_factory=dict)  # online evaluation on new data: `count` and losses
    waiting: bool = False  # converged, and waiting for more data
    diagnosis: Diagnosis | None = None
    trial: str | None = None  # the draft that the architecture search is training
    raced: float | None = None  # the completed fraction of that search
    notices: Alerts = Alerts()
    pid: int | None = None  # `pid`, `host` and `time` are set by `write_status`
    host: str | None = None
    time: float | None = None

    @staticmethod
    def from_architecture(architecture: Architecture) -> RunStatus:
        layers = {layer.name: layer for layer in architecture.layers}
        readout = architecture.readout
        status = RunStatus(
            parameters=architecture.parameter_count, layers=layers, readout=readout.reads, outputs=readout.width
        )
        return replace(status, lookups=sum(lookup.rows - 1 for lookup in architecture.lookups if lookup.sparse))

    @property
    def design(self) -> str:
        return " → ".join(map(str, self.layers.values()))


def write_status(run: RunPaths, status: RunStatus) -> None:
    """Overwrite status.json in place, which needs no free disk space."""
    stamped = replace(status, pid=os.getpid(), host=socket.gethostname(), time=time.time())
    with contextlib.suppress(OSError):
        run.directory.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(run.directory / "status.json", os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(json.dumps(asdict(stamped)).encode().ljust(max(RESERVED_BYTES, os.fstat(file.fileno()).st_size)))


def read_published_status(run: RunPaths) -> RunStatus:
    path = run.directory / "status.json"
    for _ in range(5):  # a read may overlap a write
        with contextlib.suppress(ValueError):
            return decode_value(RunStatus, read_json(path))
        if path.exists():
            time.sleep(0.005)
    return RunStatus()


def resolve_status(run: RunPaths, describe: Callable[[SnapshotMetadata, Record], RunStatus]) -> RunStatus:
    """Return the status that the trainer published, or if none is running, `describe` of the latest snapshot."""
    running = is_running(run)
    published = read_published_status(run)
    if running and published.layers:
        if time.time() - (published.time or 0) > 2 and not os.access(run.directory, os.W_OK):
            message = f"{run.directory} is read-only, so nothing can be saved and these figures are old."
            published = replace(published, notices=replace(published.notices, save_failure=message))
        return replace(published, running=True)
    status = RunStatus()
    errors: list[str] = []
    store = CheckpointStore(run.checkpoint_directory)
    if store.list_entries():
        try:
            entry, record = store.open_snapshot("latest", store.read_record, errors.append)
            status = replace(describe(entry, record), total_steps=entry.total_steps, snapshot=entry.id)
            status = replace(status, validation_step=None if entry.validation_loss is None else entry.step)
        except Refused:
            raise
        except GrowableError as error:
            errors.append(str(error))
    notices = replace(published.notices, failure=errors[-1]) if errors else published.notices
    return replace(status, running=running, notices=notices)
