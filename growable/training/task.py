"""The protocols between the trainer and a kind of data. Each package in `growable.tasks` implements them.

`Task` and `Dataset` are required. The `Supports` protocols are optional, and callers test for them with `isinstance`.
"""

from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

from torch import Tensor

from growable.checkpoint.store import Arrays, Record
from growable.data.file_cursor import FileCursor
from growable.model.architecture import Architecture
from growable.model.forward import DropoutFunction, FunctionalModel, LayerOutput
from growable.model.state import ModelState
from growable.paths import RunPaths
from growable.policy.parser import PolicyDocument
from growable.policy.schema import Policy
from growable.surgery.edits import Edit
from growable.training.task_spec import TrainingSpec

DataCursor = tuple[int, int]  # where the next batch starts; only the dataset interprets it
Examples = Any  # a range of a task's data; the trainer uses only its length


class Batch(NamedTuple):
    """Each tensor is (timesteps, sequences, ...), on the CPU."""

    inputs: Tensor
    targets: Tensor
    loss_mask: Tensor  # (timesteps, sequences); false for warm-up, padding and unknown targets


class TaskHead(Protocol):
    """A network's input encoding and loss. They depend only on its weights, so any rank can run them."""

    @staticmethod
    def encode_inputs(model: FunctionalModel, inputs: Tensor, /) -> Tensor:
        """Map `Batch.inputs` to (timesteps, sequences, network inputs), in the dtype of `model`."""

    @staticmethod
    def get_embedding_rows(inputs: Tensor, /) -> dict[str, Tensor]:
        """Return the rows of each sparse embedding that `encode_inputs` sums: (timesteps, sequences, any count)."""

    @staticmethod
    def compute_summed_loss(
        model: FunctionalModel,
        outputs: dict[str, LayerOutput],
        targets: Tensor,
        loss_mask: Tensor,
        /,
        dropout: DropoutFunction | None = None,
    ) -> Tensor:
        """Return the scalar to backpropagate."""

    @staticmethod
    def compute_losses(model: FunctionalModel, outputs: dict[str, LayerOutput], targets: Tensor, /) -> Tensor:
        """Return (timesteps, sequences) losses, for evaluation."""


class Task(TaskHead, Protocol):
    """An immutable value: what a snapshot keeps of the data, so that only training needs the files."""

    name: ClassVar[str]
    spec: ClassVar[TrainingSpec]

    @property
    def validation(self) -> Sized: ...
    @property
    def excerpt(self) -> Sized:
        """A sample of the training data."""

    @property
    def validation_id(self) -> str:
        """Losses are comparable only where this is equal."""

    @property
    def io_architecture(self) -> Architecture:
        """The inputs, embeddings and outputs that the task needs, with no layers between them."""

    def create_batches(
        self, examples: Examples, size: int | None, sequence_length: int, warmup_length: int, /
    ) -> Sequence[Batch]:
        """Return about `size` timesteps of `examples`, or all of them if `size` is None."""

    def adapt_network(self, network: ModelState, previous: Self, seed: int) -> tuple[ModelState, list[Edit]]:
        """Return a copy of `network`, which was made for `previous`, with this task's `io_architecture`."""

    def format_preview(self, network: ModelState, precision: str) -> str:
        """Return a few lines of predictions that show how training is going."""

    def get_passage(
        self, size: int, spread: bool, sample_from: ModelState | None = None
    ) -> tuple[Sequence[str], Batch]:
        """Return validation data on which to show activations, with a label for each unmasked timestep.

        With `sample_from`, that network's redacted sample replaces validation text.
        """

    def pack(self) -> tuple[Record, Arrays]: ...
    @classmethod
    def unpack(cls, record: Record, arrays: Arrays) -> Self:
        """Remove the task's own entries from `arrays`, and return the task."""

    @classmethod
    def load_dataset(
        cls, document: PolicyDocument, run: RunPaths, cache_directory: Path, previous: PreviousData | None, /
    ) -> Dataset: ...
    @staticmethod
    def compute_signature(document: PolicyDocument, run: RunPaths) -> str:
        """Return a value that changes when a training file does."""


