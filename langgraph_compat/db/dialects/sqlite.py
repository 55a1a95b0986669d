"""SQLite: its dialect and its statements."""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from sqlalchemy import (
    Integer,
    LargeBinary,
    Table,
    TableClause,
    Text,
    bindparam,
    case,
    cast,
    func,
    select,
)
from sqlalchemy.dialects import sqlite

from langgraph_compat.db import driver_errors, piece_queries, sql
from langgraph_compat.db.connect.sqlite_files import no_file_named
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.dialects import sqlite_space
from langgraph_compat.db.dialects.base import Dialect, Expression, Intent, OnConflict, Place, Row, ServerFeatures, Stage
from langgraph_compat.db.queries import (
    Ancestor,
    ChannelHistory,
    CheckpointQueries,
    Opener,
    Preconditions,
    StaleError,
    follow,
    in_order,
    metadata_of,
    serialized_of,
    write_of,
    write_rows,
)
from langgraph_compat.db.sql import constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.wire import sqlite_document
from langgraph_compat.wire.records import Address, CheckpointRecord, Write

# The first release with `pragma_table_xinfo`. Upserts came in 3.24, and window functions in 3.25.
OLDEST_SQLITE = (3, 26)
CHECKPOINT_CONTENT = ("parent_checkpoint_id", "type", "checkpoint", "metadata")
_WRITE_VALUE = ("task_path", "channel", "type", "value")
_WALK_BYTES = 2**20
_metadata_json = json.JSONEncoder(ensure_ascii=False).encode  # the official saver's spelling


def _checkpoints(tables: Tables, comparison: str | None) -> Any:
    table = tables.checkpoints
    statement = select(table.c.checkpoint_id, *(table.c[name] for name in CHECKPOINT_CONTENT))
    statement = statement.where(sql.in_namespace(table)).order_by(table.c.checkpoint_id.desc())
    if comparison is not None:
        statement = statement.where(table.c.checkpoint_id.op(comparison)(sql.text_param("id")))
    return statement.limit(sql.int_param("limit"))


def _writes_between(tables: Tables, by_channel: bool) -> Any:
    table = tables.writes
    statement = select(table.c.checkpoint_id, *sql.write_columns(tables)).where(
        sql.in_namespace(table), table.c.checkpoint_id.between(sql.text_param("low"), sql.text_param("high"))
    )
    return statement.where(tables.dialect.one_of(table.c.channel, "channels")) if by_channel else statement


def _exists(tables: Tables) -> Any:
    return select(constant(1)).where(sql.at_checkpoint(tables.checkpoints))


def _row_of(record: CheckpointRecord) -> Row:
    """A record's row in `checkpoints`. To choose the document's form, pass a record that is already whole."""
    metadata = _metadata_json(record.metadata).encode(errors="backslashreplace")
    return (*record.address, record.parent_id, *sqlite_document.join(record.checkpoint), metadata)


