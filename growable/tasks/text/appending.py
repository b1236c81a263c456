"""Extends a corpus by the lines that were appended to its files, without reading the rest again.

The validation text and the n-grams do not change. The validation fraction of the new text joins the reserve, from which
the next full read renews the validation text. That happens when the files have grown by `REBUILD_GROWTH`, so the
cost per byte is constant.
"""

import codecs
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from growable import limits
from growable.data.file_cursor import FileCursor, FileStat
from growable.data.files import read_byte
from growable.tasks.text.corpus import Corpus, CorpusSource, FileTail
from growable.tasks.text.decontamination import (
    PIECE_LENGTH,
    choose_piece_length,
    find_mask_runs,
    find_shared_pieces,
    hash_windows,
    is_in_sorted,
)
from growable.tasks.text.exclusion import WINDOW
from growable.tasks.text.reader import join_items, strip_lines
from growable.tasks.text.split import MAX_SEEN_HASHES, get_validation_fraction, hash_items
from growable.tasks.text.tokenizer import END_OF_LINE

REBUILD_GROWTH = 0.2  # of the files' size at the last full read
RESERVED_BLOCK_CHARS = 1024
SLICE_CHARS = 1 << 18  # processed at a time


def extend_corpus(corpus: Corpus, is_growing: bool) -> Corpus | None:
    """Return `corpus` with the appended text, or None if a full read is needed."""
    source = corpus.source
    signature = source.compute_signature()
    paths = source.list_files()
    cursors = {cursor.path: cursor for cursor in corpus.cursors}
    if not cursors.keys() <= set(paths):
        return None
    if new_paths := [path for path in paths if path not in cursors]:
        skipped = set(source.partition_files([corpus.cursors[0].path, *new_paths])[1])
        cursors |= {path: FileCursor.start(path) for path in new_paths if path not in skipped}
    stats = {path: FileStat.read(path) for path in cursors}
    grown_paths = {path for path, cursor in cursors.items() if stats[path].size > cursor.offset}
    if sum(stat.size for stat in stats.values()) > (1 + REBUILD_GROWTH) * corpus.full_read_bytes:
        return None
    if source.separator or not all(map(source.is_line_based, grown_paths)):
        return None
    if not all(cursor.is_intact() for cursor in corpus.cursors):  # a rewrite may have begun since the caller checked
        return None

    extension = _CorpusExtension(corpus)
    for path, cursor in cursors.items():
        if path not in grown_paths:
            cursors[path] = replace(cursor, stat=stats[path])
        elif (appended := _read_lines(source, cursor, is_growing)) is None:
            return None
        else:
            text, cursors[path] = appended
            extension.add_text(path, text)
    return replace(extension.build_corpus(), signature=signature, cursors=tuple(cursors.values()))


def _read_lines(source: CorpusSource, cursor: FileCursor, is_growing: bool) -> tuple[str, FileCursor] | None:
    """Return the appended lines and the advanced cursor.

    Return None if the data continues a line that was already read, or is invalid: a full read then reports the line.
    """
    data, cursor = cursor.read_appended()
    if is_growing and cursor.stat.is_recent():
        data = data[: data.rfind(b"\n") + 1]
    try:
        text = codecs.decode(data, source.encoding).replace("\r\n", END_OF_LINE).replace("\r", END_OF_LINE)
    except UnicodeError:
        return None
    if "\0" in text or (source.lines and max(map(len, text.split(END_OF_LINE))) > limits.MAX_ITEM_CHARS):
        return None
    if text and not text.endswith(END_OF_LINE):
        text += END_OF_LINE
    if not cursor.offset:
        text = text.removeprefix("\ufeff")
    elif text and read_byte(cursor.path, cursor.offset - 1) != b"\n":
        if not text.startswith(END_OF_LINE):
            return None
        text = text[1:]  # the unterminated line was given its line break when it was read
    return text, cursor.advance(data)


