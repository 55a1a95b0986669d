"""A copy decrypts only when asked, and encrypting leaves no earlier value in the file."""

import io
import sqlite3
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.compact.key_rings import with_key
from langgraph_compat import (
    Renames,
    Sessions,
    SQLSaver,
    acopy_threads,
    copy_threads,
    export_archive,
    export_file,
    import_archive,
    import_file,
)
from langgraph_compat.errors import DatabaseError, InvalidInputError, RefusedError
from langgraph_compat.transfer import leftovers
from tests.support import ROOT, official_saver, run_sql
from tests.support.cli import run
from tests.support.goldens import rows_of
from tests.support.savers import config, put, values_at
from tests.support.serializers import PickleSerializer, stored_bytes
from tests.support.targets import SQLITE_FORMS, saver_on

TEXT = {"text": ["swordfish"]}


class Compressing(JsonPlusSerializer):
    def dumps_typed(self, value):
        tag, data = super().dumps_typed(value)
        return f"{tag}+zlib", zlib.compress(data)

    def loads_typed(self, stored):
        return super().loads_typed((stored[0].removesuffix("+zlib"), zlib.decompress(stored[1])))


class OwnCipher:
    """Its tag does not show that it encrypts."""

    def dumps_typed(self, value):
        return "mine", with_key("old").cipher.encrypt(PickleSerializer().dumps_typed(value)[1])[1]

    def loads_typed(self, stored):
        name = with_key("old").cipher.encrypt(b"")[0]
        return PickleSerializer().loads_typed(("mine", with_key("old").cipher.decrypt(name, stored[1])))


class ReadsEncrypted(JsonPlusSerializer):
    def loads_typed(self, stored):
        return with_key("old").loads_typed(stored)


class Wrapper(BaseCheckpointSaver):
    def __init__(self, inner):
        self.inner, self.get_tuple, self.list = inner, inner.get_tuple, inner.list


@pytest.mark.parametrize("serde", [with_key("old"), OwnCipher()], ids=["aes", "own"])
async def test_no_route_decrypts_unasked(database, layout, serde):
    with SQLSaver(database, layout=layout, serde=serde) as source:
        put(source, TEXT)
        rows = rows_of(database)
        for plain in None, JsonPlusSerializer(), PickleSerializer(), Compressing():
            for place in database, ":memory:":
                with SQLSaver(place, serde=plain) as target:
                    for options in {}, {"layout": "js"}, {"renames": Renames(keys={"text": "new"})}, {"dry_run": True}:
                        with pytest.raises(RefusedError, match="decrypt=True"):
                            copy_threads(source, target, replace=True, **options)
                    with pytest.raises(RefusedError, match="decrypt=True"):
                        await acopy_threads(source, target)
        export_archive(source, archive := io.BytesIO())
        assert b"swordfish" not in archive.getvalue()
        with pytest.raises(RefusedError, match="encrypted"):
            export_file(source, io.BytesIO(), thread_id="t", format="rust")
        with SQLSaver(":memory:", serde=with_key("new")) as keyed, pytest.raises(InvalidInputError, match="Give one"):
            copy_threads(source, keyed, decrypt=True)
        assert rows_of(database) == rows
        assert (await acopy_threads(source, database, decrypt=True)).replaced == 1
    with SQLSaver(database) as plain:
        assert values_at(plain) == TEXT


def test_nor_does_another_saver_or_its_wrapper(make_database):
    put(memory := InMemorySaver(serde=with_key("old")), TEXT)
    for source in memory, Wrapper(Wrapper(memory)):
        with SQLSaver(path := make_database("sqlite")) as target:
            with pytest.raises(RefusedError, match="decrypt=True"):
                copy_threads(source, target)
            copy_threads(source, path, decrypt=True)
            assert values_at(target) == TEXT
    with pytest.raises(RefusedError, match="decrypt=True"):
        copy_threads(Wrapper(memory), make_database("sqlite"))
    with SQLSaver(path := make_database("sqlite"), serde=with_key("new")) as target:
        copy_threads(Wrapper(memory), target)
        assert (values_at(target), b"swordfish" in stored_bytes(path)) == (TEXT, False)


def test_nor_does_a_target_that_reads_the_cipher_and_writes_none(database):
    with SQLSaver(database, serde=with_key("old")) as source:
        put(source, TEXT)
        export_archive(source, archive := io.BytesIO())
    with SQLSaver(":memory:", serde=ReadsEncrypted()) as target:
        with pytest.raises(RefusedError, match="decrypt=True"):
            copy_threads(database, target)
        with pytest.raises(RefusedError, match="decrypt=True"):
            import_archive(target, io.BytesIO(archive.getvalue()))
        assert import_archive(target, io.BytesIO(archive.getvalue()), decrypt=True).written == 1
        assert values_at(target) == TEXT


def on_disk(path):
    """Read by another process, which leaves this one's locks alone."""
    program = (
        "import glob, sys\nfor name in glob.glob(sys.argv[1] + '*'): sys.stdout.buffer.write(open(name, 'rb').read())"
    )
    return subprocess.check_output([sys.executable, "-c", program, path])


