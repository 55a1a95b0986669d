"""Transcripts follow LangGraph's rules, with its in-memory saver as the reference."""

import random

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.base import TranscriptConflictError
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import _TranscriptEntry, _TranscriptRef, _TranscriptWrite

from fixtures.python.scenarios import encrypting
from langgraph_compat import CompatError, SQLSaver
from tests.support import goldens
from tests.support.graphs import talk, transcript_graph
from tests.support.savers import config, put, put_arguments, values_at


def entries(first, last, label="m"):
    return [_TranscriptEntry(seq, f"{label}{seq}", {"text": seq}) for seq in range(first, last + 1)]


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except TranscriptConflictError:
        return "conflict"
    except ValueError:
        return "refused"


def random_write(choose, pointer):
    """Mostly what a channel would write after `pointer`, with a field wrong now and then."""
    name, base, fork = *(pointer or ("a", 0)), ()
    if pointer and choose.random() < 0.3:
        fork = name, choose.randint(0, base)
        name, base = f"fork{choose.randrange(12)}", fork[1]
    head = base + choose.randint(0, 2)
    write = _TranscriptWrite(name, base, head, entries(base + 1, head, choose.choice("mn")), *fork)
    faults = [
        {"base": base + 1},
        {"head": head + 1},
        {"fork_seq": 9},
        {"transcript_id": "a"},
        {"parent_transcript_id": "unknown", "fork_seq": base},
        {"entries": [entry._replace(message_id="") for entry in write.entries]},
    ]
    return write._replace(**choose.choice(faults)) if choose.random() < 0.25 else write


def test_random_writes_are_accepted_refused_and_read_as_the_reference_does(saver):
    reference, choose, stored, outcomes = InMemorySaver(), random.Random(7), [(config(), None)], set()
    for _ in range(150):
        parent, pointer = choose.choice(stored[-4:])
        write = random_write(choose, pointer)
        arguments = put_arguments({"chat": write}, parent)
        for _ in range(choose.choice([1, 1, 2])):  # the second is a retry
            result = outcome(saver.put, *arguments)
            assert result == outcome(reference.put, *arguments), write
        outcomes.add(result if isinstance(result, str) else "stored")
        if not isinstance(result, str):
            stored.append((result, values_at(saver, result)["chat"]))
            assert stored[-1][1] == _TranscriptRef(write.transcript_id, write.head)
    assert outcomes == {"stored", "refused", "conflict"}
    assert len(list(saver.list(config()))) == len(stored) - 1
    for _, (name, head) in stored[1:]:
        for ref in _TranscriptRef(name, head), _TranscriptRef(name, head + 2):
            read = [outcome(each.get_transcript, config=config(), ref=ref) for each in (saver, reference)]
            assert read[0] == read[1]


def test_a_refused_put_stores_nothing(saver, database):
    first = put(saver, {"chat": _TranscriptWrite("a", 0, 1, entries(1, 1))})
    put(saver, {"chat": _TranscriptWrite("a", 1, 2, entries(2, 2))}, first)
    before = goldens.rows_of(database)
    rivals = {"other": _TranscriptWrite("b", 0, 1, entries(1, 1)), "chat": _TranscriptWrite("a", 1, 2, entries(2, 2))}
    with pytest.raises(TranscriptConflictError, match="lock_thread") as caught:
        put(saver, rivals, first)
    assert isinstance(caught.value, CompatError)
    assert goldens.rows_of(database) == before


def test_a_replay_must_match_what_is_stored(saver):
    parent, checkpoint, metadata, versions = put_arguments({"chat": _TranscriptWrite("a", 0, 2, entries(1, 2))})
    saver.put(parent, checkpoint, metadata, versions)
    for write, expected in [
        (_TranscriptWrite("a", 0, 2, entries(1, 2, "other")), "conflict"),
        (_TranscriptWrite("a", 0, 1, entries(1, 1)), "refused"),
    ]:
        assert (
            outcome(saver.put, parent, checkpoint | {"channel_values": {"chat": write}}, metadata, versions) == expected
        )


def test_a_carried_pointer_must_name_stored_entries(saver):
    first = put(saver, {"chat": _TranscriptWrite("a", 0, 2, entries(1, 2))})
    for ref, expected in [
        (_TranscriptRef("a", 2), False),
        (_TranscriptRef("a", 3), True),
        (_TranscriptRef("b", 0), True),
    ]:
        parent, checkpoint, metadata, _ = put_arguments({"chat": ref}, first)
        assert (outcome(saver.put, parent, checkpoint, metadata, {}) == "refused") is expected


async def test_a_real_graph_appends_edits_and_forks(database, layout):
    async def story(saver):
        graph = transcript_graph(saver)
        first = talk(graph, 2)
        fork_point = graph.get_state(first).config
        await graph.ainvoke({"messages": [HumanMessage("secret", id="x")]}, first)
        await graph.aupdate_state(first, {"messages": [RemoveMessage("x")]})
        await graph.ainvoke({"messages": [HumanMessage("fork")]}, fork_point)
        return [
            [m.content for m in state.values.get("messages", [])] async for state in graph.aget_state_history(first)
        ]

    async with SQLSaver(database, layout=layout, serde=encrypting()) as saver:
        assert await story(saver) == await story(InMemorySaver())
        assert not [finding for finding in await saver.averify() if finding.is_damage]
