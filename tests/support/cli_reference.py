"""The reference in docs/command-line.md. `python -m tests.support.cli_reference` writes it again."""

from enum import Enum
from typing import get_args, get_type_hints

import typer

from langgraph_compat.cli import app
from tests.support import ROOT

PAGE = ROOT / "docs" / "command-line.md"
HEADING = "## Reference\n"


def _choices(hint):
    if isinstance(hint, type) and issubclass(hint, Enum):
        return [member.value for member in hint]
    return [choice for part in get_args(hint) for choice in _choices(part)]


def _row(command, parameter):
    if parameter.param_type_name == "argument":
        name = parameter.metavar or parameter.name.upper()
    else:
        choices = "\\|".join(_choices(get_type_hints(command.callback)[parameter.name]))
        value = "" if parameter.is_flag else f" {choices or parameter.metavar or parameter.name.upper()}"
        name = ", ".join(parameter.opts + parameter.secondary_opts) + value
    return f"| `{name}` | {parameter.help} |"


def reference():
    lines = [HEADING]
    for name, command in typer.main.get_command(app).commands.items():
        summary = "\n\n".join(" ".join(paragraph.split()) for paragraph in command.help.split("\n\n"))
        rows = [_row(command, parameter) for parameter in command.params]
        lines += f"### {name}\n", f"{summary}\n", "| argument | meaning |", "|---|---|", *rows, ""
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + reference(), encoding="utf-8")
