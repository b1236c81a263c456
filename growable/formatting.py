"""Numbers, amounts with units, and users' text: formatted for display, and parsed from policies and options."""

import difflib
import re
from collections.abc import Iterable
from typing import NamedTuple

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBER_PATTERN = r"\s*(\d+\.?\d*|\.\d+)\s*"
_SECONDS_PER_UNIT = {"ms": 1e-3, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_SIZE_MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}


def escape_controls(text: str) -> str:
    """Replace control characters with escape sequences, so that a terminal does not interpret them."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_count(number: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.0f}"


def format_duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f}{unit}"
    return f"{seconds:.0f}s"


def format_loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(candidates), n=1)
    return f' Did you mean "{matches[0]}"?' if matches else ""


def format_table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class Interval(NamedTuple):
    amount: float
    unit: str  # "steps" or "seconds"

    def is_due(self, step: int, elapsed_seconds: float) -> bool:
        return step % self.amount == 0 if self.unit == "steps" else elapsed_seconds >= self.amount

    def __str__(self) -> str:
        return f"{self.amount:g}" + (" steps" if self.unit == "steps" else "s")


def _parse_amount(value: object, units: dict[str, float], suffix_pattern: str, example: str) -> float:
    """Parse a positive number followed by a key of `units`, and return it multiplied by that unit's factor."""
    pattern = f"{_NUMBER_PATTERN}([a-z]*?){suffix_pattern}"
    match = isinstance(value, str | int | float) and re.fullmatch(pattern, str(value).lower())
    if not match or match[2] not in units or not 0 < float(match[1]) < 1e18:
        raise ValueError(f"should be above zero, and written like {example}")
    return float(match[1]) * units[match[2]]


def parse_seconds(value: object) -> float:
    return _parse_amount(value, _SECONDS_PER_UNIT, "", "90s, 5m, 2h or 1d")


def parse_size(value: object) -> int:
    return round(_parse_amount(value, _SIZE_MULTIPLIERS, "b?", "500k, 5M or 10GB"))


def parse_interval(value: object) -> Interval:
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([1-9]\d{0,17})\s*steps?", value)):
        return Interval(int(match[1]), "steps")
    explicit_units = {unit: factor for unit, factor in _SECONDS_PER_UNIT.items() if unit}
    return Interval(_parse_amount(value, explicit_units, "", "500 steps, 90s, 5m or 2h"), "seconds")
