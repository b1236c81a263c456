"""The interfaces that `RunController` needs from a model backend and from the loop that trains it."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol, Self

from growable.checkpoint.metadata import SnapshotMetadata
from growable.checkpoint.store import Arrays, Record
from growable.errors import Refused
from growable.model.architecture import Architecture
from growable.policy.parser import Document
from growable.policy.schema import CullSettings, SnapshotSettings
from growable.runtime.edit_evaluation import EditEvaluation
from growable.runtime.messages import CullRequest, TryRequest
from growable.runtime.status import RunStatus
from growable.surgery.edits import Edit


class ChangeCause(Enum):
    """Why a state is changed. `event` is the journal's event name and the snapshots' reason."""

    EDIT = "edit"
    CULL = "cull"
    ROLLBACK = "rollback"
    PIN = "pin"
    TRY = "try"
    AUTOPILOT = "autopilot"
    CULL_RULE = "cull rule"
    DATA = "data"
    DIVERGENCE = "divergence"
    OVERFITTING = "memorising"

    @property
    def event(self) -> str:
        return "cull" if self is ChangeCause.CULL_RULE else self.value

    @property
    def is_recovery(self) -> bool:
        """Whether it only reverts training steps, so that `growable log` has no edit to list."""
        return self in (ChangeCause.DIVERGENCE, ChangeCause.OVERFITTING)

    @property
    def needs_undo_snapshot(self) -> bool:
        """Whether snapshots are taken before and after it. The other causes can occur every few seconds."""
        return not self.is_recovery and self not in (ChangeCause.CULL_RULE, ChangeCause.DATA)

    @property
    def is_evaluated(self) -> bool:
        return self in (ChangeCause.EDIT, ChangeCause.CULL, ChangeCause.AUTOPILOT)

    @property
    def rewrites_policy(self) -> bool:
        return self in (ChangeCause.ROLLBACK, ChangeCause.PIN, ChangeCause.TRY)


class StoredState(Protocol):
    """The contents of a snapshot, except for the policy."""

    @property
    def architecture(self) -> Architecture: ...
    @property
    def parameters(self) -> int: ...
    @property
    def step(self) -> int: ...
    @property
    def next_node_id(self) -> int: ...
    @property
    def validation_id(self) -> str: ...
    @property
    def required_snapshots(self) -> frozenset[str]:
        """The snapshots that this state may still be reverted to automatically."""

    def copy(self) -> Self: ...
    def pack(self) -> tuple[Record, Arrays]: ...
    def compute_validation_loss(self) -> float | None: ...


class OwnerPolicy(Protocol):
    """The part of a policy that `RunController` applies itself."""

    @property
    def cull(self) -> CullSettings | None: ...
    @property
    def snapshots(self) -> SnapshotSettings: ...


@dataclass(frozen=True)
class StateChange[S: StoredState]:
    state: S
    edits: list[Edit] = field(default_factory=list)
    losses: tuple[float, float] | None = None  # before and after, on the same data
    is_sampled: bool = False  # whether `losses` cover only a sample of the validation data
    output_change: float | None = None  # relative change of the output, for a model without a loss function


class ModelBackend[S: StoredState, P: OwnerPolicy](Protocol):
    """The trainer's state, or a user's model. Only `commit_change` installs what the `prepare_` methods return."""

    @property
    def state(self) -> S:
        """The live state, not a copy."""

    @property
    def step(self) -> int: ...
    def preserve_state(self) -> S:
        """Return the live state in a form that the `prepare_` methods leave unchanged."""

    def parse_policy(self, text: str) -> Document[P]: ...
    def create_state(self) -> tuple[S, Document[P]]: ...
    def unpack_state(self, record: Record, arrays: Arrays) -> S: ...
    def install_state(self, state: S, document: Document[P]) -> None: ...
    def reserve_node_ids(self, next_node: int) -> None:
        """Give new nodes ids of at least `next_node`."""

    def prepare_policy_change(self, before: Document[P], after: Document[P]) -> StateChange[S]:
        """Return the live state, edited to match the policy `after`."""

    def prepare_cull(self, document: Document[P], request: CullRequest, by_rule: bool) -> StateChange[S]: ...
    def start_edit_evaluation(
        self, before: S, change: StateChange[S], cause: ChangeCause, undo: str, entry: str
    ) -> EditEvaluation | None:
        """Start evaluating `change`, which lies between the snapshots `undo` and `entry`.

        Return the evaluation of the previous edit, if this change ends it.
        """

    def prepare_restore(self, state: S, document: Document[P]) -> StateChange[S]:
        """Prepare `state`, loaded from a snapshot, to become the live state."""

    def build_status(self, loss: float | None) -> RunStatus: ...
    def annotate_snapshot(self, entry: SnapshotMetadata, state: S) -> Record:
        """Return a snapshot's optional fields, such as a sample. Called in the writer thread."""

    def initialize_writer_thread(self) -> None:
        """Called once in the writer thread, before anything else."""

    def on_event(self, total_steps: int, message: str) -> None: ...
    def close(self) -> None: ...


class LoopCallbacks:
    """The training loop's callbacks. The defaults suit a loop that has no state of its own to update."""

    @property
    def is_searching(self) -> bool:
        return False

    @property
    def trial_name(self) -> str | None:
        """The name of the draft that the architecture search is training."""
        return None

    @property
    def search_progress(self) -> float | None:
        """The completed fraction of the architecture search."""
        return None

    def prepare_for_snapshot(self) -> bool:
        """Called before the state is saved or changed. Return False if it had diverged and was reverted."""
        return True

    def on_commit(self, cause: ChangeCause) -> Any:
        """Called after every change of state, before anything else happens.

        It may return an immutable copy of the new state, which the snapshot then shares. Otherwise it returns None.
        """

    def on_snapshot_written(self, entry: SnapshotMetadata) -> None:
        """Called in the writer thread."""

    def start_search(self, request: TryRequest) -> None:
        """Start or join an architecture search. Its result is passed to `RequestServer.finish_search`."""
        raise Refused("This run is trained by a loop of your own, so growable cannot run trials on it.")

    def stop(self) -> None:
        raise Refused("This run is trained by a loop of your own. Stop that program instead.")
