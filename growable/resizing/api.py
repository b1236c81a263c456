"""`growable.resize`, `growable.cull` and `growable.usefulness`."""

import math
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from growable import limits
from growable.errors import Refused
from growable.formatting import format_count, format_suggestion
from growable.nn.lstm import LSTM
from growable.nn.module_sizes import (
    RecurrentModule,
    check_positive_integer,
)
from growable.nn.outcome import Outcome
from growable.nn.owners import Optimizers
from growable.nn.transaction import ParameterTransaction
from growable.policy.planner import get_memory_limit
from growable.resizing.activations import split_large_batches
from growable.resizing.dependency_graph import trace_dependencies
from growable.resizing.growable_lstm import edit_enclosed_lstm, estimate_enclosed_importance
from growable.resizing.index_mapping import (
    IndexLayout,
    IndexRange,
    check_editable,
    find_recurrent_modules,
    get_node_groups,
)
from growable.resizing.operation import ResizeOperation
from growable.resizing.runner import ModelCheckError, ModelRunner, map_float_tensors
from growable.surgery.edits import Edit
from growable.surgery.importance import select_nodes_to_prune
from growable.surgery.remap import NEW_NODE, NodeMapping

ForwardFunction = Callable[..., Any] | None
BYTES_PER_PARAMETER = 32  # the weight, its gradient and two moments, and a second copy of each during the edit
# A Tracker registers a list for each tracked module. Edits append their mappings, so that it can update node ids.
PENDING_NODE_MAPPINGS = WeakKeyDictionary[nn.Module, list[list[NodeMapping]]]()


def resize(
    model: nn.Module,
    name: str,
    width: int,
    *,
    inputs: Any = None,
    optimizer: Optimizers = None,
    distil: float | None = None,
    forward: ForwardFunction = None,
) -> Outcome:
    """Change the width of every layer and direction of a recurrent module, in place, together with its consumers.

    Widening preserves the function. Shrinking removes the least useful nodes, reconstructs their consumers by least
    squares, and distils from the original.

    Args:
        model: The model that contains the module.
        name: The module's name in `model.named_modules()`.
        width: The new number of nodes in each layer and direction.
        inputs: Real data: one batch, or an iterable of batches, of which the first 256 are used. A tuple is a
            call's positional arguments, and a dict whose keys `forward` takes is its keyword arguments.
        optimizer: An optimizer or a list of them, whose state follows the edit. Optimizers that hold the parameters
            are also found without it.
        distil: Seconds of distillation after an inexact edit; an exact one needs none. By default a shrink distils
            for twelve passes over `inputs`, at most 384 steps, and a widening does not.
        forward: A function to call instead of the model, such as `model.encode`.

    Returns:
        The edits made, the relative change of the output on `inputs`, and a converter for recurrent states.

    Raises:
        Refused: If an argument is invalid, or the model uses the nodes in a way that cannot be followed. The model
            and its optimizers are then unchanged.
    """
    return resize_with_runner(lambda: ModelRunner(model, inputs, forward), model, name, width, optimizer, distil)


def resize_with_runner(
    create_runner: Callable[[], ModelRunner],
    model: nn.Module,
    name: str,
    width: int,
    optimizer: Optimizers,
    distil: float | None = None,
) -> Outcome:
    module = _get_recurrent_module(model, name)
    width = check_positive_integer("width", width, limits.MAX_WIDTH)
    _check_distil_seconds(distil)
    if isinstance(module, LSTM):
        seconds = distil if width < module.hidden_size else 0.0  # widening a growable.LSTM is always exact
        with edit_transaction(f'resize "{name}"', model, optimizer) as transaction:
            return edit_enclosed_lstm(transaction, create_runner(), module, partial(module.resize_all, width), seconds)
    if width == module.hidden_size:
        return Outcome([])
    _check_memory(name, module, width)
    with edit_transaction(f'resize "{name}" to {width}', model, optimizer) as transaction:
        operation = _create_operation(transaction, create_runner(), name, module)
        operation.check_unreached_consumers()
        kind = "widen" if width > operation.old_width else "shrink"
        old_width = operation.old_width
        change = operation.widen_modules(width, distil) if kind == "widen" else operation.shrink_modules(width, distil)
        return _build_outcome(
            operation, change, kind, lambda module_name, _: f"{kind} {module_name} from {old_width} to {width}"
        )


