"""A stored object comes back as it was, or the read says why not."""

import dataclasses
import enum
import sys
import types
from typing import Any

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send
from pydantic import BaseModel, Field, computed_field, model_validator

from fixtures.python.samples import samples
from fixtures.python.scenarios import chain, encrypting, thread
from langgraph_compat import SQLSaver, copy_threads, export_archive
from langgraph_compat.errors import SerializationError
from tests.support import cli
from tests.support.goldens import rows_of
from tests.support.graphs import State, delta_graph
from tests.support.official import official_saver
from tests.support.savers import config, put, values_at
from tests.support.serializers import Order, ReversingSerializer


@pytest.fixture
def deploy(monkeypatch):
    """Replaces the module `shop` with one of this source, as a new release of an application does."""

    def deploy(source):
        monkeypatch.setitem(sys.modules, "shop", shop := types.ModuleType("shop"))
        names = {"BaseModel": BaseModel, "Field": Field, "Any": Any, "dataclass": dataclasses.dataclass, "enum": enum}
        vars(shop).update(names, computed_field=computed_field, model_validator=model_validator)
        exec(source, vars(shop))
        return shop

    return deploy


ITEM = "class Item(BaseModel):\n qty: int\n"
CART = "class Cart(BaseModel):\n items: list[Item]\n"


@pytest.mark.parametrize("serde", [lambda: None, encrypting])
@pytest.mark.parametrize("after", ["", "class Item(BaseModel):\n quantity: int"], ids=["moved", "renamed"])
def test_a_run_stores_nothing_over_an_object_that_it_cannot_rebuild(
    database, layout, serde, after, deploy, tmp_path, make_database
):
    with SQLSaver(database, layout=layout, serde=serde()) as saver:
        graph = chain(State, step=lambda state: {"other": 1}).compile(saver)
        graph.invoke({"value": [Order(deploy(ITEM).Item(qty=2))]}, thread("t"))
        deploy(after)
        before = rows_of(database)
        with pytest.raises(SerializationError, match=r"shop\.Item in channel 'value' of thread 't'.*Renames"):
            graph.invoke({"other": 2}, thread("t"))
        assert rows_of(database) | {"compat_runs": []} == before | {"compat_runs": []}

        assert [info.status for info in saver.list_threads(status="finished")] == ["finished"]
        assert saver.verify() == [] and cli.run("show", database, "t").status == 0
        assert copy_threads(saver, SQLSaver(make_database("sqlite"), serde=encrypting())).written == 1
        assert export_archive(database, tmp_path / "backup.jsonl").threads == 1

        shop = deploy(ITEM)
        assert graph.invoke({"other": 2}, thread("t"))["value"] == [Order(shop.Item(qty=2))]


CHANGES = {
    "field with a default renamed": (ITEM, "Item(qty=2)", "class Item(BaseModel):\n quantity: int = 1"),
    "required field added": (ITEM, "Item(qty=2)", ITEM + " price: int"),
    "inner field renamed": (ITEM + CART, "Cart(items=[Item(qty=2)])", ITEM.replace("qty", "n") + CART),
    "inner default": (ITEM + CART, "Cart(items=[Item(qty=2)])", "class Item(BaseModel):\n n: int = 1\n" + CART),
    "inner field in a dict": (
        ITEM + "class Cart(BaseModel):\n items: dict[str, Item]",
        "Cart(items={'a': Item(qty=2)})",
        ITEM.replace("qty", "n") + "class Cart(BaseModel):\n items: dict[str, Item]",
    ),
    "dataclass in a model": (
        "@dataclass\nclass Item:\n qty: int\n" + CART,
        "Cart(items=[Item(2)])",
        "@dataclass\nclass Item:\n n: int = 1\n" + CART,
    ),
    "dataclass field renamed": ("@dataclass\nclass Item:\n qty: int", "Item(2)", "@dataclass\nclass Item:\n n: int"),
    "enum member removed": ("class Item(enum.Enum):\n A = 'a'", "Item.A", "class Item(enum.Enum):\n B = 'b'"),
    "version 1 field renamed": (
        "from pydantic.v1 import BaseModel\n" + ITEM,
        "Item(qty=2)",
        "from pydantic.v1 import BaseModel\n" + ITEM.replace("qty", "n"),
    ),
}


