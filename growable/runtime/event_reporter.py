"""Reports a run's events and errors to the journal, TensorBoard and the user, and holds its alerts."""

import contextlib
import traceback
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from growable.errors import GrowableError, to_user_error
from growable.paths import RunPaths
from growable.runtime.event_log import EventLog
from growable.runtime.protocols import ModelBackend
from growable.runtime.status import Alerts, read_published_status

MAX_TRACEBACK_CHARS = 4000


class EventReporter:
    """`is_warning` selects, by event type, the messages that go to `print_warning` instead of `print_message`."""

    def __init__(
        self,
        run: RunPaths,
        backend: ModelBackend[Any, Any],
        get_total_steps: Callable[[], int],
        print_message: Callable[[str], None],
        print_warning: Callable[[str], None],
        is_warning: Callable[[str], bool],
    ) -> None:
        self.alerts = Alerts(last_rejection=read_published_status(run).notices.last_rejection)
        self._journal = EventLog(run.directory / "journal.jsonl")
        self._backend = backend
        self._get_total_steps = get_total_steps
        self._print_message = print_message
        self._print_warning = print_warning
        self._is_warning = is_warning
        self._reported_errors: set[tuple[str, type]] = set()

    def log_event(self, event: str, message: str, **fields: Any) -> None:
        step = self._backend.step
        total_steps = self._get_total_steps()
        self._journal.append(event=event, step=step, total_steps=total_steps, message=message, **fields)
        with self.suppress_noncritical_errors("TensorBoard"):
            self._backend.on_event(total_steps, message)
        print_line = self._print_warning if self._is_warning(event) else self._print_message
        print_line(f"step {step}: {message}")

    def log_corruption(self, message: str) -> None:
        """Report a corrupt snapshot. Unlike `log_event`, this works before the backend has a state."""
        self._journal.append(event="damage", message=message)
        self._print_warning(message)

    def log_error(self, error: Exception) -> GrowableError:
        """Return `error` as a user-facing error. The traceback of an unexpected error is written to the journal."""
        if not isinstance(error, GrowableError | OSError):
            traceback_text = "".join(traceback.format_exception(error))
            self._journal.append(event="error", message=traceback_text[-MAX_TRACEBACK_CHARS:])
        return to_user_error(error)

    def set_alert(self, name: str, text: str | None, quietly: bool = False) -> None:
        """Set the field `name` of `alerts`, or clear it if `text` is None. A change is logged unless `quietly`."""
        if text != getattr(self.alerts, name):
            self.alerts = replace(self.alerts, **{name: text})
            if not quietly:
                self.log_event(name, text or f"the {name.replace('_', ' ')} is resolved")

    def reject_policy(self, message: str) -> None:
        self.set_alert("last_rejection", message, quietly=True)
        self.log_event("rejection", f"{message}\nTraining continues with the previous policy.")

    def clear_rejection(self) -> None:
        self.set_alert("last_rejection", None, quietly=True)

    @contextlib.contextmanager
    def suppress_noncritical_errors(self, feature: str) -> Generator[None]:
        """Turn errors of an optional `feature` into one warning per error type. Usable from any thread."""
        try:
            yield
        except Exception as error:
            if (feature, type(error)) not in self._reported_errors:
                self._reported_errors.add((feature, type(error)))
                self._print_warning(f"The run continues without {feature}. {self.log_error(error)}")