def cull(
    model: nn.Module,
    name: str,
    fraction: float,
    *,
    inputs: Any = None,
    optimizer: Optimizers = None,
    distil: float = 0.0,
    forward: ForwardFunction = None,
) -> Outcome:
    """Replace the least useful nodes of each layer and direction of a recurrent module with new ones, in place.

    Args:
        model: The model that contains the module.
        name: The module's name in `model.named_modules()`.
        fraction: The share of the nodes to replace, with 0 < fraction < 1.
        inputs: Real data: one batch, or an iterable of batches, of which the first 256 are used. A tuple is a
            call's positional arguments, and a dict whose keys `forward` takes is its keyword arguments.
        optimizer: An optimizer or a list of them, whose state follows the edit. Optimizers that hold the parameters
            are also found without it.
        distil: Seconds of distillation from the original model after the edit.
        forward: A function to call instead of the model, such as `model.encode`.

    Returns:
        The edits made, the relative change of the output on `inputs`, and a converter for recurrent states.

    Raises:
        Refused: If an argument is invalid, or the model uses the nodes in a way that cannot be followed. The model
            and its optimizers are then unchanged.
    """
    module = _get_recurrent_module(model, name)
    if not (isinstance(fraction, float | int) and 0 < fraction < 1):
        raise Refused(f"The fraction should be between 0 and 1, not {fraction!r}.")
    _check_distil_seconds(distil)
    if isinstance(module, LSTM):
        with edit_transaction(f'cull "{name}"', model, optimizer) as transaction:
            return edit_enclosed_lstm(
                transaction, ModelRunner(model, inputs, forward), module, partial(module.cull, fraction), distil
            )
    node_count = count_nodes_to_cull(module.hidden_size, fraction)
    return replace_nodes(
        ModelRunner(model, inputs, forward),
        name,
        lambda _, importance, outputs: select_nodes_to_prune(importance, outputs, node_count),
        optimizer,
        distil,
    )


def count_nodes_to_cull(width: int, fraction: float) -> int:
    """Return `fraction` of `width`: at least one node, but never all."""
    return min(max(1, round(fraction * width)), width - 1)


def replace_nodes(
    runner: ModelRunner, name: str, select_removed: Callable[..., Tensor], optimizer: Optimizers, distil: float = 0.0
) -> Outcome:
    """`select_removed` takes coupled groups, their importance and their outputs, and returns the indices to replace."""
    module: Any = _get_recurrent_module(runner.model, name)
    with edit_transaction(f'cull "{name}"', runner.model, optimizer) as transaction:
        operation = _create_operation(transaction, runner, name, module)
        operation.check_unreached_consumers()

        def describe_edit(module_name: str, mappings: list[NodeMapping]) -> str:
            source_indices = torch.cat([mapping.source_indices for mapping in mappings])
            return f"replace {int((source_indices == NEW_NODE).sum())} of {len(source_indices)} nodes in {module_name}"

        return _build_outcome(operation, operation.cull_nodes(select_removed, distil), "cull", describe_edit)


def usefulness(model: nn.Module, name: str, *, inputs: Any = None, forward: ForwardFunction = None) -> Tensor:
    """Estimate the importance of each node of a recurrent module for the model's output. No labels are needed.

    Args:
        model: The model that contains the module.
        name: The module's name in `model.named_modules()`.
        inputs: Real data: one batch, or an iterable of batches, of which the first 256 are used. A tuple is a
            call's positional arguments, and a dict whose keys `forward` takes is its keyword arguments.
        forward: A function to call instead of the model, such as `model.encode`.

    Returns:
        A (layers × directions, width) tensor: the squared change of the output if the node were held at its mean,
        divided by the squared output. The narrower layers of a `growable.LSTM` are padded with NaN.

    Raises:
        Refused: If `name` is not a recurrent module, or the model does not run on `inputs`.
    """
    module = _get_recurrent_module(model, name)
    with edit_transaction(f'measure "{name}"', model, None) as transaction:
        runner = ModelRunner(model, inputs, forward)
        if isinstance(module, LSTM):
            return estimate_enclosed_importance(runner, module)
        importance = _create_operation(transaction, runner, name, module).estimate_importance()
        return torch.stack([importance[group] for group in get_node_groups(module)])


