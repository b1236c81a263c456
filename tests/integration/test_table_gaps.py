"""Gaps, missing values and mistyped times leave a forecasting run with a usable validation set."""

import numpy as np
import pandas as pd
import pytest

import growable
from tests.support.tables import generate_load_table, save_table, write_series_policy

FRAME = generate_load_table(30_000)[["date", "load"]]


def replace_year(frame, index, year):
    frame = frame.copy()
    frame.loc[index, "date"] = frame["date"][index].replace(year=year)
    return frame


def select_rows(*ranges):
    return pd.concat([FRAME[start:stop] for start, stop in ranges])


def count_validation_values(task):
    table = task.validation.table.crop(task.validation.start, task.validation.stop).copy()
    return int((~np.isnan(table.values[0])).sum())


IRREGULAR_TABLES = {
    "one row after a gap": select_rows((0, 1000), (4000, 4001)),
    "one row after a gap longer than a snapshot keeps": select_rows((0, 1000), (29_000, 29_001)),
    "a few rows after a gap": select_rows((0, 1000), (29_000, 29_020)),
    "a gap before the validation rows": select_rows((0, 850), (20_000, 20_153)),
    "scattered rows at the end": pd.concat([FRAME[:1000], FRAME[2000::1000]]),
    "missing values at the end": FRAME[:4000].assign(load=FRAME["load"].where(FRAME.index < 1000)),
    "missing values before the last row": FRAME[:4000].assign(
        load=FRAME["load"].mask(FRAME.index.isin(range(999, 3999)))
    ),
    "a wrong later year": replace_year(FRAME[:1000], 500, 2029),
    "a wrong earlier year": replace_year(FRAME[:1000], 500, 2014),
    "groups that end at different times": pd.concat(
        [FRAME[:600].assign(site="a"), FRAME[:400].assign(site="b"), FRAME[9000:9002].assign(site="c")]
    ),
}


@pytest.mark.parametrize("kind", IRREGULAR_TABLES)
def test_validation_has_its_share_of_the_observed_values(home, kind):
    frame = IRREGULAR_TABLES[kind]
    save_table(home, frame)
    write_series_policy(home, group="site" if "site" in frame else None)
    status = home("run", "bard", "--steps", 2)
    state = home.load_state()
    assert 145 <= count_validation_values(state.task) <= 160
    assert status["validation_loss"] > 0.3
    assert state.compute_quick_loss(state.task.excerpt) > 0.3
    assert state.task.create_plots(state.build_model())
    assert state.task.get_passage(100, False)[0]


def test_the_report_is_written_after_a_long_gap(home):
    save_table(home, IRREGULAR_TABLES["one row after a gap"])
    write_series_policy(home)
    home("run", "bard", "--steps", 2)
    assert home("report")["file"]


def test_a_validation_file_with_nothing_to_score_is_refused(home):
    save_table(home, FRAME[:500])
    save_table(home, FRAME[5000:5002], "later.csv")
    write_series_policy(home, validation="../later.csv")
    message = home.expect_refusal("run", "bard", "--steps", 1)
    assert "no value of load that can be scored" in message
    assert "later.csv:2" in message


def test_a_target_that_is_measured_rarely_is_validated(home):
    save_table(home, FRAME[:6000].assign(load=FRAME["load"].where(FRAME.index % 24 == 0)))
    write_series_policy(home)
    assert home("run", "bard", "--steps", 2)["validation_loss"] > 0.1
    assert count_validation_values(home.load_state().task) == int(0.15 * 250)


def test_only_observed_rows_count_as_live_after_a_gap(home):
    write_series_policy(home)
    for ranges in ([(0, 1000)], [(0, 1000), (9000, 9001)], [(0, 1000), (9000, 9050)]):
        save_table(home, select_rows(*ranges))
        status = home("run", "bard", "--steps", 2)
        assert status["validation_loss"] > 0.3
    assert status["live"]["count"] == 47  # the first 3 rows after the gap have too little history


@pytest.mark.parametrize(("year", "side"), [(2029, "after"), (2014, "before")])
def test_a_mistyped_time_is_named(home, year, side):
    save_table(home, replace_year(FRAME[:1000], 500, year))
    write_series_policy(home)
    home("run", "bard", "--steps", 1)
    expected = f'load.csv:502: "{year}-01-21 20:00:00" in the column "date" is far {side}'
    assert any(expected in event["message"] for event in home.read_events("data"))
    assert expected in home.run_command("forecast")[1]
    with pytest.warns(UserWarning, match=expected):
        growable.load(home=home.path).forecast()
    save_table(home, replace_year(FRAME[:1000], 500, 2204 if side == "after" else 1924))
    assert "load.csv:502" in home.expect_refusal("run", "bard", "--steps", 1).partition("too sparse")[2]


def test_recurring_gaps_are_not_reported(home):
    is_open = FRAME["date"].dt.hour.between(9, 16) & (FRAME["date"].dt.day_of_week < 5)
    save_table(home, FRAME[is_open][:401])  # the last row is the first of a Monday
    write_series_policy(home)
    home("run", "bard", "--steps", 1)
    assert "mistyped" not in home.run_command("forecast")[1]


@pytest.mark.parametrize("year", [2014, 2029])
@pytest.mark.parametrize("frequency", ["h", "B"])
def test_a_corrected_time_leaves_no_trace_in_the_run(home, year, frequency):
    frame = FRAME[:1200].assign(date=pd.date_range("2024-01-01", periods=1200, freq=frequency))
    tasks = []
    weekday = "2024-01-05" if year == 2014 else "2024-03-04"  # a Sunday in `year`
    index = 26 if frequency == "h" else int((frame["date"] == weekday).argmax())
    for name, first_version in (("clean", frame[:1000]), ("typo", replace_year(frame[:1000], index, year))):
        write_series_policy(home, to=f"policies/{name}.yaml")
        for version in (first_version, frame):
            save_table(home, version)
            status = home("run", name, "--steps", 1)
        assert status["live"]["count"] == 200
        home.checkpoints = home.path / "checkpoints" / name
        tasks.append(home.load_state().task)
    clean, corrected = ((task.validation_start, task.end, task.layout, task.column_spec) for task in tasks)
    assert corrected == clean
