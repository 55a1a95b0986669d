"""Whole threads out of one database and into another, as streams of records."""
