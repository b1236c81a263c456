"""Writes safetensors and ONNX exports for any task."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from growable.errors import GrowableError
from growable.model.forward import FunctionalModel
from growable.serialization import write_atomically


def _add_architecture_metadata(model: FunctionalModel, metadata: Mapping[str, str]) -> dict[str, str]:
    return {**metadata, "architecture": json.dumps(model.architecture.to_json())}


def write_safetensors(
    path: Path, model: FunctionalModel, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> None:
    tensors = {**tensors, **{f"wiring/{key}": indices for key, indices in model.sparse_indices.items()}}
    contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(contiguous, _add_architecture_metadata(model, metadata)))


def write_onnx(
    path: Path,
    model: FunctionalModel,
    module: nn.Module,
    example: Mapping[str, Tensor],
    outputs: Sequence[str],
    metadata: Mapping[str, str],
    optimize: bool = True,
) -> None:
    """Export `module` with a dynamic batch axis. `optimize` is slow on a large graph, and runtimes also optimize."""
    if importlib.util.find_spec("onnxscript") is None:
        raise GrowableError('ONNX export needs the onnx extra. In the checkout: pip install ".[onnx]"')
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists optional packages that are absent
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            tuple(example.values()),
            input_names=list(example),
            output_names=outputs,
            dynamic_shapes=({0: "rows"},) * len(example),
            dynamo=True,
            optimize=optimize,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(_add_architecture_metadata(model, metadata))
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    write_atomically(path, program.model_proto.SerializeToString())
