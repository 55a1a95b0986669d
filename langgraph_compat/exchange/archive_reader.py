"""An archive's lines as threads, with every cut and misplaced line noticed."""

import json
from collections.abc import Iterable, Iterator

from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError
from langgraph_compat.exchange import files
from langgraph_compat.exchange.archive_lines import Line, field_of, item_of
from langgraph_compat.wire.records import ThreadItem
from langgraph_compat.wire.values import MAX_DEPTH

FORMAT = "langgraph-compat-archive"
VERSION = 1

_ITEMS = ("checkpoint", "writes", "transcript", "transcript_entry")
_AGAIN = "Copy or export it again"


class ArchiveReader:
    """`lines` are those of `files.read_lines(file)`. Archives that were joined end to end read as one."""

    def __init__(self, file: files.File, lines: Iterable[tuple[int, str]]) -> None:
        self._file, self._lines = file, iter(lines)
        self._number = 0

    def threads(self) -> Iterator[tuple[str, Iterator[ThreadItem]]]:
        """Each thread's id and items. The items end normally only once the thread is known to be whole."""
        header = self._next()
        if header is None:
            raise InvalidInputError(
                f"There is nothing in {files.name_of(self._file)}. Give a file that `export` wrote."
            )
        while header is not None:
            self._check_header(header)
            count = 0
            while (line := self._expected())["type"] != "end":
                thread_id = self._thread_id(line)
                items = self._items(thread_id, line)
                yield thread_id, items
                for _ in items:  # those of a thread that was skipped or refused
                    pass
                count += 1
            self._check_count(line, "threads", count)
            header = self._next()

    def _items(self, thread_id: str, line: Line) -> Iterator[ThreadItem]:
        count = 0
        while line["type"] != "thread_end":
            try:
                item = item_of(line)
            except DamagedDataError as error:
                raise self._error(f"{str(error).partition('. ')[0]}. Correct the line, or export again") from None
            except CompatError as error:
                raise self._error(str(error)) from None
            except RecursionError:
                raise self._too_deep() from None
            yield item
            count, line = count + 1, self._expected()
            if line["type"] == "end" or self._thread_id(line) != thread_id:
                raise self._error(f'thread {thread_id!r} has no "thread_end" line before this one. {_AGAIN}')
        self._check_count(line, "lines", count)
        if not count:
            raise self._error(f"thread {thread_id!r} has no records. Remove the line")

    def _thread_id(self, line: Line) -> str:
        if line["type"] == "header":
            raise self._error(f"another archive starts here, so the one before is cut short. {_AGAIN}")
        if line["type"] not in (*_ITEMS, "thread_end"):
            raise self._error(f"there is no line of the type {line['type'][:40]!r}. Correct it, or export again")
        try:
            return field_of(line, "thread_id", str)
        except InvalidInputError as error:
            raise self._error(str(error)) from None

    def _check_header(self, line: Line) -> None:
        if line.get("type") != "header" or line.get("format") != FORMAT:
            raise self._error("this is not the header of an archive. Give a file that `export` wrote, from its start")
        if type(version := line.get("version")) is not int:
            raise self._error('"version" is not an integer. Correct the line, or export again')
        if version != VERSION:
            raise self._error(f"its version is {version}, and this release reads {VERSION}. Upgrade langgraph-compat")

    def _check_count(self, line: Line, key: str, count: int) -> None:
        if type(stated := line.get(key)) is not int or stated != count:
            raise self._error(
                f'"{key}" says {stated!r:.40} but there are {count}, so lines were lost or added. '
                f"{_AGAIN}, or correct the count if you edited it"
            )

    def _expected(self) -> Line:
        line = self._next()
        if line is None:
            raise self._error(f"the archive is cut short after this line. {_AGAIN}")
        if type(line.get("type")) is not str:
            raise self._error('it has no "type". Correct it, or export again')
        return line

    def _next(self) -> Line | None:
        if (found := next(self._lines, None)) is None:
            return None
        self._number, text = found
        try:
            line = json.loads(text)
        except RecursionError:
            raise self._too_deep() from None
        except json.JSONDecodeError as error:
            raise self._error(
                f"it is not one whole JSON value ({error.msg.removesuffix(' at')} at column {error.colno}). The file "
                f"is cut short, reformatted or not an archive. {_AGAIN}"
            ) from None
        except ValueError:
            raise self._error("a number has more than 4,300 digits. Correct the line") from None
        if type(line) is not dict:
            raise self._error("it is not a JSON object. Give a file that `export` wrote")
        return line

    def _too_deep(self) -> InvalidInputError:
        return self._error(f"a value is nested more than {MAX_DEPTH} levels deep. Flatten it")

    def _error(self, problem: str) -> InvalidInputError:
        return files.at_line(self._file, self._number, problem)
