"""What an application has added to the tables, which replacing a thread's rows must not destroy."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple, TypeAlias

from sqlalchemy import Table

from langgraph_compat.errors import RefusedError
from langgraph_compat.storage import sql
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.sql import Row

_ByColumn: TypeAlias = dict[str, set[object]]

_POSTGRES_COLUMNS = """
SELECT attname::text, format_type(atttypid, atttypmod), attgenerated <> '' OR attidentity = 'a',
    atthasdef OR attidentity <> '', attnotnull
FROM pg_attribute WHERE attrelid = to_regclass($1::text) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_SQLITE_COLUMNS = (
    'SELECT name, type, hidden > 1, hidden > 1 OR dflt_value NOT NULL, "notnull" FROM pragma_table_xinfo(?)'
)
# Each column of each foreign key that a delete would act on, and whether this role sees all the referring rows.
_POSTGRES_REFERENCES = """
SELECT c.oid::text, c.conrelid::regclass::text, own.attname::text, ours.attname::text,
    has_table_privilege(c.conrelid, 'SELECT') AND NOT row_security_active(c.conrelid)
FROM pg_constraint c, unnest(c.conkey, c.confkey) AS pair(own, ours), pg_attribute own, pg_attribute ours
WHERE c.contype = 'f' AND c.confrelid = to_regclass($1::text) AND NOT (c.confdeltype = 'a' AND c.condeferred)
    AND (own.attrelid, own.attnum) = (c.conrelid, pair.own) AND (ours.attrelid, ours.attnum) = (c.confrelid, pair.ours)
ORDER BY 1"""
_SQLITE_REFERENCES = """
SELECT m.name || '.' || f.id, '"' || replace(m.name, '"', '""') || '"', f."from",
    coalesce(f."to", (SELECT name FROM pragma_table_info(f."table") WHERE pk = f.seq + 1)), 1
FROM sqlite_master m, pragma_foreign_key_list(m.name) f
WHERE m.type = 'table' AND lower(f."table") = ? AND (SELECT foreign_keys FROM pragma_foreign_keys)
ORDER BY 1"""
_POSTGRES_TRIGGERS = """
SELECT tgname::text FROM pg_trigger
WHERE tgrelid = to_regclass($1::text) AND NOT tgisinternal AND tgenabled IN ('O', 'A') AND tgtype & 8 <> 0"""
_SQLITE_TRIGGERS = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND lower(tbl_name) = ?"


class _Column(NamedTuple):
    name: str
    type: str
    is_generated: bool
    has_default: bool
    is_required: bool

    @property
    def is_time_of_insert(self) -> bool:
        return bool(self.has_default) and any(word in self.type.lower() for word in ("time", "date"))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _refusal(thread_id: str, reason: str, fix: str) -> RefusedError:
    return RefusedError(
        f"Thread {thread_id!r} was left as it is: its rows would be deleted and written again, and {reason}. "
        f"{fix}, or copy into a new database."
    )


