"""Loss against time: a run that designs itself, fixed networks, and the plain baseline.

Every contender is a real process with the machine to itself. Nothing is kept from one run of this to the next.
"""

import argparse
import math
import random
import shutil
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.common import (
    create_home,
    declare_layers,
    print_table,
    read_text,
    run_baseline,
    run_command,
    run_parts,
    split_text,
    write_scratch_file,
)
from benchmarks.speed import HAS_BF16

DURATIONS = (5, 8, 15, 30, 60, 240, 600, 960)
MAX_MULTI_SEED_SECONDS = 60  # seconds up to which there are several seeds
# Fixed networks, and the seconds after which larger ones have passed them.
FIXED_WIDTH_SECONDS = {128: 15, 192: 60, 288: 240, 448: 960}
# The baseline's width, rate and dropout: the best of a wider search, and a rate beyond that search's edge.
GRIDS = {
    "war_and_peace": [(384, 2.8e-2, 0), (384, 4.8e-2, 0)],
    "tinyshakespeare": [(384, 1.2e-2, 0.3), (384, 2.2e-2, 0.3)],
    "python": [(384, 2.8e-2, 0), (384, 4.8e-2, 0)],
}


def measure_curve(files, layers, durations, seed=0, **more):
    """A trainer that is stopped at each mark to be scored. It sees nothing of the text that it is scored on."""
    home, points = (
        create_home("run", data={"train": files["train"]}, layers=layers, training={"seed": seed}, **more),
        {},
    )
    for before, duration in zip((0, *durations), durations):
        status = run_command(home, "run", "--for", duration - before)
        points[duration] = run_command(home, "score", files["validation"])["nats_per_char"]
        print(
            f"  {duration} s, seed {seed}: {points[duration]:.4f}, {status['design']}, {status['passes']:.1f} passes",
            flush=True,
        )
    shutil.rmtree(home)
    return points


def measure_curves(args, files, layers, durations, **more):
    """Each mark's losses, one for each seed."""
    durations, results = [duration for duration in durations if duration <= args.longest], {}
    for seed in range(args.seeds):
        for duration, loss in measure_curve(
            files, layers, [m for m in durations if m <= MAX_MULTI_SEED_SECONDS or not seed], seed, **more
        ).items():
            results.setdefault(duration, []).append(loss)
    return results


def format_losses(losses):
    spread = f" ± {(max(losses) - min(losses)) / 2:.3f}" if len(losses) > 1 else ""
    return f"{statistics.mean(losses):.3f}{spread}"


def format_speedup(target_loss, results):
    """120 s over the time to `goal`, interpolated on a logarithmic axis: the mean curve's, and each seed's."""

    def format_ratio(losses):
        times = np.log(list(results)[: len(losses)])
        seconds = np.exp(np.interp(-target_loss, -np.minimum.accumulate(losses), times, right=math.inf))
        if seconds == math.inf:
            return f"under {120 / math.exp(times[-1]):.1f}"
        return f"{'over ' * bool(losses[0] < target_loss)}{120 / seconds:.1f}"

    seeds = [[x[seed] for x in results.values() if len(x) > seed] for seed in range(max(map(len, results.values())))]
    return f"{format_ratio([statistics.mean(x) for x in results.values()])} ({', '.join(map(format_ratio, seeds))})"


def find_best_baseline_loss(args, name, files):
    results = {}
    for width, rate, dropout in GRIDS[name]:
        options = ["--seconds", 120, "--width", width, "--lr", rate, "--dropout", dropout, *["--autocast"] * HAS_BF16]
        results[width, rate, dropout] = run_baseline(args, files, *options)["nats_per_char"]
    print_table([f"{name}: the baseline's width, rate and dropout", "loss after 120 s"], results.items())
    return min(results.values())


def print_curves(title, results, target_loss):
    durations = sorted({duration for each in results.values() for duration in each})
    rows = [
        [name, *(format_losses(x[m]) if m in x else "" for m in durations), format_speedup(target_loss, x)]
        for name, x in results.items()
    ]
    print_table([title, *(f"{duration} s" for duration in durations), "times sooner"], rows)


