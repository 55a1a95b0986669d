"""Checkpoints and writes in the official Postgres tables."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import (
    JSON,
    Integer,
    LargeBinary,
    Select,
    Table,
    Text,
    bindparam,
    case,
    cast,
    column,
    delete,
    func,
    select,
)
from sqlalchemy.dialects import postgresql

from langgraph_compat.backends.base import Backend, Opener, held_lock, lock_lost, tagged_rows
from langgraph_compat.backends.bulk import BulkReader, BulkWriter
from langgraph_compat.backends.changes import Change, StaleError
from langgraph_compat.backends.delta_history import Ancestor, ChannelHistory, follow
from langgraph_compat.backends.postgres import claiming, losses, reads
from langgraph_compat.backends.postgres.admin import PostgresAdmin
from langgraph_compat.backends.postgres.advisory_locks import as_writer, has_room, key_of, take, try_to_take
from langgraph_compat.backends.postgres.blobs import BlobBuilder, BlobChecks
from langgraph_compat.backends.postgres.dialect import PostgresDialect
from langgraph_compat.backends.postgres.schemas import HAS_CITUS
from langgraph_compat.db import claims, driver_errors, piece_queries, sql
from langgraph_compat.db.claims import Claim, State
from langgraph_compat.db.connection import UnpreparedError
from langgraph_compat.db.rows import in_order, metadata_of, serialized_of, write_rows
from langgraph_compat.db.sql import Expression, OnConflict, Row, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.wire import compact, json_codec, postgres_document, sqlite_document
from langgraph_compat.wire.records import (
    TASKS,
    Address,
    BlobKey,
    Checkpoint,
    CheckpointRecord,
    Serialized,
    Value,
    Write,
)

# Seconds after which Postgres ends the write transaction of a frozen or vanished client, and frees its locks.
IDLE_WRITER_TIMEOUT = 60.0
# A thread can be far larger than the statistics say. A plan that sorts it for each page is quadratic.
_PLAN_BY_INDEX = """
SELECT set_config('enable_sort', 'off', true), set_config('enable_seqscan', 'off', true),
    set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_custom_plan', true)"""


def isolation(write: bool) -> str:
    """A writer must see what was committed while it waited for a thread's lock."""
    return f"ISOLATION LEVEL {'READ COMMITTED' if write else 'REPEATABLE READ READ ONLY'}"


def _take_here(tables: Tables, excludes: bool, fits: bool) -> Any:
    return take(tables, excludes, fits).add_columns(constant(HAS_CITUS))


def _try_to_take_here(tables: Tables) -> Any:
    key = cast(func.json_array_elements_text(reads.json_param("keys")).column_valued("key"), Integer)
    return select(key, try_to_take(key), constant(HAS_CITUS))


def _check_no_citus(has_citus: bool) -> None:
    """Citus can be installed under a running saver, whose locks on this node would then keep nobody out."""
    if has_citus:
        raise UnpreparedError


# Rows by the attribute name of their table, and what to do with those that are stored already.
Inserts: TypeAlias = dict[tuple[str, OnConflict], list[Row]]

STORED, _LOCK_LOST, _CLAIM_LOST, _STALE, _FOUND_CITUS = range(5)
_WRITE_VALUE = ("channel", "type", "blob")
_NO_BLOB_CHECKS = BlobChecks()


def bulk_insert(tables: Tables, name: str, conflict: OnConflict) -> Any:
    """An insert into the table with this attribute name. It takes `bulk_params`."""
    table: Table = getattr(tables, name)
    return _insert_from(tables, table, _bulk_source(table), conflict)


def _insert_from(tables: Tables, table: Table, rows: Select[Any], conflict: OnConflict) -> Any:
    return sql.on_conflict(postgresql.insert(table).from_select(list(table.c), rows), conflict, tables)


