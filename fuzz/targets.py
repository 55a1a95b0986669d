"""What must hold for any bytes: a parser refuses them with an error of ours, or keeps what they mean.

Each target returns whether the input was accepted.
"""

import io
import json
from base64 import b64encode
from contextlib import suppress
from functools import cache

import msgpack

from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError
from langgraph_compat.exchange import files
from langgraph_compat.exchange.archive import export_archive, import_archive
from langgraph_compat.exchange.archive_lines import item_of, line_of, value_json
from langgraph_compat.exchange.archive_reader import ArchiveReader
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.upkeep import threads
from langgraph_compat.wire import codec, jsontext, postgres_form, whole
from langgraph_compat.wire.compact import frames, tree
from langgraph_compat.wire.records import Stored

# An input's first byte chooses among a target's forms.
VALUE_TAGS = ("msgpack", "json")
CHECKPOINT_TAGS = ("msgpack", "json", whole.APART_TAG)


def chosen(options, data):
    return options[(data[0] if data else 0) % len(options)], data[1:]


def value(data):
    stored = Stored(*chosen(VALUE_TAGS, data))
    try:
        codec.check(stored)
    except DamagedDataError:
        return False
    decoded = codec.decode(stored)  # what `verify` passes must be readable
    assert codec.encode(decoded) == stored
    respelled = codec.dump(stored.tag, decoded.value)
    assert codec.dump(stored.tag, codec.load(respelled)) == respelled
    with suppress(DamagedDataError):
        codec.transcript_ref(stored)
    return True


def meaning(checkpoint):
    """Comparable, although NaN differs from itself and each form spells values in its own way."""
    values = {name: repr(codec.load(held)) for name, held in checkpoint.channel_values.items()}
    fields = {name: repr(field) for name, field in checkpoint.fields.items() if name != "channel_values"}
    return fields, values


def whole_checkpoint(data):
    stored = Stored(*chosen(CHECKPOINT_TAGS, data))
    try:
        whole.value_of(stored, "log", None)
        checkpoint = whole.split(stored)
        expected = meaning(checkpoint)
    except DamagedDataError:
        return False
    assert all(type(name) is str for name in (*checkpoint.fields, *checkpoint.channel_values))
    for name, held in checkpoint.channel_values.items():
        assert whole.value_of(stored, name, None) == (held,)
    if stored.tag == "json":
        assert expected[1] == {name: repr(held) for name, held in codec.load(stored).get("channel_values", {}).items()}
    with suppress(CompatError):  # msgpack has no place for some of JSON's integers and strings
        for joined in whole.join(checkpoint), whole.join_apart(checkpoint):
            assert meaning(whole.split(joined)) == expected
    return True


def postgres_checkpoint(data):
    is_stowed, text = chosen((False, True), data)
    stowed = {"v": 4, "compat_stowed_1": b64encode(text).decode()}
    document = json.dumps(stowed) if is_stowed else text.decode(errors="replace")
    try:
        checkpoint = postgres_form.from_rows(document, [("log", Stored("msgpack", b"\x90"))])
        expected = meaning(checkpoint)
    except DamagedDataError:
        return False
    assert all(type(name) is str for name in (*checkpoint.fields, *checkpoint.channel_values))
    if "NaN" not in document and "Infinity" not in document and "inf" not in repr(expected):  # not in JSONB
        with suppress(CompatError):
            document, blobs = postgres_form.to_rows(checkpoint, "id")
            again = postgres_form.from_rows(document, [(blob.channel, blob.value) for blob in blobs])
            assert meaning(again) == expected
    return True


def _read_compact(data):
    head = tree.read_head(data)
    tree.peek(Stored(tree.TAG, data))
    return frames.unframe(head.framed) if isinstance(head, tree.Small) else tree.assemble(head, {}, {})


def _read_bundle(data):
    head, pieces = tree.unbundle(data)
    assert len(tree.assemble(head, pieces, {}).data) == head.size


def compact_read(data):
    read, stored = chosen((frames.unframe, _read_compact, _read_bundle), data)
    try:
        read(stored)
    except DamagedDataError:
        return False
    return True


def _cut_and_assemble(stored, earlier):
    head, leaves, nodes = tree.build(stored, earlier=earlier)
    pieces = nodes | {name: tree.stored_leaf(plain, None) for name, plain in leaves.items()}
    opened = {}
    assert tree.assemble(tree.read_head(tree.write_head(head).data), pieces, opened) == stored
    return head, pieces, opened


def compact_write(data):
    """Any bytes come back exactly, also when cut along an earlier version, and a changed piece is noticed."""
    repeats, item = chosen((0, 3, 20), data)
    listed = msgpack.Packer().pack_array_header
    versions = [listed(count) + item * count for count in (repeats, repeats + 1)] if repeats else [item[:-9], item]
    earlier = {}
    for version in versions:
        head, pieces, earlier = _cut_and_assemble(stored := Stored("msgpack", version or b"\xc0"), earlier)
    if pieces:
        name = sorted(pieces)[len(data) % len(pieces)]
        changed = bytearray(pieces[name])
        changed[len(data) % len(changed)] ^= 1
        with suppress(DamagedDataError):
            assert tree.assemble(head, pieces | {name: bytes(changed)}, earlier) == stored
    return True


@cache
def _database():
    return Store(":memory:")


def _line(item):
    return jsontext.render(line_of(item, lambda _, held: value_json(held)))


def archive(data):
    source = io.BytesIO(data)
    try:
        found = {name: list(items) for name, items in ArchiveReader(source, files.read_lines(source)).threads()}
    except InvalidInputError:
        return False
    for items in found.values():
        for line in map(_line, items):
            assert _line(item_of(json.loads(line))) == line
    try:
        import_archive(_database(), io.BytesIO(data))
    except CompatError:
        return False
    else:
        assert export_archive(_database(), io.BytesIO()).threads == len(found)
    finally:
        for name in found:
            threads.delete_thread(_database(), name)
    return True


TARGETS = {
    target.__name__: target
    for target in (value, whole_checkpoint, postgres_checkpoint, compact_read, compact_write, archive)
}
