"""What real agents store beside plain text reaches `get_messages`, the commands and `summary`."""

import asyncio
import base64
import random
from itertools import pairwise
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.errors import InvalidUpdateError
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Overwrite, interrupt
from pydantic import BaseModel, ValidationError

from fixtures.python.scenarios import chain, encrypting, thread
from langgraph_compat import SQLSaver, summarize
from tests.support import goldens
from tests.support.agents import PROVIDERS, stock_agent
from tests.support.cli import run
from tests.support.savers import config, put
from tests.support.situations import TOOLS, ObedientModel, agent, decide, look

T = config()
PICTURE = base64.b64encode(random.Random(0).randbytes(750_000)).decode()


class Replies(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


@pytest.fixture
def saver(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        yield saver


def side_by_side(schema, saver, **nodes):
    builder = StateGraph(schema)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder.compile(saver)


def test_a_deep_agents_changes_are_those_of_its_values(saver, sqlite_path):
    def changes(update):
        graph.update_state(T, update)
        return run("diff", sqlite_path, "t").out

    graph, file = agent(saver, deep=True), {"content": "one\ntwo\nthree", "encoding": "utf-8"}
    graph.invoke({"messages": ("user", "Please: pay"), "files": {"/a.md": file, "/b.md": file}}, T)
    assert [message["text"] for message in saver.get_messages("t")] == ["Please: pay", "I will try."]
    assert saver.get_thread("t").title == "Please: pay"
    edited = changes({"files": {"/a.md": file | {"content": "one\n2\nthree"}}})
    assert "/a.md (changed)\n    @@ -1,3 +1,3 @@\n     one\n    -two\n    +2\n     three\n" in edited
    assert "/a.md (removed)" in changes({"files": {"/a.md": None}})
    assert list(run("show", sqlite_path, "t", "--json").json["values"]["files"]) == ["/b.md"]
    removed = changes({"messages": [RemoveMessage(saver.get_messages("t")[-1]["id"])]})
    assert "  - ai: I will try." in removed and "remove:" not in removed


def test_an_overwrite_discards_the_other_writes_of_its_paused_step(saver):
    writers = {"a": lambda _: {"messages": Overwrite([AIMessage("only")])}, "b": lambda _: {"messages": ["lost"]}}
    graph = side_by_side(MessagesState, saver, **writers, c=lambda _: interrupt("go?"))
    graph.invoke({"messages": ["hi"]}, T)
    assert [m["text"] for m in saver.get_messages("t")] == [m.text for m in graph.get_state(T).values["messages"]]


def test_an_error_beside_an_interrupt_is_shown(saver, sqlite_path):
    with pytest.raises(ZeroDivisionError):
        side_by_side(MessagesState, saver, a=lambda _: interrupt("go?"), b=lambda _: 1 / 0).invoke(
            {"messages": ["hi"]}, T
        )
    info = saver.get_thread("t")
    assert (info.status, len(info.interrupts), [error["node"] for error in info.errors]) == ("interrupted", 1, ["b"])
    assert all("ZeroDivisionError" in run(command, sqlite_path, "t").out for command in ("show", "history", "summary"))


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_run_that_raised_outside_any_node_has_failed(saver, sqlite_path, durability):
    class Plain(TypedDict):
        total: int

    class Checked(BaseModel):
        total: int

    with pytest.raises(InvalidUpdateError):
        both = side_by_side(Plain, saver, a=lambda _: {"total": 1}, b=lambda _: {"total": 2})
        both.invoke({"total": 0}, config("both"), durability=durability)
    with pytest.raises(ValidationError):
        invalid = chain(Checked, a=lambda _: {"total": "many"}, b=lambda _: {}).compile(saver)
        invalid.invoke({"total": 0}, config("invalid"), durability=durability)
    errors = {info.thread_id: info.errors[0]["error"] for info in saver.list_threads(status="failed")}
    assert "only one value per step" in errors["both"] and "total" in errors["invalid"]
    assert "only one value per step" in run("show", sqlite_path, "both").out
    both.invoke({"total": 0}, config("invalid"), interrupt_before=["a"])
    assert saver.get_thread("invalid").status == "unfinished"


@pytest.mark.parametrize("release", ["langgraph-0.2.60", "langgraph-0.2.76", "langgraph-0.4.10"])
def test_a_pause_from_before_interrupts_had_ids(sqlite_path, release):
    with SQLSaver(goldens.restore(release, sqlite_path), serde=encrypting()) as saver:
        [info], writes = saver.list_threads(status="interrupted"), saver.get_tuple(thread("interrupts")).pending_writes
        [[stored]] = [
            value if isinstance(value, list) else [value] for _, channel, value in writes if channel == "__interrupt__"
        ]
        assert [(stop["id"], stop["node"]) for stop in info.interrupts] == [(stored.id, *info.next)]


def test_each_providers_usage_and_model(saver):
    for provider in PROVIDERS:
        last = stock_agent(saver, provider).invoke({"messages": ["hi"]}, config(provider))["messages"][-1]
        first, *_, found = saver.get_messages(provider)
        assert (found["usage"], found["model"]) == (last.usage_metadata, last.response_metadata["model_name"])
        assert (first["usage"], first["model"], found["additional_kwargs"]) == (None, None, last.additional_kwargs)


def test_reasoning_citations_refusals_images_and_artifacts(saver, sqlite_path):
    source = {"url": "https://example.org", "title": "Sky"}
    anthropic = [
        {"type": "thinking", "thinking": "hm", "signature": "x"},
        {"type": "text", "text": "The sky "},
        {"type": "text", "text": "is blue.", "citations": [{"type": "web_search_result_location", **source}]},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}},
        {"type": "image", "mime_type": "image/svg+xml", "base64": "PHN2Zy8+"},
        {"type": "text", "text": "See?"},
    ]
    openai = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "text", "text": "Blue.", "annotations": [{"type": "url_citation", **source}]},
    ]
    grounding = {"grounding_chunks": [{"web": {"uri": source["url"], "title": "Sky"}}]}
    chat = [
        SystemMessage("Be brief."),
        HumanMessage("Today is Monday.", additional_kwargs={"hide_from_ui": True}),
        HumanMessage([{"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{PICTURE}"}}, "Why?"]),
        AIMessage(anthropic),
        AIMessage(openai),
        AIMessage([{"type": "thinking", "thinking": "hm"}], response_metadata={"grounding_metadata": grounding}),
        AIMessage("", additional_kwargs={"refusal": "I cannot."}),
        ToolMessage("2 rows", tool_call_id="1", artifact={"rows": [1, 2]}),
    ]
    put(saver, {"messages": chat})
    found = saver.get_messages("t")
    assert [message["hidden"] for message in found] == [True, True] + [False] * 6
    assert [(m["reasoning"], m["citations"]) for m in found[3:6]] == [("hm", [source | {"cited_text": None}])] * 3
    assert [block["type"] for block in found[3]["blocks"]] == ["reasoning", "text", "image", "other", "text"]
    assert (found[3]["text"], found[2]["blocks"][0]["base64"]) == ("The sky is blue.\nSee?", PICTURE)
    assert (found[6]["refusal"], found[7]["artifact"]) == ("I cannot.", {"rows": [1, 2]})
    assert [info.title for info in saver.list_threads(search="sky is blue")] == ["Why?"]
    assert "  The sky is blue.\n  [image]\n" in run("messages", sqlite_path, "t").out
    assert len(run("show", sqlite_path, "t").out) < 3000 and PICTURE in run("show", sqlite_path, "t", "--whole").out
    put(saver, {"messages": chat, "title": "About the sky"}, config("named"))
    assert saver.get_thread("named").title == "About the sky"


