"""Forward pre-hooks that capture sample inputs, and that convert a recurrent state carried across an edit."""

import contextlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from growable.errors import Refused
from growable.nn.hidden_state import is_compatible_state
from growable.nn.module import RecurrentLayers
from growable.resizing.runner import CapturedArguments, ModelRunner, collect_float_tensors


class StateHookRegistry:
    """Keeps hooks only on the modules that need them, because a module with a hook cannot be scripted."""

    def __init__(self) -> None:
        self._hooks: dict[nn.Module, tuple[StateConversionHook, RemovableHandle]] = {}

    def register_hooks(self, modules: Iterable[nn.Module], convert_state: Callable[[Any], Any] | None) -> None:
        for module in modules:
            if module not in self._hooks:
                hook = StateConversionHook()
                self._hooks[module] = (hook, module.register_forward_pre_hook(hook, with_kwargs=True))
            self._hooks[module][0].convert_state = convert_state

    def remove_unused_hooks(self, stateful_modules: Collection[nn.Module]) -> None:
        """Remove each hook that has never converted a state and is not on one of `stateful_modules`."""
        for module, (hook, handle) in list(self._hooks.items()):
            if module not in stateful_modules and not hook.was_used:
                handle.remove()
                del self._hooks[module]

    def remove_all_hooks(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()


class StateConversionHook:
    """A forward pre-hook that converts a state from before the last edit, and resets any other mismatched state.

    Users' pickled models contain this class's path, but none of its attributes.
    """

    convert_state: Callable[[Any], Any] | None = None
    was_used = False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = args[1] if len(args) > 1 else kwargs.get("hx")
        if not collect_float_tensors(state) or _is_state_compatible(module, state):
            return None
        self.was_used = True
        converted = None
        with contextlib.suppress(Refused):
            converted = self.convert_state(state) if self.convert_state else None
        if converted is not None and not _is_state_compatible(module, converted):
            converted = None
        if len(args) > 1:
            return (args[0], converted, *args[2:]), kwargs
        return args, {**kwargs, "hx": converted}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StateConversionHook, ()


def _is_state_compatible(module: nn.Module, state: Any) -> bool:
    if isinstance(module, RecurrentLayers):
        return is_compatible_state(module.architecture, state)
    return all(tensor.shape[-1] == module.hidden_size for tensor in collect_float_tensors(state))


MAX_CAPTURED_CALLS = 8


class InputCaptureHook:
    """A forward pre-hook that appends each call's arguments to `calls`.

    A copied or pickled hook is inert and holds no inputs. Users' pickled models contain this class's path.
    """

    def __init__(self, calls: list[CapturedArguments] | None = None) -> None:
        self.calls = calls

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.calls is not None and len(self.calls) < MAX_CAPTURED_CALLS:
            self.calls.append(CapturedArguments(args, kwargs))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return InputCaptureHook, ()


class SampleInputs:
    """The batches in `inputs`, or the arguments of the model's first calls if `inputs` is None."""

    def __init__(self, model: nn.Module, inputs: Any, forward: Callable[..., Any] | None) -> None:
        self.model = model
        self._forward = forward
        self._calls: list[CapturedArguments] = []
        self._hook_handle: RemovableHandle | None = None
        if inputs is None:
            self._hook_handle = model.register_forward_pre_hook(InputCaptureHook(self._calls), with_kwargs=True)
        else:
            self._calls += [CapturedArguments(*batch) for batch in ModelRunner(model, inputs, forward).batches]

    @property
    def is_empty(self) -> bool:
        return not self._calls

    def stop_capture_if_full(self) -> None:
        if len(self._calls) >= MAX_CAPTURED_CALLS:
            self.stop_capture()

    def stop_capture(self) -> None:
        if self._hook_handle:
            self._hook_handle.remove()
            self._hook_handle = None

    def create_runner(self) -> ModelRunner:
        """Stops the capture, so that the runner's own calls are not recorded."""
        if self.is_empty:
            raise Refused(
                "An edit is verified on sample inputs, but the model has not been called yet. "
                "Pass `inputs=` to the Tracker."
            )
        self.stop_capture()
        return ModelRunner(self.model, self._calls, self._forward)
