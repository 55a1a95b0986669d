"""The folder `.langgraph_api`, in which `langgraph dev` keeps its threads: pickles in Python, and JSON in JS."""

import json
import os
from abc import abstractmethod
from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from langgraph_compat.db.rows import metadata_of
from langgraph_compat.errors import CompatError, DamagedDataError, InvalidInputError, RefusedError
from langgraph_compat.transfer.sources import inert_pickles
from langgraph_compat.transfer.sources.agent_server import assemble
from langgraph_compat.transfer.sources.base import Source, SourceThread
from langgraph_compat.wire import codec, sqlite_document
from langgraph_compat.wire.losses import Losses
from langgraph_compat.wire.plain import plain
from langgraph_compat.wire.records import (
    INTERRUPT,
    Address,
    Checkpoint,
    CheckpointRecord,
    Metadata,
    Serialized,
    Transcript,
    TranscriptEntry,
    Write,
    values_in,
)
from langgraph_compat.wire.values import ignore

_PICKLES = ".langgraph_checkpoint.{}.pckl"
_JS_CHECKPOINTS = ".langgraphjs_api.checkpointer.json"
_LACKING = "{} that the server's files lack, as they may if it is running or was killed; stop it and copy again"


def source_at(source: object, allow_pickle: bool) -> Source | None:
    """The source that reads this folder, or the project that has it. None for anything but a folder."""
    if not (isinstance(source, str | os.PathLike) and os.path.isdir(source)):
        return None
    folder = inner if (inner := Path(source, ".langgraph_api")).is_dir() else Path(source)
    kinds = {_PICKLES.format(1): _PythonFolder, _JS_CHECKPOINTS: _JsFolder}
    match [kind for name, kind in kinds.items() if (folder / name).exists()]:
        case [kind]:
            return kind(folder, allow_pickle)
        case []:
            raise InvalidInputError(
                f"The folder {str(folder)!r} has no threads of `langgraph dev`. Give its `.langgraph_api` folder, "
                "a SQLite file or a Postgres URL."
            )
    raise InvalidInputError(
        f"The folder {str(folder)!r} has the threads of both the Python and the JS server. Copy the files whose "
        "names start with `.langgraphjs` to a folder of their own, and the others to another."
    )


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """The files can hold any structure, so a wrong one shows as an error of any kind."""
    try:
        yield
    except CompatError:
        raise
    except OSError as error:
        raise InvalidInputError(f"Could not read {what}: {error.strerror}. Check its permissions.") from None
    except Exception as error:
        raise DamagedDataError(
            f"Could not read {what}: it is not as `langgraph dev` writes it ({type(error).__name__}). Stop the "
            "server and copy again, or restore the file. One from a repository may be a Git LFS pointer."
        ) from None


