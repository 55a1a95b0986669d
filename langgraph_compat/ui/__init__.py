"""The read-only web viewer. Its modules need the extra `ui`."""
