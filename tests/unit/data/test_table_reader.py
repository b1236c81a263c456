"""Frames, Parquet and JSON Lines give their exact values, and the limits apply to decompressed data."""

import csv
import datetime
import decimal
import gzip
import json
import random

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

from growable import limits
from growable.data import files as sources
from growable.data.table_reader import open_table
from growable.data.tables.frames import Frame
from growable.errors import Refused
from growable.tasks.series.grid import ColumnSpec, read_grid
from growable.tasks.series.parsing import infer_column_roles


def read_table(source, targets=("y",), group=None):
    with open_table([source], "utf-8", None) as raw_table:
        return read_grid(raw_table, ColumnSpec(("time",), group, targets, ()), None).table


def read_column(source, column):
    with open_table([source], "utf-8", None) as raw_table:
        raw_table.load_columns([column])
        return [cell for (cell,) in raw_table.run_query(f"SELECT {raw_table.get_sql_name(column)} FROM cells")]


def get_next_label(table):
    return table.frequency.format_steps(np.array([table.end]))[0]


def create_zoned_source(kind, times, tmp_path):
    if kind == "pandas":
        return Frame(pd.DataFrame({"y": range(len(times))}, index=times.rename("time")))
    instants = pl.Series(times.tz_convert(None).to_numpy()).dt.replace_time_zone("UTC")
    frame = pl.DataFrame({"y": range(len(times)), "time": instants.dt.convert_time_zone(str(times.tz))})
    if kind == "polars":
        return Frame(frame)
    frame.write_parquet(tmp_path / "t.parquet")
    return tmp_path / "t.parquet"


@pytest.mark.parametrize("kind", ["parquet", "pandas", "polars"])
@pytest.mark.parametrize(
    ("zone", "frequency"),
    [
        ("Europe/Berlin", "D"),
        ("Asia/Kolkata", "B"),
        ("America/Los_Angeles", "D"),
        ("Pacific/Auckland", "W-MON"),
        ("Asia/Tokyo", "MS"),
        ("America/St_Johns", "ME"),
    ],
)
def test_zoned_dates_keep_their_local_day(tmp_path, kind, zone, frequency):
    times = pd.date_range("2023-03-01", periods=41, freq=frequency, tz=zone)
    table = read_table(create_zoned_source(kind, times[:-1], tmp_path))
    assert get_next_label(table) == str(times[-1].date())
    assert table.values[0].tolist() == list(range(40))


@pytest.mark.parametrize("kind", ["parquet", "pandas", "polars"])
@pytest.mark.parametrize(("zone", "start"), [("Europe/Berlin", "2023-10-28"), ("America/St_Johns", "2023-03-11")])
def test_zoned_hours_are_continuous_across_daylight_saving(tmp_path, kind, zone, start):
    times = pd.date_range(start, periods=61, freq="h", tz=zone)
    table = read_table(create_zoned_source(kind, times[:-1], tmp_path))
    assert get_next_label(table) == str(times[-1])
    assert table.values[0].tolist() == list(range(60))


def test_a_fixed_offset_in_a_pandas_frame_keeps_the_local_day():
    times = pd.to_datetime([f"2024-01-{day:02}T00:00+05:30" for day in range(1, 21)])
    assert get_next_label(read_table(Frame(pd.DataFrame({"time": times, "y": range(20)})))) == "2024-01-21"


@pytest.mark.parametrize("zone", ["+05:30", "Asia/Kolkata"])
def test_a_zone_in_pandas_parquet_metadata_keeps_the_local_day(tmp_path, zone):
    metadata = json.dumps({"columns": [{"name": "time", "metadata": {"timezone": zone}}, {"name": "y"}]})
    rows = "SELECT TIMESTAMPTZ '2024-01-01 00:00:00+05:30' + to_days(range) AS time, range AS y FROM range(20)"
    duckdb.execute(f"COPY ({rows}) TO '{tmp_path / 't.parquet'}' (KV_METADATA {{pandas: '{metadata}'}})")
    assert get_next_label(read_table(tmp_path / "t.parquet")) == "2024-01-21"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_a_frame_gives_its_exact_values(make_frame, dtype):
    generator = np.random.default_rng(0)
    values = (generator.normal(size=5000) * 10.0 ** generator.integers(-20, 20, 5000)).astype(dtype)
    values[7] = np.nan
    table = read_table(Frame(make_frame({"time": np.arange(5000), "y": values})))
    np.testing.assert_array_equal(table.values[0], values.astype(np.float64))


