"""`Sessions`. Each operation has one body, under a sync and an async shell."""

from __future__ import annotations

import builtins
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, Literal, TypeVar

from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.maintenance import threads
from langgraph_compat.saver.saver import SQLSaver
from langgraph_compat.serde.arguments import at_least, identifier
from langgraph_compat.sessions import thread
from langgraph_compat.sessions.bases import Base, Bases
from langgraph_compat.sessions.metadata import checked, checked_tags, public
from langgraph_compat.sessions.thread import SessionThread
from langgraph_compat.wire import secrets, session_format

T = TypeVar("T")
OrderBy = Literal["created", "updated"]
Order = Literal["asc", "desc"]


class Sessions:
    """Durable state for an agent loop that is not LangGraph. Each session is an ordinary thread of `saver`."""

    def __init__(self, saver: SQLSaver) -> None:
        if not isinstance(saver, SQLSaver):
            raise InvalidInputError(f"Sessions was given a {type(saver).__name__}. Pass it SQLSaver(database).")
        if saver._compat.layout.language == "js":
            raise InvalidInputError('Sessions cannot use layout="js". Give it a saver with "python" or "compact".')
        self._saver = saver
        self._database = saver._compat.db
        self._bases = Bases(self._database.identity)

    def save(self, session_id: str, state: Mapping[Any, Any], metadata: Mapping[str, Any] | None = None) -> None:
        """Store the whole state. `metadata` is merged into that of earlier saves, and None removes a key.

        The state's keys keep their type and order. Values load as the serializer returns them, so a tuple as a list.

        Raises:
            RefusedError: Someone else has saved or deleted the session since the caller loaded or saved it.
        """
        base = self._bases.of_caller(name := _name(session_id), state)
        self._bases.changed(name, base, self._database.call(partial(self._save, name, state, metadata, base)))

    async def asave(self, session_id: str, state: Mapping[Any, Any], metadata: Mapping[str, Any] | None = None) -> None:
        base = self._bases.of_caller(name := _name(session_id), state)
        self._bases.changed(name, base, await self._database.acall(partial(self._save, name, state, metadata, base)))

    def _save(self, name: str, state: Mapping[Any, Any], metadata: Mapping[str, Any] | None, base: Base | None) -> str:
        if not isinstance(state, Mapping):
            raise InvalidInputError(f"The state is a {type(state).__name__}. Give a mapping, such as a dict.")
        changes, sent = checked(metadata), builtins.list[str]()

        def save(thread: SessionThread) -> None:
            if sent and thread.has_save(sent[-1]):  # a retry after a commit of unknown outcome
                return
            thread.refuse_graph_thread()
            if not self._bases.allows(name, base, thread.latest_id):
                raise RefusedError(
                    f"Session {name!r} was {'saved' if thread.latest_id else 'deleted'} by someone else since you "
                    "last loaded or saved it, and this save would undo that. Nothing was stored. Load it again, "
                    "repeat your change, and save."
                )
            sent.append(thread.save(state, changes, self._saver._compat.excluded))
            self._bases.sent(name, sent[-1])

        self._saver._compat.check_plaintext(name)
        self._change(name, save)
        return sent[-1]

    def load(self, session_id: str) -> dict[Any, Any] | None:
        """The state of the last save, or None for an unknown session."""
        name = _name(session_id)
        return self._bases.loaded(name, *self._database.call(partial(self._read, name, _load)))

    async def aload(self, session_id: str) -> dict[Any, Any] | None:
        name = _name(session_id)
        return self._bases.loaded(name, *await self._database.acall(partial(self._read, name, _load)))

    def exists(self, session_id: str) -> bool:
        return self._found(session_id, self.get_metadata(session_id))

    async def aexists(self, session_id: str) -> bool:
        return self._found(session_id, await self.aget_metadata(session_id))

    def _found(self, session_id: str, metadata: object) -> bool:
        if metadata is None:  # as good as a load, for two callers that each go on to create the session
            self._bases.loaded(_name(session_id), None, None)
        return metadata is not None

    def delete(self, session_id: str) -> bool:
        """Erase the session with its history and pending results. True if it existed."""
        return self._deleted(_name(session_id), self._database.call(partial(self._delete, session_id)))

    async def adelete(self, session_id: str) -> bool:
        return self._deleted(_name(session_id), await self._database.acall(partial(self._delete, session_id)))

    def _deleted(self, name: str, existed: bool) -> bool:
        self._bases.changed(name, self._bases.of_caller(name), None)
        return existed

    def _delete(self, session_id: str) -> bool:
        self._database.recheck_schema()
        outcomes: list[bool] = []  # an attempt that is retried may have committed
        self._change(session_id, lambda thread: outcomes.append(thread.delete()))
        return any(outcomes)

    def get_metadata(self, session_id: str) -> dict[str, Any] | None:
        """The saves' metadata with `session_id`, `created_at`, `updated_at` and `tags`, or None. It reads no state.

        A state with `messages` adds `message_count`, and the start of `last_user_message` and `last_assistant_message`.
        An encrypting or custom serializer leaves those two out, since metadata is never encrypted.
        """
        return self._database.call(partial(self._get_metadata, session_id))

    async def aget_metadata(self, session_id: str) -> dict[str, Any] | None:
        return await self._database.acall(partial(self._get_metadata, session_id))

    def _get_metadata(self, session_id: str) -> dict[str, Any] | None:
        thread_id = _name(session_id)
        latest = self._database.read(lambda conn: thread.latest_of(conn, thread_id))
        return None if latest is None else self._public(thread_id, latest.metadata)

    def _public(self, name: str, metadata: dict[str, Any]) -> dict[str, Any] | None:
        mark = session_format.mark_in(secrets.masked(metadata, self._saver._compat.kept), name)
        return None if mark is None else public(name, mark)

    def list(
        self,
        *,
        limit: int | None = None,
        offset: int = 0,
        order_by: OrderBy = "updated",
        order: Order = "desc",
        tags: Collection[str] | None = None,
    ) -> builtins.list[dict[str, Any]]:
        """The metadata of the sessions that have every one of `tags`. It reads no state."""
        return self._database.call(partial(self._list, limit, offset, order_by, order, tags))

    async def alist(
        self,
        *,
        limit: int | None = None,
        offset: int = 0,
        order_by: OrderBy = "updated",
        order: Order = "desc",
        tags: Collection[str] | None = None,
    ) -> builtins.list[dict[str, Any]]:
        return await self._database.acall(partial(self._list, limit, offset, order_by, order, tags))

    def _list(
        self, limit: int | None, offset: int, order_by: str, order: str, tags: Collection[str] | None
    ) -> builtins.list[dict[str, Any]]:
        at_least(0, 0 if limit is None else limit, "limit", int)
        at_least(0, offset, "offset", int)
        if order_by not in ("created", "updated", "created_at", "updated_at"):
            raise InvalidInputError(f"Sessions cannot be ordered by {order_by!r}. Choose 'created' or 'updated'.")
        if order not in ("asc", "desc"):
            raise InvalidInputError(f"There is no order {order!r}. Choose 'asc' or 'desc'.")
        key, wanted = f"{order_by.removesuffix('_at')}_at", [] if tags is None else checked_tags(tags)
        found = self._database.read(lambda conn: thread.sessions(conn, key, order == "desc", wanted, limit, offset))
        return [shown for name, held in found if (shown := self._public(name, held))]

    def save_pending(self, session_id: str, results: Iterable[Any]) -> None:
        """Append finished tool results. One with the `tool_call_id` of an earlier one takes its place."""
        self._database.call(partial(self._save_pending, session_id, results))

    async def asave_pending(self, session_id: str, results: Iterable[Any]) -> None:
        await self._database.acall(partial(self._save_pending, session_id, results))

    def _save_pending(self, session_id: str, results: Iterable[Any]) -> None:
        # A pydantic model iterates over its fields, so one message would pass for several results.
        is_one = isinstance(results, Mapping | str | bytes) or hasattr(results, "model_dump")
        if is_one or not isinstance(results, Iterable):
            raise InvalidInputError(f"Expected a list of results, not a {type(results).__name__}. Put it in a list.")
        named = [(_task_id(result), result) for result in results]
        # One Python row would make a thread in JS form unreadable to JS.
        self._saver._compat.languages.before_writing(self._database, _name(session_id), None)
        self._saver._compat.check_plaintext(_name(session_id))
        self._change(session_id, lambda thread: thread.save_pending(named))

    def load_pending(self, session_id: str) -> builtins.list[Any]:
        """The results saved since the last `clear_pending`, oldest first."""
        return self._database.call(partial(self._read, session_id, SessionThread.load_pending))

    async def aload_pending(self, session_id: str) -> builtins.list[Any]:
        return await self._database.acall(partial(self._read, session_id, SessionThread.load_pending))

    def clear_pending(self, session_id: str) -> None:
        """Forget the pending results. Call it after saving a state that holds them: `save` alone keeps them."""
        self._database.call(partial(self._change, session_id, SessionThread.clear_pending))

    async def aclear_pending(self, session_id: str) -> None:
        await self._database.acall(partial(self._change, session_id, SessionThread.clear_pending))

    def _read(self, session_id: str, read: Callable[[SessionThread], T]) -> T:
        thread_id = _name(session_id)
        return self._database.snapshot(lambda conn: read(SessionThread(self._saver._compat, conn, thread_id)))

    def _change(self, session_id: str, change: Callable[[SessionThread], None]) -> None:
        """One writer at a time, so that no two saves share a parent and no result lands on an old checkpoint."""
        thread_id = _name(session_id)

        def run(conn: Connection) -> None:
            threads.lock_for_update(self._database, conn, thread_id)
            change(SessionThread(self._saver._compat, conn, thread_id))

        self._database.write(run)


def _name(session_id: str) -> str:
    return identifier(session_id, "session_id")


def _load(thread: SessionThread) -> tuple[str | None, dict[Any, Any] | None]:
    return thread.latest_id, thread.load()


def _task_id(result: Any) -> str:
    for name in ("tool_call_id", "toolCallId"):
        call_id = result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
        if call_id is not None and call_id != "":
            return str(uuid.uuid5(uuid.NAMESPACE_OID, ascii(call_id)))
    return str(uuid.uuid4())
