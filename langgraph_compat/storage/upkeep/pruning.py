"""Keeping a thread's last checkpoints, and all that their state is read from."""

from bisect import bisect_left

from langgraph_compat.storage.link import Link
from langgraph_compat.storage.store import Store
from langgraph_compat.storage.upkeep import removal, threads
from langgraph_compat.storage.upkeep.dependence import Dependence
from langgraph_compat.storage.upkeep.outline import Outline
from langgraph_compat.storage.upkeep.removal import Removed
from langgraph_compat.wire.records import Address

# Checkpoints per transaction, which is how long the thread's writers (on SQLite, all writers) wait.
BATCH = 1000


def _caller(outline: Outline, address: Address) -> Address | None:
    """The root checkpoint under which a subgraph's checkpoint was made."""
    parents = outline.checkpoints[address].metadata.get("parents")
    root_id = parents.get("") if isinstance(parents, dict) else None
    return Address(address.thread_id, "", root_id) if isinstance(root_id, str) else None


def doomed(outline: Outline, keep_last: int) -> list[Address]:
    """In an order in which stopping early leaves each remaining checkpoint whole: subgraphs, then newest first."""
    dependence, namespaces = Dependence(outline), outline.by_namespace()
    latest_roots = namespaces.pop("", [])[-keep_last:]
    roots = dependence.with_ancestors(latest_roots)
    kept: list[Address] = []
    for namespace, addresses in namespaces.items():
        if ":" in namespace:
            # One call of a subgraph. A caller that is not stored yet is still running.
            callers = {_caller(outline, address) for address in addresses}
            if all(caller in outline.checkpoints and caller not in roots for caller in callers):
                continue
        else:
            # A subgraph with its own memory: replaying a kept root starts from the state that it had then.
            for root in latest_roots:
                earlier = bisect_left(addresses, root.checkpoint_id, key=lambda address: address.checkpoint_id)
                if earlier and _caller(outline, addresses[earlier - 1]):
                    kept.append(addresses[earlier - 1])
        kept += addresses[-keep_last:]
    staying = roots | dependence.with_ancestors(kept)
    return [address for address in reversed(outline.checkpoints) if address not in staying]


def prune_thread(store: Store, thread_id: str, keep_last: int, *, dry_run: bool = False) -> Removed:
    def preview(link: Link) -> Removed:
        outline = Outline(link, thread_id)
        return removal.remove(outline, doomed(outline, keep_last), dry_run=True)

    def batch(link: Link) -> Removed:
        threads.take(store, link, thread_id)
        outline = Outline(link, thread_id)
        return removal.remove(outline, doomed(outline, keep_last)[:BATCH])

    if dry_run:
        return store.snapshot(preview)
    total = removed = store.write(batch)
    while removed.checkpoints == BATCH:
        total += (removed := store.write(batch))
    return total
