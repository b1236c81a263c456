"""Parses and validates a policy. Errors give the file, the line and the cause."""

import re
import unicodedata
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import ConstructorError, RoundTripConstructor
from ruamel.yaml.error import YAMLError

from growable import limits
from growable.errors import PolicyError, Refused
from growable.formatting import format_suggestion
from growable.paths import get_display_path
from growable.policy.schema import Policy

MAX_QUOTED_CHARS = 60  # of an invalid value in an error message
SETTING_SYNONYMS = {
    **dict.fromkeys(("lr", "rate"), "learning_rate"),
    **dict.fromkeys(("hidden_size", "hidden", "units", "nodes", "size"), "width"),
    **dict.fromkeys(("seq_len", "seq_length", "sequence_length", "bptt", "context"), "window"),
    "wd": "weight_decay",
}

KeyPath = Sequence[str | int]


@dataclass(frozen=True)
class Document[Settings]:
    path: Path
    text: str
    tree: Any  # ruamel.yaml's round-trip tree, with line numbers
    policy: Settings

    def create_error(self, key_path: KeyPath, cause: str, setting: str | None = None) -> PolicyError:
        return PolicyError(get_display_path(self.path), _locate_key(self.tree, key_path)[0], cause, setting)

    @contextmanager
    def locate_errors(self, *key_path: str) -> Generator[None]:
        """Re-raise a `Refused` error with the file, line and name of the setting at `key_path`."""
        try:
            yield
        except Refused as error:
            raise self.create_error(key_path, str(error), ".".join(key_path)) from None


PolicyDocument = Document[Policy]


def _create_error(path: Path, line: int, cause: str) -> PolicyError:
    return PolicyError(get_display_path(path), line, cause)


def read_policy_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limits.MAX_POLICY_BYTES + 1)
    except OSError as error:
        raise Refused(f"{get_display_path(path)}: {error.strerror}.") from None


def decode_policy(content: bytes, path: Path) -> str:
    if len(content) > limits.MAX_POLICY_BYTES:
        raise _create_error(path, 1, f"the file is larger than {limits.MAX_POLICY_BYTES // 1024} kB, a policy's limit.")
    try:
        return content.decode("utf-8")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _create_error(path, line, "this is not UTF-8 text. Save the policy as UTF-8.") from None


def read_policy_text(path: Path) -> str:
    return decode_policy(read_policy_bytes(path), path)


def parse_document[Model: BaseModel](model: type[Model], text: str, path: Path, tree: Any = None) -> Document[Model]:
    tree = load_yaml_tree(text, path) if tree is None else tree
    try:
        return Document(path, text, tree, model.model_validate(_to_builtin_types(tree)))
    except ValidationError as error:
        line, cause = _format_validation_error(tree, error.errors(include_url=False), model)
        raise _create_error(path, line, f"{cause}{_get_syntax_hint(text, line)}") from None


def _get_syntax_hint(text: str, error_line: int) -> str:
    """Return a hint about an invisible or misleading typo near `error_line`, or an empty string."""
    lines = [re.sub(r""" #.*|^#.*|"[^"]*"|'[^']*'""", "", line) for line in text.splitlines()]
    for number, line in enumerate(lines, 1):
        if space := re.search(r"[^\S \t]", line):
            space_name = unicodedata.name(space[0], "non-ASCII space").lower()
            return f" Line {number} has a {space_name}; type a plain space instead."
    for number, line in list(enumerate(lines, 1))[max(0, error_line - 2) : error_line + 1]:
        if re.match(r" *\t\s*\S", line):
            return f" Line {number} is indented with a tab; use spaces."
        if pair := re.search(r"(?:^|[{,])\s*([a-z_]{2,}):([^\s/\\,}]+)", line):
            return f' Line {number} needs a space after the colon: "{pair[1]}: {pair[2]}".'
    return ""