def fill(saver):
    for n in range(6):
        put(saver, {"text": [f"swordfish {n}"]}, config(f"t{n}"))
    saver.delete_thread("t0")


@pytest.mark.parametrize("form", SQLITE_FORMS)
async def test_encrypting_in_place_leaves_no_plaintext(sqlite_path, form):
    with official_saver(sqlite_path) as official:
        fill(official)
        assert b"swordfish" in on_disk(sqlite_path)
        async with saver_on("sqlite", form, sqlite_path, serde=with_key("new")) as target:
            assert (await acopy_threads(sqlite_path, target)).notes == []
            assert b"swordfish" not in on_disk(sqlite_path)
            assert (await target.aget_tuple(config("t1"))).checkpoint["channel_values"] == {"text": ["swordfish 1"]}


def test_a_rerun_clears_what_an_interrupted_change_of_key_left(sqlite_path, layout, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    with (
        SQLSaver(sqlite_path, layout=layout, serde=with_key("old")) as source,
        SQLSaver(sqlite_path, serde=with_key("new")) as target,
    ):
        fill(source)
        saved = source.get_tuple(config("t1")).config
        source.put_writes(saved, [("text", "swordfish")], "task")
        [(earlier,)] = run_sql(sqlite_path, "SELECT value FROM writes")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(leftovers, "remove", stop)
            copy_threads(source, target)
        assert earlier in on_disk(sqlite_path)
        assert copy_threads(source, target).unchanged == 5
        assert earlier not in on_disk(sqlite_path)


def test_the_command_and_an_import_clear_the_file_too(make_database, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_COMPAT_NEW_AES_KEY", "a" * 16)
    with SQLSaver(path := make_database("sqlite")) as plain:
        fill(plain)
        assert run("copy", path, path, "--rekey").status == 0
        assert b"swordfish" not in on_disk(path)
    with SQLSaver(path := make_database("sqlite")) as plain, SQLSaver(path, serde=with_key("new")) as target:
        fill(plain)
        export_archive(plain, archive := io.BytesIO())
        import_archive(target, io.BytesIO(archive.getvalue()), replace=True)
        assert b"swordfish" not in on_disk(path)
        monkeypatch.setattr(leftovers, "remove", lambda _: pytest.fail("nothing that was replaced was exposed"))
        assert import_archive(target, io.BytesIO(archive.getvalue()), replace=True).replaced == 5


def test_a_reader_that_keeps_the_plaintext_is_named(sqlite_path):
    with SQLSaver(sqlite_path) as plain, SQLSaver(sqlite_path, serde=with_key("new"), busy_timeout=0.1) as target:
        fill(plain)
        with closing(sqlite3.connect(sqlite_path)) as reader:
            reader.execute("BEGIN").execute("SELECT count(*) FROM checkpoints").fetchall()
            with pytest.raises(DatabaseError, match="still hold their earlier values"):
                copy_threads(plain, target)
        copy_threads(plain, target)
        assert b"swordfish" not in on_disk(sqlite_path)


def test_postgres_forgets_its_samples_and_the_report_says_what_remains(postgres_url):
    def samples():
        return str(run_sql(postgres_url, "SELECT histogram_bounds::text FROM pg_stats WHERE schemaname = 'public'"))

    with SQLSaver(postgres_url) as plain, SQLSaver(postgres_url, serde=with_key("new")) as target:
        fill(plain)
        run_sql(postgres_url, "ANALYZE checkpoint_blobs")
        assert b"swordfish".hex() in samples()
        [note] = copy_threads(plain, target).notes
        assert "reclaim" in note
        assert b"swordfish".hex() not in samples()


def test_an_official_savers_second_answer_during_a_rewrite_is_kept(postgres_url):
    waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    with official_saver(postgres_url) as official, ThreadPoolExecutor(1) as pool:
        saved, answers = put(official, TEXT), []
        official.put_writes(saved, [("__resume__", ["first"])], "task")

        def answer(_):
            answers.append(pool.submit(official.put_writes, saved, [("__resume__", ["first", "second"])], "task"))
            while not (answers[0].done() or run_sql(postgres_url, waiting)):
                time.sleep(0.01)

        copy_threads(postgres_url, postgres_url, replace=True, progress=answer)
        answers[0].result()
        assert official.get_tuple(saved).pending_writes == [("task", "__resume__", ["first", "second"])]


def test_a_saver_without_the_key_adds_no_session_or_file_to_encrypted_threads(database):
    with SQLSaver(database, serde=with_key("old")) as keyed, SQLSaver(database) as keyless:
        put(keyed, TEXT)
        for store in (
            lambda: Sessions(keyless).save("s", TEXT),
            lambda: Sessions(keyless).save_pending("s", [TEXT]),
            lambda: import_file(keyless, ROOT / "fixtures" / "described" / "ralph.json"),
        ):
            with pytest.raises(RefusedError, match="in the clear"):
                store()
