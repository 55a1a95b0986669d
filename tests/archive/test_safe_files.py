"""What an export or an import does to the files that it is given."""

import io
import os
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from langgraph_compat import SQLSaver, copy_threads, export_archive, export_file, import_archive, import_file
from langgraph_compat.errors import CompatError, InvalidInputError, RefusedError
from tests.support.cli import run
from tests.support.savers import config, put, values_at

pytestmark = pytest.mark.skipif(os.name != "posix", reason="locks and modes are POSIX's")

# SQLite's shared lock on the database, and the byte of its WAL index that each user holds.
HOLDS_LOCKS = """
import fcntl, sys
for suffix, start, length in ("", 0x40000002, 510), ("-shm", 128, 1):
    with open(sys.argv[1] + suffix, "r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
        except OSError:
            print("held")
"""
COUNT = (
    "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute('SELECT count(*) FROM checkpoints').fetchone())"
)


def elsewhere(program, path):
    return subprocess.check_output([sys.executable, "-c", program, path], text=True).split()


@pytest.mark.parametrize("is_own", [True, False])
def test_sqlites_files_are_refused_and_its_locks_stay(sqlite_path, tmp_path, is_own):
    with SQLSaver(sqlite_path) as live, SQLSaver(":memory:") as other:
        put(live, {"n": 1})
        put(other, {"n": 1})
        saver, paths = live if is_own else other, [sqlite_path + "-journal"]
        for suffix in "", "-wal", "-shm":
            paths.append(sqlite_path + suffix)
            for link in os.symlink, os.link:
                paths.append(str(tmp_path / f"{link.__name__}{suffix}.json"))
                link(sqlite_path + suffix, paths[-1])
        descriptors = []
        for _ in range(2):
            for path in paths:
                for call in (
                    lambda path: export_archive(saver, path),
                    lambda path: export_file(saver, path, thread_id="t", format="rust"),
                    lambda path: import_archive(saver, path),
                    lambda path: import_file(saver, path),
                ):
                    with pytest.raises(InvalidInputError, match="is a SQLite database"):
                        call(path)
            descriptors.append(len(os.listdir("/dev/fd")))
        assert descriptors[1] <= descriptors[0]
        assert run("import", tmp_path / "new.db", sqlite_path).status == 1
        assert run("export", sqlite_path, "-o", sqlite_path).status == 1
        copy_threads(sqlite_path, tmp_path / "copy.db")
        assert elsewhere(HOLDS_LOCKS, sqlite_path) == ["held", "held"]
        assert elsewhere(COUNT, sqlite_path) == ["1"]
        put(live, {"n": 2}, config("later"))
        assert elsewhere(COUNT, sqlite_path) == ["2"]


@pytest.mark.parametrize("name", ["backup.jsonl", "backup.jsonl.gz"])
def test_an_empty_export_replaces_no_backup(database, make_database, tmp_path, name):
    (folder := tmp_path / "backups").mkdir()
    with SQLSaver(make_database("sqlite")) as full, SQLSaver(database) as empty:
        put(full, {"n": 1})
        backup = folder / name
        for _ in range(2):
            assert export_archive(empty, backup).threads == 0
        export_archive(full, backup)
        for content in backup.read_bytes(), b"not an archive":
            backup.write_bytes(content)
            for source, options in (empty, {}), (database, {"shared": True}), (full, {"thread_ids": []}):
                with pytest.raises(RefusedError, match=r"no checkpoint to export.*left as it is"):
                    export_archive(source, backup, **options)
            assert run("export", database, "-o", backup).status == 1
            for source in empty, tmp_path / "absent.db":
                with pytest.raises(CompatError):
                    export_file(source, backup, thread_id="t", format="rust")
            with pytest.raises(InvalidInputError, match="does not exist"):
                export_archive(tmp_path / "absent.db", backup)
            assert (os.listdir(folder), backup.read_bytes()) == ([name], content)


def test_stray_writes_replace_no_thread(database, tmp_path):
    with SQLSaver(":memory:") as stray, SQLSaver(database) as good:
        put(good, {"n": 1})
        export_archive(good, backup := tmp_path / "backup.jsonl")
        stray.put_writes(config(checkpoint_id="deleted"), [("n", 2)], "task")
        with pytest.raises(RefusedError, match="no checkpoint to export"):
            export_archive(stray, backup)
        with pytest.raises(RefusedError, match="no checkpoint in the source"):
            copy_threads(stray, good, replace=True)
        export_archive(stray, archive := io.BytesIO())
        with pytest.raises(RefusedError, match="no checkpoint in the source"):
            import_archive(good, io.BytesIO(archive.getvalue()), replace=True)
        assert values_at(good) == {"n": 1}


@pytest.mark.parametrize("umask", [0, 0o077])
def test_a_new_file_is_private_and_an_old_one_keeps_its_mode(tmp_path, request, umask):
    request.addfinalizer(lambda before=os.umask(umask): os.umask(before))  # noqa: B008

    def modes():
        return [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()]

    with closing(sqlite3.connect(":memory:")) as connection, SQLSaver(connection) as saver:
        put(saver, {"n": 1})
        meanwhile = []
        export_archive(saver, tmp_path / "a.jsonl", progress=lambda _: meanwhile.extend(modes()))
        export_file(saver, tmp_path / "b.json", thread_id="t", format="rust")
        assert meanwhile + modes() == [0o600] * 3
        for path in tmp_path.iterdir():
            path.chmod(0o664)
        export_archive(saver, tmp_path / "a.jsonl")
        export_file(saver, tmp_path / "b.json", thread_id="t", format="rust")
        assert modes() == [0o664] * 2


@pytest.mark.parametrize("function", [import_archive, export_archive])
def test_a_url_in_place_of_the_file_is_named_without_its_password(sqlite_path, function):
    with pytest.raises(InvalidInputError, match=r"app:\*\*\*@db") as raised:
        function(sqlite_path, "postgresql://app:hunter2@db/agents")
    assert "hunter2" not in str(raised.value)
