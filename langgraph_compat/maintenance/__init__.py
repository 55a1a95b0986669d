"""Whole threads: listing, copying, deleting, pruning and checking them. No user class is needed."""
