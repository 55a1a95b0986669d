"""Stored bytes as raw values and records. No I/O, no LangGraph import, and no user object is built."""
