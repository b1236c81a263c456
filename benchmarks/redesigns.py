"""Surgery against retraining, and against carrying on unchanged."""

import time

from benchmarks.common import InProcessRun, declare_layers, print_table, run_parts, split_text


def measure_redesigns(args):
    """Each design is trained from nothing for 20 s. One run goes through them all, until it matches each."""
    data, rows, continued_run = {"train": split_text(args, "war_and_peace")["train"]}, [], None
    for widths in ([64], [112], [112, 64], [112, 112], [144, 144]):
        target_loss, start_time = (
            InProcessRun(data=data, layers=declare_layers(*widths)).train(20).loss,
            time.perf_counter(),
        )
        continued_run = (
            continued_run.fork(layers=declare_layers(*widths))
            if continued_run
            else InProcessRun(data=data, layers=declare_layers(*widths))
        )
        elapsed_seconds = time.perf_counter() - start_time
        while continued_run.loss > target_loss and elapsed_seconds < 40:
            continued_run.train(2)
            elapsed_seconds += 2
        rows.append([widths, target_loss, continued_run.loss, elapsed_seconds])
    print_table(["widths", "retrained", "by surgery", "seconds of surgery and training"], rows)
    print(f"Surgery took {sum(row[3] for row in rows) / (20 * len(rows)):.2f} of retraining's time.\n")


def measure_plateau(args):
    run = InProcessRun(data={"train": split_text(args, "war_and_peace")["train"]}, layers=declare_layers(48)).train(30)
    architectures = {
        "unchanged": declare_layers(48),
        "widened": declare_layers(128),
        "deepened": declare_layers(48, 48),
    }
    rows = [[name, run.fork(layers=layers).train(15).loss] for name, layers in architectures.items()]
    print_table(["1×48 after 30 s", "15 s later"], [["before", run.loss], *rows])


if __name__ == "__main__":
    run_parts(__doc__, measure_redesigns, measure_plateau)
