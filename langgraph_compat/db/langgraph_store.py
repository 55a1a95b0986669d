"""LangGraph's Store, which holds personal data too and is no part of any thread."""

from langgraph_compat.db.connection import Connection


def notes(conn: Connection, left_undone: str) -> list[str]:
    """For a report: that the Store was not covered, if its table is beside the checkpoint tables."""
    if not {"prefix", "key", "value"} <= {row[1] for row in conn.admin.columns(["store"])}:
        return []
    return [f"LangGraph's Store (the table 'store') is in this database, and was not covered; {left_undone}"]
