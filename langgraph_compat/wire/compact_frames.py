"""A frame of the compact format: one byte that names a compression, and the data."""

from functools import cache
from importlib.resources import files

import zstandard

from langgraph_compat.errors import DamagedDataError

PLAIN, _ZSTD, _ZSTD_WITH_DICTIONARY = b"\x00", b"\x01", b"\x02"
# Above any piece that we cut. It bounds what a damaged frame can make a reader allocate.
MAX_PIECE = 2**20
_SMALLEST_COMPRESSED = 48
_LEVEL = 1


@cache
def dictionary() -> bytes:
    """Part of format 2, so it never changes: what messages and checkpoints have in common."""
    return files(__package__).joinpath("compact-2.dict").read_bytes()


@cache
def _prepared_dictionary() -> zstandard.ZstdCompressionDict:
    prepared = zstandard.ZstdCompressionDict(dictionary(), zstandard.DICT_TYPE_RAWCONTENT)
    prepared.precompute_compress(level=_LEVEL)
    zstandard.ZstdDecompressor(prepared)  # fills the dictionary's own table, before threads can race to
    return prepared


# zstandard's contexts are costly to make, and serve one thread at a time. They are lent, not kept by thread,
# since LangGraph starts new threads for each run.
_compressors: list[zstandard.ZstdCompressor] = []
_decompressors: dict[bytes, list[zstandard.ZstdDecompressor]] = {_ZSTD: [], _ZSTD_WITH_DICTIONARY: []}


def frame(data: bytes, compress: bool = True) -> bytes:
    if not (compress and _SMALLEST_COMPRESSED <= len(data) <= MAX_PIECE):
        return PLAIN + data
    try:
        context = _compressors.pop()
    except IndexError:
        context = zstandard.ZstdCompressor(_LEVEL, _prepared_dictionary())
    smaller = context.compress(data)
    _compressors.append(context)
    return _ZSTD_WITH_DICTIONARY + smaller if len(smaller) < len(data) else PLAIN + data


def unframe(framed: bytes) -> bytes:
    method, data = framed[:1], framed[1:]
    if method == PLAIN:
        return data
    if (idle := _decompressors.get(method)) is not None:
        try:
            context = idle.pop()
        except IndexError:
            context = zstandard.ZstdDecompressor(None if method == _ZSTD else _prepared_dictionary())
        try:
            if 0 < zstandard.frame_content_size(data) <= MAX_PIECE:
                plain = context.decompress(data, allow_extra_data=False)
                idle.append(context)
                return plain
        except zstandard.ZstdError:
            pass
    raise DamagedDataError("A compact piece does not decompress. Restore the thread from a backup.")
