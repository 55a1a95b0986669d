"""Stored bytes as inert values and records. No I/O, no LangGraph import, and no user object is built."""
