"""Speed, as ratios of contenders that are measured in turn."""

import os
import random
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from unittest import mock

import numpy as np
import torch
from loky import cpu_count
from torch import nn

import growable
from benchmarks.common import (
    SCRATCH_DIRECTORY,
    InProcessRun,
    create_home,
    declare_layers,
    measure_interleaved,
    open_run,
    print_table,
    read_text,
    run_baseline,
    run_command,
    run_parts,
    time_command,
    write_scratch_file,
)
from growable.checkpoint.store import CheckpointStore
from growable.runtime.actions import apply_cull, apply_policy
from growable.runtime.messages import CullRequest
from growable.tasks.text.generation import TokenSampler, stream_sample
from growable.training.device import select_dtype
from growable.training.growth_planner import INITIAL_WIDTH
from growable.training.trainer import Trainer, TrainerHooks

BATCH_SHAPE = {"batch": 64, "window": 32}  # the baseline's
HAS_BF16 = select_dtype("auto", torch.device("cpu")) == torch.bfloat16


def split_war_and_peace(args):
    full_text = read_text(args, "war_and_peace")
    return {
        "train": write_scratch_file("train", full_text[:-2000]),
        "validation": write_scratch_file("rest", full_text[-2000:]),
    }


def create_speed_probe(args, layers, data=None, **training):
    return partial(
        InProcessRun(data=data or split_war_and_peace(args), layers=layers, training=training).warm_up().measure_speed,
        args.seconds,
    )


def measure_baseline_speed(args, data, *options):
    return run_baseline(args, data, "--seconds", args.seconds, *options)["chars_per_second"]


def count_calls_per_second(function, seconds=1.0):
    function()
    start_time, calls = time.perf_counter(), 0
    while time.perf_counter() - start_time < seconds:
        function()
        calls += 1
    return calls / (time.perf_counter() - start_time)


def measure_matmul_rate(dtype):
    """Multiplications a second in one large product, through the better of torch's two libraries."""
    a = torch.randn(2048, 2048, dtype=dtype)
    products = (lambda: a @ a, lambda: torch.ops.mkldnn._linear_pointwise(a, a, None, "none", [], ""))
    return max(map(count_calls_per_second, products)) * 2048**3


def measure_dense(args):
    rows, data = [], split_war_and_peace(args)
    for precision in ["fp32", "bf16"][: 1 + HAS_BF16]:
        peak_rate = measure_matmul_rate(select_dtype(precision, torch.device("cpu")))
        for width in (192, 512):
            layers, options = declare_layers(width, width), ["--width", width, "--layers", 2]
            plain, adamw, muon = measure_interleaved(
                {
                    "plain": partial(
                        measure_baseline_speed, args, data, *options, *["--autocast"] * (precision == "bf16")
                    ),
                    "adamw": create_speed_probe(args, layers, optimizer="adamw", precision=precision, **BATCH_SHAPE),
                    "muon": create_speed_probe(args, layers, precision=precision, **BATCH_SHAPE),
                }
            ).values()
            share = (
                3
                * InProcessRun(data=data, layers=layers).state.network.architecture.macs_per_timestep
                * adamw
                / peak_rate
            )
            rows.append([precision, f"2×{width}", round(plain), round(adamw), adamw / plain, 1 - muon / adamw, share])
    print_table(["", "", "plain chars/s", "AdamW chars/s", "ratio", "Muon's share of a step", "share of ceiling"], rows)


def measure_threads(args):
    """The real trainer under the policy that it writes, with its saver and report, against a bare loop of its step."""
    book, seconds = split_war_and_peace(args)["train"], 6 * args.seconds

    def run_trainer(count, busy=False):
        other = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if busy else None
        try:
            with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(count)):
                return run_command(create_home("unused"), "run", book, "--for", seconds)["chars"] / seconds
        finally:
            if other:
                other.kill()
                other.wait()

    def run_bare_loop():
        return InProcessRun(data={"train": book}, layers=declare_layers(INITIAL_WIDTH), phrases="auto").measure_speed(
            seconds
        )

    cores = cpu_count()
    results = measure_interleaved(
        {
            "trainer": partial(run_trainer, cores),
            "bare loop": run_bare_loop,
            "trainer, one thread": partial(run_trainer, 1),
            "trainer beside a busy process": partial(run_trainer, cores, True),
        },
        args.rounds,
    )
    print_table(
        [f"{cores} cores", "chars/s", "the trainer's is"],
        [[k, round(v), results["trainer"] / v] for k, v in results.items()],
    )


