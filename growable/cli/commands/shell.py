"""Commands for editors and shells."""

import json
from typing import Annotated, Literal

import typer
from typer.completion import get_completion_script  # type: ignore[attr-defined]

from growable.cli.commands import COMMANDS
from growable.cli.output import CommandOutput
from growable.tasks import create_combined_policy_model
lazy from growable.policy.json_schema import build_json_schema


def print_schema() -> CommandOutput:
    """Print the JSON Schema for policies."""
    schema = build_json_schema(create_combined_policy_model())
    return CommandOutput(schema, json.dumps(schema, indent=2))


def print_completion(shell: Annotated[Literal["bash", "zsh", "fish", "tcsh"], typer.Argument()]) -> CommandOutput:
    """Print a shell's completion script."""
    if shell == "tcsh":  # Typer has no tcsh support
        script = f"complete growable 'p/1/({' '.join(COMMANDS)})/' 'p/*/f/'"
    else:
        script = get_completion_script(prog_name="growable", complete_var="_GROWABLE_COMPLETE", shell=shell)
    return CommandOutput({"script": script}, script)
