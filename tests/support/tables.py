"""Synthetic tables with a known structure, and policies for them."""

import numpy as np
import pandas as pd


def generate_load_table(row_count=900, seed=0, start="2024-01-01"):
    """Return hourly rows.

    `load` depends on the time of day, on `heat` six hours earlier and on `sale`, but not on `noise` or `sky`.
    """
    heat, noise, sale, sky, error = (np.random.default_rng([seed, i]) for i in range(5))
    hours = np.arange(row_count)
    heat = heat.normal(size=row_count + 6)
    frame = pd.DataFrame({"date": pd.date_range(start, periods=row_count, freq="h"), "heat": heat[6:]})
    frame["noise"] = noise.normal(size=row_count)
    frame["sale"] = (sale.random(row_count) < 0.2) * 1
    frame["sky"] = sky.choice(["clear", "rain", "=fog"], row_count)
    frame["load"] = (
        100 + 10 * np.sin(hours * np.pi / 12) + 4 * heat[:-6] + 8 * frame["sale"] + error.normal(size=row_count)
    )
    frame["flow"] = 3 * np.cos(hours * np.pi / 12) + frame["noise"] / 4
    return frame.round(dict.fromkeys(("heat", "noise", "load", "flow"), 3))


def save_table(home, frame, name="load.csv"):
    return home.write(name, frame.to_csv(index=False))


def write_series_policy(home, layers=None, to=None, training=None, sections=None, **data):
    data = {"train": "../load.csv", "predict": "load", "horizon": 6, **data}
    training = {"batch": "auto", "window": "auto", **(training or {})}
    return home.write_policy(layers or {"lower": 12}, to, data, training, **(sections or {}))


def get_forecast_array(rows, **filters):
    matching_rows = [row for row in rows if all(row[key] == value for key, value in filters.items())]
    return np.array([[row[key] for key in ("forecast", "low", "high")] for row in matching_rows])
