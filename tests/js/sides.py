"""One interface over a graph in Python and its twin in a Node process."""

import asyncio
import atexit
import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
from langchain_core.messages import BaseMessage
from langgraph.types import Command, Send, StateSnapshot, StateUpdate

from tests.js import twins

FOLDER = Path(__file__).parent
needs_node = pytest.mark.skipif(
    not (shutil.which("node") and (FOLDER / "node_modules" / "@langchain" / "langgraph").exists()),
    reason="no LangGraph.js: install Node 20 or later and run `npm install` in tests/js",
)


@cache
def _worker():
    process = subprocess.Popen(
        ["node", "worker.mjs"], cwd=FOLDER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
    )
    atexit.register(process.communicate)
    return process


def ask_node(do, target, **request):
    worker = _worker()
    print(json.dumps({"do": do, "target": target, **request}), file=worker.stdin, flush=True)
    answer = json.loads(worker.stdout.readline())
    assert "failure" not in answer, answer["failure"]
    return answer["result"]


class JsSide:
    language = "js"

    def __init__(self, target, graph, thread):
        self._target, self._request = target, {"graph": graph, "thread": thread}

    def act(self, act):
        return ask_node("act", self._target, act=act, **self._request)

    def state(self):
        return ask_node("state", self._target, **self._request)

    def history(self):
        return ask_node("history", self._target, **self._request)

    def interrupt_ids(self):
        return ask_node("interrupt_ids", self._target, **self._request)


def plain(value):
    if isinstance(value, BaseMessage):
        fields = ("type", "id", "content", "tool_call_id", "artifact", "usage_metadata")
        calls = [[call["id"], call["name"], call["args"]] for call in getattr(value, "tool_calls", ())]
        return {"calls": calls} | {field: getattr(value, field, None) for field in fields}
    if isinstance(value, list):
        return list(map(plain, value))
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def seen(state):
    tasks = [
        {
            "name": task.name,
            "asks": [asked.value for asked in task.interrupts],
            "failed": task.error is not None,
            "inside": seen(task.state) if isinstance(task.state, StateSnapshot) else None,
        }
        for task in state.tasks
    ]
    return {"values": plain(state.values), "next": list(state.next), "tasks": tasks}


class PythonSide:
    language = "python"

    def __init__(self, saver, graph, thread, *, use_async=False):
        self.graph = twins.compiled(graph, saver)
        self.config = {"configurable": {"thread_id": thread}}
        self._use_async = use_async

    def _call(self, method, *arguments, **options):
        if self._use_async:
            return asyncio.run(getattr(self.graph, f"a{method}")(*arguments, **options))
        return getattr(self.graph, method)(*arguments, **options)

    def act(self, act):
        """Do one act of a scenario, and say which nodes ran."""
        twins.RAN.clear()
        error = None
        try:
            self._perform(act)
        except ValueError as raised:
            if not str(raised).endswith(" failed"):
                raise
            error = str(raised)
        return {"ran": sorted(twins.RAN), "error": error}

    def _perform(self, act):
        config, given = self.config, act.get("input")
        if "back_to" in act:
            states = self.graph.get_state_history(config)
            config = [state for state in states if state.next[:1] == (act["back_to"],)][-1].config
        if "update" in act:
            config = self._call("update_state", config, act["update"], act.get("as_node"))
        if "updates" in act:
            self._call("bulk_update_state", config, [[StateUpdate(*update) for update in act["updates"]]])
        if command := act.get("command"):
            sends = [Send(*send) for send in command.get("sends", ())]
            given = Command(goto=sends) if sends else Command(**command)
        if answers := act.get("answers"):
            asked = self._call("get_state", config).interrupts
            given = Command(resume={i.id: answers[i.value["ask"]] for i in asked if i.value["ask"] in answers})
        if not act.get("stay"):
            where = (config if "back_to" in act else self.config)["configurable"]
            config = {"configurable": where | {"fail": act.get("fail", ())}}
            self._call("invoke", given, config, durability=act.get("durability"))

    def state(self):
        return seen(self._call("get_state", self.config, subgraphs=True))

    def history(self):
        return [plain(state.values) for state in self.graph.get_state_history(self.config)]

    def interrupt_ids(self):
        return [asked.id for asked in self.graph.get_state(self.config).interrupts]
