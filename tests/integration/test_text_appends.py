"""Appended text is read incrementally, and gives what a full read gives."""

import os
import random
from collections import Counter

import pytest

from growable.errors import Refused
from growable.tasks.text import corpus as corpus_module
from growable.tasks.text.appending import extend_corpus
from growable.tasks.text.corpus import load_or_build_corpus
from tests.support.home import TEXT, generate_names
from tests.support.text import (
    append_to_file,
    collect_substrings,
    compute_overlap_fraction,
    generate_lines,
    load_test_corpus,
    read_whole_corpus,
)


def reload_corpus(corpus, is_growing=True):
    """Load as the task does: incrementally if possible."""
    cache = corpus.source.base / "cache"
    return extend_corpus(corpus, is_growing) or load_or_build_corpus(
        corpus.source, cache, corpus.holdout, is_growing=is_growing
    )


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("lines", [False, True])
def test_writes_split_at_any_byte_give_each_line_once(tmp_path, monkeypatch, lines, on_disk):
    monkeypatch.setattr(corpus_module, "IN_MEMORY_CHARS", 0 if on_disk else 1 << 20)
    rng = random.Random(0)
    first = corpus = load_test_corpus(tmp_path, TEXT, lines=lines)
    first_text = read_whole_corpus(first)
    monkeypatch.setattr("growable.tasks.text.reader.read_text_chunks", None)
    texts = {"a.txt": generate_lines(1, 6000), "b.txt": generate_lines(2, 6000)}
    pending = {name: text.replace("\n", "\r\n").encode() for name, text in texts.items()}
    while any(pending.values()):
        name = rng.choice(list(pending))
        size = rng.randrange(1, 600)
        append_to_file(tmp_path / name, pending[name][:size])
        pending[name] = pending[name][size:]
        corpus = extend_corpus(corpus, is_growing=True)
    withheld = "".join(tail.withheld for tail in corpus.tails.values())
    actual = read_whole_corpus(corpus).removeprefix(first_text) + corpus.holdout.reserve + withheld
    assert Counter(actual.splitlines()) == Counter("".join(texts.values()).splitlines())
    assert corpus.validation == first.validation
    assert read_whole_corpus(first) == first_text


@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_validation_follows_a_growing_file_and_was_never_trained_on(tmp_path, seed, lines):
    rng = random.Random(seed)
    initial = text = generate_lines(seed, 20_000)
    corpus = load_test_corpus(tmp_path, text, lines=lines)
    trained = []
    full_read_sizes = set()
    for iteration in range(120):
        start = rng.randrange(len(text))
        copy = text[start : start + 1500].partition("\n")[2].rpartition("\n")[0] + "\n"
        added = (
            copy if iteration % 5 == 4 else generate_lines(1000 * seed + iteration + 10, rng.choice([50, 400, 1500]))
        )
        append_to_file(tmp_path / "a.txt", added)
        text += added
        trained.append(read_whole_corpus(corpus))
        corpus = reload_corpus(corpus)
        full_read_sizes.add(corpus.full_read_bytes)
    trained.append(read_whole_corpus(corpus))
    restarted = load_or_build_corpus(corpus.source, tmp_path / "cache", corpus.holdout)
    for validation in (corpus.validation, restarted.validation):
        if lines:
            assert set(validation.splitlines()).isdisjoint("".join(trained).splitlines())
        else:
            assert not any(
                part in past for part in collect_substrings(validation, 128) for past in trained[::3] + trained[-1:]
            )
    assert len(full_read_sizes) <= 11
    new_lines = set(corpus.validation.splitlines()) & set(text.splitlines()) - set(initial.splitlines())
    assert sum(map(len, new_lines)) > 0.3 * len(corpus.validation)


def test_an_appended_copy_of_the_validation_text_is_not_trained_on(tmp_path):
    corpus = load_test_corpus(tmp_path, generate_lines(0, 40_000))
    for line in corpus.validation.splitlines(keepends=True)[:30]:
        append_to_file(tmp_path / "a.txt", line)
        corpus = extend_corpus(corpus, is_growing=True)
    assert compute_overlap_fraction(corpus.validation, read_whole_corpus(corpus)) < 0.05


@pytest.mark.parametrize(("rest", "expected"), [("\nnext\n", "\nhalf\nnext\n"), ("way\n", "\nhalfway\n")])
def test_a_line_that_was_read_unterminated_can_be_terminated_or_continued(tmp_path, rest, expected):
    corpus = load_test_corpus(tmp_path, TEXT)
    append_to_file(tmp_path / "a.txt", "half")
    corpus = reload_corpus(corpus, is_growing=False)
    assert read_whole_corpus(corpus).endswith("\nhalf\n")
    append_to_file(tmp_path / "a.txt", rest)
    assert read_whole_corpus(reload_corpus(corpus)).endswith(expected)


def test_a_full_read_of_a_growing_file_leaves_a_partial_character(tmp_path):
    corpus = load_test_corpus(tmp_path, TEXT)
    append_to_file(tmp_path / "a.txt", generate_lines(0, 40_000).encode() + b"caf\xc3")
    corpus = reload_corpus(corpus)
    append_to_file(tmp_path / "a.txt", b"\xa9\n")
    assert read_whole_corpus(extend_corpus(corpus, is_growing=True)).endswith("é\ncafé\n")


def test_a_run_can_start_while_a_character_is_half_written(tmp_path):
    corpus = load_test_corpus(tmp_path, TEXT.encode() + b"caf\xc3")
    append_to_file(tmp_path / "a.txt", b"\xa9\n")
    assert read_whole_corpus(extend_corpus(corpus, is_growing=True)).endswith("\ncafé\n")


@pytest.mark.parametrize("appended_chars", [100, 40_000], ids=["incremental", "full"])
def test_a_static_file_keeps_its_unterminated_line_while_another_grows(tmp_path, appended_chars):
    corpus = load_test_corpus(tmp_path, TEXT)
    append_to_file(tmp_path / "a.txt", generate_lines(0, appended_chars))
    append_to_file(tmp_path / "b.txt", "first\nlast")
    os.utime(tmp_path / "b.txt", (0, 0))
    assert read_whole_corpus(reload_corpus(corpus)).endswith("\nfirst\nlast\n")


def test_invalid_appended_bytes_are_refused_with_their_line(tmp_path):
    corpus = load_test_corpus(tmp_path, "\n".join(generate_names(400)) + "\n")
    append_to_file(tmp_path / "a.txt", b"caf\xe9\n")
    with pytest.raises(Refused, match=r"a\.txt:401: byte 0xe9"):
        reload_corpus(corpus)


def test_a_cached_corpus_can_be_extended(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "IN_MEMORY_CHARS", 0)
    first = load_test_corpus(tmp_path, TEXT)
    monkeypatch.setattr("growable.tasks.text.reader.read_text_chunks", None)
    cached = load_or_build_corpus(first.source, tmp_path / "cache", first.holdout)
    append_to_file(tmp_path / "a.txt", "☃ appended\n")
    assert read_whole_corpus(extend_corpus(cached, is_growing=True)) == read_whole_corpus(first) + "☃ appended\n"
