"""Text with a lone surrogate is kept or refused, and never stored as "?"."""

import pathlib
from collections import deque, namedtuple
from functools import partial

import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.types import Interrupt, Send

from fixtures.python.scenarios import encrypting, thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import SerializationError
from tests.support.graphs import damage
from tests.support.savers import config, put, values_at
from tests.support.serializers import Order, PickleSerializer, ReversingSerializer
from tests.support.situations import ObedientModel, agent

NAME = "caf\udce9.txt"
Point = namedtuple("Point", "x")
EARLIER = [HumanMessage("Why?", id=str(number)) for number in range(8)]
VALUES = [
    NAME,
    {NAME: 1},
    {"files": [NAME]},
    {NAME},
    deque([NAME]),
    pathlib.PurePosixPath(NAME),
    Point(NAME),
    Order(Order(NAME)),
    Document(NAME),
    Send("node", {"name": NAME}),
    Interrupt(NAME),
    [*EARLIER, AIMessage("half \ud83d", id="a")],
    [AIMessage("", id="a", tool_calls=[{"name": "read", "args": {"path": NAME}, "id": "1"}])],
    [AIMessage("", id="a", added=NAME)],
]


@pytest.mark.parametrize("serde", [lambda: None, encrypting, ReversingSerializer])
def test_it_is_refused_wherever_it_is(database, layout, serde):
    with SQLSaver(database, layout=layout, serde=serde()) as saver:
        stored = put(saver, {"value": EARLIER})
        for value in VALUES:
            with pytest.raises(SerializationError, match=r"channel 'value' .* lone surrogate"):
                put(saver, {"value": value}, stored)
            with pytest.raises(SerializationError, match=r"channel 'value' .* lone surrogate"):
                saver.put_writes(stored, [("value", value)], "task")
        assert values_at(saver) == {"value": EARLIER} and not saver.get_tuple(config()).pending_writes


def test_it_is_refused_in_the_js_layout_and_in_metadata(database):
    with SQLSaver(database, layout="js") as saver:
        with pytest.raises(SerializationError, match="lone surrogate"):
            put(saver, {"value": NAME})
        with pytest.raises(SerializationError, match="key 'file' holds a lone surrogate"):
            put(saver, {}, metadata={"file": [NAME]})
        assert saver.get_tuple(config()) is None


def test_a_serializer_that_keeps_it_may(database, layout):
    with SQLSaver(database, layout=layout, serde=PickleSerializer()) as saver:
        put(saver, {"text": NAME, "order": Order(NAME)})
        assert values_at(saver) == {"text": NAME, "order": Order(NAME)}


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
def test_an_agent_goes_on_after_half_an_emoji(saver, deep, durability, monkeypatch):
    ask = partial(agent(saver, deep).invoke, config=thread("t"), durability=durability)
    ask({"messages": ["First"]})
    generate = ObedientModel._generate

    def halved(*arguments, **options):
        (result := generate(*arguments, **options)).generations[0].message.content = "half \ud83d"
        return result

    with monkeypatch.context() as patch, pytest.raises(SerializationError, match="lone surrogate"):
        patch.setattr(ObedientModel, "_generate", halved)
        ask({"messages": ["Second"]})
    texts = [message.text for message in ask({"messages": ["Third"]})["messages"]]
    assert [text for text in texts if text != "Second"] == ["First", texts[1], "Third", texts[1]]
    assert damage(saver) == []
