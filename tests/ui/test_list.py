"""Finding threads in the list, its paging, and its figures."""

import re
import shlex
import time
from html import unescape
from urllib.parse import urlsplit

import pytest
from langchain_core.messages import HumanMessage

from fixtures.python.scenarios import encrypting
from langgraph_compat import SQLSaver
from langgraph_compat.thread.thread import KEY_VARIABLE
from langgraph_compat.ui import overview, tally
from tests.support import run_sql
from tests.support.cli import run
from tests.support.proxy import Proxy
from tests.support.savers import config, put
from tests.support.viewer import client_for, in_order, listed, visit


def say(saver, thread_id, text="hay", **metadata):
    return put(saver, {"messages": [HumanMessage(text)]}, config(thread_id), metadata)


def walk(client, url):
    pages = [visit(client, url)]
    while older := pages[-1].urls("→"):
        pages.append(visit(client, older[0]))
    return pages


def test_a_search_gives_ids_first_and_each_thread_once(database, monkeypatch):
    with SQLSaver(database) as saver:
        for name, text in ("a_1", "hay"), ("a_2", "see a_1"), ("x", "see a_1"), ("a_3", "hay"), ("ab", "hay"):
            say(saver, name, text, user_id=name[-1])
        say(saver, "y", "A_")
        saver.update_thread("ab", title="Winter sale")
    client = client_for(database)
    for size in 1, 2, 3, 40:
        monkeypatch.setattr(overview, "THREADS_PER_PAGE", size)
        assert [name for page in walk(client, "/?q=+a_+") for name in listed(page)] == ["a_3", "a_2", "a_1", "y", "x"]
    assert listed(visit(client, "/?q=a_1")) == ["a_1", "x", "a_2"]
    assert listed(visit(client, "/?q=a_&meta=user_id=2")) == ["a_2"]
    assert listed(visit(client, "/?q=winter")) == ["ab"]


def test_stray_spaces_are_dropped_and_a_mistake_gets_a_hint(samples):
    client = client_for(samples)
    found = visit(client, "/?q=+norway+&meta=+user_id+=+u-1042+&status=failed+&run=")
    assert listed(found) == ["support-4771"]
    assert listed(visit(client, "/?unanswered=true&status=unfinished")) == ["support-4755"]
    for query, status, hint in [
        ("meta=user_id:u-1042", 400, "Write KEY=VALUE"),
        ("meta=step=1", 400, "describes a checkpoint"),
        ("status=waiting", 400, "Choose finished, interrupted"),
        ("meta=userid=u-1042", 200, "Did you mean user_id?"),
    ]:
        response = client.get(f"/?q=norway&{query}&meta=channel=web")
        assert response.status_code == status
        in_order(response.text, 'name="q" value="norway"', 'value="channel=web"', 'id="hint"', hint, "</form>")
    assert '<input name="meta" value="user_id:1"' in client.get("/?meta=user_id:1").text


@pytest.mark.parametrize("url", ["/", "/?q=hay", "/?meta=user_id=1"])
def test_pages_count_the_results_and_lead_both_ways(sqlite_path, monkeypatch, url):
    monkeypatch.setattr(overview, "THREADS_PER_PAGE", 3)
    monkeypatch.setattr(overview, "TALLY_SECONDS", 60)
    with SQLSaver(sqlite_path) as saver:
        for number in range(7):
            say(saver, str(number), user_id=1)
    pages = walk(client := client_for(sqlite_path), url)
    assert ["".join(listed(page)) for page in pages] == ["654", "321", "0"]
    page = pages[-1]
    for names, first, last in ("321", 4, 6), ("654", 1, 3):
        page = visit(client, page.urls("Previous")[0])
        assert ("".join(listed(page)), f"{first}\u2013{last} of 7 threads" in page.text.replace("~", "")) == (
            names,
            True,
        )
    assert not page.urls("Previous")


