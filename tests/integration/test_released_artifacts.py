"""Pickled modules and stores that release 0.5.0 wrote. The expected values come from that release."""

import json
import shutil
from dataclasses import astuple

import pytest
import torch

import growable
from growable.checkpoint.store import CheckpointStore
from growable.tasks.snapshots import open_snapshot
from tests.support.home import FIXTURES

MODULE_NAMES = ["lstm", "text", "tracker-open", "tracker-closed"]


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def load_pickled_module(name):
    """Return a module saved whole by `torch.save`, its inputs, and its expected output."""
    saved = torch.load(FIXTURES / f"format-3-module-{name}.pt", weights_only=False)
    return saved["module"], saved["inputs"], saved["expected"]


def copy_store(name, home):
    """Copy a fixture into `home`, and return its expected values."""
    shutil.copytree(FIXTURES / f"format-3-{name}", home.path, dirs_exist_ok=True)
    return json.loads((home.path / "expected.json").read_text())


def compute_loss(module, inputs):
    return module(inputs)[0].square().mean()


def assert_step_reduces_loss(module, inputs):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    optimizer.zero_grad()
    loss = compute_loss(module, inputs)
    loss.backward()
    optimizer.step()
    assert compute_loss(module, inputs) < loss


def assert_status_matches(home, expected_status):
    status = home("status")
    assert {key: status[key] for key in expected_status} == expected_status


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_a_pickled_module_gives_its_original_output_and_trains(name):
    module, inputs, expected = load_pickled_module(name)
    torch.testing.assert_close(module(inputs)[0], expected)
    assert_step_reduces_loss(module, inputs)


def test_a_pickled_lstm_keeps_its_layers_and_can_be_edited():
    module, inputs, expected = load_pickled_module("lstm")
    assert [(layer.name, layer.width, layer.cell, layer.every, layer.wiring) for layer in module.layers] == [
        ("l0", 5, "lstm", 1, "dense"),
        ("slow", 3, "gru", 2, "dense"),
        ("sparse", 6, "lstm", 1, "local"),
    ]
    assert module.usefulness("sparse").any()
    old_ids = module.node_ids("slow")
    module.resize("slow", 5, inputs=inputs)
    assert module.layers[1].width == 5
    assert torch.isin(old_ids, module.node_ids("slow")).all()
    # The output concatenates the layers that the readout reads, so the new nodes may add columns.
    actual = module(inputs)[0]
    torch.testing.assert_close(actual[..., -6:], expected[..., -6:])
    assert_step_reduces_loss(module, inputs)


def test_a_pickled_character_model_can_be_edited_and_sampled():
    module, inputs, expected = load_pickled_module("text")
    assert module.decode(inputs) == "the cat"
    assert torch.equal(module.encode("the cat"), inputs)
    module.lstm.resize("a", 9, readers=[module.readout])
    assert module.lstm.hidden_size == 9
    torch.testing.assert_close(module(inputs)[0], expected)
    assert len(module.sample("the ", length=10)) == 10


@pytest.mark.parametrize("name", ["tracker-open", "tracker-closed"])
def test_a_model_pickled_under_a_tracker_can_be_edited(name):
    module, inputs, expected = load_pickled_module(name)
    hook_counts = [len(module._forward_pre_hooks), len(module[1]._forward_pre_hooks)]
    assert hook_counts == ([1, 1] if name == "tracker-open" else [0, 0])
    growable.resize(module, "1", 8, inputs=inputs)
    assert module[1].hidden_size == 8
    torch.testing.assert_close(module(inputs)[0][..., :6], expected)
    assert_step_reduces_loss(module, inputs)


def test_a_series_run_in_format_3_forecasts_and_resumes(home):
    expected = copy_store("series", home)
    assert home("verify")["damaged"] == []
    assert_status_matches(home, expected["status"])
    assert home("forecast") == [pytest.approx(row, abs=1e-3) for row in expected["forecast"]]
    status = home("run", "--steps", 20)
    assert status["step"] == expected["status"]["step"] + 20
    assert status["validation_loss"] == pytest.approx(expected["resumed_validation_loss"], abs=0.02)


def test_an_automatic_run_in_format_3_keeps_its_evaluations_and_growth_trial(home):
    expected = copy_store("auto", home)
    assert home("verify")["damaged"] == []
    assert_status_matches(home, expected["status"])
    assert home("score", home.path / "words.txt")["nats_per_char"] == pytest.approx(expected["nats_per_char"], abs=1e-4)
    progress = open_snapshot(CheckpointStore(home.path / "checkpoints/old"), "latest", print, whole=True).state.progress
    assert [list(evaluation) for evaluation in progress.curve.evaluations] == expected["evaluations"]
    assert astuple(progress.growth.trial) == tuple(expected["trial"].values())


def test_an_automatic_run_in_format_3_resumes_and_evaluates_its_pending_edit(home):
    expected = copy_store("auto", home)["next_verdict"]
    home("run", "--steps", 200)
    [verdict] = home.read_events("verdict", "old")
    effect = verdict["effect"]
    assert verdict["step"] == expected["step"]
    assert {key: effect[key] for key in expected["effect"]} == expected["effect"]
    assert effect["doubt"] == pytest.approx(expected["doubt"])
    assert effect["loss_change"] == pytest.approx(expected["loss_change"], abs=0.01)
    assert effect["undo"] in [entry["id"] for entry in home("log")]
