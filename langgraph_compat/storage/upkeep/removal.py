"""Deleting chosen checkpoints, with whatever only they use."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import astuple, dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any

from sqlalchemy import delete, null, select, update

from langgraph_compat.storage import compacting, piece_rows, sql, transcript_rows
from langgraph_compat.storage.rows import stored_of
from langgraph_compat.storage.tables import Tables
from langgraph_compat.storage.upkeep.outline import BlobKey, Outline
from langgraph_compat.wire import codec, whole
from langgraph_compat.wire.compact import tree
from langgraph_compat.wire.compact.tree import Head, PieceId
from langgraph_compat.wire.postgres_form import version_key
from langgraph_compat.wire.records import Address, CheckpointRecord, Stored, Transcript


@dataclass(frozen=True, slots=True)
class Removed:
    """What was deleted, or would be. `bytes` counts stored values, without indexes or row overhead."""

    threads: int = 0
    checkpoints: int = 0
    writes: int = 0
    bytes: int = 0

    def __add__(self, other: "Removed") -> "Removed":
        return Removed(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def _delete_at(tables: Tables, name: str) -> Any:
    table = getattr(tables, name)
    return delete(table).where(sql.in_namespace(table), sql.one_of(tables, table.c.checkpoint_id, "ids"))


def _orphan(tables: Tables) -> Any:
    table = tables.checkpoints
    children = sql.in_namespace(table) & sql.one_of(tables, table.c.checkpoint_id, "ids")
    return update(table).where(children).values(parent_checkpoint_id=null())


def _delete_blobs(tables: Tables) -> Any:
    table = tables.blobs
    versions = sql.one_of(tables, table.c.version, "versions")
    return delete(table).where(sql.in_namespace(table), table.c.channel == sql.text_param("channel"), versions)


def _tagged(tables: Tables, name: str, tag: str, *columns: str) -> Any:
    table = getattr(tables, name)
    wanted = sql.in_thread(table) & (table.c.type == sql.constant(f"'{tag}'"))
    return select(table.c.checkpoint_ns, *(table.c[column] for column in columns)).where(wanted)


def heads_in_use(
    outline: Outline, gone: Collection[Address] = (), freed: Collection[BlobKey] = ()
) -> dict[str, list[Head]]:
    """By channel, the compact values of every row that stays, writes without a checkpoint included."""
    link, thread_id = outline.link, outline.thread_id
    heads = defaultdict[str, list[Head]](list)
    tagged = partial(link.run, _tagged, thread=thread_id)
    for ns, at, channel, data in tagged("writes", tree.TAG, "checkpoint_id", "channel", link.tables.write_data.name):
        if (thread_id, ns, at) not in gone:
            heads[channel] += compacting.heads_of([stored_of(tree.TAG, data)])
    if link.tables.postgres:
        for ns, channel, version, data in tagged("blobs", tree.TAG, "channel", "version", "blob"):
            if (ns, channel, version) not in freed:
                heads[channel] += compacting.heads_of([stored_of(tree.TAG, data)])
    else:
        for ns, at, data in tagged("checkpoints", whole.APART_TAG, "checkpoint_id", "checkpoint"):
            for channel, value in () if (thread_id, ns, at) in gone else whole.split_apart(data).channel_values.items():
                heads[channel] += compacting.heads_of([value])
    return heads


def pieces_under(outline: Outline, *heads: list[Head]) -> set[PieceId]:
    nodes, leaves = piece_rows.fetch_trees(outline.link, outline.thread_id, chain(*heads), leaves=False)
    return leaves.union(nodes)


def heads_pointed_at(
    outline: Outline, transcripts: dict[Transcript, int], staying: list[Address]
) -> dict[Transcript, int]:
    """How much of each transcript the checkpoints that stay can read."""
    by_id = {transcript[1:3]: transcript for transcript in transcripts}
    namespaces = {namespace for namespace, _ in by_id}
    needed: dict[Transcript, int] = {}

    def need(transcript: Transcript | None, head: int) -> None:
        while transcript is not None and needed.get(transcript, -1) < head:
            needed[transcript] = head
            head = transcript.fork_seq or 0
            transcript = by_id.get((transcript.namespace, transcript.parent_transcript_id or ""))

    for record in outline.records(address for address in staying if address.namespace in namespaces):
        namespace, checkpoint = record.address.namespace, whole.split(record.checkpoint)
        for value in (
            [checkpoint] if isinstance(checkpoint, Stored) else map(tree.peek, checkpoint.channel_values.values())
        ):
            if isinstance(value, Stored) and not codec.is_readable(value.tag):
                # Without the key, any value may be a pointer.
                for transcript, last in transcripts.items():
                    need(transcript if transcript.namespace == namespace else None, last)
            elif pointer := codec.transcript_ref(value):
                need(by_id.get((namespace, pointer[0])), pointer[1])
    return needed


def _unused_pieces(outline: Outline, gone: Collection[Address], freed: Collection[BlobKey]) -> dict[PieceId, int]:
    pieces = piece_rows.sizes(outline.link, outline.thread_id)
    for piece_id in pieces_under(outline, *heads_in_use(outline, gone, freed).values()) if pieces else ():
        pieces.pop(piece_id, None)
    return pieces


def _remove_blobs(outline: Outline, blobs: Collection[BlobKey]) -> None:
    for (ns, channel), keys in groupby(sorted(blobs), lambda key: key[:2]):
        versions = sql.json_text([key.version for key in keys])
        outline.link.run(_delete_blobs, thread=outline.thread_id, ns=ns, channel=channel, versions=versions)


def release(outline: Outline, replaced: CheckpointRecord) -> None:
    """Delete the blobs that only a checkpoint's earlier form used, so that a redacted value does not stay behind."""
    if isinstance(replaced.checkpoint, Stored):
        return
    versions = replaced.checkpoint.channel_versions.items()
    held = {BlobKey(replaced.address.namespace, channel, version_key(version)) for channel, version in versions}
    if unused := held.difference(*(entry.blobs for entry in outline.checkpoints.values())):
        _remove_blobs(outline, unused)
        piece_rows.remove(outline.link, outline.thread_id, _unused_pieces(outline, (), ()))


