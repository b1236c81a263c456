"""A table that is extended by appended rows equals a full read of its files."""

import gzip
import random
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from growable.paths import Home
from growable.tasks import parse_policy
from growable.tasks.series import parsing, summary, table, time_sample
from growable.tasks.series.grid import read_grid
from growable.tasks.series.loader import load_table
from growable.tasks.series.task import SeriesTask
from growable.training.dataset_change import prepare_dataset_change
from growable.training.progress import MAX_RESTARTS
from growable.training.task import PreviousData
from growable.training.transitions import create_training_state
from tests.support.tables import generate_load_table, save_table, write_series_policy


@pytest.fixture
def full_reads(monkeypatch):
    """A list that gets an item for each full read."""
    calls = []
    monkeypatch.setattr(
        "growable.tasks.series.loader.read_grid",
        lambda *args, **options: calls.append(1) or read_grid(*args, **options),
    )
    return calls


def create_loader(home, **data):
    path = write_series_policy(home, **{"time": "date", **data})
    document = parse_policy(path.read_text(), path)
    run = Home(home.path).get_run("bard")

    def read_table(previous=None, spec_from=None, is_growing=True):
        earlier_table = previous or spec_from
        return load_table(
            document, run, home.path / "cache", earlier_table and earlier_table.column_spec, previous, is_growing
        )

    def load_dataset(previous=None, extendable=None):
        previous_data = previous and PreviousData(
            previous.task, document.policy, extendable=extendable, is_growing=True
        )
        return SeriesTask.load_dataset(document, run, home.path / "cache", previous_data)

    return SimpleNamespace(document=document, read_table=read_table, load_dataset=load_dataset)


def append_bytes(path, content):
    with path.open("ab") as file:
        file.write(content)


def format_rows(frame):
    return frame.to_csv(index=False, header=False).encode()


def describe_table(loaded):
    copy = loaded.grid.table.copy()
    histograms = loaded.summary.observed, loaded.summary.scorable
    return {
        "shape": (
            copy.frequency,
            copy.groups,
            copy.categories,
            copy.first.tolist(),
            copy.last.tolist(),
            copy.bounds.tolist(),
        ),
        "values": np.nan_to_num(copy.values, nan=-1e9).tolist(),
        "histograms": [(x.steps.tolist(), x.counts.tolist(), x.total) for x in histograms],
        "checksum": loaded.summary.compute_checksum(loaded.grid.table),
        "isolated": loaded.grid.sample.isolated_times,
        "validation_start": loaded.validation_start,
    }


