"""`migrate --distribute`, and the migrations after it."""

import pytest

from fixtures.python.scenarios import thread
from langgraph_compat import SQLSaver
from langgraph_compat.errors import RefusedError, SchemaError
from tests.citus.test_faults import wait_for_writes
from tests.faults.test_restarts import run_through
from tests.runs.desk import Desk, on, say, turn
from tests.runs.test_unchanged import both_are_kept
from tests.support import cli, official_saver, run_sql
from tests.support.exercise import aexercise, exercise
from tests.support.savers import put, values_at
from tests.support.targets import POSTGRES_FORMS, saver_on
from tests.support.workload import (
    ENTRIES_PER_TURN,
    JournalingSaver,
    Plain,
    WithTranscript,
    build,
    stored_length,
    take_turn,
)
from tests.transfer.test_copy_additions import A_NOTE, NOTES, compacted, encrypted, prepare

GROUPS = """
SELECT count(*), count(DISTINCT colocationid) FROM pg_dist_partition JOIN pg_class ON oid = logicalrelid
WHERE partmethod = 'h' AND relnamespace = '{}'::regnamespace"""
LEFT_BEHIND = "SELECT sum(pg_relation_size(logicalrelid)) FROM pg_dist_partition"


@pytest.fixture
def plain(cluster):
    with cluster.database_without_citus() as url:
        yield url


def distribute(url, *options):
    assert cli.run("migrate", url, "--distribute", "--json", *options).json["distributed"]


def test_an_official_database_keeps_its_threads(cluster, plain):
    with official_saver(plain) as official:
        for name in "abcdef":
            take_turn(build(official, Plain), name)
        before = list(official.list(None))
    assert "CREATE EXTENSION citus" in cli.run("migrate", plain, "--distribute").err
    assert cli.run("migrate", plain, "--status", "--json").json["revision"] is None
    cluster.install(plain)
    for _ in range(2):
        distribute(plain)
    assert run_sql(plain, GROUPS.format("public")) == [(8, 1)]
    assert run_sql(plain, LEFT_BEHIND) == [(0,)]
    with SQLSaver(cluster.through(cluster.workers[0], plain)) as saver:
        assert list(saver.list(None)) == before
        assert take_turn(build(saver, Plain), "a") == 2 * ENTRIES_PER_TURN


def test_running_savers_go_on_through_the_change(cluster, plain, journal, tally):
    def change():
        wait_for_writes(journal)
        cluster.install(plain)
        distribute(plain)
        wait_for_writes(journal)

    with JournalingSaver(plain, journal, layout="compact") as saver:
        run_through(change, saver, WithTranscript, tally)


def test_an_idle_saver_notices_the_change_at_its_next_write_or_prune(cluster, plain):
    with SQLSaver(plain) as writer, SQLSaver(plain) as janitor:
        put(writer, {"n": 1})
        janitor.prune(["t"])
        cluster.install(plain)
        distribute(plain)
        put(writer, {"n": 2})
        janitor.prune(["t"])
        assert len(list(writer.list(thread("t")))) == 1 and values_at(writer) == {"n": 2}
        dialects = {saver._compat.db.readiness.last.tables.backend.__name__ for saver in (writer, janitor)}
        assert dialects == {"CitusBackend"}


def test_a_later_migration_distributes_its_tables(database):
    run_sql(database, "DROP TABLE compat_pieces, compat_thread_locks, compat_runs")
    run_sql(database, "UPDATE compat_schema_version SET version_num = '0001'")
    with SQLSaver(database, layout="compact") as saver:
        exercise(saver, database)
    assert run_sql(database, GROUPS.format("public")) == [(8, 1)]
    assert cli.run("migrate", database, "--status").out.endswith(", and distributed.\n")


