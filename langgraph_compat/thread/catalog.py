"""Which threads a database holds, without decoding their state."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Table, func, or_, select, union

from langgraph_compat._json import orjson
from langgraph_compat.backends.dialect import INDEXED_LENGTH, UNPARSABLE
from langgraph_compat.db import indexes, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.sql import Expression, Row, constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.wire import json_codec, secrets
from langgraph_compat.wire.postgres_document import survives_jsonb
from langgraph_compat.wire.records import Metadata

_PAGE = 500


def _thread_ids(tables: Tables, extra: bool, resumes: bool) -> Any:
    pages = []
    for table in tables.official + (tables.extra if extra else []):
        page = select(table.c.thread_id).distinct().order_by(table.c.thread_id).limit(constant(_PAGE))
        pages.append(select((page.where(table.c.thread_id > sql.text_param("after")) if resumes else page).subquery()))
    return union(*pages).order_by("thread_id").limit(constant(_PAGE))


def all_thread_ids(db: Database) -> Iterator[str]:
    """Every thread with a row in any table, even if it has no checkpoint."""

    def page_after(after: str | None, conn: Connection) -> list[str]:
        return [row[0] for row in conn.run(_thread_ids, conn.has_extra_tables, after is not None, after=after)]

    page = db.read(partial(page_after, None))
    while page:
        yield from page
        page = db.read(partial(page_after, page[-1]))


def thread_ids(db: Database, wanted: Iterable[str] | None = None) -> Iterator[str]:
    """Every thread's id, or the `wanted` ones once all of them are known to exist."""
    if wanted is not None:
        chosen = distinct_ids(wanted)
        for thread_id in chosen:
            require(db, thread_id)
        yield from chosen
        return
    listed = all_thread_ids(db)
    while (found := db.call(lambda: next(listed, None))) is not None:
        yield found


