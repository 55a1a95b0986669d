"""Rows as the official Python savers write them."""
