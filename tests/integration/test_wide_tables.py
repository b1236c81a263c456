"""A table at the column limit."""

import numpy as np

from growable import limits
from growable.data.table_reader import open_table
from growable.tasks.series.grid import ColumnSpec, read_grid
from growable.tasks.series.parsing import infer_column_roles


def test_a_table_with_the_maximum_column_count_is_read(tmp_path):
    header = ["time", *(f"y{index}" for index in range(1, limits.MAX_TABLE_COLUMNS))]
    values = np.arange(20 * len(header)).reshape(20, -1)
    np.savetxt(tmp_path / "t.csv", values, "%d", ",", header=",".join(header), comments="")
    with open_table([tmp_path / "t.csv"], "utf-8", None) as raw_table:
        assert infer_column_roles(raw_table, None, []).numeric == tuple(header[1:])
        table = read_grid(raw_table, ColumnSpec(("time",), None, (header[-1],), ()), None).table
    assert table.values[0].tolist() == values[:, -1].tolist()
