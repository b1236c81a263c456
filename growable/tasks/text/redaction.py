"""Removes the user's text from a sample. A network that has memorized its data reproduces it verbatim."""

import io
from itertools import groupby

import numpy as np

from growable.tasks.text.decontamination import find_unseen_pieces
from growable.tasks.text.model import TextContext
from growable.tasks.text.reader import restore_line_breaks
from growable.tasks.text.tokenizer import TokenFile

MATCH_LENGTH = 32  # characters; shorter matches are common phrases


def redact_sample(context: TextContext, sample: str, replacement: str) -> str:
    """Substitute `replacement` for each span of `sample` that matches the user's text.

    `context` holds an excerpt of the training text, the validation text, and for running text one hash per `stride`
    characters of all the training text.
    """
    is_original = np.ones(len(sample), np.bool_)
    if sample and not context.lines and context.holdout.stride:
        tokens = TokenFile(io.BytesIO())
        tokens.append(sample)
        is_original = find_unseen_pieces(tokens, context.holdout.seen_hashes, context.holdout.stride, 1)
    stored_text = restore_line_breaks(context.excerpt + context.validation)
    comparable = restore_line_breaks(sample)
    for start in range(len(sample) - MATCH_LENGTH + 1):
        if comparable[start : start + MATCH_LENGTH] in stored_text:
            is_original[start : start + MATCH_LENGTH] = False
    spans = groupby(zip(sample, is_original), lambda pair: pair[1])
    return "".join("".join(character for character, _ in span) if keep else replacement for keep, span in spans)
