"""Where each kind of layer pays: designs of about equal cost, trained for equal time."""

import random

import numpy as np

from benchmarks.common import InProcessRun, declare_layers, print_table, run_parts, split_text, write_scratch_file
from growable.tasks.text.model import create_window_blocks
from growable.training.evaluation import compute_sequence_losses


def compare_architectures(architectures, seconds, **policy):
    rows = []
    for name, layers in architectures.items():
        run = InProcessRun(layers=layers, **policy)
        losses = [run.train(seconds / 2, with_evaluation=True).loss for _ in range(2)]
        rows.append([name, run.state.parameters, run.state.step, *losses])
    print_table(["design", "parameters", "steps", f"{seconds / 2:g} s", f"{seconds:g} s"], rows)


def measure_source_code(args):
    def declare_middle_layer(**layer):
        return {"lower": {"width": 128}, "middle": layer, "upper": {"width": 128}}

    architectures = {
        "slow": declare_middle_layer(width=256, every=8),
        "dense": declare_middle_layer(width=64),
        "one layer": declare_layers(256),
    }
    compare_architectures(
        architectures, args.seconds, data=split_text(args, "python"), phrases="auto", training={"window": 128}
    )


def measure_wide(args):
    """Each has about 1.5 million parameters."""
    local = {"width": 1024, "wiring": "local", "fan_in": 96}
    architectures = {
        "dense": declare_layers(560),
        "local": declare_layers(2048, wiring="local", fan_in=96),
        "exponential": declare_layers(2048, wiring="exponential", fan_in=96),
        "two local": {"lower": local, "upper": local},
        "two local and super": {"lower": local, "hub": {"width": 16, "super": True}, "upper": local},
    }
    compare_architectures(architectures, args.seconds, data=split_text(args, "war_and_peace"), phrases="auto")


def measure_seasons(args):
    """Hourly tables, 24 steps ahead. A tick is a day, and the window is 64 of them."""
    data, rows = args.data.resolve(), []
    tables = {"ETTh1": ("ETTh1.csv", "OT"), "Beijing": ("beijing_pm25.csv", "TEMP")}
    architectures = {"dense": declare_layers(64, 32), "slow": declare_layers(64) | {"slow": {"width": 32, "every": 7}}}
    for name, (file, column) in tables.items():
        table = {"train": str(data / file), "mode": "series", "predict": [column], "horizon": 24}
        for kind, layers in architectures.items():
            runs = [
                InProcessRun(data=table, phrases=None, layers=layers, training={"window": 64, "seed": x})
                for x in range(args.seeds)
            ]
            rows.append(
                [name, kind, np.round([run.train(args.seconds, with_evaluation=True).loss for run in runs], 3).tolist()]
            )
    print_table(["table", "upper layer", "validation loss, by seed"], rows)


def generate_recall_text(episodes, rng):
    """A capital, hundreds of dots, a question mark, and the same capital."""
    keys = rng.choices("ABCDEFGH", k=episodes)
    return "".join(f"{key}{'.' * rng.randint(200, 300)}?{key}\n" for key in keys)


def compute_answer_loss(run, held_out_text):
    """Nats on the answers alone; knowing nothing costs ln 8 = 2.08."""
    ids = run.state.task.encode_text(held_out_text)
    block = next(create_window_blocks(ids, 4096))
    answers = block._replace(loss_mask=block.ids[:-1] == run.state.task.encode_text("?"))
    nats, counts = compute_sequence_losses(
        run.state.task, run.state.build_model(), [run.state.task.create_batch(answers)]
    )
    return float(nats.sum() / counts.sum())


def measure_recall(args):
    held_out_text = generate_recall_text(256, random.Random(1))[: 15 * 4096]
    data = {
        "train": write_scratch_file("recall", generate_recall_text(60_000, random.Random(0))),
        "validation": write_scratch_file("held", held_out_text),
    }
    small = declare_layers(16, 16)
    architectures = {
        "dense": {"l0": small["l0"], "new": {"width": 32}, "l1": small["l1"]},
        "slow": {"l0": small["l0"], "new": {"width": 32, "every": 32}, "l1": small["l1"]},
    }
    results = {kind: [] for kind in architectures}
    for seed in range(args.seeds):
        base = InProcessRun(data=data, layers=small, training={"seed": seed, "window": 512, "batch": 16}).train(
            steps=30
        )
        for kind, layers in architectures.items():
            results[kind].append(compute_answer_loss(base.fork(layers=layers).train(args.seconds / 8), held_out_text))
    print_table(
        ["inserted", "answer loss, by seed"], [[kind, np.round(losses, 2).tolist()] for kind, losses in results.items()]
    )


if __name__ == "__main__":
    run_parts(__doc__, measure_recall, measure_seasons, measure_source_code, measure_wide, seeds=3, seconds=120.0)
