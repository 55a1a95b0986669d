"""What the Node reader gives and what a real saver gives, in one form."""

import ast
import base64
import difflib
import importlib
import json
import math
import pickle
from collections import deque

import numpy as np
from langchain_core import messages
from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptRef

from tests.support.savers import config

UNDEFINED = "JavaScript's undefined"


def built(value):
    """The Python value for the reader's notation. The reader has chosen each class, method and argument."""
    if isinstance(value, list):
        return list(map(built, value))
    if not isinstance(value, dict):
        return value
    tag, content = next(iter(value.items())) if len(value) == 1 else (None, None)
    match tag, built(content):
        case "$bytes", text:
            return base64.b64decode(text)
        case "$int", text:
            return int(text)
        case "$float", text:
            return float(text)
        case "$undefined", _:
            return UNDEFINED
        case "$set", items:
            return set(items)
        case "$map", pairs:
            return {tuple(key) if isinstance(key, list) else key: item for key, item in pairs}
        case "$snapshot", inner:
            return _DeltaSnapshot(inner)
        case "$pickle", data:
            return pickle.loads(data)
        case "$numpy", [dtype, shape, order, buffer]:
            return np.frombuffer(buffer, dtype).reshape(shape, order=order)
        case "$message", {"name": name, "fields": fields}:
            fields = {key: item for key, item in fields.items() if item is not UNDEFINED}
            # Without an id, a new message would get a random one.
            return getattr(messages, name)(**fields).model_copy(update={"id": fields.get("id")})
        case "$object", {"module": module, "name": name, "args": args, "kwargs": kwargs, "method": method}:
            maker = getattr(importlib.import_module(module), name)
            return (getattr(maker, method) if method else maker)(*args, **kwargs)
        case str(), inner:
            return {tag: inner}
    return {key: built(item) for key, item in value.items()}


def comparable(value):
    """Equal for the same classes and contents. JavaScript has one kind of number, and one of bytes."""
    if isinstance(value, dict):
        return {repr(key): comparable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return list(map(comparable, value))
    if isinstance(value, _DeltaSnapshot | deque):
        return [type(value).__name__, *map(comparable, value)]
    if isinstance(value, messages.BaseMessage):
        return [type(value).__name__, comparable(value.model_dump())]
    if isinstance(value, set | frozenset):
        return [type(value).__name__, *sorted(map(repr, value))]
    if type(value) is float and value and math.isfinite(value) and value.is_integer():
        return repr(int(value))
    if hasattr(value, "get_secret_value"):
        return f"secret {value.get_secret_value()}"
    return repr(bytes(value) if isinstance(value, bytearray) else value)


def assert_equal(ours, theirs, where):
    texts = [json.dumps(comparable(value), indent=1, sort_keys=True).splitlines() for value in (ours, theirs)]
    assert texts[0] == texts[1], "\n".join([str(where), *difflib.unified_diff(*texts, "the reader", "the saver")])


class Node:
    """The one process that runs the reader, and LangGraph.js's savers beside it."""

    def __init__(self, process):
        self._process = process

    def _ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def read(self, rows):
        return self._ask(rows=rows)

    def read_with_js_saver(self, target, thread_id):
        return built(self._ask(target=target, thread=thread_id))


def _state(saver, found):
    fields = dict(found.checkpoint)
    values = {
        channel: [entry.value for entry in saver.get_transcript(config=found.config, ref=value).entries]
        if isinstance(value, _TranscriptRef)
        else value
        for channel, value in fields.pop("channel_values").items()
    }
    channels = [name for name in found.metadata.get("counters_since_delta_snapshot", ()) if name not in values]
    histories = saver.get_delta_channel_history(config=found.config, channels=channels) if channels else {}
    return {
        "parent": found.parent_config and found.parent_config["configurable"]["checkpoint_id"],
        "fields": fields,
        "metadata": found.metadata,
        "values": values,
        "deltas": {name: one | {"writes": [write[2] for write in one["writes"]]} for name, one in histories.items()},
        "writes": found.pending_writes,
    }


def read_with(saver, thread_id):
    """Each namespace's states: the one that the saver calls the latest, and then the older ones."""
    namespaces = {}
    for found in list(saver.list({"configurable": {"thread_id": thread_id}})):
        name = found.config["configurable"]["checkpoint_ns"]
        history = namespaces.setdefault(name, [])
        history.append(_state(saver, found if history else saver.get_tuple(config(thread_id, name))))
    return namespaces


def assert_same(read, theirs, thread_id):
    """`read` is the reader's thread, and `theirs` a saver's namespaces."""
    assert "failure" not in read, read["failure"]
    ours = built(read["namespaces"])
    assert ours.keys() == theirs.keys(), thread_id
    for namespace, history in theirs.items():
        for our_state, state in zip(ours[namespace], history, strict=True):
            if fields := our_state.get("pickled"):
                our_state |= {"values": fields.pop("channel_values"), "fields": fields, "deltas": {}}
            if "compat_thread_1" not in state["metadata"]:  # this library's saver hides it
                our_state["metadata"].pop("compat_thread_1", None)
            for part in state:
                assert_equal(our_state[part], state[part], (thread_id, namespace, part))


def assert_same_session(read, sessions, session_id):
    state = read["state"] and [
        [ast.literal_eval(key.removeprefix("compat-key:")) if str(key).startswith("compat-key:") else key, value]
        for key, value in built(read["state"])
    ]
    loaded = sessions.load(session_id)
    assert_equal(state, loaded and list(loaded.items()), session_id)
    assert_equal(built(read["pending"]), sessions.load_pending(session_id), session_id)
