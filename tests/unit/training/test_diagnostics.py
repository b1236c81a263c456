"""Diagnoses of synthetic learning curves."""

import pytest

from growable.tasks.text.spec import SPEC
from growable.training.diagnostics import diagnose_run
from growable.training.progress import Counters, DatasetSummary, Evaluation, LearningCurve, Progress

SUMMARY = DatasetSummary(baselines=dict(zip(SPEC.baselines, (3.1, 2.5))))


@pytest.mark.parametrize(
    ("losses", "kind"),
    [([1.8, 1.7, 1.6, 1.5], None), ([1.6, 1.501, 1.5, 1.5], "stopped improving"), ([2.5] * 4, "stuck")],
)
def test_a_diagnosis_distinguishes_progress_from_a_plateau(losses, kind):
    curve = LearningCurve(tuple(Evaluation(work, work, loss, loss) for work, loss in enumerate(losses, 1)))
    progress = Progress(Counters(timestep_count=10**7, work=4), curve=curve, dataset_summary=SUMMARY)
    diagnosis = diagnose_run(SPEC, progress, losses[-1], 4000)
    assert (diagnosis and diagnosis.kind) == kind


@pytest.mark.parametrize(("training_loss", "is_stuck"), [(1.9, False), (3.2, True)])
def test_the_untrained_validation_loss_alone_does_not_make_a_run_stuck(training_loss, is_stuck):
    progress = Progress(
        Counters(timestep_count=400_000, loss_sum=training_loss, loss_weight=1), dataset_summary=SUMMARY
    )
    assert (diagnose_run(SPEC, progress, 3.2, 200) is not None) == is_stuck
