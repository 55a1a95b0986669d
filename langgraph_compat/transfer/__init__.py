"""Whole threads into a database: from another one, an archive or a file."""
