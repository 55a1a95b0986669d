"""Stock agents over a scripted model. A turn is a question, a tool call, the tool's result and an answer.

The replies have the fields, in order, of those that langchain-anthropic 1.9.3, langchain-openai 1.8.11 (chat
completions) and langchain-google-genai 4.6.0 give without streaming.
"""

import base64
import itertools
import json
import random
import string
import uuid

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool

QUESTION_WORDS, RESULT_WORDS, ANSWER_WORDS = 30, 250, 120
MESSAGES_PER_TURN = 4

_COMMON = """the of and to a in is that for it as with was on be by at this have from or are not but an they which you
one we all were can there has their more will would if about when so what out up into than them some other time these
two may then first any now such like our over even most made after also many before must through where much your way
well should because each just those people how too little good very make still own see work long here between both"""


def _vocabulary():
    """English's commonest words, then a long tail of invented ones."""
    choose = random.Random(0).choice
    onsets = [*"bcdfghlmnprstvw", "", "br", "ch", "cl", "gr", "pl", "pr", "sh", "sp", "st", "th", "tr"]
    vowels = [*"aaeeeiioou", "ai", "ea", "ou"]
    endings = [*"dlmnrsty", "", "ck", "ed", "er", "ing", "ly", "nd", "nt", "st", "tion"]
    rare = (
        "".join(choose(onsets) + choose(vowels) for _ in range(choose([1, 2, 2, 3]))) + choose(endings)
        for _ in range(20_000)
    )
    return [*_COMMON.split(), *rare]


_WORDS = _vocabulary()
# Zipf's law, so that the text compresses about as well as English does.
_WEIGHTS = list(itertools.accumulate(1 / (rank + 2.7) for rank in range(len(_WORDS))))


def text(seed, words):
    """Sentences of `words` words in all. The same seed gives the same text."""
    generator = random.Random(repr(seed))
    chosen, sentences = generator.choices(_WORDS, cum_weights=_WEIGHTS, k=words), []
    while chosen:
        length = generator.randint(6, 24)
        sentences.append(" ".join(chosen[:length]).capitalize() + ".")
        del chosen[:length]
    return " ".join(sentences)


def _token(generator, length):
    return "".join(generator.choices(string.ascii_letters + string.digits, k=length))


def _uuid(generator):
    return str(uuid.UUID(int=generator.getrandbits(128), version=4))


def _tokens(read, written):
    return {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}


def _result(message, generation_info, llm_output):
    """LangChain merges both dicts into the message's `response_metadata`."""
    generation = ChatGeneration(message=message, generation_info=generation_info)
    return ChatResult(generations=[generation], llm_output=llm_output)


def _anthropic(generator, answer, arguments, read, written):
    model, content, calls = "claude-sonnet-4-5-20250929", answer, []
    reason = "tool_use" if arguments else "end_turn"
    if arguments:
        call_id = f"toolu_01{_token(generator, 22)}"
        calls = [{"name": "search", "args": arguments, "id": call_id}]
        use = {"id": call_id, "caller": {"type": "direct"}, "input": dict(arguments), "name": "search"}
        content = [
            {"text": text(call_id, 10), "type": "text"},
            use | {"type": "tool_use", "toolset_name": None},
        ]
    fresh = min(read, generator.randint(40, 400))
    details = {"cache_read": read - fresh, "cache_creation": 0}
    details |= {"ephemeral_5m_input_tokens": fresh - 3, "ephemeral_1h_input_tokens": 0}
    message = AIMessage(
        content,
        id=f"lc_{_uuid(generator)}",
        tool_calls=calls,
        response_metadata={
            "model_provider": "anthropic",
            "finish_reason": reason,
            "normalized_finish_reason": "tool_call" if arguments else "stop",
            "finish_state": "complete",
        },
    )
    # Assigned, as the integration does, so that no validator puts the details in its own order.
    message.usage_metadata = _tokens(read, written) | {"input_token_details": details}
    usage = {
        "cache_creation": {"ephemeral_1h_input_tokens": 0, "ephemeral_5m_input_tokens": fresh - 3},
        "cache_creation_input_tokens": fresh - 3,
        "cache_read_input_tokens": read - fresh,
        "inference_geo": "not_available",
        "input_tokens": 3,
        "output_tokens": written,
        "output_tokens_details": None,
        "server_tool_use": None,
        "service_tier": "standard",
        "speed": None,
    }
    output = {
        "id": f"msg_01{_token(generator, 22)}",
        "container": None,
        "diagnostics": None,
        "model": model,
        "stop_details": None,
        "stop_reason": reason,
        "stop_sequence": None,
        "usage": usage,
        "model_name": model,
    }
    return _result(message, None, output)


