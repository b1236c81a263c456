import itertools
import re
from pathlib import Path

import pytest

from growable.errors import Refused
from growable.policy.planner import plan_policy_edits
from growable.tasks import parse_policy
from growable.tasks.text.schema import create_text_policy
from tests.support.reference import create_empty_architecture

DATA_SECTION = "data:\n  train: a.txt\n"
ALIAS_BOMB = "a: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


def plan_edits(text):
    return plan_policy_edits(create_empty_architecture(), None, parse_policy(text, Path("p.yaml")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layers:\n  upper: {widht: 3}\n", 'p.yaml:4: layers.upper.widht is not a setting. Did you mean "width"?'),
        ("layers:\n  a:\n    width: 0\n", "p.yaml:5: layers.a.width should be greater than or equal to 1; it is 0."),
        ("layers:\n  a: {width: 3}\n  a: {width: 4}\n", 'p.yaml:5: found duplicate key "a"'),
        ("layers:\n  a: {width: 3\n  b: {width: 4}\n", "p.yaml:4: a bracket opened here is not closed"),
        ("layers:\n\ta: {width: 3}\n", "p.yaml:4: found character"),
        ("layers:\n  a: {width: true}\n", "p.yaml:4: layers.a.width should be a valid integer"),
        ("layers:\n  a: 256\n", "p.yaml:4: layers.a should hold settings, such as {width: 256}"),
        ("layers:\n  a: {}\n", "p.yaml:4: layers.a.width is missing."),
        ("layers:\n", "p.yaml:3: layers should hold settings"),
        ("layers:\n  input: {width: 3}\n", "p.yaml:4: layers.input is not a name for a layer"),
        ("layers:\n  a: {width: 3, reads: [b]}\n  b: {width: 3}\n", 'p.yaml:4: a reads "b", which is neither'),
        ("layers:\n  a: {width: 3}\n  b: {width: 3, reads: input}\n", "p.yaml:4: a is read by no layer"),
        ("layers:\n  a: {width: 3}\n  b: {width: 65536}\n", "p.yaml:5: layers.b.width is too large"),
        ("layers:\n  a: {width: 999999999}\n", "less than or equal to 65536"),
        ('layers: {a: {width: "24"}}\n', 'should be a valid integer; it is the text "24".'),
        ("layers:\n" + "".join(f"  l{i}: {{width: 1}}\n" for i in range(65)), "the limit is 64"),
        ("training:\n  learning_rate: fast\n", "p.yaml:4: training.learning_rate should be a valid number, or auto"),
        ("training:\n  learning_rate: .nan\n", "p.yaml:4: training.learning_rate should be a finite number"),
        ("training: {clip: {nrom: 1}}\n", 'Did you mean "norm"?'),
        ("snapshots: {every: soon}\n", "p.yaml:3: snapshots.every should be above zero, and written like 500 steps"),
        ("  encoding: klingon\n", "p.yaml:3: data.encoding is not a text encoding"),
        ("x: " + "[" * 50_000, "p.yaml:3: more than 12 levels"),
        (ALIAS_BOMB, "more than 10,000 values"),
        ("x: &x [*x]\n", "more than 10,000 values"),
        ("layers: !!python/object/apply:os.getcwd []\n", "p.yaml:3: layers"),
        ("\ntensorboard: !!bool maybe\n", 'p.yaml:4: "maybe" is not a valid bool.'),
        ("training: {seed: 2024-13-45}\n", "p.yaml:3: "),
    ],
    ids=range(27),
)
def test_an_invalid_policy_is_refused_with_file_line_and_cause(text, message):
    with pytest.raises(Refused) as refusal:
        plan_edits(DATA_SECTION + text)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "tag", ["bool", "int", "float", "binary", "timestamp", "omap", "pairs", "set", "seq", "map", "str", "null", "merge"]
)
def test_a_yaml_tag_never_causes_an_unexpected_error(tag):
    values = ["", "maybe", "''", "[a]", "[{a: 1}, {a: 2}]", "{a: b}", "{[a]: b}", "{<<: 1}", "[{width: x}]"]
    for template, value in itertools.product(
        ["layers: {}", "layers:\n  a: {}", "training:\n  seed: {}", "{}: 1"], values
    ):
        try:
            plan_edits(DATA_SECTION + template.format(f"!!{tag} {value}") + "\n")
        except Refused as refusal:
            assert re.match(r"p\.yaml:\d+: \S", str(refusal))


def test_numbers_and_units_read_as_written():
    text = "training: {learning_rate: 1e-3}\nlayers: {on: {width: 0120}}\nautopilot: {max_parameters: 1.5M}\n"
    policy = parse_policy(DATA_SECTION + text + "cull: {every: 500 steps}\nsnapshots: {every: 2h}\n", Path("p")).policy
    assert (policy.training.learning_rate, policy.layers["on"].width) == (0.001, 120)
    assert policy.autopilot.max_parameters == 1_500_000
    assert (policy.cull.every, policy.snapshots.every) == ((500, "steps"), (7200, "seconds"))


def test_a_bom_crlf_and_extra_whitespace_do_not_change_the_policy():
    clean = create_text_policy("a b é.txt", False, False, "utf-8")
    for saved in ("\ufeff" + clean, clean.replace("\n", "\r\n"), clean.rstrip(), clean.replace("\n", "  \n\n")):
        assert parse_policy(saved, Path("p")).policy == parse_policy(clean, Path("p")).policy