@lru_cache(maxsize=64)
def _bulk_source(table: Table) -> Select[Any]:
    """Any number of rows from two parameters: JSON for the text, and one buffer for all the bytes."""
    fields: list[Any] = []
    for field in table.c:
        if isinstance(field.type, LargeBinary):
            fields += column(f"{field.name}_at", Integer), column(field.name, Integer)
        else:
            fields.append(column(field.name, Integer if isinstance(field.type, Integer) else Text))
    source = func.json_to_recordset(reads.json_param(f"{table.name}_rows")).table_valued(*fields)
    row = source.render_derived(with_types=True).c
    buffer = sql.bytes_param(f"{table.name}_bytes")
    return select(
        *(
            func.substr(buffer, row[f"{field.name}_at"], row[field.name])
            if isinstance(field.type, LargeBinary)
            else cast(row[field.name], field.type)
            for field in table.c
        )
    )


@lru_cache(maxsize=2048)
def _shape(table: Table) -> tuple[list[str], list[str]]:
    names = [*map(str.__str__, table.c.keys())]  # orjson takes no subclass of str as a key
    return names, [name for name in names if isinstance(table.c[name].type, LargeBinary)]


def bulk_params(table: Table, rows: Iterable[Sequence[Any]]) -> dict[str, Any]:
    names, binary = _shape(table)
    described, buffer, position = [], [], 1
    for row in rows:
        fields = dict(zip(names, row, strict=True))
        for name in binary:
            if (data := fields[name]) is not None:
                buffer.append(data)
                fields[f"{name}_at"], fields[name] = position, len(data)
                position += len(data)
        described.append(fields)
    return {f"{table.name}_rows": sql.json_text(described), f"{table.name}_bytes": b"".join(buffer)}


class Checks(NamedTuple):
    """Which conditions a `Change` has. Each combination is a statement of its own."""

    holder: bool
    fence: bool
    parent: bool
    blobs: bool
    unused: bool
    pieces: bool


def verdict(tables: Tables, wanted: Checks, expects_citus: bool = False) -> Select[Any]:
    """Takes a writer's locks, and checks the conditions of a `Change`.

    The statement's snapshot is older than its advisory lock. The row locks are what notice a delete that
    committed in between: a parent or a top piece that is still there has everything it refers to.
    """
    # These conditions are never true. They come first so that CASE takes the advisory locks before the row locks.
    checks: list[tuple[Any, int]] = [(lock.is_(None), _STALE) for lock in as_writer()]
    if not expects_citus:
        checks.append((constant(HAS_CITUS), _FOUND_CITUS))
    if wanted.holder:
        checks.append((~held_lock(tables).exists(), _LOCK_LOST))
    if wanted.fence:
        checks.append((~claims.held(tables).exists(), _CLAIM_LOST))
    if wanted.parent:
        row = select(constant(1)).where(sql.at_checkpoint(tables.checkpoints, "parent"))
        checks.append((~row.with_for_update(read=True, key_share=True).exists(), _STALE))
    if wanted.blobs:
        checks.append((reads.any_unexpected(tables), _STALE))
    if wanted.unused:
        checks.append((reads.any_used_nearby(tables), _STALE))
    if wanted.pieces:
        checks.append((piece_queries.any_missing(tables), _STALE))
    outcome = case(*((failed, constant(code)) for failed, code in checks), else_=constant(STORED))
    return select(outcome.label("outcome"))


@lru_cache(maxsize=512)
def row_of_params(table: Table, prefix: str) -> list[Expression]:
    """A parameter for each column, named by the prefix and its position. JSON is sent as text."""
    return [
        cast(sql.text_param(f"{prefix}{n}"), field.type)
        if isinstance(field.type, JSON)
        else bindparam(f"{prefix}{n}", type_=field.type)
        for n, field in enumerate(table.c)
    ]


