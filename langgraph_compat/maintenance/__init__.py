"""Whole threads: copying, deleting, pruning, measuring and checking them. No user class is needed."""
