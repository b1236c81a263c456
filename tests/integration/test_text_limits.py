"""Limits count decompressed text, and no part of a validation file is trained on."""

import lzma
import shutil

import pytest

from growable import limits
from growable.data import files
from growable.errors import Refused
from growable.paths import RunPaths
from growable.tasks import parse_policy
from growable.tasks.text import corpus as corpus_module
from growable.tasks.text import loader
from growable.tasks.text.appending import extend_corpus
from growable.tasks.text.corpus import CorpusSource, load_or_build_corpus
from growable.tasks.text.reader import TextReader
from growable.tasks.text.split import sample_passages
from growable.tasks.text.task import TextTask
from growable.training.task import PreviousData
from tests.support.home import TEXT
from tests.support.text import append_to_file, collect_substrings, generate_lines, read_whole_corpus


def load_compressed(directory, text):
    (directory / "a.txt.xz").write_bytes(lzma.compress(text.encode()))
    return load_or_build_corpus(CorpusSource(("a.txt.xz",), directory), directory / "cache")


def test_the_cache_threshold_counts_decompressed_text(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 10_000)
    in_memory = load_compressed(tmp_path, TEXT)
    assert not (tmp_path / "cache").exists()
    monkeypatch.setattr(corpus_module, "IN_MEMORY_CHARS", len(TEXT) // 2)
    assert read_whole_corpus(load_compressed(tmp_path, TEXT)) == read_whole_corpus(in_memory)
    assert (tmp_path / "cache/ids").stat().st_size == 2 * len(TEXT)


def test_a_decompression_bomb_is_refused_and_leaves_no_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(corpus_module, "IN_MEMORY_CHARS", 0)
    monkeypatch.setattr(limits, "MAX_UNCHECKED_BYTES", 20_000)
    assert len(load_compressed(tmp_path, TEXT).tokens) > 20_000
    with pytest.raises(Refused, match=r"a\.txt\.xz: .* 200 times its compressed size"):
        load_compressed(tmp_path, "spam\n" * 400_000)
    assert not list((tmp_path / "cache").iterdir())


def test_encoding_stops_before_the_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "IN_MEMORY_CHARS", 0)
    monkeypatch.setattr(corpus_module, "FREE_DISK_BYTES", shutil.disk_usage(tmp_path).total)
    with pytest.raises(Refused, match="not enough disk space"):
        load_compressed(tmp_path, TEXT)


def test_a_text_past_the_scoring_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SCORED_CHARS", len(TEXT) - 1)
    (tmp_path / "a.txt.xz").write_bytes(lzma.compress(TEXT.encode()))
    with pytest.raises(Refused, match="the limit for scoring"):
        TextReader().read_text(tmp_path / "a.txt.xz")


@pytest.mark.parametrize("mode", ["stream", "lines"])
class TestValidationFile:
    VALIDATION = generate_lines(1, 15_000)

    @pytest.fixture(autouse=True)
    def load_first_dataset(self, home, mode, monkeypatch):
        monkeypatch.setattr(loader, "MAX_VALIDATION_FILE_CHARS", 4096)
        monkeypatch.setattr(files, "CHUNK_BYTES", 1001)
        self.home = home
        self.mode = mode
        self.previous = None
        home.write("validation.txt", self.VALIDATION)
        self.first = self.load_dataset("../text.txt")

    def load_dataset(self, train):
        data = {"train": train, "validation": "../validation.txt", "mode": self.mode}
        path = self.home.write_policy({"a": 4}, data=data, phrases=False)
        document = parse_policy(path.read_text(), path)
        dataset = TextTask.load_dataset(
            document, RunPaths(self.home.path, "bard"), self.home.path / "cache", self.previous
        )
        self.previous = PreviousData(dataset.task, document.policy, dataset)
        return dataset

    def find_leaks(self, corpus):
        training = read_whole_corpus(corpus)
        return [part for part in collect_substrings(self.VALIDATION, 40) if part in training]

    def test_the_streamed_sample_equals_a_sample_of_the_whole_text(self):
        text = self.VALIDATION
        expected = sample_passages(lambda start, count: text[start:][:count], len(text), 4096, self.mode == "lines")
        assert self.first.task.validation == expected

    def test_naming_it_in_train_later_is_refused(self):
        with pytest.raises(Refused, match=r"validation\.txt is also a training file"):
            self.load_dataset(["../text.txt", "../validation.txt"])

    def test_a_glob_skips_it(self):
        assert self.load_dataset("../*.txt").checksum == self.first.checksum

    def test_a_copy_of_it_is_excluded_with_a_warning(self):
        self.home.write("copy.txt", "A preface.\n" + self.VALIDATION)
        dataset = self.load_dataset("../*.txt")
        assert not self.find_leaks(dataset.corpus)
        assert "overlap data.validation" in dataset.warnings[0]
        assert dataset.size > 0.98 * self.first.size

    def test_an_appended_copy_of_it_is_excluded(self):
        append_to_file(self.home.path / "text.txt", self.VALIDATION)
        assert not self.find_leaks(extend_corpus(self.first.corpus, is_growing=True))

    def test_training_only_on_a_copy_of_it_is_refused(self):
        self.home.write("copy.txt", self.VALIDATION)
        with pytest.raises(Refused, match="none is left to train on"):
            self.load_dataset("../copy.txt")

    @pytest.mark.parametrize("content", [None, b"\xff", TEXT], ids=["deleted", "invalid", "replaced"])
    def test_the_run_keeps_its_sample_when_the_file_changes(self, content):
        (self.home.path / "validation.txt").unlink()
        if content:
            self.home.write("validation.txt", content)
        assert self.load_dataset("../*.txt").task.validation == self.first.task.validation
