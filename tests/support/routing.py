"""Everything that is done to one thread, and the plan of each statement that it sends to Postgres."""

import re
from contextlib import contextmanager
from unittest.mock import patch

from fixtures.python.scenarios import thread
from langgraph_compat import Sessions, SQLSaver
from langgraph_compat.backends.postgres.libpq import PsycopgConnection
from tests.support import connect
from tests.support.savers import config, put
from tests.support.workload import WithDelta, WithTranscript, build, take_turn

_THREAD_TABLE = re.compile(
    r"\b(FROM|JOIN|INTO|UPDATE) (\S+\.)?(checkpoint(s|_blobs|_writes)|compat_(pieces|runs|t(ranscript|hread)\w+))\b"
)


def work_on_one_thread(saver, layout, name="t"):
    """Add each new operation on one thread here."""
    graph = build(saver, WithDelta if layout == "js" else WithTranscript)
    with saver.lock_thread(name):
        for _ in range(3):
            take_turn(graph, name)
    assert not saver.stop_run(name)
    saver.update_thread(name, title="Tea", metadata={"folder": "work"}, pinned=True)
    assert saver.get_thread(name).title == "Tea"
    history = list(graph.get_state_history(thread(name)))
    assert len(history) == 12
    graph.invoke({"turn": 1}, history[4].config)
    graph.update_state(thread(name), {"turn": 2})
    assert len(list(saver.list(thread(name), filter={"source": "input"}))) == 4
    assert list(saver.list(config(name), before=history[2].config, limit=2))
    assert len(saver.get_messages(name)) == (0 if layout == "js" else 6)
    saver.get_messages(name, channel="log", checkpoint_id=history[0].config["configurable"]["checkpoint_id"])
    latest = saver.get_tuple(thread(name))
    saver.put_writes(latest.config, [("log", [str(n)]) for n in range(40)], "task")
    latest.checkpoint["channel_values"]["log"] = ["edited"]
    saver.put(latest.parent_config, latest.checkpoint, latest.metadata, {})
    assert not any(finding.is_damage for finding in saver.verify([name]))
    assert saver.apply_retention(keep_last=3, thread_ids=[name]).checkpoints > 0
    saver.prune([name])
    saver.delete_thread(name)
    if layout != "js":
        put(saver, {"log": ["of a script"]}, config(name))
        saver.prune([name], strategy="delete")
        sessions = Sessions(saver)
        sessions.save(name, {"log": ["x" * 9000]})
        assert sessions.exists(name) and sessions.load(name)
        sessions.delete(name)


@contextmanager
def recording():
    """Gives the statements on threads' tables that are sent meanwhile, each with the arguments of one call."""
    sent, execute = {}, PsycopgConnection.execute

    def record(connection, text, args=()):
        if _THREAD_TABLE.search(text):
            sent.setdefault(text, args)
        return execute(connection, text, args)

    with patch.object(PsycopgConnection, "execute", record):
        yield sent


def plans(url, statements):
    """Each statement's text, with the lines of its plan."""
    with connect(url) as connection:
        explain = PsycopgConnection(connection).execute
        return {text: [line for (line,) in explain(f"EXPLAIN {text}", args)] for text, args in statements.items()}


def plans_for_one_thread(url, layout):
    """The look for encrypted neighbours spans threads on purpose, and is made at most once a second."""
    with SQLSaver(url, layout=layout, require_encryption=False) as saver:
        saver.setup()
        with recording() as sent:
            work_on_one_thread(saver, layout)
    assert len(sent) > 25
    return plans(url, sent)
