"""The device part of a training step can be recorded once per variant and replayed, as a CUDA graph is."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from growable.model.architecture import Architecture, EmbeddingSpec, Layer
from growable.model.state import ModelState, create_generator, create_model_state
from growable.tasks.series.head import FIRST_TERM_INDEX, ForecastHead
from growable.tasks.text.head import EMBEDDING_KEY, CharacterHead
from growable.tasks.text.ngrams import NGRAM_EMBEDDING_KEY
from growable.training.hyperparameters import StepHyperparameters
from growable.training.task import Batch
from growable.training.thread_pool import get_core_count, set_intra_op_threads, stop_thread_pool
from growable.training.train_step import (
    RankInfo,
    StepExecutor,
    execute_step,
    finish_step,
    get_step_buffers,
    prepare_step,
)

WINDOW = 6
BATCH_SIZE = 4
HORIZON = 2
STEP_COUNT = 42
LAYERS = {
    "dense": [Layer("a", 8), Layer("b", 5, "gru")],
    "slow": [Layer("a", 8), Layer("b", 4, every=4), Layer("c", 5, "tanh")],
    "sparse": [Layer("a", 34, wiring="local", fan_in=5)],
    "mixed": [Layer("a", 6), Layer("b", 8, every=4), Layer("c", 34, "gru", wiring="exponential", fan_in=5)],
}
CASES = [
    ("dense", "muon", CharacterHead),
    ("dense", "adamw", CharacterHead),
    ("dense", "adagrad", CharacterHead),
    ("slow", "muon", CharacterHead),
    ("sparse", "muon", CharacterHead),
    ("mixed", "adamw", CharacterHead),
    ("dense", "muon", ForecastHead),
]


def create_network(layers, head=CharacterHead):
    architecture = Architecture.create_empty(
        6, 7, [EmbeddingSpec(EMBEDDING_KEY, 7), EmbeddingSpec(NGRAM_EMBEDDING_KEY, 20, 0.0, sparse=True)]
    )
    if head is ForecastHead:
        architecture = Architecture.create_empty(6, HORIZON + 3)
    network = create_model_state(architecture.replace_layers(LAYERS[layers]), create_generator(0))
    network.tensor_groups["average"] = {key: weight.clone() for key, weight in network.weights.items()}
    network.update_counts["a/bias"] = 3  # after an edit, parameters differ in their update counts
    return network


def create_step_inputs(step, optimizer="muon", head=CharacterHead, batch_size=BATCH_SIZE):
    """Return a batch and hyperparameters in which every value that a schedule can change differs between steps."""
    generator = create_generator(step)
    shape = (WINDOW, batch_size)
    if head is ForecastHead:
        inputs = torch.randn(*shape, 6, generator=generator)
        targets = torch.rand(*shape, FIRST_TERM_INDEX + 1, HORIZON, generator=generator)
    else:
        inputs = torch.cat([torch.randint(high, (*shape, 1), generator=generator) for high in (7, 20, 20)], 2)
        targets = torch.randint(7, shape, generator=generator)
    loss_mask = torch.rand(shape, generator=generator) > 0.1
    loss_mask[0] = True
    recipe = StepHyperparameters(
        optimizer=optimizer,
        learning_rate=0.02 / (1 + step / 20),
        weight_decay=0.02 + step / 100,
        dropout=0.1 + step / 500,
        clip_value=0.5,
        averaging_weight=0.09 - step / 2000,
        embedding_learning_rate=0.1 - step / 1000,
        forgetting_fraction=(1 - step / 100) * (step % 8 == 5),
        batch_size=batch_size,
        window=WINDOW,
        timesteps_per_batch=WINDOW * batch_size,
        is_stateful=head is CharacterHead,
        precision="fp32",
    )
    return Batch(inputs, targets, loss_mask), recipe


class OperatorTrace(TorchDispatchMode):
    """Records ATen calls with their scalar arguments and memory addresses, as a CUDA graph records kernels."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} reads a value on the host"
        if operator is torch.ops.aten.index.Tensor:
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask is read on the host"
        else:
            assert torch.Tag.dynamic_output_shape not in operator.tags, f"{operator} reads a shape on the host"
        assert operator is not torch.ops.aten.lift_fresh.default, "a tensor is created from host data"
        arguments = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            outputs = tree_leaves(tree_map_only(Tensor, Tensor.detach, result))
            self.calls.append((operator, arguments, outputs, torch.is_grad_enabled()))
        return result

    def replay(self):
        for operator, (args, kwargs), outputs, is_grad_enabled in self.calls:
            with torch.set_grad_enabled(is_grad_enabled):  # oneDNN's LSTM fills its workspace only in grad mode
                results = tree_leaves(operator(*args, **kwargs))
            for output, result in zip(outputs, results):
                if isinstance(result, Tensor) and result.data_ptr() != output.data_ptr():
                    output.copy_(result)


def record_operators(execute, network):
    with OperatorTrace() as trace:
        execute(network)
    return trace.replay


def record_cuda_graph(execute, network):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # cuBLAS and cuDNN must be initialized before the capture
        execute(network.copy())
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        execute(network)
    graph.replay()  # a capture executes nothing
    return graph.replay


