"""Autoregressive decoding, and random sampling of running text or of a list's items."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from growable import limits
from growable.errors import Refused
from growable.model.decode import DecodeStep
from growable.model.forward import FunctionalModel, RecurrentState
from growable.model.state import create_generator
from growable.tasks.text.decontamination import PIECE_LENGTH, is_in_sorted
from growable.tasks.text.head import EMBEDDING_KEY, CharacterHead
from growable.tasks.text.model import TextContext, TextModel
from growable.tasks.text.ngrams import NGRAM_EMBEDDING_KEY, NGRAM_LOOKBACK, NGramTable
from growable.tasks.text.reader import ITEM_LINE_BREAK, join_items, restore_line_breaks
from growable.tasks.text.split import hash_items
from growable.tasks.text.tokenizer import END_OF_LINE, UNKNOWN_ID, TokenIds, decode_ids
from growable.training.device import select_dtype

RECENT_IDS_KEY = "input/recent"  # the last token ids minus UNKNOWN_ID, so that a zero state means no context
MAX_BATCH_SIZE = 1024  # sequences sampled at a time
MAX_ATTEMPTS_PER_ITEM = 200
WARMUP_CHARS = 256  # the length of an export's warm-up text
BURN_IN_CHARS = 32  # discarded from the start of an unprimed sample
PREVIEW_TEMPERATURE = 0.8  # for text that is generated without a user's request


class TextDecoder(DecodeStep):
    """One decoding step: (ids (batch,), state (batch, size)) -> (logits (batch, vocabulary size), state)."""

    def __init__(
        self, model: FunctionalModel, ngrams: NGramTable | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(model, dtype)
        self.ngrams = ngrams or NGramTable.create_empty()
        if self.ngrams:
            self.state_sizes[RECENT_IDS_KEY] = NGRAM_LOOKBACK
        self.embedding = model.weights[EMBEDDING_KEY].float()

    def forward(self, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state_parts = dict(zip(self.state_sizes, state.split_with_sizes(list(self.state_sizes.values()), 1)))
        embedded = self.embedding.index_select(0, ids)
        if self.ngrams:
            window = torch.cat([state_parts[RECENT_IDS_KEY], ids[:, None] - UNKNOWN_ID], 1)
            rows = self.ngrams.find_suffix_rows(window.long() + UNKNOWN_ID)
            embedded = embedded + F.embedding(rows, self.model.weights[NGRAM_EMBEDDING_KEY]).sum(1)
            state_parts[RECENT_IDS_KEY] = window[:, 1:]
        return self.run_timestep(embedded, state_parts), torch.cat(list(state_parts.values()), 1)

    @torch.no_grad()
    def run_prompt(self, prompt_ids: TokenIds) -> tuple[Tensor, Tensor]:
        """Return the logits and the state of one sequence after reading `prompt_ids` from a zero state."""
        ids = torch.from_numpy(prompt_ids).to(self.embedding.device).long()
        recurrent_state = RecurrentState()
        if len(ids) > 1:
            for chunk in self.ngrams.build_inputs(ids)[:-1].split(1024):
                _, recurrent_state = self.model(
                    CharacterHead.encode_inputs(self.model, chunk[:, None]), recurrent_state
                )
        recent_ids = F.pad(ids[:-1] - UNKNOWN_ID, (NGRAM_LOOKBACK, 0))[None, -NGRAM_LOOKBACK:]
        tensors = recurrent_state.tensors | {RECENT_IDS_KEY: recent_ids}
        phases = {
            f"{layer.name}/clock": recurrent_state.timestep_offset % layer.every for layer in self.architecture.layers
        }
        state_parts = [
            tensors.get(key, self.embedding.new_full((1, size), phases.get(key, 0))).float()
            for key, size in self.state_sizes.items()
        ]
        return self.forward(ids[-1:], torch.cat(state_parts, 1))


@dataclass(frozen=True)
class Sample:
    text: str  # without the prime
    bits_per_char: float  # at temperature 1, without filtering; an item's terminator counts as a character


@dataclass(frozen=True)
class TokenSampler:
    """Draws tokens with temperature, top-k and top-p (nucleus) sampling."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def draw_ids(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        if self.temperature < 1e-6:
            return logits.argmax(1)
        logits = logits / self.temperature
        if self.top_k is not None and self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -math.inf)
        probabilities = logits.softmax(1)
        if self.top_p is not None:
            sorted_probabilities, order = probabilities.sort(descending=True)
            probabilities = probabilities.scatter(
                1, order, sorted_probabilities * (sorted_probabilities.cumsum(1) - sorted_probabilities < self.top_p)
            )
        return probabilities.div_(torch.empty_like(probabilities).exponential_(generator=generator)).argmax(1)


def create_decoder(model: TextModel, batch_size: int) -> TextDecoder:
    """Create a CPU decoder: launch latency dominates a step on a GPU. Reduced precision only helps large batches."""
    network = model.network.map_tensors(Tensor.cpu)
    dtype = select_dtype(model.precision, network.device) if batch_size >= 32 else torch.float32
    return TextDecoder(network.to_functional_model(), model.context.ngrams, dtype)


