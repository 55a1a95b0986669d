"""SQLite's spelling of the parts of shared statements."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Integer, LargeBinary, Table, TableClause, Text, case, cast, func, select, true
from sqlalchemy.dialects import sqlite

from langgraph_compat.backends.dialect import INDEXED_LENGTH, UNPARSABLE, Dialect
from langgraph_compat.db import sql
from langgraph_compat.db.sql import Expression, constant


class SqliteDialect(Dialect):
    compiler = sqlite.dialect()
    document_type = LargeBinary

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

    def may_contain(self, metadata: Expression, wanted: Expression) -> Expression:
        # SQLite has no containment, and its JSON functions reject the NaN that the official saver writes.
        return true()

    def unchecked(self, metadata: Expression) -> Expression:
        return func.coalesce(metadata, constant("'{}'"))

    def indexed_text(self, metadata: Expression, *path: str) -> Expression:
        text = func.substr(self.json_text_at(metadata, *path), constant(1), constant(INDEXED_LENGTH))
        return case((self.may_be_unparsable(metadata), constant(f"'{UNPARSABLE}'")), else_=text)

    def may_have_key(self, document: Expression, key: str) -> Expression:
        return func.instr(cast(document, Text), constant(f"'\"{key}\"'")) > constant(0)

    def without_keys(self, document: Expression, keys: Sequence[str]) -> Expression:
        text = cast(document, Text)
        left = func.json_remove(text, *(constant(f"'$.{key}'") for key in keys))
        return case((func.json_valid(text), cast(left, LargeBinary)), else_=document)

    def with_key_of(self, document: Expression, other: Expression, key: str) -> Expression:
        held = self.json_text_at(other, key)
        joined = func.json_set(cast(document, Text), constant(f"'$.{key}'"), func.json(held))
        return case((held.is_not(None), cast(joined, LargeBinary)), else_=document)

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
