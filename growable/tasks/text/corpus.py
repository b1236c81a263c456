"""Encodes the training files as token ids, without the validation text. A large corpus is cached on disk."""

import codecs
import contextlib
import io
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from growable import limits
from growable.data.file_cursor import FileCursor, FileStat, find_last_line_end
from growable.data.files import compute_file_signature, find_files, has_columns, is_text, strip_compression_suffix
from growable.errors import Refused
from growable.serialization import expand_user, has_free_space, read_json, sync_path, write_atomically, write_json
from growable.tasks.text.decontamination import iterate_lines, remove_validation_lines, remove_validation_text
from growable.tasks.text.exclusion import Exclusion
from growable.tasks.text.ngrams import count_occurrences
from growable.tasks.text.reader import TextReader, join_items
from growable.tasks.text.split import (
    Holdout,
    hash_items,
    inherit_validation_items,
    sample_passages,
    split_list,
    split_stream,
)
from growable.tasks.text.tokenizer import END_OF_LINE, TokenFile, encode_text, extend_vocabulary

IN_MEMORY_CHARS = 1 << 25
FREE_DISK_BYTES = 1 << 28  # left free for snapshots
EXCERPT_CHARS = 1 << 15
CACHE_FORMAT = 4

_CACHE_LOCK = threading.Lock()


@dataclass(frozen=True)
class CorpusSource:
    """The training files, as the policy names them."""

    patterns: tuple[str, ...]
    base: Path
    encoding: str = "utf-8"
    lines: bool = False
    excluded_paths: tuple[Path, ...] = ()
    column: str | None = None
    separator: str | None = None

    @property
    def reader(self) -> TextReader:
        return TextReader(self.encoding, self.lines, self.column, self.separator)

    def partition_files(self, paths: list[Path]) -> tuple[list[Path], list[Path]]:
        """Return the files to read, and those skipped for their type. An explicitly named file is never skipped."""
        named = {(self.base / expand_user(pattern)).resolve() for pattern in self.patterns}
        is_supported = has_columns if self.column else partial(is_text, encoding=self.encoding)
        skipped = {path for path in paths if path not in named and not is_supported(path)}
        if len(skipped) == len(paths):  # reading the first file then reports the cause
            return paths, []
        return [path for path in paths if path not in skipped], sorted(skipped)

    def is_line_based(self, path: Path) -> bool:
        """Return whether the file can be decoded from the byte after any line feed."""
        encoding = codecs.lookup(self.encoding).name
        is_stateless = not encoding.startswith(("utf-16", "utf-32", "utf-7", "iso2022", "hz"))
        is_plain = self.column is None and strip_compression_suffix(path) == path
        return is_plain and is_stateless and b"\n".decode(encoding, "replace") == "\n"

    def list_files(self) -> list[Path]:
        return find_files(self.patterns, self.base, self.excluded_paths)

    def compute_signature(self) -> str:
        return compute_file_signature(
            self.list_files(), self.encoding, self.lines, *filter(None, [self.column, self.separator])
        )


class FileTail(NamedTuple):
    """The running text that was appended to one file since the last full read."""

    context: str = ""  # the last characters
    withheld: str = ""  # an incomplete block for the reserve
    position: int = 0  # the number of characters appended
    period_start: int = 0  # the position after the last complete block


@dataclass(frozen=True)
class Corpus:
    """The encoded training text, its holdout, and the file cursors from which it can be extended."""

    tokens: TokenFile
    source: CorpusSource
    holdout: Holdout
    item_hashes: NDArray[np.uint32]  # sorted hashes of a list's items
    signature: str
    checksum: str  # of the training text itself
    novelty: float = 0.0  # the fraction of the training text that the run had not read
    warnings: tuple[str, ...] = ()
    cursors: tuple[FileCursor, ...] = ()
    full_read_bytes: int = 0  # consumed by the last full read
    exclusion: Exclusion | None = None  # set if the policy names a validation file
    tails: Mapping[Path, FileTail] = field(default_factory=dict)

    @property
    def lines(self) -> bool:
        return self.source.lines

    @property
    def validation(self) -> str:
        return self.holdout.validation

    def sample_excerpt(self) -> str:
        return sample_passages(self.tokens.read_text, len(self.tokens), EXCERPT_CHARS, self.lines)

    def compute_baselines(self) -> tuple[float, float]:
        """Return the validation loss of a smoothed unigram model and of a bigram model, in nats per character."""
        text = sample_passages(self.tokens.read_text, len(self.tokens), 1 << 20)
        vocabulary = extend_vocabulary(self.tokens.alphabet, self.validation)
        training_ids = encode_text(vocabulary, END_OF_LINE + text).astype(np.int64)
        validation_ids = encode_text(vocabulary, END_OF_LINE + self.validation).astype(np.int64)
        counts = np.bincount(training_ids, minlength=len(vocabulary))
        unigram_probabilities = ((counts + 0.5) / (counts + 0.5).sum())[validation_ids[1:]]
        bigram_counts = count_occurrences(
            training_ids[:-1] * len(vocabulary) + training_ids[1:],
            validation_ids[:-1] * len(vocabulary) + validation_ids[1:],
        )
        prior = max(8, len(vocabulary) / 50)
        bigram_probabilities = (bigram_counts + prior * unigram_probabilities) / (counts[validation_ids[:-1]] + prior)
        return float(-np.log(unigram_probabilities).mean()), float(-np.log(bigram_probabilities).mean())


