"""Short captions for threads, steps and values."""

import json
from typing import Any

from langgraph_compat.reader.thread_index import SCHEDULING
from langgraph_compat.thread.brief import in_brief
from langgraph_compat.thread.history import Node, Step
from langgraph_compat.thread.listing import ThreadInfo
from langgraph_compat.ui.conversation import approvals
from langgraph_compat.ui.text import brief
from langgraph_compat.wire.records import DELTA_COUNTERS, ERROR, INTERRUPT, RESUME
from langgraph_compat.wire.triggers import START

# The metadata that LangGraph and its agents put in every thread.
_BUILT_IN = ("source", "step", "parents", "writes", "thread_id", "run_id", DELTA_COUNTERS)
_BUILT_IN_PREFIXES = ("langgraph_", "checkpoint_", "ls_", "lc_", "__")
# These channels have the names of scheduling channels, but hold input, output or errors, so they are shown.
_ALWAYS_SHOWN = (START, "__root__", "__return__", ERROR, INTERRUPT, RESUME)
_MOST_NODES = 3


def labels(metadata: dict[str, Any]) -> list[tuple[str, Any, str | None]]:
    """The application's own metadata: each key and value, with the filter that finds it if one can be written."""
    return [
        (key, value, _filter_for(key, value))
        for key, value in metadata.items()
        if key not in _BUILT_IN and not key.startswith(_BUILT_IN_PREFIXES)
    ]


def _filter_for(key: str, value: Any) -> str | None:
    # A browser's form changes line breaks, so text that has any is written as JSON, which escapes them.
    is_plain = isinstance(value, str) and value.isprintable() and value[:1].isalnum()
    pair = f"{key}={value if is_plain else json.dumps(value)}"
    return pair if key.isprintable() and "=" not in key and len(pair) <= 1000 else None


def thread_line(thread: ThreadInfo) -> str | None:
    """A line for the list: the thread's interrupt, error or next nodes, or else its last message."""
    for interrupt in thread.interrupts:
        names = [brief(call.name) for call in approvals(interrupt["value"])]
        return f"Needs approval for {', '.join(names)}" if names else f"Asks: {brief(interrupt['value'])}"
    for error in thread.errors:
        return brief(error["error"], 240)
    if thread.status == "unfinished" and thread.next:
        return f"Next to run: {', '.join(dict.fromkeys(thread.next))}"
    return thread.preview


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
