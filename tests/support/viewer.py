"""The web viewer: in this process, as a command, and in a browser."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from html.parser import HTMLParser

import pytest
from jinja2 import MemcachedBytecodeCache

from tests.support import ROOT

COMMAND = (sys.executable, "-m", "langgraph_compat")


class _CompiledTemplates(dict):
    """Compiling them again for each test's app would take longer than the tests."""

    set = dict.__setitem__


_COMPILED = _CompiledTemplates()


def client_for(database, schema=None, access=None):
    """Flask's test client, on the app that the command would serve. It has the token, unless `access` is given."""
    from langgraph_compat.cli.options import key_from_environment, reading
    from langgraph_compat.ui.app import create_app
    from langgraph_compat.ui.guards import Access

    app = create_app(partial(reading, database, schema), made := access or Access(), key_from_environment())
    app.jinja_env.bytecode_cache = MemcachedBytecodeCache(_COMPILED)
    client = app.test_client()
    if access is None:
        client.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {made.sign_in.partition('=')[2]}"
    return client


@contextmanager
def running(*arguments, command=COMMAND, cwd=ROOT, port=0, **variables):
    """The URL of `langgraph-compat ui ARGUMENTS`, which must then stop cleanly when told to."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    line = [*command, "ui", *arguments, "--port", str(port)]
    with subprocess.Popen(line, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            announced = process.stdout.readline()
            assert announced.startswith("The viewer is at "), announced
            yield announced.split()[-1]
        finally:
            process.terminate()
    assert process.returncode == 0


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("no Chromium: install it, on Debian with `apt-get install chromium`")
    # Playwright's own flags turn off the browser's background traffic.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()


class Page(HTMLParser):
    """A response as a reader sees it."""

    def __init__(self, response):
        super().__init__()
        self.status, self.size = response.status_code, len(response.data)
        self.tags, self.links, self._parts, self._open = set(), [], [], None
        self.feed(response.text)
        self.text = " ".join(" ".join(self._parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "a":
            self._open = dict(attributes)["href"], len(self._parts)

    def handle_endtag(self, tag):
        if tag == "a":
            self.links.append((" ".join("".join(self._parts[self._open[1] :]).split()), self._open[0]))

    def handle_data(self, data):
        self._parts.append(data)

    def urls(self, label):
        return [url for text, url in self.links if label in text]


def visit(client, url, status=200):
    page = Page(client.get(url.partition("#")[0]))
    assert page.status == status, (url, page.text)
    return page


def listed(page):
    return [url.removeprefix("/thread?id=") for _, url in page.links if url.startswith("/thread?")]


def in_order(text, *parts):
    at = 0
    for part in parts:
        at = text.find(part, at)
        assert at >= 0, (part, text)
        at += len(part)


def crawl(client, start="/", follow=lambda url: True):
    """Every page that links lead to, by its URL. Each must answer."""
    pages, waiting = {}, [start]
    while waiting:
        if (url := waiting.pop().partition("#")[0]) and url not in pages and follow(url):
            pages[url] = client.get(url) if "text=" in url or "/image?" in url else visit(client, url)
            waiting += [url for _, url in getattr(pages[url], "links", ())]
    return pages
