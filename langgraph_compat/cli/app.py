"""The list of commands, and the one place where an error becomes a message and an exit code."""

import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, Any

import typer

from langgraph_compat.cli import inspect, maintain, output, transfer, ui
from langgraph_compat.errors import CompatError

# typer does not export this base class, and its releases take it from different packages.
_UsageError: Any = typer.BadParameter.__base__

# A traceback with local variables would show connection strings and stored text.
app = typer.Typer(
    name="langgraph-compat",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# Each panel of `--help`, with its commands.
_COMMANDS: dict[str, dict[str, Any]] = {
    "Look": {
        "threads": inspect.threads,
        "thread": inspect.thread_,
        "history": inspect.history,
        "messages": inspect.messages,
        "show": inspect.show,
        "diff": inspect.diff,
        "summary": transfer.summary,
        "ui": ui.ui,
    },
    "Move": {
        "copy": transfer.copy,
        "export": transfer.export,
        "import": transfer.import_,
    },
    "Maintain": {
        "migrate": maintain.migrate,
        "prune": maintain.prune,
        "update": maintain.update,
        "stop": maintain.stop,
        "delete": maintain.delete,
        "erase": maintain.erase,
        "redact": maintain.redact,
        "stats": maintain.stats,
        "verify": maintain.verify,
    },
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
    given = list(sys.argv[1:] if arguments is None else arguments)
    try:
        # Not standalone, so that a usage error, which quotes arguments, is printed as safely as any other.
        status = app(given or ["--help"], prog_name="langgraph-compat", standalone_mode=False)
        sys.stdout.flush()
    except CompatError as error:
        output.note(f"Error: {error}", "red")
        status = 1
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "langgraph-compat"
        output.note(f"Error: {error.format_message()}\nRun `{command} --help` for usage.", "red")
        status = 2
    except (BrokenPipeError, typer.Abort) as error:
        if isinstance(error, BrokenPipeError):
            # The reader has left, as `head` does. Python would otherwise complain when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    sys.exit(status or 0)
