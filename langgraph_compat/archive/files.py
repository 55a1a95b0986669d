"""Reading text files however they were saved, and writing files that appear whole or not at all."""

import codecs
import gzip
import io
import json
import os
import re
import secrets
import shutil
import sys
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

from langgraph_compat._util import without_passwords
from langgraph_compat.archive.limits import ARCHIVE, CHUNK, DOCUMENT, Bounds, Limits, has_more_values
from langgraph_compat.archive.sqlite_files import is_sqlite_file
from langgraph_compat.errors import InvalidInputError

# A path, "-" for the standard stream, or an open binary file, which stays open.
File: TypeAlias = str | os.PathLike[str] | IO[bytes]

MAX_LINE = ARCHIVE.record_size
_PIPE = "-"
_NOT_TEXT = {b"SQLi": "a SQLite database", b"PK\x03\x04": "a zip file", b"\x28\xb5\x2f\xfd": "compressed with zstd"}
_CONTROLS = re.compile("[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNDECODABLE = "\udc00\0\udc00"
codecs.register_error("langgraph-compat-mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))


def name_of(file: File) -> str:
    """The file as a message names it. A database's URL may have been given in its place."""
    if isinstance(file, str | os.PathLike):
        return "standard input" if file == _PIPE else repr(without_passwords(os.fsdecode(file)))
    return "the file"


class _Rewound(io.RawIOBase):
    """A stream that shows its first four bytes and still gives them to its reader, since a pipe cannot seek."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.start = stream, b""
        while len(self.start) < 4 and (more := stream.read(4 - len(self.start))):
            self.start += more
        self._unread = self.start
        # Bytes given out so far.
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._stream.read(len(buffer))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


def _binary(file: File, stack: ExitStack, mode: str) -> IO[bytes]:
    if file == _PIPE:
        return (sys.stdin if mode == "rb" else sys.stdout).buffer
    if isinstance(file, str | os.PathLike):
        if is_sqlite_file(path := Path(file).expanduser()):
            raise InvalidInputError(
                f"{name_of(file)} is a SQLite database or a part of one, and was left as it is. Choose another file. "
                "Between two databases, use `copy`."
            )
        if mode == "wb" and (path.is_file() or not path.exists()):  # a device or a named pipe is written in place
            return stack.enter_context(_replacing(path.resolve()))
        return stack.enter_context(path.open(mode))
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read" if mode == "rb" else "write"):
        raise InvalidInputError(f"A {type(file).__name__} is not a binary file. Pass a path, or open it as {mode!r}.")
    return file


def read_lines(
    file: File, limits: Limits | None = None, defaults: Bounds = ARCHIVE
) -> Generator[tuple[int, str], None, None]:
    """Each line that is not blank, with its number. Gzip, UTF-16, a BOM and CRLF make no difference."""
    name, number, bounds = name_of(file), 0, defaults.but(limits)
    try:
        with ExitStack() as stack:
            stream = stored = _Rewound(_binary(file, stack, "rb"))
            if stream.start.startswith(b"\x1f\x8b"):
                stream = _Rewound(cast(IO[bytes], gzip.GzipFile(fileobj=io.BufferedReader(stream))))
            if kind := _NOT_TEXT.get(stream.start):
                raise InvalidInputError(f"Could not read {name}: it is {kind}. Give a JSON file, plain or gzipped.")
            encoding = json.detect_encoding(stream.start)
            # Bad bytes are marked instead of raised, since the decoder runs ahead of the line that has them.
            text = io.TextIOWrapper(io.BufferedReader(stream, 2**16), encoding, "langgraph-compat-mark")
            size = blank = 0
            while line := text.readline(CHUNK):
                number += 1
                if len(line) == CHUNK and line[-1] != "\n":
                    line = _long_line(line, text, bounds.record_size + 1)
                size += len(line)
                if len(line) - line.endswith("\n") > bounds.record_size:
                    raise at_line(file, number, bounds.refusal_for("record_size"))
                if size > bounds.record_size + bounds.expansion * stored.count:
                    raise at_line(file, number, bounds.refusal_for("expansion"))
                if _UNDECODABLE in line:
                    problem = f"it is not valid {encoding.removesuffix('-sig').upper()}"
                    raise at_line(
                        file, number, f"{problem}. Save the file as UTF-8, or copy it again if it is cut short"
                    )
                # Joining files leaves a BOM in the middle, and DOS tools end one with Ctrl-Z.
                if line := line.strip(" \t\n\ufeff\x1a"):
                    yield number, line
                elif 2 * (blank := blank + 1) - number > bounds.blank_lines:
                    raise at_line(file, number, bounds.refusal_for("blank_lines"))
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise at_line(file, number + 1, "the gzip data is cut short or damaged. Copy the file again") from None
    except OSError as error:
        raise InvalidInputError(f"Could not read {name}: {error.strerror or error}. Check the path.") from None


def _long_line(start: str, text: IO[str], most: int) -> str:
    """The rest of a line. Of one with more than `most` characters, only that many blanks are given back."""
    chunks, size = [start], len(start)
    while size <= most and chunks[-1][-1] != "\n" and (chunk := text.readline(CHUNK)):
        chunks.append(chunk)
        size += len(chunk)
    if size > most:
        chunks.clear()  # joined, one emoji would make each character take four bytes
        return " " * most
    return "".join(chunks)


def read_text(file: File, limits: Limits | None = None) -> str:
    """A whole JSON document, with each line at its own number."""
    with closing(read_lines(file, limits, DOCUMENT)) as lines:
        return text_of(lines, file, limits)


def text_of(lines: Iterator[tuple[int, str]], file: File, limits: Limits | None) -> str:
    bounds, text, last, size, count = DOCUMENT.but(limits), io.StringIO(), 1, 0, 0

    def refusal(limit: str) -> InvalidInputError:
        return InvalidInputError(f"Could not read {name_of(file)}: {bounds.refusal_for(limit)}.")

    for number, line in lines:
        if (size := size + number - last + len(line)) > bounds.record_size:
            raise refusal("record_size")
        # So that millions of short lines are not read first. A value with its key spreads over four at most.
        if (count := count + (4 if line[-1] == "," else 1)) > 8 * bounds.record_values:
            raise refusal("record_values")
        text.writelines(("\n" * (number - last), line))
        last = number
    if has_more_values(whole := text.getvalue(), bounds.record_values):
        raise refusal("record_values")
    return whole


def without_controls(json_text: str) -> str:
    """The same JSON, with escapes for what JSON allows raw but a terminal or a line splitter acts on."""
    if json_text.isascii() and "\x7f" not in json_text:
        return json_text
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", json_text)


def at_line(file: File, number: int, problem: str) -> InvalidInputError:
    return InvalidInputError(f"Line {number} of {name_of(file)}: {problem.rstrip('.')}.")


@contextmanager
def atomic_output(file: File) -> Iterator[IO[bytes]]:
    """A file that takes its name only when the block ends without an error. A name ending in .gz is gzipped."""
    try:
        with ExitStack() as stack:
            stream = _binary(file, stack, "wb")
            stack.callback(stream.flush)
            if isinstance(file, str | os.PathLike) and os.fsdecode(file).lower().endswith(".gz"):
                stream = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 3, stream, mtime=0)))
            yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        name = "standard output" if file == _PIPE else name_of(file)
        raise InvalidInputError(
            f"Could not write {name}: {error.strerror or error}. Check the folder, its permissions and its free space."
        ) from None


def is_filled(file: File) -> bool:
    """Whether writing the file would replace any bytes."""
    if file == _PIPE or not isinstance(file, str | os.PathLike):
        return False
    return (path := Path(file).expanduser()).is_file() and path.stat().st_size > 0


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    temporary = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            # The old mode protects the file only under the old group and owner. Setting the owner needs root.
            with suppress(OSError, AttributeError):  # Windows has no chown
                os.chown(temporary, -1, path.stat().st_gid)
                os.chown(temporary, path.stat().st_uid, -1)
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # Windows cannot open a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