@pytest.mark.parametrize("how", ["first use", "command", "printed sql"])
def test_runs_take_turns_once_tables_of_revision_0002_are_migrated(database, entrances, how):
    with Desk(database) as desk:
        desk.run(say("first"), on("old"))
    run_sql(database, "DROP TABLE compat_runs")
    run_sql(database, "UPDATE compat_schema_version SET version_num = '0002'")
    if how == "first use":
        with Desk(database) as desk:
            desk.run(say("first"), on("new"))
    elif how == "command":
        assert cli.run("migrate", database).status == 0
    else:
        run_sql(database, cli.run("migrate", database, "--sql").out)
    assert run_sql(database, GROUPS.format("public")) == [(8, 1)]
    with Desk(entrances[1]) as desk:
        both_are_kept(desk)
        assert desk.run(say("a"), on("old"))["log"] == turn("first") + turn("a")


def test_the_printed_sql_distributes_a_tenants_schema(cluster, database):
    schema = "it's"
    run_sql(database, cli.run("migrate", database, "--distribute", "--sql", "--schema", schema).out)
    assert run_sql(database, GROUPS.format("\"it''s\"")) == [(8, 1)]
    with SQLSaver(cluster.through(cluster.workers[0], database), schema=schema) as tenant, SQLSaver(database) as other:
        put(tenant, {"n": 1})
        assert values_at(tenant) == {"n": 1} and other.get_tuple(thread("t")) is None


@pytest.mark.parametrize("order", [("public", "a"), ("a", "public")])
def test_schemas_with_threads_are_distributed_one_by_one(cluster, plain, order):
    """Tenant a's pieces and transcript are in public, as release 0.1.0 left them, and each migration looks there."""
    for schema in order:
        with SQLSaver(plain, layout="compact", schema=schema) as saver:
            take_turn(build(saver, WithTranscript), f"of {schema}")
    extra = ("compat_pieces", "compat_transcripts", "compat_transcript_entries")
    for table in extra:
        run_sql(plain, f"INSERT INTO public.{table} SELECT * FROM a.{table}")
    cluster.install(plain)
    for schema in order:
        distribute(plain, "--schema", schema)
        run_sql(plain, ";".join(f"DELETE FROM a.{table}" for table in extra))
        assert cli.run("migrate", plain, "--schema", "a").status == 0
        for name in order:
            with SQLSaver(plain, schema=name) as saver:
                assert stored_length(build(saver, WithTranscript), f"of {name}") == ENTRIES_PER_TURN


@pytest.mark.parametrize("is_spread", [False, True])
def test_an_applications_rows_that_refer_to_a_thread_keep_it_from_being_rewritten(database, is_spread):
    prepare(database, NOTES.format("CASCADE"))
    if is_spread:
        run_sql(database, "SELECT create_distributed_table('notes', 'thread_id', colocate_with => 'checkpoints')")
    assert compacted(database).replaced == 1
    run_sql(database, A_NOTE)
    with pytest.raises(RefusedError, match="rows of notes refer"):
        encrypted(database)


def test_tables_that_would_not_work_are_refused(cluster, database):
    def refusal(change):
        cli.run("migrate", database, "--schema", "odd")
        run_sql(database, change)
        result = cli.run("migrate", database, "--distribute", "--schema", "odd")
        assert result.status == 1
        assert not cli.run("migrate", database, "--status", "--json", "--schema", "odd").json.get("distributed")
        run_sql(database, "DROP SCHEMA odd CASCADE")
        return " ".join(result.err.split())

    assert "row-level security" in refusal("ALTER TABLE odd.checkpoint_blobs ENABLE ROW LEVEL SECURITY")
    assert "undistribute_table" in refusal("SELECT create_distributed_table('odd.checkpoint_writes', 'task_id')")
    assert "Add thread_id" in refusal("CREATE UNIQUE INDEX ON odd.compat_pieces (piece_id)")
    worker = cluster.through(cluster.workers[0], database)
    with SQLSaver(worker, schema="new") as saver, pytest.raises(SchemaError, match="coordinator"):
        put(saver, {"n": 1})
    assert "coordinator's address" in " ".join(cli.run("migrate", worker, "--index-recent").err.split())


async def test_each_kind_of_connection_works(database):
    for form in POSTGRES_FORMS:
        async with saver_on("postgres", form, database, layout="compact") as saver:
            await aexercise(saver, database)
