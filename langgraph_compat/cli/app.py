"""The list of commands, and the one place where an error becomes a message and an exit code."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Annotated

import typer

from langgraph_compat.cli import output
from langgraph_compat.errors import CompatError

# A traceback with local variables would show connection strings and stored text.
app = typer.Typer(
    name="langgraph-compat",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# Each panel of `--help`, with its commands.
_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Look": {},
    "Move": {},
    "Maintain": {},
}
for _panel, _commands in _COMMANDS.items():
    for _name, _command in _commands.items():
        app.command(_name, rich_help_panel=_panel)(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        output.say(f"langgraph-compat {metadata.version('langgraph-compat')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Look at, move and maintain LangGraph threads in Postgres and SQLite.

    DB is a postgresql:// URL or the path of a SQLite file. Leave it out to use $LANGGRAPH_COMPAT_DB.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Always exits: with 0, with 1 for a failure or a refusal, or with 2 for wrong usage."""
    try:
        try:
            app(arguments, prog_name="langgraph-compat")
        finally:
            sys.stdout.flush()
    except CompatError as error:
        output.note(f"Error: {error}", "red")
        sys.exit(1)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would otherwise complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
