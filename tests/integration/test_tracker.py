import copy
import io
import json
import logging
import multiprocessing

import pytest
import torch
from torch import nn

import growable
from growable.cli.main import main
from tests.support.home import wait_until
from tests.support.lstm import create_training_objects, train_lstm
from tests.support.models import MODELS, WIDTH, Model, create_head, create_lstm, forward_every_step, generate_waves
from tests.support.training import (
    compute_output,
    compute_relative_change,
    create_trained_model,
    train_model,
)

POLICY_PATH = "policies/mine.yaml"


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def write_policy(home, text):
    home.write(POLICY_PATH, text)


def read_policy(home):
    return (home.path / POLICY_PATH).read_text()


def replace_in_policy(home, old_text, new_text):
    write_policy(home, read_policy(home).replace(old_text, new_text))


def run_command_while_stepping(home, tracker, *arguments):
    """Run a command in a subprocess while `tracker` steps, and return its JSON output."""
    process = home.spawn(*arguments, "--json")

    def step_and_poll():
        tracker.step()
        return process.poll() is not None

    wait_until(step_and_poll)
    assert process.returncode == 0
    return json.loads(process.communicate()[0])


def train_with_fixed_seed(model, optimizer, inputs):
    torch.manual_seed(1)
    return train_model(model, [optimizer], 3, inputs)


@pytest.mark.parametrize("name", ["mlp", "halves", "learned start", "decoder", "stateful"])
def test_a_whole_model_follows_its_policy_rolls_back_and_resumes_exactly(name, home, caplog):
    model, optimizer, _ = create_trained_model(name)
    inputs = generate_waves()
    is_stateless = name != "stateful"
    with growable.Tracker("mine", model, optimizer=optimizer, inputs=inputs, home=home.path) as tracker:
        expected = compute_output(model, inputs)
        replace_in_policy(home, f"rnn: {{width: {WIDTH}}}", "rnn: {width: 20}")
        assert wait_until(tracker.step).exact
        assert model.rnn.hidden_size == 20
        assert "widen rnn from 12 to 20" in caplog.text
        assert compute_relative_change(expected, compute_output(model, inputs)) < 1e-5
        tracker.step(train_model(model, [optimizer], 2))
        undo_id = tracker.rollback("1")
        assert model.rnn.hidden_size == WIDTH
        if is_stateless:
            assert torch.equal(expected, compute_output(model, inputs))
        train_model(model, [optimizer])
        tracker.rollback(undo_id)
        train_model(model, [optimizer])
    resumed_model, resumed_optimizer, _ = create_trained_model(name, 1)
    resumed_optimizer.param_groups[0]["lr"] = 0.5
    with growable.Tracker("mine", resumed_model, optimizer=resumed_optimizer, inputs=inputs, home=home.path):
        assert "from rnn 12" in caplog.records[-1].message
        assert "lr was restored to 0.01 from 0.5" in caplog.text
        resumed_loss = train_with_fixed_seed(resumed_model, resumed_optimizer, inputs)
        if is_stateless:
            assert resumed_loss == train_with_fixed_seed(model, optimizer, inputs)
    assert f"width: {WIDTH}" not in read_policy(home)
    assert not model.rnn._forward_pre_hooks


def test_commands_work_while_the_loop_runs_and_after_it_stops(home):
    model, optimizer, _ = create_trained_model("packed")
    inputs = generate_waves()
    with growable.Tracker("mine", model, optimizer=optimizer, inputs=inputs, home=home.path) as tracker:
        tracker.step(train_model(model, [optimizer], 20))
        tracker.snapshot("early", loss=torch.tensor(0.5))
        reported = torch.tensor([node["usefulness"] for node in home("nodes", "--layer", "rnn.l1")])
        expected = growable.usefulness(model, "rnn", inputs=inputs)[2]
        assert torch.corrcoef(torch.stack([reported, expected]))[0, 1] > 0.8
        write_policy(home, "layers: {rnn: {width: 9}}\n")
        assert [edit["kind"] for edit in home("plan")["edits"]] == ["shrink"]
        assert 0 < run_command_while_stepping(home, tracker, "apply")["output_change"] < 0.2
        assert home.get_widths() == {"rnn": 9}
        culled_id = home("nodes")[0]["id"]
        assert run_command_while_stepping(home, tracker, "cull", "--node", culled_id)["applied"]
        assert home("diff", "early", "latest")["nodes"] == {"kept": 35, "added": 1, "removed": 13}
    assert home("status")["training_loss"] > 0
    assert home("nodes", "--node", culled_id)["alive"] is False
    assert len(growable.node_history("mine", culled_id, home.path).steps) > 2
    assert home("report")
    assert home("rollback", "best")["id"] == "000002"
    assert home("snapshot", "--tag", "offline")
    assert home("cull", "--fraction", 0.25)["deferred"]
    write_policy(home, "layers: {rnn: {width: 30}}\n")
    assert home("apply")["deferred"]
    assert home.get_widths() == {"rnn": WIDTH}
    resumed_model = MODELS["packed"]()
    with growable.Tracker("mine", resumed_model, inputs=inputs, home=home.path):
        assert resumed_model.rnn.hidden_size == 30
        assert home("diff", "offline", "latest")["nodes"]["removed"] == 12
    for arguments in (["sample"], ["run"], ["export", "x.safetensors"]):
        assert "growable.Tracker" in home.expect_refusal(*arguments)