def measure_pauses(args):
    """Seconds for which training waits, at 5M parameters."""
    policy = {
        "data": {"train": split_war_and_peace(args)["train"]},
        "layers": declare_layers(640, 640),
        "training": BATCH_SHAPE,
    }
    (controller, backend), rows = open_run(create_home("run", **policy)), []
    with closing(controller):
        Trainer(controller, backend, TrainerHooks()).train(steps=4)
        start_time = time.perf_counter()
        controller.snapshots.queue_snapshot("manual")
        rows.append(["snapshot", time.perf_counter() - start_time])
        for edit, widths in (("widen", (640, 704)), ("insert", (640, 704, 64)), ("shrink", (640, 576, 64))):
            controller.writer.flush()
            controller.run.policy_path.write_text(str(policy | {"layers": declare_layers(*widths)}) + "\n")
            rows.append([edit, apply_policy(controller).pause_seconds])
        controller.writer.flush()
        rows.append(["cull 10%", apply_cull(controller, CullRequest(0.1)).pause_seconds])
    print_table(["", "pause"], rows)


def measure_live_edit(args):
    """Seconds for which a real trainer waits for an exact edit of 200 nodes, with the default policy."""
    policy = {"data": {"train": split_war_and_peace(args)["train"]}}
    home = create_home("run", layers=declare_layers(200), **policy)
    run_command(home, "run", "run", "--detach", "--for", 120)
    pause_seconds = []
    for width in (208, 216, 224, 232, 240):
        time.sleep(5)
        (home / "policies/run.yaml").write_text(str(policy | {"layers": declare_layers(width)}) + "\n")
        pause_seconds.append(run_command(home, "apply")["pause_seconds"])
    run_command(home, "stop")
    print_table(["median pause", "longest"], [[float(np.median(pause_seconds)), max(pause_seconds)]])


def measure_sparse(args):
    results = measure_interleaved(
        {
            kind: create_speed_probe(args, declare_layers(2048, wiring=kind), **BATCH_SHAPE)
            for kind in ("dense", "local", "exponential")
        }
    )
    print_table(
        ["width 2048", "chars/s", "against dense"], [[k, round(v), v / results["dense"]] for k, v in results.items()]
    )
    results = measure_interleaved(
        {
            width: create_speed_probe(args, declare_layers(width, wiring="local"), **BATCH_SHAPE)
            for width in (2048, 8192)
        }
    )
    rows = []
    for width, speed in results.items():
        home = create_home(
            "run", data=split_war_and_peace(args), layers=declare_layers(width, wiring="local"), training=BATCH_SHAPE
        )
        memory = time_command(home, "run", "--steps", 3)[1]
        size = CheckpointStore(home / "checkpoints/run").list_entries()[-1].bytes / 1e6
        rows.append([width, 1e6 / speed, memory, size])
    print_table(["local", "µs a character", "peak MB", "snapshot MB"], [*rows, np.divide(rows[1], rows[0]).tolist()])


def measure_slow(args):
    def declare_slow_layers(every):
        return {"a": {"width": 128}, "b": {"width": 1024, "every": every}, "c": {"width": 128}}

    rows = []
    for batch in (64, 102):  # the second is what `auto` gives the slow design
        each, slow = measure_interleaved(
            {every: create_speed_probe(args, declare_slow_layers(every), batch=batch, window=80) for every in (1, 10)}
        ).values()
        rows.append([batch, round(each), round(slow), slow / each])
    print_table(["batch", "every: 1, chars/s", "every: 10", "ratio"], rows)


def measure_vocabulary(args):
    rng = random.Random(0)
    symbols, probabilities = [chr(0x4E00 + i) for i in range(5000)], [1 / (i + 10) for i in range(5000)]
    wide = {"train": write_scratch_file("wide", "".join(symbols + rng.choices(symbols, probabilities, k=500_000)))}
    runs = [
        InProcessRun(data=data, layers=declare_layers(192, 192), training=BATCH_SHAPE).warm_up()
        for data in (split_war_and_peace(args), wide)
    ]
    results = measure_interleaved({run: partial(run.measure_speed, args.seconds) for run in runs})
    rows = [
        [len(x.state.task.vocabulary), round(v), x.state.network.architecture.macs_per_timestep * v * 6e-9]
        for x, v in results.items()
    ]
    print_table(["symbols", "chars/s", "GFLOP/s"], rows)


def measure_sample(args):
    model = InProcessRun(data=split_war_and_peace(args), layers=declare_layers(256, 256)).model
    symbols = len(model.context.vocabulary)
    embed, lstm, head = nn.Embedding(symbols, 32), nn.LSTM(32, 256, 2), nn.Linear(256, symbols)

    @torch.inference_mode()
    def sample_with_torch():
        symbol, state = torch.zeros(1, 1, dtype=torch.long), None
        for _ in range(1000):
            output, state = lstm(embed(symbol), state)
            symbol = torch.multinomial((head(output[0]) / 0.8).softmax(1), 1)

    def sample_with_growable():
        return "".join(stream_sample(model, "", 1000, TokenSampler(0.8), 0))

    results = measure_interleaved(
        {f.__name__: partial(count_calls_per_second, f) for f in (sample_with_torch, sample_with_growable)}
    )
    print_table(
        ["sampling 2×256", "chars/s", "ratio"],
        [[k, round(v * 1000), v / results["sample_with_torch"]] for k, v in results.items()],
    )


