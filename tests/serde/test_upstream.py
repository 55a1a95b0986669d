"""The private names of LangGraph and Pydantic are where `upstream` expects them, and are used nowhere else."""

import re

import ormsgpack
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.func import entrypoint, task

from langgraph_compat.serde import upstream
from tests.support import ROOT


def test_the_classes_have_the_fields_that_we_use():
    assert upstream.DeltaSnapshot._fields == ("value",)
    assert upstream.TranscriptRef._fields == ("transcript_id", "head")
    assert {"transcript_id", "head", "entries", "parent_transcript_id", "fork_seq"} < {
        *upstream.TranscriptWrite._fields
    }
    assert upstream.TranscriptEntry._fields[:2] == ("seq", "message_id")
    assert upstream.Transcript._fields[:2] == ("transcript_id", "entries")


def test_the_serializers_parts_give_its_bytes_and_objects():
    serde, value = JsonPlusSerializer(), [HumanMessage("hi"), {1: {2}}]
    data = ormsgpack.packb(value, default=upstream.packed_object, option=upstream.packing_option())
    assert serde.dumps_typed(value) == ("msgpack", data)
    for hook in upstream.default_ext_hook(), upstream.ext_hook_of(serde):
        assert ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS) == value
    assert not upstream.has_own_ext_hook(serde)
    assert upstream.has_own_ext_hook(JsonPlusSerializer(__unpack_ext_hook__=lambda code, data: None))


def test_a_model_is_built_from_its_slots():
    original, built = HumanMessage("hi", extra=1), object.__new__(HumanMessage)
    values = vars(original), original.model_fields_set, upstream.extra_fields(original), None
    for set_slot, value in zip(upstream.slot_setters(), values, strict=True):
        set_slot(built, value)
    assert (built, built.extra) == (original, 1)
    assert "_backwards_compat_tool_calls" in upstream.hook_names(AIMessage)


def test_a_run_marks_its_config_and_its_tasks():
    @task
    def step():
        pass

    @entrypoint(checkpointer=InMemorySaver())
    def run(_, config):
        return list(config["configurable"])

    assert {upstream.RUNTIME_KEY, upstream.TASK_ID_KEY} < {*run.invoke(1, {"configurable": {"thread_id": "t"}})}
    assert upstream.is_task_function(step)
    assert not upstream.is_task_function(step.func)


def test_no_other_module_names_them():
    private = re.compile(
        r"__pydantic_|__pregel_(runtime|task_id)|_unpack_ext_hook|\b_(Delta|Transcript|TaskFunction)|jsonplus\._"
        r"|^\s*from (langgraph|langchain\w*|pydantic)(\.[\w.]+)? import .*\b_|from (langgraph|pydantic)\b[\w.]*\._",
        re.MULTILINE,
    )
    sources = (ROOT / "langgraph_compat").rglob("*.py")
    naming = {path.name for path in sources if private.search(path.read_text(encoding="utf-8"))}
    assert naming == {"upstream.py", "pregel.py"}
