"""What worked without claims still does, and waits for nothing. With `max_wait=0`, any wait would raise."""

import asyncio
import gc
import logging
import threading
import time

import psycopg
import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.pregel._runner import PregelRunner
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError, RunStoppedError, ThreadBusyError
from langgraph_compat.postgres import AsyncPostgresSaver, PostgresSaver
from langgraph_compat.runs import pregel
from langgraph_compat.runs.turn import Turn
from langgraph_compat.sqlite import AsyncSqliteSaver, SqliteSaver
from tests.runs.desk import PATIENCE, Desk, answer, on, payments, say, turn
from tests.support import agents, official_saver, run_sql
from tests.support.pgbouncer import find_pgbouncer, pgbouncer
from tests.support.proxy import with_port
from tests.support.targets import EVERY_FORM, saver_on
from tests.support.tenants import role

State = payments(None, print).builder.state_schema


@pytest.fixture(params=["sync", "async"])
def hasty(database, request):
    with Desk(database, request.param, max_wait=0) as desk:
        yield desk


def one_node(saver, node):
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile(checkpointer=saver)


def both_are_kept(desk):
    first, gate = desk.hold(say("a"), at="think a")
    second = desk.queued(desk.start(say("b")))
    gate.open()
    assert (first.result(PATIENCE)["log"], second.result(PATIENCE)["log"]) == (turn("a"), turn("a") + turn("b"))


def test_forks_from_one_checkpoint_run_at_once(hasty):
    hasty.run(say("first"))
    start = hasty.graph.get_state(on()).config
    forks = [hasty.hold(say(text), f"think {text}", start) for text in "abc"]
    for (run, gate), text in zip(forks, "abc", strict=True):
        gate.open()
        assert run.result(PATIENCE)["log"] == turn("first") + turn(text)


def test_reads_and_other_threads_go_on_during_a_run(hasty):
    hasty.run(say("first"))
    hasty.hold(say("a"), at="think a")
    assert hasty.call(hasty.graph, "get_state", on()).result(PATIENCE).values["log"][:3] == turn("first")
    assert len(list(hasty.graph.get_state_history(on()))) >= 4
    assert hasty.run(say("b"), on("other"))["log"] == turn("b")


def test_turns_in_a_row_never_wait(hasty):
    for durability in ["sync", "async", "exit"] * 3:
        hasty.durability = durability
        hasty.run(say("pay"))
        hasty.call(hasty.graph, "update_state", on(), say("think pay"), as_node="think").result(PATIENCE)
        hasty.run(None)
        hasty.run(answer("yes"))
    assert hasty.done.count("yes pay") == 9


@pytest.mark.parametrize("checkpointer", [None, True])
def test_a_subgraph_is_part_of_its_run(hasty, checkpointer):
    hasty.graph = one_node(hasty.saver, payments(checkpointer, hasty.did))
    hasty.run(say("pay"))
    assert hasty.run(answer("yes"))["log"][-1] == "reply pay"


@pytest.mark.parametrize("thread_id", ["t", "side"])
@pytest.mark.parametrize("passes", ["its config", "a new config"])
def test_a_tool_may_invoke_a_graph_with_a_thread_id(hasty, thread_id, passes):
    inner = hasty.graph

    def node(state, config):
        own = config["configurable"] if passes == "its config" else {}
        return say(inner.invoke(say("inner"), {"configurable": own | {"thread_id": thread_id}})["log"][-1])

    hasty.graph = one_node(hasty.saver, node)
    assert hasty.run(say("a"))["log"] == ["a", "reply inner"]


def test_a_node_that_updates_its_own_thread_is_refused_at_once(plain):
    plain.graph = one_node(plain.saver, lambda state: plain.graph.update_state(on(), say("hidden"), as_node="node"))
    with pytest.raises(ThreadBusyError, match="Return the update from the node"):
        plain.run(say("a"))


