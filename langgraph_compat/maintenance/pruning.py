"""Pruning one thread: planned once in a snapshot, which keeps no writer out, and carried out in short transactions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from langgraph_compat.db import piece_queries, transcript_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.db.database import Database
from langgraph_compat.layouts.compact import usage
from langgraph_compat.maintenance import batches, carried_writes, conversations, folding, marks, removal, stubs, threads
from langgraph_compat.maintenance.removal import Kept, Removed
from langgraph_compat.maintenance.survivors import Bypass, Survivors
from langgraph_compat.reader import thread_index
from langgraph_compat.reader.thread_index import AncestorDependencies, ThreadIndex
from langgraph_compat.wire.compact import ID_SIZE
from langgraph_compat.wire.records import Address, BlobKey, PieceId

if TYPE_CHECKING:
    from langgraph_compat.serde.serializer import Serializer

# After this many plans in a row that others' changes spoiled, the next is made with the writers kept out.
_HOPEFUL_PLANS = 3


class _Step(NamedTuple):
    """The deletion of one checkpoint."""

    address: Address
    bypass: Bypass | None
    # Those that no later step's checkpoint and none that stays uses.
    blobs: dict[BlobKey, int]
    writes: int
    bytes: int
    cost: int


@dataclass(frozen=True, slots=True)
class _Plan:
    """What is left to do. A batch returns a new one, so that a transaction that is retried starts from the same."""

    # In an order in which stopping early leaves each remaining checkpoint whole.
    steps: list[_Step]
    # Each checkpoint's parent, as it should be found.
    parents: dict[Address, Address | None]
    # The compact pieces that will be unused, with their sizes, in the order of their deletion.
    spare: dict[PieceId, int]
    # Those that wait for the last batch, as do any that were still in use when their turn came.
    postponed: dict[PieceId, int]
    total: Removed
    # They come first, and the prune is then planned again.
    folds: Sequence[stubs.Addition] = ()
    # The stubs for summarized and trimmed messages, which are stored before anything else changes.
    earlier: Sequence[stubs.Addition] = ()
    # Whether the thread's own metadata no longer depends on the checkpoints that go.
    is_secured: bool = False


def _plan(
    conn: Connection,
    thread_id: str,
    keep_last: int,
    serializer: "Serializer | None",
    may_fold: bool,
) -> _Plan:
    conn.check_not_shared(thread_id)
    index = ThreadIndex(conn, thread_id)
    entries, dependencies = index.checkpoints, AncestorDependencies(index, serializer)
    parents = {address: entry.parent for address, entry in entries.items()}
    (survivors := Survivors(index, dependencies)).choose(keep_last)
    folds, unread = folding.plan(index, dependencies, survivors, serializer) if may_fold else ([], [])
    if folds:
        entries |= {fold.child: entries[fold.child]._replace(parent=None) for fold in folds if fold.child}
        (survivors := Survivors(index, dependencies)).choose(keep_last)
    survivors.staying |= dict.fromkeys(survivors.staying.keys() & unread, ("unread", None))
    holders = [stub for stub, start in conversations.stored(index).items() if start in survivors.wanted]
    survivors.staying |= dict.fromkeys(holders, ("conversation", None))
    try:
        is_due = len(survivors.staying) < len(entries) or folds
        earlier = conversations.plan(index, survivors.wanted, survivors.staying, serializer) if is_due else []
    except conversations.UnreadError:
        return _Plan([], {}, {}, {}, Removed(kept=(Kept("unread", None, len(entries) - len(survivors.wanted)),)))
    added = [Kept("writes", fold.writes[0][0], 1) for fold in folds] + [Kept("conversation", None, 1)] * len(earlier)
    kept = Kept.merged([*survivors.report, *added])
    # Abandoned branches and finished subgraphs go first, since moving writes would change what they read.
    going = sorted(sorted(entries.keys() - survivors.staying, reverse=True), key=survivors.ancestors.__contains__)
    if not going and not folds:
        return _Plan([], {}, {}, {}, Removed(kept=kept))
    blob_sizes, steps = index.blob_sizes(), []
    # Only blobs that a deleted checkpoint used: one that nothing names yet may be an official writer's next.
    used = set[BlobKey]().union(*(entries[address].blobs for address in survivors.staying))
    carried: dict[Address, set[str]] = {}
    for address in reversed(going):
        blobs = {key: blob_sizes[key] for key in entries[address].blobs - used if key in blob_sizes}
        used |= blobs.keys()
        bypass, by_channel = survivors.bypasses.get(address), index.writes[address]
        carried[address] = by_channel.keys() & (bypass.channels if bypass else ())
        deleted = [totals for channel, totals in by_channel.items() if channel not in carried[address]]
        size = entries[address].size + sum(blobs.values()) + sum(totals.size for totals in deleted)
        cost = size + sum(by_channel[channel].size for channel in carried[address])
        cost += batches.ROW_BYTES * (1 + len(blobs) + sum(totals.rows for totals in by_channel.values()))
        steps.append(_Step(address, bypass, blobs, sum(totals.rows for totals in deleted), size, cost))
    spare = usage.unused_pieces(conn, thread_id, carried, {key for step in steps for key in step.blobs})
    size = sum(step.bytes for step in steps) + sum(spare.values())
    size += _trim_transcripts(index, list(survivors.staying), dry_run=True)
    total = Removed(0, len(steps), sum(step.writes for step in steps), size, kept)
    return _Plan(steps[::-1], parents, *from_the_top(spare), total, folds, earlier)


def from_the_top(pieces: Mapping[PieceId, int]) -> tuple[dict[PieceId, int], dict[PieceId, int]]:
    """The pieces with the highest first, and apart those of format 1, whose ids tell no height.

    A writer that finds an inner piece takes all below it for stored. Were a leaf deleted first, a value that the
    writer stores between two batches, or after an interrupted prune, would lack it.
    """
    ordered = {piece_id: pieces[piece_id] for piece_id in sorted(pieces, reverse=True) if len(piece_id) == ID_SIZE}
    return ordered, {piece_id: size for piece_id, size in pieces.items() if piece_id not in ordered}


def _trim_transcripts(index: ThreadIndex, staying: list[Address], *, dry_run: bool) -> int:
    transcripts = transcript_queries.in_thread(index.conn, index.thread_id)
    return removal.trim_transcripts(index, transcripts, staying, dry_run=dry_run)


def _still_holds(plan: _Plan, parents: dict[Address, Address | None]) -> bool:
    """Whether the thread has only grown, and not from a checkpoint that goes or that takes others' writes."""
    if not plan.parents.items() <= parents.items():
        return False
    changing = {step.address for step in plan.steps} | {parents[step.address] for step in plan.steps if step.bypass}
    return not any(parents[address] in changing for address in parents.keys() - plan.parents.keys())


