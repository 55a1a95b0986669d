"""Small files that stand for a great deal, in every input format."""

import base64
import gzip
import io
import json
import subprocess
import sys

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_compat import Limits, SQLSaver, import_archive, import_file
from langgraph_compat.archive import limits
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.wire import compact
from langgraph_compat.wire.compact_frames import frame
from langgraph_compat.wire.records import Serialized
from tests.support import ROOT
from tests.support.cli import run
from tests.support.formats import SAMPLES, sample

HEADER = b'{"type":"header","format":"langgraph-compat-archive","version":1}\n'
CAPPED = """
import resource
from langgraph_compat.cli import main
resource.setrlimit(resource.RLIMIT_AS, ({0}, {0}))
main()
"""


def archive(stored):
    """An archive of one checkpoint, around the JSON text of one stored value."""
    return HEADER + (
        b'{"type":"checkpoint","thread_id":"t","namespace":"","checkpoint_id":"c","parent_id":null,"metadata":{},'
        b'"writes":[],"checkpoint":{"v":4,"id":"c","channel_versions":{"x":"1"},"channel_values":{"x":%s}}}\n'
        b'{"type":"thread_end","thread_id":"t","lines":1}\n{"type":"end","threads":1}\n' % stored
    )


def readable(value):
    return archive(b'{"encoding":"msgpack","value":%s}' % value)


def as_base64(encoding, data):
    return archive(json.dumps({"encoding": encoding, "base64": base64.b64encode(data).decode()}).encode())


def ralph(value):
    return json.dumps(sample("ralph")).encode()[:-1] + b',"more":%s}' % value


def lists(count):
    return b"[" + b"[]," * count + b"[]]"


def capped(tmp_path, data, cap=1_500_000_000):
    (path := tmp_path / "small.gz").write_bytes(gzip.compress(data, 1))
    command = [sys.executable, "-c", CAPPED.format(cap), "import", tmp_path / "new.db", path]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("make", "flag"),
    [
        (lambda: readable(lists(20_000_000)), "--max-record-values"),
        (lambda: ralph(lists(10_000_000)), "--max-record-values"),
        (lambda: HEADER + b"\n" * 50_000_000, "--max-blank-lines"),
    ],
    ids=["archive", "ralph", "newlines"],
)
def test_the_defaults_refuse_before_memory_runs_out(tmp_path, make, flag):
    result = capped(tmp_path, make())
    assert (result.returncode, flag in result.stderr, "Traceback" in result.stderr) == (1, True, False), result.stderr


def test_a_large_record_of_text_fits_under_the_cap(tmp_path):
    result = capped(tmp_path, readable(b'"%s"' % (b"[]," * 20_000_000)))
    assert result.returncode == 0, result.stderr


def test_a_smaller_machine_gets_a_message(tmp_path):
    result = capped(tmp_path, readable(lists(1_900_000)), cap=260_000_000)
    assert (result.returncode, "needs more memory" in result.stderr, "Traceback" in result.stderr) == (1, True, False)


@pytest.mark.parametrize(
    ("name", "data", "low"),
    [
        ("record_size", readable(b'"%s"' % (b"x" * 2000)), {"record_size": 2000}),
        ("record_values", readable(lists(100)), {"record_values": 200}),
        ("record_values", as_base64("json", lists(100)), {"record_values": 200}),
        ("record_values", as_base64("msgpack", msgpack.packb([[]] * 300)), {"record_values": 200}),
        (
            "record_values",
            as_base64("msgpack", msgpack.packb(msgpack.ExtType(0, msgpack.packb(["builtins", "set", [0] * 300])))),
            {"record_values": 200},
        ),
        ("blank_lines", readable(b"1") + b" \r\n" * 50, {"blank_lines": 40}),
        ("expansion", gzip.compress(readable(b"1") * 200), {"expansion": 10, "record_size": 1000}),
    ],
    ids=["size", "values", "base64 json", "base64 msgpack", "base64 object", "blank", "expansion"],
)
def test_each_limit_of_an_archive_can_be_set(sqlite_path, name, data, low):
    with pytest.raises(InvalidInputError, match=rf"Line \d+ .*Limits\({name}="):
        import_archive(sqlite_path, io.BytesIO(data), limits=Limits(**low))
    flags = [f"--max-{key.replace('_', '-')}={value}" for key, value in low.items()]
    refused = run("import", sqlite_path, "-", *flags, stdin=data)
    assert refused.status == 1
    assert f"--max-{name.replace('_', '-')}" in refused.err
    assert import_archive(sqlite_path, io.BytesIO(data), limits=Limits(**low | {name: 100_000})).stored


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(("limit", "low"), [("record_size", 120), ("record_values", 5), ("blank_lines", 5)])
def test_each_limit_holds_for_the_whole_of_another_runtimes_file(sqlite_path, name, limit, low):
    data = json.dumps(sample(name), indent=1).encode() + b"\n" * 500
    flag = f"--max-{limit.replace('_', '-')}"
    assert flag in run("import", sqlite_path, "-", "-t", "t", flag, low, stdin=data).err
    with SQLSaver(sqlite_path) as saver:
        with pytest.raises(InvalidInputError, match=f"more than {low} .*{flag}"):
            import_file(saver, io.BytesIO(data), thread_id="t", limits=Limits(**{limit: low}))
        assert saver.list_threads() == []
        assert import_file(saver, io.BytesIO(data), thread_id="t", limits=Limits(**{limit: 9999})).outcome == "written"


def packed_lists(count):
    return msgpack.packb([[]] * count)


