"""`SQLSaver`, which is LangGraph's saver contract over storage, and the base of the drop-in classes."""
