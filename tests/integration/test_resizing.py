import copy
import io
import itertools
import random
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import growable
from growable.resizing import distillation
from tests.support.models import (
    MODELS,
    WIDTH,
    Model,
    create_head,
    create_lstm,
    forward_every_step,
    forward_last_step,
    generate_waves,
)
from tests.support.training import (
    compute_output,
    compute_relative_change,
    create_trained_model,
    search_only_new_objects,
    train_model,
)


@pytest.fixture(autouse=True)
def isolate_test():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="error", category=UserWarning), search_only_new_objects():
        yield


def assert_all_parameters_train(model, optimizers):
    before = [parameter.detach().clone() for parameter in model.parameters()]
    train_model(model, optimizers, 3)
    assert not any(torch.equal(old, new) for old, new in zip(before, model.parameters()))


@pytest.mark.parametrize("name", MODELS)
def test_every_edit_finds_the_consumers_and_reports_the_output_change(name):
    (model, optimizer, _) = create_trained_model(name)
    inputs = generate_waves()
    unseen = generate_waves()
    parameters = list(model.parameters())
    classes = [type(module) for module in model.modules()]
    before = compute_output(model, unseen)
    assert growable.resize(model, "rnn", 2 * WIDTH, inputs=inputs, optimizer=optimizer).exact
    assert compute_relative_change(before, compute_output(model, unseen)) < 1e-5
    assert model.rnn.hidden_size == 2 * WIDTH
    assert_all_parameters_train(model, [optimizer])
    for edit in (
        lambda: growable.resize(model, "rnn", 20, inputs=inputs, distil=0),
        lambda: growable.cull(model, "rnn", 0.1, inputs=[inputs]),
    ):
        before = compute_output(model, inputs)
        other = compute_output(model, unseen)
        outcome = edit()
        assert outcome.change == pytest.approx(compute_relative_change(before, compute_output(model, inputs)), abs=1e-5)
        assert not outcome.exact
        assert compute_relative_change(other, compute_output(model, unseen)) < 0.2
    assert_all_parameters_train(model, [optimizer])
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.training
    assert classes == [type(module) for module in model.modules()]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    new_model = MODELS[name]()
    if name not in ("halves", "stateful"):  # their state dicts do not contain all of their sizes
        growable.load_state_dict(new_model, model.state_dict())
        assert torch.equal(compute_output(new_model, inputs), compute_output(model, inputs))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_widening_through_a_norm_by_any_amount_nearly_keeps_the_output_and_the_new_nodes_learn(norm):
    model = Model(forward_every_step, nn.LSTM(3, 32, batch_first=True), head=nn.Sequential(norm(32), nn.Linear(32, 2)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    inputs = generate_waves()
    train_model(model, [optimizer], 30)
    before = compute_output(model, inputs)
    outcome = growable.resize(model, "rnn", 45, inputs=generate_waves())
    assert compute_relative_change(before, compute_output(model, inputs)) < 0.01
    assert outcome.change < 0.01
    train_model(model, [optimizer], 5)
    assert model.rnn(inputs)[0].std((0, 1)).min() > 1e-4


UNSUPPORTED_MODELS = {
    "own code .* fails with": lambda: Model(
        lambda module, x: module.head(module.rnn(y := module.into(x))[0] + y),
        create_lstm(1, WIDTH),
        into=nn.Linear(3, WIDTH),
        head=create_head(),
    ),
    '"attend" .* fails with': lambda: Model(
        lambda module, x: module.attend(*[module.rnn(x)[0]] * 3)[0],
        attend=nn.MultiheadAttention(WIDTH, 3, batch_first=True),
    ),
    'starts in "head"': lambda: Model(
        lambda module, x: module.head((y := module.rnn(x)[0]) / y.shape[-1]), head=create_head()
    ),
    '"head" .* fails with': lambda: Model(forward_every_step, head=parametrizations.weight_norm(create_head())),
    "computes weight_hh_l0": lambda: Model(
        forward_last_step, parametrizations.weight_norm(create_lstm(), "weight_hh_l0"), head=create_head()
    ),
    "proj_size": lambda: Model(forward_last_step, create_lstm(proj_size=4), head=nn.Linear(4, 2)),
    "does not call": lambda: Model(lambda module, x: x.sum(1)),
}


@pytest.mark.parametrize("message", UNSUPPORTED_MODELS)
def test_an_unsupported_model_is_refused_by_name_and_rolled_back(message):
    model = UNSUPPORTED_MODELS[message]()
    inputs = generate_waves()
    optimizer = torch.optim.AdamW(model.parameters())
    if message != "does not call":
        with warnings.catch_warnings(action="ignore"):
            train_model(model, [optimizer])
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    with pytest.raises(growable.Refused, match=message):
        growable.resize(model, "rnn", 18, inputs=inputs, optimizer=optimizer)
    with pytest.raises(growable.Refused):
        growable.resize(model, "rnn", 6, inputs=inputs)
    torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0)
    assert model.rnn.hidden_size == WIDTH


def test_a_cull_that_would_silently_change_a_slice_or_a_tied_weight_is_refused():
    sliced = Model(lambda module, inputs: module.head(module.rnn(inputs)[0][..., 4:8]), head=nn.Linear(4, 2))
    with pytest.raises(growable.Refused, match=r'another order .* passed to "head"'):
        growable.cull(sliced, "rnn", 0.3, inputs=generate_waves())
    tied = Model(
        lambda module, inputs: forward_every_step(module, module.table(inputs)),
        create_lstm(1, WIDTH),
        table=nn.Embedding(2, WIDTH),
        head=create_head(),
    )
    tied.head.weight = tied.table.weight
    ids = torch.randint(2, (4, 9))
    with pytest.raises(growable.Refused, match="tied between Embedding and Linear"):
        growable.cull(tied, "rnn", 0.3, inputs=ids)
    before = compute_output(tied, ids)
    growable.add_outputs(tied, "head", 3)
    assert tied.head.weight is tied.table.weight
    assert tied.table.num_embeddings == 5
    torch.testing.assert_close(compute_output(tied, ids)[..., :2], before)


def forward_task(module, inputs, task="a"):
    return module.heads[task](module.rnn(inputs)[0])


def test_an_edit_is_refused_if_the_inputs_do_not_reach_a_possible_consumer():
    model = Model(forward_task, heads=nn.ModuleDict({"a": create_head(), "b": create_head()}))
    inputs = generate_waves()
    outside = Model(lambda module, inputs: module.rnn(inputs)[0], head=create_head())
    enclosing = Model(forward_task, growable.LSTM.from_torch(create_lstm()), heads=copy.deepcopy(model.heads))
    for candidate in (model, outside, enclosing):
        before = copy.deepcopy(candidate.state_dict())
        for edit, amount in ((growable.resize, 6), (growable.cull, 0.3)):
            with pytest.raises(growable.Refused, match=r"head.* is not used on these inputs"):
                edit(candidate, "rnn", amount, inputs=inputs)
        torch.testing.assert_close(candidate.state_dict(), before, rtol=0, atol=0)
    before = compute_output(model, inputs, "b")
    growable.resize(model, "rnn", 20, inputs=inputs, forward=lambda inputs: [model(inputs, task) for task in "ab"])
    assert compute_relative_change(before, compute_output(model, inputs, "b")) < 1e-5


def test_a_head_that_only_a_later_batch_reaches_follows_every_edit():
    model = Model(forward_task, heads=nn.ModuleDict({"a": create_head(), "b": create_head()}))
    inputs = generate_waves()
    batches = [(generate_waves(), task) for task in "aaba"]
    before = compute_output(model, inputs, "b")
    assert growable.resize(model, "rnn", 24, inputs=batches).exact
    assert compute_relative_change(before, compute_output(model, inputs, "b")) < 1e-5
    growable.cull(model, "rnn", 0.2, inputs=batches)
    growable.resize(model, "rnn", 10, inputs=batches)
    assert compute_relative_change(before, compute_output(model, inputs, "b")) < 0.02


def test_an_unused_head_causes_a_warning():
    with pytest.warns(UserWarning, match=r'"other" .* is not used'):
        growable.resize(
            Model(forward_last_step, head=create_head(), other=create_head()), "rnn", 20, inputs=generate_waves()
        )


def test_outcome_carry_converts_the_callers_state():
    def forward_function(module, inputs, state):
        outputs, state = module.rnn(inputs, state)
        return {"scores": module.head(outputs), "state": state}

    model = Model(forward_function, head=create_head())
    inputs = generate_waves()
    state = compute_output(model, inputs, None)["state"]
    expected = compute_output(model, inputs, state)["scores"]
    for width, tolerance in ((30, 1e-5), (WIDTH, 0.05)):
        outcome = growable.resize(model, "rnn", width, inputs=(inputs, state))
        state = outcome.carry(state)
        assert compute_relative_change(expected, compute_output(model, inputs, state)["scores"]) < tolerance
    with pytest.raises(growable.Refused, match="not a state from before"):
        outcome.carry(state)


@pytest.mark.parametrize("name", ["every step", "packed", "stepwise", "all of h_n"])
def test_usefulness_correlates_with_mean_ablation(name):
    (model, *_) = create_trained_model(name, 60)
    inputs = generate_waves(64)
    importance = growable.usefulness(model, "rnn", inputs=inputs)
    before = compute_output(model, inputs)
    assert importance.shape == (2 * (1 + model.rnn.bidirectional), WIDTH)
    assert importance.min() > 0
    first = type(model.rnn)(3, WIDTH, batch_first=True, bidirectional=model.rnn.bidirectional)
    first.load_state_dict(model.rnn.state_dict(), strict=False)
    means = first(inputs)[0].mean((0, 1)).detach()
    ablation_changes = []
    for node in range(WIDTH):
        ablated = copy.deepcopy(model)
        for key, weight in ablated.rnn.state_dict().items():
            if key == "weight_hh_l0" or key.startswith("weight_ih_l1"):
                ablated.rnn.state_dict()[key.replace("weight", "bias")].add_(weight[:, node] * means[node])
                weight[:, node] = 0
        if name == "all of h_n":
            ablated.head.bias.data += ablated.head.weight[:, node] * means[node]
            ablated.head.weight.data[:, node] = 0
        ablation_changes.append(compute_relative_change(before, compute_output(ablated, inputs)) ** 2)
    assert torch.corrcoef(torch.stack([importance[0], torch.tensor(ablation_changes)]).log())[0, 1] > 0.8


def test_shrinking_beats_magnitude_pruning_and_distillation_improves_it():
    (model, *_), batches, inputs = (
        create_trained_model("every step", 150),
        [generate_waves(32) for _ in range(6)],
        generate_waves(64),
    )
    before = compute_output(model, inputs)
    smallest = copy.deepcopy(model)
    errors = []
    smallest.head.weight.data[:, model.head.weight.norm(dim=0).argsort()[:6]] = 0  # and of the top layer only
    for distil in (0, None):
        small = copy.deepcopy(model)
        growable.resize(small, "rnn", 6, inputs=batches, distil=distil)
        errors.append(compute_relative_change(before, compute_output(small, inputs)))
    assert errors[1] < errors[0] < 0.7 * compute_relative_change(before, compute_output(smallest, inputs))


@pytest.mark.parametrize(
    "forward_function", [forward_every_step, lambda model, inputs: model.rnn(inputs)[0]], ids=["head", "no head"]
)
def test_a_growable_lstm_is_distilled_by_default(forward_function):
    parts = {"head": create_head()} if forward_function is forward_every_step else {}
    model = Model(forward_function, create_lstm(kind=growable.LSTM), **parts)
    train_model(model, [torch.optim.Adam(model.parameters(), 0.01)], 30)
    inputs = generate_waves(64)
    changes = {}
    for distil in (0, None):
        shrunk = copy.deepcopy(model)
        changes[distil] = growable.resize(shrunk, "rnn", 4, inputs=inputs, distil=distil).change
        actual = compute_output(shrunk, inputs)
        if not parts:  # a removed node counts as zero
            indices = shrunk.rnn.node_ids(-1) - WIDTH
            actual = torch.zeros(*inputs.shape[:2], WIDTH).index_copy(2, indices, actual)
        assert changes[distil] == pytest.approx(
            compute_relative_change(compute_output(model, inputs), actual), abs=1e-5
        )
    assert changes[None] < changes[0]


@pytest.mark.parametrize(
    ("kind", "edit", "amount", "norm"),
    [
        (growable.LSTM, growable.resize, 8, nn.Identity),
        (growable.LSTM, growable.cull, 0.3, nn.Identity),
        (nn.LSTM, growable.cull, 0.3, nn.Identity),
        (nn.LSTM, growable.resize, 17, nn.LayerNorm),
    ],
)
def test_every_inexact_edit_distils_for_the_given_seconds(kind, edit, amount, norm, monkeypatch):
    clock = itertools.count()  # one second passes for each optimizer step
    monkeypatch.setattr(distillation, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    model = Model(forward_every_step, create_lstm(kind=kind), head=nn.Sequential(norm(WIDTH), create_head()))
    assert not edit(model, "rnn", amount, inputs=generate_waves(), distil=5).exact
    assert next(clock) == 6


@pytest.mark.parametrize(("edit", "name"), [(growable.add_inputs, "rnn"), (growable.add_outputs, "head")])
def test_forward_without_inputs_is_refused(edit, name):
    model = Tagger()
    with pytest.raises(growable.Refused, match="`forward` is only called on `inputs`"):
        edit(model, name, 1, forward=model.forward)


@pytest.mark.parametrize("name", ["packed", "gru without biases", "cells"])
def test_new_inputs_and_outputs_keep_the_function_and_learn(name):
    (model, optimizer, _) = create_trained_model(name)
    inputs = generate_waves()
    before = compute_output(model, inputs)
    wide = torch.cat([inputs, torch.randn(*inputs.shape[:2], 2)], -1)
    growable.add_inputs(model, "rnn", 2, optimizer=optimizer, inputs=inputs)
    growable.add_outputs(model, "head", 1, optimizer=optimizer, inputs=wide)
    after = compute_output(model, wide)
    torch.testing.assert_close(after[:, :2], before)
    assert torch.equal(after.argmax(1), before.argmax(1))
    assert (model.rnn.input_size, model.head.out_features) == (5, 3)
    train_model(model, [optimizer], 2, wide)
    assert next(model.rnn.parameters())[:, 3:].any()


def test_new_outputs_that_another_module_would_have_to_read_are_refused():
    model = MODELS["mlp"]()
    with pytest.raises(growable.Refused, match=r'"head\.5"'):
        growable.add_outputs(model, "head.3", 1, inputs=generate_waves())
    assert model.head[3].out_features == WIDTH


def create_two_optimizers(parameters):
    matrices, rest = ([p for p in parameters if (p.dim() == 2) == is_matrix] for is_matrix in (True, False))
    return [getattr(torch.optim, "Muon", torch.optim.Adam)(matrices), torch.optim.AdamW(rest)]


OPTIMIZERS = {
    "two": create_two_optimizers,
    "twice over": lambda parameters: [torch.optim.Adam(parameters), torch.optim.Adam(parameters, amsgrad=True)],
    "fused SGD": lambda parameters: [torch.optim.SGD(parameters, 0.1, 0.9, fused=True)],
    "fused Adam": lambda parameters: [torch.optim.Adam(parameters, fused=True)],
    "Adagrad": lambda parameters: [torch.optim.Adagrad(parameters)],
    "Adafactor": lambda parameters: [torch.optim.Adafactor(parameters)],
    "ASGD": lambda parameters: [torch.optim.ASGD(parameters, 0.1)],
}


@pytest.mark.parametrize("kind", [nn.LSTM, growable.LSTM])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_follows_even_if_it_is_not_passed(name, kind):
    model = Model(forward_every_step, create_lstm(kind=kind), head=create_head())
    inputs = generate_waves()
    optimizers = OPTIMIZERS[name](list(model.parameters()))
    train_model(model, optimizers, 2)
    edits = [
        lambda: growable.resize(model, "rnn", 17, inputs=inputs),
        lambda: growable.resize(model, "rnn", 15, inputs=inputs, distil=0),
    ]
    if kind is growable.LSTM:
        edits += [lambda: model.rnn.insert(1, 4), lambda: model.rnn.remove(0)]
    for edit in edits:
        edit()
        assert_all_parameters_train(model, optimizers)


@pytest.mark.parametrize("kind", [nn.LSTM, growable.LSTM])
def test_lbfgs_keeps_working_after_a_resize(kind):
    model = Model(forward_every_step, create_lstm(kind=kind), head=create_head())
    inputs = generate_waves()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    first = optimizer.step(lambda: train_model(model, [], inputs=inputs))
    growable.resize(model, "rnn", 17, inputs=inputs)
    optimizer.step(lambda: train_model(model, [], inputs=inputs))
    assert train_model(model, [], inputs=inputs) < first


def test_moments_follow_their_nodes():
    model, optimizer, _ = create_trained_model("every step")
    before = optimizer.state[model.rnn.weight_ih_l0]["exp_avg"].view(4, WIDTH, -1).clone()
    outcome = growable.resize(model, "rnn", 20, inputs=generate_waves())
    source_indices = outcome.carry(torch.arange(float(WIDTH)).expand(2, 1, -1))[0, 0].long()
    assert torch.equal(optimizer.state[model.rnn.weight_ih_l0]["exp_avg"].view(4, 20, -1), before[:, source_indices])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = create_lstm()
        self.head = create_head()

    def forward(self, inputs):
        return F.log_softmax(self.head(self.rnn(inputs)[0]), -1)


@pytest.mark.parametrize("kind", [nn.LSTM, growable.LSTM])
def test_running_the_model_neither_reseeds_nor_advances_the_random_generators(kind):
    def add_noise(model, inputs):
        return forward_every_step(model, inputs + 0.01 * random.random() * torch.randn_like(inputs))

    model = Model(add_noise, create_lstm(kind=kind), head=create_head())
    inputs = generate_waves()
    torch_state = torch.manual_seed(1).get_state()
    python_state = random.getstate()
    growable.usefulness(model, "rnn", inputs=inputs)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state

    torch.randint(2**31, ())  # an edit draws its own seed, and nothing else
    expected_state = torch.get_rng_state()
    torch.set_rng_state(torch_state)
    growable.resize(model, "rnn", 11, inputs=inputs, distil=0)
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_the_model_stays_plain_torch():
    warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")  # torch.export, of any nn.LSTM
    warnings.filterwarnings("ignore", "(?s).*quantiz.* deprecated")  # users' models are still quantized this way
    model = Tagger().eval().requires_grad_(False)
    inputs = generate_waves()
    buffer = io.BytesIO()
    growable.usefulness(model, "rnn", inputs=inputs)
    with torch.inference_mode():
        growable.resize(model, "rnn", 8, inputs=(batch for batch in [inputs.clone()]))
    assert not any(p.requires_grad or p.is_inference() for p in model.parameters())
    assert not model.training
    torch.save(model, buffer)
    assert b"growable" not in buffer.getvalue()
    torch.testing.assert_close(torch.export.export(model, (inputs,)).module()(inputs), model(inputs))
    assert (
        compute_relative_change(
            model(inputs), torch.ao.quantization.quantize_dynamic(model, {nn.LSTM, nn.Linear})(inputs)
        )
        < 0.01
    )
    nn.LSTM(3, 8, 2).load_state_dict(model.rnn.state_dict())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_resize_supports_other_dtypes_and_a_single_node(dtype):
    model = Model(forward_last_step, nn.GRU(3, 1, batch_first=True), head=nn.Linear(1, 2)).to(dtype)
    inputs = generate_waves().to(dtype)
    assert growable.resize(model, "rnn", 9, inputs=inputs).exact
    assert growable.resize(model, "rnn", 1, inputs=inputs).change < 0.05
    assert compute_output(model, inputs).dtype == dtype


def test_resize_supports_an_exported_submodule_a_vocabulary_and_a_compiled_model():
    warnings.simplefilter("ignore")
    exported = torch.export.export(
        nn.Linear(3, 3), (generate_waves(),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    ).module()
    model = Model(
        lambda module, inputs: forward_every_step(module, module.first(inputs)),
        head=create_head(),
        first=exported,
    )
    model.words = {str(i): i for i in range(1000)}
    inputs = generate_waves()
    model.compile(backend="eager")
    before = model(inputs)
    assert growable.resize(model, "rnn", 20, inputs=inputs).exact
    torch.testing.assert_close(model(inputs), before)


def test_resize_supports_a_bare_module_and_a_model_without_forward():
    rnn = create_lstm()
    inputs = generate_waves()
    before = compute_output(rnn, inputs)[0]
    growable.resize(rnn, "", 20, inputs=inputs)
    torch.testing.assert_close(compute_output(rnn, inputs)[0][..., :WIDTH], before)
    parts = nn.ModuleDict({"rnn": create_lstm(), "head": create_head()})
    assert growable.resize(
        parts, "rnn", 20, inputs=inputs, forward=lambda inputs: forward_every_step(parts, inputs)
    ).exact


@pytest.mark.parametrize(
    ("arguments", "inputs", "message"),
    [
        (("rn", 8), generate_waves(), 'no module "rn".*Did you mean "rnn"'),
        (("head", 8), generate_waves(), '"head" is a Linear'),
        (("rnn", 0), generate_waves(), "whole number from 1"),
        (("rnn", 8.5), generate_waves(), "whole number from 1"),
        (("rnn", 65536), generate_waves(), "of memory"),
        (("rnn", 8), None, "needs `inputs`"),
        (("rnn", 8), generate_waves()[..., :2], '"rnn" .* fails with'),
    ],
)
def test_invalid_arguments_are_refused_with_their_cause(arguments, inputs, message):
    with pytest.raises(growable.Refused, match=message):
        growable.resize(Tagger(), *arguments, inputs=inputs)


def test_training_resumes_exactly_from_state_dicts_after_a_resize():
    (model, optimizer, _) = create_trained_model("own hidden_size")
    (resumed_model, resumed_optimizer, _) = create_trained_model("own hidden_size", 1)
    inputs = generate_waves()
    growable.resize(model, "rnn", 20, inputs=inputs)
    with pytest.raises(growable.Refused, match="model has no other"):
        growable.load_state_dict(resumed_model, {**model.state_dict(), "other": inputs})
    growable.load_state_dict(resumed_model, model.state_dict())
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert train_model(resumed_model, [resumed_optimizer], 3, inputs) == train_model(model, [optimizer], 3, inputs)


def test_an_edit_under_distributed_data_parallel_is_refused_until_the_wrapper_is_gone(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = Tagger()
        lstm = growable.LSTM(3, 4)
        wrappers = [nn.parallel.DistributedDataParallel(candidate) for candidate in (model, lstm)]
        for edit in (lambda: growable.cull(model, "rnn", 0.2, inputs=generate_waves()), lambda: lstm.resize(0, 8)):
            with pytest.raises(growable.Refused, match="DistributedDataParallel"):
                edit()
        wrappers.clear()
        growable.resize(model, "rnn", 20, inputs=generate_waves())
        assert_all_parameters_train(nn.parallel.DistributedDataParallel(model), [torch.optim.Adam(model.parameters())])
    finally:
        torch.distributed.destroy_process_group()