def test_a_title_is_found_as_the_list_shows_it(saver):
    image = {"type": "image", "mime_type": "image/png", "base64": "AAAA"}
    for name, content in {"image": ["Compare", image, "with this"], "lines": "Compare\n\n  with this"}.items():
        agent(saver).invoke({"messages": [HumanMessage(content)]}, config(name))
    assert [info.title for info in saver.list_threads(search="Compare with this")] == ["Compare with this"] * 2
    assert saver.list_threads(search="Comparewith") == saver.list_threads(search="this with") == []
    assert summarize(saver, "image")["original_objective"] == "Compare\nwith this"


def test_a_reply_or_a_result_is_not_taken_for_what_middleware_wrote(saver):
    @tool
    def log() -> str:
        """Reads the log."""
        return "User rejected the tool call at noon."

    call = AIMessage("", tool_calls=[{"name": "log", "args": {}, "id": "1"}])
    model = Replies(messages=iter([call, "Here is a summary of the conversation to date: one rejection."]))
    create_agent(model, [log], name="summary", checkpointer=saver).invoke({"messages": ["Sum up."]}, T)
    found = saver.get_messages("t")
    assert [message["hidden"] for message in found] == [False] * 4
    assert (found[1]["reviews"], found[2]["outcome"]) == ({}, "succeeded")


def test_a_functions_error_is_listed_once(saver):
    @task
    def fetch(key):
        raise KeyError(key)

    @entrypoint(checkpointer=saver)
    def flow(key):
        return fetch(key).result()

    with pytest.raises(KeyError):
        flow.invoke("k", T)
    assert saver.get_thread("t").errors == [{"error": "KeyError('k')", "node": "flow"}]


def test_a_call_with_invalid_arguments_is_shown_and_found(saver, sqlite_path):
    broken = {"name": "pay", "args": '{"amount": five', "id": "1", "error": "not JSON"}
    graph = chain(MessagesState, model=lambda _: {"messages": [AIMessage("", invalid_tool_calls=[broken])]})
    graph.compile(saver).invoke({"messages": ["Pay"]}, T)
    agent(saver).invoke({"messages": ["Please: look"]}, config("sound"))
    assert saver.get_messages("t")[-1]["invalid_tool_calls"] == [broken]
    assert saver.list_threads(search="five") == saver.list_threads(unanswered=True) == [saver.get_thread("t")]
    assert [info["thread_id"] for info in run("threads", sqlite_path, "--unanswered", "--json").json] == ["t"]
    assert all(
        "invalid arguments" in run(command, sqlite_path, "t").out for command in ("messages", "history", "summary")
    )
    assert summarize(saver, "t")["final_answer"] is None


