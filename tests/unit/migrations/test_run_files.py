from growable.checkpoint.metadata import read_annotations
from growable.migrations.run_files import migrate_journal
from growable.paths import RunPaths
from growable.runtime.policy_file import PolicyFile
from growable.serialization import write_atomically, write_json


def test_notes_of_format_1_keep_their_tags(tmp_path):
    write_json(tmp_path / "notes.json", {"format": 1, "tags": {"kept": ["000004", 5]}, "effects": {}, "next_number": 5})
    annotations = read_annotations(tmp_path)
    assert annotations.tags == {"kept": ["000004", 5]}
    assert annotations.restored_at == {}


def test_an_old_staged_rewrite_is_completed_and_the_replaced_policy_is_backed_up(tmp_path):
    run = RunPaths(tmp_path, "old")
    write_atomically(run.policy_path, "old text")
    write_json(run.directory / "next-policy.json", {"snapshot": "000003", "replaces": b"old text".hex()})
    PolicyFile(run).recover_rewrite("000003", "new text")
    assert run.policy_path.read_text() == "new text"
    assert (run.directory / "policy-before-000003.yaml").read_text() == "old text"


def test_an_old_journal_gets_the_step_before_each_rollback():
    change = {"edits": [], "widths": {}}
    records = [
        {**change, "step": 30, "total_steps": 100},
        {"effect": {}, "step": 40, "total_steps": 110},
        {**change, "step": 10, "total_steps": 150},
        {**change, "step": 5, "total_steps": 170, "left_at": 29},
    ]
    assert [record.get("left_at") for record in migrate_journal(records)] == [100, None, 80, 29]
