"""A stored run in snapshot format 4. The expected values come from the code that wrote it."""

import json
import shutil
from dataclasses import asdict

import pytest

from growable.checkpoint.store import CheckpointStore
from growable.training.progress import Progress
from tests.support.home import FIXTURES


@pytest.fixture
def expected(home):
    shutil.copytree(FIXTURES / "format-4", home.path, dirs_exist_ok=True)
    return json.loads((home.path / "expected.json").read_text())


@pytest.mark.parametrize("name", ["tuned", "load"])
def test_a_run_has_its_status_and_resumes(home, expected, name):
    expected_status = expected["status"][name]
    status = home("status", name)
    assert {key: status[key] for key in expected_status} == expected_status
    assert home("run", name, "--steps", 2)["step"] == expected_status["step"] + 2


def test_the_runs_give_their_original_predictions(home, expected):
    score = home("score", "tuned", home.path / "rhyme.txt")
    assert score["nats_per_char"] == pytest.approx(expected["nats_per_char"], abs=0.01)
    assert home("forecast", "load") == [pytest.approx(row, abs=1e-3) for row in expected["forecast"]]


@pytest.mark.parametrize(
    "directory", sorted(FIXTURES.glob("format-*/checkpoints/*")), ids=lambda path: f"{path.parts[-3]}-{path.name}"
)
def test_every_format_migrates_to_exactly_the_fields_of_progress(directory):
    """A field that is renamed or added without a migration would otherwise silently take its default."""
    store = CheckpointStore(directory)
    for entry in store.list_entries():
        record = store.read_record(entry.id)
        if record["task"] == "tracked":
            assert "progress" not in record
        else:
            assert json.loads(json.dumps(asdict(Progress.from_record(record)))) == record["progress"]


def test_a_fork_of_a_run_in_format_1_has_the_same_predictions(home):
    shutil.copytree(FIXTURES / "format-1", home.path, dirs_exist_ok=True)
    home("fork", "old", "new")
    old_score, new_score = (home("score", name, home.path / "rhyme.txt") for name in ("old", "new"))
    assert new_score["nats_per_char"] == old_score["nats_per_char"]
    assert home("run", "new", "--steps", 1)["step"] == 321
