"""Every kind of edit, rollback and resume on a CUDA device. The whole file is skipped without one."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import growable
from tests.support.home import OTHER_TEXT, assert_same_state, generate_names, wait_until
from tests.support.models import MODELS, WIDTH, generate_waves
from tests.support.tables import generate_load_table, save_table, write_series_policy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")

DEVICE = "cuda"
BASE_LAYERS = {"lower": 48, "upper": 40}
EXACT_EDITS = {
    "widen": {"lower": 96, "upper": 40},
    "deepen": {**BASE_LAYERS, "top": 32},
    "add gru": {**BASE_LAYERS, "top": {"width": 32, "cell": "gru"}},
    "add slow": {"lower": 48, "drift": {"width": 16, "every": 4}, "upper": 40},
    "add super": {"lower": 48, "hub": {"width": 4, "super": True}, "upper": 40},
    "add local": {**BASE_LAYERS, "top": {"width": 70, "wiring": "local", "fan_in": 32}},
}
LOSSY_EDITS = {
    "shrink": {"lower": 36, "upper": 40},
    "remove": {"lower": 48},
    "rewire": {"lower": 48, "upper": {"width": 40, "wiring": "exponential", "fan_in": 32}},
    "change cell": {"lower": 48, "upper": {"width": 40, "cell": "gru"}},
}


def write_policy(home, task, layers, **training):
    training = {"device": DEVICE, **training}
    if task == "series":
        save_table(home, generate_load_table())
        write_series_policy(home, layers, training=training, inputs=["heat", "sky"])
    elif task == "lines":
        home.write("names.txt", "\n".join(generate_names()))
        home.write_policy(layers, data={"train": "../names.txt", "mode": "lines"}, training=training)
    else:
        home.write_policy(layers, training=training)


@pytest.mark.parametrize("task", ["stream", "lines", "series"])
@pytest.mark.parametrize("edit", [*EXACT_EDITS, *LOSSY_EDITS, "cull"])
def test_an_edit_keeps_the_loss_trains_on_and_rolls_back(home, task, edit):
    write_policy(home, task, BASE_LAYERS)
    home("run", "bard", "--steps", 60)
    original = home.load_state()
    if edit == "cull":
        result = home("cull", "--fraction", 0.1)
    else:
        write_policy(home, task, (EXACT_EDITS | LOSSY_EDITS)[edit])
        result = home("apply")
    assert result["loss_after"] == pytest.approx(result["loss_before"], abs=0.005 if edit in EXACT_EDITS else 0.5)
    status = home("run", "--steps", 60)
    assert status["total_steps"] == 120
    assert status["validation_loss"] < result["loss_after"] + 0.02
    home("rollback", result["snapshot"])
    restored = home.load_state()
    restored.network.next_node_id = original.network.next_node_id
    assert_same_state(restored, original)
    assert home("run", "--steps", 5)["total_steps"] == 125


@pytest.mark.parametrize("task", ["stream", "lines", "series"])
def test_a_resumed_run_matches_an_uninterrupted_one(home, task):
    write_policy(home, task, BASE_LAYERS, precision="fp32", dropout=0.1)
    first_snapshot = home("run", "bard", "--steps", 20)["snapshot"]
    expected = home("run", "--steps", 20)["training_loss"]
    home("rollback", first_snapshot)
    home("run", "--steps", 10)
    assert home("run", "--steps", 10)["training_loss"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("task", ["stream", "series"])
def test_a_running_trainer_takes_edits_new_data_a_race_and_a_rollback(home, task):
    write_policy(home, task, BASE_LAYERS)
    process = home.start()
    write_policy(home, task, EXACT_EDITS["add slow"])
    undo_snapshot = home("apply")["snapshot"]
    if task == "series":
        save_table(home, generate_load_table(1200))
    else:
        home.write("text.txt", (home.path / "text.txt").read_text() + OTHER_TEXT)
    wait_until(lambda: any("train on" in event["message"] for event in home.read_events("data")))
    home("cull", "--fraction", 0.1)
    draft = home.write("draft.yaml", home.file.read_text().replace('"width": 48', '"width": 64'))
    assert len(home("try", "bard", draft, "--for", 0.5)["trials"]) == 2
    home("rollback", undo_snapshot)
    assert home.get_widths() == BASE_LAYERS
    home("stop")
    assert "continues without" not in "".join(process.communicate())
    assert home.read_events("error") == []
    for command in ("nodes", "report", "verify", "forecast" if task == "series" else "sample"):
        assert home(command)


@pytest.mark.parametrize("task", ["stream", "series"])
def test_the_gpu_learns_as_the_cpu_does(home, task):
    losses = {}
    for device in ("cpu", DEVICE):
        write_policy(home, task, BASE_LAYERS, device=device, batch=16)
        home.file.rename(home.file.with_stem(device))
        losses[device] = home("run", device, "--steps", 200)["validation_loss"]
    assert losses[DEVICE] == pytest.approx(losses["cpu"], abs=0.03)


def compute_output(model, inputs):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(inputs)


def compute_relative_change(before, after):
    return float((after - before).norm() / before.norm())


def train_model(model, optimizer, inputs, step_count=3):
    for _ in range(step_count):
        optimizer.zero_grad()
        loss = (model.train()(inputs).reshape(len(inputs), -1) - inputs.flatten(1)[:, -1:]).square().mean()
        loss.backward()
        optimizer.step()
    return loss


def create_trained_model(name):
    torch.manual_seed(0)
    model = MODELS[name]().to(DEVICE)
    if name == "stateful":
        model.state = tuple(part.to(DEVICE) for part in model.state)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    inputs = generate_waves().to(DEVICE)
    train_model(model, optimizer, inputs)
    return model, optimizer, inputs


@pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk")
@pytest.mark.parametrize("name", MODELS)
def test_a_plain_model_is_widened_shrunk_and_culled(name):
    model, optimizer, inputs = create_trained_model(name)
    expected = compute_output(model, inputs)
    assert growable.resize(model, "rnn", 2 * WIDTH, inputs=inputs, optimizer=optimizer).exact
    assert compute_relative_change(expected, compute_output(model, inputs)) < 2e-3  # cuDNN computes in TF32
    assert growable.resize(model, "rnn", 20, inputs=inputs).change < 0.2
    assert growable.cull(model, "rnn", 0.1, inputs=inputs).change < 0.2
    assert train_model(model, optimizer, inputs).isfinite()
    assert {parameter.device.type for parameter in model.parameters()} == {DEVICE}


def test_a_plain_model_gains_inputs_and_outputs_and_loads_an_edited_state_dict():
    model, _, inputs = create_trained_model("every step")
    fresh_model = copy.deepcopy(model)
    growable.resize(model, "rnn", 20, inputs=inputs)
    growable.load_state_dict(fresh_model, model.state_dict())
    expected = compute_output(model, inputs)
    torch.testing.assert_close(compute_output(fresh_model, inputs), expected)
    growable.add_inputs(model, "rnn", 2)
    growable.add_outputs(model, "head", 1)
    wider_inputs = torch.cat([inputs, inputs[..., :2]], -1)
    assert compute_relative_change(expected, compute_output(model, wider_inputs)[..., :2]) < 2e-3


def test_the_lstm_module_matches_torch_and_takes_every_edit():
    torch.manual_seed(0)
    reference = nn.LSTM(3, 48, 2).to(DEVICE)
    head = nn.Linear(48, 2).to(DEVICE)
    inputs = generate_waves(32, 30).transpose(0, 1).to(DEVICE)
    lstm = growable.LSTM.from_torch(reference)
    expected = head(reference(inputs)[0]).detach()
    for tolerance, edit in (
        (2e-3, lambda: lstm.resize(1, 64, readers=[head])),
        (2e-3, lambda: lstm.insert(1, 8, every=3, readers=[head])),
        (0.2, lambda: lstm.resize(0, 40, readers=[head], inputs=inputs)),
        (0.2, lambda: lstm.cull(0.1, readers=[head], inputs=inputs)),
        (0.4, lambda: lstm.rewire(0, wiring="local", fan_in=32, readers=[head], inputs=inputs)),
        (0.4, lambda: lstm.remove(1, readers=[head], inputs=inputs)),
    ):
        edit()
        output = head(lstm(inputs)[0])
        assert compute_relative_change(expected, output.detach()) < tolerance
        output.sum().backward()


@pytest.mark.parametrize("name", ["mlp", "packed", "learned start", "stateful"])
def test_a_tracker_follows_its_policy_rolls_back_and_resumes(home, name):
    model, optimizer, inputs = create_trained_model(name)
    with growable.Tracker("mine", model, optimizer=optimizer, inputs=inputs, home=home.path) as tracker:
        original_weights = copy.deepcopy(model.rnn.state_dict())
        policy = home.path / "policies/mine.yaml"
        for old_width, new_width in ((WIDTH, 20), (20, 16)):
            policy.write_text(policy.read_text().replace(f"width: {old_width}", f"width: {new_width}"))
            wait_until(tracker.step)
            assert model.rnn.hidden_size == new_width
            tracker.step(train_model(model, optimizer, inputs))
        undo_snapshot = tracker.rollback("1")
        torch.testing.assert_close(model.rnn.state_dict(), original_weights, rtol=0, atol=0)
        tracker.rollback(undo_snapshot)
        tracker.step(train_model(model, optimizer, inputs))
    resumed, resumed_optimizer, _ = create_trained_model(name)
    with growable.Tracker("mine", resumed, optimizer=resumed_optimizer, inputs=inputs, home=home.path):
        torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert train_model(resumed, resumed_optimizer, inputs).isfinite()
    assert np.isfinite([node["usefulness"] for node in home("nodes", "mine")]).all()