@contextmanager
def edit_transaction(action: str, model: nn.Module, optimizer: Optimizers) -> Generator[ParameterTransaction]:
    """Yield a transaction that is rolled back if the block raises. `action` describes the edit in error messages."""
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            ParameterTransaction([model], optimizer) as transaction,
        ):
            yield transaction
    except ModelCheckError as error:
        raise Refused(f"Cannot {action}: {str(error).rstrip('.')}. The model is unchanged.") from None


def get_named_module(model: nn.Module, name: str, module_types: tuple[type, ...], expected: str) -> Any:
    if not isinstance(model, nn.Module):
        raise Refused(f"The model should be an nn.Module. This is a {type(model).__name__}.")
    modules = dict(model.named_modules(remove_duplicate=False))
    if not isinstance(modules.get(name), module_types):
        candidates = [path for path, module in modules.items() if isinstance(module, module_types)]
        cause = (
            f'"{name}" is a {type(modules[name]).__name__}' if name in modules else f'The model has no module "{name}"'
        )
        listed = ", ".join(f'"{path}"' for path in candidates) or "none"
        raise Refused(
            f"{cause}. Expected {expected}, of which the model has {listed}.{format_suggestion(str(name), candidates)}"
        )
    if isinstance(modules[name], nn.RNNBase | nn.RNNCellBase):
        check_editable(name, modules[name])
    return modules[name]


def _get_recurrent_module(model: nn.Module, name: str) -> RecurrentModule | LSTM:
    return get_named_module(model, name, (nn.RNNBase, nn.RNNCellBase, LSTM), "an LSTM, a GRU or one of their cells")


def _check_distil_seconds(seconds: Any) -> None:
    if seconds is not None and not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise Refused(f"`distil` is a time in seconds, not {seconds!r}.")


def _check_memory(name: str, module: RecurrentModule, width: int) -> None:
    scale = width / module.hidden_size
    # A weight's columns scale too, unless they are the module's inputs.
    parameter_count = sum(
        group.parameters[0].numel() * scale ** (2 if group.input_groups else 1) + group.parameters[1].numel() * scale**2
        for group in get_node_groups(module)
    )
    if parameter_count * BYTES_PER_PARAMETER > get_memory_limit():
        required = format_count(parameter_count * BYTES_PER_PARAMETER)
        available = format_count(get_memory_limit())
        raise Refused(
            f'At a width of {width:,}, "{name}" needs about {required}B of memory, and this machine has {available}B.'
        )


def _create_operation(
    transaction: ParameterTransaction, runner: ModelRunner, name: str, module: RecurrentModule
) -> ResizeOperation:
    split_large_batches(runner)
    graph = trace_dependencies(runner)
    if module not in graph.timestep_counts:
        raise ModelCheckError(f'the model does not call "{name}" on these inputs')
    return ResizeOperation(transaction, runner, graph, module)


def _build_outcome(
    operation: ResizeOperation, change: float, kind: str, describe_edit: Callable[[str, list[NodeMapping]], str]
) -> Outcome:
    names = {module: name or "model" for name, module in find_recurrent_modules(operation.runner.model).items()}
    mappings = {
        edited: [operation.mappings[group] for group in get_node_groups(edited)] for edited in operation.modules
    }
    edits = []
    for module, module_mappings in mappings.items():
        edits.append(Edit(kind, describe_edit(names[module], module_mappings), names[module], operation.is_exact))
        PENDING_NODE_MAPPINGS.get(module, []).append(module_mappings)
    for owner, name, multiple in operation.width_attributes:
        path = f"{owner}.{name}".lstrip(".")
        width = operation.modules[0].hidden_size
        edits.append(Edit("attribute", f"set {path} to {multiple * width}"))
    return Outcome(edits, change, create_state_converter(operation.modules[0], mappings[operation.modules[0]]))


def create_state_converter(module: RecurrentModule, mappings: list[NodeMapping]) -> Callable[[Any], Any]:
    """Return a function that applies `mappings`, one for each node group, to the module's h or (h, c)."""
    groups = get_node_groups(module)
    layout = IndexLayout(-1, tuple((IndexRange(group),) for group in groups))

    def convert_tensor(tensor: Tensor) -> Tensor:
        if tensor.shape[-1] != mappings[0].old_width or (len(groups) > 1 and len(tensor) != len(groups)):
            raise Refused(f"This is not a state from before the edit: its shape is {tuple(tensor.shape)}.")
        return layout.remap_tensor(tensor, dict(zip(groups, mappings)))

    return lambda state: map_float_tensors(state, convert_tensor)
