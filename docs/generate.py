"""Write the generated documentation: api.md, and the settings tables in policy.md and forecasting.md."""

import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import growable
from growable.checkpoint.node_history import NodeHistory
from growable.lightning import TrackerCallback
from growable.nn.pretrained import CharacterModel
from growable.nn.pretrained_forecaster import SeriesModel
from growable.policy.json_schema import format_reference_table
from growable.tasks import get_policy_model

DOCS_DIRECTORY = Path(__file__).parent
GENERATED_BLOCK = re.compile(r"(<!-- begin generated: ./dev docs -->\n).*?(<!-- end generated -->)", re.DOTALL)
SECTION_HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n", re.MULTILINE)
LIST_SECTIONS = {"Args": "Parameters", "Attributes": "Attributes", "Raises": "Raises"}

# These classes have other members without an underscore, which serve other packages or Lightning.
PUBLIC_MEMBERS: dict[type, tuple[str, ...]] = {
    growable.LSTM: (
        "from_torch",
        "to_torch",
        "resize",
        "rewire",
        "insert",
        "remove",
        "add_inputs",
        "cull",
        "measure",
        "usefulness",
        "node_ids",
    ),
    growable.Outcome: ("exact", "carry"),
    growable.Tracker: ("steps", "last_rejection", "step", "snapshot", "rollback", "close"),
    CharacterModel: ("forward", "encode", "decode", "sample", "score"),
    SeriesModel: ("forward", "forecast", "score"),
}
RESULT_CLASSES = (CharacterModel, SeriesModel, NodeHistory)  # returned by public functions, and not in `__all__`
CONSTRUCTOR_MODULES = {growable.LSTM: "growable", growable.Tracker: "growable", TrackerCallback: "growable.lightning"}

API_INTRODUCTION = """\
# API reference

<!-- `./dev docs` generates this page from the docstrings. -->

[Your own model](own-models.md), [The library](library.md) and [Experiments](experiments.md#from-python) have examples.
`load` returns a [`CharacterModel`](#charactermodel) or a [`SeriesModel`](#seriesmodel), and `node_history` a
[`NodeHistory`](#nodehistory).

## Functions"""


def iterate_public_api() -> Iterator[tuple[str, Any]]:
    """Yield the name and the object of each function, class and member, in the order of the page."""
    exports = [getattr(growable, name) for name in growable.__all__]
    for function in filter(inspect.isfunction, exports):
        yield function.__name__, function
    classes = [*filter(inspect.isclass, exports), TrackerCallback, *RESULT_CLASSES]
    for cls in sorted(classes, key=lambda cls: issubclass(cls, Exception)):
        yield cls.__name__, cls
        for member_name in PUBLIC_MEMBERS.get(cls, ()):
            yield f"{cls.__name__}.{member_name}", getattr(cls, member_name)


def get_parameters(target: Any) -> list[inspect.Parameter] | None:
    """Return the parameters without `self` and annotations, or None if users never call `target`."""
    if not inspect.isfunction(target) and target not in CONSTRUCTOR_MODULES:
        return None
    parameters = inspect.signature(target, annotation_format=Format.STRING).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]


def parse_docstring(target: Any) -> tuple[str, dict[str, str]]:
    """Return the description of a Google-style docstring, and the dedented text of each section by its heading."""
    description, *parts = SECTION_HEADING.split(inspect.cleandoc(target.__doc__ or ""))
    sections = {heading: textwrap.dedent(text).strip() for heading, text in zip(parts[::2], parts[1::2])}
    return description.strip(), sections


def parse_items(section: str) -> list[tuple[str, str]]:
    """Return the name and the description of each `name: description` item, which may continue on indented lines."""
    items = [" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", section) if item]
    return [(name, description) for name, _, description in items]


def format_signature(name: str, target: Any, parameters: list[inspect.Parameter]) -> str:
    prefix = "" if "." in name else CONSTRUCTOR_MODULES.get(target, "growable") + "."
    signature = inspect.Signature(parameters).format(max_width=110 - len(prefix + name))
    signature = signature.replace("<built-in function warn>", "warnings.warn")
    return f"```py\n{prefix}{name}{signature}\n```"


def format_entry(name: str, target: Any) -> str:
    blocks = [f"## {name}" if inspect.isclass(target) else f"### {name}"]
    parameters = get_parameters(target)
    if parameters is not None:
        blocks.append(format_signature(name, target, parameters))
    description, sections = parse_docstring(target)
    blocks.append(f"*Property.* {description}" if isinstance(target, property) else description)
    for heading, text in sections.items():
        if heading in LIST_SECTIONS:
            blocks.append(f"**{LIST_SECTIONS[heading]}**")
            blocks.append("\n".join(f"- `{item}`: {meaning}" for item, meaning in parse_items(text)))
        else:
            blocks.append(f"**{heading}:** {text}")
    return "\n\n".join(blocks)


def insert_table(path: Path, table: str) -> str:
    """Return the text of `path` with `table` in its generated block."""
    page, block_count = GENERATED_BLOCK.subn(lambda match: f"{match[1]}{table}\n{match[2]}", path.read_text("utf-8"))
    if block_count != 1:
        raise ValueError(f"{path} must have one generated block; found {block_count}.")
    return page


def generate_pages() -> dict[Path, str]:
    """Return the up-to-date text of each page that has generated content."""
    entries = [format_entry(name, target) for name, target in iterate_public_api()]
    series_rows = format_reference_table(get_policy_model("series")).splitlines()
    series_table = "\n".join([*series_rows[:2], *(row for row in series_rows if row.startswith("| `data."))])
    tables = {
        DOCS_DIRECTORY / "policy.md": format_reference_table(get_policy_model()),
        DOCS_DIRECTORY / "forecasting.md": series_table,
    }
    pages = {path: insert_table(path, table) for path, table in tables.items()}
    return pages | {DOCS_DIRECTORY / "api.md": "\n\n".join([API_INTRODUCTION, *entries]) + "\n"}


if __name__ == "__main__":
    for page_path, page_text in generate_pages().items():
        page_path.write_text(page_text, encoding="utf-8")
