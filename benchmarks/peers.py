"""One of growable's peers on one table, as a process of its own. It prints its error on the last rows as JSON.

    python -m benchmarks.peers MODEL TABLE HORIZON VALIDATION_ROWS TEST_ROWS SEASON

The table has a column `date`, and the others are all forecast. Missing values are filled from before, and not scored.
"""

import json
import logging
import sys
import warnings

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

STEPS = 300


def forecast_with_ridge(frame, horizon, validation, test, season):
    """One linear map for all columns, from the latest values less their mean. Validation chooses the settings."""
    values, best = frame.drop(columns="date").to_numpy().T, (np.inf, None)
    for length in (season, 2 * season, 4 * season, 14 * season):
        if 2 * length + horizon > len(frame) - validation - test:
            continue
        windows = sliding_window_view(values, length + horizon, 1)
        mean = windows[..., :length].mean(2, keepdims=True)
        x, y = windows[..., :length] - mean, windows[..., length:] - mean
        x, end = (
            np.concatenate([x, np.full_like(mean, values[:, : -test - validation].std())], 2),
            windows.shape[1] - test,
        )
        fitted_x, fitted_y = (z[:, : end - validation].reshape(-1, z.shape[2]) for z in (x, y))
        normal, moments, validation_rows = (
            fitted_x.T @ fitted_x,
            fitted_x.T @ fitted_y,
            slice(end - validation + horizon - 1, end),
        )
        for strength in (1e-4, 1e-3, 1e-2, 0.1, 1):
            weights = np.linalg.solve(normal + strength * normal.diagonal().mean() * np.eye(length + 1), moments)
            if (error := np.square(x[:, validation_rows] @ weights - y[:, validation_rows]).mean()) < best[0]:
                best = error, (x[:, end + horizon - 1 :] @ weights + mean[:, end + horizon - 1 :])
    return best[1]


def forecast_with_neuralforecast(name, frame, horizon, validation, test, season):
    from neuralforecast import NeuralForecast, models

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "accelerator": "cpu"}
    model = getattr(models, name)(h=horizon, input_size=2 * max(horizon, season), max_steps=STEPS, **quiet)
    long = frame.melt("date", var_name="unique_id", value_name="y").rename(columns={"date": "ds"})
    runner = NeuralForecast([model], pd.infer_freq(frame["date"]))
    results = runner.cross_validation(long, n_windows=None, val_size=validation, test_size=test)
    by_column = dict(list(results.sort_values(["cutoff", "ds"]).groupby("unique_id")))
    return np.stack([by_column[column][name].to_numpy().reshape(-1, horizon) for column in frame.columns[1:]])


def main(name, path, *numbers):
    frame, (horizon, _, test, _) = pd.read_csv(path, parse_dates=["date"]), (sizes := list(map(int, numbers)))
    filled = frame.ffill().bfill()
    forecasts = (
        forecast_with_ridge(filled, *sizes) if name == "ridge" else forecast_with_neuralforecast(name, filled, *sizes)
    )
    errors = forecasts - sliding_window_view(frame.drop(columns="date").to_numpy().T[:, -test:], horizon, 1)
    print(json.dumps({"mse": np.nanmean(errors**2), "mae": np.nanmean(np.abs(errors))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
