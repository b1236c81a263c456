"""Train an LSTM once, and reshape it while it runs.

The names below are imported on first use, so that commands which need no torch start quickly.
"""

from growable.errors import GrowableError, Refused
from growable.migrations.pickles import register_moved_modules
lazy from growable.experiments.comparison import compare, write_report
lazy from growable.experiments.fork import fine_tune, fork
lazy from growable.experiments.runs import forget, list_runs, log, status, tag, untag, watch
lazy from growable.nn.lstm import LSTM
lazy from growable.nn.outcome import Outcome
lazy from growable.nn.pretrained import load, node_history
lazy from growable.resizing.api import cull, resize, usefulness
lazy from growable.resizing.extension import add_inputs, add_outputs
lazy from growable.resizing.loading import load_state_dict
lazy from growable.tracking.tracker import Tracker

register_moved_modules()

__version__ = "0.6.0"

__all__ = [
    "LSTM",
    "GrowableError",
    "Outcome",
    "Refused",
    "Tracker",
    "add_inputs",
    "add_outputs",
    "compare",
    "cull",
    "fine_tune",
    "forget",
    "fork",
    "list_runs",
    "load",
    "load_state_dict",
    "log",
    "node_history",
    "resize",
    "status",
    "tag",
    "untag",
    "usefulness",
    "watch",
    "write_report",
]
