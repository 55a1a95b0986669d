"""What a caller asks to have renamed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from langgraph_compat.errors import InvalidInputError

# What messages call an entry of each field of `Renames`.
WORDS = {"nodes": "node", "keys": "state key", "classes": "class", "fields": "field"}


@dataclass(frozen=True)
class Renames:
    """New names for nodes, state keys, classes and their fields, by their old names.

    A bare name applies in the root graph and in every subgraph. `"review|ask"` applies only inside the subgraph
    node `review`, and `"|ask"` only in the root graph; either wins over a bare name. `nodes` also takes the names
    of `@task` and `@entrypoint` functions. A path has the old names, and a thread in the JS layout has JS's. A Send's
    argument takes the keys of the graph that sends it, unless a key has the path of its target. Without `graph=`, a
    bare `agent` or `tools` also applies in a `create_react_agent` subgraph. Repeating a swap of two names undoes it.

    A class is named with its module, as in `classes={"shop.Order": "store.Order"}`. `fields` has the renamed fields
    of each class, as in `{"store.Order": {"qty": "quantity"}}`. `"items.qty"` is a field of what `items` holds:
    such a path passes through lists, and `*` stands for each key of a dict. A field that allows several classes needs
    its path.
    """

    nodes: Mapping[str, str] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)
    classes: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        classes = _names(self.classes, "classes")
        if not (isinstance(self.fields, Mapping) and all(isinstance(own, Mapping) for own in self.fields.values())):
            raise InvalidInputError('Renames(fields=...) takes a dict for each class: {"store.Order": {"old": "new"}}.')
        for name in (*classes, *classes.values(), *self.fields):
            if not (isinstance(name, str) and all(name.rpartition("."))):
                raise InvalidInputError(f'{name!r} does not name a class with its module. Write it as "store.Order".')
        fields: dict[str, dict[str, str]] = {}
        for name, own in self.fields.items():
            # A class that moves may be given by either name.
            name = name if name in classes.values() else classes.get(name, name)
            fields.setdefault(name, {}).update(_names(own, "fields"))
            if wrong := [new for new in own.values() if not new or "." in new]:
                raise InvalidInputError(
                    f"{wrong[0]!r} cannot be a field's new name. Give the name alone, with no path."
                )
        object.__setattr__(self, "classes", classes)
        object.__setattr__(self, "fields", fields)
        for kind in ("nodes", "keys"):
            given = _names(getattr(self, kind), kind)
            for old, new in given.items():
                _check_name(old.rpartition("|")[2], kind)
                _check_name(new, kind)
            object.__setattr__(self, kind, given)
            for path in {old.rpartition("|")[0] for old in given}:
                _check_distinct(applying_in(given, path), kind)


def _names(given: object, kind: str) -> dict[str, str]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for pair in given.items() for name in pair):
        raise InvalidInputError(f'Renames({kind}=...) takes a dict of names, such as {{"old": "new"}}.')
    return dict(given)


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
    fields = {f"{name}:{old}": new for name, own in renames.fields.items() for old, new in own.items()}
    return [
        f"no thread shows a {word} {old!r}, so check its spelling unless it was renamed before"
        for kind, word in WORDS.items()
        for old, new in (fields if kind == "fields" else getattr(renames, kind)).items()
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
