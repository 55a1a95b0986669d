"""Version 2 of the archive, which keeps compact pieces shared."""

import gzip
import io
import json

import jsonschema
import pytest
from referencing import Registry, Resource

from fixtures.python.scenarios import encrypting, thread
from langgraph_compat import Limits, SQLSaver, import_archive
from langgraph_compat.errors import DamagedDataError, InvalidInputError
from tests.support import ROOT, run_sql
from tests.support.archives import FOLDER, SCHEMA, exported
from tests.support.graphs import chat_graph, log_graph, prose, states, talk, transcript_graph
from tests.support.savers import put

GOLDEN = (FOLDER / "version-2" / "shared.jsonl").read_bytes()
LINE = jsonschema.Draft202012Validator(
    json.loads((ROOT / "docs" / "archive-2.schema.json").read_text()),
    registry=Registry().with_resource("archive-1.schema.json", Resource.from_contents(SCHEMA)),
)


def test_the_golden_fits_the_schema_and_its_threads_continue(database):
    for line in GOLDEN.splitlines():
        LINE.validate(json.loads(line))
    assert not LINE.is_valid({"type": "pieces", "thread_id": "t", "pieces": {"no hex": ""}})
    assert not LINE.is_valid({"type": "checkpoint"})
    assert import_archive(database, io.BytesIO(GOLDEN)).written == 3
    for name, serde in ("compact", None), ("encrypted", encrypting()):
        with SQLSaver(database, layout="compact", serde=serde) as saver:
            log = log_graph(saver).invoke({"log": ["more"]}, thread(name))["log"]
            assert log == [prose(f"{name} 0", 400), prose(1), prose(f"{name} 1", 400), prose(3), "more", prose(5)]
    assert run_sql(database, "SELECT DISTINCT thread_id FROM compat_pieces ORDER BY 1") == [
        ("compact",),
        ("encrypted",),
    ]


@pytest.mark.parametrize("serde", [None, encrypting])
def test_it_holds_what_version_1_does_and_is_as_small_as_the_database(database, make_database, serde):
    with SQLSaver(database, layout="compact", serde=serde and serde()) as saver:
        before = states(chat_graph(saver), talk(chat_graph(saver), 15))
        talk(transcript_graph(saver), 1, "transcript")
        size = saver.stats().bytes
    shared, target = exported(database, shared=True), make_database("sqlite")
    assert len(gzip.compress(shared)) < 1.3 * size
    assert len(shared) < len(exported(database)) / 2
    assert import_archive(target, io.BytesIO(shared)).written == 2
    assert import_archive(target, io.BytesIO(exported(database))).unchanged == 2
    with SQLSaver(target, serde=serde and serde()) as restored:
        assert states(chat_graph(restored), thread("t")) == before
        assert restored.verify() == []
        assert restored.stats().bytes < 1.5 * size


def test_a_piece_that_nothing_uses_is_left_out_and_a_damaged_one_is_refused(sqlite_path):
    with SQLSaver(sqlite_path, layout="compact") as saver:
        put(saver, {"log": [prose(n) for n in range(9)]})
    whole = exported(sqlite_path, shared=True)
    run_sql(sqlite_path, "INSERT INTO compat_pieces VALUES ('t', zeroblob(17), x'00')")
    assert exported(sqlite_path, shared=True) == whole
    run_sql(sqlite_path, "UPDATE compat_pieces SET data = x'0001'")
    with pytest.raises(DamagedDataError, match="In thread 't'"):
        exported(sqlite_path, shared=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pieces: {}, "is missing|is damaged"),
        (lambda pieces: dict.fromkeys(pieces, "AAE="), "is damaged"),
        (lambda pieces: {"no hex": "AAE="}, "not an id in hex"),
        (lambda pieces: dict.fromkeys(pieces, 1), "base64"),
        (lambda pieces: [], '"pieces" is not an object'),
    ],
)
def test_bad_pieces_store_nothing(sqlite_path, change, message):
    lines = [json.loads(line) for line in GOLDEN.splitlines()]
    bad = [line | {"pieces": change(line["pieces"])} if line.get("pieces") else line for line in lines]
    with pytest.raises(InvalidInputError, match=rf"Line \d+ .*({message})"):
        import_archive(sqlite_path, io.BytesIO("\n".join(map(json.dumps, bad)).encode()))
    with SQLSaver(sqlite_path) as saver:
        assert saver.list_threads() == []


def test_version_1_has_no_pieces_and_the_limit_counts_a_value_at_its_full_size(sqlite_path):
    with pytest.raises(InvalidInputError, match="no line of the type 'pieces'"):
        import_archive(":memory:", io.BytesIO(GOLDEN.replace(b'"version":2', b'"version":1', 1)))
    with SQLSaver(sqlite_path, layout="compact") as saver:
        put(saver, {"log": ["same " * 500] * 400})
    with pytest.raises(InvalidInputError, match="record_size"):
        import_archive(":memory:", io.BytesIO(exported(sqlite_path, shared=True)), limits=Limits(record_size=100_000))
