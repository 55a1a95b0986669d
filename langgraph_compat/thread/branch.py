"""The checkpoints that lead to one checkpoint, and the first of them that holds each message."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from sqlalchemy import select

from langgraph_compat.db import sql
from langgraph_compat.db.remnants import PrunedError
from langgraph_compat.db.rows import metadata_of
from langgraph_compat.db.tables import Tables
from langgraph_compat.errors import DamagedDataError
from langgraph_compat.thread.messages import MessageEntry, checkpointed, update_of
from langgraph_compat.thread.thread import Thread
from langgraph_compat.wire.records import CONVERSATION, STUB, Address, Metadata, updates_in


def _ancestry(tables: Tables) -> Any:
    row = tables.checkpoints.c
    columns = row.checkpoint_id, row.parent_checkpoint_id, tables.dialect.as_text(row.metadata)
    return select(*columns).where(sql.in_namespace(tables.checkpoints))


def skips_steps(before: Metadata, after: Metadata) -> bool:
    """Whether steps ran between two checkpoints and stored nothing, as with `durability="exit"`."""
    first, second = before.get("step"), after.get("step")
    return not (isinstance(first, int) and isinstance(second, int) and second - first <= 1)


def identities(entries: Sequence[MessageEntry]) -> list[Hashable]:
    """A key for each entry: its id or, if it has none, its content and the number of equal entries so far."""
    counts, found = Counter[Hashable](), list[Hashable]()
    for entry in entries:
        if entry.id is None:
            counts[entry.content_key] += 1
        found.append(entry.key or (entry.content_key, counts[entry.content_key]))
    return found


def _inputs(entries: Iterable[MessageEntry]) -> Iterator[tuple[MessageEntry, str | None]]:
    """Each entry that may have come as an input with no id, with the id of the reply that it follows."""
    reply = None
    for entry in entries:
        if entry.kind == "ai":
            reply = entry.id
        elif entry.id is None or entry.kind == "human":
            yield entry, reply


def _later_ids(among: Sequence["Held"]) -> dict[Hashable, str | None]:
    """Each input's id by its content and the reply before it, and by its content alone if no other has that."""
    found: dict[Hashable, str | None] = {}
    for entry, reply in _inputs(held.entry for held in among):
        found[entry.content_key, reply] = entry.key
        found[entry.content_key] = None if entry.content_key in found else entry.key
    return found


class Held(NamedTuple):
    entry: MessageEntry
    identity: Hashable
    # The last place on the branch that holds it.
    until: int


