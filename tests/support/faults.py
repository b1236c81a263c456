"""Runs the command line with faults injected into its writes: `python tests/support/faults.py MODE ARGUMENT ...`.

`kill N` kills the process at its Nth sync or rename. `full FLAG` fails every sync while the file FLAG exists.
"""

import errno
import itertools
import os
import signal
import sys
from pathlib import Path


def inject_before_writes(fault, patch=setattr):
    """Call `fault` before each system call that makes a write durable or visible."""

    def wrap_function(original):
        def call_with_fault(*args, **kwargs):
            fault()
            return original(*args, **kwargs)

        return call_with_fault

    for name in ("fsync", "rename", "replace"):
        patch(os, name, wrap_function(getattr(os, name)))


def raise_disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


if __name__ == "__main__":
    from growable import serialization
    from growable.checkpoint import store
    from growable.cli.main import run_program

    mode = sys.argv.pop(1)
    argument = sys.argv.pop(1)
    if mode == "kill":
        counter = itertools.count(1)
        inject_before_writes(lambda: next(counter) == int(argument) and os.kill(os.getpid(), signal.SIGKILL))
    else:
        serialization.sync_path = store.sync_path = lambda path: Path(argument).exists() and raise_disk_full()
    run_program()
