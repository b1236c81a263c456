import json
import random
import shutil
import warnings

import numpy as np
import pytest
import torch
import zarr
from safetensors.torch import load_file

import growable
from growable.checkpoint.store import CheckpointStore
from growable.errors import CorruptSnapshotError
from tests.support.home import FIXTURES, assert_same_state
from tests.support.models import Model, forward_every_step

KEEP_NOTHING = {"keep": {"last": 0, "hourly": 0, "daily": 0}}


def list_snapshot_ids(home):
    return [entry["id"] for entry in home("log")]


def test_plain_zarr_reads_a_snapshot(trained):
    with warnings.catch_warnings(action="error"):
        store = zarr.open(trained.checkpoints, mode="r")
        snapshot = store[max(store.group_keys())]
    array, start, shape = snapshot.attrs["layout"]["weights/upper/from/lower"]
    weight = snapshot[array][start : start + np.prod(shape)].reshape(shape)
    assert np.array_equal(weight, trained.load_state().network.weights["upper/from/lower"])
    assert (snapshot.attrs["growable_format"], snapshot.attrs["policy"]) == (4, trained.file.read_text())


def test_a_flipped_bit_a_truncated_file_and_a_missing_file_are_detected(trained):
    store = CheckpointStore(trained.checkpoints)
    generator = random.Random(0)
    name = store.list_entries()[0].id
    for path in [path for path in (trained.checkpoints / name).rglob("*") if path.is_file()]:
        original_bytes = path.read_bytes()
        flipped = bytearray(original_bytes)
        flipped[generator.randrange(len(original_bytes))] ^= 1 << generator.randrange(8)
        for content in (flipped, original_bytes[:-1], None):
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content)
            with pytest.raises(CorruptSnapshotError, match=name):
                store.read_snapshot(name)
        path.write_bytes(original_bytes)
    assert trained("verify")["damaged"] == []


def test_the_trainer_falls_back_from_a_damaged_snapshot_and_deletes_nothing(trained):
    trained.write_policy({"lower": 48, "upper": 40}, snapshots={"keep": {"last": 2, "hourly": 0, "daily": 0}})
    damaged = trained("run", "--steps", 10)["snapshot"]
    (trained.checkpoints / damaged / "momentum/c/0").unlink()
    assert trained("verify", status=1)["damaged"] == [damaged]
    out, _ = trained.run_command("run", "--steps", 5)
    assert f"Snapshot {damaged} is damaged" in out
    assert trained("status")["step"] == 305
    for _ in range(3):
        trained("snapshot")
    assert (trained.checkpoints / damaged).exists()


def test_a_run_with_no_intact_snapshot_is_not_reinitialized(trained):
    for path in trained.checkpoints.glob("*/weights/c/0"):
        path.write_bytes(b"")
    before = sorted(trained.checkpoints.iterdir())
    assert "Every snapshot" in trained("run", "--steps", 1, status=1)["error"]
    assert sorted(trained.checkpoints.iterdir()) == before


def test_a_lost_index_is_rebuilt(trained):
    before = trained("log")
    (trained.checkpoints / "zarr.json").write_text("{")
    assert trained("log") == before


def test_a_snapshot_pruned_during_a_read_is_never_read_as_zeros(trained, monkeypatch):
    *_, older, newest = (entry["id"] for entry in trained("log"))
    expected = trained.load_state(older)
    open_array = zarr.open_array

    def prune_after_opening(path, **options):
        array = open_array(path, **options)
        shutil.rmtree(trained.checkpoints / newest, ignore_errors=True)
        return array

    monkeypatch.setattr(zarr, "open_array", prune_after_opening)
    assert_same_state(trained.load_state("latest"), expected)


@pytest.mark.parametrize("pattern", ["zarr.json", "*/zarr.json"])
def test_a_store_from_a_newer_version_is_refused_by_name(trained, pattern):
    for path in trained.checkpoints.glob(pattern):
        document = json.loads(path.read_text())
        document["attributes"]["growable_format"] = 7
        path.write_text(json.dumps(document))
    for command in ("status", "sample", "run"):
        assert "format version 7, from a newer growable" in trained.expect_refusal(command)


