"""Postgres, and Citus on top of it."""