@pytest.mark.parametrize(
    ("policy_text", "expected_message"),
    [
        ("layers: {rnn: {width: 20}}", "own code"),
        ("layers: {rn: {width: 20}}", 'Did you mean "rnn"'),
        ("layers: {rnn: {width: 12, every: 3}}", "mine.yaml:1: layers.rnn.every"),
        ("layers: {rnn: {width: 60000}}", "memory"),
        ("layers: auto", "mine.yaml:1"),
    ],
)
def test_an_invalid_policy_logs_a_warning_and_does_not_affect_training(policy_text, expected_message, home, caplog):
    model = Model(lambda module, inputs: module.head(module.rnn(inputs)[0] + torch.ones(WIDTH)), head=create_head())
    optimizer = torch.optim.Adam(model.parameters())
    reference_model = copy.deepcopy(model)
    reference_optimizer = torch.optim.Adam(reference_model.parameters())
    inputs = generate_waves()
    with growable.Tracker("mine", model, optimizer=optimizer, home=home.path) as tracker:
        train_model(model, [optimizer], 2, inputs)  # without `inputs=`, the Tracker captures these calls
        write_policy(home, policy_text + "\n")
        assert expected_message in wait_until(lambda: tracker.step() or tracker.last_rejection)
        assert caplog.records[-1].levelno == logging.WARNING
        assert expected_message in caplog.text
        assert train_model(model, [optimizer], 2, inputs) == train_model(
            reference_model, [reference_optimizer], 4, inputs
        )


def test_a_pickled_model_does_not_contain_the_captured_inputs(home):
    model = create_lstm()
    inputs = generate_waves()
    buffer = io.BytesIO()
    with growable.Tracker("mine", model, home=home.path):
        model(inputs)
        assert model._forward_pre_hooks
        torch.save(model, buffer)
    assert inputs[0, 0].numpy().tobytes() not in buffer.getvalue()


def test_the_log_level_depends_on_the_event_and_not_on_the_message_text(home, caplog):
    caplog.set_level(logging.INFO, "growable")
    with growable.Tracker("mine", create_lstm(), inputs=generate_waves(), home=home.path) as tracker:
        assert [record.levelno for record in caplog.records] == [logging.INFO]
        write_policy(home, 'layers: {"x: created y": {width: 3}}\n')
        wait_until(lambda: tracker.step() or tracker.last_rejection)
        assert ": created " in caplog.records[-1].message
        assert caplog.records[-1].levelno == logging.WARNING


def test_an_edit_made_in_code_updates_the_policy_and_is_not_reverted(home, caplog):
    model, optimizer, _ = create_trained_model("every step")
    inputs = generate_waves()
    with growable.Tracker("mine", model, optimizer=optimizer, inputs=inputs, home=home.path) as tracker:
        growable.resize(model, "rnn", 20, inputs=inputs)
        tracker.step()
        assert "width: 20" in read_policy(home)
        assert "mine.yaml to match the model" in caplog.text
        replace_in_policy(home, "5m", "6m")
        wait_until(lambda: tracker.step() or "snapshots.every" in caplog.text)
    assert model.rnn.hidden_size == 20
    assert home("diff", 1, "latest")["nodes"] == {"kept": 24, "added": 16, "removed": 0}