def test_the_first_format_opens_and_resumes(home):
    shutil.copytree(FIXTURES / "format-1", home.path, dirs_exist_ok=True)
    expected = json.loads((home.path / "expected.json").read_text())
    assert home("verify")["damaged"] == []
    assert home("score", home.path / "rhyme.txt")["nats_per_char"] == pytest.approx(expected["nats_per_char"], abs=1e-4)
    assert home("run", "--steps", 30)["step"] == 350
    assert home("score", home.path / "rhyme.txt")["nats_per_char"] < expected["nats_per_char"] + 0.05


def test_a_run_with_ngrams_in_the_second_format_opens_and_resumes(home):
    shutil.copytree(FIXTURES / "format-2", home.path, dirs_exist_ok=True)
    expected = json.loads((home.path / "expected.json").read_text())["nats_per_char"]
    assert home("score", home.path / "rhyme.csv")["nats_per_char"] == pytest.approx(expected, abs=1e-4)
    status = home("run", "--steps", 60)  # its policy has no `mode`, and its file has a table's suffix
    assert (status["step"], status["task"]) == (160, "text")
    assert status["phrases"] > 100
    assert home("score", home.path / "rhyme.csv")["nats_per_char"] < expected + 0.05


def test_a_forecaster_in_the_second_format_opens_and_resumes(home):
    shutil.copytree(FIXTURES / "format-2-series", home.path, dirs_exist_ok=True)
    expected = json.loads((home.path / "expected.json").read_text())
    before = home("status")
    assert home("forecast") == [pytest.approx(row, abs=1e-3) for row in expected]
    status = home("run", "--steps", 20)
    assert status["step"] == before["step"] + 20
    assert status["validation_loss"] < before["validation_loss"] + 0.02


def test_a_list_run_with_a_growth_trial_in_the_first_format_opens_and_resumes(home):
    shutil.copytree(FIXTURES / "format-1-list", home.path, dirs_exist_ok=True)
    expected = json.loads((home.path / "expected.json").read_text())
    status = home("status")
    assert {key: status[key] for key in expected["status"]} == expected["status"]
    assert home("score", home.path / "words.txt")["nats_per_char"] == pytest.approx(expected["nats_per_char"], abs=1e-4)
    assert home("run", "--steps", 700)["validation_loss"] < status["validation_loss"]
    assert '"action": "keep"' in (home.path / "runs/old/journal.jsonl").read_text()


def test_a_trackers_store_in_the_first_format_opens_resumes_and_rolls_back(home):
    shutil.copytree(FIXTURES / "format-1-tracker", home.path, dirs_exist_ok=True)
    expected = json.loads((home.path / "expected.json").read_text())
    inputs = torch.linspace(-1, 1, 24).view(4, 3, 2)
    assert home.get_widths() == {"l0": 5}
    assert home("verify")["damaged"] == []
    lstm = growable.LSTM(2, 3)
    head = torch.nn.Linear(3, 1)
    optimizer = torch.optim.AdamW([*lstm.parameters(), *head.parameters()], lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [8], 0.5)
    with growable.Tracker("mine", lstm, [head], optimizer, scheduler, home=home.path) as tracker:
        moments = [optimizer.state[bias] for bias in (lstm.bias_ih_l0, lstm.bias_hh_l0)]
        assert moments[0]["exp_avg"].any()
        assert torch.equal(moments[0]["exp_avg"], moments[1]["exp_avg"])
        lstm.bias_hh_l0.requires_grad_(False)  # that release had one bias
        for _ in range(5):
            optimizer.zero_grad()
            (loss := (head(lstm(inputs)[0]) - inputs[..., :1]).square().mean()).backward()
            optimizer.step()
            scheduler.step()
        assert tracker.steps == expected["steps"]
        assert loss.item() == pytest.approx(expected["loss_after_5_more"], 1e-4)
        tracker.rollback("1")
        assert head(lstm(inputs)[0]).flatten().tolist() == pytest.approx(expected["first"], abs=1e-6)


