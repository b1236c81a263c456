"""Changes a user's parameters in place, together with their gradients and optimizer state, with rollback."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from growable.errors import Refused
from growable.model.forward import TensorDict
from growable.model.state import WEIGHTS
from growable.nn.module_sizes import (
    update_size_attributes,
)
from growable.nn.owners import (
    Optimizers,
    ParameterOwners,
    check_not_distributed,
    get_optimizer_parameters,
    to_optimizer_list,
)
from growable.surgery.remap import EXTRA_OPTIMIZER_SUFFIX, get_initial_moment, is_weight_role

GRADIENT = "gradient"
FACTORED_MOMENT_AXES = {"row_var": -1, "col_var": -2}  # Adafactor's moments, and the axis that each is averaged over


class ParameterTransaction:
    """An undo log of parameter changes, rolled back if the `with` block raises. Parameters keep their identity."""

    def __init__(self, modules: Iterable[nn.Module], optimizer: Optimizers = None) -> None:
        self._explicit_optimizers = to_optimizer_list(optimizer)
        self._undo_actions = list[Callable[[], object]]()
        self._parameter_names: dict[Tensor, str] = {
            parameter: name for module in modules for name, parameter in module.named_parameters()
        }

    @cached_property
    def parameter_owners(self) -> ParameterOwners:
        self.check_not_distributed()
        return ParameterOwners(self._parameter_names, self._explicit_optimizers)

    def check_not_distributed(self) -> None:
        check_not_distributed(self._parameter_names)

    def __enter__(self) -> ParameterTransaction:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is not None:
            self.roll_back()

    @property
    def savepoint(self) -> int:
        return len(self._undo_actions)

    def roll_back(self, savepoint: int = 0) -> None:
        """Undo all changes since the `savepoint` property had the value `savepoint`."""
        while len(self._undo_actions) > savepoint:
            self._undo_actions.pop()()

    @contextmanager
    def dry_run(self) -> Generator[None]:
        savepoint = self.savepoint
        try:
            yield
        finally:
            self.roll_back(savepoint)

    @contextmanager
    def enclose_edits(self) -> Generator[None]:
        """Make each `growable.LSTM` edit in the block part of this transaction, so that a later failure undoes it."""
        with ENCLOSING_TRANSACTION.set(self):
            yield

    def set_attribute(self, owner: object, name: str, value: Any) -> None:
        self._undo_actions.append(partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def read_parameter(self, parameter: Tensor) -> TensorDict:
        """Return the value of `parameter`, its gradient and its elementwise optimizer moments, by role."""
        tensors_by_role = {WEIGHTS: parameter.detach()}
        if parameter.grad is not None and not parameter.grad.is_sparse:
            tensors_by_role[GRADIENT] = parameter.grad.detach()
        for optimizer, role_suffix in self._get_optimizers(parameter):
            moments = _get_moments(optimizer.state.get(parameter, {}), parameter)
            tensors_by_role |= {
                name + role_suffix: value.detach().expand_as(parameter) for name, value in moments.items()
            }
        return tensors_by_role

    def write_parameter(self, parameter: Tensor, tensors_by_role: TensorDict, tied: bool = False) -> None:
        """Assign `tensors_by_role` to `parameter`. An omitted role is kept, or reinitialized if the shape changes.

        A parameter that different module types share is refused, unless `tied` is set.
        """
        value = tensors_by_role[WEIGHTS].to(parameter)
        is_resized = value.shape != parameter.shape
        if not is_resized and torch.equal(value, parameter):
            return
        self._check_editable(parameter, tied)
        for optimizer, role_suffix in self._get_optimizers(parameter):
            self._save_optimizer_state(optimizer)
            if isinstance(optimizer, LBFGS):  # its history covers all parameters as one vector
                optimizer.state.clear()
            elif old_state := optimizer.state.pop(parameter, None):
                state = _build_optimizer_state(
                    old_state, parameter, value, tensors_by_role, role_suffix, keep_values=not is_resized
                )
                if state:
                    optimizer.state[parameter] = state
        gradient = tensors_by_role.get(GRADIENT, None if is_resized else parameter.grad)
        old_value = parameter.detach() if is_resized else parameter.detach().clone()
        self._undo_actions.append(partial(self._assign_parameter, parameter, old_value, parameter.grad))
        self._assign_parameter(parameter, value, gradient)

    def _check_editable(self, parameter: Tensor, tied: bool) -> None:
        name = self._parameter_names.get(parameter, "A parameter")
        owner_types = {type(owner) for owner in self.parameter_owners.get_modules(parameter)}
        if type(parameter) is not nn.Parameter:
            raise Refused(f"{name} is a {type(parameter).__name__}. Only plain Parameters can be edited.")
        if len(owner_types) > 1 and not tied:
            type_names = " and ".join(sorted(owner_type.__name__ for owner_type in owner_types))
            raise Refused(
                f"{name} is tied between {type_names}, and this edit would change it for both. "
                "Untie it first, by giving one of them a copy."
            )

    def _assign_parameter(self, parameter: Tensor, value: Tensor, gradient: Tensor | None) -> None:
        with torch.no_grad():
            if value.shape == parameter.shape:
                parameter.copy_(value)
            else:  # unlike assigning `.data`, `set_` works while the last step's graph is alive
                parameter.grad = None
                parameter.set_(_clone_contiguous(value))  # type: ignore[call-overload]
                for owner in self.parameter_owners.get_modules(parameter):
                    update_size_attributes(owner)
        parameter.grad = None if gradient is None else _clone_contiguous(gradient.to(parameter))

    def update_parameter_groups(
        self, old_parameters: Sequence[Tensor], new_parameters: Sequence[Tensor], get_kind: Callable[[Tensor], str]
    ) -> None:
        """Replace a module's `old_parameters` with `new_parameters` in every optimizer that holds them.

        An added parameter joins the group of an old one for which `get_kind` gives the same result. The order of
        `new_parameters` is kept, because an optimizer's state dict identifies parameters by index.
        """
        added = [parameter for parameter in new_parameters if parameter not in set(old_parameters)]
        if not added and len(old_parameters) == len(new_parameters):
            return
        self._parameter_names |= dict.fromkeys(added, "A new parameter")
        for optimizer in self.parameter_owners.optimizers:
            self._save_optimizer_state(optimizer)
            siblings_by_kind = {
                get_kind(parameter): parameter
                for parameter in old_parameters
                if parameter in set(get_optimizer_parameters(optimizer))
            }
            for parameter in added:
                sibling = siblings_by_kind.get(get_kind(parameter))
                if sibling is not None and (state := optimizer.state.get(sibling)):
                    optimizer.state[parameter] = _build_optimizer_state(
                        state, sibling, parameter, {}, "", keep_values=False
                    )
            for group in optimizer.param_groups:
                group_parameters = set(group["params"])
                members = [
                    member
                    for member in new_parameters
                    if member in group_parameters
                    or (member in set(added) and siblings_by_kind.get(get_kind(member)) in group_parameters)
                ]
                _replace_group_parameters(group, set(old_parameters), members)
            for parameter in (
                list(optimizer.state) if isinstance(optimizer, LBFGS) else set(old_parameters) - set(new_parameters)
            ):
                optimizer.state.pop(parameter, None)

    def _get_optimizers(self, parameter: Tensor) -> list[tuple[Optimizer, str]]:
        optimizers = [
            candidate
            for candidate in self.parameter_owners.optimizers
            if any(parameter is member for member in get_optimizer_parameters(candidate))
        ]
        return [(optimizer, EXTRA_OPTIMIZER_SUFFIX * index) for index, optimizer in enumerate(optimizers)]

    def _save_optimizer_state(self, optimizer: Optimizer) -> None:
        """Record an undo action for `optimizer`. Parameter states are replaced, never mutated, so nothing is copied."""
        state = dict(optimizer.state)
        lists = [
            (items, list(items))
            for group in optimizer.param_groups
            for key, items in group.items()
            if key in ("params", "param_names")
        ]

        def restore_state() -> None:
            optimizer.state.clear()
            optimizer.state.update(state)
            for items, content in lists:
                items[:] = content

        self._undo_actions.append(restore_state)
        if isinstance(optimizer, LBFGS):
            self.set_attribute(optimizer, "_numel_cache", None)


ENCLOSING_TRANSACTION = ContextVar[ParameterTransaction | None]("enclosing_transaction", default=None)


def _clone_contiguous(value: Tensor) -> Tensor:
    return value.detach().clone(memory_format=torch.contiguous_format)


def _get_moments(state: dict[str, Any], parameter: Tensor) -> TensorDict:
    def is_moment(name: str, value: Any) -> bool:
        return (
            isinstance(value, Tensor)
            and (value.shape == parameter.shape or name in FACTORED_MOMENT_AXES)
            and name != "step"
        )

    return {name: value for name, value in state.items() if is_moment(name, value)}


def _build_optimizer_state(
    state: dict[str, Any],
    old_parameter: Tensor,
    new_value: Tensor,
    tensors_by_role: TensorDict,
    role_suffix: str,
    keep_values: bool,
) -> dict[str, Any]:
    """Return the optimizer state for `new_value`; empty, so that it restarts, if a tensor's shape is unknown."""
    moments = _get_moments(state, old_parameter)
    new_state = {}
    for name, value in state.items():
        if name in moments and (name + role_suffix in tensors_by_role or not keep_values):
            initial_value = (
                new_value.detach() if is_weight_role(name) else get_initial_moment(name, value).expand_as(new_value)
            )
            moment = tensors_by_role.get(name + role_suffix, initial_value)
            if name in FACTORED_MOMENT_AXES:
                moment = moment.mean(FACTORED_MOMENT_AXES[name], keepdim=True)
            new_state[name] = _clone_contiguous(moment.to(value))
        elif keep_values or value is None or isinstance(value, int | float | str):
            new_state[name] = value
        elif isinstance(value, Tensor) and value.numel() == 1:
            new_state[name] = value.clone()
        else:
            return {}
    return new_state


def _replace_group_parameters(group: dict[str, Any], old_parameters: set[Tensor], new_parameters: list[Tensor]) -> None:
    names = dict(zip(group["params"], group.get("param_names", ())))
    first_index = next((index for index, parameter in enumerate(group["params"]) if parameter in old_parameters), 0)
    others = [parameter for parameter in group["params"] if parameter not in old_parameters]
    group["params"][:] = [*others[:first_index], *new_parameters, *others[first_index:]]
    if "param_names" in group:
        group["param_names"][:] = [names.get(parameter, "growable") for parameter in group["params"]]
