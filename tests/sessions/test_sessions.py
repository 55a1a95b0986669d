"""`Sessions`: what a loop sees."""

import datetime
import enum
import uuid
from types import MappingProxyType

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langgraph_compat import Sessions, SQLSaver
from langgraph_compat.errors import InvalidInputError, RefusedError, SerializationError
from tests.support.savers import config, exact, put


class Colour(enum.StrEnum):
    RED = "red"


@pytest.fixture
def sessions(saver):
    return Sessions(saver)


def result(call_id, value="ok"):
    return {"tool_call_id": call_id, "result": value}


def ids_of(listed):
    return [entry["session_id"] for entry in listed]


def test_a_session_from_unknown_to_deleted(sessions):
    def seen():
        return sessions.load("s"), sessions.exists("s"), sessions.load_pending("s"), ids_of(sessions.list())

    assert seen() == (None, False, [], [])
    assert sessions.get_metadata("s") is None
    sessions.save("s", {})
    assert seen() == ({}, True, [], ["s"])
    sessions.save("s", MappingProxyType({"messages": [HumanMessage("hi")]}))
    sessions.save_pending("s", [result("a")])
    assert seen() == ({"messages": [HumanMessage("hi")]}, True, [result("a")], ["s"])
    assert (sessions.delete("s"), sessions.delete("s")) == (True, False)
    assert seen() == (None, False, [], [])


async def test_the_async_forms(sessions):
    await sessions.asave("s", {"n": 1}, {"tags": ["x"]})
    await sessions.asave_pending("s", [result("a")])
    assert await sessions.aload("s") == {"n": 1}
    assert await sessions.aload_pending("s") == [result("a")]
    assert await sessions.alist(tags=["x"]) == [await sessions.aget_metadata("s")]
    await sessions.aclear_pending("s")
    assert await sessions.aload_pending("s") == []
    assert [await sessions.aexists("s"), await sessions.adelete("s"), await sessions.aexists("s")] == [
        True,
        True,
        False,
    ]


def test_keys_of_any_kind_keep_their_type_and_order(sessions):
    keys = ["zeta", "a", 1, "1", 2.5, None, False, b"x", (1, ("a", None)), "", "nul\0", "\ud800", "é" * 3000]
    keys += ["__start__", "__pregel_tasks", "branch:to:x", "compat-key:1", "compat-sealed-1", "channel_values"]
    keys += [uuid.UUID(int=7), datetime.date(2026, 1, 2), Colour.RED]
    state = {key: [number] for number, key in enumerate(keys)}
    for saved in (state, dict(reversed(state.items()))):
        sessions.save("s", saved)
        assert exact(list(sessions.load("s").items())) == exact(list(saved.items()))


def test_each_save_is_loaded_exactly(sessions):
    values = [1, True, 1.0, "1", 0.0, -0.0, None, [1], [True], {"a": 1, "b": 2}, {"b": 2, "a": 1}, b"1", "x" * 5000]
    for value in [*values, float("nan"), "nul\0", 1e16]:
        sessions.save("s", {"value": value, "same": ["kept"]})
        assert repr(sessions.load("s")) == repr({"value": value, "same": ["kept"]})
    sessions.save("s", {"same": ["kept"]})
    assert sessions.load("s") == {"same": ["kept"]}
    sessions.save("s", {"value": ["back"]})
    assert sessions.load("s") == {"value": ["back"]}


def test_an_edit_in_place_is_saved_and_loads_share_nothing(sessions):
    state = {"messages": [AIMessage("draft")]}
    sessions.save("s", state)
    state["messages"][0].content = "final"
    sessions.save("s", state)
    sessions.load("s")["messages"].clear()
    assert sessions.load("s") == {"messages": [AIMessage("final")]}


def test_metadata_is_merged_over_saves(sessions):
    sessions.save("s", {}, {"name": "First", "tags": ("a", "b"), "step": "mine", "owner": 1})
    first = sessions.get_metadata("s")
    messages = [{"role": "user", "content": [{"type": "text", "text": "q" * 200}]}, AIMessage("a"), AIMessage("")]
    sessions.save("s", {"messages": messages}, {"name": "Second", "owner": None})
    second = sessions.get_metadata("s")
    assert second.pop("updated_at") > first["updated_at"] == first["created_at"]
    assert second == {
        "session_id": "s",
        "created_at": first["created_at"],
        "name": "Second",
        "tags": ["a", "b"],
        "step": "mine",
        "message_count": 3,
        "last_user_message": "q" * 97 + "...",
        "last_assistant_message": "a",
    }


