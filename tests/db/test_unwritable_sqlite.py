"""A process that may not write a SQLite file follows the process that does."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.db.database import Database
from langgraph_compat.errors import DatabaseError
from tests.support.postgres import unprivileged_account
from tests.support.processes import Child
from tests.support.savers import put, values_at

pytestmark = pytest.mark.skipif(not unprivileged_account(), reason="a reader of another user needs root")


@pytest.fixture(params=[0o755, 0o777], ids=["closed folder", "open folder"])
def path(request):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        os.chmod(folder, request.param)
        path = Path(folder, "agents.db")
        write(path, 1)
        path.chmod(0o644)
        yield path


def write(path, number):
    with SQLSaver(path) as saver:
        put(saver, {"n": number})
        assert values_at(saver) == {"n": number}


@contextmanager
def as_another_user(work):
    def run(parent):
        os.setuid(unprivileged_account()["user"])
        return work(parent)

    with Child(run) as child:
        yield child


def test_each_read_sees_the_last_commit(path):
    def read(parent):
        with SQLSaver(path) as saver:
            while parent.recv():
                parent.send(values_at(saver)["n"])
            with pytest.raises(DatabaseError, match="read-only"):
                put(saver, {"n": 0})

    def seen():
        reader.send(True)
        return reader.receive()

    with as_another_user(read) as reader:
        assert seen() == 1
        assert list(path.parent.iterdir()) == [path]
        write(path, 2)
        assert seen() == 2
        with SQLSaver(path) as writer:
            for number in 3, 4:
                put(writer, {"n": number})
                assert seen() == number
        write(path, 5)
        assert seen() == 5
        reader.send(False)
        reader.receive()


def test_a_read_that_a_writer_disturbs_is_repeated(path):
    def read(parent):
        def count(link):
            [(found,)] = link.execute("SELECT count(*) FROM checkpoints")
            parent.send(found)
            parent.recv()
            return found

        with Database(path) as store:
            return store.read(count)

    with as_another_user(read) as reader:
        assert reader.receive() == 1
        write(path, 2)
        reader.send("go on")
        assert reader.receive() == 2
        reader.send("go on")
        assert reader.receive() == 2
