"""Which checkpoints stay when a thread is pruned, and why.

Every checkpoint that stays is an original and reads as before. A DeltaChannel is read from its last snapshot and the
writes since, so the snapshot's checkpoint stays, and the writes are gathered on as few ancestors as can hold them.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

from langgraph_compat.db import remnants
from langgraph_compat.maintenance import carried_writes
from langgraph_compat.maintenance.carried_writes import WriteKey
from langgraph_compat.maintenance.removal import Kept, Reason
from langgraph_compat.reader.thread_index import AncestorDependencies, ThreadIndex
from langgraph_compat.wire import ids
from langgraph_compat.wire.records import CONVERSATION, TASKS, Address, updates_in

# LangGraph.js reads a history one checkpoint at a time, and would miss writes that move meanwhile.
JS_QUIET_SECONDS = 3600


class Bypass(NamedTuple):
    """For a checkpoint that goes: the one below it that stays, and the channels whose writes that one needs."""

    child: Address
    channels: frozenset[str]


def _caller(index: ThreadIndex, address: Address) -> Address | None:
    """The root checkpoint under which a subgraph's checkpoint was made."""
    parents = index.checkpoints[address].metadata.get("parents")
    root_id = parents.get("") if isinstance(parents, dict) else None
    return Address(address.thread_id, "", root_id) if isinstance(root_id, str) else None