def test_a_trackers_store_in_the_second_format_opens_in_commands_and_resumes_with_its_moments(home):
    shutil.copytree(FIXTURES / "format-2-tracker", home.path, dirs_exist_ok=True)
    expected = json.loads((home.path / "expected.json").read_text())
    inputs = torch.linspace(-1, 1, 24).view(4, 3, 2)
    assert len(home("nodes")) == 13
    assert len(home("diff", 1, 2)["edits"]) == 2
    assert home("report")
    model = torch.nn.ModuleDict({"a": growable.LSTM(2, 3), "b": torch.nn.Linear(3, 1), "c": torch.nn.Linear(1, 1)})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with growable.Tracker("mine", model.a, [model.b], optimizer, model=model, home=home.path):
        assert model.c(model.b(model.a(inputs)[0])).flatten().tolist() == pytest.approx(expected["outputs"], abs=1e-6)
        assert optimizer.state[model.a.weight_ih_l2]["exp_avg"][:, 3:].tolist() == expected["moment"]
        assert len(optimizer.state) == 16


def test_a_store_in_the_third_format_has_its_tags_origin_and_whole_model(home):
    shutil.copytree(FIXTURES / "format-3", home.path, dirs_exist_ok=True)
    expected = json.loads((home.path / "expected.json").read_text())
    inputs = torch.linspace(-1, 1, 24).view(2, 4, 3)
    assert home("score", "tuned", home.path / "rhyme.txt")["nats_per_char"] == pytest.approx(
        expected["score"], abs=0.01
    )
    assert home("log", "tuned")[-1]["tags"] == ["kept"]
    assert home("status", "tuned")["watching"].startswith("widen")
    assert home("run", "tuned", "--steps", 2)["origin"]["name"] == "first@000002"
    model = Model(forward_every_step, torch.nn.GRU(3, 2, batch_first=True), head=torch.nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with growable.Tracker("mine", model, optimizer=optimizer, inputs=inputs, home=home.path):
        assert model(inputs).flatten().tolist() == pytest.approx(expected["outputs"], abs=1e-6)
        assert len(optimizer.state) == 6


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_state_dict_in_an_earlier_format_loads(version):
    state = load_file(FIXTURES / f"format-{version}-lstm.safetensors")
    lstm = growable.LSTM(2, 1)
    expected = state.pop("expected")
    lstm.load_state_dict(state)
    assert torch.allclose(lstm(torch.linspace(-1, 1, 24).view(4, 3, 2))[0], expected, atol=1e-6)


def test_the_log_keeps_the_edits_of_pruned_snapshots(trained):
    trained.write_policy({"lower": 50, "upper": 40}, snapshots={"keep": {"last": 1, "hourly": 0, "daily": 0}})
    pruned = int(trained("apply")["snapshot"]) + 1
    trained("run", "--steps", 60)
    log = trained("log")
    assert pruned not in [int(entry["id"]) for entry in log]
    assert "widen lower from 48 to 50" in [edit for entry in log for edit in entry["edits"]]


def test_a_manual_snapshot_is_kept_through_edits_and_rollbacks(trained):
    trained.write_policy({"lower": 9}, snapshots=KEEP_NOTHING)
    trained("apply")
    snapshot_ids = [trained("snapshot")["id"] for _ in range(2)]
    for width in (10, 11):
        trained.write_policy({"lower": width}, snapshots=KEEP_NOTHING)
        trained("apply")
    for _ in range(2):
        trained("rollback", snapshot_ids[0])
    assert set(snapshot_ids) <= set(list_snapshot_ids(trained))


def test_a_rollback_target_is_kept_longer_than_the_rollbacks_own_snapshot(trained):
    assert CheckpointStore(trained.checkpoints).list_entries()[0].reason == "start"
    trained("rollback", "000001")
    rollback_id = list_snapshot_ids(trained)[-1]
    trained.write_policy({"lower": 9}, snapshots=KEEP_NOTHING)
    trained("run", "--steps", 1)
    assert rollback_id not in list_snapshot_ids(trained)
    assert "000001" in list_snapshot_ids(trained)


def test_a_training_loop_keeps_a_bounded_number_of_snapshots(home):
    home.write("policies/loop.yaml", f"layers: {{l0: {{width: 2}}}}\nsnapshots: {KEEP_NOTHING}\n")
    with growable.Tracker("loop", growable.LSTM(1, 2), home=home.path) as tracker:
        requested_ids = [tracker.snapshot() for _ in range(22)]
        validation_ids = [tracker.snapshot(loss=loss) for loss in (3.0, 2.0, 1.0)]
        remaining_ids = [name for name in list_snapshot_ids(home) if name >= requested_ids[0]]
        assert remaining_ids == [*requested_ids[-20:], validation_ids[-1]]
