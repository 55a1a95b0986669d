"""Many threads, quickly: a chat that the official saver wrote, cloned in SQL behind our back."""

from langgraph_compat import SQLSaver
from langgraph_compat.backends.postgres.backend import PostgresBackend
from langgraph_compat.backends.sqlite.backend import SqliteBackend
from langgraph_compat.db.tables import tables_for
from tests.support import is_postgres, official_saver, run_sql
from tests.support.graphs import chat_graph, talk

INDEX_FLAGS = ["--index-recent", "--index-status"]
INDEX_FLAGS += [flag for key in ("user_id", "team", "region") for flag in ("--index-metadata", key)]


def add_crowd(target, threads, marked=False):
    """Thread n is the nth oldest. Each `user_id` has 50 threads, each `team` 1% of all, and each `region` half.

    With `marked`, every 17th thread then gets a title, and a seventh each of those is pinned or archived.
    """
    with official_saver(target) as official:
        talk(chat_graph(official), 1, "template")
    postgres = is_postgres(target)
    shares = {"user_id": max(threads // 50, 1), "team": 100, "region": 2}
    owners = ", ".join(f"'{key}', CAST(n % {count} AS TEXT)" for key, count in shares.items())
    owners += f", 'archived', {'false' if postgres else 'json(' + repr('false') + ')'}" if marked else ""
    # The first 8 digits of an id count the time, in steps of about 27 s.
    start = "to_hex(x'1e000000'::int + n)" if postgres else "printf('%08x', 0x1e000000 + n)"
    changed = {
        "thread_id": "CAST(n AS TEXT)",
        "checkpoint_id": f"{start} || substr(checkpoint_id, 9)",
        "parent_checkpoint_id": f"{start} || substr(parent_checkpoint_id, 9)",
        "metadata": f"metadata || jsonb_build_object({owners})"
        if postgres
        else f"CAST(json_patch(CAST(metadata AS TEXT), json_object({owners})) AS BLOB)",
    }
    numbers = f"WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {threads})"
    for table in tables_for(PostgresBackend if postgres else SqliteBackend, None).official:
        names = table.c.keys()
        run_sql(
            target,
            f"{numbers} INSERT INTO {table.name} ({', '.join(names)}) "
            f"SELECT {', '.join(changed.get(name, name) for name in names)} "
            f"FROM numbers CROSS JOIN (SELECT * FROM {table.name} WHERE thread_id = 'template') AS template",
        )
        run_sql(target, f"DELETE FROM {table.name} WHERE thread_id = 'template'")
    if marked:
        with SQLSaver(target) as saver:
            for turn, n in enumerate(range(0, threads, 17)):
                saver.update_thread(n, title=f"Chat {n}", pinned=turn % 7 == 0, metadata={"archived": turn % 7 == 1})
    if postgres:
        run_sql(target, "VACUUM ANALYZE")
