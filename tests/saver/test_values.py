"""Values and ids come back exactly, or are refused by name."""

from contextlib import ExitStack
from typing import Any, TypedDict
from uuid import UUID

import pytest
from langchain_core.messages import AIMessage

from fixtures.python.samples import Colour, Level, samples
from langgraph_compat import SQLSaver
from langgraph_compat.errors import InvalidInputError, SerializationError
from tests.support import official_saver
from tests.support.goldens import rows_of
from tests.support.savers import config, exact, put, put_arguments, values_at

# JSONB rejects or changes most of these.
AWKWARD = {
    "nul": "a\0b",
    "escaped nul": "a\\u0000b",
    "nan": float("nan"),
    "infinity": float("inf"),
    "minus infinity": float("-inf"),
    "minus zero": -0.0,
    "whole float": 3.0,
    "1e16": 1e16,
    "largest": 1.7976931348623157e308,
    "smallest": 5e-324,
    "largest integer": 2**64 - 1,
    "str enum": Colour.RED,
    "int enum": Level.HIGH,
    "true": True,
    "none": None,
    "empty": "",
    "long": "é" * 100_000,
    "bytes": b"",
}


class State(TypedDict):
    value: Any
    other: int


def test_awkward_values_come_back_exactly(saver, layout, database):
    values = AWKWARD | {"nested": list(AWKWARD.values())}
    where = put(saver, values)
    saver.put_writes(where, list(values.items()), "task")
    with ExitStack() as stack:
        readers = [saver, stack.enter_context(SQLSaver(database))]
        if layout == "python":
            readers.append(stack.enter_context(official_saver(database)))
        for reader in readers:
            found = reader.get_tuple(where)
            assert exact(found.checkpoint["channel_values"]) == exact(values)
            assert exact({channel: value for _, channel, value in found.pending_writes}) == exact(values)


def test_awkward_values_survive_checkpoints_that_only_carry_them(saver, database):
    _, checkpoint, _, _ = arguments = put_arguments(dict(AWKWARD))
    where = saver.put(*arguments)
    with SQLSaver(database) as other:
        for writer in saver, other:
            checkpoint = checkpoint | {"id": checkpoint["id"] + "0"}
            where = writer.put(where, checkpoint, {}, {})
            assert exact(values_at(saver)) == exact(AWKWARD)


def test_every_type_comes_back_as_langgraphs_serializer_gives_it(saver):
    values = samples() | {"many": samples()["classes"] * 200}
    put(saver, values)
    expected = {name: saver.serde.loads_typed(saver.serde.dumps_typed(value)) for name, value in values.items()}
    assert exact(values_at(saver)) == exact(expected)


def test_unknown_checkpoint_keys_are_kept(saver):
    where, checkpoint, metadata, versions = put_arguments({"n": 1})
    checkpoint["from_the_future"] = {"a": [1, None]}
    assert exact(saver.get(saver.put(where, checkpoint, metadata, versions))) == exact(checkpoint)


@pytest.mark.parametrize("thread_id", [0, UUID(int=5)])
def test_a_thread_id_may_be_an_int_or_a_uuid(saver, thread_id):
    saver.put_writes(put(saver, {"n": [1]}, config(thread_id)), [("n", 2)], "task")
    for spelling in thread_id, str(thread_id):
        assert saver.get_tuple(config(spelling)).pending_writes == [("task", "n", 2)]
        assert len(list(saver.list(config(spelling)))) == 1
    saver.delete_thread(thread_id)
    assert not list(saver.list(None))


def test_a_thread_id_of_none_is_refused(saver):
    put(saver, {"n": 1}, config("None"))
    for call in (
        lambda: put(saver, {"n": 2}, config(None)),
        lambda: saver.put_writes(config(None, "", "1"), [("n", 2)], "task"),
        lambda: saver.get_tuple(config(None)),
        lambda: list(saver.list(config(None))),
        lambda: saver.delete_thread(None),
    ):
        with pytest.raises(InvalidInputError, match="thread_id"):
            call()
    assert [one.checkpoint["channel_values"] for one in saver.list(None)] == [{"n": 1}]


def test_names_are_only_text(saver):
    names = [
        "a",
        "A",
        "a ",
        "%",
        "_",
        "'; DROP TABLE checkpoints; --",
        '"{a,b}"',
        "\\",
        "$1 %s :x ?",
        "NULL",
        "🙂",
    ]
    for name in names:
        where = put(saver, {name: [name]}, config(name, name))
        saver.put_writes(where, [(name, name)], name, name)
    saver.delete_thread("%")
    for name in set(names) - {"%"}:
        [found] = saver.list(config(name, name))
        assert (found.checkpoint["channel_values"], found.pending_writes) == ({name: [name]}, [(name,) * 3])


def test_a_value_that_cannot_be_serialized_is_named_by_its_channel(saver, database):
    where = put(saver, {})
    before = rows_of(database)
    values = {"fine": [1], "handle": [object()]}
    with pytest.raises(SerializationError, match="'handle'"):
        put(saver, values, where)
    with pytest.raises(SerializationError, match="'handle'"):
        saver.put_writes(where, list(values.items()), "task")
    assert rows_of(database) == before


def test_no_object_is_shared_between_the_caller_and_two_reads(saver):
    def messages():
        return [AIMessage(f"{n} " * 300, id=str(n), additional_kwargs={"tags": []}) for n in range(20)]

    given = messages()
    first = put(saver, {"messages": given}, metadata={"tags": ["a"]})
    given[3].additional_kwargs["tags"].append("changed in place")
    second = put(saver, {"messages": given}, first)
    read = saver.get_tuple(first)
    read.checkpoint["channel_values"]["messages"][5].additional_kwargs["tags"].append("changed by a reader")
    read.checkpoint["channel_versions"].clear()
    read.metadata["tags"].clear()
    assert values_at(saver, first) == {"messages": messages()}
    assert values_at(saver, second) == {"messages": given}
    assert saver.get_tuple(first).metadata == {"tags": ["a"]}


def test_versions_rise_and_mix_with_the_official_ones(sqlite_path):
    with SQLSaver(sqlite_path) as saver, official_saver(sqlite_path) as official:
        versions = [saver.get_next_version(None, None)]
        for issuer in [official, saver, saver] * 5:
            versions.append(issuer.get_next_version(versions[-1], None))
        assert versions == sorted(set(versions))
        # Forks of one checkpoint must not give different values the same version.
        assert saver.get_next_version(versions[0], None) != saver.get_next_version(versions[0], None)
