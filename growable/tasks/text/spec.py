"""The text task's labels and training constants. This module does not import torch."""

from growable.training.overfitting_guard import OverfittingGuard
from growable.training.task_spec import TrainingSpec

SPEC = TrainingSpec(
    data_name="text",
    timestep_name="character",
    count_key="chars",
    outputs_key="vocabulary",
    lookups_key="phrases",
    loss_unit="nats per character",
    baselines={"letter_frequency": "unigram", "letter_pair": "bigram"},
    loss_resolution=0.01,
    model_selection=OverfittingGuard(),
)
