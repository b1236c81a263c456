"""Each diagnosis and piece of advice, on runs where the truth is known."""

import random

import pytest

from tests.support.home import TEXT


def collect_diagnoses(home, run_count, steps):
    statuses = [home("run", "bard", "--steps", steps) for _ in range(run_count)]
    return [status["diagnosis"] for status in statuses if status["diagnosis"]], [
        status["validation_loss"] for status in statuses
    ]


def test_a_run_that_recovers_from_a_shrink_is_neither_a_plateau_nor_overfitting(trained):
    trained.write_policy({"lower": 6, "upper": 40})
    diagnoses, losses = collect_diagnoses(trained, 4, 120)
    assert losses == sorted(losses, reverse=True)
    assert losses[0] - losses[-1] > 0.05
    assert [diagnosis["kind"] for diagnosis in diagnoses if diagnosis["kind"] != "stuck"] == []


def test_a_loss_that_rises_on_the_first_epoch_is_not_overfitting(home):
    home.write("text.txt", TEXT[:40_000] + TEXT.upper() * 3)
    home.write("held.txt", TEXT[50_000:54_000])
    home.write_policy(
        {"a": 32}, data={"validation": "../held.txt"}, training={"batch": 1, "window": 128}, phrases=False
    )
    diagnoses, losses = collect_diagnoses(home, 3, 300)
    assert losses[-1] > losses[0] + 0.1
    assert "memorising" not in [diagnosis["kind"] for diagnosis in diagnoses]


@pytest.mark.parametrize(("dropout", "kind"), [(0.0, "memorising"), ("auto", "stopped improving")])
def test_a_large_network_on_a_tiny_text_is_told_to_add_text_and_never_width(home, dropout, kind):
    home.write("text.txt", TEXT[:5000])
    home.write_policy({"a": 96}, training={"dropout": dropout}, phrases=False)
    diagnoses = collect_diagnoses(home, 2, 500)[0]
    assert diagnoses[-1]["kind"] == kind
    assert not any("width" in diagnosis["message"] for diagnosis in diagnoses)
    assert ("training.dropout" in diagnoses[-1]["message"]) == (dropout != "auto")


def test_noise_is_called_stuck_without_advice_to_set_what_is_set(home):
    home.write("text.txt", "".join(random.Random(0).choices("abcdefgh", k=200_000)))
    home.write_policy({"a": 8})
    [diagnosis] = collect_diagnoses(home, 1, 320)[0]
    assert diagnosis["kind"] == "stuck"
    assert "something to learn" in diagnosis["message"]
    assert "auto" not in diagnosis["message"]


def test_a_network_too_small_for_its_text_is_told_to_grow(home):
    home.write_policy({"a": 1}, phrases=False)
    diagnoses = collect_diagnoses(home, 1, 900)[0]
    assert "Raise `width`" in diagnoses[0]["message"]


def test_a_layer_that_was_just_widened_is_not_called_redundant_or_too_wide(trained):
    assert trained.run_command("nodes")[0].startswith("`lower`: ")
    trained.write_policy({"lower": 96, "upper": 40})
    trained("run", "--steps", 5)
    assert "48 of its 96 nodes are only 5 steps old" in trained.run_command("nodes")[0].splitlines()[0]
    assert "redundant" not in [node["mark"] for node in trained("nodes", "--layer", "lower")]
