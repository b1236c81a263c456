"""The reloader loads appends at a bounded delay, and waits for rewrites."""

from types import SimpleNamespace

import pytest

from growable.data import file_cursor
from growable.data.file_cursor import FileCursor, find_last_line_end
from growable.data.files import compute_file_signature
from growable.training import data_reloader
from growable.training.data_reloader import DataReloader, WatchedDataset


class Simulation:
    """Runs a reloader on a real file with a simulated clock. A dataset is the bytes that were read."""

    def __init__(self, path, content):
        self.path = path
        self.now = 0.0
        self.full_read_seconds = 0.0
        self.updates = []
        path.write_bytes(content)
        self.reloader = DataReloader(self.create_watch(self.load_dataset(None, False)), lambda: self.now)

    def load_dataset(self, extendable, is_growing):
        cursor = extendable.cursors[0] if extendable else FileCursor.start(self.path)
        data, cursor = cursor.read_appended()
        data = data[: find_last_line_end(self.path) - cursor.offset] if is_growing else data
        self.now += 0 if extendable else self.full_read_seconds
        content = (extendable.content if extendable else b"") + data
        cursors = [cursor.advance(data)]
        return SimpleNamespace(content=content, cursors=cursors, signature=compute_file_signature([self.path]))

    def create_watch(self, dataset):
        self.dataset = dataset
        return WatchedDataset(object(), dataset, lambda: compute_file_signature([self.path]), self.load_dataset)

    def run(self, seconds, appended_each_second=b""):
        for _ in range(seconds):
            if appended_each_second:
                with self.path.open("ab") as file:
                    file.write(appended_each_second)
            self.now += 1
            self.reloader.check_files()
            if update := self.reloader.get_update():
                self.updates.append(update)
                self.reloader.watch = self.create_watch(update.dataset)
                self.reloader.finish_update(0.0)


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    monkeypatch.setattr(file_cursor, "BLOCK_BYTES", 16)
    monkeypatch.setattr(data_reloader, "AUDIT_BLOCKS", 8)
    return Simulation(tmp_path / "data.log", b"".join(b"%d\n" % i for i in range(300)))


def test_continuous_appends_are_loaded_at_a_bounded_delay_and_rate(simulation):
    for _ in range(100):
        simulation.run(1, b"row\n")
        assert simulation.path.stat().st_size - len(simulation.dataset.content) <= 5 * len(b"row\n")
    assert len(simulation.updates) == 20
    assert all(update.is_append for update in simulation.updates)


def test_an_unterminated_line_is_loaded_only_after_the_timeout(simulation):
    simulation.run(1, b"row\n12")
    simulation.run(50)
    assert simulation.dataset.content.endswith(b"row\n")
    simulation.run(100)
    assert simulation.dataset.content.endswith(b"row\n12")
    assert len(simulation.updates) == 2


def test_a_file_that_is_being_copied_in_is_waited_for_with_a_notice(simulation):
    simulation.path.write_bytes(b"")
    simulation.run(20, b"copied\n")
    assert not simulation.updates
    assert "data.log is being rewritten" in simulation.reloader.problem
    simulation.run(2)
    assert simulation.dataset.content == b"copied\n" * 20
    assert simulation.reloader.problem is None


def test_a_rewrite_that_never_ends_is_loaded_after_the_timeout_and_then_followed(simulation):
    simulation.full_read_seconds = 30
    simulation.path.write_bytes(b"")
    simulation.run(71, b"rotated\n")
    assert simulation.dataset.content == b"rotated\n" * 71


@pytest.mark.parametrize("later_rows", [b"", b"row\n"])
def test_a_correction_saved_with_an_append_is_loaded(simulation, later_rows):
    simulation.path.write_bytes(simulation.path.read_bytes().replace(b"\n150\n", b"\n999\n") + b"row\n")
    simulation.run(20, later_rows)
    assert b"\n999\n" in simulation.dataset.content
