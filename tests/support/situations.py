"""Stock agents that are left in each state that a run can be in."""

from contextlib import suppress
from functools import cache

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.errors import GraphRecursionError
from langgraph.types import Command


class ObedientModel(BaseChatModel):
    """Calls the tools that the user names, as in "Please: look pay". After "delegate", it passes the rest on."""

    @property
    def _llm_type(self):
        return "obedient"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        names = [] if isinstance(messages[-1], ToolMessage) else messages[-1].text.partition(": ")[2].split()
        calls = [{"name": name, "args": {"amount": 5}, "id": f"{name}-{len(messages)}"} for name in names]
        if names[:1] == ["delegate"]:
            arguments = {"description": f"Please: {' '.join(names[1:])}", "subagent_type": "clerk"}
            calls = [{"name": "task", "args": arguments, "id": "task-1"}]
        reply = AIMessage("I will try." if calls else "All done, Straße.", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def look(amount: int) -> str:
    """Needs no approval."""
    return "in stock"


@tool
def pay(amount: int) -> str:
    """Needs approval."""
    return f"paid {amount}"


@tool
def crash(amount: int) -> str:
    """Raises."""
    raise TimeoutError("the bank is down")


@tool
def gamble(amount: int) -> str:
    """Needs approval, and then raises."""
    raise TimeoutError("the casino is down")


TOOLS = [look, pay, crash, gamble]
REVIEWED = {"pay": True, "gamble": True}


@cache
def _agent(deep):
    if deep:
        from deepagents import create_deep_agent

        clerk = {"name": "clerk", "description": "Pays.", "system_prompt": "Pay.", "tools": TOOLS}
        return create_deep_agent(ObedientModel(), TOOLS, interrupt_on=REVIEWED, subagents=[clerk])
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    return create_agent(ObedientModel(), TOOLS, middleware=[HumanInTheLoopMiddleware(REVIEWED)])


def agent(saver, deep=False):
    return _agent(deep).copy({"checkpointer": saver})


def decide(kind, **more):
    return Command(resume={"decisions": [{"type": kind, **more}]})


# Each thread's request, the reviewer's decisions, and the status in which that leaves it.
SITUATIONS = {
    "finished": ("look", [], "finished"),
    "approval": ("look pay", [], "interrupted"),
    "raised": ("crash", [], "failed"),
    "rejected": ("pay", [decide("reject", message="Too much")], "finished"),
    "edited": ("pay", [decide("edit", edited_action={"name": "look", "args": {"amount": 1}})], "finished"),
    "edited-raised": ("pay", [decide("edit", edited_action={"name": "crash", "args": {"amount": 1}})], "failed"),
    "limit": ("look", [], "unfinished"),
}
DELEGATED = {
    "sub-approval": ("delegate pay", [], "interrupted"),
    "sub-raised": ("delegate gamble", [decide("approve")], "failed"),
}


def leave(graph, situations=SITUATIONS, **options):
    """Only a thread's first run has its user in the metadata, as when someone else reviews it."""
    for name, (request, decisions, _) in situations.items():
        config = {"configurable": {"thread_id": name}}
        first = config | {"metadata": {"user_id": "42" if "pay" in request else "7"}}
        with suppress(TimeoutError, GraphRecursionError):
            asked = {"messages": [("user", f"Please: {request}")]}
            graph.invoke(asked, first | ({"recursion_limit": 2} if name == "limit" else {}), **options)
            for decision in decisions:
                graph.invoke(decision, config, **options)
