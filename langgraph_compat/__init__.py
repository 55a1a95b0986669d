"""A drop-in LangGraph checkpoint saver for Postgres and SQLite."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from langgraph_compat.errors import CompatError

if TYPE_CHECKING:
    from langgraph_compat.exchange.archive import export_archive, import_archive
    from langgraph_compat.exchange.copying import copy_threads
    from langgraph_compat.exchange.formats.api import export_file, import_file, summarize
    from langgraph_compat.saver.saver import SQLSaver
    from langgraph_compat.sessions.sessions import Sessions
    from langgraph_compat.wire.js.hints import Hints

__all__ = [
    "CompatError",
    "Hints",
    "SQLSaver",
    "Sessions",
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
    "Sessions": "sessions.sessions",
    "Hints": "wire.js.hints",
    "copy_threads": "exchange.copying",
    "export_archive": "exchange.archive",
    "import_archive": "exchange.archive",
    "export_file": "exchange.formats.api",
    "import_file": "exchange.formats.api",
    "summarize": "exchange.formats.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
