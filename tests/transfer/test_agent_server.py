"""Threads that the real `langgraph dev` servers wrote, and the real Python server on our saver."""

import itertools
import json
import pickle
import shutil
import uuid
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver, PersistentDict
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command

from fixtures.agent_server.graph import builder
from langgraph_compat import SQLSaver, copy_threads, export_file, import_file
from langgraph_compat.errors import DamagedDataError, InvalidInputError, RefusedError
from tests.support import ROOT, official_saver, run_sql
from tests.support.agent_server import CHAT, FIXTURES, PAUSED, PYTHON_SERVER, serving, wait_for
from tests.support.cli import run
from tests.support.formats import imported
from tests.support.graphs import states, talk, transcript_graph
from tests.support.savers import config
from tests.support.venvs import make_venv

EACH_SERVER = pytest.mark.parametrize("language", ["python", "js"])
SAID = ["hello", "You said hello.", "é 😀", "You said é 😀."]


def answer(language, name):
    return json.loads((FIXTURES / language / f"{name}.json").read_text(encoding="utf-8"))


def texts(values):
    return [message["content"] if isinstance(message, dict) else message.content for message in values["messages"]]


async def assert_goes_on(saver, language):
    graph = builder.compile(saver)
    history = [texts(state.values) for state in graph.get_state_history(config(CHAT))]
    assert history == [texts(state["values"]) for state in answer(language, "history")]
    assert texts(await graph.ainvoke({"messages": ["bye"]}, config(CHAT))) == [*SAID, "bye", "You said bye."]
    assert [asked.value for asked in graph.get_state(config(PAUSED)).interrupts] == ["How much?"]
    done = await graph.ainvoke(Command(resume=30), config(PAUSED))
    assert (done["paid"], texts(done)) == (30, ["refund", "You said refund."])


def assert_has_metadata(saver):
    chat = saver.get_thread(CHAT)
    assert (chat.title, chat.metadata["archived"], chat.metadata["graph_id"]) == ("Greetings", True, "agent")
    assert saver.count_threads(metadata={"user_id": "42"}) == 2
    assert list(saver.verify()) == []


@EACH_SERVER
@pytest.mark.parametrize("layout", [None, "compact", "js"])
async def test_a_development_servers_threads_go_on(database, language, layout):
    copy = ("copy", FIXTURES / language / ".langgraph_api", database, "--json", *(["--layout", layout] * bool(layout)))
    assert (run(*copy).json["written"], run(*copy).json["unchanged"]) == (2, 2)
    with SQLSaver(database, layout=layout or language) as saver:
        await assert_goes_on(saver, language)
        assert_has_metadata(saver)


@EACH_SERVER
async def test_a_target_with_a_key_encrypts_them(sqlite_path, language):
    with SQLSaver(sqlite_path, serde=EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)) as saver:
        copy_threads(FIXTURES / language, saver, layout="python")
        await assert_goes_on(saver, language)
        assert_has_metadata(saver)
    assert b"You said" not in Path(sqlite_path).read_bytes()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "python" / ".langgraph_api", tmp_path / ".langgraph_api")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def change_blobs(folder, change):
    file = folder / ".langgraph_checkpoint.3.pckl"
    blobs = pickle.loads(file.read_bytes())
    key = next(key for key in blobs if (key[0], key[2]) == (CHAT, "messages"))
    change(blobs, key)
    file.write_bytes(pickle.dumps(blobs, 2))


def test_no_code_that_the_files_name_is_run(folder, sqlite_path):
    touch = Touch(folder / "ran")
    threads = [{"thread_id": PAUSED, "metadata": {"user_id": "7", "odd": touch}, "values": touch}]
    (folder / ".langgraph_ops.pckl").write_bytes(pickle.dumps({"threads": threads}, 2))
    change_blobs(folder, lambda blobs, key: blobs.update({key: ("pickle", pickle.dumps(touch))}))
    with pytest.raises(RefusedError, match=r"(?s)pickled object.*metadata\.odd") as raised:
        copy_threads(folder, sqlite_path)
    assert list(raised.value.report.failed) == [CHAT, PAUSED]
    assert copy_threads(folder, sqlite_path, allow_pickle=True, accept_loss=True).written == 2
    with SQLSaver(sqlite_path) as saver:
        assert saver.get_thread(PAUSED).metadata["user_id"] == "7"
    assert not touch.path.exists()


def test_pickled_metadata_is_read_without_its_objects(folder, sqlite_path):
    """Releases of 2025 put the request's user into each checkpoint's metadata."""
    storage = pickle.loads((file := folder / ".langgraph_checkpoint.1.pckl").read_bytes())
    rows, touch = storage[CHAT][""], Touch(folder / "ran")
    metadata = {"source": "loop", "step": 4, "run_id": uuid.UUID(CHAT), "langgraph_auth_user": touch}
    checkpoint, _, parent_id = rows[max(rows)]
    rows[max(rows)] = checkpoint, ("pickle", pickle.dumps(metadata)), parent_id
    file.write_bytes(pickle.dumps(storage, 2))
    assert "'langgraph_auth_user' is left out" in copy_threads(folder, sqlite_path).notes[0]
    with SQLSaver(sqlite_path) as saver:
        assert saver.get_tuple(config(CHAT)).metadata == {"source": "loop", "step": 4, "run_id": CHAT}
    assert not touch.path.exists()


