"""The tasks that can follow one checkpoint, found by either language's id.

An id is a hash, so it cannot be decoded. Instead every candidate is named both ways and looked up.
"""

import re
import uuid
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

from langgraph_compat.layouts.js import task_ids
from langgraph_compat.layouts.js.hints import Hints
from langgraph_compat.layouts.js.task_ids import (
    HANDLER,
    PULL,
    PUSH,
    NamedTask,
    Namer,
    TaskInputs,
    is_uuid,
    path_text,
    target_of,
)
from langgraph_compat.wire.language import Language, PerLanguage
from langgraph_compat.wire.records import ERROR, INTERRUPT, Write
from langgraph_compat.wire.triggers import BRANCH_PREFIX, NULL_TASK, START
from langgraph_compat.wire.values import JOIN_PREFIX

_PULL_PATH = f"~{PULL}, "
_CALL_PATH = re.compile(rf"~{PUSH}, (~.*), (\d{{10}}), 0000000001", re.DOTALL)
# With durability="exit", the delta writes of several steps share a checkpoint, under ids of this form.
_EXIT_ID = re.compile(r"(?:ffffffff-(?P<late>\w{4}-\w{4})|0000[\d-]{4}-.{9})-.{17}")
# Limits on the exhaustive search for calls, which is needed only where rows have no task path.
_CALLS_WITHOUT_WRITES = 32
_SEARCH_BUDGET = 20_000


def is_call_path(task_path: str) -> bool:
    return _CALL_PATH.fullmatch(task_path) is not None


