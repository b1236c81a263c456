"""The hyperparameters of one training step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepHyperparameters:
    optimizer: str = "muon"
    learning_rate: float = 0.01
    weight_decay: float = 0.0  # decoupled weight decay, per unit of learning rate
    dropout: float = 0.0
    clip_norm: float | None = 1.0
    clip_value: float | None = None
    averaging_weight: float = 1.0  # interpolation weight of the current weights in their moving average
    embedding_learning_rate: float = 0.1  # learning rate of sparse embeddings
    # At the end of a data partition, the fraction of the oldest partition's updates to subtract.
    forgetting_fraction: float = 0.0
    batch_size: int = 64  # sequences per batch
    window: int = 32  # truncation length of backpropagation, in timesteps
    timesteps_per_batch: float = 2048  # timesteps in a typical batch; the summed loss is divided by it
    is_stateful: bool = True  # whether each sequence continues the one at the same index of the previous batch
    precision: str = "auto"
    seed: int = 0
