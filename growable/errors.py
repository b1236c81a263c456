"""The user-facing errors."""

from pathlib import Path


class GrowableError(Exception):
    """An operation failed for the reason in the message. The command line exits with status 1."""


class Refused(GrowableError, ValueError):
    """The input is invalid, and nothing was changed. The command line exits with status 2."""


class PolicyError(Refused):
    """A setting in a policy file was refused. `cause` is the message without its location."""

    def __init__(self, path: Path, line: int, cause: str, setting: str | None = None) -> None:
        super().__init__(path, line, cause, setting)
        self.path = path
        self.line = line
        self.cause = cause
        self.setting = setting  # a dotted key such as "data.train", if `cause` does not name it

    def __str__(self) -> str:
        setting = f"{self.setting}: " if self.setting else ""
        return f"{self.path}:{self.line}: {setting}{self.cause}"


class CorruptSnapshotError(GrowableError):
    """A snapshot does not match its checksums."""


def is_out_of_memory(error: Exception) -> bool:
    """torch reports a failed CPU allocation as a plain `RuntimeError`, so this matches the message text."""
    fragments = ("allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(fragment in str(error) for fragment in fragments)


def to_user_error(error: Exception) -> GrowableError:
    """Convert `error` to a `GrowableError` whose message can be shown without a traceback."""
    if isinstance(error, GrowableError):
        return error
    if isinstance(error, OSError) and error.filename:
        return GrowableError(f"{error.filename}: {error.strerror}.")
    if is_out_of_memory(error):
        return Refused("There is not enough free memory for this.")
    return GrowableError(str(error) if isinstance(error, OSError) else f"Unexpected {type(error).__name__}: {error}")
