"""A deep agent that writes a file when it is told "write PATH"."""

from langchain_core.messages import AIMessage

from tests.support.agents import ScriptedModel, search


class WritingModel(ScriptedModel):
    """Writes a file when it is asked to."""

    def _generate(self, messages, stop=None, run_manager=None, **options):
        result = super()._generate(messages)
        if messages[-1].text.startswith("write "):
            arguments = {"file_path": messages[-1].text[6:], "content": "noted"}
            call = {"name": "write_file", "args": arguments, "id": f"call{len(messages)}"}
            result.generations[0].message = AIMessage("", id=f"m{len(messages)}", tool_calls=[call])
        return result


def writing_agent(saver):
    from deepagents import create_deep_agent

    return create_deep_agent(WritingModel(), [search], checkpointer=saver)
