"""Commands on a stopped run, in this process."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import growable
from tests.support.home import OTHER_TEXT, TEXT, Home, assert_same_state, generate_names


def test_a_text_file_is_all_that_a_run_needs(home):
    text = home.write("my book.txt", TEXT[:20_000])
    status = home("run", text, "--steps", 150)
    assert "# Edit and save" in (home.path / "policies/my book.yaml").read_text()
    assert status["validation_loss"] < status["baselines"]["letter_pair"]
    assert not status["running"]
    assert home("run", text, "--steps", 5)["step"] == 155
    assert "trains on another text" in home.expect_refusal("run", home.write("other/my book.txt", OTHER_TEXT))
    assert "mode: lines" in home.expect_refusal("run", text, "--lines")


def test_a_policy_outside_the_policies_directory_stays_bound_to_its_run(home):
    path = home.write_policy({"a": 8}, to="elsewhere/mine.yaml")
    home("run", path, "--steps", 1)
    home.write_policy({"a": 12}, to=path)
    assert home("apply", "mine")["edits"][0]["kind"] == "widen"


@pytest.mark.parametrize(
    "settings",
    [
        {"layers": {"a": 24, "b": {"width": 8, "every": 3}, "c": {"width": 40, "wiring": "local", "fan_in": 9}}},
        {
            "layers": {"a": 16},
            "training": {"dropout": 0.2, "optimizer": "adamw"},
            "cull": {"every": "7 steps", "fraction": 0.1},
        },
        {"layers": {"a": 16}, "data": {"train": "../names.txt", "mode": "lines"}},
    ],
)
def test_stopping_and_resuming_is_bit_identical_to_never_stopping(home, tmp_path, settings):
    resumed = Home(tmp_path / "other")
    for run_home, step_counts in ((home, [45]), (resumed, [13, 1, 31])):
        run_home.write("names.txt", "\n".join(generate_names(200)))
        run_home.write_policy(**settings)
        for steps in step_counts:
            run_home("run", "bard", "--steps", steps)
    assert_same_state(home.load_state(), resumed.load_state())


def test_plan_changes_nothing_and_predicts_the_result_of_apply(trained):
    log = trained("log")
    trained.write_policy({"lower": 30, "top": 40})
    plan = trained("plan")
    assert [edit["kind"] for edit in plan["edits"]] == ["rename", "shrink"]
    assert trained("log") == log
    result = trained("apply")
    assert result["edits"] == plan["edits"]
    assert result["loss_after"] - result["loss_before"] == pytest.approx(plan["cost"])
    assert plan["cost"] > 0
    assert trained.get_widths() == {"lower": 30, "top": 40}
    assert trained("apply")["edits"] == []


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 1e-3)])
def test_growth_preserves_the_loss_and_training_then_lowers_it(trained, precision, tolerance):
    trained.write_policy({"lower": 48, "upper": 40}, training={"precision": precision})
    trained("apply")
    before = trained("status")["validation_loss"]
    layers = {
        "first": 8,
        "lower": 80,
        "drift": {"width": 16, "every": 5},
        "hub": {"width": 4, "super": True},
        "upper": 64,
    }
    trained.write_policy(layers, training={"precision": precision})
    result = trained("apply")
    assert abs(result["loss_after"] - result["loss_before"]) < tolerance
    assert trained("run", "--steps", 100)["validation_loss"] < before - 0.03


def test_edits_made_while_stopped_apply_at_the_next_start(trained):
    trained.write_policy({"lower": 48}, training={"optimizer": "adagrad", "clip": {"value": 5}})
    assert list(trained("run", "--steps", 3)["layers"]) == ["lower"]
    assert "momentum" not in trained.load_state().network.tensor_groups


def test_an_invalid_policy_at_startup_falls_back_to_the_last_valid_one(trained):
    trained.write_policy({"lower": 0})
    assert "bard.yaml:2: layers.lower.width" in trained("apply", status=2)["error"]
    status = trained("run", "--steps", 3)
    assert status["step"] == 303
    assert "layers.lower.width" in status["last_rejection"]


def test_a_rollback_restores_state_and_policy_and_can_be_undone(trained):
    old = trained.load_state()
    text = trained.file.read_text()
    trained("snapshot", "--tag", "small")
    trained.write_policy({"lower": 64, "upper": 40})
    trained("run", "--steps", 10)
    wide = trained.load_state()
    wide_text = trained.file.read_text()
    trained.file.write_text("a draft: in progress")
    undo_id = trained("rollback", "small")["snapshot"]
    assert_same_state(trained.load_state(), old, ignore=["progress.schedule.settings"])  # recomputed on loading
    assert trained.file.read_text() == text
    assert trained("apply")["edits"] == []
    assert [path.read_text() for path in trained.path.glob("runs/bard/policy-before-*")] == ["a draft: in progress"]
    assert (trained("status")["step"], trained("status")["total_steps"]) == (300, 310)
    trained("rollback", "bard", undo_id)
    assert_same_state(trained.load_state(), wide, ignore=["progress.schedule.settings"])
    assert trained.file.read_text() == wide_text


def test_cull_replaces_the_named_and_the_least_useful_nodes(trained):
    before = {node["id"]: node["usefulness"] for node in trained("nodes")}
    assert trained("cull", "--node", 3, 50)["applied"]
    trained("cull", "bard", "--fraction", 0.25)
    culled_ids = before.keys() - {node["id"] for node in trained("nodes")}
    assert {3, 50} < culled_ids
    assert len(culled_ids) == 24
    assert sum(before[node] for node in culled_ids) / 24 < sum(before.values()) / 88


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "brad"], 'Did you mean "bard"?'),
        (["rollback", "99"], 'has no snapshot "99"'),
        (["snapshot", "--tag", "best"], "cannot be a tag"),
        (["cull"], "Give either"),
        (["cull", "--node", "999"], "no node 999"),
        (["nodes", "--layer", "x"], "The layers are: lower, upper"),
        (["run", "nothing.txt"], "nothing.txt: no such file"),
        (["run", "--for", "soon"], "written like 90s"),
        (["sample", "--prime", "a☃"], "never seen: '☃'"),
        (["sample", "--temperature", "nan"], "--temperature"),
        (["score", "nothing.txt"], "no such file"),
        (["export", "x.pt"], ".safetensors or .onnx"),
    ],
)
def test_bad_input_is_refused(trained, arguments, message):
    assert message in trained.expect_refusal(*arguments)


def test_score_agrees_with_one_long_pass_and_with_windows(trained):
    model = growable.load("bard", home=trained.path)
    text = "".join(character for character in OTHER_TEXT[:9000] if character in model.vocabulary).strip()
    path = trained.write("held.txt", text)
    ids = model.encode("\n" + text)

    def compute_expected_loss(window):
        scores = torch.cat([model(part)[0] for part in ids[:-1].split(window)])
        return torch.nn.functional.cross_entropy(scores, ids[1:]).item()

    result = trained("score", path)
    assert result["chars"] == len(text)
    assert result["nats_per_char"] == pytest.approx(compute_expected_loss(10**6), abs=3e-3)
    assert result["bits_per_char"] == pytest.approx(result["nats_per_char"] / math.log(2))
    assert trained("score", path, "--window", 7)["nats_per_char"] == pytest.approx(compute_expected_loss(7), abs=3e-3)
    assert model.score(text) == pytest.approx(result)


def test_unseen_characters_cost_forty_bits(trained):
    result = trained("score", trained.write("odd.txt", "the ☃☃ name"))
    assert result["unseen_chars"] == 2
    assert result["nats_per_char"] * 11 == pytest.approx(9 * result["nats_per_known_char"] + 80 * math.log(2))


def test_only_training_needs_the_text_and_nothing_needs_the_run_directory(trained):
    held_out_path = (trained.path / "text.txt").rename(trained.path / "moved.txt")
    shutil.rmtree(trained.path / "runs")
    assert trained("sample")[0]["text"]
    assert trained("score", held_out_path)["chars"]
    assert trained("report")["file"]
    trained.write_policy({"lower": 40, "upper": 40})
    assert trained("apply")["applied"]
    assert "bard.yaml:1: data.train" in trained.expect_refusal("run")


def test_another_validation_text_starts_a_new_series(trained):
    first = trained("log")[-1]
    trained.write("hard.txt", OTHER_TEXT[::-1])
    trained.write_policy({"lower": 48, "upper": 40}, data={"validation": "../hard.txt"})
    trained("run", "--steps", 5)
    assert trained("diff", first["id"], "latest")["loss_change"] is None
    assert trained.load_state("best").validation_id != first["series"]
    trained.write("hard.txt", TEXT)
    trained("run", "--steps", 5)
    assert trained.load_state().task.validation.startswith(OTHER_TEXT[::-1][:99])


def test_thousands_of_symbols_and_emoji_train(home):
    symbols = [chr(0x4E00 + i) for i in range(5000)] + ["😀"]
    home.write("text.txt", "".join(symbols[(i * i) % 5001] + symbols[i % 5001] for i in range(12_000)))
    home.write_policy({"a": 16})
    assert home("run", "bard", "--steps", 20)["vocabulary"] == 5002
    assert len(home("sample", "--prime", "😀", "--length", 9)[0]["text"]) == 9


def test_status_diagnoses_a_stalled_run_and_names_the_setting(home):
    home.write_policy({"a": 8}, training={"learning_rate": 1e-9})
    assert home("run", "bard", "--steps", 320)["diagnosis"]["kind"] == "stuck"
    assert "unigram" in (text := home.run_command("status")[0])
    assert "training.learning_rate" in text


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["status"], ["log"], ["list"], ["tag", 1, "first"], ["stop"], ["verify"], ["completion", "bash"]],
)
def test_light_commands_import_no_slow_library(trained, arguments):
    process = trained.spawn(*arguments, launcher=("-X", "importtime", "-m", "growable"))
    output, imports = process.communicate()
    assert process.returncode == 0
    assert output
    assert "torch" not in imports
    assert "zarr" not in imports
    assert "ruamel" not in imports


# Exits at the first import of torch, with 0 if `configure_process` has set the environment by then.
CHECK_FIRST_TORCH_IMPORT = """
import os, sys