class _Added:
    """One table's additions, as they concern one thread."""

    def __init__(self, link: Link, table: Table, thread_id: str) -> None:
        self._link, self._table, self._thread_id = link, table, thread_id
        self._postgres, self._name = link.tables.postgres, sql.quoted(table)
        self._key = [column.name for column in table.primary_key]
        found = map(_Column._make, self._catalog(_POSTGRES_COLUMNS, _SQLITE_COLUMNS))
        self.columns = [column for column in found if column.name not in table.c]
        self.before = self._values()

    def _catalog(self, postgres: str, sqlite: str) -> list[Row]:
        return self._link.execute(*((postgres, [self._name]) if self._postgres else (sqlite, [self._table.name])))

    def _param(self, number: int) -> str:
        return f"${number}" if self._postgres else "?"

    def _values(self) -> dict[Row, Row]:
        """By key. As text on Postgres and with no declared type on SQLite, so that no driver converts them."""
        if not self.columns:
            return {}
        shown = [("{}::text" if self._postgres else "+{}").format(_quoted(column.name)) for column in self.columns]
        text = f"SELECT {', '.join([*self._key, *shown])} FROM {self._name} WHERE thread_id = {self._param(1)}"
        width = len(self._key)
        return {tuple(row[:width]): tuple(row[width:]) for row in self._link.execute(text, [self._thread_id])}

    def check_deletion(self) -> None:
        table, link = self._table.name, self._link
        has_rows = f"SELECT 1 FROM {self._name} ours WHERE ours.thread_id = {self._param(1)}"
        for column in self.columns:
            if column.is_required and not column.has_default:
                reason = f"the column {table}.{column.name} allows no NULL and has no default"
                raise _refusal(self._thread_id, reason, "Give it a default")
        for name, *source in self._catalog(_POSTGRES_TRIGGERS, _SQLITE_TRIGGERS):
            is_on_delete = self._postgres or " DELETE ON " in " ".join(source[0].upper().split())
            if is_on_delete and link.execute(f"{has_rows} LIMIT 1", [self._thread_id]):
                raise _refusal(
                    self._thread_id, f"that would fire the trigger {name} on {table}", "Turn it off meanwhile"
                )
        for _, group in groupby(self._catalog(_POSTGRES_REFERENCES, _SQLITE_REFERENCES), lambda row: row[0]):
            pairs = list(group)
            _, other, _, _, is_visible = pairs[0]
            joined = " AND ".join(f"theirs.{_quoted(own)} = ours.{_quoted(ours)}" for _, _, own, ours, _ in pairs)
            is_referred_to = f"EXISTS (SELECT 1 FROM {other} theirs WHERE {joined})" if is_visible else "TRUE"
            if link.execute(f"{has_rows} AND {is_referred_to} LIMIT 1", [self._thread_id]):
                reason = f"rows of {other} {'refer' if is_visible else 'may refer'} to them by a foreign key"
                raise _refusal(self._thread_id, reason, "Drop that key meanwhile")

    def restore(self) -> dict[Row, Row]:
        """Give each row that is there again its old values. Returns the values of all rows."""
        now = self._values()
        settable = [at for at, column in enumerate(self.columns) if not column.is_generated]
        changed = [
            (*(old[at] for at in settable), *key)
            for key, old in self.before.items()
            if key in now and any(now[key][at] != old[at] for at in settable)
        ]
        if not changed:
            return now
        columns = [self.columns[at] for at in settable]
        values = [f"CAST(${n}::text AS {c.type})" if self._postgres else "?" for n, c in enumerate(columns, start=1)]
        sets = ", ".join(f"{_quoted(column.name)} = {value}" for column, value in zip(columns, values, strict=True))
        tests = " AND ".join(f"{name} = {self._param(n)}" for n, name in enumerate(self._key, start=len(columns) + 1))
        self._link.execute_many(f"UPDATE {self._name} SET {sets} WHERE {tests}", changed)
        return self._values()

    def check_kept(self, after: dict[Row, Row], of_thread: _ByColumn, surviving: _ByColumn) -> None:
        """`of_thread` and `surviving` have each added column's old and new values, over all tables."""
        for at, column in enumerate(self.columns):
            old, new = ({key: row[at] for key, row in rows.items()} for rows in (self.before, after))
            reason = None
            if any(new[key] != old[key] for key in old.keys() & new.keys()):
                reason = "would change"
            elif column.is_time_of_insert or column.is_generated:
                continue
            elif set(old.values()) - {None, *surviving[column.name]}:
                reason = "would lose the values of rows that the new form lacks"
            elif len(shared := of_thread[column.name]) == 1 and None not in shared and set(new.values()) - shared:
                # A value that all of a thread's rows share is its tenant or owner, which a new row must have too.
                reason = "would differ in the new rows from the value that the thread's rows share"
            if reason is not None:
                fix = "Copy under the settings or role that give the column its default"
                raise _refusal(self._thread_id, f"the column {self._table.name}.{column.name} {reason}", fix)


def _by_column(tables: dict[_Added, dict[Row, Row]]) -> _ByColumn:
    values: _ByColumn = {}
    for table, rows in tables.items():
        for at, column in enumerate(table.columns):
            values.setdefault(column.name, set()).update(row[at] for row in rows.values())
    return values


@contextmanager
def kept(link: Link, thread_id: str) -> Iterator[None]:
    """Around erasing a thread and writing it again, in one transaction: keep the additions, or refuse."""
    tables = [_Added(link, table, thread_id) for table in link.thread_tables]
    for table in tables:
        table.check_deletion()
    yield
    after = {table: table.restore() for table in tables}
    of_thread, surviving = _by_column({table: table.before for table in tables}), _by_column(after)
    for table, rows in after.items():
        table.check_kept(rows, of_thread, surviving)
