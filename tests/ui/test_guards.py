"""Who gets an answer. Every request here goes to the test's own viewer, in this process or on 127.0.0.1."""

import http.client
import socket
import sys
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from langgraph_compat.ui.guards import TOKEN_VARIABLE, Access
from tests.support.cli import run
from tests.support.viewer import client_for, running

TOKEN = "0123456789abcdef0123"
PATHS = ["/", "/storage", "/thread?id=support-4821", "/static/style.css", "/absent"]


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9000", "127.0.0.1:8321", "[::1]:8321"])
def test_loopback_names_are_answered_on_any_port(samples, host):
    assert client_for(samples).get("/", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["", "other.example", "localhost.other.example", "127.0.0.1.other.example", "a@localhost", "192.0.2.1"]
)
def test_another_host_learns_nothing(samples, host):
    client = client_for(samples)
    for path in PATHS:
        response = client.get(path, headers={"X-Forwarded-Host": "localhost"}, environ_overrides={"HTTP_HOST": host})
        assert (response.status_code, response.mimetype) == (403, "text/plain")
        assert "--allow-host" in response.text
        assert "samples.db" not in response.text


def test_a_token_guards_every_path(samples):
    client = client_for(samples, access=Access(token=TOKEN))
    for path in PATHS:
        for header in "", "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0", "Bearer é", "Basic !", "Digest a=b":
            response = client.get(path, headers={"Authorization": header})
            assert response.status_code == 401
            assert response.headers["WWW-Authenticate"].startswith("Basic ")
            assert "samples.db" not in response.text
    assert client.get("/", auth=(TOKEN, "")).status_code == 401
    assert client.get("/", auth=("anyone", TOKEN)).status_code == 200
    assert client.get("/", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200


def test_with_a_token_addresses_and_allowed_names_are_answered(samples):
    client = client_for(samples, access=Access(other_names=["Viewer.example"], token=TOKEN))
    for host, status in ("viewer.example:443", 200), ("192.0.2.1:8321", 200), ("other.example", 403):
        assert client.get("/", headers={"Host": host}, auth=("", TOKEN)).status_code == status


@pytest.mark.parametrize(
    ("arguments", "token", "advice"),
    [
        (["--host", "0.0.0.0"], "", "needs a token"),
        (["--host", "::"], "", "needs a token"),
        (["--host", ""], "", "needs a token"),
        (["--allow-host", "viewer.example"], "", "needs a token"),
        (["--allow-host", "https://viewer.example/"], TOKEN, "not a host name"),
        ([], "secret", "at least 16"),
    ],
)
def test_an_unguarded_viewer_never_listens(samples, monkeypatch, arguments, token, advice):
    monkeypatch.setenv(TOKEN_VARIABLE, token)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    result = run("ui", samples, *arguments)
    assert result.status == 1
    assert advice in result.err
    assert not token or token not in result.err


def test_every_response_forbids_scripts_and_other_origins(samples):
    client = client_for(samples)
    refused = client.get("/", headers={"Host": "other.example"})
    for response in (*map(client.get, PATHS), refused, client.post("/")):
        policy = dict(rule.split(" ", 1) for rule in response.headers["Content-Security-Policy"].split("; "))
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'"}
        assert "script-src" not in policy
        assert response.headers["X-Content-Type-Options"] == "nosniff"
        response.close()
    assert client.get("/").headers["Cache-Control"] == "no-store"
    assert [client.open("/", method=method).status_code for method in ("POST", "PUT", "DELETE")] == [405] * 3


def test_the_command_listens_on_loopback_and_checks_both(samples):
    with running(samples, **{TOKEN_VARIABLE: TOKEN}) as url:
        address = urlsplit(url)
        assert address.hostname == "127.0.0.1"

        def status(**headers):
            with closing(http.client.HTTPConnection(address.netloc)) as connection:
                connection.request("GET", "/", headers=headers)
                return connection.getresponse().status

        assert status() == 401
        assert status(Authorization=f"Bearer {TOKEN}") == 200
        assert status(Authorization=f"Bearer {TOKEN}", Host="other.example") == 403
        taken = run("ui", samples, "--port", address.port)
        assert taken.status == 1
        assert f"Cannot listen on port {address.port}" in taken.err


def test_what_stops_the_command_from_starting(samples, tmp_path, monkeypatch):
    absent = run("ui", tmp_path / "absent.db")
    assert (absent.status, list(tmp_path.iterdir())) == (1, [])
    assert "does not exist" in absent.err
    assert run("ui", samples, "--demo").status == 2
    monkeypatch.setitem(sys.modules, "flask", None)
    missing = run("ui", samples)
    assert missing.status == 1
    assert "langgraph-compat[ui]" in missing.err
