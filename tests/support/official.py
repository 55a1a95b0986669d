"""The official savers, opened on the same targets that `SQLSaver` takes."""

import sqlite3
from contextlib import closing, contextmanager

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from psycopg.rows import dict_row


def is_postgres(target):
    return str(target).startswith(("postgres://", "postgresql://"))


def connect(target):
    """A plain driver connection in autocommit mode, closed at the end of a `with` block."""
    if is_postgres(target):
        return closing(psycopg.connect(target, autocommit=True))
    return closing(sqlite3.connect(target, isolation_level=None, check_same_thread=False))


def run_sql(target, statement):
    """Run one statement on its own connection and return its rows as tuples."""
    with connect(target) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description is not None else []


@contextmanager
def official_saver(target, serde=None, *, setup=True):
    """The official sync saver for a Postgres URL or a SQLite path, with its tables set up."""
    if is_postgres(target):
        connection = psycopg.connect(target, autocommit=True, prepare_threshold=0, row_factory=dict_row)
        saver_class = PostgresSaver
    else:
        connection = sqlite3.connect(target, check_same_thread=False)
        saver_class = SqliteSaver
    with closing(connection):
        saver = saver_class(connection, serde=serde)
        if setup:
            saver.setup()
        yield saver
