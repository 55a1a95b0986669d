"""Short forms of the saver's calls, and a comparison that sees types."""

from langgraph.checkpoint.base import empty_checkpoint

LAYOUTS = ("python", "compact")


def config(thread_id="t", namespace="", checkpoint_id=None):
    where = {"thread_id": thread_id, "checkpoint_ns": namespace}
    return {"configurable": where | ({"checkpoint_id": checkpoint_id} if checkpoint_id else {})}


def put_arguments(values, parent=None, metadata=None):
    """What `put` takes to store a checkpoint in which every one of `values` is new."""
    checkpoint = empty_checkpoint()
    versions = dict.fromkeys(values, f"{1:032}.{checkpoint['id']}")
    checkpoint |= {"v": 4, "channel_values": values, "channel_versions": versions}
    return parent or config(), checkpoint, metadata or {}, versions


def put(saver, values, parent=None, metadata=None):
    return saver.put(*put_arguments(values, parent, metadata))


def values_at(saver, where=None):
    return saver.get_tuple(where or config()).checkpoint["channel_values"]


def exact(value):
    """A form that is equal only for the same types and values: 1, 1.0 and True differ, and NaN equals NaN."""
    if isinstance(value, dict):
        return {repr(key): exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(exact, value)]
    return f"{type(value).__name__} {value!r}"
