"""The messages that a summary or a trim took out of the state, as against those that were deleted on purpose."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from itertools import takewhile

import msgpack

from langgraph_compat.errors import DamagedDataError
from langgraph_compat.thread.branch import Branch, Held, identities
from langgraph_compat.thread.messages import MESSAGES, ROOT, MessageEntry, update_of
from langgraph_compat.wire.records import CONVERSATION
from langgraph_compat.wire.triggers import NULL_TASK


def _opening(entries: list[MessageEntry]) -> list[MessageEntry]:
    """The entries up to the second that is no system message. A trim always changes these."""
    spoken = (at for at, entry in enumerate(entries) if not entry.is_system)
    next(spoken, None)
    return entries[: next(spoken, len(entries)) + 1]


def _shared(entries: list[MessageEntry], others: list[MessageEntry]) -> list[bool]:
    """Whether each entry is among the others. A snapshot can give an id to a message that had none."""
    keys, own = {other.key for other in others} - {None}, {entry.key for entry in entries} - {None}
    has_unnamed = any(entry.key is None for entry in entries)
    unmatched = (other for other in others if other.key is None or (has_unnamed and other.key not in own))
    rest, found = Counter((other.content_key, other.key is None) for other in unmatched), []
    for entry in reversed(entries):
        is_shared = entry.key in keys
        # Equal content makes two messages one only if either has no id.
        for is_unnamed in () if is_shared or not rest else (True, False) if entry.key is None else (True,):
            if is_shared := rest[entry.content_key, is_unnamed] > 0:
                rest[entry.content_key, is_unnamed] -= 1
                break
        found.append(is_shared)
    return found[::-1]


class Whole:
    """A branch's whole conversation. `held` starts as the current messages, and each `extend` adds earlier ones."""

    def __init__(self, branch: Branch, is_wanted: Callable[[list[MessageEntry]], bool] | None = None) -> None:
        """With `is_wanted`, `held` may lack what was trimmed from the states that it rejects, and few are read."""
        self._branch, self._is_wanted, current = branch, is_wanted, branch.entries(branch.end)
        self.held = [Held(*pair, branch.end) for pair in zip(current, identities(current), strict=True)]
        # When each message from a stub was first stored.
        self.times: dict[MessageEntry, str | None] = {}
        # Whether any step that was looked at deleted a message.
        self.has_deletions = False
        self._mark, self._is_removal = cache(self._mark_at), cache(self._is_removal_at)
        self._cuts = self._earlier()

    def extend(self) -> bool:
        """Add what the next older summaries or trims took out. False if there is no more.

        It adds at least an eighth, so that a caller may go through `held` after each call and still take linear time.
        """
        count, known = len(self.held), {held.entry.key for held in self.held}
        for spared, removed in self._cuts:
            front = _shared([held.entry for held in self.held[: len(spared) + 1]], spared)
            at = max((at + 1 for at, is_spared in enumerate(front) if is_spared), default=0)
            self.held[at:at] = [held for held in removed if held.entry.key is None or held.entry.key not in known]
            known.update(held.entry.key for held in removed)
            if len(self.held) > count + count // 8:
                break
        return len(self.held) > count

    def complete(self) -> list[Held]:
        while self.extend():
            pass
        return self.held

    @property
    def unsettled(self) -> int:
        """The number of entries at the start, among which `extend` may still put others."""
        entries = [held.entry for held in self.held]
        return max(len(_opening(entries)), next((at for at, entry in enumerate(entries) if entry.is_summary), 0))

    def _mark_at(self, place: int) -> tuple[list[Hashable], list[Hashable]]:
        entries = self._branch.entries(place)
        return identities(_opening(entries)), identities([entry for entry in entries if entry.is_summary])

    def _is_removal_at(self, place: int) -> bool:
        """Whether the step to this place is an `update_state` that removes messages."""
        branch = self._branch
        if branch.metadata[place].get("source") != "update":
            return False
        [(_, writes)] = branch.thread.writes(branch.namespace, [branch.ids[place - 1]], [branch.channel])
        updates = (update_of(branch.thread, branch.channel, write.value) for write in writes)
        return any(overwrites or any(entry.is_removal for entry in entries) for entries, overwrites in updates)

    def _is_unwanted(self, low: int, high: int) -> bool:
        """Whether only unwanted messages were trimmed between two places. A message in both rules out a clearing."""
        if self._is_wanted is None or self._mark(low)[1] != self._mark(high)[1]:
            return False
        before, later = self._branch.entries(low), {entry.key for entry in self._branch.entries(high)} - {None}
        return any(entry.key in later and not entry.is_system for entry in before) and not self._is_wanted(before)

    def _changes(self, floor: int, low: int, high: int) -> Iterator[int]:
        """Each place where the opening or summary changes or a caller removes, newest first and by bisection."""
        can_skip = self._mark(low) == self._mark(high) or self._is_unwanted(low, high)
        # A caller may clear the chat and then put messages back, which the two ends do not show.
        if can_skip and not any(map(self._is_removal, range(low + 1, high + 1))):
            return
        if high - low == 1:
            yield high
            return
        # Most threads change their opening only in their first steps, where the states are small.
        middle = min((low + high) // 2, high if len(self._mark(low)[0]) > 1 else low + max(4, low - floor))
        yield from self._changes(floor, middle, high)
        yield from self._changes(floor, low, middle)

    def _earlier(self) -> Iterator[tuple[list[MessageEntry], list[Held]]]:
        """For each summary or trim, newest first: the entries that it spared ahead of the others, and those others."""
        branch = self._branch
        stubs = branch.stubs if branch.channel in (MESSAGES, ROOT) else {}
        floor = max((place for place, name in enumerate(branch.ids) if name in stubs), default=0)
        for place in self._changes(floor, floor, branch.end):
            before, after = branch.entries(place - 1), branch.entries(place)
            if all(stays := _shared(before, after)):
                continue
            gone = [at for at, is_staying in enumerate(stays) if not is_staying]
            removed = self._compacted(place, before, after, gone)
            self.has_deletions |= removed != gone
            names = identities(before)
            if removed:
                yield before[: gone[0]], [Held(before[at], names[at], place - 1) for at in removed]
            elif not any(entry.is_summary for entry in after) and (
                any(before[at].is_summary for at in gone)
                or all(entry.is_system for entry, is_staying in zip(before, stays, strict=True) if is_staying)
            ):
                return  # clearing the chat, or deleting its summary, deletes all that came before
        if stub := stubs.get(branch.ids[floor]):
            ahead, removed_earlier = self._from_stub(stub)
            yield branch.entries(floor)[:ahead], removed_earlier

    def _compacted(
        self, place: int, before: list[MessageEntry], after: list[MessageEntry], gone: list[int]
    ) -> list[int]:
        """Those of a step's removals that stay in the conversation. docs/conversations.md states this rule."""
        is_old = _shared(after, before)
        if any(entry.is_summary and not old for entry, old in zip(after, is_old, strict=True)):
            return [] if all(before[at].is_summary for at in gone) else gone  # to reword a summary replaces it
        oldest = [at for offset, at in enumerate(gone) if at == gone[0] + offset]
        spared = sum(not entry.is_system for entry in before[: gone[0]])
        replacements = len(list(takewhile(lambda old: not old, is_old[gone[0] :])))
        is_trim = oldest[-1] < len(before) - 1 and spared <= (len(oldest) > 1) and replacements < len(oldest)
        return oldest if is_trim and not self._is_by_the_caller(place) else []

    def _is_by_the_caller(self, place: int) -> bool:
        """Whether the step to this place is an `update_state`, a run's input or the `update` of a `Command`."""
        branch = self._branch
        if branch.metadata[place].get("source") in ("update", "fork", "input") or branch.is_input(place - 1):
            return True
        [(_, writes)] = branch.thread.writes(branch.namespace, [branch.ids[place - 1]], [branch.channel])
        return any(write.task_id == NULL_TASK for write in writes)

    def _from_stub(self, stub: str) -> tuple[int, list[Held]]:
        thread = self._branch.thread
        [(_, writes)] = thread.writes("", [stub], [CONVERSATION])
        try:
            ahead, items = msgpack.unpackb(thread.raw(CONVERSATION, writes[0].value))
            self.times = {MessageEntry(data): time for time, data in items}
        except (IndexError, TypeError, ValueError):
            raise DamagedDataError(
                f"The earlier messages of thread {thread.thread_id!r}, a write of checkpoint {stub!r}, are missing or "
                "damaged. Restore them from a backup, or delete that checkpoint's row to go on without them."
            ) from None
        return ahead, [Held(entry, entry.key, -1) for entry in self.times]

    def packed(self, *, even_if_empty: bool) -> bytes | None:
        """What a stub stores of `held`: the messages that the state lacks, and the number of others ahead of them."""
        earlier = [held for held in self.held if held.until < self._branch.end]
        if not (earlier or even_if_empty):
            return None
        stored = [held for held in earlier if held.entry not in self.times]
        places = zip(stored, self._branch.first_places(stored, self.held), strict=True)
        times = self.times | {held.entry: self._branch.time(place) for held, place in places}
        ahead = self.held.index(earlier[0]) if earlier else 0
        return bytes(msgpack.packb([ahead, [[times[held.entry], held.entry.data] for held in earlier]]))