@pytest.mark.parametrize("lstm_class", [nn.LSTM, growable.LSTM])
def test_a_state_carried_by_the_loop_is_converted_after_an_edit_and_reset_after_a_rollback(lstm_class, home):
    def forward_with_state(module, inputs, state=None):
        outputs, state = module.rnn(inputs, state)
        return module.head(outputs), state

    model = Model(forward_with_state, create_lstm(kind=lstm_class), head=create_head())
    inputs = generate_waves()
    state = compute_output(model, inputs)[1]
    expected = compute_output(model, inputs, state)[0]
    with growable.Tracker("mine", model, inputs=(inputs, state), home=home.path) as tracker:
        replace_in_policy(home, "12", "20")
        wait_until(tracker.step)
        actual, state = model(inputs, state)
        assert compute_relative_change(expected, actual.detach()) < 1e-5
        assert model.head.in_features == 20
        tracker.rollback("1")
        assert torch.equal(model(inputs, state)[0], model(inputs)[0])


def test_a_state_stored_in_the_model_has_the_restored_width_after_the_tracker_closes(home):
    model, _, _ = create_trained_model("stateful")
    inputs = generate_waves()
    with growable.Tracker("mine", model, inputs=inputs, home=home.path) as tracker:
        growable.resize(model, "rnn", 20, inputs=inputs)
        tracker.rollback("1")
    assert [tensor.shape[-1] for tensor in model.state] == [WIDTH, WIDTH]
    assert model(inputs).isfinite().all()


def test_a_growable_lstm_in_a_whole_model_accepts_all_layer_settings(home):
    model = Model(
        forward_every_step, create_lstm(kind=growable.LSTM), head=nn.Sequential(nn.Linear(WIDTH, 5), nn.ReLU())
    )
    inputs = generate_waves()
    with growable.Tracker("mine", model, inputs=inputs, home=home.path) as tracker:
        assert all(node["usefulness"] > 0 for node in home("nodes"))
        expected = compute_output(model, inputs)
        write_policy(home, "layers: {l0: {width: 12}, l1: {width: 15}, slow: {width: 4, every: 2, cell: gru}}\n")
        assert wait_until(tracker.step).exact
        assert model.head[0].in_features == 19
        assert compute_relative_change(expected, compute_output(model, inputs)) < 1e-5


@pytest.mark.parametrize("lstm_class", [nn.LSTM, growable.LSTM])
def test_a_policy_shrinks_a_whole_model_as_resize_does_with_distillation(lstm_class, home):
    model = Model(forward_every_step, create_lstm(kind=lstm_class), head=create_head())
    train_model(model, [torch.optim.Adam(model.parameters(), 0.01)], 30)
    inputs = generate_waves(64)
    changes = {
        distil: growable.resize(copy.deepcopy(model), "rnn", 4, inputs=inputs, distil=distil).change
        for distil in (0, None)
    }
    with growable.Tracker("mine", model, inputs=inputs, home=home.path) as tracker:
        replace_in_policy(home, f"width: {WIDTH}", "width: 4")
        change = wait_until(tracker.step).change
    assert change < changes[0]
    assert change == pytest.approx(changes[None], rel=1e-3)


def test_a_change_of_output_width_is_refused_without_readers(home):
    module = growable.LSTM(2, 4)
    with growable.Tracker("mine", module, home=home.path) as tracker:
        write_policy(home, "layers: {l0: {width: 6}}\n")
        assert "from [4] to [6]" in wait_until(lambda: tracker.step() or tracker.last_rejection)
    assert module.output_size == 4


def test_invalid_constructor_arguments_are_named_in_the_error(home):
    module = create_lstm()
    with pytest.raises(growable.Refused, match="`network` or `model`; got NoneType"):
        growable.Tracker("mine", home=home.path)
    with pytest.raises(growable.Refused, match=r"`readers` must be .* got Adam"):
        growable.Tracker("mine", module, torch.optim.Adam(module.parameters()), home=home.path)
    with pytest.raises(growable.Refused, match="Linear contains no LSTM"):
        growable.Tracker("mine", nn.Linear(1, 1), home=home.path)


def test_every_optimized_parameter_is_saved_when_only_the_readers_are_listed(home):
    def create_tracked_model():
        output_layers = nn.Sequential(create_head(), nn.BatchNorm1d(14), nn.Linear(2, 1))
        model = Model(forward_every_step, create_lstm(kind=growable.LSTM), head=output_layers)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        return model, optimizer, growable.Tracker("mine", model.rnn, [model.head[0]], optimizer, home=home.path)

    model, optimizer, tracker = create_tracked_model()
    inputs = generate_waves()
    with tracker:
        train_model(model, [optimizer], 5)
    resumed_model, resumed_optimizer, tracker = create_tracked_model()
    with tracker:
        assert torch.equal(compute_output(resumed_model, inputs), compute_output(model, inputs))
        assert train_model(resumed_model, [resumed_optimizer], 2, inputs) == train_model(model, [optimizer], 2, inputs)


