"""prune, delete, stats and verify at the command line."""

import json
import uuid

import pytest
from sqlalchemy import make_url

from langgraph_compat import SQLSaver
from langgraph_compat.cli import main
from langgraph_compat.errors import RefusedError
from tests.support import goldens, run_sql
from tests.support.graphs import log_graph, talk
from tests.support.savers import config, put


@pytest.fixture
def run(capsys, database):
    def run(command, *arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([command, database, *arguments])
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


def counts(saver):
    return {info.thread_id: info.checkpoints for info in saver.list_threads()}


def test_prune_by_count_metadata_and_idleness(saver, run, database):
    talk(log_graph(saver), 2, "chat")
    put(saver, {"n": [1]}, config("trial"), {"plan": "free", "seats": 1})
    before = goldens.rows_of(database)
    planned = run("prune", "--keep-last", "2", "--dry-run", "--json")
    assert (planned["checkpoints"], planned["bytes"] > 0, goldens.rows_of(database)) == (4, True, before)
    assert run("prune", "--keep-last", "2", "--json") == planned | {"dry_run": False}
    said = run("prune", "--idle-for", "0s", "--metadata", "plan=free", "--metadata", "seats=1", "--reclaim")
    assert "including 1 whole thread" in said and "back to the disk" in said
    assert counts(saver) == {"chat": 2}


@pytest.mark.parametrize("layout", ["python"])
def test_unclear_requests_delete_nothing(saver, run):
    put(saver, {"n": [1]})
    assert "--keep-last" in run("prune", status=2)
    assert "such as 30d" in run("prune", "--idle-for", "30", status=2)
    assert "KEY=VALUE" in run("prune", "--idle-for", "0s", "--metadata", "plan", status=2)
    assert "--thread" in run("delete", status=2)
    assert "no thread 'typo'" in run("delete", "-t", "t", "-t", "typo", status=1)
    assert counts(saver) == {"t": 1}


def test_delete_and_stats(saver, run):
    talk(log_graph(saver), 3, "large\x1b[2J")
    put(saver, {"n": [1]}, config("small"))
    assert [size["thread_id"] for size in run("stats", "--json")["largest_threads"]] == ["large\x1b[2J", "small"]
    assert "large\\x1b[2J  log" in run("stats")
    assert "Would delete 1 checkpoint" in run("delete", "-t", "small", "--dry-run")
    assert run("delete", "-t", "large\x1b[2J", "--json")["checkpoints"] == 9
    assert counts(saver) == {"small": 1}


def test_verify_fails_only_on_damage(saver, run, database):
    talk(log_graph(saver), 1)
    saver.put_writes(config(checkpoint_id="early"), [("log", [1])], "task")
    assert "note orphan" in run("verify") and "no damage" in run("verify")
    run_sql(database, "UPDATE checkpoints SET parent_checkpoint_id = '0' WHERE parent_checkpoint_id IS NOT NULL")
    assert "damage lineage: thread 't', checkpoint" in run("verify", status=1)
    assert run("verify", "--json", status=1)["damaged_threads"] == 1


@pytest.mark.parametrize(("kind", "layout"), [("postgres", "python")])
def test_reclaiming_needs_a_role_that_may_vacuum(saver, database, capsys):
    talk(log_graph(saver), 2, "chat")
    before, role = counts(saver), f"role_{uuid.uuid4().hex[:12]}"
    run_sql(database, f"CREATE ROLE {role} LOGIN PASSWORD 'test'; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
    if int(run_sql(database, "SHOW server_version_num")[0][0]) >= 170000:
        run_sql(database, f"REVOKE MAINTAIN ON checkpoints FROM {role}")
    url = make_url(database).set(username=role, password="test")
    try:
        with pytest.raises(SystemExit, match="1"):
            main(["prune", url.render_as_string(hide_password=False), "--keep-last", "1", "--reclaim"])
        assert "does not own" in capsys.readouterr().err and counts(saver) == before
        with SQLSaver(url) as other:
            with pytest.raises(RefusedError, match="does not own"):
                other.reclaim_space()
            run_sql(database, f"ALTER DATABASE {url.database} OWNER TO {role}")
            stored_in = run_sql(database, "SELECT pg_relation_filenode('checkpoints')")
            other.reclaim_space()
            assert run_sql(database, "SELECT pg_relation_filenode('checkpoints')") != stored_in
    finally:
        run_sql(database, f"REASSIGN OWNED BY {role} TO CURRENT_USER; DROP OWNED BY {role}; DROP ROLE {role}")
