"""Threads whose classes moved or changed their fields, renamed while the old classes are gone."""

import sys
from types import ModuleType
from typing import Any, TypedDict

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from langgraph_compat import Renames, SQLSaver, copy_threads
from langgraph_compat.errors import InvalidInputError, RefusedError, SerializationError
from tests.support.cli import run
from tests.support.savers import config

SOURCE = """
import dataclasses, enum, typing_extensions, pydantic
class Order(pydantic.BaseModel):
    {0}: int = 1
class Cart(pydantic.BaseModel):
    items: list[Order]
    by_name: dict[str, Order | None]
    extra: dict
@dataclasses.dataclass
class Line:
    order: Order
    {0}: int = 1
class Size(enum.Enum):
    BIG = "big"
class Rush(Order): pass
class Orders(pydantic.RootModel[list[Order]]): pass
class Slot(typing_extensions.TypedDict):
    order: Order
class Van(pydantic.BaseModel):
    first: tuple[Order, int]
    slot: Slot
    rest: Orders
"""
CLASSES = {f"shop.{name}": f"store.{name}" for name in ("Order", "Cart", "Line", "Size")}
QUANTITY = {"qty": "quantity"}
RENAMES = Renames(classes=CLASSES, fields={"store.Order": QUANTITY, "shop.Line": QUANTITY})


@pytest.fixture
def release(monkeypatch):
    """Installs the classes as the only module that has them, and gives a value that uses each."""

    def install(name, field):
        for old in ("shop", "store"):
            monkeypatch.delitem(sys.modules, old, raising=False)
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        exec(SOURCE.format(field), vars(module))
        order = module.Order(**{field: 7})
        cart = module.Cart(items=[order], by_name={"a": order, "b": None}, extra={"qty": 2})
        return [order, cart, module.Line(order, 3), {module.Size.BIG}, {"qty": 1}]

    return install


def graph(saver):
    builder = StateGraph(TypedDict("State", {"held": Any, "got": Any}))
    builder.add_node("ask", lambda sent: {"got": [sent, interrupt(sent)]})
    return builder.add_conditional_edges(START, lambda state: Send("ask", state["held"])).compile(saver)


def assert_resumes(saver, held):
    assert graph(saver).get_state(config()).interrupts[0].value == held
    assert graph(saver).invoke(Command(resume="yes"), config()) == {"held": held, "got": [held, "yes"]}
    assert len(list(graph(saver).get_state_history(config()))) == 3


@pytest.mark.parametrize(("layout", "key"), [("python", None), ("compact", None), ("compact", b"k" * 16)])
def test_objects_follow_their_classes(database, release, layout, key):
    def saver():
        return SQLSaver(database, layout=layout, serde=key and EncryptedSerializer.from_pycryptodome_aes(key=key))

    with saver() as old:
        graph(old).invoke({"held": release("shop", "qty")}, config())
    held = release("store", "quantity")
    with saver() as source, saver() as target:
        with pytest.raises(SerializationError, match=r"Renames\(classes="):
            graph(source).get_state(config())
        if key:
            with pytest.raises(RefusedError, match="savers with the key"):
                copy_threads(database, database, renames=RENAMES, replace=True)
        report = copy_threads(source, target, renames=RENAMES, replace=True)
        assert (report.renamed, [note for note in report.notes if "spelling" in note]) == (["t"], [])
        assert copy_threads(source, target, renames=RENAMES, replace=True).renamed == []
        assert_resumes(target, held)


def test_the_command_needs_neither_class(sqlite_path, release, monkeypatch):
    with SQLSaver(sqlite_path) as saver:
        graph(saver).invoke({"held": release("shop", "qty")}, config())
    monkeypatch.delitem(sys.modules, "shop")
    fields = "Order:qty", "Line:qty", "Cart:items.qty", "Cart:by_name.*.qty", "Cart:typo"
    options = [f"--rename-class={old}={new}" for old, new in CLASSES.items()]
    options += [f"--rename-field=store.{field}=quantity" for field in fields]
    result = run("copy", sqlite_path, sqlite_path, "--replace", *options)
    assert (result.err.count("no thread shows"), "store.Cart:typo" in result.err) == (1, True)
    with SQLSaver(sqlite_path) as saver:
        assert_resumes(saver, release("store", "quantity"))


@pytest.mark.parametrize(
    "made", ["Rush({0}=5)", "Orders([Order({0}=5)])", "Van(first=({1}, 1), slot=dict(order={1}), rest=[{1}])"]
)
def test_a_field_is_found_in_subclasses_and_containers(sqlite_path, release, made):
    def value(field):
        release("shop", field)
        return eval(made.format(field, f"Order({field}=5)"), vars(sys.modules["shop"]))

    with SQLSaver(sqlite_path) as saver:
        graph(saver).invoke({"held": value("qty")}, config())
    held = value("quantity")
    with SQLSaver(sqlite_path) as saver:
        with pytest.raises(SerializationError, match="'qty' would be dropped"):
            graph(saver).get_state(config())
        copy_threads(sqlite_path, saver, renames=Renames(fields={"shop.Order": QUANTITY}), replace=True)
        assert_resumes(saver, held)


def test_a_field_is_not_renamed_onto_another(sqlite_path, release):
    with SQLSaver(sqlite_path) as saver:
        graph(saver).invoke({"held": (held := release("shop", "qty"))}, config())
        with pytest.raises(RefusedError, match="two fields would be named 'order'"):
            copy_threads(sqlite_path, saver, renames=Renames(fields={"shop.Line": {"qty": "order"}}), replace=True)
        assert_resumes(saver, held)


@pytest.mark.parametrize(
    "given",
    [{"classes": {"Order": "store.Order"}}, {"fields": QUANTITY}, {"fields": {"store.Order": {"qty": "a.b"}}}],
)
def test_names_that_cannot_be_meant_are_refused(given):
    with pytest.raises(InvalidInputError):
        Renames(**given)
