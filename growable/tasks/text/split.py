"""Selects the validation text, and renews it as the training text changes.

It is held out by content, not by position, so files can grow, move or be copied without leakage. A renewal takes only
text that the run has never trained on.
"""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from growable.migrations.pickles import restore_pickled_fields
from growable.tasks.text.decontamination import (
    PIECE_LENGTH,
    PieceMask,
    choose_piece_length,
    find_mask_runs,
    find_shared_pieces,
    find_unseen_pieces,
    limit_validation_text,
    sample_piece_hashes,
)
from growable.tasks.text.reader import ITEM_LINE_BREAK, join_items, restore_line_breaks, strip_lines
from growable.tasks.text.tokenizer import END_OF_LINE, TokenFile

MAX_AUTO_VALIDATION_CHARS = 1 << 15  # held out by `validation: auto`
MAX_VALIDATION_FILE_CHARS = 1 << 17  # evaluated of a validation file
MAX_RESERVE_CHARS = 1 << 18
MAX_SEEN_HASHES = 1 << 16
RENEW_IF_REMOVED_FRACTION = 0.4  # of the validation text, no longer in the files
RENEW_IF_NEW_FRACTION = 0.25  # of the candidate validation text, not in the current one


@dataclass(frozen=True, eq=False)
class Holdout:
    """The text that a run never trains on, and hashes of the text that it has read."""

    validation: str
    reserve: str = ""  # earlier validation text, and candidates for the next renewal
    # Sorted hashes of what the run has read: a list's items, or a piece of a stream every `stride` characters.
    seen_hashes: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    stride: int = 0
    source: str = ""  # the checksum of the whole text that this split was computed for
    by_line: bool = False  # in running text: the validation text is scattered lines, which were a list's items

    __setstate__ = restore_pickled_fields

    @cached_property
    def key(self) -> list[object]:
        return [self.source, *(zlib.crc32(text.encode()) for text in (self.validation, self.reserve))]

    @property
    def excluded_items(self) -> set[str]:
        """The held-out items, in `lines` mode."""
        return set((self.reserve + self.validation).split(END_OF_LINE))

    def with_validation(self, validation: str, added_reserve: str = "") -> Holdout:
        """Return a copy with `validation`. A replaced validation text moves to the reserve."""
        retired = self.validation if validation != self.validation else ""
        reserve = (self.reserve + retired + added_reserve)[-MAX_RESERVE_CHARS:]
        return replace(self, validation=validation, reserve=reserve, by_line=self.by_line and not retired)


class Split(NamedTuple):
    holdout: Holdout
    novelty: float = 0.0  # the fraction of the text that the run had not read
    is_stale: bool = False  # the validation text left the files, and no unread text can replace it


def get_validation_fraction(char_count: int) -> float:
    """Return 5%, raised up to 10% for a small text and capped at `MAX_AUTO_VALIDATION_CHARS` for a large one."""
    return min(max(0.05, min(0.1, 2000 / char_count)), MAX_AUTO_VALIDATION_CHARS / char_count)


