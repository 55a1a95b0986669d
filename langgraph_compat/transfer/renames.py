"""What a caller asks to have renamed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from langgraph_compat.errors import InvalidInputError

# What messages call an entry of each field of `Renames`.
WORDS = {"nodes": "node", "keys": "state key"}


@dataclass(frozen=True)
class Renames:
    """New names for nodes and state keys, by their old names.

    A bare name applies in the root graph and in every subgraph. `"review|ask"` applies only inside the subgraph
    node `review`, and `"|ask"` only in the root graph; either wins over a bare name. `nodes` also takes the names
    of `@task` and `@entrypoint` functions.
    """

    nodes: Mapping[str, str] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for kind in ("nodes", "keys"):
            given = getattr(self, kind)
            if not isinstance(given, Mapping) or not all(isinstance(n, str) for pair in given.items() for n in pair):
                raise InvalidInputError(f'Renames({kind}=...) takes a dict of names, such as {{"old": "new"}}.')
            for old, new in given.items():
                _check_name(old.rpartition("|")[2], kind)
                _check_name(new, kind)
            object.__setattr__(self, kind, dict(given))
            for path in {old.rpartition("|")[0] for old in given}:
                _check_distinct(applying_in(given, path), kind)


def applying_in(names: Mapping[str, str], graph_path: str) -> dict[str, str]:
    """The new names that apply in one graph. `graph_path` has the old names of the nodes that lead to it."""
    chosen = {old: new for old, new in names.items() if "|" not in old}
    for old, new in names.items():
        path, bar, name = old.rpartition("|")
        if bar and path == graph_path:
            chosen[name] = new
    return {old: new for old, new in chosen.items() if old != new}


def entry_for(names: Mapping[str, str], graph_path: str, old: str) -> str:
    """The entry that decides for this name in that graph, as the caller spelled it."""
    return scoped if (scoped := f"{graph_path}|{old}") in names else old


def unused_names(renames: Renames, used: Collection[tuple[str, str]]) -> list[str]:
    """A note for each old name that no thread has, since the threads of a misspelled name would end silently."""
    return [
        f"no thread shows a {word} {old!r}, so check its spelling unless it was renamed before"
        for kind, word in WORDS.items()
        for old, new in getattr(renames, kind).items()
        if (kind, old) not in used and old.rpartition("|")[2] != new
    ]


def _check_name(name: str, kind: str) -> None:
    reserved = (name.startswith("__") and name.endswith("__")) or name.startswith(("__pregel", "branch:", "join:"))
    if not name or reserved or not name.isprintable() or "|" in name or (kind == "nodes" and ":" in name):
        raise InvalidInputError(
            f"{name!r} cannot be the name of one of a graph's {kind}. Give the name as the graph spells it, and a "
            'subgraph\'s path only before the old name, as in {"review|old": "new"}.'
        )


def _check_distinct(names: Mapping[str, str], kind: str) -> None:
    sources: dict[str, str] = {}
    for old, new in names.items():
        if (first := sources.setdefault(new, old)) != old:
            raise InvalidInputError(
                f"The {kind} {first!r} and {old!r} would both be named {new!r}. Give each a name of its own."
            )
