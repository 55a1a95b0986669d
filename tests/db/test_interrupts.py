"""A KeyboardInterrupt at each call boundary of a put or a read: later turns are committed, and nothing hangs."""

import itertools
import os
import sqlite3
import sys
import threading
from contextlib import ExitStack, closing, contextmanager

import psycopg
import pytest
from psycopg_pool import ConnectionPool
from sqlalchemy import create_engine, make_url

from langgraph_compat import SQLSaver
from langgraph_compat.postgres import PostgresSaver
from langgraph_compat.sqlite import SqliteSaver
from tests.support.official import connect
from tests.support.savers import config, put, values_at

# Every point takes minutes. By default, each place in the code that lends connections is interrupted once a call.
EVERY_POINT = os.environ.get("LANGGRAPH_COMPAT_EVERY_POINT") == "1"
LENDERS = tuple(
    f"langgraph_compat.{name}"
    for name in (
        *("db.connect", "db.runners", "db.lent", "db.engine", "db.database", "saver.drop_in", "postgres", "sqlite"),
        *(f"backends.postgres.{name}" for name in ("connect", "pool", "libpq", "lent")),
        *(f"backends.sqlite.{name}" for name in ("connect", "slots", "lent")),
    )
)
# These can lose a connection or a lock of their own, which their callers cannot prevent.
UNSAFE = ("psycopg_pool", "sqlalchemy.engine", "sqlalchemy.pool", "psycopg._pipeline", "logging")


class OwnCursor(SqliteSaver):
    @contextmanager
    def cursor(self, transaction=True):
        with super().cursor(transaction) as cursor:
            yield cursor


class OwnPostgresCursor(PostgresSaver):
    @contextmanager
    def _cursor(self, *, pipeline=False):
        with super()._cursor(pipeline=pipeline) as cursor:
            yield cursor


def lent_sqlite(stack, path, **options):
    return stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False, timeout=1, **options)))


def lent_postgres(stack, url, **options):
    return stack.enter_context(closing(psycopg.connect(url, **options)))


def engine(stack, url):
    stack.callback((made := create_engine(url, pool_size=1, max_overflow=0, pool_timeout=5)).dispose)
    return made


FORMS = {
    "sqlite path": (SQLSaver, lambda stack, path: path),
    "sqlite connection": (SQLSaver, lambda stack, path: lent_sqlite(stack, path, isolation_level=None)),
    "sqlite engine": (SQLSaver, lambda stack, path: engine(stack, f"sqlite:///{path}")),
    "sqlite drop-in": (SqliteSaver, lent_sqlite),
    "sqlite subclass": (OwnCursor, lent_sqlite),
    "postgres url": (SQLSaver, lambda stack, url: url),
    "postgres connection": (SQLSaver, lent_postgres),
    "postgres engine": (SQLSaver, lambda stack, url: engine(stack, make_url(url).set(drivername="postgresql+psycopg"))),
    "postgres drop-in": (PostgresSaver, lambda stack, url: lent_postgres(stack, url, autocommit=True)),
    "postgres subclass": (OwnPostgresCursor, lambda stack, url: lent_postgres(stack, url, autocommit=True)),
    "postgres pool": (PostgresSaver, lambda stack, url: stack.enter_context(ConnectionPool(url, min_size=1))),
}


def modules(frame):
    while frame is not None:
        yield frame.f_globals.get("__name__", "")
        frame = frame.f_back


def interrupted(call, done):
    """Interrupt `call` at its first point that is not in `done`. Returns the interrupt, or None if none is left."""
    visits = {}

    def profile(frame, event, arg):
        # Python handles a signal on entering a function and after a call, so never at a yield or before a release.
        if event == "c_call" or (event == "return" and frame.f_code.co_flags & 0x20):
            return
        stack = list(
            itertools.takewhile(lambda name: name != __name__ or frame.f_code is call.__code__, modules(frame))
        )
        if any(name.startswith(UNSAFE) for name in stack):
            return
        point = event, frame.f_code, frame.f_lineno, frame.f_back.f_code, frame.f_back.f_lineno
        if EVERY_POINT:
            visits[point] = visits.get(point, 0) + 1
            point = *point, min(visits[point], 8)
        elif not any(name.startswith(LENDERS) for name in stack[:2]):
            return
        if point not in done:
            done.append(point)
            raise KeyboardInterrupt

    count = len(done)
    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    return True if len(done) > count else None  # a finalizer swallows it


def in_a_thread(work):
    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(work()), daemon=True)
    thread.start()
    thread.join(20)
    return outcome


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("form", FORMS)
def test_turns_after_an_interrupt_are_committed(form, make_database):
    (kind, lend), database = FORMS[form], make_database(form.split()[0])
    with ExitStack() as stack:
        saver = stack.enter_context(kind(lend(stack, database), layout="compact", pool_size=1))
        other, plain = stack.enter_context(SQLSaver(database, busy_timeout=1)), stack.enter_context(connect(database))
        first, turns = put(saver, {"text": "x" * 9000}), itertools.count()
        calls = (
            lambda: put(saver, {"text": "x" * 9000}, config("interrupted")),
            lambda: saver.put_writes(first, [("a", 1), ("b", 2)], "task"),
            lambda: saver.get_tuple(first),
        )

        def turn():
            n = next(turns)
            theirs = put(other, {"n": n}, config("theirs"))
            return values_at(saver, theirs) == values_at(other, put(saver, {"n": n}, config("ours"))) == {"n": n}

        for call in calls:
            call()
            done = []
            # The interrupt stays referenced, as a notebook keeps it, and LangGraph saves from another thread.
            while (_kept := interrupted(call, done)) is not None:
                assert in_a_thread(turn) == [True], done[-1]
                if form.startswith("postgres"):
                    stuck = (
                        "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'"
                    )
                    assert "url" in form or not plain.execute(stuck).fetchall(), done[-1]
            assert len(done) > 20
        assert other.verify() == []
