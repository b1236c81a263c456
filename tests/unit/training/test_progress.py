"""Each section of `Progress` is immutable, and only one module replaces it."""

import ast
from collections import defaultdict
from dataclasses import FrozenInstanceError, fields, is_dataclass
from pathlib import Path

import pytest

import growable
from growable.training.progress import Progress

OWNERS = {
    "counters": "step_runner",
    "timing": "step_runner",
    "schedule": "schedule",
    "curve": "learning_curve",
    "best_loss": "state",
    "early_stopping": "early_stopping",
    "growth": "growth_planner",
    "recovery": "recovery",
    "edit_evaluation": "edit_evaluation",
    "dataset_summary": "dataset_change",
    "fine_tuning": "fine_tuning",
}


def test_each_section_is_assigned_only_by_its_owner():
    package_directory = Path(growable.__file__).parent
    writers = defaultdict(set)
    for path in package_directory.rglob("*.py"):
        if "progress" not in (source := path.read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            is_assignment = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_assignment and node.attr in OWNERS and ast.unparse(node.value) != "self":
                writers[node.attr].add(path.relative_to(package_directory).as_posix())
    assert writers == {field.name: {f"training/{OWNERS[field.name]}.py"} for field in fields(Progress)}


@pytest.mark.parametrize("name", [name for name in OWNERS if is_dataclass(getattr(Progress(), name))])
def test_a_section_cannot_be_modified_in_place(name):
    section = getattr(Progress(), name)
    with pytest.raises(FrozenInstanceError):
        setattr(section, fields(section)[0].name, None)
