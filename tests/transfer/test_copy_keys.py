"""What a copy or an import stores in a saver is what that saver's serializer would write."""

import io
import json
import sys

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from fixtures.compact.key_rings import RINGS, VERSIONS, NamingRing, TryingRing, with_key
from fixtures.python.scenarios import SCENARIOS, delta, thread
from langgraph_compat import Sessions, SQLSaver, copy_threads, export_archive, import_archive, import_file
from langgraph_compat.errors import RefusedError, SerializationError
from tests.support import ROOT, official_saver, run_sql
from tests.support.copies import OTHER
from tests.support.goldens import CURRENT, RELEASES, goldens, restore, rows_of
from tests.support.graphs import damage, states, talk, transcript_graph
from tests.support.key_rings import pages_of, restore_mixed_keys
from tests.support.resuming import resuming
from tests.support.savers import config, exact, put, values_at
from tests.support.serializers import SECRETS, Order, PickleSerializer, ReversingSerializer, stored_bytes


class OwnEncryption(EncryptedSerializer):
    """A subclass, whose cipher the saver cannot tell from the rest."""


SERDES = {
    "plain": lambda: None,
    "stock": JsonPlusSerializer,
    "old": lambda: with_key("old"),
    "new": lambda: with_key("new"),
    "naming": lambda: EncryptedSerializer(NamingRing("new", "old")),
    "trying": lambda: EncryptedSerializer(TryingRing("new", "old")),
    "pickle": PickleSerializer,
    "reversing": ReversingSerializer,
    "subclass": lambda: OwnEncryption(with_key("own").cipher),
}
ENCRYPTING = ("old", "new", "naming", "trying", "subclass")
CHANGES = [
    ("plain", "new"),
    ("old", "new"),
    ("old", "plain"),
    ("old", "naming"),
    ("old", "trying"),
    ("plain", "reversing"),
    ("reversing", "plain"),
    ("pickle", "subclass"),
]


def fill(saver):
    first = put(saver, SECRETS, metadata={"writes": {"node": "swordfish"}})
    saver.put_writes(first, list(SECRETS.items()), "task")
    unversioned = {**saver.get_tuple(first).checkpoint, "id": "z", "channel_versions": {}}
    saver.put(first, unversioned, {}, {})
    saver.put_writes(config(checkpoint_id="loose"), [("text", "swordfish")], "task")
    Sessions(saver).save("session", {"messages": [{"role": "user", "content": "swordfish"}]})
    talk(transcript_graph(saver), 1, "transcript")


def contents(saver):
    listed = [(found.checkpoint["channel_values"], found.pending_writes) for found in saver.list(config())]
    return exact(listed), Sessions(saver).load("session"), states(transcript_graph(saver), config("transcript"))


def check_landed(database, name, expected):
    reader = with_key("new") if name == "trying" else SERDES[name]()
    with SQLSaver(database, serde=reader) as saver:
        assert contents(saver) == expected
    if name in ENCRYPTING:
        assert not any(word in stored_bytes(database) for word in (b"swordfish", b"4111111111111111", b"question"))
        with SQLSaver(database, serde=with_key("other")) as saver:
            for found in (config(), config("session")):
                with pytest.raises(SerializationError):
                    saver.get_tuple(found)


@pytest.mark.parametrize(("before", "after"), CHANGES)
def test_a_copy_and_a_change_in_place_give_what_the_target_would_write(
    database, kind, layout, make_database, before, after
):
    with SQLSaver(database, layout=layout, serde=SERDES[before]()) as source:
        fill(source)
        expected = contents(source)
        for target, outcome in ((make_database(OTHER[kind]), "written"), (database, "replaced")):
            with SQLSaver(target, serde=SERDES[after]()) as saver:
                assert getattr(copy_threads(source, saver, decrypt=after == "plain"), outcome) == 3
                check_landed(target, after, expected)
                rows = rows_of(target)
                assert copy_threads(source, saver, decrypt=after == "plain").unchanged == 3
                assert rows_of(target) == rows
                assert damage(saver) == [] or after == "reversing"


