"""A forecasting run adapts to new rows, columns, series and layers."""

import random
import shutil
import time

import numpy as np
import pandas as pd
import psutil
import pytest

from tests.support.home import Home, assert_same_state, wait_until
from tests.support.tables import generate_load_table, get_forecast_array, save_table, write_series_policy


@pytest.fixture(scope="module")
def _series_home(tmp_path_factory):
    template = Home(tmp_path_factory.mktemp("series"))
    save_table(template, generate_load_table().assign(site="a"))
    write_series_policy(template, inputs="heat", group="site")
    template("run", "bard", "--steps", 120)
    return template


@pytest.fixture
def series_home(_series_home, home):
    shutil.copytree(_series_home.path, home.path, dirs_exist_ok=True)
    return home


def apply_policy(home, layers=None, **data):
    write_series_policy(home, layers, **{"inputs": "heat", "group": "site", **data})
    return home("apply")


EXACT_EDITS = {
    "an input": {"inputs": ["noise", "heat"]},
    "a categorical input": {"inputs": ["heat", "sky"]},
    "an input that is empty in old rows": {"inputs": ["heat", "late"]},
    "a target": {"predict": ["flow", "load"]},
    "an input that becomes a target": {"predict": ["heat", "load"]},
    "a longer horizon": {"horizon": 50},
    "a wider layer": {"layers": {"lower": 20}},
    "all kinds of layer": {"layers": {"lower": 12, "s": {"width": 4, "every": 4}, "h": {"width": 2, "super": True}}},
    "all at once": {
        "layers": {"lower": 16, "up": 6},
        "horizon": 9,
        "predict": ["load", "flow"],
        "inputs": ["heat", "sky"],
    },
}


@pytest.mark.parametrize("kind", EXACT_EDITS)
def test_an_addition_leaves_the_old_forecasts_as_they_were(series_home, kind):
    before = get_forecast_array(series_home("forecast"))
    save_table(series_home, generate_load_table().assign(site="a", late=lambda x: x["noise"].where(x.index > 850)))
    result = apply_policy(series_home, **EXACT_EDITS[kind])
    assert get_forecast_array(series_home("forecast"), column="load")[:6] == pytest.approx(before, abs=1e-4)
    assert result["loss_after"] == pytest.approx(result["loss_before"], abs=3e-3)
    assert series_home("run", "--steps", 20)["validation_loss"] < 2


def test_a_new_series_and_a_known_covariate_leave_the_old_forecasts_unchanged(series_home):
    before = get_forecast_array(series_home("forecast"))
    frame = pd.concat([generate_load_table(906).assign(site="a"), generate_load_table(906, 1)[300:].assign(site="b")])
    save_table(series_home, frame.assign(load=frame["load"].where(frame.index < 900)))
    apply_policy(series_home, known="sale")
    rows = series_home("forecast")
    assert get_forecast_array(rows, group="a") == pytest.approx(before, abs=0.0001)
    assert len(get_forecast_array(rows, group="b")) == 6
    start = series_home("status")["validation_loss"]
    assert series_home("run", "--steps", 150)["validation_loss"] < 0.8 * start


def test_dropping_an_input_reports_the_loss_change_and_can_be_undone(series_home):
    before = series_home("forecast")
    write_series_policy(series_home, group="site")
    plan = series_home("plan")
    result = series_home("apply")
    assert plan["edits"] == result["edits"]
    assert result["edits"][-1]["description"] == "no longer read heat"
    assert result["loss_after"] > result["loss_before"] + 0.1
    assert plan["loss_after"] == result["loss_after"]
    series_home("rollback", result["snapshot"])
    assert series_home("forecast") == before


def test_dropping_a_target_leaves_the_others(series_home):
    apply_policy(series_home, predict=["load", "flow"])
    series_home("run", "--steps", 60)
    before = get_forecast_array(series_home("forecast"), column="flow")
    apply_policy(series_home, predict="flow")
    assert get_forecast_array(series_home("forecast")) == pytest.approx(before, abs=1e-4)


def test_replacing_the_only_target_gives_the_new_ones_loss(series_home):
    assert apply_policy(series_home, predict="flow")["loss_after"] == pytest.approx(
        series_home("status")["validation_loss"], abs=0.01
    )
    assert {row["column"] for row in series_home("forecast")} == {"flow"}


