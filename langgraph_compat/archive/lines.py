"""An archive's lines, and the threads in them. `docs/archive.md` is the specification."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any, TypeVar

from langgraph_compat.archive import files
from langgraph_compat.archive.allowance import Allowance
from langgraph_compat.archive.limits import ARCHIVE, Limits, has_more_values
from langgraph_compat.archive.shared import PieceFile
from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError
from langgraph_compat.wire import codec, compact, sqlite_document
from langgraph_compat.wire.records import (
    Address,
    Checkpoint,
    CheckpointRecord,
    LooseWrites,
    Serialized,
    ThreadItem,
    Transcript,
    TranscriptEntry,
    Value,
    Write,
    values_in,
)
from langgraph_compat.wire.tagged_json import bytes_of, from_json, to_json, value_json
from langgraph_compat.wire.values import MAX_DEPTH

T = TypeVar("T")
Line = dict[str, Any]

_VALUES = "channel_values"
_KIND_NAMES = {str: "a string", int: "an integer", dict: "an object", list: "an array"}


def write_json(write: Write) -> Line:
    place = {"task_id": write.task_id, "task_path": write.task_path, "index": write.idx, "channel": write.channel}
    return place | value_json(write.value)


def line_of(item: ThreadItem, channel_json: Callable[[str, Value], Line]) -> Line:
    if isinstance(item, Transcript):
        return {"type": "transcript", **item._asdict()}
    if isinstance(item, TranscriptEntry):
        place = item._asdict()
        value = value_json(place.pop("value"))
        return {"type": "transcript_entry", **place, **value}
    writes = list(map(write_json, item.writes))
    if isinstance(item, LooseWrites):
        return {"type": "writes", **item.address._asdict(), "writes": writes}
    line = {"type": "checkpoint", **item.address._asdict(), "parent_id": item.parent_id}
    if isinstance(checkpoint := item.checkpoint, Serialized):
        line["sealed"] = value_json(checkpoint)
    else:
        fields = {key: to_json(field) for key, field in checkpoint.fields.items()}
        values = {channel: channel_json(channel, value) for channel, value in checkpoint.channel_values.items()}
        line["checkpoint"] = fields | {_VALUES: values}
    return line | {"metadata": to_json(item.metadata), "writes": writes}


def field_of(line: Line, key: str, kind: type[T]) -> T:
    """A field of a line. As in all this module, an error has only a phrase, and the caller adds the line number."""
    value = line.get(key)
    if type(value) is not kind:
        problem = "is missing" if key not in line else f"is not {_KIND_NAMES[kind]}"
        raise InvalidInputError(f'"{key}" {problem}. Correct the line, or export again')
    if isinstance(value, str):
        _check_name(value, key)
    elif isinstance(value, int) and not -(2**31) <= value < 2**31:
        raise InvalidInputError(f'"{key}" does not fit in 32 bits. Correct the line, or export again')
    return value


def _check_name(name: str, what: str) -> None:
    if not name.isascii() and name != name.encode(errors="replace").decode():
        raise InvalidInputError(f'"{what}" has an unpaired surrogate, which no database stores. Correct the line')


def _nullable(line: Line, key: str, kind: type[T]) -> T | None:
    return None if line.get(key, ...) is None else field_of(line, key, kind)


def _value(line: Any) -> Serialized:
    if type(line) is not dict or not line.keys() & {"value", "base64"}:
        raise InvalidInputError('a stored value is not an object with "encoding", and "value" or "base64". Correct it')
    tag = field_of(line, "encoding", str)
    if "base64" not in line:
        return _encoded(tag, from_json(line["value"]))
    stored = Serialized(tag, bytes_of(line["base64"]))
    if "value" in line and value_json(stored).get("value", ...) != to_json(from_json(line["value"])):
        raise InvalidInputError('"value" and "base64" disagree. If you edited "value", delete "base64"')
    return stored


def _encoded(tag: str, value: Any) -> Serialized:
    holds = {"msgpack": True, "null": value is None, "bytes": type(value) is bytes, "bytearray": type(value) is bytes}
    if not (_is_plain(value, finite=True) if tag == "json" else holds.get(tag)):
        raise InvalidInputError(f'the encoding {tag[:40]!r} cannot hold this "value". Use "msgpack", or give "base64"')
    return codec.dump(tag, value)


def _is_plain(value: Any, finite: bool) -> bool:
    pending = [value]
    while pending:
        kind = type(item := pending.pop())
        if kind is list:
            pending += item
        elif kind is dict and all(type(key) is str for key in item):
            pending += item.values()
        elif kind not in (str, int, bool, type(None)) and not (kind is float and (math.isfinite(item) or not finite)):
            return False
    return True


def _writes(line: Line) -> tuple[Write, ...]:
    writes = []
    for write in field_of(line, "writes", list):
        value = _value(write)
        task_path, task_id, channel = (field_of(write, key, str) for key in ("task_path", "task_id", "channel"))
        writes.append(Write(task_path, task_id, field_of(write, "index", int), channel, value))
    if len({write[1:3] for write in writes}) < len(writes):
        raise InvalidInputError('two writes have the same "task_id" and "index". Remove one')
    return tuple(writes)


def _checkpoint(line: Line) -> Checkpoint | Serialized:
    if "sealed" in line and "checkpoint" not in line:
        return sqlite_document.split(_value(line["sealed"]))
    given = field_of(line, "checkpoint", dict)
    values: dict[str, Value] = {channel: _value(value) for channel, value in field_of(given, _VALUES, dict).items()}
    checkpoint = Checkpoint({key: None if key == _VALUES else from_json(field) for key, field in given.items()}, values)
    for name in (*given, *values):
        _check_name(name, "checkpoint")
    sqlite_document.checked(checkpoint)
    if not _is_plain([checkpoint.fields.get("id"), checkpoint.fields.get("ts")], finite=True):
        raise InvalidInputError('"id" or "ts" holds more than JSON. Correct the line')
    for versions in (checkpoint.channel_versions, *checkpoint.versions_seen.values()):
        if not _is_plain(versions, finite=True) or not {*map(type, versions.values())} <= {str, int, float, type(None)}:
            raise InvalidInputError("a channel version is neither a string nor a number. Correct the line")
    return checkpoint


def _record(line: Line, address: Address) -> CheckpointRecord:
    metadata = from_json(field_of(line, "metadata", dict))
    if type(metadata) is not dict or not _is_plain(metadata, finite=False):
        raise InvalidInputError('"metadata" holds more than JSON, large integers and floats. Correct the line')
    return CheckpointRecord(address, _nullable(line, "parent_id", str), _checkpoint(line), metadata, _writes(line))


def item_of(line: Line, has_pieces: bool = False) -> ThreadItem:
    kind = line["type"]
    place = field_of(line, "thread_id", str), field_of(line, "namespace", str)
    if kind == "transcript":
        origin = _nullable(line, "parent_transcript_id", str), _nullable(line, "fork_seq", int)
        return Transcript(*place, field_of(line, "transcript_id", str), *origin)
    if kind == "transcript_entry":
        entry = field_of(line, "transcript_id", str), field_of(line, "seq", int), field_of(line, "message_id", str)
        return TranscriptEntry(place[0], place[1], *entry, _value(line))
    address = Address(*place, field_of(line, "checkpoint_id", str))
    item = LooseWrites(address, _writes(line)) if kind == "writes" else _record(line, address)
    if isinstance(item, LooseWrites) and not item.writes:
        raise InvalidInputError('a line of the type "writes" has no write. Remove it')
    sealed = item.checkpoint if isinstance(item, CheckpointRecord) else None
    for value in [sealed, *(value for _, value in values_in(item))]:
        needs_pieces = () if has_pieces and value is not sealed else compact.TAGS
        if isinstance(value, Serialized) and value.tag in (*needs_pieces, sqlite_document.COMPACT_CONTAINER_TAG):
            raise InvalidInputError(f"a value is in the encoding {value.tag!r}, which needs its database. Export again")
    return item


FORMAT = "langgraph-compat-archive"
VERSION, SHARED_VERSION = 1, 2

_ITEMS = ("checkpoint", "writes", "transcript", "transcript_entry")
_AGAIN = "Copy or export it again"


class ArchiveReader:
    """`lines` are those of `files.read_lines(file)`. Archives that were joined end to end read as one."""

    def __init__(self, file: files.File, lines: Iterable[tuple[int, str]], limits: Limits | None = None) -> None:
        self._bounds = ARCHIVE.but(limits)
        self._file, self._lines = file, iter(lines)
        self._allowance = Allowance(self._bounds)
        self._number, self._length, self._version = 0, 0, VERSION
        # Whether the thread that was last given has compact values.
        self.is_compact = False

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
                self.is_compact = line["type"] == "pieces"
                with closing(PieceFile()) as pieces:
                    items = self._items(thread_id, line, pieces)
                    yield thread_id, items
                    for _ in items:  # those of a thread that was skipped or refused
                        pass
                count += 1
            self._check_count(line, "threads", count)
            header = self._next()

    def _items(self, thread_id: str, line: Line, pieces: PieceFile) -> Iterator[ThreadItem]:
        count = records = 0
        while line["type"] != "thread_end":
            try:
                item = self._item(line, pieces)
            except DamagedDataError as error:
                raise self._error(f"{str(error).partition('. ')[0]}. Correct the line, or export again") from None
            except CompatError as error:
                raise self._error(str(error)) from None
            except RecursionError:
                raise self._too_deep() from None
            if item is not None:
                records += 1
                yield item
            count, line = count + 1, self._expected()
            if line["type"] == "end" or self._thread_id(line) != thread_id:
                raise self._error(f'thread {thread_id!r} has no "thread_end" line before this one. {_AGAIN}')
        self._check_count(line, "lines", count)
        if not records:
            raise self._error(f"thread {thread_id!r} has no records. Remove the line")

    def _item(self, line: Line, pieces: PieceFile) -> ThreadItem | None:
        if line["type"] == "pieces":
            pieces.add(field_of(line, "pieces", dict))
            return None
        self._allowance.start(line, self._length)
        item = item_of(line, self.is_compact)
        self._allowance.count_values(item)
        self._allowance.add_bundles(item)
        if self.is_compact and isinstance(item, CheckpointRecord | LooseWrites):
            item = pieces.expanded(item, self._allowance)
            self._allowance.count_values(item)
        return item

    def _thread_id(self, line: Line) -> str:
        if line["type"] == "header":
            raise self._error(f"another archive starts here, so the one before is cut short. {_AGAIN}")
        if line["type"] not in (*_ITEMS, "thread_end", *(["pieces"] if self._version == SHARED_VERSION else [])):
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
        if version not in (VERSION, SHARED_VERSION):
            raise self._error(f"its version is {version}, and this release reads 1 and 2. Upgrade langgraph-compat")
        self._version = version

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
        self._length = len(text)
        if has_more_values(text, self._bounds.record_values):
            raise self._error(self._bounds.refusal_for("record_values"))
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
