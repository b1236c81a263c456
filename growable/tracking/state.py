"""Saves and restores the objects that a user's training depends on: modules, optimizers and schedulers."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from growable.errors import Refused
from growable.migrations.state_dicts import migrate_tracker_state_dicts
from growable.nn.module_sizes import WidthAttribute, find_width_attributes
from growable.nn.owners import ParameterOwners, get_optimizer_parameters
from growable.nn.transaction import ParameterTransaction
from growable.resizing.index_mapping import find_recurrent_modules
from growable.resizing.loading import resize_and_load

EXTERNAL_MODULES_KEY = "loose"  # stored in snapshots; holds what the optimizers train outside the given modules


class TrainingObjects:
    """Any other parameter that an optimizer trains is saved too, with the buffers of the module that owns it."""

    def __init__(self, modules: dict[str, nn.Module], optimizers: list[Optimizer], schedulers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._schedulers = schedulers
        external_modules = nn.ModuleList(_find_external_modules(modules, optimizers))
        self._root = nn.ModuleDict({**modules, EXTERNAL_MODULES_KEY: external_modules})

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self._root.parameters())

    @property
    def optimizer_settings(self) -> dict[str, float | int | str | None]:
        """The type and learning rate of the first optimizer."""
        if not self._optimizers:
            return {}
        optimizer = self._optimizers[0]
        return {"learning_rate": float(optimizer.param_groups[0].get("lr") or 0), "optimizer": type(optimizer).__name__}

    def collect_state_dicts(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self._root.named_parameters()}
        optimizers = [
            {
                "kind": type(optimizer).__name__,
                "names": [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups],
                **optimizer.state_dict(),
            }
            for optimizer in self._optimizers
        ]
        return {
            "model": dict(self._root.state_dict()),
            "attributes": [[*attribute, path] for path, attribute in self._find_width_attributes()],
            "optimizers": optimizers,
            "schedulers": [
                {"kind": type(scheduler).__name__, "state": scheduler.state_dict()} for scheduler in self._schedulers
            ],
        }

    def _find_width_attributes(self) -> Iterator[tuple[str, WidthAttribute]]:
        """Yield each recurrent module's path with each attribute that equals a multiple of its width."""
        for path, module in find_recurrent_modules(self._root).items():
            for attribute in find_width_attributes(self._root, module):
                yield path, attribute

    def load_state_dicts(self, state_dicts: dict[str, Any]) -> list[str]:
        """Return a warning for each value that the snapshot overrides, and for each object that it cannot restore."""
        state_dicts = migrate_tracker_state_dicts(state_dicts)
        warnings = self._load_modules(state_dicts["model"], state_dicts["attributes"])
        for optimizer, saved in zip(self._optimizers, state_dicts["optimizers"]):
            warnings += self._load_optimizer(optimizer, saved)
        for scheduler, saved in zip(self._schedulers, state_dicts["schedulers"]):
            type_name = type(scheduler).__name__
            if saved["kind"] in (None, type_name):
                scheduler.load_state_dict(saved["state"])
            else:
                warnings.append(f"the snapshot's scheduler is {saved['kind']}, so {type_name} was not restored")
        return warnings

    def _load_modules(self, state_dict: dict[str, Any], saved_attributes: list[Any]) -> list[str]:
        saved_names = {key.partition(".")[0] for key in state_dict}
        modules = nn.ModuleDict({name: module for name, module in self._root.items() if name in saved_names})
        if "model" not in modules and "readers" in saved_names - modules.keys():
            raise Refused(
                "The snapshot contains only an LSTM and its readers. "
                "Pass those as `network` and `readers`, and the whole model as `model=`."
            )
        state_dict = {key: value for key, value in state_dict.items() if key.partition(".")[0] in modules}
        # An attribute that matches a module's width both in the snapshot and now is assumed to store that width.
        width_attributes = [
            (path, attribute)
            for path, attribute in self._find_width_attributes()
            if [*attribute, path] in saved_attributes
        ]
        with torch.inference_mode(False), ParameterTransaction([self._root], self._optimizers) as transaction:
            transaction.check_not_distributed()
            resize_and_load(transaction, modules, state_dict)
            for path, (owner_path, name, multiplier) in width_attributes:
                width = find_recurrent_modules(self._root)[path].hidden_size
                transaction.set_attribute(self._root.get_submodule(owner_path), name, multiplier * width)
        if any(name not in saved_names and module.state_dict() for name, module in self._root.items()):
            return ["the snapshot contains only part of the model; the other modules are unchanged"]
        return []

    def _load_optimizer(self, optimizer: Optimizer, saved: dict[str, Any]) -> list[str]:
        """Matches state by parameter name. Each group keeps its identity, because the user may hold a reference."""
        groups = optimizer.param_groups
        type_name = type(optimizer).__name__
        if saved["kind"] not in (None, type_name) or len(groups) != len(saved["param_groups"]):
            return [f"the snapshot's optimizer has another type or group count, so {type_name} was not restored"]
        saved_states = self._match_optimizer_states(optimizer, saved)
        state_dict = optimizer.state_dict()
        states = {
            index: saved_states.get(parameter, state_dict["state"].get(index))
            for index, parameter in enumerate(get_optimizer_parameters(optimizer))
        }
        state_dict["state"] = {index: state for index, state in states.items() if state}
        warnings = []
        for group, saved_group in zip(state_dict["param_groups"], saved["param_groups"]):
            settings = {key: value for key, value in saved_group.items() if key not in ("params", "param_names")}
            warnings += [
                f"{key} was restored to {value} from {group[key]}"
                for key, value in settings.items()
                if key in group and key != "initial_lr" and not _is_same_setting(group[key], value)
            ]
            group.update(settings)
        optimizer.load_state_dict(state_dict)
        for group, loaded_group in zip(groups, optimizer.param_groups):
            group.update(loaded_group)
        optimizer.param_groups = groups
        return warnings

    def _match_optimizer_states(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[Tensor | None, Any]:
        """Return the saved state of each parameter. Unnamed entries go to the external parameters, in order."""
        parameters = dict(self._root.named_parameters(remove_duplicate=False))
        external_parameters = set(self._root[EXTERNAL_MODULES_KEY].parameters())
        unnamed_parameters = (
            parameter for parameter in get_optimizer_parameters(optimizer) if parameter in external_parameters
        )
        return {
            parameters.get(name) if name else next(unnamed_parameters, None): saved["state"].get(index)
            for names, group in zip(saved["names"], saved["param_groups"])
            for name, index in zip(names, group["params"])
        }


def _find_external_modules(modules: dict[str, nn.Module], optimizers: list[Optimizer]) -> list[nn.Module]:
    """Return the owners of the parameters that `optimizers` train outside `modules`."""
    known_parameters = {parameter for module in modules.values() for parameter in module.parameters()}
    optimized_parameters = dict.fromkeys(
        parameter for optimizer in optimizers for parameter in get_optimizer_parameters(optimizer)
    )
    external_parameters = [parameter for parameter in optimized_parameters if parameter not in known_parameters]
    if not external_parameters:
        return []
    owner_index = ParameterOwners(external_parameters)
    owners = [
        next(iter(owner_index.get_modules(parameter)), None) or nn.ParameterList([parameter])
        for parameter in external_parameters
    ]
    return list(dict.fromkeys(owners))


def _is_same_setting(current: Any, saved: Any) -> bool:
    if isinstance(current, Tensor) or isinstance(saved, Tensor):
        return bool(torch.as_tensor(current).cpu() == saved)
    return current == saved