def test_the_baseline_is_refitted_when_a_short_table_has_doubled(home):
    save_table(home, generate_load_table(40))
    write_series_policy(home)
    home("run", "bard", "--steps", 5)
    save_table(home, generate_load_table(600))
    status = home("run", "--steps", 5)
    assert "refit the linear baseline" in home.read_events("data")[-1]["message"]
    assert status["validation_loss"] < 0.9 * min(status["baselines"].values())


def test_pruning_and_architecture_search_work_on_a_forecasting_run(series_home):
    start = series_home("status")["validation_loss"]
    assert apply_policy(series_home, {"lower": 8})["loss_after"] < start + 0.1
    assert series_home("cull", "--fraction", 0.25)["loss_after"] < start + 0.15
    draft = write_series_policy(
        series_home, {"lower": 8, "up": 8}, to="policies/deep.yaml", inputs="heat", group="site"
    )
    search = series_home("try", "bard", draft, "--for", "1s")
    assert series_home("status", "bard")["validation_loss"] == min(
        trial["validation_loss"] for trial in search["trials"] if trial["name"] == search["winner"]
    )
    assert series_home("verify", "bard")["damaged"] == []
    assert series_home("diff", "bard", 1, "latest")["edits"]


def test_a_resumed_run_is_the_same_and_a_long_one_keeps_its_best(home):
    save_table(home, generate_load_table(300))
    states = []
    for name, parts in (("whole", [400]), ("parts", [130, 270])):
        write_series_policy(home, "auto", to=f"policies/{name}.yaml")
        for steps in parts:
            status = home("run", name, "--steps", steps)
        home.checkpoints = home.path / "checkpoints" / name
        states.append(home.load_state())
    assert_same_state(*states)
    forecast = home("forecast", "parts")
    assert status["waiting"]
    assert home("run", "parts", "--steps", 300)["validation_loss"] <= status["validation_loss"]
    assert get_forecast_array(home("forecast", "parts")) == pytest.approx(get_forecast_array(forecast), abs=2)


def test_appended_rows_are_forecast_before_they_are_learned(series_home):
    frame = generate_load_table(1100).assign(site="a")
    before = series_home.load_state()
    scores = series_home("score", save_table(series_home, frame), "--last", 200)
    live = series_home("run", "--steps", 30)["live"]
    assert live["count"] == 200
    assert live["loss"] / live["last"] == pytest.approx(scores["mae"] / scores["baselines"]["last"]["mae"], 0.05)
    after = series_home.load_state()
    assert before.task.end < after.task.validation_start
    assert after.progress.dataset_summary.size > before.progress.dataset_summary.size + 150
    assert series_home("run", "--steps", 1)["live"] == live
    assert "before they were learned" in series_home.run_command("status")[0]


def test_a_validation_file_must_be_later(home):
    save_table(home, generate_load_table()[:700])
    save_table(home, generate_load_table()[690:], "later.csv")
    write_series_policy(home, validation="../later.csv")
    assert "bard.yaml:1: data.validation" in home.expect_refusal("run", "bard", "--steps", 1)
    save_table(home, generate_load_table()[700:], "later.csv")
    home("run", "bard", "--steps", 1)
    assert home.load_state().progress.dataset_summary.size == 699


def test_a_converged_run_waits_and_then_applies_new_rows_a_column_and_an_edit(home):
    frame = generate_load_table(700)
    save_table(home, frame[:500])
    write_series_policy(home)
    trainer = psutil.Process(home.start().pid)
    step = wait_until(lambda: (status := home("status"))["waiting"] and status["total_steps"])
    time.sleep(1)
    assert home("status")["total_steps"] == step
    assert trainer.is_running()
    with (home.path / "load.csv").open("a") as file:
        file.write(frame[500:].to_csv(index=False, header=False) + "2024-01-30 04:")
    wait_until(lambda: home("status")["live"].get("count") == 200)
    start = home("status")["validation_loss"]
    write_series_policy(home, {"lower": 24}, inputs="heat")
    assert {"widen", "columns"} <= {item["kind"] for item in home("apply")["edits"]}
    wait_until(lambda: home("status")["validation_loss"] < 0.85 * start)
    assert home("forecast")[0]["time"] == "2024-01-30 04:00:00"
    home.write("load.csv", "date,load\n")
    assert "no rows" in wait_until(lambda: home("status")["data_problem"])


