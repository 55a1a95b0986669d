"""What a thread's pages show of messages, reviews, files and stops."""

from base64 import b64decode
from contextlib import suppress

import pytest
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from fixtures.python.scenarios import chain, encrypting
from langgraph_compat import SQLSaver
from langgraph_compat.thread.thread import KEY_VARIABLE
from langgraph_compat.ui import picture, thread_page
from tests.support import echoing, situations
from tests.support.graphs import chat_graph, talk
from tests.support.savers import config, put
from tests.support.situations import decide
from tests.support.viewer import client_for, in_order, visit
from tests.ui.threads import PIXEL, forked_and_paused, rich_messages


def test_each_part_of_a_message_is_shown_in_its_place(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        put(saver, {"messages": rich_messages()})
    page = visit(client := client_for(sqlite_path), "/thread?id=t")
    in_order(
        page.text,
        *("User", "before after", "Reasoning pondering One sentence. plot Done n 1", "image/svg+xml"),
        *("Artifact rows 77", "Meanwhile. 1 citation url https://example.org/a title A cited_text quoted", "13"),
        *('plot Invalid arguments {"n": not JSON', "t-9", "The model refused I cannot."),
    )
    assert "PHN2Zy8+" * 10 not in page.text + visit(client, "/thread/state?id=t").text
    html = client.get("/thread?id=t").text
    assert (html.count('alt="An image'), html.count('<details class="aside">')) == (1, 7)
    in_order(html, "before</div>", 'alt="An image', "after</div>")
    [image] = [client.get(url) for label, url in page.links if not label and "/image?" in url]
    assert (image.mimetype, image.data) == ("image/png", b64decode(PIXEL))


def test_an_image_that_was_summarized_away_is_still_served(sqlite_path):
    asked = HumanMessage([{"type": "image", "mime_type": "image/png", "base64": PIXEL}], id="1")
    shorter = [RemoveMessage("1"), HumanMessage("In short.", name="summary")]
    with SQLSaver(sqlite_path) as saver:
        chain(MessagesState, cut=lambda _: {"messages": shorter}).compile(saver).invoke({"messages": [asked]}, config())
    page = visit(client := client_for(sqlite_path), "/thread?id=t")
    [url] = [url for _, url in page.links if "/image?" in url]
    assert client.get(url).data == b64decode(PIXEL)
    assert "no such image" in visit(client, f"{url}0", 404).text


def test_a_reviewers_decision_and_the_arguments_that_ran(database):
    edit = decide("edit", edited_action={"name": "pay", "args": {"amount": 3}})
    expected = {
        "approved": (decide("approve"), "pay Approved · Done amount 5 paid 5"),
        "edited": (edit, "pay Edited · Done amount 3 Before the edit, the model asked for pay amount 5"),
        "rejected": (decide("reject", message="Too much"), "pay Rejected amount 5"),
        "answered": (decide("respond", message="I paid cash"), "pay Answered by a person amount 5"),
    }
    with SQLSaver(database) as saver:
        situations.leave(situations.agent(saver), {name: ("pay", [one[0]], None) for name, one in expected.items()})
    client = client_for(database)
    for name, (_, words) in expected.items():
        assert words in visit(client, f"/thread?id={name}").text


def test_the_whole_conversation_has_a_mark_where_it_was_summarized(database):
    with SQLSaver(database) as saver:
        echoing.talk(echoing.summarizing(saver), range(4))
    text = visit(client_for(database), "/thread?id=t").text.partition("Lineage ↓")[2]
    in_order(text, *echoing.said(range(4)))
    in_order(text, "not in the state question 0.", "Summarized here", "Summary", "in short", "question 3.")
    assert (text.count("Summarized here"), text.count("Trimmed here")) == (1, 0)


@pytest.mark.parametrize("layout", ["python", "js"])
def test_a_deep_agents_summary_is_marked_though_its_messages_stay(sqlite_path, layout):
    from deepagents import create_deep_agent
    from deepagents.backends import StateBackend
    from deepagents.middleware.summarization import SummarizationMiddleware

    model, limits = FakeListChatModel(responses=["in short"]), {"trigger": ("messages", 6), "keep": ("messages", 1)}
    with SQLSaver(sqlite_path, layout=layout) as saver:
        shorten = SummarizationMiddleware(model, backend=StateBackend(), **limits)
        echoing.talk(create_deep_agent(echoing.EchoModel(), middleware=[shorten], checkpointer=saver), range(4))
    text = visit(client_for(sqlite_path), "/thread?id=t").text
    in_order(text, *echoing.said(range(3)), "Summarized here", "in short", *echoing.said([3]))
    assert "not in the state" not in text


def test_a_call_that_ran_before_a_new_input_dropped_its_step(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        graph = situations.agent(saver)
        with suppress(TimeoutError):
            graph.invoke({"messages": ["Please: look crash"]}, config() | {"max_concurrency": 1})
        graph.invoke({"messages": ["Never mind"]}, config())
    text = visit(client_for(sqlite_path), "/thread?id=t").text
    in_order(text, "look Done, but its result was discarded", "crash Raised", "bank is down", "Never mind")


def test_a_deep_agents_files_differ_line_by_line(sqlite_path, layout):
    with SQLSaver(sqlite_path, layout=layout) as saver:
        forked_and_paused(saver)
    page = visit(client := client_for(sqlite_path), "/thread?id=t")
    written, edited = (visit(client, page.urls(f"tools {name}_file")[0]).text for name in ("write", "edit"))
    in_order(written, "/plan.md Added", "+mix +bake", "messages")
    in_order(edited, "/plan.md Changed", "mix -bake +fry", "messages Changed", "unchanged")
    assert "delta channel" not in edited + visit(client, "/thread/state?id=t").text


def asking_and_raising(saver):
    def fail(state):
        raise TimeoutError("the bank is down")

    builder = StateGraph(MessagesState).add_node("ask", lambda state: interrupt("Go on?")).add_node(fail)
    graph = builder.add_edge(START, "ask").add_edge(START, "fail").compile(saver)
    with suppress(TimeoutError):
        graph.invoke({"messages": [("user", "hello")]}, config() | {"max_concurrency": 1})


def test_an_error_beside_an_interrupt(database):
    with SQLSaver(database) as saver:
        asking_and_raising(saver)
    client = client_for(database)
    in_order(visit(client, "/?q=BANK+is").text, "Waiting hello", "Asks: Go on?", "the bank is down")
    in_order(visit(client, "/thread?id=t").text, "Failed in fail", "bank is down", "Waiting for an answer Go on?")


def test_an_encrypted_thread_says_so_and_what_to_set(database, monkeypatch):
    with SQLSaver(database, serde=encrypting()) as saver:
        asking_and_raising(saver)
        talk(chat_graph(saver), 1, "finished")
    for key in "", "another key here":
        monkeypatch.setenv(KEY_VARIABLE, key)
        client = client_for(database)
        rows, page = visit(client, "/").text, visit(client, "/thread?id=t").text
        assert rows.count(f"is encrypted{', and this key does not open it' if key else ''}. Set {KEY_VARIABLE}") == 2
        in_order(
            page, "Waiting for an answer This is encrypted", "does not open it" if key else ". Start", KEY_VARIABLE
        )
        assert not any(word in rows + page for word in ("null", "Unreadable"))


def test_moving_through_the_lineage_keeps_the_place_in_the_conversation(sqlite_path, monkeypatch):
    monkeypatch.setattr(picture, "ROWS_PER_PAGE", 6)
    monkeypatch.setattr(thread_page, "MESSAGES_PER_PAGE", 4)
    with SQLSaver(sqlite_path) as saver:
        talk(chat_graph(saver), 6)
    page = visit(client := client_for(sqlite_path), "/thread?id=t")
    for label in "earlier messages", "↑ Earlier":
        page = visit(client, page.urls(label)[0])
    in_order(page.text, "4 earlier", "question 2", "question 3", "4 later")
    assert visit(client, page.urls("later messages")[0]).urls("↓ Later")
    for label in "reply", "Conversation":
        page = visit(client, page.urls(label)[-1])
    in_order(page.text, "Step 10", "4 earlier", "question 2", "question 3")


def test_a_visit_to_a_subagent_keeps_the_place_too(samples):
    page = visit(client := client_for(samples), "/thread?id=analysis-returns&before=3")
    inside = visit(client, page.urls("researcher")[-1])
    assert "112 tickets" in inside.text
    assert all("before=3" in url for url in inside.urls("input") if "&ns=&" in url)
    assert "later messages" in visit(client, inside.urls("fork")[0]).text
