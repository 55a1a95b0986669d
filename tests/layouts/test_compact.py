"""The compact layout: small for each kind of change, and never shorter state."""

import hashlib
import json
import os
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.compact.generate import FOLDER, THREADS
from fixtures.python.scenarios import encrypting, thread
from fixtures.python.tables import load_rows
from langgraph_compat import SQLSaver
from langgraph_compat.db import piece_queries
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError, SerializationError
from langgraph_compat.layouts.compact import chunker, compactor
from langgraph_compat.reader import pieces
from langgraph_compat.wire import compact, compact_frames
from langgraph_compat.wire.records import Serialized
from tests.support import connect, official_saver, run_sql
from tests.support.agents import converse, deep_agent, stock_agent
from tests.support.graphs import log_graph, prose, states, talk, transcript_graph
from tests.support.savers import config, put, values_at

ITEMS = [prose(n) for n in range(140)]
CHANGES = {
    "append": lambda step: ITEMS[: 100 + step],
    "edit": lambda step: [*ITEMS[:50], prose(-step), *ITEMS[51:100]],
    "trim": lambda step: ITEMS[step : 100 + step],
    "dict": lambda step: {f"file{n}": prose(-n) if n < step else ITEMS[n] for n in range(100)},
    "nested": lambda step: {"documents": {"pages": ITEMS[step : 100 + step]}, "step": step},
    "text": lambda step: "\n".join([*ITEMS[:50], prose(-step), *ITEMS[step + 50 :]]),
}


def piece_data(database):
    with connect(database) as connection:
        return [tuple(map(bytes, row)) for row in connection.execute("SELECT piece_id, data FROM compat_pieces")]


@pytest.mark.parametrize("serde", [lambda: None, encrypting], ids=["plain", "encrypted"])
@pytest.mark.parametrize("change", CHANGES)
def test_twelve_versions_cost_about_one_even_for_savers_that_never_saw_the_thread(database, change, serde):
    stored = [config()]
    for step in range(12):
        with SQLSaver(database, layout="compact", serde=serde()) as saver:
            stored.append(put(saver, {"value": CHANGES[change](step)}, stored[-1]))
            saver.put_writes(stored[-1], [("value", CHANGES[change](step + 1))], "task")
    with SQLSaver(database, serde=serde()) as saver:
        assert [values_at(saver, where)["value"] for where in stored[1:]] == list(map(CHANGES[change], range(12)))
        assert saver.stats().bytes < 2 * len(json.dumps(CHANGES[change](0)))


