"""Reads files as running text or as items. An item is a line, a passage between separators, or a table cell."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from growable import limits
from growable.data.files import has_columns, read_text_chunks
from growable.errors import Refused
lazy from growable.data.table_reader import open_table

ITEM_LINE_BREAK = "\r"  # encodes a line break within an item; decoded text contains no carriage return
BLANK_SEPARATOR = "blank"  # items are separated by blank lines
FILE_SEPARATOR = "file"  # each file is one item
FETCH_ROW_COUNT = 16_384


@dataclass(frozen=True)
class TextReader:
    encoding: str = "utf-8"
    lines: bool = False
    column: str | None = None
    separator: str | None = None

    def adapt_to_file(self, path: Path) -> TextReader:
        """Return a reader for `path`, which may be plain text even if the training files are tables."""
        return self if has_columns(path) else replace(self, column=None)

    def read_chunks(self, path: Path, end: int | None = None) -> Iterator[str]:
        """Yield running text that ends with a line break, up to the byte offset `end`. A blank line follows a cell."""
        if self.column is not None:
            yield from ("".join(f"{cell}\n\n" for _, cell in cells) for cells in self.read_cells(path))
            return
        last_character = ""
        for text in read_text_chunks(path, self.encoding, end):
            last_character = text[-1:] or last_character
            yield text
        if last_character not in ("", "\n"):
            yield "\n"

    def read_items(self, path: Path, end: int | None = None) -> Iterator[list[str]]:
        """Yield batches of stripped, non-empty items, up to the byte offset `end`."""
        if self.column is not None:
            for cells in self.read_cells(path):
                _reject_long_items(f"{path}: row {row:,}" for row, cell in cells if len(cell) > limits.MAX_ITEM_CHARS)
                yield [cell.replace("\n", ITEM_LINE_BREAK) for _, cell in cells]
            return
        separator_pattern = "" if self.separator == BLANK_SEPARATOR else re.escape(self.separator or "")
        pattern = re.compile("(?!)" if self.separator == FILE_SEPARATOR else rf"(?m)^[ \t]*{separator_pattern}[ \t]*\n")
        partial_item = ""
        line_number = 1
        for chunk in self.read_chunks(path, end):
            text = partial_item + chunk
            parts = pattern.split(text) if self.separator else text.split("\n")
            if max(map(len, parts)) > limits.MAX_ITEM_CHARS:
                start = text.index(next(part for part in parts if len(part) > limits.MAX_ITEM_CHARS))
                _reject_long_items([f"{path}:{line_number + text.count('\n', 0, start)}"])
            partial_item = parts.pop()
            line_number += text.count("\n") - partial_item.count("\n")
            yield _normalize_items(parts) if self.separator else strip_lines(parts)
        yield _normalize_items([partial_item])

    def stream_text(self, path: Path) -> Iterator[str]:
        """Yield the text in chunks: running text, or items that each end with a line break."""
        is_empty = True
        for text in map(join_items, self.read_items(path)) if self.lines else self.read_chunks(path):
            is_empty = is_empty and not text.strip("\n")
            yield text
        if is_empty:
            raise Refused(f"{path}: the file is empty.")

    def read_text(self, path: Path) -> str:
        """Return the whole text, for scoring."""
        parts, char_count = [], 0
        for text in self.stream_text(path):
            parts.append(text)
            char_count += len(text)
            if char_count > limits.MAX_SCORED_CHARS:
                raise Refused(
                    f"{path}: the text has more than {limits.MAX_SCORED_CHARS:,} characters, the limit for scoring. "
                    "Score a part of it."
                )
        return "".join(parts)

    def read_cells(self, path: Path) -> Iterator[list[tuple[int, str]]]:
        """Yield batches of (row number, text) for the non-empty cells of `column`."""
        column = str(self.column)
        with open_table([path], self.encoding, None, text_column=column) as table:
            table.load_columns([column])
            result = table.database.execute(f"SELECT record, {table.get_sql_name(column)} FROM cells")
            while rows := result.fetchmany(FETCH_ROW_COUNT):
                cells = ((row, re.sub(r"\r\n?", "\n", cell or "").strip()) for row, cell in rows)
                yield [(row, cell) for row, cell in cells if cell]


def _normalize_items(passages: Iterable[str]) -> list[str]:
    return [item.replace("\n", ITEM_LINE_BREAK) for item in strip_lines(passages)]


def _reject_long_items(locations: Iterable[str]) -> None:
    for location in locations:
        raise Refused(
            f"{location}: the item is longer than {limits.MAX_ITEM_CHARS:,} characters, the limit. "
            "Use `mode: stream` for running text."
        )


def strip_lines(lines: Iterable[str]) -> list[str]:
    """Return the non-blank `lines` without leading and trailing whitespace."""
    return list(filter(None, map(str.strip, lines)))


def join_items(items: Iterable[str]) -> str:
    return "\n".join([*items, ""])


def restore_line_breaks(item: str) -> str:
    """Decode each `ITEM_LINE_BREAK` as a line feed, for display."""
    return item.replace(ITEM_LINE_BREAK, "\n")
