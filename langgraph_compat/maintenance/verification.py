"""Finding damage in a thread, from its rows alone."""

from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from sqlalchemy import select
from xxhash import xxh3_128_digest

from langgraph_compat.backends.base import MissingBlobError
from langgraph_compat.db import remnants, sql, transcript_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.layouts.compact import usage
from langgraph_compat.maintenance import removal
from langgraph_compat.maintenance.value_checks import BadValueError, ValueChecks
from langgraph_compat.reader import pieces
from langgraph_compat.reader.thread_index import ChannelSummary, Entry, ThreadIndex, summary_of
from langgraph_compat.wire import codec, ids
from langgraph_compat.wire.language import language_of
from langgraph_compat.wire.records import (
    Address,
    BlobKey,
    Checkpoint,
    CheckpointRecord,
    Serialized,
    updates_in,
    values_in,
)

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

Kind: TypeAlias = Literal[
    "missing-blob",
    "missing-piece",
    "undecodable",
    "lineage",
    "delta-chain",
    "transcript",
    "mixed-language",
    "orphan",
    "unchecked",
]


@dataclass(frozen=True, slots=True)
class Finding:
    """What `verify` found, by its `kind`.

    missing-blob: Postgres lacks the row that holds a value. This can go unnoticed if an official saver stored the
        checkpoint with durability="exit", or pruned its parent.
    missing-piece: A part of a compact value is missing or changed.
    undecodable: Something does not parse, or does not decrypt with the key.
    lineage: A parent is missing from inside the history, or sorts after its child.
    delta-chain: A write or an ancestor that a DeltaChannel needs is gone.
    transcript: Entries of a transcript are missing.
    mixed-language: Both Python and LangGraph.js wrote the thread, each in its own form.
    orphan: Nothing uses these rows, such as the writes of a killed run.
    unchecked: Values are pickled, custom, or encrypted with no key given.
    """

    kind: Kind
    # False for what interrupted or overlapping work leaves behind, which changes no checkpoint's state, and
    # for values that could not be checked.
    is_damage: bool
    thread_id: str
    namespace: str | None
    checkpoint_id: str | None
    channel: str | None
    detail: str
    # For "unchecked": how many.
    values: int = 0


def _addresses(tables: Tables) -> Any:
    key = list(tables.checkpoints.primary_key)
    return select(*key).where(sql.in_thread(tables.checkpoints))


def _updates(entry: Entry, channel: str) -> int:
    return updates_in(entry.metadata, channel)


def _is_own_ancestor(index: ThreadIndex, address: Address) -> bool:
    walked, step = set[Address](), index.checkpoints[address].parent
    while step is not None and step in index.checkpoints and step not in walked:
        walked.add(step)
        step = index.checkpoints[step].parent
    return address in walked


