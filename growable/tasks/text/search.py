"""Searches for the likeliest texts: beam search, and A* with a bounded frontier.

Both expand `width` hypotheses one character at a time. Beam search keeps those with the lowest cost so far, g. A* keeps
those with the lowest g + h, where h is a learned heuristic for the remaining cost.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from growable import limits
from growable.errors import Refused
from growable.model.state import create_generator
from growable.tasks.text.generation import (
    Sample,
    TextDecoder,
    TokenSampler,
    create_decoder,
    encode_prompt,
    is_training_item,
)
from growable.tasks.text.model import TextContext, TextModel
from growable.tasks.text.reader import restore_line_breaks
from growable.tasks.text.tokenizer import TokenIds, decode_ids
from growable.training.optimizers import apply_adamw

DISCOUNT = 0.8
HEURISTIC_HIDDEN_SIZE = 64
HEURISTIC_FEATURE_COUNT = 256  # sampled from the readout's inputs
HEURISTIC_STEP_COUNT = 240
HEURISTIC_BATCH_SIZE = 512
ROLLOUT_COUNT = 384
ROLLOUT_LENGTH = 72
ROLLOUT_TAIL_LENGTH = 10  # final steps that are not trained on, since their future cost is truncated
EXPLORATION_RATE = 0.2  # the fraction of rollout characters that are sampled instead of chosen greedily

NO_REPEAT_LENGTH = 20  # no substring of this length may occur twice
REPEAT_WINDOW = 2048  # characters of history that are searched for repeats
REPEAT_PENALTY_LENGTH = 8  # each further character of a repeat of this length costs REPEAT_PENALTY
REPEAT_PENALTY = 0.12  # nats
CANDIDATES_PER_BEAM = 4  # candidates ranked per hypothesis kept
# Hypotheses with the same suffix have similar continuations, so all but the best of them are penalized.
RECOMBINATION_LENGTH = 2
RECOMBINATION_PENALTY = 100.0


@dataclass(frozen=True)
class CostHeuristic:
    """h(state, character) = relu(state @ state_weight + embedding[character]) @ output_weight."""

    columns: Tensor
    state_weight: Tensor
    embedding: Tensor
    output_weight: Tensor

    def predict(self, features: Tensor, rows: Tensor | slice, ids: Tensor) -> Tensor:
        return ((features @ self.state_weight)[rows] + F.embedding(ids, self.embedding)).relu() @ self.output_weight

    def estimate_cost(self, state: Tensor, rows: Tensor, ids: Tensor, remaining_length: int) -> Tensor:
        """Return the nats expected after `ids`, relative to the mean, for `remaining_length` more characters."""
        return self.predict(state[:, self.columns], rows, ids) * (1 - DISCOUNT**remaining_length)


def fit_heuristic(decoder: TextDecoder, prompt_ids: TokenIds, lines: bool) -> CostHeuristic:
    """Train a `CostHeuristic` by regression on rollouts of `decoder`."""
    generator = create_generator(0)
    column_ranges = torch.arange(sum(decoder.state_sizes.values())).split(list(decoder.state_sizes.values()))
    readout_keys = [f"{source}/h" for source in decoder.architecture.readout.reads]
    columns = torch.cat([part for key, part in zip(decoder.state_sizes, column_ranges) if key in readout_keys])
    columns = columns[torch.randperm(len(columns), generator=generator)[:HEURISTIC_FEATURE_COUNT]]
    features, ids, targets = _generate_rollouts(decoder, prompt_ids, lines, columns, generator)
    scale = 1 / features.square().mean().sqrt().clamp_min(1e-6)

    shapes = [
        (len(columns), HEURISTIC_HIDDEN_SIZE),
        (decoder.architecture.readout.width, HEURISTIC_HIDDEN_SIZE),
        (HEURISTIC_HIDDEN_SIZE,),
    ]
    init_scales = [len(columns) ** -0.5 / 2, 0.5, 0.03]
    weights = [
        (torch.randn(shape, generator=generator) * init_scale).requires_grad_()
        for shape, init_scale in zip(shapes, init_scales)
    ]
    first_moments, second_moments = ([torch.zeros(shape) for shape in shapes] for _ in range(2))
    features = features * scale
    heuristic = CostHeuristic(columns, *weights)
    for step in range(1, HEURISTIC_STEP_COUNT + 1):
        rows = torch.randint(len(ids), (HEURISTIC_BATCH_SIZE,), generator=generator)
        loss = F.mse_loss(heuristic.predict(features[rows], slice(None), ids[rows]), targets[rows])
        gradients = list(torch.autograd.grad(loss, weights))
        learning_rate = 0.02 * (1 - step / (HEURISTIC_STEP_COUNT + 1))
        with torch.no_grad():
            apply_adamw(weights, gradients, first_moments, second_moments, step, learning_rate, 0.1)
    return CostHeuristic(columns, weights[0].detach() * scale, weights[1].detach(), weights[2].detach())


@torch.no_grad()
def _generate_rollouts(
    decoder: TextDecoder, prompt_ids: TokenIds, lines: bool, columns: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return state features, the id chosen in each state, and the centred, discounted greedy cost after it."""
    initial = decoder.run_prompt(prompt_ids[:1] if lines else prompt_ids)
    logits, state = (tensor.expand(ROLLOUT_COUNT, -1) for tensor in initial)
    features, chosen_ids, greedy_costs = [], [], []
    for step in range(ROLLOUT_LENGTH):
        is_exploring = torch.rand(ROLLOUT_COUNT, generator=generator) < (1 if step < 6 else EXPLORATION_RATE)
        ids = torch.where(is_exploring, TokenSampler(1.3, top_k=12).draw_ids(logits, generator), logits.argmax(1))
        features.append(state[:, columns])
        chosen_ids.append(ids)
        greedy_costs.append(-logits.log_softmax(1).amax(1))
        logits, state = decoder.forward(ids, state)
        if lines:
            logits, state = (
                torch.where(ids[:, None] == 0, reset, current) for reset, current in zip(initial, (logits, state))
            )
    future_costs = torch.zeros(ROLLOUT_LENGTH, ROLLOUT_COUNT)
    for step in reversed(range(ROLLOUT_LENGTH - 1)):
        future_costs[step] = (greedy_costs[step + 1] + DISCOUNT * future_costs[step + 1]) * (
            (chosen_ids[step] != 0) | (not lines)
        )
    targets = future_costs[:-ROLLOUT_TAIL_LENGTH].flatten()
    return (
        torch.cat(features[:-ROLLOUT_TAIL_LENGTH]),
        torch.cat(chosen_ids[:-ROLLOUT_TAIL_LENGTH]),
        targets - targets.mean(),
    )


