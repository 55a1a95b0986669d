"""Postgres's spelling of the parts of shared statements."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    Double,
    LargeBinary,
    Table,
    TableClause,
    Text,
    any_,
    case,
    cast,
    extract,
    false,
    func,
    null,
    select,
)
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql import asyncpg

from langgraph_compat.backends.dialect import INDEXED_LENGTH, Dialect
from langgraph_compat.backends.postgres import reads
from langgraph_compat.db.sql import Expression, constant


class PostgresDialect(Dialect):
    # asyncpg's dialect writes `$1::TYPE`, which psycopg's raw cursor takes too.
    compiler = asyncpg.dialect()  # type: ignore[no-untyped-call]
    document_type = postgresql.JSONB

    def insert(self, table: Table | TableClause) -> Any:
        return postgresql.insert(table)

    def one_of(self, value: Expression, name: str) -> Expression:
        listed = select(func.json_array_elements_text(reads.json_param(name))).scalar_subquery()
        return value == any_(func.array(listed))

    def as_text(self, document: Expression) -> Expression:
        return cast(document, Text)

    def stored_size(self, value: Expression) -> Expression:
        return func.coalesce(func.pg_column_size(value), constant(0))

    def now(self) -> Expression:
        return cast(extract("epoch", func.clock_timestamp()), Double)

    def json_text_at(self, document: Expression, *path: str) -> Expression:
        if len(path) == 1:  # as an application's index on one key would spell it
            return document.op("->>", return_type=Text)(constant(f"'{path[0]}'"))
        return document.op("#>>", return_type=Text)(constant("'{" + ",".join(path) + "}'"))

    def may_be_unparsable(self, document: Expression) -> Expression:
        return false()

    def json_contains(self, held: Expression, wanted: Expression) -> Expression:
        return cast(held, postgresql.JSONB).op("@>", is_comparison=True)(cast(wanted, postgresql.JSONB))

    def may_contain(self, metadata: Expression, wanted: Expression) -> Expression:
        return self.json_contains(metadata, wanted)

    def unchecked(self, metadata: Expression) -> Expression:
        return cast(null(), Text)

    def indexed_text(self, metadata: Expression, *path: str) -> Expression:
        return func.substr(self.json_text_at(metadata, *path), constant(1), constant(INDEXED_LENGTH))

    def may_have_key(self, document: Expression, key: str) -> Expression:
        return document.op("->")(constant(f"'{key}'")).is_not(None)

    def without_keys(self, document: Expression, keys: Sequence[str]) -> Expression:
        is_object = func.jsonb_typeof(document) == constant("'object'")
        return case((is_object, document.op("-")(constant("'{" + ",".join(keys) + "}'::text[]"))), else_=document)

    def with_key_of(self, document: Expression, other: Expression, key: str) -> Expression:
        # `jsonb_set` gives NULL if `other` lacks the key.
        held = other.op("->")(constant(f"'{key}'"))
        return func.coalesce(func.jsonb_set(document, constant(f"'{{{key}}}'"), held), document)

    def with_json_flag(self, document: Expression, flag: str, if_has: str) -> Expression:
        flagged = document.op("||")(constant(f"'{{\"{flag}\": true}}'"))
        return case((self.json_text_at(document, if_has).is_not(None), flagged), else_=document)

    def in_byte_order(self, text: Expression) -> Expression:
        return text.collate("C")

    def offsets(self, data: Expression, step: Expression) -> Any:
        # The subquery hides the count from the planner, which would otherwise plan each call anew.
        length = select(func.length(data)).scalar_subquery()
        return func.generate_series(constant(1), length, step).table_valued("at").render_derived()

    def bytes_contain(self, data: Expression, part: Expression) -> Expression:
        return func.pg_catalog.position(data, cast(part, LargeBinary)) > constant(0)
