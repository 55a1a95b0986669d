"""Archives as they arrive: saved in other ways, cut short or wrong. And output that is whole or absent."""

import codecs
import gzip
import io
import json
import os
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_compat import Limits, SQLSaver, export_archive, import_archive
from langgraph_compat.archive import files
from langgraph_compat.errors import InvalidInputError, RefusedError
from tests.support.archives import GOLDENS, LINE, exported
from tests.support.savers import config, put


@pytest.fixture(scope="module")
def archive():
    """Threads a and b: a header, then twice a checkpoint and a thread_end, then the end."""
    with SQLSaver(":memory:") as saver:
        for name in "ab":
            saver.put_writes(put(saver, {"text": "é 🙂 \u2028 \x85"}, config(name)), [("log", [b"1"])], "task")
        return exported(saver)


@pytest.fixture(scope="module")
def _saver():
    with SQLSaver(":memory:") as saver:
        yield saver


@pytest.fixture
def target(_saver):
    yield _saver
    clear(_saver)


def clear(saver):
    for info in saver.list_threads():
        saver.delete_thread(info.thread_id)


def stored(saver):
    return [info.thread_id for info in saver.list_threads()]


class Trickle(io.BytesIO):
    def read(self, size=-1):
        return super().read(1)


def windows(data, encoding):
    return data.decode().replace("\n", "\r\n").encode(encoding)


SAVED_AS = {
    "BOM": lambda data: codecs.BOM_UTF8 + data,
    "CRLF": lambda data: windows(data, "utf-8"),
    "CR": lambda data: data.replace(b"\n", b"\r"),
    "PowerShell": lambda data: windows(data, "utf-16"),
    "UTF-16 LE without a BOM": lambda data: windows(data, "utf-16-le"),
    "UTF-16 BE without a BOM": lambda data: windows(data, "utf-16-be"),
    "UTF-32": lambda data: windows(data, "utf-32"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b" \n\t\n\n"),
    "no last newline": bytes.rstrip,
    "gzip": gzip.compress,
    "gzip of UTF-16": lambda data: gzip.compress(windows(data, "utf-16")),
    "joined to itself": lambda data: data + codecs.BOM_UTF8 + data,
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_saved_another_way_reads_the_same(archive, target, way):
    import_archive(target, Trickle(SAVED_AS[way](archive)))
    assert exported(target) == archive


def test_on_windows_a_redirect_through_the_console_code_page_changes_nothing(archive, target, monkeypatch, capfdbinary):
    monkeypatch.setattr("langgraph_compat.archive.api._PIPES_RECODE", True)
    import_archive(target, io.BytesIO(archive))
    export_archive(target, "-")
    redirected = capfdbinary.readouterr().out.decode("cp437").encode("utf-16")
    assert import_archive(target, io.BytesIO(redirected)).unchanged == 2


def test_a_file_cut_anywhere_is_noticed_and_leaves_only_whole_threads(archive, target):
    ends = [position + 1 for position, byte in enumerate(archive) if byte == ord("\n")]
    for length in sorted({*range(0, len(archive) - 1, 7), *ends[:-1], *(end - 1 for end in ends[:-1])}):
        with pytest.raises(InvalidInputError, match=r"cut short|nothing in"):
            import_archive(target, io.BytesIO(archive[:length]))
        assert stored(target) == [name for name, end in zip("ab", ends[2::2], strict=True) if length >= end - 1]
    assert import_archive(target, io.BytesIO(archive)).unchanged == 2


def test_cut_gzip_data_is_noticed(archive, target):
    for missing in 1, 100:
        with pytest.raises(InvalidInputError, match="gzip data is cut short"):
            import_archive(target, io.BytesIO(gzip.compress(archive)[:-missing]))


@pytest.mark.parametrize(
    ("order", "problem"),
    [
        ("0235", 'Line 2 .*"lines" says 1 but there are 0'),
        ("011", "Line 3 .*cut short"),
        ("01125", 'Line 4 .*"lines" says 1 but there are 2'),
        ("01345", "Line 3 .*'a' has no \"thread_end\""),
        ("0125", 'Line 4 .*"threads" says 2 but there are 1'),
        ("01012345", "Line 3 .*another archive starts"),
        ("12345", "Line 1 .*not the header"),
        ("0123451", "Line 7 .*not the header"),
    ],
)
def test_lost_and_repeated_lines_are_noticed(archive, target, order, problem):
    lines = archive.splitlines(keepends=True)
    with pytest.raises(InvalidInputError, match=problem):
        import_archive(target, io.BytesIO(b"".join(lines[int(number)] for number in order)))


BYTES = b'{"$bytes":"MQ=="}'


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b'"version":1', b'"version":3', "Line 1 .*version is 3.*Upgrade"),
        (b'"type":"checkpoint"', b'"type":"novel"', "Line 2 .*no line of the type 'novel'"),
        (b'"writes":', b'"write":', 'Line 2 .*"writes" is missing'),
        (b'"index":0', b'"index":true', 'Line 2 .*"index" is not an integer'),
        (b'"index":0', b'"index":4294967296', "Line 2 .*32 bits"),
        (b'"task_id":"task"', b'"task_id":"\\ud800"', "Line 2 .*unpaired surrogate"),
        (b'"metadata":{}', b'"metadata":{"a":' + BYTES + b"}", 'Line 2 .*"metadata" holds more than JSON'),
        (b'"v":4', b'"v":"4"', "Line 2 .*checkpoint's shape"),
        (b'"msgpack","value":[', b'"json","value":[', "Line 2 .*'json' cannot hold"),
        (b'"msgpack","value":[', b'"bytes","value":9999999999,"x":[', "Line 2 .*'bytes' cannot hold"),
        (b'"msgpack","value":[', b'"compact-1","base64":"","x":[', "Line 2 .*needs its database"),
        (BYTES, b'{"$bytes":"M*=="}', "Line 2 .*not valid base64"),
        (BYTES, b'{"$date":"29/02/2024"}', r"Line 2 .*\$date has the wrong content"),
        (b'"version":1', b'"version":"1"', 'Line 1 .*"version" is not an integer'),
        (BYTES, b'{"$ref":"#"}', r"Line 2 .*'\$ref' is not a tag.*\$map"),
        (BYTES, b'{"$int":"99999999999999999999999"}', "Line 2 .*at most 64 bits"),
        (BYTES, b"9" * 5000, "Line 2 .*4,300 digits"),
        (BYTES, b"[" * 310 + b"]" * 310, "Line 2 .*more than 300 levels"),
        (BYTES, b"[" * 10**6, "Line 2 .*more than 300 levels"),
        (b'"b","namespace"', b'"\xe9","namespace"', "Line 4 .*not valid UTF-8"),
    ],
    ids=lambda value: value[:24] if isinstance(value, bytes) else "",
)
def test_a_bad_line_is_named(archive, target, old, new, problem):
    assert old in archive
    with pytest.raises(InvalidInputError, match=problem):
        import_archive(target, io.BytesIO(archive.replace(old, new, 1)))
    assert stored(target) == (["a"] if "Line 4" in problem else [])


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


