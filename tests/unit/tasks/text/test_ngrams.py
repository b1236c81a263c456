"""N-gram counting, lookup, gradients and sparse updates."""

from collections import Counter

import numpy as np
import pytest
import torch

from growable.model.architecture import Architecture, EmbeddingSpec, Layer
from growable.model.state import create_generator, create_model_state
from growable.tasks.text.ngrams import (
    NGRAM_EMBEDDING_KEY,
    NGRAM_LENGTHS,
    NGramTable,
    count_frequent_ngrams,
    extend_ngram_table,
)
from growable.tasks.text.tokenizer import encode_text, extend_vocabulary
from growable.training.hyperparameters import StepHyperparameters
from growable.training.task import Batch
from growable.training.thread_pool import start_thread_pool, stop_thread_pool
from tests.support.forward import run_backward_pass, run_embedding_update
from tests.support.home import OTHER_TEXT, TEXT, generate_names
from tests.support.reference import compute_outputs, create_random_ids
from tests.support.state_machine import generate_words
from tests.support.text import find_ngram_rows


def build_ngram_table(text, max_size=10**6, lines=False, previous=None, vocabulary=None):
    vocabulary = vocabulary or extend_vocabulary("\n", text)
    candidates, counts = count_frequent_ngrams(encode_text(vocabulary, text), lines)
    return extend_ngram_table(previous or NGramTable.create_empty(), candidates, counts, max_size), vocabulary


@pytest.mark.parametrize("lines", [False, True])
def test_ngram_counts_match_brute_force(lines):
    text = "\n".join(generate_names(900)) if lines else TEXT[:9000]
    counts = Counter(text[end - n : end] for end in range(NGRAM_LENGTHS[-1], len(text) + 1) for n in NGRAM_LENGTHS)
    suffix_length = dict(zip(NGRAM_LENGTHS[1:], NGRAM_LENGTHS))
    expected = {
        ngram: count
        for ngram, count in counts.items()
        if count >= 4
        and (len(ngram) == 2 or count < 0.9 * counts[ngram[-suffix_length[len(ngram)] :]])
        and not (lines and "\n" in ngram[1:])
    }
    vocabulary = extend_vocabulary("\n", text)
    ids, actual_counts = count_frequent_ngrams(encode_text(vocabulary, text), lines)
    assert dict(zip(NGramTable(ids).decode_ngrams(vocabulary), actual_counts.tolist())) == expected
    assert len(expected) > 300


@pytest.mark.parametrize("seed", range(3))
def test_lookups_find_exactly_the_ngrams_that_end_at_each_character(seed):
    table, vocabulary = build_ngram_table(generate_words(seed, 20_000) + TEXT[:9000], max_size=[50, 700, 10**6][seed])
    text = generate_words(seed, 500) + "☃" + OTHER_TEXT[:3000]
    inputs = table.build_inputs(torch.from_numpy(encode_text(vocabulary, text)).long())
    assert inputs[:, 1:].tolist() == find_ngram_rows(table.decode_ngrams(vocabulary), text)
    assert inputs[:, 1:].any()


def test_a_full_table_evicts_only_stale_ngrams():
    vocabulary = extend_vocabulary("\n", TEXT + generate_words(1))
    old = build_ngram_table(TEXT[:30_000], 500, vocabulary=vocabulary)[0]
    longer = build_ngram_table(TEXT[:33_000], 500, previous=old, vocabulary=vocabulary)[0]
    other = build_ngram_table(generate_words(1), 500, previous=old, vocabulary=vocabulary)[0]
    assert all(450 < len(table) <= 500 for table in (old, longer, other))
    assert np.array_equal(longer.ids[: len(old.ids)], old.ids)
    assert sum(ngram in generate_words(1) for ngram in other.decode_ngrams(vocabulary)) > 300


