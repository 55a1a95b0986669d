"""What `SQLSaver` offers beyond LangGraph's contract: thread locks, retention and checks."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.maintenance import erasure, redaction, retention, sizes, verification
from langgraph_compat.maintenance.redaction import Redacted
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.maintenance.sizes import Stats
from langgraph_compat.maintenance.verification import Finding
from langgraph_compat.saver.core import SaverCore
from langgraph_compat.saver.locking import AsyncThreadLock, ThreadLock
from langgraph_compat.saver.queries import QueriesMixin
from langgraph_compat.serde.arguments import as_json, at_least, identifiers
from langgraph_compat.thread import catalog


class AdminMixin(QueriesMixin):
    @property
    @abstractmethod
    def _compat(self) -> SaverCore: ...

    def lock_thread(self, thread_id: str, *, timeout: float | None = 60.0, lease: float = 10.0) -> ThreadLock:
        """Keep other holders, in any process, out of a thread.

        Waits up to `timeout` seconds, or for ever with None. The lock frees itself `lease` seconds after
        its holder dies or freezes, and that holder's later writes raise `LockLostError`.
        """
        return ThreadLock(self._compat.db, thread_id, timeout, lease)

    def alock_thread(self, thread_id: str, *, timeout: float | None = 60.0, lease: float = 10.0) -> AsyncThreadLock:
        return AsyncThreadLock(self._compat.db, thread_id, timeout, lease)

    def apply_retention(
        self,
        *,
        keep_last: int | None = None,
        idle_for: timedelta | None = None,
        metadata: Mapping[str, Any] | None = None,
        thread_ids: Sequence[str] | None = None,
        dry_run: bool = False,
    ) -> Removed:
        """Delete threads that have been idle for `idle_for`, and prune the rest to their `keep_last` checkpoints.

        `metadata` and `thread_ids` narrow the threads. No kept checkpoint's state changes.
        """
        return self._compat.db.call(partial(_retain, self._compat, keep_last, idle_for, metadata, thread_ids, dry_run))

    async def aapply_retention(
        self,
        *,
        keep_last: int | None = None,
        idle_for: timedelta | None = None,
        metadata: Mapping[str, Any] | None = None,
        thread_ids: Sequence[str] | None = None,
        dry_run: bool = False,
    ) -> Removed:
        return await self._compat.db.acall(
            partial(_retain, self._compat, keep_last, idle_for, metadata, thread_ids, dry_run)
        )

    def erase_threads(self, *, metadata: Mapping[str, Any], dry_run: bool = False, rewrite: bool = True) -> list[str]:
        """Delete each thread in which any root checkpoint has this metadata, and return their ids.

        On SQLite it then rewrites the file, while writers wait, and empties the WAL. Without `rewrite` it zeroes the
        free pages in short batches instead, which can leave fragments. Repeat a call that was interrupted.
        """
        return self._compat.db.call(partial(_erase, self._compat, metadata, dry_run, rewrite))

    async def aerase_threads(
        self, *, metadata: Mapping[str, Any], dry_run: bool = False, rewrite: bool = True
    ) -> list[str]:
        return await self._compat.db.acall(partial(_erase, self._compat, metadata, dry_run, rewrite))

    def redact_metadata(self, *, dry_run: bool = False) -> Redacted:
        """Put a digest in place of each secret in stored metadata, and remove the keys of `exclude_metadata`.

        On SQLite it then rewrites the file, while writers wait, and empties the WAL.
        """
        core = self._compat
        return core.db.call(partial(redaction.redact, core.db, core.kept, core.excluded, dry_run=dry_run))

    async def aredact_metadata(self, *, dry_run: bool = False) -> Redacted:
        core = self._compat
        return await core.db.acall(partial(redaction.redact, core.db, core.kept, core.excluded, dry_run=dry_run))

    def reclaim_space(self) -> int:
        """Give free space back to the disk, and return how many bytes. Writers wait until it ends."""
        return self._compat.db.call(partial(sizes.reclaim, self._compat.db)).bytes

    async def areclaim_space(self) -> int:
        return (await self._compat.db.acall(partial(sizes.reclaim, self._compat.db))).bytes

    def stats(self, *, top: int = 10) -> Stats:
        """Totals, with the `top` largest threads and channels. It scans every table."""
        at_least(1, top, "top", int)
        return self._compat.db.call(partial(sizes.stats, self._compat.db, top))

    async def astats(self, *, top: int = 10) -> Stats:
        at_least(1, top, "top", int)
        return await self._compat.db.aread(partial(sizes.stats, self._compat.db, top))

    def verify(self, thread_ids: Sequence[str] | None = None, *, list_unchecked: bool = True) -> list[Finding]:
        """Damage and leftovers in these threads, or in all. It changes nothing.

        Values that this saver cannot read are counted in findings of the kind "unchecked", so an empty list means
        that all was read. `list_unchecked=False` leaves those out.
        """
        return self._compat.db.call(partial(_verify, self._compat, thread_ids, list_unchecked))

    async def averify(self, thread_ids: Sequence[str] | None = None, *, list_unchecked: bool = True) -> list[Finding]:
        return await self._compat.db.aread(partial(_verify, self._compat, thread_ids, list_unchecked))


def _retain(
    core: SaverCore,
    keep_last: int | None,
    idle_for: timedelta | None,
    metadata: Mapping[str, Any] | None,
    thread_ids: Sequence[str] | None,
    dry_run: bool,
) -> Removed:
    if keep_last is not None:
        at_least(1, keep_last, "keep_last", int)
    if idle_for is not None and not (isinstance(idle_for, timedelta) and idle_for >= timedelta()):
        raise InvalidInputError(f"`idle_for` is {idle_for!r}. Give a timedelta that is not negative.")
    named = None if thread_ids is None else identifiers(thread_ids, "thread_id")
    policy = retention.Policy(keep_last, idle_for, as_json(metadata or {}), named)
    return sum(retention.apply(core.db, policy, dry_run=dry_run, serializer=core.serializer), Removed())


def _erase(core: SaverCore, metadata: Mapping[str, Any], dry_run: bool, rewrite: bool) -> list[str]:
    if not isinstance(metadata, Mapping):
        raise InvalidInputError(f'`metadata` is a {type(metadata).__name__}. Give a dict, such as {{"user_id": "42"}}.')
    wanted = as_json(metadata)
    return list(
        erasure.erase_threads(
            core.db, wanted, dry_run=dry_run, rewrite=rewrite, serializer=core.serializer, forget=core.forget
        )
    )


def _verify(core: SaverCore, thread_ids: Sequence[str] | None, list_unchecked: bool) -> list[Finding]:
    db = core.db
    db.recheck_schema()
    wanted = catalog.all_thread_ids(db) if thread_ids is None else identifiers(thread_ids, "thread_id")
    found = [finding for thread_id in wanted for finding in verification.verify_thread(db, thread_id, core.serializer)]
    return [finding for finding in found if list_unchecked or finding.kind != "unchecked"]
