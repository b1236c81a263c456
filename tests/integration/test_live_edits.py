"""End-to-end tests of a trainer process, controlled by commands, signals and its policy file."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import time

import pytest

from tests.support.home import OTHER_TEXT, Home, assert_same_state, wait_until


def test_a_running_trainer_applies_rejects_and_rolls_back_edits(trained):
    trainer = trained.start()
    assert "already running" in trained.expect_refusal("run")
    trained.write_policy({"lower": 64, "middle": 8, "upper": 40})
    wait_until(lambda: trained.get_widths() == {"lower": 64, "middle": 8, "upper": 40})
    result = trained("apply")  # the watcher has already applied it
    assert [edit["kind"] for edit in result["edits"]][:2] == ["widen", "insert"]
    assert result["loss_after"] == pytest.approx(result["loss_before"], abs=1e-3)
    trained.file.write_text(trained.file.read_text())
    assert trained("apply")["edits"] == []

    trained.file.write_text(trained.file.read_text().replace('"width": 64', '"widht": 64'))
    assert 'bard.yaml:2: layers.lower.widht is not a setting. Did you mean "width"?' in wait_until(
        lambda: trained("status")["last_rejection"]
    )
    assert not trained("apply", status=2)["applied"]
    trained.wait_for_steps()

    trained("rollback", result["snapshot"])
    time.sleep(1.5)  # longer than the debounce, so that a wrong reload would have happened
    status = trained("status")
    assert trained.get_widths() == {"lower": 48, "upper": 40}
    assert status["last_rejection"] is None
    assert status["chars_per_second"]
    trainer.send_signal(signal.SIGINT)
    out, err = trainer.communicate()
    assert trainer.returncode == 0
    assert not err
    assert "\x1b" not in out
    assert "widen lower from 48 to 64" in out
    assert "Training continues with the previous policy." in out
    assert (trained.path / "runs/bard/report.html").exists()
    assert not trained("status")["running"]


def test_every_save_method_is_detected_and_a_partly_written_file_is_ignored(trained):
    trained.start()
    policy_directory = trained.file.parent

    def save_by_rename(text):
        trained.write("policies/.bard.swp", text).rename(trained.file)

    def save_with_backup(text):
        trained.file.rename(policy_directory / "bard.yaml~")
        trained.file.write_text(text)

    def save_in_new_directory(text):
        shutil.rmtree(policy_directory)
        wait_until(lambda: "No such file" in (trained("status")["last_rejection"] or ""))
        trained.write(trained.file, text)

    def save_slowly(text):
        with trained.file.open("w") as file:
            print(text[: text.index("      5") + 7], file=file, end="", flush=True)  # a width of 5, so far
            time.sleep(2)
            file.write(text[text.index("      5") + 7 :])

    for width, save in enumerate([save_slowly, save_by_rename, save_with_backup, save_in_new_directory], 50):
        save(f"data: {{train: ../text.txt}}\nlayers:\n  lower: {{width: 48}}\n  upper:\n    width:\n      {width}\n")
        wait_until(lambda width=width: trained.get_widths()["upper"] == width)
    assert {edit["kind"] for event in trained.read_events("edit") for edit in event["edits"]} == {"widen", "setting"}


def test_a_run_resumes_bit_identically_after_sigterm(trained, tmp_path):
    reference = Home(shutil.copytree(trained.path, tmp_path / "twin"))
    trainer = trained.start()
    trainer.terminate()
    assert trainer.wait() == 0
    reference("run", "--steps", trained("run", "--steps", 10)["step"] - 300)
    assert_same_state(trained.load_state(), reference.load_state())


def test_a_detached_trainer_serves_concurrent_commands(trained):
    assert trained("run", "--detach", "--for", "100s")["running"]
    try:
        clients = [trained.spawn("snapshot", "--tag", f"t{i}", "--json") for i in range(5)]
        assert trained("cull", "--fraction", 0.1)["applied"]
        assert len({json.loads(client.communicate()[0])["id"] for client in clients}) == 5
    finally:
        assert not trained("stop")["running"]
    assert {entry["tag"] for entry in trained("log")} == {None, "t0", "t1", "t2", "t3", "t4"}
    assert len(trained.read_events("cull")) == 1
    assert trained("stop")["stopped"] is False


def test_a_detached_start_reports_bad_input(home):
    assert "the file is empty" in home.expect_refusal("run", home.write("empty.txt", ""), "--detach")


def test_training_files_may_change_during_a_run(trained):
    validation = trained.load_state().task.validation
    vocabulary_size = trained("status")["vocabulary"]
    trained.start()
    with (trained.path / "text.txt").open("a") as file:
        file.write(OTHER_TEXT.replace("e", "☃"))
    wait_until(lambda: trained("status")["vocabulary"] > vocabulary_size)
    trained.write("text.txt", b"\xff broken")
    assert "text.txt:1" in wait_until(lambda: trained("status")["data_problem"])
    trained.wait_for_steps(100)
    trained("stop")
    assert "☃" in trained.load_state().task.validation
    assert validation[200:300] in trained.load_state().task.validation
    assert "☃" in trained("sample", "--length", 3000, "--seed", 0)[0]["text"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_progress_bar(trained, no_color):
    primary_fd, terminal_fd = pty.openpty()
    trained.write_policy({"lower": 50, "upper": 40})
    trained.spawn(
        "run", "--for", "1.5s", stdout=terminal_fd, env={**os.environ, "TERM": "xterm", "NO_COLOR": no_color}
    ).wait()
    output = os.read(primary_fd, 1 << 16).decode()
    assert re.search(r"[━ ]{12}.*\d\d:\d\d.* step [\d,]+", output)
    assert ("\x1b[1m" in output) != bool(no_color)


def test_sample_exits_cleanly_on_a_broken_pipe(trained):
    process = trained.spawn("sample", "--length", 5_000_000)
    assert len(process.stdout.read(20)) == 20
    process.stdout.close()
    assert process.wait() == 0
    assert process.stderr.read() == ""


def test_the_demo_grows_a_network_and_lowers_its_loss(home):
    process = home.spawn("demo", "--for", "6s", "--json", stderr=subprocess.DEVNULL)
    result = json.loads(process.communicate()[0])
    assert process.returncode == 0
    assert result["validation_loss"]["grown"] < result["validation_loss"]["small"]
    assert home("status", "demo")["layers"]["upper"]["width"] == 128
