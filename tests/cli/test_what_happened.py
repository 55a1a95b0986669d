"""What the commands say of stock agents' threads."""

import re
import subprocess
from contextlib import ExitStack, suppress
from decimal import Decimal

import pytest
from langgraph.types import interrupt

from fixtures.python.scenarios import AES_KEY, Log, chain, encrypting
from langgraph_compat import SQLSaver, summarize
from tests.js import agent_scenarios, agents, scenarios, sides
from tests.support import official_saver
from tests.support.cli import run
from tests.support.savers import config, put
from tests.support.situations import DELEGATED, SITUATIONS, agent, decide, leave
from tests.support.viewer import client_for, visit


@pytest.fixture(scope="module", params=["sqlite official", "sqlite js", "postgres compact"])
def written(request, tmp_path_factory):
    kind, writer = request.param.split()
    with ExitStack() as stack:
        if kind == "postgres":
            database = stack.enter_context(request.getfixturevalue("postgres_server").database())
        else:
            database = str(tmp_path_factory.mktemp("agents") / "agents.db")
        serde = None if writer == "js" else encrypting()
        opened = (
            official_saver(database, serde) if writer == "official" else SQLSaver(database, layout=writer, serde=serde)
        )
        with opened as saver:
            leave(agent(saver, deep=True), SITUATIONS | DELEGATED)
        yield database


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.delenv("LANGGRAPH_COMPAT_DB", raising=False)
    monkeypatch.setenv("LANGGRAPH_AES_KEY", AES_KEY.decode())


def names(*arguments):
    return [info["thread_id"] for info in run("threads", *arguments, "--json").json]


def test_threads(written):
    assert re.search(r"\nraised .* failed +Please: crash\n", run("threads", written).out)
    assert names(written, "--status", "failed", "--order", "recent") == ["sub-raised", "edited-raised", "raised"]
    assert names(written, "--metadata", "user_id=42", "--search", "ALL DONE") == ["edited", "rejected"]
    [first] = run("threads", written, "--order", "recent", "--limit", 1, "--json").json
    assert names(written, "--order", "recent", "--after", first["cursor"], "--limit", 1) == ["sub-approval"]
    assert run("threads", written, "--metadata", "user_id").status == 2


def test_history(written):
    edited = run("history", written, "edited").out
    assert re.search(r"step 2  model\w*  calls pay  [\d.]+ m?s\n", edited)
    assert re.search(r'after_model had asked: \{"action.*\n.*step 4  tools  look \(success\)  ', edited)
    rejected = run("history", written, "rejected").out
    assert rejected.count("calls pay") == 1 and "after_model  pay (rejected)  " in rejected
    delegated = run("history", written, "sub-raised").out
    assert "subgraph clerk (tools:" in delegated
    assert """  error in clerk > tools [gamble {"amount": 5}]: TimeoutError('the casino is down')\n""" in delegated
    assert '["clerk"]' in run("history", written, "sub-raised", "--mermaid").out
    [step] = [step for step in run("history", written, "finished", "--json").json if step["tool_results"]]
    assert step["seconds"] > 0 and step["tasks"][0]["calls"] == [
        {"id": "look-2", "name": "look", "args": {"amount": 5}}
    ]


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_history_keeps_what_a_new_input_left_behind(sqlite_path, durability):
    with official_saver(sqlite_path) as saver:
        for request in "crash", "pay", "look":
            with suppress(TimeoutError):
                agent(saver).invoke({"messages": [f"Please: {request}"]}, config(), durability=durability)
    told = run("history", sqlite_path, "t").out
    assert re.findall(r"calls (\w+)", told) == ["crash", "pay", "look"] and "next:" not in told
    assert told.count("""tools [crash {"amount": 5}] had raised: TimeoutError('the bank is down')""") == 1
    assert told.count("after_model had asked") == 1
    # Between two runs' checkpoints lies the user's pause, which is no step's time.
    timed = [step for step in run("history", sqlite_path, "t", "--json").json if step["seconds"] is not None]
    assert bool(timed) == (durability == "sync")
    actions = run("summary", sqlite_path, "t", "--json").json["actions"]
    assert [action["outcome"] for action in actions] == ["failed", "unanswered", "succeeded"]
    page = visit(client_for(sqlite_path), "/thread?id=t")
    assert "crash Raised amount 5 TimeoutError('the bank is down')" in page.text
    [after] = page.urls("After an error")
    assert "Before this step, tools raised" in visit(client_for(sqlite_path), after).text


