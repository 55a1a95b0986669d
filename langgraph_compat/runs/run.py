"""`Run`: one call of `invoke`, `stream` or `update_state`, from before it reads its thread until its last save."""

import asyncio
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, Protocol

from langchain_core.runnables.config import var_child_runnable_config

from langgraph_compat._util import threads_in_use
from langgraph_compat.db.claims import Kind
from langgraph_compat.serde import upstream
from langgraph_compat.wire import ids

if TYPE_CHECKING:
    from langgraph_compat.db.database import Database
    from langgraph_compat.runs.claim import ThreadClaim
    from langgraph_compat.runs.resumes import Pause
    from langgraph_compat.runs.turn import Turn

# The key of `config["configurable"]` that has the run's token. LangGraph keeps this prefix out of metadata and events.
KEY = "__pregel_compat_run"
# Seconds for which a run must have had no work under way to count as at rest. A finished node's save starts in them.
_SETTLING = 0.05
# Seconds after which a stream whose reading task has ended counts as dropped. Some readers use a task for each chunk.
_DESERTED_AFTER = 1.0

open_runs: dict[str, "Run"] = {}
# A generator runs in its consumer's context, so this has the tokens of the streams that the context is reading.
_reading: ContextVar[frozenset[str]] = ContextVar("langgraph_compat_streams", default=frozenset())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=open_runs.clear)
    os.register_at_fork(after_in_child=threads_in_use.clear)


class MustWait(BaseException):
    """Another run has the thread. It unwinds to LangGraph's loop, which waits and then reads again.

    So no wrapper of the saver holds its lock or its worker thread meanwhile, and `except Exception` lets it pass.
    """


class Loop(Protocol):
    """What a run needs of LangGraph's loop."""

    def unfinished(self) -> list[Any]:
        """The futures of its nodes and saves that are under way."""

    def save_now(self) -> None:
        """Start the saves that it would make at its end."""

    def node_names(self) -> Mapping[str, Any]: ...

    def step(self) -> str:
        """The id of the checkpoint whose nodes are under way."""


def step_of(config: Mapping[str, Any] | None) -> str | None:
    """For a node's config, the root graph's checkpoint at which the node was started."""
    given = (config or {}).get("configurable") or {}
    return (given.get("checkpoint_map") or {}).get("") if upstream.TASK_ID_KEY in given else None


def run_of(config: Mapping[str, Any] | None) -> "Run | None":
    """A node's config belongs to the run only during the node's step. Work that outlives that is on its own."""
    run = open_runs.get(((config or {}).get("configurable") or {}).get(KEY, ""))
    return run if run is not None and run.is_in(step_of(config)) else None


def _caller() -> tuple[int, object]:
    try:
        return threading.get_ident(), asyncio.current_task()
    except RuntimeError:
        return threading.get_ident(), None