def test_a_deep_agent_calls_its_subagent(hasty):
    class Delegating(agents.ScriptedModel):
        def _generate(self, messages, *args, **options):
            result = super()._generate(messages)
            if messages[-1].text == "delegate":
                call = result.generations[0].message.tool_calls[0]
                call |= {"name": "task", "args": {"description": "look it up", "subagent_type": "general-purpose"}}
            return result

    from deepagents import create_deep_agent

    hasty.graph = create_deep_agent(Delegating(provider="openai"), [agents.search], checkpointer=hasty.saver)
    assert [one.type for one in hasty.run({"messages": "delegate"})["messages"]] == ["human", "ai", "tool", "ai"]
    assert any(one.config["configurable"]["checkpoint_ns"] for one in hasty.saver.list(on()))


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
class TestUnfinishedStreams:
    def test_one_that_is_dropped(self, database, durability):
        with SQLSaver(database, max_wait=0) as saver:
            graph = payments(saver, print)
            next(graph.stream(say("a"), on(), durability=durability))
            assert graph.invoke(say("b"), on())["log"][-3:] == turn("b")

    def test_one_that_its_reader_keeps(self, database, durability):
        with SQLSaver(database, max_wait=3) as saver:
            graph = payments(saver, print)
            next(stream := graph.stream(say("a"), on(), durability=durability))
            kept = graph.invoke(say("b"), on())["log"]
            with pytest.raises(RunStoppedError):
                list(stream)
            assert (kept[0], kept[-3:], graph.get_state(on()).values["log"]) == ("a", turn("b"), kept)

    async def test_an_async_one_that_is_dropped(self, database, durability):
        async with SQLSaver(database, max_wait=3) as saver:
            graph = payments(saver, print)
            async for _ in graph.astream(say("a"), on(), durability=durability):
                break
            assert (await graph.ainvoke(say("b"), on()))["log"][-3:] == turn("b")

    def test_one_that_another_request_left_unread(self, database, durability, monkeypatch):
        with Desk(database) as desk:
            next(stream := desk.graph.stream(say("a"), on(), durability=durability))
            second = desk.queued(desk.start(say("b")))
            monkeypatch.setattr("langgraph_compat.runs.turn.LEASE", 0)
            run_sql(database, "UPDATE compat_runs SET yields_at = yields_at - 60")
            assert second.result(PATIENCE)["log"][-3:] == turn("b")
            with pytest.raises(RunStoppedError):
                list(stream)

    def test_a_cancelled_request(self, database, durability):
        with Desk(database, "async", durability, max_wait=3) as desk:
            run, _ = desk.hold(say("a"), at="think a")
            waiting = desk.queued(desk.start(say("never")))
            waiting.cancel(), run.cancel()
            log = desk.run(say("b"))["log"]
            assert (log[-3:], "never" in log) == (turn("b"), False)


def test_a_stream_outlives_its_event_loop(database):
    async def abandon(graph):
        kept.append(stream := graph.astream(say("a"), on()))
        await anext(stream)

    kept = []
    with SQLSaver(database, max_wait=3) as saver:
        asyncio.run(abandon(graph := payments(saver, print)))
        kept.clear(), gc.collect()
        assert graph.invoke(say("b"), on())["log"][-3:] == turn("b")


