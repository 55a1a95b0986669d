"""A drop-in LangGraph checkpoint saver for Postgres and SQLite."""
