"""Both stock routers keep their choice under one key: LangChain's as an object, and OpenAI's as a dict."""

from typing import Any

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentState, before_agent
from langchain_core.decisions.types import ChoiceAnswer
from langchain_core.language_models import GenericFakeChatModel

from langgraph_compat import SQLSaver, copy_threads
from tests.support.savers import config

ROUTE = {"choice": "strong", "confidence": 0.5, "probabilities": {"strong": 0.75}}


class Routed(AgentState):
    model_route: Any


@pytest.mark.parametrize(
    ("name", "route"),
    [("OpenAIModelRouterMiddleware", ROUTE), ("ModelRouterMiddleware", ChoiceAnswer(type="choice", **ROUTE))],
)
def test_a_route_returns_from_js_form_as_its_router_reads_it(sqlite_path, name, route):
    def agent(saver):
        router = before_agent(state_schema=Routed, name=name)(lambda state, runtime: {"model_route": route})
        return create_agent(GenericFakeChatModel(messages=iter(["hi"])), middleware=[router], checkpointer=saver)

    with SQLSaver(sqlite_path, layout="js") as shared, SQLSaver(":memory:") as copy:
        agent(shared).invoke({"messages": ["hello"]}, config())
        copy_threads(shared, copy, layout="python")
        assert [agent(saver).get_state(config()).values["model_route"] for saver in (shared, copy)] == [route] * 2
