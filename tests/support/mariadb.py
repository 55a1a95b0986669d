"""A throwaway MariaDB server from the machine's binaries, on a Unix socket."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pymysql


def find_server():
    return shutil.which("mariadbd", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))


@contextmanager
def mariadb_server():
    """Gives the arguments for `pymysql.connect`. Without grant tables, the server needs no installed data."""
    with tempfile.TemporaryDirectory() as folder:
        socket, log = Path(folder) / "socket", Path(folder) / "log"
        options = [
            "--skip-networking",
            "--skip-grant-tables",
            "--innodb-log-file-size=8M",
            "--character-set-server=utf8mb4",
        ]
        options += [
            f"--datadir={folder}",
            f"--socket={socket}",
            f"--log-error={log}",
            *["--user=root"] * (os.geteuid() == 0),
        ]
        with subprocess.Popen([find_server(), "--no-defaults", *options], stderr=subprocess.DEVNULL) as server:
            try:
                arguments, deadline = {"unix_socket": str(socket), "autocommit": True}, time.monotonic() + 60
                while not _answers(arguments):
                    assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.1)
                yield arguments
            finally:
                server.kill()


def _answers(arguments):
    with suppress(pymysql.OperationalError), pymysql.connect(**arguments):
        return True
    return False
