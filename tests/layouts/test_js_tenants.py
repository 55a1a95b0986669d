"""What one saver remembers of a thread's language never reaches another tenant's thread of the same id."""

from contextlib import contextmanager

import pytest
from langgraph.types import interrupt

from fixtures.python.scenarios import chain
from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError
from langgraph_compat.postgres import PostgresSaver
from tests.support import connect
from tests.support.graphs import State, delta_graph, talk
from tests.support.savers import config, put


@contextmanager
def shared_saver(url, layout):
    for schema in "ab":
        with SQLSaver(url, schema=schema) as saver:
            saver.setup()
    with connect(url) as connection:
        yield PostgresSaver(connection, layout=layout), lambda name: connection.execute(f"SET search_path = {name}")


def test_each_tenant_has_its_own_language(postgres_url):
    with shared_saver(postgres_url, "python") as (saver, become), SQLSaver(postgres_url, schema="b", layout="js") as js:
        expected = delta_graph(js).get_state(talk(delta_graph(js), 1))
        graph = delta_graph(saver)
        for _ in range(2):
            become("a")
            talk(graph, 1)
            become("b")
            for where in config(), expected.config:
                with pytest.raises(RefusedError, match=r"written by LangGraph\.js"):
                    put(saver, {"n": 1}, where)
            [listed] = graph.get_state_history(config(), limit=1)
            assert listed.values == graph.get_state(config()).values == expected.values


def test_a_refusal_stays_with_its_run(postgres_url):
    with shared_saver(postgres_url, "js") as (saver, become):
        graph = chain(State, ask=lambda state: {"value": interrupt("?")}).compile(saver)
        running, paused = {"__pregel_runtime": None}, {}
        for tenant in "ba":
            become(tenant)
            graph.invoke({"other": 0}, config())
            paused[tenant] = graph.get_state(config()).config["configurable"]
        inside = {"checkpoint_ns": "sub", "checkpoint_map": {"": paused["a"]["checkpoint_id"]}}
        with pytest.raises(RefusedError, match="NaN"):
            saver.put_writes({"configurable": paused["a"] | running | inside}, [("value", float("nan"))], "task")
        become("b")
        saver.put_writes({"configurable": paused["b"] | running}, [("value", 1)], "task")
        become("a")
        with pytest.raises(RefusedError, match="NaN"):
            saver.put_writes({"configurable": paused["a"] | running}, [("value", 1)], "task")
