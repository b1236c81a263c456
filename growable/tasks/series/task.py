"""Forecasting as a `Task`."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from growable.checkpoint.retention import ROLLING_SERIES_PREFIX
from growable.checkpoint.store import Arrays, Record
from growable.errors import Refused
from growable.model.architecture import INPUT, READOUT, Architecture, get_bias_key
from growable.model.forward import FunctionalModel, concatenate_tensors
from growable.model.state import ModelState
from growable.paths import RunPaths
from growable.policy.parser import PolicyDocument
from growable.serialization import decode_value
from growable.surgery.edits import Edit
from growable.surgery.importance import CalibrationBatch
from growable.surgery.operations import reshape_state
from growable.surgery.remap import NEW_NODE
from growable.tasks.series.calibration import estimate_margin_and_shift
from growable.tasks.series.display import create_panels, format_sparklines
from growable.tasks.series.features import MIN_OBSERVATIONS, BaselineModel, list_covariate_columns
from growable.tasks.series.grid import ColumnSpec
from growable.tasks.series.head import FIRST_TERM_INDEX, WEIGHT_INDEX
from growable.tasks.series.layout import FeatureLayout, FeatureName
from growable.tasks.series.loader import (
    LoadedTable,
    compute_data_signature,
    get_series_policy,
    get_source_key,
    load_table,
)
from growable.tasks.series.model import Forecaster, create_forecaster
from growable.tasks.series.spec import SPEC
from growable.tasks.series.split import (
    choose_validation_start,
    compute_overlap,
    copy_excerpt,
    copy_validation,
    find_training_stop,
)
from growable.tasks.series.table import SeriesTable
from growable.tasks.series.windows import (
    TimeRange,
    create_covering_windows,
    create_evaluation_windows,
    sample_training_windows,
)
from growable.training.evaluation import compute_mean_loss, compute_sequence_losses
from growable.training.state import TrainingState
from growable.training.task import Batch, DataCursor, PreviousData
from growable.training.task_spec import QUICK_EVALUATION_SIZE, TrainingSpec
from growable.training.thread_pool import get_pool_size, parallel_map

MAX_EVALUATED_VALUES = 1 << 22  # in the targets of the batches that are cached for evaluation
MAX_REFIT_STEPS = 1000  # a baseline fitted to fewer steps is refitted each time that the training rows have doubled

BaselineFitKey = tuple[int, int | str]  # the number of steps that the baseline was fitted to, and `data.season`


@dataclass(frozen=True, eq=False)
class SeriesTask(Forecaster):
    name: ClassVar[str] = "series"
    spec: ClassVar[TrainingSpec] = SPEC

    validation: TimeRange
    excerpt: TimeRange
    validation_start: int  # the first step that is held out
    end: int  # the step after the last that can be scored, so an isolated later row does not move it
    baseline_fit_key: BaselineFitKey
    _batch_cache: dict[tuple[str, int], list[Batch]] = field(default_factory=dict, init=False)

    @property
    def validation_id(self) -> str:
        identity = self.validation.id, self.baseline.loss_unit, self.layout.context
        return f"{ROLLING_SERIES_PREFIX}{zlib.crc32(repr(identity).encode()):08x}"

    @property
    def io_architecture(self) -> Architecture:
        """The readout also reads the inputs, so it contains a linear model."""
        empty = Architecture.create_empty(len(self.layout.input_names), len(self.layout.output_names))
        return replace(empty, readout=replace(empty.readout, reads=(INPUT,)))

    @property
    def max_evaluated_count(self) -> int:
        values_per_timestep = self.layout.horizon * (FIRST_TERM_INDEX + len(self.layout.term_names))
        return min(QUICK_EVALUATION_SIZE, max(512, MAX_EVALUATED_VALUES // values_per_timestep))

    def create_batches(
        self, examples: TimeRange, size: int | None, sequence_length: int = 0, warmup_length: int = 0
    ) -> list[Batch]:
        """`layout` determines the sequences, so `sequence_length` and `warmup_length` are ignored."""
        if not set(examples.targets) & set(self.layout.targets):  # an edit has replaced all of its targets
            examples = self.validation
        count = min(size or QUICK_EVALUATION_SIZE, self.max_evaluated_count)
        key = examples.id, count
        if (batches := self._batch_cache.get(key)) is None:
            blocks = create_evaluation_windows(examples, self.layout, count).split_into_blocks(self.layout)
            batches = [self.prepare_batch(examples, windows)[0] for windows in blocks]
            if count == self.max_evaluated_count and examples in (self.validation, self.excerpt):
                self._batch_cache[key] = batches
        return batches

    def get_passage(self, size: int, spread: bool, sample_from: ModelState | None = None) -> tuple[list[str], Batch]:
        """Return the first group's validation range, labelled with each timestep's time and last value."""
        layout = self.layout
        first_origins, last_origins = self.validation.bounds
        windows = create_covering_windows(layout, first_origins[:1], last_origins[:1], np.arange(1))
        windows = windows.select(np.flatnonzero(windows.start % layout.stride == last_origins[0] % layout.stride))
        windows = windows.select(slice(-max(1, size // layout.context), None))
        batch, features, _ = self.prepare_batch(self.validation, windows)
        origin_mask = windows.get_origin_mask(layout)
        times = self.validation.table.frequency.format_steps(windows.get_steps(layout)[origin_mask.numpy()])
        values = features.history.naive_forecasts["last"][origin_mask][:, 0].tolist()
        return [f"{time}: {value:.4g}; " for time, value in zip(times, values)], batch._replace(loss_mask=origin_mask.T)

    def adapt_network(self, network: ModelState, previous: Self, seed: int) -> tuple[ModelState, list[Edit]]:
        old, new = previous.layout, self.layout
        excerpt = replace(previous.excerpt, targets=tuple(target for target in old.targets if target in new.targets))

        def create_calibration_batches(_: ModelState) -> list[CalibrationBatch]:
            return [CalibrationBatch(batch.inputs, batch.loss_mask) for batch in previous.create_batches(excerpt, None)]

        source_indices = {
            INPUT: _map_feature_indices(old.input_names, new.input_names),
            READOUT: _map_feature_indices(old.output_names, new.output_names),
        }
        architecture = network.architecture.replace_task_axes(self.io_architecture)
        network = reshape_state(network, architecture, create_calibration_batches, seed, source_indices)[0]
        edits = _diff_layouts(old, new)
        if self.baseline_fit_key != previous.baseline_fit_key:
            edits.append(Edit("blend", "refit the linear baseline", exact=False))
        return network, edits

    def format_preview(self, network: ModelState, precision: str) -> str:
        return format_sparklines(self, network.to_functional_model(), self.validation)

    def calibrate_intervals(self, network: ModelState, calibrate: bool) -> float:
        batches = self.create_batches(self.validation, None)
        margin, shift = estimate_margin_and_shift(network.to_functional_model(), batches, self.validation)
        if calibrate:
            bound_indices = [self.layout.output_names.index((None, "one", bound)) for bound in ("low", "high")]
            network.weights[get_bias_key(READOUT)][bound_indices] += shift
        return margin

    def create_plots(self, model: FunctionalModel) -> list[dict[str, Any]]:
        return create_panels(self, model, self.validation)

    def compute_input_usefulness(self, model: FunctionalModel) -> dict[str, float]:
        layout = self.layout
        batches = self.create_batches(self.validation, None)
        means = torch.cat([batch.inputs[batch.loss_mask] for batch in batches]).mean(0)

        def compute_loss_without(column: str | None) -> float:
            input_mask = torch.tensor([column is None or name[0] != column for name in layout.input_names])
            kept_terms = [column is None or name[0] != column for name in layout.term_names]
            target_mask = torch.tensor([True] * FIRST_TERM_INDEX + kept_terms)[:, None]
            masked_batches = (
                Batch(inputs.where(input_mask, means), targets * target_mask, loss_mask)
                for inputs, targets, loss_mask in batches
            )
            return compute_mean_loss(self, model, masked_batches)

        full_loss = compute_loss_without(None)
        return {column: compute_loss_without(column) - full_loss for column in list_covariate_columns(layout)}

    def was_trained_on(self, table: SeriesTable) -> bool | None:
        """Return whether `table` contains this run's training rows, or None if it has no rows to compare."""
        overlap = compute_overlap(self.excerpt.table, table, self.layout.targets)
        return None if overlap is None else overlap > 0.5

    def get_leakage_warning(self, table: SeriesTable, last: int | None) -> str | None:
        """Return a warning if a score on each group's `last` steps would include training rows."""
        stops = table.last + 1
        starts = table.first if last is None else np.maximum(table.first, stops - last)
        trained_fraction = (np.minimum(stops, self.validation_start) - starts).clip(0).sum() / (stops - starts).sum()
        if not trained_fraction or not self.was_trained_on(table):
            return None
        warning = f"{trained_fraction:.0%} of these rows are training rows, so the score is optimistic."
        if table.end > self.validation_start:
            warning += f" The last {table.end - self.validation_start:,} steps are held out."
        return warning

    def to_source_task(self) -> Self:
        return replace(self, excerpt=self.validation)

    def compute_loss_on(self, source: Self, network: ModelState) -> float:
        model = source.adapt_network(network.to_averaged_state().copy("cpu"), self, 0)[0].to_functional_model()
        return compute_mean_loss(source, model, source.create_batches(source.validation, None))

    def pack(self) -> tuple[Record, Arrays]:
        record = {
            "layout": asdict(self.layout),
            "wanted": asdict(self.column_spec),
            "unit": self.baseline.loss_unit,
            "never_negative": sorted(self.nonnegative_targets),
            "cut": self.validation_start,
            "end": self.end,
            "fitted": self.baseline_fit_key,
        }
        arrays: Arrays = {
            "blend/weights": self.baseline.weights.numpy(),
            "blend/sizes": self.baseline.error_scales.numpy(),
        }
        for name, time_range in (("validation", self.validation), ("excerpt", self.excerpt)):
            table_record, table_arrays = time_range.table.pack(name)
            record[name] = {**table_record, "start": time_range.start, "stop": time_range.stop}
            arrays |= table_arrays
        return {"series": record}, arrays

    @classmethod
    def unpack(cls, record: Record, arrays: Arrays) -> Self:
        series = record["series"]
        layout = decode_value(FeatureLayout, series["layout"])

        def unpack_range(name: str) -> TimeRange:
            table = SeriesTable.unpack(name, series[name], arrays)
            return TimeRange(table, series[name]["start"], series[name]["stop"], layout.targets, layout.horizon)

        weights, error_scales = (torch.tensor(arrays.pop(f"blend/{name}")) for name in ("weights", "sizes"))
        return cls(
            layout,
            BaselineModel(weights, error_scales, series["unit"]),
            decode_value(ColumnSpec, series["wanted"]),
            frozenset(series["never_negative"]),
            validation=unpack_range("validation"),
            excerpt=unpack_range("excerpt"),
            validation_start=series["cut"],
            end=series["end"],
            baseline_fit_key=tuple(series["fitted"]),
        )

    @staticmethod
    def compute_signature(document: PolicyDocument, run: RunPaths) -> str:
        return compute_data_signature(document, run)

    @classmethod
    def load_dataset(
        cls, document: PolicyDocument, run: RunPaths, cache_directory: Path, previous: PreviousData | None
    ) -> SeriesDataset:
        policy = get_series_policy(document)
        old_task = previous.task if previous and not previous.is_other_run else None
        assert old_task is None or isinstance(old_task, SeriesTask)
        loaded = _load_or_reuse_table(document, run, cache_directory, previous, old_task)
        table = loaded.grid.crop_isolated_start()
        end = int(loaded.summary.eligible.steps[-1]) + 1
        validation_start = loaded.validation_start
        if validation_start is None:
            horizon = policy.data.horizon if isinstance(policy.data.horizon, int) else 12
            validation_start = choose_validation_start(loaded.summary, len(table.groups), horizon)
            if old_task and old_task.validation_start < end:  # training rows never become validation rows
                old_start = old_task.validation_start
                validation_start = old_start if end == old_task.end else max(validation_start, old_start)

        training_stop = find_training_stop(loaded.summary, validation_start)
        fit_key: BaselineFitKey = int(table.get_lengths(training_stop).max()), policy.data.season
        if old_task and not old_task._needs_refit(fit_key, validation_start):
            fit_key = old_task.baseline_fit_key
        refit = not old_task or fit_key != old_task.baseline_fit_key
        with document.locate_errors("data"):
            forecaster = create_forecaster(policy, loaded.column_spec, table, training_stop, old_task, refit=refit)

        layout = forecaster.layout
        validation = copy_validation(table, loaded.summary, layout, validation_start)
        excerpt = copy_excerpt(table, loaded.summary, layout, validation_start)
        if validation is None or excerpt is None:
            message = (
                f"the {'validation' if validation is None else 'last training'} rows have no value of "
                f"{', '.join(layout.targets)} that can be scored. That needs {MIN_OBSERVATIONS} earlier values of "
                f"the same series within {layout.lookback:,} steps."
            )
            message += "".join(f"\n{warning}." for warning in loaded.warnings)
            raise document.create_error(["data", "validation"], message)
        task = cls(
            layout,
            forecaster.baseline,
            forecaster.column_spec,
            forecaster.nonnegative_targets,
            validation,
            excerpt,
            validation_start,
            end,
            fit_key,
        )
        return SeriesDataset(task, loaded, table, old_task)

    def _needs_refit(self, fit_key: BaselineFitKey, validation_start: int) -> bool:
        """Return whether the season has changed, or a short training range has doubled."""
        old_step_count, old_season = self.baseline_fit_key
        step_count, season = fit_key
        has_doubled = step_count >= 2 * old_step_count and validation_start > self.validation_start
        return season != old_season or (old_step_count < MAX_REFIT_STEPS and has_doubled)


