"""The requests that commands send to a run's owner, and its replies."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from growable.checkpoint.retention import add_tag, delete_named_snapshots, remove_tag
from growable.checkpoint.store import CheckpointStore
from growable.errors import GrowableError, Refused
from growable.surgery.edits import Edit


@dataclass(frozen=True)
class EditResult:
    """The result of a committed change."""

    edits: list[Edit]
    loss_before: float | None = None
    loss_after: float | None = None
    pause_seconds: float = 0.0
    snapshot: str | None = None  # the undo snapshot
    kept_aside: str | None = None  # the backup of a rewritten policy file that had unapplied edits
    output_change: float | None = None  # of a user's own model, relative to the output's norm
    deferred: bool = False  # whether it is applied only when that model's training loop next starts


@dataclass(frozen=True)
class SnapshotResult:
    id: str
    step: int
    tag: str | None
    moved_from: str | None = None  # the snapshot that had the tag until now


@dataclass(frozen=True)
class TagResult:
    id: str
    tag: str
    moved_from: str | None = None


@dataclass(frozen=True)
class ForgetResult:
    forgotten: list[str]


@dataclass(frozen=True)
class RollbackResult:
    id: str
    step: int
    snapshot: str  # the undo snapshot
    latest: str
    kept_aside: str | None = None


@dataclass(frozen=True)
class PinResult:
    policy: str
    design: str
    snapshot: str
    kept_aside: str | None = None


@dataclass(frozen=True)
class TrialResult:
    name: str
    validation_loss: float | None  # None if it diverged
    noise: float
    parameters: int
    seconds: float
    steps: int
    snapshot: str | None


@dataclass(frozen=True)
class SearchResult:
    winner: str
    trials: list[TrialResult]
    rounds: int
    snapshot: str  # the undo snapshot
    kept_aside: str | None = None


@dataclass(frozen=True)
class StopResult:
    pass


@dataclass(frozen=True)
class ErrorReply:
    message: str
    refused: bool = False

    @staticmethod
    def from_error(error: Exception) -> ErrorReply:
        return ErrorReply(str(error), isinstance(error, Refused))

    def to_error(self) -> GrowableError:
        return (Refused if self.refused else GrowableError)(self.message)


SEARCH_INTERRUPTED = ErrorReply("The architecture search was interrupted. The same command resumes it.")
Reply = (
    EditResult
    | SnapshotResult
    | TagResult
    | ForgetResult
    | RollbackResult
    | PinResult
    | SearchResult
    | StopResult
    | ErrorReply
)


@dataclass(frozen=True)
class Request[R]:
    """A request whose reply has the type `R`."""

    reply_type: ClassVar[type[Any]]


@dataclass(frozen=True)
class ApplyRequest(Request[EditResult]):
    reply_type = EditResult


@dataclass(frozen=True)
class CullRequest(Request[EditResult]):
    reply_type = EditResult
    fraction: float = 0.0
    ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class SnapshotRequest(Request[SnapshotResult]):
    reply_type = SnapshotResult
    tag: str | None = None


@dataclass(frozen=True)
class TagRequest(Request[TagResult]):
    reply_type = TagResult
    snapshot: str
    tag: str


@dataclass(frozen=True)
class UntagRequest(Request[TagResult]):
    reply_type = TagResult
    tag: str


@dataclass(frozen=True)
class ForgetRequest(Request[ForgetResult]):
    reply_type = ForgetResult
    snapshots: tuple[str, ...]


@dataclass(frozen=True)
class RollbackRequest(Request[RollbackResult]):
    reply_type = RollbackResult
    snapshot: str


@dataclass(frozen=True)
class PinRequest(Request[PinResult]):
    reply_type = PinResult


@dataclass(frozen=True)
class TryRequest(Request[SearchResult]):
    reply_type = SearchResult
    drafts: tuple[tuple[str, str], ...]  # (path, text) of each draft
    seconds: float
    origin: str = "latest"


@dataclass(frozen=True)
class StopRequest(Request[StopResult]):
    reply_type = StopResult


def get_request_kind(request_type: type[Request[Any]]) -> str:
    """Return the `kind` field of a request file, such as "apply" for `ApplyRequest`."""
    return request_type.__name__.removesuffix("Request").lower()


REQUEST_TYPES = {get_request_kind(request_type): request_type for request_type in Request.__subclasses__()}


def serve_history_request(
    store: CheckpointStore, request: TagRequest | UntagRequest | ForgetRequest, pinned_ids: Collection[str]
) -> TagResult | ForgetResult:
    if isinstance(request, ForgetRequest):
        return ForgetResult(delete_named_snapshots(store, request.snapshots, pinned_ids))
    if isinstance(request, UntagRequest):
        return TagResult(remove_tag(store, request.tag), request.tag)
    snapshot_id, previous_id = add_tag(store, request.snapshot, request.tag)
    return TagResult(snapshot_id, request.tag, previous_id)
