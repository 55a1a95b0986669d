"""Values through the real JS serializer and back."""

import dataclasses
import datetime
import decimal
import uuid
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core import messages
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Interrupt, Send, TimeoutPolicy

from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.js import checkpoints
from langgraph_compat.layouts.js.to_js import value_to_js
from langgraph_compat.layouts.js.to_python import value_to_python
from langgraph_compat.wire.records import Serialized
from tests.js.sides import ask_node, needs_node

SERDE = JsonPlusSerializer()


@dataclasses.dataclass
class Point:
    x: int


def to_python(text, channel="note"):
    losses = []
    return SERDE.loads_typed(value_to_python(channel, Serialized("json", text.encode()), losses.append)), losses


def through_js(value, channel="note", question="null"):
    """The value after JS has loaded and stored it, the losses reported, and JS's answer about it."""
    losses = []
    stored = value_to_js(channel, Serialized(*SERDE.dumps_typed(value)), losses.append)
    text, answer = ask_node("reserialize", "memory", text=stored.data.decode(), source=question)
    back, more = to_python(text, channel)
    return back, losses + more, answer


def nested(depth):
    return [nested(depth - 1)] if depth else 0


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**53), 2**53)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8)
)
KEYS = st.text(max_size=4) | st.sampled_from(["lc", "type", "id", "value", "__lc_escaped__", "1"])
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@needs_node
@settings(max_examples=150)
@given(JSON)
def test_json_crosses_unchanged_alone_and_inside_a_message(value):
    both = [value, ToolMessage("", tool_call_id="c", artifact=[value])]
    assert through_js(both)[:2] == (both, [])


UNCHANGED = [
    (b"\x00\xff", "note instanceof Uint8Array && note[1] === 255"),
    ({"inside": [b"a"]}, "note.inside[0][0] === 97"),
    ({1, "a", None}, "note.has('a')"),
    ({1: "a", None: "b"}, "note.get(1) === 'a'"),
    (1e16, "note === 1e16"),
    ("nul \0 and 🙂", "note.length === 12"),
    ({"lc": 1, "type": "secret", "id": ["KEY"]}, "note.type === 'secret'"),
    (HumanMessage("hi", name="ann", id="1", additional_kwargs={"snake_case": None}), "note.name === 'ann'"),
    (HumanMessage("hi", extra_field=[1]), "note.type === 'human'"),
    (messages.SystemMessage([{"type": "text", "text": "a"}]), "note.text === 'a'"),
    (messages.ChatMessage("hi", role="critic"), "note.role === 'critic'"),
    (messages.FunctionMessage("hi", name="f"), "note.type === 'function'"),
    (messages.RemoveMessage("gone"), "note.type === 'remove' && note.id === 'gone'"),
    (ToolMessage("no", tool_call_id="c", status="error"), "note.status === 'error'"),
    (AIMessage("", tool_calls=[{"name": "f", "args": {"a_b": 1}, "id": None}]), "note.tool_calls[0].args.a_b === 1"),
    (
        AIMessage("", invalid_tool_calls=[{"name": "f", "args": "{", "id": "c", "error": "bad"}]),
        "note.invalid_tool_calls.length === 1",
    ),
    (AIMessageChunk("a", id="1"), "note.concat(note).content === 'aa'"),
    (ToolMessage("", tool_call_id="c", artifact=nested(46)), "note.artifact.flat(99)[0] === 0"),
]


@needs_node
@pytest.mark.parametrize(("value", "question"), UNCHANGED, ids=range(len(UNCHANGED)))
def test_values_that_js_has_a_type_for(value, question):
    assert through_js(value, question=question) == (value, [], True)


RUNTIME = [
    ("__pregel_tasks", [Send("n", {"m": HumanMessage("a")})], "note[0].args.m.type === 'human'"),
    ("__pregel_tasks", Send("n", 1, timeout=TimeoutPolicy(run_timeout=1.5)), "note.timeout.runTimeout === 1500"),
    ("__interrupt__", [Interrupt(None, "a" * 32, response_schema={"type": "string"})], "note[0].value === null"),
    ("__error__", 'KeyError("it\'s")', "note.name === 'KeyError' && note.message === \"it's\""),
    ("__error__", "HTTPError('a', 'b')", "typeof note === 'string'"),
    ("join:a+b:c", {"a"}, "note.join() === 'a'"),
    ("join:a+b:c", [{"a", "b"}, True], "note[0].length === 2 && note[1]"),
]


@needs_node
@pytest.mark.parametrize(("channel", "value", "question"), RUNTIME, ids=range(len(RUNTIME)))
def test_the_runtimes_own_values(channel, value, question):
    assert through_js(value, channel, question) == (value, [], True)


