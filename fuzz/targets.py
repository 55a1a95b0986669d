"""What must hold for any bytes: a parser refuses them with an error of ours, or keeps what they mean.

Each target returns whether the input was accepted.
"""

import io
import json
from base64 import b64encode
from contextlib import suppress
from functools import cache

import msgpack

from langgraph_compat.archive import files
from langgraph_compat.archive.api import export_archive, import_archive
from langgraph_compat.archive.lines import ArchiveReader, item_of, line_of
from langgraph_compat.db.database import Database
from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError
from langgraph_compat.layouts.compact import compactor
from langgraph_compat.maintenance import retention
from langgraph_compat.wire import codec, compact, json_codec, postgres_document, sqlite_document
from langgraph_compat.wire.records import Serialized
from langgraph_compat.wire.tagged_json import value_json

# An input's first byte chooses among a target's forms.
VALUE_TAGS = ("msgpack", "json")
CHECKPOINT_TAGS = ("msgpack", "json", *sqlite_document.CONTAINER_TAGS)


def chosen(options, data):
    return options[(data[0] if data else 0) % len(options)], data[1:]


def value(data):
    stored = Serialized(*chosen(VALUE_TAGS, data))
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
    stored = Serialized(*chosen(CHECKPOINT_TAGS, data))
    try:
        sqlite_document.value_of(stored, "log", sqlite_document.split)
        checkpoint = sqlite_document.split(stored)
        expected = meaning(checkpoint)
    except DamagedDataError:
        return False
    assert all(type(name) is str for name in (*checkpoint.fields, *checkpoint.channel_values))
    for name, held in checkpoint.channel_values.items():
        assert sqlite_document.value_of(stored, name, None) == (held,)
    if stored.tag == "json":
        assert expected[1] == {name: repr(held) for name, held in codec.load(stored).get("channel_values", {}).items()}
    with suppress(CompatError):  # msgpack has no place for some of JSON's integers and strings
        for joined in sqlite_document.join(checkpoint), sqlite_document.join_container(checkpoint):
            assert meaning(sqlite_document.split(joined)) == expected
    return True


def postgres_checkpoint(data):
    is_stowed, text = chosen((False, True), data)
    stowed = {"v": 4, "compat_stowed_1": b64encode(text).decode()}
    document = json.dumps(stowed) if is_stowed else text.decode(errors="replace")
    try:
        checkpoint = postgres_document.from_rows(document, [("log", Serialized("msgpack", b"\x90"))])
        expected = meaning(checkpoint)
    except DamagedDataError:
        return False
    assert all(type(name) is str for name in (*checkpoint.fields, *checkpoint.channel_values))
    if "NaN" not in document and "Infinity" not in document and "inf" not in repr(expected):  # not in JSONB
        with suppress(CompatError):
            document, blobs = postgres_document.to_rows(checkpoint, "id")
            again = postgres_document.from_rows(document, [(blob.channel, blob.value) for blob in blobs])
            assert meaning(again) == expected
    return True


def _read_compact(data):
    head = compact.read_head(data)
    compact.peek(Serialized(compact.TAG, data))
    return compact.unframe(head.framed) if isinstance(head, compact.Small) else compact.assemble(head, {}, {})


def _read_bundle(data):
    head, pieces = compact.unbundle(data)
    assert len(compact.assemble(head, pieces, {}).data) == head.size


def compact_read(data):
    read, stored = chosen((compact.unframe, _read_compact, _read_bundle), data)
    try:
        read(stored)
    except DamagedDataError:
        return False
    return True


def _cut_and_assemble(stored, earlier):
    tree = compactor.build(stored, earlier=earlier)
    pieces = compactor.stored_pieces(tree, tree.ids)
    assert compact.assemble(compact.read_head(compact.write_head(tree.head).data), pieces, {}) == stored
    return tree, pieces


def compact_write(data):
    """Any bytes come back exactly, also when cut along an earlier version, and a changed piece is noticed."""
    repeats, item = chosen((0, 3, 20), data)
    listed = msgpack.Packer().pack_array_header
    versions = [listed(count) + item * count for count in (repeats, repeats + 1)] if repeats else [item[:-9], item]
    tree = None
    for version in versions:
        tree, pieces = _cut_and_assemble(stored := Serialized("msgpack", version or b"\xc0"), tree)
    if pieces:
        name = sorted(pieces)[len(data) % len(pieces)]
        changed = bytearray(pieces[name])
        changed[len(data) % len(changed)] ^= 1
        with suppress(DamagedDataError):
            assert compact.assemble(tree.head, pieces | {name: bytes(changed)}, {}) == stored
    return True


@cache
def _database():
    return Database(":memory:")


def _line(item):
    return json_codec.render(line_of(item, lambda _, held: value_json(held)))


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
            retention.delete_counting(_database(), name)
    return True


TARGETS = {
    target.__name__: target
    for target in (value, whole_checkpoint, postgres_checkpoint, compact_read, compact_write, archive)
}
