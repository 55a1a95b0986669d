"""How much an input file may ask of the machine. A few kilobytes of gzip can stand for gigabytes of objects."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.wire import codec, msgpack_codec, sqlite_document
from langgraph_compat.wire.tagged_json import bytes_of
from langgraph_compat.wire.values import MAX_DEPTH, Code

CHUNK = 2**20
_ARRAYS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_CODES = frozenset(map(int, Code))


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What an import accepts. A record is a line of an archive, or the whole of another runtime's file.

    Args:
        record_size: Characters in a record. By default, 2**28 in an archive and 2**26 in another file.
        record_values: JSON values in a record. By default, 4,000,000 in an archive and 1,000,000 in another file.
        blank_lines: How many more blank lines than others a file may have. By default, 100,000.
        expansion: How many times its own size a file may unpack to, beyond one record. By default, 500.
    """

    record_size: int | None = None
    record_values: int | None = None
    blank_lines: int | None = None
    expansion: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if (given := getattr(self, field.name)) is not None and (type(given) is not int or given < 1):
                raise InvalidInputError(f"The limit `{field.name}` is {given!r}. Give a whole number above 0.")


@dataclass(frozen=True)
class Bounds:
    """`Limits` with a format's defaults filled in."""

    record_size: int
    record_values: int
    blank_lines: int = 100_000
    expansion: int = 500

    def but(self, limits: Limits | None) -> Self:
        if limits is None:
            return self
        if not isinstance(limits, Limits):
            raise InvalidInputError(f"`limits` is a {type(limits).__name__}. Pass `Limits(record_size=...)`.")
        return replace(self, **{name: given for name, given in vars(limits).items() if given is not None})

    def passed(self, name: str) -> str:
        """The phrase that refuses a file for this limit."""
        limit = f"{getattr(self, name):,}"
        problem = {
            "record_size": f"it has more than {limit} characters",
            "record_values": f"it has more than {limit} values",
            "blank_lines": f"the file has more than {limit} blank lines",
            "expansion": f"the file unpacks to more than {limit} times its size",
        }[name]
        flag = f"--max-{name.replace('_', '-')}"
        return f"{problem}. If the file is right, raise the limit with {flag} (limits=Limits({name}=...))"


ARCHIVE = Bounds(record_size=2**28, record_values=4_000_000)
# Another runtime's file is held whole, and compared with what an export would give.
DOCUMENT = Bounds(record_size=2**26, record_values=1_000_000)


def _marks(text: str) -> int:
    return text.count(",") + text.count("[") + text.count("{")


def has_more_values(text: str, limit: int) -> bool:
    """Counted before parsing, as the commas and opening brackets outside strings."""
    if len(text) <= limit or _marks(text) <= limit:
        return False
    count, in_string, carried = 0, 0, ""
    for start in range(0, len(text), CHUNK):
        chunk = (carried + text[start : start + CHUNK]).replace("\\\\", "").replace('\\"', "")
        carried = "\\" if chunk.endswith("\\") else ""
        parts = chunk.split('"')
        if (count := count + _marks("".join(parts[in_string::2]))) > limit:
            return True
        in_string ^= (len(parts) - 1) % 2
    return False


def _packed_values(data: bytes, limit: int, depth: int = 0) -> int:
    """The values in msgpack, without building them. It stops counting once past `limit`."""
    reader, count, unread = msgpack_codec.cursor(data), 0, 1
    with suppress(*msgpack_codec.PARSE_ERRORS, IndexError):  # a user's serializer may put anything under this tag
        while unread and count <= limit:
            first, unread = data[start := reader.tell()], unread - 1
            if first in _ARRAYS or first in _MAPS:
                size = reader.read_array_header() if first in _ARRAYS else reader.read_map_header()
                count, unread = count + size, unread + size * (1 if first in _ARRAYS else 2)
                continue
            reader.skip()
            if (offset := codec.EXT_CODE_OFFSET.get(first)) and data[start + offset] in _CODES and depth < MAX_DEPTH:
                count += _packed_values(data[start + offset + 1 : reader.tell()], limit - count, depth + 1)
    return count


def hides_more_values(line: dict[str, Any], limit: int) -> bool:
    """Whether the values that an archive's line gives as base64 pass the limit, which the text does not show."""
    checkpoint, writes = line.get("checkpoint"), line.get("writes")
    channels = checkpoint.get("channel_values") if type(checkpoint) is dict else None
    stored = [line, line.get("sealed"), *(writes if type(writes) is list else ())]
    for value in [*stored, *(channels.values() if type(channels) is dict else ())]:
        if type(value) is not dict or type(text := value.get("base64")) is not str:
            continue
        with suppress(InvalidInputError):  # the line's reader names bad base64
            if value.get("encoding") in ("msgpack", sqlite_document.CONTAINER_TAG):
                limit -= _packed_values(bytes_of(text), limit)
            elif value.get("encoding") == "json" and has_more_values(bytes_of(text).decode("latin-1"), limit):
                return True
        if limit < 0:
            return True
    return False


@contextmanager
def within_memory(name: str) -> Iterator[None]:
    """For a machine with less memory than the limits allow for."""
    try:
        yield
    except MemoryError:
        raise InvalidInputError(
            f"A record of {name} needs more memory than this process may use, so its thread was not stored. "
            "Import it with more memory."
        ) from None
