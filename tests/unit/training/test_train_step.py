import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from growable.model.architecture import Layer
from growable.model.forward import FunctionalModel
from growable.surgery.importance import ActivationCache, compute_gate_derivatives
from growable.tasks.text.head import CharacterHead
from growable.tasks.text.model import ItemList
from growable.training import optimizers
from growable.training.evaluation import compute_mean_loss
from growable.training.hyperparameters import StepHyperparameters
from growable.training.train_step import StepExecutor
from tests.support.forward import create_batch, run_backward_pass, run_dense_update
from tests.support.reference import (
    build_dense_matrix,
    compute_logits,
    create_random_ids,
    create_random_network,
    create_test_network,
)


def remove_moments(network):
    network.tensor_groups = {group: network.tensor_groups[group] for group in ("weights", "average")}
    return network


@pytest.mark.parametrize("name", ["adamw", "adagrad"])
def test_optimizers_match_torch_optim(name):
    network = remove_moments(create_test_network([Layer("a", 5)]))
    expected = network.weights["a/from/a"].clone().requires_grad_()
    optimizer = torch.optim.AdamW([expected], betas=(0.9, 0.99), weight_decay=0.1)
    optimizer = optimizer if name == "adamw" else torch.optim.Adagrad([expected], eps=1e-8)
    for step in range(1, 20):
        expected.grad = torch.randn_like(expected)
        recipe = StepHyperparameters(name, 0.01, 0.1 if name == "adamw" else 0)
        run_dense_update(network, {"a/from/a": expected.grad.clone()}, recipe)
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, step / 10)
        optimizer.step()
    assert torch.allclose(network.weights["a/from/a"], expected, atol=1e-6)


def test_muon_steps_along_the_orthogonalised_gradient():
    network = remove_moments(create_test_network([Layer("a", 32)]))
    gradient = torch.randn(128, 32) * torch.logspace(0, -1, 32)
    before = network.weights["a/from/a"].clone()
    run_dense_update(network, {"a/from/a": gradient.clone()}, StepHyperparameters())
    u, _, v = torch.linalg.svd(gradient, full_matrices=False)
    assert torch.cosine_similarity(before - network.weights["a/from/a"], u @ v).min() > 0.98


def test_clipping_by_norm_and_by_value():
    gradients = {"a": torch.tensor([3.0, 0.0]), "b": torch.tensor([-4.0])}
    optimizers.clip_gradients(gradients, max_norm=2.5, max_value=None)
    assert gradients["a"].tolist() == [1.5, 0]
    assert gradients["b"].item() == -2
    optimizers.clip_gradients(gradients, max_norm=None, max_value=1.75)
    assert gradients["a"].tolist() == [1.5, 0]
    assert gradients["b"].item() == -1.75


@pytest.mark.parametrize("seed", range(4))
def test_a_gate_slope_is_the_derivative_of_the_loss_by_that_gate(seed):
    layers = [Layer("a", 40, wiring="local", fan_in=9), Layer("b", 6, every=seed + 1), Layer("c", 7)]
    network = create_test_network(layers, seed)
    ids = create_random_ids()
    _, gradients, means, _ = run_backward_pass(network, create_batch(ids), StepHyperparameters(timesteps_per_batch=66))
    architecture = network.architecture
    node = 3 + seed

    def compute_loss(gate):
        weights = {key: weight.double() for key, weight in network.weights.items()}
        for key, spec in architecture.parameter_specs.items():
            if spec.producer == "a":
                dense_weight = build_dense_matrix(weights, network.sparse_indices, spec.consumer, "a", 40).clone()
                weights[f"{spec.consumer.name}/bias"] += (1 - gate) * dense_weight[:, node] * means["a"][node]
                dense_weight[:, node] *= gate
                weights[key] = dense_weight
        logits = compute_logits(architecture, weights, {}, ids[:-1])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[1:].flatten()).item()

    expected = (compute_loss(1.001) - compute_loss(0.999)) / 0.002
    assert compute_gate_derivatives(network, gradients, means)["a"][node].item() == pytest.approx(
        expected, abs=1e-6, rel=1e-3
    )


def test_usefulness_ranks_nodes_as_removing_them_does(trained):
    state = trained.load_state()
    model = state.network.to_functional_model()
    batches = state.create_quick_batches(state.task.excerpt, 16_000)
    activity = ActivationCache(state.network, lambda: state.create_calibration_batches(state.network))
    loss_increases = []
    for layer in state.network.architecture.layers:
        for node, mean in enumerate(activity.get_activations(layer.name).mean(0)):
            weights = {key: weight.clone() for key, weight in model.weights.items()}
            for key, spec in model.architecture.parameter_specs.items():
                if spec.producer == layer.name:
                    weights[f"{spec.consumer.name}/bias"] += weights[key][:, node] * mean
                    weights[key][:, node] = 0
            loss_increases.append(
                compute_mean_loss(CharacterHead, FunctionalModel(model.architecture, weights, {}), batches)
            )
    usefulness = torch.cat([nodes["usefulness"] for nodes in state.network.nodes.values()])
    assert np.corrcoef(np.argsort(loss_increases).argsort(), usefulness.argsort().argsort())[0, 1] > 0.7


def test_items_longer_than_the_window_count_every_character_once():
    network = create_random_network(3)
    items = ItemList(np.array([1, 2, 3, 4, 5, 6, 1, 0, 2, 2, 2, 0, 3, 0], np.int32))
    block = items.create_block(np.arange(3))
    batch = create_batch(torch.from_numpy(block.ids).long())._replace(loss_mask=torch.from_numpy(block.loss_mask))
    loss = run_backward_pass(network, batch, StepHyperparameters(window=3, is_stateful=False)).loss
    expected = 0
    for sequence, length in enumerate(items.lengths):
        ids = torch.tensor(block.ids[: length + 1, sequence : sequence + 1]).long()
        logits = compute_logits(network.architecture, network.weights, network.sparse_indices, ids[:-1])
        expected += torch.nn.functional.cross_entropy(logits[:, 0], ids[1:, 0], reduction="sum")
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_step_never_synchronizes_with_the_host(seed):
    """Tensors on the meta device have no values, so any read or any mix with the CPU's would raise."""

    class SkipFusedAdam(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return None if "_fused_adamw_" in str(operator) else operator(*args, **(kwargs or {}))

    network = create_random_network(seed).copy("meta")
    batch = create_batch(create_random_ids(5))
    with SkipFusedAdam():
        for _ in range(2):
            loss = StepExecutor().run_step(
                CharacterHead, network, batch, StepHyperparameters(dropout=0.1, precision="fp32")
            )
    assert loss.is_meta
    assert all(tensor.is_meta for tensor in network.get_flat_tensors().values())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
@pytest.mark.parametrize("seed", range(6))
def test_a_gpu_computes_the_cpus_gradients(seed):
    expected, actual = [
        run_backward_pass(
            create_random_network(seed).copy(device), create_batch(create_random_ids()), StepHyperparameters()
        ).gradients
        for device in ("cpu", "cuda")
    ]
    assert all(torch.allclose(expected[key], actual[key].cpu(), atol=1e-3) for key in expected)
