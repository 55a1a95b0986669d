"""The list of commands in docs/command-line.md. `python -m tests.support.cli_reference` writes it again."""

import typer

from langgraph_compat.cli import app
from tests.support import ROOT

PAGE = ROOT / "docs" / "command-line.md"
HEADING = "## Commands\n"
COMMANDS = typer.main.get_command(app).commands


def reference():
    rows = [f"| `{name}` | {command.help.splitlines()[0]} |" for name, command in COMMANDS.items()]
    introduction = "`langgraph-compat COMMAND --help` explains a command's options.\n"
    return "\n".join([HEADING, introduction, "| Command | Job |", "|---|---|", *rows, ""])


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + reference(), encoding="utf-8")