def test_a_long_search_goes_on_by_itself_past_an_unreadable_thread(sqlite_path, monkeypatch):
    monkeypatch.setattr(overview, "SEARCH_SECONDS", 0)
    with SQLSaver(sqlite_path) as saver:
        for number in range(70):
            say(saver, str(number), "hay" if number else "needle")
    with SQLSaver(sqlite_path, serde=encrypting()) as saver:
        say(saver, "sealed")
    client = client_for(sqlite_path)
    [further] = re.findall('content="0; url=(.*?)"', client.get("/?q=needle").text)
    page = visit(client, unescape(further))
    assert listed(page) == ["0"]
    in_order(page.text, "passed over 1 thread", KEY_VARIABLE)


def test_title_owner_pin_and_run(database):
    with SQLSaver(database) as saver:
        for name in "pinned", "running", "stopped", "abandoned", "plain":
            say(saver, name, a=1, b=2, c=3, d=4, user_id=name)
        saver.update_thread("pinned", title="Refund", pinned=True)
    for name, state, expiry in ("running", "running", 9e9), ("stopped", "stopped", 9e9), ("abandoned", "running", None):
        claim(database, name, state, expiry)
    page = visit(client := client_for(database), "/")
    in_order(page.text, "Refund Pinned", "user_id pinned", "hay Abandoned", "hay Stopped", "hay Running")
    assert listed(visit(client, "/?pinned=true")) == ["pinned"]
    for name in "running", "stopped", "abandoned":
        assert listed(visit(client, f"/?run={name}")) == [name]
        assert f"{name.capitalize()} {name} Active" in visit(client, f"/thread?id={name}").text
    assert listed(visit(client, "/?run=stopped&q=running")) == []


def claim(database, thread_id, state, expiry):
    expiry = expiry or time.time() - 0.01
    run_sql(
        database,
        "INSERT INTO compat_runs (thread_id, slot, token, kind, state, since, expires_at, yields_at) "
        f"VALUES ('{thread_id}', '', '0', 'input', '{state}', '', {expiry}, {expiry})",
    )


@pytest.fixture
def kept_for_ever(monkeypatch):
    monkeypatch.setattr(tally, "_CHEAP", 0)
    monkeypatch.setattr(tally, "_KEEP_FACTOR", 10**9)


@pytest.mark.usefixtures("kept_for_ever")
def test_a_kept_count_shows_its_age_and_never_contradicts_the_list(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        saver.put_writes(say(saver, "t"), [("__error__", "down")], "task")
        client = client_for(sqlite_path)
        while not re.search("Failed ~?1", visit(client, "/").text):
            pass
        saver.delete_thread("t")
    in_order(visit(client, "/?status=failed").text, "Failed 0 ", "No threads match")
    in_order(visit(client, "/").text, "Failed ~1 ", "as counted", " ago")


@pytest.mark.usefixtures("kept_for_ever")
def test_a_database_that_is_gone_is_a_503_whatever_was_kept(postgres_url):
    with SQLSaver(postgres_url) as saver:
        say(saver, "t")
    with Proxy(urlsplit(postgres_url).port) as proxy:
        client = client_for(proxy.url(postgres_url))
        while "Measuring" in visit(client, "/storage").text:
            pass
        assert "ago , and may have changed since" in visit(client, "/storage").text
    in_order(visit(client, "/storage", 503).text, "did not answer", "Check that the database is up", "Reload")
    assert client.get("/api/threads").json["status"] == 503


def test_a_suggested_command_runs_as_copied(kind, make_database, tmp_path):
    is_postgres = kind == "postgres"
    database = make_database(kind).replace("@", ":hunter2@") if is_postgres else str(tmp_path / "it's here.db")
    with SQLSaver(database, schema=(schema := "a b" if is_postgres else None)) as saver:
        say(saver, "-t 1")
    client = client_for(database, schema)
    while "Measuring" in (storage := visit(client, "/storage").text):
        pass
    errors = [visit(client, url, 404).text for url in ("/thread?id=absent", "/thread?id=-t+1&checkpoint=absent")]
    commands = [*re.findall("langgraph-compat prune .*--dry-run", storage), *(text.split("`")[1] for text in errors)]
    results = [run(*shlex.split(command)[1:]) for command in commands]
    assert [result.status for result in results] == [0, 0, 0]
    assert "-t 1" in results[1].out
    assert {("hunter2" in text, "PGPASSWORD" in text) for text in (storage, *errors)} == {(False, is_postgres)}
