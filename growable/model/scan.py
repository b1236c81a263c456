"""A custom recurrent kernel, for the layers that torch's fused operator cannot run efficiently.

Those are sparse layers and consumers of a slow layer. Tensors are (nodes, batch), so that a tile's sources are whole
rows, and each timestep is one gather and one batched matrix product.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

aten = torch.ops.aten
ACCUMULATION_INTERVAL = 8  # timesteps over which the weight gradient is accumulated in low precision


class RecurrentScan(torch.autograd.Function):
    """The recurrence of one layer over all timesteps.

    inputs:       (timesteps, input_size, batch), with a row of ones for the bias
    weight:       (tiles, gates * tile_size, columns), where a GRU's candidate counts as two gates
    indices:      (tiles * columns,) the row of [inputs; h] that each column reads, or None if dense
    h, c:         (tiles * tile_size, batch); only an LSTM has c
    slow_terms:   (segments, tiles, gates * tile_size, batch), the pre-activations from slow sources
    slow_indices: for each timestep, its index into `slow_terms`

    Returns the outputs, (timesteps, tiles * tile_size, batch), and the final c.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        indices: Tensor | None,
        h: Tensor,
        c: Tensor | None,
        slow_terms: Tensor | None,
        slow_indices: list[int],
        cell: str,
    ) -> tuple[Tensor, Tensor | None]:
        timestep_count, input_size, batch_size = inputs.shape
        tile_count, row_count, _ = weight.shape
        tile_size = len(h) // tile_count
        activations = inputs.new_empty(timestep_count + 1, input_size + len(h), batch_size)
        activations[:-1, :input_size] = inputs
        activations[0, input_size:] = h
        outputs = activations[1:, input_size:].unflatten(1, (tile_count, tile_size))
        # Without a backward pass, scratch space for two timesteps is enough.
        saved_count = timestep_count if any(ctx.needs_input_grad) else 1
        gates = inputs.new_empty(saved_count, tile_count, row_count, batch_size)
        cells = inputs.new_empty(saved_count + 1, tile_count, tile_size, batch_size)
        tanh_cells = inputs.new_empty(saved_count, tile_count, tile_size, batch_size)
        if c is not None:
            cells[0] = c.view(tile_count, tile_size, batch_size)
        for t in range(timestep_count):
            z = torch.bmm(weight, _gather_columns(activations[t], indices, tile_count), out=gates[t % saved_count])
            if slow_terms is not None:
                z += slow_terms[slow_indices[t]]
            if cell == "tanh":
                torch.tanh(z, out=outputs[t])
                continue
            if cell == "gru":
                z[:, : 2 * tile_size].sigmoid_()
                reset, update, candidate, recurrent = z.split(tile_size, 1)
                previous = activations[t, input_size:].view_as(update)
                torch.lerp(candidate.addcmul_(reset, recurrent).tanh_(), previous, update, out=outputs[t])
                continue
            i, f, g, o = z.split(tile_size, 1)
            z[:, : 2 * tile_size].sigmoid_()
            g.tanh_()
            o.sigmoid_()
            cell_state = torch.mul(f, cells[t % (saved_count + 1)], out=cells[(t + 1) % (saved_count + 1)]).addcmul_(
                i, g
            )
            torch.mul(o, torch.tanh(cell_state, out=tanh_cells[t % saved_count]), out=outputs[t])
        ctx.save_for_backward(weight, indices, activations, gates, cells, tanh_cells)
        ctx.input_size = input_size
        ctx.slow_indices = slow_indices
        ctx.segment_count = None if slow_terms is None else len(slow_terms)
        ctx.cell = cell
        return activations[1:, input_size:], None if c is None else cells[timestep_count % (saved_count + 1)].flatten(
            0, 1
        ).clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_outputs: Tensor, d_c: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, indices, activations, gates, cells, tanh_cells = ctx.saved_tensors
        timestep_count, tile_count, _, batch_size = tanh_cells.shape
        input_size = ctx.input_size
        accumulator_dtype = torch.promote_types(weight.dtype, torch.float32)
        d_outputs = d_outputs.contiguous().view(tanh_cells.shape)
        d_inputs = activations.new_empty(timestep_count, input_size, batch_size)
        d_weight = torch.zeros_like(weight, dtype=accumulator_dtype)
        d_weight_partial = torch.zeros_like(weight)
        d_slow_terms = (
            None
            if ctx.segment_count is None
            else gates.new_zeros(ctx.segment_count, *gates.shape[1:], dtype=accumulator_dtype)
        )
        d_z = torch.empty_like(gates[0])
        d_h = torch.zeros_like(tanh_cells[0])
        d_cell = None if d_c is None else d_c.reshape(d_h.shape).clone(memory_format=torch.contiguous_format)
        transposed = weight.mT.contiguous()
        if indices is not None:  # embedding_bag sums many times faster than index_add
            sorted_indices, order = indices.sort(stable=True)
            offsets = torch.searchsorted(sorted_indices, torch.arange(activations.shape[1], device=indices.device))
        for t in reversed(range(timestep_count)):
            d_h += d_outputs[t]
            if ctx.cell == "gru":
                _backpropagate_gru_cell(gates[t], activations[t, input_size:].view_as(d_h), d_h, d_z)
            elif d_cell is None:
                aten.tanh_backward(d_h, activations[t + 1, input_size:].view_as(d_h), grad_input=d_z)
            else:
                _backpropagate_lstm_cell(gates[t], cells[t], tanh_cells[t], d_h, d_cell, d_z)
            if d_slow_terms is not None:
                d_slow_terms[ctx.slow_indices[t]] += d_z
            d_weight_partial.baddbmm_(d_z, _gather_columns(activations[t], indices, tile_count).mT)
            if t % ACCUMULATION_INTERVAL == 0:
                d_weight += d_weight_partial
                d_weight_partial.zero_()
            d_activations = torch.bmm(transposed, d_z).flatten(0, 1)
            if indices is not None:
                d_activations = F.embedding_bag(order, d_activations, offsets, mode="sum")
            d_inputs[t] = d_activations[:input_size]
            d_previous = d_activations[input_size:].view_as(d_h)
            d_h = d_previous.add_(d_h) if ctx.cell == "gru" else d_previous
        d_c = None if d_cell is None else d_cell.flatten(0, 1)
        return d_inputs, d_weight, None, d_h.flatten(0, 1), d_c, d_slow_terms, None, None


