from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from growable.data import files
from growable.data.files import DECOMPRESSORS, find_files, read_text_chunks
from growable.errors import Refused
from growable.tasks.text import corpus as corpus_module
from growable.tasks.text import dataloader
from growable.tasks.text.corpus import CorpusSource, load_or_build_corpus
from growable.tasks.text.dataloader import ContiguousSampler, ShuffledSampler
from growable.tasks.text.tokenizer import decode_ids, extend_vocabulary
from tests.support.home import OTHER_TEXT, TEXT, generate_names
from tests.support.text import create_text_context, load_test_corpus, read_whole_corpus


def count_leaks(corpus, validation_corpus=None):
    training_text = read_whole_corpus(corpus)
    validation = (validation_corpus or corpus).validation
    return sum(validation[i : i + 130] in training_text for i in range(0, len(validation) - 130, 10))


@pytest.mark.parametrize("transform", [lambda t: "\ufeff" + t, lambda t: t.replace("\n", "\r\n"), lambda t: t[:-1]])
@pytest.mark.parametrize("lines", [False, True])
def test_bom_crlf_and_a_missing_line_break_do_not_change_the_corpus(tmp_path, transform, lines, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1001)  # so that chunks end inside characters and line ends
    text = "\n".join(generate_names(400)) + "é😀\n"
    clean, other = (load_test_corpus(tmp_path, content, lines=lines) for content in (text, transform(text)))
    assert (read_whole_corpus(other), other.validation) == (read_whole_corpus(clean), clean.validation)


def test_blank_rows_and_stray_spaces_do_not_count_in_a_list(tmp_path):
    clean, messy = (
        load_test_corpus(tmp_path, separator.join(generate_names()), lines=True) for separator in ("\n", " \t\n\n  ")
    )
    assert (messy.checksum, messy.validation) == (clean.checksum, clean.validation)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "a.txt: the file is empty"),
        (b"hello", {}, "a.txt: too small"),
        (b"one\ntwo\ncaf\xe9\n" + b"x" * 999, {}, r"a.txt:3: byte 0xe9 at offset 11 .*`data.encoding`"),
        (b"one\n\x00\x01" * 99, {}, "a.txt:2: a NUL byte, so this is a binary file"),
        (TEXT.encode("utf-16"), {}, "encoding"),
        (b"a\n" + b"b" * 10_001, {"lines": True}, "a.txt:2: the item is longer than 10,000"),
        (b"a\nb\n" * 99, {"lines": True}, "2 distinct items"),
    ],
    ids=range(7),
)
def test_bad_text_is_refused_with_location_and_cause(tmp_path, content, options, message):
    with pytest.raises(Refused, match=message):
        load_test_corpus(tmp_path, content, **options)


def test_another_encoding_is_read_when_stated(tmp_path):
    assert (
        load_test_corpus(tmp_path, TEXT.encode("utf-16"), encoding="utf-16").checksum
        == load_test_corpus(tmp_path, TEXT).checksum
    )


def test_validation_stays_out_when_the_text_moves_grows_or_is_copied(tmp_path):
    first = load_test_corpus(tmp_path, TEXT)
    assert len(first.validation) > 4000
    assert not count_leaks(first)
    assert len(first.tokens) > 0.9 * len(TEXT)
    later = load_test_corpus(tmp_path, "A preface.\n" + TEXT + OTHER_TEXT, first.holdout, "copy.txt")
    assert not count_leaks(later)
    assert not count_leaks(later, first)
    assert len(later.tokens) > 2 * len(TEXT)


def test_a_text_that_only_repeats_itself_still_trains(tmp_path):
    corpus = load_test_corpus(tmp_path, "the quick brown fox jumps\n" * 900)
    assert "repeats itself" in corpus.warnings[0]
    assert len(corpus.tokens) > 0.9 * 26 * 900


@pytest.mark.parametrize("copies", [5, 10, 30])
def test_validation_stays_out_of_a_text_of_many_copies_and_leaves_most_of_it(tmp_path, copies):
    corpus = load_test_corpus(tmp_path, text := TEXT[:3001] * copies)
    assert not count_leaks(corpus)
    assert not corpus.warnings
    assert len(corpus.tokens) > 0.7 * len(text)
    assert load_test_corpus(tmp_path, text, corpus.holdout).checksum == corpus.checksum


