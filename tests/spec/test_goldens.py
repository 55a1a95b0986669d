"""The docs are enough: a Node reader written from them reads each golden database as the real savers do."""

import json
import re
import warnings
from contextlib import contextmanager

import pytest
from langgraph.checkpoint.postgres import ShallowPostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.python.tables import load_cell
from fixtures.released.threads import THREADS
from langgraph_compat import Sessions, SQLSaver, copy_threads
from tests.spec.readings import assert_equal, assert_same, assert_same_session, built, read_with
from tests.support import ROOT, is_postgres, official_saver
from tests.support.goldens import load

FIXTURES = ROOT / "fixtures"
ENCRYPTED = {"encrypted", "encrypted-chat", "naming", "trying"} | {name for name in THREADS if THREADS[name].encrypted}


def discover():
    """Each golden database and its files. Those beside a `schema.json` are the threads of one database."""
    databases = {}
    for path in sorted(FIXTURES.rglob("*.json")):
        golden = json.loads(path.read_text(encoding="utf-8"))
        if isinstance(golden, dict) and ("rows" in golden or "checkpoints" in golden):
            name = (path.parent if path.with_name("schema.json").exists() else path).relative_to(FIXTURES).as_posix()
            database = databases.setdefault(name, {"files": [], "schema": {}, "rows": {}})
            database["files"].append(path)
            database["schema"] |= golden.get("schema", {})
            for table, rows in golden.get("rows", golden).items():
                database["rows"].setdefault(table, []).extend(rows)
    return {name: database for name, database in databases.items() if database["rows"].get("checkpoints")}


DATABASES = discover()


def test_no_golden_database_is_left_out():
    """A golden kept in a new way has to be taught to `discover`."""
    found = {path for database in DATABASES.values() for path in database["files"]}
    signs = re.compile(rb'^SQLite format 3|^PGDMP|INSERT INTO|"(parent_checkpoint_id|parent_ts|jsonb)"\s*:')
    files = [path for path in FIXTURES.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    # Archives and Agent Server's answers are no databases, and have readers of their own.
    files = [path for path in files if "agent_server" not in path.relative_to(FIXTURES).parts]
    data = [path for path in files if not {".py", ".md", ".jsonl"} & set(path.suffixes)]
    with_rows = {path for path in data if signs.search(path.read_bytes())}
    assert with_rows and with_rows <= found


def test_the_reader_imports_only_general_libraries():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests" / "spec" / "reader").iterdir())
    imported = re.findall(r'(?:from |import ?\(?|require\()"(?!node:|\./)(.*?)"', source)
    assert sorted(imported) == ["@bokuweb/zstd-wasm", "@msgpack/msgpack"]


def restore(golden, make_database):
    target = make_database("postgres" if "checkpoint_blobs" in golden["rows"] else "sqlite")
    if not golden["schema"]:
        with SQLSaver(target) as saver:
            saver.setup()
    return load(target, golden)


@contextmanager
def saver_for(target, rows):
    """The official saver, unless the thread has something of this library's own."""
    if any(
        str(row.get("type")).startswith("compa") or "transcript_id" in row or "compat_stowed_1" in json.dumps(row)
        for row in rows
    ):
        with SQLSaver(target) as saver:
            yield saver
    elif any("checkpoint" in row and "checkpoint_id" not in row for row in rows):
        with warnings.catch_warnings(action="ignore"), ShallowPostgresSaver.from_conn_string(target) as saver:
            yield saver
    else:
        with official_saver(target, JsonPlusSerializer(pickle_fallback=True, allowed_json_modules=True)) as saver:
            yield saver


def check_thread_ts(read, rows, target, copy):
    """No saver of today opens these tables. `copy` does, and gives checkpoints new ids and versions."""

    def values(history):
        return [state["values"] for state in history]

    copy_threads(target, copy, accept_loss=True, allow_pickle=True)
    for thread_id, thread in read.items():
        history = thread["namespaces"][""]
        if "pickled" in history[0]:  # It names classes that are gone, so it stays opaque here too.
            stored = [load_cell(row["checkpoint"]) for row in reversed(rows) if row["thread_id"] == thread_id]
            assert [built(state["pickled"]["$pickle"]) for state in history] == stored
        else:
            with official_saver(copy) as saver:
                assert_equal(values(built(history)), values(read_with(saver, thread_id)[""]), thread_id)


def list_writes_by_task_id(thread):
    """As the JS SQLite saver does, which knows no task paths. A delta channel's writes are left as they were read."""
    for history in thread["namespaces"].values():
        for state in history:
            state["writes"].sort(key=lambda write: write[0])


@pytest.mark.filterwarnings("ignore:Importing Send from langgraph.constants")
@pytest.mark.parametrize("name", DATABASES)
def test_the_reader_agrees_with_the_savers(name, node, make_database):
    tables = DATABASES[name]["rows"]
    read, target = node.read(tables), restore(DATABASES[name], make_database)
    threads = {}
    for row in (row for rows in tables.values() for row in rows if "thread_id" in row):
        threads.setdefault(row["thread_id"], []).append(row)
    assert read.keys() == threads.keys()
    assert [thread["failure"] for thread in read.values() if "failure" in thread] == []
    assert {thread_id for thread_id in read if read[thread_id].get("encrypted")} == threads.keys() & ENCRYPTED
    if "thread_ts" in tables["checkpoints"][0]:
        return check_thread_ts(read, tables["checkpoints"], target, make_database("sqlite"))
    for thread_id in sorted(threads.keys() - ENCRYPTED):
        ours, rows = read[thread_id], threads[thread_id]
        if name.startswith("js/") or "compat_js" in json.dumps(rows):
            theirs = node.read_with_js_saver(target, thread_id)
            if not is_postgres(target):
                list_writes_by_task_id(ours)
        else:
            with saver_for(target, rows) as saver:
                theirs = read_with(saver, thread_id)
        assert_same(ours, theirs, thread_id)
        assert bool(ours["session"]) == bool(re.search("compat_session|__session_", json.dumps(rows))), thread_id
        if ours["session"]:
            with SQLSaver(target) as saver:
                assert_same_session(ours["session"], Sessions(saver), thread_id)
