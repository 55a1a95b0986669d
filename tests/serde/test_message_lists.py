"""A remembered list of messages changes no byte and no object, whatever is done to the messages."""

import ormsgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.python.scenarios import encrypting
from langgraph_compat import SQLSaver
from langgraph_compat.serde import message_codec, message_lists
from langgraph_compat.serde.message_lists import MessageLists
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire.records import Address, Serialized
from tests.serde.test_message_codec import Tagged, described
from tests.support import official_saver
from tests.support.agents import PROVIDERS, converse, stock_agent, without_ids
from tests.support.savers import config, put, values_at

HERE = Address("t", "", "c")
STOCK = JsonPlusSerializer()


def said(number):
    return [
        HumanMessage("question", id=str(number), additional_kwargs={"a": 1, "b": 2}),
        AIMessage([{"type": "text", "text": "x" * 300}], id=str(number)),
        ToolMessage("result", id=str(number), tool_call_id="call"),
    ][number % 3]


def remembering():
    return Serializer(STOCK, False, lists=MessageLists())


def as_system_message(messages, at):
    """Another class with the same fields."""
    messages[at] = SystemMessage("")
    object.__setattr__(messages[at], "__dict__", dict(vars(said(0))))


EDITS = {
    "nothing": lambda messages, at: None,
    "append": lambda messages, at: messages.extend(map(said, range(at + 1))),
    "remove": lambda messages, at: messages.pop(at),
    "trim": lambda messages, at: messages.pop(0),
    "shorten": lambda messages, at: messages.pop(),
    "content": lambda messages, at: setattr(messages[at], "content", "edited"),
    "equal value": lambda messages, at: messages[at].additional_kwargs.update(a=True),
    "key order": lambda messages, at: setattr(messages[at], "additional_kwargs", {"b": 2, "a": 1}),
    "object": lambda messages, at: messages[at].response_metadata.update(found=Document("page")),
    "extension": lambda messages, at: messages[at].response_metadata.update(raw=ormsgpack.Ext(99, b"x")),
    "extra field": lambda messages, at: setattr(messages[at], "extra", 1),
    "invalid field": lambda messages, at: setattr(messages[at], "name", 7),
    "number as id": lambda messages, at: setattr(messages[at], "id", 7),
    "subclass": lambda messages, at: messages.insert(at, Tagged("", id="tagged")),
    "no message": lambda messages, at: messages.append({"role": "user"}),
    "class": as_system_message,
}


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(sorted(EDITS)), st.integers(0, 7)), max_size=5), st.booleans())
def test_any_edits_give_langgraphs_bytes_and_objects(edits, as_checkpoint):
    ours, messages = remembering(), list(map(said, range(14)))
    for name, at in [("nothing", 0), *edits]:
        EDITS[name](messages, at)
        if as_checkpoint:
            value = {"v": 4, "channel_values": {"n": 1, "messages": messages, "last": messages[-1]}, "id": "c"}
            stored = ours.dumps_checkpoint(value, HERE)
            found, expected = (
                list(whole["channel_values"].values())
                for whole in (ours.loads(stored, HERE, None), STOCK.loads_typed(stored))
            )
        else:
            stored = ours.dumps(value := messages, HERE, "messages")
            found, expected = ours.loads(stored, HERE, "messages"), STOCK.loads_typed(stored)
        assert stored == STOCK.dumps_typed(value)
        assert described(found) == described(expected)


def test_a_list_crosses_each_size_of_header():
    ours, messages = remembering(), []
    for length in 15, 16, 2**16 - 1, 2**16:
        messages += [said(0)] * (length - len(messages))
        stored = ours.dumps(messages, HERE, "messages")
        assert stored.data == message_codec.pack(messages)
    assert ours.loads(stored, HERE, "messages") == messages


@pytest.mark.parametrize("hidden_in", ["bytes", "another channel"])
def test_the_lists_bytes_elsewhere_in_a_checkpoint_stay_there(hidden_in):
    ours, messages = remembering(), list(map(said, range(8)))
    packed = ours.dumps(messages, HERE, "messages").data
    decoy = ormsgpack.packb("messages") + packed if hidden_in == "bytes" else {"messages": messages}
    checkpoint = {"channel_values": {"decoy": decoy, "messages": messages[:2]}}
    assert ours.loads(Serialized(*STOCK.dumps_typed(checkpoint)), HERE, None) == checkpoint


def test_two_reads_share_nothing():
    ours, messages = remembering(), list(map(said, range(8)))
    stored = ours.dumps(messages, HERE, "messages")
    first = ours.loads(stored, HERE, "messages")
    first[1].content[0]["text"], first[0].extra = "edited", 1
    first[2].model_fields_set.clear()
    assert [message.model_extra for message in first[:2]] == [{"extra": 1}, {}]
    assert described(ours.loads(stored, HERE, "messages")) == described(STOCK.loads_typed(stored))


@pytest.mark.parametrize("serde", [lambda: None, encrypting], ids=["plain", "encrypted"])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_turn_packs_and_checks_only_recent_messages(database, layout, provider, serde, monkeypatch):
    packed, checked = [], []
    payloads, is_plain = message_codec.payloads, message_codec.is_plain
    with SQLSaver(database, layout=layout, serde=serde()) as saver:
        converse(agent := stock_agent(saver, provider), 5)
        monkeypatch.setattr(message_codec, "payloads", lambda *given: packed.extend(given[0]) or payloads(*given))
        monkeypatch.setattr(message_codec, "is_plain", lambda *given: checked.append(1) or is_plain(*given))
        messages = converse(agent, 1, start=5)
    assert (len(packed), len(checked)) == (4, 4)
    with official_saver(":memory:") as official:
        assert without_ids(messages) == without_ids(converse(stock_agent(official, provider), 6))


def test_another_savers_edit_of_the_same_size_is_read(database, layout):
    messages = list(map(said, range(8)))
    with SQLSaver(database, layout=layout) as saver, SQLSaver(database, layout=layout) as other:
        first = put(saver, {"messages": messages})
        messages[6].content = "questioN"
        put(other, {"messages": messages}, first)
        assert values_at(saver) == {"messages": messages}


def test_memory_is_bounded_and_a_deleted_thread_is_forgotten(monkeypatch):
    monkeypatch.setattr(message_lists, "CACHE_BYTES", 2_000_000)
    with SQLSaver(":memory:") as saver:
        for number in range(5):
            put(saver, {"messages": [HumanMessage("x" * 50_000, id="1")] * 8}, config(number))
        saver.delete_thread("3")
        lists = saver._compat._lists
        assert [number for number in range(5) if lists.get(Address(str(number), "", ""), "messages")] == [4]
