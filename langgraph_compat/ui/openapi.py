"""The OpenAPI description of the JSON routes."""

from typing import Any

from langgraph_compat.thread.listing import RUN_STATES, STATUSES

Schema = dict[str, Any]


def _of(*types: str, about: str | None = None, **keywords: Any) -> Schema:
    kind = {"type": types[0] if len(types) == 1 else list(types)} if types else {}
    return kind | keywords | ({"description": about} if about else {})


def _object(**properties: Schema) -> Schema:
    return _of("object", required=list(properties), properties=properties)


def _array(items: Schema, about: str | None = None) -> Schema:
    return _of("array", items=items, about=about)


def _choice(*values: str | None, about: str | None = None) -> Schema:
    return _of("string", *(["null"] if None in values else []), enum=list(values), about=about)


def _text(about: str | None = None) -> Schema:
    return _of("string", "null", about=about)


def _time(about: str) -> Schema:
    return _text(about) | {"format": "date-time"}


def _named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _route(name: str, summary: str, answer: Schema, **parameters: Schema) -> Schema:
    def response(about: str, schema: Schema) -> Schema:
        return {"description": about, "content": {"application/json": {"schema": schema}}}

    errors = {status: response(about, _named("Error")) for status, about in _ERRORS.items()}
    listed = [{"name": key, "in": "query", "required": key == "id", "schema": one} for key, one in parameters.items()]
    responses = {"200": response(summary, answer), **errors}
    return {"get": {"operationId": name, "summary": summary, "parameters": listed, "responses": responses}}


