import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import growable
from tests.support.lstm import assert_close, create_training_objects, train_lstm
from tests.support.training import search_only_new_objects


@pytest.fixture(autouse=True)
def isolate_test():
    torch.manual_seed(0)
    with search_only_new_objects():
        yield


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_it_is_called_like_nn_lstm(batch_first, bias):
    torch_lstm = nn.LSTM(3, 7, 2, bias, batch_first)
    lstm = growable.LSTM.from_torch(torch_lstm)
    inputs = torch.randn(5, 5, 3)
    state = (torch.randn(2, 5, 7), torch.randn(2, 5, 7))
    for arguments in ([inputs], [inputs, state], [inputs[0]], [inputs[0], (state[0][:, 0], state[1][:, 0])]):
        assert_close(lstm(*arguments), torch_lstm(*arguments))
        assert_close(lstm.to_torch()(*arguments), torch_lstm(*arguments))
    packed = pack_padded_sequence(inputs, [2, 5, 1, 5, 3], batch_first, enforce_sorted=False)
    actual = lstm(packed, state)
    reference = torch_lstm(packed, state)
    assert_close((pad_packed_sequence(actual[0]), actual[1]), (pad_packed_sequence(reference[0]), reference[1]))
    for outputs, (_, c) in (actual, reference):
        (outputs.data.square().sum() + c.sum()).backward()
    assert_close(lstm.weight_ih_l0.grad, torch_lstm.weight_ih_l0.grad)
    lstm.resize(0, 9)
    lstm.resize(1, 5)
    lstm.insert(1, 4, wiring="local", fan_in=2)
    assert any("bias" in name for name, _ in lstm.named_parameters()) == bias
    assert lstm(inputs)[0].shape == (5, 5, 5)


def test_dropout_acts_between_layers_and_only_in_training():
    inputs = torch.randn(4, 2, 3)
    single = growable.LSTM(3, 8, dropout=0.5)
    double = growable.LSTM(3, 8, 2, dropout=0.5)
    assert torch.equal(single(inputs)[0], single(inputs)[0])
    assert not torch.equal(double(inputs)[0], double(inputs)[0])
    assert torch.equal(double.eval()(inputs)[0], double(inputs)[0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions_survive_edits(dtype):
    lstm = growable.LSTM(3, 8, dtype=dtype)
    head = nn.Linear(8, 2, dtype=dtype)
    inputs = torch.randn(9, 40, 3, dtype=dtype)
    before = head(lstm(inputs)[0])
    lstm.resize(0, 12, readers=[head])
    assert_close(head(lstm(inputs)[0]), before, 1e-6 if dtype == torch.float64 else 0.02)
    lstm.resize(0, 6, readers=[head])
    assert head(lstm(inputs)[0]).dtype == dtype


def test_what_cannot_be_expressed_is_refused_by_name():
    for torch_lstm, name in (
        (nn.LSTM(3, 4, bidirectional=True), "bidirectional"),
        (nn.LSTM(3, 4, proj_size=2), "proj"),
        (nn.GRU(3, 4), "GRU"),
    ):
        with pytest.raises(ValueError, match=name):
            growable.LSTM.from_torch(torch_lstm)
    lstm = growable.LSTM(3, 4)
    for edit, message in ((lambda: lstm.resize(0, 0), "width"), (lambda: lstm.resize("top", 3), "no layer 'top'")):
        with pytest.raises(growable.Refused, match=message):
            edit()
    with pytest.raises(ValueError, match="takes 5 features"):
        lstm.resize(0, 8, readers=[nn.Linear(5, 1)])
    lstm.insert(1, 4, every=2)
    with pytest.raises(ValueError, match="l1, a slow layer"):
        lstm.to_torch()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lstm: lstm.rewire("readout", every=2), "only setting .* got every"),
        (lambda lstm: lstm.rewire(0, fan_in=2), "fan_in=2 has no effect"),
        (lambda lstm: lstm.insert(1, 4, fan_in=2), "fan_in=2 has no effect"),
        (lambda lstm: lstm.add_inputs(-1), "whole number from 1"),
        (lambda _: growable.LSTM(3, [4, 5], num_layers=3), "2 widths, but num_layers=3"),
    ],
)
def test_an_argument_that_cannot_take_effect_is_refused(edit, message):
    with pytest.raises(growable.Refused, match=message):
        edit(growable.LSTM(3, 4))


def test_to_torch_pads_unequal_widths_and_densifies_sparse_wiring():
    lstm = growable.LSTM(3, [40, 70, 5])
    inputs = torch.randn(6, 2, 3)
    lstm.rewire(1, wiring="exponential", fan_in=9)
    (actual, state) = lstm(inputs)
    (reference, padded) = lstm.to_torch()(inputs)
    assert_close((actual, state[0][-1], state[1][-1]), (reference[..., :5], padded[0][-1, :, :5], padded[1][-1, :, :5]))
    assert_close(lstm(inputs, padded)[0], lstm(inputs, state)[0])
    assert not reference[..., 5:].any()


