"""A task's labels and training constants. This module does not import torch."""

import math
from dataclasses import dataclass

from growable.training.model_selection import ModelSelection

QUICK_EVALUATION_SIZE = 8192  # timesteps in an evaluation that is cheap enough to run often


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """What `status` and the report need in order to describe a run."""

    data_name: str  # such as "text"
    timestep_name: str  # such as "character"
    count_key: str  # short plural of `timestep_name`, in JSON keys and speeds
    outputs_key: str  # the JSON key of the output count
    lookups_key: str  # the JSON key of the row count of the sparse embeddings
    loss_unit: str
    baselines: dict[str, str]  # JSON key -> description, weakest first
    loss_resolution: float  # the smallest meaningful difference in loss; all loss thresholds are multiples of it

    @property
    def speed_key(self) -> str:
        return f"{self.count_key}_per_second"


@dataclass(frozen=True, kw_only=True)
class TrainingSpec(TaskSpec):
    """The spec of a task that the built-in trainer trains."""

    model_selection: ModelSelection
    learning_rate_scale: float = 1.0  # multiplies the `auto` learning rate
    min_step_timesteps: int = 256  # in an `auto` batch, however small the dataset
    max_validation_timesteps: float = math.inf  # that a full validation pass evaluates
