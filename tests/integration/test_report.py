import csv
import io
import json
import os
import pty
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright

import growable
from growable.paths import RunPaths
from growable.report.nodes import inspect_nodes
from growable.report.timeline import read_timeline
from growable.runtime.event_log import EventLog
from growable.tasks.text.generation import generate_preview
from growable.tasks.text.model import TextModel
from tests.support.home import FIXTURES, TEXT, generate_names

MARKUP_TEXT = '</script><img src=x onerror="window.hit=1">\x1b]0;title\x07\x1b[2J<!--@@DATA@@\n'


def test_dead_saturated_and_redundant_nodes_are_marked(trained):
    state = trained.load_state()
    weights = {
        key: value.view(4, 48, -1)
        for key, value in state.network.tensor_groups["average"].items()
        if key[:5] == "lower"
    }
    for weight in weights.values():
        weight[:, :2], weight[:, 3] = 0, weight[:, 2]
    weights["lower/bias"][:, 1] = 9
    assert [node.mark for node in inspect_nodes(state)[:4]] == ["dead", "saturated", "redundant", "redundant"]


def test_nodes_prints_the_same_statistics_as_a_table_as_json_and_as_csv(trained):
    nodes = trained("nodes", "--layer", "upper")
    assert [(node["id"], node["layer"], node["age"]) for node in nodes] == [(i, "upper", 300) for i in range(48, 88)]
    rows = list(csv.DictReader(io.StringIO(trained.run_command("nodes", "--layer", "upper", "--csv")[0])))
    assert [float(row["usefulness"]) for row in rows] == [node["usefulness"] for node in nodes]
    assert "lower: 48 nodes" in (text := trained.run_command("nodes")[0])
    assert "█" in text


def test_a_nodes_history_follows_it_through_renaming_widening_and_culling(trained):
    trained.write_policy({"low": 49, "upper": {"width": 40, "wiring": "dense"}})
    trained("run", "--steps", 20)
    node = trained("nodes", "--node", 88)
    assert node["born"] == 300
    assert 0 <= node["parent"] < 48
    assert len(node["history"]) == 2
    assert all(passage["text"] in trained.load_state().task.validation for passage in node["passages"])
    history = growable.node_history("bard", 5, trained.path)
    weights = trained.load_state().network.tensor_groups["average"]
    assert history.steps[[0, -1]].tolist() == [0, 320]
    assert history.source_ids.tolist() == [*range(48), 88]
    assert np.isnan(history.incoming[0, :, -1]).all()
    assert np.array_equal(history.incoming[-1], weights["low/from/low"].view(4, 49, 49)[:, 5])
    assert np.array_equal(history.outgoing[-1, :, 48:88], weights["upper/from/low"].view(4, 40, 49)[..., 5])
    trained("cull", "--node", 5)
    assert not trained("nodes", "--node", 5)["alive"]


