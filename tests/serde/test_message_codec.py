"""The fast message codec gives LangGraph's own bytes and objects, or is not used."""

import datetime
import enum
from collections import OrderedDict, namedtuple

import ormsgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AIMessageChunk, ChatMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_compat.serde import message_codec
from langgraph_compat.serde.serializer import Serializer
from langgraph_compat.wire.records import Address, Serialized
from tests.support.agents import PROVIDERS, converse, stock_agent

HERE = Address("t", "", "c")
Point = namedtuple("Point", "x y")


class Mood(enum.StrEnum):
    CALM = "calm"


class Tagged(HumanMessage):
    tag: int = 1


scalars = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=5) | st.binary(max_size=3)
)
objects = st.sampled_from(
    [
        datetime.date(2020, 1, 2),
        {1},
        Mood.CALM,
        Point(1, 2),
        (1, 2),
        Document("d"),
        HumanMessage("in", id="i"),
        OrderedDict(a=1),
        "\ud800",
    ]
)
keys = st.sampled_from(["a", "b", "type", "tool_calls"]) | st.sampled_from([1, b"k", None])
anything = st.recursive(
    scalars | objects,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=3,
)
mappings = st.dictionaries(keys, anything, max_size=2)
counts = st.dictionaries(
    st.sampled_from(["audio", "cache_read", "cache_creation", "reasoning", "new"]), st.integers(0, 9) | st.none()
)
TOKENS = {"input_tokens": st.just(1), "output_tokens": st.just(2), "total_tokens": st.sampled_from([3, 3.0, True])}
usage = st.fixed_dictionaries(
    TOKENS, optional={"input_token_details": counts, "output_token_details": counts, "cost": scalars}
)
CALL = {"name": st.just("f"), "args": mappings, "id": st.sampled_from(["c", None]), "type": st.just("tool_call")}
calls = st.lists(st.fixed_dictionaries(CALL, optional={"extras": mappings}), max_size=2)
RAW_CALLS = {"tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}]}
changes = st.fixed_dictionaries(
    {},
    optional={
        "content": st.text(max_size=5) | st.lists(st.text(max_size=3) | mappings, max_size=2) | anything,
        "additional_kwargs": mappings | st.just(RAW_CALLS),
        "response_metadata": mappings,
        "name": st.none() | st.just("n"),
    },
)
TYPED_FIELDS = st.sampled_from(["tool_calls", "invalid_tool_calls", "usage_metadata"])
loose = st.dictionaries(st.sampled_from([*CALL, *TOKENS, "input_token_details", "error", "index"]), anything)
rare = st.dictionaries(st.sampled_from(["id", "name", "type", "status", "extra", "tool_call_id"]), scalars, max_size=1)


@st.composite
def messages(draw):
    """Built valid, then changed in place as nodes do, which no validator sees."""
    cls = draw(
        st.sampled_from(
            [HumanMessage, SystemMessage, AIMessage, AIMessage, ToolMessage, AIMessageChunk, Tagged, ChatMessage]
        )
    )
    required = {ToolMessage: {"tool_call_id": "c"}, ChatMessage: {"role": "r"}}.get(cls, {})
    message, fields = cls("text", id="1", **required), draw(changes)
    if cls is AIMessage:
        fields |= draw(st.fixed_dictionaries({}, optional={"tool_calls": calls, "usage_metadata": usage}))
        fields |= draw(st.just({}) | st.dictionaries(TYPED_FIELDS, loose | st.lists(loose, max_size=1), max_size=1))
    if cls is ToolMessage:
        fields["artifact"] = draw(anything)
    for name, value in (fields | draw(st.just({}) | rare)).items():
        setattr(message, name, value)
    return message


def described(value):
    if isinstance(value, list):
        return list(map(described, value))
    if not hasattr(value, "model_fields_set"):
        return repr(value)
    # A message that is stored without an id gets a random one on each read.
    fields = {**vars(value), "id": "minted"} if str(value.id).startswith("lc_") else vars(value)
    if isinstance(usage := fields.get("usage_metadata"), dict):  # only the order of its details may differ
        ordered = {key: sorted(part.items(), key=repr) if type(part) is dict else part for key, part in usage.items()}
        fields = {**fields, "usage_metadata": ordered}
    return type(value), repr(fields), value.model_fields_set, repr(value.model_extra), value.__pydantic_private__


def test_the_codec_is_on_for_the_installed_releases():
    assert message_codec.is_usable()
    data = message_codec.pack(message_codec._probes())
    assert ormsgpack.unpackb(data, ext_hook=message_codec.ext_hook(None)) == message_codec._probes()


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@settings(max_examples=1500)
@given(st.lists(messages(), min_size=1, max_size=2), st.sampled_from([True, None]), st.sampled_from([0, 1, 4]))
def test_same_bytes_and_equal_objects(value, allowed, repeats):
    value = value * repeats or value[0]
    serde = JsonPlusSerializer(allowed_msgpack_modules=allowed)
    ours = Serializer(serde, strict=False)
    try:
        expected = Serialized(*serde.dumps_typed(value))
    except TypeError:
        with pytest.raises(TypeError):
            ours.dumps(value, HERE, "messages")
        return
    if "\\ud800" in repr(value):
        with pytest.raises(TypeError, match="lone surrogate"):
            ours.dumps(value, HERE, "messages")
        return
    assert ours.dumps(value, HERE, "messages") == expected
    checkpoint = {"v": 4, "channel_values": {"messages": value}, "id": "c"}
    assert ours.dumps_checkpoint(checkpoint, HERE) == serde.dumps_typed(checkpoint)
    assert described(ours.loads(expected, HERE, "messages")) == described(serde.loads_typed(expected))


@settings(max_examples=300)
@given(messages(), st.data())
def test_payloads_with_the_fields_of_other_releases(message, data):
    fields = {**vars(message), **data.draw(st.sampled_from([{}, {"example": False}, {"id": None}]))}
    fields = dict(
        data.draw(st.just(list(fields.items())) | st.permutations(list(fields.items())))[data.draw(st.integers(0, 1)) :]
    )
    payload = jsonplus._msgpack_enc((type(message).__module__, type(message).__name__, fields, "model_validate_json"))
    stored, serde = Serialized("msgpack", ormsgpack.packb([ormsgpack.Ext(5, payload)])), JsonPlusSerializer()
    assert described(Serializer(serde, False).loads(stored, HERE, "m")) == described(serde.loads_typed(stored))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_no_providers_message_takes_the_slow_path(provider, monkeypatch):
    said = converse(stock_agent(InMemorySaver(), provider), 2)
    expected = JsonPlusSerializer().dumps_typed(said)[1]
    monkeypatch.setattr(jsonplus, "_msgpack_default", None)
    assert message_codec.pack(said) == expected
    assert [message_codec.pack(message) in expected for message in said] == [True] * 8
    assert ormsgpack.unpackb(expected, ext_hook=message_codec.ext_hook(None)) == said


def test_usage_details_keep_their_stored_order_so_that_a_message_keeps_its_bytes():
    ours, said = Serializer(JsonPlusSerializer(), False), converse(stock_agent(InMemorySaver()), 1)
    stored = ours.dumps(said, HERE, "m")
    theirs = JsonPlusSerializer().loads_typed(stored)
    assert ours.loads(stored, HERE, "m") == theirs
    assert ours.dumps(ours.loads(stored, HERE, "m"), HERE, "m") == stored != ours.dumps(theirs, HERE, "m")


def test_two_reads_share_nothing():
    ours = Serializer(JsonPlusSerializer(), False)
    stored = ours.dumps([AIMessage("a", id="1")], HERE, "m")
    [changed] = ours.loads(stored, HERE, "m")
    changed.tool_calls.append("x")
    changed.extra = 1
    assert described(ours.loads(stored, HERE, "m")) == described(JsonPlusSerializer().loads_typed(stored))


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (HumanMessage, "model_dump", lambda self: {**vars(self), "new": 1}),
        (
            AIMessage,
            "__init__",
            lambda self, *args, init=AIMessage.__init__, **kw: init(
                self, *args, **kw | {"name": f"after {kw.get('name')}"}
            ),
        ),
        (jsonplus, "_msgpack_ext_hook", lambda code, data: "blocked"),
        (jsonplus, "_msgpack_ext_hook", None),
    ],
)
def test_it_stands_down_when_a_release_disagrees(monkeypatch, request, owner, name, replacement):
    request.addfinalizer(message_codec.is_usable.cache_clear)
    message_codec.is_usable.cache_clear()
    monkeypatch.setattr(owner, name, replacement)
    serde, value = JsonPlusSerializer(), [HumanMessage("a", id="1"), AIMessage("b", id="2")]
    stored = Serializer(serde, False).dumps(value, HERE, "m")
    assert not message_codec.is_usable()
    assert stored == serde.dumps_typed(value)


def test_a_custom_hook_sees_messages():
    serde = JsonPlusSerializer(__unpack_ext_hook__=lambda code, data: f"extension {code}")
    ours = Serializer(serde, False)
    assert ours.loads(ours.dumps([HumanMessage("a")], HERE, "m"), HERE, "m") == ["extension 5"]
