"""The input encoding, readout and loss of a forecasting network, which corrects a baseline and adds an interval."""

import torch
from torch import Tensor
from torch.nn import functional as F

from growable.model.architecture import READOUT, get_bias_key, get_connection_key
from growable.model.forward import (
    DropoutFunction,
    FunctionalModel,
    LayerOutput,
    RecurrentState,
    concatenate_tensors,
    get_layer_inputs,
)

# A batch's targets are (timesteps, windows, the fields below, horizon), with errors in `BaselineModel.loss_unit`.
RESIDUAL_INDEX = 0  # the baseline's error
WEIGHT_INDEX = 1  # the step's weight in the loss
SCALE_INDEX = 2  # the baseline's typical error
FIRST_TERM_INDEX = 3  # from here on, one field for each of `FeatureLayout.term_names`

TAIL_PROBABILITY = 0.1  # on each side of the interval
INVERSE_SOFTPLUS_ONE = 0.5413
INTERVAL_LOSS_WEIGHT = 0.3  # in the gradient only


def apply_readout(
    network: FunctionalModel, layer_outputs: dict[str, LayerOutput], dropout: DropoutFunction | None = None
) -> Tensor:
    producers = get_layer_inputs(network.architecture.readout, layer_outputs, dropout)
    weight = concatenate_tensors([network.weights[get_connection_key(READOUT, name)] for name in producers])
    inputs = concatenate_tensors([output.expand_to_timesteps() for output in producers.values()])
    return F.linear(inputs, weight, network.weights[get_bias_key(READOUT)]).float()


def compute_outputs(network: FunctionalModel, inputs: Tensor) -> Tensor:
    """Run `network` from a zero recurrent state, and return the readout's outputs on the CPU."""
    inputs = inputs.to(next(iter(network.weights.values())).device, network.dtype)
    return apply_readout(network, network(inputs, RecurrentState())[0]).cpu()


def compute_corrections(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the correction of the baseline, and the raw lower and upper interval widths, each (..., horizon)."""
    horizon = targets.shape[-1]
    term_weights = outputs[..., horizon:].unflatten(-1, (3, -1))
    correction, raw_lower, raw_upper = (term_weights @ targets[..., FIRST_TERM_INDEX:, :]).unbind(-2)
    return correction + targets[..., SCALE_INDEX, :] * outputs[..., :horizon], raw_lower, raw_upper


def to_interval_width(raw_width: Tensor) -> Tensor:
    """Return the distance to an interval bound, in typical errors. It is 1 at zero and grows at most linearly."""
    return F.softplus(raw_width + INVERSE_SOFTPLUS_ONE)


def from_interval_width(width: Tensor) -> Tensor:
    return width.expm1().log() - INVERSE_SOFTPLUS_ONE


class ForecastHead:
    @staticmethod
    def encode_inputs(network: FunctionalModel, inputs: Tensor) -> Tensor:
        return inputs.to(network.dtype)

    @staticmethod
    def get_embedding_rows(inputs: Tensor) -> dict[str, Tensor]:
        return {}

    @staticmethod
    def compute_summed_loss(
        network: FunctionalModel,
        layer_outputs: dict[str, LayerOutput],
        targets: Tensor,
        loss_mask: Tensor,
        dropout: DropoutFunction | None = None,
    ) -> Tensor:
        """Return the summed absolute error. Its gradient also includes the pinball loss of the interval bounds."""
        correction, *raw_widths = compute_corrections(apply_readout(network, layer_outputs, dropout), targets)
        lower_width, upper_width = (targets[..., SCALE_INDEX, :] * to_interval_width(raw) for raw in raw_widths)
        error = targets[..., RESIDUAL_INDEX, :] - correction
        weight = targets[..., WEIGHT_INDEX, :] * loss_mask[..., None]
        with torch.no_grad():
            lower_slope, upper_slope = (
                (TAIL_PROBABILITY - is_outside.float()) * weight * INTERVAL_LOSS_WEIGHT / TAIL_PROBABILITY
                for is_outside in (error < -lower_width, error > upper_width)
            )
        interval_loss = (lower_slope * lower_width + upper_slope * upper_width).sum()
        return (error.abs() * weight).sum() + (interval_loss - interval_loss.detach())

    @staticmethod
    def compute_losses(network: FunctionalModel, layer_outputs: dict[str, LayerOutput], targets: Tensor) -> Tensor:
        correction, _, _ = compute_corrections(apply_readout(network, layer_outputs), targets)
        error = targets[..., RESIDUAL_INDEX, :] - correction
        return (error.abs() * targets[..., WEIGHT_INDEX, :]).sum(-1)
