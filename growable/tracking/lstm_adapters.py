"""The `ModelAdapter` implementations for a `growable.LSTM`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from growable.errors import Refused
from growable.model.architecture import Architecture
from growable.model.forward import TensorDict
from growable.model.state import AVERAGE, ModelState
from growable.nn.input_buffer import capture_inputs
from growable.nn.lstm import LSTM
from growable.nn.outcome import Outcome
from growable.resizing.api import edit_transaction
from growable.resizing.dependency_graph import trace_dependencies
from growable.resizing.growable_lstm import edit_enclosed_lstm, find_consumers
from growable.runtime.messages import CullRequest
from growable.surgery.edits import Edit, compute_edited_architecture
from growable.surgery.importance import ActivationCache, compute_activation_statistics
from growable.tasks.external.state import TrackerState
from growable.tracking.hooks import SampleInputs


class GrowableLSTMAdapter(ABC):
    """The logic that does not depend on how the LSTM's readers and inputs are obtained."""

    def __init__(self, lstm: LSTM, optimizers: list[Optimizer]) -> None:
        self._lstm = lstm
        self._optimizers = optimizers
        # By layer name: the nodes at the last measurement, and the statistics that it produced.
        self._measured_nodes: dict[str, TensorDict] = {}
        self._statistics: dict[str, TensorDict] = {}

    @abstractmethod
    def _get_readers_and_inputs(self) -> tuple[Sequence[nn.Linear], Any]:
        """Return the modules that read the LSTM's output, and its inputs; None selects its most recent ones."""

    @abstractmethod
    def _run_edit(self, edit_method: Callable[..., Outcome], is_shrink: bool = False) -> Outcome:
        """Call an edit method of the LSTM with its readers, optimizers and inputs.

        If `is_shrink`, an adapter that can call the whole model also distils, as `growable.resize` does.
        """

    @property
    def architecture(self) -> Architecture:
        return self._lstm.architecture

    @property
    def fingerprint(self) -> object:
        return self._lstm.architecture

    @property
    def stateful_modules(self) -> list[nn.Module]:
        return [self._lstm]

    def export_network(self, step: int) -> ModelState:
        model_state = self._lstm.to_model_state()
        nodes = dict(model_state.nodes)
        for name, measured in self._measured_nodes.items():
            if name in nodes and torch.equal(nodes[name]["id"].cpu(), measured["id"]):
                nodes[name] = nodes[name] | self._statistics[name]
        return replace(model_state, tensor_groups={AVERAGE: model_state.weights}, nodes=nodes, step=step)

    @contextmanager
    def restore_around(self, state: TrackerState) -> Generator[None]:
        """The LSTM's state dict contains its node ids, so only the statistics are restored here."""
        yield
        self._measured_nodes = state.network.nodes
        self._statistics = state.network.nodes

    def reserve_node_ids(self, next_node_id: int) -> None:
        self._lstm.reserve_node_ids(next_node_id)

    def measure_nodes(self) -> None:
        readers, inputs = self._get_readers_and_inputs()
        try:
            batches = self._lstm.get_calibration_batches(inputs, torch.float32)
        except Refused:  # the LSTM has not been called yet
            return
        model_state = self._lstm.to_model_state().map_tensors(
            lambda tensor: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)
        )
        activations = ActivationCache(model_state, lambda: batches)
        statistics = {
            layer.name: compute_activation_statistics(activations.get_activations(layer.name), layer.every)
            for layer in model_state.architecture.layers
        }
        if unmeasured_layers := [name for name, nodes in model_state.nodes.items() if not nodes["measured"].any()]:
            usefulness = self._lstm.estimate_importance(inputs, readers)
            for name in unmeasured_layers:
                statistics[name] = statistics[name] | {"usefulness": usefulness[name]}
        self._measured_nodes = model_state.nodes
        self._statistics = statistics

    def apply_edits(self, edits: list[Edit], step: int) -> Outcome:
        self._lstm.reserve_node_ids(0, step)
        # Distillation pairs old and new layers by name, so it applies only if nothing but widths changes.
        is_shrink = {edit.kind for edit in edits} - {"widen"} == {"shrink"}
        return self._run_edit(partial(self._lstm.apply_edits, edits), is_shrink)

    def cull_nodes(self, request: CullRequest, step: int) -> Outcome:
        self._lstm.reserve_node_ids(0, step)
        return self._run_edit(partial(self._lstm.cull, request.fraction, request.ids))


class ListedReadersAdapter(GrowableLSTMAdapter):
    """A `growable.LSTM` whose readers the user lists. The enclosing `model` is saved, but never called."""

    def __init__(
        self, lstm: LSTM, readers: list[nn.Linear], model: nn.Module | None, optimizers: list[Optimizer], inputs: Any
    ) -> None:
        super().__init__(lstm, optimizers)
        self.saved_modules: dict[str, nn.Module] = {
            "lstm": lstm,
            "readers": nn.ModuleList(readers),
            "model": nn.Identity() if model is None else model,
        }
        self._readers = readers
        self._inputs = inputs

    def _get_readers_and_inputs(self) -> tuple[Sequence[nn.Linear], Any]:
        return self._readers, self._inputs

    def _run_edit(self, edit_method: Callable[..., Outcome], is_shrink: bool = False) -> Outcome:
        return edit_method(readers=self._readers, optimizer=self._optimizers, inputs=self._inputs)

    def apply_edits(self, edits: list[Edit], step: int) -> Outcome:
        old_widths = _get_output_widths(self.architecture)
        new_widths = _get_output_widths(compute_edited_architecture(self.architecture, edits))
        if not self._readers and new_widths != old_widths:
            raise Refused(
                f"The edit changes the LSTM's output widths from {old_widths} to {new_widths}, but `readers` is empty. "
                "Pass `readers` or the whole model to the Tracker."
            )
        return super().apply_edits(edits, step)

    def release_idle_hooks(self) -> None:
        """This adapter registers no hooks."""

    def close(self) -> None:
        """This adapter registers no hooks."""


class TracedReadersAdapter(GrowableLSTMAdapter):
    """A `growable.LSTM` inside a model. Tracing finds its readers, and edits are verified on the model's output."""

    def __init__(self, lstm: LSTM, optimizers: list[Optimizer], samples: SampleInputs) -> None:
        super().__init__(lstm, optimizers)
        self.saved_modules: dict[str, nn.Module] = {"lstm": lstm, "model": samples.model}
        self._samples = samples

    def _get_readers_and_inputs(self) -> tuple[Sequence[nn.Linear], Any]:
        if self._samples.is_empty:
            return (), None
        runner = self._samples.create_runner()
        readers = find_consumers(runner, trace_dependencies(runner), self._lstm)[0]
        with capture_inputs(self._lstm) as input_buffer:
            runner.compute_outputs()
        return readers, input_buffer

    def _run_edit(self, edit_method: Callable[..., Outcome], is_shrink: bool = False) -> Outcome:
        with edit_transaction("edit the LSTM", self._samples.model, self._optimizers) as transaction:
            runner = self._samples.create_runner()
            return edit_enclosed_lstm(transaction, runner, self._lstm, edit_method, None if is_shrink else 0.0)

    def release_idle_hooks(self) -> None:
        self._samples.stop_capture_if_full()

    def close(self) -> None:
        self._samples.stop_capture()


def _get_output_widths(architecture: Architecture) -> list[int]:
    return [architecture.get_width(name) for name in architecture.readout.reads]
