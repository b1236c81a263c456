"""The forecasting task's labels and training constants. This module does not import torch."""

from growable.training.early_stopping import EarlyStopping
from growable.training.task_spec import QUICK_EVALUATION_SIZE, TrainingSpec

SPEC = TrainingSpec(
    data_name="table",
    timestep_name="value",
    count_key="values",
    outputs_key="outputs",
    lookups_key="lookups",
    loss_unit="absolute error, scaled so that the better baseline has about 1",
    baselines={"last": "naive", "seasonal": "seasonal naive"},
    loss_resolution=0.005,
    model_selection=EarlyStopping(),
    learning_rate_scale=0.3,
    min_step_timesteps=1024,
    max_validation_timesteps=QUICK_EVALUATION_SIZE,
)
