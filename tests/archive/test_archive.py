"""The archive: nothing is lost, the goldens stay readable, and a JSON parser is all that a reader needs."""

import io
import json
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.archive.generate import LOOKALIKES
from fixtures.js.generate import STOCK
from fixtures.python.scenarios import SCENARIOS, encrypting
from langgraph_compat import SQLSaver, copy_threads, import_archive
from langgraph_compat.errors import InvalidInputError, RefusedError
from langgraph_compat.wire import json_codec, msgpack_codec
from langgraph_compat.wire.tagged_json import from_json, to_json
from langgraph_compat.wire.values import Code, Ext, Pairs, RawExt
from tests.support import ROOT, official_saver, run_sql
from tests.support.archives import DATA, FOLDER, GOLDENS, LINE, SCHEMA, exported
from tests.support.goldens import CURRENT, RELEASES, goldens, restore, rows_of
from tests.support.graphs import prose, transcript_graph
from tests.support.js_goldens import restore as restore_js
from tests.support.resuming import resuming
from tests.support.savers import config, exact, put, values_at

needs_node = pytest.mark.skipif(not shutil.which("node"), reason="no Node: install Node 20 or later")


@pytest.mark.parametrize("release", RELEASES)
def test_export_then_import_gives_what_a_copy_gives(release, kind, make_database):
    source, target = restore(release, make_database(kind)), make_database(kind)
    import_archive(target, io.BytesIO(exported(source)))
    assert copy_threads(source, target).unchanged == len(goldens(release, kind))
    if release == CURRENT:
        tables = rows_of(source).keys() - {"checkpoints"} if kind == "sqlite" else rows_of(source)
        assert rows_of(target, tables) == rows_of(source, tables)


def test_js_rows_come_back_the_same(database, kind, make_database):
    restore_js(STOCK, kind, database)
    import_archive(target := make_database(kind), io.BytesIO(exported(database)))
    documents = "SELECT type, checkpoint FROM checkpoints ORDER BY checkpoint_id"
    assert run_sql(target, documents) == run_sql(database, documents)
    assert copy_threads(database, target).written == 0


@pytest.mark.parametrize("name", GOLDENS)
def test_a_golden_fits_the_schema_and_is_written_again_byte_for_byte(name):
    LINE.check_schema(SCHEMA)
    for line in GOLDENS[name].read_bytes().splitlines():
        LINE.validate(json.loads(line))
    with SQLSaver(":memory:") as saver:
        import_archive(saver, GOLDENS[name])
        assert exported(saver) == GOLDENS[name].read_bytes()


def test_the_threads_of_the_python_golden_resume(database):
    report = import_archive(database, GOLDENS["python"])
    for name, golden in goldens(CURRENT, "sqlite").items():
        if "resumed" in golden:
            serde = SCENARIOS[name].serde()
            with (
                SQLSaver(database, serde=serde)
                if name in report.needs_our_saver
                else official_saver(database, serde) as saver
            ):
                assert resuming(saver, name)[1] == golden["resumed"], name


def test_the_extras_golden_reads(database, layout):
    import_archive(database, GOLDENS["extras"], layout=layout)
    with SQLSaver(database, serde=encrypting()) as saver:
        assert exact(values_at(saver, config("lookalikes"))) == exact({"data": LOOKALIKES, "whole": 1.0})
        assert saver.get_tuple(config("lookalikes")).metadata == {"$ref": 2**70}
        assert values_at(saver, config("bundle"))["log"][0] == prose(0, 320)
        messages = transcript_graph(saver).get_state(config("transcript")).values["messages"]
        assert [message.content for message in messages] == ["question 0", prose(1), "another way", prose(3)]
        assert exported(saver, thread_ids=["loose"]).splitlines()[1] in GOLDENS["extras"].read_bytes().splitlines()


def test_an_import_can_change_the_language(sqlite_path):
    report = import_archive(sqlite_path, GOLDENS["python"], thread_ids=["interrupts"], layout="js")
    assert (report.written, len(report.interrupts)) == (1, 1)
    assert run_sql(sqlite_path, "SELECT type FROM checkpoints UNION SELECT type FROM writes") == [("json",)]
    with pytest.raises(InvalidInputError, match="no thread 'nobody'"):
        import_archive(sqlite_path, GOLDENS["python"], thread_ids=["nobody"])


