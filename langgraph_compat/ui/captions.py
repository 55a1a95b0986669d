"""Short captions for threads, steps and values."""

import json
import re
from typing import Any

from langgraph_compat.reader.thread_index import SCHEDULING
from langgraph_compat.thread.brief import in_brief
from langgraph_compat.thread.history import Node, Step
from langgraph_compat.thread.listing import ThreadInfo
from langgraph_compat.ui.conversation import approvals
from langgraph_compat.ui.text import brief
from langgraph_compat.wire.records import ERROR, INTERRUPT, RESUME
from langgraph_compat.wire.triggers import START

# The metadata keys that usually name a thread's owner. They come first, since a row has room for only a few.
_OWNER = re.compile(r"user|owner|tenant|customer", re.IGNORECASE)
# These channels have the names of scheduling channels, but hold input, output or errors, so they are shown.
_ALWAYS_SHOWN = (START, "__root__", "__return__", ERROR, INTERRUPT, RESUME)
_MOST_NODES = 3


def labels(metadata: dict[str, Any]) -> list[tuple[str, Any, str | None]]:
    """Each key and value of a thread's metadata, with the filter that finds it if one can be written."""
    keys = sorted(metadata, key=lambda key: not _OWNER.search(key))
    return [(key, metadata[key], _filter_for(key, metadata[key])) for key in keys]


def _filter_for(key: str, value: Any) -> str | None:
    # A browser's form changes line breaks and the list strips spaces, so such text is written as JSON.
    is_plain = isinstance(value, str) and value.isprintable() and value[:1].isalnum() and value == value.strip()
    pair = f"{key}={value if is_plain else json.dumps(value)}"
    return pair if key.isprintable() and key and key == key.strip() and "=" not in key and len(pair) <= 1000 else None


def thread_lines(thread: ThreadInfo) -> list[str]:
    """For the list: the thread's interrupt and error, or else its next nodes or its last message."""
    lines = []
    for interrupt in thread.interrupts[:1]:
        if names := [brief(call.name) for call in approvals(interrupt["value"])]:
            lines.append(f"Needs approval for {', '.join(names)}")
        elif interrupt["value"] is not None or not thread.unreadable:
            lines.append(f"Asks: {brief(interrupt['value'])}")
    lines += [error["error"] for error in thread.errors[:1]]
    if thread.status == "unfinished" and thread.next:
        return [f"Next to run: {', '.join(dict.fromkeys(thread.next))}"]
    return lines or ([thread.preview] if thread.preview else [])


def step_caption(node: Node, step: Step) -> tuple[str, str]:
    """The nodes that made a checkpoint, and the tools that they ran or asked for."""
    nodes = dict.fromkeys("start" if task.node == START else task.node for task in step.tasks if task.node)
    # A checkpoint can stand for a whole run, whose names would crowd out its tools.
    ran = ", ".join(nodes) if len(nodes) <= _MOST_NODES else f"{len(nodes)} nodes"
    source = node.metadata.get("source")
    tools = [call["name"] for call in step.results or [call for task in step.tasks for call in task.calls]]
    asked = [call["name"] for call in step.calls]
    detail = ", ".join(map(brief, tools)) if tools else f"→ {', '.join(map(brief, asked))}" if asked else ""
    return ran or (source if isinstance(source, str) and source != "loop" else "step"), detail


def stop_caption(step: Step) -> tuple[str, str]:
    """The nodes that were interrupted or raised after a checkpoint, and the tools that they were running."""
    stopped = [task for task in (step.pending.tasks if step.pending else ()) if task.interrupts or task.error]
    tools = [call["name"] for task in stopped for call in task.calls]
    return ", ".join(dict.fromkeys(task.node or "a task" for task in stopped)) or "end", ", ".join(map(brief, tools))


def is_quiet(node: Node) -> bool:
    """Whether the step that made this checkpoint wrote no state, like most of a stock agent's middleware."""
    return node.metadata.get("source") == "loop" and node.parent is not None and not node.parent.written


def is_scheduling(channel: str) -> bool:
    return channel.startswith(SCHEDULING) and channel not in _ALWAYS_SHOWN


def as_message(value: Any) -> tuple[str, str] | None:
    """The kind and the text of a value in tagged JSON, if it is a message."""
    if not isinstance(value, dict) or (line := in_brief(value)).startswith("{"):
        return None
    kind, _, text = line.partition(":")
    return kind, text.removeprefix(" ")
