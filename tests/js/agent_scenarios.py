"""Conversations with the stock agents, and the check that a crossing changes nothing in them."""

import json
import re
from functools import cache

from langgraph.checkpoint.memory import InMemorySaver

from tests.js.agents import js_act, python_act

LANGUAGES = ("python", "js")
MODEL = {"python": "model", "js": "model_request"}
APPROVE, REJECT = {"type": "approve"}, {"type": "reject", "message": "too much"}
EDIT = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount_eur": 5}}}


def act(*replies, **fields):
    """A reply is text, or a list of calls. The model fails when none is left."""
    return {"replies": list(replies), **fields}


def say(text, *replies, **fields):
    return act(*replies, say=text, **fields)


def pay(*amounts):
    return [[f"pay-{amount}", "pay", {"amount_eur": amount}] for amount in amounts]


def call(name, call_id=None, **args):
    return [[call_id or name, name, args]]


def before(python, js=None):
    return {"stop_before": {"python": python, "js": js or python}}


def on_exit(agent, acts):
    return agent, [given | {"durability": "exit"} for given in acts]


AT_MODEL, AT_TOOLS = before(**MODEL), before("tools")
TODOS = [{"content": "refund", "status": "in_progress"}]
CHAT = [say("one", pay(1), "paid"), say("two", pay(2, 3), "paid both"), say("three", "bye")]
FAILING = [say("one"), act(pay(1)), act("paid"), say("two"), act("bye")]
TWO_CALLS = [say("one", pay(1, 2), **AT_TOOLS), act("paid"), say("two", "bye")]
ASKING = [say("one", pay(1) + call("ask", question="Who?")), act("thanks", answers=["Ann"]), say("two", "bye")]
REVIEWED = [
    say("one", pay(41)),
    act(pay(42), decisions=[APPROVE]),
    act(pay(43), decisions=[EDIT]),
    act(pay(44, 45), decisions=[REJECT]),
    act("done", decisions=[REJECT, APPROVE]),
    say("two", "bye"),
]
EDITED = [say("one", pay(42, 7)), act(decisions=[EDIT, APPROVE], **AT_TOOLS), act("done"), say("two", "bye")]
DELEGATING = [
    say("one", call("task", description="refund", subagent_type="general-purpose"), pay(42)),
    act(call("ask", question="Who?"), decisions=[EDIT]),
    act("refunded", "done", answers=["Ann"]),
    say("two", "bye"),
]
FILES = [
    say("one", call("write_file", file_path="/a.md", content="first"), "written", files={"/given.txt": "given"}),
    say("two", call("edit_file", file_path="/a.md", old_string="first", new_string="second"), **AT_TOOLS),
    act(call("write_file", "w2", file_path="/b.py", content="third")),
    act(call("read_file", file_path="/a.md"), "read"),
    say("three", call("read_file", "r2", file_path="/b.py"), "bye"),
]
LONG = [say(f"turn {number}", f"reply {number}") for number in range(7)]

