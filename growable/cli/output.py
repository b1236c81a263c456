"""A command's result type, and the functions that print it with control characters escaped."""

import math
import sys
from dataclasses import dataclass
from typing import Any, TextIO

from growable.formatting import escape_controls


class OutputClosedError(Exception):
    """The process that reads the output, such as `head`, has closed the pipe."""


@dataclass
class CommandOutput:
    value: Any = None  # for --json
    text: str = ""
    error_text: str = ""  # for standard error
    exit_status: int = 0
    as_json: bool = False
    is_verbatim: bool = False  # see `print_output`

    def __post_init__(self) -> None:
        self.value = _replace_non_finite(self.value)


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinities, which JSON lacks, by None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_output(text: str, stream: TextIO | None = None, end: str = "\n", verbatim: bool = False) -> None:
    """Print `text` with control characters escaped. A `verbatim` text, such as a sample, is escaped only on a TTY."""
    stream = stream or sys.stdout
    try:
        print(text if verbatim and not stream.isatty() else escape_controls(text), file=stream, end=end, flush=True)
    except BrokenPipeError:
        raise OutputClosedError from None


def print_warning(text: str) -> None:
    print_output(text, sys.stderr)
