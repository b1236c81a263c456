"""Exports a text model for use without growable. docs/export.md describes both formats."""

import json
from pathlib import Path

import torch

from growable.tasks.export import write_onnx, write_safetensors
from growable.tasks.text.generation import TextDecoder, generate_warmup_text
from growable.tasks.text.head import EMBEDDING_KEY
from growable.tasks.text.model import TextModel

CHARACTER_EMBEDDING_KEY = "input/characters"


def export_text_model(model: TextModel, path: Path) -> None:
    context = model.context
    functional_model = model.network.to_functional_model()
    metadata = {
        "growable_format": "1",
        "vocabulary": json.dumps(list(context.vocabulary)),
        "mode": "lines" if context.lines else "stream",
        "prelude": generate_warmup_text(model),
    }
    if path.suffix == ".onnx":
        decoder = TextDecoder(functional_model, context.ngrams)
        decoder.ngrams.index  # noqa: B018 (builds the cached index before tracing)
        example = {"ids": torch.zeros(2, dtype=torch.long), "state": torch.zeros(2, sum(decoder.state_sizes.values()))}
        write_onnx(path, functional_model, decoder, example, ["logits", "next_state"], metadata)
    else:
        tensors = dict(functional_model.weights)
        if context.ngrams:  # renamed, so that a consumer without n-gram support fails instead of ignoring them
            tensors[CHARACTER_EMBEDDING_KEY] = tensors.pop(EMBEDDING_KEY)
            metadata |= {
                "growable_format": "2",
                "phrases": json.dumps(context.ngrams.decode_ngrams(context.vocabulary)),
            }
        write_safetensors(path, functional_model, tensors, metadata)
