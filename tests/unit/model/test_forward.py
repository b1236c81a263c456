import random
from typing import get_args

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from growable.model.architecture import Architecture, CellType, Layer
from growable.model.forward import FunctionalModel, RecurrentState
from growable.tasks.text.generation import TextDecoder
from growable.training.hyperparameters import StepHyperparameters
from tests.support.forward import compute_model_logits, create_batch, run_backward_pass
from tests.support.reference import compute_logits, create_random_ids, create_random_network, create_test_network


@pytest.mark.parametrize("scan_overhead", [0, float("inf")], ids=["scan", "fused"])
@pytest.mark.parametrize("seed", range(30))
def test_values_and_gradients_match_the_masked_reference(seed, scan_overhead, monkeypatch):
    monkeypatch.setattr("growable.model.forward.SCAN_STEP_OVERHEAD_MACS", scan_overhead)
    network = create_random_network(seed)
    ids = create_random_ids(seed=seed)
    weights = {key: weight.double().requires_grad_() for key, weight in network.weights.items()}
    expected = compute_logits(network.architecture, weights, network.sparse_indices, ids[:-1])
    assert torch.allclose(
        compute_model_logits(network.to_functional_model("weights"), ids[:-1], RecurrentState())[0].double(),
        expected,
        atol=1e-5,
    )
    F.cross_entropy(expected.flatten(0, 1), ids[1:].flatten()).backward()
    gradients = run_backward_pass(network, create_batch(ids), StepHyperparameters(timesteps_per_batch=66)).gradients
    for key, weight in weights.items():
        assert torch.allclose(gradients[key].double(), weight.grad, atol=2e-6), key


@pytest.mark.parametrize("seed", range(8))
def test_bf16_gradients_are_close_to_fp32_gradients(seed):
    flat_gradients = []
    for precision in ("fp32", "bf16"):
        gradients = run_backward_pass(
            create_random_network(seed), create_batch(create_random_ids(33, 8)), StepHyperparameters(), precision
        ).gradients
        flat_gradients.append(torch.cat([gradient.flatten() for gradient in gradients.values()]))
    assert (flat_gradients[0] - flat_gradients[1]).norm() < 0.05 * flat_gradients[0].norm()


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_gradients_match_finite_differences(cell):
    layers = [Layer("a", 5), Layer("b", 4, every=2), Layer("c", 34, cell, wiring="local", fan_in=3)]
    network = create_test_network(layers, dtype=torch.float64)
    weights = {key: weight for key, weight in network.weights.items() if not key.startswith("readout")}

    def run_forward(inputs, h, c, *values):
        state = RecurrentState({"c/h": h, "c/c": c}, timestep_offset=1)
        outputs, final_state = FunctionalModel(
            network.architecture, dict(zip(weights, values)), network.sparse_indices
        )(inputs, state)
        return outputs["c"].expand_to_timesteps(), final_state.tensors.get("c/c", h)

    arguments = [*(torch.randn(shape).double() for shape in [(5, 2, 6), (2, 34), (2, 34)]), *weights.values()]
    assert torch.autograd.gradcheck(run_forward, [value.requires_grad_() for value in arguments], fast_mode=True)


@pytest.mark.parametrize("seed", range(15))
def test_the_result_does_not_depend_on_window_boundaries(seed, monkeypatch):
    monkeypatch.setattr("growable.model.forward.SCAN_STEP_OVERHEAD_MACS", 0)
    model = create_random_network(seed).to_functional_model()
    ids = create_random_ids(30)
    boundaries = sorted(random.Random(seed).sample(range(1, 30), 9))
    state = RecurrentState()
    chunks = []
    for window in ids.tensor_split(boundaries):
        scores, state = compute_model_logits(model, window, state)
        chunks.append(scores)
    assert torch.allclose(torch.cat(chunks), compute_model_logits(model, ids, RecurrentState())[0], atol=1e-5)