def test_a_nodes_history_has_just_the_connections_of_a_sparse_layer(home):
    home.write_policy({"a": {"width": 70, "wiring": "exponential", "fan_in": 40}}, phrases=False)
    home("run", "bard", "--steps", 1)
    network = home.load_state().network
    history = growable.node_history("bard", 35, home.path)
    dense_weight = np.full((4, 70, 70), np.nan)
    weight = network.tensor_groups["average"]["a/from/a"].view(4, 70, -1)
    for consumer_index in range(70):
        dense_weight[:, consumer_index, network.sparse_indices["a/from/a"][consumer_index // 32]] = weight[
            :, consumer_index
        ]
    for ids, actual, expected in (
        (history.source_ids, history.incoming, dense_weight[:, 35]),
        (history.reader_ids, history.outgoing, dense_weight[..., 35]),
    ):
        assert ids.tolist() == np.flatnonzero(~np.isnan(expected[0])).tolist()
        assert np.array_equal(actual[-1], expected[:, ids])


def test_diff_reports_changes_of_architecture_policy_loss_and_weights(trained):
    first = trained("status")["snapshot"]
    before = trained.load_state().network.tensor_groups["average"]["readout/from/upper"]
    trained.write_policy({"lower": 52, "upper": 40})
    trained("run", "--steps", 30)
    actual = trained("diff", first, "latest")
    after = trained.load_state().network.tensor_groups["average"]["readout/from/upper"]
    assert [edit["description"] for edit in actual["edits"]] == ["widen lower from 48 to 52"]
    assert actual["nodes"] == {"kept": 88, "added": 4, "removed": 0}
    assert '+layers: {"lower": {"width": 52}' in actual["policy"]
    assert actual["weight_change"]["readout"] == pytest.approx(
        float(torch.dist(after, before) / before.norm()), rel=1e-4
    )
    assert f"({actual['loss_change']:+.4f})" in trained.run_command("diff", "bard", first, "latest")[0]


@pytest.fixture
def markup_home(home):
    home.write("held.txt", MARKUP_TEXT * 20)
    home.write("text.txt", "".join(MARKUP_TEXT + TEXT[i : i + 90] for i in range(0, 9000, 90)))
    home.write_policy({"a": 40}, data={"validation": "../held.txt"})
    home("run", "bard", "--steps", 300)
    return home


def test_users_text_stays_text_in_the_terminal(markup_home):
    assert "\x1b" in markup_home("sample", "--length", 2000, "--seed", 0)[0]["text"]
    assert "\x1b" in markup_home.run_command("sample", "--length", 2000, "--seed", 0)[0]  # into a pipe
    primary, secondary = pty.openpty()
    assert markup_home.spawn("sample", "--length", 600, "--seed", 0, stdout=secondary).wait() == 0
    assert b"\x1b" not in (terminal_output := os.read(primary, 4096))
    assert b"\\x1b" in terminal_output
    for arguments in (
        ["nodes", "--node", 1],
        ["score", markup_home.path / "held.txt", "--each"],
    ):
        assert "\x1b" not in (text := markup_home.run_command(*arguments)[0])
        assert "\\x1b" in text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_the_page_draws_offline_and_users_text_stays_text(markup_home):
    markup_home.write_policy({"a": 48, "b": 8}, data={"validation": "../held.txt"})
    markup_home("rollback", markup_home("apply")["snapshot"])
    markup_home("report", "--passages", "-o", path := markup_home.path / "page.html")
    errors = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith("http") and errors.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("#heatmap image")
        assert page.locator(".js-plotly-plot").count() == 6
        assert page.locator("#loss .shapelayer path").count() == 2
        assert '</script><img src=x onerror="window.hit=1">\\x1b]0' in page.inner_text("#passage")
        assert page.evaluate("window.hit") is None
        assert page.locator("main img").count() == 0
        assert "growable rollback bard 000001" in page.inner_text("#snapshots")
        assert page.inner_text("#advice")
        assert "insert b 8" in page.inner_text("#edits")
        assert page.locator("[data-title*='loud' i]").count() == 0
        assert page.locator("#loss .modebar-btn").count() == 5
        colored_passage = page.inner_html("#passage")
        page.fill("#node", str((int(page.input_value("#node")) + 1) % 40))
        assert page.inner_html("#passage") != colored_passage
        markup_home("fork", "bard", "<b>twin")
        page.goto(Path(markup_home("report", "bard", "<b>twin")["file"]).as_uri())
        assert "<b>twin" in page.inner_text("#rows")
        assert "<b>twin" in page.text_content("#steps .legend")
    assert errors == []


def test_the_pages_history_comes_from_the_journal_and_outlives_pruning(trained):
    keep = {"keep": {"last": 0, "hourly": 0, "daily": 0}}
    results = []
    for width in (20, 60):
        trained.write_policy({"lower": width, "upper": 40}, snapshots=keep)
        results.append(trained("apply"))
        trained("run", "--steps", 10)
    trained("rollback", results[1]["snapshot"])
    timeline = read_timeline(RunPaths(trained.path, "bard"))
    assert [(point["total_steps"], point["widths"]["lower"]) for point in timeline["widths"]] == [
        (0, 48),
        (300, 20),
        (310, 60),
        (320, 20),
    ]
    assert [(event["loss_before"], event["loss_after"]) for event in timeline["events"][:2]] == [
        (result["loss_before"], result["loss_after"]) for result in results
    ]
    assert [timeline["events"][2][key] for key in ("previous_step", "step", "restored_id")] == [
        320,
        310,
        results[1]["snapshot"],
    ]


def read_page_data(path):
    page = Path(path).read_text()
    return json.JSONDecoder().raw_decode(page, re.search(r'\{"(name|runs)":', page).start())[0]


def find_shared_spans(text, source, length=32):
    return [span for start in range(len(text) - length + 1) if (span := text[start : start + length]) in source]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_the_page_shows_an_edit_as_pending_and_then_its_evaluation(trained):
    trained.write_policy({"lower": 47, "upper": 40})
    undo_id = trained("apply")["snapshot"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.goto(Path(trained("report")["file"]).as_uri())
        assert "too early to tell" in page.inner_text("#edits")
        effect = {"verdict": "hurt", "loss_change": 0.25, "doubt": 0.01, "steps": 1200, "step_time": 0.5}
        EventLog(trained.path / "runs/bard/journal.jsonl").append(effect={**effect, "entry": "000009", "undo": undo_id})
        page.goto(Path(trained("report")["file"]).as_uri())
        expected = "hurt: 0.250 worse than the trend after 1,200 steps, at 0.5× the step time"
        assert page.inner_text("#edits .hurt") == expected


def test_the_validation_text_is_in_the_page_only_with_passages(trained):
    expected = trained.load_state().task.validation[:700]
    for path in (trained.path / "runs/bard/report.html", trained("report", "-o", trained.path / "page.html")["file"]):
        passage = "".join(read_page_data(path)["passage"])
        assert len(passage) > 300
        assert find_shared_spans(passage, expected) == []
    assert "".join(read_page_data(trained("report", "--passages")["file"])["passage"]) == expected
    assert "".join(read_page_data(growable.write_report(home=trained.path, passages=True))["passage"]) == expected


def test_a_memorized_text_is_redacted_from_the_page(home):
    text = home.write("text.txt", "The combination of the safe is 4-8-15-16-23-42, said Mr Black.\n" * 300).read_text()
    home.write("validation.txt", TEXT[:500])
    home.write_policy({"a": 32}, data={"validation": "../validation.txt"}, training={"learning_rate": 0.02})
    home("run", "bard", "--steps", 120)
    unredacted = read_page_data(home("report", "--passages")["file"])
    assert find_shared_spans(unredacted["columns"][-1]["sample"], text)
    data = read_page_data(home("report")["file"])
    assert find_shared_spans("".join(data["passage"]), text) == []
    assert find_shared_spans("|".join(column["sample"] for column in data["columns"]), text) == []


def test_training_text_outside_the_stored_excerpt_is_redacted(home):
    generator = random.Random(0)
    text = home.write("text.txt", "".join(generator.choices("abcdefgh ", k=100_000))).read_text()
    home.write_policy({"a": 4}, phrases=False)
    home("run", "bard", "--steps", 0)
    task = home.load_state().task
    unrelated = "".join(generator.choices("abcdefgh ", k=300))
    for start in generator.sample(range(len(text) - 300), 30):
        assert find_shared_spans(task.redact(text[start : start + 300]), text, 64) == []
    assert task.redact(unrelated) == unrelated


def test_a_stored_sample_does_not_depend_on_the_stored_text(trained):
    state = trained.load_state()
    other_task = replace(state.task, excerpt=state.task.validation)
    assert generate_preview(TextModel(state.task, state.network)) == generate_preview(
        TextModel(other_task, state.network)
    )


def test_the_page_of_a_list_shows_none_of_its_items(home):
    items = {name[:4] for name in generate_names(300)}  # half of all possible ones, so that samples often hit one
    home.write("text.txt", "\n".join(sorted(items)))
    home.write_policy({"a": 16}, data={"mode": "lines"})
    home("run", "bard", "--steps", 80)
    data = read_page_data(home.path / "runs/bard/report.html")
    for shown_items in ("".join(data["passage"]).split(), data["columns"][-1]["sample"].split(", ")):
        assert len(shown_items) > 2
        assert items.isdisjoint(shown_items)


def test_samples_from_before_redaction_need_passages(tmp_path):
    home = shutil.copytree(FIXTURES / "format-1", tmp_path / "old")
    for passages in (False, True):
        columns = read_page_data(growable.write_report(home=home, passages=passages))["columns"]
        assert any(column["sample"] for column in columns) == passages


def test_a_comparison_page_quotes_no_cell(home):
    rows = "step,load\n" + "".join(f"{step},{step % 7}\n" for step in range(300))
    for name, row_count in (("first", 200), ("second", 300)):
        home.write(f"{name}.csv", "".join(rows.splitlines(True)[:row_count]))
        home.write_policy({"a": 4}, to=f"policies/{name}.yaml", data={"train": f"../{name}.csv", "predict": "load"})
        home("run", name, "--steps", 0)
    home.write("first.csv", rows.replace("\n150,3\n", "\n150,confidential\n"))
    assert "confidential" in home.run_command("report", "first", "second")[1]
    assert "confidential" not in (home.path / "runs/first/comparison.html").read_text()
