"""Every workload, with its size and its goals. A goal is a ratio to the official saver in the same run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from benchmarks import agents, copying, messages, workloads
from benchmarks.measuring import DATABASES
from benchmarks.savers import Contender, Lent
from tests.support.agents import PROVIDERS, deep_agent

LAYOUTS = ("python", "compact")


class Goals(NamedTuple):
    python_sqlite: float = 0
    compact_sqlite: float = 0
    python_postgres: float = 0
    compact_postgres: float = 0

    def of(self, kind: str, layout: str) -> float:
        return getattr(self, f"{layout}_{kind}")


NO_GOALS, NO_SLOWER = Goals(), Goals(1, 1, 1, 1)


@dataclass(frozen=True)
class Workload:
    # `size` fills the braces.
    title: str
    run: Callable[[Contender, int], float]
    size: int
    faster: Goals = NO_SLOWER
    smaller: Goals = NO_GOALS
    databases: tuple[str, ...] = DATABASES
    layouts: tuple[str, ...] = LAYOUTS
    encrypted: bool = False
    lent: Lent = None
    # Milliseconds added to each round trip to Postgres.
    distance: int = 0
    is_long: bool = False
    copies: bool = False
    in_memory: bool = False

    @property
    def times_a_graph(self) -> bool:
        return not (self.copies or self.in_memory)


HEADLINE = {
    "agent": Workload(
        "create_agent, {} turns",
        agents.long_thread,
        80,
        faster=Goals(1.4, 1.7, 2.5, 3.2),
        smaller=Goals(compact_sqlite=73, compact_postgres=28),
    ),
    "short-threads": Workload(
        "{} threads of 3 turns",
        agents.short_threads,
        50,
        faster=Goals(1, 1, 1.2, 1.2),
        smaller=Goals(compact_sqlite=3, compact_postgres=2.5),
    ),
    "deepagents": Workload(
        "deepagents, {} turns",
        partial(agents.long_thread, build=deep_agent),
        40,
        faster=Goals(1.05, 1, 1.15, 1.1),
        smaller=Goals(compact_sqlite=1.4, compact_postgres=1.1),
    ),
    "async-users": Workload(
        "16 async users, {} turns each",
        agents.async_users,
        10,
        faster=Goals(1.2, 1.2, 1.6, 1.5),
        smaller=Goals(compact_sqlite=5, compact_postgres=3.5),
    ),
    "chat": Workload("chat, {} turns, sync", workloads.chat, 200, faster=Goals(1.45, 2, 2.5, 3)),
}

LENT = {
    "lent-connection": Workload("lent connection, {} threads of 3 turns", agents.short_threads, 25, lent="connection"),
    "lent-pool": Workload(
        "lent pool, {} threads of 3 turns", agents.short_threads, 25, lent="pool", databases=("postgres",)
    ),
    "lent-async-connection": Workload(
        "lent async connection, 16 users of {} turns", agents.async_users, 5, lent="connection"
    ),
    "lent-async-pool": Workload(
        "lent async pool, 16 users of {} turns", agents.async_users, 5, lent="pool", databases=("postgres",)
    ),
}

CODEC = {
    f"codec-{provider}-{action}": Workload(
        f"{provider} messages, {{}} {action}s in memory",
        partial(messages.codec, provider=provider, reading=action == "read"),
        200,
        databases=("sqlite",),
        layouts=("python",),
        in_memory=True,
    )
    for provider in PROVIDERS
    for action in ("write", "read")
}

OTHERS = {
    "agent-openai": Workload("create_agent, OpenAI, {} turns", partial(agents.long_thread, provider="openai"), 80),
    "agent-gemini": Workload("create_agent, Gemini, {} turns", partial(agents.long_thread, provider="gemini"), 80),
    "agent-encrypted": Workload("create_agent, encrypted, {} turns", agents.long_thread, 80, encrypted=True),
    "agent-new-savers": Workload("create_agent, new saver each of {} turns", agents.new_savers, 40),
    "copy": Workload(
        "copy of {} one-turn threads", copying.one_turn_threads, 100, faster=Goals(3, 3, 3, 3), copies=True
    ),
    "chat-100": Workload("chat, {} turns", workloads.chat, 100),
    "chat-1000": Workload("chat, {:,} turns", workloads.chat, 1000, is_long=True),
    "chat-encrypted": Workload("chat, encrypted, {} turns", workloads.chat, 200, encrypted=True),
    "new-savers": Workload("chat, new saver each of {} turns", workloads.chat_with_new_savers, 200),
    "counter": Workload("counter loop, {} steps", workloads.counter, 500),
    "files": Workload("200 files, one edited in each of {} steps", workloads.files, 200),
    "trimmed": Workload("chat trimmed to 100 messages, {} turns", partial(workloads.chat, window=100), 200),
    "delta": Workload("chat in a DeltaChannel, {} turns", partial(workloads.chat, state=workloads.DeltaState), 200),
    "send": Workload("100-way Send, {} runs", workloads.fan_out, 10),
    "history": Workload("history of {} turns", workloads.history, 100),
    "concurrent": Workload("{} async threads (Postgres 4 ms away)", workloads.concurrent, 32, distance=4),
}

WORKLOADS = HEADLINE | LENT | CODEC | OTHERS
GROUPS = {"headline": HEADLINE, "lent": LENT, "codec": CODEC, "all": WORKLOADS}
