"""The CLI's entry point. It imports only the requested command's module, so that light commands start quickly."""

import functools
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from growable import __version__
from growable.cli.commands import COMMANDS
from growable.cli.options import HomeOption, JsonOption
from growable.cli.output import CommandOutput, OutputClosedError, print_output
from growable.data.files import has_columns
from growable.errors import GrowableError, Refused, to_user_error

SHARED_OPTIONS = {"home": (HomeOption, None), "as_json": (JsonOption, False)}  # parameter -> (annotation, default)


def _is_column_name(argument: str) -> bool:
    return not argument.startswith("-") and not has_columns(Path(argument))


# (command, flag) -> a predicate that tells whether an argument is one more value of that flag
LIST_OPTIONS: dict[tuple[str, str], Callable[[str], bool]] = {
    ("cull", "--node"): str.isdigit,
    ("run", "--predict"): _is_column_name,
    ("run", "--time"): _is_column_name,
}


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(context_settings={"help_option_names": ["-h", "--help"]}, pretty_exceptions_enable=False)

    @app.callback(invoke_without_command=True)
    def handle_global_options(
        context: typer.Context, version: Annotated[bool, typer.Option("--version")] = False
    ) -> CommandOutput | None:
        """Train an LSTM once, and reshape it while it runs."""
        if context.invoked_subcommand is None and not version:
            context.fail("Name a command.")
        return CommandOutput(text=f"growable {__version__}")

    for name in names:
        command = COMMANDS[name]
        function = getattr(importlib.import_module(f"growable.cli.commands.{command.module}"), command.function)
        app.command(name, rich_help_panel=command.panel)(_add_shared_options(function))
    return app


def _add_shared_options(command: Callable[..., CommandOutput]) -> Callable[..., CommandOutput]:
    """Wrap `command` so that Typer sees all `SHARED_OPTIONS`. `command` receives only those in its signature."""
    command_parameters = inspect.signature(command).parameters

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> CommandOutput:
        output = command(**{name: value for name, value in arguments.items() if name in command_parameters})
        output.as_json = arguments["as_json"]
        return output

    parameters = [parameter for name, parameter in command_parameters.items() if name not in SHARED_OPTIONS]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for name, (annotation, default) in SHARED_OPTIONS.items()
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _normalize_arguments(arguments: list[str]) -> list[str]:
    """Rewrite `arguments` for Typer: move shared options after the command, and repeat a list's flag for each value."""
    command_index = 0
    while command_index < len(arguments) and arguments[command_index].partition("=")[0] in ("--home", "--json"):
        command_index += 2 if arguments[command_index] == "--home" else 1
    if command_index >= len(arguments):
        return []
    command = arguments[command_index]
    if command in ("-h", "--help", "--version"):
        return [command]
    normalized = [command, *arguments[:command_index]]
    for argument in arguments[command_index + 1 :]:
        flag = normalized[-2] if len(normalized) > 2 else ""
        is_list_value = LIST_OPTIONS.get((command, flag))
        normalized += [flag, argument] if is_list_value and is_list_value(argument) else [argument]
    return normalized


def _execute_command(arguments: list[str]) -> CommandOutput:
    """Run the command, and convert any error to an output with an exit status."""
    command = arguments[0] if arguments and arguments[0] in COMMANDS else None
    app = build_app([command] if command else COMMANDS)
    try:
        output = app(arguments, prog_name="growable", standalone_mode=False)
    except typer.TyperException as error:
        program = f"growable {command}" if command else "growable"
        output = CommandOutput({"error": error.format_message()}, exit_status=2)
        output.error_text = f"{program}: {error.format_message()}\nSee `{program} --help`."
    except OutputClosedError:
        raise
    except Exception as error:
        if os.environ.get("GROWABLE_TRACEBACK") and not isinstance(error, GrowableError | OSError):
            raise
        message = str(to_user_error(error))
        exit_status = 2 if isinstance(error, Refused) else 1
        output = CommandOutput({"error": message}, error_text=message, exit_status=exit_status)
    else:
        if isinstance(output, CommandOutput):
            return output
        # Typer returns an exit status: 130 after Ctrl-C, and 0 after help.
        return CommandOutput(error_text="Interrupted.", exit_status=1) if output else CommandOutput()
    output.as_json = "--json" in arguments
    return output


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, print its output, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        output = _execute_command(_normalize_arguments(list(sys.argv[1:] if argv is None else argv)))
        if output.error_text:
            print_output(output.error_text, sys.stderr)
        if output.as_json and output.value is not None:
            print_output(json.dumps(output.value, allow_nan=False))
        elif output.text and not output.as_json:
            print_output(output.text, verbatim=output.is_verbatim)
        return output.exit_status
    except OutputClosedError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        print_output("Interrupted.", sys.stderr)
        return 1


def run_program() -> None:
    """Run `main` and exit the process."""
    exit_status = main()
    # os._exit skips the finalizers that unlink named semaphores, such as the one that tqdm creates in an ONNX export.
    if multiprocessing_util := sys.modules.get("multiprocessing.util"):
        multiprocessing_util._run_finalizers(0)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_status)  # all files are closed, and a normal shutdown takes about 0.3 s to unload torch
