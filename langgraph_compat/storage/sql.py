"""Pieces of SQLAlchemy Core that statements share, and their compilation.

A statement is a module-level function from `Tables` (and hashable options) to a Core construct. It is
compiled once and then run on the driver's cursor, which saves Core's cost per call.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import orjson
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    FromClause,
    Integer,
    LargeBinary,
    Select,
    Table,
    Text,
    and_,
    any_,
    bindparam,
    cast,
    column,
    func,
    literal_column,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.dialects.postgresql import asyncpg
from sqlalchemy.sql import ClauseElement

from langgraph_compat.storage.tables import Tables, tables_for

Statement: TypeAlias = Callable[..., ClauseElement]
Row: TypeAlias = tuple[Any, ...]
Expression: TypeAlias = ColumnElement[Any]
# What an insert does with a key that is already stored: keep the row, or update these columns.
OnConflict: TypeAlias = Literal["keep"] | tuple[str, ...]

# asyncpg's dialect writes `$1::TYPE`, which psycopg's raw cursor takes too.
_DIALECTS = {True: asyncpg.dialect(), False: sqlite.dialect()}  # type: ignore[no-untyped-call]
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
        shared = compiled(statement, tables_for(tables.postgres, _ANY_SCHEMA, tables.has_task_path), options)
        schema = _DIALECTS[True].identifier_preparer.quote_identifier(tables.schema)
        return shared._replace(text=shared.text.replace(_ANY_SCHEMA, schema))
    result: Any = statement(tables, *options).compile(dialect=_DIALECTS[tables.postgres])
    constants = {name: bind.value for bind, name in result.bind_names.items() if not bind.required}
    text = str(result)
    uses = any(table.name in text for table in (*tables.extra, tables.locks))
    fills = any(f"INSERT INTO {quoted(table)} " in text for table in tables.extra)
    return Compiled(text, tuple(result.positiontup), constants, uses, fills)


@lru_cache(maxsize=4096)
def in_format_style(text: str) -> str:
    """The statement with psycopg's `%(1)s` for each `$1`, except inside quotes."""
    return _PLACEHOLDER.sub(lambda found: f"%({found[1]})s" if found[1] else found[0], text.replace("%", "%%"))


def by_number(args: Sequence[Any]) -> dict[str, Any]:
    """The arguments of a statement `in_format_style`."""
    return {str(number): arg for number, arg in enumerate(args, 1)}


def text_param(name: str) -> Expression:
    return bindparam(name, type_=Text)


def int_param(name: str) -> Expression:
    return bindparam(name, type_=BigInteger)


def bytes_param(name: str) -> Expression:
    return bindparam(name, type_=LargeBinary)


def json_param(name: str) -> Expression:
    """Postgres JSON sent as text, so that no driver's own JSON handling touches it."""
    return cast(text_param(name), postgresql.JSON)


def constant(sql: str | int) -> Expression:
    return literal_column(str(sql))


def quoted(table: Table) -> str:
    return str(_DIALECTS[True].identifier_preparer.format_table(table))


def json_text(value: Any) -> str:
    return orjson.dumps(value).decode()


def in_thread(table: FromClause) -> Expression:
    return table.c.thread_id == text_param("thread")


def in_namespace(table: FromClause) -> Expression:
    return and_(in_thread(table), table.c.checkpoint_ns == text_param("ns"))


def at_checkpoint(table: FromClause, name: str = "id") -> Expression:
    return and_(in_namespace(table), table.c.checkpoint_id == text_param(name))


def one_of(tables: Tables, value: Expression, name: str) -> Expression:
    """`value` is in the list of strings that is bound to `name` as `json_text`."""
    if tables.postgres:
        listed = select(func.json_array_elements_text(json_param(name))).scalar_subquery()
        return value == any_(func.array(listed))
    return value.in_(select(func.json_each(text_param(name)).table_valued("value").c.value))


def task_path(tables: Tables) -> Expression:
    return tables.writes.c.task_path if tables.has_task_path else constant("''")


def write_columns(tables: Tables) -> list[Expression]:
    """A write's columns in the order of `Write`, ending with its tag and bytes."""
    writes = tables.writes.c
    return [task_path(tables), writes.task_id, writes.idx, writes.channel, writes.type, tables.write_data]


def as_text(tables: Tables, document: Expression) -> Expression:
    """A JSON column in a form that `jsontext.parse` takes."""
    return cast(document, Text) if tables.postgres else document


def stored_size(tables: Tables, value: Expression) -> Expression:
    """Bytes as stored, so after the database's own compression. Neither database reads the value for it."""
    return func.coalesce(func.pg_column_size(value) if tables.postgres else func.length(value), constant(0))


def insert_rows(tables: Tables, name: str, conflict: OnConflict, only_if: Expression | None = None) -> Any:
    """An insert into the table with this attribute name. On Postgres it takes `bulk_params`."""
    table: Table = getattr(tables, name)
    insert: Any
    if tables.postgres:
        source = _bulk_source(table)
        rows = source if only_if is None else source.where(only_if)
        insert = postgresql.insert(table).from_select(list(table.c), rows)
    else:
        insert = sqlite.insert(table).values({field.name: bindparam(field.name) for field in table.c})
    if conflict == "keep":
        return insert.on_conflict_do_nothing()
    updates = {name: insert.excluded[name] for name in conflict}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=updates)


def _bulk_source(table: Table) -> Select[Any]:
    """Any number of rows from two parameters: JSON for the text, and one buffer for all the bytes."""
    fields: list[Any] = []
    for field in table.c:
        if isinstance(field.type, LargeBinary):
            fields += column(f"{field.name}_at", Integer), column(field.name, Integer)
        else:
            fields.append(column(field.name, Integer if isinstance(field.type, Integer) else Text))
    source = func.json_to_recordset(json_param(f"{table.name}_rows")).table_valued(*fields)
    row = source.render_derived(with_types=True).c
    buffer = bytes_param(f"{table.name}_bytes")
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
    return {f"{table.name}_rows": json_text(described), f"{table.name}_bytes": b"".join(buffer)}
