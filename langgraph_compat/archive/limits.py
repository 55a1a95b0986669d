"""How much an input file may ask of the machine. A few kilobytes of gzip can stand for gigabytes of objects."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Self

from langgraph_compat.errors import InvalidInputError

CHUNK = 2**20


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

    def refusal_for(self, name: str) -> str:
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
# Another runtime's file has lower limits, since it is held whole and compared with what an export would give.
DOCUMENT = Bounds(record_size=2**26, record_values=1_000_000)


def _count_punctuation(text: str) -> int:
    return text.count(",") + text.count("[") + text.count("{")


def has_more_values(text: str, limit: int) -> bool:
    return len(text) > limit and _count_punctuation(text) > limit and json_values(text, limit) > limit


def json_values(text: str, limit: int) -> int:
    """Count JSON values without parsing, as the commas and opening brackets outside strings, up to `limit`."""
    count, in_string, carried = 0, 0, ""
    for start in range(0, len(text), CHUNK):
        chunk = (carried + text[start : start + CHUNK]).replace("\\\\", "").replace('\\"', "")
        carried = "\\" if chunk.endswith("\\") else ""
        parts = chunk.split('"')
        if (count := count + _count_punctuation("".join(parts[in_string::2]))) > limit:
            break
        in_string ^= (len(parts) - 1) % 2
    return count


@contextmanager
def within_memory(name: str) -> Iterator[None]:
    """Turn a `MemoryError` into a refusal of the file, for a machine with less memory than the limits assume."""
    try:
        yield
    except MemoryError:
        raise InvalidInputError(
            f"A record of {name} needs more memory than this process may use, so its thread was not stored. "
            "Import it with more memory."
        ) from None