class Branch:
    """A place is an index of `ids`, which are oldest first. The place `end` follows them, and holds `current`."""

    def __init__(self, thread: Thread, address: Address, channel: str, current: list[MessageEntry]) -> None:
        self.thread, self.namespace, self.channel, self._current = thread, address.namespace, channel, current
        rows = thread.conn.run(_ancestry, thread=thread.thread_id, ns=address.namespace)
        parents, metadata = {row[0]: row[1] for row in rows}, {row[0]: metadata_of(row[2]) for row in rows}
        line, at = dict[str, Metadata](), address.checkpoint_id
        while at in parents and at not in line and STUB not in metadata[at]:
            line[at], at = metadata[at], parents[at]
        self.ids, self.metadata, self.end = list(reversed(line)), [*reversed(line.values()), {}], len(line)
        # The id of each stub that holds earlier messages, by the id of the checkpoint that they belong to.
        self.stubs = {str(found[CONVERSATION]): stub for stub, found in metadata.items() if CONVERSATION in found}
        self._stored = lru_cache(maxsize=16)(self._read)

    def entries(self, place: int) -> list[MessageEntry]:
        return self._current if place == self.end else self._stored(place)

    def _read(self, place: int) -> list[MessageEntry]:
        record = self.thread.record(self.namespace, self.ids[place])
        try:
            return checkpointed(self.thread, record, self.channel) if record else []
        except PrunedError:
            return []

    def is_input(self, place: int) -> bool:
        """Whether the step after this place only applies a run's input."""
        return self.metadata[place].get("source") == "input" and not self.skips_to(place + 1)

    def skips_to(self, place: int) -> bool:
        return place < self.end and skips_steps(self.metadata[place - 1], self.metadata[place])

    def time(self, place: int) -> str | None:
        time = self.thread.checkpoint_time(self.namespace, self.ids[min(place, self.end - 1)])
        return time.isoformat() if time else None

    def first_places(self, wanted: Sequence[Held], among: Sequence[Held]) -> list[int]:
        """Writes are small and explain most messages. States are large, so they are read only for the rest."""
        if not wanted:
            return []
        held_at = partial(self._held_at, cache(partial(_later_ids, among)))
        high, span = max(held.until for held in wanted), 4 * len(wanted) + 16
        # A page's messages are close together, so the search starts at a checkpoint that has none of them yet.
        while (low := max(0, min(held.until for held in wanted) - span)) and not held_at(low).isdisjoint(
            held.identity for held in wanted
        ):
            span *= 4
        written, gaps = self._from_writes([held.entry for held in wanted], low, high)
        found = [min(written.get(at, high), held.until) for at, held in enumerate(wanted)]
        _bisect(held_at, [low, *gaps], {at: wanted[at].identity for at in written}, found)
        unexplained = {at: held.identity for at, held in enumerate(wanted) if at not in written}
        _bisect(held_at, list(range(low, high)), unexplained, found)
        return found

    def _from_writes(self, entries: list[MessageEntry], low: int, high: int) -> tuple[dict[int, int], list[int]]:
        """The places that the writes give, and the checkpoints whose state the stored writes may not explain."""
        by_id, by_content, gaps = dict[str, int](), defaultdict[Hashable, list[int]](list), []
        places = {name: at for at, name in enumerate(self.ids[low:high], low)}
        for name, writes in self.thread.writes(self.namespace, places, [self.channel]):
            following = places[name] + 1
            after = self.metadata[following]
            if self.skips_to(following) and not updates_in(after, self.channel):
                gaps.append(following)
            # A new input or a fork discards the writes that it finds.
            for write in () if after.get("source") in ("input", "fork") else writes:
                entries_written, overwrites = update_of(self.thread, self.channel, write.value)
                # A write that replaces the list repeats old messages, so it dates none.
                for entry in () if overwrites or any(e.is_removal for e in entries_written) else entries_written:
                    if entry.key is None:
                        by_content[entry.content_key].append(following)
                    else:
                        by_id[entry.key] = min(following, by_id.get(entry.key, following))
        found = {at: by_id[entry.key] for at, entry in enumerate(entries) if entry.key in by_id}
        # The reducer gives an id to a message that was written without one.
        alike = defaultdict[Hashable, list[int]](list)
        for at, entry in enumerate(entries if by_content else ()):
            if at not in found:
                alike[entry.content_key].append(at)
        for content_key, held in alike.items():
            if len(held) == len(by_content[content_key]):
                found |= zip(held, sorted(by_content[content_key]), strict=True)
        return found, sorted(gaps)

    def _held_at(self, later_ids: Callable[[], dict[Hashable, str | None]], place: int) -> set[Hashable]:
        """A DeltaChannel keeps an input with no id as it is, until a rewrite of the list gives it one."""
        try:
            entries = self.entries(place)
        except DamagedDataError:
            return set()  # a damaged ancestor affects only the time of a message
        inputs = () if all(entry.id for entry in entries) else _inputs(entries)
        unnamed = ((entry.content_key, reply) for entry, reply in inputs if entry.id is None)
        return {*identities(entries), *(later_ids().get(pair, later_ids().get(pair[0])) for pair in unnamed)}


def _bisect(
    held_at: Callable[[int], set[Hashable]], candidates: list[int], names: dict[int, Hashable], found: list[int]
) -> None:
    """Lower each place in `found` to the first of the candidates that holds its name."""
    names = {at: name for at, name in names.items() if candidates and found[at] > candidates[0]}
    if not names:
        return
    held = held_at(place := candidates[middle := len(candidates) // 2])
    present = {at: name for at, name in names.items() if name in held or found[at] <= place}
    del held
    for at in present:
        found[at] = min(found[at], place)
    _bisect(held_at, candidates[:middle], present, found)
    _bisect(held_at, candidates[middle + 1 :], {at: names[at] for at in names.keys() - present.keys()}, found)
