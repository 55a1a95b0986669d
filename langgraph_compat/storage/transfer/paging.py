"""A thread's rows in pages of bounded size, however large or many they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import Integer, LargeBinary, Table, Text, case, cast, column, func, select, true, tuple_

from langgraph_compat.storage import postgres_reads, sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.sql import Expression, Row, constant
from langgraph_compat.storage.tables import Tables

T = TypeVar("T")

PAGE_BYTES = 4 * 2**20
PAGE_ROWS = 512
# A first look brings only values up to this size, and the sizes of the rest.
_SMALL = PAGE_BYTES // PAGE_ROWS
# A thread can be far larger than the statistics say. A plan that sorts it for each page is quadratic.
_PLAN_BY_INDEX = """
SELECT set_config('enable_sort', 'off', true), set_config('enable_seqscan', 'off', true),
    set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_custom_plan', true)"""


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


def _key(table: Table) -> list[Expression]:
    return [*table.primary_key.columns.values()[1:]]


def _payload(tables: Tables, values: Sequence[Expression], small_only: bool) -> list[Expression]:
    """The values, then their size."""
    sizes = [func.length(v) if isinstance(v.type, LargeBinary) else func.pg_column_size(v) for v in values]
    size: Expression = sum((func.coalesce(part, constant(0)) for part in sizes), constant(0))
    shown = [value if isinstance(value.type, LargeBinary) else cast(value, Text) for value in values]
    return [*(case((size <= constant(_SMALL), value)) if small_only else value for value in shown), size]


def _page(tables: Tables, name: str, after: int, until: int, small_only: bool) -> Any:
    """The key without the thread id, the other short columns, the values and their size."""
    table: Table = getattr(tables, name)
    key = _key(table)
    rest = [field for field in table.c if not field.primary_key]
    short = [
        sql.task_path(tables) if field.name == "task_path" else field for field in rest if isinstance(field.type, Text)
    ]
    values = [field for field in rest if not isinstance(field.type, Text)]
    statement = select(*key, *short, *_payload(tables, values, small_only)).where(sql.in_thread(table))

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


def pages(link: Link, name: str, thread_id: str, after: Row = (), until: Row = ()) -> Iterator[tuple[list[Row], bool]]:
    """Rows of the table with this attribute name, in key order, and whether each page is the last.

    `after` and `until` are keys, or their first parts, without the thread id.
    """
    width = len(_key(getattr(link.tables, name)))

    def fetch(limit: int, small_only: bool) -> list[Row]:
        bounds = {f"after{n}": part for n, part in enumerate(after)} | {f"until{n}": p for n, p in enumerate(until)}
        return link.run(_page, name, len(after), len(until), small_only, thread=thread_id, limit=limit, **bounds)

    while True:
        look = fetch(PAGE_ROWS, True)
        is_last = len(look) < PAGE_ROWS
        if not (is_last or after) and link.tables.postgres and not link.inherited:
            link.execute(_PLAN_BY_INDEX)
        runs = list(batches(look, lambda row: row[-1])) or [[]]
        for run in runs:
            yield fetch(len(run), False) if _lacks_values(run) else run, is_last and run is runs[-1]
            after = run[-1][:width] if run else after
        if is_last:
            return


def _lacks_values(rows: list[Row]) -> bool:
    return any(row[-1] > _SMALL for row in rows)


def _blobs(tables: Tables, small_only: bool) -> Any:
    fields = column("n", Integer), column("ns", Text), column("channel", Text), column("version", Text)
    wanted = func.json_to_recordset(sql.json_param("keys")).table_valued(*fields).render_derived(with_types=True)
    blob = postgres_reads.blob_at(tables, sql.text_param("thread"), *list(wanted.c)[1:]).lateral()
    found = select(wanted.c.n, blob.c.type, *_payload(tables, [blob.c.blob], small_only))
    return found.select_from(wanted.join(blob, true()))


def blobs(link: Link, thread_id: str, keys: Sequence[tuple[str, str, str]]) -> Iterator[Row | None]:
    """Postgres: for each namespace, channel and version in turn, its tag and bytes if it has a blob."""

    def fetch(numbers: Iterable[int], small_only: bool) -> dict[int, Row]:
        listed = [{"n": n, "ns": keys[n][0], "channel": keys[n][1], "version": keys[n][2]} for n in numbers]
        found = link.run(_blobs, small_only, thread=thread_id, keys=sql.json_text(listed)) if listed else []
        return {row[0]: row[1:] for row in found}

    for start in range(0, len(keys), 4 * PAGE_ROWS):
        numbers = range(start, min(start + 4 * PAGE_ROWS, len(keys)))
        look = fetch(numbers, True)
        for run in batches([(n, look[n][-1] if n in look else 0) for n in numbers], lambda sized: sized[1]):
            large = fetch([n for n, size in run if size > _SMALL], False)
            for n, _ in run:
                yield row[:2] if (row := large.get(n) or look.get(n)) else None
