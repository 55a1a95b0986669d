"""The `langgraph-compat` command: arguments and printing only."""

from langgraph_compat.cli.app import app, main

__all__ = ["app", "main"]
