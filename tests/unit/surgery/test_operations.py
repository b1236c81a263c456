import itertools
import random
from dataclasses import replace

import pytest
import torch

from growable.errors import Refused
from growable.model.architecture import Layer
from growable.model.forward import RecurrentState
from growable.surgery import operations
from growable.surgery.edits import compute_edited_architecture, diff_architectures, find_renames
from growable.surgery.importance import CalibrationBatch, ImportanceEstimator
from growable.surgery.operations import (
    compute_pruning_schedule,
    compute_weight_change,
    execute_edits,
    rename_layers,
    replace_nodes,
    reshape_state,
)
from growable.surgery.reconstruction import reconstruct_linear
from growable.surgery.remap import NEW_NODE, remap_role, sample_copy_shares
from growable.tasks.text.head import CharacterHead
from tests.support.forward import compute_model_logits
from tests.support.reference import (
    create_empty_architecture,
    create_random_ids,
    create_random_layer,
    create_random_network,
    create_test_network,
)


def create_calibration_batches(network):
    ids = create_random_ids(42, 48, seed=5)
    return [
        CalibrationBatch(
            CharacterHead.encode_inputs(network.to_functional_model(), ids[..., None]),
            torch.ones(ids.shape, dtype=torch.bool),
        )
    ]


def reshape_to_layers(network, layers):
    return reshape_state(network, network.architecture.replace_layers(layers), create_calibration_batches)[0]


def compute_predictions(network, role="average"):
    return compute_model_logits(network.to_functional_model(role), create_random_ids(), network.recurrent_state)[0]


def get_node_ids(network):
    return torch.cat([nodes["id"] for nodes in network.nodes.values()]).tolist()


def assert_consistent(network):
    for role, tensors in network.tensor_groups.items():
        assert role in ("momentum", "variance") or tensors.keys() == network.architecture.parameter_specs.keys()
        for key, tensor in tensors.items():
            assert tensor.shape == network.architecture.parameter_specs[key].shape
            assert tensor.isfinite().all()
    assert all((indices.diff() > 0).all() for indices in network.sparse_indices.values())
    assert len(set(get_node_ids(network))) == network.architecture.node_count
    assert compute_predictions(network).isfinite().all()


def apply_random_exact_edit(rng, layers, name):
    layer_index = rng.randrange(len(layers))
    layer = layers[layer_index]
    kind = rng.choice(["widen", "widen", "insert", "denser", "dense"])
    if kind == "insert":
        layers.insert(rng.randint(0, len(layers)), create_random_layer(rng, name))
    elif kind == "widen":
        layers[layer_index] = replace(layer, width=layer.width + rng.choice([1, 7, 32, 2 * layer.width % 150 + 3]))
    else:
        layers[layer_index] = replace(
            layer, **({"fan_in": layer.fan_in + 9} if kind == "denser" else {"wiring": "dense"})
        )
    return layers


@pytest.mark.parametrize("seed", range(40))
def test_widening_inserting_and_denser_wiring_keep_every_logit(seed):
    rng = random.Random(seed)
    network = create_random_network(seed)
    network.recurrent_state = compute_model_logits(
        network.to_functional_model(), create_random_ids(11, seed=1), RecurrentState()
    )[1]
    expected = {role: compute_predictions(network, role) for role in ("weights", "average")}
    ids = get_node_ids(network)
    for i in range(4):
        network = reshape_to_layers(
            network, apply_random_exact_edit(rng, network.architecture.get_unresolved_layers(), f"new{i}")
        )
        assert_consistent(network)
        for role, scores in expected.items():
            assert (compute_predictions(network, role) - scores).abs().max() < 1e-5
    assert set(ids) <= set(get_node_ids(network))


@pytest.mark.parametrize("seed", range(25))
def test_any_edits_give_a_consistent_state_and_do_not_mutate_the_original(seed):
    rng = random.Random(seed)
    network = create_random_network(seed)
    network.recurrent_state = compute_model_logits(
        network.to_functional_model(), create_random_ids(11), RecurrentState()
    )[1]
    used = set(get_node_ids(network))
    for i in range(5):
        layers = network.architecture.get_unresolved_layers()
        kept = network.copy()
        for _ in range(2):
            layer_index = rng.randrange(len(layers))
            if rng.random() < 0.3 and len(layers) > 1:
                del layers[layer_index]
            elif rng.random() < 0.3:
                rng.shuffle(layers)
            else:
                layers[layer_index] = create_random_layer(
                    rng, rng.choice([layers[layer_index].name, f"new{i}{len(layers)}{layer_index}{_}"])
                )
        edited = replace_nodes(reshape_to_layers(network, layers), create_calibration_batches, fraction=0.2)[0]
        assert all(
            torch.equal(tensor, kept.get_flat_tensors()[path]) for path, tensor in network.get_flat_tensors().items()
        )
        assert not (set(get_node_ids(edited)) - set(get_node_ids(network))) & used
        network = edited
        assert_consistent(network)
        used |= set(get_node_ids(network))


