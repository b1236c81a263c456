"""Edits a `growable.LSTM` inside a user's model: finds its consumers, and verifies each edit on the whole model."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from growable.model.architecture import Architecture
from growable.nn.hidden_state import is_compatible_state
from growable.nn.input_buffer import capture_inputs
from growable.nn.lstm import LSTM
from growable.nn.outcome import Outcome
from growable.nn.transaction import ParameterTransaction
from growable.resizing.activations import get_prediction_tensors, split_large_batches
from growable.resizing.dependency_graph import (
    DependencyGraph,
    LSTMOutputProxy,
    check_unreached_consumers,
    trace_dependencies,
)
from growable.resizing.distillation import Distiller
from growable.resizing.index_mapping import NodeGroup
from growable.resizing.output_checker import OutputChecker
from growable.resizing.runner import ModelCall, ModelCheckError, ModelRunner, describe_module
from growable.surgery.remap import NodeMapping, match_node_ids


def find_consumers(runner: ModelRunner, graph: DependencyGraph, lstm: LSTM) -> tuple[list[nn.Linear], list[nn.Module]]:
    """Return the linear modules that read exactly the output of `lstm`, and its other consumers."""
    owners: dict[Tensor, nn.Module] = {
        parameter: module for module in runner.model.modules() for parameter in module.parameters(recurse=False)
    }
    linear_consumers = list[nn.Linear]()
    other_consumers = list[nn.Module]()
    for location, layout in (*graph.consumers.items(), *graph.per_node_modules.items()):
        if any(_is_output_of(group, lstm) for group in layout.groups):
            module: Any = owners[location] if isinstance(location, Tensor) else location
            if isinstance(module, nn.Linear) and module.in_features == lstm.output_size:
                linear_consumers.append(module)
            else:
                other_consumers.append(module)
    return linear_consumers, other_consumers


def edit_enclosed_lstm(
    transaction: ParameterTransaction,
    runner: ModelRunner,
    lstm: LSTM,
    edit_method: Callable[..., Outcome],
    distil: float | None = 0.0,
) -> Outcome:
    """Call `operate(readers=…, inputs=…)`, an edit method of `lstm`, and check the result on the whole model.

    An inexact edit then distils from the original for `distil` seconds, or if None for the default number of passes.
    """
    if distil != 0:
        split_large_batches(runner)
    graph = trace_dependencies(runner)
    readers, other_consumers = find_consumers(runner, graph, lstm)
    with capture_inputs(lstm) as input_buffer:
        checker = OutputChecker(runner, graph)
    if distil != 0:
        distiller = Distiller(runner, partial(_run_batch, runner, graph, lstm))
        importance = lstm.estimate_importance(input_buffer, readers)
    old_ids = {layer.name: lstm.node_ids(layer.name) for layer in lstm.layers}
    old_architecture = lstm.architecture
    old_output_ids = _get_output_ids(lstm)
    with transaction.enclose_edits():
        outcome = edit_method(readers=readers, inputs=input_buffer)
    is_output_changed = not torch.equal(old_output_ids, _get_output_ids(lstm))
    if is_output_changed:
        if other_consumers:
            consumer = describe_module(runner.model, other_consumers[0])
            raise ModelCheckError(f"{consumer} reads a growable.LSTM, whose consumers must be plain nn.Linear modules")
        check_unreached_consumers(runner.model, graph, [len(old_output_ids)])
    transaction.set_attribute(
        runner, "batches", [_convert_state_arguments(batch, old_architecture, outcome) for batch in runner.batches]
    )
    checker.check_training_mode()
    if readers:
        change = checker.compute_change({})
        if math.isinf(change) or (outcome.exact and change > checker.tolerance):
            mismatch = checker.find_first_mismatch(transaction.roll_back)
            raise ModelCheckError(f"the edit changes the output by {change:.2g} of its norm. It starts in {mismatch}")
    else:  # the model returns the nodes themselves, so its output may have other columns now
        runner.compute_outputs()
        change = outcome.change
    if distil != 0 and not outcome.exact:
        output_groups = {
            group for layout in graph.outputs.values() for group in layout.groups if _is_output_of(group, lstm)
        }
        output_mappings = dict.fromkeys(output_groups, _match_nodes(old_output_ids, _get_output_ids(lstm)))
        undistilled_change = change if readers else checker.compute_change(output_mappings)
        if math.isfinite(undistilled_change):
            mappings = {name: _match_nodes(ids, lstm.node_ids(name)) for name, ids in old_ids.items()}
            modules = [lstm, *readers] if is_output_changed else [lstm]
            parameters: list[Tensor] = list(nn.ModuleList(modules).parameters())
            run_distillation = partial(
                distiller.distil_parameters, transaction, parameters, mappings, importance, distil
            )
            change = checker.keep_if_better(transaction, output_mappings, undistilled_change, run_distillation)
        elif distil:
            raise ModelCheckError(
                f"{distil=} needs an output that can be compared, and the edit changes the output's shape"
            )
    return replace(outcome, change=change)


def _is_output_of(group: NodeGroup, lstm: LSTM) -> bool:
    return isinstance(group.module, LSTMOutputProxy) and group.module.lstm is lstm


def _get_output_ids(lstm: LSTM) -> Tensor:
    return torch.cat([lstm.node_ids(name) for name in lstm.architecture.readout.reads])


def _match_nodes(old_ids: Tensor, new_ids: Tensor) -> NodeMapping:
    return NodeMapping(len(old_ids), match_node_ids(old_ids, new_ids))


def _run_batch(
    runner: ModelRunner, graph: DependencyGraph, lstm: LSTM, batch: ModelCall
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Return the model's outputs, and the (timesteps, nodes) activations of each layer of `lstm`."""
    with capture_inputs(lstm) as input_buffer:
        input_buffer.captured_outputs = []
        outputs = get_prediction_tensors(graph, runner(batch))
    names = [layer.name for layer in lstm.layers] if input_buffer.captured_outputs else []
    return outputs, {
        name: torch.cat(
            [layer_outputs[name].expand_to_timesteps().flatten(0, 1) for layer_outputs in input_buffer.captured_outputs]
        )
        for name in names
    }


def _convert_state_arguments(value: Any, old_architecture: Architecture, outcome: Outcome) -> Any:
    """Return the call arguments `value` with each state that fits `old_architecture` converted by `outcome`."""
    if type(value) is dict:
        return {key: _convert_state_arguments(item, old_architecture, outcome) for key, item in value.items()}
    if type(value) not in (tuple, list):
        return value
    is_pair = len(value) == 2 and all(isinstance(item, Tensor) and item.dim() > 1 for item in value)
    if is_pair and is_compatible_state(old_architecture, value):
        return outcome.carry(value)
    return type(value)(_convert_state_arguments(item, old_architecture, outcome) for item in value)


def estimate_enclosed_importance(runner: ModelRunner, lstm: LSTM) -> Tensor:
    """Return the (layers, width) importance of the nodes of `lstm`. Narrower layers are padded with NaN."""
    readers = find_consumers(runner, trace_dependencies(runner), lstm)[0]
    with capture_inputs(lstm) as input_buffer:
        runner.compute_outputs()
    importance = lstm.estimate_importance(input_buffer, readers)
    return nn.utils.rnn.pad_sequence([importance[layer.name] for layer in lstm.layers], True, math.nan)
