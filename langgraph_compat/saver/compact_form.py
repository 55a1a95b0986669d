"""Writing in the compact layout."""

from typing import Any

from langgraph_compat.saver.form import Encoding, Form, inert_fields
from langgraph_compat.storage import compacting
from langgraph_compat.storage.compacting import Compactor, KnownTree
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.store import rows
from langgraph_compat.wire import whole
from langgraph_compat.wire.records import Address, Checkpoint, CheckpointRecord, Stored, Value


class _CompactEncoding(Encoding):
    def __init__(self, form: Form, address: Address, base_id: str | None, in_full: bool) -> None:
        super().__init__(form.serializer, address, in_full)
        self._store = form.store
        self._unread_base = base_id
        self._compactor = Compactor(self.needs, self._base, self.serializer.cipher)

    def _base(self, channel: str) -> KnownTree | None:
        if self.in_full:
            return None
        known, thread_id = self._store.known_trees, self.address.thread_id
        # A run reads its thread first, which fills `known`. Other writers pay for one look at the parent.
        if known.get(thread_id, channel) is None and self._unread_base is not None:
            self._store.read(self._learn_base)
            self._unread_base = None
        return known.get(thread_id, channel)

    def _learn_base(self, link: Link) -> None:
        if base := rows(link).get(self.address.thread_id, self.address.namespace, self._unread_base):
            compacting.learn(link, base, self._store.known_trees)

    def value(self, channel: str, value: Any) -> Stored:
        return self._compactor(channel, self.serializer.dumps_plain(value, self.address, channel))

    def whole(self, checkpoint: dict[str, Any]) -> Stored:
        values: dict[str, Value] = {name: self.value(name, v) for name, v in checkpoint["channel_values"].items()}
        return whole.join_apart(Checkpoint(inert_fields(self.serializer, checkpoint, self.address), values))

    def stored(self) -> None:
        known, thread_id = self._store.known_trees, self.address.thread_id
        for channel, tree in self._compactor.trees.items():
            # A write that is a small part of its channel must not displace the channel's own tree.
            old = known.get(thread_id, channel)
            if old is None or self.in_full or 2 * tree.head.size >= old.head.size or tree.ids & old.ids:
                known.set(thread_id, channel, tree)


class CompactForm(Form):
    def expand(self, link: Link, records: list[CheckpointRecord], to_continue: bool) -> list[CheckpointRecord]:
        return self.recovered(link, compacting.expand(link, records, self.store.known_trees if to_continue else None))

    def encoding(self, address: Address, base_id: str | None, in_full: bool) -> Encoding:
        self.store.require_extra_tables("The compact layout")
        return _CompactEncoding(self, address, base_id, in_full)
