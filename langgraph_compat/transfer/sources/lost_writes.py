"""Threads whose source has deleted the checkpoints that a `DeltaChannel` was built from."""

from dataclasses import replace

from langgraph_compat.transfer.sources.base import SourceThread
from langgraph_compat.wire.records import DELTA_COUNTERS, Address, Checkpoint, CheckpointRecord, updates_in


def uncount(thread: SourceThread) -> None:
    """Take the writes that are gone out of LangGraph's counters, and say so. Parents come before their children.

    The source goes on without those writes. Our saver would take counters that include them for damage.
    """
    lost: dict[Address, dict[str, int]] = {}
    for place, record in enumerate(thread.items):
        if not isinstance(record, CheckpointRecord) or not isinstance(record.checkpoint, Checkpoint):
            continue
        counters = record.metadata.get(DELTA_COUNTERS)
        counted = {name: updates_in(record.metadata, name) for name in counters} if isinstance(counters, dict) else {}
        inherited = lost.get(record.address._replace(checkpoint_id=record.parent_id or ""), counted)
        lost[record.address] = gone = {
            name: min(count, counted[name])
            for name, count in inherited.items()
            if count and counted.get(name) and name not in record.checkpoint.channel_values
        }
        if gone and isinstance(counters, dict):
            left = {name: [counted[name] - count, *counters[name][1:]] for name, count in gone.items()}
            thread.items[place] = replace(record, metadata=record.metadata | {DELTA_COUNTERS: counters | left})
            thread.notes += (
                f"the source had deleted the writes of a DeltaChannel, {name!r}, which lacks them there as in the copy"
                for name in gone
            )