def test_unused_frame_columns_of_any_type_are_ignored():
    used = {"time": [1, 2, 3], "y": [0.5, 1.5, 2.5]}
    nested = {"list": [[1], [], [2, 3]], "struct": [{"a": 1}] * 3, "bytes": [b"\xff\0"] * 3}
    pandas_frame = pd.DataFrame(used | nested | {0: [1j, 2j, 3j], "object": [object()] * 3})
    pandas_frame.insert(0, "list", 0, allow_duplicates=True)
    polars_frame = pl.DataFrame(used | nested | {"object": pl.Series([object()] * 3, dtype=pl.Object)})
    assert read_table(Frame(pandas_frame)).values.tolist() == [used["y"]]
    assert read_table(Frame(polars_frame)).values.tolist() == [used["y"]]
    with open_table([Frame(polars_frame)], "utf-8", None) as raw_table:
        assert infer_column_roles(raw_table, None, []).numeric == ("y",)


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (pd.Series([2**60 + 1, None], dtype="Int64"), [str(2**60 + 1), None]),
        (pd.Series([1.5, None], dtype="Float32"), ["1.5", None]),
        (pd.Series([1.5, np.nan], dtype="float16"), ["1.5", None]),
        (pd.Series(["a", None], dtype="category"), ["a", None]),
        (pd.Series(["a\nb", 7, None, decimal.Decimal("1.25")]), ["a\nb", "7", None, "1.25"]),
        (pd.Series([datetime.date(2024, 2, 29), None]), ["2024-02-29", None]),
        (pd.Series(pd.period_range("2024-01", periods=2, freq="M")), ["2024-01", "2024-02"]),
        (pl.Series(["a", None], dtype=pl.Categorical), ["a", None]),
        (pl.Series([decimal.Decimal("1.25"), None]), ["1.25", None]),
        (pl.Series([1, None], dtype=pl.Int128), ["1", None]),
        (pl.Series([datetime.date(2024, 2, 29), None]), ["2024-02-29", None]),
        (pl.Series([datetime.time(1, 30), None]), ["01:30:00", None]),
        (pl.Series([None, None]), [None, None]),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_a_frame_column_of_each_type_is_read(series, expected):
    assert read_column(Frame(series.to_frame("x")), "x") == expected


def test_decimal_commas_in_another_column_do_not_change_a_typed_number(tmp_path):
    data = {"time": [1, 2], "y": [1.234, 2.345], "text": ["1,5", "2,5"]}
    pl.DataFrame(data).write_parquet(tmp_path / "t.parquet")
    pl.DataFrame(data).write_ndjson(tmp_path / "t.jsonl")
    for source in (Frame(pd.DataFrame(data)), tmp_path / "t.parquet", tmp_path / "t.jsonl"):
        assert read_table(source, ("y", "text")).values.tolist() == [[1.234, 2.345], [1.5, 2.5]]


@pytest.mark.parametrize("key", ["text", "a/b~c", "$.x[0]", "it's", "0", "*", "ID"])
def test_json_lines_strings_are_verbatim_beside_other_types(tmp_path, key):
    strings = ['say "hi"', "2020-01-02T03:04:05Z", "01/02/2020", "007", "123E4567-E89B-12D3-A456-426614174000"]
    values = [*strings, 1984, 0.1, True, None]
    (tmp_path / "t.jsonl").write_text("".join(json.dumps({"id": 1, key: value}) + "\n" for value in values))
    assert read_column(tmp_path / "t.jsonl", key) == [*strings, "1984", "0.1", "true", None]


def test_json_lines_dates_keep_their_spelling_and_offset(tmp_path):
    times = [f"2024-01-{day:02}T00:00:00+09:00" for day in range(1, 21)]
    (tmp_path / "t.jsonl").write_text("".join(json.dumps({"time": time, "y": 1}) + "\n" for time in times))
    assert read_column(tmp_path / "t.jsonl", "time") == times
    assert get_next_label(read_table(tmp_path / "t.jsonl")) == "2024-01-21"


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "note", ["a|b|c|d", "a;b;c;d", "a,b,c,d", "a\tb\tc\td", "two\nlines", "x" * 3_000_000], ids=len
)
def test_an_unused_column_does_not_affect_the_delimiter(tmp_path, delimiter, note):
    rows = [(index, index + 0.5, note if len(note) < 100 or index == 0 else "") for index in range(50)]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("time", "y", "note"), *rows])
    assert read_table(tmp_path / "t.csv").values[0].tolist() == [row[1] for row in rows]


