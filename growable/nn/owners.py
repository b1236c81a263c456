"""Finds the optimizers, modules and distributed wrappers that hold a user's parameters."""

import gc
from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from typing import Any

from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from growable.errors import Refused

Optimizers = Optimizer | Sequence[Optimizer] | None


def to_optimizer_list(optimizer: Optimizers) -> list[Optimizer]:
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    for item in optimizers:
        if not (hasattr(item, "param_groups") and hasattr(item, "state")):
            raise Refused(f"`optimizer` is a torch optimizer or a list of them, not a {type(item).__name__}.")
    return optimizers


def get_optimizer_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ParameterOwners:
    """The optimizers and modules that hold some parameters.

    torch keeps no reference from a parameter to its owners, so they are found among the garbage collector's objects.
    """

    def __init__(self, parameters: Iterable[Tensor], explicit_optimizers: Optimizers = None) -> None:
        self._parameters = set(parameters)
        instances = _find_live_instances(Optimizer, nn.Module)
        candidates = [
            *to_optimizer_list(explicit_optimizers),
            *(
                instance
                for instance in instances
                if isinstance(instance, Optimizer) and vars(instance).get("param_groups")
            ),
        ]
        # A wrapper, such as Lightning's, shares the state of the optimizer within it.
        optimizers_by_state = {
            id(candidate.state): candidate
            for candidate in candidates
            if self._parameters.intersection(get_optimizer_parameters(candidate))
        }
        self.optimizers = list(optimizers_by_state.values())
        self._modules_by_parameter: dict[Tensor, dict[int, nn.Module]] = {}
        for module in instances:
            module_parameters = vars(module).get("_parameters", {})
            for parameter in self._parameters.intersection(module_parameters.values()):
                self._modules_by_parameter.setdefault(parameter, {})[id(module_parameters)] = module

    def get_modules(self, parameter: Tensor) -> list[nn.Module]:
        """Return the modules that hold `parameter`; more than one if it is tied."""
        return list(self._modules_by_parameter.get(parameter, {}).values())


def check_not_distributed(parameters: Collection[Tensor]) -> None:
    def is_wrapped() -> bool:
        wrappers = [
            instance for instance in _find_live_instances(DistributedDataParallel) if "_modules" in vars(instance)
        ]
        return any(parameter in parameters for wrapper in wrappers for parameter in wrapper.parameters())

    if distributed.is_available() and distributed.is_initialized() and is_wrapped():
        gc.collect()  # a deleted wrapper may still be in a reference cycle
        if is_wrapped():
            raise Refused(
                "The model is wrapped in DistributedDataParallel, which cannot follow an edit. Delete the wrapper, "
                "make the same edit on every rank with the same seed and inputs, and wrap the model again."
            )


def _find_live_instances(*classes: type) -> list[Any]:
    """Return every live instance of `classes` and their subclasses."""
    all_classes = set[type]()
    frontier = set(classes)
    while frontier:
        all_classes |= frontier
        frontier = set[type]().union(*(base.__subclasses__() for base in frontier))
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # frozen objects are not listed
    objects = gc.get_objects()
    instances = list(compress(objects, map(all_classes.__contains__, map(type, objects))))
    if was_frozen:
        gc.freeze()
    return instances
