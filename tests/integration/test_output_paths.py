"""No output replaces, or becomes, a file that a run reads or keeps."""

import io
import os
import random
import shutil
from pathlib import Path

import pytest

import growable
from growable.cli.commands.demo import DemoSession
from growable.data.files import find_files
from growable.errors import Refused
from growable.tasks.output_guard import check_output_path
from tests.support.home import OTHER_TEXT, Home

TABLE = "step,load\n" + "".join(f"{step},{step % 7}\n" for step in range(200))


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _work_in_home(home, monkeypatch):
    monkeypatch.chdir(home.path)


@pytest.mark.parametrize(
    "command", [["report", "bard", "-o"], ["report", "bard", "bard@1", "-o"], ["export", "bard"], ["forecast", "-o"]]
)
@pytest.mark.parametrize("create_link", [os.symlink, os.link])
@pytest.mark.parametrize(
    "protected", ["text.txt", "policies/bard.yaml", "checkpoints/bard/000001/zarr.json", "runs/bard/journal.jsonl"]
)
def test_no_command_writes_through_a_link_to_a_protected_file(trained, command, create_link, protected):
    name = {"report": "out.html", "export": "out.safetensors", "forecast": "out.csv"}[command[0]]
    create_link(protected, name)
    expected = read_tree(trained.path)
    message = trained.expect_refusal(*command, name)
    assert f"{name} is " in message
    assert "of the run bard" in message
    assert read_tree(trained.path) == expected


@pytest.mark.parametrize(
    "output",
    [
        "text.txt",
        "runs/../text.txt",
        "absent/../text.txt",
        "policies/new.yaml",
        "checkpoints/page.html",
        "checkpoints/bard/000009/page.html",
        "runs/bard/race.json",
        "runs/bard/requests/page.html",
        "policies",
    ],
)
def test_write_report_refuses_a_protected_path(trained, output):
    expected = read_tree(trained.path)
    with pytest.raises(Refused, match=Path(output).name):
        growable.write_report("bard", output=output, home=trained.path)
    assert read_tree(trained.path) == expected


def test_the_default_report_path_is_checked_too(trained):
    (page := trained.path / "runs/bard/report.html").unlink()
    page.symlink_to(trained.path / "text.txt")
    assert "training data" in trained.expect_refusal("report")


@pytest.mark.parametrize("output", ["model.safetensors", "new/model.safetensors", "runs/bard/model.safetensors"])
def test_an_earlier_output_is_replaced(trained, output):
    trained.write(output, "stale")
    trained("export", output)
    assert Path(output).read_bytes() != b"stale"


@pytest.mark.parametrize("output", ["train.csv", "validation.csv", "given.csv"])
def test_a_forecast_replaces_none_of_its_tables(home, output):
    for name in ("train.csv", "validation.csv", "given.csv"):
        home.write(name, TABLE)
    home.write_policy({"a": 4}, data={"train": "../train.csv", "validation": "../validation.csv"})
    assert "would overwrite" in home.expect_refusal("forecast", "bard", "given.csv", "-o", output)


@pytest.mark.parametrize("saved_policy", ["data: {train: ../other.txt}\n", "data: [unclosed\n", None])
def test_the_effective_policys_data_is_protected_whatever_the_policy_file_says(trained, saved_policy):
    if saved_policy:
        trained.file.write_text(saved_policy)
    else:
        trained.file.unlink()
    assert "training data" in trained.expect_refusal("report", "-o", "text.txt")


def test_the_data_of_an_invalid_policy_that_never_ran_is_protected(trained):
    trained.write("other.txt", OTHER_TEXT)
    trained.write("policies/draft.yaml", "data: {train: [../other.txt]}\nwidht: 3\n")
    assert "of the run draft" in trained.expect_refusal("report", "bard", "-o", "other.txt")


def test_the_data_of_another_home_is_protected(trained, tmp_path):
    other_home = shutil.copytree(trained.path, tmp_path / "other")
    assert f"of the run bard in {other_home}" in trained.expect_refusal("report", "-o", other_home / "text.txt")


def test_an_earlier_policy_protects_only_the_files_that_it_read(home):
    home.write("corpus/a.txt", OTHER_TEXT[:3000])
    for train in ("../corpus", "../text.txt"):
        home.write_policy({"a": 4}, data={"train": train}, phrases=False)
        home("run", "bard", "--steps", 1)
    assert "in an earlier snapshot" in home.expect_refusal("report", "-o", "corpus/a.txt")
    later_output = home.write("corpus/page.html", "an earlier report")
    assert check_output_path(later_output, home.path) == later_output


def test_a_new_output_is_refused_exactly_if_the_run_would_read_it(tmp_path):
    generator = random.Random(0)
    outcomes = []
    for index in range(250):
        home = Home(tmp_path / f"[{index}]")
        home.write("data/sub/old.csv", TABLE)
        (home.path / "outside").mkdir()
        (home.path / "data/link").symlink_to(home.path / "outside")
        pattern = generator.choice(["..", str(tmp_path / "*")]) + generator.choice(
            ["", "/data", "/d*", "/**", "/*/sub", "/data/link", "/data/sub/..", "/data/**", "/data/new"]
        )
        pattern += generator.choice(["", "/*.csv", "/out.csv", "/**", "/**/*.csv", "/*/*"])
        home.write_policy({"a": 4}, data={"train": pattern})
        directory = generator.choice([".", "data", "data/sub", "data/new", "data/.hidden", "outside", "runs/bard"])
        output = home.path / directory / generator.choice(["out.csv", "out.html", ".out.csv"])
        try:
            is_refused = not check_output_path(output, home.path)
        except Refused:
            is_refused = True
        home.write(output, TABLE)
        try:
            is_read = output in find_files([pattern], home.file.parent, [home.path / "runs"])
        except Refused:
            is_read = False
        assert is_refused == is_read, (pattern, output)
        outcomes.append(is_read)
        shutil.rmtree(home.path)
    assert 20 < sum(outcomes) < 230


def test_a_fork_adds_no_training_data_to_a_run_that_reads_the_whole_home(home):
    home.write_policy({"a": 4}, data={"train": ".."}, phrases=False)
    home("run", "bard", "--steps", 1)
    expected = home.load_state().progress.dataset_summary.checksum
    home("fork", "bard", "twin")
    home("run", "bard", "--steps", 1)
    assert home.load_state().progress.dataset_summary.checksum == expected


def test_the_demo_takes_a_name_that_no_file_has(home):
    home.write("demo.txt", "notes")
    (home.path / "checkpoints/demo1").mkdir(parents=True)
    assert DemoSession(str(home.path), io.StringIO(), ".txt").data_path == home.path / "demo2.txt"


def test_the_demo_adds_no_file_to_a_training_glob(home):
    home.write_policy({"a": 4}, data={"train": "../*.txt"})
    assert "demo.txt would become training data (data.train: ../*.txt) of the run bard" in home.expect_refusal("demo")