def load_or_build_corpus(
    source: CorpusSource,
    cache_directory: Path,
    previous: Holdout | None = None,
    fixed_validation: str | None = None,
    other_mode_validation: str = "",
    exclusion: Exclusion | None = None,
    is_growing: bool = False,
) -> Corpus:
    """Return the corpus of `source`, from `cache_directory` if the files and the holdout are unchanged.

    `previous` is the run's current holdout. `fixed_validation` is the validation text, unless it is to be selected.
    `other_mode_validation` is the run's validation text if `data.mode` has just changed. `exclusion` covers the whole
    validation file. With `is_growing`, an unterminated last line is left unread.
    """
    signature = source.compute_signature()
    key: list[object] = [CACHE_FORMAT, signature, exclusion and exclusion.checksum]
    if previous and fixed_validation in (None, previous.validation) and (cache_directory / "ids.json").exists():
        with _CACHE_LOCK:
            if corpus := _read_cache(cache_directory, key, source, signature, previous):
                return replace(corpus, exclusion=exclusion)
    with contextlib.ExitStack() as exit_stack:
        writer = _TokenWriter(cache_directory, exit_stack)
        corpus = _build_corpus(
            source, signature, previous, fixed_validation, other_mode_validation, exclusion, is_growing, writer
        )
        if writer.is_on_disk and all(cursor.offset == cursor.stat.size for cursor in corpus.cursors):
            _write_cache(cache_directory, key, corpus)
        return corpus


class _TokenWriter:
    """Encodes text in memory, and moves it to the cache when it exceeds IN_MEMORY_CHARS."""

    def __init__(self, cache_directory: Path, exit_stack: contextlib.ExitStack) -> None:
        self.tokens = TokenFile(io.BytesIO())
        self.is_on_disk = False
        self._directory = cache_directory
        self._exit_stack = exit_stack

    def append(self, text: str) -> None:
        char_count = len(self.tokens) + len(text)
        if char_count > IN_MEMORY_CHARS and not self.is_on_disk:
            self._exit_stack.enter_context(_CACHE_LOCK)
            self._exit_stack.push(self._delete_on_failure)
            self._directory.mkdir(parents=True, exist_ok=True)
            for name in ("ids.json", "ids", "known"):  # a trainer that has the old ids open keeps reading them
                (self._directory / name).unlink(missing_ok=True)
            self.tokens.move_to((self._directory / "ids").open("w+b"))
            self.is_on_disk = True
        if self.is_on_disk and not has_free_space(self._directory, FREE_DISK_BYTES + 2 * len(text)):
            raise Refused(
                f"{self._directory}: not enough disk space for the encoded text. It needs 2 bytes per character, has "
                f"reached {char_count:,} characters, and leaves {FREE_DISK_BYTES >> 20} MiB free for snapshots."
            )
        self.tokens.append(text)

    def _delete_on_failure(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            (self._directory / "ids").unlink(missing_ok=True)
            self.tokens.file.close()


def _write_cache(cache_directory: Path, key: list[object], corpus: Corpus) -> None:
    corpus.tokens.file.flush()
    sync_path(cache_directory / "ids")
    write_atomically(cache_directory / "known", corpus.item_hashes.tobytes())
    metadata = {
        "key": [*key, *corpus.holdout.key],
        "remarks": corpus.warnings,
        "alphabet": corpus.tokens.alphabet,
        "length": len(corpus.tokens),
        "checksum": corpus.checksum,
        "cursors": [(cursor.offset, cursor.checksums) for cursor in corpus.cursors],
    }
    write_json(cache_directory / "ids.json", metadata)


def _read_cache(
    cache_directory: Path, key: list[object], source: CorpusSource, signature: str, holdout: Holdout
) -> Corpus | None:
    metadata = read_json(cache_directory / "ids.json")
    ids_path = cache_directory / "ids"
    if not metadata or metadata["key"] != [*key, *holdout.key]:
        return None
    if not ids_path.exists() or ids_path.stat().st_size < 2 * metadata["length"]:
        return None
    file = ids_path.open("r+b") if os.access(ids_path, os.W_OK) else ids_path.open("rb")
    tokens = TokenFile(file, metadata["alphabet"], metadata["length"])
    item_hashes = np.fromfile(cache_directory / "known", np.uint32)
    cursors = tuple(
        FileCursor(path, FileStat.read(path), offset, tuple(checksums))
        for path, (offset, checksums) in zip(source.partition_files(source.list_files())[0], metadata["cursors"])
    )
    corpus = Corpus(
        tokens, source, holdout, item_hashes, signature, metadata["checksum"], warnings=tuple(metadata["remarks"])
    )
    return replace(corpus, cursors=cursors, full_read_bytes=sum(cursor.offset for cursor in cursors))


def _ends_inside_character(path: Path, encoding: str) -> bool:
    if codecs.lookup(encoding).name != "utf-8":
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 3))
        data = file.read(3)
    return codecs.utf_8_decode(data, "ignore", False)[1] < len(data)