class _CorpusExtension:
    """Splits appended text into training text, reserve, and copies of held-out text, which are dropped."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.tokens = corpus.tokens.fork()
        self.holdout = corpus.holdout
        self.item_hashes = corpus.item_hashes
        self.tails = dict(corpus.tails)
        self.checksum = zlib.crc32(corpus.checksum.encode())
        self.char_count = 0
        self.reserved_fraction = 0.0 if corpus.exclusion else get_validation_fraction(len(corpus.tokens))

    def add_text(self, path: Path, text: str) -> None:
        start = 0
        while start < len(text):
            end = text.find(END_OF_LINE, start + SLICE_CHARS) + 1 or len(text)
            if self.corpus.lines:
                self._add_items(strip_lines(text[start:end].split(END_OF_LINE)))
            else:
                self._add_stream(path, text[start:end])
            start = end
        self.char_count += len(text)

    def build_corpus(self) -> Corpus:
        is_unchanged = len(self.tokens) == len(self.corpus.tokens)
        return replace(
            self.corpus,
            tokens=self.tokens,
            # Without a checksum, the next full read recomputes the split.
            holdout=replace(self.holdout, source="") if self.char_count else self.holdout,
            item_hashes=self.item_hashes,
            checksum=self.corpus.checksum if is_unchanged else f"{len(self.tokens)}-{self.checksum:08x}",
            novelty=1 - len(self.corpus.tokens) / len(self.tokens),
            tails=self.tails,
        )

    def _append_tokens(self, text: str) -> None:
        self.tokens.append(text)
        self.checksum = zlib.crc32(text.encode(), self.checksum)

    def _add_items(self, items: list[str]) -> None:
        if self.corpus.exclusion:
            items = self.corpus.exclusion.filter_items(items)
        hashes = hash_items(items)
        is_new = ~is_in_sorted(hashes, self.item_hashes)
        is_reserved = is_new & (hashes < self.reserved_fraction * 2**32) & ~np.isin(hashes, self.holdout.seen_hashes)
        held_out = self.holdout.excluded_items
        reserved = dict.fromkeys(items[i] for i in np.flatnonzero(is_reserved) if items[i] not in held_out)
        self._append_tokens(join_items(item for item in items if item not in held_out and item not in reserved))
        new_hashes = np.unique(hashes[is_new])
        self.item_hashes = np.insert(self.item_hashes, self.item_hashes.searchsorted(new_hashes), new_hashes)
        seen_hashes = np.union1d(self.holdout.seen_hashes, hashes)[:MAX_SEEN_HASHES]
        holdout = self.holdout.with_validation(self.holdout.validation, join_items(reserved))
        self.holdout = replace(holdout, seen_hashes=seen_hashes)

    def _add_stream(self, path: Path, text: str) -> None:
        tail = self.tails.get(path, FileTail())
        self._record_as_read(tail, text)
        # The last block of each period is withheld until it is complete.
        period = round(RESERVED_BLOCK_CHARS / self.reserved_fraction) if self.reserved_fraction else 0
        context, withheld, position, period_start = tail
        remaining = text
        while remaining:
            until_block = period - RESERVED_BLOCK_CHARS - (position - period_start) if period else len(remaining)
            is_training = until_block > 0 and not withheld
            size = until_block if is_training else RESERVED_BLOCK_CHARS - len(withheld)
            end = remaining.find(END_OF_LINE, size - 1) + 1 or len(remaining)
            part, remaining = remaining[:end], remaining[end:]
            if is_training:
                self._append_tokens(self._drop_held_out(context, part))
            else:
                withheld += part
            context = (context + part)[-WINDOW:]
            position += len(part)
            if len(withheld) >= RESERVED_BLOCK_CHARS:
                self._reserve_block(withheld)
                withheld = ""
                period_start = position
        self.tails[path] = FileTail(context, withheld, position, period_start)

    def _record_as_read(self, tail: FileTail, text: str) -> None:
        """Add the hash of one piece per stride, so that a later full read does not validate on this text."""
        stride = self.holdout.stride or PIECE_LENGTH
        context = tail.context[1 - PIECE_LENGTH :]
        hashes = hash_windows(context + text, PIECE_LENGTH)[(len(context) - tail.position) % stride :: stride]
        self.holdout = replace(self.holdout, seen_hashes=np.union1d(self.holdout.seen_hashes, hashes))

    def _reserve_block(self, block: str) -> None:
        """Add `block` to the reserve, or to the training text if it repeats text that was already trained on."""
        if find_shared_pieces(self.tokens, block, PIECE_LENGTH).any():
            self._append_tokens(self._drop_held_out("", block))
        else:
            self.holdout = self.holdout.with_validation(self.holdout.validation, block[-4 * RESERVED_BLOCK_CHARS :])

    def _drop_held_out(self, context: str, text: str) -> str:
        """Return `text` without its copies of held-out text. `context` precedes it in its file."""
        joined = context + text
        edges = np.zeros(len(joined) + 1, np.int64)
        piece_length = 1 << (choose_piece_length(self.holdout.validation).bit_length() - 1)
        held_out_hashes = hash_windows(self.holdout.reserve + self.holdout.validation, piece_length)
        matches = np.flatnonzero(np.isin(hash_windows(joined, piece_length), held_out_hashes))
        np.add.at(edges, matches, 1)
        np.add.at(edges, matches + piece_length, -1)
        if self.corpus.exclusion:
            matches = self.corpus.exclusion.find_hashes(hash_windows(joined, WINDOW))
            np.add.at(edges, (matches - WINDOW).clip(0), 1)
            np.add.at(edges, (matches + 2 * WINDOW).clip(max=len(joined)), -1)
        is_kept = edges.cumsum()[len(context) : -1] == 0
        text = "".join(text[start : start + length] for start, length in sorted(find_mask_runs(is_kept)))
        if self.holdout.by_line:
            validation_lines = set(strip_lines(self.holdout.validation.split(END_OF_LINE)))
            text = END_OF_LINE.join(line for line in text.split(END_OF_LINE) if line.strip() not in validation_lines)
        return text