def test_a_subagent_hangs_on_its_caller_with_durability_exit(sqlite_path):
    with official_saver(sqlite_path) as saver:
        leave(agent(saver, deep=True), {"t": DELEGATED["sub-approval"]}, durability="exit")
    steps = run("history", sqlite_path, "t", "--json").json
    [caller] = [step["checkpoint_id"] for step in steps if step["next"] == ["tools"]]
    assert [(step["name"], step["started_by"]) for step in steps if step["started_by"]] == [("clerk", caller)]


@pytest.mark.parametrize(
    ("name", "writer", "expected"),
    [
        ("error_handler", "python", ["__error_handler__risky", "ask", "risky"]),
        ("delta_exit", "python", ["ask"]),
        ("delta_exit", "js", ["ask"]),
        pytest.param("subgraph_by_id", "node", ["sub"], marks=sides.needs_node),
    ],
)
def test_history_names_each_task_once(sqlite_path, name, writer, expected):
    graph, acts, *_ = scenarios.SCENARIOS[name]
    with SQLSaver(sqlite_path, layout=writer.replace("node", "js")) as saver:
        side = sides.JsSide(sqlite_path, graph, "t") if writer == "node" else sides.PythonSide(saver, graph, "t")
        for act in acts[:3]:
            side.act(act)
    step = next(s for s in run("history", sqlite_path, "t", "--json").json if s["stopped"] and not s["namespace"])
    assert sorted(str(task["node"]) for task in step["tasks"]) == expected


def test_parallel_calls_in_js_form_ran_once_each(sqlite_path):
    with SQLSaver(sqlite_path, layout="js") as saver:
        leave(agent(saver, deep=True), {"t": ("look pay", [decide("approve")], "finished")})
    assert "  tools x2  look (success), pay (success)  " in run("history", sqlite_path, "t").out


@sides.needs_node
def test_a_subagent_and_a_rejection_in_langgraph_js(database):
    acts = agent_scenarios.DELEGATING[0], agent_scenarios.act("no", "sorry", decisions=[agent_scenarios.REJECT])
    for act in acts:
        agents.js_act(database, "deep_review", "t", act)
        assert "subgraph general-purpose (tools:" in (told := run("history", database, "t").out)
    assert "pay (rejected)" in told and told.count("calls pay") == 1
    client = client_for(database)
    [inside] = visit(client, "/thread?id=t").urls("Open general-purpose")
    assert "pay Rejected" in visit(client, inside).text


def test_an_interrupts_value_is_tagged_json_in_show_and_history(sqlite_path):
    with SQLSaver(sqlite_path) as saver:
        chain(Log, ask=lambda _: interrupt(Decimal("1.5"))).compile(saver).invoke({"log": []}, config())
    for found in run("show", sqlite_path, "t", "--json").json, run("history", sqlite_path, "t", "--json").json[-1]:
        assert [stop["value"] for stop in found["interrupts"]] == [{"$decimal": "1.5"}]
    assert run("threads", sqlite_path, "--json").json[0]["interrupts"][0]["value"] == "1.5"


def test_messages(written):
    said = re.sub(r"  \S+ \S+Z", "", run("messages", written, "finished").out)
    assert said == (
        'user\n  Please: look\n\nassistant\n  I will try.\n  calls look {"amount": 5}\n\n'
        "tool look (success)\n  in stock\n\nassistant\n  All done, Straße.\n"
    )
    inner = [step for step in run("history", written, "sub-approval", "--json").json if step["name"] == "clerk"][-1]
    found = run("messages", written, "sub-approval", "-c", inner["checkpoint_id"][-8:], "--json").json
    assert [message["text"] for message in found] == ["Please: pay", "I will try."]


