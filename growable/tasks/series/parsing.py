"""SQL that parses a table's cells as numbers and times, and inference of each column's role."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from growable.data.table_reader import RawTable
from growable.data.tables.parts import NotResumableError, quote_literal
from growable.errors import Refused

MISSING_VALUE_TOKENS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "-", "--", "?", ".")
TIME_PARTS = ("year", "month", "day", "hour", "minute", "second")
MAX_MAGNITUDE = 1e30
TYPE_SAMPLE_CELLS = 200
MAX_SEPARATE_QUERIES = 16  # a query for each column stops at its first match, so it is faster on a long table
NUMBER_DECORATIONS = quote_literal("[\\s\u00a0\u202f'’%$€£¥]")  # removed before parsing

UTC_OFFSET_PATTERN = r"(:\d\d(?:\.\d+)?) ?(Z|UTC|[+-]\d\d(?::?\d\d)?)$"
DATE_FORMATS = ["%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"]
DATE_FORMATS += ["%d-%b-%y", "%d-%b-%Y"]
DATE_FORMATS += [
    mark.join((*order, year)) for year in ("%y", "%Y") for mark in "/.-" for order in (("%d", "%m"), ("%m", "%d"))
]
TIME_FORMATS = ["", " %H:%M:%S", " %H:%M", " %H.%M.%S", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p", "T%H%M%S", " %H"]
MONTH_FORMATS = ["%Y-%m", "%Y/%m", "%YM%m", "%m/%Y", "%m-%Y"]
MONTH_FORMATS += ["%b %Y", "%B %Y", "%b-%y", "%b-%Y", "%Y %b", "%Y-%b", "%Y%m"]
PLAUSIBLE_TIME_SQL = "BETWEEN TIMESTAMP '1500-01-01' AND TIMESTAMP '2500-01-01'"
SAMPLED_CELL_COUNT = 200_000  # from which column roles are inferred
MIN_SAMPLED_ROWS = 200
TIME_COLUMN_PATTERN = r"t|ds|.*date|(date|unix|epoch)?[ _]?time(stamp)?|epoch|step|year|month|week|day|period"
ROW_COUNTER_PATTERN = r"no\.?|nr\.?|#|n|i|id|idx|index|row|(row|record)[ _]?(id|no|number)|unnamed: 0"
TIME_OF_DAY_PATTERN = r"\d\d?[:.]\d\d([:.]\d\d)?( [AP]M)?"


def build_is_present_sql(cell: str) -> str:
    return f"lower({cell}) NOT IN ({', '.join(map(quote_literal, MISSING_VALUE_TOKENS))})"


def _build_number_sql(cell: str, decimal: str) -> str:
    """Return SQL for the value of `cell`, which is NULL if it is not a number with the mark `decimal`."""
    grouping = "." if decimal == "," else ","
    stripped = f"replace(regexp_replace({cell}, {NUMBER_DECORATIONS}, '', 'g'), '−', '-')"
    pattern = rf"[+-]?([1-9]\d{{0,2}}(\{grouping}\d{{3}})+|\d*)(\{decimal}\d*)?([eE][+-]?\d+)?"
    digits = f"replace(replace({stripped}, '{grouping}', ''), ',', '.')"
    plain = (
        f"TRY_CAST({cell} AS DOUBLE)"
        if decimal == "."
        else f"if(contains({cell}, '.'), NULL, TRY_CAST(replace({cell}, ',', '.') AS DOUBLE))"
    )
    formatted = f"if(regexp_full_match({stripped}, '{pattern}'), TRY_CAST({digits} AS DOUBLE), NULL)"
    return f"coalesce({plain}, {formatted}, CASE lower({cell}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END)"


def _build_unpivot_sql(raw_table: RawTable, columns: Sequence[str]) -> str:
    """Return SQL for a row of `index` into `columns`, `row_index` and `cell` for each cell.

    One query over it replaces a query for each column, each of which takes time in proportion to the table's width.
    """
    cells = ", ".join(map(raw_table.get_sql_name, columns))
    indices = list(range(len(columns)))
    return f"(SELECT unnest({indices}) AS index, rowid AS row_index, unnest([{cells}]) AS cell FROM cells)"


def find_columns_with(raw_table: RawTable, columns: Sequence[str], condition: str) -> list[str]:
    """Return those of `columns` in which some `cell` meets the SQL `condition`."""
    if len(columns) <= MAX_SEPARATE_QUERIES:
        query = "SELECT 1 FROM (SELECT {} AS cell FROM cells) WHERE "
        return [
            column
            for column in columns
            if raw_table.run_query(query.format(raw_table.get_sql_name(column)) + f"{condition} LIMIT 1")
        ]
    rows = raw_table.run_query(
        f"SELECT DISTINCT index FROM {_build_unpivot_sql(raw_table, columns)} WHERE {condition} ORDER BY index"
    )
    return [columns[index] for (index,) in rows]


def _build_is_mostly_numeric_sql(cell: str) -> str:
    return f"count(coalesce({_build_number_sql(cell, '.')}, {_build_number_sql(cell, ',')})) > count(*) / 2"


def is_numeric(raw_table: RawTable, column: str) -> bool:
    """Return whether most of the first cells are numbers. The other cells are then errors, not categories."""
    cell = raw_table.get_sql_name(column)
    first_cells = f"SELECT {cell} FROM cells WHERE {build_is_present_sql(cell)} LIMIT {TYPE_SAMPLE_CELLS}"
    return bool(raw_table.run_query(f"SELECT {_build_is_mostly_numeric_sql(cell)} FROM ({first_cells})")[0][0])


def find_numeric_columns(raw_table: RawTable, columns: Sequence[str]) -> list[str]:
    """Return those of `columns` for which `is_numeric` holds. It scans all of `cells`, so it suits a sample."""
    if not columns:
        return []
    first_cells = (
        f"SELECT index, cell FROM {_build_unpivot_sql(raw_table, columns)} WHERE {build_is_present_sql('cell')} "
        f"QUALIFY row_number() OVER (PARTITION BY index ORDER BY row_index) <= {TYPE_SAMPLE_CELLS}"
    )
    rows = raw_table.run_query(
        f"SELECT index FROM ({first_cells}) GROUP BY index HAVING {_build_is_mostly_numeric_sql('cell')} ORDER BY index"
    )
    return [columns[index] for (index,) in rows]


def parse_number_columns(raw_table: RawTable, columns: Sequence[str]) -> dict[str, str]:
    """Return SQL for the value of each column, which is NULL or NaN where it is missing.

    "1,234" is ambiguous. A column of only such cells follows the other columns, or else the delimiter.
    """
    cells = {column: raw_table.get_sql_name(column) for column in columns}
    has_commas = bool(find_columns_with(raw_table, columns, "contains(cell, ',')"))
    key = f"numbers {tuple(columns)}"
    if raw_table.is_resumed:
        decision = _get_decision(raw_table, key)
        is_contradicted = any(
            find_columns_with(
                raw_table,
                [column for column in columns if mark in decision.valid[column]],
                _build_is_not_number_sql("cell", mark),
            )
            for mark in ".,"
        )
        if is_contradicted or (has_commas and not decision.has_commas):
            raise NotResumableError(
                f"{raw_table.name}: the appended rows do not fit the decimal marks of the earlier rows."
            )
    else:
        decision = raw_table.decisions[key] = _choose_decimal_marks(raw_table, cells, has_commas)
    return {column: _build_number_sql(cell, decision.chosen[column]) for column, cell in cells.items()}


class _DecimalMarks(NamedTuple):
    has_commas: bool
    valid: dict[str, list[str]]  # the marks with which all cells of each column parse
    chosen: dict[str, str]


def _build_is_not_number_sql(cell: str, decimal: str) -> str:
    return f"if(abs({_build_number_sql(cell, decimal)}) < {MAX_MAGNITUDE}, false, {build_is_present_sql(cell)})"


def _choose_decimal_marks(raw_table: RawTable, cells: Mapping[str, str], has_commas: bool) -> _DecimalMarks:
    candidates = ".," if has_commas else "."
    invalid = {
        mark: set(find_columns_with(raw_table, list(cells), _build_is_not_number_sql("cell", mark)))
        for mark in candidates
    }
    valid = {column: [mark for mark in candidates if column not in invalid[mark]] for column in cells}
    for column, cell in cells.items():
        if not valid[column]:
            errors = [_build_is_not_number_sql(cell, mark) for mark in candidates]
            error = min(
                errors, key=lambda condition: raw_table.run_query(f"SELECT count(*) FROM cells WHERE {condition}")
            )
            location, text = raw_table.find_first_row(error, cell) or ("", "")
            raise Refused(f'{location}: "{text}" in the column "{column}" is not a number that can be used.')
    natively_numeric = {column for part in raw_table.parts for column in part.decimal_point_columns}
    unambiguous_marks = {
        marks[0] for column, marks in valid.items() if len(marks) == 1 and column not in natively_numeric
    }
    dialect = raw_table.parts[-1].dialect
    if len(unambiguous_marks) == 1:
        default = unambiguous_marks.pop()
    else:
        default = "," if dialect and dialect.delimiter == ";" else "."
    chosen = {
        column: default if default in marks and column not in natively_numeric else marks[0]
        for column, marks in valid.items()
    }
    return _DecimalMarks(has_commas, valid, chosen)


def _get_decision(raw_table: RawTable, key: str) -> Any:
    if key not in raw_table.decisions:
        raise NotResumableError(f"{raw_table.name}: the earlier read made no decision for {key}.")
    return raw_table.decisions[key]


class TimeColumn(NamedTuple):
    sql: str  # a DOUBLE: microseconds since 1970, or the value of a numeric time column
    is_calendar: bool
    format: str | None = None
    offset: str | None = None  # SQL for minutes east of UTC, if the cells have offsets


def _build_joined_sql(raw_table: RawTable, columns: Sequence[str]) -> str:
    cells = ", ".join(map(raw_table.get_sql_name, columns))
    return f"coalesce({cells}, '')" if len(columns) == 1 else f"concat_ws(' ', {cells})"


def _build_time_sql(text: str, time_format: str) -> str:
    if time_format == "iso":
        has_no_offset = f"strlen({text}) < 17 OR {text} LIKE '____-__-_____:__:__'"  # the pattern is slow to try
        local = f"if({has_no_offset}, {text}, regexp_replace({text}, '{UTC_OFFSET_PATTERN}', '\\1'))"
        return f"if({text} LIKE '____-%' AND NOT prefix({text}, '0'), TRY_CAST({local} AS TIMESTAMP), NULL)"
    if time_format == "quarter":
        year, quarter = (
            f"TRY_CAST(regexp_extract({text}, '{pattern}', 1) AS INT)" for pattern in (r"(\d{4})", "Q([1-4])")
        )
        return f"if(length({text}) < 8, make_timestamp({year}, 3 * {quarter} - 2, 1, 0, 0, 0), NULL)"
    # Midnight is often written as the date alone, and seconds are often omitted.
    prefixes = (prefix for prefix in DATE_FORMATS if time_format.startswith(prefix))
    date_format = next((prefix for prefix in prefixes if time_format[len(prefix) :] in TIME_FORMATS), None)
    formats = [date_format + time_of_day for time_of_day in TIME_FORMATS] if date_format else [time_format]
    return f"try_strptime({text}, [{', '.join(map(quote_literal, formats))}])"


def _find_time_formats(raw_table: RawTable, text: str) -> list[str]:
    """Return the formats that parse the first non-missing value of the SQL expression `text`."""
    first_cell = f"(SELECT {text} AS t FROM cells WHERE {build_is_present_sql(text)} LIMIT 1)"
    for candidates in (["iso"], ["quarter", *DATE_FORMATS, *MONTH_FORMATS]):
        checks = ", ".join(f"{_build_time_sql('t', candidate)} {PLAUSIBLE_TIME_SQL}" for candidate in candidates)
        rows = raw_table.run_query(f"SELECT {checks} FROM {first_cell}")
        if rows and any(rows[0]):
            return [candidate for candidate, is_match in zip(candidates, rows[0]) if is_match]
    return []


def is_date_column(raw_table: RawTable, column: str) -> bool:
    cell = raw_table.get_sql_name(column)
    return bool(_find_time_formats(raw_table, cell)) and not is_numeric(raw_table, column)


def parse_time_columns(
    raw_table: RawTable, columns: Sequence[str], time_format: str | None, previous_format: str | None
) -> TimeColumn:
    """Return SQL for each row's time, which is the row number if `columns` is empty.

    `time_format` is the policy's. `previous_format`, from an earlier read, resolves the order of day and month.
    """
    if not columns:
        return TimeColumn("(rowid + 1)::DOUBLE", False)
    key = f"times {tuple(columns)}"
    if not raw_table.is_resumed:
        decision = raw_table.decisions[key] = _infer_time_column(raw_table, columns, time_format, previous_format)
        return decision
    decision = _get_decision(raw_table, key)
    if decision.format == "parts":
        is_valid = f"{_build_time_from_parts_sql(raw_table, columns)} {PLAUSIBLE_TIME_SQL}"
    elif decision.format:
        is_valid = f"{_build_time_sql(_build_joined_sql(raw_table, columns), decision.format)} {PLAUSIBLE_TIME_SQL}"
    else:
        [column] = columns
        number = parse_number_columns(raw_table, columns)[column]
        is_valid = f"{number} IS NOT NULL AND {build_is_present_sql(raw_table.get_sql_name(column))}"
    if raw_table.has_matching_row(f"NOT coalesce({is_valid}, false)"):
        raise NotResumableError(f"{raw_table.name}: the appended times do not have the format of the earlier rows.")
    return decision


def _infer_time_column(
    raw_table: RawTable, columns: Sequence[str], time_format: str | None, previous_format: str | None
) -> TimeColumn:
    text = _build_joined_sql(raw_table, columns)
    column_label = f'the column "{", ".join(columns)}"'
    are_numbers = all(is_numeric(raw_table, column) for column in columns)
    if len(columns) > 1 and are_numbers:
        candidates = {"parts": _build_time_from_parts_sql(raw_table, columns)}
    else:
        formats = [time_format] if time_format else _find_time_formats(raw_table, text)
        candidates = {name: _build_time_sql(text, name) for name in formats}
    matches = {
        name: sql
        for name, sql in candidates.items()
        if not raw_table.has_matching_row(f"NOT coalesce({sql} {PLAUSIBLE_TIME_SQL}, false)")
    }
    if not matches and are_numbers and len(columns) == 1 and not time_format:
        if missing := raw_table.find_first_row(f"NOT coalesce({build_is_present_sql(text)}, false)", text):
            raise Refused(f"{missing[0]}: {column_label} is empty, and every row needs its time.")
        return TimeColumn(parse_number_columns(raw_table, columns)[columns[0]], False)
    if not matches:
        best_sql = max(
            candidates.values(), key=lambda sql: raw_table.run_query(f"SELECT count({sql}) FROM cells"), default="NULL"
        )
        location, cell = raw_table.find_first_row(f"NOT coalesce({best_sql} {PLAUSIBLE_TIME_SQL}, false)", text) or (
            "",
            "",
        )
        hint = "like the others" if candidates else "that can be read. Set `data.time_format`, such as %d.%m.%Y %H:%M"
        raise Refused(f'{location}: "{cell}" in {column_label} is not a time {hint}.')
    if previous_format in matches:
        matches = {previous_format: matches[previous_format]}
    (chosen_format, sql), *alternatives = matches.items()
    for other_format, other_sql in alternatives:
        if ambiguous := raw_table.find_first_row(f"{sql} <> {other_sql}", text):
            raise Refused(
                f'{ambiguous[0]}: "{ambiguous[1]}" in {column_label} could have its day or its month first. '
                f"Set `data.time_format`, or `--time-format`, to {chosen_format} or {other_format}."
            )
    offset = None
    if chosen_format == "iso" and raw_table.has_matching_row(
        f"rowid < 10 AND regexp_matches({text}, '{UTC_OFFSET_PATTERN}')"
    ):
        zone = f"replace(regexp_extract({text}, '{UTC_OFFSET_PATTERN}', 2), ':', '')"
        minutes = f"TRY_CAST({zone}[2:3] AS INT) * 60 + coalesce(TRY_CAST({zone}[4:5] AS INT), 0)"
        offset = f"coalesce(if({zone}[1] = '-', -1, 1) * ({minutes}), 0)"
    return TimeColumn(f"epoch_us({sql})::DOUBLE", True, chosen_format, offset)


def _build_time_from_parts_sql(raw_table: RawTable, columns: Sequence[str]) -> str:
    """Match `columns` to `TIME_PARTS` by name if all have such names, and otherwise by position."""
    by_name = {column.lower(): column for column in columns}
    parts = by_name if by_name.keys() <= set(TIME_PARTS) else dict(zip(TIME_PARTS, columns))
    year, month, day, hour, minute, second = (
        f"TRY_CAST({raw_table.get_sql_name(parts[part])} AS BIGINT)"
        if part in parts
        else str(int(part in TIME_PARTS[:3]))
        for part in TIME_PARTS
    )
    return (
        f"TRY(make_timestamp({year}, {month}, {day}, 0, 0, 0) + to_seconds(({hour} * 60 + {minute}) * 60 + {second}))"
    )


class ColumnRoles(NamedTuple):
    time: tuple[str, ...]  # empty if the row order is the time
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]


def get_sampled_row_count(column_count: int) -> int:
    """Return how many rows from the start of each file `infer_column_roles` reads."""
    return max(MIN_SAMPLED_ROWS, SAMPLED_CELL_COUNT // column_count)


def infer_column_roles(raw_table: RawTable, time: Sequence[str] | None, excluded: Sequence[str]) -> ColumnRoles:
    """Classify the columns by their first rows, except for `excluded` and row counters. `time` overrides detection."""
    raw_table.load_columns(raw_table.header, get_sampled_row_count(len(raw_table.header)))
    candidates = [column for column in raw_table.header if column not in excluded]
    numeric = find_numeric_columns(raw_table, candidates)
    time_columns = tuple(time or _find_time_columns(raw_table, candidates, numeric))
    classified = {*numeric, *time_columns}
    remaining = [column for column in candidates if column not in classified]
    categorical = find_columns_with(raw_table, remaining, build_is_present_sql("cell"))
    numeric = [column for column in numeric if column not in time_columns and not _is_row_counter(raw_table, column)]
    return ColumnRoles(time_columns, tuple(numeric), tuple(categorical))


def _find_time_columns(raw_table: RawTable, candidates: Sequence[str], numeric: Sequence[str]) -> list[str]:
    text_columns = [column for column in candidates if column not in numeric]
    if date_column := next((column for column in text_columns if is_date_column(raw_table, column)), None):
        if not raw_table.has_matching_row(f"contains({raw_table.get_sql_name(date_column)}, ':')"):
            for column in text_columns:
                if raw_table.has_matching_row(
                    f"regexp_full_match({raw_table.get_sql_name(column)}, '{TIME_OF_DAY_PATTERN}')"
                ):
                    return [date_column, column]
        return [date_column]
    by_name = {column.lower(): column for column in numeric}
    if {"year", "month"} <= by_name.keys():
        return [by_name[part] for part in TIME_PARTS if part in by_name]
    # A text column with such a name is selected too, so that it gives a parse error instead of being ignored.
    return [column for column in candidates if re.fullmatch(TIME_COLUMN_PATTERN, column.lower())][:1]


def _is_row_counter(raw_table: RawTable, column: str) -> bool:
    """Return whether `column` has a name such as "No", and mostly distinct values."""
    if not re.fullmatch(ROW_COUNTER_PATTERN, column.lower()):
        return False
    cell = raw_table.get_sql_name(column)
    return bool(raw_table.run_query(f"SELECT count(DISTINCT {cell}) * 2 > count(*) FROM cells")[0][0])
