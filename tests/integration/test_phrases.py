import json
import random
import shutil
from pydoc_data.topics import topics

import pytest
import torch
from safetensors import safe_open

import growable
from growable.tasks.text.ngrams import (
    NGRAM_EMBEDDING_KEY,
)
from tests.support.home import FIXTURES, OTHER_TEXT, TEXT

LAYER_WIDTHS = {"lower": 48, "upper": 40}


@pytest.mark.parametrize("kind", ["book", "list", "tiny", "random"])
def test_auto_enables_phrases_only_if_they_are_predictive(home, kind):
    texts = {
        "book": TEXT,
        "list": "\n".join(TEXT.split()),
        "tiny": topics["objects"][:3000],
        "random": "".join(random.Random(0).choices("acgt", k=90_000)),
    }
    status = home("run", home.write("mine.txt", texts[kind]), *(["--lines"] if kind == "list" else []), "--steps", 1)
    assert (status["phrases"] > 0) == (kind in ("book", "list"))


def test_phrases_lower_the_loss_at_equal_width_and_steps(home):
    losses = []
    for setting in ("auto", False):
        home.write_policy({"a": 32}, to=f"policies/{setting}.yaml", phrases=setting, training={"batch": 64})
        losses.append(home("run", setting, "--steps", 200)["validation_loss"])
    assert losses[0] < losses[1] - 0.1


def test_removing_phrases_reports_the_loss_increase_and_adding_them_is_exact(trained):
    before = trained.load_state()
    count = trained("status")["phrases"]
    trained.write_policy(LAYER_WIDTHS, phrases=False)
    plan = trained("plan")
    result = trained("apply")
    assert plan["edits"] == result["edits"]
    assert result["edits"][-1]["description"] == f"remove {count:,} phrases"
    assert result["loss_after"] - result["loss_before"] == pytest.approx(plan["cost"])
    assert plan["cost"] > 0.05
    without = trained("run", "--steps", 50)
    assert without["phrases"] == 0
    assert NGRAM_EMBEDDING_KEY not in trained.load_state().network.weights
    trained.write_policy(LAYER_WIDTHS, phrases="auto")
    added = trained("apply")
    assert added["loss_after"] == pytest.approx(added["loss_before"], abs=1e-3)
    assert trained("status")["phrases"] == count
    assert trained("run", "--steps", 100)["validation_loss"] < without["validation_loss"] - 0.05
    trained("rollback", result["snapshot"])
    assert torch.equal(
        trained.load_state().network.weights[NGRAM_EMBEDDING_KEY], before.network.weights[NGRAM_EMBEDDING_KEY]
    )


def test_an_old_run_gets_phrases_only_when_asked_and_then_exactly(home):
    shutil.copytree(FIXTURES / "format-1", home.path, dirs_exist_ok=True)
    assert home("run", "--steps", 2)["phrases"] == 0
    with (home.path / "rhyme.txt").open("a") as file, (home.path / "policies/old.yaml").open("a") as policy:
        file.write(TEXT)
        file.flush()
        assert home("run", "--steps", 2)["phrases"] == 0
        before = home("score", home.path / "rhyme.txt")["nats_per_char"]
        policy.write("\nphrases: auto\n")
    assert home("apply")["edits"][-1]["kind"] == "phrases"
    assert home("status")["phrases"] > 4096
    assert home("score", home.path / "rhyme.txt")["nats_per_char"] == pytest.approx(before, abs=1e-5)


def test_new_text_adds_phrases_and_preserves_existing_logits(trained):
    old = growable.load(home=trained.path)
    trained.write("text.txt", TEXT + "☃ and ☃☃ go skiing. " * 30 + OTHER_TEXT)
    trained("run", "--steps", 0)
    new = growable.load(home=trained.path)
    ids = old.encode(TEXT[:300])
    assert " ☃" in trained.load_state().task.ngrams.decode_ngrams(new.vocabulary)
    assert torch.allclose(new(ids)[0][:, : len(old.vocabulary)], old(ids)[0], atol=1e-5)


def test_the_snapshot_size_limit_bounds_the_table(home):
    home.write_policy({"a": 8}, snapshots={"max_size": "2MB"})
    assert home("run", "bard", "--steps", 20)["phrases"] > 0
    assert max(entry["bytes"] for entry in home("log")) < 4e5


def test_a_loaded_model_keeps_the_ngram_context_in_its_state(trained):
    model = growable.load(home=trained.path)
    ids = torch.stack([model.encode(TEXT[i : i + 40]) for i in (0, 500)], 1)
    state = None
    parts = []
    for part in ids.split([1, 2, 9, 28]):
        logits, state = model(part, state and tuple(tensor.detach() for tensor in state))
        parts.append(logits)
    assert torch.allclose(torch.cat(parts), model(ids)[0], atol=1e-5)
    assert torch.allclose(model(ids[9:, 0], model(ids[:9, 0])[1])[0], model(ids)[0][9:, 0], atol=1e-5)
    assert torch.allclose(model.readout(model.lstm(model.embedding(ids))[0]), model(ids)[0])


def test_an_export_with_phrases_has_a_distinct_format_and_embedding_key(trained):
    trained("export", path := trained.path / "model.safetensors")
    with safe_open(path, "pt") as file:
        assert file.metadata()["growable_format"] == "2"
        assert "readout/embedding" not in list(file.keys())
        assert len(json.loads(file.metadata()["phrases"])) == len(file.get_tensor(NGRAM_EMBEDDING_KEY))
    trained.write_policy(LAYER_WIDTHS, phrases=False)
    trained("apply")
    trained("export", path)
    with safe_open(path, "pt") as file:
        assert file.metadata()["growable_format"] == "1"
        assert "readout/embedding" in list(file.keys())