def _typed(kind: type[Any], value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError
    return value


class _Folder(Source):
    """Both servers keep checkpoints by thread, namespace and id, and writes by those three together."""

    def __init__(self, folder: Path, allow_pickle: bool) -> None:
        self.description = f"The folder {str(folder)!r}"
        self._folder, self._allow_pickle = folder, allow_pickle
        self._writes = defaultdict[str, dict[Address, Any]](dict)
        self._transcripts = defaultdict[str, list[Transcript | TranscriptEntry]](list)
        with _reading(f"the folder {str(folder)!r}"):
            storage, writes, self._threads = self._load()
            # A thread that the server lists with a state has had checkpoints.
            self._storage: dict[str, Any] = {thread: {} for thread, own in self._threads.items() if own.get("values")}
            self._storage |= {_text(thread): spaces for thread, spaces in storage.items() if any(spaces.values())}
            for key, group in writes:
                self._writes[(address := Address(*map(_text, key))).thread_id][address] = group

    def _file(self, name: str, parse: Callable[[bytes], Any]) -> dict[Any, Any]:
        with _reading(repr(str(path := self._folder / name))):
            return dict(parse(data)) if path.exists() and (data := path.read_bytes()) else {}

    @abstractmethod
    def _load(self) -> tuple[dict[Any, Any], Iterable[tuple[Any, Any]], dict[str, Any]]:
        """The checkpoints, each group of writes with its address, and the server's own record of each thread."""

    @abstractmethod
    def _stored(
        self, address: Address, checkpoint: Any, metadata: Any, thread: SourceThread
    ) -> tuple[Checkpoint, Metadata]: ...

    @abstractmethod
    def _write(self, key: Any, task_id: Any, channel: str, value: Any, task_path: str | None = "") -> Write: ...

    def thread_ids(self) -> Iterable[str]:
        return sorted(self._storage)

    def has_thread(self, thread_id: str) -> bool:
        return thread_id in self._storage

    def read(self, thread_id: str) -> SourceThread:
        thread, records, own = SourceThread([], Losses(thread_id)), [], {}
        with _reading("its checkpoints"):
            for namespace, checkpoints in self._storage[thread_id].items():
                for checkpoint_id, (checkpoint, metadata, parent_id) in checkpoints.items():
                    address = Address(thread_id, _text(namespace), _text(checkpoint_id))
                    stored = self._stored(address, checkpoint, metadata, thread)
                    records.append(CheckpointRecord(address, _text(parent_id) if parent_id else None, *stored))
            writes = {
                address: [self._write(key, *write) for key, write in group.items()]
                for address, group in self._writes[thread_id].items()
            }
            for key, value in (self._threads.get(thread_id, {}).get("metadata") or {}).items():
                try:
                    own[_text(key)] = inert_pickles.as_json(value)
                except ValueError as error:
                    thread.losses.add(f"metadata.{key}", f"a {error}, which only running its code would give")
            for channel, what in self._lacking(thread_id, records, writes):
                thread.losses.add(channel, _LACKING.format(what))
            return assemble(thread, records, writes, own, self._allow_pickle, self._transcripts[thread_id])

    def _lacking(
        self, thread_id: str, records: list[CheckpointRecord], writes: dict[Address, list[Write]]
    ) -> Iterator[tuple[str, str]]:
        """The server saves each file by itself, so any may be absent, empty or older. The others show that."""
        if not (listed := self._threads.get(thread_id, {})):
            yield "metadata", "a record of the thread"
        if not records:
            yield "*", "checkpoints"
        channels = {write.channel for group in writes.values() for write in group}
        is_asking = listed.get("status") == "interrupted" and any((listed.get("interrupts") or {}).values())
        if is_asking and INTERRUPT not in channels:
            yield INTERRUPT, "a question"
        # The step after a run's input always has writes. With `durability="exit"`, no input is stored.
        inputs = {record.address for record in records if record.metadata.get("source") == "input"}
        for record in records:
            parent = record.address._replace(checkpoint_id=record.parent_id or "")
            if record.metadata.get("source") == "loop" and parent in inputs and not writes.get(parent):
                yield "*", "writes"
        heads = {
            (item.namespace, item.transcript_id, item.seq if isinstance(item, TranscriptEntry) else item.fork_seq or 0)
            for item in self._transcripts[thread_id]
        }
        for record in records:
            for channel, value in values_in(record):
                if (ref := codec.transcript_ref(value)) and (record.address.namespace, *ref) not in heads:
                    yield channel, "entries of a transcript"


def _text(name: Any) -> str:
    """An id, which the Python server has as text or as a UUID."""
    return str(_typed(str, inert_pickles.as_json(name)))


def _serialized(tag: Any, data: Any) -> Serialized:
    return Serialized(_typed(str, tag), _typed(bytes, data or b""))


class _PythonFolder(_Folder):
    def _load(self) -> tuple[dict[Any, Any], Iterable[tuple[Any, Any]], dict[str, Any]]:
        storage, writes, blobs, forks, entries = (
            self._file(_PICKLES.format(number), inert_pickles.load) for number in range(1, 6)
        )
        places = {key: (_text(key[0]), _text(key[1]), _text(key[2])) for key in forks}
        for key, place in sorted(places.items()):
            parent, seq = (_text(fork[0]), _typed(int, fork[1])) if (fork := forks[key]) else (None, None)
            self._transcripts[place[0]].append(Transcript(*place, parent, seq))
        for key, place in sorted(places.items()):
            self._transcripts[place[0]] += (
                TranscriptEntry(*place, _typed(int, seq), _text(message_id), _serialized(*value))
                for seq, (message_id, value) in sorted(entries.get(key, {}).items())
            )
        self._blobs = {(_text(thread), *rest): blob for (thread, *rest), blob in blobs.items()}
        threads = self._file(".langgraph_ops.pckl", inert_pickles.load).get("threads") or ()
        return storage, writes.items(), {_text(thread["thread_id"]): thread for thread in threads}

    def _stored(
        self, address: Address, checkpoint: Any, metadata: Any, thread: SourceThread
    ) -> tuple[Checkpoint, Metadata]:
        opened, described = sqlite_document.split(_serialized(*checkpoint)), _serialized(*metadata)
        if not isinstance(opened, Checkpoint):
            raise RefusedError(
                f"A checkpoint is stored as {opened.tag!r}, which cannot be read without running code. Import the "
                "server's answer to `GET /threads/ID/state` instead."
            )
        values = dict(opened.channel_values)
        # Older releases keep the values in the checkpoint itself.
        for channel, version in () if "channel_values" in opened.fields else opened.channel_versions.items():
            if (blob := self._blobs.get((*address[:2], channel, version))) is None:
                thread.losses.add(channel, _LACKING.format("a value"))
            elif blob[0] != "empty":
                values[channel] = _serialized(*blob)
        # The server pickles metadata that holds an object, as it did the request's user.
        is_pickled, kept = described.tag == "pickle", {}
        for key, value in (inert_pickles.load(described.data) if is_pickled else codec.load(described)).items():
            try:
                if key != "writes":  # it repeats the step's outputs, and nothing reads it
                    kept[_text(key)] = inert_pickles.as_json(value) if is_pickled else plain(value, ignore)
            except ValueError as error:
                thread.notes.append(f"the checkpoints' metadata key {key!r} is left out, since it is a pickled {error}")
        return Checkpoint(opened.fields | {"channel_values": None}, values), kept

    def _write(self, key: Any, task_id: Any, channel: str, value: Any, task_path: str | None = "") -> Write:
        return Write(_text(task_path or ""), _text(task_id), _typed(int, key[1]), _text(channel), _serialized(*value))


def _superjson(data: bytes) -> Any:
    """Its `meta` only tells which texts are dates or base64, and the keys here tell that too."""
    return json.loads(data)["json"]


def _js_value(text: str) -> Serialized:
    return Serialized("json", b64decode(text, validate=True))


class _JsFolder(_Folder):
    def _load(self) -> tuple[dict[Any, Any], Iterable[tuple[Any, Any]], dict[str, Any]]:
        saved, server = (self._file(name, _superjson) for name in (_JS_CHECKPOINTS, ".langgraphjs_ops.json"))
        writes = ((json.loads(key), group) for key, group in saved.get("writes", {}).items())
        return saved.get("storage", {}), writes, server.get("threads", {})

    def _stored(
        self, address: Address, checkpoint: Any, metadata: Any, thread: SourceThread
    ) -> tuple[Checkpoint, Metadata]:
        return _typed(Checkpoint, sqlite_document.split(_js_value(checkpoint))), metadata_of(_js_value(metadata).data)

    def _write(self, key: Any, task_id: Any, channel: str, value: Any, task_path: str | None = "") -> Write:
        idx = int(key.rpartition(",")[2])
        return Write(_text(task_path or ""), _text(task_id), idx, _text(channel), _js_value(value))
