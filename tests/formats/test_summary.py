"""A summary says what is so, in each state that a stock agent can be left in."""

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import MessagesState
from langgraph.types import Command, interrupt

from fixtures.python.scenarios import chain, encrypting
from langgraph_compat import SQLSaver, summarize
from langgraph_compat.errors import RefusedError
from tests.support.graphs import talk, transcript_graph
from tests.support.savers import config
from tests.support.situations import DELEGATED, SITUATIONS, agent, decide, leave

OUTCOMES = {
    "finished": ["look succeeded"],
    "approval": ["look unanswered", "pay awaiting approval"],
    "raised": ["crash failed"],
    "rejected": ["pay rejected"],
    "edited": ["look succeeded"],
    "edited-raised": ["crash failed"],
    "sub-approval": ["task waiting"],
    "sub-raised": ["task failed"],
}


@pytest.mark.parametrize(
    ("kind", "deep", "options", "durability"),
    [
        ("sqlite", False, {}, "exit"),
        ("sqlite", True, {"layout": "js"}, "sync"),
        ("postgres", True, {"layout": "compact", "serde": encrypting()}, "sync"),
    ],
)
def test_each_state_of_a_stock_agent(make_database, kind, deep, options, durability):
    situations = SITUATIONS | (DELEGATED if deep else {})
    with SQLSaver(make_database(kind), **options) as saver:
        leave(agent(saver, deep), situations, durability=durability)
        found = {name: summarize(saver, name) for name in situations}
    for name, summary in found.items():
        prompt, status = summary["resume_prompt"], situations[name][2]
        assert summary["status"] == status
        if name in OUTCOMES:
            assert [f"{action['name']} {action['outcome']}" for action in summary["actions"]] == OUTCOMES[name]
        assert ("without asking the user" in prompt) == (status == "failed")
        assert ("stopped before it finished" in prompt) == (status == "unfinished")
        assert (
            ("Final answer:\nAll done" in prompt) == (summary["next_intended_action"] is None) == (status == "finished")
        )
    assert (
        "In tools [crash {\"amount\": 1}]: TimeoutError('the bank is down')" in found["edited-raised"]["resume_prompt"]
    )
    assert "do not make it again" in found["rejected"]["resume_prompt"]
    if deep:
        assert '- In clerk > HumanInTheLoopMiddleware.after_model: {"action' in found["sub-approval"]["resume_prompt"]
        assert "- In clerk > tools [gamble " in found["sub-raised"]["resume_prompt"]


@pytest.mark.parametrize(("request_", "outcome"), [("pay", "awaiting approval"), ("delegate pay", "failed")])
def test_an_answer_that_the_review_could_not_take_approves_nothing(request_, outcome):
    with SQLSaver(":memory:") as saver:
        graph = agent(saver, deep=True)
        graph.invoke({"messages": [f"Please: {request_}"]}, config())
        with pytest.raises(ValueError, match="Number of human decisions"):
            graph.invoke(Command(resume={"decisions": []}), config())
        summary = summarize(saver, "t")
    assert (summary["status"], [action["outcome"] for action in summary["actions"]]) == ("failed", [outcome])
    assert "get it again" in summary["resume_prompt"] and "without asking" not in summary["resume_prompt"]


def test_a_rejection_that_only_the_answer_marks():
    def review(state):
        reason = interrupt("ok?")["decisions"][0]["message"]
        return {"messages": [ToolMessage(reason, tool_call_id="1", status="error")]}

    with SQLSaver(":memory:") as saver:
        graph = chain(MessagesState, review=review).compile(saver)
        graph.invoke(
            {"messages": ["Pay", AIMessage("", tool_calls=[{"name": "pay", "args": {}, "id": "1"}])]}, config()
        )
        graph.invoke(decide("reject", message="No"), config())
        assert summarize(saver, "t")["actions"] == [{"name": "pay", "outcome": "rejected"}]


def test_an_encrypted_transcript_needs_the_key(sqlite_path):
    with SQLSaver(sqlite_path, serde=encrypting()) as saver:
        talk(transcript_graph(saver), 2)
        assert summarize(saver, "t")["latest_request"] == saver.get_messages("t")[2]["text"] == "question 1"
    with pytest.raises(RefusedError, match="encrypted"):
        summarize(sqlite_path, "t")