def train_with_replay(record, network, optimizer, head):
    """Run each variant's first step through `record` and replay it afterwards. Return the losses and replay counts."""
    buffers = get_step_buffers(None, network, *create_step_inputs(0, optimizer, head))
    replays = {}
    replay_counts = Counter()
    losses = []
    for step in range(STEP_COUNT):
        batch, recipe = create_step_inputs(step, optimizer, head)
        assert get_step_buffers(buffers, network, batch, recipe) is buffers
        variant = prepare_step(network, batch, recipe, buffers)
        if variant in replays:
            replays[variant]()
            replay_counts[variant] += 1
        else:
            replays[variant] = record(partial(execute_step, head, buffers=buffers, variant=variant), network)
        losses.append(finish_step(network, buffers))
    return torch.stack(losses), replay_counts


def train_eagerly(network, steps, optimizer="muon", head=CharacterHead):
    executor = StepExecutor()
    return torch.stack([executor.run_step(head, network, *create_step_inputs(step, optimizer, head)) for step in steps])


@pytest.fixture(autouse=True)
def use_one_thread():
    """A dispatch mode sees only its own thread, and intra-op threads may sum in any order."""
    stop_thread_pool()
    core_count = get_core_count()
    set_intra_op_threads(1)
    yield
    stop_thread_pool()
    set_intra_op_threads(core_count)


@pytest.mark.parametrize(("layers", "optimizer", "head"), CASES)
def test_replaying_recorded_operators_gives_the_eager_result(layers, optimizer, head):
    expected = create_network(layers, head)
    actual = expected.copy()
    expected_losses = train_eagerly(expected, range(STEP_COUNT), optimizer, head)
    losses, replay_counts = train_with_replay(record_operators, actual, optimizer, head)
    assert replay_counts.total() >= STEP_COUNT // 2
    assert head is ForecastHead or any(variant.update.history_lengths for variant in replay_counts)
    assert torch.equal(losses, expected_losses)
    torch.testing.assert_close(actual.get_flat_tensors(), expected.get_flat_tensors(), rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
@pytest.mark.parametrize(("layers", "optimizer", "head"), CASES)
def test_replaying_cuda_graphs_gives_the_eager_result(layers, optimizer, head, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    expected = create_network(layers, head).copy("cuda")
    actual = expected.copy()
    expected_losses = train_eagerly(expected, range(STEP_COUNT), optimizer, head)
    losses, replay_counts = train_with_replay(record_cuda_graph, actual, optimizer, head)
    assert replay_counts.total() >= STEP_COUNT // 2
    # Atomic additions make the order of summation vary between runs.
    torch.testing.assert_close(losses, expected_losses, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(actual.get_flat_tensors(), expected.get_flat_tensors(), rtol=1e-2, atol=2e-3)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adagrad"])
def test_state_tensors_keep_their_addresses(optimizer):
    network = create_network("mixed")
    first_tensors = {}  # holding them stops the allocator from reusing their addresses
    for step in range(23):
        train_eagerly(network, [step], optimizer)
        for path, tensor in network.get_flat_tensors().items():
            assert first_tensors.setdefault(path, tensor).data_ptr() == tensor.data_ptr(), path
    assert {"carry", "squares", "earlier", "earliest"} <= {path.split("/")[0] for path in first_tensors}


def test_buffers_hold_no_state_that_a_resumed_run_would_lack():
    expected = create_network("slow")
    actual = expected.copy()
    train_eagerly(expected, range(16))
    for step in range(16):
        actual = ModelState.from_flat_tensors(actual.get_metadata(), actual.copy().get_flat_tensors())
        train_eagerly(actual, [step])
    assert actual.get_metadata() == expected.get_metadata()
    torch.testing.assert_close(actual.get_flat_tensors(), expected.get_flat_tensors(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": "adamw"},
        {"dropout": 0.0},
        {"clip_norm": 0.01},
        {"timesteps_per_batch": 7},
        {"window": 4},
        {"is_stateful": False},
    ],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.parametrize("batch_size", [BATCH_SIZE, 7])
def test_an_executor_follows_a_change_of_settings_or_batch_size(change, batch_size):
    executor = StepExecutor()
    actual = create_network("dense")
    executor.run_step(CharacterHead, actual, *create_step_inputs(0))
    expected = actual.copy()
    batch, recipe = create_step_inputs(1, batch_size=batch_size)
    executor.run_step(CharacterHead, actual, batch, replace(recipe, **change))
    StepExecutor().run_step(CharacterHead, expected, batch, replace(recipe, **change))
    torch.testing.assert_close(actual.get_flat_tensors(), expected.get_flat_tensors(), rtol=0, atol=0)


def test_each_rank_contributes_only_its_own_sequences_to_the_recurrent_state():
    expected = create_network("slow")
    train_eagerly(expected, range(2))
    replicas = [expected.copy() for _ in range(3)]
    train_eagerly(expected, [2])
    for rank, replica in enumerate(replicas):
        StepExecutor(RankInfo(rank, len(replicas))).run_step(CharacterHead, replica, *create_step_inputs(2))
    for key, state in expected.recurrent_state.tensors.items():
        torch.testing.assert_close(sum(replica.recurrent_state.tensors[key] for replica in replicas), state)