def sample_passages(read_range: Callable[[int, int], str], length: int, char_count: int, lines: bool = False) -> str:
    """Return about `char_count` characters, in evenly spaced passages of a text of `length` characters.

    `read_range(start, count)` reads the text. With `lines`, only whole items are returned.
    """
    if char_count >= length:
        return read_range(0, length)
    passage_count = min(max(char_count // 2048, 1), 32)
    size = char_count // passage_count
    passages = [read_range(length * (i + 1) // passage_count - size, size) for i in range(passage_count)]
    if not lines:
        return "".join(passages)
    items = join_items(item for passage in passages for item in passage.split("\n")[1:-1])
    return items or read_range(0, char_count).rpartition("\n")[0] + "\n"  # if no passage contains a whole item


def _choose_validation_text(
    previous: Holdout,
    fixed_validation: str | None,
    candidate: str,
    remaining_fraction: float,
    new_fraction: float,
    target_length: float,
) -> tuple[str, bool]:
    """Return the validation text, and whether it is stale.

    `remaining_fraction` is the fraction of the previous validation text that is still in the files. `new_fraction` is
    the fraction of `candidate` that is not in the previous validation text.
    """
    if fixed_validation is not None:
        return fixed_validation, False
    is_removed = remaining_fraction < 1 - RENEW_IF_REMOVED_FRACTION
    is_long_enough = len(candidate) >= min(target_length, len(previous.validation)) / 4
    if (is_removed or new_fraction > RENEW_IF_NEW_FRACTION) and is_long_enough:
        return candidate, False
    return previous.validation, is_removed


def inherit_validation_items(previous_validation: str, batches: Iterable[list[str]]) -> str | None:
    """Return the items or lines that were validation text under the previous `mode`; the run trained on all others.

    Return None if `previous_validation` comes from a different text.
    """
    lines = set(strip_lines(restore_line_breaks(previous_validation).split(END_OF_LINE)))
    items = (item for batch in batches for item in strip_lines(batch))
    inherited = dict.fromkeys(item for item in items if lines.issuperset(strip_lines(item.split(ITEM_LINE_BREAK))))
    return join_items(inherited) if sum(map(len, inherited)) > sum(map(len, lines)) / 4 else None


def split_stream(tokens: TokenFile, previous: Holdout | None, fixed_validation: str | None) -> Split:
    """Split running text. `fixed_validation` is the validation text, unless it is to be selected here."""
    checksum = tokens.compute_checksum()
    if previous and previous.source == checksum and fixed_validation in (None, previous.validation):
        return Split(previous)
    length = len(tokens)
    target_length = round(get_validation_fraction(length) * length)
    stratum_count = min(max(target_length // 512, 1), 16)
    strata = list(pairwise(length * i // stratum_count for i in range(stratum_count + 1)))
    quota = target_length // stratum_count
    if previous is None:
        selected = "".join(tokens.read_text((start + end - quota) // 2, quota) for start, end in strata)
        split = Split(Holdout(fixed_validation or limit_validation_text(tokens, selected)), 1.0)
    else:
        split = _update_stream_split(tokens, previous, fixed_validation, strata, quota)
    stride = max(PIECE_LENGTH, 1 << (length >> 14).bit_length())
    seen_hashes = np.union1d(split.holdout.seen_hashes, sample_piece_hashes(tokens, stride))
    max_stride = max(stride, split.holdout.stride)
    if len(seen_hashes) > MAX_SEEN_HASHES:  # they are not in text order, so thinning makes the gaps irregular
        seen_hashes = seen_hashes[::2]
        max_stride *= 2
    return split._replace(holdout=replace(split.holdout, seen_hashes=seen_hashes, stride=max_stride, source=checksum))


def _update_stream_split(
    tokens: TokenFile, previous: Holdout, fixed_validation: str | None, strata: list[tuple[int, int]], quota: int
) -> Split:
    """Take `quota` characters per stratum: from the validation text first, then the reserve, then unread text."""
    piece_length = choose_piece_length(previous.validation)
    is_validation = find_shared_pieces(tokens, previous.validation, piece_length, first_only=True)
    is_reserved = find_shared_pieces(tokens, previous.reserve, piece_length, first_only=True)
    is_unread = find_untrained_pieces(tokens, previous, is_validation, piece_length) & ~(is_validation | is_reserved)
    masks = {"validation": is_validation, "reserve": is_reserved & ~is_validation, "unread": is_unread}
    passages: list[tuple[str, str]] = []
    for start, end in strata:
        remaining_quota = quota
        stratum = slice(start // piece_length, end // piece_length)
        for origin, mask in masks.items():
            for first_piece, piece_count in find_mask_runs(mask[stratum]):
                run_start = (stratum.start + first_piece) * piece_length
                run_length = piece_count * piece_length
                size = min(remaining_quota, run_length // 2 if origin == "unread" else run_length)
                if size < (piece_length if origin == "validation" else min(2 * piece_length, quota)):
                    break
                passages.append((origin, tokens.read_text(run_start + (run_length - size) // 2, size)))
                remaining_quota -= size
    candidate = "".join(text for _, text in passages)
    remaining_length = (is_validation.sum() + len(find_mask_runs(is_validation))) * piece_length
    new_length = sum(len(text) for origin, text in passages if origin != "validation")
    validation, is_stale = _choose_validation_text(
        previous,
        fixed_validation,
        candidate,
        remaining_fraction=remaining_length / len(previous.validation),
        new_fraction=new_length / max(len(candidate), 1),
        target_length=quota * len(strata),
    )
    added_reserve = "".join(text for origin, text in passages if origin == "unread" and fixed_validation is None)
    return Split(previous.with_validation(validation, added_reserve), float(is_unread.mean()), is_stale)


def find_untrained_pieces(
    tokens: TokenFile, holdout: Holdout, is_held_out: PieceMask, piece_length: int, margin_strides: int = 1
) -> PieceMask:
    """Mark the pieces that the run has not read. `is_held_out` marks the pieces of its validation text."""
    if not holdout.stride:  # a format 1 snapshot stores no hashes
        return np.full(len(is_held_out), not is_held_out.any())
    return find_unseen_pieces(tokens, holdout.seen_hashes, margin_strides * holdout.stride, piece_length)


def hash_items(items: Iterable[str]) -> NDArray[np.uint32]:
    return np.fromiter(map(zlib.crc32, map(str.encode, items)), np.uint32)


def split_list(
    read_batches: Callable[[], Iterable[list[str]]], previous: Holdout | None, fixed_validation: str | None
) -> Split:
    """Hold out the items with the lowest hashes, so that all duplicates of an item are on one side of the split."""
    char_count = crc = 0
    for items in read_batches():  # unlike the raw bytes, the items do not depend on encoding or line endings
        text = join_items(items)
        char_count += len(text)
        crc = zlib.crc32(text.encode(), crc)
    checksum = f"{char_count}-{crc:08x}"
    if previous and previous.source == checksum and fixed_validation in (None, previous.validation):
        return Split(previous)

    holdout = previous or Holdout("")
    validation_fraction = get_validation_fraction(max(char_count, 1))
    threshold = validation_fraction * 2**32
    validation_items = set(holdout.validation.split(END_OF_LINE)[:-1])
    excluded_items = holdout.excluded_items
    candidates: set[tuple[int, str]] = set()
    remaining_items: set[str] = set()  # of `validation_items`, those still in the files
    item_hashes = holdout.seen_hashes[:0]
    for items in filter(None, read_batches()):
        hashes = hash_items(items)
        item_hashes = np.union1d(item_hashes, hashes)[:MAX_SEEN_HASHES]
        remaining_items |= validation_items.intersection(items)
        untrained = np.flatnonzero(~np.isin(hashes, holdout.seen_hashes) | np.isin(hashes, hash_items(excluded_items)))
        lowest = untrained[hashes[untrained].argmin() :][:1] if len(untrained) else untrained
        candidates |= {(int(hashes[i]), items[i]) for i in (*untrained[hashes[untrained] < threshold], *lowest)}
    ranked = sorted(candidates)
    selected = [item for item_hash, item in ranked if item_hash < threshold or item_hash == ranked[0][0]]

    if previous is None:
        split = Split(Holdout(fixed_validation or join_items(selected)), 1.0)
    else:
        validation, is_stale = _choose_validation_text(
            previous,
            fixed_validation,
            join_items(selected),
            remaining_fraction=len(remaining_items) / len(validation_items),
            new_fraction=sum(item not in validation_items for item in selected) / max(len(selected), 1),
            target_length=validation_fraction * char_count,
        )
        added_reserve = join_items(item for item in selected if item not in excluded_items and fixed_validation is None)
        is_truncated = len(previous.seen_hashes) == MAX_SEEN_HASHES
        comparable = item_hashes[item_hashes <= previous.seen_hashes[-1]] if is_truncated else item_hashes
        novelty = 1 - float(np.isin(comparable, previous.seen_hashes).mean()) if len(comparable) else 1.0
        split = Split(previous.with_validation(validation, added_reserve), novelty, is_stale)
    seen_hashes = np.union1d(holdout.seen_hashes, item_hashes)[:MAX_SEEN_HASHES]
    return split._replace(holdout=replace(split.holdout, seen_hashes=seen_hashes, source=checksum))
