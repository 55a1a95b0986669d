"""Reading threads' own metadata, and narrowing in SQL the threads that may have some."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

from sqlalchemy import func, or_, select

from langgraph_compat._json import orjson
from langgraph_compat.backends.dialect import INDEXED_LENGTH, UNPARSABLE
from langgraph_compat.db import indexes, sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.sql import constant
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError, InvalidInputError
from langgraph_compat.wire import json_codec, thread_metadata
from langgraph_compat.wire.postgres_document import survives_jsonb
from langgraph_compat.wire.records import THREAD, Metadata
from langgraph_compat.wire.thread_metadata import STEP_KEYS, OneOf, ThreadMetadata

# The keys that lead to a value in a checkpoint's metadata.
_Path: TypeAlias = tuple[str, ...]


def parse(pairs: Iterable[str], *, is_filter: bool = True) -> Metadata:
    """From KEY=VALUE texts, where a value is JSON or else text. In a filter, a typed `true` also finds the text."""
    found: Metadata = {}
    for key, equals, text in (pair.partition("=") for pair in pairs):
        if not equals or key in found or not survives_jsonb(key + text):
            raise InvalidInputError("Give each metadata key once, as KEY=VALUE, in valid Unicode.")
        try:
            orjson.loads(text)  # only to validate: `json_codec.parse` keeps long integers exact, but is lenient
        except orjson.JSONDecodeError:
            found[key] = text
        else:
            value = json_codec.parse(text)
            found[key] = OneOf((value, text)) if is_filter and not isinstance(value, str) else value
    check_keys(found)
    return found


def check_keys(given: Metadata) -> None:
    for key in given:
        if not thread_metadata.is_thread_key(key):
            raise InvalidInputError(
                f"The metadata key {key!r} describes a checkpoint, and no thread has it. Use a key of your own, or "
                "find such checkpoints with `saver.list(None, filter=...)`."
            )


def _changes(tables: Tables, of_one: bool, of_root: bool, has_since: bool) -> Any:
    """The root's or the subgraphs' checkpoints whose metadata differs from the one before, which are few."""
    row = tables.checkpoints.c
    document = tables.dialect.without_keys(row.metadata, STEP_KEYS)
    before = func.lag(document).over(partition_by=row.thread_id, order_by=row.checkpoint_id)
    rows = select(row.thread_id, row.checkpoint_id, document.label("document"), before.label("earlier"))
    rows = rows.where(row.checkpoint_id >= sql.text_param("since")) if has_since else rows
    is_root = row.checkpoint_ns == constant("''")
    found = rows.where(is_root if of_root else ~is_root, sql.in_threads(tables, tables.checkpoints, of_one)).subquery()
    changes = select(found.c.thread_id, found.c.checkpoint_id, tables.dialect.as_text(found.c.document))
    return changes.where(found.c.document.is_distinct_from(found.c.earlier))


def _documents(
    conn: Connection, thread_ids: Sequence[str], of_root: bool, strict: bool, since: str = ""
) -> dict[str, list[Metadata]]:
    documents: dict[str, list[Metadata]] = {thread_id: [] for thread_id in thread_ids}
    if not thread_ids:
        return {}
    rows = conn.run(_changes, len(thread_ids) == 1, of_root, bool(since), since=since, **sql.threads_params(thread_ids))
    for thread_id, _, text in sorted(rows, key=lambda row: row[:2]):
        try:
            documents.setdefault(thread_id, []).append(metadata_of(text))
        except DamagedDataError as error:
            if strict:
                raise error.in_thread(thread_id) from None
    return documents


def of_threads(
    conn: Connection,
    thread_ids: Sequence[str],
    *,
    strict: bool = False,
    runs: Iterable[tuple[str, Metadata]] = (),
    inner: bool = False,
) -> dict[str, ThreadMetadata]:
    """Metadata that does not parse is passed over, since the run's other checkpoints repeat it, unless `strict`.

    `runs` has the metadata of runs that may have stored no checkpoint yet, each after its thread's id. With `inner`,
    the subgraphs' checkpoints count too, since a run can begin and end inside a subgraph.
    """
    documents = _documents(conn, thread_ids, True, strict)
    inside = _documents(conn, thread_ids, False, strict) if inner else {}
    for thread_id, given in runs:
        documents.get(thread_id, []).append(given)
    return {one: thread_metadata.of_checkpoints(found, inside.get(one, ())) for one, found in documents.items()}


def of_thread(conn: Connection, thread_id: str, *runs: Metadata) -> ThreadMetadata:
    return of_threads(conn, [thread_id], runs=[(thread_id, given) for given in runs], inner=True)[thread_id]


def for_run(conn: Connection, thread_id: str, given: Metadata, latest: Metadata) -> ThreadMetadata:
    """Without `others`. A spare mark in the `latest` root checkpoint stands for all that came before its run."""
    since = thread_metadata.spare_since(latest)
    return thread_metadata.of_checkpoints([*_documents(conn, [thread_id], True, False, since)[thread_id], given])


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


def _with_value(
    tables: Tables, path: _Path, in_mark: bool, spellings: int, choices: int, limited: bool, of_root: bool
) -> Any:
    """`path` is empty if no index can hold the value."""
    row, dialect = tables.checkpoints.c, tables.dialect
    documents = (sql.text_param(f"json{n}") for n in range(choices))
    is_root = row.checkpoint_ns == constant("''")
    statement = select(row.thread_id).where(
        is_root if of_root else ~is_root, or_(*(dialect.may_contain(row.metadata, one) for one in documents))
    )
    if in_mark:
        statement = statement.where(dialect.may_have_key(row.metadata, THREAD))
    if path:
        texts = [sql.text_param(f"text{n}") for n in range(spellings)]
        statement = statement.where(dialect.indexed_text(row.metadata, *path).self_group().in_(texts))
    return statement.limit(sql.int_param("limit")) if limited else statement


def _holding(
    conn: Connection, path: _Path, choices: list[Any], limit: int | None = None, of_root: bool = True
) -> list[str]:
    """The thread of each root checkpoint, or else of each subgraph's, that may have one of `choices` at `path`."""
    spellings = _spellings(choices) if indexes.can_index(path[-1]) else []
    params = {f"text{n}": text for n, text in enumerate(spellings)}
    for n, document in enumerate(choices):
        for key in reversed(path):
            document = {key: document}
        params[f"json{n}"] = json_codec.render(document).decode()
    options = path if spellings else (), path[0] == THREAD, len(spellings), len(choices), limit is not None, of_root
    return [row[0] for row in conn.run(_with_value, *options, limit=limit, **params)] if choices else []


