"""The bodies of the methods that delete, copy, measure and check threads."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.maintenance import batches, erasure, redaction, retention, runs, sizes, threads, verification
from langgraph_compat.maintenance.redaction import Redacted
from langgraph_compat.maintenance.removal import Removed
from langgraph_compat.maintenance.sizes import Stats
from langgraph_compat.maintenance.verification import Finding
from langgraph_compat.runs.claim import stop_runs
from langgraph_compat.saver.core import SaverCore
from langgraph_compat.serde.arguments import at_least, identifier, identifiers, logger, metadata_argument
from langgraph_compat.thread import catalog


def stop_run(core: SaverCore, thread_id: str) -> bool:
    return stop_runs(core.db, identifier(thread_id, "thread_id"))


def delete_thread(core: SaverCore, thread_id: str) -> None:
    prune(core, [thread_id], "delete")


def prune(core: SaverCore, thread_ids: Sequence[str], strategy: str) -> None:
    if strategy not in ("keep_latest", "delete"):
        raise InvalidInputError(f"There is no strategy {strategy!r}. Choose 'keep_latest' or 'delete'.")
    core.db.recheck_schema()
    pacer = batches.Pacer(core.db)
    for thread_id in identifiers(thread_ids, "thread_id"):
        if strategy == "delete":
            retention.delete_counting(core.db, thread_id, serializer=core.serializer, pacer=pacer)
            core.forget(thread_id)
        else:
            retention.prune_thread(core.db, thread_id, 1, serializer=core.serializer, pacer=pacer)


def _change(
    core: SaverCore, metadata: Mapping[str, object] | None, title: str | None = None, pinned: bool | None = None
) -> threads.ThreadUpdate:
    values = metadata_argument(metadata)
    if excluded := sorted(values.keys() & core.excluded):
        raise InvalidInputError(f"`exclude_metadata` keeps the key {excluded[0]!r} from being stored. Leave it out.")
    if not isinstance(title, str | None) or not isinstance(pinned, bool | None):
        raise InvalidInputError("Give `title` as a string, and `pinned` as True or False.")
    return threads.ThreadUpdate(values, title and identifier(title, "title"), pinned, core.kept)


def copy_thread(
    core: SaverCore, source_thread_id: str, target_thread_id: str, at: str | None, metadata: Mapping[str, object] | None
) -> None:
    source, target = identifier(source_thread_id, "source thread_id"), identifier(target_thread_id, "target thread_id")
    tip = None if at is None else identifier(at, "checkpoint id in `at`")
    threads.copy_thread(core.db, source, target, tip, _change(core, metadata))


def update_thread(
    core: SaverCore, thread_id: str, title: str | None, metadata: Mapping[str, object] | None, pinned: bool | None
) -> None:
    thread_id, change = identifier(thread_id, "thread_id"), _change(core, metadata, title, pinned)
    if title:
        core.check_plaintext(thread_id)
    threads.update_thread(core.db, thread_id, change, core.serializer)


def delete_for_runs(core: SaverCore, run_ids: Sequence[str]) -> None:
    runs.delete_runs(core.db, identifiers(run_ids, "run_id"))


def apply_retention(
    core: SaverCore,
    keep_last: int | None,
    idle_for: timedelta | None,
    metadata: Mapping[str, Any] | None,
    thread_ids: Sequence[str] | None,
    spare_interrupted: bool,
    spare_pinned: bool,
    dry_run: bool,
) -> Removed:
    if keep_last is not None:
        at_least(1, keep_last, "keep_last", int)
    if idle_for is not None and not (isinstance(idle_for, timedelta) and idle_for >= timedelta()):
        raise InvalidInputError(f"`idle_for` is {idle_for!r}. Give a timedelta that is not negative.")
    named = None if thread_ids is None else identifiers(thread_ids, "thread_id")
    policy = retention.Policy(keep_last, idle_for, metadata_argument(metadata), named, spare_interrupted, spare_pinned)
    return Removed.total(retention.apply(core.db, policy, dry_run=dry_run, serializer=core.serializer))


def erase_threads(
    core: SaverCore, metadata: Mapping[str, Any], others: erasure.Others | None, dry_run: bool, rewrite: bool
) -> erasure.Erased:
    wanted = metadata_argument(metadata)
    erased = erasure.erase_threads(
        core.db, wanted, others=others, dry_run=dry_run, rewrite=rewrite, serializer=core.serializer, forget=core.forget
    )
    for note in () if dry_run else erased.notes:
        logger.warning("After an erasure: %s", note)
    return erased


def redact_metadata(core: SaverCore, dry_run: bool) -> Redacted:
    return redaction.redact(core.db, core.kept, core.excluded, dry_run=dry_run)


def reclaim_space(core: SaverCore) -> int:
    return sizes.reclaim(core.db).bytes


def stats(core: SaverCore, top: int) -> Stats:
    at_least(1, top, "top", int)
    return sizes.stats(core.db, top)


def verify(core: SaverCore, thread_ids: Sequence[str] | None, list_unchecked: bool) -> list[Finding]:
    db = core.db
    db.recheck_schema()
    wanted = catalog.all_thread_ids(db) if thread_ids is None else identifiers(thread_ids, "thread_id")
    found = [finding for thread_id in wanted for finding in verification.verify_thread(db, thread_id, core.serializer)]
    return [finding for finding in found if list_unchecked or finding.kind != "unchecked"]
