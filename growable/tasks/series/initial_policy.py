"""Generates the initial policy file for a table. This module does not import torch."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from growable.data.files import find_files
from growable.data.table_reader import open_table
from growable.errors import Refused
from growable.paths import RunPaths
from growable.policy.schema import AUTO_LAYERS_TEMPLATE
from growable.tasks.series.parsing import infer_column_roles
from growable.tasks.series.schema import SeriesData

POLICY_TEMPLATE = """\
# Edit and save this file during training: the run applies each change, and reads rows that are appended.
# `growable plan` shows what a change would do, and `growable rollback` undoes one.

data:
  train: {train}
  mode: series
  encoding: {encoding}
  {time}
  predict: {predict}
  inputs: {inputs}   # past covariates{others}
  known: {known}   # known-future covariates
  {group}
  horizon: {horizon}   # steps ahead

{layers}
training:
  learning_rate: auto
  window: auto   # timesteps in each training sequence

snapshots: {{every: 5m, keep: {{last: 10, hourly: 24, daily: 30}}}}
"""
LAYERS_TEMPLATE = """\
layers:   # bottom to top; or `layers: auto` to grow the network automatically
  lower: {width: 64}
  # upper: {width: 64}
"""


def _inherit_settings(data: SeriesData, earlier: Mapping[str, Any], header: Sequence[str]) -> SeriesData:
    inherited: dict[str, Any] = {"horizon": earlier["horizon"]} if "horizon" in earlier else {}
    if earlier.get("group") in header:
        inherited["group"] = earlier["group"]
    for key in ("predict", "inputs", "known"):
        inherited[key] = [column for column in earlier.get(key, ()) if column in header and column not in data.predict]
    return data.model_copy(update={key: value for key, value in inherited.items() if key not in data.model_fields_set})


def create_series_policy(run: RunPaths, settings: Mapping[str, Any], auto: bool, earlier: Mapping[str, Any]) -> str:
    """Return the text of a policy for the `data` section in `settings`.

    A setting that is not given is taken from `earlier`, another run's `data` section, if the table has its columns.
    Otherwise it is inferred from the rows. With `auto`, the policy has `layers: auto`.
    """
    try:
        data = SeriesData.model_validate(settings)
    except ValidationError as error:
        raise Refused(f"The command {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
    paths = find_files(data.train, run.policy_path.parent, run.reserved_directories)
    with open_table(paths, data.encoding, None) as raw_table:
        data = _inherit_settings(data, earlier, raw_table.header)
        raw_table.check_columns([*data.time, *data.predict, data.group])
        roles = infer_column_roles(raw_table, data.time, [*data.predict, *data.inputs, *data.known, data.group or ""])
    data = data.model_copy(update={"time": list(roles.time), "predict": data.predict or list(roles.numeric)})
    other_columns = [column for column in (*roles.numeric, *roles.categorical) if column not in data.predict]

    def to_yaml(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    time_lines = (
        f"time: {to_yaml(data.time)}" if data.time else "# time: date   # none was detected; the row order is used"
    )
    if data.time_format:
        time_lines += f"\n  time_format: {to_yaml(data.time_format)}"
    return POLICY_TEMPLATE.format(
        train=to_yaml(data.train[0]),
        encoding=to_yaml(data.encoding),
        time=time_lines,
        predict=to_yaml(data.predict),
        inputs=to_yaml(data.inputs),
        known=to_yaml(data.known),
        others=f", such as {json.dumps(other_columns[:8])[1:-1]}" if other_columns else "",
        group=f"group: {to_yaml(data.group)}" if data.group else "# group: store   # if the table holds several series",
        horizon=data.horizon,
        layers=AUTO_LAYERS_TEMPLATE if auto else LAYERS_TEMPLATE,
    )
