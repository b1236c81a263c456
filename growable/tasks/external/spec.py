"""The units and labels of a Tracker's run. This module does not import torch."""

from growable.training.task_spec import TaskSpec

SPEC = TaskSpec(
    data_name="data",
    timestep_name="step",
    count_key="steps",
    outputs_key="outputs",
    lookups_key="lookups",
    loss_unit="the unit of your own loss",
    baselines={},
    loss_resolution=0.001,
)