def test_two_ranks_stay_identical_wait_together_and_stop_at_a_signal(series_home):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "-m", "growable")
    process = series_home.start(launcher=launcher)
    steps = wait_until(lambda: (status := series_home("status"))["waiting"] and status["total_steps"])
    process.terminate()  # torchrun passes the signal on, and always counts it as a failure of its own
    assert process.wait(60) == 1
    assert series_home("status")["total_steps"] == steps > 120
    assert not series_home("status")["failure"]
    [line] = series_home.read_events("ranks")
    assert line["comparisons"] > 0
    assert line["mismatches"] == 0
    assert np.isfinite(get_forecast_array(series_home("forecast"))).all()


def test_a_table_is_never_learned_as_characters_unless_the_policy_says_so(home):
    path = save_table(home, generate_load_table(200))
    assert "Did you mean" in home.expect_refusal("run", path, "--predict", "lod")
    assert not list(home.path.glob("policies/*"))
    twice = save_table(home, pd.concat([generate_load_table(200, i).assign(site=i) for i in range(2)]), "twice.csv")
    assert "--group" in home.expect_refusal("run", twice)
    assert not list(home.path.glob("policies/*"))
    assert home("run", twice, "--group", "site", "--predict", "load", "flow", "--steps", 1)["task"] == "series"
    assert {(row["group"], row["column"]) for row in home("forecast")} == {
        (g, c) for g in "01" for c in ("load", "flow")
    }
    for name, data, task in (("a", {}, "series"), ("b", {"mode": "stream"}, "text")):
        home.write_policy({"a": 4}, f"policies/{name}.yaml", {"train": "../load.csv", **data})
        assert home("run", name, "--steps", 1)["task"] == task


def test_the_demo_learns_from_the_column_that_it_adds(home):
    result = home("demo", "--series", "--for", 9)
    assert result["validation_loss"]["grown"] < 0.8 * result["validation_loss"]["small"]


@pytest.mark.parametrize("seed", range(3))
def test_in_any_order_additions_preserve_forecasts_and_rollbacks_restore_them(series_home, seed):
    generator = random.Random(seed)
    rows = 900
    undo_stack = []
    settings = {"layers": {"lower": 12}, "inputs": ["heat"], "predict": ["load"], "horizon": 6}
    probe = save_table(series_home, generate_load_table(700, 5).assign(site="z"), "probe.csv")
    for iteration in range(8):
        before = get_forecast_array(series_home("forecast", probe), column="load")
        kind = generator.choice(["add", "add", "rows", "cull", "back"])
        if kind == "add":
            additions = {
                "layers": settings["layers"] | {f"l{iteration}": {"width": 4, "every": generator.choice([1, 3])}},
                "inputs": [generator.choice(["noise", "sky", "flow"]), *settings["inputs"]],
                "predict": [generator.choice(["flow", "noise"]), *settings["predict"]],
                "horizon": settings["horizon"] + 5,
            }
            new_settings = settings | dict(generator.sample(sorted(additions.items()), 2))
            undo_stack.append((apply_policy(series_home, **new_settings)["snapshot"], settings, before))
            assert get_forecast_array(series_home("forecast", probe), column="load")[: len(before)] == pytest.approx(
                before, abs=1e-3
            )
            settings = new_settings
        elif kind == "rows":
            rows += generator.choice([1, 40, 300])
            save_table(series_home, generate_load_table(rows).assign(site="a"))
        elif kind == "cull":
            undo_stack.append((series_home("cull", "--fraction", 0.2)["snapshot"], settings, before))
        elif undo_stack:
            snapshot, settings, expected = undo_stack.pop()
            series_home("rollback", snapshot)
            assert np.array_equal(get_forecast_array(series_home("forecast", probe), column="load"), expected)
        status = series_home("run", "--steps", 15)
        assert status["last_rejection"] is None
        assert status["validation_loss"] < min(status["baselines"].values())
        task = series_home.load_state().task
        assert task.end - task.validation_start <= 0.15 * rows
        assert task.excerpt.stop <= task.validation_start


def test_a_json_lines_file_after_predict_is_the_target_and_not_a_column(home):
    records = generate_load_table(200).to_json(orient="records", lines=True, date_format="iso")
    assert home("run", "--predict", "load", home.write("load.jsonl", records), "--steps", 0)["task"] == "series"
