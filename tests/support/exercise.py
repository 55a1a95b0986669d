"""One pass over a saver's main calls with a real graph, checked from a connection of its own."""

from fixtures.python.scenarios import thread, two_steps
from langgraph_compat import SQLSaver

PAUSED = {"log": ["x" * 9000, "draft"]}
FINISHED = {"log": [*PAUSED["log"], "send"]}
START = {"log": PAUSED["log"][:1]}


def committed_state(database, thread_id):
    with SQLSaver(database) as other:
        return two_steps(other).get_state(thread(thread_id)).values


def exercise(saver, database=None, thread_id="sync"):
    """Pause, resume, list and delete. With `database`, each step must be visible to others at once."""
    graph, where = two_steps(saver), thread(thread_id)
    for given, expected in (START, PAUSED), (None, FINISHED):
        assert graph.invoke(given, where) == expected
        assert database is None or committed_state(database, thread_id) == expected
    steps = [saver.get_tuple(one.config).metadata["step"] for one in saver.list(where)]
    assert steps == [2, 1, 0, -1]
    saver.delete_thread(thread_id)
    assert saver.get_tuple(where) is None
    assert database is None or committed_state(database, thread_id) == {}


async def aexercise(saver, database=None, thread_id="async"):
    graph, where = two_steps(saver), thread(thread_id)
    for given, expected in (START, PAUSED), (None, FINISHED):
        assert await graph.ainvoke(given, where) == expected
        assert database is None or committed_state(database, thread_id) == expected
    steps = [(await saver.aget_tuple(one.config)).metadata["step"] async for one in saver.alist(where)]
    assert steps == [2, 1, 0, -1]
    await saver.adelete_thread(thread_id)
    assert await saver.aget_tuple(where) is None
    assert database is None or committed_state(database, thread_id) == {}
