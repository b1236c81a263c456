"""History features are causal."""

import numpy as np
import pytest
import torch

from growable.tasks.series.features import compute_history_features
from growable.tasks.series.layout import FeatureLayout


def list_tensors(history):
    *tensors, baselines, naive_forecasts = history
    return [*tensors, *baselines, *naive_forecasts.values()]


@pytest.mark.parametrize("seed", range(12))
def test_the_features_of_a_timestep_do_not_depend_on_later_values(seed):
    generator = np.random.default_rng(seed)
    season, stride, horizon = generator.integers(1, 9, 3).tolist()
    seasons = (season, 3 * season) if seed % 2 else (season,)
    layout = FeatureLayout(("y",), (), horizon, seasons, stride, patch=16, lags=8, context=3, waves=())
    values = torch.from_numpy(generator.normal(size=(4, layout.history_length)) + 1e6 * seed)
    values[generator.random(values.shape) < seed / 15] = torch.nan
    values[:, 0] = 1.0
    changed_values = values.clone()
    changed_values[:, layout.lookback + 2 * stride :] = 99.0  # after the third origin
    original = compute_history_features(values, layout, 6)
    changed = compute_history_features(changed_values, layout, 6)
    for expected, actual in zip(list_tensors(original), list_tensors(changed)):
        assert torch.equal(actual[:, :3], expected[:, :3])
        assert expected.isfinite().all()
    assert not torch.equal(original.patch[:, 3], changed.patch[:, 3])