@pytest.mark.parametrize(("before", "value", "after"), CHANGES.values(), ids=CHANGES)
def test_a_change_that_loses_a_value_is_refused(before, value, after, deploy):
    with SQLSaver(":memory:") as saver:
        stored = eval(value, vars(deploy(before)))
        put(saver, {"value": stored})
        assert values_at(saver) == {"value": stored}
        deploy(after)
        with pytest.raises(SerializationError, match=r"shop\.(Item|Cart) in channel 'value'"):
            values_at(saver)


MAPPED = """class Item(BaseModel):
 quantity: int
 note: str = ''
 @model_validator(mode='before')
 @classmethod
 def renamed(cls, data): return {'quantity': data['qty']} if 'qty' in data else data
"""
ALIASED = "class Item(BaseModel):\n qty: int = Field(1, alias='Qty')\n"
COMPUTED = ITEM + " @computed_field\n @property\n def twice(self) -> int: return 2 * self.qty\n"
DATACLASS = "@dataclass\nclass Item:\n qty: int\n"
TAGGED = """from pydantic import model_serializer
class Item(BaseModel):
 note: str | None = None
 @model_serializer
 def tagged(self): return {'kind': 'item'}
"""
HARMLESS = {
    "key that the class's serializer adds": (TAGGED, "Item()", TAGGED, "Item()"),
    "optional field added": (ITEM, "Item(qty=2)", ITEM + " note: str = ''", "Item(qty=2)"),
    "field removed": (ITEM + " note: str", "Item(qty=2, note='a')", ITEM, "Item(qty=2)"),
    "dataclass field removed": (DATACLASS + " note: str", "Item(2, 'a')", DATACLASS, "Item(2)"),
    "rename that the class maps": (ITEM, "Item(qty=2)", MAPPED, "Item(quantity=2)"),
    "computed field": (COMPUTED, "Item(qty=2)", COMPUTED + " note: str = ''", "Item(qty=2)"),
    "alias": (ALIASED, "Item(Qty=2)", ALIASED, "Item(Qty=2)"),
    "inner alias": (ALIASED + CART, "Cart(items=[Item(Qty=2)])", ALIASED + CART, "Cart(items=[Item(Qty=2)])"),
    "never valid": (ITEM, "Item.model_construct(qty=None)", ITEM, "Item.model_construct(qty=None)"),
}


@pytest.mark.parametrize(("before", "value", "after", "expected"), HARMLESS.values(), ids=HARMLESS)
def test_a_change_that_loses_nothing_reads(before, value, after, expected, deploy):
    with SQLSaver(":memory:") as saver:
        put(saver, {"value": [Order(eval(value, vars(deploy(before))))]})
        shop = deploy(after)
        assert values_at(saver) == {"value": [Order(eval(expected, vars(shop)))]}


UNIMPORTABLE = {
    "set of tuples": "value = {(1, 2), (3, (4, 5))}",
    "strict model": ITEM + "class Cart(BaseModel, strict=True):\n item: Item\n size: tuple[int, int]\n"
    "value = Cart(item=Item(qty=2), size=(1, 2))",
    "in a function": "def make():\n class Line(BaseModel):\n  qty: int\n return Line(qty=2)\nvalue = make()",
    "in a class": "class Cart:\n class Status(enum.Enum):\n  OPEN = 1\nvalue = Cart.Status.OPEN",
    "generic": "import typing\nT = typing.TypeVar('T')\nclass Box(BaseModel, typing.Generic[T]):\n held: T\n"
    "value = (lambda: Box[int](held=1))()",
    "datetime": "import datetime\nclass Time(datetime.datetime): ...\nvalue = Time(2020, 1, 2)",
    "root model": "from pydantic import RootModel\nclass Tags(RootModel[list[str]]): ...\nvalue = Tags(['a'])",
    "field outside __init__": "from dataclasses import field\n@dataclass\nclass Item:\n n: int = field(init=False)\n"
    "value = Item()\nvalue.n = 2",
}


