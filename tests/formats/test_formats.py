"""What holds for every format: round trips, bad files, the stored form and the command line."""

import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from fixtures.python.scenarios import encrypting
from fixtures.python.tables import load_rows
from fixtures.sessions import generate
from langgraph_compat import Sessions, SQLSaver, copy_threads, export_file, import_file, summarize
from langgraph_compat.errors import InvalidInputError, RefusedError
from tests.support import connect, official_saver
from tests.support.cli import run
from tests.support.formats import DESCRIBED, SAMPLES, exported, imported, memory_saver, sample  # noqa: F401
from tests.support.savers import config, exact

AWKWARD = {
    "nul\0": ["\0", "\ud83d", 2**70, 1e16, -0.0, 1.0, True, None, "long " * 900],
    "__start__": {"lc": 1, "type": "constructor", "id": ["os", "system"], "kwargs": {}},
    "": None,
    "k" * 3000: 1e300,
}
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


def objects_in(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [*([value] if isinstance(value, dict) else []), *(found for c in children for found in objects_in(c))]


def open_objects(document):
    """The objects that may have unknown keys: all but Rust's maps of versions."""
    closed = [c[key] for c in objects_in(document) for key in ("channel_versions", "versions_seen") if key in c]
    return [found for found in objects_in(document) if not any(found is inner for inner in objects_in(closed))]


def test_import_then_export_gives_equal_json(saver):
    for name, format in SAMPLES.items():
        awkward = sample(name)
        for found in open_objects(awkward):
            found |= AWKWARD
        for thread, document in [(name, sample(name)), (f"awkward-{name}", awkward)]:
            assert imported(saver, document, thread).format == format
            assert exact(exported(saver, format, thread)[0]) == exact(document)
    assert saver.verify() == []


@settings(max_examples=40)
@given(st.sampled_from(list(SAMPLES)), st.data())
def test_unknown_keys_anywhere_come_back(name, data):
    document = sample(name)
    for found in data.draw(st.lists(st.sampled_from(open_objects(document)), min_size=1, max_size=3)):
        found.setdefault(
            data.draw(st.sampled_from(["x", "extra_key", "__end__", "rust:x", "branch:to:x"])), data.draw(JSON)
        )
    with SQLSaver(":memory:") as saver:
        imported(saver, document)
        assert exact(exported(saver, SAMPLES[name])[0]) == exact(document)


def test_an_imported_thread_is_an_ordinary_one(database, make_database):
    copy = make_database("sqlite")
    for name in SAMPLES:
        imported(database, sample(name), name)
    with official_saver(database) as official:
        assert official.get_tuple(config("ralph")).checkpoint["channel_values"] == sample("ralph")
    copy_threads(database, copy, layout="js")
    for name, format in SAMPLES.items():
        assert exported(copy, format, name)[0] == sample(name), name


def test_the_goldens_of_our_stored_form(database, kind):
    golden = json.loads((generate.FOLDER / f"format-1-{kind}.json").read_text(encoding="utf-8"))
    with official_saver(database), connect(database) as connection:
        for table, rows in golden.items():
            load_rows(connection, table, rows)
    with SQLSaver(database) as saver:
        for name, format in SAMPLES.items():
            assert exact(exported(saver, format, name)[0]) == exact(sample(name))
        sessions = Sessions(saver)
        assert list(sessions.load("session").items()) == list(generate.STATE.items())
        assert sessions.load_pending("session") == sessions.load_pending("unsaved") == generate.PENDING
        assert [entry["name"] for entry in sessions.list(tags=["a"])] == ["Golden"]
        assert sessions.get_metadata("agent-state")["created_at"] == "2026-02-01T10:00:00.000000+00:00"


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_as_people_save_it(memory, tmp_path, name):
    text = json.dumps(sample(name), indent="\t", ensure_ascii=False).replace("\n", "\r\n") + "\r\n\r\n"
    forms = [text.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be")]
    for number, data in enumerate([*forms, gzip.compress(text.encode())]):
        import_file(memory, io.BytesIO(data), thread_id=str(number))
        assert exported(memory, SAMPLES[name], str(number))[0] == sample(name)


def changed(name, *path, to=...):
    holder = document = sample(name)
    for step in path[:-1]:
        holder = holder[step]
    if to is ...:
        del holder[path[-1]]
    else:
        holder[path[-1]] = to
    return json.dumps(document)


BAD_FILES = [
    (changed("rust-checkpoint", "ts"), "`ts` is missing"),
    (changed("rust-checkpoint", "ts", to="2026-13-01T00:00:00Z"), "`ts` is .* must be a time"),
    (
        changed("rust-checkpoint", "channel_versions", "log", to=2**31),
        "`channel_versions.log` is 2147483648.*less than",
    ),
    (changed("rust-checkpoint", "versions_seen", "write", "count", to="1"), "`versions_seen.write.count`"),
    (changed("rust-tuples", 1, "metadata", "step", to=-1), r"`\[1\].metadata.step` is -1"),
    (changed("rust-tuples", 0, "config"), r"`\[0\].config` is missing"),
    (changed("rust-tuples", 1, to=3), r"`\[1\]` is 3"),
    (changed("rust-tuples", 1, "checkpoint", "thread_id", to="other"), "both 'weather-1' and 'other'"),
    (changed("ralph", "version", to=2), "unsupported version: `version` is 2"),
    (changed("ralph", "version", to=True), "unsupported version"),
    (changed("ralph", "version"), "unsupported version: `version` is missing"),
    (changed("ralph", "prompt"), "`prompt` is missing"),
    (changed("ralph", "iteration", to="3"), '`iteration` is "3", and it must be a valid integer'),
    (changed("codetether", "reason", to="bored"), "`reason`.*max_steps_exhausted"),
    (changed("codetether", "blockers", 0, to={}), r"`blockers\[0\]` is an object"),
    (changed("agent-state", "version", to=2), "unsupported version"),
    (changed("agent-state", "messages", 0, "role", to="tool"), r"`messages\[0\].role`"),
    (changed("agent-state", "messages", 2, "content", 1, "toolUseId"), r"`messages\[2\].content\[1\].toolUseId`"),
    (changed("agent-state", "todos", 0, "status", to="done"), r"`todos\[0\].status`"),
    ('{"name": "a package", "version": 1}', "not recognised"),
    ("[]", "not recognised"),
    ("", "empty"),
    ('{\n\n"version": 1,\n', "Line 3.*not valid JSON"),
    ('{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
    ('{"iteration": NaN}', "NaN"),
    ('{"iteration": 1e999}', "1e999"),
    ("[" * 201 + "]" * 201, "nested"),
    ("[" * 100_000, "nested"),
]


@pytest.mark.parametrize(("text", "words"), BAD_FILES, ids=[words for _, words in BAD_FILES])
def test_a_bad_file_is_named_and_nothing_is_stored(tmp_path, text, words):
    with pytest.raises(InvalidInputError, match=words):
        import_file(tmp_path / "new.db", io.BytesIO(text.encode()), thread_id="t")
    assert list(tmp_path.iterdir()) == []


def test_importing_again(memory):
    first, second = sample("ralph"), sample("ralph") | {"iteration": 4}
    assert [imported(memory, first).outcome, imported(memory, first).outcome] == ["written", "unchanged"]
    with pytest.raises(RefusedError, match="--replace"):
        imported(memory, second)
    assert exported(memory, "ralph")[0] == first
    assert imported(memory, second, replace=True).outcome == "replaced"
    assert exported(memory, "ralph")[0] == second


def test_the_thread_id_comes_from_the_file_or_its_name(memory):
    threads = [import_file(memory, DESCRIBED / f"{name}.json").thread_id for name in SAMPLES]
    assert threads == ["report-7", "weather-1", "ralph", "run_42", "session-9"]
    with pytest.raises(InvalidInputError, match="--thread"):
        imported(memory, sample("ralph"), None)


def test_added_fields_outlive_later_saves_and_a_prune(memory):
    document = sample("ralph") | {"added": {"by": "a later release"}}
    imported(memory, document)
    sessions = Sessions(memory)
    sessions.save("t", sessions.load("t") | {"iteration": 4, "private": 1})
    written, notes = exported(memory, "ralph")
    assert written["saved_at"] > document["saved_at"]
    assert written == document | {"iteration": 4, "saved_at": written["saved_at"]}
    assert "dropped: 'private'" in notes
    memory.prune(["t"])
    assert exported(memory, "ralph")[0] == written


def test_encryption_is_refused_by_name(database, layout, tmp_path):
    (target := tmp_path / "out.json").write_text("before")
    with SQLSaver(database, layout=layout, serde=encrypting()) as saver:
        Sessions(saver).save("t", {"messages": ["secret"]})
    for format in set(SAMPLES.values()):
        with pytest.raises(RefusedError, match="encrypted"):
            export_file(database, target, thread_id="t", format=format)
    assert target.read_text() == "before"


def test_the_command_line(sqlite_path, tmp_path):
    for name, format in SAMPLES.items():
        code, out, _ = run("import", sqlite_path, DESCRIBED / f"{name}.json", "--thread", name)
        assert (code, out) == (0, f"Imported the {format} file as thread {name!r}.\n")
        code, out, _ = run("export", sqlite_path, "--thread", name, "--format", format)
        assert (code, json.loads(out)) == (0, sample(name))

    file = tmp_path / "digest.json"
    code, out, err = run("export", sqlite_path, "-t", "agent-state", "--format", "codetether", "-o", file)
    assert (code, out) == (0, "")
    assert "Note: the messages are dropped" in err
    assert (
        run("import", sqlite_path, "-", "-t", "piped", "--json", stdin=file.read_bytes()).json["format"] == "codetether"
    )

    imported(sqlite_path, sample("codetether") | {"original_objective": "a\x1b[2Jb\nc"}, "escapes")
    assert "Objective:\na\\x1b[2Jb\nc\n" in run("summary", sqlite_path, "escapes")[1]
    assert json.loads(run("summary", sqlite_path, "piped", "--json")[1]) == summarize(sqlite_path, "piped")

    run("export", sqlite_path, "-o", archive := tmp_path / "all.jsonl")
    assert run("import", tmp_path / "other.db", archive)[1].startswith("Imported 7 threads")
    assert exported(tmp_path / "other.db", "rust", "rust-tuples")[0] == sample("rust-tuples")

    for arguments, expected, words in [
        (["export", sqlite_path, "--format", "rust"], 2, "--thread"),
        (["export", sqlite_path, "--format", "rust", "-t", "absent"], 1, "no thread 'absent'"),
        (["import", sqlite_path, file, "--format", "ralph"], 1, "unsupported version"),
        (["summary", sqlite_path, "ralph"], 1, "no messages"),
    ]:
        code, out, err = run(*arguments)
        assert (code, out, words in err) == (expected, "", True), err


@pytest.mark.parametrize("name", ["rust", "ralph", "codetether", "agent-state"])
def test_a_pause_is_exported_only_with_accept_loss(sqlite_path, tmp_path, name):
    builder = StateGraph(MessagesState).add_node("ask", lambda _: interrupt("ok?") and {}).add_edge(START, "ask")
    export = ("export", sqlite_path, "-t", "t", "--format", name, "-o", file := tmp_path / "t.json")
    with SQLSaver(sqlite_path) as saver:
        builder.compile(saver).invoke({"messages": ["hi"]}, config())
        assert ("stopped at 'ask'" in run(*export).err, file.exists()) == (True, False)
        assert ("stopped at 'ask'" in run(*export, "--accept-loss").err, file.exists()) == (True, True)
        builder.compile(saver).invoke(Command(resume="yes"), config())
    assert run(*export).status == 0
