"""An independent reference model: one timestep at a time, with sparse connections as masked dense matrices."""

import random

import torch

from growable.model.architecture import Architecture, EmbeddingSpec, Layer
from growable.model.state import create_generator, create_model_state


def build_dense_matrix(weights, sparse_indices, consumer, source, width):
    key = f"{consumer.name}/from/{source}"
    if key not in sparse_indices:
        return weights[key]
    one_hot = torch.nn.functional.one_hot(sparse_indices[key], width).to(weights[key].dtype)
    return torch.stack([row @ one_hot[index % consumer.width // 32] for index, row in enumerate(weights[key])])


def compute_outputs(architecture, weights, sparse_indices, inputs):
    activations = {"input": inputs}
    for layer in architecture.layers:
        matrices = {
            source: build_dense_matrix(weights, sparse_indices, layer, source, architecture.get_width(source))
            for source in (*layer.reads, layer.name)
        }
        h = c = inputs.new_zeros(inputs.shape[1], layer.width)
        hidden_states = []
        for t in range(1, len(inputs) + 1):
            if t % layer.every == 0:
                z = weights[f"{layer.name}/bias"] + h @ matrices[layer.name].T
                z = z + sum(activations[name][t - layer.every : t].mean(0) @ matrices[name].T for name in layer.reads)
                if layer.cell == "tanh":
                    h = z.tanh()
                elif layer.cell == "gru":
                    recurrent = (h @ matrices[layer.name].T).chunk(3, 1)[2]
                    r, u, n = z.chunk(3, 1)
                    h = u.sigmoid() * h + (1 - u.sigmoid()) * (n - recurrent + r.sigmoid() * recurrent).tanh()
                else:
                    assert layer.cell == "lstm"
                    i, f, g, o = z.chunk(4, 1)
                    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                    h = o.sigmoid() * c.tanh()
            hidden_states.append(h)
        activations[layer.name] = torch.stack(hidden_states)
    return activations


def compute_logits(architecture, weights, sparse_indices, ids):
    activations = compute_outputs(architecture, weights, sparse_indices, weights["readout/embedding"][ids])
    terms = (activations[name] @ weights[f"readout/from/{name}"].T for name in architecture.readout.reads)
    return weights["readout/bias"] + sum(terms)


def create_random_layer(rng, name):
    return Layer(
        name,
        rng.choice([1, 5, 31, 32, 33, 50, 70]),
        cell=rng.choice(["lstm", "gru", "tanh"]),
        every=rng.choice([1, 1, 1, 2, 3, 7]),
        super=rng.random() < 0.2,
        wiring=rng.choice(["dense", "local", "exponential"]),
        fan_in=rng.choice([3, 12, 40]),
    )


def create_empty_architecture(input_size=32, symbols=60):
    return Architecture.create_empty(input_size, symbols, [EmbeddingSpec("readout/embedding", symbols)])


def create_test_network(layers, seed=0, dtype=torch.float32, symbols=7):
    """Create a network whose readout, biases, averaged weights and moments are random too."""
    generator = create_generator(seed)
    network = create_model_state(create_empty_architecture(6, symbols).replace_layers(layers), generator)
    for key, weight in network.weights.items():
        network.weights[key] = (weight + 0.1 * torch.randn(weight.shape, generator=generator)).to(dtype)
    for group in ("average", "momentum", "variance"):
        network.tensor_groups[group] = {
            key: weight * (1 + 0.1 * torch.rand(weight.shape, generator=generator))
            for key, weight in network.weights.items()
        }
    network.tensor_groups["variance"] = {
        key: value.square() for key, value in network.tensor_groups["variance"].items()
    }
    return network


def create_random_network(seed, dtype=torch.float32):
    rng = random.Random(seed)
    return create_test_network(
        [create_random_layer(rng, f"l{index}") for index in range(rng.randint(1, 4))], seed, dtype
    )


def create_random_ids(timestep_count=23, batch_size=3, seed=0, symbols=7):
    return torch.randint(symbols, (timestep_count, batch_size), generator=create_generator(seed))
