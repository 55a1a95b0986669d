"""What an application has added to the tables, which replacing a thread's rows must not destroy."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple, TypeAlias

from sqlalchemy import Table

from langgraph_compat.db import sql
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.sql import Row
from langgraph_compat.errors import RefusedError

_ByColumn: TypeAlias = dict[str, set[object]]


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


class _TableAdditions:
    """One table's additions, as they concern one thread."""

    def __init__(self, conn: Connection, table: Table, thread_id: str) -> None:
        self._conn, self._table, self._thread_id = conn, table, thread_id
        self._admin, self._name = conn.admin, sql.quoted(table)
        self._param = conn.admin.placeholder
        self._key = [column.name for column in table.primary_key]
        found = map(_Column._make, self._catalog("columns"))
        self.columns = [column for column in found if column.name not in table.c]
        self.before = self._values()

    def _catalog(self, part: str) -> list[Row]:
        return self._admin.catalog(self._table, part)

    def _values(self) -> dict[Row, Row]:
        """The values of the added columns in each of the thread's rows, by primary key."""
        if not self.columns:
            return {}
        shown = [self._admin.unconverted(_quoted(column.name)) for column in self.columns]
        text = f"SELECT {', '.join([*self._key, *shown])} FROM {self._name} WHERE thread_id = {self._param(1)}"
        width = len(self._key)
        return {tuple(row[:width]): tuple(row[width:]) for row in self._conn.execute(text, [self._thread_id])}

    def check_deletion(self) -> None:
        table, conn = self._table.name, self._conn

        def has_rows(join: str = "") -> bool:
            text = f"SELECT 1 FROM {self._name} ours {join} WHERE ours.thread_id = {self._param(1)} LIMIT 1"
            return bool(conn.execute(text, [self._thread_id]))

        for column in self.columns:
            if column.is_required and not column.has_default:
                reason = f"the column {table}.{column.name} allows no NULL and has no default"
                raise _refusal(self._thread_id, reason, "Give it a default")
        for (name,) in self._catalog("delete triggers"):
            if has_rows():
                raise _refusal(
                    self._thread_id, f"that would fire the trigger {name} on {table}", "Turn it off meanwhile"
                )
        for _, group in groupby(self._catalog("references"), lambda row: row[0]):
            pairs = list(group)
            _, other, _, _, is_visible = pairs[0]
            joined = " AND ".join(f"theirs.{_quoted(own)} = ours.{_quoted(ours)}" for _, _, own, ours, _ in pairs)
            # Citus takes a join with a table that is not distributed, but no subquery on one.
            if has_rows(f"JOIN {other} theirs ON {joined}" if is_visible else ""):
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
        values = [self._admin.converted(self._param(n), c.type) for n, c in enumerate(columns, start=1)]
        sets = ", ".join(f"{_quoted(column.name)} = {value}" for column, value in zip(columns, values, strict=True))
        tests = " AND ".join(f"{name} = {self._param(n)}" for n, name in enumerate(self._key, start=len(columns) + 1))
        self._conn.execute_many(f"UPDATE {self._name} SET {sets} WHERE {tests}", changed)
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


def _by_column(tables: dict[_TableAdditions, dict[Row, Row]]) -> _ByColumn:
    values: _ByColumn = {}
    for table, rows in tables.items():
        for at, column in enumerate(table.columns):
            values.setdefault(column.name, set()).update(row[at] for row in rows.values())
    return values


@contextmanager
def kept(conn: Connection, thread_id: str) -> Iterator[None]:
    """Around erasing a thread and writing it again, in one transaction: keep the additions, or refuse."""
    tables = [_TableAdditions(conn, table, thread_id) for table in conn.thread_tables]
    for table in tables:
        table.check_deletion()
    yield
    after = {table: table.restore() for table in tables}
    of_thread, surviving = _by_column({table: table.before for table in tables}), _by_column(after)
    for table, rows in after.items():
        table.check_kept(rows, of_thread, surviving)
