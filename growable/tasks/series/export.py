"""Exports a forecaster for use without growable. docs/export.md describes both formats."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from growable.model.decode import DecodeStep
from growable.model.forward import FunctionalModel
from growable.model.state import ModelState
from growable.tasks.export import write_onnx, write_safetensors
from growable.tasks.series.features import WindowData, compute_features, decode_forecasts, list_covariate_columns
from growable.tasks.series.model import Forecaster


class OnnxForecaster(nn.Module):
    """Feature computation, network and decoding as one graph. The names of its inputs are part of the format."""

    def __init__(self, forecaster: Forecaster, network: FunctionalModel) -> None:
        super().__init__()
        self.forecaster = forecaster
        self.decode_step = DecodeStep(network)
        self.lower_bounds = forecaster.lower_bounds

    def forward(self, values: Tensor, others: Tensor, step: Tensor, target: Tensor) -> Tensor:
        layout = self.forecaster.layout
        frequency = self.forecaster.column_spec.clock
        assert frequency is not None
        # As in `Windows.for_origins`, the window is aligned to fixed steps, so its last timesteps are unused.
        origin_timestep = layout.context + step % (layout.context * layout.stride) // layout.stride
        shift = (2 * layout.context - 1 - origin_timestep)[:, None] * layout.stride
        columns = torch.cat([F.pad(values, (0, layout.horizon), value=torch.nan)[:, None], others], 1)
        indices = (torch.arange(columns.shape[2]) + shift).clamp_max(columns.shape[2] - 1)
        columns = columns.gather(2, indices[:, None].expand_as(columns))
        steps = step[:, None] + (torch.arange(2 * layout.context) - origin_timestep[:, None]) * layout.stride
        data = WindowData(columns[:, 0], columns[:, 1:], layout.compute_calendar_features(frequency, steps), target)
        features = compute_features(data, layout, self.forecaster.baseline)

        state = {
            key: features.inputs.new_zeros(step.shape[0], size) for key, size in self.decode_step.state_sizes.items()
        }
        outputs = []
        for timestep_inputs in features.inputs.unbind():
            outputs.append(self.decode_step.run_timestep(timestep_inputs, state))
        forecasts = decode_forecasts(
            torch.stack(outputs), features, self.forecaster.baseline, self.lower_bounds[target]
        )
        return forecasts.gather(1, origin_timestep[:, None, None, None].expand(-1, 1, *forecasts.shape[2:]))[:, 0]


def export_forecaster(forecaster: Forecaster, state: ModelState, path: Path) -> None:
    layout = forecaster.layout
    network = state.to_functional_model()
    frequency = forecaster.column_spec.clock
    assert frequency is not None
    columns = list_covariate_columns(layout)
    description = {
        "targets": layout.targets,
        "columns": columns,
        "words": {
            column: categories for column, categories in forecaster.column_spec.words.items() if categories is not None
        },
        "history": layout.history_length,
        "horizon": layout.horizon,
        "clock": asdict(frequency),
        "layout": asdict(layout),
        "inputs": layout.input_names,
        "outputs": layout.output_names,
        "unit": forecaster.baseline.loss_unit,
    }
    metadata = {
        "growable_format": "2",
        "mode": "series",
        **{key: json.dumps(value) for key, value in description.items()},
    }
    if path.suffix == ".onnx":
        example_inputs = {
            "values": torch.ones(2, layout.history_length).double(),
            "others": torch.ones(2, len(columns), layout.history_length + layout.horizon).double(),
            "step": torch.zeros(2).long(),
            "target": torch.zeros(2).long(),
        }
        write_onnx(
            path, network, OnnxForecaster(forecaster, network), example_inputs, ["forecast"], metadata, optimize=False
        )
    else:
        baseline_tensors = {
            "blend/weights": forecaster.baseline.weights,
            "blend/sizes": forecaster.baseline.error_scales,
            "blend/floors": forecaster.lower_bounds,
        }
        write_safetensors(path, network, {**network.weights, **baseline_tensors}, metadata)
