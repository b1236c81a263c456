"""A table in any common format gives the clean table's values, or an error that names the location and the cause."""

import gzip

import numpy as np
import pandas as pd
import polars as pl
import pytest

from growable.data.table_reader import open_table
from growable.errors import Refused
from growable.tasks.series import grid, table
from growable.tasks.series.grid import ColumnSpec, read_grid
from growable.tasks.series.parsing import infer_column_roles

TIMES = pd.date_range("2023-12-30", periods=400, freq="h")
FRAME = pd.DataFrame({"date": TIMES, "load": (np.arange(400) * 37 % 101 + 1200.25), "temp": np.arange(400) % 7 - 2.5})
CLEAN_CSV = FRAME.to_csv(index=False)


def read_table(tmp_path, content, name="t.csv", encoding="utf-8", **spec_fields):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with open_table(sorted(tmp_path.glob(name.replace("[", "[[]"))), encoding, tmp_path / "scratch") as raw_table:
        roles = infer_column_roles(raw_table, None, [spec_fields.get("group") or "", *spec_fields.get("others", ())])
        spec_fields = {"time": roles.time, "group": None, "targets": roles.numeric, "others": (), **spec_fields}
        return read_grid(raw_table, ColumnSpec(**spec_fields), tmp_path).table


def format_next_times(result, count=3):
    return result.frequency.format_steps(result.end + np.arange(count))


def format_csv(time_format):
    return FRAME.assign(date=TIMES.strftime(time_format)).to_csv(index=False)


LINES = CLEAN_CSV.splitlines(keepends=True)
EQUIVALENT_TABLES = {
    "a BOM and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "mixed line ends": CLEAN_CSV.replace("\n", "\r\n", 50),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "thousands": FRAME.assign(load=FRAME["load"].map("{:,}".format)).to_csv(index=False),
    "German thousands": FRAME.to_csv(index=False, sep=";", decimal=",")
    .replace(";1", ";1.", 400)
    .replace(";1.,", ";1,"),
    "a title": "Loads, as of May\n\n" + CLEAN_CSV,
    "a title from a spreadsheet": '"Loads, as of May",,\n,,\n' + CLEAN_CSV + ",,\n,,\n",
    "Excel's sep line": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "blank rows": "\n" + CLEAN_CSV.replace("\n", "\n\n", 90) + "  \n\n",
    "spaces": CLEAN_CSV.replace(",", " , "),
    "a comma at each end": CLEAN_CSV.replace("\n", ",\n"),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "row numbers": FRAME.to_csv(),
    "newest first": "".join(LINES[:1] + LINES[:0:-1]),
    "shuffled": FRAME.sample(frac=1, random_state=0).to_csv(index=False),
    "rows twice": CLEAN_CSV + "".join(LINES[100:200]),
    "no last line end": CLEAN_CSV.rstrip(),
    "half a row": CLEAN_CSV + "2024-01-15 16:0",
    "half a cell": CLEAN_CSV + "2024-01-15 16:00:00,1210.25,1",
    "an open quote": CLEAN_CSV + '"2024-01-15 16',
    "a T": format_csv("%Y-%m-%dT%H:%M"),
    "day first": format_csv("%d/%m/%Y %H:%M"),
    "month first": format_csv("%m/%d/%Y %I:%M:%S %p"),
    "dots and short years": format_csv("%d.%m.%y %H:%M"),
    "month names": format_csv("%d %b %Y %H:%M"),
    "a bare midnight": format_csv("%-m/%-d/%Y %-H:%M").replace(" 0:00", ""),
    "date and time apart": format_csv("%d/%m/%Y,%H:%M:%S").replace('"', "").replace("date", "date,time"),
    "four columns": format_csv("%Y,%-m,%-d,%-H").replace('"', "").replace("date", "year,month,day,hour"),
}


@pytest.mark.parametrize("kind", EQUIVALENT_TABLES)
def test_a_format_variant_gives_the_values_of_the_clean_table(tmp_path, kind):
    result = read_table(tmp_path, EQUIVALENT_TABLES[kind])
    assert result.columns == ("load", "temp")
    assert format_next_times(result, 1) == ["2024-01-15 16:00:00"]
    assert np.array_equal(result.values, FRAME[["load", "temp"]].to_numpy().T)


def test_parquet_compressed_utf16_and_split_files_give_the_same_values(tmp_path):
    pl.read_csv(CLEAN_CSV.encode(), try_parse_dates=True).write_parquet(tmp_path / "a[1].parquet")
    (tmp_path / "part1.csv").write_text("".join(LINES[:150]))
    (tmp_path / "part2.csv").write_text(FRAME[["temp", "date", "load"]][149:].to_csv(index=False, sep=";"))
    for result in (
        read_table(tmp_path, None, "a[1].parquet"),
        read_table(tmp_path, None, "part*.csv"),
        read_table(tmp_path, gzip.compress(CLEAN_CSV.encode()), "it's.csv.gz"),
        read_table(tmp_path, CLEAN_CSV.encode("utf-16"), encoding="utf-16"),
    ):
        assert np.array_equal(result.values, FRAME[["load", "temp"]].to_numpy().T)


