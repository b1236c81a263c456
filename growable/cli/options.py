"""Arguments and options that several commands share."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from growable.formatting import parse_seconds

MAX_NUMBER = 10**15
MAX_NODE_ID = 2**62

HomeOption = Annotated[
    str | None,
    typer.Option("--home", metavar="DIR", description="Default: $GROWABLE_HOME, or the working directory."),
]
JsonOption = Annotated[bool, typer.Option("--json", description="Print one JSON value and nothing else.")]
NameArgument = Annotated[
    str | None, typer.Argument(metavar="[NAME]", description="The run. Optional if the home has only one.")
]
SnapshotOption = Annotated[str, typer.Option("--at", metavar="SNAPSHOT", description="An id, a tag, latest or best.")]


def declare_arguments(metavar: str, description: str) -> Any:
    """Declare the positional arguments that follow an optional NAME, as one list for `split_run_name`."""
    return typer.Argument(metavar=f"[NAME] {metavar}", description=description)


def split_run_name(arguments: list[str], count: int) -> tuple[str | None, list[str]]:
    """Return NAME, or None if it was omitted, and the `count` arguments after it."""
    if not count <= len(arguments) <= count + 1:
        raise typer.BadParameter(f"this takes an optional NAME and {count} more, but got {len(arguments)} arguments.")
    name = arguments[0] if len(arguments) > count else None
    return name, arguments[-count:]


def declare_number_option(
    flag: str,
    description: str,
    minimum: float,
    maximum: float = MAX_NUMBER,
    number_type: Callable[[str], float] = int,
) -> Any:
    """Declare an option that takes a number from `minimum` to `maximum` inclusive, and so refuses NaN."""

    def parse_number(text: str) -> float:
        try:
            if minimum <= (value := number_type(text)) <= maximum:
                return value
        except ValueError:
            pass
        expected = "a whole number" if number_type is int else "a number"
        raise typer.BadParameter(f"should be {expected} from {minimum:g} to {maximum:,}, not {text!r}")

    return typer.Option(flag, metavar="N" if number_type is int else "X", parser=parse_number, description=description)


def declare_duration_option(description: str) -> Any:
    """Declare `--for`, whose value is converted to seconds."""

    def parse_duration(text: str) -> float:
        try:
            return parse_seconds(text)
        except ValueError as error:
            raise typer.BadParameter(f"{error}, not {text!r}") from None

    return typer.Option("--for", metavar="TIME", parser=parse_duration, description=description)
