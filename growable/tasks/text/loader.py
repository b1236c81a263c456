"""Loads the corpus that a text policy specifies, and selects its n-grams."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from growable.data.files import find_files
from growable.errors import Refused
from growable.paths import RunPaths
from growable.policy.parser import Document, PolicyDocument
from growable.tasks.text.corpus import Corpus, CorpusSource, load_or_build_corpus
from growable.tasks.text.exclusion import Exclusion
from growable.tasks.text.ngrams import (
    COUNTED_CHARS,
    MAX_NGRAMS,
    MEASURED_CHARS,
    NGramTable,
    count_frequent_ngrams,
    estimate_ngram_gain,
    extend_ngram_table,
    sample_tokens,
)
from growable.tasks.text.schema import TextPolicy
from growable.tasks.text.split import MAX_VALIDATION_FILE_CHARS, Holdout, sample_passages
from growable.tasks.text.tokenizer import END_OF_LINE, encode_text

MIN_NGRAM_GAIN = 0.03  # nats per character that n-grams must save a count model
SMALL_TEXT_CHARS = 1 << 15
MIN_SMALL_TEXT_NGRAM_GAIN = 0.6  # higher, since the network learns a small text's n-grams without embeddings
BYTES_PER_NGRAM = 1100  # in a snapshot
MAX_NGRAM_STORAGE_FRACTION = 0.1  # of `snapshots.max_size`, for the n-gram embeddings of one snapshot


def get_text_policy(document: Document[object]) -> TextPolicy:
    assert isinstance(document.policy, TextPolicy)
    return document.policy


def get_corpus_source(document: PolicyDocument, run: RunPaths) -> CorpusSource:
    data = get_text_policy(document).data
    base = document.path.parent
    excluded_paths = [*run.reserved_directories, document.path, base / data.validation]
    return CorpusSource(
        tuple(data.train), base, data.encoding, data.lines, tuple(excluded_paths), data.column, data.separator
    )


def load_corpus(
    document: PolicyDocument,
    run: RunPaths,
    cache_directory: Path,
    holdout: Holdout | None,
    previous_setting: str | None,
    loaded: Corpus | None,
    other_mode_validation: str,
    is_growing: bool = False,
) -> Corpus:
    """Return the corpus for `document`, reusing `loaded` if its source and holdout are unchanged.

    `holdout` is the run's current holdout, selected when `data.validation` was `previous_setting`.
    """
    setting = document.policy.data.validation
    source = get_corpus_source(document, run)
    fixed_validation = holdout.validation if holdout and setting != "auto" and previous_setting == setting else None
    is_same_validation = setting == "auto" or fixed_validation is not None
    if loaded and holdout and is_same_validation and (loaded.source, loaded.holdout.key) == (source, holdout.key):
        return replace(loaded, novelty=0.0)
    exclusion = None
    if setting != "auto":
        with document.locate_errors("data", "validation"):
            fixed_validation, exclusion = _load_validation(setting, source, fixed_validation)
    with document.locate_errors("data", "train"):
        return load_or_build_corpus(
            source, cache_directory, holdout, fixed_validation, other_mode_validation, exclusion, is_growing
        )


def _load_validation(pattern: str, source: CorpusSource, sample: str | None) -> tuple[str, Exclusion]:
    """Return the text to evaluate, and the hashes of all the text. `sample` is the run's evaluated text, if any."""
    paths: list[Path] = []
    with contextlib.suppress(Refused) if sample else contextlib.nullcontext():
        paths = source.partition_files(find_files([pattern], source.base))[0]
    if paths and (shared := set(paths) & set(source.list_files())):
        raise Refused(f"{min(shared)} is also a training file. Name another, or `auto`, or change `data.train`.")

    def stream_text() -> Iterator[str]:
        return (text for path in paths for text in source.reader.adapt_to_file(path).stream_text(path))

    if not sample:
        return _sample_text(stream_text, source.lines), _create_exclusion(stream_text(), source.lines)
    # The run keeps its sample when the files are deleted, unreadable or replaced by other text.
    with contextlib.suppress(Refused):
        if (exclusion := _create_exclusion(stream_text(), source.lines)).overlaps(sample, source.lines):
            return sample, exclusion
    return sample, _create_exclusion(iter([sample]), source.lines)


def _create_exclusion(chunks: Iterator[str], lines: bool) -> Exclusion:
    if lines:
        return Exclusion.from_items(text.split(END_OF_LINE)[:-1] for text in chunks)
    return Exclusion.from_stream(chunks)


def _sample_text(stream_text: Callable[[], Iterator[str]], lines: bool) -> str:
    """Return at most `MAX_VALIDATION_FILE_CHARS` characters in evenly spaced passages, reading chunk by chunk."""
    length = sum(map(len, stream_text()))
    chunks, buffer, buffer_start = stream_text(), "", 0

    def read_range(start: int, count: int) -> str:
        nonlocal chunks, buffer, buffer_start
        if start < buffer_start:
            chunks, buffer, buffer_start = stream_text(), "", 0
        while buffer_start + len(buffer) < start + count and (chunk := next(chunks, None)) is not None:
            skipped = min(start - buffer_start, len(buffer))
            buffer, buffer_start = buffer[skipped:] + chunk, buffer_start + skipped
        return buffer[start - buffer_start : start - buffer_start + count]

    return sample_passages(read_range, length, MAX_VALIDATION_FILE_CHARS, lines)


def select_ngrams(policy: TextPolicy, corpus: Corpus, vocabulary: str, previous: NGramTable) -> NGramTable:
    """Return `previous` extended with the frequent n-grams of `corpus`.

    An empty table stays empty unless the policy has `phrases: true` or the estimated gain exceeds the threshold.
    """
    max_size = MAX_NGRAMS
    if policy.snapshots.max_size is not None:
        max_size = min(max_size, int(MAX_NGRAM_STORAGE_FRACTION * policy.snapshots.max_size / BYTES_PER_NGRAM))
    id_map = encode_text(vocabulary, corpus.tokens.alphabet)
    candidates, counts = count_frequent_ngrams(id_map[sample_tokens(corpus.tokens, COUNTED_CHARS)], corpus.lines)
    table = extend_ngram_table(previous, candidates, counts, max_size)
    if previous or policy.phrases is True:
        return table
    training_ids = id_map[sample_tokens(corpus.tokens, MEASURED_CHARS)]
    gain = estimate_ngram_gain(table, training_ids, encode_text(vocabulary, END_OF_LINE + corpus.validation))
    min_gain = MIN_SMALL_TEXT_NGRAM_GAIN if len(training_ids) < SMALL_TEXT_CHARS else MIN_NGRAM_GAIN
    return table if gain > min_gain else previous
