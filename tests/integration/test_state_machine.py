import pytest

from tests.support.state_machine import run_state_machine


@pytest.mark.parametrize("seed", range(2))
def test_acknowledged_changes_survive_any_sequence_of_commands_edits_stops_and_kills(seed):
    assert run_state_machine(examples=2, steps=20, number=seed)["rules"] > 20