class _LocatingConstructor(RoundTripConstructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """Add the source position to the error for a value that does not match its explicit or implicit tag."""
        try:
            return super().construct_object(node, deep)
        except YAMLError:
            raise
        except Exception:
            value = f'"{node.value[:MAX_QUOTED_CHARS]}"' if isinstance(node.value, str) else "this"
            problem = f"{value} is not a valid {str(node.tag).rpartition(':')[2]}"
            raise ConstructorError(problem=problem, problem_mark=node.start_mark) from None


def load_yaml_tree(text: str, path: Path) -> Any:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    try:
        _check_limits(text, path)
        yaml = YAML()
        yaml.Constructor = _LocatingConstructor
        tree = yaml.load(text)
    except Refused:
        raise
    except Exception as error:  # ruamel.yaml also raises built-in exception types
        line, cause = _format_yaml_error(error, text)
        raise _create_error(path, line, f"{cause}.{_get_syntax_hint(text, line)}") from None
    if not isinstance(tree, dict):
        problem = "empty" if tree is None else "not a set of `key: value` lines"
        raise _create_error(path, 1, f"the policy is {problem}.{_get_syntax_hint(text, 1)}")
    return tree


def _format_yaml_error(error: Exception, text: str) -> tuple[int, str]:
    """Return the line number and the cause of an error from ruamel.yaml."""
    cause = str(getattr(error, "problem", None) or error).split("\n")[0].split(" with value")[0]
    context_mark = getattr(error, "context_mark", None)
    if context_mark and "flow" in str(getattr(error, "context", "")):
        return context_mark.line + 1, f"a bracket opened here is not closed properly ({cause})"
    if problem_mark := getattr(error, "problem_mark", None):
        return problem_mark.line + 1, cause
    return text.count("\n", 0, getattr(error, "position", 0)) + 1, cause


def _check_limits(text: str, path: Path) -> None:
    """Check the nesting depth and the value count on the parser's event stream, before any tree is built."""
    open_collections: list[tuple[str | None, int]] = []  # (anchor, `value_count` at the collection's start)
    anchor_sizes: dict[str | None, int] = {}
    value_count = 0
    for event in YAML().parse(text):
        value_count += anchor_sizes.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            anchor_sizes[event.anchor] = limits.MAX_POLICY_VALUES  # an alias to an open collection is recursive
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        if value_count > limits.MAX_POLICY_VALUES:
            exceeded_limit = f"{limits.MAX_POLICY_VALUES:,} values"
        elif len(open_collections) > limits.MAX_POLICY_DEPTH:
            exceeded_limit = f"{limits.MAX_POLICY_DEPTH} levels of nesting"
        else:
            continue
        raise _create_error(path, event.start_mark.line + 1, f"more than {exceeded_limit}, a policy's limit.")


def _to_builtin_types(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {str(key): _to_builtin_types(value) for key, value in tree.items()}
    return [_to_builtin_types(value) for value in tree] if isinstance(tree, list) else tree


def _locate_key(tree: Any, key_path: KeyPath) -> tuple[int, list[str]]:
    """Return the line number of `key_path`, and its keys without the components that pydantic adds for unions."""
    line = 1
    keys = []
    for component in key_path:
        matches = [key for key in tree if str(key) == component] if isinstance(tree, dict) else []
        if matches:
            key_positions = getattr(getattr(tree, "lc", None), "data", None) or {}  # zero-based; lacks merged keys
            if matches[0] in key_positions:
                line = key_positions[matches[0]][0] + 1
            tree = tree[matches[0]]
            keys.append(str(component))
    return line, keys


def _format_validation_error(tree: Any, errors: list[ErrorDetails], model: type[BaseModel]) -> tuple[int, str]:
    """Return the line number and the cause of the most informative of pydantic's `errors`."""
    # A misspelled key also causes a "missing" error, and an invalid number also fails the `auto` literal.
    error = min(errors, key=lambda error: (error["type"] != "extra_forbidden", error["type"] == "literal_error"))
    line, keys = _locate_key(tree, error["loc"])
    name = ".".join(keys)
    value = error["input"]
    if error["type"] == "extra_forbidden":
        valid_names = _list_setting_names(model, keys[:-1])
        synonym = SETTING_SYNONYMS.get(keys[-1].lower(), "")
        hint = format_suggestion(synonym if synonym in valid_names else keys[-1], valid_names)
        return line, f"{name or 'An empty key'} is not a setting.{hint}"
    if error["type"] == "missing":
        return line, f"{'.'.join([*keys, str(error['loc'][-1])])} is missing."
    cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] in ("model_type", "dict_type"):
        cause = "should hold settings" + (", such as {width: 256}" if keys[0] == "layers" else "")
    elif error["type"] == "too_long":
        cause = f"has {len(value)} entries, and the limit is {error['ctx']['max_length']}"
    elif error["type"] in ("too_short", "string_too_short"):
        cause = "should not be empty"
    literal_errors = [other for other in errors if other["type"] == "literal_error" and other is not error]
    if any(_locate_key(tree, other["loc"])[1] == keys for other in literal_errors):
        cause += ", or auto"
    if isinstance(value, dict | list) or "[key]" in error["loc"]:
        return line, f"{name} {cause}."
    return line, f"{name} {cause}; it is {_format_value(value)}."


def _format_value(value: object) -> str:
    if value is None:
        return "empty"
    return f'the text "{value[:MAX_QUOTED_CHARS]}"' if isinstance(value, str) else str(value)[:MAX_QUOTED_CHARS]


def get_section_model(annotation: Any) -> type[BaseModel] | None:
    """Return the pydantic model inside the type `annotation`, if it has one."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(get_section_model, get_args(annotation))), None)


def _list_setting_names(model: type[BaseModel], keys: list[str]) -> list[str]:
    for key in keys[:1] if keys[:1] == ["layers"] else keys:
        model = get_section_model(model.model_fields[key].annotation) or model
    return list(model.model_fields)