values = st.recursive(
    st.sampled_from([None, 1, "", "x" * 20_000, ITEMS[0], bytes(range(256)) * 60, ITEMS, [0] * 5000, {1, 2}]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=120)
@given(values, st.integers(0, 3))
def test_any_bytes_come_back_from_their_pieces(value, cut_short):
    tag, data = JsonPlusSerializer().dumps_typed(value)
    stored = Serialized(tag, data[: len(data) - cut_short] or b"\xc1")
    tree = compactor.build(stored)
    pieces = compactor.stored_pieces(tree, tree.ids)
    assert compact.assemble(compact.read_head(compact.write_head(tree.head).data), pieces, {}) == stored
    largest = max(map(len, map(tree.leaves.content, tree.leaves.ids)), default=0)
    assert largest <= chunker.LARGEST_GROUP + chunker.LARGEST_ITEM + 64


SAID = [HumanMessage(text, id="m") for text in ("hi", ITEMS[0], ITEMS[1], prose(2, 4000))]
some_items = st.lists(st.sampled_from([1, *ITEMS[:9], prose(1, 4000), [ITEMS[:30]], *SAID]), max_size=15)


@settings(max_examples=200)
@given(st.tuples(*[some_items] * 6), st.booleans(), st.booleans())
def test_reusing_an_earlier_version_changes_no_cut(parts, as_dict, was_read):
    start, removed, added, middle, dropped, end = (
        [(f"{n} {at}", x) for at, x in enumerate(p)] for n, p in enumerate(parts)
    )
    old, new = (
        Serialized(*JsonPlusSerializer().dumps_typed(dict(pairs) if as_dict else [item for _, item in pairs]))
        for pairs in ([*start, *removed, *middle, *dropped], [*start, *added, *middle, *end])
    )
    earlier = compactor.build(old)
    if was_read:
        earlier.leaves.between_items = None
    assert compactor.build(new, earlier=earlier) == compactor.build(new)


@settings(max_examples=60)
@given(st.lists(some_items, min_size=2, max_size=5), st.sampled_from([0, 150, 900]), st.booleans(), st.booleans())
def test_appending_gives_the_same_tree_and_every_new_piece(additions, length, was_read, is_keyed):
    items, key = [*chat(length), "first"], compact.DataKey(bytes(32)) if is_keyed else None
    tree = compactor.build(Serialized(*JsonPlusSerializer().dumps_typed(items)), key)
    pieces = compactor.stored_pieces(tree, tree.ids)
    for added in additions:
        value = Serialized(*JsonPlusSerializer().dumps_typed(items := items + added))
        if was_read:
            tree.leaves.between_items = None
        built = compactor.build(value, key)
        # It declines if the last leaf grew, and an inner piece names it.
        tree, new = compactor.extend(value, tree) or (built, compactor.stored_pieces(built, built.ids))
        assert tree == built
        pieces |= new
        assert compact.leaves_of(tree.head, pieces, {}, compact.leaf_opener(key), b"-" * tree.leaves.start)[1] == [
            *map(built.leaves.content, built.leaves.ids)
        ]


def test_an_agents_turn_cuts_no_list_anew(database, monkeypatch):
    cut, sizes = chunker.cut, []
    with SQLSaver(database, layout="compact") as saver:
        converse(agent := stock_agent(saver), 5)
        monkeypatch.setattr(chunker, "cut", lambda value, *rest: sizes.append(len(value.data)) or cut(value, *rest))
        converse(agent, 15, start=5)
        assert saver.verify() == []
    assert max(sizes, default=0) < 4000


def test_a_delta_channels_snapshot_is_taken_from_memory(database, monkeypatch):
    with SQLSaver(database, layout="compact") as saver:
        said = converse(agent := deep_agent(saver), 14)
        assert piece_data(database)
        with monkeypatch.context() as patch:
            patch.setattr(piece_queries, "fetch", None)
            assert agent.get_state(config()).values["messages"] == said
    with SQLSaver(database) as saver:
        assert deep_agent(saver).get_state(config()).values["messages"] == said


@cache
def _said(number):
    return prose(number, 60)


def chat(length):
    return [HumanMessage(_said(n), id=str(n)) for n in range(length)]


@pytest.mark.parametrize("serde", [lambda: None, encrypting], ids=["plain", "encrypted"])
def test_a_put_hashes_what_changed_and_notices_an_edit_in_place(database, serde, monkeypatch):
    with SQLSaver(database, layout="compact", serde=serde()) as saver:
        latest = put(saver, {"messages": (said := chat(300))})
        hashed, leaf_id = [], compact.leaf_id
        monkeypatch.setattr(compact, "leaf_id", lambda plain, **key: hashed.append(plain) or leaf_id(plain, **key))
        del said[:3]
        said[150].additional_kwargs["edited"] = True
        said.append(AIMessage(prose(0), id="new"))
        put(saver, {"messages": said}, latest)
        assert len(hashed) <= 8
    monkeypatch.undo()
    with SQLSaver(database, serde=serde()) as saver:
        assert values_at(saver) == {"messages": said}


@pytest.mark.parametrize("serde", [lambda: None, encrypting], ids=["plain", "encrypted"])
def test_a_written_message_is_one_piece_and_outlasts_its_write(database, kind, serde):
    *said, last = chat(5)
    with SQLSaver(database, layout="compact", serde=serde()) as saver:
        first = put(saver, {"messages": said})
        saver.put_writes(first, [("messages", [last]), ("messages", last)], "task")
        assert saver.get_tuple(first).pending_writes == [("task", "messages", [last]), ("task", "messages", last)]
        assert len(piece_data(database)) == (4 if kind == "sqlite" and serde() is None else 5)
        put(saver, {"messages": [*said, last]}, first)
        assert len(piece_data(database)) == 5
        saver.prune(["t"])
    with SQLSaver(database, serde=serde()) as saver:
        assert values_at(saver) == {"messages": [*said, last]}


@pytest.mark.parametrize("serde", [lambda: None, encrypting], ids=["plain", "encrypted"])
def test_a_read_fetches_only_what_another_saver_added(database, serde, monkeypatch):
    fetch, fetched = piece_queries.fetch, []
    with (
        SQLSaver(database, layout="compact", serde=serde()) as saver,
        SQLSaver(database, layout="compact", serde=serde()) as other,
    ):
        first = put(saver, {"messages": chat(100)})
        put(other, {"messages": chat(101)}, first)
        monkeypatch.setattr(piece_queries, "fetch", lambda *args: fetched.extend(args[2]) or fetch(*args))
        values_at(saver, first)["messages"][0].content = "edited, and not stored"
        assert (values_at(saver, first), fetched) == ({"messages": chat(100)}, [])
        assert values_at(saver) == {"messages": chat(101)}
        assert [piece_id[0] for piece_id in fetched].count(0) == 1
        saver._compat.writer.forget("t")
        assert values_at(saver) == {"messages": chat(101)}
        assert len(fetched) > 101


def test_it_can_be_switched_on_and_off_over_an_official_thread(database):
    with official_saver(database) as official:
        before = states(log_graph(official), talk(log_graph(official), 3))
    for layout in "compact", "python":
        with SQLSaver(database, layout=layout) as saver:
            graph = log_graph(saver)
            after = states(graph, talk(graph, 2))
            assert {key: after[key] for key in before} == before
            assert len(after) == len(before) + 6
            before = after


def test_official_savers_fail_loudly(database):
    with SQLSaver(database, layout="compact") as saver, official_saver(database) as official:
        put(saver, {"small": [1], "n": 1})
        with pytest.raises(NotImplementedError, match="Unknown serialization type: comp"):
            official.get_tuple(config())


def test_each_lost_or_changed_piece_is_an_error(database):
    with SQLSaver(database, layout="compact") as writer, SQLSaver(database, layout="compact") as saver:
        put(writer, {"value": ITEMS[:60]})
        marks = "%s, %s" if "://" in database else "?, ?"
        with connect(database) as connection:
            for piece_id, data in piece_data(database):
                for wrong in data[:-1], data[:-1] + bytes([data[-1] ^ 1]), b"":
                    connection.execute(
                        "UPDATE compat_pieces SET data = {} WHERE piece_id = {}".format(*marks.split(",")),
                        (wrong, piece_id),
                    )
                    with pytest.raises(DamagedDataError, match="thread 't'"):
                        values_at(saver)
                connection.execute(
                    "UPDATE compat_pieces SET data = {} WHERE piece_id = {}".format(*marks.split(",")), (data, piece_id)
                )
        assert values_at(saver) == {"value": ITEMS[:60]}
        run_sql(database, "DELETE FROM compat_pieces WHERE piece_id IN (SELECT piece_id FROM compat_pieces LIMIT 1)")
        saver._compat.writer.forget("t")
        with pytest.raises(DamagedDataError, match="is missing"):
            values_at(saver)
        # The saver that still holds the value reads it right, and its `verify` looks at what is stored.
        assert values_at(writer) == {"value": ITEMS[:60]}
        assert [finding.kind for finding in writer.verify() if finding.is_damage] == ["missing-piece"]


@pytest.mark.parametrize("removal", ["delete", "keep_latest"])
def test_a_writer_whose_pieces_were_removed_by_another_process_stores_them_again(database, removal):
    with SQLSaver(database, layout="compact") as writer, SQLSaver(database, layout="compact") as other:
        first = put(writer, {"value": ITEMS[:60]})
        put(other, {"value": [1]}, first)
        other.prune(["t"], strategy=removal)
        assert piece_data(database) == []
        put(writer, {"value": ITEMS[:61]}, first)
        assert values_at(other) == {"value": ITEMS[:61]}


def test_threads_share_no_piece(database):
    with SQLSaver(database, layout="compact") as saver:
        put(saver, {"value": ITEMS}, config("a"))
        alone = piece_data(database)
        put(saver, {"value": ITEMS}, config("b"))
        saver.delete_thread("a")
        assert sorted(piece_data(database)) == sorted(alone)
        assert values_at(saver, config("b")) == {"value": ITEMS}


def test_a_read_fetches_only_its_own_pieces_in_a_few_queries(database, monkeypatch):
    with SQLSaver(database, layout="compact") as saver:
        latest = config()
        for step in range(0, 100, 2):
            latest = put(saver, {"value": ITEMS[step : step + 40]}, latest)
        saver._compat.writer.forget("t")
        run, fetched = Connection.run, []
        monkeypatch.setattr(
            Connection, "run", lambda *args, **params: fetched.append(run(*args, **params)) or fetched[-1]
        )
        assert values_at(saver) == {"value": ITEMS[98:138]}
        assert len(fetched) <= 4
        assert sum(map(len, fetched)) <= 45 < len(piece_data(database))


def test_encryption_leaves_no_plaintext_and_no_hash_that_can_be_guessed(database):
    with SQLSaver(database, layout="compact", serde=encrypting()) as saver, SQLSaver(database) as keyless:
        put(saver, {"value": ITEMS}, config("a"))
        put(saver, {"value": ITEMS}, config("b"))
        ids, data = zip(*piece_data(database), strict=True)
        assert len(set(ids)) == len(ids)
        packed = JsonPlusSerializer().dumps_typed(ITEMS)[1]
        singles = (JsonPlusSerializer().dumps_typed(item)[1] for item in ITEMS)
        guesses = {*map(compact.leaf_id, singles), *compactor.build(Serialized("msgpack", packed)).ids}
        assert guesses.isdisjoint(ids)
        assert not any(b"\x28\xb5\x2f\xfd" in piece[:8] or ITEMS[0][:20].encode() in piece for piece in data)
        with pytest.raises(SerializationError, match="encrypted"):
            values_at(keyless, config("a"))


def test_the_cache_keeps_to_its_bound(monkeypatch):
    monkeypatch.setattr(pieces, "CACHE_BYTES", 280_000)
    with SQLSaver(":memory:", layout="compact") as saver:
        for number in range(10):
            put(saver, {"value": os.urandom(100_000)}, config(number))
        kept = [number for number in range(10) if saver._compat.writer.cache.get(str(number), "value")]
        assert kept == [8, 9]


@pytest.mark.parametrize("version", [1, 2])
def test_the_golden_database_reads_goes_on_and_is_pruned(database, kind, version):
    with SQLSaver(database, serde=encrypting()) as saver:
        saver.setup()
        with connect(database) as connection:
            for table, rows in json.loads((FOLDER / f"format-{version}-{kind}.json").read_text()).items():
                load_rows(connection, table, rows)
        assert [
            message.content for message in transcript_graph(saver).get_state(thread("transcript")).values["messages"]
        ] == ["question 0", prose(1)]
        assert saver.verify() == []
    for name, versions in THREADS[version].items():
        with SQLSaver(database, layout="compact", serde=encrypting() if "encrypted" in name else None) as saver:
            assert [found.checkpoint["channel_values"] for found in saver.list(thread(name))][::-1] == versions
            put(saver, last := {**versions[-1], "added": ITEMS[:9]}, saver.get_tuple(thread(name)).config)
            assert [found.checkpoint["channel_values"] for found in saver.list(thread(name))][::-1] == [*versions, last]
            saver.prune([name])
            assert [found.checkpoint["channel_values"] for found in saver.list(thread(name))] == [last]
            assert saver.verify([name]) == []


def test_the_dictionary_never_changes():
    assert (
        hashlib.sha256(compact_frames.dictionary()).hexdigest()
        == "0dcce76ad5ff81d3576111490fe768f7e407126b359cc54b4049a1277222fee4"
    )


def test_an_edit_in_place_frees_the_pieces_of_what_it_replaced(database):
    with SQLSaver(database, layout="compact") as saver:
        first = put(saver, {"pages": [prose(1, 600), prose(2, 600)]})
        found = saver.get_tuple(put(saver, {"pages": [prose(1, 600), prose(3, 600)]}, first))
        found.checkpoint["channel_values"]["pages"] = ["redacted"]
        saver.put(found.config, found.checkpoint, found.metadata, {})
        assert saver.verify() == []
        pages = [one.checkpoint["channel_values"]["pages"] for one in saver.list(thread("t"))]
        assert pages == [["redacted"], [prose(1, 600), prose(2, 600)]]
