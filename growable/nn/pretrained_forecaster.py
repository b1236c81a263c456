"""The model that `growable.load` returns for a forecasting run."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import narwhals as nw
from torch import Tensor

from growable.data.files import find_files
from growable.data.table_reader import Source
from growable.data.tables.frames import Frame
from growable.model.state import ModelState
from growable.nn.hidden_state import LSTMState
from growable.nn.pretrained import PretrainedModel
from growable.tasks.series.inference import forecast_table, read_table, score_table
from growable.tasks.series.model import Forecaster
from growable.tasks.series.table import SeriesTable


class SeriesModel(PretrainedModel):
    """A forecasting run's model, as `growable.load` returns it.

    Attributes:
        lstm: The recurrent layers, as a `growable.LSTM`.
        readout: The `nn.Linear` that reads the output of `lstm`.
        columns: The names of the target columns.
        horizon: The number of timesteps that a forecast covers.
    """

    def __init__(
        self,
        forecaster: Forecaster,
        model_state: ModelState,
        list_training_files: Callable[[], list[Path]],
        encoding: str,
    ) -> None:
        super().__init__(model_state)
        self._forecaster = forecaster
        self._list_training_files = list_training_files
        self._encoding = encoding
        self.columns = forecaster.layout.targets
        self.horizon = forecaster.layout.horizon

    def forward(self, inputs: Tensor, state: LSTMState | None = None) -> tuple[Tensor, LSTMState]:
        """Run the network alone, without the feature extraction and post-processing of `forecast`.

        Args:
            inputs: The features, of shape (time, batch, `lstm.input_size`).
            state: The state that the previous call returned, or None to start without context.

        Returns:
            The readout's raw outputs, and the new state.

        Raises:
            Refused: If `inputs` or `state` has the wrong shape.
        """
        outputs, state = self.lstm(inputs, state)
        return self.readout(outputs), state

    def forecast(self, table: Any = None) -> Any:
        """Forecast the `horizon` timesteps after the end of a table, with the current weights.

        Args:
            table: A pandas or polars frame, or a file's path. Defaults to the current content of the run's data.

        Returns:
            The rows that `growable forecast` prints: a frame of the same library if `table` is a frame, and
            otherwise a list of dicts.

        Raises:
            Refused: If `table` cannot be read or lacks a column that the model needs.
        """
        frame, series_table, name = self._read_table(table)
        forecast = forecast_table(self._forecaster, self._get_model_state().to_functional_model(), series_table, name)
        for message in forecast.warnings:
            warnings.warn(message, stacklevel=2)
        columns = forecast.to_columns(as_text=False)
        if frame is None:
            return [dict(zip(columns, row)) for row in zip(*columns.values())]
        if "group" in columns:  # restore the caller's group values, so that the frames can be joined
            group_values = frame.get_column(str(self._forecaster.column_spec.group)).unique()
            values_by_name = dict(
                zip((str(value).strip().lower() for value in group_values.to_list()), group_values.to_list())
            )
            if group_values.dtype != nw.String:
                columns["group"] = [values_by_name.get(name.lower(), name) for name in columns["group"]]
        return nw.from_dict(columns, backend=frame.implementation).to_native()

    def score(self, table: Any = None, last: int | None = None) -> dict[str, Any]:
        """Backtest the current weights on a table.

        Args:
            table: A pandas or polars frame, or a file's path. Defaults to the current content of the run's data.
            last: The number of final timesteps to score, as with `growable score --last`.

        Returns:
            The fields that `growable score --json` prints.

        Raises:
            Refused: If `table` cannot be read or lacks a column that the model needs.
        """
        _, series_table, name = self._read_table(table)
        return score_table(self._forecaster, self._get_model_state().to_functional_model(), series_table, last, name)

    def _read_table(self, table: Any) -> tuple[Frame | None, SeriesTable, str]:
        frame = None
        inputs: Sequence[Source]
        if table is None:
            inputs = self._list_training_files()
        elif isinstance(table, str | Path):
            inputs = find_files([str(table)], Path.cwd())
        else:
            frame = Frame(table)
            inputs = [frame]
        series_table, messages = read_table(self._forecaster, inputs, self._encoding)
        for message in messages:
            warnings.warn(message, stacklevel=3)
        return frame, series_table, str(inputs[-1])
