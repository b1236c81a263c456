"""Interoperation with safetensors, ONNX, TensorBoard and torchrun."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import growable
from tests.support.home import Home, wait_until
from tests.support.text import find_ngram_rows

TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "growable"]


def test_safetensors_load_into_plain_torch(trained):
    trained("export", path := trained.path / "model.safetensors")
    with safe_open(path, "pt") as file:
        vocabulary, architecture = (json.loads(file.metadata()[key]) for key in ("vocabulary", "architecture"))
        hidden = file.get_tensor("input/characters")[[vocabulary.index(character) for character in "The list"]]
        hidden += file.get_tensor("input/phrases")[
            torch.tensor(find_ngram_rows(json.loads(file.metadata()["phrases"]), "The list"))
        ].sum(1)
        for layer in architecture["layers"]:
            name = layer["name"]
            lstm = torch.nn.LSTM(hidden.shape[1], layer["width"])
            for parameter, key in zip(lstm.parameters(), [f"from/{layer['reads'][0]}", f"from/{name}", "bias", None]):
                parameter.data = file.get_tensor(f"{name}/{key}") if key else 0 * parameter.data
            hidden = lstm(hidden)[0]
        logits = hidden @ file.get_tensor("readout/from/upper").T + file.get_tensor("readout/bias")
    model = growable.load(home=trained.path)
    assert torch.allclose(logits, model(model.encode("The list"))[0], atol=1e-5)


def test_onnx_runs_every_kind_of_layer(trained):
    slow = {"width": 9, "every": 3, "cell": "tanh"}
    sparse = {"width": 40, "cell": "gru", "wiring": "local", "fan_in": 30}
    trained.write_policy({"lower": 48, "drift": slow, "hub": {"width": 2, "super": True}, "upper": sparse})
    trained("run", "--steps", 20)
    trained("export", path := trained.path / "model.onnx")
    exported = onnx.load(path)
    onnx.checker.check_model(exported, full_check=True)
    session = ReferenceEvaluator(exported)
    vocabulary = json.loads(next(item.value for item in exported.metadata_props if item.key == "vocabulary"))
    state_size = exported.graph.input[1].type.tensor_type.shape.dim[1].dim_value
    state = np.zeros((3, state_size), np.float32)
    model = growable.load(home=trained.path)
    for character, expected in zip("The list", model(model.encode("The list"))[0].detach()):
        logits, state = session.run(None, {"ids": np.full(3, vocabulary.index(character)), "state": state})
        assert np.allclose(logits[2], expected, atol=1e-4)
    assert str(Path(growable.__file__).parent).encode() not in path.read_bytes()  # no stack trace in the metadata


def test_tensorboard_reads_a_run_across_a_rollback(trained):
    trained("rollback", "1")
    trained.write_policy({"lower": 50, "upper": 40}, training={"batch": 64})
    trained("run", "--steps", 170)
    events = EventAccumulator(str(trained.path / "runs/bard/tensorboard")).Reload()
    steps = [event.step for event in events.Scalars("loss/training")]
    assert steps == sorted(steps)
    assert 300 in steps
    assert steps[-1] == 470
    assert {"speed/chars_per_second", "size/parameters"} < set(events.Tags()["scalars"])
    assert any(tag.startswith("loss/validation") for tag in events.Tags()["scalars"])
    assert events.Histograms("usefulness/lower")[-1].histogram_value.num == 50
    edit_summaries = b" ".join(event.tensor_proto.string_val[0] for event in events.Tensors("edits/text_summary"))
    assert b"widen lower from 48 to 50" in edit_summaries
    assert b"roll back" in edit_summaries


def test_two_ranks_match_one_process_with_the_same_batch(trained, tmp_path):
    trained.write_policy({"lower": 48, "upper": 40}, training={"precision": "fp32", "dropout": 0.1, "batch": 15})
    single_process = Home(shutil.copytree(trained.path, tmp_path / "alone"))
    process = trained.spawn("run", "bard", "--steps", 10, launcher=TORCHRUN)
    assert process.wait() == 0, process.communicate()
    assert trained("run", "--steps", 2)["step"] == single_process("run", "--steps", 12)["step"]
    actual = trained.load_state().network.get_flat_tensors()
    for path, tensor in single_process.load_state().network.get_flat_tensors().items():
        if not path.startswith("factors"):
            assert torch.allclose(actual[path], tensor, atol=2e-4), path


def test_ranks_stay_identical_through_growth_culling_and_rollback(trained):
    process = trained.start(launcher=TORCHRUN)
    trained.write_policy({"lower": 64, "drift": {"width": 8, "every": 3}, "upper": 40})
    undo_id = trained("apply")["snapshot"]
    for arguments in (["cull", "--fraction", 0.1], ["rollback", undo_id], ["stop"]):
        trained.wait_for_steps(5)
        trained(*arguments)
    assert process.wait() == 0
    [event] = wait_until(lambda: trained.read_events("ranks"))
    assert event["comparisons"] >= 4
    assert event["mismatches"] == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_snapshots_move_between_cpu_and_gpu(trained):
    losses = [trained("status")["validation_loss"]]
    for device, width in (("cuda", 64), ("cpu", 60)):
        trained.write_policy({"lower": width, "upper": 40}, training={"device": device})
        losses.append(trained("run", "--steps", 150)["validation_loss"])
    assert losses == sorted(losses, reverse=True)
