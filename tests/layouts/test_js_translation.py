"""What a translating copy reports, refuses and repairs."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Command

from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.js.hints import Hints
from tests.js import twins
from tests.js.crossing import LANGUAGES, copy_thread, play, shared_database
from tests.js.scenarios import SCENARIOS, resume, start, uncrossed, user_says
from tests.js.sides import JsSide, PythonSide, needs_node
from tests.support import goldens, official_saver, run_sql
from tests.support.savers import config, put

pytestmark = needs_node


@pytest.fixture(scope="module")
def postgres(request):
    with shared_database(request, "postgres") as target:
        yield target


@pytest.fixture(scope="module")
def sqlite(request):
    with shared_database(request, "sqlite") as target:
        yield target


@pytest.fixture
def thread(request):
    return request.node.name


@pytest.fixture
def saver(sqlite):
    with official_saver(sqlite) as saver:
        yield saver


@pytest.mark.parametrize("js_on", ["postgres", "sqlite"])
@pytest.mark.parametrize("name", ["send_subgraph", "delta_exit", "time_travel", "time_travel_subgraph"])
def test_the_database_can_change_with_the_language(postgres, sqlite, thread, name, js_on):
    targets = dict(zip(LANGUAGES, (sqlite, postgres) if js_on == "postgres" else (postgres, sqlite), strict=True))
    graph = SCENARIOS[name].graph

    def side_for(language, number):
        if number:
            copy_thread(targets["js" if language == "python" else "python"], targets[language], thread, language)
        return JsSide(targets["js"], graph, thread) if language == "js" else PythonSide(saver, graph, thread)

    with official_saver(targets["python"]) as saver:
        play(name, "js", side_for, js_on)


def test_the_report_maps_the_interrupt_ids_that_a_client_kept(saver, sqlite, postgres, thread):
    python, js = PythonSide(saver, "send_subgraph", thread), JsSide(postgres, "send_subgraph", thread)
    python.act(start())
    kept = python.interrupt_ids()
    changes = copy_thread(sqlite, postgres, thread, "js").interrupts
    assert changes == [(thread, old, new) for old, new in zip(kept, js.interrupt_ids(), strict=True)]
    assert len(changes) == 2
    assert js.act(resume({change.new_id: "yes" for change in changes}))["ran"] == ["ask0", "ask2", "end"]


@pytest.mark.parametrize("name", ["nested", "unwritten_join", "delta_parallel"])
def test_a_copy_can_be_repeated_and_undone(postgres, sqlite, sqlite_path, thread, name):
    """No graph is given: the JS rows note the Python id that hashes a join never written."""
    graph = SCENARIOS[name].graph
    with official_saver(postgres) as saver:
        PythonSide(saver, graph, thread).act(start())
        original = list(saver.list({"configurable": {"thread_id": thread}}))
    copy_thread(postgres, sqlite, thread, "js")
    copy_thread(postgres, sqlite, thread, "js", replace=False)
    copy_thread(sqlite, sqlite_path, thread, "python")
    with official_saver(sqlite_path) as saver:
        returned = list(saver.list({"configurable": {"thread_id": thread}}))

    def essence(found):
        return found.config, found.metadata, found.checkpoint["channel_values"], found.pending_writes

    assert list(map(essence, returned)) == list(map(essence, original))


def test_parallel_delta_writes_keep_their_order_from_js_postgres_to_js_sqlite(postgres, sqlite, thread):
    for act in SCENARIOS["delta_parallel"].acts:
        JsSide(postgres, "delta_parallel", thread).act(act)
    copy_thread(postgres, sqlite, thread, "js")
    assert JsSide(sqlite, "delta_parallel", thread).history() == uncrossed("delta_parallel", "js")[1]


def test_losses_are_listed_together_and_nothing_lands_unless_they_are_accepted(saver, sqlite, postgres, thread):
    put(saver, {"note": float("nan"), "log": [2**60]}, config(thread), {"step": 0})
    js = JsSide(postgres, "single", thread)
    with pytest.raises(RefusedError, match=r"(?s)channel 'note': NaN.*channel 'log': an integer.*--accept-loss"):
        copy_thread(sqlite, postgres, thread, "js")
    assert js.history() == []
    report = copy_thread(sqlite, postgres, thread, "js", accept_loss=True)
    assert [loss[:2] for loss in report.losses] == [(thread, "note"), (thread, "log")]
    assert js.state()["values"]["note"] is None


def test_an_integer_that_only_postgres_can_hold_is_a_loss(postgres, sqlite, thread):
    with official_saver(postgres) as saver:
        put(saver, {"note": 2**70 + 1}, config(thread), {"step": 0})
    with pytest.raises(RefusedError, match="channel 'note': an integer"):
        copy_thread(postgres, sqlite, thread, "js")


def test_task_names_are_needed_only_while_a_step_is_open(saver, sqlite, postgres, thread):
    python = PythonSide(saver, "functional", thread)
    python.act(start())
    with pytest.raises(RefusedError, match=r"channel '__return__'.*@task"):
        copy_thread(sqlite, postgres, thread, "js")
    copy_thread(sqlite, postgres, thread, "js", Hints(tasks=["double"]))
    assert JsSide(postgres, "functional", thread).act(resume("one"))["ran"] == ["confirm", "double5", "workflow"]
    python.act(resume("one"))
    python.act(resume("two"))
    assert copy_thread(sqlite, postgres, thread, "js").losses == []


def test_a_join_can_be_named_without_the_graph(saver, sqlite, postgres, thread):
    JsSide(postgres, "unwritten_inside", thread).act(start())
    copy_thread(postgres, sqlite, thread, "python", Hints(joins=["outer|x+y:sub"]))
    assert PythonSide(saver, "unwritten_inside", thread).act(resume("one"))["ran"] == ["ask"]


def test_a_pending_command_update_is_a_loss(saver, sqlite, postgres, thread):
    graph = twins.compiled("repeated", saver)
    graph.invoke({"log": []}, config(thread))
    graph.invoke(Command(resume="one", update={"note": "kept?"}), config(thread))
    with pytest.raises(RefusedError, match=r"channel 'note': a Command\(update"):
        copy_thread(sqlite, postgres, thread, "js")


@pytest.mark.parametrize("source_kind", ["postgres", "sqlite"])
def test_an_encrypted_thread_is_refused_even_with_losses_accepted(postgres, sqlite, make_database, thread, source_kind):
    # Not the shared database, where an encrypted thread would stop the savers that have no key.
    source, target = make_database(source_kind), sqlite if source_kind == "postgres" else postgres
    with official_saver(source, EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)) as saver:
        PythonSide(saver, "single", thread).act(start())
    with pytest.raises(RefusedError, match=r"msgpack\+aes.*encrypted"):
        copy_thread(source, target, thread, "js", accept_loss=True)


class Transcribed(TypedDict):
    messages: Annotated[list, TranscriptChannel]


def test_a_transcript_becomes_a_list_of_messages(sqlite, postgres, thread):
    builder = twins.chain(Transcribed, model=lambda state: {"messages": [AIMessage(str(len(state["messages"])))]})
    with SQLSaver(sqlite, layout="compact") as saver:
        graph = builder.compile(saver)
        graph.invoke(user_says(1)["input"], config(thread))
        fork = graph.get_state(config(thread)).config
        graph.invoke(user_says(2)["input"], config(thread))
        graph.invoke(user_says(3)["input"], fork)
    copy_thread(sqlite, postgres, thread, "js")
    contents = [message["content"] for message in JsSide(postgres, "chat", thread).state()["values"]["messages"]]
    assert contents == ["Weather 1?", "1", "Weather 3?", "3"]
    with SQLSaver(sqlite, layout="js") as saver, pytest.raises(RefusedError, match="TranscriptChannel"):
        builder.compile(saver).invoke(user_says(1)["input"], config(f"{thread}-live"))


def test_a_js_thread_that_stock_python_wrote_into_is_repaired(saver, sqlite, postgres, thread):
    JsSide(sqlite, "parallel", thread).act(start())
    saver.put_writes(saver.get_tuple(config(thread)).config, [("__resume__", ["stray"])], "python-task")
    assert run_sql(sqlite, f"SELECT 1 FROM writes WHERE thread_id = '{thread}' AND type = 'msgpack'")
    copy_thread(sqlite, postgres, thread, "js")
    assert JsSide(postgres, "parallel", thread).state() == uncrossed("parallel", "js")[0][0].after


def test_a_checkpoint_format_that_js_never_had_is_a_loss(sqlite_path, postgres):
    goldens.restore("langgraph-0.4.10", sqlite_path)
    with pytest.raises(RefusedError, match="older than version 4"):
        copy_thread(sqlite_path, postgres, "join", "js")


def test_hints_find_the_tasks_and_joins_of_a_graph():
    assert Hints.from_graph(twins.compiled("functional")).tasks == ("confirm", "double")
    triggers = Hints.from_graph(twins.BUILDERS["unwritten_inside"]()).triggers
    assert triggers["outer"]["sub"] == ("branch:to:sub", "join:x+y:sub")