def _gather_columns(activations: Tensor, indices: Tensor | None, tile_count: int) -> Tensor:
    return activations[None] if indices is None else activations.index_select(0, indices).unflatten(0, (tile_count, -1))


def _backpropagate_lstm_cell(
    gates: Tensor, previous: Tensor, tanh_cells: Tensor, d_h: Tensor, d_cell: Tensor, d_z: Tensor
) -> None:
    """Fill `d_z`, and propagate `d_cell` back by one timestep."""
    tile_size = d_h.shape[1]
    i, f, g, o = gates.split(tile_size, 1)
    d_i, d_f, d_g, d_o = d_z.split(tile_size, 1)
    aten.sigmoid_backward(d_h * tanh_cells, o, grad_input=d_o)
    d_cell += aten.tanh_backward(d_h * o, tanh_cells)
    aten.sigmoid_backward(d_cell * g, i, grad_input=d_i)
    aten.sigmoid_backward(d_cell * previous, f, grad_input=d_f)
    aten.tanh_backward(d_cell * i, g, grad_input=d_g)
    d_cell *= f


def _backpropagate_gru_cell(gates: Tensor, previous: Tensor, d_h: Tensor, d_z: Tensor) -> None:
    """Fill `d_z`, and leave in `d_h` the gradient that flows directly through the update gate."""
    tile_size = d_h.shape[1]
    reset, update, candidate, recurrent = gates.split(tile_size, 1)
    d_reset, d_update, d_candidate, d_recurrent = d_z.split(tile_size, 1)
    aten.sigmoid_backward(d_h * (previous - candidate), update, grad_input=d_update)
    aten.tanh_backward(torch.addcmul(d_h, d_h, update, value=-1), candidate, grad_input=d_candidate)
    aten.sigmoid_backward(d_candidate * recurrent, reset, grad_input=d_reset)
    torch.mul(d_candidate, reset, out=d_recurrent)
    d_h *= update