def candidates(conn: Connection, wanted: Metadata, most_rows: int | None = None) -> set[str] | None:
    """A superset of the threads that match, found by one of the keys. None if each takes more than `most_rows` rows."""
    built = indexes.built(conn, conn.tables.checkpoints) if len(wanted) > 1 else {}
    limit = None if most_rows is None else most_rows + 1
    for key in [key for key in wanted if built.get(indexes.METADATA + key)] or wanted:
        choices = thread_metadata.choices(key, wanted[key])
        found = _holding(conn, (key,), choices, limit)
        if len(found) != limit and len(marked := _holding(conn, (THREAD, "metadata", key), choices, limit)) != limit:
            return {*found, *marked}
    return None


def may_mention(conn: Connection, wanted: Metadata) -> set[str]:
    """A superset of the threads for which `ThreadMetadata.mentions` holds."""
    found = []
    for key, value in wanted.items():
        choices = thread_metadata.choices(key, value)
        earlier = _holding(conn, (THREAD, "others", key), [[thread_metadata.digest(one)] for one in choices])
        inside = _holding(conn, (key,), choices, of_root=False)
        found.append({*(candidates(conn, {key: value}) or ()), *earlier, *inside})
    return set.intersection(*found)


def _count_without(tables: Tables, key: str) -> Any:
    row = tables.checkpoints.c
    value = func.coalesce(*(tables.dialect.indexed_text(row.metadata, *at, key) for at in ((), (THREAD, "metadata"))))
    found = select(row.thread_id).group_by(row.thread_id).having(func.count(value) == constant(0))
    return select(func.count()).select_from(found.subquery())


def count_without(conn: Connection, key: str) -> int:
    """How many threads no run or update has given this key. 0 for a key that SQL cannot name."""
    return int(conn.run(_count_without, key)[0][0]) if indexes.can_index(key) else 0


def _marked_among(tables: Tables) -> Any:
    row = tables.checkpoints.c
    found = select(row.thread_id).where(
        row.checkpoint_ns == constant("''"), tables.dialect.one_of(row.thread_id, "threads")
    )
    return found.where(tables.dialect.may_have_key(row.metadata, THREAD))


def may_be_pinned(conn: Connection, among: Collection[str] | None) -> set[str]:
    if among is not None:
        marked = {row[0] for row in conn.run(_marked_among, threads=sql.json_text(list(among)))}
        return {thread_id for thread_id, own in of_threads(conn, list(marked)).items() if own.pinned}
    return set(_holding(conn, indexes.PIN, [True]))
