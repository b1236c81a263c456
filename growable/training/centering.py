"""Input centering for the optimizer step of slow layers.

Pooled over many timesteps, a slow layer's input is dominated by its mean. An update of the input weights would shift
every gate far more than any single event does. So the update is computed as if the mean had been subtracted, and the
bias compensates. The forward pass has no such term.
"""

from collections.abc import Generator, Sequence
from contextlib import contextmanager

from torch import Tensor

from growable.model.architecture import Architecture, ParameterSpec, get_bias_key
from growable.model.forward import TensorDict
from growable.model.state import AVERAGE, WEIGHTS, ModelState


def find_centered_connections(architecture: Architecture) -> list[ParameterSpec]:
    """Return the dense connections into slow layers from other layers."""
    return [
        spec
        for spec in architecture.parameter_specs.values()
        if spec.consumer.every > 1
        and spec.producer in architecture.layers_by_name.keys() - {spec.consumer.name}
        and not spec.is_sparse
    ]


@contextmanager
def center_inputs(
    network: ModelState, connections: Sequence[ParameterSpec], gradients: TensorDict, means: TensorDict, step: Tensor
) -> Generator[None]:
    """Center the `gradients` of `connections` on entry, and correct the biases for the weight update on exit.

    `means` holds each layer's mean output, and `step` is `network.step` as a tensor.
    """
    weights = network.weights
    offsets = []
    for spec in connections:
        mean = means[str(spec.producer)]
        bias = get_bias_key(spec.consumer.name)
        nodes = network.nodes[spec.consumer.name]
        gradients[spec.key].addr_(gradients[bias], mean, alpha=-1)
        offset = weights[spec.key] @ mean
        is_new = (nodes["born"] == step) & (nodes["parent"] < 0)  # their outgoing weights are still zero
        for group in (WEIGHTS, AVERAGE):
            network.tensor_groups[group][bias] -= offset * is_new.repeat(spec.consumer.gate_count)
        offsets.append((spec.key, bias, mean, offset))
    yield
    for key, bias, mean, offset in offsets:
        weights[bias] -= weights[key] @ mean - offset
