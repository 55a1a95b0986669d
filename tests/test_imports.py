"""Imports point down the list of layers, and no module imports itself through others."""

import ast
import graphlib
import re

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "langgraph_compat"
# The package's own `__init__` offers everything, so it is above all. Names on one line do not import each other.
LAYERS = """
    __init__ __main__
    cli
    ui types
    formats
    archive
    transfer
    sessions postgres sqlite
    saver
    runs
    maintenance
    thread
    layouts
    reader
    db serde
    wire
    errors _util _json
"""
DEPTH = {name: depth for depth, line in enumerate(LAYERS.strip().splitlines()) for name in line.split()}
# The connections are shared code and the backends are what differs, so each imports the other.
SAME_LAYER = {"backends": "db", "upgrade": "db"}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported(node, *, deferred):
    """The modules of ours that `node` imports. Those for type checkers never run, so they do not count."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not deferred:
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        assert not getattr(node, "level", 0)
        for alias in node.names:
            parts = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
            if (parts := list(filter(None, parts)))[0] == PACKAGE.name:
                name = ".".join(parts[1:])
                yield name if name in MODULES else ".".join(parts[1:-1]) or "__init__"
    for child in ast.iter_child_nodes(node):
        yield from imported(child, deferred=deferred)


def graph(*, deferred):
    return {name: set(imported(ast.parse(path.read_bytes()), deferred=deferred)) for name, path in MODULES.items()}


def layer_of(module):
    return SAME_LAYER.get(top := module.partition(".")[0], top)


def upward(imports):
    return [
        (name, other)
        for name, others in imports.items()
        for other in others
        if (ours := layer_of(name)) != (theirs := layer_of(other)) and DEPTH[theirs] <= DEPTH[ours]
    ]


def test_imports_point_down_even_inside_functions():
    assert upward(graph(deferred=True)) == []
    assert upward({"db.sql": {"saver.core", "wire.ids"}}) == [("db.sql", "saver.core")]


def test_there_is_no_cycle():
    imports = graph(deferred=True)
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("wire.records") < order.index("saver.saver")
    imports["wire.records"].add("saver.saver")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports).prepare()


def test_only_the_backends_and_their_connectors_know_the_database():
    # The two modules at the top are the drop-in classes, each of which is one database's by definition.
    knowing = re.compile(r"backends\.(postgres|sqlite|registry)|db\.(targets|engine)|(postgres|sqlite)$")
    particular = re.compile(r"backends\.(postgres|sqlite)")
    asks = re.compile(r"backend\.(name|title) *(==|!=|in\b)|is(instance|subclass)\([\w.]*backend\b")
    others = {name: imports for name, imports in graph(deferred=True).items() if not knowing.match(name)}
    assert [(name, other) for name, imports in others.items() for other in imports if particular.match(other)] == []
    assert [name for name in others if asks.search(MODULES[name].read_text(encoding="utf-8"))] == []


def test_the_default_layout_loads_no_js_code():
    imports, reached, waiting = graph(deferred=False), set(), ["saver.saver"]
    while waiting:
        reached.add(name := waiting.pop())
        waiting += imports[name] - reached
    assert "layouts.writer" in reached
    assert [name for name in reached if name.startswith("layouts.js")] == []


def test_one_module_imports_the_json_library():
    importers = [
        name for name, path in MODULES.items() if re.search(r"^\s*(import|from) \w*orjson", path.read_text(), re.M)
    ]
    assert importers == ["_json"]