def test_the_lines_of_a_log_that_are_held_out_are_not_trained_on(tmp_path):
    browser = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/120.0.0.0 Safari/537.36"
    lines = [f'{i * 7919 % 10**6:06} "GET /{name} HTTP/1.1" 200 "{browser}"' for i, name in enumerate(generate_names())]
    corpus = load_test_corpus(tmp_path, "\n".join(lines))
    held_out, trained = (set(text.split("\n")) & set(lines) for text in (corpus.validation, read_whole_corpus(corpus)))
    assert len(held_out) > 100
    assert len(trained) > 2500
    assert not held_out & trained


def test_a_repeated_item_falls_on_one_side_only(tmp_path):
    corpus = load_test_corpus(tmp_path, "\n".join(generate_names() * 2), lines=True)
    held_out = set(corpus.validation.split())
    training = set(read_whole_corpus(corpus).split())
    assert len(held_out) > 80
    assert not held_out & training
    assert held_out | training == set(generate_names())


def test_a_large_corpus_is_cached_until_it_changes(tmp_path, monkeypatch):
    small = load_test_corpus(tmp_path, TEXT)
    monkeypatch.setattr(corpus_module, "IN_MEMORY_CHARS", 0)
    source = CorpusSource(("a.txt",), tmp_path)
    assert read_whole_corpus(load_or_build_corpus(source, tmp_path / "cache")) == read_whole_corpus(small)
    with monkeypatch.context() as patch:
        patch.setattr("growable.tasks.text.reader.read_text_chunks", None)
        assert read_whole_corpus(load_or_build_corpus(source, tmp_path / "cache", small.holdout)) == read_whole_corpus(
            small
        )
    assert "☃" in read_whole_corpus(load_test_corpus(tmp_path, TEXT + "x" * 200 + "☃", small.holdout))


def test_contiguous_batches_continue_each_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(dataloader, "PREFETCH_TOKENS", 100)
    corpus = load_test_corpus(tmp_path, TEXT[:600])
    sampler = ContiguousSampler(corpus, create_text_context(corpus))
    cursor = (0, 0)
    rows = []
    for _ in range(100):
        batch, cursor = sampler.next_batch(cursor, 3, 7)
        rows.append(batch.inputs[..., 0].numpy())
    assert all(
        decode_ids(corpus.tokens.alphabet, row) in read_whole_corpus(corpus) * 4 for row in np.concatenate(rows).T
    )


def test_an_epoch_over_a_list_has_each_item_once_and_little_padding(tmp_path, monkeypatch):
    monkeypatch.setattr(dataloader, "PAGE_TOKENS", 500)
    monkeypatch.setattr(dataloader, "PAGES_PER_SHARD", 20)
    corpus = load_test_corpus(tmp_path, "\n".join(generate_names()), lines=True)
    vocabulary = extend_vocabulary("\n", corpus.tokens.alphabet)
    expected = read_whole_corpus(corpus).split()
    sampler = ShuffledSampler(corpus, create_text_context(corpus), 0)
    cursor = (0, 0)
    seen = []
    timestep_count = 0
    while len(seen) < len(expected):
        batch, cursor = sampler.next_batch(cursor, 32, 256)
        seen += [
            decode_ids(vocabulary, ids[mask][:-1].numpy()) for ids, mask in zip(batch.targets.T, batch.loss_mask.T)
        ]
        timestep_count += batch.loss_mask.numel()
    assert Counter(seen) == Counter(expected)
    assert seen != expected
    assert timestep_count < 1.1 * len(corpus.tokens)


def test_directories_and_globs_skip_hidden_files(tmp_path):
    for name in ("b.txt", "deep/a [1].txt", ".git/config", "skip.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    paths = find_files([".", "**/*.txt", "deep/a [1].txt"], tmp_path, [tmp_path / "skip.txt"])
    assert [path.relative_to(tmp_path) for path in paths] == [Path("b.txt"), Path("deep/a [1].txt")]


@pytest.mark.parametrize("suffix", DECOMPRESSORS)
def test_a_compressed_file_reads_as_the_plain_one_and_a_truncated_one_is_refused(tmp_path, suffix):
    with DECOMPRESSORS[suffix](path := tmp_path / f"book.txt{suffix}", "wb") as file:
        file.write(TEXT.replace("\n", "\r\n").encode())
    assert "".join(read_text_chunks(path, "utf-8")) == TEXT
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(Refused, match=r"book\.txt"):
        list(read_text_chunks(path, "utf-8"))


@pytest.mark.parametrize("suffix", DECOMPRESSORS)
def test_a_file_that_is_not_in_its_compression_format_is_refused(tmp_path, suffix):
    (path := tmp_path / f"book.txt{suffix}").write_text(TEXT)
    with pytest.raises(Refused, match=r"book\.txt"):
        list(read_text_chunks(path, "utf-8"))
