import json

import jsonschema
import pytest
from ruamel.yaml import YAML

from growable.policy.json_schema import build_json_schema
from growable.tasks import parse_policy
from growable.tasks.text.schema import TextPolicy
from tests.support.home import REPOSITORY

EXAMPLES = sorted((REPOSITORY / "policies").glob("*.yaml"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_policies_pass_the_parser_and_the_json_schema(path):
    assert parse_policy(path.read_text(), path).policy.data.train
    jsonschema.validate(YAML(typ="safe").load(path), json.loads(json.dumps(build_json_schema(TextPolicy))))


def test_the_schema_refuses_a_misspelt_key():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"data": {"train": "a"}, "layers": {"a": {"widht": 3}}}, build_json_schema(TextPolicy))