def _openai(generator, answer, arguments, read, written):
    cached = read // 128 * 128 if read >= 1024 else 0
    details = {
        "input_token_details": {"audio": 0, "cache_read": cached},
        "output_token_details": {"audio": 0, "reasoning": 0},
    }
    message = AIMessage(
        answer,
        id=f"lc_run--{_uuid(generator)}-0",
        additional_kwargs={"refusal": None},
        tool_calls=[{"name": "search", "args": arguments, "id": f"call_{_token(generator, 24)}"}] if arguments else [],
        usage_metadata=_tokens(read, written) | details,
    )
    info = {
        "finish_reason": "tool_calls" if arguments else "stop",
        "logprobs": None,
        "normalized_finish_reason": "tool_call" if arguments else "stop",
    }
    usage = {
        "completion_tokens": written,
        "prompt_tokens": read,
        "total_tokens": read + written,
        "completion_tokens_details": {
            "accepted_prediction_tokens": 0,
            "audio_tokens": 0,
            "reasoning_tokens": 0,
            "rejected_prediction_tokens": 0,
            "text_tokens": None,
        },
        "prompt_tokens_details": {
            "audio_tokens": 0,
            "cache_write_tokens": None,
            "cached_tokens": cached,
            "image_tokens": None,
            "text_tokens": None,
        },
    }
    output = {
        "token_usage": usage,
        "model_provider": "openai",
        "model_name": "gpt-4.1-2025-04-14",
        "system_fingerprint": "fp_51e1070cf2",
        "id": f"chatcmpl-{_token(generator, 29)}",
        "service_tier": "default",
    }
    return _result(message, info, output)


def _gemini(generator, answer, arguments, read, written):
    model, thoughts = "gemini-3-pro-preview", generator.randint(20, 120)
    # A thought signature is opaque and does not compress.
    signature = base64.b64encode(generator.randbytes(3 * thoughts)).decode()
    if arguments:
        call_id = _uuid(generator)
        fields = {
            "content": [],
            "tool_calls": [{"name": "search", "args": arguments, "id": call_id}],
            "additional_kwargs": {
                "function_call": {"name": "search", "arguments": json.dumps(arguments)},
                "__gemini_function_call_thought_signatures__": {call_id: signature},
            },
        }
    else:
        fields = {"content": [{"type": "text", "text": answer, "extras": {"signature": signature}}]}
    details = {"input_token_details": {"cache_read": 0}, "output_token_details": {"reasoning": thoughts}}
    message = AIMessage(
        **fields,
        id=f"lc_{_uuid(generator)}",
        usage_metadata=_tokens(read, written + thoughts) | details,
        response_metadata={"model_provider": "google_genai", "model_name": model},
    )
    info = {
        "finish_reason": "STOP",
        "model_name": model,
        "safety_ratings": [],
        "normalized_finish_reason": "tool_call" if arguments else "stop",
    }
    return _result(message, info, {})


_REPLIES = {"anthropic": _anthropic, "openai": _openai, "gemini": _gemini}
PROVIDERS = tuple(_REPLIES)


class ScriptedModel(BaseChatModel):
    """Answers a tool's result, and calls `search` after anything else. The same messages get the same reply."""

    provider: str = "anthropic"

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        # With the length in the seed, a repeated question does not repeat a message id.
        seed = f"{len(messages)} {messages[-1].text}"
        if isinstance(messages[-1], ToolMessage):
            answer, arguments = text(seed, ANSWER_WORDS), None
        else:
            answer, arguments = "", {"query": text(seed, 8)}
        read = 135 * len(messages) + len(seed) // 4
        return _REPLIES[self.provider](random.Random(seed), answer, arguments, read, 30 + len(answer) // 4)

    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        return self._generate(messages)


def _search(query: str) -> str:
    return text(query, RESULT_WORDS)


async def _asearch(query: str) -> str:
    return _search(query)


search = StructuredTool.from_function(_search, _asearch, name="search", description="Search the knowledge base.")


def stock_agent(saver, provider="anthropic", **options):
    """`options` go to `create_agent`, such as `middleware`."""
    from langchain.agents import create_agent

    return create_agent(ScriptedModel(provider=provider), [search], checkpointer=saver, **options)


def deep_agent(saver, provider="anthropic", **options):
    """`options` go to `create_deep_agent`, such as `interrupt_on`. Its messages are in a `DeltaChannel`."""
    from deepagents import create_deep_agent  # takes seconds to import

    return create_deep_agent(ScriptedModel(provider=provider), [search], checkpointer=saver, **options)


def question(thread_id, turn):
    """An agent's input. Each thread and turn has a question of its own."""
    return {"messages": [HumanMessage(text((thread_id, turn), QUESTION_WORDS))]}


def converse(agent, turns, thread_id="t", start=0, **options):
    """Run `turns` turns, numbered from `start`, and return the thread's messages. `options` go to `invoke`."""
    for turn in range(start, start + turns):
        state = agent.invoke(question(thread_id, turn), {"configurable": {"thread_id": thread_id}}, **options)
    return state["messages"]


async def aconverse(agent, turns, thread_id="t", start=0, **options):
    for turn in range(start, start + turns):
        state = await agent.ainvoke(question(thread_id, turn), {"configurable": {"thread_id": thread_id}}, **options)
    return state["messages"]


def without_ids(messages):
    """All that two runs of a conversation share: LangGraph gives questions and tool results random ids."""
    return [message.model_dump(exclude={"id"}) for message in messages]
