"""Reverts an edit whose first training step runs out of memory or kills the process."""

import contextlib
from collections.abc import Generator
from dataclasses import replace

from growable.errors import is_out_of_memory
from growable.paths import get_display_path
from growable.runtime.actions import revert_edit
from growable.serialization import read_json, write_json
from growable.training.backend import TrainerBackend, TrainingController
from growable.training.growth_executor import revert_growth
from growable.training.recovery import set_undo_snapshot

MAX_FIRST_STEP_CRASHES = 2  # a single crash may have an unrelated cause


class EditReverted(Exception):
    """The step did not run, and the run's state has been replaced."""


@contextlib.contextmanager
def guard_first_step(controller: TrainingController, backend: TrainerBackend) -> Generator[None]:
    """Wrap a training step. The system may kill a process that is out of memory, so a file counts the attempts."""
    undo_snapshot = controller.state.progress.recovery.undo_snapshot
    if undo_snapshot is None:
        yield
        return
    path = controller.run.directory / "first-step.json"
    attempts = read_json(path) or {}
    crash_count = attempts.get("tries", 0) if attempts.get("undo") == undo_snapshot else 0
    if crash_count >= MAX_FIRST_STEP_CRASHES:
        cause = f"the trainer died in its first step {crash_count} times"
        _revert_edit(controller, backend, undo_snapshot, cause, keep_policy_file=False)
        path.unlink(missing_ok=True)
        raise EditReverted
    with contextlib.suppress(OSError):
        write_json(path, {"undo": undo_snapshot, "tries": crash_count + 1})
    try:
        yield
        set_undo_snapshot(controller.state.progress, None)
        return
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    finally:
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
    # Outside the `except` block, so that the traceback no longer holds the step's tensors.
    _revert_edit(controller, backend, undo_snapshot, "its first step ran out of memory", keep_policy_file=True)
    raise EditReverted


def _revert_edit(
    controller: TrainingController, backend: TrainerBackend, undo_snapshot: str, cause: str, keep_policy_file: bool
) -> None:
    # Free the device's memory for the restored network.
    backend.state = replace(backend.state, network=backend.state.network.copy("cpu"))
    if backend.state.progress.growth.trial:
        controller.events.log_event("autopilot", f"autopilot: the change is reverted, because {cause}")
        revert_growth(controller, backend)
    else:
        path = get_display_path(controller.run.policy_path)
        message = f"{path}: the edit was reverted, because {cause}. Try a smaller network or `batch`."
        revert_edit(controller, undo_snapshot, message, keep_policy_file)
