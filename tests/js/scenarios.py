"""What is done to each twin graph, act by act. The language changes between any two acts."""

from functools import cache
from typing import NamedTuple

from langgraph.checkpoint.memory import InMemorySaver

from tests.js.sides import JsSide, PythonSide


class Scenario(NamedTuple):
    graph: str
    acts: list[dict]
    # True where rows cannot tell a task's name, so the translation is given the graph.
    needs_graph: bool = False
    # False where the two runtimes list different tasks even with no crossing.
    same_tasks: bool = True


def start(note="n", **more):
    return {"input": {"log": ["in"], "note": note}, **more}


def resume(answer, **more):
    return {"command": {"resume": answer}, **more}


def user_says(number):
    return {"input": {"messages": [{"role": "user", "content": f"Weather {number}?", "id": f"u{number}"}]}}


def on_exit(*acts):
    return [act | {"durability": "exit"} for act in acts]


TWO_ANSWERS = [start(), resume("one"), resume("two")]
DELTA_TURNS = [start(), resume("one"), start("reset"), resume("two"), start(), resume("three")]

SCENARIOS = {
    "chat": Scenario("chat", [user_says(1), resume("yes"), user_says(2), resume("yes"), user_says(3)]),
    "interrupt": Scenario("single", [start(), resume("one"), start(2.5), {"answers": {"ask0": "two"}}]),
    "repeated": Scenario("repeated", [start(), resume("one"), resume("two"), {"answers": {"ask2": "three"}}]),
    "parallel": Scenario(
        "parallel", [start(), {"answers": {"right0": "r"}}, {"answers": {"left0": "l", "right1": "s"}}]
    ),
    "static": Scenario(
        "static", [start(), {"update": {"note": "edit"}, "as_node": "a", "stay": True}, {}, {"update": {"note": 0}}]
    ),
    "goto": Scenario("single", [start(), resume("one"), {"command": {"goto": "ask"}}, resume("two")], same_tasks=False),
    "goto_send": Scenario(
        "single", [start(), resume("one"), {"command": {"sends": [["ask", {}]]}}, resume("two")], same_tasks=False
    ),
    "goto_subgraph": Scenario(
        "subgraph", [*TWO_ANSWERS, {"command": {"goto": "sub"}}, resume("3"), resume("4")], same_tasks=False
    ),
    "send_failure": Scenario("send", [start(fail=["work1"]), {"fail": ["work1"]}, {}]),
    "send_subgraph": Scenario("send_subgraph", [start(), {"answers": {"ask20": "b"}}, {"answers": {"ask00": "a"}}]),
    "subgraph": Scenario("subgraph", TWO_ANSWERS),
    "subgraph_by_id": Scenario("subgraph", [start(), {"answers": {"ask0": "a"}}, {"answers": {"ask1": "b"}}]),
    "subgraph_exit": Scenario("subgraph", on_exit(*TWO_ANSWERS)),
    "subgraph_failure": Scenario("subgraph", [start(fail=["ask"]), {}, resume("one"), resume("two")]),
    "nested": Scenario("nested", [start(), {"answers": {"ask0": "a"}}, resume("b")]),
    "nested_exit": Scenario("nested", on_exit(start(), {"answers": {"ask0": "a"}}, {"answers": {"again0": "b"}})),
    "called_twice": Scenario("called_twice", [start(), {"answers": {"ask0": "a"}}, {"answers": {"ask0": "b"}}]),
    "remembering": Scenario("remembering", [start(), {"answers": {"ask0": "a"}}, start(), resume("b")]),
    "join": Scenario("join", TWO_ANSWERS),
    "join_subgraph": Scenario("join_subgraph", TWO_ANSWERS),
    "deferred_join": Scenario("deferred_join", TWO_ANSWERS),
    "deferred_node": Scenario("deferred_node", TWO_ANSWERS),
    "unwritten_join": Scenario("unwritten_join", TWO_ANSWERS, needs_graph=True),
    "unwritten_inside": Scenario(
        "unwritten_inside", on_exit(start(), {"answers": {"ask0": "a"}}, resume("b")), needs_graph=True
    ),
    "task_subgraph": Scenario("task_subgraph", [start(), {"answers": {"ask0": "a"}}], needs_graph=True),
    "delta_subgraph": Scenario("delta_subgraph", [start(), resume("one")]),
    "delta": Scenario("delta", DELTA_TURNS),
    "delta_exit": Scenario("delta", on_exit(*DELTA_TURNS)),
    "delta_parallel": Scenario("delta_parallel", DELTA_TURNS[:4]),
    "delta_updates": Scenario(
        "delta",
        [
            start(),
            {"updates": [[{"log": [letter]}, "w0"] for letter in "abcd"], "stay": True},
            {"back_to": "ask"},
        ],
    ),
    "time_travel": Scenario(
        "single",
        [
            start(),
            resume("one"),
            {"back_to": "ask"},
            resume("two"),
            {"back_to": "before", "update": {"note": 1}},
            resume("three"),
        ],
    ),
    "time_travel_subgraph": Scenario("subgraph", [*TWO_ANSWERS, {"back_to": "sub"}, resume("3"), resume("4")]),
    "error_handler": Scenario("handled", [start(fail=["risky"]), resume("one")]),
    "functional": Scenario("functional", TWO_ANSWERS, needs_graph=True),
    "functional_exit": Scenario("functional", on_exit(*TWO_ANSWERS), needs_graph=True),
}


class Turn(NamedTuple):
    before: dict
    outcome: dict
    after: dict


def take_turn(side, act):
    return Turn(side.state(), side.act(act), side.state())


@cache
def uncrossed(name, language):
    """The scenario's turns and final history in one language, on that language's in-memory saver."""
    graph, acts, *_ = SCENARIOS[name]
    side = JsSide("memory", graph, name) if language == "js" else PythonSide(InMemorySaver(), graph, name)
    return [take_turn(side, act) for act in acts], side.history()
