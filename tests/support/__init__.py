"""What several test modules share."""

from pathlib import Path

from tests.support.official import connect, is_postgres, official_saver, run_sql
from tests.support.postgres import PostgresDatabases, PostgresServer

ROOT = Path(__file__).parents[2]
KINDS = ("postgres", "sqlite")

__all__ = [
    "KINDS",
    "ROOT",
    "PostgresDatabases",
    "PostgresServer",
    "connect",
    "is_postgres",
    "official_saver",
    "run_sql",
]
