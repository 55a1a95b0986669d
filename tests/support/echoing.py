"""A chat whose every reply repeats the question, so that a test can spell out the whole conversation."""

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class EchoModel(BaseChatModel):
    @property
    def _llm_type(self):
        return "echo"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=AIMessage(f"Re: {messages[-1].text}"))])


def summarizing(saver):
    from langchain.agents import create_agent
    from langchain.agents.middleware import SummarizationMiddleware

    shorten = SummarizationMiddleware(
        FakeListChatModel(responses=["in short"]), trigger=("messages", 6), keep=("messages", 2)
    )
    return create_agent(EchoModel(), middleware=[shorten], checkpointer=saver)


def talk(agent, turns, **options):
    for turn in turns:
        agent.invoke({"messages": [("user", f"question {turn}.")]}, {"configurable": {"thread_id": "t"}}, **options)


def said(turns):
    return [text for turn in turns for text in (f"question {turn}.", f"Re: question {turn}.")]
