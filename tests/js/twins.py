"""Graphs that `twins.mjs` builds too, node for node. Each records its nodes in `RAN` as they start."""

import operator
import time
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Overwrite, Send, interrupt

RAN = []


def extend(items, batches):
    return [*items, *(item for batch in batches for item in batch)]


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    note: Any


class DeltaState(TypedDict, total=False):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]
    note: Any


def started(name):
    RAN.append(name)
    if name in get_config()["configurable"].get("fail", ()):
        time.sleep(0.15)  # Lets sibling tasks finish, which a failure would otherwise cancel.
        raise ValueError(f"{name} failed")


def says(name):
    def node(state):
        started(name)
        return {"log": [name]}

    return node


def asks(name, times=1):
    def node(state):
        started(name)
        return {"log": [f"{name}={interrupt({'ask': f'{name}{i}'})}" for i in range(times)]}

    return node


def build(nodes, edges, state=State, **options):
    """`options` are keyword arguments of `add_node`, by node."""
    builder = StateGraph(state)
    for name, node in nodes.items():
        builder.add_node(name, node, **options.get(name, {}))
    for start, end in edges:
        (builder.add_conditional_edges if callable(end) else builder.add_edge)(start, end)
    return builder


def chain(state=State, **nodes):
    return build(nodes, zip([START, *nodes], nodes, strict=False), state)


def inner(times=1):
    return chain(before=says("before"), ask=asks("ask", times), after=says("after"))


def chat():
    def model(state):
        started("model")
        turn = len(state["messages"])
        if state["messages"][-1].type == "tool":
            usage = {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7}
            reply = AIMessage([{"type": "text", "text": "Sunny ☀"}], id=f"a{turn}", usage_metadata=usage)
            return {"messages": [reply, *([RemoveMessage("u1")] if turn == 7 else [])]}
        call = {"id": f"c{turn}", "name": "weather", "args": {"city": "Zürich", "days": [1, 2.5, None]}}
        return {"messages": [AIMessage("", id=f"a{turn}", tool_calls=[call])]}

    def tools(state):
        started("tools")
        call_id = state["messages"][-1].tool_calls[0]["id"]
        answer = interrupt("may I?")
        return {"messages": [ToolMessage(answer, id=f"t{call_id}", tool_call_id=call_id, artifact={"lc": 7})]}

    def route(state):
        return "tools" if state["messages"][-1].tool_calls else "__end__"

    edges = [(START, "model"), ("model", route), ("tools", "model")]
    return build({"model": model, "tools": tools}, edges, MessagesState)


def parallel():
    nodes = {"left": asks("left"), "right": asks("right", 2), "done": says("done"), "end": says("end")}
    starts = [(START, name) for name in ("left", "right", "done")]
    return build(nodes, [*starts, (["left", "right", "done"], "end")])


def fan_out(worker):
    def sends(state):
        return [Send("work", {"note": number}) for number in range(3)]

    nodes = {"plan": says("plan"), "work": worker, "end": says("end")}
    return build(nodes, [(START, "plan"), ("plan", sends), ("work", "end")])


def send():
    return fan_out(lambda state: says(f"work{state['note']}")(state))


def send_subgraph():
    def ask(state):
        return (says if state["note"] == 1 else asks)(f"ask{state['note']}")(state)

    subgraph = chain(before=says("before"), ask=ask).compile()
    return fan_out(lambda state: {"log": subgraph.invoke(state)["log"]})


def subgraph():
    return chain(first=says("first"), sub=inner(2).compile(), last=says("last"))


def nested():
    middle = chain(enter=says("enter"), deep=inner().compile(), again=asks("again")).compile()
    return chain(first=says("first"), sub=middle, last=says("last"))


def called_twice():
    called = inner().compile()
    return chain(
        both=lambda state: {"log": called.invoke({"log": ["1"]})["log"] + called.invoke({"log": ["2"]})["log"]}
    )


def remembering():
    return chain(first=says("first"), sub=inner().compile(checkpointer=True))


def join(end=None, defer=False):
    nodes = {"a": says("a"), "b": says("b"), "wait": asks("wait"), "end": end or asks("end")}
    edges = [(START, "a"), (START, "b"), ("b", "wait"), (["wait", "a"], "end")]
    return build(nodes, edges, end={"defer": defer})


def deferred_node():
    nodes = {"a": says("a"), "b": says("b"), "wait": asks("wait"), "end": asks("end")}
    return build(nodes, [(START, "a"), (START, "b"), ("b", "wait"), ("a", "end")], end={"defer": True})


def unwritten_join():
    nodes = {"x": says("x"), "y": says("y"), "sub": inner(2).compile()}
    route = ("sub", lambda state: ["x", "y"] if state.get("note") == "never" else "__end__")
    return build(nodes, [(START, "sub"), route, (["x", "y"], "sub")])


def delta(writers=1):
    names = [f"w{number}" for number in range(writers)]

    def reset(state):
        started("reset")
        return {"log": Overwrite(["fresh"]) if state.get("note") == "reset" else ["kept"]}

    nodes = {"reset": reset, **{name: says(name) for name in names}, "ask": asks("ask")}
    return build(nodes, [(START, "reset"), *(("reset", name) for name in names), (names, "ask")], DeltaState)


def handled():
    nodes = {"risky": says("risky"), "ask": asks("ask")}
    return build(nodes, [(START, "risky"), (START, "ask")], risky={"error_handler": says("handler")})


@task
def double(number):
    started(f"double{number}")
    return number * 2


@task
def confirm(number):
    started("confirm")
    return [double(number).result(), interrupt("sure?")]


def functional(saver):
    @entrypoint(checkpointer=saver)
    def workflow(given):
        started("workflow")
        first = [double(1).result(), double(2).result()]
        return {"log": [first, interrupt("go on?"), confirm(5).result()]}

    return workflow


def task_subgraph():
    called = inner().compile()

    @task
    def delegate():
        return called.invoke({"log": []})["log"]

    return chain(outer=lambda _: {"log": [double(1).result(), *delegate().result()]})


BUILDERS = {
    "task_subgraph": task_subgraph,
    "unwritten_inside": lambda: chain(outer=unwritten_join().compile()),
    "delta_subgraph": lambda: chain(sub=delta(3).compile()),
    "chat": chat,
    "single": inner,
    "repeated": lambda: inner(3),
    "parallel": parallel,
    "static": lambda: chain(a=says("a"), b=says("b"), c=says("c")),
    "send": send,
    "send_subgraph": send_subgraph,
    "subgraph": subgraph,
    "nested": nested,
    "called_twice": called_twice,
    "remembering": remembering,
    "join": join,
    "join_subgraph": lambda: join(inner().compile()),
    "deferred_join": lambda: join(defer=True),
    "deferred_node": deferred_node,
    "unwritten_join": unwritten_join,
    "delta": delta,
    "delta_parallel": lambda: delta(4),
    "handled": handled,
}


def compiled(name, saver=None):
    if name == "functional":
        return functional(saver)
    return BUILDERS[name]().compile(saver, interrupt_before=["b", "c"] if name == "static" else None)