LOSSES = [
    (2**53 + 1, "2^53", 2**53),
    ([float("nan")], "NaN", [None]),
    (float("-inf"), "infinity", None),
    (Point(1), "Point", {"x": 1}),
    (datetime.datetime(2026, 1, 2, 3, 4), "datetime.datetime", "2026-01-02T03:04:00"),
    (datetime.date(2026, 1, 2), "datetime.date", "2026-01-02"),
    (decimal.Decimal("1.10"), "Decimal", "1.10"),
    (uuid.UUID(int=1), "UUID", str(uuid.UUID(int=1))),
    (deque([1]), "deque", [1]),
    (frozenset([1]), "frozenset", {1}),
    ({(1, 2)}, "set of tuples", [[1, 2]]),
    (bytearray(b"a"), "bytearray", b"a"),
    (Send("n", 1), "Send", ["n", 1]),
    ({"__proto__": 1, "a": 2}, "__proto__", {"a": 2}),
    ({"lc": 2, "type": "undefined"}, "serialized object", {"lc": "2", "type": "undefined"}),
    ({"lc": 1, "type": "constructor", "id": []}, "serialized object", {"lc": "1", "type": "constructor", "id": []}),
    (
        HumanMessage("", additional_kwargs={"b": b"a"}),
        "inside a message",
        HumanMessage("", additional_kwargs={"b": [97]}),
    ),
    (
        ToolMessage("", tool_call_id="c", artifact={1: 2}),
        "inside a message",
        ToolMessage("", tool_call_id="c", artifact={"1": 2}),
    ),
]


@needs_node
@pytest.mark.parametrize(("value", "reason", "becomes"), LOSSES, ids=[reason for _, reason, _ in LOSSES])
def test_a_loss_is_named_and_what_remains_still_loads(value, reason, becomes):
    back, losses, _ = through_js(value)
    assert back == becomes
    assert reason in losses[0]


@needs_node
def test_a_message_too_deep_for_js_is_a_loss():
    back, losses, _ = through_js(ToolMessage("kept", tool_call_id="c", artifact=nested(60)))
    assert (back.content, losses) == ("kept", ["a message nested more than 48 levels deep"])


FROM_JS = [
    ("({ a: undefined, b: [undefined] })", {"b": [None]}, None),
    ("1e21", 1e21, None),
    ("2 ** 64", 2.0**64, None),
    ("new messages.AIMessageChunk('a')", AIMessageChunk("a"), None),
    (
        "new messages.AIMessage({ content: '', tool_calls: [{ name: 'f', args: {} }] })",
        AIMessage("", tool_calls=[{"name": "f", "args": {}, "id": None}]),
        None,
    ),
    ("new messages.RemoveMessage({ id: 'a' })", messages.RemoveMessage("a"), None),
    ("new Map([['a', 1]])", {"a": 1}, "Map"),
    ("new Set([1, true])", [1, True], "Set"),
    ("new Set([{}])", [{}], "Set"),
    ("/a/g", "a", "RegExp"),
    ("new Error('a')", "a", "Error"),
    ("'🙂'.slice(0, 1)", "\ufffd", "surrogate"),
]


def made_in_js(source):
    return to_python(ask_node("serialize", "memory", source=source))


@needs_node
@pytest.mark.parametrize(("source", "becomes", "reason"), FROM_JS, ids=range(len(FROM_JS)))
def test_values_made_in_js(source, becomes, reason):
    value, losses = made_in_js(source)
    assert (value, type(value)) == (becomes, type(becomes))
    assert [reason in loss for loss in losses] == ([True] if reason else [])


@needs_node
def test_messages_that_only_js_would_build():
    partial, _ = made_in_js("new messages.AIMessage({ content: 'a', usage_metadata: { input_tokens: 1 } })")
    assert (partial.content, partial.usage_metadata, partial.tool_calls) == ("a", {"input_tokens": 1}, [])
    blocks, _ = made_in_js("new messages.HumanMessage({ contentBlocks: [{ type: 'text', text: 'a' }] })")
    assert blocks.text == "a"


@pytest.mark.parametrize("translate", [value_to_js, value_to_python])
@pytest.mark.parametrize("tag", ["msgpack+aes", "pickle"])
def test_what_only_a_serializer_can_open_is_refused_by_name(translate, tag):
    with pytest.raises(RefusedError, match=f"'note' is stored as '{tag}'".replace("+", r"\+")):
        translate("note", Serialized(tag, b"\x80"), print)


FRACTIONS = st.floats(0, 1, exclude_max=True)


@given(st.integers(1, 10**6), FRACTIONS, FRACTIONS)
def test_versions_keep_their_order(counter, first, second):
    earlier, later = f"{counter:032}.{first:016}", f"{counter + 1:032}.{second:016}"
    numbers = checkpoints.as_number(earlier), checkpoints.as_number(later)
    assert numbers[0] < numbers[1]
    assert checkpoints.as_text(numbers[0]) < checkpoints.as_text(numbers[1])
    assert checkpoints.as_number(checkpoints.as_text(numbers[0])) == numbers[0]


def test_a_whole_version_is_spelled_as_js_spells_it():
    assert [repr(checkpoints.as_number(version)) for version in (2.0, "0002", "0002.0.0")] == ["2"] * 3
