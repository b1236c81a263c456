"""Keeps all of a validation file's text out of the training text, including the part that is not evaluated."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from growable.tasks.text.decontamination import HASH_SPAN, PIECE_LENGTH, PieceMask, hash_windows, is_in_sorted
from growable.tasks.text.tokenizer import TokenFile

WINDOW = 4 * PIECE_LENGTH  # characters; distinct lines of a log often share one piece, but seldom four


@dataclass(frozen=True, eq=False)
class Exclusion:
    """The 64-bit hashes of a validation file's text."""

    hashes: NDArray[np.uint64]  # sorted: of a list's items, or of a stream's consecutive windows

    @classmethod
    def from_items(cls, batches: Iterable[list[str]]) -> Exclusion:
        return cls._merge(_hash_items(items) for items in batches)

    @classmethod
    def from_stream(cls, chunks: Iterable[str]) -> Exclusion:
        def hash_chunks() -> Iterator[NDArray[np.uint64]]:
            remainder = ""
            for chunk in chunks:
                text = remainder + chunk
                remainder = text[len(text) // WINDOW * WINDOW :]
                yield hash_windows(text, WINDOW)[::WINDOW]

        return cls._merge(hash_chunks())

    @classmethod
    def _merge(cls, parts: Iterable[NDArray[np.uint64]]) -> Exclusion:
        return cls(np.unique(np.concatenate([np.zeros(0, np.uint64), *map(np.unique, parts)])))

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.hashes.data)

    @cached_property
    def _prefix_table(self) -> PieceMask:
        table = np.zeros(1 << 22, np.bool_)
        table[self.hashes >> 42] = True
        return table

    def find_hashes(self, hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Return the indices of the `hashes` that are excluded."""
        indices = np.flatnonzero(self._prefix_table[hashes >> 42])
        return indices[is_in_sorted(hashes[indices], self.hashes)]

    def overlaps(self, text: str, lines: bool) -> bool:
        return len(self.find_hashes(_hash_items(text.split("\n")) if lines else hash_windows(text, WINDOW))) > 0

    def filter_items(self, items: list[str]) -> list[str]:
        excluded = set(self.find_hashes(_hash_items(items)).tolist())
        return [item for index, item in enumerate(items) if index not in excluded]

    def remove_from(self, tokens: TokenFile) -> None:
        """Remove every passage of at least 2 * WINDOW characters that `tokens` shares with the validation text."""
        piece_count = len(tokens) // PIECE_LENGTH + 1
        edges = np.zeros(piece_count + 1, np.int64)
        for start in range(0, len(tokens), HASH_SPAN):
            matches = start + self.find_hashes(hash_windows(tokens.read_text(start, HASH_SPAN + WINDOW - 1), WINDOW))
            # A shared passage can extend up to one window beyond its first and last whole window.
            np.add.at(edges, ((matches - WINDOW) // PIECE_LENGTH).clip(0, piece_count), 1)
            np.add.at(edges, ((matches + 2 * WINDOW) // PIECE_LENGTH + 1).clip(0, piece_count), -1)
        tokens.remove_pieces(edges.cumsum()[:-1] > 0, PIECE_LENGTH)


def _hash_items(items: list[str]) -> NDArray[np.uint64]:
    """Combine two CRC-32 checksums per item, since unrelated items of large lists collide in 32 bits."""
    encoded = (item.encode() for item in items)
    return np.fromiter((zlib.crc32(data) << 32 | zlib.crc32(data[::-1]) for data in encoded), np.uint64)