@pytest.mark.parametrize("seed", range(6))
def test_appends_cut_at_any_byte_give_the_table_of_a_full_read(home, monkeypatch, full_reads, seed):
    generator = random.Random(seed)
    monkeypatch.setattr(table, "CHUNK_VALUES", 600)
    monkeypatch.setattr(table, "IN_MEMORY_BYTES", 1000 if seed % 2 else 1 << 26)
    monkeypatch.setattr(summary, "HISTOGRAM_STEPS", 90)
    monkeypatch.setattr(time_sample, "SAMPLED_ROWS", 150)
    monkeypatch.setattr(parsing, "SAMPLED_CELL_COUNT", 0)
    has_groups = seed % 3 > 0
    has_times = seed != 5
    sites = [("m", 0), ("é\n1", 5), ("a", 130), ("z", 210)] if has_groups else [("m", 0)]
    frame = pd.concat(generate_load_table(300, start)[start:].assign(site=site) for site, start in sites).sort_index(
        kind="stable"
    )
    frame = frame[[generator.random() > 0.1 for _ in range(len(frame))]].drop(index=range(220, 230), errors="ignore")
    frame["load"] = frame["load"].mask([generator.random() < 0.1 for _ in range(len(frame))])
    frame = frame[["date", "site", "sky", "heat", "load"]]
    if not has_times:
        frame = frame.drop(columns="date")
    dialect = {"sep": ";", "decimal": ",", "lineterminator": "\r\n"} if seed in (1, 3) else {}
    content = frame.to_csv(index=False, **dialect).encode()
    offsets = [*sorted(generator.sample(range(len(content) // 3, len(content)), 7)), len(content)]
    offsets = sorted({*offsets, offsets[2] + 1})
    path = home.write("load.csv", content[: offsets[0]])
    loader = create_loader(home, time="date" if has_times else [], inputs=["heat", "sky"], group="site")

    versions = [loader.read_table()]
    expected = [describe_table(versions[0])]
    for start, stop in pairwise(offsets):
        append_bytes(path, content[start:stop])
        versions.append(loader.read_table(versions[-1]))
        expected.append(describe_table(loader.read_table(spec_from=versions[-2])))
        assert versions[-1].positions[0].file.verify_blocks([0])
    assert [describe_table(version) for version in versions] == expected  # also: no append changed an older table
    assert len(full_reads) == len(offsets)


def test_two_extensions_of_one_table_do_not_overwrite_each_other(home):
    frame = generate_load_table(104)
    save_table(home, frame[:100])
    loader = create_loader(home)
    base = loader.read_table()
    extensions = []
    for factor in (1, 2):
        append_bytes(save_table(home, frame[:100]), format_rows(frame[100:].assign(load=frame["load"] * factor)))
        extensions.append(loader.read_table(base))
    assert [x.grid.table.copy().values[0, -1] for x in extensions] == [frame["load"][103] * x for x in (1, 2)]


def test_copying_is_amortized_over_many_appends(home):
    frame = generate_load_table(1100)
    path = save_table(home, frame[:1000])
    loader = create_loader(home)
    versions = [loader.read_table()]
    for start in range(1000, 1100, 20):
        append_bytes(path, format_rows(frame[start : start + 20]))
        versions.append(loader.read_table(versions[-1]))
    assert versions[-1].grid.table.values is versions[0].grid.table.values


FRAME = generate_load_table(140)
IRREGULAR_ROWS = {
    "a row that fills a gap": format_rows(FRAME[50:51]),
    "the last row again": format_rows(FRAME[99:100]),
    "a new row twice": format_rows(FRAME[100:101]) * 2,
    "a new category": format_rows(FRAME[100:101].assign(sky="hail")),
    "a thousands separator": format_rows(FRAME[100:101].assign(load="1,234.5")),
    "a mistyped year": format_rows(FRAME[100:101]).replace(b"2024", b"2025"),
    "a complete row without a line terminator": format_rows(FRAME[100:101]).rstrip(),
}


@pytest.mark.parametrize("kind", IRREGULAR_ROWS)
def test_irregular_appends_give_the_table_of_a_full_read(home, kind):
    path = save_table(home, FRAME[:100].drop(index=50))
    loader = create_loader(home, inputs="sky")
    previous = loader.read_table()
    append_bytes(path, IRREGULAR_ROWS[kind])
    extended = loader.read_table(previous, is_growing=False)
    expected = loader.read_table(None, previous, False)
    assert describe_table(extended) == describe_table(expected)
    assert extended.warnings == expected.warnings


def test_a_validation_file_is_extended_beside_a_compressed_training_file(home, full_reads):
    home.write("load.csv.gz", gzip.compress(FRAME[:100].to_csv(index=False).encode()))
    path = save_table(home, FRAME[100:120], "later.csv")
    loader = create_loader(home, train="../load.csv.gz", validation="../later.csv")
    previous = loader.read_table()
    append_bytes(path, format_rows(FRAME[120:]))
    extended = loader.read_table(previous)
    assert len(full_reads) == 1
    assert describe_table(extended) == describe_table(loader.read_table())


def test_a_restart_after_appends_finds_the_data_unchanged(home, full_reads):
    frame = generate_load_table(400)
    path = save_table(home, frame[:300])
    loader = create_loader(home, inputs="heat")
    dataset = loader.load_dataset()
    append_bytes(path, format_rows(frame[300:]))
    extended = loader.load_dataset(dataset, extendable=dataset)
    assert len(full_reads) == 1
    assert extended.size > dataset.size
    restarted = loader.load_dataset(extended)
    assert (restarted.checksum, restarted.task.validation_id) == (extended.checksum, extended.task.validation_id)
    assert restarted.next_batch((0, 0), 4, 32, 0)[0].inputs.equal(extended.next_batch((0, 0), 4, 32, 0)[0].inputs)


def test_a_converged_run_counts_appended_rows_and_resumes_once_enough_have_accumulated(home):
    frame = generate_load_table(1030)
    path = save_table(home, frame[:1000])
    loader = create_loader(home)
    state = create_training_state(loader.document, loader.load_dataset())
    state.progress.early_stopping = replace(state.progress.early_stopping, restart_count=MAX_RESTARTS)
    is_converged = []
    for start in range(1000, 1030, 10):
        append_bytes(path, format_rows(frame[start : start + 10]))
        state = prepare_dataset_change(
            state, loader.load_dataset(state.dataset, state.dataset), 0, is_append=True
        ).state
        is_converged.append(state.progress.is_converged)
    assert state.progress.dataset_summary.online_metrics.timestep_count == 30
    assert is_converged[0]  # the training data has grown by 1%
    assert not is_converged[2]  # by 3%


def test_a_covariate_whose_only_values_lie_between_the_sampled_cells_is_standardized(home, monkeypatch):
    monkeypatch.setattr(table, "SAMPLED_CELLS", 10)
    monkeypatch.setattr(table, "CHUNK_VALUES", 32)
    frame = FRAME.assign(heat=FRAME["heat"].where(FRAME.index.isin([20, 130, 131])))
    save_table(home, frame)
    [covariate] = create_loader(home, inputs="heat").load_dataset().task.layout.channels
    assert (covariate.mean, covariate.spread) == pytest.approx((frame["heat"].mean(), frame["heat"].std(ddof=0)))
