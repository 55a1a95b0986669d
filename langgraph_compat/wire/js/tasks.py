"""The formulas by which each runtime names a task, its namespace and its interrupts."""

import hashlib
import json
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from langgraph_compat.wire.js.language import Both

PULL = "__pregel_pull"
PUSH = "__pregel_push"
HANDLER = "node_error_handler"
NULL_TASK = str(uuid.UUID(int=0))
ROOT = Both("", "")


class Task(NamedTuple):
    """`path` is the same in both languages. A subgraph that the task runs is stored under `namespace`."""

    name: str
    path: tuple[Any, ...]
    id: Both[str]
    namespace: Both[str]

    def interrupt_id(self, answered: int) -> Both[str]:
        suffix = f"|{answered}" if answered else ""
        return Both(*(xxh3_128_hexdigest(_utf8(namespace + suffix)) for namespace in self.namespace))


def path_text(path: Any) -> str:
    """A task's path as the `task_path` column holds it."""
    if isinstance(path, tuple):
        return "~" + ", ".join(map(path_text, path))
    return f"{path:010d}" if isinstance(path, int) else str(path)


def inside(namespace: Both[str], segment: str) -> Both[str]:
    return Both(*(f"{outer}|{segment}" if outer else segment for outer in namespace))


def graph_path(namespace: str) -> str:
    """The subgraph's node names, without task ids and call counters."""
    return "|".join(part.partition(":")[0] for part in namespace.split("|") if not part.isdigit())


def is_uuid(text: str) -> bool:
    try:
        return str(uuid.UUID(text)) == text
    except ValueError:
        return False


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _dashed(digits: str) -> str:
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"


@dataclass(frozen=True, slots=True)
class Namer:
    """Names the tasks that follow one checkpoint."""

    namespace: Both[str]
    seed: bytes  # The checkpoint's id.
    step: int

    def pull(self, name: str, triggers: tuple[str, ...], fired: str) -> Task:
        """Python hashes every trigger that the node has, and JS the first one that fired."""
        parts = Both[list[Any]]([PULL, *sorted(triggers)], [PULL, [fired]])
        return self._task(self.namespace, name, (PULL, name), parts)

    def send(self, name: str, index: int) -> Task:
        parts = [PUSH, str(index)]
        return self._task(self.namespace, name, (PUSH, index, False), Both(parts, parts))

    def call(self, caller: Task, name: str, index: int) -> Task:
        parts = Both[list[Any]]([PUSH, path_text(caller.path), str(index)], [PUSH, caller.path, index])
        return self._task(caller.namespace, name, (PUSH, caller.path, index, True), parts)

    def handlers(self, failed: Task) -> list[Task]:
        """The node's own error handler and the graph's default one; at most one of them exists."""
        parts = Both([PUSH, HANDLER, failed.id.python], [PUSH, HANDLER, failed.id.js])
        names = (f"__error_handler__{failed.name}", "__default_error_handler__")
        return [self._task(failed.namespace, name, (*failed.path[:3], HANDLER, False), parts) for name in names]

    def _task(self, outer: Both[str], name: str, path: tuple[Any, ...], parts: Both[list[Any]]) -> Task:
        scope = inside(outer, name)
        python = self.seed + _utf8("".join([scope.python, str(self.step), name, *parts.python]))
        js = json.dumps([scope.js, str(self.step), name, *parts.js], separators=(",", ":"), ensure_ascii=False)
        digest = hashlib.sha1(self.seed + _utf8(js), usedforsecurity=False).digest()
        ids = Both(_dashed(xxh3_128_hexdigest(python)), str(uuid.UUID(bytes=digest[:16], version=5)))
        return Task(name, path, ids, Both(f"{scope.python}:{ids.python}", f"{scope.js}:{ids.js}"))