def test_a_single_column_may_have_decimal_commas(tmp_path):
    (tmp_path / "t.csv").write_text("y\n1,5\n2,25\n")
    assert read_column(tmp_path / "t.csv", "y") == ["1,5", "2,25"]


def test_an_unclosed_quote_does_not_swallow_the_rows_after_it(tmp_path):
    (tmp_path / "t.csv").write_text('time,y,note\n1,1,ok\n2,2,"oops\n' + "".join(f"{i},1,ok\n" for i in range(3, 9)))
    with pytest.raises(Refused, match=r"t\.csv:3: a quote in this row is never closed"):
        read_table(tmp_path / "t.csv")


def test_quotes_that_do_not_enclose_a_cell_are_text(tmp_path):
    notes = ['"Yes," she said', '5" disk', '"unclosed', "plain", '"a" or "b"', '"last" row']
    (tmp_path / "t.tsv").write_text("y\tnote\n" + "".join(f"1\t{note}\n" for note in notes))
    assert read_column(tmp_path / "t.tsv", "note") == notes


def test_record_boundaries_agree_with_duckdb_on_random_quoting(tmp_path):
    generator = random.Random(0)
    for _ in range(20):
        text = "".join(generator.choices(['"', '"', " ", ",", "a", "\na"], k=300))
        (tmp_path / "t.csv").write_text(f'y{",z" * 40}\na{text}\na"a\n')
        with open_table([tmp_path / "t.csv"], "utf-8", None, text_column="y") as raw_table:
            part = raw_table.parts[0]
            assert raw_table.run_query(f"SELECT count(*) FROM ({part.build_query([0], 1000)})") == [(part.row_count,)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv.gz", b"t,y\n" + b"1,2\n" * 99_999, "more than 2,000 rows"),
        ("t.csv.gz", b"t,y\n1,2\n" + b"\n" * 99_999, "more than 2,000 rows"),
        ("t.jsonl.gz", b'{"y":1}\n' * 99_999, "more than 2,000 rows"),
        ("t.csv.gz", b"t,y\n1,2\n2," + b"3" * 99_999, r"gz:3: the row is longer than 5,000 bytes"),
        ("t.csv.gz", b't,y\n1,"' + b"3\n" * 99_999, r"gz:2: the row is longer than 5,000 bytes"),
        ("t.jsonl.gz", b'{"y":1}\n{"y":"' + b"3" * 99_999, r"gz:2: the row is longer than 5,000 bytes"),
        ("t.csv.gz", b"t,y\n" + (b"1," + b"2" * 999 + b"\n") * 999, "more than 200,000 bytes"),
        ("t.csv.gz", b"a," * 4096 + b"a\n" + (b"1," * 4096 + b"1\n") * 9, "more than 4,096 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_enforced_before_the_end_of_a_compressed_file(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(limits, "MAX_TABLE_ROWS", 2000)
    monkeypatch.setattr(limits, "MAX_TABLE_ROW_BYTES", 5000)
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 200_000)
    monkeypatch.setattr(sources, "CHUNK_BYTES", 1000)
    (tmp_path / name).write_bytes(gzip.compress(content) + b"reading this far gives another error")
    with pytest.raises(Refused, match=message):
        read_column(tmp_path / name, "y")


@pytest.mark.parametrize("name", ["t.csv", "t.ndjson", "t.parquet"])
def test_the_row_limit_is_exact_and_covers_all_files(tmp_path, monkeypatch, name):
    path = tmp_path / name
    getattr(pl.DataFrame({"y": ["two\nlines"] * 10}), f"write_{path.suffix[1:]}")(path)
    monkeypatch.setattr(limits, "MAX_TABLE_ROWS", 10)
    assert len(read_column(path, "y")) == 10
    monkeypatch.setattr(limits, "MAX_TABLE_ROWS", 19)
    with pytest.raises(Refused, match="more than 19 rows"), open_table([path, path], "utf-8", None):
        pass
