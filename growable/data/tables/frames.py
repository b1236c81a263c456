"""Reads pandas and polars frames from memory, without pyarrow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import narwhals as nw

from growable.data.tables.parts import TablePart, format_zoned_time
from growable.errors import Refused


class Frame:
    """A pandas frame, or an eager or lazy polars frame, as a source for `open_table`.

    Named index levels of a pandas frame count as columns. Only the columns that are read are converted or collected.
    """

    def __init__(self, native: Any) -> None:
        labels = None
        if nw.dependencies.is_pandas_like_dataframe(native):
            levels = [level for level in native.index.names if level is not None and level not in native.columns]
            native = (native.reset_index(levels) if levels else native).reset_index(drop=True)
            labels = list(native.columns)
            native = native.set_axis([str(index) for index in range(len(labels))], axis=1)  # labels may repeat
        try:
            self._lazy_frame = nw.from_native(native).lazy()
        except TypeError, AttributeError:
            kind = type(native).__name__
            raise Refused(f"A table is a pandas or polars frame, or a path. This is a {kind}.") from None
        self._schema = list(self._lazy_frame.collect_schema().items())
        self.header = tuple(str(label).strip() for label in labels or (key for key, _ in self._schema))
        self.implementation = self._lazy_frame.implementation

    def __str__(self) -> str:
        return "the frame"

    def get_column(self, column: str) -> nw.Series[Any]:
        key, _ = self._schema[self.header.index(column)]
        return self._lazy_frame.select(key).collect().get_column(key)

    def open_part(self, database: duckdb.DuckDBPyConnection, view: str, name: str) -> TablePart:
        """`view` is an unused SQL name under which the frame is registered."""
        is_pandas = self.implementation.is_pandas()
        row_count = int(self._lazy_frame.select(nw.len()).collect().item()) if self.header else 0

        def build_query(indices: Sequence[int], row_limit: int) -> str:
            expressions: dict[str, nw.Expr] = {}
            cells = ""
            for index in indices:
                key, dtype = self._schema[index]
                converted, cell = _convert_column(key, dtype, f"c{index}", is_pandas)
                expressions |= converted
                cells += f", {cell} AS c{index}"
            if not expressions:
                return f"SELECT range + 1 AS record, 0 AS misfit{cells} FROM range({row_count})"
            selected = self._lazy_frame.head(row_limit).select(**expressions).collect()
            native = selected.to_native()
            database.register(view, native if is_pandas else _ArrowStream(native))
            return f"SELECT row_number() OVER () AS record, 0 AS misfit{cells} FROM {view}"

        numeric_columns = frozenset(x for x, (_, dtype) in zip(self.header, self._schema) if dtype.is_numeric())
        return TablePart(name, self.header, row_count, build_query, numeric_columns)


@dataclass(frozen=True)
class _ArrowStream:
    """Exposes only the Arrow C stream interface. DuckDB would convert a polars frame through pyarrow."""

    frame: Any

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.frame.__arrow_c_stream__(requested_schema)


def _convert_column(key: str, dtype: nw.dtypes.DType, alias: str, is_pandas: bool) -> tuple[dict[str, nw.Expr], str]:
    """Return the expressions that convert a column to types that DuckDB scans, and SQL for the cell's text."""
    column = nw.col(key)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        local_time = column.dt.replace_time_zone(None)
        utc_time = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return {alias: local_time, f"{alias}_utc": utc_time}, format_zoned_time(alias, f"{alias}_utc")
    if dtype.is_nested() or dtype == nw.Binary or (dtype == nw.Object and not is_pandas):
        return {}, "NULL::VARCHAR"
    if dtype.is_float():
        column = column.cast(nw.Float64)  # DuckDB formats a DOUBLE with enough digits to parse it back exactly
    elif dtype in (nw.Int128, nw.UInt128) or not (dtype.is_integer() or dtype.is_temporal() or dtype.is_boolean()):
        column = column.cast(nw.String)
    return {alias: column}, f"{alias}::VARCHAR"
