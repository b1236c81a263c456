"""The task registry. A task's modules are imported on first use, and only `get_task_class` needs torch."""

import importlib
from pathlib import Path
from typing import Any

lazy from pydantic import Field, create_model

from growable.errors import Refused
from growable.training.task_spec import TrainingSpec
lazy from growable.data.files import are_tables
lazy from growable.policy.parser import Document, PolicyDocument, load_yaml_tree, parse_document
lazy from growable.policy.schema import Policy
lazy from growable.training.task import Task

TASK_NAMES = ("text", "series")
TASK_BY_MODE = {"stream": "text", "lines": "text", "series": "series"}
SERIES_KEYS = {"time", "predict", "inputs", "known", "group", "horizon"}


def _import_task_module(name: str, module: str) -> Any:
    if name not in TASK_NAMES:
        raise Refused(
            "This run belongs to a `growable.Tracker` in a training loop of your own. Only that program has its model, "
            "so only it can train it or predict with it."
        )
    return importlib.import_module(f"{__name__}.{name}.{module}")


def get_task_spec(name: str) -> TrainingSpec:
    return _import_task_module(name, "spec").SPEC


def get_task_class(name: str) -> type[Task]:
    return _import_task_module(name, "task").TASK


def get_policy_model(name: str = TASK_NAMES[0]) -> type[Policy]:
    return _import_task_module(name, "schema").POLICY


def create_combined_policy_model() -> type[Policy]:
    """Return one schema for all tasks, for editors, which cannot determine a policy's task."""
    data_models: list[Any] = [get_policy_model(name).model_fields["data"].annotation for name in TASK_NAMES]
    data: Any = data_models[0] | data_models[1], Field(description="The text or the table to learn.")
    return create_model("Policy", __base__=get_policy_model(), __doc__=get_policy_model().__doc__, data=data)


def parse_policy(text: str, path: Path, task: str | None = None) -> PolicyDocument:
    """Parse a policy with the schema of `task`. For a new run, infer the task from `data.mode` or the files."""
    tree = load_yaml_tree(text, path)
    data = tree["data"] if isinstance(tree.get("data"), dict) else {}
    if "mode" in data:
        mode_task = TASK_BY_MODE.get(str(data["mode"]))
        document = Document(path, text, tree, None)
        if mode_task is None:
            raise document.create_error(
                ["data", "mode"], f"data.mode should be {', '.join(TASK_BY_MODE)}; it is {data['mode']}."
            )
        if task not in (None, mode_task):
            message = f"data.mode cannot become {data['mode']} in a run that has learned {task}. Start another run."
            raise document.create_error(["data", "mode"], message)
        task = mode_task
    elif task is None:
        train = data.get("train")
        patterns = list(map(str, train if isinstance(train, list) else [train]))
        is_series = "column" not in data and (SERIES_KEYS & data.keys() or are_tables(patterns, path.parent))
        task = "series" if is_series else "text"
    return parse_document(get_policy_model(task), text, path, tree)
