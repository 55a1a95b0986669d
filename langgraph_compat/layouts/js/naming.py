"""The names of one graph's nodes and state keys on the two sides of a translation."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from langgraph_compat.wire import codec
from langgraph_compat.wire.language import Language, PerLanguage
from langgraph_compat.wire.records import DELTA_COUNTERS, TASKS, Checkpoint, Metadata, Serialized, Value, Version, Write
from langgraph_compat.wire.triggers import BRANCH_PREFIX, HANDLER_PREFIX, START
from langgraph_compat.wire.values import JOIN_PREFIX, Ext, is_deferred_barrier

T = TypeVar("T")

FAILED_NODE = "__error_source_node__"


def _counter(version: Version | None) -> int:
    return -1 if version is None else int(str(version).partition(".")[0])


class Naming:
    """`nodes` and `keys` lead from the side called "python" to the side called "js".

    A thread that is renamed within one language has that language as `only`. Its old names are then on that
    language's side, its new names are on the other, and both sides hash task ids in the same way.
    """

    def __init__(self, nodes: Mapping[str, str], keys: Mapping[str, str], only: Language | None = None) -> None:
        self.only = only
        self._nodes = PerLanguage({js: python for python, js in nodes.items()}, nodes)
        self._keys = PerLanguage({js: python for python, js in keys.items()}, keys)

    def node(self, name: str, to: Language) -> str:
        if name.startswith(HANDLER_PREFIX):
            return HANDLER_PREFIX + self.node(name.removeprefix(HANDLER_PREFIX), to)
        return self._nodes.of(to).get(name, name)

    def nodes(self, name: str) -> PerLanguage[str]:
        """A node's name on both sides, given its name on the Python side."""
        return PerLanguage(name, self.node(name, "js"))

    def stored_node(self, name: str) -> str:
        """A node's name on the Python side, given its name in a stored row."""
        return name if self.only == "python" else self.node(name, "python")

    def channel(self, name: str, to: Language) -> str:
        if name.startswith(BRANCH_PREFIX):
            return BRANCH_PREFIX + self.node(name.removeprefix(BRANCH_PREFIX), to)
        if not (name.startswith(JOIN_PREFIX) and (nodes := self._nodes.of(to))):
            return self._keys.of(to).get(name, name)
        sources, _, target = name.removeprefix(JOIN_PREFIX).rpartition(":")
        # The sources are not split, since a node's own name may contain a plus.
        choices = "|".join(map(re.escape, sorted(nodes, key=len, reverse=True)))
        sources = re.sub(rf"(?<![^+])(?:{choices})(?![^+])", lambda found: nodes[found[0]], sources)
        return f"{JOIN_PREFIX}{sources}:{self.node(target, to)}"

    def keyed(self, by_channel: Mapping[str, T], to: Language) -> dict[str, T]:
        return {self.channel(name, to): item for name, item in by_channel.items()}

    def named(
        self, fields: Mapping[str, Any], values: Mapping[str, T], to: Language
    ) -> tuple[dict[str, Any], dict[str, T]]:
        """A checkpoint's fields and values under their new names. If two get the same name, the newer stays."""
        versions = fields.get("channel_versions") or {}
        kept: dict[str, str] = {}
        for old in {**versions, **values}:
            new = self.channel(old, to)
            if new not in kept or _counter(versions.get(old)) > _counter(versions.get(kept[new])):
                kept[new] = old
        seen: dict[str, dict[str, Version]] = {}
        for node, read in (fields.get("versions_seen") or {}).items():
            merged = seen.setdefault(self.node(node, to), {})
            for old, version in read.items():
                new = self.channel(old, to)
                merged[new] = max(version, merged[new], key=_counter) if new in merged else version
        named = {**fields, "versions_seen": seen}
        named["channel_versions"] = {new: versions[old] for new, old in kept.items() if old in versions}
        if fields.get("updated_channels"):
            named["updated_channels"] = sorted({self.channel(name, to) for name in fields["updated_channels"]})
        return named, {self.channel(old, to): value for old, value in values.items() if old in kept.values()}

    def checkpoint(self, checkpoint: Checkpoint, to: Language) -> Checkpoint:
        fields, values = self.named(checkpoint.fields, checkpoint.channel_values, to)
        return Checkpoint(fields, {name: self._value(name, value, to) for name, value in values.items()})

    def writes(self, writes: Iterable[Write], to: Language) -> tuple[Write, ...]:
        named = (write._replace(channel=self.channel(write.channel, to)) for write in writes)
        return tuple(w._replace(value=codec.as_serialized(self._value(w.channel, w.value, to))) for w in named)

    def metadata(self, metadata: Metadata, to: Language) -> Metadata:
        counters = metadata.get(DELTA_COUNTERS)
        return {**metadata, DELTA_COUNTERS: self.keyed(counters, to)} if isinstance(counters, dict) else metadata

    def holds_names(self, channel: str) -> bool:
        """Whether `converted` may change the channel's values, so that they are worth decoding."""
        return channel in (START, TASKS, FAILED_NODE) or channel.startswith(JOIN_PREFIX)

    def _value(self, channel: str, value: Value, to: Language) -> Value:
        if not (isinstance(value, Serialized) and self.holds_names(channel)):
            return value
        converted = self.converted(channel, loaded := codec.load(value), to)
        return value if converted == loaded else codec.dump(value.tag, converted)

    def converted(self, channel: str, value: Any, to: Language) -> Any:
        """A raw value, in either language's form, with the names in it changed. `channel` has its new name."""
        if channel == START:
            return self.state(value, to)
        if channel == TASKS:
            return [self.send(send, to) for send in value] if type(value) is list else self.send(value, to)
        if channel == FAILED_NODE or channel.startswith(JOIN_PREFIX):
            return self._node_names(value, to)
        return value

    def _node_names(self, value: Any, to: Language) -> Any:
        match value:
            case str():
                return self.node(value, to)
            case [names, finished] if is_deferred_barrier(value):
                return [self._node_names(names, to), finished]
            case list():
                return [self._node_names(name, to) for name in value]
            case Ext(payload=["builtins", "set", names]):
                return Ext(value.code, ["builtins", "set", self._node_names(names, to)])
        return value

    def send(self, send: Any, to: Language) -> Any:
        match send:
            case {"node": str(node), "args": argument}:
                return {**send, "node": self.node(node, to), "args": self.argument(node, argument, to)}
            case {"node": str(node)}:
                return {**send, "node": self.node(node, to)}
            case Ext(payload=[module, "Send", [str(node), argument, *rest]]):
                return Ext(send.code, [module, "Send", [self.node(node, to), self.argument(node, argument, to), *rest]])
        return send

    def argument(self, node: str, argument: Any, to: Language) -> Any:
        """The argument of a Send with its keys renamed. `node` is the target's old name."""
        return self.state(argument, to)

    def state(self, state: Any, to: Language) -> Any:
        """A run's input or a Send's argument, with its keys renamed."""
        return self.keyed(state, to) if type(state) is dict else state


SAME = Naming({}, {})
