"""A reader written from docs/compact-layout.md, with none of this library's code, reads the goldens of format 2."""

import hashlib
import hmac
import json

import msgpack
import zstandard
from Crypto.Cipher import AES
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.compact.generate import CHAT, FOLDER, THREADS
from fixtures.python.scenarios import encrypting
from fixtures.python.tables import load_cell
from tests.support import ROOT

DICTIONARY = (ROOT / "langgraph_compat" / "wire" / "compact-2.dict").read_bytes()


def content(frame):
    if frame[0] == 0:
        return frame[1:]
    dictionary = {1: None, 2: zstandard.ZstdCompressionDict(DICTIONARY)}[frame[0]]
    return zstandard.ZstdDecompressor(dictionary).decompress(frame[1:])


def expand(ids, pieces, decrypt, digest):
    for piece_id in (ids[at : at + 17] for at in range(0, len(ids), 17)):
        data = pieces[piece_id]
        if piece_id[0]:
            assert hashlib.sha256(data).digest()[:16] == piece_id[1:]
            yield from expand(data, pieces, decrypt, digest)
        else:
            leaf = content(decrypt(data))
            assert digest(leaf)[:16] == piece_id[1:]
            yield leaf


def read(tag, data, pieces):
    if tag != "compact-2":
        return JsonPlusSerializer().loads_typed((tag, data))
    match msgpack.unpackb(data):
        case [tag, frame]:
            return encrypting().loads_typed((tag, content(frame)))
        case [tag, size, prefix, ids]:
            leaves = expand(ids, pieces, bytes, lambda leaf: hashlib.sha256(leaf).digest())
        case [tag, size, prefix, ids, cipher, sealed]:
            key = encrypting().cipher.decrypt(cipher, sealed)
            siv_key = hashlib.shake_256(b"compat data key 1" + key).digest(64)

            def decrypt(data):
                return AES.new(siv_key, AES.MODE_SIV).decrypt_and_verify(data[16:], data[:16])

            prefix = content(decrypt(prefix))
            leaves = expand(ids, pieces, decrypt, lambda leaf: hmac.digest(key, leaf, "sha256"))
    whole = prefix + b"".join(leaves)
    assert len(whole) == size
    return JsonPlusSerializer().loads_typed((tag, whole))


def test_the_sqlite_golden_reads_by_the_specification():
    golden = json.loads((FOLDER / "format-2-sqlite.json").read_text())
    for name, versions in THREADS[2].items():
        checkpoints, writes, stored = (
            [{key: load_cell(cell) for key, cell in row.items()} for row in golden[table] if row["thread_id"] == name]
            for table in ("checkpoints", "writes", "compat_pieces")
        )
        pieces = {row["piece_id"]: row["data"] for row in stored}
        assert any(piece_id[0] for piece_id in pieces)
        assert {row["type"] for row in checkpoints} == {"compact-checkpoint-2"}
        containers = [msgpack.unpackb(content(row["checkpoint"]))[1] for row in checkpoints]
        assert [{channel: read(*held, pieces) for channel, held in values.items()} for values in containers] == versions
        expected = [CHAT[-1:], None] if "chat" in name else []
        assert [read(row["type"], row["value"], pieces) for row in writes] == expected