TASK = SeriesTask


def _load_or_reuse_table(
    document: PolicyDocument,
    run: RunPaths,
    cache_directory: Path,
    previous: PreviousData | None,
    old_task: SeriesTask | None,
) -> LoadedTable:
    column_spec = old_task.column_spec if old_task else None
    dataset = (previous.reusable or previous.extendable) if previous else None
    loaded = None
    if isinstance(dataset, SeriesDataset) and column_spec:
        has_same_categories = dataset.loaded.column_spec.words == column_spec.words
        if has_same_categories and dataset.loaded.source_key == get_source_key(document):
            loaded = dataset.loaded
    if loaded and not (previous and previous.extendable):
        return loaded
    is_growing = previous is not None and previous.is_growing
    return load_table(document, run, cache_directory, column_spec, loaded, is_growing)


def _map_feature_indices(old: Sequence[FeatureName], new: Sequence[FeatureName]) -> Tensor:
    old_indices = {name: index for index, name in enumerate(old)}
    return torch.tensor([old_indices.get(name, NEW_NODE) for name in new])


def _diff_layouts(old: FeatureLayout, new: FeatureLayout) -> list[Edit]:
    def list_known_columns(layout: FeatureLayout) -> list[str]:
        return [covariate.column for covariate in layout.known_covariates]

    edits = []
    for verb, old_columns, new_columns in (
        ("forecast", old.targets, new.targets),
        ("read", list_covariate_columns(old), list_covariate_columns(new)),
        ("read the future of", list_known_columns(old), list_known_columns(new)),
    ):
        if added := [column for column in dict.fromkeys(new_columns) if column not in old_columns]:
            edits.append(Edit("columns", f"{verb} {', '.join(added)} too"))
        if removed := [column for column in dict.fromkeys(old_columns) if column not in new_columns]:
            edits.append(Edit("columns", f"no longer {verb} {', '.join(removed)}", exact=verb == "forecast"))
    if new.horizon != old.horizon:
        edits.append(Edit("horizon", f"forecast {new.horizon} steps ahead, not {old.horizon}"))
    return edits


