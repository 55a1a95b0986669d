"""Every difference between what the stock agents store in Python and in JS. Each mapping leads from Python to JS.

It describes langchain 1.7 and deepagents 0.7 in Python, and langchain 1.6 and deepagents 1.16 in JS.
"""

from collections.abc import Mapping
from typing import TypeAlias

from langgraph_compat.wire.language import PerLanguage

# A field's JS name, alone or with the fields inside it. Other fields, such as a call's `args`, are the user's.
Fields: TypeAlias = Mapping[str, "str | tuple[str, Fields]"]

MODEL = PerLanguage("model", "model_request")
TOOLS = "tools"
REVIEW = "HumanInTheLoopMiddleware.after_model"
# Each middleware hook is a node, named after the middleware.
HOOKS = (".before_agent", ".before_model", ".after_model", ".after_agent")
# `create_react_agent` has these nodes in both languages.
REACT_NODES = frozenset({"agent", TOOLS, "pre_model_hook", "post_model_hook", "generate_structured_response"})
# Its state keys, by the node that writes them.
REACT_KEYS = {
    "pre_model_hook": {"llm_input_messages": "llmInputMessages"},
    "generate_structured_response": {"structured_response": "structuredResponse"},
}

NODES = {
    MODEL.python: MODEL.js,
    "TodoListMiddleware.after_model": "todoListMiddleware.after_model",
    "PatchToolCallsMiddleware.before_agent": "patchToolCallsMiddleware.before_agent",
    "_ParentNotifierMiddleware.after_agent": "parentNotifierMiddleware.after_agent",
}
# Here and below, `*` stands for any text.
SAME_NODES = (
    REVIEW,
    "SummarizationMiddleware.before_model",
    "ModelCallLimitMiddleware.*_model",
    "ToolCallLimitMiddleware*.after_model",
    "MemoryMiddleware.before_agent",
)
NODES_ONLY_IN = PerLanguage(
    python=(
        "SkillsMiddleware.before_agent",
        "AsyncSubAgentMiddleware.*",
        "RubricMiddleware.*",
        "ShellToolMiddleware.*",
        "ToolSearchMiddleware.*",
    ),
    js=(
        "FilesystemMiddleware.before_agent",
        "ModelCallLimitMiddleware.after_agent",
        "ToolCallLimitMiddleware*.after_agent",
        "asyncSubAgentMiddleware.*",
        "forkTaskToolMiddleware.*",
        "AgentMemoryMiddleware.*",
        "CompletionCallbackMiddleware.*",
        "PIIRedactionMiddleware.*",
    ),
)

KEYS = {
    "thread_model_call_count": "threadModelCallCount",
    "thread_tool_call_count": "threadToolCallCount",
    "memory_contents": "memoryContents",
    "_summarization_event": "_summarizationEvent",
    "_summarization_session_id": "_summarizationSessionId",
    "_deepagents_forked_context": "_deepagentsForkedContext",
}
TODOS = "todos"
JUMP = "jumpTo"
# A runtime never clears the other's keys, so on Postgres their last values would return in a later run.
KEYS_ONLY_IN = PerLanguage(
    python=("jump_to", "structured_response"),
    js=(JUMP, "runModelCallCount", "runToolCallCount"),
)
# Python keeps a reviewer's edits here, by call id, and leaves the calls alone. JS changes the calls.
EDITS = "hitl_edited_tool_calls"

SUMMARY: Fields = {"cutoff_index": "cutoffIndex", "summary_message": "summaryMessage", "file_path": "filePath"}
REQUEST: Fields = {
    "action_requests": "actionRequests",
    "review_configs": (
        "reviewConfigs",
        {"action_name": "actionName", "allowed_decisions": "allowedDecisions", "args_schema": "argsSchema"},
    ),
}
ANSWER: Fields = {"decisions": ("decisions", {"edited_action": "editedAction"})}
# By the channel's Python name.
FIELDS = {"_summarization_event": SUMMARY, "__resume__": ANSWER}

# The Send of one tool call. JS has `{CALL: call}`, and Python `[call]`. In `create_react_agent`, JS adds the
# state's keys, and Python has `{"__type": CALL_WITH_STATE, "tool_call": call, "state": state}`.
CALL = "lg_tool_call"
CALL_WITH_STATE = "tool_call_with_context"

# A deepagents file has a `content`. Python requires its `encoding`, and JS its type and both times.
FILES = "files"
FILE_TYPE = "mimeType"
FILE_TIMES = ("created_at", "modified_at")

# Python's agents put one of these values in each checkpoint's metadata. JS's store no such thing.
INTEGRATION = "ls_integration"
INTEGRATIONS = ("langchain_create_agent", "deepagents")
