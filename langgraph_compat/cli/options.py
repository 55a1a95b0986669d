"""Arguments that several commands share."""

import os
from typing import Annotated

import typer

from langgraph_compat.db.database import Database
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.thread.thread import KEY_VARIABLE, Key
from langgraph_compat.transfer.access import open_database

DB_VARIABLE = "LANGGRAPH_COMPAT_DB"

DatabaseArgument = Annotated[
    str | None,
    typer.Argument(metavar="DB", help=f"A Postgres URL or a SQLite path. By default, ${DB_VARIABLE}."),
]
ThreadId = Annotated[str | None, typer.Argument(metavar="THREAD", help="The thread's id.")]
Schema = Annotated[str | None, typer.Option("--schema", metavar="NAME", help="The Postgres schema of the tables.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Threads = Annotated[
    list[str] | None, typer.Option("--thread", "-t", metavar="ID", help="Only this thread. May be repeated.")
]


def database_of(given: str | None) -> str:
    # Read here and not by typer, which would print the variable's value, password and all, in an error.
    if (database := os.environ.get(DB_VARIABLE) if given is None else given) is None:
        raise typer.BadParameter(f"give a Postgres URL or a SQLite path, or set {DB_VARIABLE}.", param_hint="DB")
    return database


def shifted(*given: str | None, names: str) -> list[str]:
    """The values of `[DB] A B...`. With one too few, DB is the one left out. `names` spells the rest."""
    values = [value for value in given if value is not None]
    if len(values) == len(given):
        return values
    if len(values) == len(given) - 1 and DB_VARIABLE in os.environ:
        return [database_of(None), *values]
    raise typer.BadParameter(f"give DB {names}, or set {DB_VARIABLE} and give {names}.")


def reading(database: str | None, schema: str | None) -> Database:
    """A database that never creates or alters anything. Use it in a `with` block."""
    return open_database(database_of(database), schema, read_only=True)


def changing(database: str | None, schema: str | None) -> Database:
    """A database that must have checkpoint tables already."""
    return open_database(database_of(database), schema, must_exist=True)


def key_from_environment() -> "Key | None":
    """The key as LangGraph's serializer takes it. An argument would show in the list of processes."""
    if not os.environ.get(KEY_VARIABLE):
        return None
    from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

    from langgraph_compat.serde.serializer import Serializer

    try:
        return Serializer(EncryptedSerializer.from_pycryptodome_aes(), strict=False)
    except ImportError:
        raise InvalidInputError(
            f"{KEY_VARIABLE} is set, and LangGraph's cipher is not installed. Run `pip install pycryptodome`."
        ) from None
    except ValueError:
        raise InvalidInputError(f"{KEY_VARIABLE} is not an AES key. Give its 16, 24 or 32 bytes as text.") from None
