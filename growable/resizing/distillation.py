"""Briefly trains an edited model to reproduce the original's outputs and activations."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from growable.model.state import WEIGHTS, create_generator
from growable.nn.transaction import ParameterTransaction
from growable.resizing.runner import ModelCall, ModelRunner
from growable.surgery.importance import MASK_MAGNITUDE
from growable.surgery.remap import NEW_NODE, NodeMapping

RELATIVE_LEARNING_RATE = 0.004  # the initial learning rate, relative to each parameter's RMS
ACTIVATION_LOSS_WEIGHT = 2.0  # relative to the loss on the model's outputs
DEFAULT_EPOCH_COUNT = 12  # if no duration is set, clamped to MIN_STEPS and MAX_STEPS
MIN_STEPS = 24
MAX_STEPS = 384
HOLDOUT_INTERVAL = 12  # one batch in this many is held out, to select the best weights
MAX_TARGET_VALUES = 1 << 28  # recorded from the original model


class Distiller[Key]:
    """Records the original model's outputs and activations, so create it before the edit.

    The nodes that remain give a target at every timestep, which a model with few outputs does not. `run_batch` returns
    a batch's outputs, and (timesteps, nodes) activations for each group of nodes, which a `Key` names.
    """

    def __init__(
        self, runner: ModelRunner, run_batch: Callable[[ModelCall], tuple[list[Tensor], dict[Key, Tensor]]]
    ) -> None:
        self.runner = runner
        self._run_batch = run_batch
        self._targets: list[tuple[list[Tensor], dict[Key, Tensor]]] = []
        value_count = 0
        for batch in runner.batches:
            with torch.no_grad():
                outputs, activations = run_batch(batch)
            self._targets.append((outputs, {key: tensor.half() for key, tensor in activations.items()}))
            value_count += sum(tensor.numel() for tensor in (*outputs, *activations.values()))
            if value_count > MAX_TARGET_VALUES:
                break

    def distil_parameters(
        self,
        transaction: ParameterTransaction,
        parameters: list[Tensor],
        mappings: Mapping[Key, NodeMapping],
        importance: Mapping[Key, Tensor],
        seconds: float | None,
    ) -> None:
        """Train `parameters` for `seconds`, or if None for `DEFAULT_EPOCH_COUNT` epochs.

        `importance` is that of the original nodes, and weights the loss on their activations.
        """
        initial_values = [weight.detach().clone() for weight in parameters]
        frozen = [weight for weight in parameters if not weight.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad_()
            compute_loss = partial(self._compute_loss, mappings=mappings, importance=importance)
            best_values = self._optimize_parameters(parameters, compute_loss, seconds)
        finally:
            _assign_parameters(parameters, initial_values)
            for parameter in frozen:
                parameter.requires_grad_(False)
        for parameter, value in zip(parameters, best_values):
            transaction.write_parameter(parameter, {WEIGHTS: value})

    def _optimize_parameters(
        self, parameters: list[Tensor], compute_loss: Callable[[int], Tensor], seconds: float | None
    ) -> list[Tensor]:
        start_time = time.monotonic()
        batch_count = len(self._targets)
        holdout_indices = range(batch_count - max(batch_count // HOLDOUT_INTERVAL, batch_count > 3), batch_count)
        order = torch.randperm(batch_count - len(holdout_indices), generator=create_generator(0)).tolist()
        step_count = min(max(DEFAULT_EPOCH_COUNT * len(order), MIN_STEPS), MAX_STEPS)
        master_weights = [
            weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True) for weight in parameters
        ]
        groups = [{"params": [weight], "rms": float(weight.square().mean().sqrt())} for weight in master_weights]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        best_values = master_weights
        best_loss = math.inf
        for step, batch_index in enumerate(cycle(order)):
            progress = (time.monotonic() - start_time) / seconds if seconds else step / step_count
            is_validation_due = holdout_indices and (progress >= 1 or not step % (MIN_STEPS + 2 * len(order)))
            if (
                is_validation_due
                and (holdout_loss := sum(float(compute_loss(holdout_index)) for holdout_index in holdout_indices))
                < best_loss
            ):
                best_values = [weight.clone() for weight in master_weights]
                best_loss = holdout_loss
            if progress >= 1:
                break
            with torch.enable_grad():
                gradients = torch.autograd.grad(compute_loss(batch_index), parameters, materialize_grads=True)
            for group, value, gradient in zip(optimizer.param_groups, master_weights, gradients):
                group["lr"] = RELATIVE_LEARNING_RATE * group["rms"] * min(1, (step + 1) / 8) * (1 - progress)
                value.grad = gradient.to(value, memory_format=torch.contiguous_format).contiguous()
            if torch.nn.utils.clip_grad_norm_(master_weights, 1.0).isfinite():
                optimizer.step()
                _assign_parameters(parameters, master_weights)
        return best_values

    def _compute_loss(
        self, batch_index: int, mappings: Mapping[Key, NodeMapping], importance: Mapping[Key, Tensor]
    ) -> Tensor:
        (outputs, activations) = self._run_batch(self.runner.batches[batch_index])
        (targets, target_activations) = self._targets[batch_index]
        pairs = [
            (actual.float(), expected.float())
            for actual, expected in zip(outputs, targets)
            if actual.shape == expected.shape
        ]
        squared_error = sum(
            torch.where(expected.abs() < MASK_MAGNITUDE, actual - expected, 0).square().sum()
            for actual, expected in pairs
        )
        loss = squared_error / (
            sum(torch.where(expected.abs() < MASK_MAGNITUDE, expected, 0).square().sum() for _, expected in pairs)
            + 1e-30
        )
        for key, values in activations.items():
            if len(values) == len(target_activations[key]):
                source_indices = mappings[key].source_indices
                is_kept = source_indices != NEW_NODE
                target = target_activations[key][:, source_indices[is_kept]].to(values)
                weight = importance[key][source_indices[is_kept]].to(values) / (target.var(0) + 1e-6)
                loss = loss + ACTIVATION_LOSS_WEIGHT * ((values[:, is_kept] - target).square().mean(0) * weight).sum()
        assert isinstance(loss, Tensor)
        return loss


@torch.no_grad()
def _assign_parameters(parameters: list[Tensor], values: list[Tensor]) -> None:
    for parameter, value in zip(parameters, values):
        parameter.copy_(value)
