"""Keeps a copy or an import that has no key from putting plaintext threads into an encrypted database."""

from collections.abc import Iterator
from functools import partial

from langgraph_compat.db.database import Database
from langgraph_compat.errors import RefusedError
from langgraph_compat.saver.key_guard import KeyGuard, are_all_encrypted, is_encrypted
from langgraph_compat.wire.records import CheckpointRecord, LooseWrites, Read, ThreadItem, values_in


class PlaintextGuard:
    def __init__(self, db: Database, target: object) -> None:
        """If `target` is a saver, its `require_encryption` applies."""
        core = getattr(target, "_compat", None)
        self._db, self._check = db, core.check_plaintext if core else partial(KeyGuard().check, db)
        # Judged once, before the first write, so that a source with both kinds of thread can be copied whole.
        self._is_encrypted: bool | None = None

    def checked(self, thread_id: str, read: Read) -> Read:
        """A `read` that ends in `RefusedError` if the thread must be encrypted, and is not."""
        db = self._db
        if self._is_encrypted is None:
            self._is_encrypted = db.call(lambda: db.read(lambda conn: are_all_encrypted(conn, thread_id)))
        if self._is_encrypted:
            try:
                db.call(lambda: self._check(thread_id))
            except RefusedError:
                return partial(_if_encrypted, thread_id, read)
        return read


def _if_encrypted(thread_id: str, read: Read) -> Iterator[ThreadItem]:
    found = set()
    for item in read():
        if True not in found and isinstance(item, CheckpointRecord | LooseWrites):
            values = getattr(item, "checkpoint", None), *(value for _, value in values_in(item))
            found.add(any(map(is_encrypted, values)))
        yield item
    if found == {False}:
        raise RefusedError(
            f"Thread {thread_id!r} would be stored in the clear among encrypted threads, so it was left out. Give a "
            "target saver whose `serde` encrypts, or use `copy --rekey`. If plaintext belongs there too, give one with "
            "`require_encryption=False`, or use `copy --decrypt`."
        )
