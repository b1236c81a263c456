"""The validation text follows the training text, and the overfitting guard and growth survive changes to it."""

import random

import pytest

from growable.paths import RunPaths
from growable.tasks import parse_policy
from growable.tasks.text.evaluation import select_untrained_text
from growable.training.task import PreviousData
from tests.support.home import OTHER_TEXT, TEXT, generate_names
from tests.support.state_machine import generate_words
from tests.support.text import (
    collect_substrings,
    compute_overlap_fraction,
    create_text_context,
    load_test_corpus,
    read_whole_corpus,
)


@pytest.mark.parametrize("seed", range(12))
def test_validation_follows_any_changes_and_was_never_trained_on(tmp_path, seed):
    rng, texts = random.Random(seed), [generate_words(100 * seed, 20_000)]
    corpus, trained = load_test_corpus(tmp_path, texts[0]), []
    for i in range(1, 9):
        trained.append(read_whole_corpus(corpus))
        text, new = texts[-1], generate_words(100 * seed + i, rng.choice([70, 900, 8000, 40_000]))
        cut = rng.randrange(len(text))
        variants = [
            text + new,
            new + text,
            text[:cut] + new + text[cut:],
            new + generate_words(99 - i, 3000),
            rng.choice(texts),
        ]
        texts.append(rng.choice([*variants, text + rng.choice(texts), text[: max(cut, 2000)]]))
        corpus = load_test_corpus(tmp_path, texts[-1], corpus.holdout)
        assert not any(
            s in past for past in (*trained, read_whole_corpus(corpus)) for s in collect_substrings(corpus.validation)
        )
        if compute_overlap_fraction(corpus.validation, texts[-1]) < 0.3 and texts[-1] != text:
            assert "stays as it was" in corpus.warnings[0]
        reloaded = load_test_corpus(tmp_path, texts[-1], corpus.holdout)
        assert (reloaded.holdout.key, reloaded.checksum) == (corpus.holdout.key, corpus.checksum)


@pytest.mark.parametrize("seed", range(6))
def test_the_untrained_part_of_a_text_is_what_brute_force_finds(tmp_path, seed):
    rng, lines = random.Random(seed), bool(seed % 2)
    text = "\n".join(generate_names(9000)) if lines else TEXT
    ours = load_test_corpus(
        tmp_path, text[rng.randrange(900) :] + generate_words(seed, 20_000).replace(" ", "\n"), lines=lines
    )
    theirs = load_test_corpus(tmp_path, text, lines=lines)
    part = select_untrained_text(ours.validation, [create_text_context(ours), create_text_context(theirs)])
    selected, trained = (
        (set(part.split()), set(read_whole_corpus(theirs).split()))
        if lines
        else (collect_substrings(part), read_whole_corpus(theirs))
    )
    assert 0 < len(part) <= len(ours.validation)
    assert not any(each in trained for each in selected)
    assert lines or 0.1 < len(part) / len(ours.validation) < 0.9


def test_small_appends_keep_the_series_until_they_add_up(tmp_path):
    corpus, text, series = load_test_corpus(tmp_path, TEXT), TEXT, []
    for i in range(60):
        corpus = load_test_corpus(
            tmp_path, text := text + generate_words(7 + 20 * i, 1500).replace("a", "α"), corpus.holdout
        )
        series.append(corpus.validation)
    assert len(set(series[:8])) == 1
    assert 2 <= len(set(series)) <= 4
    assert 0.3 < compute_overlap_fraction(corpus.validation, text[len(TEXT) :]) < 0.6


def test_a_corrected_copy_keeps_the_series_and_a_return_finds_the_old_validation(tmp_path):
    first = load_test_corpus(tmp_path, TEXT)
    corrected = load_test_corpus(tmp_path, "A preface.\n" + TEXT.replace("exception", "error", 20), first.holdout)
    assert corrected.validation == first.validation
    assert corrected.novelty < 0.05
    other = load_test_corpus(tmp_path, OTHER_TEXT, corrected.holdout)
    assert compute_overlap_fraction(other.validation, OTHER_TEXT) > 0.8
    assert other.novelty > 0.8
    assert compute_overlap_fraction(load_test_corpus(tmp_path, TEXT, other.holdout).validation, first.validation) > 0.8


