"""The hooks on LangGraph's loop, and every private name of it that this library uses. A test fails when one moves.

LangGraph tells a saver neither that a run starts nor that it ends. So the first saver that is made wraps the loop's
entry and exit, its step runner, and `bulk_update_state`. For a graph with another saver, the wrappers only pass on.
"""

import asyncio
import importlib.util
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any

from langgraph_compat.db.claims import Kind
from langgraph_compat.errors import CompatError, RefusedError, RunStoppedError
from langgraph_compat.runs import resumes
from langgraph_compat.runs.claim import ThreadClaim
from langgraph_compat.runs.run import KEY, MustWait, Run, run_of
from langgraph_compat.serde import upstream
from langgraph_compat.wire.records import ERROR, INTERRUPT, UNFINISHED_WRITES
from langgraph_compat.wire.triggers import RUN_FAILURE

# The attributes that the hooks use, by the method that sets them.
_LOOP_NAMES = {
    "__init__": ("input", "config", "checkpoint_config", "checkpointer", "nodes", "is_nested", "durability"),
    "__enter__": ("submit", "checkpoint", "checkpoint_pending_writes", "_suppress_interrupt"),
}
# Seconds in which a subgraph's interrupt reaches the root graph, unless a node catches it or a sibling is at work.
_RISES_IN = 1.0
_installing = threading.Lock()
# Releases that go on after their caller was cancelled. An event loop refers to its tasks only weakly.
_releases: set["asyncio.Task[None]"] = set()


class _Loop:
    def __init__(self, loop: Any) -> None:
        self._loop = loop

    def unfinished(self) -> list[Any]:
        futures = self._loop.submit.__self__.tasks.copy() if "submit" in vars(self._loop) else ()
        return [future for future in futures if not future.done()]

    def save_now(self) -> None:
        if self._loop.durability == "exit":
            self._loop._suppress_interrupt(None, None, None)
            self._loop.durability = "async"  # so that its real end saves nothing again

    def node_names(self) -> Mapping[str, Any]:
        return self._loop.nodes  # type: ignore[no-any-return]

    def step(self) -> str:
        return self._loop.checkpoint["id"]  # type: ignore[no-any-return]


def _begin(loop: Any) -> Run | None:
    """A subgraph's loop belongs to the run of its root."""
    if loop.is_nested or not loop.checkpointer:
        return None
    is_command = type(loop.input).__name__ == "Command"
    answer = getattr(loop.input, "resume", None) if is_command else None
    kind: Kind = "resume" if loop.input is None or answer is not None else "input"
    run = loop._compat_run = Run(kind, _Loop(loop), answer, loop.config)
    run.is_command = is_command and answer is None
    loop.config["configurable"][KEY] = loop.checkpoint_config["configurable"][KEY] = run.token
    return run


def _check_subgraph(loop: Any) -> None:
    run = run_of(loop.config)
    if run and run.claim and run.kind == "resume" and loop.config["configurable"].get(upstream.RESUMING_KEY):
        resumes.check_nodes(run.claim.thread_id, resumes.due_nodes(loop.checkpoint), loop.nodes)


def _retried(run: Run, call: Callable[[], Any]) -> Any:
    while True:
        try:
            return call()
        except MustWait:
            assert run.turn is not None
        time.sleep(run.turn.pause())


async def _aretried(run: Run, call: Callable[[], Awaitable[Any]]) -> Any:
    run.event_loop = asyncio.get_running_loop()
    while True:
        try:
            return await call()
        except MustWait:
            assert run.turn is not None
        await asyncio.sleep(run.turn.pause())


def _to_release(run: Run, error: BaseException | None) -> ThreadClaim | None:
    if run.claim is not None and run.claim.end(error):
        return run.claim
    run.close()
    return None


def _end(run: Run, error: BaseException | None) -> None:
    if claim := _to_release(run, error):
        try:
            run.context.copy().run(claim.db.call, claim.release)
        except asyncio.InvalidStateError:  # a dropped generator is finalized on the loop that the driver needs
            claim.release_in_a_thread()