def test_copies_inherit_moments_and_get_different_outgoing_weights():
    before = create_test_network([Layer("a", 4)])
    after = reshape_to_layers(before, [Layer("a", 8)])
    source_ids = after.nodes["a"]["parent"][4:]
    assert sorted(source_ids.tolist()) == [0, 1, 2, 3]
    assert torch.equal(
        after.tensor_groups["momentum"]["a/bias"].view(4, 8)[:, 4:],
        before.tensor_groups["momentum"]["a/bias"].view(4, 4)[:, source_ids],
    )
    outgoing = after.weights["readout/from/a"]
    assert outgoing.all()
    assert not torch.allclose(outgoing[:, 4:], outgoing[:, source_ids])


@pytest.mark.parametrize("wiring", ["dense", "local"])
def test_shrinking_keeps_one_of_each_pair_of_duplicates(wiring):
    small = create_test_network([Layer("a", 32, wiring=wiring, fan_in=20), Layer("b", 16)])
    wide = reshape_to_layers(small, [Layer("a", 64, wiring=wiring, fan_in=20), Layer("b", 16)])
    wide.nodes["a"]["usefulness"] = torch.linspace(1, 3, 32).repeat(2)  # the least useful half would be 16 whole pairs
    back = reshape_to_layers(wide, small.architecture.get_unresolved_layers())
    nodes = back.nodes["a"]
    assert sorted(torch.where(nodes["parent"] < 0, nodes["id"], nodes["parent"]).tolist()) == list(range(32))
    assert (compute_predictions(back) - compute_predictions(small)).abs().mean() < 0.1 * compute_predictions(small).std(
        0
    ).mean()


@pytest.mark.parametrize(
    "layers",
    [
        [Layer("a", 40), Layer("b", 64)],
        [Layer("b", 64)],
        [Layer("a", 64)],
        [Layer("a", 64), Layer("b", 64, wiring="local", fan_in=24)],
        [Layer("a", 64, every=2), Layer("b", 64)],
        [Layer("a", 64, "tanh"), Layer("b", 64)],
    ],
)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_reconstruction_lowers_the_error_of_pruning(layers, cell, monkeypatch):
    network = create_test_network([Layer("a", 64, cell), Layer("b", 64, cell)])
    layers = [replace(layer, cell=cell) if layer.cell == "lstm" else layer for layer in layers]
    reconstructed = reshape_to_layers(network, layers)
    monkeypatch.setattr(operations, "reconstruct_weights", lambda *_: None)
    errors = [
        (compute_predictions(candidate) - compute_predictions(network)).square().mean()
        for candidate in (reconstructed, reshape_to_layers(network, layers))
    ]
    assert errors[0] < 0.8 * errors[1]


def test_culling_gives_new_ids_and_reinitializes_weights_and_moments():
    network = create_test_network([Layer("a", 10)])
    network.step = 1000
    after = replace_nodes(network, create_calibration_batches, ids=[3])[0]
    assert after.nodes["a"]["id"].tolist() == [0, 1, 2, 10, 4, 5, 6, 7, 8, 9]
    assert after.nodes["a"]["born"][3] == 1000
    assert not torch.allclose(after.weights["a/from/input"][3], network.weights["a/from/input"][3])
    assert not after.tensor_groups["momentum"]["a/from/input"][3].any()
    assert after.tensor_groups["variance"]["a/from/input"][3].all()
    assert 10 in get_node_ids(
        replace_nodes(after, create_calibration_batches, fraction=0.5)[0]
    )  # young, though it scores lowest
    with pytest.raises(Refused, match="no node 3"):
        replace_nodes(after, create_calibration_batches, ids=[3])


def test_a_renamed_layer_is_not_a_removal_and_an_insertion():
    network = create_test_network([Layer("a", 8), Layer("b", 9, every=2), Layer("c", 8)])
    layers = [Layer("a", 8), Layer("new", 5), Layer("x", 9, every=2), Layer("y", 12)]
    assert find_renames(network.architecture, layers)["b"] == "x"
    assert find_renames(network.architecture, [Layer("a", 8), Layer("b", 9, every=2), Layer("y", 12)]) == {"c": "y"}
    renamed = rename_layers(network, {"b": "from", "c": "bias"})
    assert torch.equal(compute_predictions(renamed), compute_predictions(network))
    assert set(compute_weight_change(network, renamed).items()) == {
        (name, 0) for name in ("a", "from", "bias", "readout")
    }


