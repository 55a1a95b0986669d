"""A throwaway PgBouncer in front of a loopback Postgres."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.postgres import free_port, unprivileged_account
from tests.support.processes import wait_until

# Few server connections, handed out in turn, so that a client's next transaction meets another session.
SETTINGS = """
[databases]
* = host=127.0.0.1 port={server_port} user=postgres

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = {mode}
default_pool_size = 3
server_round_robin = 1
max_client_conn = 300
"""


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def pgbouncer(server_port, mode="transaction"):
    """The port of a PgBouncer that serves every database of the server."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="compat-pgbouncer-") as folder:
        os.chmod(folder, 0o755)
        settings, log_path = Path(folder, "pgbouncer.ini"), Path(folder, "pgbouncer.log")
        settings.write_text(SETTINGS.format(server_port=server_port, port=port, mode=mode))
        settings.chmod(0o644)
        with (
            log_path.open("wb") as log,
            subprocess.Popen([find_pgbouncer(), settings], stderr=log, cwd=folder, **unprivileged_account()) as process,
        ):
            try:
                wait_until(lambda: process.poll() is not None or _accepts(port))
                if process.poll() is not None:
                    raise RuntimeError(f"PgBouncer did not start:\n{log_path.read_text()}")
                yield port
            finally:
                process.kill()
