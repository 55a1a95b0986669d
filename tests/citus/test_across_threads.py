"""Operations on many threads give the answers that they give on plain Postgres."""

import io
import random
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import product

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command
from sqlalchemy import make_url

from fixtures.python.scenarios import encrypting, thread
from langgraph_compat import Retention, SQLSaver, copy_threads, import_archive
from langgraph_compat.errors import RefusedError
from langgraph_compat.transfer import batching, copy
from tests.support import ROOT, cli, run_sql
from tests.support.agents import converse, deep_agent, question, stock_agent, without_ids
from tests.support.archives import exported
from tests.support.crowds import INDEX_FLAGS
from tests.support.processes import wait_until
from tests.support.savers import LAYOUTS, config, put, values_at
from tests.support.viewer import client_for, visit
from tests.support.workload import EVERY_LAYOUT, WithDelta, WithTranscript, assert_no_damage, build

ASKING = {"interrupt_on": {"search": True}}
APPROVAL = Command(resume={"decisions": [{"type": "approve"}]})
SAMPLES = ROOT / "langgraph_compat" / "ui" / "samples.jsonl.gz"
SHARD_BYTES = """
SELECT sum(result::bigint)
FROM pg_dist_partition, run_command_on_shards(logicalrelid, 'SELECT pg_total_relation_size(''%s'')')
WHERE partmethod = 'h' AND logicalrelid NOT IN ('compat_thread_locks'::regclass, 'compat_runs'::regclass)"""


@pytest.fixture(params=EVERY_LAYOUT)
def layout(request):
    return request.param


@pytest.fixture
def entrance(cluster, database, layout):
    """The compact layout goes through a worker."""
    return cluster.through(cluster.workers[0], database) if layout == "compact" else database


@pytest.fixture
def twins(cluster, entrance, layout):
    """The same threads in plain tables and in distributed ones."""
    with cluster.database_without_citus() as plain:
        import_archive(plain, SAMPLES, layout=None if layout == "js" else layout)
        with SQLSaver(plain, layout=layout) as saver:
            graph = build(saver, WithDelta if layout == "js" else WithTranscript)
            for turn, number in product(range(2), range(6)):
                metadata = {"user_id": f"u{number % 3}", "run_id": f"run-{turn}"}
                graph.invoke({"turn": 1}, {**thread(f"t{number}"), "metadata": metadata})
        copy_threads(plain, entrance)
        yield plain, entrance


def without_header(archive):
    return archive.splitlines()[1:]


def test_reading(twins, database, make_database):
    def pages(saver, **filters):
        found = page = saver.list_threads(limit=4, **filters)
        while len(page) == 4:
            found = found + (page := saver.list_threads(limit=4, after=page[-1].cursor, **filters))
        assert found
        return found

    def listings(url):
        narrowed = [{}, {"metadata": {"user_id": "u1"}}, {"status": "interrupted"}, {"search": "norway"}]
        with SQLSaver(url) as saver:
            return [pages(saver, order=order, **filters) for order, filters in product(["id", "recent"], narrowed)]

    def answers(url):
        with SQLSaver(url) as saver:
            yield list(saver.list(None, filter={"source": "input"}))
            yield list(saver.list(None, limit=30))
            yield saver.verify()
            yield (stats := saver.stats()).threads, stats.checkpoints, stats.plaintext_threads
        yield without_header(exported(url))
        import_archive(restored := make_database("sqlite"), io.BytesIO(exported(url, shared=True)))
        yield without_header(exported(restored))
        client = client_for(url)
        for path in "/", "/?status=failed", "/thread?id=analysis-returns":
            yield [url for _, url in visit(client, path).links]

    for expected, found in zip(*map(answers, twins), strict=True):
        assert found == expected
    assert listings(twins[1]) == (expected := listings(twins[0]))
    assert len(cli.run("migrate", database, "--json", *INDEX_FLAGS).json["indexes"]) == 9
    assert listings(twins[1]) == expected
    with SQLSaver(twins[1]) as saver:
        assert [(saver.stats().disk_bytes,)] == run_sql(database, SHARD_BYTES)


def test_changing(twins, layout):
    def outcomes(url):
        with SQLSaver(url, layout=layout) as saver:
            for number in range(4):
                saver.copy_thread(f"t{number}", f"copy-{number}", metadata={"user_id": f"u{number % 3}"})
            saver.update_thread("t0", title="Refund", pinned=True)
            yield without_header(exported(url))
            saver.delete_for_runs(["run-1"])
            yield without_header(exported(url))
            removed = saver.apply_retention(keep_last=2)
            assert removed.checkpoints
            yield replace(removed, bytes=0)
            assert saver.erase_threads(metadata={"user_id": "u1"}) == ["copy-1", "t1", "t4"]
            expire = partial(saver.apply_retention, idle_for=timedelta(), spare_interrupted=False, spare_pinned=False)
            assert expire(metadata={"user_id": "u2"}).threads == 3
            assert_no_damage(saver)
            yield without_header(archive := exported(url))
            expire()
            assert saver.stats().bytes == 0
            import_archive(url, io.BytesIO(archive))
            yield without_header(exported(url))

    for expected, found in zip(*map(outcomes, twins), strict=True):
        assert found == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_space_is_given_back(entrance, layout):
    with SQLSaver(entrance, layout=layout) as saver:
        for name in "abcd":
            put(saver, {"data": random.Random(0).randbytes(500_000)}, config(name))
        saver.prune([*"abcd"], strategy="delete")
        assert saver.reclaim_space() > 1_500_000


