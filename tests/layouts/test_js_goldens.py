"""Stored JS threads, finished in Python. Only the last test needs Node."""

import pytest

from fixtures.js.generate import OURS, STOCK, THREADS
from langgraph_compat import SQLSaver
from tests.js import twins
from tests.js.crossing import copy_thread
from tests.js.scenarios import SCENARIOS, uncrossed
from tests.js.sides import JsSide, PythonSide, ask_node, needs_node
from tests.support import official_saver
from tests.support.js_goldens import finish, restore


def graph_for(folder, name):
    return twins.compiled(SCENARIOS[name].graph) if folder == STOCK and SCENARIOS[name].needs_graph else None


@pytest.mark.parametrize("folder", THREADS)
def test_the_js_layout_finishes_each_thread(database, kind, folder):
    restore(folder, kind, database)
    for name, done in THREADS[folder].items():
        with SQLSaver(database, layout="js", graph=graph_for(folder, name)) as saver:
            finish(PythonSide(saver, SCENARIOS[name].graph, name), name, done)


@pytest.mark.parametrize("folder", THREADS)
def test_the_official_python_saver_finishes_a_copy_of_each_thread(database, kind, make_database, folder):
    restore(folder, kind, database)
    target = make_database(kind)
    with official_saver(target) as saver:
        for name, done in THREADS[folder].items():
            copy_thread(database, target, name, "python", graph_for(folder, name))
            finish(PythonSide(saver, SCENARIOS[name].graph, name), name, done)


@needs_node
def test_stock_js_finishes_each_thread_of_our_layout(database, kind):
    restore(OURS, kind, database)
    for name, done in THREADS[OURS].items():
        # JS on SQLite would shuffle the parallel delta writes of its own later turns.
        if name == "delta_parallel":
            assert JsSide(database, name, name).state() == uncrossed(name, "js")[0][0].after
        else:
            finish(JsSide(database, SCENARIOS[name].graph, name), name, done)
    ask_node("close", database)
