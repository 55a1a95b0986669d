"""Threads between databases, files and languages."""