class SeriesDataset:
    def __init__(self, task: SeriesTask, loaded: LoadedTable, table: SeriesTable, old_task: SeriesTask | None) -> None:
        layout = task.layout
        training_stop = find_training_stop(loaded.summary, task.validation_start)
        self.task = task
        self.loaded = loaded
        self.training = TimeRange(table, int(table.first.min()), training_stop, layout.targets, layout.horizon)
        self.size = len(self.training)
        self.checksum = f"{loaded.summary.compute_checksum(loaded.grid.table)} {task.validation_start}"
        self.signature = loaded.signature
        self.cursors = [position.file for position in loaded.positions]
        self.warnings = loaded.warnings
        self.item_length = float(2 * layout.context)
        self.novelty = 0.0
        if old_task:
            seen_range = replace(self.training, stop=min(training_stop, old_task.validation_start))
            self.novelty = 1 - len(seen_range) / self.size
        histogram = loaded.summary.eligible
        is_new = histogram.steps >= (old_task or task).end
        self._new_row_count = int(histogram.counts[is_new].sum())
        self._new_range: TimeRange | None = None
        if is_new.any():
            self._new_range = replace(self.training, start=int(histogram.steps[is_new][0]), stop=task.end)

    def _compute_range_losses(self, time_range: TimeRange, model: FunctionalModel | None) -> dict[str, float]:
        """Return the mean loss of each baseline, and under "loss" that of `model`."""
        task = self.task
        loss_sums = dict.fromkeys(("loss", *SPEC.baselines), 0.0)
        timestep_count = 0
        all_windows = create_evaluation_windows(time_range, task.layout, task.max_evaluated_count)
        for windows in all_windows.split_into_blocks(task.layout):
            batch, features, future = task.prepare_batch(time_range, windows)
            losses = task.compute_naive_losses(features, future)
            losses["loss"] = float(compute_sequence_losses(task, model, [batch])[0].sum()) if model else 0.0
            loss_sums = {name: total + losses[name] for name, total in loss_sums.items()}
            timestep_count += int(batch.loss_mask.sum())
        return {name: total / timestep_count for name, total in loss_sums.items()} if timestep_count else {}

    def compute_baselines(self) -> dict[str, float]:
        losses = self._compute_range_losses(self.task.validation, None)
        return {name: loss for name, loss in losses.items() if name != "loss"}

    def evaluate_new_rows(self, model: FunctionalModel) -> tuple[int, Mapping[str, float]]:
        if self._new_range is None or not (losses := self._compute_range_losses(self._new_range, model)):
            return 0, {}
        return self._new_row_count * len(self._new_range.targets), losses

    def next_batch(self, cursor: DataCursor, batch_size: int, window: int, seed: int) -> tuple[Batch, DataCursor]:
        generator = np.random.default_rng([seed, cursor[1]])
        windows = sample_training_windows(self.training, self.task.layout, batch_size, generator)
        shard_indices = np.array_split(np.arange(batch_size), min(batch_size, get_pool_size()))
        shards = [windows.select(indices) for indices in shard_indices]
        batches = parallel_map(lambda shard: self.task.prepare_batch(self.training, shard)[0], shards)
        inputs, targets, loss_mask = (concatenate_tensors(tensors, 1) for tensors in zip(*batches))
        # The training step needs a mask without gaps, so timesteps without a target are unmasked and have weight 0.
        targets[..., WEIGHT_INDEX, :] *= loss_mask.numel() / max(int(loss_mask.sum()), 1)
        return Batch(inputs, targets, torch.ones_like(loss_mask)), (0, cursor[1] + 1)


def get_series_task(state: TrainingState) -> SeriesTask:
    if not isinstance(state.task, SeriesTask):
        raise Refused("This run is trained on text, so it cannot forecast. Use `growable sample`.")
    return state.task