def encode_known_text(context: TextContext, text: str, description: str) -> TokenIds:
    if unknown := sorted(set(text) - set(context.vocabulary)):
        raise Refused(f"{description} has characters that the network has never seen: {', '.join(map(repr, unknown))}.")
    return context.encode_text(text)


def encode_prompt(context: TextContext, prime: str) -> TokenIds:
    """Return the warm-up ids followed by the ids of `prime`."""
    if context.lines and ITEM_LINE_BREAK in context.vocabulary:
        prime = prime.replace(END_OF_LINE, ITEM_LINE_BREAK)
    if context.lines and END_OF_LINE in prime:
        raise Refused("In `lines` mode a prime is the start of one item, so it cannot have a line break.")
    return np.concatenate([context.warmup_ids, encode_known_text(context, prime, "The prime")])


@torch.inference_mode()
def generate_ids(
    decoder: TextDecoder, prompt_ids: TokenIds, batch_size: int, sampler: TokenSampler, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, indefinitely, the next id of each sequence and the logits from which it was drawn."""
    logits, state = (tensor.expand(batch_size, -1) for tensor in decoder.run_prompt(prompt_ids))
    while True:
        ids = sampler.draw_ids(logits, generator)
        yield ids, logits
        logits, state = decoder.forward(ids, state)


def stream_sample(model: TextModel, prime: str, length: int, sampler: TokenSampler, seed: int) -> Iterator[str]:
    """Return an iterator over the characters of one sample."""
    decoder = create_decoder(model, 1)
    steps = generate_ids(decoder, encode_prompt(model.context, prime), 1, sampler, create_generator(seed))
    return (model.context.vocabulary[int(ids)] for ids, _ in islice(steps, length))


def _sample_batch(
    context: TextContext,
    decoder: TextDecoder,
    prompt_ids: TokenIds,
    batch_size: int,
    length: int,
    sampler: TokenSampler,
    generator: torch.Generator,
) -> list[Sample | None]:
    """Return `batch_size` samples, with None for each item that did not end within `length` characters."""
    terminator_length = int(context.lines)
    ids = np.zeros((length + terminator_length, batch_size), np.int32)
    nats = np.zeros(batch_size)
    lengths = np.zeros(batch_size, np.int64)
    is_active = np.ones(batch_size, np.bool_)
    for step_ids, (drawn_ids, logits) in zip(ids, generate_ids(decoder, prompt_ids, batch_size, sampler, generator)):
        step_ids[:] = drawn_ids.numpy()
        nats += F.cross_entropy(logits, drawn_ids, reduction="none").numpy() * is_active
        lengths += is_active
        if context.lines:
            is_active &= step_ids != 0
            if not is_active.any():
                break
    samples: list[Sample | None] = []
    for index, token_count in enumerate(lengths.tolist()):
        if context.lines and is_active[index]:
            samples.append(None)
        else:
            text = decode_ids(context.vocabulary, ids[: token_count - terminator_length, index])
            samples.append(Sample(restore_line_breaks(text), nats[index] / max(token_count, 1) / math.log(2)))
    return samples


def is_training_item(context: TextContext, item: str) -> bool:
    hashes = hash_items([item.strip().replace(END_OF_LINE, ITEM_LINE_BREAK)])
    return bool(is_in_sorted(hashes, context.item_hashes)[0])


def generate_samples(
    model: TextModel, prime: str, length: int, count: int, sampler: TokenSampler, seed: int, only_new: bool = True
) -> tuple[list[Sample], int]:
    """Return up to `count` samples, and the number of items discarded as duplicate, known, empty or unfinished."""
    context = model.context
    if context.lines:
        length = min(length, limits.MAX_ITEM_CHARS)
    generator = create_generator(seed)
    decoder = create_decoder(model, count)
    prompt_ids = encode_prompt(context, prime)
    samples: list[Sample] = []
    rejected_items = {""}
    discarded_count = 0
    while len(samples) < count:
        if discarded_count >= min(MAX_ATTEMPTS_PER_ITEM * count, MAX_ATTEMPTS_PER_ITEM * 20 + 10 * len(samples)):
            break
        spare_count = discarded_count + 8 if context.lines else 0
        batch_size = min(MAX_BATCH_SIZE, count - len(samples) + spare_count)
        for sample in _sample_batch(context, decoder, prompt_ids, batch_size, length, sampler, generator):
            if len(samples) == count:
                break
            item = "" if sample is None else (prime + sample.text).strip()
            is_rejected = context.lines and (item in rejected_items or (only_new and is_training_item(context, item)))
            if sample is None or is_rejected:
                discarded_count += 1
            else:
                samples.append(sample)
                if only_new:
                    rejected_items.add(item)
    return samples, discarded_count


def generate_preview(model: TextModel) -> str:
    """Return a short sample that shows training progress. It is unprimed, and contains no training item."""
    context = model.context
    if not context.lines:
        return restore_line_breaks(generate_unprimed_text(model, 160))
    mean_item_length = len(context.excerpt) / context.excerpt.count(END_OF_LINE)
    count, length = (8, 40) if mean_item_length < 20 else (2, min(600, round(3 * mean_item_length)))
    decoder = create_decoder(model, 2 * count)
    generator = create_generator(model.network.step)
    sampler = TokenSampler(PREVIEW_TEMPERATURE)
    samples = _sample_batch(context, decoder, context.warmup_ids, 2 * count, length, sampler, generator)
    items = [sample.text for sample in samples if sample and sample.text and not is_training_item(context, sample.text)]
    return (", " if count > 2 else "\n\n").join(items[:count])


def generate_unprimed_text(model: TextModel, length: int) -> str:
    """Generate at most `length` characters from a state that has read none of the user's text.

    Long running text consists of several passages, decoded as one batch and joined by line breaks. In `lines` mode,
    return items that are not in the training list, each followed by `END_OF_LINE`. A single item that exceeds `length`
    is truncated.
    """
    context = model.context
    if not context.lines:
        # Each passage is long enough to contain a stored hash if it is memorized, which `redact_sample` relies on.
        passage_count = max(1, length // (context.holdout.stride + 2 * PIECE_LENGTH))
        sequences = _decode_unprimed_batch(model, passage_count, BURN_IN_CHARS + math.ceil(length / passage_count))
        return END_OF_LINE.join(sequence[BURN_IN_CHARS:] for sequence in sequences)[:length]
    batch_size = min(256, 2 + 2 * length * context.excerpt.count(END_OF_LINE) // len(context.excerpt))
    sequences = _decode_unprimed_batch(model, batch_size, BURN_IN_CHARS + length)
    items = (sequence.partition(END_OF_LINE)[0] for sequence in sequences)
    text = join_items(item for item in items if item and not is_training_item(context, item))[:length]
    return text[: text.rfind(END_OF_LINE) + 1] or (text and text[:-1] + END_OF_LINE)


def _decode_unprimed_batch(model: TextModel, batch_size: int, length: int) -> list[str]:
    """Return `batch_size` sequences of `length` characters. In `lines` mode, stop once each has ended an item."""
    context = model.context
    decoder = create_decoder(model, batch_size)
    generator = create_generator(model.network.step)
    sampler = TokenSampler(PREVIEW_TEMPERATURE)
    steps = []
    has_ended = torch.zeros(batch_size, dtype=torch.bool)
    for ids, _ in islice(
        generate_ids(decoder, context.encode_text(END_OF_LINE), batch_size, sampler, generator), length
    ):
        steps.append(ids)
        if context.lines:
            has_ended = has_ended | (ids == 0)
            if has_ended.all():
                break
    return [decode_ids(context.vocabulary, ids) for ids in torch.stack(steps, 1).int().numpy()]


def generate_warmup_text(model: TextModel) -> str:
    """Return an export's warm-up text. It is generated without a prime, instead of copied from the training text."""
    context = model.context
    if context.lines:
        return END_OF_LINE
    decoder = create_decoder(model, 1)
    prompt_ids = context.encode_text(END_OF_LINE)
    sampler = TokenSampler(PREVIEW_TEMPERATURE)
    [sample] = _sample_batch(context, decoder, prompt_ids, 1, 2 * WARMUP_CHARS, sampler, create_generator(0))
    assert sample is not None
    text = sample.text
    if END_OF_LINE in text[WARMUP_CHARS:]:
        text = text[: text.rfind(END_OF_LINE) + 1]
    return text[-WARMUP_CHARS:]


@torch.no_grad()
def truncate_sample(model: TextModel, prime: str, sample: Sample, stop: str | None) -> Sample:
    """Return the part of `sample` before the first `stop` string, with `bits_per_char` recomputed."""
    if not stop or stop not in sample.text:
        return sample
    text = sample.text.partition(stop)[0]
    if not text:
        return Sample("", 0.0)
    context = model.context
    functional_model = model.network.map_tensors(Tensor.cpu).to_functional_model()
    ids = torch.from_numpy(encode_prompt(context, prime + text)).long()
    inputs = context.encode_inputs(functional_model, context.ngrams.build_inputs(ids[:-1, None]))
    outputs, _ = functional_model(inputs, RecurrentState())
    losses = context.compute_losses(functional_model, outputs, ids[1:, None])
    return Sample(text, float(losses[-len(text) :].mean()) / math.log(2))


def stream_until_stop(characters: Iterator[str], stop: str | None) -> Iterator[str]:
    """Yield `characters` up to the first `stop` string, buffering any that could be its prefix."""
    buffer = ""
    for character in characters:
        buffer += character
        if stop and buffer.endswith(stop):
            buffer = buffer.removesuffix(stop)
            break
        safe_length = max(0, len(buffer) - len(stop or " ") + 1)
        yield buffer[:safe_length]
        buffer = buffer[safe_length:]
    yield buffer
