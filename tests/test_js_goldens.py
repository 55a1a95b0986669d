"""Stored JS threads, finished in Python. Only the last test needs Node."""

import json

import pytest

from fixtures.js.generate import FOLDER, OURS, STOCK, THREADS
from fixtures.python.tables import load_rows
from langgraph_compat import SQLSaver
from tests.js import twins
from tests.js.crossing import copy_thread
from tests.js.scenarios import SCENARIOS, uncrossed
from tests.js.sides import JsSide, PythonSide, ask_node, needs_node
from tests.support import connect, official_saver


def restore(folder, kind, target):
    golden = json.loads((FOLDER / folder / f"{kind}.json").read_text(encoding="utf-8"))
    with connect(target) as connection:
        for table, statements in golden["schema"].items():
            for statement in statements:
                connection.execute(statement)
            load_rows(connection, table, golden["rows"][table])


def finish(side, name, done):
    scenario, (turns, _) = SCENARIOS[name], uncrossed(name, side.language)
    if scenario.same_tasks:
        assert side.state() == turns[done].before, name
    assert [side.act(act) for act in scenario.acts[done:]] == [turn.outcome for turn in turns[done:]], name
    assert side.state() == turns[-1].after, name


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
