"""A drop-in LangGraph checkpoint saver for Postgres and SQLite."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from langgraph_compat.errors import CompatError

if TYPE_CHECKING:
    from langgraph_compat.saver.saver import SQLSaver
    from langgraph_compat.sessions.sessions import Sessions

__all__ = ["CompatError", "SQLSaver", "Sessions"]

# Imported on first use, so that the command line and the wire format load without LangGraph.
_HOMES = {"SQLSaver": "saver.saver", "Sessions": "sessions.sessions"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
