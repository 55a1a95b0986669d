"""Files that rust-langgraph and copilot-ralph wrote themselves."""

import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langgraph_compat import SQLSaver, import_file
from tests.support import ROOT
from tests.support.agents import converse, stock_agent
from tests.support.formats import exported, imported

RUST = ROOT / "fixtures" / "runtimes" / "rust-langgraph-0.1.1.json"
RALPH = ROOT / "fixtures" / "runtimes" / "ralph-77a7671.json"


def latest(saver, thread_id):
    return saver.get_tuple({"configurable": {"thread_id": thread_id}}).checkpoint


@pytest.mark.parametrize(("path", "format"), [(RUST, "rust"), (RALPH, "ralph")])
def test_a_file_is_recognised_and_comes_back_equal(saver, path, format):
    report = import_file(saver, path)
    assert report.format == format
    assert exported(saver, format, report.thread_id)[0] == json.loads(path.read_bytes())
    assert import_file(saver, path).outcome == "unchanged"


def test_an_agent_goes_on_from_rusts_conversation(saver):
    import_file(saver, RUST)
    asked, called, result, *later = converse(stock_agent(saver), 1, "r1")
    assert (type(asked), asked.content) == (HumanMessage, "weather?")
    assert (type(called), called.tool_calls[0]["args"]) == (AIMessage, {"city": "Oslo"})
    assert (type(result), result.tool_call_id, result.content, len(later)) == (ToolMessage, "c1", "sunny", 4)


def test_gos_escapes_are_read_as_text(saver):
    values = latest(saver, import_file(saver, RALPH).thread_id)["channel_values"]
    assert (values["prompt"], values["iteration"]) == ("Fix <b> & é😀\nline2", 3)


@pytest.mark.parametrize(("offset", "hour"), [("+0100", "07:21"), ("+01:00", "07:21"), ("-0530", "13:51")])
def test_an_offset_may_lack_its_colon(offset, hour):
    document = json.loads(RALPH.read_bytes()) | {"saved_at": f"2025-12-25T08:21:10{offset}"}
    with SQLSaver(":memory:") as saver:
        imported(saver, document)
        assert latest(saver, "t")["ts"].startswith(f"2025-12-25T{hour}:10")
        assert exported(saver, "ralph")[0] == document


def test_a_long_thread_leaves_rust_its_whole_recursion_limit():
    with SQLSaver(":memory:") as saver:
        converse(stock_agent(saver), 6)
        document, _ = exported(saver, "rust")
        assert {entry["metadata"]["step"] for entry in document} == {0}
        assert [entry["metadata"]["extra"]["langgraph_step"] for entry in document] == list(range(28, -2, -1))
        imported(saver, document, "back")
        assert len(latest(saver, "back")["channel_values"]["messages"]) == 24
