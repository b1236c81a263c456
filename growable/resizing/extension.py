"""`growable.add_inputs` and `growable.add_outputs`."""

from typing import Any

import torch
from torch import Tensor, nn

from growable import limits
from growable.errors import Refused
from growable.nn.lstm import LSTM
from growable.nn.module_sizes import check_positive_integer
from growable.nn.outcome import Outcome
from growable.nn.owners import Optimizers
from growable.nn.transaction import ParameterTransaction
from growable.resizing.api import ForwardFunction, edit_transaction, get_named_module
from growable.resizing.dependency_graph import DependencyGraph
from growable.resizing.index_mapping import get_node_groups
from growable.resizing.output_checker import OutputChecker
from growable.resizing.runner import ModelCheckError, ModelRunner, map_float_tensors
from growable.surgery.edits import Edit
from growable.surgery.remap import extend_indices, remap_role

INPUT_MODULE_TYPES = (nn.RNNBase, nn.RNNCellBase, LSTM, nn.Linear, nn.Conv1d, nn.Embedding)


def add_inputs(
    model: nn.Module,
    name: str,
    count: int,
    *,
    optimizer: Optimizers = None,
    inputs: Any = None,
    forward: ForwardFunction = None,
) -> Outcome:
    """Append input features to a module, in place. Their weights start at zero, which preserves the function.

    Args:
        model: The model that contains the module.
        name: The module's name in `model.named_modules()`. It is a recurrent module, an `nn.Linear`, an `nn.Conv1d`,
            or an `nn.Embedding`, which gets more symbols.
        count: The number of features to append.
        optimizer: An optimizer or a list of them, whose state follows the edit. Optimizers that hold the parameters
            are also found without it.
        inputs: Batches as for `resize`, with or without the new features. If given, the edited model is checked.
        forward: A function to call instead of the model, such as `model.encode`. It requires `inputs`.

    Returns:
        The edit made.

    Raises:
        Refused: If an argument is invalid, or the check fails. The model is then unchanged.
    """
    module = get_named_module(
        model, name, INPUT_MODULE_TYPES, "a recurrent module, an nn.Linear, an nn.Conv1d or an nn.Embedding"
    )
    count = check_positive_integer("count", count, limits.MAX_WIDTH)
    with edit_transaction(f'add inputs to "{name}"', model, optimizer) as transaction:
        runner = _create_runner(model, inputs, forward)
        checker = _try_create_checker(runner)
        old_size = 0
        if isinstance(module, LSTM):
            old_size = module.input_size
            with transaction.enclose_edits():
                module.add_inputs(count)
        elif isinstance(module, nn.Embedding):
            _append_rows(transaction, name, module, count)
        else:
            if getattr(module, "groups", 1) > 1:
                raise Refused(
                    f'"{name}" is a grouped convolution, whose groups must all have the same number of inputs.'
                )
            if isinstance(module, nn.RNNBase | nn.RNNCellBase):
                weights = [group.parameters[0] for group in get_node_groups(module) if not group.input_groups]
            else:
                weights = [_get_plain_weight(name, module)]
            for weight in weights:
                old_size = weight.shape[1]
                _extend_parameter(transaction, weight, 1, count, zeros=True)
        if runner and checker:  # the inputs lack the new features; appending them must not change the output

            def append_features(tensor: Tensor) -> Tensor:
                return (
                    torch.cat([tensor, tensor.new_ones(*tensor.shape[:-1], count)], -1)
                    if tensor.shape[-1:] == (old_size,)
                    else tensor
                )

            runner.batches = [map_float_tensors(batch, append_features) for batch in runner.batches]
            _check_output_unchanged(checker)
        elif runner:
            runner.compute_outputs()
    return Outcome([Edit("inputs", f"add {count} to the inputs of {name or 'model'}", name)])


def add_outputs(
    model: nn.Module,
    name: str,
    count: int,
    *,
    optimizer: Optimizers = None,
    inputs: Any = None,
    forward: ForwardFunction = None,
) -> Outcome:
    """Append outputs to an `nn.Linear`, in place. An embedding that is tied to it grows too.

    Each new output starts as the mean of the old ones, so a new class is never the most probable before training.

    Args:
        model: The model that contains the module.
        name: The module's name in `model.named_modules()`.
        count: The number of outputs to append.
        optimizer: An optimizer or a list of them, whose state follows the edit. Optimizers that hold the parameters
            are also found without it.
        inputs: Batches as for `resize`. If given, the edited model is checked.
        forward: A function to call instead of the model, such as `model.encode`. It requires `inputs`.

    Returns:
        The edit made, and the relative change of the old outputs on `inputs`, which a softmax makes nonzero.

    Raises:
        Refused: If an argument is invalid, or the edited model fails on `inputs`. The model is then unchanged.
    """
    module = get_named_module(model, name, (nn.Linear,), "an nn.Linear")
    count = check_positive_integer("count", count, 1 << 24)
    with edit_transaction(f'add outputs to "{name}"', model, optimizer) as transaction:
        runner = _create_runner(model, inputs, forward)
        checker = runner and OutputChecker(runner, DependencyGraph())
        _append_rows(transaction, name, module, count)
        # A softmax moves some probability to the new classes, so the old outputs can change.
        change = checker.compute_change({}, ignore_new_outputs=True) if checker else 0.0
    is_exact = not checker or change <= checker.tolerance
    return Outcome([Edit("outputs", f"add {count} to the outputs of {name or 'model'}", name, is_exact)], change)


def _create_runner(model: nn.Module, inputs: Any, forward: ForwardFunction) -> ModelRunner | None:
    if inputs is None and forward is not None:
        raise Refused("`forward` is only called on `inputs`, which is missing. Pass both, or neither.")
    return None if inputs is None else ModelRunner(model, inputs, forward)


def _get_plain_weight(name: str, module: nn.Module) -> Tensor:
    if (weight := module._parameters.get("weight")) is None:
        raise Refused(
            f'"{name}" computes its weight from other tensors, as weight_norm and prune do. Remove that first.'
        )
    return weight


def _append_rows(transaction: ParameterTransaction, name: str, module: nn.Module, count: int) -> None:
    """Append `count` rows to the weight of `module`, and to the bias of every module that shares that weight."""
    weight = _get_plain_weight(name, module)
    biases = [getattr(owner, "bias", None) for owner in transaction.parameter_owners.get_modules(weight)]
    for parameter in dict.fromkeys([weight, *(bias for bias in biases if bias is not None)]):
        _extend_parameter(transaction, parameter, 0, count, zeros=False)


def _extend_parameter(transaction: ParameterTransaction, parameter: Tensor, axis: int, count: int, zeros: bool) -> None:
    tensors_by_role = transaction.read_parameter(parameter)
    indices = extend_indices(parameter.shape[axis], parameter.shape[axis] + count)
    for role, tensor in tensors_by_role.items():
        tensors_by_role[role] = remap_role(tensor, indices, axis, role, 0 if zeros else tensor.mean(axis, keepdim=True))
    transaction.write_parameter(parameter, tensors_by_role, tied=not axis)


def _try_create_checker(runner: ModelRunner | None) -> OutputChecker | None:
    try:
        return OutputChecker(runner, DependencyGraph()) if runner else None
    except ModelCheckError:
        return None


def _check_output_unchanged(checker: OutputChecker) -> None:
    if (change := checker.compute_change({})) > checker.tolerance:
        raise ModelCheckError(
            f"new features change the output by {change:.2g} of its norm. Another module reads them too"
        )