SCENARIOS = {
    "chat": ("plain", CHAT),
    "failed_model": ("plain", FAILING),
    "before_model": ("plain", [say("one", **AT_MODEL), act(pay(1), **AT_MODEL), act("paid")]),
    "before_tools": ("plain", TWO_CALLS),
    "asking": ("plain", ASKING),
    "asking_exit": on_exit("plain", ASKING),
    "react_v1": ("react_v1", TWO_CALLS),
    "react_v2": ("react_v2", TWO_CALLS),
    "react_v2_asking": ("react_v2", ASKING),
    "react_v2_failed_model": ("react_v2", FAILING),
    "react_trimmed": ("react_trimmed", [say("one", "first"), say("two"), act("second")]),
    "review": ("review", REVIEWED),
    "review_exit": on_exit("review", REVIEWED),
    "edit_then_pause": ("review", EDITED),
    "reject_then_failed_model": ("review", [say("one", pay(42)), act(decisions=[REJECT]), act("sorry")]),
    "edit_before_another_hook": (
        "review_first",
        [
            say("one", pay(42)),
            act(decisions=[EDIT], **before("TodoListMiddleware.after_model", "todoListMiddleware.after_model")),
            act(**AT_TOOLS),
            act("done"),
        ],
    ),
    "review_each": (
        "review_each",
        [say("one", pay(41, 42)), act(pay(43), answers=[APPROVE, EDIT]), act("done", answers=[REJECT]), *CHAT[2:]],
    ),
    "review_in_a_graph": ("wrapped", REVIEWED),
    "todos": ("todos", [say("one", call("write_todos", todos=TODOS), **AT_TOOLS), act(), act("planned"), *CHAT[2:]]),
    "summary": ("summary", LONG),
    "tool_limit": ("tool_limit", [say(f"turn {number}", pay(number), "done") for number in range(1, 4)]),
    "model_limit": ("model_limit", LONG[:5]),
    "run_limit": ("run_limit", [say("one", pay(1), **AT_TOOLS), act("paid"), say("two", pay(2), "paid")]),
    "deep_failed_model": ("deep", FAILING),
    "deep_review": ("deep_review", REVIEWED),
    "deep_edit_then_pause": ("deep_review", EDITED),
    "deep_subagent": ("deep_review", DELEGATING),
    "deep_subagent_exit": on_exit("deep_review", DELEGATING),
    "deep_files": ("deep", FILES),
    "deep_files_exit": on_exit("deep", FILES),
    "deep_offloaded_result": ("deep", [say("one", call("dump")), act("long"), *CHAT[2:]]),
    "deep_offloaded_message": ("deep", [say("a long line\n" * 20_000, "long", with_id=True), *CHAT[1:]]),
    "deep_summary": ("deep_summary", LONG),
    "deep_memory": ("deep_memory", [say("one", files={"/AGENTS.md": "Prefers euros."}), act("noted"), *CHAT[2:]]),
    # Hand-written graphs that share the agents' names.
    "own_model": ("own_model", FAILING),
    "own_model_request": ("own_model_request", [*CHAT[:1], *FAILING[3:], say("four", pay(4), **AT_TOOLS), act("paid")]),
    "own_model_in_a_tool": (
        "plain",
        [say("one", call("consult"), call("ask", question="Who?")), act("asked", "done", answers=["Ann"])],
    ),
}


def comparable(turn, language):
    """Without what differs from run to run, and with JS's spelling of a request for review put into Python's."""
    asked = json.dumps(turn["asked"])
    if language == "js":
        assert not re.search("action_requests|action_name|allowed_decisions", asked)
        asked = re.sub(r'"\w+":', lambda key: re.sub("[A-Z]", lambda c: f"_{c[0].lower()}", key[0]), asked)
    varying = r"(?<=conversation_history/)[\w.-]+|\d{4}-\d\d-\d\dT[\d:.]+(Z|\+00:00)"
    seen, files = json.loads(re.sub(varying, "", json.dumps([turn["seen"], sorted(turn["files"].items())])))
    return turn | {
        "asked": json.loads(asked, object_hook=lambda found: found | {"description": None}),
        "ran": sorted(turn["ran"], key=str),
        "seen": seen,
        # Each language names an offloaded result, and words its record of earlier messages, in its own way.
        "files": {path.removesuffix(".txt"): "conversation_history" in path or content for path, content in files},
    }


@cache
def uncrossed(name, language):
    agent, acts = SCENARIOS[name]
    saver = InMemorySaver()
    play_one = (lambda *given: js_act("memory", *given)) if language == "js" else lambda *a: python_act(saver, *a)
    return [comparable(play_one(agent, f"agent-{name}", given), language) for given in acts]


def check_turn(name, number, language, turn):
    """The languages word some results differently, so each message may be that of either run."""
    got, wanted = comparable(turn, language), uncrossed(name, language)[number]
    place = f"turn {number}, in {language}"
    for part in ("asked", "ran", "failed", "replies", "todos", "files"):
        assert got[part] == wanted[part], f"{place}: {part}"
    assert list(map(len, got["seen"])) == list(map(len, wanted["seen"])), place
    # After a blocked call, only Python asks the model again.
    others = uncrossed(name, "js" if language == "python" else "python")[number]["seen"]
    for view, own, theirs in zip(got["seen"], wanted["seen"], [*others, *wanted["seen"][len(others) :]], strict=False):
        for message, *choices in zip(view, own, theirs, strict=True):
            assert message in choices, place


def play(name, first, take_turn):
    """`take_turn(language, number, act)` does one act. The language changes at each."""
    for number, given in enumerate(SCENARIOS[name][1]):
        language = LANGUAGES[(LANGUAGES.index(first) + number) % 2]
        check_turn(name, number, language, take_turn(language, number, given))
