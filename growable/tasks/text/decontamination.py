"""Finds validation text in the training text by hashing, and removes it.

A piece is an aligned block of `piece_length` characters. A `PieceMask` has one entry per piece.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from growable.tasks.text.reader import strip_lines
from growable.tasks.text.tokenizer import END_OF_LINE, READ_SPAN, TokenFile, encode_text, to_code_points

PIECE_LENGTH = 64
HASH_SPAN = 1 << 20  # characters hashed at a time
MAX_REMOVED_FRACTION = 0.6  # of the training text
MAX_VALIDATION_COST = 0.25  # the fraction of the training text that a newly selected validation text may remove

PieceMask = NDArray[np.bool_]

# One odd multiplier per doubling of the window. Snapshots store hashes computed with these, so they must not change.
_HASH_MULTIPLIERS = np.array(
    [
        0x9E3779B97F4A7C15,
        0xC2B2AE3D27D4EB4F,
        0x165667B19E3779F9,
        0xD6E8FEB86659FD93,
        0xBF58476D1CE4E5B9,
        0x94D049BB133111EB,
    ],
    np.uint64,
)


def is_in_sorted(values: NDArray[np.integer], sorted_values: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Like `np.isin`, by binary search in `sorted_values`."""
    if not len(sorted_values):
        return np.zeros(len(values), np.bool_)
    return sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values