def stored(value):
    return {"encoding": value.tag, "base64": base64.b64encode(value.data).decode()}


def shared(*values, pieces=None, fields=None, sealed=None):
    """An archive of version 2 with one checkpoint, which has these values or is the `sealed` one."""
    _, record, _, end = map(json.loads, archive(b"0").splitlines())
    channels = {f"x{number}": value for number, value in enumerate(values)}
    record["checkpoint"] |= {"channel_values": channels, "channel_versions": dict.fromkeys(channels, "1")}
    record["checkpoint"] |= fields or {}
    if sealed:
        del record["checkpoint"]
        record["sealed"] = stored(sealed)
    listed = {piece_id.hex(): base64.b64encode(data).decode() for piece_id, data in (pieces or {}).items()}
    lines = [
        json.loads(HEADER) | {"version": 2},
        {"type": "pieces", "thread_id": "t", "pieces": listed},
        record,
        {"type": "thread_end", "thread_id": "t", "lines": 2},
        end,
    ]
    return "\n".join(map(json.dumps, lines)).encode()


def repeated(leaf, fan, height, tag="bytes", prefix=b"", cipher=None):
    """The head and pieces of a value that has `leaf` `fan ** height` times."""
    pieces = {(top := compact.leaf_id(leaf)): frame(leaf)}
    for _ in range(height):
        children = top * fan
        pieces[top := compact.node_id(children)] = children
    size = len(prefix) + len(leaf) * fan**height
    return compact.Head(tag, size, prefix, height, top, cipher, b"key" if cipher else b""), pieces


def as_pieces(head, pieces):
    return shared(stored(compact.write_head(head)), pieces=pieces)


def as_bundle(head, pieces):
    contents = [compact.write_head(head).data, sorted(map(list, pieces.items()))]
    return shared(stored(Serialized("compact-bundle-2", msgpack.packb(contents))))


def small(tag, data):
    return stored(compact.write_head(compact.Small(tag, frame(data))))


EXT = {"$ext": {"code": 7, "base64": base64.b64encode(packed_lists(3000)).decode()}}
FIELDS = {"v": 4, "id": "c", "channel_versions": {"x": "1"}, "channel_values": None}
HIDDEN = {
    "frames": ("record_size", shared(*[small("bytes", bytes(3000))] * 4)),
    "the size of a bundle": ("record_size", as_bundle(*repeated(bytes(200), 60, 1, cipher="aes"))),
    "values in frames": ("record_values", shared(*[small("msgpack", packed_lists(900))] * 3)),
    "values in JSON frames": ("record_values", shared(*[small("json", lists(450))] * 3)),
    "values in pieces": ("record_values", as_pieces(*repeated(b"\x90" * 300, 10, 1, "msgpack", b"\xdc\x0b\xb8"))),
    "uses of a piece": ("record_values", as_pieces(*repeated(b"x", 15, 3))),
    "uses of an encrypted piece": ("record_values", as_pieces(*repeated(b"x", 15, 3, cipher="aes"))),
    "uses of a bundled piece": ("record_values", as_bundle(*repeated(b"x", 15, 3, cipher="aes"))),
    "an extension": ("record_values", shared({"encoding": "msgpack", "value": EXT})),
    "a container": (
        "record_values",
        shared(sealed=Serialized("compat-apart-1", msgpack.packb([FIELDS, {"x": ["msgpack", packed_lists(3000)]}]))),
    ),
}


@pytest.mark.parametrize("case", HIDDEN)
def test_what_a_line_does_not_show_is_counted(sqlite_path, case):
    name, data = HIDDEN[case]
    with pytest.raises(InvalidInputError, match=f"Line 3 .*{name}"):
        import_archive(sqlite_path, io.BytesIO(data), limits=Limits(record_size=10_000, record_values=2000))
    assert import_archive(sqlite_path, io.BytesIO(data)).written == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (as_base64("compact-bundle-2", packed_lists(3000)), "record_values"),
        (shared(stored(Serialized("compact-2", packed_lists(3000)))), "record_values"),
        (as_base64("compact-bundle-2", msgpack.packb([packed_lists(3000), []])), "record_values"),
        (shared(fields={"more": EXT}), "record_values"),
        (as_bundle(*repeated(b"x", 2, 1)), "not encrypted"),
        (shared(small("compact-bundle-2", b"x")), "holds another"),
    ],
    ids=["bundle", "head", "bundled head", "field", "plain bundle", "nested"],
)
def test_a_value_that_no_export_writes_is_not_unpacked(data, message):
    with pytest.raises(InvalidInputError, match=message):
        import_archive(":memory:", io.BytesIO(data), limits=Limits(record_values=2000))


def test_a_double_spaced_archive_needs_no_allowance(sqlite_path):
    data = readable(b"1").replace(b"\n", b"\n\n") * 5
    assert import_archive(sqlite_path, io.BytesIO(data), limits=Limits(blank_lines=1)).stored == 5


@given(st.lists(st.text('\\",[{a', max_size=9), min_size=2, max_size=9), st.integers(1, 7))
def test_marks_inside_strings_are_not_values_wherever_a_chunk_ends(strings, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "CHUNK", chunk)
        assert not limits.has_more_values(json.dumps(strings), len(strings))
        assert limits.has_more_values(json.dumps(strings), len(strings) - 1)


@pytest.mark.parametrize("wrong", [0, -1, 1.5, "9", True])
def test_a_limit_is_a_positive_integer(wrong):
    with pytest.raises(InvalidInputError, match="`expansion`"):
        Limits(expansion=wrong)
