"""Threads that outgrow the cache or a page, and many waiting runs: `python -m benchmarks.cliffs`."""

import asyncio
import base64
import random
import time
from statistics import median
from typing import Any

from langchain_core.messages import HumanMessage

from benchmarks.measuring import DATABASES, fresh_database, isolated, machine, table
from benchmarks.savers import Contender
from langgraph_compat import SQLSaver
from tests.support import PostgresServer
from tests.support.graphs import chat_graph
from tests.support.savers import config, put


def image(seed: object, megabytes: float = 4.5) -> HumanMessage:
    data = base64.b64encode(random.Random(repr(seed)).randbytes(int(megabytes * 750_000))).decode()
    return HumanMessage([{"type": "image", "base64": data, "mime_type": "image/png"}])


def short_turns(contender: Contender, threads: int, images: int) -> list[float]:
    """CPU seconds and seconds for a short turn on a thread of this many images. The threads take theirs together."""

    async def run(graph: Any) -> list[float]:
        names, seconds = [config(f"{images}-{number}") for number in range(threads)], []
        for where in names:
            await graph.ainvoke({"messages": [image((where, number)) for number in range(images)]}, where)
        for _ in range(3):
            used, started = time.process_time(), time.perf_counter()
            await asyncio.gather(*(graph.ainvoke({"messages": ["And then?"]}, where) for where in names))
            seconds.append((time.process_time() - used, time.perf_counter() - started))
        return [median(each) / threads for each in zip(*seconds, strict=True)]

    async def opened() -> list[float]:
        async with contender.aopen() as saver:
            return await run(chat_graph(saver))

    return asyncio.run(opened())


def store_old_image(target: str, layout: str) -> None:
    with SQLSaver(target, layout=layout) as saver:
        large, parent = image(0, 5), None
        for number in range(80):
            parent = put(saver, {"messages": [large] if number < 70 else []}, parent)


def list_all(contender: Contender) -> int:
    with contender.open() as saver:
        return sum(1 for _ in saver.list(config()))


def waiting_runs(target: str, count: int) -> tuple[float, float]:
    """Seconds, and CPU seconds, for each of `count` turns that are sent to one thread at once."""

    async def run(graph: Any) -> None:
        await asyncio.gather(*(graph.ainvoke({"messages": ["Hello."]}, config(count)) for _ in range(count)))

    with SQLSaver(target, max_wait=600) as saver:
        saver.setup()
        started, used = time.perf_counter(), time.process_time()
        asyncio.run(run(chat_graph(saver)))
        return (time.perf_counter() - started) / count, (time.process_time() - used) / count


def main() -> None:
    turns, lists, queues = [], [], []
    with PostgresServer() as server:
        for kind in DATABASES:
            for threads, images in (1, 2), (1, 6), (1, 8), (1, 16), (8, 2):
                turns.append([kind, str(threads), f"{images * 4.5:g}"])
                for saver in "official", "compact":
                    with fresh_database(kind, server) as target:
                        (contender := Contender(saver, target)).setup()
                        (cpu, seconds), _ = isolated(short_turns, contender, threads, images)
                    turns[-1] += (f"{one * 1000 / (images * 4.5):.1f}" for one in (cpu, seconds))
            for layout in "python", "compact":
                with fresh_database(kind, server) as target:
                    isolated(store_old_image, target, layout)
                    lists.append([kind, layout, f"{isolated(list_all, Contender(layout, target))[1] / 1e6:.0f}"])
            for count in 10, 100:
                with fresh_database(kind, server) as target:
                    times, memory = isolated(waiting_runs, target, count)
                queues.append([kind, str(count), *(f"{one * 1000:.0f}" for one in times), f"{memory / 1e6:.0f}"])
    print(machine(), end="\n\n")
    costs = [f"{saver}: {unit} for each MB" for saver in ("official", "compact") for unit in ("CPU ms", "ms")]
    print(table(["database", "threads", "MB in each", *costs], turns), end="\n\n")
    print(table(["database", "layout", "peak memory of `list`: MB"], lists), end="\n\n")
    print(table(["database", "turns sent at once", "ms for each", "CPU ms for each", "peak memory: MB"], queues))


if __name__ == "__main__":
    main()
