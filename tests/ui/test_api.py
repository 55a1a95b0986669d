"""The JSON routes. Each answer is checked against the description that the viewer serves."""

import json
from dataclasses import asdict
from datetime import datetime

import pytest
from jsonschema import Draft202012Validator

from fixtures.js.generate import STOCK
from fixtures.python.scenarios import AES_KEY, encrypting
from langgraph_compat import SQLSaver
from langgraph_compat.thread.thread import KEY_VARIABLE
from langgraph_compat.ui.guards import Access
from langgraph_compat.ui.openapi import DESCRIPTION
from tests.support import cli, echoing, js_goldens, situations
from tests.support.graphs import chat_graph, talk
from tests.support.savers import config, put
from tests.support.viewer import client_for
from tests.ui.threads import rich_messages

TOKEN = "0123456789abcdef0123"
# With each object closed, a field that the description lacks fails too.
CLOSED = json.loads(
    json.dumps(DESCRIPTION),
    object_hook=lambda one: one | {"additionalProperties": False} if "properties" in one else one,
)


def get(client, route, expected=200, **query):
    response = client.get(f"/api/{route}", query_string=query)
    assert (response.status_code, response.mimetype) == (expected, "application/json"), response.text
    described = CLOSED["paths"][f"/api/{route}"]["get"]["responses"][str(expected)]["content"]["application/json"]
    Draft202012Validator(described["schema"] | {"components": CLOSED["components"]}).validate(response.json)
    return response.json


def as_json(info):
    return json.loads(json.dumps(asdict(info), default=datetime.isoformat))


def read_all(client):
    for item in get(client, "threads", limit=1000)["threads"]:
        name = item["thread_id"]
        yield get(client, "thread", id=name), get(client, "messages", id=name), get(client, "state", id=name)


def test_the_description_is_served_and_has_every_route(samples):
    client = client_for(samples)
    assert get(client, "openapi.json") == DESCRIPTION
    routes = {rule.rule for rule in client.application.url_map.iter_rules() if rule.rule.startswith("/api/")}
    assert routes == set(DESCRIPTION["paths"])
    for schema in DESCRIPTION["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    assert len(list(read_all(client))) == 9


@pytest.mark.parametrize("layout", ["python", "compact", "js"])
def test_the_answers_are_those_of_the_saver(database, layout):
    with SQLSaver(database, layout=layout) as saver:
        names = "approval", "raised", "edited"
        situations.leave(situations.agent(saver), {name: situations.SITUATIONS[name] for name in names})
        put(
            saver, {"messages": rich_messages(), "odd": [float("nan") if layout != "js" else 0, b"\0"]}, config("a/b c")
        )
    client = client_for(database)
    with SQLSaver(database) as saver:
        expected = saver.list_threads(order="recent")
        assert get(client, "threads") == {"threads": list(map(as_json, expected)), "after": None, "skipped": 0}
        for item, messages, state in read_all(client):
            assert item == as_json(saver.get_thread(name := item["thread_id"]))
            assert messages == {"messages": saver.get_messages(name), "before": None}
            assert state == cli.run("show", database, name, "--json").json


def test_threads_of_langgraph_js(database, kind):
    js_goldens.restore(STOCK, kind, database)
    answers = list(read_all(client_for(database)))
    assert {"interrupted", "failed"} <= {item["status"] for item, _, _ in answers}
    assert any(message["tool_calls"] for _, page, _ in answers for message in page["messages"])


def test_a_users_threads_and_a_whole_conversation_page_by_cursor(database):
    with SQLSaver(database) as saver:
        for number in range(9):
            put(saver, {}, config(f"n{number}"), {"user_id": ("42", 42, "42 ")[number % 3]})
        echoing.talk(echoing.summarizing(saver), range(4))
        whole = saver.get_messages("t", full=True)
    client, page, names = client_for(database), {"after": ""}, []
    while page["after"] is not None:
        page = get(client, "threads", meta="user_id=42", limit=2, after=page["after"])
        names.append([item["thread_id"] for item in page["threads"]])
    assert names == [["n7", "n6"], ["n4", "n3"], ["n1", "n0"]]
    page, messages = {"before": ""}, []
    while page["before"] is not None:
        page = get(client, "messages", id="t", full="true", limit=3, before=page["before"])
        messages = page["messages"] + messages
    assert (messages, len(whole)) == (whole, 9)
    earlier = get(client, "messages", id="t", checkpoint=whole[2]["fork_from"])["messages"]
    assert [message["text"] for message in earlier] == echoing.said([0])


def test_errors_are_json_and_a_mistyped_filter_lists_nobodys_threads(samples):
    client = client_for(samples)
    for route, query, status, words in [
        ("threads", {"user_id": "42"}, 400, "no parameter 'user_id'"),
        ("threads", {"meta": ""}, 400, "KEY=VALUE"),
        ("threads", {"meta": ["user_id=1", "user_id=2"]}, 400, "once"),
        ("threads", {"status": "waiting"}, 400, "interrupted"),
        ("threads", {"after": "\0"}, 400, "cursor"),
        ("threads", {"limit": "0"}, 400, "1 to 1000"),
        ("thread", {}, 400, "needs the parameter 'id'"),
        ("thread", {"id": ["a", "b"]}, 400, "only once"),
        *((route, {"id": "\0"}, 404, "no thread") for route in ("thread", "messages", "state")),
        ("messages", {"id": "support-4821", "meta": "user_id=42"}, 400, "no parameter 'meta'"),
        ("messages", {"id": "support-4821", "full": "yes"}, 400, "true or false"),
        ("messages", {"id": "support-4821", "before": "absent"}, 404, "no message"),
        ("state", {"id": "support-4821", "checkpoint": "absent"}, 404, "no checkpoint"),
    ]:
        assert words in get(client, route, status, **query)["error"], (route, query)
    assert [client.get("/api/absent").json["status"], client.post("/api/threads").json["status"]] == [404, 405]


def test_the_bearer_token(samples):
    client = client_for(samples, access=Access(token=TOKEN))
    for header in "", f"Bearer {TOKEN[:-1]}":
        client.environ_base["HTTP_AUTHORIZATION"] = header
        for route in "threads", "openapi.json":
            assert "Authorization: Bearer" in get(client, route, 401)["error"]
    assert client.get("/api/threads").headers["WWW-Authenticate"].startswith("Bearer ")
    client.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {TOKEN}"
    assert len(get(client, "threads")["threads"]) == 9
    assert client.get("/api/threads", headers={"Host": "other.example"}).json["status"] == 403


def test_what_the_key_does_not_open_is_an_error(database, layout, monkeypatch):
    with SQLSaver(database, layout=layout, serde=encrypting()) as saver:
        talk(chat_graph(saver), 1)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    client = client_for(database)
    assert KEY_VARIABLE in get(client, "thread", id="t")["unreadable"]
    for route, query in ("messages", {"id": "t"}), ("state", {"id": "t"}), ("threads", {"q": "question"}):
        assert KEY_VARIABLE in get(client, route, 409, **query)["error"]
    assert get(client, "threads", q="question", skip_unreadable="true") == {"threads": [], "after": None, "skipped": 1}
    monkeypatch.setenv(KEY_VARIABLE, AES_KEY.decode())
    [(item, page, state)] = read_all(client_for(database))
    assert (item["unreadable"], page["messages"][0]["text"], len(state["values"]["messages"])) == (
        None,
        "question 0",
        2,
    )