def choose_piece_length(validation: str) -> int:
    return min(max(len(validation) // 8 * 4, 8), PIECE_LENGTH)


def hash_windows(text: str, window: int) -> NDArray[np.uint64]:
    """Return the hash of the `window` characters at each offset of `text`.

    `window` is a power of two. For `PIECE_LENGTH`, the hashes equal those of `sample_piece_hashes`.
    """
    hashes = to_code_points(text).astype(np.uint64)
    for doubling in range(window.bit_length() - 1):
        cycle, index = divmod(doubling, len(_HASH_MULTIPLIERS))
        multiplier = _HASH_MULTIPLIERS[index] + np.uint64(2 * cycle)
        hashes = hashes[: -(1 << doubling)] * multiplier + hashes[1 << doubling :]
    return hashes


def find_shared_pieces(tokens: TokenFile, text: str, piece_length: int, first_only: bool = False) -> PieceMask:
    """Mark the pieces that occur in `text`. With `first_only`, mark only the first of identical pieces."""
    is_shared = np.zeros(len(tokens) // piece_length, np.bool_)
    if len(text) < piece_length:
        return is_shared
    multipliers = np.random.default_rng(0).integers(1 << 62, size=piece_length // 2, dtype=np.uint64) * 2 + 1

    def hash_pieces(pieces: NDArray[np.uint16]) -> NDArray[np.uint64]:
        return np.ascontiguousarray(pieces).view("<u4") @ multipliers

    # Every offset of the short text is hashed, so the long one needs only one hash for each piece.
    text_ids = encode_text(tokens.alphabet, text).astype("<u2")
    text_hashes = np.unique(hash_pieces(sliding_window_view(text_ids, piece_length)))
    is_matched = np.zeros(len(text_hashes), np.bool_)
    for first_piece in range(0, len(is_shared), 1 << 16):
        ids = tokens.read(first_piece * piece_length, piece_length << 16)
        piece_hashes = hash_pieces(ids[: len(ids) // piece_length * piece_length].reshape(-1, piece_length))
        indices = text_hashes.searchsorted(piece_hashes).clip(max=len(text_hashes) - 1)
        matches = np.flatnonzero(text_hashes[indices] == piece_hashes)
        if first_only:
            matches = matches[np.unique(indices[matches], return_index=True)[1]]
            matches = matches[~is_matched[indices[matches]]]
            is_matched[indices[matches]] = True
        is_shared[first_piece + matches] = True
    return is_shared


def sample_piece_hashes(tokens: TokenFile, stride: int) -> NDArray[np.uint64]:
    """Return the hash of one piece per `stride` characters. The hashes do not depend on the text's alphabet."""
    code_points = to_code_points(tokens.alphabet).astype(np.uint64)
    span = max(HASH_SPAN, stride)
    hashes = []
    for start in range(0, len(tokens) - PIECE_LENGTH + 1, span):
        values = code_points[sliding_window_view(tokens.read(start, span), PIECE_LENGTH)[::stride]]
        for multiplier in _HASH_MULTIPLIERS:
            values = values[:, ::2] * multiplier + values[:, 1::2]
        hashes.append(values[:, 0])
    return np.concatenate(hashes)


def find_unseen_pieces(tokens: TokenFile, seen_hashes: NDArray[np.uint64], stride: int, piece_length: int) -> PieceMask:
    """Mark the pieces that are more than `stride` characters from every window whose hash is in `seen_hashes`."""
    piece_count = len(tokens) // piece_length
    edges = np.zeros(piece_count + 1, np.int64)
    has_prefix = np.zeros(1 << 22, np.bool_)
    has_prefix[seen_hashes >> 42] = True
    for start in range(0, len(tokens) - PIECE_LENGTH + 1, HASH_SPAN):
        hashes = hash_windows(tokens.read_text(start, HASH_SPAN + PIECE_LENGTH - 1), PIECE_LENGTH)
        offsets = np.flatnonzero(has_prefix[hashes >> 42])
        offsets = start + offsets[is_in_sorted(hashes[offsets], seen_hashes)]
        np.add.at(edges, ((offsets - stride) // piece_length).clip(0, piece_count), 1)
        np.add.at(edges, ((offsets + stride + PIECE_LENGTH) // piece_length + 1).clip(0, piece_count), -1)
    return edges.cumsum()[:-1] == 0


def find_mask_runs(mask: PieceMask) -> list[tuple[int, int]]:
    """Return (start, length) of each run of true entries, longest first."""
    starts, ends = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
    return sorted(zip(starts.tolist(), (ends - starts).tolist()), key=lambda run: -run[1])


def _find_pieces_to_remove(tokens: TokenFile, text: str, piece_length: int, first_only: bool = False) -> PieceMask:
    is_shared = np.pad(find_shared_pieces(tokens, text, piece_length, first_only), (1, 2))
    return is_shared[:-2] | is_shared[1:-1] | is_shared[2:]  # a shared passage can extend into both neighbours


def limit_validation_text(tokens: TokenFile, validation: str) -> str:
    """Shorten `validation` if removing all its copies from `tokens` would exceed `MAX_VALIDATION_COST`."""
    long_piece_length = 4 * PIECE_LENGTH  # distinct lines of a log often share one piece, but seldom four
    shared_char_count = find_shared_pieces(tokens, validation, long_piece_length).sum() * long_piece_length
    if shared_char_count <= MAX_VALIDATION_COST * len(tokens):
        return validation
    for halving_count in range(1, (len(validation) // (2 * PIECE_LENGTH)).bit_length()):
        prefix = validation[: len(validation) >> halving_count]
        if _find_pieces_to_remove(tokens, prefix, PIECE_LENGTH).mean() <= MAX_VALIDATION_COST:
            return prefix
    return validation


def remove_validation_text(tokens: TokenFile, validation: str, reserve: str) -> bool:
    """Remove each passage of at least two pieces that `tokens` shares with `validation` or `reserve`.

    If that exceeds `MAX_REMOVED_FRACTION`, remove only the first copy of each passage and return False.
    """
    piece_length = choose_piece_length(validation)
    for first_only in (False, True):
        for text in dict.fromkeys([reserve + validation, validation]):
            is_removed = _find_pieces_to_remove(tokens, text, piece_length, first_only)
            if is_removed.mean() <= MAX_REMOVED_FRACTION:
                tokens.remove_pieces(is_removed, piece_length)
                return not first_only
    return False


def iterate_lines(tokens: TokenFile) -> Iterator[list[str]]:
    """Yield batches of lines, each with its line break."""
    start = 0
    while text := tokens.read_text(start, READ_SPAN):
        complete_lines, terminator, remainder = text.rpartition(END_OF_LINE)
        start += len(complete_lines + terminator or remainder)
        yield [line + END_OF_LINE for line in complete_lines.split(END_OF_LINE)] if terminator else [remainder]


def remove_validation_lines(tokens: TokenFile, validation: str) -> None:
    """Remove each line that occurs in `validation`, regardless of its length."""
    validation_lines = set(strip_lines(validation.split(END_OF_LINE)))
    length = 0
    for lines in iterate_lines(tokens):
        ids = encode_text(tokens.alphabet, "".join(line for line in lines if line.strip() not in validation_lines))
        tokens.write(length, ids.astype("<u2"))
        length += len(ids)
    tokens.length = length
