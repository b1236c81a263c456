import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import growable
from tests.support.lstm import OPTIMIZERS, assert_close, create_training_objects, train_lstm
from tests.support.training import search_only_new_objects


@pytest.fixture(autouse=True)
def isolate_test():
    torch.manual_seed(0)
    with search_only_new_objects():
        yield


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_edit_keeps_the_optimizer_and_the_scheduler_working(name):
    lstm, head, optimizer, _ = objects = create_training_objects(name)
    edit_arguments = {"readers": [head], "optimizer": optimizer}
    train_lstm(*objects)
    moments = copy.deepcopy(optimizer.state[lstm.weight_ih_l0])
    lstm.resize(-1, 20, **edit_arguments)
    assert_close(optimizer.state[lstm.weight_ih_l0], moments, 1e-9)
    for edit in (
        lambda: lstm.insert(2, 6, "drift", every=3, **edit_arguments),
        lambda: lstm.insert(1, 2, "hub", super=True, **edit_arguments),
        lambda: lstm.rewire("l1", wiring="local", fan_in=5, **edit_arguments),
        lambda: lstm.cull(0.2, **edit_arguments),
        lambda: lstm.resize("l1", 11, **edit_arguments),
        lambda: lstm.remove("l0", **edit_arguments),
    ):
        edit()
        first = train_lstm(*objects, steps=1)
        assert train_lstm(*objects) < first
        assert [set(group["params"]) for group in optimizer.param_groups] == [set(m.parameters()) for m in (lstm, head)]
        assert set(optimizer.state) <= {*lstm.parameters(), *head.parameters()}
    assert [group["lr"] for group in optimizer.param_groups] == [0.005, 0.01]
    assert lstm.usefulness("l1").shape == lstm.node_ids("l1").shape == (11,)
    assert lstm.usefulness("l1").all()


def test_it_holds_no_inputs_and_so_can_be_saved_exported_and_compiled():
    lstm = growable.LSTM(3, [8, 5])
    inputs = torch.randn(30, 4, 3)
    buffer = io.BytesIO()
    expected = lstm(inputs)
    torch.save(lstm, buffer)
    assert lstm.weight_ih_l0[0].detach().numpy().tobytes() in buffer.getvalue()  # tensors are stored uncompressed
    assert not any(part[0, 0].detach().numpy().tobytes() in buffer.getvalue() for part in (inputs, expected[0]))
    for converted in (
        torch.export.export(lstm, (inputs,)).module(),
        torch.compile(lstm, backend="eager"),
    ):
        assert_close(converted(inputs), expected)
    with pytest.raises(growable.Refused, match="needs real `inputs`"):
        copy.deepcopy(lstm).resize(0, 4)


def test_a_shrink_is_the_same_for_batched_stepwise_and_packed_inputs():
    original = growable.LSTM(3, 16)
    inputs = torch.randn(20, 8, 3).cumsum(0) / 3
    lengths = [20] * 8
    outputs = []

    def feed_stepwise(lstm, state=None):
        for step in inputs.split(1):
            state = lstm(step, state)[1]

    for feed in (lambda lstm: lstm(inputs), feed_stepwise, lambda lstm: lstm(pack_padded_sequence(inputs, lengths))):
        lstm = copy.deepcopy(original)
        feed(lstm)
        assert 0 < lstm.resize(0, 8).change < 1
        outputs.append(lstm(inputs)[0])
    assert_close(outputs[1:], outputs[:1] * 2, 1e-3)


def test_a_loaded_model_is_an_editable_torch_module(trained):
    model = growable.load("bard", at="best", home=trained.path)
    ids = model.encode("The list")
    before = model(ids)[0]
    model.lstm.resize("upper", 64, readers=[model.readout])
    assert_close(model(ids)[0], before)
    assert isinstance(model, nn.Module)
    assert model.decode(ids) == "The list"
    assert len(model.sample("The", 30)) == 30
