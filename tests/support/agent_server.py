"""A real `langgraph dev` on loopback, with its analytics, tracing and version check off."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

FIXTURES = Path(__file__).parents[2] / "fixtures" / "agent_server"
PYTHON_SERVER = (
    "langgraph-cli[inmem]==0.4.40",
    "langgraph-api==0.16.7",
    "langgraph-runtime-inmem==0.36.7",
    "langgraph==1.3.6",
)
CHAT, PAUSED = (f"00000000-0000-4000-8000-00000000000{n}" for n in (1, 2))
_QUIET = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "true", "LANGSMITH_TRACING": "false"}


class Client:
    def __init__(self, port):
        self._url, self._opener = f"http://127.0.0.1:{port}", build_opener(ProxyHandler({}))

    def __call__(self, path, body=None, method=None):
        data = None if body is None else json.dumps(body).encode()
        request = Request(self._url + path, data, {"Content-Type": "application/json"}, method=method)
        with self._opener.open(request, timeout=60) as answer:
            return json.loads(answer.read() or "null")

    def run(self, thread, text=None, path="/wait", **options):
        given = {"input": {"messages": [{"role": "user", "content": text}]}} if text else {}
        return self(f"/threads/{thread}/runs{path}", {"assistant_id": "agent", **given, **options})


def wait_for(condition):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.1)
    raise TimeoutError


@contextmanager
def serving(command, folder, graph, **settings):
    """Serve `graph`, a file of the fixtures, from `folder`. The server has written its files when this ends."""
    shutil.copy(FIXTURES / graph, folder)
    config = {"dependencies": ["."], "graphs": {"agent": f"./{graph}:graph"}, **settings}
    (folder / "langgraph.json").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", int(os.environ.get("LANGGRAPH_COMPAT_TEST_PORT", 0)))) as free:
        port = free.getsockname()[1]
    arguments = [command, "dev", "--host", "127.0.0.1", "--port", str(port), "--no-browser", "--no-reload"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **_QUIET}
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(arguments, cwd=folder, env=environment, stdout=log, stderr=log, process_group=0)
    try:
        client = Client(port)
        wait_for(lambda: server.poll() is not None or client("/assistants/search", {}))
        assert server.poll() is None, (folder / "server.log").read_text()
        yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGINT)
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            os.killpg(server.pid, signal.SIGKILL)
            raise