def test_a_value_that_the_files_lack_is_reported(folder, sqlite_path):
    change_blobs(folder, dict.pop)
    with pytest.raises(RefusedError, match="'messages': a value that the server's files lack") as raised:
        copy_threads(folder, sqlite_path)
    assert raised.value.report.written == 1


@pytest.mark.parametrize(
    ("language", "name", "lacking"),
    [
        ("python", ".langgraph_checkpoint.1.pckl", "checkpoints"),
        ("python", ".langgraph_checkpoint.2.pckl", "a question"),
        ("python", ".langgraph_checkpoint.2.pckl", "writes"),
        ("python", ".langgraph_ops.pckl", "a record of the thread"),
        ("js", ".langgraphjs_api.checkpointer.json", "checkpoints"),
        ("js", ".langgraphjs_ops.json", "a record of the thread"),
    ],
)
def test_what_one_file_lacks_shows_in_the_others(tmp_path, sqlite_path, language, name, lacking):
    folder = shutil.copytree(FIXTURES / language / ".langgraph_api", tmp_path / "api")
    (folder / name).write_bytes(b"")
    with pytest.raises(RefusedError, match=f"{lacking} that the server's files lack") as raised:
        copy_threads(folder, sqlite_path)
    assert list(raised.value.report.failed) == [CHAT, PAUSED]
    assert {loss.thread_id for loss in copy_threads(folder, sqlite_path, accept_loss=True).losses} == {CHAT, PAUSED}


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_transcripts_arrive_with_their_forks(folder, database, durability):
    """The server's saver is LangGraph's, with a numbered file for each of its dicts."""
    for file in folder.glob(".langgraph_checkpoint.*"):
        file.unlink()
    (folder / ".langgraph_ops.pckl").write_bytes(pickle.dumps({"threads": [{"thread_id": "t"}]}))
    names = (str(folder / f".langgraph_checkpoint.{number}.pckl") for number in itertools.count(1))
    source = InMemorySaver(factory=lambda *default: PersistentDict(*default, filename=next(names)))
    with source:
        graph = transcript_graph(source)
        earlier = graph.get_state(talk(graph, 1, durability=durability)).config
        talk(graph, 1, durability=durability)
        graph.invoke({"messages": [("user", "instead")]}, earlier, durability=durability)
        expected = states(graph, config())
    assert [copy_threads(folder, database).unchanged for _ in range(2)] == [0, 1]
    with SQLSaver(database) as saver:
        assert states(transcript_graph(saver), config()) == expected
    (folder / ".langgraph_checkpoint.5.pckl").unlink()
    with pytest.raises(RefusedError, match="entries of a transcript that the server's files lack"):
        copy_threads(folder, ":memory:")


@pytest.mark.parametrize(
    "content", [b"version https://git-lfs", pickle.dumps({"t": 1}), pickle.dumps({"t": {"": [1]}})]
)
def test_a_file_that_is_not_the_servers_is_named(folder, sqlite_path, content):
    (folder / ".langgraph_checkpoint.1.pckl").write_bytes(content)
    with pytest.raises(DamagedDataError, match="not as `langgraph dev` writes it"):
        copy_threads(folder, sqlite_path)
    (folder / ".langgraph_checkpoint.1.pckl").unlink()
    with pytest.raises(InvalidInputError, match="has no threads of `langgraph dev`"):
        copy_threads(folder, sqlite_path)


@EACH_SERVER
@pytest.mark.parametrize("name", ["state", "history", "thread"])
async def test_an_answer_of_the_api_becomes_a_thread(database, language, name):
    reports = [import_file(database, FIXTURES / language / f"{name}.json") for _ in range(2)]
    assert [(r.format, r.thread_id, r.outcome) for r in reports] == [
        ("agent-server", CHAT, outcome) for outcome in ("written", "unchanged")
    ]
    with SQLSaver(database) as saver:
        graph = builder.compile(saver)
        assert len(list(graph.get_state_history(config(CHAT)))) == (6 if name == "history" else 1)
        assert list(map(type, saver.get(config(CHAT))["channel_values"]["messages"])) == [HumanMessage, AIMessage] * 2
        assert texts(await graph.ainvoke({"messages": ["bye"]}, config(CHAT))) == [*SAID, "bye", "You said bye."]
        assert saver.get_thread(CHAT).metadata["user_id"] == "42"


