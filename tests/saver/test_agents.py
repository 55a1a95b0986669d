"""`create_agent` and deepagents hold the same conversation on our saver as with LangGraph's in-memory one."""

import zlib

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from tests.support.agents import PROVIDERS, aconverse, converse, deep_agent, stock_agent, text, without_ids
from tests.support.savers import config


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("build", [stock_agent, deep_agent])
async def test_a_conversation_is_kept_whole(saver, build, provider):
    expected = converse(build(InMemorySaver(), provider), 2)
    agent = build(saver, provider)
    converse(agent, 1)
    await aconverse(agent, 1, start=1)
    assert without_ids(agent.get_state(config()).values["messages"]) == without_ids(expected)
    assert [message.type for message in expected] == ["human", "ai", "tool", "ai"] * 2
    assert [len(expected[index].text.split()) for index in (0, 2, 3)] == [30, 250, 120]
    assert saver.verify() == []


def test_the_scripted_text_compresses_no_better_than_english():
    data = " ".join(text(seed, 250) for seed in range(100)).encode()
    assert 2 < len(data) / len(zlib.compress(data)) < 2.7
