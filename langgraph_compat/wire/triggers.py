"""LangGraph's rules for which tasks follow a checkpoint, on raw values in either language's form."""

import re
import uuid
from typing import Any, NamedTuple

from langgraph_compat.wire.records import Checkpoint
from langgraph_compat.wire.values import JOIN_PREFIX, Ext, is_deferred_barrier, is_undefined

START = "__start__"
BRANCH_PREFIX = "branch:to:"
HANDLER_PREFIX = "__error_handler__"
# The channels that trigger a node, in any release. The node's name follows the last colon.
TRIGGER_PREFIXES = ("branch:", JOIN_PREFIX, "start:")
# The task id of a `Command`'s writes. Its `goto` starts tasks from those writes alone, with no checkpoint in between.
NULL_TASK = str(uuid.UUID(int=0))
INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")
# The stored path of a task that a channel has triggered, with its node's name.
PULL_PATH = re.compile(r"~__pregel_pull, (.*)", re.DOTALL)
# The task id under which we store an error that ended a run outside any task. LangGraph ignores an id that it lacks.
RUN_FAILURE = "fffffffe-0000-0000-0000-000000000001"
# A Send that the JS layout adds where the next node exists only in Python. LangGraph.js would find nothing to run and
# report success. It fails on this Send instead, since a graph's input must be an object.
JS_BARRIER = {"node": START, "args": "The next node exists only in Python. Resume this run there."}


class PlannedTask(NamedTuple):
    node: str
    # For a Send: its index among the step's Sends, and its argument.
    place: int | None = None
    argument: Any = None
    # For any other task: the channels that triggered it.
    triggers: tuple[str, ...] = ()


def is_unseen(checkpoint: Checkpoint, node: str, channel: str) -> bool:
    """Whether the channel has changed since the node last ran."""
    version = checkpoint.channel_versions.get(channel)
    return version is not None and checkpoint.versions_seen.get(node, {}).get(channel) != version


def is_ready(channel: str, value: Any) -> bool:
    """Whether a channel with this value can trigger its node."""
    if channel.startswith(TRIGGER_PREFIXES) and is_deferred_barrier(value):
        value, has_waited = value
        if not has_waited:
            return False
    if not channel.startswith(JOIN_PREFIX):
        # LangGraph.js stores `undefined` in a deferred node's trigger once the node has run.
        return not is_undefined(value)
    match value:
        case Ext(payload=[_, _, list(arrived), *_]) | list(arrived):
            # The names are compared piece by piece, since a node's own name may contain a plus.
            sources = channel.removeprefix(JOIN_PREFIX).rpartition(":")[0]
            return set("+".join(map(str, arrived)).split("+")) == set(sources.split("+"))
    return False


def sent_tasks(sends: Any) -> list[PlannedTask]:
    """The tasks that a list of Sends starts."""
    match sends:
        case [[], list(values)]:  # LangGraph.js can store a topic as the pair of seen and new values
            sends = values
    found = []
    for index, send in enumerate(sends if isinstance(sends, list) else ()):
        match send:
            case Ext(payload=[_, "Send", [str(node), argument, *_]]):
                found.append(PlannedTask(node, index, argument))
            case {"node": str(node)} if send != JS_BARRIER:
                found.append(PlannedTask(node, index, send.get("args")))
    return found
