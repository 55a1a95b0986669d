"""Whether a checkpoint is a stock agent's. A node's name is never enough: a user's graph may share it."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from langgraph_compat.layouts.js.checkpoints import as_number
from langgraph_compat.layouts.js.naming import Naming
from langgraph_compat.layouts.js.stock import differences, values
from langgraph_compat.layouts.js.stock.agents import MESSAGES, Agent, OtherGraph, edits_in
from langgraph_compat.layouts.js.stock.differences import CALL_WITH_STATE, EDITS, HOOKS, JUMP, MODEL, TOOLS
from langgraph_compat.layouts.js.to_js import value_to_js
from langgraph_compat.wire import codec
from langgraph_compat.wire.language import AGENT_MARK_VERSION, MARK, TRACE, language_of
from langgraph_compat.wire.records import (
    INTERRUPT,
    TASKS,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    Serialized,
    Value,
    parents_of,
    values_in,
)
from langgraph_compat.wire.triggers import BRANCH_PREFIX
from langgraph_compat.wire.values import ignore

_STOCK_NODES = (
    *(name for pair in differences.NODES.items() for name in pair if name not in MODEL),
    *differences.SAME_NODES,
    *differences.NODES_ONLY_IN.python,
    *differences.NODES_ONLY_IN.js,
)
_OWN_GRAPH = OtherGraph({})


@lru_cache(1024)
def _is_stock_hook(node: str) -> bool:
    return node.endswith(HOOKS) and any(fnmatchcase(node, pattern) for pattern in _STOCK_NODES)


def is_fixed_node(node: str) -> bool:
    """Whether the owner of a stock agent cannot give this node of it another name."""
    return node in (*MODEL, TOOLS) or _is_stock_hook(node)


def is_fixed_key(key: str) -> bool:
    return key in (MESSAGES, differences.FILES, differences.TODOS, *differences.KEYS, *differences.KEYS.values())


def _nodes(channels: Iterable[str]) -> set[str]:
    return {channel.removeprefix(BRANCH_PREFIX) for channel in channels if channel.startswith(BRANCH_PREFIX)}


def _fit_an_agent(nodes: set[str]) -> bool:
    return all(node in (*MODEL, TOOLS) or node.endswith(HOOKS) for node in nodes)


def names_an_agent(metadata: Mapping[str, Any] | None) -> bool:
    """For the metadata of a Python checkpoint, or of the config with which a graph calls its saver."""
    return (metadata or {}).get(differences.INTEGRATION) in differences.INTEGRATIONS


def python_evidence(channels: Iterable[str], metadata: Metadata) -> bool | None:
    """Whether Python rows are an agent's. None if they could also be a subgraph's that inherited its metadata."""
    nodes = _nodes(channels := set(channels))
    if any(map(_is_stock_hook, nodes)) and _fit_an_agent(nodes):
        return True
    # A graph that a middleware runs on a thread of its own inherits the metadata too, with no sign of its caller.
    if not (names_an_agent(metadata) and _fit_an_agent(nodes)):
        return False
    if not parents_of(metadata) and "lc_tool_call_id" not in metadata:
        return True
    # Python's agent starts its tools by Sends alone.
    return False if TOOLS in nodes or (nodes and MESSAGES not in channels) else None


def _js_evidence(checkpoint: Checkpoint, channels: set[str]) -> bool | None:
    """Whether JS rows are an agent's. None on Postgres if it has no middleware and its model has not answered."""
    nodes, held = _nodes(channels), checkpoint.channel_values
    if any(map(_is_stock_hook, nodes)):
        return True
    if MODEL.js not in nodes and not any(node.endswith(HOOKS) for node in nodes):
        return False
    if JUMP in channels or TRACE in checkpoint.versions_seen:
        return True
    author = values.last_reply(codec.load(held.get(MESSAGES)))[1].get("name")  # JS's agent signs its replies.
    if author == MODEL.python:
        return True
    # The SQLite saver also stores the channels that were never written, so it would have the agent's `jumpTo`.
    if not _fit_an_agent(nodes) or MESSAGES not in channels or held.keys() - checkpoint.channel_versions.keys():
        return False
    return isinstance(author, str) if MODEL.js in checkpoint.versions_seen else None


