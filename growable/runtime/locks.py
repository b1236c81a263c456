"""The file locks that decide who may change a run. The operating system releases them when their process dies.

The owner lock is held by the trainer, or by a command that serves its own request. A trainer also holds the trainer
lock, so that it waits for such a command but fails immediately if another trainer is running. `is_running` probes
that lock with a shared `flock`, which works on a read-only file system and for concurrent callers.
"""

import fcntl
import os
import time
from collections.abc import Generator
from contextlib import contextmanager
from typing import BinaryIO

from growable.errors import Refused
from growable.paths import RunPaths


def _try_lock(file: BinaryIO, operation: int) -> bool:
    try:
        fcntl.flock(file, operation)
    except BlockingIOError:
        return False
    return True


_OPEN_LOCK_FILES: set[BinaryIO] = set()


@contextmanager
def _open_lock_file(run: RunPaths, name: str) -> Generator[BinaryIO]:
    run.directory.mkdir(parents=True, exist_ok=True)
    with (run.directory / name).open("ab") as file:
        _OPEN_LOCK_FILES.add(file)
        try:
            yield file
        finally:
            _OPEN_LOCK_FILES.discard(file)


def _close_lock_files() -> None:
    """A forked child, such as a data loader's worker, would otherwise hold each lock until it exits."""
    while _OPEN_LOCK_FILES:
        _OPEN_LOCK_FILES.pop().close()


os.register_at_fork(after_in_child=_close_lock_files)


@contextmanager
def acquire_owner_lock(run: RunPaths, wait: bool = False) -> Generator[bool]:
    """Yield whether this process now owns the run."""
    with _open_lock_file(run, "owner.lock") as file:
        yield _try_lock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def create_already_running_error(run: RunPaths) -> Refused:
    return Refused(f"{run.name} is already running. `{run.format_command('stop')}` stops it.")


@contextmanager
def acquire_trainer_lock(run: RunPaths) -> Generator[None]:
    with _open_lock_file(run, "trainer.lock") as file:
        for _ in range(20):  # `is_running` holds the lock briefly
            if _try_lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
                break
            time.sleep(0.01)
        else:
            raise create_already_running_error(run)
        yield


def is_running(run: RunPaths) -> bool:
    try:
        with (run.directory / "trainer.lock").open("rb") as file:
            return not _try_lock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
