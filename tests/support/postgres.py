"""Throwaway Postgres servers and databases, for tests and benchmarks."""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg
from psycopg import sql
from sqlalchemy import make_url

START_TIMEOUT_SECONDS = 60
INSTALL_PATTERNS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "Applications/Postgres.app/Contents/Versions/*/bin",
    "Program Files/PostgreSQL/*/bin",
)


def find_binaries():
    """The folder that holds `initdb` and `postgres`, or None. Most systems keep it off the PATH."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    root = Path(Path.cwd().anchor)
    for pattern in INSTALL_PATTERNS:
        for folder in sorted(root.glob(pattern), reverse=True):
            if shutil.which("initdb", path=folder):
                return folder
    return None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def unprivileged_account():
    """`subprocess` arguments that drop root, as which Postgres refuses to run. Empty for other users."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class PostgresDatabases:
    """Makes and drops databases on the server at `url`, whose role must be allowed to."""

    def __init__(self, url):
        self.url = url

    def execute(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement)

    def create_database(self):
        """Create an empty database and return its URL."""
        name = f"compat_{uuid.uuid4().hex[:12]}"
        self.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        return make_url(self.url).set(database=name).render_as_string(hide_password=False)

    def drop_database(self, url):
        name = sql.Identifier(make_url(url).database)
        self.execute(sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(name))

    @contextmanager
    def database(self):
        url = self.create_database()
        try:
            yield url
        finally:
            self.drop_database(url)


class PostgresServer(PostgresDatabases):
    """A private server on loopback, run from this machine's binaries. Use it in a `with` block.

    `settings` are extra `postgresql.conf` values, read at each start. `port`, `data_dir`, `log_path` and
    `url` stay the same across restarts; `process` is the running postmaster.
    """

    def __init__(self, *, fsync=True, settings=None):
        self.binaries = find_binaries()
        if self.binaries is None:
            raise FileNotFoundError("No Postgres server binaries: install Postgres or put initdb on the PATH")
        self.port = free_port()
        super().__init__(f"postgresql://postgres@127.0.0.1:{self.port}/postgres")
        self.settings = {"fsync": "on" if fsync else "off", **(settings or {})}
        self.process = None
        self._account = unprivileged_account()
        self._home = Path(tempfile.mkdtemp(prefix="compat-postgres-"))
        self.data_dir = self._home / "data"
        self.log_path = self._home / "server.log"
        if self._account:
            os.chown(self._home, self._account["user"], self._account["group"])
        atexit.register(self.close)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.close()

    def start(self):
        """Start the server, creating its data directory the first time, and wait until it answers."""
        if not self.data_dir.exists():
            self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in (settings | self.settings).items()]
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [self.binaries / "postgres", "-D", self.data_dir, *options],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._home,
                **self._account,
            )
        self._wait_until_ready()
        return self

    def stop(self, mode="fast"):
        """Stop the server. Mode "immediate" is a crash: the next start recovers from the log."""
        if self.process is not None and self.process.poll() is None:
            if os.name == "posix":
                self.process.send_signal({"fast": signal.SIGINT, "immediate": signal.SIGQUIT}[mode])
            else:
                self._run("pg_ctl", "stop", "-m", mode)
            self.process.wait(START_TIMEOUT_SECONDS)
        self.process = None

    def restart(self, mode="fast"):
        self.stop(mode)
        return self.start()

    def close(self):
        """Stop the server and delete its files."""
        atexit.unregister(self.close)
        self.stop("immediate")
        shutil.rmtree(self._home, ignore_errors=True)

    def _run(self, program, *arguments):
        command = [self.binaries / program, "-D", self.data_dir, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, cwd=self._home, **self._account)
        if result.returncode:
            raise RuntimeError(f"{program} failed:\n{result.stdout}{result.stderr}")

    def _wait_until_ready(self):
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                psycopg.connect(self.url, connect_timeout=5).close()
            except psycopg.OperationalError:
                time.sleep(0.05)
            else:
                return
        raise RuntimeError(f"Postgres did not start:\n{self.log_path.read_text()}")