@dataclass(frozen=True)
class SearchOptions:
    guided: bool = False  # A* instead of beam search
    width: int = 96
    lookahead: int = 48  # a character is committed once the search is this many characters past it
    allow_loops: bool = False
    only_new: bool = False  # excludes items that are in the training list


class Hypotheses:
    """The beam's texts. `match_lengths[i, j]` is the length of the suffix of text i that also ends before offset j."""

    def __init__(self, prime_ids: TokenIds) -> None:
        self.text = np.zeros((1, 0), np.uint16)
        self.match_lengths = np.zeros((1, 0), np.uint8)
        for token_id in prime_ids[-REPEAT_WINDOW:]:
            self.extend(np.zeros(1, np.int64), np.array([token_id]))

    def extend(self, parents: NDArray[np.int64], ids: NDArray[np.int64]) -> None:
        text = self.text[parents]
        new_ids = ids.astype(np.uint16)[:, None]
        extended_lengths = (np.minimum(self.match_lengths[parents], NO_REPEAT_LENGTH) + 1) * (text == new_ids)
        self.match_lengths = np.concatenate([np.zeros_like(new_ids, np.uint8), extended_lengths], 1)[:, -REPEAT_WINDOW:]
        self.text = np.concatenate([text, new_ids], 1)[:, -REPEAT_WINDOW:]

    def find_dominated(self, parents: NDArray[np.int64], ids: NDArray[np.int64]) -> Tensor:
        """Return, for each candidate, whether an earlier candidate has the same suffix."""
        suffixes = np.concatenate([self.text[parents, 1 - RECOMBINATION_LENGTH :], ids.astype(np.uint16)[:, None]], 1)
        first_indices = np.unique(suffixes.view(f"V{2 * suffixes.shape[1]}"), return_index=True)[1]
        return torch.from_numpy(np.bincount(first_indices, minlength=len(suffixes)) == 0)

    def compute_penalties(self, vocabulary_size: int) -> Tensor:
        """Return the repetition penalty of each next character, with shape (hypotheses, vocabulary_size)."""
        rows, offsets = np.nonzero(self.match_lengths >= REPEAT_PENALTY_LENGTH)
        lengths = self.match_lengths[rows, offsets]
        penalties = np.zeros((len(self.text), vocabulary_size), np.float32)
        # The penalty is finite, so that the search can continue when every character repeats.
        match_penalties = np.where(lengths >= NO_REPEAT_LENGTH - 1, 1000, REPEAT_PENALTY).astype(np.float32)
        np.maximum.at(penalties, (rows, self.text[rows, offsets]), match_penalties)
        return torch.from_numpy(penalties)


def find_likeliest_texts(
    model: TextModel,
    prime: str,
    length: int,
    count: int,
    options: SearchOptions,
    on_character: Callable[[str], None] = lambda text: None,
) -> list[Sample]:
    """Run the search that `options` selects. For a single result, `on_character` gets each committed character."""
    if count > limits.MAX_BEAM_WIDTH or (count > 1 and length >= REPEAT_WINDOW and not model.context.lines):
        raise Refused(
            f"A search gives at most {limits.MAX_BEAM_WIDTH:,} results, "
            f"and only one if the length is {REPEAT_WINDOW:,} characters or more."
        )
    decoder = create_decoder(model, max(options.width, count))
    prompt_ids = encode_prompt(model.context, prime)
    heuristic = fit_heuristic(decoder, prompt_ids, model.context.lines) if options.guided else None
    return run_beam_search(decoder, model.context, prompt_ids, length, count, options, heuristic, on_character)