def remove_writes(outline: Outline, addresses: Collection[Address]) -> None:
    _for_each_namespace(outline, addresses, _delete_at, "writes")


def remove(outline: Outline, doomed: Collection[Address], *, dry_run: bool = False) -> Removed:
    """Call it inside a transaction that excludes the thread's writers."""
    if not doomed:
        return Removed()
    link, thread_id, entries = outline.link, outline.thread_id, outline.checkpoints
    gone = set(doomed)
    staying = [address for address in entries if address not in gone]
    # Only blobs that a deleted checkpoint used: one that nothing names yet may be an official writer's next.
    unused = {key for address in gone for key in entries[address].blobs}.difference(
        *(entries[a].blobs for a in staying)
    )
    blobs = {key: size for key, size in outline.blob_sizes().items() if key in unused}
    pieces = _unused_pieces(outline, gone, blobs)
    transcripts = transcript_rows.in_thread(link, thread_id)
    needed = heads_pointed_at(outline, transcripts, staying)
    writes = [totals for address in gone for totals in outline.writes[address].values()]
    size = sum(entries[address].size for address in gone) + sum(totals.size for totals in writes)
    size += sum(blobs.values()) + sum(pieces.values())
    size += sum(transcript_rows.size_after(link, t, needed.get(t, 0)) for t in transcripts)
    if not dry_run:
        _for_each_namespace(outline, gone, _delete_at, "checkpoints")
        remove_writes(outline, gone)
        _for_each_namespace(outline, [address for address in staying if entries[address].parent in gone], _orphan)
        _remove_blobs(outline, blobs)
        piece_rows.remove(link, thread_id, pieces)
        for transcript in transcripts:
            transcript_rows.truncate(link, transcript, needed.get(transcript))
    return Removed(int(not staying), len(gone), sum(totals.rows for totals in writes), size)


def _for_each_namespace(
    outline: Outline, addresses: Collection[Address], statement: sql.Statement, *options: str
) -> None:
    for ns, group in groupby(sorted(addresses), lambda address: address.namespace):
        ids = sql.json_text([address.checkpoint_id for address in group])
        outline.link.run(statement, *options, thread=outline.thread_id, ns=ns, ids=ids)
