"""Old builds of SQLite from conda-forge, loaded in place of the system's library."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from langgraph_compat.backends.sqlite.admin import OLDEST_SQLITE
from tests.support import ROOT, every_feature, official_saver
from tests.support.savers import put, values_at

# Python's module names functions that an old library lacks, so it is bound lazily. These builds allow more variables
# in a statement than SQLite's default of the time, so that is set again.
LOADING = """
import os, runpy, sys
flags = sys.getdlopenflags()
sys.setdlopenflags(os.RTLD_LAZY)
import sqlite3
sys.setdlopenflags(flags)

def connect(*arguments, connect=sqlite3.connect, **options):
    connection = connect(*arguments, **options)
    connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
    return connection

sqlite3.connect = sqlite3.dbapi2.connect = connect
print(sqlite3.sqlite_version)
"""


def run_on(version, folder, code, *arguments):
    if not shutil.which("micromamba"):
        pytest.skip("no old SQLite: install micromamba")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.xfail("these builds of SQLite are for Linux on x86-64")
    create = ["micromamba", "create", "--yes", "--no-deps", "--prefix", folder / "sqlite", "--channel", "conda-forge"]
    installed = subprocess.run([*create, f"sqlite={version}"], capture_output=True, text=True)
    assert installed.returncode == 0, installed.stderr
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder / "sqlite" / "lib")}
    command = [sys.executable, "-c", LOADING + code, *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if not result.stdout.startswith(version):
        pytest.skip("no old SQLite: this Python cannot load another build of it")
    return result


@pytest.mark.parametrize("version", ["{}.{}.0".format(*OLDEST_SQLITE), "3.34.0"])
def test_every_feature_works_on_a_file_of_the_official_saver(version, tmp_path, sqlite_path):
    with official_saver(sqlite_path) as official:
        put(official, {"n": [1]})
    result = run_on(version, tmp_path, f"runpy.run_path({every_feature.__file__!r}, run_name='__main__')", sqlite_path)
    assert result.stdout.splitlines() == [version, every_feature.LEFT.replace("twin", "t, twin")], result.stderr
    with official_saver(sqlite_path) as official:
        assert values_at(official) == {"n": [1]}


def test_an_older_one_is_refused_by_name(tmp_path, sqlite_path):
    code = "import langgraph_compat; langgraph_compat.SQLSaver(sys.argv[1]).list_threads()"
    error = run_on("3.25.3", tmp_path, code, sqlite_path).stderr.splitlines()[-1]
    assert "RefusedError: This Python uses SQLite 3.25.3, and the saver needs 3.26 or later" in error
