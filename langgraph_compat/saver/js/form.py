"""Writing in the JS layout."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig

from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.saver.form import Encoding, Form, Put, builds_on_ancestors, replaces_stored
from langgraph_compat.saver.js.bridge import Bridge, is_run, parents_in
from langgraph_compat.saver.js.thread import StoredThread
from langgraph_compat.saver.js.writing import Writer
from langgraph_compat.saver.serializer import Serializer
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.store import Store
from langgraph_compat.wire.js import checkpoints, versions
from langgraph_compat.wire.js.losses import Losses
from langgraph_compat.wire.js.outline import parents_of
from langgraph_compat.wire.postgres_form import version_key
from langgraph_compat.wire.records import (
    Address,
    Checkpoint,
    CheckpointRecord,
    Value,
    Version,
)

_READER = "LangGraph.js"


class JsForm(Form):
    def __init__(self, store: Store, serializer: Serializer, bridge: Bridge) -> None:
        if serializer.cipher is not None:
            raise InvalidInputError(
                'LangGraph.js cannot read encrypted values, so layout="js" takes no EncryptedSerializer. '
                "Choose another layout."
            )
        super().__init__(store, serializer)
        self._bridge = bridge

    def next_version(self, current: Version | None) -> Version:
        return versions.next_number(current)

    def put(self, put: Put) -> None:
        def attempt(encoding: Encoding) -> None:
            encoding.needs.parent = put.parent_id is not None and builds_on_ancestors(put.checkpoint, put.metadata)
            losses = Losses(put.address.thread_id)
            checkpoint = checkpoints.translated_checkpoint(self._encoded(put, encoding), "js", losses.add)
            self._bridge.refuse(losses, _READER)
            record = CheckpointRecord(put.address, put.parent_id, checkpoint, put.metadata)
            self._commit(put.address, put.config, lambda writer: writer.put(record, encoding.needs), put.metadata)

        with self._repeating_refusals(put.address, put.config):
            self._write(put.address, put.parent_id, attempt)

    def _encoded(self, put: Put, encoding: Encoding) -> Checkpoint:
        if put.checkpoint.get("pending_sends"):
            raise RefusedError(
                f'{put.address} has the `pending_sends` of a format below 4, which layout="js" cannot store. '
                "Upgrade LangGraph to 0.5 or later."
            )
        stored_versions, values = put.checkpoint["channel_versions"], dict[str, Value]()
        may_share = self.store.postgres and put.parent_id is not None and not encoding.in_full
        for channel, value in put.checkpoint["channel_values"].items():
            if type(value).__name__ in ("_TranscriptWrite", "_TranscriptRef"):
                raise RefusedError(
                    f"Channel {channel!r} of {put.address} is a TranscriptChannel, which LangGraph.js does not "
                    'have. With layout="js", use add_messages or a DeltaChannel.'
                )
            if may_share and channel in stored_versions and channel not in put.new_versions:
                encoding.needs.blobs[channel] = version_key(versions.as_number(stored_versions[channel]))
            else:
                values[channel] = encoding.value(channel, value)
        return Checkpoint({**put.checkpoint, "channel_values": None}, values)

    def put_writes(
        self,
        address: Address,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str,
        config: RunnableConfig,
    ) -> None:
        def attempt(encoding: Encoding) -> None:
            losses = Losses(address.thread_id)
            encoded = encoding.writes(writes, task_id, task_path)
            translated = checkpoints.translated_writes(encoded, "js", losses.add)
            self._bridge.refuse(losses, _READER)
            replaces = replaces_stored(writes)
            self._commit(
                address, config, lambda writer: writer.put_writes(address, translated, replaces, encoding.needs), {}
            )

        with self._repeating_refusals(address, config):
            self._write(address, address.checkpoint_id, attempt)

    def _commit(
        self, address: Address, config: RunnableConfig, change: Callable[[Writer], None], metadata: dict[str, Any]
    ) -> None:
        """A task with no JS name has already run, so its writes are kept for Python before it is refused."""
        losses = Losses(address.thread_id)

        def write(link: Link) -> StoredThread:
            thread = self._bridge.thread(link, address.thread_id)
            thread.rows.exclude_writers(address.thread_id)
            change(Writer(thread, {**parents_of(metadata), **parents_in(config)}, losses.add))
            return thread

        self.store.write(write).remember()
        if is_run(config):
            self._bridge.refuse(losses, _READER)

    @contextmanager
    def _repeating_refusals(self, address: Address, config: RunnableConfig) -> Iterator[None]:
        refusals = self._bridge.refusals
        try:
            yield
        except RefusedError as error:
            if address.namespace and is_run(config):
                refusals.set(address.thread_id, error)
            raise
        if not address.namespace and is_run(config) and (earlier := refusals.pop(address.thread_id)):
            raise earlier
