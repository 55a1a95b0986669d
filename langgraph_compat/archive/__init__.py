"""Threads as JSON Lines, in and out."""