_ERRORS = {
    "400": "A parameter is missing, unknown or wrong.",
    "401": "The token is missing or wrong.",
    "403": "The viewer does not answer to this host name.",
    "404": "There is no such thread, checkpoint or message.",
    "409": "A stored value is encrypted with another key, in a custom format, or damaged.",
    "503": "The database did not answer, or its tables cannot be read.",
    "default": "Any other error.",
}
_STRING, _BOOLEAN, _JSON = _of("string"), _of("boolean"), _of(about="Any JSON.")
_TAGGED = _of(about="The archive's tagged JSON, which keeps types that JSON lacks.")
_LIMIT = _of("integer", minimum=1, maximum=1000)
_STATUS = _choice(*STATUSES, None, about="Null if it cannot be read.")
_NEXT = _array(_STRING, "The nodes that run next.")
_CALLS = _array(_object(id=_JSON, name=_JSON, args=_JSON))
_ORIGIN = {"task_id": _text(), "node": _text(), "calls": _CALLS, "inside": _array(_STRING, "The enclosing subgraphs.")}
_CHECKPOINT = {
    "id": _of("string", about="The thread's id."),
    "checkpoint": _of("string", about="A checkpoint's id, or a unique part of it. By default, the latest."),
    "ns": _of("string", about="A subgraph's namespace."),
}
_SCHEMAS = {
    "Error": _object(error=_of("string", about="The cause and the fix."), status=_of("integer")),
    "Thread": _object(
        thread_id=_STRING,
        title=_text(),
        preview=_text("The start of the last message."),
        metadata=_of("object", about="The thread's own. A secret is given as its digest."),
        pinned=_BOOLEAN,
        status=_STATUS,
        run=_choice(*RUN_STATES, None, about="Null if the last run simply ended."),
        next=_NEXT,
        interrupts=_array(_object(id=_JSON, value=_JSON, node=_text())),
        errors=_array(_object(error=_STRING, node=_text())),
        checkpoints=_of("integer"),
        created_at=_time("When the oldest stored checkpoint was made."),
        last_activity=_time("When the newest checkpoint was made."),
        cursor=_of("string", about="In a list, `after` with this value gives the threads that follow."),
        unreadable=_text("Why some of the fields could not be read, and are empty."),
    ),
    "Block": {
        "oneOf": [
            _object(type=_choice("text", "reasoning", "refusal"), text=_STRING),
            _object(type=_choice("image"), mime_type=_STRING, base64=_STRING),
            _object(type=_choice("tool_call"), id=_text()),
            _object(type=_choice("other"), kind=_STRING, value=_JSON),
        ]
    },
    "Message": _object(
        id=_text(),
        cursor=_of("string", about="`before` with this value gives the earlier messages."),
        role=_of("string", about="Usually user, assistant, system or tool."),
        name=_text(),
        text=_STRING,
        content=_of(about="As the provider gave it."),
        blocks=_array(_named("Block"), "The content in order, in one shape for all providers."),
        reasoning=_text(),
        refusal=_text(),
        citations=_array(_object(url=_text(), title=_text(), cited_text=_text())),
        tool_calls=_CALLS,
        invalid_tool_calls=_array(_object(id=_JSON, name=_JSON, args=_JSON, error=_JSON)),
        reviews=_of(
            "object",
            about="By a call's id, the reviewer's decision, and the call that an edit ran in its place.",
            additionalProperties=_object(decision=_STRING, executed=_of("object", "null")),
        ),
        tool_call_id=_text(),
        status=_choice("success", "error", None),
        outcome=_choice("succeeded", "failed", "rejected", "answered by a person", "unanswered", None),
        decision=_text(),
        rejected=_BOOLEAN,
        artifact=_JSON,
        hidden=_of("boolean", about="Whether it is a summary, a system message or injected."),
        summary=_BOOLEAN,
        compacted=_of("boolean", about="Whether a summary or a trim took it out of the state."),
        created_at=_time("When it was first stored."),
        fork_from=_text("The checkpoint from which a run replaces this message."),
        model=_text(),
        usage=_of("object", "null"),
        additional_kwargs=_of("object"),
        response_metadata=_of("object"),
    ),
    "State": _object(
        thread_id=_STRING,
        namespace=_STRING,
        checkpoint_id=_STRING,
        parent_id=_text(),
        time=_text(),
        metadata=_TAGGED,
        status=_STATUS,
        next=_NEXT,
        values=_of("object", about="Each channel's value at the checkpoint.", additionalProperties=_TAGGED),
        writes=_array(
            _object(task_id=_STRING, node=_text(), channel=_STRING, value=_TAGGED),
            "What tasks have written since, which `values` does not include.",
        ),
        tasks=_array(
            _object(
                id=_text(),
                node=_text(),
                calls=_CALLS,
                finished=_BOOLEAN,
                error=_text(),
                interrupts=_array(_of("object")),
            )
        ),
        interrupts=_array(_object(id=_JSON, value=_TAGGED, **_ORIGIN)),
        errors=_array(_object(message=_STRING, error=_TAGGED, had_asked=_BOOLEAN, **_ORIGIN)),
    ),
}
_PATHS = {
    "/api/threads": _route(
        "listThreads",
        "A page of threads: the pinned ones, then the newest first.",
        _object(
            threads=_array(_named("Thread")),
            after=_text(
                "The cursor of the next page. Only null ends the list, since a slow filter's page can be short."
            ),
            skipped=_of("integer", about="The number of threads that the filter could not read."),
        ),
        meta=_array(_STRING, "KEY=VALUE, where the value is JSON or text. A thread must have all of them."),
        q=_of("string", about="The start of an id, or text in a message, the title or an error."),
        status=_choice(*STATUSES),
        run=_choice(*RUN_STATES),
        pinned=_choice("true"),
        unanswered=_choice("true", about="Only those with a tool call that has no result."),
        after=_STRING,
        limit=_LIMIT | {"default": 40},
        skip_unreadable=_of("boolean", about="Leave out a thread that the filter cannot read, instead of failing."),
    ),
    "/api/thread": _route("getThread", "One thread.", _named("Thread"), id=_CHECKPOINT["id"]),
    "/api/messages": _route(
        "getMessages",
        "A thread's messages, oldest first. With `limit`, the last ones.",
        _object(messages=_array(_named("Message")), before=_text("The cursor of the earlier page, if there is one.")),
        **_CHECKPOINT,
        channel=_of("string", about="The state key that holds the messages.", default="messages"),
        full=_of("boolean", about="Include the messages that a summary or a trim took out of the state."),
        before=_STRING,
        limit=_LIMIT,
    ),
    "/api/state": _route("getState", "A checkpoint's state, and where its run stands.", _named("State"), **_CHECKPOINT),
    "/api/openapi.json": _route("getDescription", "This description.", _of("object")),
}
DESCRIPTION: Schema = {
    "openapi": "3.1.0",
    "info": {"title": "langgraph-compat", "version": "1", "description": "Read-only. An answer may gain fields."},
    "security": [{"token": []}],
    "paths": _PATHS,
    "components": {"schemas": _SCHEMAS, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
}
