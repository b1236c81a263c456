"""Reading only the rows appended to a table gives the rows of a full read."""

import csv
import gzip
import io
import json
import random

import pytest

from growable.data import files as sources
from growable.data.table_reader import open_table
from growable.data.tables.parts import NotResumableError
from growable.errors import Refused
from growable.tasks.series.parsing import parse_number_columns, parse_time_columns

NOTES = ["ok", "", "two\nlines", 'say "hi"', "a,b;c|d", "größer €", "\n\nblank lines\n\n1,2,3", '"']


def read_cells(path, cursor=None, encoding="utf-8"):
    with open_table([path], encoding, None, cursors=[cursor] if cursor else ()) as raw_table:
        raw_table.load_columns(raw_table.header)
        return raw_table.run_query("SELECT * EXCLUDE (part, misfit) FROM cells"), raw_table.get_cursors()[0]


def read_values(path, cursor=None):
    with open_table([path], "utf-8", None, cursors=[cursor] if cursor else ()) as raw_table:
        raw_table.load_columns(["time", "y"])
        time = parse_time_columns(raw_table, ["time"], None, None).sql
        value = parse_number_columns(raw_table, ["y"])["y"]
        rows = raw_table.run_query(f"SELECT make_timestamp(({time})::BIGINT)::DATE::VARCHAR, {value} FROM cells")
        return rows, raw_table.get_cursors()[0]


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def format_row(name, row, terminator):
    if name == "t.jsonl":
        return json.dumps(dict(zip(("t", "note", "y"), row)), ensure_ascii=False) + terminator
    output = io.StringIO()
    csv.writer(output, delimiter="\t" if name == "t.tsv" else ",", lineterminator="\r\n").writerow(row)
    return output.getvalue().replace("\r\n", "\n").replace("\n", terminator)


@pytest.mark.parametrize(
    ("name", "terminator", "encoding"),
    [("t.csv", "\n", "utf-8"), ("t.csv", "\r\n", "utf-8-sig"), ("t.tsv", "\r", "cp1252"), ("t.jsonl", "\r\n", "utf-8")],
)
def test_appends_split_at_any_byte_give_each_row_once(tmp_path, monkeypatch, name, terminator, encoding):
    monkeypatch.setattr(sources, "CHUNK_BYTES", 7)
    generator = random.Random(name + terminator)
    rows = [(str(index), generator.choice(NOTES), f"{index}.5") for index in range(16)]
    lines = [format_row(name, row, terminator) + terminator * (generator.random() < 0.2) for row in rows]
    head = "" if name == "t.jsonl" else "Title" + terminator + format_row(name, ("t", "note", "y"), terminator)
    content = (head + "".join(lines)).encode(encoding)
    offset = len((head + "".join(lines[:6])).encode(encoding))
    path = tmp_path / name
    path.write_bytes(content[:offset])
    actual, cursor = read_cells(path, None, encoding)
    while offset < len(content):
        length = generator.randint(0, len(content) // 10)
        append_bytes(path, content[offset : offset + length])
        offset += length
        new_rows, cursor = read_cells(path, cursor, encoding)
        actual += new_rows
    assert [row[1:] for row in actual] == rows
    assert actual == read_cells(path, None, encoding)[0]
    assert cursor.byte_offset == len(content)


def test_earlier_bytes_are_not_read(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("t;y\n1;2\n2;3\n")
    _, cursor = read_cells(path)
    path.write_bytes(b"\0" * cursor.byte_offset + b"3;4\n")
    assert read_cells(path, cursor)[0] == [(4, "3", "4")]


@pytest.mark.parametrize(
    ("partial", "rest"), [(b"3", b",\xc3\xa9\n"), (b'3,"', b'\xc3\xa9"\n'), (b"3,\xc3", b"\xa9\n")]
)
def test_a_row_that_a_full_read_omits_is_read_when_complete(tmp_path, partial, rest):
    path = tmp_path / "t.csv"
    path.write_bytes(b"t,y\n1,a\n2,b\n" + partial)
    rows, cursor = read_cells(path)
    append_bytes(path, rest)
    assert rows + read_cells(path, cursor)[0] == [(2, "1", "a"), (3, "2", "b"), (4, "3", "é")]


def test_an_accepted_unterminated_row_is_resumable_only_if_it_does_not_grow(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("t,y\n1,2\n2,3")
    _, cursor = read_cells(path)
    rows, cursor = read_cells(path, cursor)
    assert rows == []
    path.write_text("t,y\n1,2\n2,3\n3,4\n")
    assert read_cells(path, cursor)[0] == [(4, "3", "4")]
    path.write_text("t,y\n1,2\n2,35\n")
    with pytest.raises(NotResumableError, match="has grown"):
        read_cells(path, cursor)


def test_appended_rows_keep_the_decimal_mark_and_the_date_order(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text('time,y\n01/30/2020,"1,5"\n01/31/2020,"2,5"\n')
    _, cursor = read_values(path)
    rows, cursor = read_values(path, cursor)
    assert rows == []
    append_bytes(path, b'02/01/2020,"1,234"\n')
    assert read_values(path, cursor)[0] == [("2020-02-01", 1.234)]


@pytest.mark.parametrize("row", [b'2020-01-03,"1,5"\n', b"2020-01-03,x\n", b"soon,1\n", b"2020-01-03\n", b"\xff,1\n"])
def test_a_row_that_contradicts_the_earlier_read_is_not_resumable(tmp_path, row):
    path = tmp_path / "t.csv"
    path.write_text('time,y\n2020-01-01,"1,234"\n2020-01-02,"2,345"\n')
    _, cursor = read_values(path)
    append_bytes(path, row)
    with pytest.raises(NotResumableError):
        read_values(path, cursor)


def test_an_error_in_appended_rows_names_the_line_in_the_file(tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_text('{"y": 1}\n\n{"y": 2}\n')
    _, cursor = read_cells(path)
    append_bytes(path, b'{"y": 3}\n{"y": }\n')
    with pytest.raises(Refused, match=r"t\.jsonl:5: each line"):
        read_cells(path, cursor)


def test_compressed_and_utf16_files_have_no_cursor(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"t,y\n1,2\n"))
    (tmp_path / "t.csv").write_text("t,y\n1,2\n", encoding="utf-16")
    assert read_cells(tmp_path / "t.csv.gz") == ([(2, "1", "2")], None)
    assert read_cells(tmp_path / "t.csv", None, "utf-16") == ([(2, "1", "2")], None)
