"""Shows a trainer's progress: a bar in a terminal, and plain lines on any other stream."""

import contextlib
import os
import time
from typing import TextIO

from rich import progress
from rich.console import Console
from rich.table import Column
from rich.text import Text

from growable.formatting import escape_controls, format_count, format_loss
from growable.runtime.status import RunStatus
from growable.tasks.status import get_status_spec

# Without a terminal, the interval between progress lines is a tenth of the elapsed time, within these bounds.
MIN_LINE_INTERVAL_SECONDS = 2
MAX_LINE_INTERVAL_SECONDS = 600


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ignore the error; Rich's default is to exit the process."""


class ProgressDisplay:
    """Ignores write errors, because a closed terminal or a full disk must not end a run."""

    def __init__(self, stream: TextIO) -> None:
        self._console = _Console(file=stream, color_system=None if os.environ.get("NO_COLOR") else "auto")
        self._bar: progress.Progress | None = None
        self._start_time = time.monotonic()
        self._last_print_time = 0.0  # in seconds since `_start_time`
        self._diagnosis_kind: str | None = None

    def print_message(self, text: str, style: str = "bold") -> None:
        with contextlib.suppress(OSError):
            self._console.print(Text(escape_controls(text), style), soft_wrap=True)

    def print_sample(self, text: str) -> None:
        self.print_message("  │ " + text.strip().replace("\n", "\n  │ "), "dim")

    def show_status(self, status: RunStatus, completed_fraction: float | None) -> None:
        """Update the bar or print a line. `completed_fraction` is of `--for` or `--steps`, and None with neither."""
        if status.trial:
            completed_fraction = completed_fraction or status.raced
        if status.diagnosis and status.diagnosis.kind != self._diagnosis_kind:
            self._diagnosis_kind = status.diagnosis.kind
            self.print_message(status.diagnosis.message, "yellow")
        line = _format_progress_line(status)
        elapsed = time.monotonic() - self._start_time
        interval = min(MAX_LINE_INTERVAL_SECONDS, max(MIN_LINE_INTERVAL_SECONDS, elapsed / 10))
        if self._console.is_interactive:
            with contextlib.suppress(OSError):
                self._draw_bar(escape_controls(line), completed_fraction)
        elif not self._last_print_time or elapsed - self._last_print_time >= interval:
            self._last_print_time = elapsed
            self.print_message(line, "")

    def relay_progress(self, messages: list[str], status: RunStatus) -> None:
        """Show the `messages` and `status` of a trainer in another process."""
        for message in messages:
            self.print_message(message)
        if status.running and status.layers:
            self.show_status(status, None)

    def _draw_bar(self, line: str, completed_fraction: float | None) -> None:
        if self._bar is None:
            is_unbounded = completed_fraction is None
            self._bar = progress.Progress(
                progress.BarColumn(12),
                progress.TimeElapsedColumn() if is_unbounded else progress.TimeRemainingColumn(compact=True),
                progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
                console=self._console,
                auto_refresh=False,
                transient=True,
                expand=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(line, total=None if is_unbounded else 1)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=line, completed=completed_fraction or 0, refresh=True)

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None


def _format_progress_line(status: RunStatus) -> str:
    if status.trial:
        return f"trial {status.trial}: the search is {status.raced or 0:.0%} complete"
    spec = get_status_spec(status)
    if not status.task:
        speed = ""
    elif status.waiting:
        speed = f"waiting for the {spec.data_name} to grow"
    else:
        speed = f"{format_count(status.speed)} {spec.count_key}/s" if status.speed else "starting"
    losses = f"training {format_loss(status.training_loss)}  validation {format_loss(status.validation_loss)}"
    if status.origin:
        losses += f"  forgotten {float(status.origin['old_loss']) - float(status.origin['old_loss_before']):+.4f}"
    return f"step {status.step:,}  {losses}  {speed}  {status.design}"
