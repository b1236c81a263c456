"""Text files in the formats that users provide."""

import gzip
import json

import pytest
from safetensors import safe_open

from tests.support.home import TEXT
from tests.support.text import POEMS, format_csv


def test_a_column_of_poems_is_learned_sampled_and_scored(home):
    path = home.write("poems.csv", format_csv([("id", "poem"), *enumerate(POEMS)]))
    assert 'Did you mean "poem"' in home.expect_refusal("run", path, "--column", "peom")
    home("run", path, "--column", "poem", "--steps", 150)
    samples = home("sample", "--count", 4, "--no-new", "--seed", 0, "--prime", 'ba, said "I";\n')
    assert all(entry["text"].startswith("\nto ") and "\r" not in entry["text"] for entry in samples)
    assert home("score", path)["chars"] == sum(len(poem) + 1 for poem in POEMS)
    assert {entry["text"] for entry in home("score", path, "--each")} == set(POEMS)
    long = home.write("long.jsonl", "".join(json.dumps({"body": TEXT[i : i + 3000]}) + "\n" for i in (0, 3000)))
    home("run", long, "--column", "body", "--steps", 1)
    assert "mode: stream" in (home.path / "policies/long.yaml").read_text()


def test_a_directory_skips_binary_files_but_reports_a_wrong_encoding(home):
    home.write("songs/a.txt", TEXT[:3000])
    home.write("songs/b.txt.gz", gzip.compress(TEXT[3000:6000].encode()))
    home.write("songs/Thumbs.db", b"\xd0\xcf\x11\xe0" + bytes(200))
    home.write("songs/x.pdf", b"%PDF-1.4\n%\xe2\xe3\xcf\xd3")
    for content, cause in (
        ("é".encode("latin-1") + b"tait\n", "c.txt:1: byte 0xe9"),
        ("é".encode("utf-16"), "is UTF-16 text"),
    ):
        invalid_path = home.write("songs/c.txt", content)
        assert cause in home.expect_refusal("run", "songs", "--steps", 1)
    invalid_path.unlink()
    assert "skipped files that are not text: Thumbs.db, x.pdf" in home.run_command("run", "songs", "--steps", 1)[0]


def test_a_sample_ends_before_the_stop_string_in_every_mode(trained):
    options = ("sample", "--seed", 1, "--length", 300)
    [whole] = trained(*options)
    [truncated] = trained(*options, "--stop", "e ")
    assert truncated["text"] == whole["text"].partition("e ")[0] != whole["text"]
    assert trained.run_command(*options, "--stop", "e ")[0] == truncated["text"] + "\n"
    assert truncated["bits_per_char"] == pytest.approx(
        trained(*options[:3], "--length", len(truncated["text"]))[0]["bits_per_char"], abs=0.01
    )
    assert " " not in trained.run_command("sample", "--search", "beam", "--length", 30, "--stop", " ")[0]


def test_an_export_holds_none_of_the_training_text(trained):
    trained("export", path := trained.path / "model.safetensors")
    with safe_open(path, "pt") as file:
        prelude = file.metadata()["prelude"]
    assert len(prelude) == 256
    assert sum(prelude[i : i + 40] in TEXT for i in range(0, 216, 8)) < 3


def test_no_name_or_number_gives_a_traceback(trained, monkeypatch):
    monkeypatch.chdir(trained.path)
    path = trained.write("~notes.txt", TEXT[:2000])
    assert trained("score", "bard", path, "--window", 10**14)["chars"]
    assert "whole number" in trained.expect_refusal("log", "--last", 10**30)
    assert trained("run", "~notes.txt", "--steps", 1)["name"] == "~notes"
    assert "no such file" in trained.expect_refusal("run", "~x/y.txt")
    monkeypatch.delenv("GROWABLE_TRACEBACK")
    monkeypatch.setattr("growable.cli.commands.train.read_status", lambda _: 1 / 0)
    assert "Unexpected ZeroDivisionError" in trained.run_command("status", "bard", status=1)[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": "b"}\n\n{"a": b}\n', ":3: each line"),
        ('[{"a": "b"},\n{"a": "c"}]', ":1: each line"),
        ("\n", ": the table has no"),
    ],
)
def test_an_error_in_json_lines_is_reported_with_its_line(content, message, home):
    assert f"a.jsonl{message}" in home.expect_refusal("run", home.write("a.jsonl", content), "--column", "a")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("training: {lr: 0.1}", 'Did you mean "learning_rate"'),
        ("layers: {a: {width:96}}", 'space after the colon: "width: 96"'),
        ("layers:\n\ta: {width: 96}", "Line 3 is indented with a tab"),
        ("layers:auto", 'space after the colon: "layers: auto"'),
        ("layers: {a: {width:\u00a096}}", "Line 2 has a no-break space"),
        ("layers:\n\u00a0\u00a0a: {width: 96}", "Line 3 has a no-break space"),
    ],
)
def test_a_typo_in_a_policy_gets_a_hint(line, hint, home):
    home.write(home.file, f"data: {{train: ../text.txt}}\n{line}\n")
    assert hint in home.expect_refusal("run", "bard")