class Survivors:
    def __init__(self, index: ThreadIndex, dependencies: AncestorDependencies) -> None:
        self._index, self._dependencies = index, dependencies
        # With None for those that were asked for.
        self.staying: dict[Address, tuple[Reason, str | None] | None] = {}
        self.bypasses: dict[Address, Bypass] = {}
        # Every ancestor of one that stays.
        self.ancestors: set[Address] = set()
        self._branches = Counter[Address]()
        self._unchecked: list[Address] = []
        self._needs: dict[Address, frozenset[str]] = {}
        self.wanted: set[Address] = set()
        self._is_live_in_js: bool | None = None
        self._remnants = cache(partial(remnants.find, index.conn, index.thread_id))

    def choose(self, keep_last: int) -> None:
        index = self._index
        namespaces = index.by_namespace()
        roots = [
            address for address in namespaces.pop("", []) if CONVERSATION not in index.checkpoints[address].metadata
        ]
        self._keep(latest_roots := roots[-keep_last:], None)
        kept: list[Address] = []
        for namespace, addresses in namespaces.items():
            if ":" in namespace:
                # One call of a subgraph. A caller that is not stored yet is still running.
                callers = {_caller(index, address) for address in addresses}
                if all(caller in index.checkpoints and caller not in self.staying for caller in callers):
                    continue
            else:
                # A subgraph with its own memory: replaying a kept root starts from the state that it had then.
                for root in latest_roots:
                    earlier = bisect_left(addresses, root.checkpoint_id, key=lambda address: address.checkpoint_id)
                    if earlier and _caller(index, addresses[earlier - 1]):
                        kept.append(addresses[earlier - 1])
            kept += addresses[-keep_last:]
        self._keep(kept, ("subgraph", None))

    def starts(self) -> Iterator[tuple[Address, frozenset[str], list[Address]]]:
        """Each wanted checkpoint that is read from unwanted ones: with the channels, and those ancestors that stay."""
        for address in sorted(self.wanted):
            parent, ancestors = self._dependencies.parent(address), dict[Address, None]()
            if parent in self.wanted or not (needs := self._needs.get(address)) or self._may_be_read_by_js(address):
                continue
            while parent is not None and parent not in ancestors and parent not in self.wanted:
                ancestors[parent] = None
                parent = self._dependencies.parent(parent)
            if staying := [ancestor for ancestor in ancestors if ancestor in self.staying]:
                yield address, needs, staying

    @property
    def report(self) -> tuple[Kept, ...]:
        counts = Counter(filter(None, self.staying.values()))
        return Kept.merged(Kept(reason, channel, count) for (reason, channel), count in counts.items())

    def _keep(self, wanted: list[Address], why: tuple[Reason, None] | None) -> None:
        self.wanted.update(wanted)
        for address in dict.fromkeys(wanted):
            self.staying[address] = why
            self._unchecked.append(address)
            while address not in self.ancestors:
                self.ancestors.add(address)
                if (parent := self._dependencies.parent(address)) is None:
                    break
                self._branches[address := parent] += 1
        while self._unchecked:
            self._provide_for(self._unchecked.pop())

    def _stay(self, address: Address, reason: Reason, channel: str | None) -> None:
        if address not in self.staying:
            self.staying[address] = reason, channel
            self._unchecked.append(address)

    def _provide_for(self, child: Address) -> None:
        """Keep what a checkpoint that stays is read from, as far as the next one that stays."""
        dependencies = self._dependencies
        if (parent := dependencies.parent(child)) is None:
            return
        needs = self._needs[child] = dependencies.rebuilt_channels(child) | self._needs.get(child, frozenset())
        # An ancestor's own Sends are no reason to keep its parent, or a thread of Sends could never be pruned.
        # One that is linked to another ancestor instead would take that one's Sends.
        if dependencies.shape(child).borrows_sends and (
            needs or (child in self.wanted and TASKS in self._index.writes[parent])
        ):
            self._stay(parent, "sends", None)
        if not needs:
            return
        between, top = self._walk(child, needs)
        if between:
            self._gather(top, between, child, needs)
        # What its descendants need may not show in a checkpoint itself.
        above = next((address for address in reversed(between) if address in self.staying), top)
        if above is not None:
            inherited = needs - dependencies.stored_channels(above, needs)
            if not inherited <= self._needs.get(above, frozenset()):
                self._needs[above] = inherited | self._needs.get(above, frozenset())
                self._unchecked.append(above)

    def _walk(self, child: Address, needs: frozenset[str]) -> tuple[list[Address], Address | None]:
        """The ancestors that may go, oldest first, and the one above them that stays."""
        dependencies, between = self._dependencies, list[Address]()
        while (parent := dependencies.parent(child)) is not None and parent not in self.staying:
            if stored := dependencies.stored_channels(parent, needs):
                self._stay(parent, "snapshot", min(stored))
            elif self._branches[parent] > 1:
                self._stay(parent, "fork", min(needs))
            elif parent >= child or dependencies.is_uncertain(parent) or self._is_remnant(child):
                self._stay(parent, "unmovable", min(needs))
            else:
                between.append(child := parent)
                continue
            break
        return between[::-1], parent

    def _is_remnant(self, address: Address) -> bool:
        """Whether the official prune cut its history. Writes that moved across the gap could hide it."""
        return address.checkpoint_id in self._remnants(address.namespace)

    def _gather(self, top: Address | None, between: list[Address], child: Address, needs: frozenset[str]) -> None:
        """Each checkpoint's writes go to the nearest ancestor that stays, or else it stays itself.

        An ancestor takes only channels that it has writes to already. LangGraph snapshots those when it forks from
        there, so a fork that is under way cannot come to read the writes that move.
        """
        entries = self._index.checkpoints
        keys = carried_writes.keys_at(self._index.conn, [*filter(None, [top]), *between])
        has_room = top is not None and top not in self.wanted and self._branches[top] == 1
        accepted = _accepted(keys[top.checkpoint_id]) if top and has_room else set()
        is_linked, skipped = top is not None, list[Address]()
        is_pinned = self._may_be_read_by_js(child)
        for address, following in pairwise([*between, child]):
            writes = [key for key in keys[address.checkpoint_id] if key.channel in needs]
            written = {key.channel for key in writes}
            before, after = entries[address].metadata, entries[following].metadata
            # A lost write must go on showing, and parallel writes without paths have no order that all readers share.
            lost = {name for name in needs - written if updates_in(after, name) > updates_in(before, name)}
            is_unordered = len({key.task_id for key in writes if not key.task_path and not key.is_carried}) > 1
            self.bypasses.pop(address, None)
            if is_pinned:
                self._stay(address, "javascript", min(needs))
            elif lost or is_unordered:
                self._stay(address, "unmovable", min(lost or written))
            elif written - accepted:
                self._stay(address, "writes", min(written - accepted))
            else:
                skipped += [address] if is_linked else []
                continue
            # This one's own turn comes next, and settles the checkpoints above it.
            accepted, is_linked, skipped = _accepted(keys[address.checkpoint_id]), True, []
        self.bypasses.update(dict.fromkeys(skipped, Bypass(child, needs)))

    def _may_be_read_by_js(self, child: Address) -> bool:
        if self._is_live_in_js is None:
            since, shape = time.time() - JS_QUIET_SECONDS, self._dependencies.shape
            recent = (a for a in self._index.checkpoints if (ids.time_of(a.checkpoint_id) or 0) > since)
            self._is_live_in_js = shape(child).is_js and any(shape(address).is_by_stock_js for address in recent)
        return self._is_live_in_js


def _accepted(keys: list[WriteKey]) -> set[str]:
    return {key.channel for key in keys} - {key.channel for key in keys if not key.sorts_before_carried}
