"""What each page says, through Flask's test client."""

import hashlib
import sys
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from fixtures.js.generate import STOCK
from fixtures.python.scenarios import AES_KEY, encrypting
from langgraph_compat import SQLSaver, import_archive
from langgraph_compat.thread.thread import KEY_VARIABLE
from langgraph_compat.ui import picture
from langgraph_compat.ui.text import link
from langgraph_compat.ui.thread_page import VIEWS
from tests.support import ROOT, goldens, js_goldens, official_saver, run_sql
from tests.support.agents import PROVIDERS, converse, stock_agent
from tests.support.graphs import chat_graph, talk, transcript_graph
from tests.support.savers import config, put
from tests.support.viewer import client_for, crawl, in_order, listed, visit

MARKUP = """<script>alert(1)</script><img src=x>"'{{7*7}}"""


@pytest.fixture(scope="module")
def client(samples):
    return client_for(samples)


def test_the_list_is_newest_first_and_its_filters_combine(database):
    import_archive(database, ROOT / "langgraph_compat" / "ui" / "samples.jsonl.gz")
    client = client_for(database)
    page = visit(client, "/")
    assert listed(page)[:4] == ["support-4821", "analysis-returns", "support-4819", "support-4807"]
    in_order(page.text, "Waiting The kettle from", "Needs approval for issue_refund", "Failed Where is", "TimeoutError")
    waiting = visit(client, page.urls("Waiting")[0])
    assert listed(waiting) == ["support-4821", "analysis-returns"]
    assert listed(visit(client, page.urls("Failed")[0])) == ["support-4819", "support-4771"]
    of_user = visit(client, page.urls("user_id u-1042")[0])
    assert listed(of_user) == ["support-4821", "support-4771"]
    assert listed(visit(client, of_user.urls("Failed")[0])) == ["support-4771"]
    assert listed(visit(client, waiting.urls("channel slack")[0])) == ["analysis-returns"]
    assert listed(visit(client, "/?q=NORWAY")) == ["support-4771"]
    assert "No threads match" in visit(client, "/?q=norway&status=finished").text


def test_what_a_run_waits_for_or_failed_with(client):
    waiting = visit(client, "/thread?id=analysis-returns")
    in_order(waiting.text, "Waiting for approval send_email", "quality@supplier.example", "In correspondent")
    in_order(waiting.text, "Open researcher → Done", "89 of 112", "Open correspondent → Waiting")
    assert "seasonal" not in waiting.text
    assert "Is it seasonal?" in visit(client, waiting.urls("fork")[0]).text
    in_order(visit(client, waiting.urls("Open researcher")[0]).text, "In researcher", "search_tickets Done", "112")
    failed = visit(client, "/thread?id=support-4819").text
    in_order(
        failed, "Failed in tools", "did not answer within 30 s", "track_parcel", "Assistant", "track_parcel Raised"
    )
    assert failed.endswith("tools track_parcel Failed")
    in_order(
        visit(client, "/thread?id=support-4807").text,
        "issue_refund Rejected",
        "77.0",
        "issue_refund Approved · Done",
        "6.25",
    )
    in_order(visit(client, "/thread?id=support-4755").text, "Next to run: tools", "find_order No result")
    in_order(visit(client, "/thread?id=support-4821").text, "Assistant", "issue_refund Waiting")


def test_a_checkpoint_opens_to_its_changes_state_and_writes(client):
    changes = visit(client, visit(client, "/thread?id=plan-winter-sale").urls("tools write_todos")[1])
    in_order(changes.text, "messages Changed 4 unchanged", "todos Changed", "removed", "pending", "added", "completed")
    state = visit(client, changes.urls("State")[0])
    in_order(state.text, "Plan the winter sale", "todos", "Count the stock", "About this checkpoint", "u-0007")
    assert "Paper filters" not in state.text
    in_order(visit(client, state.urls("Writes")[0]).text, "model", "messages", "Paper filters")
    assert "Paper filters" in visit(client, state.urls("Next")[0]).text


def test_storage_lists_the_largest_thread_first(client):
    while "Measuring" in (page := visit(client, "/storage")).text:
        pass
    in_order(page.text, "Threads 9 Checkpoints 91", "Largest threads", "analysis-returns 35", "channels", "messages")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_providers_calls_are_paired_with_their_results(sqlite_path, provider):
    with official_saver(sqlite_path) as saver:
        asked, called, result, answer = converse(stock_agent(saver, provider), 1)
    text = visit(client_for(sqlite_path), "/thread?id=t").text
    query = called.tool_calls[0]["args"]["query"]
    in_order(text, "User", asked.text, f"search Done query {query} {result.text[:50]}", "Assistant", answer.text[:50])
    assert (text.count("search Done"), text.count(f"query {query}")) == (1, 1)


