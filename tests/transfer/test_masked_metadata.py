"""Secrets that are already in metadata leave a database masked, by every route."""

import io
import json

import pytest

from fixtures.compact.key_rings import with_key
from langgraph_compat import Sessions, SQLSaver, copy_threads, export_archive, export_file, import_archive, import_file
from langgraph_compat.errors import RefusedError
from tests.support import ROOT, official_saver
from tests.support.cli import run
from tests.support.savers import config, put
from tests.support.serializers import stored_bytes
from tests.support.viewer import client_for, crawl

SECRET = "swordfish-swordfish-1234"
METADATA = {"api_key": SECRET, "user_id": "42"}


@pytest.fixture
def source(database):
    with official_saver(database) as official:
        for name in "tu":
            put(official, {"n": [1]}, config(name), METADATA)
    return database


def exported(export, database, **options):
    report = export(database, file := io.BytesIO(), **options)
    return file.getvalue(), " ".join(report.notes)


def has_secret(database):
    return SECRET.encode() in stored_bytes(database)


def test_exports_and_the_viewer(source):
    rust = {"thread_id": "t", "format": "rust"}
    for export, options in (export_archive, {}), (export_archive, {"shared": True}), (export_file, rust):
        data, notes = exported(export, source, **options)
        assert (SECRET.encode() in data, b'"42"' in data, "'api_key'" in notes) == (False, True, True)
        assert SECRET.encode() in exported(export, source, keep_metadata=["api_key"], **options)[0]
        with SQLSaver(source, keep_metadata=["api_key"]) as keeping:
            assert SECRET.encode() in exported(export, keeping, **options)[0]
    masked = run("export", source)
    assert (SECRET in masked.out + masked.err, "'api_key'" in masked.err) == (False, True)
    assert SECRET in run("export", source, "--keep-metadata", "api_key").out
    client = client_for(source)
    assert not any(SECRET in client.get(url).text for url in crawl(client))
    assert "redacted:" in client.get("/thread/state?id=t").text


@pytest.mark.parametrize("layout", [None, "compact", "js"])
def test_copies_and_imports(source, make_database, layout):
    archive = run("export", source, "--keep-metadata", "api_key").out.replace("compat_kept_1", "other").encode()
    with official_saver(source) as official:
        for store in (
            lambda target: copy_threads(source, target, layout=layout),
            lambda target: copy_threads(official, target, layout=layout),
            lambda target: import_archive(target, io.BytesIO(archive), layout=layout),
        ):
            target = make_database("sqlite")
            assert "'api_key'" in store(target).notes[-1]
            assert (store(target).unchanged, has_secret(target)) == (2, False)
            with SQLSaver(target) as saver:
                assert len(saver.list_threads(metadata=METADATA)) == 2
    assert run("copy", source, kept := make_database("sqlite"), "--keep-metadata", "api_key").status == 0
    assert has_secret(kept)


def test_a_thread_that_differs_only_by_its_secret_is_no_conflict(source):
    assert (copy_threads(source, source).replaced, has_secret(source)) == (2, False)


def test_a_rust_files_metadata(sqlite_path):
    document = json.loads((ROOT / "fixtures" / "described" / "rust-tuples.json").read_text())
    document[0]["metadata"]["extra"] = document[0]["config"]["metadata"] = METADATA
    for outcome in "written", "unchanged":
        assert import_file(sqlite_path, io.BytesIO(json.dumps(document).encode())).outcome == outcome
    assert not has_secret(sqlite_path)


def test_sessions(database):
    with SQLSaver(database) as saver, SQLSaver(database, keep_metadata=["api_key"]) as keeping:
        Sessions(saver).save("s", {}, METADATA | {"tags": [tag := f"token={SECRET}"]})
        [listed] = Sessions(saver).list(tags=[tag])
        assert (listed["user_id"], listed["api_key"][:9], has_secret(database)) == ("42", "redacted:", False)
        Sessions(keeping).save("s", {}, METADATA)
        Sessions(saver).save("s", {})
        assert Sessions(saver).get_metadata("s")["api_key"] == SECRET


@pytest.mark.parametrize("value", ["half \ud83d", 2**70])
def test_a_file_whose_originals_would_be_lost_is_refused(sqlite_path, value):
    document = json.loads((ROOT / "fixtures" / "described" / "ralph.json").read_text()) | {"note": value}
    with SQLSaver(sqlite_path, serde=with_key("new")) as saver:
        with pytest.raises(RefusedError, match="--accept-loss"):
            import_file(saver, io.BytesIO(json.dumps(document).encode()), thread_id="t")
        report = import_file(saver, io.BytesIO(json.dumps(document).encode()), thread_id="t", accept_loss=True)
    assert report.outcome == "written"