JUNK = [None, True, -1, 1.5, 2**70, "", "\0", "\ud800", [], [[]], {}, {"$map": [[1, 2]]}, {"$float": "NaN"}, {"a": {}}]


def test_a_wrong_value_anywhere_is_stored_or_refused_by_name(database):
    lines = [line for line in GOLDENS["extras"].read_bytes().splitlines() if b'"bundle"' not in line]
    smallest = {json.loads(line)["type"]: line for line in sorted(lines, key=len, reverse=True)}
    records = [smallest[kind] for kind in ("checkpoint", "writes", "transcript", "transcript_entry")]

    @settings(max_examples=250)
    @given(st.sampled_from([*records, *[records[0]] * 3]), st.sampled_from(JUNK), st.data())
    def check(text, junk, data):
        line = json.loads(text)
        end = {"type": "thread_end", "thread_id": line["thread_id"], "lines": 2}
        beside = json.loads(smallest["transcript"]) | {"thread_id": line["thread_id"], "transcript_id": "beside"}
        container, key = data.draw(st.sampled_from(list(places(line))))
        container[key] = junk
        file = "\n".join(map(json.dumps, [json.loads(lines[0]), beside, line, end, {"type": "end", "threads": 1}]))
        try:
            import_archive(saver, io.BytesIO(file.encode()), replace=True)
        except (InvalidInputError, RefusedError):
            return
        for written in exported(saver, thread_ids=[end["thread_id"]]).splitlines()[1:-2]:
            LINE.validate(json.loads(written))

    with SQLSaver(database) as saver:
        check()


def test_lines_past_the_limit_are_refused_both_ways(archive, target, monkeypatch):
    import_archive(target, io.BytesIO(archive))
    with pytest.raises(InvalidInputError, match=r"Line 2 .*more than 200 characters"):
        import_archive(target, io.BytesIO(archive), limits=Limits(record_size=200))
    monkeypatch.setattr(files, "MAX_LINE", 200)
    with pytest.raises(RefusedError, match="Use `copy`"):
        exported(target)


def test_a_wrong_file_creates_no_database(tmp_path):
    (tmp_path / "text").write_text("hello\n")
    with SQLSaver(tmp_path / "sqlite") as saver:
        saver.setup()
    for name, problem in (
        ("absent", "No such file"),
        ("text", "not an archive"),
        ("sqlite", "a SQLite"),
        ("", "directory"),
    ):
        with pytest.raises(InvalidInputError, match=problem):
            import_archive(tmp_path / "new.db", tmp_path / name)
    assert not (tmp_path / "new.db").exists()


def test_a_failed_export_leaves_the_old_file_and_nothing_else(archive, target, tmp_path):
    import_archive(target, io.BytesIO(archive))
    (path := tmp_path / "out.jsonl.gz").write_bytes(b"old")
    path.chmod(0o600)

    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_archive(target, path, progress=stop)
    assert (os.listdir(tmp_path), path.read_bytes()) == ([path.name], b"old")
    export_archive(target, path)
    assert (gzip.decompress(path.read_bytes()), stat.S_IMODE(path.stat().st_mode)) == (archive, 0o600)


def test_an_export_does_not_overwrite_a_database(sqlite_path):
    import_archive(sqlite_path, GOLDENS["js"])
    with pytest.raises(InvalidInputError, match="is a SQLite database"):
        export_archive(sqlite_path, sqlite_path)
    with pytest.raises(InvalidInputError, match="Could not write"):
        export_archive(sqlite_path, f"{sqlite_path}.absent/out.jsonl")
    assert exported(sqlite_path) == GOLDENS["js"].read_bytes()
