"""The compact layout: small for each kind of change, and never shorter state."""

import hashlib
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.compact.generate import FOLDER, THREADS
from fixtures.python.scenarios import encrypting, thread
from fixtures.python.tables import load_rows
from langgraph_compat import SQLSaver
from langgraph_compat.db.connection import Connection
from langgraph_compat.errors import DamagedDataError, SerializationError
from langgraph_compat.layouts.compact import chunker, compactor
from langgraph_compat.reader import pieces
from langgraph_compat.wire import compact
from langgraph_compat.wire.records import Serialized
from tests.support import connect, official_saver, run_sql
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
    head, leaves, nodes = compactor.build(stored)
    pieces = nodes | {piece_id: compactor.stored_leaf(leaf, None) for piece_id, leaf in leaves.items()}
    assert compact.assemble(compact.read_head(compact.write_head(head).data), pieces, {}) == stored
    assert max(map(len, leaves.values()), default=0) <= chunker.LARGEST_GROUP + chunker.LARGEST_ITEM + 64


@settings(max_examples=80)
@given(
    st.lists(st.sampled_from([1, *ITEMS[:9], prose(1, 4000), [ITEMS[:30]]]), max_size=30),
    st.integers(0, 30),
    st.booleans(),
)
def test_reusing_an_earlier_version_changes_no_cut(items, length, as_dict):
    old, new = (
        Serialized(*JsonPlusSerializer().dumps_typed(dict(enumerate(part)) if as_dict else part))
        for part in (items[:length], items)
    )
    earlier = {piece_id: compact.Leaf(None, plain) for piece_id, plain in compactor.build(old).leaves.items()}
    assert compactor.build(new, earlier=earlier) == compactor.build(new)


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
    with SQLSaver(database, layout="compact") as saver:
        put(saver, {"value": ITEMS[:60]})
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
        with pytest.raises(DamagedDataError, match="is missing"):
            values_at(saver)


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
        guesses = {
            hashlib.sha256(piece).digest()[:16] for piece in (*singles, *chunker.cut(Serialized("msgpack", packed))[1])
        }
        assert guesses.isdisjoint(ids)
        assert not any(b"\x28\xb5\x2f\xfd" in piece[:8] or ITEMS[0][:20].encode() in piece for piece in data)
        with pytest.raises(SerializationError, match="encrypted"):
            values_at(keyless, config("a"))


def test_the_cache_keeps_to_its_bound(monkeypatch):
    monkeypatch.setattr(pieces, "CACHE_BYTES", 500_000)
    with SQLSaver(":memory:", layout="compact") as saver:
        for number in range(10):
            put(saver, {"value": os.urandom(100_000)}, config(number))
        kept = [number for number in range(10) if saver._compat.writer.cache.get(str(number), "value")]
        assert kept == [8, 9]


def test_the_golden_database_of_format_1_still_reads(database, kind):
    with SQLSaver(database, serde=encrypting()) as saver:
        saver.setup()
        with connect(database) as connection:
            for table, rows in json.loads((FOLDER / f"format-1-{kind}.json").read_text()).items():
                load_rows(connection, table, rows)
        for name, versions in THREADS.items():
            assert [found.checkpoint["channel_values"] for found in saver.list(thread(name))][::-1] == versions
        assert [
            message.content for message in transcript_graph(saver).get_state(thread("transcript")).values["messages"]
        ] == ["question 0", prose(1)]
        assert saver.verify() == []
