"""The file-based request protocol. It needs no network port, and works on a shared file system.

A request file's suffix is its state: `.ask` when posted, `.taken` when claimed by the owner, `.reply` when answered.
"""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from growable.errors import GrowableError
from growable.paths import RunPaths
from growable.runtime.locks import acquire_owner_lock
from growable.runtime.messages import REQUEST_TYPES, CullRequest, ErrorReply, Reply, Request, get_request_kind
from growable.serialization import decode_value, read_json, write_json

# By run and thread id. A thread that owns a run, such as a Tracker's loop, would deadlock waiting for its own reply.
IN_PROCESS_SERVERS: dict[tuple[RunPaths, int], Callable[[Any], Any]] = {}


def get_request_directory(run: RunPaths) -> Path:
    return run.directory / "requests"


def post_request(run: RunPaths, request: Request[Any], path: Path | None = None) -> Path:
    path = path or _create_request_path(run)
    write_json(path, {"kind": get_request_kind(type(request)), **asdict(request)})
    return path


def _create_request_path(run: RunPaths) -> Path:
    return get_request_directory(run) / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.ask"


def read_reply[R](path: Path, request: Request[R]) -> R | None:
    """Return the reply to the request at `path`, or None if it is still pending. Raise an error reply."""
    if (reply := read_json(path.with_suffix(".reply"))) is None:
        return None
    if "raise" in reply:
        raise ErrorReply(reply["raise"], reply["refused"]).to_error()
    return decode_value(request.reply_type, reply)


def send_request[R](
    run: RunPaths, request: Request[R], serve: Callable[[], R], on_poll: Callable[[], None] = lambda: None
) -> R:
    """Return the owner's reply. If the run has no owner, this process becomes the owner and calls `serve`."""
    if serve_in_process := IN_PROCESS_SERVERS.get((run, threading.get_ident())):
        return serve_in_process(request)
    path = _create_request_path(run)
    request_paths = [path.with_suffix(suffix) for suffix in (".ask", ".taken", ".reply")]
    try:
        while True:
            with acquire_owner_lock(run) as is_owner:
                if (reply := read_reply(path, request)) is not None:
                    return reply
                if is_owner:
                    # A cull is the only request that is unsafe to repeat.
                    if isinstance(request, CullRequest) and path.with_suffix(".taken").exists():
                        raise GrowableError(
                            "The trainer died during the cull. `growable log` shows whether it was done."
                        )
                    return serve()
            if not any(request_path.exists() for request_path in request_paths):
                post_request(run, request, path)
            on_poll()
            time.sleep(0.02)
    finally:
        for request_path in request_paths:
            with contextlib.suppress(OSError):
                request_path.unlink()


def list_pending_requests(run: RunPaths) -> Iterator[tuple[Path, Request[Any]]]:
    for path in sorted(get_request_directory(run).glob("*.ask")):
        if (fields := read_json(path)) is None:
            continue
        try:
            request = decode_value(REQUEST_TYPES[fields["kind"]], fields)
        except ValueError, KeyError, TypeError:
            if claim_request(path):
                write_reply(
                    path, ErrorReply("The trainer is of another version, and does not know this request. Restart it.")
                )
        else:
            yield path, request


def claim_request(path: Path) -> bool:
    """Claim a request atomically, so that it is executed at most once. Return False if it is gone."""
    try:
        path.rename(path.with_suffix(".taken"))
    except OSError:
        return False
    return True


def write_reply(path: Path, reply: Reply) -> None:
    """Overwrite the request file, which needs no free disk space, and then rename it."""
    fields = {"raise": reply.message, "refused": reply.refused} if isinstance(reply, ErrorReply) else asdict(reply)
    with contextlib.suppress(OSError):  # the client has exited
        with path.with_suffix(".taken").open("r+b") as file:
            file.write(json.dumps(fields).encode())
            file.truncate()
        path.with_suffix(".taken").rename(path.with_suffix(".reply"))


def clear_requests(run: RunPaths) -> None:
    """Delete requests that may be stale. A client that is still waiting posts its request again."""
    get_request_directory(run).mkdir(parents=True, exist_ok=True)
    for path in get_request_directory(run).glob("*.ask"):
        path.unlink(missing_ok=True)
