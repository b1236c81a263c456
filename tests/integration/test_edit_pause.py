"""The work that is done while training waits for an edit."""

import pytest

from growable.training import state
from growable.training.evaluation import compute_mean_loss


@pytest.mark.parametrize(("width", "is_sampled"), [(240, True), (160, False)], ids=["exact", "lossy"])
def test_an_exact_edit_scores_a_sample_and_apply_reports_the_full_loss(home, monkeypatch, width, is_sampled):
    home.write_policy({"lower": 200}, phrases=False)
    full_loss = home("run", "bard", "--steps", 5)["validation_loss"]
    validation_size = len(home.load_state().task.validation)
    timestep_counts = []

    def count_timesteps(task, model, batches):
        timestep_counts.append(sum(int(batch.loss_mask.sum()) for batch in batches))
        return compute_mean_loss(task, model, batches)

    monkeypatch.setattr(state, "compute_mean_loss", count_timesteps)
    home.write_policy({"lower": width}, phrases=False)
    result = home("apply")
    assert (max(timestep_counts[:2]) < validation_size / 3) == is_sampled
    assert result["loss_before"] == pytest.approx(full_loss, abs=1e-6)
