"""Threads with much to show."""

from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from tests.support.situations import pay

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}


class Model(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def calling(name, content="", /, **args):
    return AIMessage(content, tool_calls=[{"name": name, "args": args, "id": f"call-{name}"}])


def forked_and_paused(saver, thread_id="t"):
    """A deep agent writes a file. Its second question is then replaced, and it edits the file and asks to pay."""
    from deepagents import create_deep_agent

    thought = [{"type": "thinking", "thinking": "Two steps will do.", "signature": "c2ln"}]
    replies = [
        calling("write_file", thought, file_path="/plan.md", content="mix\nbake"),
        AIMessage("It is written."),
        AIMessage("I would rather not."),
        calling("edit_file", file_path="/plan.md", old_string="bake", new_string="fry"),
        calling("pay", amount=5),
    ]
    agent = create_deep_agent(Model(messages=iter(replies)), [pay], interrupt_on={"pay": True}, checkpointer=saver)
    config = {"configurable": {"thread_id": thread_id}, "metadata": {"user_id": "42"}}
    agent.invoke({"messages": [HumanMessage([{"type": "text", "text": "Draft a plan"}, IMAGE])]}, config)
    written = agent.get_state(config).config
    agent.invoke({"messages": [("user", "Throw it away")]}, config)
    agent.invoke({"messages": [("user", "Fry it, and buy oil")]}, config | written)


def rich_messages():
    cited = {"type": "web_search_result_location", "url": "https://example.org/a", "title": "A", "cited_text": "quoted"}
    use = {"type": "tool_use", "id": "1", "name": "plot", "input": {"n": 1}}
    broken = {"name": "plot", "args": '{"n": ', "id": "2", "error": "not JSON"}
    return [
        HumanMessage([{"type": "text", "text": "before"}, IMAGE, {"type": "text", "text": "after"}]),
        AIMessage(
            [
                {"type": "thinking", "thinking": "pondering"},
                {"type": "text", "text": "One sen"},
                {"type": "text", "text": "tence.", "citations": [cited]},
                use,
                {"type": "text", "text": "Meanwhile."},
            ],
            tool_calls=[{"name": "plot", "args": {"n": 1}, "id": "1"}],
            usage_metadata={"input_tokens": 11, "output_tokens": 2, "total_tokens": 13},
        ),
        ToolMessage(
            [{"type": "image", "mime_type": "image/svg+xml", "base64": "PHN2Zy8+" * 500}],
            tool_call_id="1",
            artifact={"rows": 77},
        ),
        AIMessage("", invalid_tool_calls=[broken], additional_kwargs={"trace": "t-9"}),
        AIMessage("", additional_kwargs={"refusal": "I cannot."}),
    ]