def test_an_lstm_with_listed_readers_follows_its_policy_rolls_back_and_resumes_exactly(home):
    objects = create_training_objects()
    module, reader, optimizer, scheduler = objects
    parameter_group = optimizer.param_groups[1]
    reader_weight = reader.weight
    with growable.Tracker("mine", module, [reader], optimizer, scheduler, home=home.path) as tracker:
        train_lstm(*objects)
        tracker.snapshot("early")
        expected_loss = train_lstm(*objects, steps=10)
        write_policy(home, "layers: {l0: {width: 8}, top: {width: 20}, extra: {width: 4}}\n")
        assert [edit.kind for edit in wait_until(tracker.step).edits] == ["rename", "widen", "insert"]
        write_policy(home, "layers: {l0: {width: 0}}\n")
        assert "mine.yaml:1" in wait_until(lambda: tracker.step() or tracker.last_rejection)
        train_lstm(*objects)
        undo_id = tracker.rollback("early")
        assert train_lstm(*objects, steps=10) == expected_loss
        assert "l1: {width: 8}" in read_policy(home)
        tracker.rollback(undo_id)
    assert optimizer.param_groups[1] is parameter_group
    assert reader.weight is reader_weight
    resumed_objects = create_training_objects()
    module, reader, optimizer, scheduler = resumed_objects
    with growable.Tracker("mine", module, [reader], optimizer, scheduler, home=home.path):
        assert train_lstm(*resumed_objects) == train_lstm(*objects)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_a_forked_worker_does_not_keep_the_run_locked(home):
    context = multiprocessing.get_context("fork")
    started_event = context.Event()
    stop_event = context.Event()

    def wait_for_stop():
        started_event.set()
        stop_event.wait(60)

    worker = context.Process(target=wait_for_stop, daemon=True)
    with growable.Tracker("mine", create_lstm(), home=home.path):
        worker.start()
        started_event.wait(60)
        assert home("status")["running"]
    assert not home("status")["running"]
    assert worker.is_alive()
    stop_event.set()


def test_the_lightning_callback_edits_during_fit_and_resumes_from_a_lightning_checkpoint(home):
    lightning = pytest.importorskip("lightning")
    from growable.lightning import TrackerCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.rnn = create_lstm()
            self.head = create_head()

        def forward(self, inputs):
            return forward_every_step(self, inputs)

        def compute_loss(self, inputs):
            return (self(inputs) - inputs[..., :2]).square().mean()

        def training_step(self, batch, batch_index):
            if self.global_step == 3:
                write_policy(home, "layers: {rnn: {width: 20}}\n")
            if self.rnn.hidden_size == 20 and self.global_step > 40:
                self.trainer.should_stop = True
            return self.compute_loss(batch)

        def validation_step(self, batch, batch_index):
            self.log("val_loss", self.compute_loss(batch))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1000)]

    def fit_module(module, checkpoint_path=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_time={"seconds": 60},
            max_epochs=-1,
            callbacks=[TrackerCallback("mine", home=home.path)],
            logger=False,
            enable_progress_bar=False,
            enable_checkpointing=False,
            enable_model_summary=False,
        )
        loaders = [torch.utils.data.DataLoader(generate_waves(size), 8) for size in (160, 8)]
        trainer.fit(module, *loaders, ckpt_path=checkpoint_path)
        return trainer

    module = Module()
    fit_module(module).save_checkpoint(home.path / "own.ckpt")
    losses = [entry["validation_loss"] for entry in home("log") if entry["reason"] == "validation"]
    assert module.rnn.hidden_size == 20
    assert losses[-1] < losses[0]
    assert not home("status")["running"]
    for checkpoint_path in (None, home.path / "own.ckpt"):
        resumed_module = Module()
        fit_module(resumed_module, checkpoint_path)
        assert resumed_module.rnn.hidden_size == 20
        assert resumed_module.compute_loss(generate_waves()).item() < losses[0]
    assert main(["verify", "--home", str(home.path)]) == 0
