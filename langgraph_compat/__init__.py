"""A drop-in LangGraph checkpoint saver for Postgres and SQLite."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from langgraph_compat.errors import CompatError

if TYPE_CHECKING:
    from langgraph_compat.archive.api import export_archive, import_archive
    from langgraph_compat.archive.limits import Limits
    from langgraph_compat.formats.api import export_file, import_file, summarize
    from langgraph_compat.layouts.js.hints import Hints
    from langgraph_compat.maintenance.automatic import Retention
    from langgraph_compat.saver.saver import SQLSaver
    from langgraph_compat.sessions.api import Sessions
    from langgraph_compat.transfer.copy import acopy_threads, copy_threads
    from langgraph_compat.transfer.renames import Renames

__all__ = [
    "CompatError",
    "Hints",
    "Limits",
    "Renames",
    "Retention",
    "SQLSaver",
    "Sessions",
    "acopy_threads",
    "copy_threads",
    "export_archive",
    "export_file",
    "import_archive",
    "import_file",
    "summarize",
]

# Imported on first use, so that the command line and the wire format load without LangGraph.
_HOMES = {
    "SQLSaver": "saver.saver",
    "Retention": "maintenance.automatic",
    "Sessions": "sessions.api",
    "Hints": "layouts.js.hints",
    "Renames": "transfer.renames",
    "Limits": "archive.limits",
    "acopy_threads": "transfer.copy",
    "copy_threads": "transfer.copy",
    "export_archive": "archive.api",
    "import_archive": "archive.api",
    "export_file": "formats.api",
    "import_file": "formats.api",
    "summarize": "formats.api",
}
_MODULES = ("errors", "postgres", "sqlite", "types")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