def test_results_find_their_calls_among_repeated_ids_and_across_pages(sqlite_path):
    def call(number, call_id):
        return {"name": "look", "args": {"n": number}, "id": call_id}

    said = [ToolMessage("orphan", tool_call_id="0")]
    for number in range(2):
        said += [AIMessage("", tool_calls=[call(number, "0")]), ToolMessage(f"result {number}", tool_call_id="0")]
    said.append(AIMessage("", tool_calls=[call(n, str(n)) for n in range(100, 170)]))
    said += [ToolMessage(f"result {n}", tool_call_id=str(n), status="error") for n in reversed(range(100, 170))]
    with SQLSaver(sqlite_path) as saver:
        put(saver, {"messages": said})
    last = visit(client := client_for(sqlite_path), "/thread?id=t")
    in_order(last.text, *(f"look Error n {n} result {n}" for n in range(100, 170)))
    in_order(
        visit(client, last.urls("5 earlier")[0]).text, "Tool", "orphan", "n 0 result 0", "n 1 result 1", "71 later"
    )


def test_a_long_thread_and_a_large_message_make_small_pages(sqlite_path, monkeypatch):
    large = "<é> " * 1_250_000
    monkeypatch.setattr(picture, "ROWS_PER_PAGE", 25)
    with SQLSaver(sqlite_path) as saver:
        talk(graph := chat_graph(saver), 32, "long")
        graph.invoke({"messages": [("user", large)]}, config("large"))
    client = client_for(sqlite_path)
    for path in VIEWS.values():
        assert visit(client, f"{path}?id=large").size < 200_000
    whole = client.get(visit(client, "/thread?id=large").urls("Open all 5,000,000 characters")[0])
    assert (whole.mimetype, whole.text == large) == ("text/plain", True)
    page, opened = visit(client, "/thread?id=long"), set()
    assert "question 1 " not in page.text
    in_order(visit(client, page.urls("4 earlier messages")[0]).text, "question 1 ", "60 later messages")
    while True:
        opened |= {url for _, url in page.links if url.startswith("/thread/changes?id=long&ns=&checkpoint=")}
        assert len(page.links) < 110
        if not page.urls("↑ Earlier"):
            break
        page = visit(client, page.urls("↑ Earlier")[0])
    assert len(opened) == 96


def test_any_text_stays_text_and_every_link_leads_back_to_it(database):
    names = [MARKUP, "..", "a/b?c=d&e#f %2F+", " line\r\nbreak ", "\u202e🙂", ""]
    with SQLSaver(database) as saver:
        for number, name in enumerate(names):
            call = {"name": name, "args": {name: name}, "id": "1"}
            said = [
                HumanMessage(f"number {number} {name}\0"),
                AIMessage([{"type": name}], name=name, tool_calls=[call]),
            ]
            metadata = {"note": name, MARKUP: [MARKUP], "step": MARKUP, "source": MARKUP}
            root = put(saver, {"messages": said, name or "x": {name: name}}, config(name), metadata)
            saver.put_writes(root, [("__interrupt__", [{"value": name}])], MARKUP)
            put(saver, {"messages": said}, config(name, name or "x"), {"lc_agent_name": MARKUP})
    client = client_for(database)

    def follow(url):
        if "text=" in url or ("checkpoint=" in url and url.startswith("/thread/")):
            return "id=%3Cscript" in url
        return "status=" not in url and url.count("meta=") < 2 and "before=" not in url

    pages = crawl(client, follow=follow)
    for url, page in pages.items():
        if "text=" in url:
            assert (page.status_code, page.mimetype) == (200, "text/plain")
        else:
            assert "script" not in page.tags
            assert not {"\0", "\u202e"} & set(page.text)
    for number, name in enumerate(names):
        assert f"number {number}" in pages[link("/thread", id=name)].text
        assert any(f"number {number}" in pages[url].text for url in pages if "ns=" in url and "text=" not in url)
        [note] = pages[link("/thread", id=name)].urls("note")
        assert listed(pages[note]) == listed(pages["/"])[len(names) - 1 - number :][:1]
    assert f"number 0 {MARKUP}" in pages[link("/thread", id=MARKUP)].text
    assert MARKUP in visit(client, link("/thread", id=f"{MARKUP}!"), 404).text.replace("\\", "")


def every_view(client):
    """Each thread's latest checkpoint in each view, and the tip of each fork and subgraph."""
    pages = [visit(client, f"{path}?id={name}") for name in listed(visit(client, "/")) for path in VIEWS.values()]
    tips = {url for page in pages for _, url in page.links if url.startswith("/thread?") and "before=" not in url}
    return " ".join(page.text for page in (*pages, *(visit(client, url) for url in tips)))


