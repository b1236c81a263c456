"""Verdicts against the truth, which is a fork that went on unedited; and fine-tuning against a fresh run."""

import numpy as np

from benchmarks.common import (
    InProcessRun,
    create_home,
    declare_layers,
    print_table,
    read_text,
    run_command,
    run_parts,
    write_scratch_file,
)
from growable.runtime.messages import CullRequest
from growable.runtime.protocols import ChangeCause
from growable.training.edit_evaluation import update_edit_evaluation
from growable.training.transitions import prepare_cull

LARGE_EFFECT = 0.02


def list_edits(width, extra):
    base = declare_layers(width)
    return {
        "widen": {"layers": declare_layers(2 * width)},
        "shrink": {"layers": declare_layers(width // 3)},
        "deepen": {"layers": declare_layers(width, width)},
        "slow": {"layers": base | {"slow": {"width": width, "every": 4}}},
        "super": {"layers": base | {"hub": {"width": 8, "super": True}}},
        "gru": {"layers": declare_layers(width, cell="gru")},
        "local": {"layers": declare_layers(width, wiring="local", fan_in=max(4, width // 4))},
        "cull": None,
        "low rate": {"training": {"learning_rate": 3e-4}},
        "dropout": {"training": {"dropout": 0.3}},
        **extra,
    }


def iterate_datasets(args):
    """None of this data was used to set the judgement's constants."""
    data = args.data.resolve()
    table = {"train": str(data / "beijing_pm25.csv"), "mode": "series", "predict": ["pm2.5"], "horizon": 24}
    python, kingdoms = (write_scratch_file(name, read_text(args, name)) for name in ("python", "three_kingdoms"))
    yield "Python", 24, {"data": {"train": python}}, {"phrases": {"phrases": True}}
    yield "Three Kingdoms", 96, {"data": {"train": kingdoms}}, {"phrases": {"phrases": True}}
    yield (
        "names",
        12,
        {"data": {"train": str(data / "names.txt"), "mode": "lines"}},
        {"adamw": {"training": {"optimizer": "adamw"}}},
    )
    yield (
        "Beijing",
        32,
        {"data": table, "phrases": None},
        {"weather": {"data": table | {"known": ["DEWP", "TEMP", "cbwd"]}}},
    )


def fork_with_edit(base, change):
    """A fork with the edit made, as the trainer would make it."""
    run = base.fork(**change or {})
    state_change = (
        base.backend.prepare_policy_change_from(base.state, base.document, run.document)
        if change
        else prepare_cull(base.state, 0, CullRequest(0.3), False)
    )
    base.backend.start_edit_evaluation(base.state, state_change, ChangeCause.EDIT, "undo", "entry")
    run.state = state_change.state
    return run


def measure_verdicts(args):
    results = []
    for name, width, policy, extra in iterate_datasets(args):
        base, reference_curve = (
            InProcessRun(layers=declare_layers(width), **policy).train(args.seconds, with_evaluation=True),
            [],
        )
        start_time = base.state.progress.timing.seconds
        reference_curve.append((0.0, base.loss))
        base.fork().train(
            3 * args.seconds,
            with_evaluation=True,
            on_evaluation=lambda x, loss, t=reference_curve, b=start_time: t.append(
                (x.progress.timing.seconds - b, loss)
            ),
        )
        for kind, change in list_edits(width, extra).items():
            run, verdicts = fork_with_edit(base, change), []

            def on_evaluation(state, loss, verdicts=verdicts, reference_curve=reference_curve):
                if effect := update_edit_evaluation(state.progress, state.step, loss):
                    verdicts.append(
                        (effect.verdict, effect.loss_change, loss - np.interp(effect.seconds, *zip(*reference_curve)))
                    )

            while run.state.progress.edit_evaluation.pending and not run.state.progress.is_converged:
                run.train(steps=1, with_evaluation=True, on_evaluation=on_evaluation)
            results.append((name, kind, verdicts))
    print_table(
        ["data", "edit", "first", "last", "said", "truth"],
        [[a, b, verdicts[0][0], *verdicts[-1]] for a, b, verdicts in results],
    )
    rows = []
    for which, selected_verdicts in (
        ("last", [x[-1] for *_, x in results]),
        ("all", [each for *_, x in results for each in x]),
    ):
        decided, large = (
            [x for x in selected_verdicts if x[0] != "unclear"],
            [x for x in selected_verdicts if abs(x[2]) > LARGE_EFFECT],
        )
        correct_count = sum((verdict == "hurt") == (reference_curve > 0) for verdict, _, reference_curve in decided)
        decided_large_count = sum(verdict != "unclear" for verdict, *_ in large)
        helped = sum(verdict == "helped" for verdict, *_ in selected_verdicts)
        rows.append(
            [
                which,
                len(selected_verdicts),
                helped,
                f"{correct_count} of {len(decided)}",
                f"{decided_large_count} of {len(large)}",
            ]
        )
    print_table(
        ["verdicts", "count", "helped", "right, of those decided", f"decided, of effects over {LARGE_EFFECT}"], rows
    )


def measure_tuning(args):
    """The real program. The small texts are the ends of their books, and each is scored on the 20 kB before it."""
    rows, durations = [], (0.25, 1, 4, 16)
    for source, target in (
        ("tinyshakespeare", "war_and_peace"),
        ("war_and_peace", "tinyshakespeare"),
        ("war_and_peace", "python"),
    ):
        home, full_text = create_home("unused"), read_text(args, target)
        run_command(home, "run", write_scratch_file(f"{source}.txt", read_text(args, source)), "--for", 20)
        small_text_path, held_out_text = (
            write_scratch_file("small.txt", full_text[-100_000:]),
            write_scratch_file("held.txt", full_text[-120_000:-100_000]),
        )
        for name, options in (("fresh", []), ("tuned", ["--from", source])):
            losses = []
            for seconds in np.diff([0, *durations]):
                status = run_command(home, "run", small_text_path, "--name", name, *options, "--for", seconds)
                losses.append(run_command(home, "score", name, held_out_text)["nats_per_known_char"])
            forgotten = status["origin"] and status["origin"]["old_loss"] - status["origin"]["old_loss_before"]
            rows.append([target, source if options else "nothing", *losses, forgotten or ""])
    print_table(["100 kB of", "starting from", *(f"{duration} s" for duration in durations), "forgotten"], rows)


if __name__ == "__main__":
    run_parts(__doc__, measure_verdicts, measure_tuning, seconds=4.0)