async def _aend(run: Run, error: BaseException | None) -> None:
    async def release(claim: ThreadClaim) -> None:
        try:
            # A cancelled run leaves its loop before its saves have ended.
            while run.loop is not None and (unfinished := run.loop.unfinished()):
                await asyncio.wait(unfinished)
            await claim.db.acall(claim.release)
        except asyncio.CancelledError:  # the event loop is shutting down
            claim.release_in_a_thread()
            raise

    if claim := _to_release(run, error):
        try:
            task = asyncio.get_running_loop().create_task(release(claim), context=run.context.copy())
        except RuntimeError:  # finalized after its event loop has ended
            return claim.release_in_a_thread()
        _releases.add(task)
        task.add_done_callback(_releases.discard)
        await asyncio.shield(task)


def _raise_if_stopped(run: Run, error: BaseException | None) -> None:
    """At the root, a stop that came up from a subgraph is a plain error again."""
    if isinstance(error, _bubbling_stop()):
        raise RunStoppedError(*error.args) from None
    if error is None and run.claim is not None and run.claim.state == "interrupting":
        raise run.claim.reason_to_stop() or AssertionError


def _failure(run: Run, loop: Any, error: BaseException | None) -> tuple[Any, ...] | None:
    """What `put_writes` takes to store an error outside any task, as in a reducer. LangGraph stores none."""
    from langgraph.errors import GraphBubbleUp, GraphRecursionError

    is_failure = isinstance(error, Exception) and not isinstance(
        error, GraphBubbleUp | GraphRecursionError | CompatError
    )
    if not (is_failure and run.claim) or any(channel == ERROR for _, channel, _ in loop.checkpoint_pending_writes):
        return None
    where = {"checkpoint_id": loop.checkpoint["id"], "checkpoint_ns": "", KEY: run.token}
    return {"configurable": loop.config["configurable"] | where}, [(ERROR, repr(error))], RUN_FAILURE


def _enter(original: Any, loop: Any) -> Any:
    if (run := _begin(loop)) is None:
        entered = original(loop)
        _check_subgraph(loop)
        return entered
    try:
        return _retried(run, partial(original, loop))
    except BaseException as error:
        _end(run, error)
        raise


async def _aenter(original: Any, loop: Any) -> Any:
    if (run := _begin(loop)) is None:
        entered = await original(loop)
        _check_subgraph(loop)
        return entered
    try:
        return await _aretried(run, partial(original, loop))
    except BaseException as error:
        await _aend(run, error)
        raise


def _exit(original: Any, loop: Any, kind: Any, error: BaseException | None, traceback: Any) -> Any:
    if (run := vars(loop).pop("_compat_run", None)) is None:
        return original(loop, kind, error, traceback)
    try:
        is_handled = original(loop, kind, error, traceback)
        if not is_handled and (failure := _failure(run, loop, error)):
            with suppress(Exception):  # the run's own error is the one to report
                loop.checkpointer.put_writes(*failure)
    except BaseException as raised:
        _end(run, raised)
        raise
    _end(run, error := None if is_handled else error)
    _raise_if_stopped(run, error)
    return is_handled


async def _aexit(original: Any, loop: Any, kind: Any, error: BaseException | None, traceback: Any) -> Any:
    if (run := vars(loop).pop("_compat_run", None)) is None:
        return await original(loop, kind, error, traceback)
    try:
        is_handled = await original(loop, kind, error, traceback)
        if not is_handled and (failure := _failure(run, loop, error)):
            with suppress(Exception):
                await loop.checkpointer.aput_writes(*failure)
    except BaseException as raised:
        await _aend(run, raised)
        raise
    await _aend(run, error := None if is_handled else error)
    _raise_if_stopped(run, error)
    return is_handled


def _begin_update(config: Any) -> tuple[Run | None, Any]:
    """An update of a subgraph calls the method again, under the same run."""
    if not isinstance(config, Mapping) or ((outer := run_of(config)) and outer.kind == "update"):
        return None, config
    run = Run("update", None, None, config)
    return run, {**config, "configurable": {**config.get("configurable", {}), KEY: run.token}}


