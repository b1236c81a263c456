"""A file cursor accepts appends and detects every other change."""

import os
import random

import pytest

from growable.data import file_cursor
from growable.data.file_cursor import FileAuditor, FileCursor, find_last_line_end


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(file_cursor, "BLOCK_BYTES", 16)
    return tmp_path / "data.log"


def consume_appended(cursor):
    data, cursor = cursor.read_appended()
    return cursor.advance(data)


def test_a_cursor_advanced_in_steps_equals_a_fresh_scan(path):
    rng = random.Random(0)
    path.touch()
    cursor = FileCursor.start(path)
    for _ in range(60):
        with path.open("ab") as file:
            file.write(rng.randbytes(rng.choice([0, 1, 15, 16, 17, 50])))
        assert cursor.is_intact()
        cursor = consume_appended(cursor)
        assert cursor == FileCursor.scan(path)
        assert find_last_line_end(path) == path.read_bytes().rfind(b"\n") + 1


@pytest.mark.parametrize("size", [100, 1009])
@pytest.mark.parametrize("change", ["truncate", "delete", "insert", "overwrite", "replace"])
def test_a_rewrite_is_detected_at_once(path, size, change):
    path.write_bytes(data := random.Random(size).randbytes(size))
    cursor = FileCursor.scan(path)
    corrected = data[:50] + bytes([data[50] ^ 1]) + data[51:]
    match change:
        case "truncate":
            path.write_bytes(data[:-1])
        case "delete":
            path.unlink()
        case "insert":
            path.write_bytes(data[:50] + b"x" + data[50:])
        case "overwrite":
            path.write_bytes(corrected)
            os.utime(path, ns=(0, cursor.stat.mtime_ns + 1))
        case "replace":
            path.with_suffix(".new").write_bytes(corrected + b"more")
            path.with_suffix(".new").replace(path)
    assert not cursor.is_intact()


@pytest.mark.parametrize("keeps_growing", [False, True])
@pytest.mark.parametrize("index", range(20, 1000, 190))
def test_the_auditor_finds_a_correction_saved_with_an_append(path, index, keeps_growing):
    path.write_bytes(data := bytearray(random.Random(0).randbytes(1000)))
    cursor = FileCursor.scan(path)
    auditor = FileAuditor([cursor])
    path.write_bytes(data := data + b"first")
    cursor = consume_appended(cursor)
    assert all(auditor.verify_next([cursor], 4) for _ in range(7))
    data[index] ^= 1
    results = []
    for iteration in range(20):
        if keeps_growing or not iteration:
            path.write_bytes(data := data + b"row")
            cursor = consume_appended(cursor)
        results.append(auditor.verify_next([cursor], 4))
    assert not all(results)