def test_listing(database):
    with SQLSaver(database) as saver:
        sessions = Sessions(saver)
        for name, tags in [("b", ["x", "y"]), ("a", ["x", "it's"]), ("c", None), ("b", ["y", "x"]), ("d", ["x"])]:
            sessions.save(name, {"n": 1}, {"tags": tags})
        sessions.save("d", {"n": 1}, {"tags": ["z"]})
        put(saver, {"n": 1}, config("graph"), {"tags": ["x"]})
        for options, expected in [
            ({}, "dbca"),
            ({"order": "asc"}, "acbd"),
            ({"order_by": "created", "order": "asc"}, "bacd"),
            ({"order_by": "created", "limit": 2, "offset": 1}, "ca"),
            ({"offset": 3}, "a"),
            ({"limit": 10**30, "offset": 3}, "a"),
            ({"offset": 10**30}, ""),
            ({"limit": 0}, ""),
            ({"tags": []}, "dbca"),
            ({"tags": ["x"]}, "ba"),
            ({"tags": ["x"], "limit": 1, "offset": 1}, "a"),
            ({"tags": {"x", "it's"}}, "a"),
            ({"tags": ["x", "z"]}, ""),
        ]:
            assert "".join(ids_of(sessions.list(**options))) == expected, options


def test_pending_results_append_and_last_until_cleared(sessions):
    sessions.save_pending("s", [result("z"), "anything"])
    assert (sessions.exists("s"), sessions.load("s")) == (False, None)
    sessions.save("s", {"n": 1})
    message = ToolMessage("done", tool_call_id="m")
    sessions.save_pending("s", ["anything", result("z", "again"), message, *range(10)])
    sessions.save_pending("s", [message])
    sessions.save_pending("s", [])
    sessions.save("s", {"n": 2})
    assert sessions.load_pending("s") == [result("z", "again"), "anything", "anything", message, *range(10)]
    sessions.clear_pending("s")
    sessions.save_pending("s", [result("b")])
    assert (sessions.load("s"), sessions.load_pending("s")) == ({"n": 2}, [result("b")])

    sessions.save_pending("unsaved", [result("a")])
    assert (sessions.delete("unsaved"), sessions.load_pending("unsaved")) == (False, [])


def test_a_graphs_thread_is_left_alone(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        sessions = Sessions(saver)
        put(saver, {"n": 1})
        before = list(saver.list(None))
        assert (sessions.exists("t"), sessions.get_metadata("t"), sessions.delete("t")) == (False, None, False)
        for method, arguments in [("save", [{}]), ("load", []), ("save_pending", [[1]]), ("clear_pending", [])]:
            with pytest.raises(RefusedError, match="not a session"):
                getattr(sessions, method)("t", *arguments)
        assert list(saver.list(None)) == before


def test_bad_arguments_store_nothing(database):
    with SQLSaver(database) as saver:
        sessions = Sessions(saver)
        for call, error, words in [
            (lambda: sessions.save(None, {}), InvalidInputError, "session_id"),
            (lambda: sessions.save("s", [1]), InvalidInputError, "mapping"),
            (lambda: sessions.save("s", {}, {"tags": "one"}), InvalidInputError, "list of strings"),
            (lambda: sessions.save("s", {}, {"created_at": "now"}), InvalidInputError, "created_at"),
            (lambda: sessions.save("s", {}, {"x": object()}), SerializationError, "not JSON"),
            (lambda: sessions.save("s", {"a": 1, "lock": object()}), SerializationError, "'lock'"),
            (lambda: sessions.save("s", {object(): 1}), SerializationError, "key"),
            (lambda: sessions.save_pending("s", result("a")), InvalidInputError, "in a list"),
            (lambda: sessions.save_pending("s", ToolMessage("", tool_call_id="a")), InvalidInputError, "in a list"),
            (lambda: sessions.save_pending("s", [result("a"), object()]), SerializationError, "object"),
            (lambda: sessions.list(order_by="name"), InvalidInputError, "'created' or 'updated'"),
            (lambda: sessions.list(order="up"), InvalidInputError, "'asc' or 'desc'"),
            (lambda: sessions.list(limit=-1), InvalidInputError, "limit"),
            (lambda: Sessions(database), InvalidInputError, "SQLSaver"),
            (lambda: Sessions(SQLSaver(database, layout="js")), InvalidInputError, "layout"),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert (list(saver.list(None)), sessions.load_pending("s")) == ([], [])
