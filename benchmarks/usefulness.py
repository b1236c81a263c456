"""Usefulness against really removing each node, what removing nodes costs, and whether culling helps."""

import numpy as np
import torch

from benchmarks.common import (
    InProcessRun,
    declare_layers,
    print_table,
    read_text,
    run_parts,
    split_text,
    write_scratch_file,
)
from growable.model.architecture import get_bias_key
from growable.model.forward import FunctionalModel
from growable.report.nodes import compute_validation_usefulness
from growable.runtime.messages import CullRequest
from growable.surgery.importance import ActivationCache
from growable.training.evaluation import compute_mean_loss
from growable.training.transitions import prepare_cull


def compute_ablation_losses(run, layer, nodes, examples):
    """The rise in loss when each node is held at its mean, by brute force."""
    state = run.state
    model = state.network.to_functional_model()
    means = (
        ActivationCache(state.network, lambda: state.create_calibration_batches(state.network))
        .get_activations(layer)
        .mean(0)
    )
    blocks = state.create_quick_batches(examples, 32_768)

    def compute_loss(weights):
        dtype = state.build_model().weights[get_bias_key(layer)].dtype
        return compute_mean_loss(
            state.task, FunctionalModel(model.architecture, {k: w.to(dtype) for k, w in weights.items()}, {}), blocks
        )

    full_loss, loss_increases = compute_loss(model.weights), []
    for node in nodes:
        weights = {key: weight.clone() for key, weight in model.weights.items()}
        for key, spec in model.architecture.parameter_specs.items():
            if spec.producer == layer:
                weights[get_bias_key(spec.consumer.name)] += weights[key][:, node] * means[node]
                weights[key][:, node] = 0
        loss_increases.append(compute_loss(weights) - full_loss)
    return np.array(loss_increases)


def compute_rank_correlation(a, b):
    return float(np.corrcoef(np.argsort(np.argsort(a)), np.argsort(np.argsort(b)))[0, 1])


def measure_correlation(args):
    rows = []
    for name, widths in (("war_and_peace", [256]), ("tinyshakespeare", [256]), ("python", [128, 128])):
        run = InProcessRun(data=split_text(args, name), layers=declare_layers(*widths)).train(steps=1200)
        state, results = run.state, [[], [], [], []]
        corrected = compute_validation_usefulness(state, 32_768)
        for layer, fields in state.network.nodes.items():
            nodes = torch.arange(0, len(fields["id"]), 2)
            ablation_losses = [
                compute_ablation_losses(run, layer, nodes, examples)
                for examples in (state.task.excerpt, state.task.validation)
            ]
            for values, more in zip(results, [fields["usefulness"][nodes], corrected[layer][nodes], *ablation_losses]):
                values += more.tolist()
        counter, corrected, training, validation = results
        pairs = (counter, training), (counter, validation), (corrected, validation), (training, validation)
        scale = float(np.median(counter) / np.median(validation))
        rows.append([name, widths, *(compute_rank_correlation(*pair) for pair in pairs), scale])
    columns = ["counter~training", "counter~validation", "on_validation~validation", "training~validation"]
    print_table(["text", "widths", *columns, "median counter / truth"], rows)


def measure_removal(args):
    rows = []
    for name in ("war_and_peace", "python"):
        run = InProcessRun(data=split_text(args, name), layers=declare_layers(512)).train(steps=600)
        culled = prepare_cull(run.state, 0, CullRequest(0.1), by_rule=False).state.compute_validation_loss()
        rows.append([name, run.loss, culled - run.loss, run.fork(layers=declare_layers(384)).loss - run.loss])
    print_table(["text", "loss of 1×512", "replacing 10%", "removing 25%"], rows)


def measure_culling(args):
    """The rule `{every: 500 steps, fraction: 0.02}` against no rule, at equal steps."""
    war_and_peace, shakespeare, code = (
        split_text(args, name) for name in ("war_and_peace", "tinyshakespeare", "python")
    )
    names = read_text(args, "names")
    names_data = {
        "train": write_scratch_file("names.train", names[:-20_000]),
        "validation": write_scratch_file("names.rest", names[-20_000:]),
    }
    rows = []
    for title, texts in (
        ("one text", [war_and_peace] * 4),
        ("changing text", [shakespeare, code, names_data, war_and_peace]),
    ):
        for seed in range(args.seeds):
            losses = []
            for fraction in (0, 0.02):
                run = InProcessRun(
                    data=texts[0], layers=declare_layers(128), training={"seed": seed, "batch": 64, "window": 32}
                )
                for data in texts:
                    run = run.fork(data=data)
                    for _ in range(2):
                        if fraction and run.state.network.step:
                            run.state = prepare_cull(run.state, seed, CullRequest(fraction), by_rule=True).state
                        run.train(steps=500)
                losses.append(run.loss)
            rows.append([title, seed, *losses, losses[1] - losses[0]])
    print_table(["run", "seed", "without", "with", "difference"], rows)


if __name__ == "__main__":
    run_parts(__doc__, measure_correlation, measure_removal, measure_culling, seeds=2)
