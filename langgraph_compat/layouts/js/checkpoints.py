"""The values and versions of a checkpoint and its writes, from one language to the other."""

import math
import random
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import partial
from typing import Any, NoReturn, TypeAlias

from xxhash import xxh3_64_intdigest

from langgraph_compat.errors import RefusedError
from langgraph_compat.layouts.js.to_js import value_to_js
from langgraph_compat.layouts.js.to_python import value_to_python
from langgraph_compat.wire import codec, json_codec
from langgraph_compat.wire.language import AGENT_MARK_VERSION, MARK, MARK_VERSION, TRACE, Language
from langgraph_compat.wire.records import (
    RESUME,
    Checkpoint,
    Metadata,
    Serialized,
    Value,
    Version,
    Write,
)
from langgraph_compat.wire.triggers import BRANCH_PREFIX, NULL_TASK, START, TRIGGER_PREFIXES
from langgraph_compat.wire.values import is_undefined

# Channel versions: text in Python, numbers in JS.
#
# Both are a counter and a fraction. The counter orders the versions of one lineage, and the fraction keeps
# forks apart, so those two properties are what a translation preserves.

_TEXT = re.compile(r"0*(\d{1,9})(?:\.(.*))?", re.ASCII)
_FRACTION = re.compile(r"0+\.(\d+)", re.ASCII)
# Seeding the global generator is common in user code, and would give two forks the same versions.
_RANDOM = random.SystemRandom()


def next_number(current: Version | None) -> Version:
    counter = 0 if current is None else math.floor(as_number(current))
    return _number(counter + 1, _RANDOM.random())


def _number(counter: int, fraction: float) -> int | float:
    return as_number(min(counter + fraction, math.nextafter(counter + 1, 0)))


def as_number(version: Version) -> int | float:
    if not isinstance(version, str):
        # A blob is found by its version as text, and JS spells 2.0 as "2".
        return int(version) if version == int(version) else version
    if not (parts := _TEXT.fullmatch(version)):
        raise RefusedError(
            f"The channel version {version!r} does not start with a counter, so it has no LangGraph.js form. "
            "Make versions with the saver's get_next_version()."
        )
    counter, rest = int(parts[1]), parts[2] or "0.0"
    if (digits := _FRACTION.fullmatch(rest)) and (number := float(f"{counter}.{digits[1]}")) < counter + 1:
        return as_number(number)
    return _number(counter, xxh3_64_intdigest(rest.encode()) / 2**64)


def as_text(version: Version) -> str:
    if isinstance(version, str):
        return version
    counter, _, digits = f"{Decimal(repr(version)):f}".partition(".")
    return f"{counter:0>32}.0.{digits or 0}"


def translated_versions(fields: dict[str, Any], to: Language) -> dict[str, Any]:
    """A checkpoint's fields with every version in the form that `to` uses."""
    convert = as_number if to == "js" else as_text
    versions, seen = fields.get("channel_versions") or {}, fields.get("versions_seen") or {}
    return {
        **fields,
        "channel_versions": {channel: convert(version) for channel, version in versions.items()},
        "versions_seen": {
            node: {channel: convert(version) for channel, version in read.items()} for node, read in seen.items()
        },
    }


# Called with a channel and a description of the value in it that cannot be translated exactly.
OnChannelLoss: TypeAlias = Callable[[str, str], None]


def refuse_to_open(checkpoint: Serialized) -> NoReturn:
    raise RefusedError(
        f"A checkpoint is stored as {checkpoint.tag!r}, which is encrypted or in a custom format, and cannot "
        "be translated. Copy the thread without changing its layout."
    )


def _value(channel: str, value: Value, to: Language, on_loss: OnChannelLoss, from_js: bool) -> Serialized | None:
    if to == "python":
        return value_to_python(channel, value, partial(on_loss, channel))
    # Python's own JSON, from old releases, is checked like any other value.
    if from_js and isinstance(value, Serialized) and value.tag == "json":
        return value
    return value_to_js(channel, value, partial(on_loss, channel))


def translated_checkpoint(
    checkpoint: Checkpoint,
    to: Language,
    on_loss: OnChannelLoss,
    *,
    version_form: Language | None = None,
    from_js: bool = False,
) -> Checkpoint:
    fields = translated_versions(checkpoint.fields, version_form or to)
    if (mark := fields.pop(MARK, MARK_VERSION)) not in (MARK_VERSION, AGENT_MARK_VERSION):
        raise RefusedError(
            f"The checkpoint uses version {mark!r} of the JS layout, and this release knows only "
            f"{MARK_VERSION} and {AGENT_MARK_VERSION}. Upgrade langgraph-compat."
        )
    if to == "js":
        fields.pop("channel_values", None)
        fields[MARK] = mark
    else:
        fields["versions_seen"].pop(TRACE, None)
        fields["channel_values"] = None
    values: dict[str, Value] = {
        channel: translated
        for channel, value in checkpoint.channel_values.items()
        if (translated := _value(channel, value, to, on_loss, from_js)) is not None
    }
    return Checkpoint(fields, values)


def with_defaults_versioned(checkpoint: Checkpoint, on_loss: OnChannelLoss) -> Checkpoint:
    """JS on SQLite stores the default of a key that was never written, with no version. Python keeps no such value."""
    versions, held = checkpoint.channel_versions, dict(checkpoint.channel_values)
    is_state_graph = any(name == START or name.startswith(BRANCH_PREFIX) for name in versions)
    for name in held.keys() - versions.keys():
        if name.startswith(("__pregel", *TRIGGER_PREFIXES)) or is_undefined(default := codec.load(held[name])):
            del held[name]
        elif not is_state_graph:
            del held[name]
            if default:
                on_loss(name, "the default of a channel that was never written, which as a value could trigger a node")
    versions = {**versions, **{name: 0 for name in held if name not in versions}}
    return Checkpoint({**checkpoint.fields, "channel_versions": versions}, held)


def metadata_to_js(metadata: Metadata, on_loss: OnChannelLoss) -> Metadata:
    """Releases before 0.5 list each step's writes in its metadata, in a form that makes LangGraph.js throw."""
    translated = dict(metadata)
    for key, value in metadata.items():
        if isinstance(value, dict | list) and b'"lc":' in (text := json_codec.render_as_python(value)):
            place = f"metadata.{key}"
            translated[key] = codec.load(value_to_js(place, Serialized("json", text), partial(on_loss, place)))
    return translated


def translated_writes(
    writes: Iterable[Write], to: Language, on_loss: OnChannelLoss, *, from_js: bool = False
) -> tuple[Write, ...]:
    return tuple(
        write._replace(value=_value(write.channel, write.value, to, on_loss, from_js) or codec.NULL) for write in writes
    )


def without_relayed_answer(writes: Iterable[Write], namespace: str) -> tuple[Write, ...]:
    """Drop the copy of `Command(resume=...)` that JS keeps in each subgraph.

    JS replaces it on the next resume. Python would not, and would give the old answer to the next question.
    """
    return tuple(
        write for write in writes if not (namespace and write.task_id == NULL_TASK and write.channel == RESUME)
    )
