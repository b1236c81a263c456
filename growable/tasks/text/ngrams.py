"""N-gram embeddings (`phrases` in the policy): the table of frequent n-grams, and their selection by count."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from growable.migrations.pickles import restore_pickled_fields
from growable.tasks.text.tokenizer import UNKNOWN_ID, TokenFile, TokenIds

NGRAM_EMBEDDING_KEY = "input/phrases"
NGRAM_LENGTHS = (2, 3, 4, 6, 8)
NGRAM_LOOKBACK = NGRAM_LENGTHS[-1] - 1
PADDING_ID = -2  # pads an n-gram on the left
MIN_NGRAM_COUNT = 4
MAX_NGRAMS = 1 << 17
COUNTED_CHARS = 1 << 22  # sample size for counting n-grams
MEASURED_CHARS = 1 << 18  # sample size for `estimate_ngram_gain`
REDUNDANCY_RATIO = 0.9  # an n-gram with this fraction of its suffix's count would duplicate the suffix's embedding
SLOTS_PER_NGRAM = 8  # keeps hash collisions rare; a colliding n-gram is dropped
MIN_STALE_FRACTION = 0.1  # of a full table that must be stale before any n-gram is evicted

Counts = NDArray[np.int64]

# An n-gram's hash is the dot product of its right-aligned ids with these. With ids below 2^17 it stays below 2^63.
# Stored tables are collision-free under these multipliers, so they must not change.
HASH_MULTIPLIERS = (
    0x7FEB352D847,
    0x1B873593CC9,
    0x4F1BBCDCBFB,
    0x3C6EF372FE9,
    0x61C8864680B,
    0x2545F4914F7,
    0x14057B7EF77,
    0x5851F42D4C9,
)
_HASH_MULTIPLIERS = torch.tensor(HASH_MULTIPLIERS)
_MULTIPLIERS_BY_LENGTH = _HASH_MULTIPLIERS[:, None] * (
    torch.arange(NGRAM_LOOKBACK, -1, -1)[:, None] < torch.tensor(NGRAM_LENGTHS)
)


def hash_ngrams(ids: TokenIds) -> Tensor:
    return ((torch.from_numpy(ids) - PADDING_ID) * _HASH_MULTIPLIERS).sum(1)


def compute_slots(hashes: Tensor, slot_count: int) -> Tensor:
    return (hashes ^ (hashes >> 23)) & (slot_count - 1)


@dataclass(frozen=True, eq=False)
class NGramTable:
    """A collision-free hash table of n-grams. Row 0 means no n-gram, and its embedding is always zero."""

    ids: TokenIds  # (rows, max length): the left-padded token ids of each n-gram
    slot_count: int = 1  # a power of two

    __setstate__ = restore_pickled_fields

    @staticmethod
    def create_empty() -> NGramTable:
        return NGramTable(np.full((1, NGRAM_LOOKBACK + 1), PADDING_ID, np.int32))

    def __len__(self) -> int:
        return len(self.ids) - 1

    @cached_property
    def index(self) -> tuple[Tensor, Tensor]:
        """The row in each slot, and the hash of each row."""
        row_hashes = hash_ngrams(self.ids)
        slot_rows = torch.zeros(self.slot_count, dtype=torch.int32)
        slot_rows[compute_slots(row_hashes[1:], self.slot_count)] = torch.arange(1, len(row_hashes), dtype=torch.int32)
        return slot_rows, row_hashes

    def find_rows(self, hashes: Tensor) -> Tensor:
        """Return the row of each hash, or 0 if it is not in the table."""
        slot_rows, row_hashes = self.index
        flat_hashes = hashes.flatten()
        rows = slot_rows.index_select(0, compute_slots(flat_hashes, self.slot_count)).long()
        return (rows * (row_hashes.index_select(0, rows) == flat_hashes)).view(hashes.shape)

    def find_suffix_rows(self, windows: Tensor) -> Tensor:
        """Map token ids (..., max length) to the rows of their suffixes (..., len(NGRAM_LENGTHS))."""
        return self.find_rows((windows - PADDING_ID) @ _MULTIPLIERS_BY_LENGTH)

    def build_inputs(self, ids: Tensor, preceding_ids: Tensor | None = None) -> Tensor:
        """Map `ids` (timesteps, ...) to (timesteps, ..., the id followed by the rows of the n-grams ending there).

        `preceding_ids` are the `NGRAM_LOOKBACK` tokens before `ids`, if there are any.
        """
        if not len(self):
            return ids[..., None]
        if preceding_ids is None:
            preceding_ids = ids.new_full((NGRAM_LOOKBACK, *ids.shape[1:]), UNKNOWN_ID)
        rows = self.find_suffix_rows(torch.cat([preceding_ids, ids]).cpu().long().unfold(0, NGRAM_LOOKBACK + 1, 1))
        return torch.cat([ids[..., None], rows.to(ids)], -1)

    def decode_ngrams(self, vocabulary: str) -> list[str]:
        return ["".join(vocabulary[i] for i in row if i != PADDING_ID) for row in self.ids.tolist()]


def sample_tokens(tokens: TokenFile, char_count: int) -> NDArray[np.uint16]:
    passage_count = 1 if len(tokens) <= char_count else 64
    return np.concatenate(
        [tokens.read(i * len(tokens) // passage_count, char_count // passage_count) for i in range(passage_count)]
    )


def count_frequent_ngrams(ids: TokenIds, lines: bool) -> tuple[TokenIds, Counts]:
    """Return the frequent, non-redundant n-grams of `ids` and their counts. With `lines`, none spans two items."""
    shifted_ids = ids.astype(np.uint64) + np.uint64(-PADDING_ID)
    end_offsets = np.arange(NGRAM_LOOKBACK, len(ids), dtype=np.uint64)
    hashes = np.zeros(len(end_offsets), np.uint64)
    suffix_counts = np.full(len(ids), 2 * len(ids), np.int32)  # per offset, the count of the next shorter n-gram
    ngrams_by_length, counts_by_length = [], []
    for length in range(1, NGRAM_LOOKBACK + 2):
        multiplier = np.uint64(HASH_MULTIPLIERS[-length] * 0x9E3779B97F4A7C15 % 2**64)
        hashes += shifted_ids[NGRAM_LOOKBACK + 1 - length :][: len(end_offsets)] * multiplier
        if length not in NGRAM_LENGTHS:
            continue
        # Sorting a 40-bit hash packed with a 24-bit offset is several times faster than an argsort.
        keys = hashes >> 24 << 24 | end_offsets
        keys.sort()
        offsets = keys.astype(np.int32) & 0xFFFFFF
        keys >>= 24
        group_starts = np.flatnonzero(np.append(len(end_offsets) > 0, keys[1:] != keys[:-1]))
        counts = np.diff(group_starts, append=len(end_offsets))
        selected = np.flatnonzero(counts >= MIN_NGRAM_COUNT)
        selected = selected[counts[selected] < REDUNDANCY_RATIO * suffix_counts[offsets[group_starts[selected]]]]
        ngrams = ids[offsets[group_starts[selected]][:, None] + np.arange(1 - length, 1)]
        is_valid = (ngrams[:, 1:] != 0).all(1) | (not lines)
        padding = ((0, 0), (NGRAM_LOOKBACK + 1 - length, 0))
        ngrams_by_length.append(np.pad(ngrams[is_valid], padding, constant_values=PADDING_ID))
        counts_by_length.append(counts[selected][is_valid])
        if length != NGRAM_LENGTHS[-1]:
            suffix_counts[offsets] = counts.astype(np.int32).repeat(counts)
    return np.concatenate(ngrams_by_length), np.concatenate(counts_by_length)


def extend_ngram_table(table: NGramTable, candidates: TokenIds, counts: Counts, max_size: int) -> NGramTable:
    """Return `table` with the most frequent `candidates`. If it is full, evict n-grams that are not candidates."""
    ranked = candidates[np.argsort(-counts, kind="stable")]
    rows = table.find_rows(hash_ngrams(ranked)).numpy()
    added = ranked[:max_size][rows[:max_size] == 0]
    kept = table.ids[1:]
    stale_indices = np.flatnonzero(np.bincount(rows, minlength=len(table.ids))[1:] == 0)
    excess_count = len(kept) + len(added) - max_size
    if excess_count > 0 and len(stale_indices) > MIN_STALE_FRACTION * len(kept):
        kept = np.delete(kept, stale_indices[-excess_count:], 0)
    ids = np.concatenate([kept, added])
    slot_count = max(table.slot_count, 1 << (SLOTS_PER_NGRAM * min(len(ids), max_size)).bit_length())
    first_in_slot = np.sort(np.unique(compute_slots(hash_ngrams(ids), slot_count).numpy(), return_index=True)[1])
    return NGramTable(np.concatenate([table.ids[:1], ids[first_in_slot[: max(max_size, len(kept))]]]), slot_count)


def count_occurrences(values: Counts, queries: Counts) -> Counts:
    """Return how often each of `queries` occurs in `values`."""
    sorted_values = np.sort(values)
    return sorted_values.searchsorted(queries, "right") - sorted_values.searchsorted(queries)


def estimate_ngram_gain(table: NGramTable, training_ids: TokenIds, validation_ids: TokenIds) -> float:
    """Return the validation nats per character that a count model over `table` saves compared with a bigram model."""
    vocabulary_size = int(max(training_ids.max(), validation_ids.max())) + 1
    training_inputs = table.build_inputs(torch.from_numpy(training_ids[:-1]).long()).numpy()
    validation_inputs = table.build_inputs(torch.from_numpy(validation_ids[:-1]).long()).numpy()
    unigram_counts = np.bincount(training_ids, minlength=vocabulary_size)
    probabilities = (unigram_counts[validation_ids[1:]] + 1) / (len(training_ids) + vocabulary_size)
    prior = max(8, vocabulary_size / 50)
    losses = []
    # Each context length is smoothed towards the one before it, from one character to the longest n-gram.
    for index, (contexts, queries) in enumerate(zip(training_inputs.T, validation_inputs.T)):
        joint_counts = count_occurrences(
            contexts * vocabulary_size + training_ids[1:], queries * vocabulary_size + validation_ids[1:]
        )
        smoothed = (joint_counts + prior * probabilities) / (count_occurrences(contexts, queries) + prior)
        probabilities = np.where((queries > 0) | (index == 0), smoothed, probabilities)
        losses.append(-np.log(probabilities).mean())
    return float(losses[0] - min(losses))