def _guarded_insert(tables: Tables, inserts: tuple[tuple[str, OnConflict, bool], ...], checks: Checks) -> Any:
    """Check the conditions and insert into several tables, atomically, in one statement."""
    checked = verdict(tables, checks).cte("verdict")
    passed = select(checked.c.outcome).scalar_subquery() == constant(STORED)

    def insert(name: str, conflict: OnConflict, is_one_row: bool) -> Any:
        # Most writes have one row for each table, which as plain parameters needs no JSON on either side.
        table: Table = getattr(tables, name)
        rows = select(*row_of_params(table, name)) if is_one_row else _bulk_source(table)
        return _insert_from(tables, table, rows.where(passed), conflict).cte(f"new_{name}")

    return select(checked.c.outcome).add_cte(*(insert(*each) for each in inserts))


@lru_cache(maxsize=1024)
def param_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{n}" for n in range(count)]


def _delete_blobs(tables: Tables) -> Any:
    table = tables.blobs
    versions = tables.dialect.one_of(table.c.version, "versions")
    return delete(table).where(sql.in_namespace(table), table.c.channel == sql.text_param("channel"), versions)


def _writes(rows: list[list[bytes]] | None) -> list[Write]:
    return [
        Write(path.decode(), task_id.decode(), int(idx), channel.decode(), _stored(tag, data))
        for path, task_id, idx, channel, tag, data in rows or ()
    ]


def _stored(tag: bytes | None, data: bytes | None) -> Serialized:
    return Serialized((tag or b"").decode(), data or b"")