def test_a_lists_validation_follows_it_and_takes_no_item_that_was_trained_on(tmp_path):
    old, new = generate_names(20_000), [name.upper() for name in generate_names(600, seed=1)]
    first = load_test_corpus(tmp_path, "\n".join(old), lines=True)
    assert (
        load_test_corpus(tmp_path, "\n".join(old + new[:20]), first.holdout, lines=True).validation == first.validation
    )
    later = load_test_corpus(tmp_path, "\n".join(old[:600] + new), first.holdout, lines=True)
    held_out = set(later.validation.split())
    assert len(held_out & set(new)) > 20
    assert held_out <= {*old[:600], *new}
    assert not held_out & {*read_whole_corpus(first).split(), *read_whole_corpus(later).split()}


@pytest.mark.parametrize("replacement", ["another file", "the same file"])
def test_a_replaced_text_is_learned_and_best_is_a_network_for_it(home, replacement):
    home.write("text.txt", generate_words(0, 30_000))
    home.write_policy({"a": 32}, training={"batch": 64})
    home("run", "bard", "--steps", 200)
    path = home.write("text.txt" if replacement == "the same file" else "other.txt", TEXT)
    home.write_policy({"a": 32}, training={"batch": 64}, data={"train": f"../{path.name}"})
    status = home("run", "--steps", 600)
    assert not home.read_events("memorising")
    assert status["validation_loss"] < status["baselines"]["letter_pair"] - 0.3
    assert home("score", path, "--at", "best")["nats_per_char"] == pytest.approx(status["validation_loss"], abs=0.3)


@pytest.mark.parametrize("disturbance", ["a cull rule", "appending"])
def test_the_overfitting_guard_survives_culls_and_appends(home, disturbance):
    home.write("text.txt", text := TEXT[:6000])
    rule = {"cull": {"every": "100 steps", "fraction": 0.05}} if disturbance == "a cull rule" else {}
    home.write_policy({"a": 96}, training={"batch": 32}, **rule)
    for i in range(6):
        home.write("text.txt", text := text + ("" if rule else f"line {i}\n"))
        home("run", "bard", "--steps", 280)
    state = home.load_state()
    assert home.read_events("memorising")
    assert not rule or len(home.read_events("cull")) > 10
    assert (
        state.progress.curve.evaluations[-1].validation_loss
        < min(entry["validation_loss"] for entry in home("log")) + 0.01
    )


@pytest.mark.parametrize("modes", [("stream", "lines", "stream"), ("lines", "stream", "lines")])
def test_another_mode_is_evaluated_only_on_lines_that_were_never_trained_on(home, modes):
    items, trained = list(dict.fromkeys(generate_names())), set()
    for index, mode in enumerate([*modes[:2], *modes[1:]]):
        home.write("text.txt", "\n".join(items := [*items, f"new{index}"]))
        home.write_policy({"a": 4}, data={"mode": mode}, phrases=False)
        home("run", "bard", "--steps", 1)
        _, state, policy = home.load_snapshot()
        document = parse_policy(policy, home.file)
        corpus = state.task.load_dataset(
            document, RunPaths(home.path, "bard"), home.path, PreviousData(state.task, document.policy)
        ).corpus
        trained |= set(read_whole_corpus(corpus).split())
        held_out = set(state.task.validation.split()) & set(items)
        assert len(held_out) > 80
        assert len(trained) > 0.8 * len(items)
        assert len(held_out & trained) <= 4  # a truncated name can equal another


def test_appending_does_not_keep_auto_from_growing(home):
    home.write_policy({"a": 6})
    home("run", "bard", "--steps", 1)
    home.write_policy("auto", training={"batch": 64})
    for i in range(6):
        home.write("text.txt", TEXT + OTHER_TEXT[: 100 * i])
        home("run", "--steps", 100)
    assert len(home.read_events("data")) >= 5
    assert home.get_widths() != {"a": 6}
