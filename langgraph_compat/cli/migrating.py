"""`migrate`."""

from typing import Annotated

import typer

from langgraph_compat.cli import output
from langgraph_compat.cli.options import Database, Json, Schema, database_of, reading
from langgraph_compat.storage import schema as schemas
from langgraph_compat.storage.store import Store


def migrate(
    database: Database = None,
    status: Annotated[bool, typer.Option("--status", help="Only say whether the tables are current.")] = False,
    sql: Annotated[bool, typer.Option("--sql", help="Only print the SQL that would make them current.")] = False,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Create the tables, or bring them up to date."""
    if status and sql:
        raise typer.BadParameter("give --status or --sql, not both.")
    with reading(database, schema) if status or sql else Store(database_of(database), schema) as store:
        found = store.bare(schemas.inspect) if status or sql else store.migrate()
        statements = (
            store.bare(lambda link: schemas.pending_statements(link, found, qualified=bool(schema))) if sql else []
        )
    latest = schemas.REVISIONS[-1]
    if as_json:
        state = {"current": found.is_current, "revision": found.revision, "latest_revision": latest}
        output.print_json(state | ({"statements": statements} if sql else {}))
    elif statements:
        for statement in ("BEGIN", *statements, "COMMIT"):
            for line in f"{statement.strip().removesuffix(';')};".expandtabs(4).split("\n"):
                output.say(line.rstrip())
    elif found.is_current:
        output.say(f"{'-- ' if sql else ''}The tables are current, at revision {latest}.")
    elif found.revision is not None:
        output.say(f"The tables are behind: at revision {found.revision}, and the latest is {latest}.")
    elif found.has_official_tables:
        output.say("The tables are behind: they are an official saver's, and have not been migrated.")
    else:
        output.say("There are no checkpoint tables yet.")
