"""Training batches. Each is a pure function of a cursor, so a resumed run reads the same data."""

from typing import Protocol

import numpy as np
import torch

from growable import limits
from growable.tasks.text.corpus import Corpus
from growable.tasks.text.model import ItemList, TextContext
from growable.tasks.text.ngrams import NGRAM_LOOKBACK
from growable.tasks.text.tokenizer import TokenIds
from growable.training.task import Batch, DataCursor
from growable.training.thread_pool import get_pool_size, parallel_map

PREFETCH_TOKENS = 1 << 16
PAGE_TOKENS = 1 << 14
PAGES_PER_SHARD = 128
BATCHES_PER_BUCKET = 8  # sorted by length together: more reduces padding, fewer mixes item lengths better


class BatchSampler(Protocol):
    def next_batch(self, cursor: DataCursor, batch_size: int, window: int) -> tuple[Batch, DataCursor]: ...


class ContiguousSampler:
    """Reads `batch_size` evenly spaced streams of the text. Each batch continues the previous one."""

    def __init__(self, corpus: Corpus, context: TextContext) -> None:
        self.tokens = corpus.tokens
        self.id_map = context.encode_text(corpus.tokens.alphabet)
        self.ngrams = context.ngrams
        self.prefetched = torch.zeros(0, 0, 1)
        self.prefetch_start = 0

    def next_batch(self, cursor: DataCursor, batch_size: int, window: int) -> tuple[Batch, DataCursor]:
        position = cursor[1]
        is_prefetched = 0 <= position - self.prefetch_start < len(self.prefetched) - window
        if self.prefetched.shape[1] != batch_size or not is_prefetched:
            self._prefetch(position, batch_size, window)
        offset = position - self.prefetch_start
        inputs = self.prefetched[offset : offset + window + 1]
        loss_mask = torch.ones(window, batch_size, dtype=torch.bool)
        return Batch(inputs[:-1], inputs[1:, :, 0], loss_mask), (0, position + window)

    def _prefetch(self, position: int, batch_size: int, window: int) -> None:
        length = max(window + 1, PREFETCH_TOKENS // batch_size) + NGRAM_LOOKBACK
        starts = [position - NGRAM_LOOKBACK + index * len(self.tokens) // batch_size for index in range(batch_size)]
        streams = [self.tokens.read_wrapped(start, length) for start in starts]
        ids = torch.from_numpy(self.id_map[np.stack(streams, 1)]).long()
        chunks = parallel_map(
            lambda chunk: self.ngrams.build_inputs(chunk[NGRAM_LOOKBACK:], chunk[:NGRAM_LOOKBACK]),
            ids.chunk(get_pool_size(), 1),
        )
        self.prefetched = torch.cat(chunks, 1)
        self.prefetch_start = position


class ShuffledSampler:
    """Reads a list's items in a new order each epoch, longest first within a batch.

    Pages of the list are assigned to shards at random, and items are shuffled one shard at a time, so memory does not
    grow with the list.
    """

    def __init__(self, corpus: Corpus, context: TextContext, seed: int) -> None:
        self.tokens = corpus.tokens
        self.id_map = context.encode_text(corpus.tokens.alphabet)
        self.seed = seed
        self.context = context
        self.loaded_shard = (-1, -1)  # (shard, batch size)

    def next_batch(self, cursor: DataCursor, batch_size: int, window: int) -> tuple[Batch, DataCursor]:
        shard, index = cursor
        if self.loaded_shard != (shard, batch_size):
            self._load_shard(shard, batch_size)
        if index >= len(self.batches):
            return self.next_batch((shard + 1, 0), batch_size, window)
        return self.context.create_batch(self.items.create_block(self.batches[index])), (shard, index + 1)

    def _load_shard(self, shard: int, batch_size: int) -> None:
        page_count = -(-len(self.tokens) // PAGE_TOKENS)
        shard_count = -(-page_count // PAGES_PER_SHARD)
        page_order = np.random.default_rng([self.seed, shard // shard_count]).permutation(page_count)
        self.items = ItemList(
            np.concatenate([self._read_page(int(page)) for page in page_order[shard % shard_count :: shard_count]])
        )
        rng = np.random.default_rng([self.seed, shard, 1])
        shuffled = rng.permutation(len(self.items.starts))
        self.batches = []
        for bucket in np.array_split(shuffled, max(1, len(shuffled) // (BATCHES_PER_BUCKET * batch_size))):
            batches = np.array_split(self.items.sort_by_length(bucket), max(1, round(len(bucket) / batch_size)))
            self.batches += [batches[i] for i in rng.permutation(len(batches))]
        self.loaded_shard = (shard, batch_size)

    def _read_page(self, page: int) -> TokenIds:
        """Return the ids of the items that start on `page`."""
        first = max(page * PAGE_TOKENS - 1, 0)
        ids = self.tokens.read(first, PAGE_TOKENS + limits.MAX_ITEM_CHARS + 2)
        starts = np.flatnonzero(np.insert(ids == 0, 0, page == 0))
        bounds = starts.take(
            starts.searchsorted([page * PAGE_TOKENS - first, (page + 1) * PAGE_TOKENS - first]), mode="clip"
        )
        return self.id_map[ids[bounds[0] : bounds[1]]]


def create_sampler(corpus: Corpus, context: TextContext, seed: int) -> BatchSampler:
    return ShuffledSampler(corpus, context, seed) if corpus.lines else ContiguousSampler(corpus, context)