class SqliteQueries(CheckpointQueries):
    def rows_of(self, record: CheckpointRecord) -> tuple[Row, list[Row]]:
        return _row_of(record), []

    def newest(self, thread_id: str, namespace: str, before: str | None, limit: int) -> list[CheckpointRecord]:
        with self.conn.transaction(write=False):
            return self._read(thread_id, namespace, None if before is None else "<", before, limit)

    def load(self, addresses: Sequence[Address]) -> list[CheckpointRecord]:
        with self.conn.transaction(write=False):
            return [record for t, ns, id_ in addresses for record in self._read(t, ns, "=", id_, 1)]

    def _read(
        self, thread_id: str, namespace: str, comparison: str | None, checkpoint_id: str | None, limit: int
    ) -> list[CheckpointRecord]:
        rows = self.conn.run(_checkpoints, comparison, thread=thread_id, ns=namespace, id=checkpoint_id, limit=limit)
        writes = self._writes(thread_id, namespace, rows, None)
        return [
            CheckpointRecord(
                Address(thread_id, namespace, found_id),
                parent_id,
                serialized_of(tag, data),
                metadata_of(metadata),
                in_order(writes[found_id]),
            )
            for found_id, parent_id, tag, data, metadata in rows
        ]

    def _writes(
        self, thread_id: str, namespace: str, page: list[Row], channels: Sequence[str] | None
    ) -> defaultdict[str, list[Write]]:
        found = defaultdict[str, list[Write]](list)
        if page:
            span = {"low": page[-1][0], "high": page[0][0], "channels": sql.json_text(channels)}
            for row in self.conn.run(_writes_between, channels is not None, thread=thread_id, ns=namespace, **span):
                found[row[0]].append(write_of(*row[1:]))
        return found

    def put(self, record: CheckpointRecord, preconditions: Preconditions) -> None:
        # A checkpoint that is stored again keeps its parent, unless the new one is older and so closes no loop.
        address, parent_id = record.address, record.parent_id
        replaced = CHECKPOINT_CONTENT if parent_id and parent_id < address.checkpoint_id else CHECKPOINT_CONTENT[1:]
        self._insert(address, "checkpoints", [_row_of(record)], replaced, preconditions, parent_id)

    def put_writes(
        self, address: Address, writes: Sequence[Write], replace: bool, preconditions: Preconditions
    ) -> None:
        self._insert(address, "writes", write_rows(address, writes), _WRITE_VALUE if replace else "keep", preconditions)

    def _insert(
        self,
        address: Address,
        table: str,
        rows: list[Row],
        conflict: OnConflict,
        preconditions: Preconditions,
        parent_id: str | None = None,
    ) -> None:
        conn, (thread_id, namespace, _) = self.conn, address
        with conn.transaction():
            if preconditions.holder is not None:
                self.check_holder(thread_id, preconditions.holder)
            if preconditions.parent and not conn.run(_exists, thread=thread_id, ns=namespace, id=parent_id):
                raise StaleError
            if preconditions.old_pieces and not piece_queries.all_stored(conn, thread_id, preconditions.old_pieces):
                raise StaleError
            if preconditions.new_pieces:
                conn.insert("pieces", piece_queries.rows_of(thread_id, preconditions.new_pieces))
            conn.insert(table, rows, conflict)

    def history(self, address: Address, channels: Sequence[str], opener: Opener) -> dict[str, ChannelHistory]:
        thread_id, namespace, _ = address
        page: dict[str, Row] = {}
        writes: dict[str, list[Write]] = {}
        page_size = 4

        def step(channel: str, checkpoint_id: str) -> Ancestor | None:
            nonlocal page, writes, page_size
            if checkpoint_id not in page:
                place = {"thread": thread_id, "ns": namespace, "id": checkpoint_id}
                rows = self.conn.run(_checkpoints, "<=", limit=page_size, **place)
                page, writes = (
                    {row[0]: row for row in rows},
                    self._writes(thread_id, namespace, rows, channels),
                )
                largest = max((len(row[3] or "") for row in rows), default=0)
                page_size = max(1, min(page_size * 4, _WALK_BYTES // (largest + 1)))
            if (row := page.get(checkpoint_id)) is None:
                return None
            _, parent_id, tag, data, metadata = row
            seed = sqlite_document.value_of(serialized_of(tag, data), channel, opener)
            return Ancestor(parent_id, seed, [w for w in writes[checkpoint_id] if w.channel == channel], metadata)

        with self.conn.transaction(write=False):
            return {channel: follow(address, channel, partial(step, channel)) for channel in channels}

    def exclude_writers(self, thread_id: str) -> None:
        """A write transaction has the whole file to itself already."""


_COLUMNS = """
SELECT wanted.value, found.name, 1, 0, found.pk FROM json_each(?) AS wanted, pragma_table_info(wanted.value) AS found"""
_CATALOG = {
    "columns": """
SELECT name, type, hidden > 1, hidden > 1 OR dflt_value NOT NULL, "notnull" FROM pragma_table_xinfo(?)""",
    "copied columns": """
SELECT a.name FROM pragma_table_info(?1) a
WHERE NOT (a.pk AND (SELECT max(pk) FROM pragma_table_info(?1)) = 1)
AND NOT EXISTS (SELECT 1 FROM pragma_index_list(?1) i WHERE i."unique"
    AND (SELECT group_concat(name) FROM pragma_index_info(i.name)) = a.name)
ORDER BY a.cid""",
    "references": """
SELECT m.name || '.' || f.id, '"' || replace(m.name, '"', '""') || '"', f."from",
    coalesce(f."to", (SELECT name FROM pragma_table_info(f."table") WHERE pk = f.seq + 1)), 1
FROM sqlite_master m, pragma_foreign_key_list(m.name) f
WHERE m.type = 'table' AND lower(f."table") = ? AND (SELECT foreign_keys FROM pragma_foreign_keys)
ORDER BY 1""",
    "indexes": "SELECT name, 1 FROM pragma_index_list(?)",
    "delete triggers": """
SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND lower(tbl_name) = ?""",
}


def _insert_row(tables: Tables, name: str, conflict: OnConflict) -> Any:
    table = getattr(tables, name)
    return sql.on_conflict(
        sqlite.insert(table).values({field.name: bindparam(field.name) for field in table.c}), conflict
    )


def _require_supported_library(conn: Connection) -> None:
    """The connection is asked, since an application's driver can bring a SQLite of its own."""
    [(version,)] = conn.execute("SELECT sqlite_version()")
    if tuple(map(int, version.split("."))) < OLDEST_SQLITE:
        raise RefusedError(
            f"This Python uses SQLite {version}, and the saver needs {'.'.join(map(str, OLDEST_SQLITE))} or later. "
            "Upgrade the system's SQLite library, or use a Python that brings its own, as those of uv and conda do."
        )


class Sqlite(Dialect):
    name, title = "sqlite", "SQLite"
    compiler = sqlite.dialect()
    writes_table, write_data_column, document_type = "writes", "value", LargeBinary
    stores_blobs_separately = keeps_sends_on_parent = drops_writes_metadata = False
    js_saver_stores_task_paths = has_migration_ledger = False
    stores_any_text = True
    filters_metadata = has_schemas = is_server = False

    def insert(self, table: Table | TableClause) -> Any:
        return sqlite.insert(table)

    def one_of(self, value: Expression, name: str) -> Expression:
        return value.in_(select(func.json_each(sql.text_param(name)).table_valued("value").c.value))

    def as_text(self, document: Expression) -> Expression:
        return document

    def stored_size(self, value: Expression) -> Expression:
        return func.coalesce(func.length(value), constant(0))

    def now(self) -> Expression:
        return constant("((julianday('now') - 2440587.5) * 86400)")

    def json_text_at(self, document: Expression, *path: str) -> Expression:
        text = cast(document, Text)
        found = func.json_extract(text, constant(f"'$.{'.'.join(path)}'"))
        return case((func.json_valid(text), cast(found, Text)))

    def may_be_unparsable(self, document: Expression) -> Expression:
        # The official saver writes NaN, which SQLite's JSON functions reject.
        return func.json_valid(cast(document, Text)) == constant(0)

    def json_contains(self, held: Expression, wanted: Expression) -> Expression:
        held_items, wanted_items = (func.json_each(items).table_valued("value").c.value for items in (held, wanted))
        return ~select(wanted_items).where(wanted_items.not_in(select(held_items))).exists()

    def with_json_flag(self, document: Expression, flag: str, if_has: str) -> Expression:
        # Spliced as text, since the document may be unparsable.
        text = func.ltrim(cast(document, Text))
        has_key, has_flag = (func.instr(text, constant(f"'\"{key}\"'")) for key in (if_has, flag))
        flagged = constant(f"'{{\"{flag}\": true, '").op("||")(func.substr(text, constant(2)))
        return case(((has_key > constant(0)) & (has_flag == constant(0)), cast(flagged, LargeBinary)), else_=document)

    def in_byte_order(self, text: Expression) -> Expression:
        return text

    def offsets(self, data: Expression, step: Expression) -> Any:
        offsets = select(cast(constant(1), Integer).label("at")).cte("positions", recursive=True, nesting=True)
        following = offsets.c.at + step
        return offsets.union_all(select(following).where(following < func.length(data)))

    def bytes_contain(self, data: Expression, part: Expression) -> Expression:
        return func.instr(data, cast(part, LargeBinary)) > constant(0)

    def queries(self, conn: Connection) -> SqliteQueries:
        return SqliteQueries(conn)

    def begin(self, write: bool) -> str:
        # A deferred transaction that turns to writing fails at once instead of waiting its turn.
        return "BEGIN IMMEDIATE" if write else "BEGIN"

    def limit_idle_time(self, conn: Connection) -> None:
        """It cannot."""

    def plan_by_index(self, conn: Connection) -> None:
        """It always does."""

    def insert_rows(self, conn: Connection, table: str, rows: Sequence[Sequence[Any]], conflict: OnConflict) -> None:
        conn.execute_many(sql.compiled(_insert_row, conn.tables, (table, conflict)).text, rows)

    def is_missing_table(self, error: BaseException) -> bool:
        return isinstance(error, sqlite3.OperationalError) and str(error).startswith("no such table")

    def find_place(self, conn: Connection, schema: str | None) -> Place:
        if conn.schema_map.get(None) is not None:
            raise InvalidInputError(
                "The engine's schema_translate_map names an attached SQLite database, where the checkpoint tables "
                "cannot be kept. Give each tenant's saver its own file."
            )
        return Place()

    def schema_for(self, conn: Connection, place: Place, given: str | None, intent: Intent) -> None:
        return None

    def schemas_with_strays(self, conn: Connection) -> list[Tables]:
        return []

    def columns(self, conn: Connection, names: Sequence[str]) -> list[Row]:
        _require_supported_library(conn)
        return conn.execute(_COLUMNS, (sql.json_text(names),))

    def features(self, conn: Connection) -> ServerFeatures:
        return ServerFeatures()

    def tuning(self, table: Table, features: ServerFeatures) -> None:
        return None

    def configure(self, conn: Connection, timeout: float) -> None:
        """WAL mode, in which readers never block the writer."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                with conn.outside_transaction():
                    [(mode,)] = conn.execute("PRAGMA journal_mode=WAL")
                break
            except Exception as error:
                if driver_errors.is_denied(error):
                    return
                # SQLite does not apply its busy timeout to this switch.
                if driver_errors.code(error) != "SQLITE_BUSY" or time.monotonic() > deadline:
                    raise
            conn.sleep(0.02)
        # `sqlite3.connect("")` gives a temporary database, which has no file name and, unlike ":memory:", a journal.
        if mode == "delete" and not conn.execute("PRAGMA database_list")[0][2]:
            raise no_file_named()

    def try_migration_lock(self, conn: Connection) -> bool:
        return True  # the write transaction is the lock

    def catalog(self, conn: Connection, table: Table, part: str) -> list[Row]:
        found = conn.execute(_CATALOG[part], [table.name])
        if part == "delete triggers":
            return [(name,) for name, source in found if " DELETE ON " in " ".join(source.upper().split())]
        return found

    def placeholder(self, number: int) -> str:
        return "?"

    def unconverted(self, column: str) -> str:
        return f"+{column}"  # an expression has no declared type

    def converted(self, placeholder: str, column_type: str) -> str:
        return placeholder

    def disk_bytes(self, conn: Connection) -> int:
        return sqlite_space.disk_bytes(conn)

    def require_owner(self, conn: Connection) -> None:
        """It has no roles."""

    def reclaim(self, conn: Connection) -> None:
        sqlite_space.rewrite(conn)

    def overwriting(self, conn: Connection) -> AbstractContextManager[None]:
        return sqlite_space.overwriting(conn)

    def wiping(self, conn: Connection, budget: int) -> list[Stage]:
        return sqlite_space.wiping(conn, budget)

    def empty_log(self, conn: Connection) -> bool:
        return sqlite_space.empty_log(conn)


SQLITE = Sqlite()
