"""Pieces of SQLAlchemy Core that statements share, and their compilation.

A statement is a module-level function from `Tables` (and hashable options) to a Core construct. It is
compiled once and then run on the driver's cursor, which saves Core's cost per call.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, Literal, NamedTuple, TypeAlias

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    FromClause,
    LargeBinary,
    Table,
    Text,
    and_,
    bindparam,
    literal_column,
)
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.sql import ClauseElement

from langgraph_compat._json import orjson
from langgraph_compat.db.tables import Tables, tables_for
from langgraph_compat.wire.records import THREAD

Statement: TypeAlias = Callable[..., ClauseElement]
Expression: TypeAlias = ColumnElement[Any]
Row: TypeAlias = tuple[Any, ...]
# What an insert does with a key that is already stored: keep the row, or update these columns.
OnConflict: TypeAlias = Literal["keep"] | tuple[str, ...]

_NAMES = DefaultDialect().identifier_preparer
_ANY_SCHEMA = "__any_schema__"
_PLACEHOLDER = re.compile(r"""'[^']*'|"[^"]*"|\$(\d+)""")


class Compiled(NamedTuple):
    text: str
    names: tuple[str, ...]
    constants: dict[str, Any]
    uses_extra_tables: bool
    # Whether it stores a part of a thread's content there.
    fills_extra_tables: bool


@lru_cache(maxsize=4096)
def compiled(statement: Statement, tables: Tables, options: tuple[Hashable, ...]) -> Compiled:
    if tables.schema not in (None, _ANY_SCHEMA):
        # Compiling takes milliseconds, which each of thousands of tenants would otherwise pay for each statement.
        shared = compiled(statement, tables_for(tables.backend, _ANY_SCHEMA, tables.has_task_path), options)
        schema = _NAMES.quote_identifier(tables.schema)
        return shared._replace(text=shared.text.replace(_ANY_SCHEMA, schema))
    result: Any = statement(tables, *options).compile(dialect=tables.dialect.compiler)
    constants = {name: bind.value for bind, name in result.bind_names.items() if not bind.required}
    text = str(result)
    uses = any(table.name in text for table in (*tables.extra, *tables.leases))
    names = tables.dialect.compiler.identifier_preparer
    fills = any(f"INSERT INTO {names.format_table(table)} " in text for table in tables.extra)
    return Compiled(text, tuple(result.positiontup), constants, uses, fills)


@lru_cache(maxsize=4096)
def in_format_style(text: str) -> str:
    """The statement with psycopg's `%(1)s` for each `$1`, except inside quotes."""
    return _PLACEHOLDER.sub(lambda found: f"%({found[1]})s" if found[1] else found[0], text.replace("%", "%%"))


def by_number(args: Sequence[Any]) -> dict[str, Any]:
    """The arguments of a statement `in_format_style`."""
    return dict(zip(map(str, count(1)), args, strict=False))


def text_param(name: str) -> Expression:
    return bindparam(name, type_=Text)


def int_param(name: str) -> Expression:
    return bindparam(name, type_=BigInteger)


def bytes_param(name: str) -> Expression:
    return bindparam(name, type_=LargeBinary)


def constant(sql: str | float) -> Expression:
    return literal_column(str(sql))


def quoted(table: Table) -> str:
    return table.name if table.schema is None else f"{_NAMES.quote_identifier(table.schema)}.{table.name}"


def json_text(value: Any) -> str:
    return orjson.dumps(value).decode()


def in_thread(table: FromClause) -> Expression:
    return table.c.thread_id == text_param("thread")


def in_threads(tables: Tables, table: FromClause, of_one: bool) -> Expression:
    """Takes `threads_params`. Only an equality leads to one partition or shard, so one thread has its own form."""
    return in_thread(table) if of_one else tables.dialect.one_of(table.c.thread_id, "threads")


def threads_params(thread_ids: Sequence[str]) -> dict[str, Any]:
    return {"thread": thread_ids[0]} if len(thread_ids) == 1 else {"threads": json_text(thread_ids)}


def in_namespace(table: FromClause) -> Expression:
    return and_(in_thread(table), table.c.checkpoint_ns == text_param("ns"))


def at_checkpoint(table: FromClause, name: str = "id") -> Expression:
    return and_(in_namespace(table), table.c.checkpoint_id == text_param(name))


def has_tag(table: FromClause, tags: Iterable[str]) -> Expression:
    return table.c.type.in_([constant(f"'{tag}'") for tag in tags])


def task_path(tables: Tables) -> Expression:
    return tables.writes.c.task_path if tables.has_task_path else constant("''")


def write_columns(tables: Tables) -> list[Expression]:
    """A write's columns in the order of `Write`, ending with its tag and bytes."""
    writes = tables.writes.c
    return [task_path(tables), writes.task_id, writes.idx, writes.channel, writes.type, tables.write_data]


def on_conflict(insert: Any, conflict: OnConflict, tables: Tables | None = None) -> Any:
    """With `tables`, a checkpoint that is stored again keeps its thread's mark, which reads leave out."""
    if conflict == "keep":
        return insert.on_conflict_do_nothing()
    updates = {name: insert.excluded[name] for name in conflict}
    if tables is not None and insert.table is tables.checkpoints:
        updates["metadata"] = tables.dialect.with_key_of(updates["metadata"], insert.table.c.metadata, THREAD)
    return insert.on_conflict_do_update(index_elements=list(insert.table.primary_key), set_=updates)