class PostgresBackend(Backend):
    name, title = "postgresql", "Postgres"
    dialect, admin, builder = PostgresDialect(), PostgresAdmin, BlobBuilder
    values_table, value_data_column = "blobs", "blob"
    writes_table, write_data_column = "checkpoint_writes", "blob"
    excluded_metadata = frozenset(["writes"])
    commits_lone_statements, statements_per_piece = True, 0
    js_saver_stores_task_paths = True

    @staticmethod
    def begin(write: bool) -> str:
        return f"BEGIN {isolation(write)}"

    def limit_idle_time(self) -> None:
        self.conn.execute(f"SET LOCAL idle_in_transaction_session_timeout = {IDLE_WRITER_TIMEOUT * 1000:.0f}")

    def plan_by_index(self) -> None:
        self.conn.execute(_PLAN_BY_INDEX)

    @staticmethod
    def is_missing_table(error: BaseException) -> bool:
        return driver_errors.code(error) in ("42P01", "42703")

    @staticmethod
    def can_store(text: str) -> bool:
        return postgres_document.survives_jsonb(text)

    def tables_open_to_others(self) -> list[Table]:
        return self.conn.tables.official

    def insert_rows(self, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict) -> None:
        self.conn.run(bulk_insert, table, conflict, **bulk_params(getattr(self.conn.tables, table), rows))

    def _record(self, row: Row, is_checked: bool = True) -> CheckpointRecord:
        thread_id, namespace, checkpoint_id, parent_id, document, text, blobs, writes = row
        values = [(channel.decode(), _stored(tag, data)) for channel, tag, data in blobs or ()]
        checkpoint, metadata = postgres_document.from_rows(document, values), metadata_of(text)
        address = Address(thread_id, namespace, checkpoint_id)
        if is_checked:
            losses.check(self.conn, address, checkpoint, metadata, values)
        return CheckpointRecord(address, parent_id, checkpoint, metadata, in_order(_writes(writes)))

    def newest(self, thread_id: str, namespace: str, before: str | None, limit: int) -> list[CheckpointRecord]:
        statement = reads.newest, before is not None, limit
        return list(map(self._record, self.conn.run(*statement, thread=thread_id, ns=namespace, before=before)))

    def load(self, addresses: Sequence[Address], is_checked: bool = True) -> list[CheckpointRecord]:
        found = {row[:3]: self._record(row, is_checked) for row in self._rows_at(addresses)} if addresses else {}
        return [found[address] for address in addresses if address in found]

    def sizes(self, addresses: Sequence[Address]) -> dict[Address, int]:
        return {Address(*row[:3]): sum(filter(None, row[3:])) for row in self._rows_at(addresses, sizes_only=True)}

    def load_unchecked(self, addresses: Sequence[Address]) -> list[CheckpointRecord]:
        return self.load(addresses, is_checked=False)

    def before_losing_parent(self, addresses: Sequence[Address]) -> None:
        for record in self.load(addresses):
            losses.list_blobs(self.conn, record.address)

    def _rows_at(self, addresses: Sequence[Address], sizes_only: bool = False) -> list[Row]:
        thread_id, namespace, checkpoint_id = addresses[0]
        if len(addresses) == 1 and not sizes_only:
            return self.conn.run(reads.one, thread=thread_id, ns=namespace, id=checkpoint_id)
        listed = [{"thread_id": t, "checkpoint_ns": ns, "checkpoint_id": i} for t, ns, i in addresses]
        one_thread = all(address.thread_id == thread_id for address in addresses)
        return self.conn.run(
            reads.several, one_thread, sizes_only, thread=thread_id, addresses=sql.json_text(listed), count=len(listed)
        )

    @staticmethod
    def bulk_reader() -> type[BulkReader]:
        from langgraph_compat.backends.postgres.bulk import PostgresBulkReader

        return PostgresBulkReader

    @staticmethod
    def bulk_writer() -> type[BulkWriter]:
        from langgraph_compat.backends.postgres.bulk import PostgresBulkWriter

        return PostgresBulkWriter

    @staticmethod
    def rows_of(record: CheckpointRecord) -> tuple[Row, list[Row]]:
        document, blobs = postgres_document.to_rows(record.checkpoint, record.address.checkpoint_id)
        checkpoint = (
            *record.address,
            record.parent_id,
            None,
            document,
            json_codec.render(record.metadata).decode(),
        )
        return checkpoint, [(*record.address[:2], channel, version, *value) for channel, version, value in blobs]

    def inline_sizes(self, thread_id: str) -> dict[str, int]:
        return {channel: int(size) for channel, size in self.conn.run(reads.inline_sizes, thread=thread_id)}

    def parent_sends(self, record: CheckpointRecord) -> list[Serialized]:
        if isinstance(record.checkpoint, Serialized) or record.checkpoint.v >= 4 or not record.parent_id:
            return []
        writes = self.writes_at(record.address._replace(checkpoint_id=record.parent_id))
        return [write.value for write in writes if write.channel == TASKS]

    def compact_values(self, thread_id: str) -> Iterator[tuple[Address | BlobKey, str, Value]]:
        blobs = "blobs", compact.TAGS, "channel", "version", "blob"
        for namespace, tag, channel, version, data in self.conn.run(tagged_rows, *blobs, thread=thread_id):
            yield BlobKey(namespace, channel, version), channel, serialized_of(tag, data)
        for namespace, checkpoint_id, document in self.conn.run(reads.with_stowed_values, thread=thread_id):
            if isinstance(held := postgres_document.from_rows(document, ()), Checkpoint):
                for channel, value in held.channel_values.items():
                    yield Address(thread_id, namespace, checkpoint_id), channel, value

    @staticmethod
    def blob_versions(tables: Tables) -> Expression:
        return tables.dialect.json_text_at(tables.checkpoints.c.checkpoint, "channel_versions")

    @staticmethod
    def has_inline_values(tables: Tables) -> Expression:
        inline = tables.dialect.json_text_at(tables.checkpoints.c.checkpoint, "channel_values")
        for nothing in "null", "true":  # the second marks a snapshot
            inline = func.replace(inline, constant(f"'\": {nothing}'"), constant("''"))
        return inline.like(constant("'%\": %'"))

    def blob_sizes(self, thread_id: str) -> dict[BlobKey, int]:
        return {BlobKey(*row[:3]): row[3] for row in self.conn.run(reads.blob_sizes, thread=thread_id)}

    def remove_blobs(self, thread_id: str, keys: Iterable[BlobKey]) -> None:
        for (namespace, channel), group in groupby(sorted(keys), lambda key: key[:2]):
            versions = sql.json_text([key.version for key in group])
            self.conn.run(_delete_blobs, thread=thread_id, ns=namespace, channel=channel, versions=versions)

    def store(self, change: Change, waiting: Sequence[Change] = ()) -> None:
        """One statement, `_guarded_insert`. The server lets concurrent commits share a sync by itself."""
        address, record, pieces = change.address, change.record, change.pieces
        blobs: BlobChecks = change.details or _NO_BLOB_CHECKS
        inserts: Inserts = {}
        if record is not None:
            row, blob_rows = self.rows_of(record)
            if blobs.listed is not None:
                row = (*row[:4], losses.listing(blobs.listed), *row[5:])
            inserts["checkpoints", ("type", "checkpoint", "metadata")] = [row]
            if blob_rows:
                inserts["blobs", "keep"] = blob_rows
        if change.writes and change.replaces:
            # One statement may not update a row twice, and the last of two equal keys is the one that stays.
            unique = {(write.task_id, write.idx): write for write in change.writes}
            inserts["writes", _WRITE_VALUE] = write_rows(address, [*unique.values()])
        elif change.writes:
            inserts["writes", "keep"] = write_rows(address, change.writes)
        if pieces.new:
            inserts["pieces", "keep"] = piece_queries.rows_of(address.thread_id, pieces.new)
        checks = Checks(
            holder=change.holder is not None,
            fence=change.fence is not None,
            parent=change.needs_parent or bool(blobs.shared),
            blobs=bool(blobs.shared or blobs.absent),
            unused=bool(blobs.unused),
            pieces=bool(pieces.old),
        )
        params = {
            "thread": address.thread_id,
            "ns": address.namespace,
            "id": address.checkpoint_id,
            "parent": record and record.parent_id,
            "holder": change.holder,
            "slot": change.fence and change.fence.slot,
            "token": change.fence and change.fence.token,
            "ids": b"".join(sorted(pieces.old)),
            "expected_blobs": checks.blobs and reads.expected_blobs(blobs.shared, blobs.absent),
            "unused": checks.unused and sql.json_text(blobs.unused),
        }
        outcome = self._insert_if(inserts, checks, params)
        if outcome == _STALE:
            raise StaleError
        if outcome == _LOCK_LOST:
            raise lock_lost(address.thread_id)
        if outcome != STORED:
            raise claims.lost(address.thread_id)

    def _insert_if(self, inserts: Inserts, checks: Checks, params: dict[str, Any]) -> int:
        """The `verdict`. If it is `STORED`, the rows are."""
        conn, shapes = self.conn, []
        for (name, conflict), rows in inserts.items():
            shapes.append((name, conflict, len(rows) == 1))
            if len(rows) == 1:
                params.update(zip(param_names(name, len(rows[0])), rows[0], strict=True))
            else:
                params |= bulk_params(getattr(conn.tables, name), rows)
        [(outcome,)] = self._run_unless_distributed(
            _guarded_insert, tuple(shapes), checks, lock=self._writer_key(params["thread"]), **params
        )
        if outcome == _FOUND_CITUS:
            raise UnpreparedError
        return int(outcome)

    def _run_unless_distributed(self, statement: sql.Statement, *options: Hashable, **params: Any) -> list[Row]:
        """For a statement with several parts, most forms of which Citus refuses on distributed tables."""
        conn = self.conn
        try:
            return conn.run(statement, *options, **params)
        except Exception as error:
            if driver_errors.code(error) == "0A000" and not (conn.in_transaction or conn.inherited):
                _check_no_citus(conn.execute(f"SELECT {HAS_CITUS}")[0][0])
            raise

    @contextmanager
    def unsynced_transaction(self) -> Iterator[None]:
        is_ours = not (self.conn.inherited or self.conn.in_transaction)
        with self.conn.transaction():
            if is_ours:
                self.limit_idle_time()
                self.conn.execute("SET LOCAL synchronous_commit = off")
            yield

    def try_lock_claims(self, thread_id: str, *, alone: bool) -> bool:
        lock = self._writer_key(thread_id)
        params = {"thread": thread_id, "lock": lock, "claims_lock": self._claims_key(thread_id)}
        return bool(self.conn.run(self._lock_claims, alone and lock >= 0, **params)[0][0])

    _lock_claims = staticmethod(claiming.lock_claims)

    def _claims_key(self, thread_id: str) -> int:
        return key_of(f"{self.conn.tables.schema}.{thread_id}")

    def claim_and_get(self, thread_id: str, claim: Claim) -> list[CheckpointRecord] | None:
        if self.conn.inherited:
            return None
        params = claim._asdict() | {"thread": thread_id, "ns": "", "claims_lock": self._claims_key(thread_id)}
        [(is_claimed, *row)] = self._run_unless_distributed(claiming.claim_and_get, **params)
        return ([] if row[0] is None else [self._record(tuple(row))]) if is_claimed else None

    def finish_claim(self, thread_id: str, claim: Claim, outcome: State) -> State | None:
        if self.conn.inherited or self.conn.in_transaction:
            return super().finish_claim(thread_id, claim, outcome)
        rows = self.conn.run(claiming.finish, thread=thread_id, outcome=outcome, **claim._asdict())
        return rows[0][0] if rows else None

    def history(self, address: Address, channels: Sequence[str], opener: Opener) -> dict[str, ChannelHistory]:
        thread_id, namespace, checkpoint_id = address
        found: dict[str, dict[str, Ancestor]] = {channel: {} for channel in channels}
        sealed: set[str] = set()
        for channel, ancestor_id, parent_id, inline, blob, writes, metadata, is_sealed in self.conn.run(
            reads.history,
            thread=thread_id,
            ns=namespace,
            id=checkpoint_id,
            channels=sql.json_text([*found]),
        ):
            seed: tuple[Value, ...] = (_stored(*blob),) if blob else (json_codec.parse(inline),) if inline else ()
            found[channel][ancestor_id] = Ancestor(parent_id, seed, _writes(writes), metadata)
            if is_sealed:
                sealed.add(ancestor_id)

        def step(channel: str, ancestor_id: str) -> Ancestor | None:
            """A snapshot inside a sealed checkpoint may be all that a prune left of the channel's past."""
            ancestor = found[channel].get(ancestor_id)
            if ancestor is None or ancestor_id not in sealed:
                return ancestor
            record = self.get(thread_id, namespace, ancestor_id)
            if record is None or not isinstance(record.checkpoint, Serialized):
                raise DamagedDataError(f"An ancestor of {address} changed while it was read. Read the thread again.")
            return ancestor._replace(seed=sqlite_document.value_of(record.checkpoint, channel, opener))

        return {channel: follow(address, channel, partial(step, channel)) for channel in found}

    def exclude_writers(self, thread_id: str) -> None:
        self._take(thread_id, True, has_room(self.conn, thread_id))

    def try_exclude_writers(self, thread_ids: Sequence[str]) -> list[str]:
        rows = self.conn.run(_try_to_take_here, keys=sql.json_text([*map(key_of, thread_ids)]))
        _check_no_citus(any(has_citus for *_, has_citus in rows))
        taken = {key for key, is_taken, _ in rows if is_taken}
        return [thread_id for thread_id in thread_ids if key_of(thread_id) in taken]

    def _writer_key(self, thread_id: str) -> int:
        """The `lock` for a write. Past the limit it is one that no thread has, and the gate does the work."""
        if has_room(self.conn, thread_id):
            return key_of(thread_id)
        self._take(thread_id, False, False)
        return -1

    def _take(self, thread_id: str, excludes: bool, fits: bool) -> None:
        _check_no_citus(self.conn.run(_take_here, excludes, fits, lock=key_of(thread_id))[0][-1])
