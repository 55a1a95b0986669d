"""`copy_threads` beside a loop through the official savers."""

import itertools
from typing import Any

from benchmarks.savers import Contender
from benchmarks.workloads import timed
from langgraph_compat import copy_threads
from tests.support import official_saver, run_sql
from tests.support.agents import converse, stock_agent


def official_loop(source: str, target: str) -> None:
    """What a user writes without this library, at its best: only changed channels are passed as new."""
    with official_saver(source, setup=False) as reader, official_saver(target) as writer:
        stored: dict[Any, Any] = {}
        for found in reversed(list(reader.list(None))):
            where = found.config["configurable"]
            thread = {"thread_id": where["thread_id"], "checkpoint_ns": where["checkpoint_ns"]}
            versions, before = found.checkpoint["channel_versions"], stored.get(where["thread_id"], {})
            stored[where["thread_id"]] = versions
            new = {channel: version for channel, version in versions.items() if before.get(channel) != version}
            config = writer.put(found.parent_config or {"configurable": thread}, found.checkpoint, found.metadata, new)
            for task_id, writes in itertools.groupby(found.pending_writes, lambda write: write[0]):
                writer.put_writes(config, [write[1:] for write in writes], task_id)


def one_turn_threads(contender: Contender, threads: int) -> float:
    source, target = contender.source, contender.target
    with official_saver(source) as saver:
        agent = stock_agent(saver)
        for thread in range(threads):
            converse(agent, 1, str(thread))
    count = "SELECT count(*) FROM checkpoints"
    expected = run_sql(source, count)

    def copy() -> bool:
        if contender.name == "official":
            official_loop(source, target)
        else:
            copy_threads(source, target, layout=contender.name)
        return run_sql(target, count) == expected

    return timed(copy)
