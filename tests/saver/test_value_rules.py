"""`require_encryption`, `warn_value_bytes` and `max_value_bytes`."""

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.compact.key_rings import RINGS, VERSIONS
from fixtures.python.scenarios import SCENARIOS, encrypting
from langgraph_compat import Sessions, SQLSaver, copy_threads
from langgraph_compat.errors import InvalidInputError, RefusedError
from tests.support.graphs import prose, talk, transcript_graph
from tests.support.key_rings import restore_mixed_keys
from tests.support.savers import config, put, values_at

LARGE = [prose(n) for n in range(9)]
PLAINTEXT = r"thread 't'.*not encrypted.*copy_threads"


def requiring(database, layout="python", serde=None):
    return SQLSaver(database, layout=layout, serde=serde or encrypting(), require_encryption=True)


def test_a_saver_that_would_write_plaintext_is_refused(sqlite_path):
    for options in {}, {"serde": JsonPlusSerializer()}, {"serde": encrypting(), "layout": "js"}:
        with pytest.raises(InvalidInputError, match="require_encryption"):
            SQLSaver(sqlite_path, require_encryption=True, **options)
    with requiring(sqlite_path) as saver:
        saver.serde = JsonPlusSerializer()
        with pytest.raises(InvalidInputError, match="require_encryption"):
            put(saver, {"value": [1]})


def test_a_serializer_that_leaves_some_values_plain_cannot_store_them(database):
    class Sparing(EncryptedSerializer):
        def dumps_typed(self, value):
            return self.serde.dumps_typed(value) if value == 1 else super().dumps_typed(value)

    with requiring(database, "compact", Sparing(encrypting().cipher)) as saver:
        stored = put(saver, {"value": LARGE})
        with pytest.raises(RefusedError, match="channel 'value' of thread 't'"):
            put(saver, {"value": 1}, stored)
        assert values_at(saver) == {"value": LARGE}


@pytest.mark.parametrize("layout", ["python", "compact"])
@pytest.mark.parametrize("value", [1, ["small"], LARGE], ids=["inline", "small", "large"])
def test_plaintext_is_refused_until_it_is_encrypted_in_place(database, layout, value):
    with SQLSaver(database, layout=layout, require_encryption=False) as plain, requiring(database, layout) as saver:
        stored = put(plain, {"value": value})
        for read in values_at, values_at, lambda saver: list(saver.list(config())):
            with pytest.raises(RefusedError, match=PLAINTEXT):
                read(saver)
        copy_threads(plain, saver)
        assert values_at(saver) == values_at(saver) == {"value": value}
        plain.put_writes(stored, [("value", value)], "task")
        with pytest.raises(RefusedError, match=PLAINTEXT):
            values_at(saver)


@pytest.mark.parametrize("layout", ["python", "compact"])
def test_encrypted_deltas_transcripts_and_sessions_are_read(database, layout):
    delta = SCENARIOS["delta"]
    with requiring(database, layout) as saver, SQLSaver(database, serde=encrypting()) as lenient:
        delta.start(delta.build(saver), config("delta"))
        talk(transcript_graph(saver), 2, "transcript")
        for build, name in (delta.build, "delta"), (transcript_graph, "transcript"):
            ours, expected = (
                [s.values for s in build(one).get_state_history(config(name))] for one in (saver, lenient)
            )
            assert ours == expected and any(ours)
        Sessions(saver).save("session", {"value": LARGE, "n": 1})
        assert Sessions(saver).load("session") == {"value": LARGE, "n": 1}


def test_a_value_under_several_keys_counts_as_encrypted(database, kind):
    restore_mixed_keys(database, kind)
    with requiring(database, serde=EncryptedSerializer(RINGS["naming"](*reversed(VERSIONS)))) as saver:
        assert values_at(saver, config("naming"))["pages"]


@pytest.mark.parametrize("layout", ["python", "compact", "js"])
def test_a_value_over_the_limit_is_refused_and_nothing_is_stored(database, layout):
    with SQLSaver(database, layout=layout, max_value_bytes=103) as saver:
        stored = put(saver, {"value": "x" * 101})
        with pytest.raises(RefusedError, match=r"channel 'value' in thread 't'.* 104 bytes"):
            put(saver, {"other": 1, "value": "x" * 102}, stored)
        with pytest.raises(RefusedError, match="channel 'value' in thread 't'"):
            saver.put_writes(stored, [("other", 1), ("value", LARGE)], "task")
        assert [(found.config, found.pending_writes) for found in saver.list(config())] == [(stored, [])]


def test_sessions_and_transcripts_keep_to_the_limit(sqlite_path):
    with SQLSaver(sqlite_path, max_value_bytes=600) as saver:
        sessions = Sessions(saver)
        for save in (
            lambda: sessions.save("s", {"value": LARGE}),
            lambda: sessions.save_pending("s", [{"tool_call_id": "c", "result": LARGE}]),
            lambda: transcript_graph(saver).invoke({"messages": [("user", prose(1))]}, config(), durability="exit"),
        ):
            with pytest.raises(RefusedError, match="max_value_bytes"):
                save()
        assert saver.list_threads() == []


def test_a_large_value_is_stored_with_one_warning_for_its_thread_and_channel(sqlite_path, caplog):
    with SQLSaver(sqlite_path, warn_value_bytes=100) as saver:
        for name in "aab":
            put(saver, {"value": LARGE, "small": 1}, config(name))
        assert values_at(saver, config("a"))["value"] == LARGE
    size = len(JsonPlusSerializer().dumps_typed(LARGE)[1])
    assert [record.args for record in caplog.records] == [("a", "value", size), ("b", "value", size)]
    with pytest.raises(InvalidInputError, match="max_value_bytes"):
        SQLSaver(sqlite_path, max_value_bytes=0)
