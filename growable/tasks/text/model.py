"""The text data that a snapshot stores (`TextContext`), and the evaluation batches built from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from growable.model.forward import FunctionalModel
from growable.model.state import ModelState
from growable.tasks.text.head import CharacterHead
from growable.tasks.text.ngrams import NGramTable
from growable.tasks.text.split import Holdout, sample_passages
from growable.tasks.text.tokenizer import END_OF_LINE, UNKNOWN_ID, TokenIds, encode_text, hash_text
from growable.training.device import select_dtype
from growable.training.task import Batch

BLOCK_CHARS = 1 << 18


class TokenBlock(NamedTuple):
    """Sequences that start from a zero state. `ids[t]` is the input, and `ids[t + 1]` the target."""

    ids: TokenIds  # (timesteps + 1, sequences)
    loss_mask: NDArray[np.bool_]  # (timesteps, sequences): false for warm-up, padding and unknown targets


def _create_block(
    ids: TokenIds, starts: NDArray[np.int64], lengths: NDArray[np.int64], warmup_length: int = 0
) -> TokenBlock:
    timesteps = np.arange(int(lengths.max()) + 1)[:, None]
    sequences = ids.take(starts + timesteps, mode="clip")
    return TokenBlock(
        sequences, (timesteps[:-1] >= warmup_length) & (timesteps[:-1] < lengths) & (sequences[1:] != UNKNOWN_ID)
    )


def create_stream_blocks(
    warmup_ids: TokenIds, ids: TokenIds, sequence_length: int, warmup_length: int
) -> Iterator[TokenBlock]:
    """Split `ids` into sequences of about `sequence_length`, each preceded by `warmup_length` unscored tokens.

    `warmup_ids` precede the first sequence.
    """
    sequence_count = max(1, len(ids) // sequence_length)
    bounds = np.arange(sequence_count + 1) * len(ids) // sequence_count
    ids = np.concatenate([np.zeros(warmup_length + 1, np.int32), warmup_ids, ids])[-len(ids) - warmup_length - 1 :]
    for group in np.array_split(np.arange(sequence_count), -(-sequence_count // 64)):
        yield _create_block(ids, bounds[group], np.diff(bounds)[group] + warmup_length, warmup_length)


def create_window_blocks(ids: TokenIds, window: int) -> Iterator[TokenBlock]:
    """Split `ids` into windows whose only context is the one preceding token."""
    window = min(window, len(ids))
    starts = np.arange(0, len(ids), window)
    lengths = np.minimum(window, len(ids) - starts)
    ids = np.insert(ids, 0, 0)
    batch_size = min(256, max(1, BLOCK_CHARS // window))
    for first in range(0, len(starts), batch_size):
        yield _create_block(ids, starts[first : first + batch_size], lengths[first : first + batch_size])


class ItemList:
    """The items in `ids`, each of which is terminated by `END_OF_LINE`."""

    def __init__(self, ids: TokenIds) -> None:
        self.ids = np.insert(ids, 0, 0)
        ends = np.flatnonzero(self.ids == 0)
        self.starts = ends[:-1]
        self.lengths = np.diff(ends)

    def sort_by_length(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return indices[np.argsort(-self.lengths[indices], kind="stable")]

    def create_block(self, indices: NDArray[np.int64]) -> TokenBlock:
        return _create_block(self.ids, self.starts[indices], self.lengths[indices])

    def group_by_length(self) -> Iterator[NDArray[np.int64]]:
        """Yield the indices of all items, in batches of similar length."""
        order = self.sort_by_length(np.arange(len(self.starts)))
        while len(order):
            batch_size = min(512, max(8, 8192 // int(self.lengths[order[0]])))
            yield order[:batch_size]
            order = order[batch_size:]


@dataclass(frozen=True, eq=False)
class TextContext(CharacterHead):
    vocabulary: str
    lines: bool
    holdout: Holdout
    excerpt: str  # of the training text
    item_hashes: NDArray[np.uint32]  # sorted hashes of a list's items
    ngrams: NGramTable = field(default_factory=NGramTable.create_empty)

    @property
    def validation(self) -> str:
        return self.holdout.validation

    @cached_property
    def validation_id(self) -> str:
        return hash_text(f"{self.lines}{self.validation}")[:8]

    @cached_property
    def warmup_ids(self) -> TokenIds:
        """Training text that ends with a line break, to warm up the recurrent state before generating or scoring."""
        if self.lines:
            return self.encode_text(END_OF_LINE)
        return self.encode_text((self.excerpt[: self.excerpt.rfind(END_OF_LINE) + 1] or self.excerpt)[-256:])

    def encode_text(self, text: str) -> TokenIds:
        return encode_text(self.vocabulary, text)

    def sample_text(self, text: str, char_count: int | None) -> str:
        return sample_passages(
            lambda start, count: text[start : start + count], len(text), char_count or len(text), self.lines
        )

    def create_batch(self, block: TokenBlock) -> Batch:
        ids = torch.from_numpy(block.ids).long()
        return Batch(self.ngrams.build_inputs(ids[:-1]), ids[1:], torch.from_numpy(block.loss_mask))

    def create_batches(self, examples: str, size: int | None, sequence_length: int, warmup_length: int) -> list[Batch]:
        ids = self.encode_text(self.sample_text(examples, size))
        if self.lines:
            items = ItemList(ids)
            return [self.create_batch(items.create_block(group)) for group in items.group_by_length()]
        return [
            self.create_batch(block)
            for block in create_stream_blocks(self.warmup_ids, ids, sequence_length, warmup_length)
        ]


class TextModel(NamedTuple):
    context: TextContext
    network: ModelState
    precision: str = "auto"

    def build_model(self) -> FunctionalModel:
        return self.network.to_functional_model(dtype=select_dtype(self.precision, self.network.device))
