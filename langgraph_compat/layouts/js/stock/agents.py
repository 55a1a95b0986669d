"""A stock agent's checkpoint and writes from one language's names and shapes to the other's. Values are JSON."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

from langgraph_compat.layouts.js.naming import Naming
from langgraph_compat.layouts.js.stock import differences, values
from langgraph_compat.layouts.js.stock.differences import EDITS, FILES, KEYS_ONLY_IN, TOOLS
from langgraph_compat.layouts.js.stock.values import Edits
from langgraph_compat.wire import codec
from langgraph_compat.wire.language import AGENT_MARK_VERSION, MARK, TRACE, Language, other
from langgraph_compat.wire.records import RESUME, TASKS, Checkpoint, Metadata, Serialized, Value, Write
from langgraph_compat.wire.triggers import BRANCH_PREFIX, JS_BARRIER, is_unseen

T = TypeVar("T")

MESSAGES = "messages"


class OtherGraph(Naming):
    """The naming of `create_react_agent`, with the state `keys` that it uses, or of a user's graph, with no keys.

    Only the Sends that are in `ToolNode`'s own form change. No name shows where those occur, since a thread may
    have been renamed, and Python's `ToolNode` would answer JS's form by running every call in each task.
    """

    def __init__(self, keys: Mapping[str, str]) -> None:
        super().__init__({}, keys)
        self._js_keys = frozenset(keys.values())

    def named(
        self, fields: Mapping[str, Any], values: Mapping[str, T], to: Language
    ) -> tuple[dict[str, Any], dict[str, T]]:
        if not self._js_keys:
            return dict(fields), dict(values)
        named, kept = super().named(fields, values, to)
        if to == "js" and not self._js_keys.isdisjoint(named["channel_versions"]):
            named[MARK] = AGENT_MARK_VERSION
        return named, kept

    def checkpoint(self, checkpoint: Checkpoint, to: Language) -> Checkpoint:
        converted = super().checkpoint(checkpoint, to)
        if to == "js" and converted.channel_values.get(TASKS) != checkpoint.channel_values.get(TASKS):
            converted.fields[MARK] = AGENT_MARK_VERSION
        return converted

    def writes(self, writes: Iterable[Write], to: Language) -> tuple[Write, ...]:
        writes = tuple(writes)
        return super().writes(writes, to) if self._js_keys or any(w.channel == TASKS for w in writes) else writes

    def _value(self, channel: str, value: Value, to: Language) -> Value:
        word = differences.CALL_WITH_STATE if to == "js" else differences.CALL
        has_calls = channel == TASKS and isinstance(value, Serialized) and word.encode() in value.data
        return super()._value(channel, value, to) if has_calls else value

    def send(self, send: Any, to: Language) -> Any:
        match send:
            case {"node": str(), "args": argument}:
                return {**send, "args": values.tool_send(argument, to, True, {})}
        return send


class Agent(Naming):
    """The naming of `create_agent` and deepagents at one checkpoint. `edits` are the edited calls still to run."""

    def __init__(self, edits: Edits) -> None:
        super().__init__(differences.NODES, differences.KEYS)
        self._edits = edits

    def named(
        self, fields: Mapping[str, Any], values: Mapping[str, T], to: Language
    ) -> tuple[dict[str, Any], dict[str, T]]:
        named, kept = super().named(fields, values, to)
        if to == "js":
            named["versions_seen"][TRACE] = {}
            return {**named, MARK: AGENT_MARK_VERSION}, kept
        dropped = set(KEYS_ONLY_IN.js)
        if MARK not in fields:
            dropped.update(KEYS_ONLY_IN.python, () if self._edits else [EDITS])
        named["channel_versions"] = {name: v for name, v in named["channel_versions"].items() if name not in dropped}
        return named, {name: value for name, value in kept.items() if name not in dropped}

    def checkpoint(self, checkpoint: Checkpoint, to: Language) -> Checkpoint:
        if to == "python" and codec.load(checkpoint.channel_values.get(TASKS)) == [JS_BARRIER]:
            versions = {name: v for name, v in checkpoint.channel_versions.items() if name != TASKS}
            held = {name: value for name, value in checkpoint.channel_values.items() if name != TASKS}
            checkpoint = Checkpoint({**checkpoint.fields, "channel_versions": versions}, held)
        return super().checkpoint(checkpoint, to)

    def writes(self, writes: Iterable[Write], to: Language) -> tuple[Write, ...]:
        writes = tuple(writes)
        own = {write.task_id: Agent(edits_in(write.value)) for write in writes if write.channel == EDITS}
        result: list[Write] = []
        for write in writes:
            if to == "python" and write.channel in KEYS_ONLY_IN.js:  # The row stays, to show that its task finished.
                result.append(write._replace(channel="__no_writes__", value=Serialized("json", b"null")))
            elif to == "js" and write.channel == MESSAGES and write.task_id not in own:
                result.append(write)
            else:
                result += Naming.writes(own.get(write.task_id, self), [write], to)
        return tuple(result)

    def metadata(self, metadata: Metadata, to: Language) -> Metadata:
        return {differences.INTEGRATION: differences.INTEGRATIONS[0], **metadata} if to == "python" else metadata

    def holds_names(self, channel: str) -> bool:
        shaped = channel in (MESSAGES, FILES, RESUME) or self.channel(channel, "python") in differences.FIELDS
        return shaped or super().holds_names(channel)

    def _value(self, channel: str, value: Value, to: Language) -> Value:
        if not (isinstance(value, Serialized) and value.tag == "json"):
            return value
        if channel == MESSAGES and not (self._edits if to == "js" else values.may_have_edits(value.data)):
            return value
        return super()._value(channel, value, to)

    def converted(self, channel: str, value: Any, to: Language) -> Any:
        if channel == FILES:
            return values.unwrapped(value, partial(values.files, to=to))
        if channel == MESSAGES and to == "js":
            return values.unwrapped(value, partial(values.with_edits, edits=self._edits))
        if channel == MESSAGES:
            return values.unwrapped(value, partial(values.without_edits, restore=bool(self._edits)))
        if (name := self.channel(channel, "python")) in differences.FIELDS:
            return values.unwrapped(value, partial(values.reshaped, channel=name, to=to))
        return super().converted(channel, value, to)

    def state(self, state: Any, to: Language) -> Any:
        if type(state) is not dict:
            return state
        dropped = KEYS_ONLY_IN.js if to == "python" else ()
        named = self.keyed({key: item for key, item in state.items() if key not in dropped}, to)
        return {key: Agent({}).converted(key, item, to) for key, item in named.items()}

    def send(self, send: Any, to: Language) -> Any:
        match send:
            case {"node": node, "args": argument} if node == TOOLS:
                send = {**send, "args": values.tool_send(argument, to, False, self._edits)}
        return super().send(send, to)

    def replayed(self, channel: str, value: Value) -> Value:
        """The Python form of a snapshot or a write from which a delta channel is rebuilt."""
        if channel != MESSAGES or not (isinstance(value, Serialized) and values.may_have_edits(value.data)):
            return self._value(channel, value, "python")
        # Python's review writes the AI message first. JS writes whole conversations, and keeps the edited calls.
        loaded = codec.load(value)
        restore = values.is_snapshot(loaded) or values.last_reply(loaded)[0] == 0
        return codec.dump("json", values.unwrapped(loaded, partial(values.without_edits, restore=restore)))


def edits_in(value: Value) -> Edits:
    loaded = codec.load(value)
    return loaded if type(loaded) is dict else {}


def respell_request(interrupt: dict[str, Any], node: str, to: Language) -> None:
    """Rename the fields of an approval request in place. `node` raised it, perhaps inside a graph of any kind."""
    if node == differences.REVIEW and "value" in interrupt:
        interrupt["value"] = values.respelled(interrupt["value"], differences.REQUEST, to)


def lacks(language: Language, channel: str) -> bool:
    """Whether the channel triggers a stock node that this language's agent does not have."""
    return any(fnmatchcase(channel, BRANCH_PREFIX + node) for node in differences.NODES_ONLY_IN.of(other(language)))


