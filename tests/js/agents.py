"""Stock agents whose model gives the replies that an act lists. agents.mjs has their twins."""

import asyncio
import json
from functools import cache
from types import SimpleNamespace

from langchain.agents import create_agent
from langchain.agents import middleware as lc
from langchain_core.decisions.types import ChoiceAnswer
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition
from langgraph.types import Command, interrupt

from tests.js.sides import ask_node

TURN = {}


def _view(message):
    calls = [[call["id"], call["name"], call["args"]] for call in getattr(message, "tool_calls", ())]
    return [message.type.replace("AIMessageChunk", "ai"), message.text.strip(), calls]


class Model(BaseChatModel):
    """Fails once the act has no reply left."""

    always: str = ""
    streams: bool = False

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        if not (reply := self.always):
            TURN["seen"].append([_view(message) for message in messages if message.type != "system"])
            if "Prefers euros" in messages[0].text:
                TURN["ran"].append(["remembered", {}])
            if not TURN["replies"]:
                raise ValueError("the model failed")
            reply = TURN["replies"].pop(0)
        if isinstance(reply, str):
            return ChatResult(generations=[ChatGeneration(message=AIMessage(reply))])
        if self.streams:
            chunks = [{"id": call_id, "name": name, "args": json.dumps(args)} for call_id, name, args in reply]
            return ChatResult(generations=[ChatGeneration(message=AIMessageChunk("", tool_call_chunks=chunks))])
        calls = [{"id": call_id, "name": name, "args": args} for call_id, name, args in reply]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


def _ran(name, result, **args):
    TURN["ran"].append([name, args])
    return result


@tool(description="pay")
def pay(amount_eur: int):
    return _ran("pay", f"paid {amount_eur}", amount_eur=amount_eur)


@tool(description="ask")
def ask(question: str):
    return _ran("ask", f"answer: {interrupt(question)}", question=question)


@tool(description="dump")
def dump():
    return _ran("dump", "a line of the report\n" * 5000)


@tool(description="consult")
def consult():
    return _ran("consult", lookalike("model").invoke({"messages": ["go"]})["messages"][-1].text)


TOOLS = [pay, ask, dump, consult]


def agent(*middleware):
    return create_agent(Model(), TOOLS, middleware=middleware)


def deep(model=None, **options):
    from deepagents import create_deep_agent  # takes seconds to import

    return create_deep_agent(model or Model(), TOOLS, **options)


def review(mode="batched"):
    return lc.HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)


SHORT = {"model": Model(always="the summary"), "trigger": ("messages", 7), "keep": ("messages", 2)}


def deep_summary():
    from deepagents.backends import StateBackend
    from deepagents.middleware.summarization import SummarizationMiddleware

    return deep(middleware=[SummarizationMiddleware(**SHORT, backend=StateBackend())])


def routed():
    answer = ChoiceAnswer(type="choice", choice="strong", probabilities={"strong": 0.75}, confidence=0.5)
    classifier = SimpleNamespace(invoke=lambda _: _ran("classify", SimpleNamespace(choices={"model_route": answer})))
    choices = {"weak": lc.ModelChoice(Model(always="weak"), "easy"), "strong": lc.ModelChoice(Model(), "hard")}
    return agent(lc.ModelRouterMiddleware(choices=choices, instructions="route", classifier=classifier))


def lookalike(name):
    """A hand-written graph that only shares its names with the stock agent."""
    builder = StateGraph(MessagesState).add_node("tools", ToolNode(TOOLS))
    builder.add_node(name, lambda state: {"messages": [Model().invoke(state["messages"])]})
    return builder.add_edge(START, name).add_conditional_edges(name, tools_condition).add_edge("tools", name).compile()


AGENTS = {
    "plain": agent,
    "react_v1": lambda: create_react_agent(Model(), TOOLS, version="v1"),
    "react_v2": lambda: create_react_agent(Model(), TOOLS, version="v2"),
    "react_trimmed": lambda: create_react_agent(
        Model(), TOOLS, pre_model_hook=lambda state: {"llm_input_messages": state["messages"][-1:]}
    ),
    "review": lambda: agent(review()),
    "review_each": lambda: agent(review("per_call")),
    "review_first": lambda: agent(lc.TodoListMiddleware(), review()),
    "todos": lambda: agent(lc.TodoListMiddleware()),
    "summary": lambda: agent(lc.SummarizationMiddleware(**SHORT)),
    "tool_limit": lambda: agent(lc.ToolCallLimitMiddleware(tool_name="pay", thread_limit=2)),
    "model_limit": lambda: agent(lc.ModelCallLimitMiddleware(thread_limit=3)),
    "run_limit": lambda: agent(lc.ModelCallLimitMiddleware(run_limit=2)),
    "deep": deep,
    "deep_review": lambda: deep(interrupt_on={"pay": True}),
    "deep_streamed": lambda: deep(Model(streams=True), interrupt_on={"pay": True}),
    "deep_fork": lambda: deep(subagents=[{"name": "twin", "description": "twin", "mode": "fork"}]),
    "deep_memory": lambda: deep(memory=["/AGENTS.md"]),
    "deep_skills": lambda: deep(skills=["/skills/"]),
    # Only finished tasks are listed, so no server is asked.
    "deep_async": lambda: deep(subagents=[{"name": "far", "description": "far", "graph_id": "far"}]),
    "routed": routed,
    "deep_summary": deep_summary,
    "wrapped": lambda: StateGraph(MessagesState).add_node("model", agent(review())).add_edge(START, "model").compile(),
    "own_model": lambda: lookalike("model"),
    "own_model_request": lambda: lookalike("model_request"),
}


@cache
def built(name):
    return AGENTS[name]()


def python_act(saver, name, thread, act, *, use_async=False):
    """What was asked before the act, the tools that ran, what the model saw, and the to-dos and files after it."""
    graph, config = built(name).copy({"checkpointer": saver}), {"configurable": {"thread_id": thread}}
    before = [asked for task in graph.get_state(config).tasks if not task.result for asked in task.interrupts]
    TURN.update(asked=[asked.value for asked in before], ran=[], seen=[], replies=[*act["replies"]], failed=False)
    # deepagents stores a pair with no id, and then fails to replace the message when it offloads it.
    message = HumanMessage(act["say"]) if "with_id" in act else ("user", act.get("say"))
    given = {"messages": [message]} if "say" in act else None
    if "files" in act:
        given["files"] = {path: {"content": content, "encoding": "utf-8"} for path, content in act["files"].items()}
    if "state" in act:
        given |= act["state"]
    if "answers" in act:
        given = Command(resume={asked.id: answer for asked, answer in zip(before, act["answers"], strict=True)})
    if "decisions" in act:
        given = Command(resume={"decisions": act["decisions"]})
    stop = act.get("stop_before", {}).get("python")
    options = {"interrupt_before": stop and [stop], "durability": act.get("durability")}
    try:
        asyncio.run(graph.ainvoke(given, config, **options)) if use_async else graph.invoke(given, config, **options)
    except ValueError as raised:
        if str(raised) != "the model failed":
            raise
        TURN["failed"] = True
    values = graph.get_state(config).values
    files = {path: file["content"] for path, file in values.get("files", {}).items()}
    return {**TURN, "todos": values.get("todos", []), "files": files}


def js_act(target, name, thread, act):
    return ask_node("agent_act", target, agent=name, thread=thread, act=act)