class _Check:
    def __init__(self, conn: Connection, thread_id: str, serializer: "Serializer | None") -> None:
        self._conn = conn
        self._values = ValueChecks(conn, thread_id, serializer)
        self._thread_id = thread_id
        self.findings: list[Finding] = []
        self._shapes: dict[Address, ChannelSummary] = {}
        self._lost: set[BlobKey] = set()
        self._marked: dict[Address, set[str]] = {}
        self._languages: dict[str | None, Address] = {}
        self._seen: set[bytes] = set()
        self._transcripts = transcript_queries.in_thread(conn, thread_id)

    def _report(
        self, kind: Kind, at: Address | None, detail: str, channel: str | None = None, is_damage: bool = True
    ) -> None:
        namespace, checkpoint_id = (None, None) if at is None else at[1:]
        self.findings.append(Finding(kind, is_damage, self._thread_id, namespace, checkpoint_id, channel, detail))

    def run(self) -> None:
        for address in sorted(map(Address._make, self._conn.run(_addresses, thread=self._thread_id))):
            try:
                for record in self._load(address):
                    self._record(pieces.with_open_container(record))
            except (DamagedDataError, BadValueError) as error:
                self._report("undecodable", address, str(error))
        for place, channel, value in self._values.put_off():
            try:
                self._values.parsed(value)
            except BadValueError as error:
                self._report(error.kind, place, str(error), channel)
        if {"python", "js"} <= self._languages.keys():
            detail = f"Python wrote this checkpoint and LangGraph.js wrote {self._languages['js'].checkpoint_id!r}."
            self._report("mixed-language", self._languages["python"], detail)
        self._transcript_entries()
        self._unchecked()
        try:
            index = ThreadIndex(self._conn, self._thread_id)
            self._links(index)
            self._orphans(index)
        except DamagedDataError as error:
            if not self.findings:  # otherwise it is the damage that was just reported with its place
                self._report("undecodable", None, str(error))

    def _load(self, address: Address) -> list[CheckpointRecord]:
        try:
            return self._conn.backend.load([address])
        except MissingBlobError as error:
            for key in sorted({BlobKey(address.namespace, *lost) for lost in error.lost.items()} - self._lost):
                self._lost.add(key)
                self._report("missing-blob", address, f"No value is stored for version {key.version!r}.", key.channel)
            return self._conn.backend.load_unchecked([address])

    def _record(self, record: CheckpointRecord) -> None:
        address = record.address
        self._languages.setdefault(language_of(record), address)
        record = replace(record, checkpoint=self._values.opened(record.checkpoint, address))
        for channel, value in values_in(record):
            if (
                isinstance(value, Serialized)
                and (digest := xxh3_128_digest(value.tag.encode() + value.data)) not in self._seen
            ):
                self._seen.add(digest)
                self._value(address, channel, value)
        self._shapes[address] = summary_of(record)
        if isinstance(checkpoint := record.checkpoint, Checkpoint):
            self._marked[address] = {name for name, value in checkpoint.channel_values.items() if value is True}

    def _value(self, address: Address, channel: str, value: Serialized) -> None:
        try:
            pointer = codec.transcript_ref(self._values.check(address, channel, value))
        except BadValueError as error:
            return self._report(error.kind, address, str(error), channel)
        except DamagedDataError as error:
            return self._report("undecodable", address, str(error), channel)
        if pointer is not None:
            lasts = [last for t, last in self._transcripts.items() if t[1:3] == (address.namespace, pointer[0])]
            if pointer[1] > max(lasts, default=0):
                detail = f"Transcript {pointer[0]!r} does not have the {pointer[1]} entries pointed at."
                self._report("transcript", address, detail, channel)

    def _transcript_entries(self) -> None:
        lasts = {transcript[1:3]: last for transcript, last in self._transcripts.items()}
        for transcript, last in self._transcripts.items():
            shared = transcript.fork_seq or 0
            entries = transcript_queries.entries(self._conn, transcript, 1, last)
            inherited = lasts.get((transcript.namespace, transcript.parent_transcript_id or ""), 0)
            if len(entries) != last - shared or inherited < shared:
                self._report("transcript", None, f"Transcript {transcript.transcript_id!r} lacks some of its entries.")
            for entry in entries:
                try:
                    self._values.parsed(entry.value)
                except BadValueError as error:
                    self._report(
                        "undecodable", None, f"Entry {entry.seq} of transcript {entry.transcript_id!r}: {error}"
                    )

    def _unchecked(self) -> None:
        for count, why in (
            (self._values.encrypted, "encrypted. Verify with the key to check them"),
            (self._values.opaque, "pickled, or written by another serializer. Verify with the `serde` that wrote them"),
        ):
            if count:
                detail = f"{count:,} of its values could not be checked: they are {why}."
                self.findings.append(Finding("unchecked", False, self._thread_id, None, None, None, detail, count))

    def _links(self, index: ThreadIndex) -> None:
        entries = index.checkpoints
        for namespace, addresses in index.by_namespace().items():
            pruned = remnants.find(self._conn, self._thread_id, namespace)
            for address in addresses:
                parent = entries[address].parent
                if parent is not None and parent not in entries:
                    # A run goes on whole after its start was deleted or pruned. Neither leaves an older checkpoint.
                    detail = f"Its parent, {parent.checkpoint_id!r}, is not stored."
                    was_pruned = parent < addresses[0] and ids.time_of(parent.checkpoint_id) is not None
                    self._report("lineage", address, detail, is_damage=address != addresses[0] and not was_pruned)
                elif parent is not None and parent >= address:
                    detail = f"Its id does not sort after its parent's, {parent.checkpoint_id!r}, so it is hidden."
                    # Ids that tell no time promise no order, and `put` takes them.
                    is_timed = None not in (ids.time_of(parent.checkpoint_id), ids.time_of(address.checkpoint_id))
                    self._report("lineage", address, detail, is_damage=is_timed or _is_own_ancestor(index, address))
                if address in self._shapes:
                    self._delta_chain(index, address, pruned.get(address.checkpoint_id, set()))

    def _delta_chain(self, index: ThreadIndex, address: Address, pruned: set[str]) -> None:
        entry, shape = index.checkpoints[address], self._shapes[address]
        parent = entry.parent
        for channel in sorted(shape.counted - shape.valued - pruned):
            if not (updates := _updates(entry, channel)):
                continue
            if parent is None or parent not in index.checkpoints:
                self._report("delta-chain", address, "The ancestors that hold its writes are gone.", channel)
            elif updates > _updates(index.checkpoints[parent], channel) and channel not in index.writes[parent]:
                self._report(
                    "delta-chain", address, "A write that it is built from is missing from its parent.", channel
                )
            elif channel in self._marked.get(parent, ()) and not any(key.channel == channel for key in self._lost):
                self._report("missing-blob", parent, "The snapshot that later values are built on is missing.", channel)

    def _orphans(self, index: ThreadIndex) -> None:
        for address, by_channel in index.writes.items():
            if by_channel and address not in index.checkpoints:
                self._report("orphan", address, "Writes are stored, but not their checkpoint.", is_damage=False)
        staying = list(index.checkpoints)
        unused: dict[str, Sized] = {
            "blobs": set(index.blob_sizes()).difference(*(entry.blobs for entry in index.checkpoints.values())),
            "pieces": usage.unused_pieces(index.conn, index.thread_id),
            "transcripts": self._transcripts.keys() - removal.heads_pointed_at(index, self._transcripts, staying),
        }
        for name, found in unused.items():
            if found:
                self._report("orphan", None, f"No checkpoint uses {len(found)} of its {name}.", is_damage=False)


def verify_thread(db: Database, thread_id: str, serializer: "Serializer | None" = None) -> list[Finding]:
    def run(conn: Connection) -> list[Finding]:
        conn.check_not_shared(thread_id)
        check = _Check(conn, thread_id, serializer)
        check.run()
        return check.findings

    return db.snapshot(run)
