"""The formats that are made from a thread's messages, and the summary."""

from typing import Annotated, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Overwrite

from fixtures.js.generate import STOCK
from fixtures.python.scenarios import chain
from langgraph_compat import Sessions, SQLSaver, summarize
from langgraph_compat.errors import RefusedError
from tests.support.formats import exported, imported, memory_saver, sample  # noqa: F401
from tests.support.js_goldens import restore
from tests.support.savers import config, put, values_at


def call(name, call_id, text=""):
    return AIMessage(text, tool_calls=[{"name": name, "args": {"n": 1}, "id": call_id}])


def replay(messages, batches):
    for batch in batches:
        messages = add_messages(messages, batch)
    return messages


CHANNELS = {"plain": add_messages, "delta": DeltaChannel(replay, snapshot_frequency=4), "transcript": TranscriptChannel}


def state_with(channel):
    return TypedDict("State", {"messages": Annotated[list, CHANNELS[channel]]})


@pytest.mark.parametrize("channel", CHANNELS)
def test_the_summary_of_a_run_that_hit_its_recursion_limit(saver, channel):
    results = {
        "1": ToolMessage("0 errors, see https://shop.example/cart.", tool_call_id="1"),
        "3": ToolMessage("\nThe card was declined\nTry another", tool_call_id="3", status="error"),
    }

    def model(state):
        n = len(state["messages"])
        return {"messages": [call("open" if n == 1 else "pay", str(n), f"Step {n}.\nMore.")]}

    builder = StateGraph(state_with(channel)).add_node(model).add_edge(START, "model")
    builder.add_node("tools", lambda state: {"messages": [results[state["messages"][-1].tool_calls[0]["id"]]]})
    with pytest.raises(GraphRecursionError):
        graph = builder.add_edge("model", "tools").add_edge("tools", "model").compile(saver)
        graph.invoke({"messages": [("user", "Buy a lamp")]}, config() | {"recursion_limit": 5})

    digest = {
        "original_objective": "Buy a lamp",
        "message_count": 6,
        "current_browser_url": "https://shop.example/cart",
        "completed_actions": ["open", "pay", "pay"],
        "blockers": ["The card was declined"],
        "next_intended_action": "Step 5.",
    }
    document, summary = exported(saver, "codetether", accept_loss=True)[0], summarize(saver, "t")
    assert {key: document[key] for key in digest} == {key: summary[key] for key in digest} == digest
    assert list(document) == list(sample("codetether"))
    assert "- open: succeeded\n- pay: failed\n- pay: unanswered\n" in summary["resume_prompt"]
    assert imported(saver, document, "again").format == "codetether"


@pytest.mark.parametrize("channel", CHANNELS)
def test_edits_and_removals_give_the_messages_that_the_graph_sees(memory, channel):
    graph = chain(state_with(channel), nothing=lambda state: None).compile(memory)
    for update in [
        [HumanMessage("a", id="a"), AIMessage("b", id="b"), HumanMessage("c", id="c")],
        [AIMessage("edited", id="b"), RemoveMessage("a")],
        Overwrite([HumanMessage("d", id="d")]),
        AIMessage("e"),
        [RemoveMessage("__remove_all__"), {"role": "user", "content": "f"}],
        "g",
    ]:
        seen = [message.content for message in graph.invoke({"messages": update}, config())["messages"]]
        assert [message["content"] for message in exported(memory, "agent-state")[0]["messages"]] == seen


def test_a_call_that_finished_in_a_failed_step_counts(memory):
    def broken(state):
        raise TimeoutError("the bank is down")

    builder = StateGraph(MessagesState).add_node(broken).add_edge(START, "broken").add_edge(START, "a_pay")
    builder.add_node("a_pay", lambda state: {"messages": [ToolMessage("paid", tool_call_id="1")]})
    with pytest.raises(TimeoutError):
        builder.compile(memory).invoke({"messages": ["Pay", call("pay", "1")]}, config() | {"max_concurrency": 1})
    summary = summarize(memory, "t")
    assert summary["actions"] == [{"name": "pay", "outcome": "succeeded"}]
    assert summary["errors"] == ["TimeoutError('the bank is down')"]


def test_a_sessions_plain_messages_and_pending_results(memory):
    calls = [{"id": name, "function": {"name": name, "arguments": '{"n": 1}'}} for name in "abcd"]
    saved = {"role": "tool", "tool_call_id": "a", "content": "é" * 150 + " Error\nhttp://a.example http://b.example,"}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": None, "tool_calls": calls}, saved]
    sessions = Sessions(memory)
    sessions.save("t", {"messages": messages})
    failed = {"toolCallId": "c", "toolName": "c", "result": {"success": False, "error": "Denied"}}
    sessions.save_pending("t", [saved, {"role": "tool", "tool_call_id": "b", "content": "ERROR"}, failed, 7])
    summary = summarize(memory, "t")
    assert [action["outcome"] for action in summary["actions"]] == ["failed", "succeeded", "failed", "unanswered"]
    assert summary["blockers"] == ["é" * 98 + "...", "Denied"]
    assert summary["current_browser_url"] == "http://a.example"
    assert exported(memory, "agent-state")[0]["messages"][1]["content"][0]["input"] == {"n": 1}


