"""The threads of Agent Server, from the parts that it stores in any of its forms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from langgraph_compat.db.rows import in_order
from langgraph_compat.errors import RefusedError
from langgraph_compat.transfer.sources.base import SourceThread, with_sends
from langgraph_compat.wire import codec, thread_metadata
from langgraph_compat.wire.records import (
    THREAD,
    Address,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Metadata,
    Serialized,
    Transcript,
    TranscriptEntry,
    Write,
    values_in,
)

_LEFT = "Agent Server's assistants, runs, cron jobs and Store are not copied, nor is a thread that has no checkpoint"


def with_thread_metadata(records: list[CheckpointRecord], own: Metadata) -> list[CheckpointRecord]:
    """The sorted records, with the server's metadata of the thread as the thread's own. It wins over that of runs."""
    roots = [record for record in records if not record.address.namespace]
    if not (roots and own):
        return records
    known = thread_metadata.of_checkpoints(record.metadata for record in roots)
    values = known.values | {key: value for key, value in own.items() if thread_metadata.is_thread_key(key)}
    title = next((text for key in ("title", "thread_name") if isinstance(text := own.get(key), str) and text), None)
    marked = replace(known.with_values(values), title=title).marked(roots[-1].metadata)
    marked[THREAD]["metadata"] = values  # the copy masks them, and knows which keys to keep
    return [replace(record, metadata=marked) if record is roots[-1] else record for record in records]


def assemble(
    thread: SourceThread,
    records: list[CheckpointRecord],
    writes: Mapping[Address, list[Write]],
    own: Metadata,
    allow_pickle: bool,
    transcripts: Sequence[Transcript | TranscriptEntry] = (),
) -> SourceThread:
    """Give `thread` its items. The `records` have no writes yet."""
    items: dict[Address, CheckpointRecord | LooseWrites] = {
        address: LooseWrites(address, in_order(group)) for address, group in writes.items() if group
    }
    for record in with_thread_metadata(sorted(records, key=lambda record: record.address), own):
        if isinstance(checkpoint := record.checkpoint, Checkpoint):
            applied = writes.get(record.address._replace(checkpoint_id=record.parent_id or ""), [])
            checkpoint = with_sends(checkpoint, in_order(applied), thread)
        items[record.address] = replace(record, checkpoint=checkpoint, writes=in_order(writes.get(record.address, [])))
    for item in items.values():
        for channel, value in values_in(item):
            if isinstance(value, Serialized):
                check_tag(value, f"Its channel {channel!r}", allow_pickle)
    for entry in transcripts:
        if isinstance(entry, TranscriptEntry):
            check_tag(entry.value, "One of its transcripts", allow_pickle)
    thread.items += [*(items[address] for address in sorted(items)), *transcripts] if records else []
    thread.notes.append(_LEFT)
    thread.uncount_lost_writes()
    return thread


def check_tag(value: Serialized, subject: str, allow_pickle: bool) -> None:
    tag = value.tag.removesuffix("+aes")
    if tag == "pickle" and not allow_pickle:
        raise RefusedError(
            f"{subject} holds a pickled object, and loading that runs whatever code it names. If you trust it, pass "
            "--allow-pickle (allow_pickle=True), and read the copy with `JsonPlusSerializer(pickle_fallback=True)`."
        )
    if tag != "pickle" and not codec.is_readable(tag):
        raise RefusedError(
            f"{subject} is stored as {value.tag!r}, which only that server reads. Save its answer to "
            "`GET /threads/ID/state`, and give the file to `langgraph-compat import`."
        )
