"""The size attributes of torch's modules and of users' own, which must follow an edit of their weights."""

import re
from collections.abc import Collection
from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from growable.errors import Refused
from growable.model.architecture import GATE_COUNTS

RecurrentModule = nn.RNNBase | nn.RNNCellBase
WIDTH_NAME_PATTERN = re.compile(r"hid|units|nodes|width|^h(_|$)|(rnn|lstm|gru|state|cell)_?(size|dim)", re.IGNORECASE)


def check_positive_integer(name: str, value: Any, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= maximum:
        raise Refused(f"The {name} should be a whole number from 1 to {maximum:,}, not {value!r}.")
    return int(value)


def get_cell_type(module: RecurrentModule) -> str:
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        return "lstm"
    return "gru" if isinstance(module, nn.GRU | nn.GRUCell) else "tanh"


def update_size_attributes(module: nn.Module) -> None:
    """Set the size attributes of a torch module, such as `in_features`, from the shapes of its weights."""
    weight = module._parameters.get("weight")
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        input_weight = module.weight_ih if isinstance(module, nn.RNNCellBase) else module.weight_ih_l0
        assert isinstance(input_weight, Tensor)
        module.input_size = input_weight.shape[1]
        module.hidden_size = len(input_weight) // GATE_COUNTS.get(get_cell_type(module), 1)
    elif isinstance(module, _NormBase):
        module.num_features = len(next(tensor for tensor in (weight, module.running_mean) if tensor is not None))
    elif weight is None:
        return
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = weight.shape
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        module.num_embeddings, module.embedding_dim = weight.shape
    elif isinstance(module, _ConvNd):
        channels = len(weight), weight.shape[1] * module.groups
        module.out_channels, module.in_channels = channels[::-1] if module.transposed else channels
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        module.normalized_shape = tuple(weight.shape)
    elif isinstance(module, nn.GroupNorm):
        module.num_channels = len(weight)
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(weight)


class WidthAttribute(NamedTuple):
    """An integer attribute of a user's module, such as `hidden_size`, that may be a multiple of a recurrent width."""

    module_path: str
    name: str
    multiple: int


def find_width_attributes(model: nn.Module, module: RecurrentModule) -> list[WidthAttribute]:
    """Return the attributes of the modules that enclose `module` whose values are multiples of its width."""
    direction_count = 1 + getattr(module, "bidirectional", False)
    layer_count = getattr(module, "num_layers", 1)
    multiples = {
        module.hidden_size * multiple: multiple for multiple in (direction_count * layer_count, direction_count, 1)
    }
    torch_attributes = {"hidden_size", "input_size", "num_layers", "proj_size"}
    return [
        WidthAttribute(path, name, multiples[value])
        for path, owner in model.named_modules()
        if any(inner is module for inner in owner.modules())
        for name, value in vars(owner).items()
        if type(value) is int
        and value in multiples
        and name[0] != "_"
        and not (owner is module and name in torch_attributes)
    ]


def filter_width_attributes_by_name(
    model: nn.Module, resized_modules: Collection[RecurrentModule], attributes: list[WidthAttribute]
) -> list[WidthAttribute]:
    """Return the `attributes` that are named like a width, and cannot refer to a module outside `resized_modules`."""
    widths = {module.hidden_size for module in resized_modules}

    def is_shared(owner_path: str) -> bool:
        submodules = model.get_submodule(owner_path).modules()
        return any(
            isinstance(submodule, nn.RNNBase | nn.RNNCellBase)
            and submodule not in resized_modules
            and submodule.hidden_size in widths
            for submodule in submodules
        )

    return [
        attribute
        for attribute in attributes
        if WIDTH_NAME_PATTERN.search(attribute.name) and not is_shared(attribute.module_path)
    ]