def _cost(spare: Mapping[PieceId, int]) -> int:
    return sum(spare.values()) + batches.ROW_BYTES * len(spare)


def fitting(costs: Iterable[int], budget: int) -> int:
    """How many of these fit, and at least one."""
    count = 0
    for cost in costs:
        if (budget := budget - cost) < 0 and count:
            break
        count += 1
    return count


def _batch(conn: Connection, thread_id: str, plan: _Plan, budget: int) -> tuple[_Plan, Removed] | None:
    """None if the plan no longer holds. One step is saved for the end, so that an interrupted prune has work left."""
    parents = thread_index.parents_in(conn, thread_id)
    if not _still_holds(plan, parents):
        return None
    going = {step.address for step in plan.steps}
    staying = [address for address in parents if address not in going]
    conn.backend.before_losing_parent([address for address in staying if parents[address] in going])
    is_last = sum(step.cost for step in plan.steps) + _cost(plan.spare) <= budget
    is_last |= len(plan.steps) == 1 and not plan.spare
    count = len(plan.steps) if is_last else fitting((step.cost for step in plan.steps[:-1]), budget)
    # An edit or a new checkpoint may have come to use a blob since the plan was made.
    index = ThreadIndex(conn, thread_id, only=staying if any(step.blobs for step in plan.steps[:count]) else ())
    if not (plan.is_secured or is_last):
        marks.secure(conn, thread_id, going)
    with marks.kept(conn, thread_id, going) if is_last and not plan.is_secured else nullcontext():
        removed = _take(index, plan.steps[:count], parents) if count else Removed()
    plan, size = replace(plan, steps=plan.steps[count:], parents=parents, is_secured=True), 0
    if is_last or not count:
        spare = list(plan.spare.items())
        taken = len(spare) if is_last else fitting((size + batches.ROW_BYTES for _, size in spare), budget)
        candidates = dict(spare[:taken]) | (plan.postponed if is_last else {})
        unused = candidates.keys() - usage.pieces_in_use(conn, thread_id) if candidates else set()
        piece_queries.remove(conn, thread_id, unused)
        size += sum(map(candidates.pop, unused))
        plan = replace(plan, spare=dict(spare[taken:]), postponed=plan.postponed | candidates)
    if is_last:
        size += _trim_transcripts(index, staying, dry_run=False)
    return plan, removed + Removed(bytes=size)