def test_a_refused_thread_does_not_stop_the_import(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        put(saver, {"mine": 1}, config("delta"))
        with pytest.raises(RefusedError, match=r"(?s)different thread 'delta'.*other threads \(9\)"):
            import_archive(saver, GOLDENS["python"])
        assert values_at(saver, config("delta")) == {"mine": 1}
        assert import_archive(saver, GOLDENS["python"], replace=True).replaced == 10


def node(script, *arguments):
    command = ["node", "--input-type=module", "-e", script, "--", *map(str, arguments)]
    done = subprocess.run(command, cwd=FOLDER, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@needs_node
def test_node_reads_the_goldens():
    node("""
        import { deepStrictEqual as same } from "node:assert";
        import { latestStates } from "./read.mjs";
        const [python, js, extras] = ["python", "js", "extras"].map((name) => latestStates(`version-1/${name}.jsonl`));
        const [question, call] = python.get("chat").messages;
        same([question.type, question.content, call.tool_calls[0].args], ["human", "Weather in Oslo?", {city: "Oslo"}]);
        const { samples, raw, text } = python.get("types");
        same([[...raw], text], [[0, 255], "é 🙂"]);
        same(samples.integers.slice(-3), [2 ** 32, -(2n ** 63n), 2n ** 64n - 1n]);
        same(samples.floats, [0.1, -0, 1e16, Infinity, -Infinity, NaN]);
        same([samples.containers[2], samples.containers[6]], [new Set([1, 2]), new Map([[1, "a"], [[2, 3], "b"]])]);
        same([samples.times[0], samples.times[2]], ["2024-02-29T12:30:01.000005+00:00", "2024-02-29"]);
        same([samples.classes[0].name, samples.classes[0].data], ["Point", { x: 1, y: 2 }]);
        same(js.get("chat").messages[0].kwargs.content, "Weather 1?");
        same(extras.get("lookalikes").data[0], new Map([["$bytes", "AA=="]]));
    """)


@needs_node
def test_an_archive_that_node_parsed_and_printed_is_the_same_archive():
    rewritten = node(
        """import { readFileSync } from "node:fs";
        for (const path of process.argv.slice(1))
          for (const line of readFileSync(path, "utf8").trimEnd().split("\\n"))
            console.log(JSON.stringify(JSON.parse(line)));""",
        GOLDENS["python"],
        GOLDENS["extras"],
    )
    with SQLSaver(":memory:") as saver:
        import_archive(saver, io.BytesIO(rewritten))
        assert [import_archive(saver, GOLDENS[name]).unchanged for name in ("python", "extras")] == [10, 4]


WORDS = st.sampled_from(["$map", "$bytes", "$", "type", "human", "builtins", "set", "datetime", "date", "uuid", "UUID"])
TEXT = WORDS | st.text(max_size=3)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | TEXT | st.binary()
PATHS = st.sampled_from([["builtins", "set"], ["datetime", "date"], ["datetime", "datetime"], ["uuid", "UUID"]])


def containers(inner):
    ending = st.lists(st.just("fromisoformat") | inner, max_size=1)
    argument = inner | st.lists(st.integers(-1, 10**4) | st.booleans(), min_size=3, max_size=3)
    payload = inner | st.builds(lambda path, data, rest: [*path, data, *rest], PATHS, argument, ending)
    return (
        st.lists(inner, max_size=3)
        | st.dictionaries(TEXT, inner, max_size=2)
        | st.builds(Pairs, st.lists(st.tuples(inner, inner), max_size=2))
        | st.builds(Ext, st.sampled_from(Code), payload)
        | st.builds(RawExt, st.integers(9, 127), st.binary(max_size=3))
    )


@settings(max_examples=300)
@given(st.recursive(SCALARS, containers, max_leaves=6))
def test_any_value_comes_back_as_the_same_bytes(value):
    data = msgpack_codec.pack(value)
    # As most parsers do, this one reads every number as a float.
    text = json_codec.render(to_json(msgpack_codec.unpack(data)))
    read = json.loads(text, parse_int=lambda digits: int(float(digits)), parse_float=_like_javascript)
    DATA.validate(read)
    assert msgpack_codec.pack(from_json(read)) == data


def _like_javascript(text):
    return int(number) if (number := float(text)).is_integer() else number


def test_the_deepest_value_that_langgraph_stores_comes_back(sqlite_path):
    deep = 1
    for _ in range(250):
        deep = {1: deep}
    with SQLSaver(sqlite_path) as saver, SQLSaver(":memory:") as copy:
        put(saver, {"deep": deep, "nan": [float("inf") - float("inf"), float("nan")]})
        import_archive(copy, io.BytesIO(exported(saver)))
        assert values_at(copy)["deep"] == deep
        assert copy_threads(saver, copy).unchanged == 1


def test_bytes_that_we_would_spell_differently_are_kept_and_an_edit_is_noticed(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        saver.put_writes(put(saver, {}), [("spaced", 0), ("damaged", 0)], "task")
    run_sql(sqlite_path, """UPDATE writes SET type = 'json', value = CAST('[ "secret" ]' AS BLOB) WHERE idx = 0""")
    run_sql(sqlite_path, "UPDATE writes SET value = x'c1' WHERE idx = 1")
    archive = exported(sqlite_path)
    import_archive(copy := f"{sqlite_path}2", io.BytesIO(archive))
    assert rows_of(copy, ["writes"]) == rows_of(sqlite_path, ["writes"])
    with pytest.raises(InvalidInputError, match=r'Line 2 .*"value" and "base64" disagree'):
        import_archive(":memory:", io.BytesIO(archive.replace(b"secret", b"hidden")))


def test_the_example_in_the_specification_imports():
    example = (ROOT / "docs" / "archive.md").read_text(encoding="utf-8").split("```jsonl\n")[1].split("```")[0]
    with SQLSaver(":memory:") as saver:
        import_archive(saver, io.BytesIO(example.encode()))
        assert values_at(saver, config("42"))["messages"][0].content == "Hello"
