"""An application's own Alembic migrations, run as its `alembic` command, beside the saver's tables."""

import json
import os
import re
import subprocess
import sys

import pytest

from fixtures.released.threads import FOLDER
from langgraph_compat import SQLSaver
from langgraph_compat.errors import DamagedDataError, SchemaError
from tests.support import ROOT, cli, is_postgres, run_sql
from tests.support.goldens import load, rows_of, schema_of
from tests.support.graphs import log_graph, talk, transcript_graph
from tests.support.savers import config, put, values_at
from tests.support.venvs import uv

ENV = """
import os, sqlalchemy as sa
from alembic import context

OFFICIAL = {{"checkpoints", "checkpoint_blobs", "checkpoint_writes", "checkpoint_migrations"}}
metadata = sa.MetaData()
sa.Table("users", metadata, sa.Column("id", sa.Integer, primary_key=True))
with sa.create_engine(os.environ["APP_DATABASE"]).begin() as connection:
    context.configure(connection, target_metadata=metadata, {options})
    context.run_migrations()
"""
NAMES_OFFICIAL = "include_object=lambda item, name, type_, *_: not (type_ == 'table' and name in OFFICIAL)"
WITHOUT_PLUGIN = 'autogenerate_plugins=["alembic.autogenerate.*", "~alembic.autogenerate.langgraph_compat"]'
OWN_TABLES = "compat_pieces", "compat_transcripts", "compat_transcript_entries", "compat_thread_locks"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Alembic finds the plugin through an installed distribution's entry point."""
    uv(
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--target",
        to := tmp_path_factory.mktemp("lib"),
        ROOT,
    )
    return to


@pytest.fixture
def app(installed, tmp_path, database):
    """`app(options)` generates a revision and runs it. It returns the tables that it drops, and the outcome."""
    url = re.sub(r"^\w+", "postgresql+psycopg", database) if is_postgres(database) else f"sqlite:///{database}"
    environment = os.environ | {"APP_DATABASE": url, "PYTHONPATH": str(installed)}

    def alembic(*arguments):
        command = [sys.executable, "-m", "alembic", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    def migrate(options):
        assert alembic("init", "app").returncode == 0
        (tmp_path / "app" / "env.py").write_text(ENV.format(options=options))
        generated = alembic("revision", "--autogenerate")
        assert generated.returncode == 0, generated.stderr
        [revision] = (tmp_path / "app" / "versions").glob("*.py")
        upgrade = revision.read_text().partition("def downgrade")[0]
        assert "create_table('users'" in upgrade
        return set(re.findall(r"op\.drop_\w+\((?:op\.f\()?'(\w+)'", upgrade)), alembic("upgrade", "head")

    return migrate


@pytest.fixture
def released(database, kind):
    """The database of a release, which no later code has opened."""
    return load(database, json.loads((FOLDER / f"{kind}.json").read_text(encoding="utf-8")))


def documented_filter():
    return re.search(r"^ *(include_object=.*?),?$", (ROOT / "docs" / "switching.md").read_text(encoding="utf-8"), re.M)[
        1
    ]


@pytest.mark.parametrize(
    "options", [NAMES_OFFICIAL, "", f"{documented_filter()}, {WITHOUT_PLUGIN}"], ids=["official", "none", "documented"]
)
def test_autogenerate_drops_only_the_applications_tables(app, released, options):
    before, shape = rows_of(released), schema_of(released)
    run_sql(released, "CREATE TABLE compat_reports (id integer)" if not options else "CREATE TABLE old (id integer)")
    dropped, upgraded = app(options)
    assert upgraded.returncode == 0, upgraded.stderr
    assert dropped == {"old" if options else "compat_reports"}
    assert rows_of(released, before) == before
    assert shape.items() <= schema_of(released).items()


def test_a_revision_that_was_generated_without_the_plugin_is_stopped(app, released):
    before = rows_of(released, OWN_TABLES[:3])
    dropped, upgraded = app(f"{NAMES_OFFICIAL}, {WITHOUT_PLUGIN}")
    assert dropped >= set(OWN_TABLES)
    assert upgraded.returncode and "where langgraph-compat keeps the text" in upgraded.stdout + upgraded.stderr
    assert rows_of(released, before) == before


def test_such_a_revision_may_drop_empty_tables_which_come_back(app, database):
    with SQLSaver(database) as saver:
        put(saver, {"n": [1]})
    dropped, upgraded = app(f"{NAMES_OFFICIAL}, {WITHOUT_PLUGIN}")
    assert dropped >= set(OWN_TABLES) and upgraded.returncode == 0
    with SQLSaver(database, layout="compact") as saver:
        assert values_at(saver) == {"n": [1]}
        talk(log_graph(saver), 1, "new")


def drop_own_tables(database):
    for table in (*OWN_TABLES, "compat_schema_version"):
        run_sql(database, f"DROP TABLE {table}")


def test_dropped_tables_are_not_made_again_under_compact_threads(database):
    with SQLSaver(database, layout="compact") as saver:
        talk(log_graph(saver), 6)
    drop_own_tables(database)
    before = schema_of(database)
    with SQLSaver(database) as saver:
        for call in saver.setup, lambda: saver.get_tuple(config()), lambda: put(saver, {"n": 1}, config("new")):
            with pytest.raises(SchemaError, match=r"compat_pieces is gone.*'t'.*backup.*migrate"):
                call()
        assert schema_of(database) == before
        assert cli.run("migrate", database).status == 0
        put(saver, {"n": 1}, config("new"))
        with pytest.raises(DamagedDataError):
            saver.get_tuple(config())
    assert cli.run("verify", database).status == 1


def test_a_thread_whose_transcript_was_dropped_does_not_go_on_without_it(database):
    with SQLSaver(database) as saver:
        talk(transcript_graph(saver), 2)
    drop_own_tables(database)
    with SQLSaver(database) as saver, pytest.raises(DamagedDataError, match="backup"):
        talk(transcript_graph(saver), 1)