def _take(index: ThreadIndex, steps: list[_Step], parents: dict[Address, Address | None]) -> Removed:
    """Carry out these steps, and note the changes in `parents`."""
    for bypass, run in groupby(steps, lambda step: step.bypass):
        skipped = [step.address for step in run][::-1]
        if bypass is not None and (onto := parents[skipped[0]]) is not None:
            carried_writes.bypass(index.conn, onto, skipped, *bypass)
            parents[bypass.child] = onto
    gone = {step.address for step in steps}
    for address in gone:
        del parents[address]
    orphans = [address for address, parent in parents.items() if parent in gone]
    parents |= dict.fromkeys(orphans)
    removal.remove_rows(index, gone, orphans)
    blobs = {key: size for step in steps for key, size in step.blobs.items()}
    in_use = blobs.keys() & set[BlobKey]().union(*(entry.blobs for entry in index.checkpoints.values()))
    index.conn.backend.remove_blobs(index.thread_id, blobs.keys() - in_use)
    size = sum(step.bytes for step in steps) - sum(blobs[key] for key in in_use)
    return Removed(0, len(steps), sum(step.writes for step in steps), size)


def prune_thread(
    db: Database,
    thread_id: str,
    keep_last: int,
    *,
    dry_run: bool = False,
    serializer: "Serializer | None" = None,
    may_fold: bool = True,
    while_true: Callable[[Connection], bool] | None = None,
    pacer: batches.Pacer | None = None,
) -> Removed:
    """`while_true` is asked before each batch. Work on many threads shares a `pacer`, or many short transactions in a
    row would keep other writers out.
    """
    pace = pacer or batches.Pacer(db)

    def planned(conn: Connection) -> _Plan:
        return _plan(conn, thread_id, keep_last, serializer, may_fold)

    def batch(conn: Connection) -> tuple[_Plan, Removed] | None:
        threads.lock_for_update(db, conn, thread_id)
        if while_true is not None and not while_true(conn):
            return replace(plan, steps=[], folds=()), Removed()
        current = planned(conn) if spoiled >= _HOPEFUL_PLANS else plan
        if additions := [*current.earlier, *current.folds]:
            if not _still_holds(current, thread_index.parents_in(conn, thread_id)):
                return None
            for addition in additions:
                stubs.store(conn, addition)
            return replace(current, earlier=()), Removed()
        return _batch(conn, thread_id, current, pace.budget) if current.steps else (current, Removed())

    plan = db.snapshot(planned)
    if dry_run:
        return plan.total
    total, spoiled = Removed(), 0
    while plan.steps or plan.folds:
        if (done := pace.write(batch)) is None:
            plan, spoiled = db.snapshot(planned), spoiled + 1
        elif done[0].folds:
            may_fold = False
            plan = db.snapshot(planned)
        else:
            plan, total, spoiled = done[0], total + done[1], 0
    return replace(total, kept=plan.total.kept)
