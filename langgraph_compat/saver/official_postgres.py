"""The official Postgres saver's migrations and row shape, for applications that use or override them."""

from collections.abc import Sequence
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.serde.arguments import config_of

_PLACE = "thread_id text NOT NULL, checkpoint_ns text NOT NULL DEFAULT ''"
_TABLES = {
    "checkpoints": (
        "checkpoint_id text NOT NULL, parent_checkpoint_id text, type text, checkpoint jsonb NOT NULL, "
        "metadata jsonb NOT NULL DEFAULT '{}'",
        "checkpoint_id",
    ),
    "checkpoint_blobs": (
        "channel text NOT NULL, version text NOT NULL, type text NOT NULL, blob bytea",
        "channel, version",
    ),
    "checkpoint_writes": (
        "checkpoint_id text NOT NULL, task_id text NOT NULL, idx integer NOT NULL, channel text NOT NULL, "
        "type text, blob bytea NOT NULL",
        "checkpoint_id, task_id, idx",
    ),
}
# Each has the effect of the official migration whose number is its position.
MIGRATIONS = (
    "CREATE TABLE IF NOT EXISTS checkpoint_migrations (v integer PRIMARY KEY);",
    *(
        f"CREATE TABLE IF NOT EXISTS {name} ({_PLACE}, {columns}, PRIMARY KEY (thread_id, checkpoint_ns, {key}));"
        for name, (columns, key) in _TABLES.items()
    ),
    "ALTER TABLE checkpoint_blobs ALTER blob DROP NOT NULL;",
    "SELECT 1;",
    *(f"CREATE INDEX CONCURRENTLY IF NOT EXISTS {name}_thread_id_idx ON {name} (thread_id);" for name in _TABLES),
    "ALTER TABLE checkpoint_writes ADD COLUMN IF NOT EXISTS task_path text NOT NULL DEFAULT '';",
)


def schema_would_be_ignored() -> InvalidInputError:
    return InvalidInputError(
        "The statements of your own `MIGRATIONS` follow the search path, and would miss the schema that `schema=` or "
        "a `schema_translate_map` names. Choose the schema with the connection's search path instead."
    )


def run_migrations(conn: Connection, migrations: Sequence[str]) -> None:
    """Run those of an application's statements that the ledger lacks, and enter them."""
    if conn.schema_map.get(None) is not None:
        raise schema_would_be_ignored()
    with conn.outside_transaction():
        conn.execute(migrations[0])
        [(done,)] = conn.execute("SELECT coalesce(max(v), -1) FROM checkpoint_migrations")
        for number in range(done + 1, len(migrations)):
            conn.execute(migrations[number])
            conn.execute(f"INSERT INTO checkpoint_migrations VALUES ({number})")


def row_of(found: CheckpointTuple, serde: SerializerProtocol) -> dict[str, Any]:
    def packed(value: Any) -> tuple[bytes, bytes]:
        tag, data = serde.dumps_typed(value)
        return tag.encode(), data

    values = found.checkpoint["channel_values"]
    inline = {name: value for name, value in values.items() if isinstance(value, str | int | float | None)}
    writes = enumerate(found.pending_writes or ())
    return {
        **found.config["configurable"],
        "parent_checkpoint_id": found.parent_config and found.parent_config["configurable"]["checkpoint_id"],
        "checkpoint": {**found.checkpoint, "channel_values": inline},
        "metadata": found.metadata,
        "channel_values": [[name.encode(), *packed(value)] for name, value in values.items() if name not in inline],
        "pending_writes": [[task.encode(), name.encode(), *packed(v), b"", b"%d" % n] for n, (task, name, v) in writes],
    }


def tuple_of(row: dict[str, Any], serde: SerializerProtocol) -> CheckpointTuple:
    def loaded(tag: bytes, data: bytes) -> Any:
        return serde.loads_typed((tag.decode(), data))

    blobs = {name.decode(): loaded(tag, data) for name, tag, data in row["channel_values"] or () if tag != b"empty"}
    values = (row["checkpoint"].get("channel_values") or {}) | blobs
    place, parent_id = (row["thread_id"], row["checkpoint_ns"]), row["parent_checkpoint_id"]
    return CheckpointTuple(
        config_of(*place, row["checkpoint_id"]),
        row["checkpoint"] | {"channel_values": values},
        row["metadata"],
        config_of(*place, parent_id) if parent_id else None,
        [
            (task.decode(), name.decode(), loaded(tag, data))
            for task, name, tag, data, *_ in row["pending_writes"] or ()
        ],
    )
