"""Likely text without loops: beam search against A*, and A* with its heuristic's weights shuffled."""

import dataclasses
import random
import statistics
import time

import torch

from benchmarks.common import (
    create_home,
    declare_layers,
    parse_arguments,
    print_table,
    read_text,
    run_command,
    split_text,
)
from growable.checkpoint.store import CheckpointStore
from growable.tasks.snapshots import open_snapshot
from growable.tasks.text.generation import create_decoder, encode_prompt
from growable.tasks.text.search import NO_REPEAT_LENGTH, SearchOptions, fit_heuristic, run_beam_search
from growable.tasks.text.task import get_character_model

LENGTH = 500


def compute_repeated_fraction(sample):
    substrings = [sample[i : i + NO_REPEAT_LENGTH] for i in range(len(sample) - NO_REPEAT_LENGTH + 1)]
    return 1 - len(set(substrings)) / len(substrings)


def measure_defaults(home, primes):
    """Through the command line, start-up included."""
    rows = []
    for method in ("beam", "astar"):
        results = []
        for prime in primes:
            start_time = time.perf_counter()
            [sample] = run_command(home, "sample", "--search", method, f"--prime={prime}", "--length", LENGTH)
            results.append(
                (sample["bits_per_char"], compute_repeated_fraction(sample["text"]), time.perf_counter() - start_time)
            )
        bits, repeated, seconds = zip(*results)
        rows.append([method, statistics.mean(bits), max(bits), max(repeated), max(seconds)])
    print_table(["search", "mean bits", "worst bits", "worst repeated", "worst seconds"], rows)


def measure_equal_expansions(home, primes):
    """Each expands the same number of hypotheses."""
    model = get_character_model(open_snapshot(CheckpointStore(home / "checkpoints/bard"), "latest", print).state)
    decoder, rows = create_decoder(model, 32), []
    fitted_heuristic = fit_heuristic(decoder, model.context.warmup_ids, lines=False)
    order = torch.randperm(len(fitted_heuristic.output_weight), generator=torch.Generator().manual_seed(0))
    for width in (2, 8, 32):
        row = [width]
        for heuristic in (
            None,
            fitted_heuristic,
            dataclasses.replace(fitted_heuristic, output_weight=fitted_heuristic.output_weight[order]),
        ):
            contexts = [encode_prompt(model.context, prime) for prime in primes]
            results = [
                run_beam_search(decoder, model.context, c, LENGTH, 1, SearchOptions(width=width), heuristic)[0]
                for c in contexts
            ]
            row.append(statistics.mean(sample.bits_per_char for sample in results))
        rows.append(row)
    print_table(["width", "beam", "A*", "A*, heuristic shuffled"], rows)


if __name__ == "__main__":
    args = parse_arguments(__doc__, seconds=60, primes=6)
    home = create_home("bard", data=split_text(args, "tinyshakespeare"), layers=declare_layers(192, 192), phrases=False)
    run_command(home, "run", "--for", args.seconds)
    shakespeare, rng = read_text(args, "tinyshakespeare"), random.Random(1)
    primes = [
        "",
        *(shakespeare[(start := rng.randrange(len(shakespeare) - 30)) : start + 30] for _ in range(2 * args.primes)),
    ]
    measure_defaults(home, primes[: args.primes])
    measure_equal_expansions(home, primes)
