"""Token sampling, and the unprimed text that a report shows."""

import random

import numpy as np
import pytest
import torch

from growable.model.architecture import Layer
from growable.model.state import create_generator
from growable.tasks.text import generation
from growable.tasks.text.generation import TokenSampler, generate_unprimed_text
from growable.tasks.text.model import TextContext, TextModel
from growable.tasks.text.redaction import redact_sample
from growable.tasks.text.split import Holdout
from tests.support.reference import create_test_network
from tests.support.text import create_text_context, load_test_corpus, read_whole_corpus


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (TokenSampler(), [0.5, 0.3, 0.15, 0.05]),
        (TokenSampler(0.5), [0.25, 0.09, 0.0225, 0.0025]),
        (TokenSampler(0), [1, 0, 0, 0]),
        (TokenSampler(top_k=3), [0.5, 0.3, 0.15, 0]),
        (TokenSampler(top_p=0.7), [0.5, 0.3, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_expected_probabilities(sampler, expected):
    ids = sampler.draw_ids(torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(20_000, 4), create_generator(0))
    assert ids.bincount(minlength=4) / 20_000 == pytest.approx(np.array(expected) / sum(expected), abs=0.012)


@pytest.mark.parametrize("length", [1, 160, 700])
def test_unprimed_running_text_has_the_requested_length(length):
    network = create_test_network([Layer("a", 6)], 0, symbols=4)
    network.tensor_groups["average"] = network.weights
    context = TextContext("\nabc", False, Holdout("", stride=64), "\n", np.zeros(0, np.uint32))
    assert len(generate_unprimed_text(TextModel(context, network), length)) == length


@pytest.mark.parametrize("char_count", [20_000, 1_100_000])
def test_every_memorized_passage_of_an_unprimed_batch_is_redacted(tmp_path, monkeypatch, char_count):
    rng = random.Random(0)
    corpus = load_test_corpus(tmp_path, "".join(rng.choices("abcdefgh ", k=char_count)))
    training_text = read_whole_corpus(corpus)[:500]  # before the first held-out passage

    def recite_training_text(model, batch_size, length):
        starts = rng.choices(range(len(training_text) - length), k=batch_size)
        return [training_text[start : start + length] for start in starts]

    monkeypatch.setattr(generation, "_decode_unprimed_batch", recite_training_text)
    context = create_text_context(corpus)
    for length in range(520, 720, 10):
        assert redact_sample(context, generate_unprimed_text(TextModel(context, None), length), "").strip("\n") == ""