class Finder:
    def find_spec(self, name, *arguments):
        if name == "torch":
            os._exit(0 if "THP_MEM_ALLOC_ENABLE" in os.environ else 3)

os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
sys.meta_path.insert(0, Finder())
from growable.cli.main import main
main()
sys.exit(4)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["run"],
        ["run", "new.txt", "--from", "bard"],
        ["run", "new.csv"],
        ["plan"],
        ["apply"],
        ["try", "policies/bard.yaml"],
        ["sample"],
        ["forecast"],
        ["nodes"],
        ["report"],
        ["diff", 1, "latest"],
        ["compare", "bard", "bard@1"],
    ],
    ids=lambda arguments: " ".join(map(str, arguments)),
)
def test_the_process_is_configured_before_torch_is_imported(trained, arguments):
    trained.write("new.txt", OTHER_TEXT)
    trained.write("new.csv", "step,load\n" + "".join(f"{step},{step % 7}\n" for step in range(200)))
    trained.write_policy({"lower": 8})
    process = trained.spawn(*arguments, launcher=("-c", CHECK_FIRST_TORCH_IMPORT), cwd=trained.path)
    output = process.communicate()
    assert process.returncode == 0, output


@pytest.mark.parametrize("options", [[], ["--detach"]])
def test_a_refused_first_start_deletes_the_generated_policy_and_does_not_cite_it(home, options):
    path = home.write("latin.txt", ("café " * 2000).encode("latin-1"))
    message = home.expect_refusal("run", path, *options)
    assert "latin.txt" in message
    assert "latin.yaml" not in message
    assert "data.train" not in message
    assert not (home.path / "policies/latin.yaml").exists()


def test_the_completion_script_completes_in_bash(home):
    script = home.run_command("completion", "bash")[0]
    script += '\nCOMP_WORDS=(growable ro); COMP_CWORD=1; _growable_completion growable; echo "${COMPREPLY[@]}"'
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], text=True, env=environment) == "rollback\n"


def test_importing_changes_no_global_setting():
    settings = "(torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist(), dict(os.environ), "
    settings += "sys.getswitchinterval(), torch.tensor(1e-40).mul(1).item(), signal.getsignal(2))"
    code = f"import os, signal, sys, torch; a = {settings}; from growable import *; assert a == {settings}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_onnx_export_writes_nothing_to_standard_error(home):
    home.write_policy({"a": 4}, phrases=False)
    home("run", "bard", "--steps", 0)
    process = home.spawn("export", home.path / "model.onnx")
    assert process.communicate()[1] == ""
    assert process.returncode == 0