@pytest.mark.parametrize("name", ["naming", "pickle", "subclass"])
def test_an_archive_lands_in_the_savers_own_form_and_restores_from_it(database, layout, make_database, name):
    with SQLSaver(make_database("sqlite")) as source:
        fill(source)
        expected = contents(source)
        export_archive(source, archive := io.BytesIO())
    for target in (database, make_database("sqlite")):
        with SQLSaver(target, serde=SERDES[name]()) as saver:
            assert import_archive(saver, io.BytesIO(archive.getvalue()), layout=layout).written == 3
            assert import_archive(saver, io.BytesIO(archive.getvalue()), layout=layout).unchanged == 3
            export_archive(saver, archive := io.BytesIO())
        check_landed(target, name, expected)


def test_a_serializer_that_keeps_langgraphs_tags_restores_its_own_archive_and_a_plain_one(database):
    for serde in (None, ReversingSerializer()):
        with SQLSaver(":memory:", layout="compact", serde=serde) as source:
            put(source, SECRETS)
            export_archive(source, archive := io.BytesIO())
        with SQLSaver(database, serde=ReversingSerializer()) as saver:
            import_archive(saver, io.BytesIO(archive.getvalue()), replace=True)
            assert values_at(saver) == SECRETS


@pytest.mark.parametrize("release", [RELEASES[0], CURRENT])
def test_the_official_saver_resumes_an_encrypted_copy_of_its_threads(release, kind, make_database):
    source = restore(release, make_database(kind))
    names = [name for name in goldens(release, kind) if name not in ("pickle", "encrypted")]
    targets = make_database(kind), make_database(OTHER[kind])
    for target in targets:
        with SQLSaver(target, serde=with_key("new")) as saver:
            assert copy_threads(source, saver, thread_ids=names).needs_our_saver == []
            assert copy_threads(source, saver, thread_ids=names).unchanged == len(names)
        assert b"Oslo" not in stored_bytes(target)
    for name in names:
        if "resumed" in goldens(release, kind)[name]:
            with official_saver(source) as original:
                expected = resuming(original, name)
            for target in targets:
                with official_saver(target, with_key("new")) as copy:
                    assert resuming(copy, name) == expected, name


def test_a_pruned_delta_thread_keeps_its_state_on_postgres(sqlite_path, postgres_url):
    with (
        SQLSaver(sqlite_path, serde=with_key("old")) as source,
        SQLSaver(postgres_url, serde=with_key("new")) as target,
    ):
        SCENARIOS["delta"].start(delta(source), thread("t"))
        source.prune(["t"])
        copy_threads(source, target)
        assert delta(target).get_state(thread("t")).values == {"log": ["start", *"abcd"]}
    with official_saver(postgres_url, with_key("new")) as official:
        assert delta(official).get_state(thread("t")).values == {"log": ["start", *"abcd"]}


@pytest.mark.parametrize("name", ["stock", "new", "pickle"])
def test_a_source_that_cannot_be_decrypted_is_refused(database, layout, make_database, name):
    with SQLSaver(database, layout=layout, serde=with_key("old")) as saver:
        put(saver, SECRETS)
        export_archive(saver, archive := io.BytesIO())
    rows = rows_of(database)
    with (
        SQLSaver(make_database("sqlite"), serde=SERDES[name]()) as other,
        SQLSaver(database, serde=SERDES[name]()) as same,
    ):
        for replace in (False, True):
            for target in (other, same):
                with pytest.raises(RefusedError, match="the `serde` that wrote it"):
                    copy_threads(database, target, replace=replace)
        with pytest.raises(RefusedError, match="the `serde` that wrote it"):
            import_archive(other, io.BytesIO(archive.getvalue()))
        assert other.get_tuple(config()) is None
    assert rows_of(database) == rows


def test_a_url_and_a_saver_without_a_serde_get_the_bytes(sqlite_path, postgres_url):
    with SQLSaver(sqlite_path, serde=with_key("old")) as source, SQLSaver(postgres_url, schema="s") as keyless:
        put(source, SECRETS)
        copy_threads(source, postgres_url)
        copy_threads(sqlite_path, keyless)
    for schema in (None, "s"):
        with SQLSaver(postgres_url, schema=schema, serde=with_key("old")) as saver:
            assert values_at(saver) == SECRETS
    assert b"swordfish" not in stored_bytes(postgres_url)


