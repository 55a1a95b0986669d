"""A database that a later official saver has migrated."""

import pytest
from langgraph.checkpoint.postgres.base import MIGRATIONS

from langgraph_compat import SQLSaver
from langgraph_compat.errors import SchemaError
from langgraph_compat.postgres import PostgresSaver
from tests.support import cli, official_saver, run_sql
from tests.support.exercise import exercise
from tests.support.goldens import schema_of
from tests.support.savers import config, put, values_at

HARMLESS = [
    "SELECT 1",
    "CREATE INDEX ON checkpoints (checkpoint_id)",
    "DROP INDEX checkpoints_thread_id_idx",
    "ALTER TABLE checkpoints ADD run_id text",
    "ALTER TABLE checkpoint_writes ADD made timestamptz NOT NULL DEFAULT now()",
    "ALTER TABLE checkpoint_blobs ADD n bigint GENERATED ALWAYS AS IDENTITY",
    "CREATE TABLE checkpoint_runs (run_id text PRIMARY KEY)",
]
BREAKING = {
    "ALTER TABLE checkpoints DROP type": r"checkpoints\.type is gone",
    "ALTER TABLE checkpoint_writes DROP task_path": r"checkpoint_writes\.task_path is gone",
    "ALTER TABLE checkpoint_blobs RENAME blob TO data": r"checkpoint_blobs\.blob is gone",
    "ALTER TABLE checkpoint_blobs RENAME TO checkpoint_values": "table checkpoint_blobs is gone",
    "ALTER TABLE checkpoints ALTER checkpoint TYPE text": r"checkpoints\.checkpoint is now text",
    "ALTER TABLE checkpoints ADD shard int NOT NULL DEFAULT 0; ALTER TABLE checkpoints ALTER shard DROP DEFAULT": (
        r"checkpoints\.shard needs a value"
    ),
    "ALTER TABLE checkpoint_writes DROP CONSTRAINT checkpoint_writes_pkey, "
    "ADD PRIMARY KEY (thread_id, checkpoint_ns, checkpoint_id, task_path, task_id, idx)": "another primary key",
}


@pytest.fixture(params=["official", "ours"])
def migrated(request, postgres_url):
    """`migrated(statement)` gives a database with one thread, after a migration that no release knows."""

    def migrate(statement):
        with (official_saver if request.param == "official" else SQLSaver)(postgres_url) as saver:
            put(saver, {"n": [1]})
        run_sql(postgres_url, f"{statement}; INSERT INTO checkpoint_migrations VALUES ({len(MIGRATIONS)})")
        return postgres_url

    return migrate


def test_the_saver_and_the_command_line_go_on_while_the_known_columns_stand(migrated):
    url = migrated("; ".join(HARMLESS))
    assert "t" in cli.run("threads", url).out
    with PostgresSaver.from_conn_string(url) as saver:
        saver.setup()
        assert values_at(saver) == {"n": [1]}
    for layout in "python", "compact":
        with SQLSaver(url, layout=layout) as saver:
            exercise(saver, url)
    assert cli.run("migrate", url, "--status", "--json").json["current"]
    assert cli.run("verify", url).status == 0
    assert run_sql(url, "SELECT count(*) FROM checkpoint_migrations") == [(len(MIGRATIONS) + 1,)]


@pytest.mark.parametrize(("statement", "reason"), BREAKING.items(), ids=range(len(BREAKING)))
def test_a_change_that_the_statements_cannot_work_with_is_refused(migrated, statement, reason):
    before = schema_of(url := migrated(statement))
    with SQLSaver(url) as saver:
        for call in saver.setup, lambda: put(saver, {"n": 2}), lambda: saver.get_tuple(config()):
            with pytest.raises(SchemaError, match=f"newer.*{reason}.*Upgrade"):
                call()
    for command in "threads", "migrate":
        result = cli.run(command, url)
        assert result.status and "newer" in result.err
    assert schema_of(url) == before
