"""Savers of other packages, and of the application, as the source of a copy."""

import asyncio
import operator
import pickle
import sys
import threading
import uuid
from dataclasses import make_dataclass
from typing import Annotated, TypedDict

import aiomysql
import pymysql
import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.mysql.aio import AIOMySQLSaver
from langgraph.checkpoint.mysql.pymysql import PyMySQLSaver
from langgraph.checkpoint.postgres import PostgresSaver, ShallowPostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from fixtures.python.scenarios import SCENARIOS, chain, encrypting, plain, thread
from langgraph_compat import SQLSaver, acopy_threads, copy_threads
from langgraph_compat.errors import DatabaseError, InvalidInputError, RefusedError, SyncCallOnLoopError
from tests.support import official_saver, run_sql
from tests.support.agents import aconverse, converse, deep_agent, question, stock_agent, without_ids
from tests.support.goldens import CURRENT, goldens, restore, rows_of
from tests.support.graphs import delta_graph, talk
from tests.support.mariadb import find_server, mariadb_server

PLAIN = {name: scenario for name, scenario in SCENARIOS.items() if name not in ("types", "pickle", "encrypted")}


@pytest.fixture(scope="module")
def mariadb():
    if not find_server():
        pytest.skip("no MariaDB: install mariadb-server-core")
    with mariadb_server() as arguments:
        yield arguments


@pytest.fixture
def mysql(mariadb):
    with pymysql.connect(**mariadb, client_flag=pymysql.constants.CLIENT.MULTI_STATEMENTS) as connection:
        connection.cursor().execute(f"CREATE DATABASE {(name := 'd' + uuid.uuid4().hex)}")
        connection.select_db(name)
        (saver := PyMySQLSaver(connection)).setup()
        yield saver, mariadb | {"db": name}


