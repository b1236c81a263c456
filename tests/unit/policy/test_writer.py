from pathlib import Path

import pytest

from growable.model.architecture import Layer
from growable.policy.planner import plan_policy_edits
from growable.policy.writer import merge_policies, write_pinned_layers
from growable.surgery.edits import compute_edited_architecture
from growable.tasks import parse_policy
from growable.tasks.text.schema import create_text_policy
from tests.support.reference import create_empty_architecture

DATA_SECTION = "data:\n  train: a.txt\n"


def test_a_pinned_policy_declares_the_current_architecture():
    current = create_empty_architecture().replace_layers([Layer("a", 8), Layer("c", 300, wiring="local")])
    current = current.replace_layers(
        [Layer("a", 8), Layer("b", 4), *current.get_unresolved_layers()[1:], Layer("d", 9, every=3)]
    )
    text = write_pinned_layers(create_text_policy("a.txt", False, True, "utf-8"), Path("p"), current)
    document = parse_policy(text, Path("p"))
    empty = create_empty_architecture()
    assert compute_edited_architecture(empty, plan_policy_edits(empty, None, document)) == current
    assert plan_policy_edits(current, None, document) == []
    assert "# or adamw" in text


@pytest.mark.parametrize(
    ("user_text", "expected"),
    [
        ("layers: {a: {width: 8}}\ntraining: {seed: 1, dropout: 0.1}", "{a: {width: 9}}; {seed: 2, dropout: 0.1}"),
        ("layers: {a: {width: 7}}\ntraining: {seed: 3}", "{a: {width: 7}}; {seed: 3}"),
        ("layers: {a: {width: 8, cell: tanh}}", "{a: {width: 9, cell: tanh}}; {}"),
        ("layers: {b: {width: 2}, a: {width: 8}}\ntraining: {seed: 1}", "{b: {width: 2}, a: {width: 8}}; {seed: 2}"),
    ],
)
def test_the_users_edits_win_merge_conflicts(user_text, expected):
    def format_policy(sections):
        return DATA_SECTION + "layers: {}\ntraining: {}\n".format(*sections.split("; "))

    base = format_policy("{a: {width: 8}}; {seed: 1}")
    winner_text = format_policy("{a: {width: 9}}; {seed: 2}")
    text = merge_policies(base, f"# mine\n{DATA_SECTION}{user_text}\n", winner_text, Path("p"))
    merged, expected_policy = (parse_policy(each, Path("p")).policy for each in (text, format_policy(expected)))
    assert merged == expected_policy
    assert merged.declared_layers == expected_policy.declared_layers
    assert "# mine" in text
