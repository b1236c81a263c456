"""A run follows appends to its training file, and rejects a rotated one."""

from tests.support.home import OTHER_TEXT, TEXT, wait_until


def test_a_restart_on_a_rotated_file_is_refused_until_the_policy_changes(home):
    home.write_policy({"a": 4}, phrases=False)
    home("run", "bard", "--steps", 1)
    home.write("text.txt", OTHER_TEXT[:2000])
    assert "log rotation" in home.expect_refusal("run", "bard", "--steps", 1)
    home.write("short.txt", OTHER_TEXT[:2000])
    home.write_policy({"a": 4}, phrases=False, data={"train": "../short.txt"})
    home("run", "bard", "--steps", 1)
    assert home.load_state().progress.dataset_summary.size <= 2001


def test_a_live_run_follows_appends_and_keeps_its_data_after_a_rotation(home):
    home.write_policy({"a": 4}, phrases=False)
    home.start()

    def append_and_get_events():
        with (home.path / "text.txt").open("a") as file:
            file.write("one more line\n")
        return home.read_events("data")

    wait_until(append_and_get_events)
    home.write("text.txt", OTHER_TEXT[:2000])
    assert "log rotation" in wait_until(lambda: home("status")["data_problem"])
    home("stop")
    assert home.load_state().progress.dataset_summary.size > 0.9 * len(TEXT)