def test_lock_thread_around_runs(database):
    with SQLSaver(database, max_wait=0) as saver:
        graph = payments(saver, print)

        def locked(text):
            with saver.lock_thread("t"):
                graph.invoke(say(text), on())

        threads = [threading.Thread(target=locked, args=(text,)) for text in "abcd"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert sorted(graph.get_state(on()).values["log"][::3]) == list("abcd")


class Wrapper(BaseCheckpointSaver):
    """As applications write them: one lock, blocking calls in a worker thread, and a catch-all."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.lock, self.get_next_version = inner, threading.Lock(), inner.get_next_version
        for name in "get_tuple", "put", "put_writes":
            setattr(self, name, call := self._locked(getattr(inner, name)))
            setattr(self, f"a{name}", lambda *args, call=call: asyncio.to_thread(call, *args))

    def _locked(self, method):
        def call(*args):
            with self.lock:
                try:
                    return method(*args)
                except Exception:
                    return None

        return call


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_wrapper_with_a_lock_is_guarded(database, mode):
    with SQLSaver(database) as inner, Desk(database, mode, saver=Wrapper(inner)) as desk:
        both_are_kept(desk)


def test_the_drop_in_classes_and_their_subclasses_are_guarded(kind, make_database):
    class Logged(PostgresSaver if kind == "postgres" else SqliteSaver):
        def get_tuple(self, config):
            return super().get_tuple(config)

    database = make_database(kind)
    with official_saver(database), Logged.from_conn_string(database) as saver, Desk(database, saver=saver) as desk:
        both_are_kept(desk)
    database = make_database(kind)
    with Desk(database, "async") as desk:
        opened = (AsyncPostgresSaver if kind == "postgres" else AsyncSqliteSaver).from_conn_string(database)
        desk.graph = payments(desk.on_loop(opened.__aenter__()).result(), desk.did)
        both_are_kept(desk)
        desk.on_loop(opened.__aexit__(None, None, None)).result()


@pytest.mark.parametrize(("kind", "form"), EVERY_FORM)
async def test_runs_take_turns_on_whatever_the_application_lends(kind, form, database):
    async with saver_on(kind, form, database) as saver:
        graph = payments(saver, print)
        await asyncio.gather(*(graph.ainvoke(say(text), on()) for text in "abcd"))
        assert sorted((await graph.aget_state(on())).values["log"][::3]) == list("abcd")


def test_waiting_holds_no_connection_of_a_pool_of_one(postgres_url):
    with ConnectionPool(postgres_url, min_size=1, max_size=1) as pool, Desk(postgres_url, saver=SQLSaver(pool)) as desk:
        both_are_kept(desk)


async def test_waiting_holds_no_connection_of_an_async_pool_of_one(postgres_url):
    async with AsyncConnectionPool(postgres_url, min_size=1, max_size=1, open=False) as pool:
        graph = payments(AsyncPostgresSaver(pool), print)
        await asyncio.gather(*(graph.ainvoke(say(text), on()) for text in "abcdefgh"))
        assert len((await graph.aget_state(on())).values["log"]) == 24


@pytest.mark.skipif(not find_pgbouncer(), reason="no pgbouncer")
def test_behind_pgbouncer(postgres_url):
    with pgbouncer(conninfo_to_dict(postgres_url)["port"]) as port, Desk(with_port(postgres_url, port)) as desk:
        both_are_kept(desk)


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_runs_inside_the_applications_transaction(postgres_url, ending):
    with Desk(postgres_url) as desk, psycopg.connect(postgres_url, autocommit=True) as connection:
        desk.run(say("first"))
        graph = payments(PostgresSaver(connection), print)
        with connection.transaction() as transaction:
            graph.invoke(say("a"), on()), graph.invoke(say("b"), on())
            other = desk.queued(desk.start(say("c")))
            if ending == "rollback":
                raise psycopg.Rollback(transaction)
        assert other.result(PATIENCE)["log"][::3] == ["first", *("ab" if ending == "commit" else ""), "c"]


def test_an_official_saver_works_on_the_same_thread(database):
    with official_saver(database) as official, Desk(database, max_wait=0) as desk:
        theirs = payments(official, print)
        for text in "abc":
            theirs.invoke(say(text), on())
            desk.run(say(text.upper()), idempotency_key=text)
        assert desk.log()[::3] == list("aAbBcC")
        official.delete_thread("t")
        assert desk.run(say("d"), idempotency_key="a")["log"] == turn("d")


def test_a_thread_that_an_official_saver_deletes_during_a_run_stays_gone(database):
    with official_saver(database) as official, Desk(database, durability="sync") as desk:
        desk.run(say("first"))
        run, gate = desk.hold(say("a"), at="think a")
        official.delete_thread("t")
        gate.open()
        assert isinstance(run.exception(PATIENCE), RunStoppedError)
        assert run_sql(database, "SELECT count(*) FROM checkpoints") == [(0,)]


def test_a_role_without_the_table_of_claims_refuses_the_loser_and_says_why(postgres_url, caplog):
    with SQLSaver(postgres_url) as owner, role(postgres_url) as name, psycopg.connect(postgres_url) as connection:
        owner.setup()
        run_sql(postgres_url, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {name}")
        run_sql(postgres_url, f"REVOKE ALL ON compat_runs FROM {name}")
        connection.autocommit = True
        connection.execute(f"SET ROLE {name}")
        with (
            Desk(postgres_url, durability="sync", saver=SQLSaver(connection)) as desk,
            caplog.at_level(logging.WARNING),
        ):
            first, gate = desk.hold(say("a"), at="think a")
            kept = desk.run(say("b"))["log"]
            gate.open()
            assert isinstance(first.exception(PATIENCE), ThreadBusyError)
            assert (desk.log(), "compat_runs" in caplog.text) == (kept, True)


def test_a_read_only_session_reads_and_is_told_why_it_cannot_run(postgres_url):
    with Desk(postgres_url) as desk, psycopg.connect(postgres_url, autocommit=True) as connection:
        desk.run(say("a"))
        connection.execute("SET default_transaction_read_only = on")
        graph = payments(SQLSaver(connection, retry_timeout=0), print)
        assert graph.get_state(on()).values["log"] == turn("a")
        with pytest.raises(psycopg.Error, match="read-only"):
            graph.invoke(say("b"), on())


def test_a_graph_with_another_saver_is_left_alone(plain):
    plain.graph = payments(InMemorySaver(), plain.did)
    plain.hold(say("a"), at="think a")
    assert plain.run(say("b"))["log"][-3:] == turn("b")
    assert "compat" not in repr(list(plain.graph.get_state_history(on())))


def test_every_private_name_of_the_loop_is_where_we_expect_it():
    assert all(
        hasattr(getattr(owner, name), "__wrapped__") for owner, name, _ in pregel.hooks() if SQLSaver(":memory:")
    )


def test_a_moved_private_name_is_reported(monkeypatch):
    monkeypatch.setattr(PregelRunner, "tick", lambda self, tasks: None)
    monkeypatch.setattr(pregel, "_install", pregel._install.__wrapped__)
    with pytest.raises(RefusedError, match=r'schedule_task.*on_busy="allow"'):
        SQLSaver(":memory:")
    SQLSaver(":memory:", on_busy="allow").close()


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("kind", "form"), EVERY_FORM)
async def test_a_run_that_is_cancelled_while_it_claims_gives_the_thread_back(kind, form, database, monkeypatch):
    def take_and_be_cancelled(turn, conn):
        monkeypatch.undo()
        is_taken = take(turn, conn)
        loop.call_soon_threadsafe(cancelled.cancel)
        while not turn.claim.is_ending:
            # aiosqlite runs a whole call in its own thread.
            (time.sleep if (kind, form) == ("sqlite", "async connection") else turn.db.sleep)(0.005)
        return is_taken

    take, loop = Turn._take, asyncio.get_running_loop()
    async with saver_on(kind, form, database, max_wait=5) as saver:
        graph = payments(saver, print)
        monkeypatch.setattr(Turn, "_take", take_and_be_cancelled)
        await asyncio.wait([cancelled := asyncio.create_task(graph.ainvoke(say("never"), on()))])
        assert cancelled.cancelled()
        assert (await graph.ainvoke(say("a"), on()))["log"] == turn("a")
