"""Crash-safe file writes, and typed values from JSON."""

import contextlib
import fcntl
import json
import os
import shutil
import uuid
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter


def sync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync does not flush the drive's cache
            with contextlib.suppress(OSError):  # some file systems do not support it
                fcntl.fcntl(descriptor, full_sync)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the content of `path`. After a failure or a crash it has either the old or the new content."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        if path.exists():
            shutil.copymode(path, temporary_path)
        sync_path(temporary_path)
        temporary_path.replace(path)
        sync_path(path.parent)
    except OSError as error:
        error.filename = str(path)  # otherwise the error names no file, or the temporary one
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value))


def read_json(path: Path) -> Any:
    """Return the value in an optional JSON file, or None if the file is missing or invalid."""
    try:
        return json.loads(path.read_bytes())
    except OSError, ValueError:
        return None


def has_free_space(directory: Path, byte_count: int) -> bool:
    """Check this before an optional write, so that the remaining disk space is left for snapshots."""
    try:
        return shutil.disk_usage(directory).free > byte_count
    except OSError:
        return False


def expand_user(path: str | Path) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, treat `~notes.txt` as a file name instead of raising an error."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


_get_type_adapter = cache(TypeAdapter)


def decode_value[T](value_type: type[T], value: Any) -> T:
    """Convert parsed JSON to `value_type`. Raise `ValueError` if it does not match that type."""
    return _get_type_adapter(value_type).validate_python(value)  # type: ignore[arg-type]