class Run:
    """It exists for any saver, and has a `claim` only if one of ours is asked for its thread."""

    def __init__(self, kind: Kind, loop: Loop | None, answer: Any, config: Mapping[str, Any]) -> None:
        self.kind, self.loop, self.answer, self.run_id = kind, loop, answer, config.get("run_id") if loop else None
        # The run and the step of the node that calls.
        calling = config if run_of(config) else var_child_runnable_config.get()
        self.outer, self._outer_step = run_of(calling), step_of(calling)
        # A `Command` with no answer. Like None as input, it starts the nodes that are due.
        self.is_command = False
        self.token, self.arrived = ids.mint(time.time_ns()), time.monotonic()
        # Hooks on an engine or a pool read the tenant from the caller's context variables.
        self.context = copy_context()
        # The event loop that drives it, if it is async.
        self.event_loop: asyncio.AbstractEventLoop | None = None
        self.claim: ThreadClaim | None = None
        self.turn: Turn | None = None
        # By thread id, the spare mark that its root checkpoints carry.
        self.spare_marks: dict[str, dict[str, Any]] = {}
        # True until its first read has got past the claim.
        self.is_reading = True
        # For a resume that has to wait: where the thread stood when it arrived.
        self.pause_before: Pause | None = None
        self._caller, self._streams = _caller(), _reading.get()
        # When its stream last gave a chunk, if the consumer has not asked for the next, and who that is.
        self._parked: tuple[float, tuple[int, object]] | None = None
        # When a node first raised an interrupt.
        self.paused_at: float | None = None
        # Until when its stream is held back, because a subgraph has paused and the root graph has not yet.
        self.held_until = 0.0
        # When its stream showed an interrupt, or its caller dropped it. A later resume follows it, and is no rival.
        self.left_at: float | None = None
        self._at_rest_since: float | None = None
        self._handing_over = threading.RLock()
        open_runs[self.token] = self

    def close(self) -> None:
        open_runs.pop(self.token, None)
        threads_in_use.pop(self.token, None)

    def is_in(self, step: str | None) -> bool:
        return step is None or self.loop is None or step == self.loop.step()

    def claim_on(self, db: "Database", thread_id: str) -> "ThreadClaim | None":
        """A node may use another thread, or another saver, under the same config."""
        claim = self.claim
        return claim if claim and claim.thread_id == thread_id and claim.db.identity is db.identity else None

    def outer_runs(self) -> Iterator["Run"]:
        """The runs whose nodes may be waiting for this one."""
        if (outer := self.outer) and outer.is_in(self._outer_step) and not (outer.claim and outer.claim.is_ending):
            yield outer
            yield from outer.outer_runs()

    def note_interrupt(self) -> None:
        self.paused_at = self.paused_at or time.monotonic()
        if self._parked:
            self.left_at = self.left_at or self.paused_at

    def note_result(self) -> None:
        """A node has finished. An answer that arrived while it worked may repeat the answer that started it."""
        if self.kind == "resume" and self.left_at:
            self.left_at = time.monotonic()

    def note_dropped(self) -> None:
        self.left_at = self.left_at or (self._parked[0] if self._parked else time.monotonic())

    def was_left_before(self, other: "Run") -> bool:
        return self.left_at is not None and self.left_at < other.arrived

    def park(self) -> None:
        """The stream is about to give its consumer a chunk, and goes on only when it is asked for the next."""
        if self.token not in (tokens := _reading.get()):
            _reading.set(frozenset(open_runs.keys() & tokens | {self.token}))
        self._parked = time.monotonic(), _caller()
        if self.paused_at:
            self.left_at = self.left_at or self._parked[0]

    def unpark(self) -> None:
        with self._handing_over:
            self._parked = self._at_rest_since = None

    def is_idle_for(self, seconds: float) -> bool:
        """Whether nobody has read its stream for this long, and nothing of it is under way."""
        parked = self._parked
        return bool(parked and time.monotonic() - parked[0] > seconds and self.loop and not self.loop.unfinished())

    def is_deserted(self) -> bool:
        """A server leaves a stream to the garbage collector when its client disconnects."""
        task = parked[1][1] if (parked := self._parked) else None
        return isinstance(task, asyncio.Task) and task.done() and self.is_idle_for(_DESERTED_AFTER)

    def gives_way_to(self, other: "Run") -> bool:
        """Whether `other` might wait for ever for this parked stream: it is the consumer, or answers the interrupt."""
        if (parked := self._parked) is None:
            return False
        is_consumer = parked[1] == other._caller and self.token in other._streams
        return is_consumer or self.is_deserted() or (self.paused_at is not None and self.paused_at < other.arrived)

    def is_held_up_by(self, other: "Run") -> bool:
        """Whether it needs its event loop to end, and `other` is a sync call that blocks that loop."""
        task = other._caller[1]
        is_blocked = other.event_loop is None and isinstance(task, asyncio.Task) and task.get_loop() is self.event_loop
        return is_blocked and not (self.gives_way_to(other) and self.loop and not self.loop.unfinished())

    def try_hand_over(self, other: "Run") -> bool:
        """Whether all of its work is saved, in which case it starts no more. Ask again until it is."""
        with self._handing_over:
            if self.claim is None or self.loop is None or not self.gives_way_to(other) or self.loop.unfinished():
                self._at_rest_since = None
                return False
            self._at_rest_since = self._at_rest_since or time.monotonic()
            if time.monotonic() - self._at_rest_since < _SETTLING:
                return False
            self.loop.save_now()
            if self.loop.unfinished():
                return False
            self.claim.is_lost = True
            return True