def test_outcome_carry_converts_the_state_of_slow_layers():
    lstm = growable.LSTM(3, 8)
    heads = [nn.Linear(8, 2), nn.Linear(8, 1, bias=False)]
    inputs = torch.randn(20, 2, 3)
    lstm.insert(0, 5, every=3)
    lstm.insert(1, 4, every=4)
    with torch.no_grad():
        for parameter in lstm.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    expected = [head(lstm(inputs)[0][7:]) for head in heads]
    state = lstm(inputs[:7])[1]
    outcome = lstm.resize(-1, 30, readers=heads)
    with pytest.raises(ValueError, match="carry"):
        lstm(inputs[7:], state)
    outputs = lstm(inputs[7:], tuple(part.detach() for part in outcome.carry(state)))[0]
    assert_close([head(outputs) for head in heads], expected)


def test_a_state_dict_loads_after_any_resize():
    lstm = growable.LSTM(3, 8)
    inputs = torch.randn(7, 2, 3)
    buffer = io.BytesIO()
    lstm.resize(0, 70)
    lstm.rewire(0, wiring="exponential", fan_in=8)
    lstm.insert(1, 5, every=2)
    torch.save(nn.Sequential(lstm).state_dict(), buffer)
    other = nn.Sequential(growable.LSTM(3, 8, 3))
    other.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert_close(other(inputs), lstm(inputs), 0)
    assert_close(copy.deepcopy(lstm)(inputs), lstm(inputs), 0)


def test_it_has_nn_lstms_parameters_and_loads_its_checkpoints():
    torch_lstm = nn.LSTM(3, 8, 2)
    lstm = growable.LSTM(3, 5, 3)
    inputs = torch.randn(6, 2, 3)
    optimizer = torch.optim.Adam(lstm.parameters())
    first = lstm.weight_ih_l0
    lstm.load_state_dict(torch_lstm.state_dict())
    assert_close(dict(lstm.named_parameters()), dict(torch_lstm.named_parameters()), 0)
    assert lstm.weight_ih_l0 is first
    assert optimizer.param_groups[0]["params"] == list(lstm.parameters())
    for module in (torch_lstm, lstm):
        module.bias_hh_l0.data[8:16] = 1
    assert_close(lstm(inputs), torch_lstm(inputs))
    lstm.resize(0, 9)
    assert lstm.bias_hh_l0.view(4, 9)[1].eq(1).all()
    lstm.reset_parameters()
    assert not torch.allclose(lstm(inputs)[0], torch_lstm(inputs)[0], atol=0.01)
    with pytest.raises(RuntimeError, match="weight_hh_l0_reverse"):
        lstm.load_state_dict(nn.LSTM(3, 8, bidirectional=True).state_dict())


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated:FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [nn.utils.weight_norm, parametrizations.weight_norm, lambda inputs, name: prune.l1_unstructured(inputs, name, 0.5)],
)
def test_from_torch_takes_the_weights_that_the_next_call_would_use(wrap):
    torch_lstm = wrap(nn.LSTM(3, 8), "weight_hh_l0")
    inputs = torch.randn(6, 2, 3)
    torch_lstm(inputs)[0].sum().backward()
    torch.optim.SGD(torch_lstm.parameters(), 0.5).step()
    assert_close(growable.LSTM.from_torch(torch_lstm)(inputs), torch_lstm(inputs))


def test_a_head_on_the_last_state_survives_every_exact_edit():
    lstm = growable.LSTM(3, 8, 2)
    head = nn.Linear(8, 2)
    inputs = torch.randn(9, 4, 3)
    expected = [head(part[-1]) for part in lstm(inputs)[1]]
    for edit, *arguments in ((lstm.resize, 0, 16), (lstm.insert, 2, 8), (lstm.resize, 1, 9), (lstm.resize, 0, 40)):
        edit(*arguments, readers=[head])
        assert_close([head(part[-1]) for part in lstm(inputs)[1]], expected)
    lstm.insert(3, 5, every=2, readers=[head])
    assert_close([head(part[-1]) for part in lstm(inputs)[1]], expected)
    assert_close(lstm(inputs, (zeros := torch.zeros(lstm.num_layers, 4, lstm.hidden_size), zeros)), lstm(inputs))


def test_an_optimizer_state_dict_loads_after_layers_were_inserted():
    lstm, head, optimizer, _ = objects = create_training_objects()
    train_lstm(*objects)
    lstm.insert(0, 8, readers=[head])
    lstm.resize("l0", 11, readers=[head])
    train_lstm(*objects)
    resumed_objects = create_training_objects()
    for old, new in zip(objects, resumed_objects):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert train_lstm(*resumed_objects) == train_lstm(*objects)
    assert len(optimizer.state) == 14


def test_an_infinite_gradient_leaves_usefulness_as_it_was():
    lstm, head, *_ = objects = create_training_objects()
    train_lstm(*objects)
    before = lstm.usefulness(0)
    (head(lstm(torch.randn(4, 2, 3))[0]).sum() * float("inf")).backward()
    lstm.measure([head])
    assert torch.equal(lstm.usefulness(0), before)
    assert before.all()


def test_a_tied_reader_stays_tied_or_the_edit_is_refused():
    embedding = nn.Embedding(5, 8)
    lstm = growable.LSTM(8, 8, 2)
    head = nn.Linear(8, 5)
    head.weight = embedding.weight
    lstm.resize(0, 12, readers=[head])
    with pytest.raises(growable.Refused, match="tied between Embedding and Linear"):
        lstm.resize(1, 12, readers=[head])
    assert head.weight is embedding.weight
    assert lstm.output_size == embedding.embedding_dim == 8