@EACH_SERVER
def test_only_messages_become_messages(sqlite_path, language):
    state = answer(language, "state")
    del state["values"]["messages"][0]["id"], state["values"]["messages"][1]["additional_kwargs"]
    state["values"]["events"] = events = [{"type": kind, "content": "done", "id": "1"} for kind in ("tool", "system")]
    thread_id = imported(sqlite_path, state).thread_id
    with SQLSaver(sqlite_path) as saver:
        values = saver.get(config(thread_id))["channel_values"]
    assert (values["events"], list(map(type, values["messages"]))) == (events, [HumanMessage, AIMessage] * 2)


@EACH_SERVER
@pytest.mark.parametrize("name", ["paused-state", "paused-thread"])
def test_a_pause_in_an_answer_needs_accept_loss(sqlite_path, tmp_path, language, name):
    with pytest.raises(RefusedError, match="accept-loss"):
        imported(sqlite_path, answer(language, name))
    assert imported(sqlite_path, answer(language, name), accept_loss=True).outcome == "written"
    with pytest.raises(InvalidInputError, match="only imported"):
        export_file(sqlite_path, tmp_path / "t.json", thread_id="t", format="agent-server")


async def test_agent_servers_postgres_tables_are_named_and_copied(postgres_url, make_database):
    """That server cannot run here. The official saver's rows get the columns that its public schema dumps show."""
    with official_saver(postgres_url):
        copy_threads(FIXTURES / "python", postgres_url)
    uuids = {
        "checkpoints": ("thread_id", "checkpoint_id", "parent_checkpoint_id"),
        "checkpoint_blobs": ("thread_id",),
        "checkpoint_writes": ("thread_id", "checkpoint_id", "task_id"),
    }
    own = json.dumps(answer("python", "thread")["metadata"])
    for statement in (
        "UPDATE checkpoints SET metadata = metadata - 'compat_thread_1'",
        *(f"ALTER TABLE {table} ALTER {c} TYPE uuid USING {c}::uuid" for table in uuids for c in uuids[table]),
        "ALTER TABLE checkpoints DROP type, ADD run_id uuid",
        "ALTER TABLE checkpoint_writes DROP task_path",
        f"CREATE TABLE thread AS SELECT '{CHAT}'::uuid AS thread_id, '{own}'::jsonb AS metadata",
    ):
        run_sql(postgres_url, statement)
    assert "those of Agent Server" in run("threads", postgres_url).err
    with pytest.raises(InvalidInputError, match="has no thread 'absent'"):
        copy_threads(postgres_url, ":memory:", thread_ids=[CHAT, "absent"])
    for target in map(make_database, ("sqlite", "postgres")):
        assert run("copy", postgres_url, target, "--json").json["written"] == 2
        with SQLSaver(target) as saver:
            await assert_goes_on(saver, "python")
            assert_has_metadata(saver)


CHECKPOINTER = """
from contextlib import asynccontextmanager
from langgraph_compat import SQLSaver

@asynccontextmanager
async def checkpointer():
    async with SQLSaver({database!r}) as saver:
        yield saver
"""


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    python = make_venv(tmp_path_factory.mktemp("server") / "venv", f"{ROOT}[postgres]", *PYTHON_SERVER)
    return python.with_name("langgraph")


def test_the_real_server_runs_on_our_saver(command, folder, sqlite_path):
    """The server keeps its own list of threads, so those that were copied go on under their ids."""
    copy_threads(folder, database := sqlite_path)
    for file in folder.glob(".langgraph_checkpoint.*"):
        file.unlink()
    (folder.parent / "saver.py").write_text(CHECKPOINTER.format(database=database))
    custom = {"backend": "custom", "path": "./saver.py:checkpointer"}
    with serving(command, folder.parent, "graph.py", checkpointer=custom) as api, SQLSaver(database) as saver:
        assert api.run(PAUSED, command={"resume": 30})["paid"] == 30
        assert texts(api.run(CHAT, "refund")) == [*SAID, "refund", "You said refund."]
        assert saver.get_thread(CHAT).status == "interrupted"
        twin = api(f"/threads/{CHAT}/copy", {})["thread_id"]
        assert [api.run(id_, command={"resume": n})["paid"] for id_, n in ((CHAT, 1), (twin, 2))] == [1, 2]
        history = api(f"/threads/{CHAT}/history", {"limit": 100})
        assert [state["metadata"]["step"] for state in history] == list(range(8, -2, -1))
        for action, kept in ("interrupt", ["wait"]), ("rollback", []):
            before = texts(api(f"/threads/{CHAT}/state")["values"])
            hanging = api.run(CHAT, "wait", path="")["run_id"]
            wait_for(lambda: api(f"/threads/{CHAT}/state")["next"] == ["answer"])
            api(f"/threads/{CHAT}/runs/{hanging}/cancel?wait=true&action={action}", {})
            assert texts(api.run(CHAT, action)) == [*before, *kept, action, f"You said {action}."]
        assert [finding for finding in saver.verify() if finding.is_damage] == []
