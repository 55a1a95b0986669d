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
    **{f"AsyncSubAgentMiddleware{hook}": f"asyncSubAgentMiddleware{hook}" for hook in HOOKS[:3]},
}
# JS loads the skills in this node, and Python in an earlier one.
LOAD_SKILLS = "SkillsMiddleware.before_model"
# Here and below, `*` stands for any text.
SAME_NODES = (
    REVIEW,
    "SummarizationMiddleware.before_model",
    "ModelCallLimitMiddleware.*_model",
    "ToolCallLimitMiddleware*.after_model",
    "MemoryMiddleware.before_agent",
    "ModelRouterMiddleware.before_agent",
    "OpenAIModelRouterMiddleware.before_agent",
    "OpenAIModerationMiddleware.*_model",
    "PIIMiddleware[[]*].*_model",
    LOAD_SKILLS,
)
NODES_ONLY_IN = PerLanguage(
    python=(
        "SkillsMiddleware.before_agent",
        "RubricMiddleware.*",
        "ShellToolMiddleware.*",
        "ToolSearchMiddleware.*",
        "NemotronPolicyNudgeMiddleware.*",
        "FollowupDisciplineMiddleware.*",
        "EntityResolutionGuardMiddleware.*",
        "FinalAnswerGuardMiddleware.*",
    ),
    js=(
        "FilesystemMiddleware.before_agent",
        "ModelCallLimitMiddleware.after_agent",
        "ToolCallLimitMiddleware*.after_agent",
        "forkTaskToolMiddleware.*",
        "AgentMemoryMiddleware.*",
        "CompletionCallbackMiddleware.*",
        "PIIRedactionMiddleware.*",
    ),
)
# The state of the middleware that only one language has, by one of its nodes.
STATE_ONLY_IN = PerLanguage[Mapping[str, tuple[str, ...]]](
    python={
        "RubricMiddleware.before_agent": ("rubric", "_rubric_*", "_active_rubric", "_current_grading_run_id"),
        "ToolSearchMiddleware.before_agent": ("tool_search_loaded",),
        "NemotronPolicyNudgeMiddleware.before_model": ("nemotron_*",),
    },
    js={
        "AgentMemoryMiddleware.before_agent": ("userMemory", "projectMemory"),
        "CompletionCallbackMiddleware.after_agent": ("callbackThreadId",),
    },
)

SKILLS = "skills_metadata"
ASYNC_TASKS = "async_tasks"
# Python keeps the route as an object of this class, and JS as its fields. OpenAI's router keeps a dict with no `type`.
ROUTE = PerLanguage("model_route", "modelRoute")
ROUTE_CLASS = ("langchain_core.decisions.types", "ChoiceAnswer")
KEYS = {
    SKILLS: "skillsMetadata",
    "pinned_skills": "pinnedSkills",
    "_skill_tools_disclosed": "_skillToolsDisclosed",
    ASYNC_TASKS: "asyncTasks",
    ROUTE.python: ROUTE.js,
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
FIELDS: Mapping[str, Fields] = {
    "_summarization_event": SUMMARY,
    "__resume__": ANSWER,
    SKILLS: {"allowed_tools": "allowedTools"},
    # These are the fields of each task, which the channel holds by its id.
    ASYNC_TASKS: {
        "task_id": "taskId",
        "agent_name": "agentName",
        "thread_id": "threadId",
        "run_id": "runId",
        "superseded_run_ids": "supersededRunIds",
        "created_at": "createdAt",
        "last_checked_at": "checkedAt",
        "last_updated_at": "updatedAt",
    },
}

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
