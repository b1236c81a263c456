"""The table of commands. Each module holds one group of them.

Typer derives an option's name from its parameter's name unless the declaration gives a flag, and shows a function's
docstring as its help. Slow imports are lazy, so that light commands start quickly and `configure_process` runs
before torch is imported.
"""

from typing import NamedTuple


class Command(NamedTuple):
    panel: str  # its heading in `--help`
    module: str
    function: str


COMMANDS = {
    "run": Command("Training", "train", "start_training"),
    "stop": Command("Training", "train", "stop_training"),
    "status": Command("Training", "train", "show_status"),
    "watch": Command("Training", "train", "watch_run"),
    "demo": Command("Training", "demo", "run_demo"),
    "list": Command("Several runs", "runs", "show_runs"),
    "fork": Command("Several runs", "runs", "fork_run"),
    "compare": Command("Several runs", "runs", "compare_runs"),
    "plan": Command("Changing the network", "edit", "show_plan"),
    "apply": Command("Changing the network", "edit", "apply_policy"),
    "cull": Command("Changing the network", "edit", "cull_nodes"),
    "try": Command("Changing the network", "edit", "try_drafts"),
    "pin": Command("Changing the network", "edit", "pin_design"),
    "log": Command("History", "history", "show_log"),
    "snapshot": Command("History", "history", "take_snapshot"),
    "rollback": Command("History", "history", "roll_back"),
    "tag": Command("History", "history", "tag_snapshot"),
    "untag": Command("History", "history", "untag_snapshot"),
    "forget": Command("History", "history", "forget_snapshots"),
    "diff": Command("History", "history", "show_diff"),
    "verify": Command("History", "history", "verify_snapshots"),
    "nodes": Command("Inspection", "analyze", "show_nodes"),
    "report": Command("Inspection", "analyze", "create_report"),
    "sample": Command("Using the network", "predict", "sample_text"),
    "forecast": Command("Using the network", "predict", "write_forecast"),
    "score": Command("Using the network", "predict", "score_file"),
    "export": Command("Using the network", "predict", "export_model"),
    "schema": Command("Editors and shells", "shell", "print_schema"),
    "completion": Command("Editors and shells", "shell", "print_completion"),
}
