"""The values and versions of a checkpoint and its writes, from one language to the other."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NoReturn, TypeAlias

from langgraph_compat.errors import RefusedError
from langgraph_compat.wire import codec, jsontext, whole
from langgraph_compat.wire.js import extras, versions
from langgraph_compat.wire.js.language import MARK, MARK_VERSION, Language
from langgraph_compat.wire.js.tasks import NULL_TASK
from langgraph_compat.wire.js.to_js import value_to_js
from langgraph_compat.wire.js.to_python import value_to_python
from langgraph_compat.wire.records import RESUME, Checkpoint, CheckpointRecord, Metadata, Stored, Value, Write

# Told the channel, and what in it cannot cross unchanged.
OnChannelLoss: TypeAlias = Callable[[str, str], None]


def refuse_to_open(checkpoint: Stored) -> NoReturn:
    raise RefusedError(
        f"A checkpoint is stored as {checkpoint.tag!r}, which is encrypted or in a custom format, and cannot "
        "be translated. Copy the thread without changing its layout."
    )


def opened(record: CheckpointRecord) -> CheckpointRecord:
    """The record with its values apart and its writes under their own task ids."""
    checkpoint = whole.split(record.checkpoint)
    if isinstance(checkpoint, Stored):
        refuse_to_open(checkpoint)
    return replace(record, checkpoint=checkpoint, writes=extras.unranked(record.writes))


def _value(channel: str, value: Value, to: Language, on_loss: OnChannelLoss, from_js: bool) -> Stored | None:
    if to == "python":
        return value_to_python(channel, value, partial(on_loss, channel))
    # Python's own JSON, from old releases, is checked like any other value.
    if from_js and isinstance(value, Stored) and value.tag == "json":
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
    fields = versions.translated(checkpoint.fields, version_form or to)
    if (mark := fields.pop(MARK, MARK_VERSION)) != MARK_VERSION:
        raise RefusedError(
            f"The checkpoint uses version {mark!r} of the JS layout, and this release knows only "
            f"{MARK_VERSION}. Upgrade langgraph-compat."
        )
    if to == "js":
        fields.pop("channel_values", None)
        fields[MARK] = MARK_VERSION
    else:
        fields["channel_values"] = None
    values: dict[str, Value] = {
        channel: translated
        for channel, value in checkpoint.channel_values.items()
        if (translated := _value(channel, value, to, on_loss, from_js)) is not None
    }
    return Checkpoint(fields, values)


def metadata_to_js(metadata: Metadata, on_loss: OnChannelLoss) -> Metadata:
    """Releases before 0.5 list each step's writes in its metadata, in a form that makes LangGraph.js throw."""
    translated = dict(metadata)
    for key, value in metadata.items():
        if isinstance(value, dict | list) and b'"lc":' in (text := jsontext.render_as_python(value)):
            place = f"metadata.{key}"
            translated[key] = codec.load(value_to_js(place, Stored("json", text), partial(on_loss, place)))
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