class ContractOnly(BaseCheckpointSaver):
    """A saver of which nothing is known but its methods."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def get_tuple(self, config):
        return self.inner.get_tuple(config)

    def list(self, config, **options):
        return self.inner.list(config, **options)


class AsyncOnly(BaseCheckpointSaver):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.threads = inner, set()

    async def aget_tuple(self, config):
        self.threads.add(threading.get_ident())
        return self.inner.get_tuple(config)

    async def alist(self, config, **options):
        for one in self.inner.list(config, **options):
            yield one


def started(saver, scenarios=PLAIN):
    for name, scenario in scenarios.items():
        scenario.start(scenario.build(saver), thread(name))
    return saver


def history(saver, name):
    def seen(one):
        writes = sorted(one.pending_writes, key=lambda write: write[0])
        return one.config, one.parent_config, one.checkpoint, one.metadata, writes

    return sorted(map(seen, saver.list(thread(name))), key=lambda parts: parts[2]["id"])


def assert_moved(source, target, names=PLAIN):
    for name in names:
        assert history(target, name) == history(source, name), name
        scenario = SCENARIOS[name]
        here, there = (scenario.resume(scenario.build(saver), thread(name)) for saver in (target, source))
        assert plain(here) == plain(there), name


def positions_in(memory):
    return sorted((*at, task, idx, w[1], w[3]) for at, held in memory.writes.items() for (task, idx), w in held.items())


def positions(path):
    columns = "thread_id, checkpoint_ns, checkpoint_id, task_id, idx, channel, task_path"
    return sorted(run_sql(path, f"SELECT {columns} FROM writes"))


def test_threads_in_memory_go_on_as_they_would_have(database, layout):
    source = started(InMemorySaver())
    source.get_tuple(thread("only looked for"))
    report = copy_threads(source, database, layout=layout)
    assert (report.written, report.notes) == (len(PLAIN), [])
    assert copy_threads(source, database, layout=layout).unchanged == len(PLAIN)
    with SQLSaver(database, layout=layout) as target:
        assert_moved(source, target)


def test_task_paths_and_indices_are_the_sources(sqlite_path):
    copy_threads(source := started(InMemorySaver()), sqlite_path)
    assert positions(sqlite_path) == positions_in(source)


def test_task_paths_are_worked_out_for_a_saver_that_does_not_give_them(sqlite_path):
    source = started(InMemorySaver())
    [note] = copy_threads(ContractOnly(source), sqlite_path).notes
    assert "does not give task paths" in note
    assert positions(sqlite_path) == positions_in(source)
    with SQLSaver(sqlite_path) as target:
        assert_moved(source, target)


@pytest.mark.parametrize("release", ["langgraph-0.4.10", CURRENT])
def test_an_official_saver_gives_what_its_database_does(release, kind, make_database):
    other = "sqlite" if kind == "postgres" else "postgres"
    old, by_saver, by_address = restore(release, make_database(kind)), make_database(other), make_database(other)
    names = [name for name in goldens(release, kind) if name in PLAIN or name == "types"]
    with official_saver(old) as source:
        assert copy_threads(source, by_saver, thread_ids=names).notes == []
    copy_threads(old, by_address, thread_ids=names)
    table = "writes" if other == "sqlite" else "checkpoint_writes"
    assert rows_of(by_saver, [table]) == rows_of(by_address, [table])
    with SQLSaver(by_saver) as one, SQLSaver(by_address) as two:
        for name in set(names) - {"types"}:
            graphs = [SCENARIOS[name].build(saver) for saver in (one, two)]
            assert len({repr(plain(SCENARIOS[name].resume(graph, thread(name)))) for graph in graphs}) == 1, name


def test_a_mysql_server(mysql, database):
    source = started(mysql[0])
    assert copy_threads(source, database).written == len(PLAIN)
    with SQLSaver(database) as target:
        assert_moved(source, target)


def test_a_deep_agent_that_waits_for_approval_moves_from_mysql(mysql, database):
    source, config = mysql[0], thread("t")
    converse(deep_agent(source), 2)
    deep_agent(source, interrupt_on={"search": True}).invoke(question("t", 2), config)
    copy_threads(source, database, layout="compact")
    approval = Command(resume={"decisions": [{"type": "approve"}]})
    with SQLSaver(database, layout="compact") as target:
        here, there = (deep_agent(s, interrupt_on={"search": True}).invoke(approval, config) for s in (target, source))
    assert len(here["messages"]) == 12
    assert without_ids(here["messages"]) == without_ids(there["messages"])


class DeltaLog(TypedDict):
    log: Annotated[list, DeltaChannel(lambda log, batches: sum(batches, log))]


def parallel(saver, asks=""):
    builder = StateGraph(DeltaLog)
    for name in "abcdefghij":
        builder.add_node(name, lambda state, name=name: {"log": [interrupt("?") if name == asks else name]})
        builder.add_edge(START, name)
    return builder.compile(saver)


def test_a_delta_channel_keeps_the_order_that_its_source_replays(mysql, database):
    parallel(source := mysql[0]).invoke({"log": []}, thread("t"))
    shown = parallel(source).get_state(thread("t")).values["log"]
    assert shown != sorted(shown), "this saver lists writes by task id"
    [note] = copy_threads(source, database).notes
    assert "numbered task paths" in note
    with SQLSaver(database) as target:
        assert parallel(target).get_state(thread("t")).values["log"] == shown


def test_writes_after_the_move_take_their_place_among_those_before(sqlite_path):
    parallel(source := InMemorySaver(), asks="c").invoke({"log": []}, thread("t"))
    copy_threads(ContractOnly(source), sqlite_path)
    with SQLSaver(sqlite_path) as target:
        (graph := parallel(target, asks="c")).invoke(Command(resume="c"), thread("t"))
        assert graph.get_state(thread("t")).values["log"] == list("abcdefghij")


def test_a_delta_channel_that_the_source_keeps_elsewhere_is_refused(sqlite_path):
    class Compacting(InMemorySaver):
        def get_tuple(self, config):
            return (found := super().get_tuple(config)) and found._replace(pending_writes=[])

    parallel(source := Compacting()).invoke({"log": []}, thread("t"))
    with pytest.raises(RefusedError, match=r"channel 'log': a DeltaChannel"):
        copy_threads(source, sqlite_path)


@pytest.mark.parametrize("kept", [1, 4])
def test_a_delta_channel_whose_first_writes_the_source_deleted_goes_on_as_there(database, kept):
    talk(delta_graph(source := InMemorySaver(), 1000), 3)
    checkpoints = source.storage["t"][""]
    for checkpoint_id in sorted(checkpoints)[:-kept]:
        del checkpoints[checkpoint_id]
    assert any("deleted the writes of a DeltaChannel, 'log'" in note for note in copy_threads(source, database).notes)
    assert copy_threads(source, database).unchanged == 1
    with SQLSaver(database) as target:
        graphs = [delta_graph(saver, 1000) for saver in (source, target)]
        there, here = (graph.invoke({"log": ["more"]}, thread("t"))["log"] for graph in graphs)
        assert here == there and len(here) < 8
        assert not any(finding.is_damage for finding in target.verify())


@pytest.mark.filterwarnings("ignore:ShallowPostgresSaver is deprecated")
@pytest.mark.parametrize("by_address", [True, False])
def test_a_delta_channel_from_a_shallow_saver_goes_on_as_there(postgres_url, sqlite_path, by_address):
    with ShallowPostgresSaver.from_conn_string(postgres_url) as source, SQLSaver(sqlite_path) as target:
        source.setup()
        delta_graph(source, 1000).invoke({"log": ["first"]}, thread("t"), durability="sync")
        copy_threads(postgres_url if by_address else source, target)
        graphs = [delta_graph(saver, 1000) for saver in (source, target)]
        there, here = (graph.invoke({"log": ["more"]}, thread("t"))["log"] for graph in graphs)
        assert here == there and here[0] == "more"
        assert target.verify() == []


def test_transcripts_arrive_with_their_forks(database):
    from langgraph.channels.transcript import TranscriptChannel
    from langgraph.graph.message import add_messages

    class Chat(TypedDict):
        messages: Annotated[list, TranscriptChannel(add_messages)]

    def build(saver):
        return chain(Chat, reply=lambda state: {"messages": [("ai", f"{len(state['messages'])}")]}).compile(saver)

    def texts(saver):
        return [[m.content for m in s.values.get("messages", ())] for s in build(saver).get_state_history(thread("t"))]

    graph = build(source := InMemorySaver())
    graph.invoke({"messages": ["one"]}, thread("t"))
    earlier = graph.get_state(thread("t")).config
    graph.invoke({"messages": ["two"]}, thread("t"))
    graph.invoke({"messages": ["other"]}, earlier)
    assert len(source.transcripts) == 2
    copy_threads(source, database)
    with SQLSaver(database) as target:
        for saver in source, target:
            build(saver).invoke({"messages": ["three"]}, thread("t"))
        assert texts(target) == texts(source)
        assert texts(target)[0] == ["one", "1", "other", "3", "three", "5"]


class Log(TypedDict):
    log: Annotated[list, operator.add]


def test_a_class_that_cannot_be_imported_here_is_not_lost(sqlite_path, monkeypatch):
    order = make_dataclass("Order", ["total"])
    order.__module__ = __name__

    class Subclass(InMemorySaver):
        pass

    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[__name__], "Order", order, raising=False)
        for source in (stock := InMemorySaver()), (subclass := Subclass()):
            chain(Log, buy=lambda state: {"log": [order(3)]}).compile(source).invoke({"log": []}, thread("t"))
    with pytest.raises(RefusedError, match=r"Could not rebuild .*Order"):
        copy_threads(subclass, sqlite_path)
    copy_threads(stock, sqlite_path)
    monkeypatch.setattr(sys.modules[__name__], "Order", order, raising=False)
    with SQLSaver(sqlite_path) as target:
        assert target.get(thread("t"))["channel_values"]["log"] == [order(3)]


def test_an_encrypted_source_stays_encrypted_at_an_address(database):
    source = started(InMemorySaver(serde=encrypting()), {"chat": SCENARIOS["chat"]})
    copy_threads(source, database)
    assert "Oslo" not in repr(rows_of(database))
    assert copy_threads(source, database).unchanged == 1
    with official_saver(database, encrypting()) as target:
        assert_moved(source, target, ["chat"])


def test_a_target_saver_encrypts_what_it_is_given(database):
    source = started(InMemorySaver(), {"chat": SCENARIOS["chat"]})
    with SQLSaver(database, serde=encrypting()) as target:
        copy_threads(source, target)
        assert "Oslo" not in repr(rows_of(database))
        assert_moved(source, target, ["chat"])


def test_a_custom_serializer_keeps_its_values(database):
    class Pickling:
        def dumps_typed(self, value):
            return "ours", pickle.dumps(value)

        def loads_typed(self, data):
            return pickle.loads(data[1])

    source = InMemorySaver(serde=Pickling())
    chain(Log, add=lambda state: {"log": [(1, 2)]}).compile(source).invoke({"log": []}, thread("t"))
    copy_threads(source, database)
    with SQLSaver(database, serde=Pickling()) as target:
        assert target.get(thread("t"))["channel_values"]["log"] == [(1, 2)]


def test_a_listing_that_stops_early_or_omits_writes_is_completed(sqlite_path):
    class Paged(ContractOnly):
        def list(self, config, **options):
            return (one._replace(pending_writes=None) for one in self.inner.list(config, limit=2))

    source = started(InMemorySaver())
    copy_threads(Paged(source), sqlite_path, thread_ids=["delta", "interrupts"])
    with SQLSaver(sqlite_path) as target:
        assert_moved(source, target, ["delta", "interrupts"])


def test_a_source_that_cannot_give_a_thread_is_named(sqlite_path):
    class Behind(ContractOnly):
        def list(self, config, **options):
            return list(self.inner.list(config))[1:]

    class Unlisted(ContractOnly):
        list = BaseCheckpointSaver.list

    class Down(ContractOnly):
        def list(self, config, **options):
            raise ConnectionError("redis://app:hunter2@cache")

    class Prefixing(ContractOnly):
        def get_tuple(self, config):
            return self.inner.get_tuple(thread("acme:" + config["configurable"]["thread_id"]))

    source = started(InMemorySaver(), {"chat": SCENARIOS["chat"]})
    for given, ids, error, words in (
        (Behind(source), ["chat"], RefusedError, "not the newest that it lists"),
        (Prefixing(source), None, RefusedError, "under the thread id that `list` gives"),
        (Unlisted(source), None, InvalidInputError, "Give `thread_ids`"),
        (Unlisted(source), ["chat"], RefusedError, "lacks `list`"),
        (Down(source), None, DatabaseError, "failed with ConnectionError"),
        (source, ["chat", "absent"], InvalidInputError, "has no thread 'absent'"),
    ):
        with pytest.raises(error, match=words) as raised:
            copy_threads(given, sqlite_path, thread_ids=ids)
        assert "hunter2" not in str(raised.value)
    with SQLSaver(sqlite_path) as target:
        assert target.list_threads() == []


async def assert_moves_from_this_loop(source, target, before):
    with pytest.raises(SyncCallOnLoopError, match="acopy_threads"):
        copy_threads(source, target)
    report = await acopy_threads(source, target)
    assert (report.written, report.notes) == (1, [])
    assert (await asyncio.to_thread(copy_threads, source, target)).unchanged == 1
    async with SQLSaver(target) as saver:
        after = await aconverse(stock_agent(saver), 1, start=2)
    assert (after[:8], len(after)) == (before, 12)


async def test_an_official_async_saver(kind, make_database):
    cls = AsyncPostgresSaver if kind == "postgres" else AsyncSqliteSaver
    async with cls.from_conn_string(make_database(kind)) as source:
        await source.setup()
        await assert_moves_from_this_loop(source, make_database("sqlite"), await aconverse(stock_agent(source), 2))


async def test_an_async_mysql_saver(mysql, postgres_url):
    # aiomysql 0.3.2 cannot write bytes beside PyMySQL 1.2.
    before = converse(stock_agent(mysql[0]), 2)
    async with aiomysql.connect(**mysql[1]) as connection:
        await assert_moves_from_this_loop(AIOMySQLSaver(connection), postgres_url, before)


async def test_an_async_only_saver_and_an_async_engine_stay_on_the_callers_loop(postgres_url):
    source = AsyncOnly(started(InMemorySaver(), {"chat": SCENARIOS["chat"]}))
    with pytest.raises(SyncCallOnLoopError, match="acopy_threads"):
        copy_threads(source, postgres_url)
    engine = create_async_engine(make_url(postgres_url).set(drivername="postgresql+asyncpg", query={}), pool_size=1)
    for _ in range(2):
        async with engine.connect() as connection:
            await connection.execute(text("SELECT 1"))
        assert (await acopy_threads(source, engine)).stored == 1
    await engine.dispose()
    assert source.threads == {threading.get_ident()}


def test_an_async_only_saver_needs_no_loop_of_the_callers(sqlite_path):
    assert copy_threads(AsyncOnly(started(InMemorySaver())), sqlite_path).written == len(PLAIN)


async def test_a_cancelled_copy_leaves_whole_threads(sqlite_path):
    source, loop, is_cancelled = started(InMemorySaver()), asyncio.get_running_loop(), threading.Event()
    steps = iter(range(1000))

    def progress(_):
        if next(steps) == len(history(source, "chat")) + 1:  # inside the second thread
            loop.call_soon_threadsafe(lambda: (task.cancel(), loop.call_later(0.05, is_cancelled.set)))
            is_cancelled.wait()

    with pytest.raises(asyncio.CancelledError):
        await (task := asyncio.create_task(acopy_threads(source, sqlite_path, progress=progress)))
    assert run_sql(sqlite_path, "SELECT DISTINCT thread_id FROM checkpoints") == [("chat",)]
    assert (await acopy_threads(source, sqlite_path)).unchanged == 1


def test_values_are_those_of_get_tuple_where_list_decodes_otherwise(database):
    """As in the sync Redis saver, whose `list` leaves messages as JSON."""

    class Garbling(ContractOnly):
        def list(self, config, **options):
            for one in self.inner.list(config, **options):
                yield one._replace(checkpoint=one.checkpoint | {"channel_values": {}}, pending_writes=[])

    copy_threads(Garbling(source := started(InMemorySaver())), database)
    with SQLSaver(database) as target:
        assert_moved(source, target)


def test_a_subclass_is_read_one_thread_at_a_time_unless_it_lists_otherwise(postgres_url, make_database, monkeypatch):
    class Logging(PostgresSaver):
        def put(self, *arguments):
            return super().put(*arguments)

    class Hiding(Logging):
        def _search_where(self, config, *others):
            return super()._search_where(config or thread("a"), *others)

    asked, listing = [], PostgresSaver.list
    monkeypatch.setattr(PostgresSaver, "list", lambda *args, **given: asked.append(args[1]) or listing(*args, **given))
    with official_saver(postgres_url) as official:
        for name in "abc":
            chain(Log, n=lambda _: {}).compile(Logging(official.conn)).invoke({}, thread(name))
        assert copy_threads(Logging(official.conn), make_database("sqlite")).written == 3
        assert [config and config["configurable"]["thread_id"] for config in asked] == ["a", "b", "c"]
        assert copy_threads(Hiding(official.conn), make_database("sqlite")).written == 1


@pytest.mark.parametrize("size", [1, 3, 4])
def test_a_listing_of_all_threads_that_is_cut_is_completed_or_refused(sqlite_path, size):
    def newest(tuples):
        return sorted(tuples, key=lambda one: one.checkpoint["id"], reverse=True)[:size]

    class Paged(ContractOnly):
        def list(self, config, **options):
            return self.inner.list(config) if config else newest(self.inner.list(None, **options))

    class Cut(ContractOnly):
        def list(self, config, **options):
            return self.inner.list(config) if config else newest(self.inner.list(None))

    source = InMemorySaver()
    for name in "abc":
        StateGraph(Log).add_node("n", lambda _: {}).add_edge(START, "n").compile(source).invoke({}, thread(name))
    assert copy_threads(Paged(source), sqlite_path).written == 3
    if size != 3:  # a cut between two threads, in a source that ignores `before`, leaves no trace
        with pytest.raises(InvalidInputError, match="lists only some"):
            copy_threads(Cut(source), sqlite_path)
