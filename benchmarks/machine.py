"""The tests' state machine, at length: commands, edits, data changes, stops and kills against a simple model."""

import argparse
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # a trainer runs beside the process that checks it

from tests.support.state_machine import run_state_machine

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("runs", 40), ("steps", 50), ("seed", 100)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    print(dict(run_state_machine(args.runs, args.steps, args.seed)))
