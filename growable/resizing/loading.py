"""`growable.load_state_dict`: loads a checkpoint whose sizes differ from those of the model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from growable.errors import Refused
from growable.model.state import WEIGHTS
from growable.nn.module import RecurrentLayers
from growable.nn.module_sizes import filter_width_attributes_by_name, find_width_attributes, update_size_attributes
from growable.nn.transaction import ParameterTransaction
from growable.resizing.dependency_graph import LAYER_NORM_TYPES
from growable.resizing.index_mapping import count_directions, find_recurrent_modules


def load_state_dict(model: nn.Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """Resize a model to a checkpoint's shapes, and load the checkpoint. Each parameter stays the same object.

    Args:
        model: The model to load into. It has the checkpoint's modules, in any sizes.
        state: The result of `state_dict()`.
        strict: Whether the keys of `state` must equal the model's, as in `nn.Module.load_state_dict`.

    Returns:
        The result of `nn.Module.load_state_dict`, with `missing_keys` and `unexpected_keys`.

    Raises:
        Refused: If `state` is not a mapping, a tensor has a different number of dimensions, or `strict` is set and
            the keys differ.
    """
    if not isinstance(state, Mapping):
        raise Refused(f"The state should be what `state_dict()` gives, not a {type(state).__name__}.")
    with torch.inference_mode(False), ParameterTransaction([model]) as transaction:
        return resize_and_load(transaction, model, state, strict)


def resize_and_load(
    transaction: ParameterTransaction, model: nn.Module, state: Mapping[str, Any], strict: bool = True
) -> Any:
    if strict:
        _check_keys(_exclude_growable_entries(model, model.state_dict()), _exclude_growable_entries(model, state))
    resize_to_checkpoint(transaction, model, state)
    return model.load_state_dict(state, strict)


def _exclude_growable_entries(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state` without the entries of each `growable.LSTM`, which adopts a saved architecture by itself."""
    modules = model.named_modules(remove_duplicate=False)
    prefixes = tuple(f"{path}." if path else "" for path, module in modules if isinstance(module, RecurrentLayers))
    return {key: value for key, value in state.items() if not key.startswith(prefixes)}


def resize_to_checkpoint(transaction: ParameterTransaction, model: nn.Module, state: Mapping[str, Any]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    current_state = _exclude_growable_entries(model, model.state_dict(keep_vars=True))
    widths = {
        module: (module.hidden_size, find_width_attributes(model, module))
        for module in find_recurrent_modules(model).values()
    }
    first_keys = {
        module: next(
            (entry_key for entry_key, item in current_state.items() if item is next(module.parameters(), None)), ""
        )
        for module in widths
    }
    resized_modules = [
        item for item, key in first_keys.items() if key in state and len(state[key]) != len(current_state[key])
    ]
    width_attributes = {
        module: filter_width_attributes_by_name(model, resized_modules, widths[module][1]) for module in resized_modules
    }
    for key, tensor in current_state.items():
        saved = state.get(key)
        if (
            isinstance(tensor, Tensor)
            and isinstance(saved, Tensor)
            and not nn.parameter.is_lazy(tensor)
            and saved.shape != tensor.shape
        ):
            path, _, name = key.rpartition(".")
            if saved.dim() != tensor.dim():
                raise Refused(
                    f"{key} has the shape {tuple(saved.shape)} in the checkpoint, and {tuple(tensor.shape)} here."
                )
            if isinstance(tensor, nn.Parameter):
                transaction.write_parameter(tensor, {WEIGHTS: saved}, tied=True)
            else:
                transaction.set_attribute(modules[path], name, saved.to(tensor, copy=True))
                update_size_attributes(modules[path])
    for module, attributes in width_attributes.items():
        for owner, name, multiple in attributes:
            transaction.set_attribute(model.get_submodule(owner), name, multiple * module.hidden_size)
        for norm in (item for item in modules.values() if isinstance(item, LAYER_NORM_TYPES) and item.weight is None):
            if norm.normalized_shape == (widths[module][0] * count_directions(module),):
                transaction.set_attribute(norm, "normalized_shape", (module.hidden_size * count_directions(module),))


def _check_keys(current: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for keys, source in ((current.keys() - set(saved), "checkpoint"), (set(saved) - current.keys(), "model")):
        if keys:
            listed = ", ".join(sorted(keys)[:3])
            if len(keys) > 3:
                listed += f" and {len(keys) - 3} more"
            raise Refused(f"The {source} has no {listed}. Sizes may differ between the two, but their modules may not.")