class StepTasks:
    def __init__(self, inputs: TaskInputs, namespace: PerLanguage[str], hints: Hints) -> None:
        self.inputs = inputs
        self.namespace = namespace
        self.naming = inputs.naming
        # Python ids that the rows alone would not give, and nodes whose JS id is a guess.
        self.needs_note: set[str] = set()
        self.uncertain: set[str] = set()
        self._hints = hints
        seed = uuid.UUID(inputs.checkpoint_id).bytes if is_uuid(inputs.checkpoint_id) else b""
        self._namer = Namer(namespace, seed, inputs.step, self.naming)
        self._by_id: dict[str, NamedTask] = {}
        self._pulls: dict[str, NamedTask] = {}
        self.adopted: set[str] = set()
        self._sends = [self._add(self._namer.send(node, index)) for index, node in inputs.sends]
        self._add_pulls(task_ids.graph_path(namespace.python))

    def _add(self, task: NamedTask) -> NamedTask:
        self._by_id.update(dict.fromkeys(self.stored(task.id), task))
        return task

    def stored(self, ids: PerLanguage[str]) -> tuple[str, ...]:
        """The ids that a row may hold. In a rename only the old one counts, since two nodes may swap names."""
        return (ids.of(self.naming.only),) if self.naming.only else ids

    def _add_pulls(self, graph_path: str) -> None:
        inputs = self.inputs
        known = self._hints.triggers.get(graph_path, {})
        declared = self._hints.join_channels(graph_path)
        nodes = {node: inputs.fired for channel in inputs.fired if (node := target_of(channel))}
        for node, triggers in known.items():  # An entrypoint, or a node of a hand-built Pregel graph.
            if any(channel in inputs.ready and target_of(channel) != node for channel in triggers):
                nodes[node] = inputs.ready
        for node, active in nodes.items():
            written = sorted(c for c in inputs.channels if c.startswith(JOIN_PREFIX) and target_of(c) == node)
            own = START if node == START else BRANCH_PREFIX + node
            ordered = [own, *(channel for channel in declared if target_of(channel) == node)]
            triggers = known.get(node) or tuple(dict.fromkeys([*ordered, *written]))
            fired = [c for c in dict.fromkeys([*ordered, *triggers, *written]) if c in active]
            # JS may have hashed any of the fired channels. The task that is added last gives the id that we write.
            for channel in reversed(fired):
                self._pulls[node] = self._add(self._namer.pull(node, triggers, channel))
            if len(fired) > 1 and fired[0] not in ordered:
                self.uncertain.add(node)
            if fired and own in triggers and set(triggers) != {own, *written}:
                self.needs_note.add(self._pulls[node].id.python)
        if not any(map(target_of, inputs.channels - {START})):
            for name in sorted({*inputs.nodes, *self._hints.tasks}):
                self._add_entrypoint(name)
        for node, python_id in inputs.python_ids.items():
            self.adopt(node, python_id)

    def _add_entrypoint(self, name: str) -> None:
        if name not in self._pulls and START in self.inputs.fired:
            self._pulls[name] = self._add(self._namer.pull(name, (START,), START))

    def adopt(self, node: str, python_id: str) -> NamedTask | None:
        """Accept `python_id` as this node's task id, although it hashes triggers that are unknown here."""
        self._add_entrypoint(node)
        if (task := self._pulls.get(node)) is None or not is_uuid(python_id):
            return None
        if python_id not in self.stored(task.id):
            # The two ids are equal where a rename leaves this task alone.
            ids = PerLanguage(python_id, python_id if task.id.js == task.id.python else task.id.js)
            scopes = (f"{scope.rpartition(':')[0]}:{new}" for scope, new in zip(task.namespace, ids, strict=True))
            task = self._pulls[node] = self._add(NamedTask(node, task.path, ids, PerLanguage(*scopes)))
            self.needs_note.add(python_id)
            self.adopted.add(node)
        return task

    def entrypoint_task(self, name: str, task_id: str) -> NamedTask | None:
        """The task of an entrypoint whose name only its namespace shows."""
        self._add_entrypoint(self.naming.stored_node(name))
        return self._by_id.get(task_id)

    @property
    def is_state_graph(self) -> bool:
        return START in self.inputs.channels or any(map(target_of, self.inputs.channels))

    def needs_name(self, write: Write) -> bool:
        return self._is_hashed(write.task_id) and not write.task_path.startswith(f"~{INTERRUPT}")

    def _is_hashed(self, task_id: str) -> bool:
        """False for the ids that both languages make alike, and for those that no runtime looks up."""
        return is_uuid(task_id) and task_id not in self._shared_ids and not _EXIT_ID.fullmatch(task_id)

    @cached_property
    def _shared_ids(self) -> dict[str, str]:
        """The task ids of a `Command`, of a run's input and of `update_state`, with their task paths."""
        seed = uuid.UUID(bytes=self._namer.seed or bytes(16))
        shared = {NULL_TASK: "", str(uuid.uuid5(seed, "__input__")): ""}
        for index in range(len(self.inputs.writers) + 1):
            name = f"{INTERRUPT}:{index}" if index else INTERRUPT
            shared[str(uuid.uuid5(seed, name))] = path_text((INTERRUPT, index))
        return shared

    def known(self, task_id: str) -> NamedTask | None:
        return self._by_id.get(task_id)

    def match(self, writers: Mapping[str, str], source: Language) -> dict[str, NamedTask]:
        """The task of each id that has one. `writers` gives each id's task path, where one is stored."""
        missing = {task_id for task_id in writers if task_id not in self._by_id and self._is_hashed(task_id)}
        for task_id in sorted(missing) if source == "python" else ():
            node = writers[task_id].removeprefix(_PULL_PATH)
            # A node has one task, so a second unknown id at its path is not Python's name for it.
            if node != writers[task_id] and f", {HANDLER}, " not in node and node not in self.adopted:
                self.adopt(node, task_id)
        for task_id in missing:
            for candidate in self._tasks_at_path(writers[task_id]):
                if task_id in self.stored(candidate.id):
                    self._add(candidate)
        if missing := missing - self._by_id.keys():
            self._search(missing, calls=any(not writers[task_id] for task_id in missing))
        return {task_id: self._by_id[task_id] for task_id in writers if task_id in self._by_id}

    def _tasks_at_path(self, task_path: str) -> Iterator[NamedTask]:
        """Every task that can have this path. A call's path does not give its name."""
        if call := _CALL_PATH.fullmatch(task_path):
            for caller in self._tasks_at_path(call[1]):
                for name in self._hints.tasks:
                    yield self._namer.call(caller, name, int(call[2]))
        elif task_path.startswith(_PULL_PATH):
            node = self.naming.stored_node(task_path.removeprefix(_PULL_PATH))
            self._add_entrypoint(node)
            yield from [self._pulls[node]] if node in self._pulls else []
        elif task_path:
            yield from (task for task in self._sends if path_text(task.path.python) == task_path)

    def _search(self, missing: set[str], calls: bool) -> None:
        """Look for the `missing` ids among error handlers and, with `calls`, among calls of `@task` functions."""
        callers = deque([*self._pulls.values(), *self._sends])
        for handler in [handler for task in callers for handler in self._namer.handlers(task)]:
            if missing.intersection(ids := self.stored(handler.id)):
                missing.difference_update(ids)
                callers.append(self._add(handler))
        if calls and self._hints.tasks:
            self._search_calls(missing, callers)

    def _search_calls(self, missing: set[str], callers: deque[NamedTask]) -> None:
        # A call that is still running has no writes of its own, but the calls that it made may have.
        guesses: deque[NamedTask] = deque()
        while missing and (callers or (guesses and len(guesses) < _SEARCH_BUDGET)):
            caller, index, last_found = (callers or guesses).popleft(), 0, 0
            while missing and index <= last_found + _CALLS_WITHOUT_WRITES:
                for task in (self._namer.call(caller, name, index) for name in self._hints.tasks):
                    if missing.intersection(ids := self.stored(task.id)) or ids[-1] in self._by_id:
                        missing.difference_update(ids)
                        callers.append(self._add(task))
                        last_found = index
                    else:
                        guesses.append(task)
                index += 1

    def started_by(self, caller: NamedTask, name: str, task_id: str) -> NamedTask | None:
        """The call or error handler that a namespace names after `caller`."""
        if task_id not in self._by_id:
            name = self.naming.stored_node(name)
            calls = (self._namer.call(caller, name, index) for index in range(_SEARCH_BUDGET))
            for candidates in (self._namer.handlers(caller), calls):
                if task := next((task for task in candidates if task_id in self.stored(task.id)), None):
                    return self._add(task)
        return self._by_id.get(task_id)

    def path_of(self, task_id: str, side: Language) -> str:
        """The task path that the JS SQLite saver does not store, as far as it decides the order of writes."""
        if task := self._by_id.get(task_id):
            return path_text(task.path.of(side))
        if (found := _EXIT_ID.fullmatch(task_id)) is None:
            return self._shared_ids.get(task_id, "")
        if found["late"]:
            return f"~~{int(found['late'].replace('-', ''), 16):010d}"
        tasks_here = (*self._pulls.values(), *self._sends)
        return next((path_text(task.path.of(side)) for task in tasks_here if task.id.js[8:] == task_id[8:]), "")


_UNKNOWN_TASK = (
    "a write of a task whose name the rows do not show, so the task would run again; supply the graph, or "
    "the names of its @task and @entrypoint functions"
)


def task_losses(step: StepTasks, writes: Iterable[Write], unknown: Collection[str]) -> Iterator[tuple[str, str]]:
    """The channel and the reason for each write of the `unknown` tasks."""
    for write in writes:
        if write.task_id not in unknown or write.channel == ERROR:  # A task that failed runs again in any case.
            continue
        if task := step.known(write.task_id):
            yield (
                write.channel,
                f"a write of node {task.name!r}, which several joins triggered at once; supply those joins "
                "in the order that the JS graph adds them",
            )
        else:
            yield write.channel, _UNKNOWN_TASK