@pytest.mark.parametrize("seed", range(15))
def test_incremental_decoding_matches_the_batched_forward_pass(seed):
    model = create_random_network(seed).to_functional_model()
    ids = create_random_ids(20, 1)
    decoder = TextDecoder(model)
    expected = compute_model_logits(model, ids, RecurrentState())[0]
    scores, decoder_state = decoder.run_prompt(ids[:5, 0].numpy().astype(np.int32))
    for t in range(4, 19):
        assert torch.allclose(scores, expected[t], atol=1e-5)
        scores, decoder_state = decoder(ids[t + 1], decoder_state)


@pytest.mark.parametrize("cell", get_args(CellType))
@pytest.mark.parametrize("wiring", ["dense", "local"], ids=["fused", "scan"])
def test_each_cells_equations_are_the_same_in_every_pass(cell, wiring):
    """The equations have three implementations, for speed. A new cell type fails here until all three support it."""
    network = create_test_network([Layer("a", 40, cell, wiring=wiring, fan_in=9)])
    ids = create_random_ids(9, 1)
    weights = {key: weight.double().requires_grad_() for key, weight in network.weights.items()}
    expected = compute_logits(network.architecture, weights, network.sparse_indices, ids[:-1])
    F.cross_entropy(expected[:, 0], ids[1:, 0]).backward()
    decoder = TextDecoder(network.to_functional_model("weights"))
    decoder_state = torch.zeros(1, sum(decoder.state_sizes.values()))
    for token, batched, expected_scores in zip(
        ids, compute_model_logits(network.to_functional_model("weights"), ids[:-1], RecurrentState())[0], expected
    ):
        scores, decoder_state = decoder(token, decoder_state)
        assert torch.allclose(torch.cat([scores, batched]).double(), expected_scores, atol=1e-5)
    gradients = run_backward_pass(network, create_batch(ids), StepHyperparameters(timesteps_per_batch=8)).gradients
    assert all(torch.allclose(gradients[key].double(), weight.grad, atol=2e-6) for key, weight in weights.items())


def test_a_slow_layer_is_causal():
    model = create_test_network([Layer("a", 8), Layer("b", 8, every=4), Layer("c", 8)]).to_functional_model()
    ids = create_random_ids()
    changed = torch.cat([ids[:10], (ids[10:] + 1) % 7])
    original, perturbed = (compute_model_logits(model, inputs, RecurrentState())[0] for inputs in (ids, changed))
    assert torch.equal(original[:10], perturbed[:10])
    assert not torch.allclose(original[10], perturbed[10])


def compute_source_distances(wiring):
    indices = create_test_network([Layer("a", 2048, wiring=wiring)]).sparse_indices["a/from/a"]
    assert indices.shape == (64, 192)
    assert all(len(row.unique()) == 192 for row in indices)
    offsets = (indices - (torch.arange(64)[:, None] * 32 + 15.5)).abs()
    return torch.minimum(offsets, 2048 - offsets)


def test_local_wiring_reads_only_neighbours():
    assert compute_source_distances("local").max() < 96


def test_exponential_wiring_density_decays_with_distance():
    counts = compute_source_distances("exponential").histc(4, 64, 576)
    assert ((counts[1:] / counts[:-1] - 0.42).abs() < 0.15).all()


def test_super_nodes_read_everything_before_and_feed_everything_after():
    sparse = {"wiring": "local", "fan_in": 4}
    layers = [Layer("a", 64, **sparse), Layer("b", 64), Layer("hub", 8, super=True, **sparse)]
    architecture = Architecture.create_empty(6, 7).replace_layers(
        [*layers, Layer("c", 64, **sparse), Layer("d", 64, **sparse)]
    )
    assert architecture.layers_by_name["hub"].reads == ("input", "a", "b")
    assert all("hub" in architecture.layers_by_name[name].reads for name in ("c", "d", "readout"))
    assert (
        architecture.parameter_specs["hub/from/a"].column_count,
        architecture.parameter_specs["d/from/hub"].column_count,
    ) == (64, 8)
    assert architecture.parameter_specs["d/from/c"].column_count == 4
