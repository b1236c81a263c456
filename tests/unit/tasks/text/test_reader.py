"""Reading items from columns and from multi-line passages."""

import codecs
import gzip
import json

import polars
import pytest

from growable.data import files
from growable.tasks.text.reader import TextReader, restore_line_breaks
from tests.support.text import POEMS, format_csv


def read_items(path, **options):
    return [restore_line_breaks(item) for batch in TextReader(lines=True, **options).read_items(path) for item in batch]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "excel.csv", "a.csv.gz", "a.jsonl", "a.parquet", "alone.csv"])
def test_a_column_yields_its_cells_in_every_file_format(name, tmp_path):
    rows = [("id", "poem", "year"), *((i, poem, 1900) for i, poem in enumerate([*POEMS, "", " "]))]
    path = tmp_path / name
    content = {
        "a.csv": format_csv(rows).encode(),
        "a.tsv": format_csv(rows, delimiter="\t").rstrip().encode(),
        "excel.csv": codecs.BOM_UTF8 + ("Poems;;\r\n\r\n" + format_csv(rows, delimiter=";")).encode(),
        "a.csv.gz": gzip.compress(format_csv(rows).encode()),
        "a.jsonl": "".join(json.dumps(dict(zip(rows[0], row))) + "\n\n" for row in rows[1:]).encode(),
        "alone.csv": format_csv([row[1:2] for row in rows]).encode(),
    }
    if name in content:
        path.write_bytes(content[name])
    else:
        polars.DataFrame(rows[1:], schema=list(rows[0]), orient="row").write_parquet(path)
    assert read_items(path, column="poem") == POEMS
    assert TextReader(column="poem").read_text(path) == "".join(f"{poem}\n\n" for poem in POEMS)


@pytest.mark.parametrize("chunk_bytes", [7, 1 << 20])
def test_multiline_items_end_at_their_separator_for_any_chunk_size(chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", chunk_bytes)
    (path := tmp_path / "a.txt").write_text("%\n" + "\n % \n".join(POEMS), newline="\r\n")
    assert read_items(path, separator="%") == POEMS
    path.write_text("\n \n\n".join(short := [poem.replace("\n\n", "\n") for poem in POEMS]))
    assert read_items(path, separator="blank") == short
    assert read_items(path, separator="file") == [path.read_text()]
