"""Checkpoints and rows in pages of bounded size, however large or many they are."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Integer, LargeBinary, Table, Text, case, cast, func, select, tuple_, union, union_all

from langgraph_compat.backends.bulk import TableRows
from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Expression, Row, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.wire.records import Address

# Above this, Postgres's estimate for a page passes the cost at which it stops to compile the plan.
LARGEST_PAGE = 64


T = TypeVar("T")

PAGE_BYTES = 4 * 2**20
PAGE_ROWS = 512
# The first statement for a page brings only the values up to this size, and the sizes of the rest.
SMALL_VALUE = PAGE_BYTES // PAGE_ROWS


def batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of items, each ending once it has `PAGE_ROWS` items or `PAGE_BYTES`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= PAGE_BYTES or len(batch) == PAGE_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def checkpoint_pages(conn: Connection, addresses: Sequence[Address]) -> Iterator[list[Address]]:
    """The addresses in runs whose stored checkpoints fit a page. No value is read to measure them."""
    for start in range(0, len(addresses), LARGEST_PAGE):
        wanted = addresses[start : start + LARGEST_PAGE]
        sizes = conn.backend.sizes(wanted) if len(wanted) > 1 else {}
        yield from batches(wanted, defaultdict(int, sizes).__getitem__)


def _key(table: Table) -> list[Expression]:
    return [*table.primary_key.columns.values()[1:]]


def _payload(tables: Tables, values: Sequence[Expression], small_only: bool) -> list[Expression]:
    """The values, then their size."""
    sizes = [func.length(v) if isinstance(v.type, LargeBinary) else tables.dialect.stored_size(v) for v in values]
    size: Expression = sum((func.coalesce(part, constant(0)) for part in sizes), constant(0))
    shown = [value if isinstance(value.type, LargeBinary) else cast(value, Text) for value in values]
    return [*(case((size <= constant(SMALL_VALUE), value)) if small_only else value for value in shown), size]


def _columns(tables: Tables, table: Table, small_only: bool) -> list[Expression]:
    """The key without the thread id, the other short columns, the values and their size."""
    rest = [field for field in table.c if not field.primary_key]
    short = [
        sql.task_path(tables) if field.name == "task_path" else field for field in rest if isinstance(field.type, Text)
    ]
    values = [field for field in rest if not isinstance(field.type, Text)]
    return [*_key(table), *short, *_payload(tables, values, small_only)]


def _page(tables: Tables, name: str, after: int, until: int, small_only: bool) -> Any:
    table: Table = getattr(tables, name)
    key = _key(table)
    statement = select(*_columns(tables, table, small_only)).where(sql.in_thread(table))

    def bound(prefix: str, length: int) -> tuple[Expression, Expression]:
        kinds = [sql.int_param if isinstance(part.type, Integer) else sql.text_param for part in key[:length]]
        return tuple_(*key[:length]), tuple_(*(kind(f"{prefix}{n}") for n, kind in enumerate(kinds)))

    if after:
        own, given = bound("after", after)
        statement = statement.where(own > given)
    if until:
        own, given = bound("until", until)
        statement = statement.where(own <= given)
    return statement.order_by(*key).limit(sql.int_param("limit"))


class ThreadRows(NamedTuple):
    """Where one thread's rows come from: a connection that holds a snapshot, or what `load_threads` gave."""

    conn: Connection
    thread_id: str
    loaded: TableRows | None = None

    def pages(self, name: str, after: Row = (), until: Row = ()) -> Iterator[tuple[list[Row], bool]]:
        """Rows of the table with this attribute name, in key order, and whether each page is the last.

        `after` and `until` are keys, or their first parts, without the thread id.
        """
        conn, thread_id, loaded = self
        if loaded is not None:
            yield loaded[name], True
            return
        width = len(_key(getattr(conn.tables, name)))

        def fetch(limit: int, small_only: bool) -> list[Row]:
            bounds = {f"after{n}": p for n, p in enumerate(after)} | {f"until{n}": p for n, p in enumerate(until)}
            return conn.run(_page, name, len(after), len(until), small_only, thread=thread_id, limit=limit, **bounds)

        while True:
            found = fetch(PAGE_ROWS, True)
            is_last = len(found) < PAGE_ROWS
            if not (is_last or after) and not conn.inherited:
                conn.backend.plan_by_index()
            runs = list(batches(found, lambda row: row[-1])) or [[]]
            for run in runs:
                lacks_values = any(row[-1] > SMALL_VALUE for row in run)
                yield fetch(len(run), False) if lacks_values else run, is_last and run is runs[-1]
                after = run[-1][:width] if run else after
            if is_last:
                return


class StoredSize(NamedTuple):
    rows: int
    bytes: int


def _table_names(conn: Connection) -> tuple[str, ...]:
    """The attribute names of the tables that hold a part of a thread."""
    used = conn.thread_tables
    named = vars(conn.tables).items()
    return tuple(name for name, table in named if name != "values" and any(table is other for other in used))


def _of_threads(tables: Tables, table: Table, *columns: Expression) -> Any:
    return select(table.c.thread_id, *columns).where(tables.dialect.one_of(table.c.thread_id, "threads"))


def _with_rows(tables: Tables, names: tuple[str, ...]) -> Any:
    return union(*(_of_threads(tables, getattr(tables, name)) for name in names))


def threads_with_rows(conn: Connection, thread_ids: Sequence[str]) -> set[str]:
    """Those of the threads that have a row in any table."""
    return {row[0] for row in conn.run(_with_rows, _table_names(conn), threads=sql.json_text(thread_ids))}


def _sizes(tables: Tables, names: tuple[str, ...]) -> Any:
    def sizes(table: Table) -> Any:
        size = func.sum(_columns(tables, table, False)[-1])
        return _of_threads(tables, table, func.count(), size).group_by(table.c.thread_id)

    return union_all(*(sizes(getattr(tables, name)) for name in names))


def stored_sizes(conn: Connection, thread_ids: Sequence[str]) -> dict[str, StoredSize]:
    """The size of each of the threads that has a row. No value is read to measure it."""
    found: dict[str, StoredSize] = {}
    for thread_id, rows, size in conn.run(_sizes, _table_names(conn), threads=sql.json_text(thread_ids)):
        before = found.get(thread_id, StoredSize(0, 0))
        found[thread_id] = StoredSize(before.rows + rows, before.bytes + int(size))
    return found


def _all_rows(tables: Tables, name: str) -> Any:
    table: Table = getattr(tables, name)
    return _of_threads(tables, table, *_columns(tables, table, False)).order_by(*table.primary_key)


def load_threads(conn: Connection, thread_ids: Sequence[str]) -> dict[str, TableRows]:
    """Inside a transaction: every row of these small threads, in the form of `ThreadRows.pages`.

    The result is empty if the column's collation makes two ids equal, since only the database can then sort the rows.
    """
    if not thread_ids:
        return {}
    names = _table_names(conn)
    threads: dict[str, TableRows] = {thread_id: {name: [] for name in names} for thread_id in thread_ids}
    if not conn.inherited:
        conn.backend.plan_by_index()
    for name in names:
        for row in conn.run(_all_rows, name, threads=sql.json_text(thread_ids)):
            if row[0] not in threads:
                return {}
            threads[row[0]][name].append(row[1:])
    return threads


def tags(loaded: TableRows) -> set[str | None]:
    """The type tags of a loaded thread's checkpoints, blobs and writes."""
    columns = {"checkpoints": -4, "writes": -3, "blobs": -3}
    return {row[column] for name, column in columns.items() for row in loaded.get(name, ())}
