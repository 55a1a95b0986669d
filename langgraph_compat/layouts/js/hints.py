"""Facts about a graph that task ids depend on, and that stored rows do not show."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any, Protocol, TypeAlias

from langgraph_compat.errors import InvalidInputError
from langgraph_compat.layouts.js.stock.differences import INTEGRATION, INTEGRATIONS
from langgraph_compat.wire.values import JOIN_PREFIX


class CompiledGraph(Protocol):
    """A compiled graph or an `@entrypoint`."""

    def get_subgraphs(self, *, recurse: bool = ...) -> Iterator[tuple[str, Any]]: ...


class GraphBuilder(Protocol):
    """A `StateGraph`."""

    def compile(self) -> CompiledGraph: ...


@dataclass(frozen=True)
class Hints:
    """Facts about a graph that help to translate its threads.

    `tasks` are the names of `@task` and `@entrypoint` functions. `joins` are edges from several nodes,
    written `"a+b:target"`, or `"subgraph|a+b:target"` inside a subgraph node. List the joins into one
    node in the order that the JS graph adds them.
    """

    tasks: Iterable[str] = ()
    joins: Iterable[str] = ()
    # For each subgraph path, the channels that trigger each node. `from_graph` fills it.
    triggers: Mapping[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict, repr=False)
    # For each subgraph path, its channels, which include its state keys.
    channels: Mapping[str, frozenset[str]] = field(default_factory=dict, repr=False)
    # The subgraph paths that are stock agents.
    agents: frozenset[str] = field(default=frozenset(), repr=False)

    def __post_init__(self) -> None:
        for name in ("tasks", "joins"):
            given = getattr(self, name)
            names = (given,) if isinstance(given, str) else tuple(given)
            if not all(isinstance(item, str) for item in names):
                raise InvalidInputError(f"Hints({name}=...) takes names. Pass a list of strings.")
            object.__setattr__(self, name, tuple(dict.fromkeys(names)))
        for join in self.joins:
            _parse_join(join)

    @classmethod
    def from_graph(
        cls, graph: CompiledGraph | GraphBuilder, *, tasks: Iterable[str] = (), joins: Iterable[str] = ()
    ) -> "Hints":
        """Read a compiled graph, a `StateGraph` or an `@entrypoint`, with its subgraphs."""
        if not hasattr(graph, "get_subgraphs") and hasattr(graph, "add_node"):
            graph = graph.compile()
        if not hasattr(graph, "get_subgraphs"):
            raise InvalidInputError(
                f"A {type(graph).__name__} is not a graph. Pass a compiled graph, a StateGraph, an "
                "@entrypoint or Hints."
            )
        given, found, agents, triggers, channels = cls(tasks, joins), set[str](), set[str](), {}, {}
        for path, part in [("", graph), *graph.get_subgraphs(recurse=True)]:
            nodes = getattr(part, "nodes", {})  # A remote graph has no `nodes`.
            triggers[path] = {name: tuple(node.triggers) for name, node in nodes.items()}
            channels[path] = frozenset(getattr(part, "channels", ()))
            if ((getattr(part, "config", None) or {}).get("metadata") or {}).get(INTEGRATION) in INTEGRATIONS:
                agents.add(path)
            for node in nodes.values():
                for attribute in ("func", "afunc"):
                    found.update(_task_names(getattr(node.bound, attribute, None), set()))
        return cls([*given.tasks, *sorted(found)], given.joins, triggers, channels, frozenset(agents))

    def join_channels(self, graph_path: str) -> list[str]:
        return [channel for path, channel in map(_parse_join, self.joins) if path == graph_path]


GraphLike: TypeAlias = Hints | CompiledGraph | GraphBuilder | Callable[[], Hints | CompiledGraph | GraphBuilder]


def _parse_join(join: str) -> tuple[str, str]:
    path, _, edge = join.rpartition("|")
    parts = edge.split(":")
    if len(parts) == 3 and edge.startswith(JOIN_PREFIX):
        del parts[0]
    if len(parts) != 2 or not all(parts):
        raise InvalidInputError(f'{join!r} does not name a join. Write it as "a+b:target".')
    return path, JOIN_PREFIX + ":".join(parts)


def _task_names(function: Any, visited: set[int]) -> Iterator[str]:
    """The `@task` functions that `function` names, directly or through its own package's functions."""
    if not inspect.isfunction(function := getattr(function, "__func__", function)):
        return
    from langgraph_compat.serde.upstream import is_task_function  # only a caller with a graph has LangGraph loaded

    for value in _referenced(function):
        if id(value) in visited:
            continue
        visited.add(id(value))
        if is_task_function(value):
            yield value.func.__name__
            yield from _task_names(value.func, visited)
        elif inspect.isfunction(value) and (
            _package(value) == _package(function) or value is getattr(function, "__wrapped__", None)
        ):
            yield from _task_names(value, visited)


def _package(function: Any) -> str:
    return str(function.__module__).partition(".")[0]


def _referenced(function: Any) -> Iterator[Any]:
    names = set(_names_in(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable is not assigned yet.
            continue
    for value in values:
        if isinstance(value, ModuleType | type):
            yield from (member for name, member in list(vars(value).items()) if name in names)
        elif type(value) in (dict, list, tuple):
            yield from value.values() if type(value) is dict else value
        else:
            yield value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def is_factory(given: object) -> bool:
    """A graph is usually compiled with its saver, so it may be given as a function that returns it."""
    return callable(given) and not hasattr(given, "get_subgraphs")


def hints_of(given: Any) -> Hints:
    """The hints of a `GraphLike`, or empty ones for None."""
    if is_factory(given):
        given = given()
    return Hints() if given is None else given if isinstance(given, Hints) else Hints.from_graph(given)
