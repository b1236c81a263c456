"""The policy schema of a text run, and the template of its initial policy."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from growable.policy.schema import AUTO_LAYERS_TEMPLATE, Auto, DataSettings, NonEmptyString, Policy
from growable.tasks.text.reader import TextReader
from growable.training.growth_planner import INITIAL_WIDTH

POLICY_TEMPLATE = """\
# Edit and save this file while the run goes on: the changes are applied to the live network.
# `growable plan` shows what a change would do, and `growable rollback` undoes one.

data:
  train: {train}
  validation: auto   # a held-out part of the text, renewed as it grows; or a file
  mode: {mode}   # stream: running text; lines: one item per line
{extra_settings}  encoding: {encoding}

{layers}
phrases: auto   # or false: n-gram embeddings for frequent character sequences

training:
  optimizer: muon   # or adamw, adagrad
  learning_rate: auto
  batch: auto   # sequences per step
  window: auto   # truncated backpropagation length, in characters
  dropout: auto   # auto rises as the run starts to overfit

# cull: {{every: 500 steps, fraction: 0.02}}   # replace the least useful nodes with new ones
snapshots: {{every: 5m, keep: {{last: 10, hourly: 24, daily: 30}}}}
"""
LAYERS_TEMPLATE = """\
layers:   # bottom to top; or `layers: auto` to let the run design itself
  lower: {{width: {0}}}   # best for the first seconds; a run of minutes gains from 256 to 512
  # drift: {{width: 256, every: 8}}   # slow: ticks once in 8 characters
  # hub: {{width: 16, super: true}}   # reads all before it, feeds all after it
  # upper: {{width: 256}}   # for a very wide layer, add `wiring: local`
"""


def create_text_policy(train: str, lines: bool, auto: bool, encoding: str, **data_settings: str | None) -> str:
    """Return a commented policy that trains on `train`. `data_settings` are extra keys of its `data` section."""
    return POLICY_TEMPLATE.format(
        train=json.dumps(train, ensure_ascii=False),
        extra_settings="".join(
            f"  {key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in data_settings.items() if value
        ),
        mode="lines" if lines else "stream",
        encoding=encoding if encoding.replace("-", "").isidentifier() else json.dumps(encoding),
        layers=AUTO_LAYERS_TEMPLATE if auto else LAYERS_TEMPLATE.format(INITIAL_WIDTH),
    )


class TextData(DataSettings):
    mode: Literal["stream", "lines"] = "stream"
    """`stream` for running text; `lines` for one item per line. Defaults to `lines` with `column` or `separator`."""
    column: NonEmptyString | None = None
    """The column to train on in CSV, TSV, Parquet or JSON Lines files. Each cell is an item or a paragraph."""
    separator: Annotated[str, Field(pattern=r"^\S([^\r\n]{0,98}\S)?$")] | None = None
    """Delimits multi-line items: a separator line such as `"%"`, `blank` (blank lines) or `file` (one per file)."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_lines(cls, value: Any) -> Any:
        has_items = isinstance(value, dict) and (value.get("column") or value.get("separator"))
        return {"mode": "lines", **value} if has_items else value

    @model_validator(mode="after")
    def _check_separator(self) -> Self:
        if self.separator and (self.column or not self.lines):
            raise ValueError("has a `separator`, which is only for `mode: lines` without a `column`")
        return self

    @property
    def reader(self) -> TextReader:
        return TextReader(self.encoding, self.lines, self.column, self.separator)

    @property
    def lines(self) -> bool:
        return self.mode == "lines"


class TextPolicy(Policy):
    """A growable policy: the network that you want, and how to train it."""

    task: ClassVar[str] = "text"

    data: TextData
    """The training text."""
    phrases: bool | Auto | None = None
    """N-gram embeddings for frequent character sequences: `auto` (the default for a new run), `true` or `false`."""

    @property
    def data_settings(self) -> object:
        return self.data, self.phrases


POLICY = TextPolicy
