"""Forecasts use only earlier rows, are accurate, and agree across the CLI, the Python API and exports."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
import safetensors
import torch
from onnx.reference import ReferenceEvaluator
from playwright.sync_api import sync_playwright

import growable
from tests.support.home import Home, assert_same_network
from tests.support.tables import generate_load_table, get_forecast_array, save_table, write_series_policy

MIXED_LAYERS = {
    "a": 8,
    "slow": {"width": 4, "every": 3, "cell": "tanh"},
    "hub": {"width": 2, "cell": "gru", "super": True},
}
MIXED_LAYERS |= {"wide": {"width": 40, "wiring": "local", "fan_in": 6}}


def mask_future(frame, row_count):
    """Return `row_count` complete rows, then six with only the known-future covariates."""
    return frame[: row_count + 6].assign(
        **{column: frame[column].where(frame.index < row_count) for column in ("load", "flow", "heat")}
    )


@pytest.fixture(scope="module")
def _forecast_home(tmp_path_factory):
    template = Home(tmp_path_factory.mktemp("forecast_home"))
    save_table(template, mask_future(generate_load_table(1500), 1200))
    write_series_policy(
        template,
        MIXED_LAYERS,
        training={"window": 8},
        predict=["load", "flow"],
        inputs=["heat", "noise", "sky"],
        known="sale",
    )
    template("run", "bard", "--steps", 250)
    return template


@pytest.fixture
def forecast_home(_forecast_home, home):
    """A home with a trained run that has two targets, every kind of covariate and every kind of layer."""
    shutil.copytree(_forecast_home.path, home.path, dirs_exist_ok=True)
    return home


def test_a_run_learns_from_its_covariates_and_its_interval_covers_later_rows(forecast_home):
    scores = forecast_home("score", save_table(forecast_home, generate_load_table(1500), "later.csv"), "--last", 300)
    load = scores["columns"]["load"]
    assert scores["forecasts"] == 295
    assert 0.7 < scores["coverage"] < 0.9
    assert load["mae"] < 0.5 * load["baselines"]["seasonal"]["mae"]  # from its own past alone, 0.7 is the best
    usefulness = {row["id"]: row["usefulness"] for row in forecast_home("nodes", "--layer", "input")}
    assert min(usefulness["heat"], usefulness["sale"]) > 10 * max(usefulness["sky"], usefulness["noise"], 0.001)


def test_a_score_is_that_of_forecasts_made_one_by_one_from_earlier_rows(forecast_home):
    frame = generate_load_table(1300)
    model = growable.load(home=forecast_home.path)
    frame.loc[[1270, 1281, 1290], "load"] = np.nan
    errors = []
    is_covered = []
    last_errors = []
    seasonal_errors = []
    for row_count in range(1280, 1295):
        forecasts = model.forecast(mask_future(frame, row_count))
        for column, part in forecasts.groupby("column"):
            actual = frame[column][row_count : row_count + 6].to_numpy()
            past = frame[column][:row_count].ffill().to_numpy()
            assert list(part["time"]) == list(frame["date"][row_count : row_count + 6])
            errors += list(actual - part["forecast"])
            is_covered += list((part["low"] <= actual) & (actual <= part["high"]))
            last_errors = last_errors + list(actual - past[-1])
            seasonal_errors = seasonal_errors + list(actual - past[-24:-18])
    scores = forecast_home("score", save_table(forecast_home, frame, "later.csv"), "--last", 20)
    assert scores["forecasts"] == 15
    assert scores["coverage"] == pytest.approx(sum(is_covered) / np.isfinite(errors).sum())
    for metrics, expected_errors in (
        (scores, errors),
        (scores["baselines"]["last"], last_errors),
        (scores["baselines"]["seasonal"], seasonal_errors),
    ):
        assert [metrics["mae"], metrics["mse"]] == pytest.approx(
            [np.nanmean(np.abs(expected_errors) ** p) for p in (1, 2)], 1e-4
        )


def test_validation_rows_change_nothing_that_is_learned(home):
    states = []
    for name, factor in (("a", 1), ("b", -50)):
        frame = generate_load_table(600)
        frame.loc[515:, ["load", "heat"]] *= factor
        save_table(home, frame, f"{name}.csv")
        write_series_policy(home, to=f"policies/{name}.yaml", train=f"../{name}.csv", inputs="heat")
        home("run", name, "--steps", 10)
        home.checkpoints = home.path / "checkpoints" / name
        states.append(home.load_state())
    assert_same_network(*(state.network for state in states))
    assert torch.equal(*(state.task.baseline.weights for state in states))
    assert states[0].compute_validation_loss() != states[1].compute_validation_loss()


def test_forecasts_of_an_unseen_series_are_in_its_own_units(home):
    frame = pd.concat([generate_load_table(400, seed).assign(site=f"s{seed}") for seed in range(2)])
    save_table(home, frame)
    write_series_policy(home, group="site")
    home("run", "bard", "--steps", 40)
    other = pd.concat([frame, frame[:400].assign(site="=new", load=frame["load"][:400] * 1000)])
    rows = home("forecast", save_table(home, other, "other.csv"), "-o", home.path / "next.csv")
    assert get_forecast_array(rows, group="=new") == pytest.approx(1000 * get_forecast_array(rows, group="s0"), 1e-4)
    assert get_forecast_array(rows, group="s1") == pytest.approx(get_forecast_array(home("forecast"), group="s1"), 1e-6)
    written = list(csv.DictReader((home.path / "next.csv").open()))
    assert (written[0]["group"], written[0]["time"]) == ("'=new", "2024-01-17 16:00:00")
    assert [float(row["low"]) for row in written] == [row["low"] for row in rows]
    numbered = growable.load(home=home.path).forecast(frame.assign(site=frame["site"].map({"s0": 7, "s1": 8})))
    assert list(numbered["group"]) == [7] * 6 + [8] * 6
    assert "overwrite" in home.expect_refusal("forecast", "-o", home.path / "load.csv")


@pytest.mark.parametrize(("rows", "seed"), [(30, 0), (60, 1), (150, 2), (150, 3), (1000, 4)])
def test_on_a_random_walk_a_run_matches_the_last_value_baseline_and_reports_it(home, rows, seed):
    walk = np.random.default_rng(seed).normal(size=rows + 300).cumsum()
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=len(walk)), "load": walk})
    save_table(home, frame[:rows])
    write_series_policy(home, {"lower": 48})
    status = home("run", "bard", "--steps", 200)
    scores = home("score", save_table(home, frame, "later.csv"), "--last", 300)
    assert scores["mae"] < 1.06 * scores["baselines"]["last"]["mae"]
    assert rows < 1000 or status["diagnosis"]["kind"] == "no better"


def test_constant_and_intermittent_series_get_plausible_forecasts(home):
    sold = np.random.default_rng(0).poisson(0.1, 300)
    save_table(home, pd.DataFrame({"load": 7.0, "sold": sold, "none": 0}))
    home("run", home.path / "load.csv", "--steps", 40)
    rows = home("forecast")
    assert get_forecast_array(rows, column="load") == pytest.approx(7, 0.0001)
    assert abs(get_forecast_array(rows, column="none")).max() < 1e-09
    assert get_forecast_array(rows, column="sold").min() >= 0
    assert get_forecast_array(rows, column="sold")[:, 0].max() < 0.5


def test_a_table_with_missing_covariates_or_another_frequency_is_refused(forecast_home):
    message = forecast_home.expect_refusal(
        "forecast", save_table(forecast_home, generate_load_table(1200), "short.csv")
    )
    assert '"sale"' in message
    assert "2024-02-20 05:00:00" in message
    assert 'no column "heat"' in forecast_home.expect_refusal(
        "forecast", save_table(forecast_home, generate_load_table().drop(columns="heat"), "short.csv")
    )
    assert "steps of 1 hour" in forecast_home.expect_refusal(
        "forecast", save_table(forecast_home, generate_load_table()[::2], "short.csv")
    )


def test_frames_and_files_give_the_same_forecasts_and_scores(forecast_home):
    model = growable.load("bard", home=forecast_home.path)
    frame = mask_future(generate_load_table(1500), 1200)
    rows = forecast_home("forecast")
    polars = model.forecast(pl.read_csv(forecast_home.path / "load.csv", try_parse_dates=True))
    indexed = model.forecast(frame.set_index("date"))
    for records in (polars.to_dicts(), indexed.to_dict("records"), model.forecast()):
        assert get_forecast_array(records) == pytest.approx(get_forecast_array(rows))
        assert str(records[0]["time"]) == rows[0]["time"]
    assert isinstance(model, torch.nn.Module)
    assert model.score(frame, 50) == forecast_home("score", forecast_home.path / "load.csv", "--last", 50)
    with pytest.raises(growable.Refused, match="pandas or polars"):
        model.forecast([1, 2, 3])


def test_an_onnx_export_forecasts_as_the_command_does(forecast_home):
    forecast_home("export", forecast_home.path / "m.onnx")
    forecast_home("export", forecast_home.path / "m.safetensors")
    exported = onnx.load(forecast_home.path / "m.onnx")
    session = ReferenceEvaluator(exported)
    frame = generate_load_table(1500)
    frame.loc[[1190, 1195], ["load", "heat"]] = np.nan
    metadata = {item.key: json.loads(item.value) for item in exported.metadata_props if item.key != "mode"}
    encoded = frame.assign(sky=frame["sky"].map(metadata["words"]["sky"].index))
    for row_count in (1200, 1203, 1251):
        start = row_count - metadata["history"]
        step = int(frame["date"][row_count - 1].timestamp()) // 3600
        covariates = encoded[metadata["columns"]][start : row_count + 6].to_numpy(float).T
        inputs = {
            "values": frame[metadata["targets"]][start:row_count].to_numpy().T,
            "others": np.stack([covariates] * 2),
        }
        [outputs] = session.run(None, {**inputs, "step": np.array([step] * 2), "target": np.arange(2)})
        expected = get_forecast_array(
            forecast_home("forecast", save_table(forecast_home, mask_future(frame, row_count), "t.csv"))
        )
        assert outputs.transpose(0, 2, 1).reshape(-1, 3) == pytest.approx(expected, abs=1e-3)
    with safetensors.safe_open(forecast_home.path / "m.safetensors", "pt") as file:
        assert torch.equal(
            file.get_tensor("readout/from/input"), forecast_home.load_state().best.weights["readout/from/input"]
        )


def test_commands_for_the_other_task_say_which_to_use(forecast_home, _trained):
    assert "growable forecast" in forecast_home.expect_refusal("sample")
    assert "growable sample" in _trained.expect_refusal("forecast")
    forecast_home.write_policy(MIXED_LAYERS, data={"mode": "stream"})
    assert "cannot become stream" in forecast_home.expect_refusal("apply")


def test_the_terminal_gets_a_table_and_a_plot(forecast_home):
    output = forecast_home.run_command("forecast")[0]
    assert "2024-02-20 05:00:00" in output
    assert output.count("┤") == 18
    assert "●" in output
    assert "seasonal" in forecast_home.run_command("score", forecast_home.path / "load.csv")[0]
    assert "heat" in forecast_home.run_command("nodes")[0]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_plots_forecasts_against_actual_values(forecast_home):
    page_errors = []
    path = Path(forecast_home("report")["file"])
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.on("pageerror", lambda error: page_errors.append(error))
        page.goto(path.as_uri())
        page.wait_for_selector("#heatmap image")
        assert page.locator("#forecasts .js-plotly-plot").count() == 2
        assert page_errors == []
        load = page.evaluate("run.forecasts[0]")
    frame = generate_load_table(1500).set_index("date")
    assert load["actual"] == pytest.approx(list(frame["load"][load["times"]]))
    start = frame.index.get_loc(load["times"][6])
    forecasts = forecast_home(
        "forecast", save_table(forecast_home, mask_future(generate_load_table(1500), start), "t.csv")
    )
    assert load["forecast"][6:12] == pytest.approx(get_forecast_array(forecasts, column="load")[:, 0], abs=1e-3)


def test_the_default_table_includes_the_validation_file(home):
    frame = pd.concat(
        [generate_load_table(500, seed).assign(site=site) for seed, site in enumerate(("both", "new", "old"))]
    )
    frame = frame[(frame["site"] == "both") | ((frame["site"] == "new") == (frame.index >= 400))]
    save_table(home, frame[frame.index < 400])
    save_table(home, frame[frame.index >= 400], "later.csv")
    write_series_policy(home, group="site", validation="../later.csv")
    home("run", "bard", "--steps", 1)
    model = growable.load(home=home.path)
    rows = home("forecast")
    times = generate_load_table(501)["date"]
    first_times = {row["group"]: row["time"] for row in reversed(rows)}
    assert first_times == {"both": str(times[500]), "new": str(times[500]), "old": str(times[400])}
    assert get_forecast_array(model.forecast()) == pytest.approx(get_forecast_array(rows))
    assert model.score(last=50) == model.score(frame, last=50)
