import pytest

from growable.paths import RunPaths
from growable.report.timeline import read_timeline
from growable.runtime.event_log import EventLog


@pytest.fixture
def run(tmp_path):
    return RunPaths(tmp_path, "bard")


def append_edit(run, undo_id, width, **fields):
    edits = [{"kind": "widen", "description": "widen a"}]
    EventLog(run.directory / "journal.jsonl").append(
        event="edit", step=5, total_steps=5, widths={"a": width}, edits=edits, snapshot=undo_id, **fields
    )


def test_an_event_has_its_latest_evaluation_whatever_the_message_says(run):
    append_edit(run, "000002", 8)
    append_edit(run, "000004", 9)
    for verdict in ("unclear", "hurt"):
        effect = {"verdict": verdict, "entry": "000003", "undo": "000002"}
        EventLog(run.directory / "journal.jsonl").append(event="effect", message="it helped", effect=effect)
    first, second = read_timeline(run)["events"]
    assert first["evaluation"]["verdict"] == "hurt"
    assert second["evaluation"] is None


def test_an_edit_without_the_fields_of_later_releases_is_listed(run):
    append_edit(run, "000002", 8, loss_before=2.0, loss_after=2.5)
    [event] = read_timeline(run)["events"]
    assert (event["description"], event["loss_after"], event["previous_step"]) == ("widen a", 2.5, 5)
    assert event["is_sampled"]