def measure_comparison(args):
    """On one text at every budget, with the steps from the baseline to `auto` beside it."""
    files = split_text(args, args.text)
    results = {"auto": measure_curves(args, files, "auto", DURATIONS)}
    for width, seconds in FIXED_WIDTH_SECONDS.items():
        durations = [m for m in DURATIONS if m <= seconds and (width == 128 or m in (5, 15, 60, 240, 960))]
        seeds = argparse.Namespace(**{**vars(args), "seeds": args.seeds if seconds <= MAX_MULTI_SEED_SECONDS else 1})
        results[f"1×{width}"] = measure_curves(seeds, files, declare_layers(width), durations)
    losses_without_phrases = measure_curve(
        files, "auto", [m for m in (5, 15, 30, 60) if m <= args.longest], phrases=False
    )
    results["auto, no phrases"] = {duration: [loss] for duration, loss in losses_without_phrases.items()}
    losses_without_phrases = measure_curve(
        files, declare_layers(192), [m for m in (15, 30, 60) if m <= args.longest], phrases=False
    )
    results["1×192, no phrases"] = {duration: [loss] for duration, loss in losses_without_phrases.items()}
    print_curves(args.text, results, target_loss := find_best_baseline_loss(args, args.text, files))
    plot_curves(results, target_loss, args.text, args.picture)


def measure_other_texts(args):
    """The time to the baseline's loss on the other texts."""
    for name in sorted(GRIDS.keys() - {args.text}):
        files = split_text(args, name)
        print_curves(
            name,
            {"auto": measure_curves(args, files, "auto", (5, 8, 15, 30, 45, 60))},
            find_best_baseline_loss(args, name, files),
        )


def plot_curves(results, target_loss, title, path):
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    for name, points in results.items():
        style = {"color": "black", "linewidth": 2.5, "marker": "o", "zorder": 3} if name == "auto" else {"marker": "."}
        axes.plot(
            list(points), list(map(statistics.mean, points.values())), ":" if "no" in name else "-", label=name, **style
        )
    axes.plot([120], [target_loss], "x", color="crimson", label="plain nn.LSTM, tuned")
    axes.axhline(target_loss, color="crimson", linestyle=":", linewidth=1)
    axes.set(xscale="log", xlabel="seconds of training", ylabel="nats per character")
    axes.set_title(f"{title}, last 10%, {'bf16' if HAS_BF16 else 'fp32'}")
    axes.set_xticks(list(results["auto"]), map(str, results["auto"]))
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def measure_published(args):
    """Under the policy that the command line writes."""
    shakespeare, names = split_text(args, "tinyshakespeare"), read_text(args, "names").split()
    random.Random(0).shuffle(names)
    training_path, held_out_text = (
        write_scratch_file(name, "\n".join(part)) for name, part in (("a", names[1000:]), ("b", names[:1000]))
    )
    kingdoms, rows = split_text(args, "three_kingdoms"), []
    for title, training, scoring in (
        ("Tiny Shakespeare, 5 s", [shakespeare["train"], "--for", 5], [shakespeare["validation"], "--window", 256]),
        ("Tiny Shakespeare, 10 s", [shakespeare["train"], "--for", 10], [shakespeare["validation"], "--window", 256]),
        ("names, 10 s", [training_path, "--lines", "--for", 10], [held_out_text]),
        ("Three Kingdoms, 20 s", [kingdoms["train"], "--for", 20], [kingdoms["validation"]]),
    ):
        name = Path(training[0]).stem
        run_command(home := create_home("unused"), "run", *training)
        rows.append([title, run_command(home, "score", name, *scoring)["nats_per_known_char"]])
    print_table(["", "loss"], rows)


def measure_overfitting(args):
    """A small text, read hundreds of times."""
    home = create_home("run", data={"train": write_scratch_file("small", read_text(args, "tinyshakespeare")[:20_000])})
    status = run_command(home, "run", "--steps", 20_000)
    best = min(entry["validation_loss"] for entry in run_command(home, "log"))
    print_table(
        ["passes", "best", "latest", "design"],
        [[round(status["passes"]), best, status["validation_loss"], status["design"]]],
    )


if __name__ == "__main__":
    options = {"text": "war_and_peace", "longest": 960, "seeds": 3, "picture": Path("docs/growth.png")}
    run_parts(__doc__, measure_comparison, measure_other_texts, measure_published, measure_overfitting, **options)