@pytest.mark.parametrize("release", [goldens.RELEASES[0], goldens.CURRENT])
def test_an_official_savers_database_is_read_and_left_as_it_was(database, kind, release):
    goldens.restore(release, database)

    def contents():
        if kind == "sqlite":
            return hashlib.sha256(Path(database).read_bytes()).digest()
        return goldens.schema_of(database), goldens.rows_of(database)

    before, client = contents(), client_for(database)
    in_order(every_view(client), "Weather in Oslo?", "weather Done city Oslo")
    visit(client, "/storage")
    assert contents() == before


def test_threads_of_langgraph_js(database, kind):
    js_goldens.restore(STOCK, kind, database)
    text = every_view(client_for(database))
    assert all(words in text for words in ("Assistant", "Waiting for an answer", "Failed in"))


def test_no_stored_object_is_built(sqlite_path, tmp_path, monkeypatch):
    (tmp_path / "viewer_probe.py").write_text("import dataclasses\n@dataclasses.dataclass\nclass Box:\n  held: str")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(KEY_VARIABLE, AES_KEY.decode())
    with SQLSaver(sqlite_path, serde=encrypting()) as saver:
        put(saver, {"box": __import__("viewer_probe").Box("inside")})
    del sys.modules["viewer_probe"]
    in_order(every_view(client_for(sqlite_path)), "viewer_probe", "Box", "inside")
    assert "viewer_probe" not in sys.modules


def test_encrypted_threads_need_the_key(database, layout, monkeypatch):
    with SQLSaver(database, layout=layout, serde=encrypting()) as saver:
        talk(chat_graph(saver), 2, "list")
        talk(transcript_graph(saver), 2, "transcript")
    for key in None, "another key here":
        monkeypatch.setenv(KEY_VARIABLE, key) if key else monkeypatch.delenv(KEY_VARIABLE, raising=False)
        client = client_for(database)
        assert "question" not in every_view(client)
        for url in "/thread?id=list", "/thread?id=transcript", "/thread/state?id=list", "/?q=question":
            assert KEY_VARIABLE in visit(client, url).text, url
    monkeypatch.setenv(KEY_VARIABLE, AES_KEY.decode())
    client = client_for(database)
    assert listed(visit(client, "/?q=question+1")) == ["transcript", "list"]
    for name in "list", "transcript":
        in_order(visit(client, f"/thread?id={name}").text, "User", "question 0", "Assistant", "User", "question 1")


def test_a_bad_address_gets_advice(database):
    with SQLSaver(database) as saver:
        talk(chat_graph(saver), 1)
    client = client_for(database)
    for url, status, words in [
        ("/absent", 404, "no page"),
        ("/thread", 404, "names no thread"),
        ("/thread?id=absent", 404, "no thread 'absent'"),
        ("/thread?id=%00%ff", 404, "no thread"),
        ("/thread?id=t&ns=%00", 404, "no namespace"),
        ("/thread/state?id=t&checkpoint=%00", 404, "no checkpoint"),
        ("/thread?id=t&text=absent", 404, "no such value"),
        ("/thread?id=t&before=-1&rows=99999999999999999999", 200, "question 0"),
        ("/thread?id=t&before=99999999999999999999&rows=x", 200, "question 0"),
        ("/?status=lost", 400, "no status"),
        ("/?meta=user", 400, "KEY=VALUE"),
        ("/?after=%00", 400, "cursor"),
        ("/?q=%00", 200, "No threads match"),
    ]:
        assert words in visit(client, url, status).text, url


def test_an_empty_damaged_or_vanished_database(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        saver.setup()
        client = client_for(sqlite_path)
        assert "No threads yet" in visit(client, "/").text
        put(saver, {"messages": [HumanMessage("inner")]}, config("only a subgraph", "child:1"))
        talk(chat_graph(saver), 1)
    assert "inner" in visit(client, link("/thread", id="only a subgraph")).text
    run_sql(
        sqlite_path,
        "UPDATE checkpoints SET checkpoint = x'c1' WHERE checkpoint_id = (SELECT max(checkpoint_id) FROM checkpoints)",
    )
    assert len(listed(visit(client, "/"))) == 2
    damaged = visit(client, "/thread?id=t")
    assert "cannot be read" in damaged.text
    assert "question 0" in visit(client, damaged.urls("start")[0]).text
    Path(sqlite_path).unlink()
    assert all("does not exist" in visit(client, url, 503).text for url in ("/", "/storage", "/thread?id=t"))
    assert not Path(sqlite_path).exists()
