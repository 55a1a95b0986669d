"""A streaming standby of a throwaway Postgres server."""

from tests.support.official import run_sql
from tests.support.postgres import PostgresServer
from tests.support.processes import wait_until


class Standby(PostgresServer):
    """Synchronous, so that it holds every commit that its primary acknowledged."""

    def __init__(self, primary):
        super().__init__(fsync=False)
        self._primary = primary

    def __enter__(self):
        primary = self._primary
        self._run("pg_basebackup", "-d", primary.url, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
        self.start()
        primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.execute("SELECT pg_reload_conf()")
        wait_until(lambda: run_sql(primary.url, "SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        return self

    def promote(self):
        assert run_sql(self.url, "SELECT pg_promote()") == [(True,)]
