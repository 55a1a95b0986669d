"""A process can fork while another of its threads copies."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from langgraph_compat import SQLSaver, copy_threads
from tests.support.processes import Child
from tests.support.savers import config, put, values_at


@pytest.mark.parametrize("target_kind", ["sqlite", "postgres"])
def test_neither_the_fork_nor_the_copy_hangs(database, make_database, target_kind):
    copied = make_database(target_kind)

    def fork_and_read(saver):
        if (child := os.fork()) == 0:
            status = 1
            try:
                status = int(values_at(saver, config("t0")) != {"n": [0]})
            finally:
                os._exit(status)
        return os.waitpid(child, 0)[1]

    def work(_):
        with SQLSaver(database) as source, SQLSaver(copied) as target, ThreadPoolExecutor(1) as beside:
            for n in range(20):
                put(source, {"n": [n]}, config(f"t{n}"))
            copying = beside.submit(lambda: [copy_threads(source, to, replace=True) for to in (target, copied)])
            statuses = {fork_and_read(source)}
            while not copying.done():
                statuses.add(fork_and_read(source))
            copying.result()
            return statuses, target.stats().threads

    with Child(work) as child:
        assert child.receive() == ({0}, 20)
