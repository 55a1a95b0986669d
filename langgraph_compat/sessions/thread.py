"""One session's thread, inside one transaction."""

import copy
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from langgraph_compat.errors import DamagedDataError, RefusedError
from langgraph_compat.saver.form import Form, Put
from langgraph_compat.sessions import keys, metadata
from langgraph_compat.storage import compacting, js_rows, session_rows
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.rows import Needs
from langgraph_compat.storage.store import Store, rows
from langgraph_compat.storage.upkeep import threads
from langgraph_compat.wire import codec, ids, session_marks
from langgraph_compat.wire.js.language import language_of
from langgraph_compat.wire.records import Address, Checkpoint, CheckpointRecord, Metadata, Stored, Version, Write
from langgraph_compat.wire.session_marks import IMPORT_MARK, KEYS, MARK, PENDING, UNSAVED_ID, channel_of

T = TypeVar("T")


class _Joined(Store):
    """The store with every operation inside one open transaction, which its owner commits or retries."""

    def __init__(self, store: Store, link: Link) -> None:
        vars(self).update(vars(store))
        self._link = link

    def read(self, operation: Callable[[Link], T]) -> T:
        return operation(self._link)

    def write(self, operation: Callable[[Link], T], *, atomic: bool = True) -> T:
        return operation(self._link)

    def require_extra_tables(self, feature: str) -> None:
        """The link checks, when it uses them."""


class SessionThread:
    def __init__(self, form: Form, link: Link, session_id: str) -> None:
        self._form = copy.copy(form)
        self._form.store = _Joined(form.store, link)
        self._serializer = form.serializer
        self._link = link
        self._latest = latest = session_rows.latest(link, session_id)
        self._address = Address(session_id, "", latest.checkpoint_id if latest else UNSAVED_ID)
        self.mark = session_marks.mark_in(latest.metadata, session_id) if latest else None

    def _refuse_graph_thread(self) -> None:
        if self._latest is not None and self.mark is None:
            raise RefusedError(
                f"Thread {self._address.thread_id!r} is not a session: a graph wrote its latest checkpoint. "
                "Use the graph's get_state and update_state, or choose another session id."
            )

    def _record(self) -> CheckpointRecord | None:
        self._refuse_graph_thread()
        record = self._form.get(*self._address) if self._latest else None
        if record is not None and language_of(record) == "js":
            raise RefusedError(
                f"Session {self._address.thread_id!r} is stored in LangGraph.js form. "
                "Copy it back with `langgraph-compat copy --layout python`."
            )
        return record

    def load(self) -> dict[Any, Any] | None:
        if (record := self._record()) is None:
            return None
        serializer, address = self._serializer, self._address
        checkpoint = serializer.open(record.checkpoint, address)
        spellings, values = checkpoint.fields.get(KEYS), checkpoint.channel_values
        if not isinstance(spellings, list) or not all(channel_of(spelling) in values for spelling in spellings):
            raise DamagedDataError(f"A part of the state of {address} is missing. Restore it from a backup.")
        return {
            keys.read(spelling, serializer, address): serializer.loads(values[channel_of(spelling)], address, spelling)
            for spelling in spellings
        }

    def save(self, state: Mapping[Any, Any], changes: Metadata, excluded: Collection[str], token: str) -> None:
        """`token` ends the new id, so that a retry after a commit of unknown outcome can see that it landed."""
        if self._address.checkpoint_id.endswith(token):
            return
        parent = self._record()
        parent_id = parent.address.checkpoint_id if parent else None
        address = self._address._replace(checkpoint_id=ids.mint(time.time_ns(), parent_id)[: -len(token)] + token)
        now = session_marks.timestamp(ids.time_of(address.checkpoint_id) or 0)
        spelled = {keys.spell(key, self._serializer, address): value for key, value in state.items()}
        values = {channel_of(spelling): value for spelling, value in spelled.items()}
        before = self._serializer.open(parent.checkpoint, parent.address) if parent else Checkpoint({}, {})
        changed = self._new_versions(before, values)
        checkpoint = {
            "v": 4,
            "id": address.checkpoint_id,
            "ts": now,
            "channel_values": values,
            "channel_versions": {name: changed.get(name) or before.channel_versions[name] for name in values},
            "versions_seen": {},
            "updated_channels": sorted(changed),
            KEYS: list(spelled),
        }
        stored_metadata = self._metadata(now, state, changes, excluded)
        self._form.put(Put(address, parent_id, checkpoint, stored_metadata, changed, {}))
        session_rows.move_pending(self._link, self._address, address.checkpoint_id)

    def _new_versions(self, before: Checkpoint, values: dict[str, Any]) -> dict[str, Version]:
        """Bytes decide what changed: `==` takes 1 for True, and misses an edit made in place."""
        serializer, versions = self._serializer, before.channel_versions

        def stored(channel: str) -> Stored | None:
            if channel not in before.channel_values or channel not in versions:
                return None
            return serializer.unsealed(codec.as_stored(before.channel_values[channel]))

        changed = [name for name, v in values.items() if serializer.dumps_plain(v, self._address, name) != stored(name)]
        return dict.fromkeys(changed, self._form.next_version(max(versions.values(), default=None)))

    def _metadata(self, now: str, state: Mapping[Any, Any], changes: Metadata, excluded: Collection[str]) -> Metadata:
        earlier = self._latest.metadata if self._latest else {}
        mark = self.mark or {"created_at": now, "given": {}}
        given = metadata.merged(mark["given"], changes, excluded)
        # Metadata is never encrypted, so it quotes messages only if the serializer hides nothing.
        derived = metadata.merged({}, metadata.derived(state, self._serializer.is_transparent), excluded)
        stored = {"source": "update", "step": earlier.get("step", -1) + 1, "parents": {}}
        stored[MARK] = session_marks.new_mark(mark["created_at"], now, given, derived)
        if isinstance(imported := earlier.get(IMPORT_MARK), dict):
            # Which keys came from the file must outlive a prune. How they were spelled there need not.
            stored[IMPORT_MARK] = {key: value for key, value in imported.items() if key != "patch"}
        return stored

    def delete(self) -> bool:
        if self.mark is not None:
            threads.erase(self._link, self._address.thread_id)
        elif self._latest is None:
            self.clear_pending()
        return self.mark is not None

    def save_pending(self, results: Sequence[tuple[str, Any]]) -> None:
        """Each result comes with its task id. Writes are read in the order of their task paths."""
        self._refuse_graph_thread()
        address = self._address
        places = session_rows.pending_places(self._link, address)
        writes = []
        for task_id, result in results:
            place = places.setdefault(task_id, f"{len(places):010}")
            # Never compact: a result is short-lived, and pieces would stay behind when it is cleared.
            writes.append(Write(place, task_id, 0, PENDING, self._serializer.dumps(result, address, PENDING)))
        if writes:
            rows(self._link).put_writes(address, writes, True, Needs())

    def load_pending(self) -> list[Any]:
        self._refuse_graph_thread()
        values = [write.value for write in js_rows.writes_at(self._link, self._address) if write.channel == PENDING]
        whole_value = compacting.Expander(self._link, self._address.thread_id, values)
        return [self._serializer.loads(whole_value(value), self._address, PENDING) for value in values]

    def clear_pending(self) -> None:
        self._refuse_graph_thread()
        session_rows.clear_pending(self._link, self._address)