def test_a_memory_mapped_table_has_the_right_values(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "IN_MEMORY_BYTES", 10)
    monkeypatch.setattr(grid, "CHUNK_CELLS", 64)
    frame = pd.DataFrame({"t": np.arange(5000) // 2, "site": ["b", "a"] * 2500, "y": np.arange(5000.0)})
    result = read_table(tmp_path, pd.concat([frame, frame[:900]]).to_csv(index=False), group="site")
    assert result.values.base is not None
    assert result.groups == ("a", "b")
    assert result.values[0].tolist() == [*range(1, 5000, 2), *range(0, 5000, 2)]


def replace_line(line, text):
    return "".join([*LINES[: line - 1], text + "\n", *LINES[line:]])


@pytest.mark.parametrize(
    ("content", "fragments"),
    [
        (replace_line(90, "2024-01-02 16:00:00,12O4,1"), ['t.csv:90: "12O4"', '"load"', "not a number"]),
        ("Title\n\n" + replace_line(90, "\n2024-01-02 16:00:00,5,inf"), ['t.csv:93: "inf"', '"temp"']),
        (replace_line(90, "2024-01-02 16:00:00,5"), ["t.csv:90", "fewer cells"]),
        (replace_line(90, "2024-01-02 16:00:00,5,1,2,3"), ["t.csv:90", "more or fewer cells"]),
        (replace_line(90, "2024-02-30 16:00:00,5,1"), ['t.csv:90: "2024-02-30', '"date"', "not a time"]),
        (replace_line(90, ",5,1"), ["t.csv:90", '"date"']),
        (CLEAN_CSV + "Total,5,1\n", ['t.csv:402: "Total"']),
        (replace_line(90, "2024-01-02 15:00:00,5,1"), ["t.csv:90", "2024-01-02 15:00:00", "--group"]),
        (replace_line(90, "1700-01-02 15:00:00,5,1"), ["from 1700-01-02", "too sparse"]),
        ("d,y\n" + "".join(f"01/{m:02}/2020,{m}\n" for m in range(1, 13)), ['t.csv:3: "01/02/2020"', "%d/%m/%Y"]),
        ("date,y\nspring,1\nsummer,2\n", ['t.csv:2: "spring"', "time_format"]),
        ("d,y,y\n2020-01-01,1,2\n2020-01-02,1,2\n", ['"y" twice']),
        ("d,y\n1,2,3\n2,3,4\n", ["t.csv:2", "more or fewer cells than"]),
        ("d,y\n", ["no rows"]),
        (b"PK\x03\x04\x00\x00", ["t.csv:1", "binary"]),
    ],
    ids=lambda x: x[-1] if isinstance(x, list) else "",
)
def test_an_invalid_table_is_refused_with_the_location_and_cause(tmp_path, content, fragments):
    with pytest.raises(Refused) as error_info:
        read_table(tmp_path, content)
    assert [fragment for fragment in fragments if fragment not in str(error_info.value)] == [], error_info.value


def test_old_rows_may_lack_a_column_that_was_added_to_the_header(tmp_path):
    result = read_table(tmp_path, "y,new\n" + "1\n" * 50 + "2,7\n" * 3)
    assert result.values[0].sum() == 56
    assert np.isnan(result.values[1]).tolist() == [True] * 50 + [False] * 3


def test_a_single_column_and_a_table_without_a_header_are_read(tmp_path):
    assert read_table(tmp_path, "\ny\n1.5\n\n2\n3\n").values.tolist() == [[1.5, 2, 3]]
    assert read_table(tmp_path, "y;\n1,5;\n2;\n3,25;\n").values.tolist() == [[1.5, 2, 3.25]]
    result = read_table(tmp_path, "".join(LINES[1:]))
    assert result.columns == ("column2", "column3")
    assert np.array_equal(result.values[0], FRAME["load"])


def test_a_time_format_resolves_the_order_of_day_and_month(tmp_path):
    with pytest.raises(Refused, match="%Q"):
        read_table(tmp_path, CLEAN_CSV, time_format="%Q")
    content = "d,y\n" + "".join(f"01/{m:02}/2020,{m}\n" for m in range(1, 13))
    assert format_next_times(read_table(tmp_path, content, time_format="%d/%m/%Y"), 2) == ["2021-01-01", "2021-02-01"]
    assert format_next_times(read_table(tmp_path, content, found_format="%m/%d/%Y"), 2) == ["2020-01-13", "2020-01-14"]


@pytest.mark.parametrize(
    ("frequency", "seasons"),
    [
        ("15min", (96, 672)),
        ("h", (24, 168)),
        ("D", (7,)),
        ("B", (5,)),
        ("W-MON", (52,)),
        ("28D", (13,)),
        ("MS", (12,)),
        ("ME", (12,)),
        ("QS-FEB", (4,)),
        ("QE", (4,)),
        ("YS", ()),
        ("YE", ()),
    ],
)
def test_the_next_times_are_those_that_pandas_gives_whatever_rows_are_missing(tmp_path, frequency, seasons):
    times = pd.date_range("1990-01-01", periods=63, freq=frequency)
    result = read_table(tmp_path, pd.DataFrame({"d": times[:60], "y": range(60)}).drop([5, 6, 30]).to_csv(index=False))
    assert list(pd.to_datetime(format_next_times(result))) == list(times[60:])
    assert result.frequency.seasons == seasons
    assert np.isnan(result.values[0]).nonzero()[0].tolist() == [5, 6, 30]


@pytest.mark.parametrize(
    ("times", "expected_time"),
    [
        ([f"{y}Q{q}" for y in (2020, 2021) for q in (1, 2, 3, 4)], "2022-01-01"),
        ([f"2020-{m:02}" for m in range(1, 9)], "2020-09-01"),
        ([f"2020-{m:02}-30" for m in range(4, 12)], "2020-12-30"),
        (range(20200101, 20200109), "2020-01-09"),
        (range(1990, 1998), 1998),
        (np.arange(8).round(1) / 10, 0.8),
        (range(1_700_000_007, 1_700_000_487, 60), 1_700_000_487),
    ],
)
def test_quarters_months_and_numeric_times_are_continued(tmp_path, times, expected_time):
    assert format_next_times(
        read_table(tmp_path, pd.DataFrame({"time": times, "y": range(8)}).to_csv(index=False)), 1
    ) == [expected_time]


def test_jittered_times_are_rounded_to_their_steps(tmp_path):
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-90_000, 90_000, 400), "ms")
    result = read_table(tmp_path, FRAME.assign(date=TIMES + jitter).to_csv(index=False))
    assert np.array_equal(result.values[0], FRAME["load"])
    assert format_next_times(result, 1) == ["2024-01-15 16:00:00"]


