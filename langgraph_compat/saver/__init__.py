"""LangGraph's saver contract over storage: the only part that turns bytes into live objects."""
