"""The task head of a character model: the input embedding, the readout and the cross-entropy loss."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from growable.model.architecture import READOUT, get_bias_key, get_connection_key
from growable.model.forward import (
    CHUNK_ELEMENT_COUNT,
    DropoutFunction,
    FunctionalModel,
    LayerOutput,
    concatenate_tensors,
    get_layer_inputs,
    select_slow_sources,
)
from growable.tasks.text.ngrams import NGRAM_EMBEDDING_KEY
from growable.tasks.text.tokenizer import UNKNOWN_ID

EMBEDDING_KEY = "readout/embedding"
MAX_COLUMN_SOFTMAX_SIZE = 512  # up to this vocabulary size, softmax is several times faster over columns


class CharacterHead:
    @staticmethod
    def encode_inputs(model: FunctionalModel, inputs: Tensor) -> Tensor:
        """Embed `inputs` from `NGramTable.build_inputs`. An unknown character is embedded as zeros."""
        ids = inputs[..., 0]
        table = F.pad(model.weights[EMBEDDING_KEY], (0, 0, 1, 0))  # row 0 is for UNKNOWN_ID
        # `index_select` has the fastest backward pass of the lookup operations.
        embedded = table.index_select(0, ids.flatten() - UNKNOWN_ID).unflatten(0, ids.shape)
        if inputs.shape[-1] > 1:
            embedded = embedded + F.embedding_bag(
                inputs[..., 1:].flatten(0, -2), model.weights[NGRAM_EMBEDDING_KEY], mode="sum"
            ).view_as(embedded)
        return embedded.to(model.dtype)

    @staticmethod
    def get_embedding_rows(inputs: Tensor) -> dict[str, Tensor]:
        return {NGRAM_EMBEDDING_KEY: inputs[..., 1:]}

    @staticmethod
    def compute_summed_loss(
        model: FunctionalModel,
        outputs: dict[str, LayerOutput],
        targets: Tensor,
        loss_mask: Tensor,
        dropout: DropoutFunction | None = None,
    ) -> Tensor:
        return FusedCrossEntropy.apply(
            *get_readout_operands(model, outputs, dropout), targets.clamp_min(0).flatten(), loss_mask.flatten()
        )

    @staticmethod
    def compute_losses(model: FunctionalModel, outputs: dict[str, LayerOutput], targets: Tensor) -> Tensor:
        log_probabilities = compute_logits(model, outputs).float().log_softmax(1)
        return -log_probabilities.gather(1, targets.clamp_min(0).reshape(-1, 1)).view(targets.shape)


def get_readout_operands(
    model: FunctionalModel, outputs: dict[str, LayerOutput], dropout: DropoutFunction | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (offset, features, weight), such that the logits of all timesteps are offset + features @ weightᵀ."""
    sources = get_layer_inputs(model.architecture.readout, outputs, dropout)
    slow_sources = select_slow_sources(sources)
    fast_sources = [source for source in sources if source not in slow_sources]
    offset = model.weights[get_bias_key(READOUT)]
    for source in slow_sources:
        values, value_indices = sources[source]
        projected = F.linear(values, model.weights[get_connection_key(READOUT, source)])
        offset = offset + LayerOutput(projected, value_indices).expand_to_timesteps().flatten(0, 1)
    features = concatenate_tensors([sources[source].expand_to_timesteps() for source in fast_sources]).flatten(0, 1)
    weight = concatenate_tensors([model.weights[get_connection_key(READOUT, source)] for source in fast_sources])
    return offset, features, weight


def compute_logits(model: FunctionalModel, outputs: dict[str, LayerOutput]) -> Tensor:
    """Return logits of shape (timesteps * sequences, vocabulary size)."""
    offset, features, weight = get_readout_operands(model, outputs)
    return torch.addmm(offset, features, weight.T)


class FusedCrossEntropy(torch.autograd.Function):
    """The readout and its weighted, summed loss. The gradients are computed in the forward pass.

    Logits are computed one chunk at a time and never stored, which bounds memory for a large vocabulary.
    """

    @staticmethod
    def forward(
        ctx: Any, offset: Tensor, features: Tensor, weight: Tensor, targets: Tensor, loss_weights: Tensor
    ) -> Tensor:
        accumulator_dtype = torch.promote_types(features.dtype, torch.float32)
        d_offset = torch.zeros_like(offset, dtype=accumulator_dtype)
        d_features = torch.empty_like(features)
        d_weight = torch.zeros_like(weight, dtype=accumulator_dtype)
        loss = features.new_zeros((), dtype=accumulator_dtype)
        if features.is_cpu:
            chunk_size = max(256, CHUNK_ELEMENT_COUNT // len(weight))
        else:
            chunk_size = 64 * CHUNK_ELEMENT_COUNT // len(weight)
        for start in range(0, len(features), chunk_size):
            rows = slice(start, start + chunk_size)
            chunk_offset = offset[None] if offset.dim() == 1 else offset[rows]
            if len(weight) <= MAX_COLUMN_SOFTMAX_SIZE:
                probabilities = torch.addmm(chunk_offset.T, weight, features[rows].T).softmax(0).T
            else:
                probabilities = torch.addmm(chunk_offset, features[rows], weight.T).softmax(1)
            flat_probabilities = probabilities.as_strided((probabilities.numel(),), (1,))
            row_stride, column_stride = probabilities.stride()
            target_indices = torch.arange(0, len(probabilities) * row_stride, row_stride, device=features.device)
            target_indices.add_(targets[rows], alpha=column_stride)
            target_probabilities = flat_probabilities.index_select(0, target_indices)
            flat_probabilities.index_copy_(0, target_indices, target_probabilities - 1)
            loss -= target_probabilities.to(accumulator_dtype).clamp_min(1e-30).log() @ loss_weights[rows].to(
                accumulator_dtype
            )
            d_logits = probabilities.mul_(loss_weights[rows, None].to(features.dtype))
            torch.mm(d_logits, weight, out=d_features[rows])
            d_weight += d_logits.T @ features[rows]
            if offset.dim() == 1:
                d_offset += d_logits.sum(0)
            else:
                d_offset[rows] = d_logits
        ctx.save_for_backward(d_offset, d_features, d_weight)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * d_loss for gradient in ctx.saved_tensors), None, None
