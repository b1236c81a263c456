"""Converts between a `RecurrentState` and `nn.LSTM`'s (h, c), each of shape (rows, batch, output size).

The last row holds the layers that form the output, so `h[-1]` equals the output's last timestep for any layer widths.
Each other layer takes as many rows as it needs, padded with zeros. The input sums and phases of slow layers are in
extra rows at the start of c. So the whole state survives `detach`, `to` and indexing by batch.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from growable.errors import Refused
from growable.model.architecture import Architecture
from growable.model.forward import RecurrentState, TensorDict, concatenate_tensors, get_state_owners
from growable.surgery.remap import IndexMapping, remap_recurrent_state

LSTMState = tuple[Tensor, Tensor]
RECENT_TOKEN_SLOT_COUNT = 16  # values at the end of c, in which a loaded model keeps its n-gram context
StateBlock = dict[str, int]  # keys of a `RecurrentState` that are concatenated, and their widths


def get_output_size(architecture: Architecture) -> int:
    return sum(map(architecture.get_width, architecture.readout.reads))


def _get_state_blocks(architecture: Architecture, part: str, by_layer: bool = False) -> list[StateBlock]:
    output_layers = () if by_layer else architecture.readout.reads
    blocks = [{f"{layer.name}/{part}": layer.width} for layer in architecture.layers if layer.name not in output_layers]
    blocks.append({f"{name}/{part}": architecture.get_width(name) for name in output_layers})
    if part == "c" and not by_layer:
        sums = {
            key: architecture.get_width(owner)
            for key, owner in get_state_owners(architecture).items()
            if "/sum/" in key
        }
        blocks.insert(0, sums | {f"{layer.name}/clock": 1 for layer in architecture.layers if layer.every > 1})
    return [block for block in blocks if block]


def _count_block_rows(blocks: list[StateBlock], width: int) -> list[int]:
    return [-(-sum(block.values()) // width) for block in blocks]


def count_cell_state_rows(architecture: Architecture) -> int:
    return sum(_count_block_rows(_get_state_blocks(architecture, "c"), get_output_size(architecture)))


def pack_into_rows(values: Tensor, width: int) -> Tensor:
    """(..., any number) -> (rows, ..., width), padded with zeros."""
    if values.shape[-1] == width:
        return values[None]
    return F.pad(values, (0, -values.shape[-1] % width)).unflatten(-1, (-1, width)).movedim(-2, 0)


def to_lstm_state(architecture: Architecture, recurrent_state: RecurrentState, template: Tensor) -> LSTMState:
    """Pack `recurrent_state` as (h, c). `template` is (batch, any size), and gives the dtype and device."""
    width = get_output_size(architecture)
    phases = {f"{layer.name}/clock": recurrent_state.timestep_offset % layer.every for layer in architecture.layers}

    def pack_block(block: StateBlock) -> Tensor:
        values = [
            recurrent_state.tensors[key].to(template.dtype)
            if key in recurrent_state.tensors
            else template.new_full((template.shape[0], size), phases.get(key, 0))
            for key, size in block.items()
        ]
        return pack_into_rows(concatenate_tensors(values), width)

    h, c = (torch.cat([pack_block(block) for block in _get_state_blocks(architecture, part)]) for part in "hc")
    return h, c


def is_compatible_state(architecture: Architecture, state: LSTMState) -> bool:
    return _find_state_layout(architecture, state) is not None


def _find_state_layout(architecture: Architecture, state: LSTMState) -> list[list[StateBlock]] | None:
    """Return the blocks of h and c. As with `nn.LSTM`, `state` may also have one row of `hidden_size` per layer."""
    for by_layer, width in ((False, get_output_size(architecture)), (True, max(architecture.widths.values()))):
        layout = [_get_state_blocks(architecture, part, by_layer) for part in "hc"]
        if all(
            (tensor.shape[0], tensor.shape[-1]) == (sum(_count_block_rows(blocks, width)), width)
            for tensor, blocks in zip(state, layout)
        ):
            return layout
    return None


def to_recurrent_state(architecture: Architecture, state: LSTMState, batch_size: int) -> RecurrentState:
    layout = _find_state_layout(architecture, state)
    if layout is None or any(part.dim() != 3 or part.shape[1] != batch_size for part in state):
        raise Refused(
            f"A state of shape {tuple(state[0].shape)} does not fit {batch_size} sequences in {architecture}. After an "
            "edit, pass the old state through the `carry` method of what the edit returned."
        )
    tensors = TensorDict()
    for part, blocks in zip(state, layout):
        for block, rows in zip(blocks, part.split(_count_block_rows(blocks, part.shape[-1]))):
            flat = concatenate_tensors(rows.unbind())[:, : sum(block.values())]
            tensors |= dict(zip(block, flat.split(list(block.values()), 1)))
    timestep_offset = 0
    period = 1
    for layer in architecture.layers:  # find one timestep offset that matches every slow layer's phase
        if f"{layer.name}/clock" in tensors:
            phases = tensors.pop(f"{layer.name}/clock").round().unique().tolist()
            candidates = range(timestep_offset, timestep_offset + period * layer.every, period)
            matching_offsets = [offset for offset in candidates if [offset % layer.every] == phases]
            if not matching_offsets:
                raise Refused(f"The sequences in this state are in different phases of {layer.name}'s period.")
            timestep_offset = matching_offsets[0]
            period = math.lcm(period, layer.every)
    return RecurrentState(tensors, timestep_offset)


def remap_lstm_state(old_architecture: Architecture, mapping: IndexMapping, state: LSTMState) -> LSTMState:
    """Apply `mapping` to `state`. Extra rows of c hold a loaded model's n-gram context, which is preserved."""
    h, c = (part[:, None] if part.dim() == 2 else part for part in state)
    row_count = len(c) if is_compatible_state(old_architecture, (h, c)) else count_cell_state_rows(old_architecture)
    c, context_rows = c.tensor_split([row_count])
    recurrent_state = to_recurrent_state(old_architecture, (h, c), h.shape[1])
    h, c = to_lstm_state(mapping.target, remap_recurrent_state(recurrent_state, mapping), h[0])
    if len(context_rows):
        context = concatenate_tensors(context_rows.unbind())[:, :RECENT_TOKEN_SLOT_COUNT]
        c = torch.cat([c, pack_into_rows(context, c.shape[-1])])
    return (h[:, 0], c[:, 0]) if state[0].dim() == 2 else (h, c)
