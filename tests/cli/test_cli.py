"""The commands that look at threads, and what holds for every command."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from langchain_core.messages import AIMessage
from langgraph.types import interrupt

from fixtures.js.generate import STOCK
from fixtures.python.scenarios import Log, chain
from langgraph_compat import SQLSaver
from tests.support import KINDS, connect, official_saver, run_sql
from tests.support.cli import run
from tests.support.cli_reference import COMMANDS, HEADING, PAGE, reference
from tests.support.goldens import CURRENT, goldens, restore, rows_of, schema_of
from tests.support.graphs import chat_graph, prose, talk, transcript_graph
from tests.support.js_goldens import restore as restore_js
from tests.support.savers import config, put

COMMAND = [sys.executable, "-m", "langgraph_compat"]
ID = re.compile(r"\w{8}-[\w-]{27}( +\S+ \S+Z)?")


@pytest.fixture(autouse=True)
def _no_variable(monkeypatch):
    monkeypatch.delenv("LANGGRAPH_COMPAT_DB", raising=False)


@pytest.fixture(scope="module", params=KINDS)
def golden(request, tmp_path_factory):
    """The official savers' threads. No test may change them, or their tables."""
    with ExitStack() as stack:
        if request.param == "postgres":
            database = stack.enter_context(request.getfixturevalue("postgres_server").database())
        else:
            database = str(tmp_path_factory.mktemp("golden") / "golden.db")
        before = schema_of(restore(CURRENT, database)), rows_of(database)
        yield database
        assert (schema_of(database), rows_of(database)) == before


def ids(database, thread_id):
    return [entry["checkpoint_id"] for entry in run("history", database, thread_id, "--json").json]


def test_threads(golden):
    listed = run("threads", golden, "--json").json
    counts = {name: len(rows["rows"]["checkpoints"]) for name, rows in goldens(CURRENT, "sqlite").items()}
    assert {entry["thread_id"]: entry["checkpoints"] for entry in listed} == counts
    assert re.fullmatch(
        r"THREAD .*\ninterrupts .*Z +2  interrupted\n", run("threads", golden, "--status", "interrupted").out
    )
    assert run("threads", golden, "--json", "--limit", 2).json == listed[:2]


def test_history_shows_forks_subgraphs_and_what_is_waiting(golden):
    def tree(thread_id):
        return re.sub(r"  [\d.]+ m?s\b", "", ID.sub("ID", run("history", golden, thread_id).out)).splitlines()

    assert tree("fork")[2:] == [
        "● ID  step 1  draft",
        "├─╮ fork",
        "│ ● ID  step 2  send",
        "● ID  step 2 update",
        "  next: send",
    ]
    assert tree("subgraphs")[1:8] == [
        "● ID  step 0  __start__",
        "  next: middle",
        "├─╮ subgraph middle:ID",
        "│ ● ID  step -1 input",
        "│ ● ID  step 0  __start__",
        "│   next: inner",
        "│ ├─╮ subgraph inner:ID",
    ]
    assert re.fullmatch(r'  interrupt \w{32} in ask: \{"question": "second\?"\}', tree("interrupts")[-1])
    assert tree("failed-send")[-3:] == [
        "  done: work x2",
        "  next: work",
        "  error in work: BranchError('the branch failed')",
    ]


def test_history_as_mermaid_has_an_edge_for_each_parent_and_subgraph(golden):
    chart = run("history", golden, "subgraphs", "--mermaid").out
    names = {checkpoint_id: name for name, checkpoint_id in re.findall(r'(c\d+)\[".*<br>([\w-]+)"\]', chart)}
    expected = {
        (names[entry[key]], arrow, names[entry["checkpoint_id"]])
        for entry in run("history", golden, "subgraphs", "--json").json
        for key, arrow in (("parent_id", "-->"), ("started_by", "-.->"))
        if entry[key]
    }
    assert set(re.findall(r"(c\d+) (\S+) (c\d+)", chart)) == expected and len(expected) == 6
    assert chart.count("  subgraph ") == chart.count("  end\n") == 2


