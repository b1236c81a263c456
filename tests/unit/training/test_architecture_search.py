"""How an architecture search chooses its winner, and how its state is stored."""

from growable.migrations.search_state import migrate_search_state
from growable.runtime.messages import TryRequest
from growable.serialization import decode_value
from growable.training.architecture_search import SearchState, SearchTrial, select_winner

RESOLUTION = 0.01


def create_trial(name, parameters, midway_loss, final_loss, spread=0.0):
    sequence_losses = [final_loss + spread * (-1) ** index for index in range(16)]
    return SearchTrial(
        name, "", parameters=parameters, curve=[midway_loss, final_loss], sequence_losses=sequence_losses
    )


def test_a_draft_must_win_by_more_than_noise():
    unchanged = create_trial("unchanged", 10, 1.52, 1.5)
    assert select_winner([unchanged, create_trial("a", 10, 1.52, 1.498)], RESOLUTION)[0] is unchanged
    assert select_winner([unchanged, create_trial("a", 10, 1.52, 1.48, spread=0.1)], RESOLUTION)[0] is unchanged
    assert select_winner([unchanged, create_trial("a", 10, 1.52, 1.48)], RESOLUTION)[0].name == "a"


def test_a_larger_draft_that_improves_fast_gets_another_round():
    unchanged = create_trial("unchanged", 10, 1.51, 1.5)
    assert select_winner([unchanged, create_trial("big", 40, 1.6, 1.52)], RESOLUTION)[1].name == "big"
    assert select_winner([unchanged, create_trial("big", 40, 1.53, 1.52)], RESOLUTION)[1] is None


def test_a_search_state_in_format_1_is_read():
    trial = {"name": "a", "policy": "text", "seconds": 2.0, "steps": 9, "snapshot": "000005", "parameters": 7}
    stored = {
        "format": 1,
        "request": {"drafts": [["a.yaml", "text"]], "seconds": 2.0, "from": "best"},
        "base": "000002",
        "line": "000004",
        "trials": [{**trial, "curve": [1.5, None], "rows": [0.5]}],
        "rounds": 2,
    }
    assert decode_value(SearchState, migrate_search_state(stored)) == SearchState(
        TryRequest((("a.yaml", "text"),), 2.0, "best"),
        base_snapshot="000002",
        head_snapshot="000004",
        trials=[SearchTrial(**trial, curve=[1.5, None], sequence_losses=[0.5])],
        round_count=2,
    )
