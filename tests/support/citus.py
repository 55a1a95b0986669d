"""Throwaway databases on a Citus cluster that is already running, for tests and benchmarks."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from sqlalchemy import make_url

from tests.support import PostgresDatabases, cli, connect, run_sql

CITUS_VARIABLE = "LANGGRAPH_COMPAT_TEST_CITUS"
RESTART_VARIABLE = "LANGGRAPH_COMPAT_TEST_CITUS_RESTART"
_NODES = "SELECT nodename, nodeport FROM pg_dist_node WHERE noderole = 'primary' AND groupid {} 0 ORDER BY nodeid"


def _with(url, **parts):
    return make_url(url).set(**parts).render_as_string(hide_password=False)


class Cluster(PostgresDatabases):
    """`url` is a superuser's, on the coordinator, in a database that knows the coordinator and the workers.

    A database exists on one node only, so each is made on all of them. `database` gives distributed tables.
    """

    def __init__(self, url, shards=4):
        super().__init__(url)
        self.shards = shards
        [self.coordinator] = run_sql(url, _NODES.format("="))
        self.workers = run_sql(url, _NODES.format("<>"))
        self._template = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._template:
            self.drop_database(self._template)

    def through(self, node, url):
        return _with(url, host=node[0], port=node[1])

    def _on_each_node(self, url, statement):
        urls = [url, *(self.through(worker, url) for worker in self.workers)]
        with ThreadPoolExecutor(len(urls)) as pool:
            list(pool.map(lambda node_url: run_sql(node_url, statement), urls))

    def _create(self, options=""):
        name = f"compat_{uuid.uuid4().hex[:12]}"
        self._on_each_node(self.url, f"CREATE DATABASE {name} {options}")
        return _with(self.url, database=name)

    def install(self, url):
        """Make a database that has no extension yet part of the cluster."""
        self._on_each_node(url, "CREATE EXTENSION citus")
        with connect(url) as connection:
            connection.execute(f"ALTER DATABASE {make_url(url).database} SET citus.shard_count = {self.shards}")
            connection.execute("SELECT citus_set_coordinator_host(%s, %s)", self.coordinator)
            for worker in self.workers:
                connection.execute("SELECT citus_add_node(%s, %s)", worker)

    def create_database(self):
        if self._template is None:
            self._template = self._create()
            self.install(self._template)
            assert cli.run("migrate", self._template, "--distribute", "--json").json["distributed"]
        # Citus keeps a background session in each database, and a template may have none.
        template = make_url(self._template).database
        self._on_each_node(self.url, f"ALTER DATABASE {template} ALLOW_CONNECTIONS false")
        sessions = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{template}'"
        self._on_each_node(self.url, sessions)
        return self._create(f"TEMPLATE {template}")

    def drop_database(self, url):
        self._on_each_node(self.url, f"DROP DATABASE IF EXISTS {make_url(url).database} WITH (FORCE)")

    @contextmanager
    def database_without_citus(self):
        url = self._create()
        try:
            yield url
        finally:
            self.drop_database(url)

    def node_of(self, url, thread_id):
        """The thread's shard, and the worker that has it."""
        with connect(url) as connection:
            shard, *node = connection.execute(
                "SELECT shardid, nodename, nodeport FROM pg_dist_shard_placement "
                "WHERE shardid = get_shard_id_for_distribution_column('checkpoints', %s::text)",
                [thread_id],
            ).fetchone()
        return shard, tuple(node)

    def move(self, url, thread_id, mode="force_logical"):
        """Move the thread's shard of every table to another worker."""
        shard, source = self.node_of(url, thread_id)
        target = next(worker for worker in self.workers if worker != source)
        with connect(url) as connection:
            connection.execute(
                "SELECT citus_move_shard_placement(%s::bigint, %s, %s, %s, %s, %s::citus.shard_transfer_mode)",
                (shard, *source, *target, mode),
            )
            assert self.node_of(url, thread_id)[1] == target
            connection.execute("CALL citus_cleanup_orphaned_resources()")
