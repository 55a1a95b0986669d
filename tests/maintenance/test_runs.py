"""Deleting a run undoes it or is refused, and a copied thread is whole and independent of its source."""

import pytest
from langgraph.types import Command, interrupt

from fixtures.python.scenarios import chain
from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError
from tests.support import official_saver, run_sql
from tests.support.graphs import State, log_graph, states, talk
from tests.support.savers import config


@pytest.fixture(params=["python", "compact", "js"])
def layout(request):
    return request.param


def as_run(run_id):
    return config() | {"metadata": {"run_id": run_id}}


def test_a_copy_keeps_a_run_that_is_deleted_from_its_source(saver, database, layout):
    graph = log_graph(saver)
    before = states(graph, talk(graph, 2))
    saver.copy_thread("t", "copy")
    saver.copy_thread("copy", "second")
    assert [one.metadata for one in saver.list(config("copy"))] == [one.metadata for one in saver.list(config())]
    latest = saver.get_tuple(config("copy"))
    saver.put(latest.config, latest.checkpoint, latest.metadata | {"title": "x"}, {})
    graph.invoke({"log": ["own"]}, config("copy") | {"metadata": {"run_id": "own"}})
    saver.delete_for_runs(["run-1", "own"])
    assert len(states(graph, config())) == 3
    assert states(graph, config("copy")) == states(graph, config("second")) == before
    if layout == "python":
        with official_saver(database) as official:
            assert states(log_graph(official), config("second")) == before


def test_a_run_in_a_copy_with_no_mark_is_refused(saver, database):
    talk(log_graph(saver), 1)
    columns = "checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata"
    run_sql(database, f"INSERT INTO checkpoints (thread_id, {columns}) SELECT 'copy', {columns} FROM checkpoints")
    with pytest.raises(RefusedError, match="which is the copy"):
        saver.delete_for_runs(["run-0"])
    assert run_sql(database, "SELECT count(*) FROM checkpoints") == [(6,)]


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_deleted_answer_is_never_used_again(saver, nested, durability):
    builder = chain(State, ask=lambda state: {"value": interrupt("?")})
    graph = (chain(State, sub=builder.compile()) if nested else builder).compile(saver)
    graph.invoke({"other": 0}, as_run("ask"), durability=durability)
    graph.invoke(Command(resume="yes"), as_run("answer"), durability=durability)
    before = list(saver.list(None))
    if durability == "sync":
        with pytest.raises(RefusedError, match="'answer' cannot be deleted alone: it resumed"):
            saver.delete_for_runs(["answer"])
        assert list(saver.list(None)) == before
    else:  # the answer was never stored at the pause
        saver.delete_for_runs(["answer"])
        assert graph.invoke(Command(resume="no"), as_run("again"))["value"] == "no"
    saver.delete_for_runs(["ask", "answer", "again"])
    assert list(saver.list(None)) == []


def test_deleting_the_run_after_a_breakpoint_restores_the_breakpoint(saver):
    answers = iter(["first", "second"])
    graph = chain(State, act=lambda state: {"value": next(answers)}).compile(saver, interrupt_before=["act"])
    graph.invoke({"other": 0}, as_run("start"))
    before = states(graph, config())
    graph.invoke(None, as_run("go"))
    saver.delete_for_runs(["go"])
    assert states(graph, config()) == before
    assert graph.invoke(None, as_run("again"))["value"] == "second"


def test_a_copy_has_the_columns_that_the_application_added(database, kind):
    tables = ["checkpoints", *(["checkpoint_writes", "checkpoint_blobs"] if kind == "postgres" else ["writes"])]
    with SQLSaver(database) as saver:
        talk(log_graph(saver), 1)
        for table in tables:
            run_sql(database, f'ALTER TABLE {table} ADD "Owner id" TEXT')
            run_sql(database, f"UPDATE {table} SET \"Owner id\" = 'ann'")
            run_sql(
                database,
                f"ALTER TABLE {table} ADD loud TEXT GENERATED ALWAYS AS (upper(thread_id))"
                + " STORED" * (kind == "postgres"),
            )
            if kind == "postgres":
                run_sql(database, f"ALTER TABLE {table} ADD n serial, ADD key uuid UNIQUE DEFAULT gen_random_uuid()")
            else:
                run_sql(database, f"ALTER TABLE {table} ADD n INTEGER")
                run_sql(database, f"UPDATE {table} SET n = rowid")
                run_sql(database, f"CREATE UNIQUE INDEX {table}_n ON {table} (n)")
        saver.copy_thread("t", "copy")
        assert states(log_graph(saver), config("copy")) == states(log_graph(saver), config())
    for table in tables:
        found = run_sql(database, f'SELECT DISTINCT loud, "Owner id" FROM {table} ORDER BY loud')
        assert found == [("COPY", "ann"), ("T", "ann")]