@pytest.mark.parametrize("source", UNIMPORTABLE.values(), ids=UNIMPORTABLE)
def test_an_unchanged_class_that_langgraph_cannot_build_comes_back(source, deploy):
    value = deploy(source).value
    values = {"alone": value, "inside": [Order(Send("node", value))]}
    with SQLSaver(":memory:") as saver:
        put(saver, values)
        assert saver.serde.loads_typed(saver.serde.dumps_typed(value)) != value
        assert values_at(saver) == values


def test_two_inner_classes_of_one_name_are_not_confused(deploy):
    shop = deploy("".join(f"class {name}:\n class Stage(enum.Enum):\n  OPEN = 1\n" for name in ("Cart", "Refund")))
    with SQLSaver(":memory:") as saver:
        put(saver, {"value": shop.Cart.Stage.OPEN})
        with pytest.raises(SerializationError, match=r"shop\.Stage"):
            values_at(saver)


def test_a_class_that_moved_is_found_by_its_old_name(deploy):
    with SQLSaver(":memory:") as saver:
        put(saver, {"value": deploy("@dataclass\nclass Order:\n item: int").Order(1)})
        deploy("from tests.support.serializers import Order")
        assert values_at(saver) == {"value": Order(1)}


def test_sends_and_delta_channels_are_checked(database, deploy):
    with official_saver(database) as official:
        item = deploy(ITEM).Item(qty=2)
        official.put_writes(put(official, {}, config("send")), [("__pregel_tasks", Send("node", item))], "task")
        for frequency in 1, 50:
            delta_graph(official, frequency).invoke({"log": [item]}, thread(f"delta-{frequency}"))
    deploy("")
    with SQLSaver(database) as saver:
        for name in "send", "delta-1", "delta-50":
            with pytest.raises(SerializationError, match=r"shop\.Item"):
                delta_graph(saver).get_state(thread(name))


class Wrapper(EncryptedSerializer):
    pass


@pytest.mark.parametrize("serde", [ReversingSerializer, lambda: Wrapper(encrypting().cipher, JsonPlusSerializer())])
def test_a_serializer_around_langgraphs_is_checked(serde, deploy):
    with SQLSaver(":memory:", serde=serde()) as saver:
        put(saver, {"value": (item := deploy(ITEM).Item(qty=2))})
        stored = saver.serde.dumps_typed(item)
        deploy("")
        with pytest.raises(SerializationError, match=r"shop\.Item"):
            values_at(saver)
        assert saver.serde.loads_typed(stored) == {"qty": 2}  # its other users see no change


def test_plain_data_can_be_asked_for(deploy):
    with SQLSaver(":memory:", strict=False) as saver:
        put(saver, {"value": deploy(ITEM).Item(qty=2)})
        deploy("")
        assert values_at(saver) == {"value": {"qty": 2}}


def test_a_class_that_the_allowlist_blocks_is_named():
    with SQLSaver(":memory:", serde=JsonPlusSerializer(allowed_msgpack_modules=None)) as saver:
        saver.put_writes(put(saver, {}), [("orders", Order(1))], "task")
        with pytest.raises(SerializationError, match=r"serializers\.Order in channel 'orders'"):
            saver.get_tuple(config())


def test_every_type_that_langgraph_rebuilds_is_accepted():
    with SQLSaver(":memory:") as saver:
        put(saver, {"samples": samples()})
        assert values_at(saver)["samples"].keys() == samples().keys()
