"""Writing in the JS layout."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig

from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.saver.arguments import is_run, parents_in
from langgraph_compat.saver.form import Encoding, Form, Put, replaces_stored
from langgraph_compat.saver.js.bridge import Bridge
from langgraph_compat.saver.js.thread import StoredThread
from langgraph_compat.saver.js.writing import Writer
from langgraph_compat.saver.serializer import Serializer
from langgraph_compat.storage.link import Link
from langgraph_compat.storage.store import Store
from langgraph_compat.wire import codec
from langgraph_compat.wire.js import checkpoints, versions
from langgraph_compat.wire.js.losses import Losses
from langgraph_compat.wire.js.outline import parents_of
from langgraph_compat.wire.js.to_python import value_to_python
from langgraph_compat.wire.records import (
    Address,
    Checkpoint,
    Stored,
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

    def _is_inline(self, value: Any) -> bool:
        return False

    def _readable(self, link: Link, thread_id: str, channel: str, blob: Stored) -> Stored:
        return value_to_python(channel, blob, lambda _: None) or codec.NULL

    def put(self, put: Put) -> None:
        if put.checkpoint.get("pending_sends"):
            raise RefusedError(
                f'{put.address} has the `pending_sends` of a format below 4, which layout="js" cannot store. '
                "Upgrade LangGraph to 0.5 or later."
            )

        def attempt(encoding: Encoding) -> None:
            losses = Losses(put.address.thread_id)
            metadata = checkpoints.metadata_to_js(put.metadata, losses.add)
            self._bridge.refuse(losses, _READER)
            numbered = put._replace(checkpoint=versions.translated(put.checkpoint, "js"), metadata=metadata)
            plan = self._plan(numbered, encoding)
            self._commit(
                put.address, put.config, lambda writer: writer.put(put.address, plan, encoding.needs), put.metadata
            )

        with self._repeating_refusals(put.address, put.config):
            self._write(put.address, put.parent_id, attempt)

    def _encoded(self, put: Put, checkpoint: dict[str, Any], shared: Collection[str], encoding: Encoding) -> Checkpoint:
        values, losses = dict[str, Value](), Losses(put.address.thread_id)
        for channel, value in checkpoint["channel_values"].items():
            if type(value).__name__ in ("_TranscriptWrite", "_TranscriptRef"):
                raise RefusedError(
                    f"Channel {channel!r} of {put.address} is a TranscriptChannel, which LangGraph.js does not "
                    'have. With layout="js", use add_messages or a DeltaChannel.'
                )
            if channel not in shared:
                values[channel] = encoding.value(channel, value)
        encoded = Checkpoint({**checkpoint, "channel_values": None}, values)
        translated = checkpoints.translated_checkpoint(encoded, "js", losses.add)
        self._bridge.refuse(losses, _READER)
        return translated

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
        # Tenants can have the same thread id, so a refusal is kept under the root checkpoint of its run.
        refusals, thread_id = self._bridge.refusals, address.thread_id
        try:
            yield
        except RefusedError as error:
            if address.namespace and is_run(config) and (root_id := parents_in(config).get("")):
                refusals.set((thread_id, root_id), error)
            raise
        if not address.namespace and is_run(config):
            for root_id in address.checkpoint_id, config["configurable"].get("checkpoint_id"):
                if root_id and (earlier := refusals.pop((thread_id, root_id))):
                    raise earlier
