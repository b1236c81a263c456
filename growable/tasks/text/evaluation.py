"""Scores a text under a model, and selects the part of a text that no run has trained on."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from growable.tasks.text.decontamination import choose_piece_length, find_shared_pieces
from growable.tasks.text.model import ItemList, TextContext, TextModel, create_stream_blocks, create_window_blocks
from growable.tasks.text.reader import join_items
from growable.tasks.text.split import find_untrained_pieces, hash_items
from growable.tasks.text.tokenizer import END_OF_LINE, UNKNOWN_ID, TokenFile
from growable.training.evaluation import compute_sequence_losses
from growable.training.state import get_warmup_length

# An escape symbol of probability 2^-20, followed by a uniform choice among about 2^20 code points.
UNKNOWN_CHARACTER_NATS = 40 * math.log(2)
# Text within this many strides of a seen hash counts as trained on, since a short passage may contain no such hash.
SEEN_MARGIN_STRIDES = 4


@dataclass(frozen=True)
class TextScore:
    nats: float  # summed over the characters that are in the vocabulary
    chars: int
    unseen: int  # the number of characters that are not in the vocabulary

    @property
    def nats_per_char(self) -> float:
        return (self.nats + self.unseen * UNKNOWN_CHARACTER_NATS) / self.chars

    def to_json(self) -> dict[str, float | None]:
        known_count = self.chars - self.unseen
        return {
            "nats_per_char": self.nats_per_char,
            "bits_per_char": self.nats_per_char / math.log(2),
            "chars": self.chars,
            "unseen_chars": self.unseen,
            "nats_per_known_char": self.nats / known_count if known_count else None,
        }


def score_text(model: TextModel, text: str, window: int | None = None) -> TextScore:
    """Score `text`, as returned by `TextReader.read_text`. The last line break of running text is not counted.

    With `window`, running text is scored in independent windows of that many characters.
    """
    context = model.context
    if context.lines:
        scores = score_lines(model, text)
        return TextScore(
            sum(score.nats for score in scores),
            sum(score.chars for score in scores),
            sum(score.unseen for score in scores),
        )
    ids = context.encode_text(text.removesuffix(END_OF_LINE))
    if window:
        blocks = create_window_blocks(ids, window)
    else:
        warmup_length = 4 * get_warmup_length(model.network.architecture)
        # A few long sequences would underuse the processor.
        sequence_length = min(12 * warmup_length, max(3 * warmup_length, len(ids) // 32))
        blocks = create_stream_blocks(context.warmup_ids, ids, sequence_length, warmup_length)
    nats, _ = compute_sequence_losses(context, model.build_model(), map(context.create_batch, blocks))
    return TextScore(float(nats.sum()), len(ids), int((ids == UNKNOWN_ID).sum()))


def score_lines(model: TextModel, text: str) -> list[TextScore]:
    """Score each line from a zero state, including its line break."""
    items = ItemList(model.context.encode_text(text))
    groups = list(items.group_by_length())
    nats, counts = compute_sequence_losses(
        model.context, model.build_model(), (model.context.create_batch(items.create_block(group)) for group in groups)
    )
    original_order = np.concatenate(groups).argsort()
    return [
        TextScore(float(item_nats), int(length), int(length - known_count))
        for item_nats, known_count, length in zip(nats[original_order], counts[original_order], items.lengths)
    ]


def select_untrained_text(text: str, runs: Sequence[TextContext]) -> str:
    """Return the part of `text` that every run holds out or has never read. All `runs` have the same `mode`."""
    others = [run for run in runs if run.validation != text]
    return _select_untrained_items(text, others) if runs[0].lines else _select_untrained_passages(text, others)


def _select_untrained_items(text: str, runs: Sequence[TextContext]) -> str:
    items = text.split(END_OF_LINE)[:-1]
    hashes = hash_items(items)
    is_untrained = np.ones(len(items), np.bool_)
    for run in runs:
        is_seen = np.isin(hashes, run.item_hashes) | np.isin(hashes, run.holdout.seen_hashes)
        is_untrained &= ~is_seen | np.isin(hashes, hash_items(run.holdout.excluded_items))
    return join_items(item for item, is_selected in zip(items, is_untrained) if is_selected)


def _select_untrained_passages(text: str, runs: Sequence[TextContext]) -> str:
    piece_length = choose_piece_length(text)
    tokens = TokenFile(io.BytesIO())
    tokens.append(text)
    is_trained = np.zeros(len(text) // piece_length + 1, np.bool_)
    for holdout in (run.holdout for run in runs):
        is_held_out = find_shared_pieces(tokens, holdout.reserve + holdout.validation, piece_length)
        is_trained[:-1] |= ~(
            is_held_out | find_untrained_pieces(tokens, holdout, is_held_out, piece_length, SEEN_MARGIN_STRIDES)
        )
    is_trained[-1] = is_trained[-2:].any()  # the partial last piece
    tokens.remove_pieces(is_trained, piece_length)
    return tokens.read_text(0, len(tokens))
