"""Keeps the latest inputs of each `growable.LSTM`, outside the module so that they are never saved with it."""

from collections import deque
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from growable.model.forward import LayerOutput
from growable.surgery.importance import CalibrationBatch

MAX_BUFFERED_TIMESTEPS_PER_CALL = 16_384  # the whole buffer holds twice as many
MAX_BUFFERED_CALLS = 4096


class _BufferedCall(NamedTuple):
    inputs: Tensor  # (time, batch, features), or packed
    batch_sizes: Tensor | None
    initial_hidden: Tensor | None  # the last row of h
    final_hidden: Tensor

    @property
    def timestep_count(self) -> int:
        return self.inputs.numel() // self.inputs.shape[-1]


class InputBuffer:
    """A module's latest inputs, from which edits take their default calibration batches."""

    def __init__(self) -> None:
        self._calls = deque[_BufferedCall]()
        self._timestep_count = 0
        self.is_untrained = False  # whether the module is known to have its initial weights
        self.last_layer_outputs: dict[str, LayerOutput] = {}  # of the last training pass, for `measure`
        # If this is a list, each pass appends its outputs, with their autograd graph.
        self.captured_outputs: list[dict[str, LayerOutput]] | None = None

    def add_call(
        self, inputs: Tensor, batch_sizes: Tensor | None, state: tuple[Tensor, Tensor] | None, final_h: Tensor
    ) -> None:
        if batch_sizes is None:
            inputs = inputs[:MAX_BUFFERED_TIMESTEPS_PER_CALL]
            inputs = inputs[:, : MAX_BUFFERED_TIMESTEPS_PER_CALL // len(inputs)]
        self.is_untrained = False
        initial_hidden = None if state is None else state[0][-1].detach().clone()
        self._calls.append(
            _BufferedCall(inputs.detach().clone(), batch_sizes, initial_hidden, final_h[-1].detach().clone())
        )
        self._timestep_count += self._calls[-1].timestep_count
        while len(self._calls) > 1 and (
            self._timestep_count > 2 * MAX_BUFFERED_TIMESTEPS_PER_CALL or len(self._calls) > MAX_BUFFERED_CALLS
        ):
            self._timestep_count -= self._calls.popleft().timestep_count

    def get_calibration_batches(self, dtype: torch.dtype) -> list[CalibrationBatch]:
        """Return the buffered inputs. A call that continued from the previous call's state is joined to it in time."""
        chains: list[list[_BufferedCall]] = []
        for call in self._calls:
            if chains and _is_continuation(chains[-1][-1], call):
                chains[-1].append(call)
            else:
                chains.append([call])
        batches = [
            torch.cat([call.inputs for call in calls])
            if calls[0].batch_sizes is None
            else PackedSequence(calls[0].inputs, calls[0].batch_sizes)
            for calls in chains
        ]
        return build_calibration_batches(batches, dtype)


def _is_continuation(previous: _BufferedCall, call: _BufferedCall) -> bool:
    """One continued sequence is enough, since the caller may have reset the others."""
    if call.initial_hidden is None or previous.batch_sizes is not None or call.batch_sizes is not None:
        return False
    if call.inputs.shape[1:] != previous.inputs.shape[1:] or call.initial_hidden.shape != previous.final_hidden.shape:
        return False
    return bool((call.initial_hidden == previous.final_hidden).all(-1).any())


def build_calibration_batches(batches: list[Any], dtype: torch.dtype) -> list[CalibrationBatch]:
    """Convert (time, batch, features) tensors or packed sequences. Those of equal length are concatenated."""
    batches_by_length: dict[int, list[CalibrationBatch]] = {}
    for batch in batches:
        values, lengths = pad_packed_sequence(batch) if isinstance(batch, PackedSequence) else (batch, len(batch))
        loss_mask = (torch.arange(len(values))[:, None] < lengths).expand(values.shape[:2])
        batches_by_length.setdefault(len(values), []).append(
            CalibrationBatch(values.detach().to("cpu", dtype), loss_mask)
        )
    return [CalibrationBatch(*(torch.cat(parts, 1) for parts in zip(*group))) for group in batches_by_length.values()]


_INPUT_BUFFERS = WeakKeyDictionary[nn.Module, InputBuffer]()


def get_input_buffer(module: nn.Module) -> InputBuffer:
    return _INPUT_BUFFERS.get(module) or _INPUT_BUFFERS.setdefault(module, InputBuffer())


@contextmanager
def capture_inputs(module: nn.Module) -> Generator[InputBuffer]:
    """Yield a separate buffer that records only the calls of `module` inside the block."""
    outer_buffer = get_input_buffer(module)
    _INPUT_BUFFERS[module] = InputBuffer()
    try:
        yield _INPUT_BUFFERS[module]
    finally:
        _INPUT_BUFFERS[module] = outer_buffer