def _scan_file(source: CorpusSource, path: Path, is_growing: bool) -> FileCursor:
    """Return the cursor at which a full read stops, regardless of concurrent appends."""
    try:
        end = None
        if source.is_line_based(path) and FileStat.read(path).is_recent():
            is_incomplete = is_growing or _ends_inside_character(path, source.encoding)
            end = find_last_line_end(path) if is_incomplete else None
        return FileCursor.scan(path, end or None)
    except OSError as error:
        raise Refused(f"{path}: {error.strerror}.") from None


def _build_corpus(
    source: CorpusSource,
    signature: str,
    previous: Holdout | None,
    fixed_validation: str | None,
    other_mode_validation: str,
    exclusion: Exclusion | None,
    is_growing: bool,
    writer: _TokenWriter,
) -> Corpus:
    tokens = writer.tokens
    item_hashes = np.zeros(0, np.uint32)
    warnings = []
    paths, skipped_paths = source.partition_files(source.list_files())
    cursors = tuple(_scan_file(source, path, is_growing) for path in paths)
    if skipped_paths:
        names = ", ".join(path.name for path in skipped_paths[:3])
        if len(skipped_paths) > 3:
            names += f" and {len(skipped_paths) - 3} more"
        warnings.append(f"skipped files that are not {'tables' if source.column else 'text'}: {names}")
    name = str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")

    def read_batches() -> Iterator[list[str]]:
        return (items for cursor in cursors for items in source.reader.read_items(cursor.path, cursor.offset))

    should_inherit = bool(other_mode_validation) and not fixed_validation
    excluded_count = 0
    if source.lines:
        inherited = inherit_validation_items(other_mode_validation, read_batches()) if should_inherit else None
        holdout, novelty, is_stale = split_list(read_batches, previous, fixed_validation or inherited)
        excluded_items = holdout.excluded_items
        batch_hashes = [item_hashes]
        for items in read_batches():
            batch_hashes.append(np.unique(hash_items(items)))
            allowed = exclusion.filter_items(items) if exclusion else items
            excluded_count += len(items) - len(allowed)
            writer.append(join_items(item for item in allowed if item not in excluded_items))
        item_hashes = np.unique(np.concatenate(batch_hashes))
        _check_size(name, len(item_hashes), limits.MIN_LIST_ITEMS, "distinct items")
        if not len(tokens):
            raise Refused(f"{name}: every item is also in the validation text, so none is left to train on.")
    else:
        for cursor in cursors:
            for chunk in source.reader.read_chunks(cursor.path, cursor.offset):
                writer.append(chunk)
        _check_size(name, len(tokens), limits.MIN_TEXT_CHARS, "characters")
        if exclusion:
            char_count = len(tokens)
            exclusion.remove_from(tokens)
            excluded_count = char_count - len(tokens)
            if len(tokens) < limits.MIN_TEXT_CHARS:
                raise Refused(f"{name}: its text is also in `data.validation`, so none is left to train on.")
        inherited = inherit_validation_items(other_mode_validation, iterate_lines(tokens)) if should_inherit else None
        holdout, novelty, is_stale = split_stream(tokens, previous, fixed_validation or inherited)
        if inherited:
            holdout = replace(holdout, by_line=True)
        if holdout.by_line:
            remove_validation_lines(tokens, holdout.validation)
        if not remove_validation_text(tokens, holdout.validation, holdout.reserve):
            warnings.append(
                "the text repeats itself, so passages that recur throughout it are in both training and validation"
            )
    if excluded_count:
        unit = "items" if source.lines else "characters"
        warnings.append(f"excluded {excluded_count:,} {unit} of data.train that overlap data.validation")
    if is_stale:
        warnings.append("the run has read all of this text before, so the validation text stays as it was")
    corpus = Corpus(
        tokens, source, holdout, item_hashes, signature, tokens.compute_checksum(), novelty, tuple(warnings)
    )
    full_read_bytes = sum(cursor.offset for cursor in cursors)
    return replace(corpus, cursors=cursors, full_read_bytes=full_read_bytes, exclusion=exclusion)


def _check_size(name: str, count: int, minimum: int, unit: str) -> None:
    if not count:
        raise Refused(f"{name}: the file is empty.")
    if count < minimum:
        raise Refused(f"{name}: too small to learn from: {count} {unit}, and at least {minimum} are needed.")