def test_a_role_that_owns_only_the_coordinators_database_runs_agents_but_cannot_reclaim(database):
    """The workers would skip their shards with a mere warning, and keep erased text."""
    address = make_url(database)
    role = f"role_{address.database}"
    run_sql(database, f"CREATE ROLE {role} LOGIN PASSWORD 'test'")
    try:
        run_sql(database, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
        run_sql(database, f"SET citus.enable_ddl_propagation = off; ALTER DATABASE {address.database} OWNER TO {role}")
        with SQLSaver(address.set(username=role, password="test").render_as_string(False), layout="compact") as saver:
            with saver.lock_thread("t"):
                converse(stock_agent(saver), 1)
            saver.copy_thread("t", "copy")
            assert saver.apply_retention(keep_last=1).checkpoints and saver.stats().threads == 2
            with pytest.raises(RefusedError, match="does not own"):
                saver.reclaim_space()
    finally:
        run_sql(database, f"ALTER DATABASE {address.database} OWNER TO {address.username}")
        run_sql(database, f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize("agent_for", [stock_agent, deep_agent])
def test_agents_are_found_copied_resumed_pruned_and_erased(entrance, layout, agent_for):
    """They are encrypted, except in the JS layout, which cannot be."""

    def reviewed(saver):
        asking = HumanInTheLoopMiddleware({"search": True})
        return stock_agent(saver, middleware=[asking]) if agent_for is stock_agent else deep_agent(saver, **ASKING)

    def ids(**filters):
        return [info.thread_id for info in saver.list_threads(order="recent", **filters)]

    with SQLSaver(entrance, layout=layout, serde=None if layout == "js" else encrypting()) as saver:
        agent = reviewed(saver)
        for name, user in zip("abcd", "1212", strict=True):
            agent.invoke(question(name, 0), thread(name) | {"metadata": {"user_id": user}})
        saver.copy_thread("a", "copy")
        said = {name: agent.invoke(APPROVAL, thread(name))["messages"] for name in ("copy", "b")}
        assert [message.type for message in said["copy"]] == ["human", "ai", "tool", "ai"]
        assert ids(status="interrupted") == ["d", "c", "a"]
        assert ids(metadata={"user_id": "2"}) == ["b", "d"]
        assert ids(search=said["copy"][-1].text[:40]) == ["copy"]
        assert saver.stats().plaintext_threads == (5 if layout == "js" else 0)
        assert saver.erase_threads(metadata={"user_id": "2"}) == ["b", "d"]
        assert saver.apply_retention(keep_last=1).checkpoints
        assert [message["text"] for message in saver.get_messages("copy")] == [one.text for one in said["copy"]]
        assert saver.get_messages("d") == []
        assert without_ids(agent.invoke(APPROVAL, thread("a"))["messages"]) == without_ids(said["copy"])
        assert_no_damage(saver)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_encrypted_deep_agent_is_pruned_by_itself_and_changes_its_key(entrance, layout):
    retention = Retention(keep_last=1, every=timedelta(milliseconds=100))
    with SQLSaver(entrance, layout=layout, serde=encrypting(), retention=retention) as saver:
        agent = deep_agent(saver)
        messages = {name: converse(agent, 2, name) for name in "abc"}
        for number in range(3):
            put(saver, {"n": number}, config("script"))
        wait_until(lambda: len(list(saver.list(config("script")))) == 1)
    new_key = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 32)
    with SQLSaver(entrance, serde=encrypting()) as old, SQLSaver(entrance, serde=new_key) as new:
        copy_threads(old, new)
        assert {name: deep_agent(new).get_state(thread(name)).values["messages"] for name in "abc"} == messages
        assert values_at(new, config("script")) == {"n": 2}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_threads_are_copied_in_and_out_in_batches(entrance, layout, sqlite_path, make_database, monkeypatch):
    """A batch that fails is copied thread by thread without a word, so the result alone shows nothing."""
    write, batches = copy.write_threads, []
    monkeypatch.setattr(batching, "ENCODING_TIME", 60)
    monkeypatch.setattr(
        copy, "write_threads", lambda *given, **options: batches.append(write(*given, **options)) or batches[-1]
    )
    with SQLSaver(sqlite_path) as saver:
        messages = {name: converse(stock_agent(saver), 1, name) for name in "abcdefgh"}
    copy_threads(sqlite_path, entrance, layout=layout)
    copy_threads(entrance, back := make_database("sqlite"), layout="python")
    assert [sorted(thread.id for thread in batch) for batch in batches] == [[*messages]] * 2
    with SQLSaver(back) as saver:
        assert {name: values_at(saver, config(name))["messages"] for name in messages} == messages


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_snapshot_keeps_a_thread_that_is_deleted_meanwhile(database, entrance, layout):
    def read(conn):
        counts = conn.execute("SELECT count(*) FROM checkpoints")
        for name in "abcdefgh":
            other.delete_thread(name)
        return counts, [len(conn.backend.get(name, "", None).checkpoint.channel_values) for name in "abcdefgh"]

    with SQLSaver(entrance) as saver, SQLSaver(database) as other:
        for name in "abcdefgh":
            put(saver, {"log": [name]}, config(name))
        assert saver._compat.db.snapshot(read) == ([(8,)], [1] * 8)


def test_a_snapshot_during_which_a_shard_moves_is_taken_again(cluster, database):
    def read(conn):
        seen.append(conn.execute("SELECT count(*) FROM checkpoints"))  # each worker now has its snapshot
        if len(seen) == 1:
            cluster.move(database, "t", "block_writes")
        return conn.backend.get("t", "", None)

    seen = []
    with SQLSaver(database) as saver:
        put(saver, {"n": 1})
        assert saver._compat.db.snapshot(read) is not None
        assert len(seen) == 2
