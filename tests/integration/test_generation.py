import itertools
import math

import numpy as np
import pytest
import torch

import growable
from growable.model.architecture import Layer
from growable.model.state import create_generator
from growable.tasks.text.generation import TextDecoder
from growable.tasks.text.model import TextContext
from growable.tasks.text.search import SearchOptions, _generate_rollouts, fit_heuristic, run_beam_search
from growable.tasks.text.split import Holdout
from tests.support.home import Home, generate_names
from tests.support.reference import compute_logits, create_test_network


def compute_repeated_fraction(text):
    substrings = [text[i : i + 20] for i in range(len(text) - 19)]
    return 1 - len(set(substrings)) / len(substrings)


def test_samples_follow_their_seed_prime_and_length(trained):
    options = ["sample", "--prime", "The ", "--length", 60, "--seed", 3]
    [one] = trained(*options)
    assert len(one["text"]) == 60
    assert trained.run_command(*options)[0] == f"The {one['text']}\n"
    many = trained(*options, "--count", 40)
    assert len({sample["text"] for sample in many}) == 40
    assert many == trained(*options, "--count", 40)


@pytest.mark.parametrize("search_options", [[], ["--search", "beam"], ["--search", "astar", "--lookahead", 9]])
def test_reported_bits_match_the_loaded_model_after_warmup(trained, search_options):
    [sample] = trained("sample", "--prime", "If ", "--length", 120, *search_options)
    model = growable.load(home=trained.path)
    prelude = torch.from_numpy(trained.load_state().task.warmup_ids)
    ids = torch.cat([prelude, model.encode("If " + sample["text"])])
    nats = torch.nn.functional.cross_entropy(model(ids[:-1])[0][-120:], ids[-120:]).item()
    assert sample["bits_per_char"] == pytest.approx(nats / math.log(2), abs=0.02)
    assert len(prelude) > 100


@pytest.mark.parametrize("kind", ["beam", "astar"])
def test_a_search_repeats_itself_only_with_allow_loops(trained, kind):
    options = ["sample", "--search", kind, "--width", 16, "--length", 400]
    text = trained(*options)[0]["text"]
    assert len(text) == 400
    assert compute_repeated_fraction(text) == 0
    assert trained.run_command(*options)[0] == text + "\n"
    assert compute_repeated_fraction(trained(*options, "--allow-loops")[0]["text"]) > 0.3


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("lines", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_a_wide_search_equals_exhaustive_search(guided, lines, seed):
    network = create_test_network([Layer("a", 6), Layer("b", 3, every=2)], seed, symbols=4)
    weights = network.tensor_groups["average"] = {key: 4 * weight for key, weight in network.weights.items()}
    context = TextContext("\nabc", lines, Holdout(""), "\n", np.zeros(0, np.uint32))

    def compute_nats(text):
        ids = torch.tensor([0, *("\nabc".index(c) for c in text + "\n" * lines)])[:, None]
        logits = compute_logits(network.architecture, weights, {}, ids[:-1])
        return torch.nn.functional.cross_entropy(logits[:, 0], ids[1:, 0], reduction="sum").item()

    lengths = range(1, 5) if lines else [4]
    all_texts = ["".join(text) for n in lengths for text in itertools.product("\nabc"[lines:], repeat=n)]
    decoder = TextDecoder(network.to_functional_model())
    heuristic = fit_heuristic(decoder, context.warmup_ids, lines) if guided else None
    samples = run_beam_search(decoder, context, context.warmup_ids, 4, 3, SearchOptions(width=81), heuristic)
    assert [sample.text for sample in samples] == sorted(all_texts, key=compute_nats)[:3]


def test_the_heuristic_predicts_future_cost_after_surgery(trained):
    trained.write_policy({"lower": 40, "upper": 56, "drift": {"width": 8, "every": 3}})
    trained("apply")
    state = trained.load_state()
    decoder = TextDecoder(state.network.to_functional_model(), state.task.ngrams)
    heuristic = fit_heuristic(decoder, state.task.warmup_ids, False)
    features, ids, costs = _generate_rollouts(
        decoder, state.task.encode_text("A list "), False, heuristic.columns, create_generator(9)
    )
    assert np.corrcoef(heuristic.predict(features, slice(None), ids), costs)[0, 1] > 0.6


@pytest.fixture(scope="module")
def list_home(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("list"))
    home("run", home.write("names.txt", "\n".join(generate_names())), "--lines", "--steps", 150)
    return home


def test_items_are_whole_distinct_and_new(list_home):
    out, err = list_home.run_command("sample", "--prime", "ba", "--count", 60, "--seed", 0)
    items = out.split("\n")[:-1]
    assert len(set(items)) == 60
    assert all(item.startswith("ba") for item in items)
    assert not set(items) & set(generate_names())
    assert int(err.split()[1]) > 0
    assert err.startswith("Discarded")
    assert {s["text"] for s in list_home("sample", "--count", 200, "--no-new", "--seed", 0)} & set(generate_names())


def test_sampling_stops_when_no_new_item_is_found(list_home):
    assert "Found only" in list_home.run_command("sample", "--count", 5, "--temperature", 0)[1]


def test_beam_search_gives_the_likeliest_completions(list_home):
    completions = [
        "ka" + sample["text"] for sample in list_home("sample", "--prime", "ka", "--search", "beam", "--count", 5)
    ]
    candidates = {name for name in generate_names() if name.startswith("ka")} | set(completions)
    scored = list_home("score", list_home.write("rivals.txt", "\n".join(candidates)), "--each")
    total = {row["text"]: row["nats_per_char"] * row["chars"] for row in scored}
    assert len(set(completions)) == 5
    assert max(total[name] for name in completions) < sorted(total.values())[4] + 0.05


def test_score_ranks_lines_and_counts_their_ends(list_home):
    path = list_home.write("some.txt", "tttth\r\n\r\n banito \r\nx☃\r\n")
    assert [row["text"] for row in list_home("score", path, "--each")] == ["banito", "tttth", "x☃"]
    assert list_home("score", path)["chars"] == 16