def _checkpoint(opened: CheckpointRecord) -> Checkpoint:
    assert isinstance(opened.checkpoint, Checkpoint)
    return opened.checkpoint


def _channels(record: CheckpointRecord) -> set[str]:
    checkpoint = _checkpoint(record)
    return {*checkpoint.channel_versions, *checkpoint.channel_values, *(write.channel for write in record.writes)}


def evidence(record: CheckpointRecord) -> bool | None:
    """Whether an opened record has the names of its language's `create_agent`, or None if it cannot show that."""
    checkpoint = _checkpoint(record)
    if MARK in checkpoint.fields:
        return checkpoint.fields[MARK] == AGENT_MARK_VERSION and TRACE in checkpoint.versions_seen
    if language_of(record) == "js":
        return _js_evidence(checkpoint, _channels(record))
    return _has_older_agents_sends(record) or python_evidence(_channels(record), record.metadata)


def _has_older_agents_sends(record: CheckpointRecord) -> bool:
    """Releases that did not name the agent in the metadata gave its Sends the form of `create_react_agent`'s."""
    sends = (value.data for channel, value in values_in(record) if channel == TASKS and isinstance(value, Serialized))
    return any(CALL_WITH_STATE.encode() in data for data in sends) and fits_older_agent(record)


def fits_older_agent(record: CheckpointRecord) -> bool:
    """Whether a Python record that shows no agent could still be one's."""
    nodes = _nodes(_channels(record))
    return language_of(record) != "js" and MODEL.python in nodes and TOOLS not in nodes and _fit_an_agent(nodes)


def may_be_agent(record: CheckpointRecord) -> bool:
    """Like `evidence`, but a doubtful Python record counts, as a subagent without middleware is always doubtful."""
    shown = evidence(record)
    return language_of(record) != "js" if shown is None else shown


def asks_from_model(record: CheckpointRecord) -> bool:
    """Whether the model node was interrupted, which is common in a hand-written graph and rare in an agent."""
    checkpoint = _checkpoint(record)
    is_next = not _nodes(checkpoint.channel_values).isdisjoint(MODEL)
    return is_next and any(write.channel == INTERRUPT for write in record.writes)


def has_python_names(record: CheckpointRecord) -> bool:
    """Whether the record is an agent's row in version 1 of the JS layout, which JS's agent cannot continue."""
    checkpoint = _checkpoint(record)
    if checkpoint.fields.get(MARK, AGENT_MARK_VERSION) == AGENT_MARK_VERSION:
        return False
    if python_evidence(_channels(record), record.metadata):
        return True
    return bool(naming_of(record, False).checkpoint(checkpoint, "js").fields[MARK] == AGENT_MARK_VERSION)


def naming_of(record: CheckpointRecord, is_agent: bool) -> Naming:
    checkpoint = _checkpoint(record)
    held, in_js = checkpoint.channel_values, language_of(record) == "js" if is_agent else False

    def edits() -> Value:
        # Losses are ignored here, since they are reported when the channel itself is translated.
        return held[EDITS] if in_js else value_to_js(EDITS, held[EDITS], ignore)

    return naming_for(checkpoint.fields, is_agent, edits if EDITS in held else None)


def naming_for(fields: Mapping[str, Any], is_agent: bool, edits: Callable[[], Value] | None) -> Naming:
    """`edits` gives the JSON of the checkpoint's channel of edits, if it has one."""
    versions, seen = fields.get("channel_versions") or {}, fields.get("versions_seen") or {}
    if not is_agent:
        nodes = _nodes(versions)
        writers = nodes & differences.REACT_KEYS.keys() if nodes <= differences.REACT_NODES else ()
        keys = {python: js for node in writers for python, js in differences.REACT_KEYS[node].items()}
        return OtherGraph(keys) if keys else _OWN_GRAPH
    if edits is None or EDITS not in versions:
        return Agent({})
    # Edits from before the model's last turn are spent, and a provider may use their call ids again.
    last_turn = max((as_number(version) for node in MODEL for version in seen.get(node, {}).values()), default=0)
    return Agent(edits_in(edits()) if as_number(versions[EDITS]) > last_turn else {})
