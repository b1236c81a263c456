"""Measures how much an edit changes a user's model's output, and finds the module in which a change starts."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from growable.nn.transaction import ParameterTransaction
from growable.resizing.dependency_graph import DependencyGraph
from growable.resizing.index_mapping import NodeMappings
from growable.resizing.runner import ModelCheckError, ModelRunner, collect_float_tensors, describe_module
from growable.surgery.importance import MASK_MAGNITUDE


def get_rounding_tolerance(tensors: list[Tensor]) -> float:
    """Return the output change that rounding can cause. By default cuDNN multiplies fp32 with a 10-bit mantissa."""
    return max(
        10 * torch.finfo(tensor.dtype).eps if tensor.element_size() < 4 else 5e-3 if tensor.is_cuda else 1e-4
        for tensor in tensors
    )


def compute_relative_distance(pairs: list[tuple[Tensor, Tensor]]) -> float:
    """Return |new - old| / |old| over all (old, new) `pairs`, ignoring masks; infinity if shapes differ."""
    squared_error = squared_norm = 0.0
    for old, new in pairs:
        if old.shape != new.shape:
            return math.inf
        old = old.double()
        new = new.double()
        is_unmasked = old.abs() < MASK_MAGNITUDE
        squared_error += float(torch.where(is_unmasked, new - old, 0).square().sum().nan_to_num(math.inf, math.inf))
        squared_norm += float(torch.where(is_unmasked, old, 0).square().sum())
    return math.sqrt(squared_error / squared_norm if squared_norm else squared_error)


class OutputChecker:
    """Compares a model's outputs with those that it records when it is created, before the edit."""

    def __init__(self, runner: ModelRunner, graph: DependencyGraph) -> None:
        self.runner = runner
        self.graph = graph
        self._original_outputs = runner.compute_outputs()
        if not self._original_outputs[0]:
            raise ModelCheckError(
                "its output has no floating-point tensor. Pass `forward=`, a function that gives the scores"
            )
        self.tolerance = get_rounding_tolerance(
            [
                *self._original_outputs[0],
                *(parameter for parameter in runner.model.parameters() if parameter.is_floating_point()),
            ]
        )

    def compute_change(
        self, mappings: NodeMappings, batch_count: int | None = None, ignore_new_outputs: bool = False
    ) -> float:
        """Return the relative output change on `batch_count` batches. A returned state counts only if alone."""
        inverse_mappings = {group: mapping.invert_mapping() for group, mapping in mappings.items()}
        pairs = []
        for old_outputs, new_outputs in zip(self._original_outputs, self.runner.compute_outputs(batch_count)):
            if len(old_outputs) != len(new_outputs):
                return math.inf
            indices = [index for index in range(len(old_outputs)) if index not in self.graph.outputs] or [0]
            for index in indices:
                new = (
                    self.graph.outputs[index].remap_tensor(new_outputs[index], inverse_mappings)
                    if index in self.graph.outputs
                    else new_outputs[index]
                )
                pairs.append(
                    (
                        old_outputs[index],
                        new[tuple(map(slice, old_outputs[index].shape))] if ignore_new_outputs else new,
                    )
                )
        return compute_relative_distance(pairs)

    def keep_if_better(
        self, transaction: ParameterTransaction, mappings: NodeMappings, change: float, improve: Callable[[], None]
    ) -> float:
        """Call `improve`, and undo it if the output change then exceeds `change`. Return the resulting change."""
        savepoint = transaction.savepoint
        improve()
        if (new_change := self.compute_change(mappings)) <= change:
            return new_change
        transaction.roll_back(savepoint)
        return change

    def check_training_mode(self) -> None:
        """Raise `ModelCheckError` if the model no longer runs in training mode."""
        if self.graph.supports_training_mode:
            with torch.no_grad():
                self.runner(self.runner.batches[0], training=True)

    def find_first_mismatch(self, undo: Callable[[], None]) -> str:
        """Describe the first module whose values differ, other than by permutation, before and after `undo()`."""
        edited_values = self._record_module_values()
        undo()
        for (module, old, is_input), (_, new, _) in zip(self._record_module_values(), edited_values):
            if any(
                _has_different_values(old_tensor, new_tensor, self.tolerance)
                for old_tensor, new_tensor in zip(old, new)
            ):
                name = describe_module(self.runner.model, module)
                return f"what is passed to {name}" if is_input else name
        return describe_module(self.runner.model, self.runner.model)

    def _record_module_values(self) -> list[tuple[nn.Module, list[Tensor], bool]]:
        events = list[tuple[nn.Module, list[Tensor], bool]]()

        def record_values(module: nn.Module, *values: Any) -> None:
            events.append((module, [tensor.clone() for tensor in collect_float_tensors(values[-1])], len(values) == 1))

        with ExitStack() as hooks, suppress(ModelCheckError), torch.no_grad():
            for module in self.runner.model.modules():
                hooks.enter_context(module.register_forward_pre_hook(record_values))
                hooks.enter_context(module.register_forward_hook(record_values))
            self.runner(self.runner.batches[0])
        return events


def _has_different_values(old: Tensor, new: Tensor, tolerance: float) -> bool:
    return (
        old.shape == new.shape
        and compute_relative_distance([(old.flatten().sort()[0], new.flatten().sort()[0])]) > tolerance
    )