def test_history_ends_on_a_lineage_that_loops(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        put(saver, {}, put(saver, {}))
    run_sql(sqlite_path, "UPDATE checkpoints SET parent_checkpoint_id = (SELECT max(checkpoint_id) FROM checkpoints)")
    assert len(ids(sqlite_path, "t")) == 2


def test_show(golden):
    chat = 'messages:\n  human: Weather in Oslo?\n  ai: [calls weather {"city": "Oslo"}]\n  tool (success): -3 °C\n'
    assert run("show", golden, "chat").out.endswith(chat)
    assert "tool (success): -3 \\xb0C" in run("show", golden, "chat", encoding="ascii").out
    assert run("show", golden, "types", "--json", encoding="ascii").json["values"]["text"] == "é 🙂"
    delta = run("show", golden, "delta", "--json").json["values"]["log"]
    assert delta == {"$delta": {"snapshot": ["start", "a", "b"], "writes": [["c"], ["d"]]}}
    inner = run("show", golden, "subgraphs", "-c", ids(golden, "subgraphs")[-1], "--json").json
    assert (inner["namespace"].count("|"), inner["values"]["log"]) == (1, ["start", "one"])
    assert re.search(r"only your serializer|\$opaque", run("show", golden, "encrypted").out)
    assert run("show", golden, "chat", "-c", "absent")[::2] == (
        1,
        "Error: Thread 'chat' has no checkpoint 'absent'. `langgraph-compat history` lists them.\n",
    )


@pytest.mark.parametrize("build", [chat_graph, transcript_graph])
def test_show_reads_compact_values_and_forked_transcripts(sqlite_path, build):
    with SQLSaver(sqlite_path, layout="compact") as saver:
        first = (graph := build(saver)).get_state(talk(graph, 1)).config
        talk(graph, 1)
        graph.invoke({"messages": [("user", "another way")]}, first)
    said = f"  human: question 0\n  ai: {prose(1)}\n  human: another way\n  ai: {prose(3)}\n"
    assert run("show", sqlite_path, "t").out.endswith(said)


def test_a_js_database_is_read_unmigrated(database, kind):
    restore_js(STOCK, kind, database)
    before = schema_of(database)
    assert "  human: Weather 1?\n" in run("show", database, "chat").out
    assert re.search(r"interrupt \w{32} in left: ", run("history", database, "parallel").out)
    assert [run(command, database).status for command in ("threads", "export")] == [0, 0]
    assert schema_of(database) == before


def test_diff(golden):
    *_, old, new = ids(golden, "chat")
    assert run("diff", golden, "chat", old, new).out.splitlines() == [
        "branch:to:reply (added)",
        "  + null",
        "branch:to:tools (removed)",
        "  - null",
        "messages (changed)",
        "    (2 unchanged)",
        "  + tool (success): -3 °C",
    ]
    assert run("diff", golden, "types", *[ids(golden, "types")[-1]] * 2).out == "No channel differs.\n"


def test_diff_sees_types_and_fields_that_the_brief_form_hides(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        first = put(saver, {"n": 1, "same": {"a": 1, "b": 2}, "said": [AIMessage("hi", id="1")]})
        put(saver, {"n": True, "same": {"b": 2, "a": 1}, "said": [AIMessage("hi", id="2")]}, first)
    arguments = "diff", sqlite_path, "t", *ids(sqlite_path, "t")
    changes = run(*arguments, "--json").json
    assert [change["channel"] for change in changes] == ["n", "said"]
    assert changes[0] == {"channel": "n", "change": "changed", "old": 1, "new": True}
    assert re.search(r'  - .*"id": "1".*\n  \+ .*"id": "2"', run(*arguments).out)


HOSTILE = '\x1b]0;title\x07\x1b[2J\x9b1m\r\n\u202e[red]"]; click c0 call x() %% <b>'


def test_stored_text_stays_text(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        chain(Log, ask=lambda _: interrupt(HOSTILE)).compile(saver).invoke({"log": [HOSTILE]}, config(HOSTILE))
        put(saver, {HOSTILE: [AIMessage(HOSTILE)]}, config(HOSTILE, HOSTILE), {"source": HOSTILE})
    thread, (first, *_, last) = (sqlite_path, HOSTILE), ids(sqlite_path, HOSTILE)
    looking = [("threads", sqlite_path), ("history", *thread), ("show", *thread), ("diff", *thread, first, last)]
    others = [("show", *thread, "-c", last), ("export", sqlite_path), ("history", *thread, "--mermaid")]
    for arguments in [*looking, *((*command, "--json") for command in looking), *others]:
        status, out, _ = run(*arguments)
        assert status == 0 and "title" in out and not re.search("[\0-\t\v-\x1f\x7f-\x9f\u202e]", out), arguments
    for label in re.findall(r'\["(.*)"\]', out):
        assert re.fullmatch(r"([\w ,.?-]|#\d+;|<br>)*", label)
    assert run("threads", sqlite_path, "--json").json[0]["thread_id"] == HOSTILE
    assert "\x1b" not in run("threads", sqlite_path, HOSTILE).err


def test_the_database_can_come_from_the_environment(golden, monkeypatch):
    assert run("threads").status == 2 and "LANGGRAPH_COMPAT_DB" in run("show", "chat").err
    expected = [run("threads", golden), run("history", golden, "chat")]
    monkeypatch.setenv("LANGGRAPH_COMPAT_DB", golden)
    assert [run("threads"), run("history", "chat")] == expected


READING = [("threads",), ("history", "t"), ("show", "t"), ("diff", "t", "a", "b"), ("export",), ("migrate", "--sql")]


@pytest.mark.parametrize("command", READING, ids=lambda command: command[0])
def test_a_reading_command_creates_no_file(command, tmp_path):
    status, out, err = run(command[0], tmp_path / "absent.db", *command[1:])
    assert (status, out, os.listdir(tmp_path)) == (1, "", []) and "does not exist" in err


def test_an_address_in_the_wrong_place_does_not_show_its_password(golden):
    url = "postgresql://app:hunter2@db/agents"
    for arguments in (url,), ("threads", golden, url), ("show", golden, url), ("import", golden, url):
        status, _, err = run(*arguments)
        assert status in (1, 2) and "app:***@db" in err and "hunter2" not in err


def test_migrate(database):
    with official_saver(database):
        before = schema_of(database)
    assert run("migrate", database, "--status", "--json").json["current"] is False
    assert "CREATE TABLE compat_pieces" in run("migrate", database, "--sql").out
    assert schema_of(database) == before
    assert run("migrate", database).out == run("migrate", database, "--status").out
    assert run("migrate", database, "--sql", "--json").json.items() >= {"current": True}.items()


def test_the_printed_sql_migrates(database, kind):
    schema_of(database)  # SQLite needs a file to look at
    with connect(database) as connection:
        script = run("migrate", database, "--sql").out
        connection.executescript(script) if kind == "sqlite" else connection.execute(script)
    assert run("migrate", database, "--status", "--json").json["current"] is True
    with SQLSaver(database, layout="compact") as saver:
        talk(chat_graph(saver), 1)


def test_copy_reports_interrupt_ids_losses_and_refusals(golden, sqlite_path):
    [old] = run("show", golden, "interrupts", "--json").json["interrupts"]
    status, out, err = run("copy", golden, sqlite_path, "--layout", "js", "-t", "types", "-t", "interrupts")
    [new] = run("show", sqlite_path, "interrupts", "--json").json["interrupts"]
    assert status == 1 and f"interrupts  {old['id']}  {new['id']}\n" in out and "--accept-loss" in err
    report = run("copy", golden, sqlite_path, "--layout", "js", "-t", "types", "--accept-loss", "--json").json
    assert (
        report["written"] == 1 and {"thread_id": "types", "channel": "samples"}.items() <= report["losses"][0].items()
    )
    assert "--replace" in run("copy", golden, sqlite_path, "-t", "types").err
    assert run("copy", golden, sqlite_path, "-t", "types", "--replace").out.endswith(" 1 replaced.\n")
    assert "does not name a join" in run("copy", golden, sqlite_path, "--join", "a").err


def test_copy_takes_the_names_of_tasks(sqlite_path, make_database):
    restore_js(STOCK, "sqlite", sqlite_path)
    arguments = "copy", sqlite_path, make_database("sqlite"), "-t", "functional", "--layout", "python"
    assert "@task" in run(*arguments).err
    assert run(*arguments, "--task", "double", "--task", "confirm", "--task", "workflow").status == 0


def test_copy_between_schemas_warns_of_encrypted_threads(sqlite_path, postgres_url):
    status, _, err = run("copy", restore(CURRENT, sqlite_path), postgres_url, "--target-schema", "one")
    assert status == 0 and "official savers cannot read 2 threads" in err
    assert run("copy", postgres_url, postgres_url, "--source-schema", "one", "--target-schema", "two").status == 0
    assert len(run("threads", postgres_url, "--schema", "two", "--json").json) == 10
    assert "no checkpoint tables" in run("threads", postgres_url).err


def test_export_and_import_through_a_file_and_a_pipe(golden, sqlite_path, tmp_path):
    counts = run("export", golden, "-t", "chat", "-o", tmp_path / "chat.gz", "--json").json
    assert counts == {"threads": 1, "checkpoints": 4, "writes": 6}
    assert run("import", sqlite_path, tmp_path / "chat.gz").out == "Imported 1 thread: 4 checkpoints, 6 writes.\n"
    report = run("import", sqlite_path, "-", "--json", stdin=run("export", golden).out.encode()).json
    assert (report["written"], report["unchanged"]) == (9, 1)
    assert run("export", golden, "-t", "absent")[:2] == (1, "")


def test_an_archive_with_sorted_keys_is_recognised(golden, sqlite_path):
    lines = [
        json.dumps(json.loads(line), sort_keys=True) for line in run("export", golden, "-t", "chat").out.splitlines()
    ]
    assert run("import", sqlite_path, "-", stdin="\n".join(lines).encode()).status == 0
    assert [found["thread_id"] for found in run("threads", sqlite_path, "--json").json] == ["chat"]


def test_ctrl_c_is_quiet(golden, tmp_path, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupted)
    status, _, err = run("export", golden, "-o", tmp_path / "out")
    assert (status, err.strip(), os.listdir(tmp_path)) == (130, "", [])


def test_no_command_loads_langgraph_or_a_stored_class(sqlite_path, tmp_path):
    script = """
import sys
from langgraph_compat.cli import main
database, other = sys.argv[1:]
for arguments in (["show", database, "types"], ["history", database, "pickle"], ["export", database, "-o", "out"],
                  ["import", other, "out", "--layout", "compact"], ["copy", other, database]):
    try:
        main(arguments)
    except SystemExit as stop:
        assert stop.code == 0, arguments
loaded = {name.partition(".")[0] for name in sys.modules}
assert not loaded & {"langgraph", "langchain_core", "numpy", "fixtures"}, loaded"""
    command = [sys.executable, "-c", script, restore(CURRENT, sqlite_path), "other.db"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_a_closed_pipe_is_quiet(sqlite_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "export", restore(CURRENT, sqlite_path)], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_terminal_gets_a_progress_bar(sqlite_path, tmp_path):
    terminal, child = pty.openpty()
    command = [*COMMAND, "export", restore(CURRENT, sqlite_path), "-o", tmp_path / "out"]
    with subprocess.Popen(command, stderr=child, env=os.environ | {"TERM": "xterm"}):
        os.close(child)
        shown = b""
        with suppress(OSError):  # how Linux reports the end
            while more := os.read(terminal, 4096):
                shown += more
    os.close(terminal)
    assert b"40/40" in shown and b"Exported 10 threads" in shown


def test_the_reference_is_true():
    page = PAGE.read_text(encoding="utf-8")
    assert page[page.index(HEADING) :] == reference(), "run `python -m tests.support.cli_reference`"
    assert [(name, one.name) for name, command in COMMANDS.items() for one in command.params if not one.help] == []
