"""TensorBoard event files, if the extra is installed. The x axis is `total_steps`, which never decreases."""

import importlib.util
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

lazy from torch.utils.tensorboard.writer import SummaryWriter

from growable.model.state import ModelState
from growable.serialization import has_free_space

SCALAR_TAGS = {
    "training_loss": "loss/training",
    "validation_loss": "loss/validation",
    "parameters": "size/parameters",
    "learning_rate": "settings/learning_rate",
}
FLUSH_INTERVAL_SECONDS = 20.0
MIN_FREE_BYTES = 1 << 26  # with less free disk space, events are dropped


class TensorBoardLogger:
    """Buffers events and writes them periodically, so that the slow import of the writer does not delay start-up."""

    def __init__(self, directory: Path, is_enabled: Callable[[], bool]) -> None:
        module_spec = importlib.util.find_spec("tensorboard")
        self._is_installed = bool(module_spec and module_spec.origin)  # a plain directory of that name has no origin
        self._directory = directory
        self._is_enabled = is_enabled
        self._last_flush_time = time.monotonic()
        self._pending_events: list[tuple[str, str, Any, int, float]] = []
        self._writer: Any = None

    def log_scalars(self, step: int, values: Mapping[str, Any]) -> None:
        speed_tags = {key: f"speed/{key}" for key in values if key.endswith("_per_second")}
        for key, tag in (SCALAR_TAGS | speed_tags).items():
            if values.get(key) is not None:
                suffix = f"/{values['series']}" if key == "validation_loss" else ""
                self._queue_event("scalar", tag + suffix, values[key], step)
        # Only here, since in `log_text` it would lengthen an edit's pause.
        if time.monotonic() - self._last_flush_time > FLUSH_INTERVAL_SECONDS:
            self._flush()

    def log_usefulness(self, step: int, network: ModelState) -> None:
        for layer, nodes in network.nodes.items():
            log_usefulness = nodes["usefulness"].clamp_min(1e-9).log10().cpu()
            self._queue_event("histogram", f"usefulness/{layer}", log_usefulness, step)

    def log_text(self, step: int, message: str) -> None:
        text = message.replace("\n", " ").encode(errors="replace").decode()
        self._queue_event("text", "edits", f"    {text}", step)  # indented, so that Markdown shows it verbatim

    def _queue_event(self, kind: str, tag: str, value: Any, step: int) -> None:
        self._pending_events.append((kind, tag, value, step, time.time()))

    def _flush(self) -> None:
        events, self._pending_events = self._pending_events, []
        self._last_flush_time = time.monotonic()
        if not (self._is_installed and events and self._is_enabled()):
            return
        if not has_free_space(self._directory.parent, MIN_FREE_BYTES):
            return
        writer = self._writer or SummaryWriter(self._directory)
        self._writer = None  # a writer that raises is not used again
        for kind, tag, value, step, wall_time in events:
            options = {"bins": 20} if kind == "histogram" else {}
            getattr(writer, f"add_{kind}")(tag, value, step, walltime=wall_time, **options)
        writer.flush()
        self._writer = writer

    def close(self) -> None:
        self._flush()
        if self._writer:
            self._writer.close()