@pytest.mark.parametrize(
    ("layout", "options"),
    [("python", {}), ("js", {}), ("python", {"edit_notice": None}), ("python", {"interrupt_mode": "per_call"})],
)
def test_each_decision_and_the_arguments_that_ran(sqlite_path, layout, options):
    ran = {"name": "pay", "args": {"amount": 1}}
    decisions = [
        decide("approve"),
        decide("edit", edited_action=ran),
        decide("reject"),
        decide("respond", message="ok"),
    ]
    with SQLSaver(sqlite_path, layout=layout) as saver:
        review = HumanInTheLoopMiddleware({"pay": True}, **options)
        graph = create_agent(ObedientModel(), TOOLS, middleware=[review], checkpointer=saver)
        for decision in decisions:
            graph.invoke({"messages": ["Please: look pay"]}, T)
            graph.invoke(
                Command(resume=decision.resume["decisions"][0]) if "interrupt_mode" in options else decision, T
            )
        found = saver.get_messages("t")
        assert [list(message["reviews"].values()) for message in found if message["tool_calls"]] == [
            [{"decision": kind, "executed": ran if kind == "edit" else None}]
            for kind in ("approve", "edit", "reject", "respond")
        ]
        outcomes = [(message["decision"], message["outcome"]) for message in found if message["name"] == "pay"]
        assert outcomes == [
            ("approve", "succeeded"),
            ("edit", "succeeded"),
            ("reject", "rejected"),
            ("respond", "answered by a person"),
        ]
        assert all(saver.get_messages("t", before=b["id"], limit=1) == [a] for a, b in pairwise(found))
    assert 'decision: edit, to pay {"amount": 1}' in run("messages", sqlite_path, "t").out


@pytest.mark.parametrize("handle_errors", [True, "Try again."])
def test_structured_output_is_the_final_answer(saver, handle_errors):
    class Total(BaseModel):
        amount: int

    calls = [{"name": "Total", "args": {"amount": amount}, "id": str(amount)} for amount in ("many", 5)]
    model = Replies(messages=iter(AIMessage("", tool_calls=[call]) for call in calls))
    strategy = ToolStrategy(Total, handle_errors=handle_errors)
    create_agent(model, response_format=strategy, checkpointer=saver).invoke({"messages": ["How much?"]}, T)
    summary = summarize(saver, "t")
    assert [action["outcome"] for action in summary["actions"]] == ["failed", "succeeded"]
    assert (summary["status"], summary["final_answer"], len(summary["blockers"])) == ("finished", '{"amount": 5}', 1)
    found = saver.get_messages("t")
    assert [message["outcome"] for message in found] == [None, None, "failed", None, "succeeded"]
    assert saver.get_messages("t", before=found[3]["id"], limit=1) == [found[2]]


def test_a_call_beside_the_structured_response_is_no_failed_validation(saver):
    class Total(BaseModel):
        amount: int
        currency: str

    looks = [{"name": "look", "args": {"amount": 5}, "id": name} for name in "ab"]
    total = {"name": "Total", "args": {"amount": 5, "currency": "EUR"}, "id": "c"}
    model = Replies(messages=iter([AIMessage("", tool_calls=looks[:1]), AIMessage("", tool_calls=[total, looks[1]])]))
    create_agent(model, [look], response_format=ToolStrategy(Total), checkpointer=saver).invoke({"messages": ["?"]}, T)
    assert [action["outcome"] for action in summarize(saver, "t")["actions"]] == ["succeeded"] * 3


@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_a_call_that_finished_before_a_cancellation_stays_succeeded(saver, sqlite_path, durability):
    @tool
    async def hang(amount: int) -> str:
        """Never returns."""
        await asyncio.Event().wait()

    graph = create_agent(ObedientModel(), [look, hang], checkpointer=saver)

    async def consume():
        async for update in graph.astream(
            {"messages": ["Please: look hang"]}, T, stream_mode="updates", durability=durability
        ):
            if "tools" in update:
                asyncio.get_running_loop().call_later(0.1, running.cancel)

    with pytest.raises(asyncio.CancelledError):
        await (running := asyncio.create_task(consume()))
    expected = [{"name": "look", "outcome": "succeeded"}, {"name": "hang", "outcome": "unanswered"}]
    assert summarize(saver, "t")["actions"] == expected
    await graph.ainvoke({"messages": ["Never mind"]}, T, durability=durability)
    assert summarize(saver, "t")["actions"] == expected
    assert "look (success)" in run("history", sqlite_path, "t").out
    assert [info.thread_id for info in saver.list_threads(unanswered=True)] == ["t"]