def test_a_different_thread_under_the_same_id_is_still_refused(database, make_database):
    with SQLSaver(make_database("sqlite")) as source, SQLSaver(database, serde=with_key("new")) as target:
        first = put(source, {"text": "one"})
        copy_threads(source, database)
        assert copy_threads(source, target).replaced == 1
        put(source, {"text": "two"}, first)
        with pytest.raises(RefusedError, match="different thread"):
            copy_threads(source, target)
        with SQLSaver(database, serde=with_key("other")) as other, pytest.raises(RefusedError, match="another key"):
            copy_threads(source, other)
        assert values_at(target) == {"text": "one"}


def test_only_a_custom_serializer_needs_the_classes(sqlite_path, make_database, monkeypatch):
    with SQLSaver(sqlite_path) as source:
        put(source, {"order": Order(1)})
    with SQLSaver(make_database("sqlite"), serde=with_key("new")) as keyed:
        with monkeypatch.context() as patch, SQLSaver(":memory:", serde=PickleSerializer()) as custom:
            patch.delattr(sys.modules[Order.__module__], "Order")
            copy_threads(sqlite_path, keyed)
            with pytest.raises(RefusedError, match=r"Could not rebuild .*Order"):
                copy_threads(sqlite_path, custom)
        assert values_at(keyed) == {"order": Order(1)}


def test_pickles_are_encrypted_for_a_target_that_reads_them(database, kind, make_database):
    source = restore(CURRENT, make_database(OTHER[kind]))
    serde = EncryptedSerializer(with_key("new").cipher, JsonPlusSerializer(pickle_fallback=True))
    with SQLSaver(database, serde=with_key("new")) as saver, pytest.raises(RefusedError, match="'pickle'"):
        copy_threads(source, saver, thread_ids=["pickle"])
    with SQLSaver(database, serde=serde) as saver:
        copy_threads(source, saver, thread_ids=["pickle"])
        assert b"fractions" not in stored_bytes(database)
        assert resuming(saver, "pickle")[1] == goldens(CURRENT, kind)["pickle"]["resumed"]


def test_a_thread_in_js_form_is_encrypted_only_as_a_python_one(database, make_database):
    with SQLSaver(source := make_database("sqlite"), layout="js") as saver:
        put(saver, {"text": "swordfish"})
    with SQLSaver(database, serde=with_key("new")) as saver, SQLSaver(":memory:") as plain:
        with pytest.raises(RefusedError, match='layout="python"'):
            copy_threads(source, saver)
        copy_threads(source, saver, layout="python")
        assert b"swordfish" not in stored_bytes(database)
        copy_threads(saver, plain, layout="js", decrypt=True)
        assert values_at(saver) == values_at(plain) == {"text": "swordfish"}


@pytest.mark.parametrize("name", RINGS)
def test_a_copy_in_place_puts_a_thread_with_mixed_keys_under_one(database, kind, name):
    restore_mixed_keys(database, kind)
    serde = EncryptedSerializer(RINGS[name](*reversed(VERSIONS)))
    with SQLSaver(database, serde=serde) as source, SQLSaver(database, serde=serde) as target:
        assert copy_threads(source, target, thread_ids=[name]).replaced == 1
    with SQLSaver(database, serde=EncryptedSerializer(RINGS[name]("third"))) as saver:
        assert pages_of(saver, name) == list(VERSIONS.values())


@pytest.mark.parametrize("name", ["new", "subclass"])
def test_another_runtimes_file_lands_encrypted(database, layout, name):
    path = ROOT / "fixtures" / "described" / "ralph.json"
    document = json.loads(path.read_text()) | {"note": "swordfish"}
    with SQLSaver(database, layout=layout, serde=SERDES[name]()) as saver, SQLSaver(":memory:") as plain:
        outcomes = [
            import_file(target, io.BytesIO(json.dumps(document).encode()), thread_id="t").outcome
            for target in (plain, saver, saver)
        ]
        assert outcomes == ["written", "written", "unchanged"]
        assert Sessions(saver).load("t") == Sessions(plain).load("t")
        with pytest.raises(RefusedError, match="different thread"):
            import_file(saver, path, thread_id="t")
    assert b"swordfish" not in stored_bytes(database)
    assert "patch" not in str(run_sql(database, "SELECT metadata FROM checkpoints"))


def test_reclaiming_space_keeps_a_transcript_whose_pointer_has_custom_bytes(database, layout):
    with SQLSaver(database, layout=layout, serde=ReversingSerializer()) as saver:
        before = states(graph := transcript_graph(saver), talk(graph, 2))
        saver.reclaim_space()
        assert states(graph, config()) == before