@pytest.mark.parametrize("widths", list(itertools.product([8, 12], [8, 12], [8, 12, 16], [8, 12, 16])))
def test_renames_preserve_layer_order_for_any_widths(widths):
    old = create_test_network([Layer("a", widths[0]), Layer("b", widths[1])]).architecture
    assert find_renames(old, [Layer("x", widths[2]), Layer("y", widths[3])]) == {"a": "x", "b": "y"}


@pytest.mark.parametrize("seed", range(60))
def test_edits_reach_the_design_and_exact_ones_keep_every_logit(seed):
    rng = random.Random(seed)
    network = create_random_network(seed)
    old = network.architecture
    layers = network.architecture.get_unresolved_layers()
    for i in range(rng.randint(1, 3)):
        layer_index = rng.randrange(len(layers))
        other = create_random_layer(rng, f"new{i}")
        setting = rng.choice(["name", "name", "width", "cell", "every", "super", "wiring", "fan_in"])
        layers[layer_index] = replace(layers[layer_index], **{setting: getattr(other, setting)})
        rng.choice(
            [
                list,
                list,
                rng.shuffle,
                lambda d, i=i: apply_random_exact_edit(rng, d, f"more{i}"),
                lambda d: d[1:] and d.pop(),
            ]
        )(layers)
    renames = find_renames(old, layers)
    target = old.rename_layers(renames).replace_layers(layers)
    edits = diff_architectures(old, target, renames)
    edited = execute_edits(network, edits, create_calibration_batches)[0]
    assert edited.architecture == compute_edited_architecture(old, edits)
    assert [
        (str(edited_layer), edited_layer.reads) for edited_layer in edited.architecture.layers_by_name.values()
    ] == [(str(edited_layer), edited_layer.reads) for edited_layer in target.layers_by_name.values()]
    if all(edit.exact for edit in edits):
        assert (compute_predictions(edited) - compute_predictions(network)).abs().max() < 1e-5


def test_adding_inputs_outputs_and_embedding_rows_preserves_the_predictions():
    network = create_test_network([Layer("a", 40, wiring="local", fan_in=7), Layer("hub", 2, every=2, super=True)])
    grown = reshape_state(
        network, network.architecture.replace_task_axes(create_empty_architecture(11, 10)), create_calibration_batches
    )[0]
    assert_consistent(grown)
    assert torch.allclose(compute_predictions(grown)[..., :7], compute_predictions(network), atol=1e-6)
    assert grown.weights["readout/embedding"].all()  # so that the new inputs can be learned from


def test_remapping_splits_weights_among_copies_and_initializes_moments_by_role():
    values = torch.tensor([[1.0, 2.0, 6.0]])
    indices = torch.tensor([2, 0, NEW_NODE, 2])
    shares = sample_copy_shares(indices[None], torch.Generator().manual_seed(0))[0]
    weights = remap_role(values, indices, 1, "weights", 7.0, shares)[0]
    assert [weights[0] + weights[3], weights[1], weights[2]] == pytest.approx([6, 1, 7])
    assert remap_role(values, indices, 1, "exp_avg", 7.0, shares).tolist() == [[6, 1, 0, 6]]
    assert remap_role(values, indices, 1, "exp_avg_sq", 7.0, shares).tolist() == [[6, 1, 3, 6]]


def test_reconstruction_recovers_a_removed_feature_that_the_others_determine():
    generator = torch.Generator().manual_seed(0)
    kept = torch.randn(2000, 3, generator=generator)
    old_inputs = torch.cat([kept[:, :1] - 2 * kept[:, 2:] + 5, kept], 1)
    weight = torch.randn(2, 4, generator=generator)
    fitted = reconstruct_linear(weight, torch.tensor([3, NEW_NODE, 1, 2]), old_inputs, None, intercept=True)
    new_inputs = torch.stack([kept[:, 2], torch.full((2000,), 99.0), kept[:, 0], kept[:, 1]], 1)
    torch.testing.assert_close(fitted.predict_outputs(new_inputs), old_inputs @ weight.T, atol=0.05, rtol=0)


def test_importance_is_the_relative_squared_change_of_the_unmasked_outputs():
    gates = torch.ones(2, requires_grad=True)
    outputs = torch.tensor([3.0, 4.0, -1e9]) * gates[[0, 1, 1]]
    estimator = ImportanceEstimator()
    for _ in range(3):
        estimator.add_projection([outputs], [gates], lambda gradients: {"layer": gradients[0][None]})
    assert estimator.get_importance()["layer"].tolist() == pytest.approx([9 / 25, 16 / 25])


def test_pruning_stages_keep_four_fifths_until_their_count_is_capped():
    assert compute_pruning_schedule(1000, 500) == [841, 707, 595, 500]
    assert compute_pruning_schedule(512, 32) == [323, 203, 128, 81, 51, 32]