@torch.inference_mode()
def run_beam_search(
    decoder: TextDecoder,
    context: TextContext,
    prompt_ids: TokenIds,
    length: int,
    count: int,
    options: SearchOptions,
    heuristic: CostHeuristic | None = None,
    on_character: Callable[[str], None] = lambda text: None,
) -> list[Sample]:
    """Return the `count` likeliest texts of `length` characters, or in `lines` mode the likeliest whole items."""
    vocabulary_size = len(context.vocabulary)
    width = max(options.width, count)
    prime_ids = prompt_ids[len(context.warmup_ids) :]
    is_single_result = count == 1 and not context.lines
    lookahead = min(options.lookahead, REPEAT_WINDOW - 1) if is_single_result else REPEAT_WINDOW - 1
    logits, state = decoder.run_prompt(prompt_ids)
    hypotheses = Hypotheses(prime_ids)
    penalized_costs = raw_costs = torch.zeros(1, dtype=torch.float64)  # of each hypothesis, in nats
    committed = ""
    items: list[tuple[float, str]] = []
    for depth in range(length + context.lines):
        costs = -logits.log_softmax(1)
        candidate_costs = penalized_costs[:, None] + costs
        if context.lines:
            _collect_finished_items(
                items, context, prime_ids, hypotheses, depth, raw_costs + costs[:, 0], count, options.only_new
            )
            candidate_costs[:, 0] = math.inf
            if depth in (length, lookahead) or (len(items) == count and items[-1][0] <= candidate_costs.min()):
                break
        elif not options.allow_loops:
            candidate_costs += hypotheses.compute_penalties(vocabulary_size)
        if depth - len(committed) >= lookahead:
            oldest_ids = hypotheses.text[:, -lookahead]
            best_id = oldest_ids[int(candidate_costs.amin(1).argmin())]
            candidate_costs[torch.from_numpy(oldest_ids != best_id)] = math.inf
            committed += context.vocabulary[best_id]
            on_character(committed[-1])
        candidate_costs = candidate_costs.flatten()
        candidate_count = min(width * CANDIDATES_PER_BEAM, int(candidate_costs.isfinite().sum()))
        chosen = candidate_costs.topk(candidate_count, largest=False).indices
        priorities = candidate_costs[chosen]
        parents, ids = chosen // vocabulary_size, chosen % vocabulary_size
        if is_single_result:
            priorities = priorities + RECOMBINATION_PENALTY * hypotheses.find_dominated(parents.numpy(), ids.numpy())
        if heuristic is not None:
            priorities = priorities + heuristic.estimate_cost(state, parents, ids, length - depth - 1)
        chosen = chosen[priorities.topk(min(width, len(chosen)), largest=False).indices]
        parents, ids = chosen // vocabulary_size, chosen % vocabulary_size
        penalized_costs = candidate_costs[chosen]
        raw_costs = raw_costs[parents] + costs[parents, ids]
        hypotheses.extend(parents.numpy(), ids.numpy())
        logits, state = decoder.forward(ids, state[parents])
    if context.lines:
        return [Sample(restore_line_breaks(text), nats / (len(text) + 1) / math.log(2)) for nats, text in items]
    uncommitted_ids = hypotheses.text[:, hypotheses.text.shape[1] - (length - len(committed)) :]
    # Results are selected by penalized cost, and reported with their raw cost.
    samples = [
        Sample(
            committed + decode_ids(context.vocabulary, uncommitted_ids[i]),
            float(raw_costs[i]) / max(length, 1) / math.log(2),
        )
        for i in penalized_costs.argsort()[:count].tolist()
    ]
    return sorted(samples, key=lambda sample: sample.bits_per_char)


def _collect_finished_items(
    items: list[tuple[float, str]],
    context: TextContext,
    prime_ids: TokenIds,
    hypotheses: Hypotheses,
    depth: int,
    final_costs: Tensor,
    count: int,
    only_new: bool,
) -> None:
    """Add the hypotheses that end at `depth` to `items`, and keep the `count` with the lowest cost."""
    max_cost = items[-1][0] if len(items) == count else math.inf
    for row in (final_costs < max_cost).nonzero()[:, 0].tolist():
        text = decode_ids(context.vocabulary, hypotheses.text[row, hypotheses.text.shape[1] - depth :])
        item = decode_ids(context.vocabulary, prime_ids) + text
        if item.strip() and not (only_new and is_training_item(context, item)):
            items.append((float(final_costs[row]), text))
    items[:] = sorted(items)[:count]