def distinct_ids(given: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys([given] if isinstance(given, str) else map(str, given))


def require(db: Database, thread_id: str) -> None:
    if not db.call(lambda: db.read(lambda conn: has_thread(conn, thread_id))):
        raise InvalidInputError(
            f"{db.connector.description} has no thread {thread_id!r}. `langgraph-compat threads` lists the ids."
        )


def _count_checkpoints(tables: Tables, of_all: bool) -> Any:
    counted = select(func.count()).select_from(tables.checkpoints)
    return counted if of_all else counted.where(tables.dialect.one_of(tables.checkpoints.c.thread_id, "threads"))


def count_checkpoints(db: Database, wanted: Iterable[str] | None) -> int:
    listed = None if wanted is None else sql.json_text(list(thread_ids(db, wanted)))
    return int(
        db.call(lambda: db.read(lambda conn: conn.run(_count_checkpoints, wanted is None, threads=listed)))[0][0]
    )


def _any_row(table: Table, *tests: Expression) -> Expression:
    return select(constant(1)).where(sql.in_thread(table), *tests).exists()


def _presence(tables: Tables, has_extra_tables: bool) -> Any:
    records = [tables.checkpoints, tables.writes, *([tables.transcripts] if has_extra_tables else [])]
    others = [table for table in tables.official + (tables.extra if has_extra_tables else []) if table not in records]
    return select(or_(*map(_any_row, records)), or_(constant("FALSE"), *map(_any_row, others)))


def look(conn: Connection, thread_id: str) -> tuple[bool, bool]:
    """Whether the thread exists, and whether blobs or pieces are stored under its id, which can outlast it."""
    if not conn.backend.can_store(thread_id):
        return False, False
    [(exists, has_values)] = conn.run(_presence, conn.has_extra_tables, thread=thread_id)
    return bool(exists), bool(has_values)


def has_thread(conn: Connection, thread_id: str) -> bool:
    return look(conn, thread_id)[0]


class OneOf(tuple[Any, ...]):
    """A value in a metadata filter that matches any of its items."""


def parse_metadata(pairs: Iterable[str]) -> Metadata:
    """A filter from KEY=VALUE texts. A typed 12345 may be the number or the text, so it finds both."""
    wanted: Metadata = {}
    for key, equals, text in (pair.partition("=") for pair in pairs):
        if not equals or key in wanted or not survives_jsonb(key + text):
            raise InvalidInputError("Give each metadata key once, as KEY=VALUE, in valid Unicode.")
        try:
            orjson.loads(text)  # only to validate: `json_codec.parse` keeps long integers exact, but is lenient
        except orjson.JSONDecodeError:
            wanted[key] = text
        else:
            value = json_codec.parse(text)
            wanted[key] = value if isinstance(value, str) else OneOf((value, text))
    return wanted


def _choices(key: str, value: Any) -> list[Any]:
    given = value if isinstance(value, OneOf) else (value,)
    return [form for one in given for form in secrets.stored_forms(key, one)]


def has_metadata(metadata: Metadata, wanted: Metadata) -> bool:
    return all(any(json_codec.contains(metadata, {key: one}) for one in _choices(key, wanted[key])) for key in wanted)


def _spellings(choices: list[Any]) -> list[str]:
    """Each text that `Dialect.indexed_text` may give for a matching value. Empty if they cannot be listed."""
    found = [UNPARSABLE]
    for one in choices:
        if isinstance(one, bool):
            found += str(one).lower(), str(int(one))
        elif isinstance(one, int) and abs(one) < 10**15:
            found += str(one), f"{one}.0"
        elif isinstance(one, str):
            found.append(one[:INDEXED_LENGTH])
        else:
            return []
    return found


def _with_metadata(tables: Tables, keys: tuple[tuple[str, int, int], ...], among: bool, limited: bool) -> Any:
    """`keys` has, for each wanted key, its name ("" if no index can hold it) and its counts of spellings and values."""
    row, dialect = tables.checkpoints.c, tables.dialect
    statement = select(row.thread_id).where(row.checkpoint_ns == constant("''"))
    for at, (key, spellings, choices) in enumerate(keys):
        if key:
            texts = [sql.text_param(f"text{at}_{n}") for n in range(spellings)]
            text = dialect.indexed_text(row.metadata, key)
            # Given threads are best found by their ids. Appending '' keeps the planner from using the key's index.
            statement = statement.where((text.op("||")(constant("''")) if among else text).self_group().in_(texts))
        documents = (sql.text_param(f"json{at}_{n}") for n in range(choices))
        statement = statement.where(or_(*(dialect.may_contain(row.metadata, one) for one in documents)))
    if among:
        statement = statement.where(dialect.one_of(row.thread_id, "threads"))
    if limited:
        return statement.limit(sql.int_param("limit"))
    return statement.add_columns(dialect.unchecked(row.metadata)).distinct()


def _metadata_rows(conn: Connection, wanted: Metadata, among: Sequence[str] | None, limit: int | None) -> list[Row]:
    keys, params = [], {"threads": sql.json_text(among), "limit": limit}
    for at, (key, value) in enumerate(wanted.items()):
        choices = _choices(key, value)
        spellings = _spellings(choices) if indexes.can_index(key) else []
        keys.append((key if spellings else "", len(spellings), len(choices)))
        params |= {f"text{at}_{n}": text for n, text in enumerate(spellings)}
        params |= {f"json{at}_{n}": json_codec.render({key: one}).decode() for n, one in enumerate(choices)}
    return conn.run(_with_metadata, tuple(keys), among is not None, limit is not None, **params)


def _matching(rows: list[Row], wanted: Metadata) -> set[str]:
    found: set[str] = set()
    for thread_id, unchecked in rows:
        if thread_id not in found and (unchecked is None or has_metadata(metadata_of(unchecked), wanted)):
            found.add(thread_id)
    return found


def threads_with_metadata(conn: Connection, wanted: Metadata, among: Sequence[str] | None = None) -> set[str]:
    """The threads in which one root checkpoint has all of `wanted`. `among` limits the search to those threads."""
    return _matching(_metadata_rows(conn, wanted, among, None), wanted)


def candidates_for(conn: Connection, wanted: Metadata, most_rows: int) -> set[str] | None:
    """A superset of `threads_with_metadata`, or None if finding it takes more than `most_rows` rows."""
    rows = _metadata_rows(conn, wanted, None, most_rows + 1)
    return {row[0] for row in rows} if len(rows) <= most_rows else None