def measure_library(args):
    rows = []
    for batch, length, width in ((1, 20, 32), (32, 100, 64), (64, 64, 256)):
        plain, inputs = nn.LSTM(16, width, 2), torch.randn(length, batch, 16)

        def step(module, inputs=inputs):
            module(inputs)[0].sum().backward()

        modules = (plain, growable.LSTM.from_torch(plain))
        torch_speed, ours = measure_interleaved(
            {m: partial(count_calls_per_second, partial(step, m), 0.3) for m in modules}, 7
        ).values()
        rows.append([f"2×{width}, batch {batch}, length {length}", ours / torch_speed])
    print_table(["forward and backward", "growable.LSTM's speed / nn.LSTM's"], rows)


def measure_tracker(args):
    """A loop with and without `step`, in turns, under the policy that a Tracker writes."""
    rows = []
    for batch, length, width in ((8, 20, 32), (32, 64, 128)):
        inputs, parts = torch.randn(length, batch, 16), nn.ModuleList([nn.LSTM(16, width, 2), nn.Linear(width, 1)])
        optimizer = torch.optim.AdamW(parts.parameters())

        def forward(x, parts=parts):
            return parts[1](parts[0](x)[0])

        def step(after, optimizer=optimizer, forward=forward, inputs=inputs):
            optimizer.zero_grad()
            (loss := forward(inputs).square().mean()).backward()
            optimizer.step()
            after(loss)

        start_time = time.perf_counter()
        with growable.Tracker(
            f"w{width}", parts, optimizer=optimizer, inputs=inputs, forward=forward, home=SCRATCH_DIRECTORY
        ) as tracker:
            start = time.perf_counter() - start_time
            loops = {
                x: partial(count_calls_per_second, partial(step, x), 0.25) for x in (lambda loss: None, tracker.step)
            }
            without, tracked = measure_interleaved(loops, 21).values()
        rows.append([f"2×{width}, batch {batch}, length {length}", 1000 / without, without / tracked - 1, start])
    print_table(["", "ms a step", "the Tracker's share", "seconds to start"], rows)


def train_numpy_rnn(ids, symbols, seconds):
    """One sequence, 100 tanh nodes, 25 characters at a time, Adagrad. Returns chars/s and the last losses' mean."""
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.01, shape) for shape in ((symbols, 100), (100, 100), (100, symbols), 100, symbols)]
    (input_weight, recurrent_weight, output_weight, bias, output_bias), squares = (
        weights,
        [np.zeros_like(w) for w in weights],
    )
    h, losses, start_time = np.zeros((26, 100)), [], time.perf_counter()
    while time.perf_counter() - start_time < seconds:
        chunk, h[0] = ids[25 * len(losses) % (len(ids) - 26) :][:26], h[-1]
        for t in range(25):
            h[t + 1] = np.tanh(input_weight[chunk[t]] + h[t] @ recurrent_weight + bias)
        error = np.exp(h[1:] @ output_weight + output_bias)
        error /= error.sum(1, keepdims=True)
        losses.append(-np.log(error[range(25), chunk[1:]]).mean())
        error[range(25), chunk[1:]] -= 1
        gate_gradients, next_gradient, input_gradient = error @ output_weight.T, 0, np.zeros_like(input_weight)
        for t in reversed(range(25)):
            gate_gradients[t] = (gate_gradients[t] + next_gradient) * (1 - h[t + 1] ** 2)
            next_gradient = recurrent_weight @ gate_gradients[t]
        np.add.at(input_gradient, chunk[:-1], gate_gradients)
        for w, s, g in zip(
            weights,
            squares,
            (input_gradient, h[:-1].T @ gate_gradients, h[1:].T @ error, gate_gradients.sum(0), error.sum(0)),
        ):
            s += (g := g.clip(-5, 5)) ** 2
            w -= 0.1 * g / np.sqrt(s + 1e-8)
    return round(25 * len(losses) / seconds), float(np.mean(losses[-2000:]))


def measure_classic(args):
    rows, seconds = [], 3 * args.seconds
    for batch in (1, 32):
        training = {"optimizer": "adagrad", "learning_rate": 0.1, "clip": {"value": 5}, "window": 25, "batch": batch}
        run = InProcessRun(data=split_war_and_peace(args), layers=declare_layers(100, cell="tanh"), training=training)
        rows.append(
            [f"growable, batch {batch}", round(run.measure_speed(seconds)), run.state.progress.counters.training_loss]
        )
    task = run.state.task
    rows.append(
        [
            "numpy, batch 1",
            *train_numpy_rnn(task.encode_text(read_text(args, "war_and_peace")), len(task.vocabulary), seconds),
        ]
    )
    print_table(["", "chars/s", f"training loss after {seconds:g} s"], rows)


if __name__ == "__main__":
    run_parts(
        __doc__,
        measure_dense,
        measure_threads,
        measure_pauses,
        measure_live_edit,
        measure_sparse,
        measure_slow,
        measure_vocabulary,
        measure_sample,
        measure_library,
        measure_tracker,
        measure_classic,
        seconds=3.0,
        rounds=3,
    )
