"""Copying threads from any database to any other."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.exchange.moving import Mover, Progress, TransferReport
from langgraph_compat.exchange.serializers import Serializers
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.transfer import access, presence
from langgraph_compat.storage.transfer.reading import read_thread
from langgraph_compat.wire.records import Layout, ThreadItem


def copy_threads(
    source: Any,
    target: Any,
    *,
    threads: Iterable[str] | None = None,
    layout: Layout | None = None,
    replace: bool = False,
    accept_loss: bool = False,
    hints: Any = None,
    progress: Progress | None = None,
) -> TransferReport:
    """Copy threads, each whole or not at all, and check what was written. Repeating a copy is harmless.

    Args:
        source: A `SQLSaver`, or anything that it takes as a database. It is only read.
        target: The same. Its tables are created if need be. A saver gets what its own serializer would write, so
            two savers on one database change its key. A URL, path or engine gets the stored bytes as they are.
        threads: The ids to copy. By default, all.
        layout: What to convert to. By default each thread keeps its own, whatever a saver's `layout` is.
        replace: Overwrite a different thread that has the same id, instead of refusing.
        accept_loss: Go on where something cannot cross unchanged, and list it in the report.
        hints: For a change of language: the compiled graph, or `Hints`.
        progress: Called with the number of further checkpoints done.

    Raises:
        RefusedError: Some threads were left out. The others were copied, as its `report` tells.
    """
    with access.store_for(source, write=False) as origin, access.store_for(target, write=True) as store:
        mover = Mover(
            store,
            layout=layout,
            replace=replace,
            accept_loss=accept_loss,
            hints=hints,
            progress=progress,
            serializers=Serializers(source, target),
        )
        copy_with(mover, origin, threads)
        return mover.finish()


def copy_with(mover: Mover, source: Store, threads: Iterable[str] | None) -> None:
    if source is mover.store:
        raise InvalidInputError(
            "Source and target are one saver. To convert in place, pass its URL or path twice, or two savers."
        )
    for thread_id in presence.thread_ids(source, threads):
        is_compact = source.call(partial(source.read, partial(presence.is_compact, thread_id=thread_id)))
        if is_compact is not None:  # else deleted since it was listed
            _copy_thread(mover, source, thread_id, is_compact)


def _copy_thread(mover: Mover, source: Store, thread_id: str, is_compact: bool) -> None:
    with ExitStack() as stack:
        # Taken at the first read, when the target's thread is locked, so a conversion in place misses no write.
        snapshot = cache(lambda: stack.enter_context(access.transaction(source, write=False)))

        def read() -> Iterator[ThreadItem]:
            return read_thread(snapshot(), thread_id, split=False)

        mover.move(thread_id, read, was_compact=is_compact)