def test_daylight_saving_transitions_keep_the_grid_regular(tmp_path):
    times = pd.date_range("2023-03-20", "2023-11-02", freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame({"d": times, "y": np.arange(len(times))})
    zoned = read_table(tmp_path, frame.to_csv(index=False))
    assert np.array_equal(zoned.values[0], frame["y"])
    assert format_next_times(zoned, 1) == ["2023-11-02 01:00:00+01:00"]
    local = read_table(tmp_path, frame.assign(d=times.tz_localize(None)).to_csv(index=False)).values[0]
    assert np.isnan(local).sum() == 1
    assert (local % 1 == 0.5).sum() == 1
    daily = read_table(tmp_path, frame[times.hour == 0].to_csv(index=False))
    assert not np.isnan(daily.values).any()
    assert format_next_times(daily, 1) == ["2023-11-03"]


def test_missing_values_categories_and_covariate_only_rows_are_read(tmp_path):
    result = read_table(tmp_path, "y,sky\n1,rain\nNA,sun\n3,\n,sun\n5,sun\n,rain\n", others=("sky",))
    assert np.array_equal(result.values, [[1, np.nan, 3, np.nan, 5, np.nan], [1, 0, -1, 0, 0, 1]], equal_nan=True)
    assert result.categories == {"sky": ["sun", "rain"]}
    assert format_next_times(result, 1) == [6]


@pytest.mark.parametrize(
    ("start", "step", "digits"), [(1949, 1 / 12, 3), (1949, 1 / 12, 2), (42552, 1 / 24, 4), (2000.5, 1 / 52.18, 3)]
)
def test_times_that_are_rounded_fractions_leave_no_step_out_and_share_none(tmp_path, start, step, digits):
    lines = ["time,y\n", *(f"{start + i * step:.{digits}f},{i}\n" for i in range(3000))]
    result = read_table(tmp_path, "".join(lines[:2001]))
    assert result.values[0].tolist() == list(range(2000))
    assert format_next_times(result, 1)[0] == pytest.approx(start + 2000 * step, abs=10**-digits)
    longer, short = (read_table(tmp_path, "".join(part), clock=result.frequency) for part in (lines, lines[:3]))
    assert longer.values[0].tolist() == list(range(3000))
    assert longer.first == short.first == result.first
    with pytest.raises(Refused, match="has learned steps of"):
        read_table(
            tmp_path, "time,y\n" + "".join(f"{i * step * 1.03:.7f},{i}\n" for i in range(500)), clock=result.frequency
        )