def state_losses(naming: Naming, checkpoint: Checkpoint, to: Language) -> Iterator[tuple[str, str]]:
    """The channel and the reason for each value of a middleware that `to` does not have."""
    for node, patterns in differences.STATE_ONLY_IN.of(other(to)).items() if isinstance(naming, Agent) else ():
        for channel, value in checkpoint.channel_values.items() if node in checkpoint.versions_seen else ():
            if any(fnmatchcase(channel, pattern) for pattern in patterns) and codec.load(value):
                yield channel, f"the state of {node.partition('.')[0]}, which the other agent lacks"


def agent_losses(
    naming: Naming, checkpoint: Checkpoint, writes: Iterable[Write], to: Language
) -> Iterator[tuple[str, str]]:
    """The channel and the reason for each value or next task that `to` would skip or get wrong. Takes the JS form."""
    if not isinstance(naming, Agent):
        return
    yield from state_losses(naming, checkpoint, to)
    writes, held = tuple(writes), checkpoint.channel_values
    next_channels = {write.channel for write in writes}
    next_channels |= {name for name in held if is_unseen(checkpoint, name.removeprefix(BRANCH_PREFIX), name)}
    for channel in sorted(name for name in next_channels if name.startswith(BRANCH_PREFIX)):
        node = channel.removeprefix(BRANCH_PREFIX)
        if lacks(to, channel):
            yield channel, f"a run that stopped at {node!r}, a node that the other agent lacks; {_GO_ON}"
        elif node == differences.LOAD_SKILLS and to == "python" and not _has_skills(held):
            yield channel, f"a run that stopped at {node!r} with no skills loaded, too late for Python; {_GO_ON}"
    if to == "python":
        sends = [*(codec.load(held.get(TASKS)) or ()), *(codec.load(w.value) for w in writes if w.channel == TASKS)]
        inputs = [send.get("args") for send in sends if type(send) is dict and send.get("node") == TOOLS]
        conversations = [
            state.get(MESSAGES) for state in inputs if type(state) is dict and differences.CALL not in state
        ]
        if BRANCH_PREFIX + TOOLS in next_channels:
            conversations += [codec.load(w.value) for w in writes if w.channel == MESSAGES and _is_review(w, writes)]
            if not any(write.channel == MESSAGES for write in writes):
                conversations.append(codec.load(held.get(MESSAGES)))
        if any(map(values.answered_calls, conversations)):
            yield TASKS, f"a run that stopped at {TOOLS!r} with calls that Python would run, though answered; {_GO_ON}"


_GO_ON = "let the side that stopped it take the next step"


def _has_skills(held: Mapping[str, Value]) -> bool:
    names = differences.SKILLS, differences.KEYS[differences.SKILLS]
    return any(type(codec.load(held.get(name))) is list for name in names)


def _is_review(write: Write, writes: tuple[Write, ...]) -> bool:
    """Whether the write is a review's, which shows in that its task also starts the tools."""
    return any(other.task_id == write.task_id and other.channel == BRANCH_PREFIX + TOOLS for other in writes)