def test_show_summary_and_diff(written, monkeypatch):
    shown = run("show", written, "raised").out
    assert "Status     failed\nNext       tools\n" in shown and 'error in tools [crash {"amount": 5}]: Timeout' in shown
    assert "tool pay (error): User rejected" in run("show", written, "rejected").out
    assert "waits for a person's answer" in run("summary", written, "sub-approval").out
    *_, before, last = (step["checkpoint_id"] for step in run("history", written, "approval", "--json").json)
    expected = run("diff", written, "approval", before, last)
    assert "(1 unchanged)\n  + ai: I will try." in expected.out
    assert run("diff", written, "approval") == run("diff", written, "approval", last[-9:]) == expected
    assert "Give more of the id" in run("show", written, "approval", "-c", "-").err
    monkeypatch.setenv("LANGGRAPH_COMPAT_DB", written)
    assert (
        run("diff", "approval") == run("diff", "approval", before, last) == run("diff", written, "approval") == expected
    )


def test_a_missing_or_wrong_key_is_named(sqlite_path, monkeypatch):
    with SQLSaver(sqlite_path, serde=encrypting()) as saver:
        put(saver, {"messages": ["secret"]}, config())
    for key, advice in ("", "Set LANGGRAPH_AES_KEY"), ("another 16 bytes", "does not open it"), ("hunter2", "16, 24"):
        monkeypatch.setenv("LANGGRAPH_AES_KEY", key)
        status, out, err = run("messages", sqlite_path, "t")
        assert (status, out) == (1, "") and advice in err and not (key and key in err)
    monkeypatch.delenv("LANGGRAPH_AES_KEY")
    assert "left out 1 thread that could not be read" in run("threads", sqlite_path, "--search", "secret").err


def test_diff_does_not_compare_ciphertexts(database, monkeypatch):
    with SQLSaver(database, serde=encrypting()) as saver:
        chain(Log, same=lambda _: {"log": []}).compile(saver).invoke({"log": ["kept"]}, config())
    monkeypatch.delenv("LANGGRAPH_AES_KEY", raising=False)
    status, out, err = run("diff", database, "t")
    assert (status, out) == (1, "") and "LANGGRAPH_AES_KEY" in err
    assert "LANGGRAPH_AES_KEY" in "".join(run("show", database, "t")[1:])
    monkeypatch.setenv("LANGGRAPH_AES_KEY", AES_KEY.decode())
    assert "log" not in [change["channel"] for change in run("diff", database, "t", "--json").json]


STRUCTURED_IN_JS = """
import { BaseChatModel } from "@langchain/core/language_models/chat_models";
import { SqliteSaver } from "@langchain/langgraph-checkpoint-sqlite";
import { AIMessage, createAgent, toolStrategy } from "langchain";

const replies = [["many"], [1, 2], [5]];
class Model extends BaseChatModel {
  _llmType() { return "scripted"; }
  bindTools() { return this; }
  async _generate() {
    const tool_calls = replies.shift().map((amount) => ({ name: "Total", args: { amount }, id: `${amount}` }));
    return { generations: [{ text: "", message: new AIMessage({ content: "", tool_calls }) }] };
  }
}
const responseFormat = toolStrategy({ title: "Total", type: "object", properties: { amount: { type: "number" } } });
const checkpointer = SqliteSaver.fromConnString(process.argv[1]);
const agent = createAgent({ model: new Model({}), tools: [], responseFormat, checkpointer });
await agent.invoke({ messages: ["How much?"] }, { configurable: { thread_id: "t" } });
"""


@sides.needs_node
def test_structured_output_in_langgraph_js(sqlite_path):
    subprocess.run(["node", "--input-type=module", "-e", STRUCTURED_IN_JS, sqlite_path], cwd=sides.FOLDER, check=True)
    with SQLSaver(sqlite_path) as saver:
        summary = summarize(saver, "t")
    first, second, *_, last = (action["outcome"] for action in summary["actions"])
    assert (first, second, last, summary["final_answer"]) == ("failed", "failed", "succeeded", '{"amount":5}')
