"""Helpers that build corpora and compare texts."""

import csv
import io

from growable.tasks.text.corpus import CorpusSource, load_or_build_corpus
from growable.tasks.text.model import TextContext
from growable.tasks.text.ngrams import NGRAM_LENGTHS
from tests.support.home import generate_names
from tests.support.state_machine import generate_words

POEMS = [f'{name}, said "I";\n\nto {name[::-1]},\nand went' for name in generate_names(60)]


def format_csv(rows, **options):
    csv.writer(file := io.StringIO(), **options).writerows(rows)
    return file.getvalue()


def load_test_corpus(directory, content, previous=None, name="a.txt", **options):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_or_build_corpus(CorpusSource(("*.txt",), directory, **options), directory / "cache", previous)


def read_whole_corpus(corpus):
    return corpus.tokens.read_text(0, len(corpus.tokens))


def create_text_context(corpus):
    return TextContext(corpus.tokens.alphabet, corpus.lines, corpus.holdout, "", corpus.item_hashes)


def collect_substrings(text, size=100):
    return {text[i : i + size] for i in range(0, len(text) - size, 7)}


def compute_overlap_fraction(part, text):
    return sum(substring in text for substring in collect_substrings(part, 40)) / len(collect_substrings(part, 40))


def append_to_file(path, content):
    with path.open("ab") as file:
        file.write(content.encode() if isinstance(content, str) else content)


def generate_lines(seed, char_count):
    text = generate_words(seed, char_count).replace("\n", " ")
    return "".join(f"{text[start : start + 50].strip()}é\n" for start in range(0, len(text), 50))


def find_ngram_rows(ngrams, text):
    """Return, for each character of `text`, the rows of the `ngrams` that end with it."""
    rows = {ngram: row for row, ngram in enumerate(ngrams)}
    return [
        [rows.get(text[end - n : end], 0) if n <= end else 0 for n in NGRAM_LENGTHS] for end in range(1, len(text) + 1)
    ]