def create_network_with_ngrams():
    architecture = Architecture.create_empty(
        6, 7, [EmbeddingSpec("readout/embedding", 7), EmbeddingSpec(NGRAM_EMBEDDING_KEY, 9, sparse=True)]
    )
    network = create_model_state(
        architecture.replace_layers([Layer("a", 5), Layer("b", 4, every=2)]), create_generator(0)
    )
    network.weights["readout/from/a"].normal_(generator=create_generator(1))
    network.weights[NGRAM_EMBEDDING_KEY][0] = 0
    network.tensor_groups["average"] = network.weights
    ids = create_random_ids(9, 32)
    rows = torch.randint(9, (8, 32, 2), generator=create_generator(2))
    return network.copy(), Batch(torch.cat([ids[:-1, :, None], rows], 2), ids[1:], torch.ones(8, 32, dtype=torch.bool))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_gradients_match_autograd_for_any_thread_count(thread_count):
    network, batch = create_network_with_ngrams()
    weights = {key: weight.double().requires_grad_() for key, weight in network.weights.items()}
    embedded = weights["readout/embedding"][batch.inputs[..., 0]] + weights[NGRAM_EMBEDDING_KEY][
        batch.inputs[..., 1:]
    ].sum(2)
    embedded.retain_grad()
    outputs = compute_outputs(network.architecture, weights, {}, embedded)
    logits = weights["readout/bias"] + sum(outputs[s] @ weights[f"readout/from/{s}"].T for s in "ab")
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten()).backward()
    start_thread_pool(thread_count, 1)
    try:
        result = run_backward_pass(network, batch, StepHyperparameters(timesteps_per_batch=256))
    finally:
        stop_thread_pool()
    assert all(
        torch.allclose(gradient.double(), weights[key].grad, atol=1e-6) for key, gradient in result.gradients.items()
    )
    assert torch.allclose(result.input_gradient.double(), embedded.grad, atol=1e-7)
    assert NGRAM_EMBEDDING_KEY not in result.gradients
    assert torch.allclose(network.recurrent_state.tensors["a/h"].double(), outputs["a"][-1], atol=1e-6)
    assert torch.allclose(result.means["a"].double(), outputs["a"].mean((0, 1)), atol=1e-6)


def test_a_step_updates_only_the_rows_that_it_read_along_the_negative_gradient():
    network, _ = create_network_with_ngrams()
    before = network.weights[NGRAM_EMBEDDING_KEY].clone()
    gradient = torch.randn(2, 1, 6, generator=create_generator(3))
    run_embedding_update(
        network,
        NGRAM_EMBEDDING_KEY,
        torch.tensor([[[3, 0]], [[5, 3]]]),
        gradient,
        StepHyperparameters(averaging_weight=0.001),
    )
    moved = before - network.weights[NGRAM_EMBEDDING_KEY]
    assert moved.any(1).nonzero()[:, 0].tolist() == [3, 5]
    assert torch.cosine_similarity(moved[[3, 5]], torch.stack([gradient.sum((0, 1)), gradient[1, 0]])).min() > 0.999


def test_forgetting_removes_old_updates_from_a_rare_row_but_not_from_a_frequent_row():
    network, _ = create_network_with_ngrams()
    table = network.weights[NGRAM_EMBEDDING_KEY].zero_()
    learned = []
    for part in range(5):
        before = table.clone()
        rows = torch.tensor([3] + [5] * 9000).view(-1, 1, 1)
        gradient = torch.randn(6, generator=create_generator(part)).expand(9001, 1, 6)
        run_embedding_update(network, NGRAM_EMBEDDING_KEY, rows, gradient, StepHyperparameters())
        learned.append(table - before)
        run_embedding_update(
            network, NGRAM_EMBEDDING_KEY, rows * 0, gradient, StepHyperparameters(forgetting_fraction=1)
        )
        assert torch.allclose(table[3], sum(learned[-2:])[3], atol=1e-3)
        assert torch.allclose(table[5], sum(learned)[5], atol=0.01 * table[5].norm())
