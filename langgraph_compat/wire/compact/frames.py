"""Compression of one piece: a byte that names the method, then the data."""

import threading

import zstandard

from langgraph_compat.errors import DamagedDataError

_PLAIN, _ZSTD = b"\x00", b"\x01"
# Above any piece that we cut. It bounds what a damaged frame can make a reader allocate.
MAX_PIECE = 2**20


class _Contexts(threading.local):
    """zstandard's contexts are costly to make and cannot be shared between threads."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_contexts = _Contexts()


def frame(data: bytes, compress: bool = True) -> bytes:
    if compress and 128 < len(data) <= MAX_PIECE and len(smaller := _contexts.compress(data)) < len(data):
        return _ZSTD + smaller
    return _PLAIN + data


def unframe(framed: bytes) -> bytes:
    method, data = framed[:1], framed[1:]
    if method == _PLAIN:
        return data
    try:
        if method == _ZSTD and 0 < zstandard.frame_content_size(data) <= MAX_PIECE:
            return _contexts.decompress(data)
    except zstandard.ZstdError:
        pass
    raise DamagedDataError("A compact piece does not decompress. Restore the thread from a backup.")