def _update(original: Any, graph: Any, config: Any, supersteps: Any) -> Any:
    run, config = _begin_update(config)
    if run is None:
        return original(graph, config, supersteps)
    try:
        updated = _retried(run, partial(original, graph, config, supersteps))
    except BaseException as error:
        _end(run, error)
        raise
    _end(run, None)
    return updated


async def _aupdate(original: Any, graph: Any, config: Any, supersteps: Any) -> Any:
    run, config = _begin_update(config)
    if run is None:
        return await original(graph, config, supersteps)
    try:
        updated = await _aretried(run, partial(original, graph, config, supersteps))
    except BaseException as error:
        await _aend(run, error)
        raise
    await _aend(run, None)
    return updated


@cache
def _bubbling_stop() -> type[RunStoppedError]:
    """LangGraph neither retries such an error nor stores it as a task's failure, and a tool node passes it on."""
    from langgraph.errors import GraphBubbleUp

    return type("RunStoppedError", (RunStoppedError, GraphBubbleUp), {})


class _Step:
    """Iterates over the runner's one step, which yields before its nodes start and whenever there is output.

    At each of those points, a root loop's stream hands its chunks to the consumer.
    """

    def __init__(self, claim: ThreadClaim, loop: Any, tasks: list[Any]) -> None:
        self._claim, self._loop, self._tasks = claim, loop, tasks
        self._yields = 0
        self._loaded = list(loop.checkpoint_pending_writes)
        self._last_write, self._results = self._loaded[-1:], 0
        self._is_paused = False
        # A subgraph that saves nothing would repeat its steps on a resume, so its parent stops after it instead.
        self._can_stop = not loop.is_nested or (loop.checkpointer is not None and loop.durability != "exit")
        self.points: Any = None

    def _stop_if_asked(self) -> None:
        if (self._can_stop or self._claim.is_lost) and (error := self._claim.reason_to_stop()):
            raise _bubbling_stop()(*error.args)

    def before_node(self) -> None:
        if self._can_stop and self._claim.needs_check:
            self._claim.db.call(self._claim.check)
        self._stop_if_asked()

    async def abefore_node(self) -> None:
        if self._can_stop and self._claim.needs_check:
            await self._claim.db.acall(self._claim.check)
        self._stop_if_asked()

    def _starts_nodes(self) -> bool:
        if not self._loop.is_nested:
            self._claim.run.unpark()
        self._yields += 1
        return self._yields == 2 and bool(self._tasks)

    def _yields_now(self) -> bool:
        """Not once the step has ended in an interrupt: the stream shows that once it is saved and the thread free."""
        loop, run = self._loop, self._claim.run
        writes = loop.checkpoint_pending_writes
        if writes and not (self._last_write and writes[-1] is self._last_write[0]):
            self._last_write, loaded = writes[-1:], set(map(id, self._loaded))
            new = [write for write in list(writes) if id(write) not in loaded]
            if (results := sum(channel not in UNFINISHED_WRITES for _, channel, _ in new)) > self._results:
                self._results = results
                run.note_result()
            if INTERRUPT in (channels := {channel for _, channel, _ in new}):
                run.note_interrupt()
                have_ended = {task_id for task_id, *_ in new}
                self._is_paused = ERROR not in channels and all(task.id in have_ended for task in self._tasks)
                # A consumer that leaves at a subgraph's interrupt would cancel the saves of the pause.
                if self._is_paused or not loop.is_nested:
                    run.held_until = time.monotonic() + _RISES_IN if loop.is_nested else 0.0
        if loop.is_nested:
            return True
        if self._is_paused or time.monotonic() < run.held_until:
            return False
        run.park()
        return True

    def __iter__(self) -> "_Step":
        return self

    def __next__(self) -> None:
        if self._starts_nodes():
            self.before_node()
        next(self.points)
        while not self._yields_now():
            time.sleep(0 if self._is_paused else 0.002)  # with output waiting, the runner yields again at once
            next(self.points)

    def __aiter__(self) -> "_Step":
        return self

    async def __anext__(self) -> None:
        if self._starts_nodes():
            await self.abefore_node()
        await anext(self.points)
        while not self._yields_now():
            await asyncio.sleep(0 if self._is_paused else 0.002)
            await anext(self.points)