@runtime_checkable
class SupportsReadoutInitialization(Protocol):
    def initialize_readout(self, network: ModelState, previous: Any = None) -> None:
        """Initialize the readout from the data, in place; given a `previous` task, only the outputs that it lacked."""


@runtime_checkable
class SupportsFineTuning(Protocol):
    def to_source_task(self) -> Task:
        """Return a copy with only what `compute_loss_on` needs of its `source`."""

    def compute_loss_on(self, source: Any, network: ModelState) -> float:
        """Return the loss of `network`, made for this task, on the validation data of `source`, of the same class."""


@runtime_checkable
class SupportsIntervalCalibration(Protocol):
    def calibrate_intervals(self, network: ModelState, calibrate: bool) -> float:
        """Return the selection margin: how much of the validation loss's improvement may be sampling noise.

        With `calibrate`, also adjust the prediction intervals of `network`, in place.
        """


@runtime_checkable
class SupportsRedaction(Protocol):
    def redact(self, sample: str) -> str:
        """Return `sample`, a result of `format_preview`, without the spans that reproduce the user's data."""


@runtime_checkable
class SupportsPlots(Protocol):
    def create_plots(self, model: FunctionalModel) -> list[dict[str, Any]]:
        """Return predictions beside the observed values, for the report."""


@runtime_checkable
class SupportsInputImportance(Protocol):
    def compute_input_usefulness(self, model: FunctionalModel) -> dict[str, float]:
        """Return the rise in validation loss when each optional input is held at its mean."""


class Dataset(Protocol):
    """The loaded training data."""

    @property
    def task(self) -> Task: ...
    @property
    def size(self) -> int:
        """In timesteps."""

    @property
    def checksum(self) -> str: ...
    @property
    def signature(self) -> str:
        """The result of `Task.compute_signature` from before the files were read."""

    @property
    def cursors(self) -> Sequence[FileCursor]:
        """One for each file that was read. The reloader uses them to tell an append from a rewrite."""

    @property
    def novelty(self) -> float:
        """The fraction of the data that the run had not read before."""

    @property
    def item_length(self) -> float:
        """The mean length of sequences that each start from a zero state; 0 if the state is carried across batches."""

    @property
    def warnings(self) -> Sequence[str]: ...
    def compute_baselines(self) -> dict[str, float]:
        """Return the validation loss of each of `TaskSpec.baselines`."""

    def next_batch(self, cursor: DataCursor, batch_size: int, window: int, seed: int) -> tuple[Batch, DataCursor]:
        """A pure function of its arguments, so that a resumed run reads the same batches."""


@runtime_checkable
class SupportsOnlineEvaluation(Protocol):
    """A `Dataset` whose new rows can be scored before the network trains on them."""

    def evaluate_new_rows(self, model: FunctionalModel) -> tuple[int, Mapping[str, float]]:
        """Return the number of timesteps later than any that the run had, and on those "loss" and each baseline's."""


class PreviousData(NamedTuple):
    """What a run already has when `Task.load_dataset` is called.

    Attributes:
        task: The run's current task. The new one extends its vocabulary or columns, and respects its validation split.
        policy: The policy under which `task` was made.
        reusable: The live dataset. If it suits the new policy, it may be reused without checking the files.
        is_other_run: `task` belongs to a fine-tuning source, whose data is unrelated.
        extendable: The live dataset, loaded under the same `data` settings, with all of its `cursors` intact.
            `load_dataset` may read only new files and the bytes after each cursor, or ignore it and read everything.
            Only the reloader sets it, in a background thread: training keeps reading `extendable`, and the result may
            be discarded, so what `extendable` returns must not change. A discarded result is never used again. If the
            reloader finds that consumed bytes were modified, it loads again without `extendable`.
        is_growing: A writer may be in the middle of a line, so an unterminated last line must be left out. Once the
            files stop changing, the reloader loads again without it if any cursor is short of the end of its file.
    """

    task: Task
    policy: Policy
    reusable: Dataset | None = None
    is_other_run: bool = False
    extendable: Dataset | None = None
    is_growing: bool = False


class TaskRegistry(Protocol):
    """Implemented by the module `growable.tasks`."""

    def parse_policy(self, text: str, path: Path, task: str | None = None) -> PolicyDocument: ...
    def get_task_class(self, name: str) -> type[Task]: ...
