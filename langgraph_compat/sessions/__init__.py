"""Save and load for agent loops that are not LangGraph, on the same threads and tables."""
