"""Runs a user's model on sample inputs, deterministically and without side effects."""

import inspect
import random
import sys
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from growable.errors import Refused

MAX_BATCHES = 256
MAX_CONTAINER_LENGTH = 64
_MODULE_INTERNAL_ATTRIBUTES = frozenset(vars(nn.Module()))
ModelCall = tuple[tuple[Any, ...], dict[str, Any]]  # positional and keyword arguments


class ModelCheckError(Refused):
    """The model raised an exception, or its output failed a check."""


def collect_float_tensors(value: Any, depth: int = 8) -> list[Tensor]:
    """Return the floating-point tensors in nested containers and objects, such as a distribution."""
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    if not depth or isinstance(value, nn.Module | type):
        return []
    if isinstance(value, list | tuple):
        parts: Iterable[Any] = value
    else:
        parts = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return [tensor for part in parts for tensor in collect_float_tensors(part, depth - 1)]


def map_float_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to each floating-point tensor in nested containers. Those without one are not copied."""
    if isinstance(value, Tensor):
        return function(value) if value.is_floating_point() else value
    if not isinstance(value, list | tuple | dict) or not collect_float_tensors(value):
        return value
    if isinstance(value, dict):
        return type(value)({key: map_float_tensors(part, function) for key, part in value.items()})
    parts = [map_float_tensors(part, function) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def get_tensor_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the buffers and attributes of `module` that could hold a recurrent state or be mutated by a call."""
    attributes = {
        name: attribute
        for name, attribute in vars(module).items()
        if name not in _MODULE_INTERNAL_ATTRIBUTES and "_flat_" not in name
    }
    return {name: value for name, value in (attributes | dict(module._buffers)).items() if _is_tensor_container(value)}


def _is_tensor_container(value: Any, depth: int = 3) -> bool:
    """Return whether `value` is None, a tensor or a small container of them, unlike a vocabulary or a data set."""
    if not isinstance(value, list | tuple | dict):
        return value is None or isinstance(value, Tensor)
    parts = value.values() if isinstance(value, dict) else value
    return (
        depth > 0
        and len(value) <= MAX_CONTAINER_LENGTH
        and all(_is_tensor_container(part, depth - 1) for part in parts)
    )


def describe_module(model: nn.Module, module: nn.Module) -> str:
    path = next(name for name, submodule in model.named_modules() if submodule is module)
    return f'"{path}" ({type(module).__name__})' if path else f"the model's own code ({type(module).__name__})"


class ModelRunner:
    """Calls `model`, or `forward` if it is given, on `batches`, which are the normalized `inputs`."""

    def __init__(self, model: nn.Module, inputs: Any, forward: Callable[..., Any] | None = None) -> None:
        self.model = model
        self.forward = forward or model
        if inputs is None:
            batches = []
        elif isinstance(inputs, Tensor | tuple | Mapping | str) or not isinstance(inputs, Iterable):
            batches = [inputs]
        else:
            batches = list(islice(inputs, MAX_BATCHES))
        if not batches:
            raise Refused("This needs `inputs`: one real batch for the model, or a list of batches.")
        with torch.inference_mode(False):
            self.batches = [
                map_float_tensors(
                    self._to_model_call(batch),
                    lambda tensor: tensor.clone() if tensor.is_inference() else tensor.detach(),
                )
                for batch in batches
            ]

    def _to_model_call(self, batch: Any) -> ModelCall:
        if isinstance(batch, CapturedArguments):
            return batch.args, batch.kwargs
        if type(batch) is tuple:
            return batch, {}
        if isinstance(batch, Mapping):
            function = self.model.forward if self.forward is self.model else self.forward
            if batch.keys() <= inspect.signature(function).parameters.keys():
                return (), dict(batch)
        return (batch,), {}

    def __call__(
        self, batch: ModelCall, training: bool = False, copy_tensor: Callable[[Tensor], Tensor] | None = None
    ) -> Any:
        """Return the model's output. The model gets a copy, by `copy_tensor`, of each tensor that it could mutate."""
        copy_tensor = copy_tensor or (lambda tensor: tensor.detach().clone())
        with self._isolate_side_effects(training, copy_tensor):
            args, kwargs = map_float_tensors(batch, copy_tensor)
            try:
                return self.forward(*args, **kwargs)
            except Exception as error:
                frame_owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
                module_ids = {id(module) for module in self.model.modules()}
                failed_module = next((owner for owner in reversed(frame_owners) if id(owner) in module_ids), self.model)
                cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
                raise ModelCheckError(f"{describe_module(self.model, failed_module)} fails with {cause}") from None

    @contextmanager
    def _isolate_side_effects(self, training: bool, copy_tensor: Callable[[Tensor], Tensor]) -> Generator[None]:
        saved_modules = [(module, dict(vars(module)), dict(module._buffers)) for module in self.model.modules()]
        gpu_indices = sorted({parameter.device.index for parameter in self.model.parameters() if parameter.is_cuda})
        python_random_state = random.getstate()
        try:
            for module, *_ in saved_modules:
                module.training = training
                for name, value in get_tensor_attributes(module).items():
                    copy = map_float_tensors(value, copy_tensor)
                    if copy is value and isinstance(value, Tensor) and value.numel() == 1:  # a counter
                        copy = value.clone()
                    (module._buffers if name in module._buffers else vars(module))[name] = copy
            eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
            with (
                eager,
                torch.random.fork_rng(gpu_indices),
                torch.autocast("cuda" if gpu_indices else "cpu", enabled=False),
            ):
                for generator in (
                    torch.default_generator,
                    *(torch.cuda.default_generators[index] for index in gpu_indices),
                ):
                    generator.manual_seed(0)
                random.seed(0)
                yield
        finally:
            random.setstate(python_random_state)
            for module, attributes, buffers in saved_modules:
                vars(module).clear()
                vars(module).update(attributes)
                module._buffers.update(buffers)

    def compute_outputs(self, batch_count: int | None = None) -> list[list[Tensor]]:
        """Return the output's floating-point tensors for each of the first `batch_count` batches."""
        with torch.no_grad():
            return [collect_float_tensors(self(batch)) for batch in self.batches[:batch_count]]


class CapturedArguments:
    """A copy of the arguments of one call, recorded by a hook."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = map_float_tensors((args, kwargs), lambda tensor: tensor.detach().clone())
