"""The goldens under `fixtures/python`, and databases restored from them."""

import json

from fixtures.python.scenarios import SCENARIOS
from fixtures.python.tables import LEDGER, dump_rows, dump_schema, load_rows
from tests.support import ROOT, connect, is_postgres

FOLDER = ROOT / "fixtures" / "python"
CURRENT = "langgraph-1.3.6"
RELEASES = sorted(path.name for path in FOLDER.glob("langgraph-*"))
SCHEMA_RELEASES = sorted(path.parents[1].name for path in FOLDER.glob("*/postgres/schema.json"))


def read_golden(release, kind, name):
    return json.loads((FOLDER / release / kind / f"{name}.json").read_text(encoding="utf-8"))


def goldens(release, kind):
    """Each scenario that the release recorded, by name. The name is also its thread's id."""
    names = [name for name in SCENARIOS if (FOLDER / release / kind / f"{name}.json").exists()]
    return {name: read_golden(release, kind, name) for name in names}


def restore(release, target):
    """Give an empty database the release's own tables and all its threads. Returns `target`."""
    kind = "postgres" if is_postgres(target) else "sqlite"
    return load(target, read_golden(release, kind, "schema"), *goldens(release, kind).values())


def load(target, schema, *threads):
    """Create the tables of the golden `schema`, then insert its rows and those of `threads`."""
    with connect(target) as connection:
        connection.execute("BEGIN")
        for statements in schema["schema"].values():
            for statement in statements:
                connection.execute(statement)
        for golden in [schema, *threads]:
            for table, rows in golden["rows"].items():
                load_rows(connection, table, rows)
        connection.execute("COMMIT")
    return target


def schema_of(target):
    with connect(target) as connection:
        return dump_schema(connection)


def rows_of(target, tables=None):
    """The rows of `tables`, or of every table but the official ledger, in the goldens' form."""
    with connect(target) as connection:
        tables = tables or dump_schema(connection).keys() - {LEDGER}
        return {table: dump_rows(connection, table) for table in tables}