def test_a_graph_goes_on_from_an_agent_state(saver):
    original = sample("agent-state") | {"added": 1}
    imported(saver, original)
    question, asking, found, missing, remark, answer = Sessions(saver).load("t")["messages"]
    assert [type(m) for m in (question, remark, answer)] == [HumanMessage, HumanMessage, AIMessage]
    assert asking.content == "I will read both."
    assert [(c["id"], c["args"]) for c in asking.tool_calls] == [
        ("use-1", {"path": "a.txt"}),
        ("use-2", {"path": "b.txt"}),
    ]
    assert [(m.tool_call_id, m.status) for m in (found, missing)] == [("use-1", "success"), ("use-2", "error")]

    graph = chain(MessagesState, reply=lambda state: {"messages": [AIMessage("Bye.")]}).compile(saver)
    graph.invoke({"messages": [("user", "Thanks.")]}, config())
    document, _ = exported(saver, "agent-state")
    later = [{"role": "user", "content": "Thanks."}, {"role": "assistant", "content": "Bye."}]
    assert document.pop("updatedAt") > original.pop("updatedAt")
    assert document == original | {"messages": original["messages"] + later}

    graph.update_state(config(), {"messages": [found.model_copy(update={"content": "Edited."})]})
    assert exported(saver, "agent-state")[0]["messages"][2]["content"][0]["content"] == "Edited."


TEXT = st.sampled_from(["", "a", "b"])
BLOCK = st.one_of(
    st.fixed_dictionaries({"type": st.just("text"), "text": TEXT}, optional={"cache": st.booleans()}),
    st.fixed_dictionaries({"type": st.just("tool_use"), "id": TEXT, "name": TEXT, "input": st.just({"k": [1]})}),
    st.fixed_dictionaries(
        {"type": st.just("tool_result"), "toolUseId": TEXT, "content": TEXT}, optional={"isError": st.booleans()}
    ),
    st.fixed_dictionaries({"type": st.sampled_from(["thinking", "image", "later"]), "data": TEXT}),
)
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "system"]), "content": TEXT | st.lists(BLOCK, max_size=4)}
)


@settings(max_examples=60)
@given(st.lists(MESSAGE, max_size=4))
def test_any_messages_survive_being_live_langchain_messages(messages):
    with SQLSaver(":memory:") as saver:
        imported(saver, sample("agent-state") | {"messages": messages})
        sessions = Sessions(saver)
        state = sessions.load("t")
        assert all(type(m) in (HumanMessage, AIMessage, SystemMessage, ToolMessage) for m in state["messages"])
        sessions.save("t", state)
        assert exported(saver, "agent-state")[0]["messages"] == messages


def test_a_graphs_thread_as_an_agent_state_and_as_ralph(memory):
    usage = {"input_tokens": 5, "output_tokens": 2, "total_tokens": 7}
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {"n": 1}}
    messages = [
        SystemMessage("Be brief."),
        HumanMessage(["Look", {"type": "image_url", "image_url": {"url": "https://a.example/a.png"}}]),
        AIMessage([use], tool_calls=call("look", "1").tool_calls + call("look", "2").tool_calls, usage_metadata=usage),
        ToolMessage([{"type": "text", "text": "a cat"}], tool_call_id="1"),
        ToolMessage("blurred", tool_call_id="2", status="error"),
        AIMessage("A cat.", usage_metadata=usage),
    ]
    put(memory, {"messages": messages, "todos": [{"content": "Look", "status": "pending"}], "model": 3, "other": 1})
    document, notes = exported(memory, "agent-state")
    assert document["messages"] == [
        {"role": "user", "content": [{"type": "text", "text": "Look"}]},
        {"role": "assistant", "content": [use, use | {"id": "2"}]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "toolUseId": "1", "content": "a cat"},
                {"type": "tool_result", "toolUseId": "2", "content": "blurred", "isError": True},
            ],
        },
        {"role": "assistant", "content": "A cat."},
    ]
    assert [document[key] for key in ("sessionId", "systemPrompt", "turnCount", "totalTokensUsed")] == [
        "t",
        "Be brief.",
        1,
        14,
    ]
    assert [todo["content"] for todo in document["todos"]] == ["Look"]
    assert "'image_url'" in notes
    assert "dropped: 'model', 'other'" in notes
    imported(memory, document, "again")

    document, notes = exported(memory, "ralph")
    assert [document[key] for key in ("version", "prompt", "iteration", "last_summary")] == [1, "Look", 2, "A cat."]
    assert "model, working_dir, max_iterations" in notes
    imported(memory, document, "ralph")


def test_a_thread_without_messages_is_refused(memory):
    put(memory, {"n": 1})
    for format in ("ralph", "codetether", "agent-state"):
        with pytest.raises(RefusedError, match="has no"):
            exported(memory, format)


def test_a_thread_that_langgraph_js_wrote(database, kind):
    restore(STOCK, kind, database)
    with SQLSaver(database) as saver:
        live = values_at(saver, config("chat"))["messages"]
    names = [call["name"] for message in live for call in getattr(message, "tool_calls", [])]
    assert names
    assert exported(database, "codetether", "chat", accept_loss=True)[0]["completed_actions"] == names
    assert exported(database, "agent-state", "chat", accept_loss=True)[0]["messages"][0] == {
        "role": "user",
        "content": live[0].content,
    }
    written = exported(database, "rust", "chat", accept_loss=True)[0][0]["checkpoint"]["channel_values"]["messages"]
    assert [message["content"] for message in written] == [message.text for message in live]