def _tick(original: Any, runner: Any, tasks: Any, *, schedule_task: Any, **options: Any) -> Any:
    loop = getattr(runner.put_writes(), "__self__", None)
    if (run := run_of(getattr(loop, "config", None))) is None or run.claim is None:
        return original(runner, tasks, schedule_task=schedule_task, **options)
    step = _Step(run.claim, loop, tasks := list(tasks))

    # The functional API starts each `@task` through this.
    def schedule(*args: Any) -> Any:
        step.before_node()
        return schedule_task(*args)

    async def aschedule(*args: Any) -> Any:
        await step.abefore_node()
        return await schedule_task(*args)

    is_async = inspect.isasyncgenfunction(original)
    step.points = original(runner, tasks, schedule_task=aschedule if is_async else schedule, **options)
    return step


def _wrapped(original: Any, hook: Callable[..., Any]) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    async def amethod(*args: Any, **kwargs: Any) -> Any:
        return await hook(original, *args, **kwargs)

    return wraps(original)(amethod if inspect.iscoroutinefunction(hook) else method)


def hooks() -> list[tuple[type, str, Callable[..., Any]]]:
    """Each class and method to wrap, and its hook. Raises `ImportError` or `AttributeError` for a name that moved."""
    from langgraph._internal import _constants
    from langgraph.pregel import Pregel
    from langgraph.pregel._executor import AsyncBackgroundExecutor, BackgroundExecutor
    from langgraph.pregel._loop import AsyncPregelLoop, PregelLoop, SyncPregelLoop
    from langgraph.pregel._runner import PregelRunner

    def require(function: Any, *names: str) -> None:
        code = inspect.unwrap(function).__code__
        for name in set(names).difference(code.co_names, code.co_varnames):
            raise AttributeError(f"{function.__qualname__} no longer uses {name!r}")

    require(PregelLoop.__init__, *_LOOP_NAMES["__init__"])
    for enter in SyncPregelLoop.__enter__, AsyncPregelLoop.__aenter__:
        require(enter, *_LOOP_NAMES["__enter__"])
    for executor in BackgroundExecutor, AsyncBackgroundExecutor:
        require(executor.__init__, "tasks")
    require(PregelRunner.__init__, "put_writes")
    for tick in PregelRunner.tick, PregelRunner.atick:
        require(tick, "schedule_task")
    for name, ours in {
        "RUNTIME": upstream.RUNTIME_KEY,
        "TASK_ID": upstream.TASK_ID_KEY,
        "RESUMING": upstream.RESUMING_KEY,
    }.items():
        if getattr(_constants, f"CONFIG_KEY_{name}") != ours:
            raise AttributeError(f"the config key {ours} has another name")
    return [
        (SyncPregelLoop, "__enter__", _enter),
        (SyncPregelLoop, "__exit__", _exit),
        (AsyncPregelLoop, "__aenter__", _aenter),
        (AsyncPregelLoop, "__aexit__", _aexit),
        (PregelRunner, "tick", _tick),
        (PregelRunner, "atick", _tick),
        (Pregel, "bulk_update_state", _update),
        (Pregel, "abulk_update_state", _aupdate),
    ]


@cache
def _install() -> str | None:
    """What is missing, if the hooks cannot be set."""
    if importlib.util.find_spec("langgraph.pregel") is None:
        return None  # only langgraph-checkpoint is installed, so no graph runs here
    try:
        wrapped = [(owner, name, _wrapped(getattr(owner, name), hook)) for owner, name, hook in hooks()]
    except (ImportError, AttributeError) as error:
        return str(error)
    for owner, name, method in wrapped:
        setattr(owner, name, method)
    return None


def install(*, required: bool) -> None:
    with _installing:
        missing = _install()
    if missing and required:
        raise RefusedError(
            f"This release of LangGraph has moved something by which the saver keeps runs apart ({missing}). Upgrade "
            'langgraph-compat, or pass on_busy="allow" to let overlapping runs overwrite each other.'
        )
