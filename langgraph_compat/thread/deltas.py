"""What is known of the reducers of DeltaChannels, which no checkpoint names."""

from collections.abc import Iterable
from typing import Any, TypeVar

from langgraph_compat.reader.thread_index import ThreadIndex
from langgraph_compat.wire.records import Address
from langgraph_compat.wire.values import OVERWRITE, Code, Ext

T = TypeVar("T")

FILES = "files"
_REMOVE_ALL = "__remove_all__"
# A subgraph inherits its caller's metadata, so there only this node shows that it is a deep agent itself.
_DEEP_AGENTS_NODE = "patchtoolcallsmiddleware"


def is_deep_agent(index: ThreadIndex, address: Address, channels: Iterable[str]) -> bool:
    """Whether `messages` and `files` have deepagents' own reducers. `channels` are the checkpoint's."""
    entries = (entry for other, entry in index.checkpoints.items() if other.namespace == address.namespace)
    if not any(entry.metadata.get("ls_integration") == "deepagents" for entry in entries):
        return False
    return not address.namespace or any(_DEEP_AGENTS_NODE in channel.lower() for channel in channels)


def merge(state: dict[object, T], items: Iterable[tuple[object, T | None]], *, are_files: bool = False) -> None:
    """Apply one write of messages by id, or of files by path, as their reducers do. None removes an item."""
    for key, item in items:
        if item is not None:
            state[key] = item
        elif key == _REMOVE_ALL and not are_files:
            state.clear()
        else:
            state.pop(key, None)


def whole_value(raw: Any) -> tuple[Any, ...]:
    """The value of a snapshot or an `Overwrite`, or nothing."""
    match raw:
        case Ext(code=Code.DELTA_SNAPSHOT, payload=value) | {"lc": 2, "type": "delta_snapshot", "value": value}:
            return (value,)
        case Ext(payload=["langgraph.types", "Overwrite", {"value": value}, *_]):
            return (value,)
        case {"type": "__overwrite__", "value": value}:
            return (value,)
    return (raw[OVERWRITE],) if type(raw) is dict and raw.keys() == {OVERWRITE} else ()
