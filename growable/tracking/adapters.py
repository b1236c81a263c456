"""The protocol through which a Tracker reads and edits a model, and the factory that selects its implementation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from growable.errors import Refused
from growable.model.architecture import Architecture
from growable.model.state import ModelState
from growable.nn.lstm import LSTM
from growable.nn.outcome import Outcome
from growable.resizing.index_mapping import find_recurrent_modules
from growable.runtime.messages import CullRequest
from growable.surgery.edits import Edit
from growable.tasks.external.state import TrackerState
from growable.tracking.hooks import SampleInputs
from growable.tracking.lstm_adapters import ListedReadersAdapter, TracedReadersAdapter
from growable.tracking.torch_adapter import TorchRNNAdapter


class ModelAdapter(Protocol):
    """Presents the recurrent part of a user's model as an `Architecture` with node metadata."""

    @property
    def saved_modules(self) -> dict[str, nn.Module]:
        """The modules whose state dicts go into a snapshot. The keys are part of the storage format."""

    @property
    def architecture(self) -> Architecture:
        """The layers that the policy describes."""

    @property
    def fingerprint(self) -> object:
        """A value that changes whenever `architecture` does, and is cheap enough to compare at every step."""

    @property
    def stateful_modules(self) -> list[nn.Module]:
        """The modules that may be called with a recurrent state from before an edit."""

    def export_network(self, step: int) -> ModelState:
        """Return the recurrent weights and node metadata, which commands read without the user's code."""

    def restore_around(self, state: TrackerState) -> AbstractContextManager[None]:
        """Return a context in which to load the state dicts of `state`. On exit the adapter matches `state`."""

    def reserve_node_ids(self, next_node_id: int) -> None:
        """Make every new node's id at least `next_node_id`."""

    def measure_nodes(self) -> None:
        """Update each node's usefulness and activation statistics. Does nothing until inputs are available."""

    def apply_edits(self, edits: list[Edit], step: int) -> Outcome:
        """Apply layer `edits` in place. New nodes record `step` as their creation step."""

    def cull_nodes(self, request: CullRequest, step: int) -> Outcome:
        """Replace the nodes that `request` selects, in place."""

    def release_idle_hooks(self) -> None:
        """Remove the hooks that are no longer needed. Called periodically, between steps."""

    def close(self) -> None:
        """Remove all of the adapter's hooks from the model."""


def create_adapter(
    network: nn.Module | None,
    *,
    readers: Sequence[nn.Linear],
    model: nn.Module | None,
    optimizers: list[Optimizer],
    inputs: Any,
    forward: Callable[..., Any] | None,
) -> ModelAdapter:
    """Select the adapter for the arguments of `Tracker`. No other code depends on which one it is."""
    root = network if model is None else model
    if not isinstance(root, nn.Module):
        raise Refused(f"Tracker requires an nn.Module as `network` or `model`; got {type(root).__name__}.")
    if not isinstance(readers, Sequence | nn.ModuleList):
        raise Refused(
            f"`readers` must be a sequence of nn.Linear; got {type(readers).__name__}. "
            "Pass an optimizer as `optimizer=`."
        )
    if isinstance(network, LSTM):
        if model is None or inputs is None:
            return ListedReadersAdapter(network, list(readers), model, optimizers, inputs)
        return TracedReadersAdapter(network, optimizers, SampleInputs(root, inputs, forward))
    for module in root.modules():
        if isinstance(module, LSTM):
            return TracedReadersAdapter(module, optimizers, SampleInputs(root, inputs, forward))
    if not find_recurrent_modules(root):
        raise Refused(f"{type(root).__name__} contains no LSTM, GRU, LSTMCell or GRUCell to track.")
    return TorchRNNAdapter(optimizers, SampleInputs(root, inputs, forward))
