"""`on_busy`, `idempotency_key`, and `delete_for_runs` for runs that leave little trace."""

import uuid

import pytest

from langgraph_compat import SQLSaver
from langgraph_compat.errors import (
    DuplicateRunError,
    InvalidInputError,
    RefusedError,
    RunStoppedError,
    ThreadBusyError,
)
from tests.runs.desk import PATIENCE, Desk, answer, on, say, turn
from tests.support import run_sql


def test_reject_refuses_the_second_run(desk):
    first, gate = desk.hold(say("a"), at="think a")
    with pytest.raises(ThreadBusyError, match="reject"):
        desk.run(say("b"), on_busy="reject")
    gate.open()
    assert first.result(PATIENCE)["log"] == turn("a")
    assert desk.run(say("c"), on_busy="reject")["log"] == turn("a") + turn("c")


def test_a_runs_policy_overrides_the_savers(database):
    with Desk(database, on_busy="reject") as desk:
        _, gate = desk.hold(say("a"), at="think a")
        assert isinstance(desk.start(say("b")).exception(PATIENCE), ThreadBusyError)
        second = desk.queued(desk.start(say("c"), on_busy="enqueue"))
        gate.open()
        assert second.result(PATIENCE)["log"] == turn("a") + turn("c")
        assert "on_busy" not in desk.saver.get_tuple(on()).metadata


def test_an_unknown_policy_is_refused(plain):
    with pytest.raises(InvalidInputError, match=r"'queue'.*'enqueue'"):
        SQLSaver(plain.database, on_busy="queue")
    with pytest.raises(InvalidInputError, match=r"'queue'.*'enqueue'"):
        plain.run(say("a"), on_busy="queue")


def test_interrupt_stops_the_first_run_and_keeps_its_work(desk):
    first, gate = desk.hold(say("a"), at="think a")
    second = desk.queued(desk.start(say("b"), on_busy="interrupt"))
    gate.open()
    assert isinstance(first.exception(PATIENCE), RunStoppedError)
    assert second.result(PATIENCE)["log"] == desk.log() == ["a", "think a", *turn("b")]
    assert "reply a" not in desk.done


def test_interrupt_does_not_wait_for_a_long_tool(plain):
    first, gate = plain.hold(say("a"), at="reply a")
    assert plain.run(say("b"), on_busy="interrupt")["log"] == ["a", "think a", *turn("b")]
    gate.open()
    assert isinstance(first.exception(PATIENCE), RunStoppedError)
    assert plain.log() == ["a", "think a", *turn("b")]


@pytest.mark.parametrize("earlier", [[], ["first"]])
def test_rollback_removes_the_first_runs_work(desk, earlier):
    for text in earlier:
        desk.run(say(text))
    before = [one.config for one in desk.saver.list(on())]
    first, gate = desk.hold(say("a"), at="reply a", run_id="one")
    expected = [entry for text in [*earlier, "b"] for entry in turn(text)]
    assert desk.run(say("b"), on_busy="rollback", run_id="two")["log"] == expected
    gate.open()
    assert isinstance(first.exception(PATIENCE), RunStoppedError)
    assert desk.log() == expected
    assert [one.config for one in desk.saver.list(on()) if one.metadata.get("run_id") != "two"] == before
    assert desk.saver.verify() == []


def test_allow_lets_runs_overlap(plain):
    first, gate = plain.hold(say("a"), at="think a", on_busy="allow")
    assert plain.run(say("b"), on_busy="allow")["log"][-3:] == turn("b")
    gate.open()
    assert first.result(PATIENCE)["log"] == plain.log() == turn("a")


def test_a_repeated_request_runs_nothing(desk):
    first, gate = desk.hold(say("a"), at="think a", idempotency_key="request-1")
    with pytest.raises(DuplicateRunError, match="under way"):
        desk.run(say("a"), idempotency_key="request-1")
    gate.open()
    first.result(PATIENCE)
    desk.run(say("b"), idempotency_key="request-2")
    with pytest.raises(DuplicateRunError, match="has finished"):
        desk.run(say("a"), idempotency_key="request-1")
    assert desk.log() == turn("a") + turn("b")
    assert desk.run(say("a"), on("other", idempotency_key="request-1"))["log"] == turn("a")
    assert "request-" not in repr([run_sql(desk.database, "SELECT * FROM compat_runs"), *desk.saver.list(None)])


def test_a_repeated_answer_does_not_go_to_the_next_question(desk):
    desk.run(say("pay+"))
    desk.run(answer("yes"), idempotency_key=7)
    with pytest.raises(DuplicateRunError):
        desk.run(answer("yes"), idempotency_key=7)
    assert desk.asks() == ["pay+? 1"]


def fail(desk, given, at, **options):
    desk.gate(at).pass_through = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        desk.run(given, **options)
    desk.gate(at).pass_through = lambda: None


def test_a_request_that_was_refused_or_failed_can_be_sent_again(plain):
    first, gate = plain.hold(say("a"), at="think a")
    with pytest.raises(ThreadBusyError):
        plain.run(say("b"), idempotency_key="k", on_busy="reject")
    gate.open()
    first.result(PATIENCE)
    fail(plain, say("b"), at="think b", idempotency_key="k")
    assert plain.run(say("b"), idempotency_key="k")["log"][-3:] == turn("b")


def test_a_resume_finishes_the_request_that_it_continues(desk):
    fail(desk, say("a"), at="think a", idempotency_key="first")
    fail(desk, None, at="reply a", idempotency_key="second")
    assert desk.run(None)["log"] == turn("a")
    for given, key in (say("a"), "first"), (None, "second"):
        with pytest.raises(DuplicateRunError, match="has finished"):
            desk.run(given, idempotency_key=key)
    assert desk.log() == turn("a")


def test_a_request_that_was_mended_by_an_update_is_finished_only_by_the_resume(plain):
    for thread_id in "resumed", "left":
        fail(plain, say("a"), at="reply a", thread_id=thread_id, idempotency_key="k")
        plain.graph.update_state(on(thread_id), say("b"), as_node="think")
    assert plain.run(None, on("resumed"))["log"][-1] == "reply b"
    with pytest.raises(DuplicateRunError):
        plain.run(say("a"), on("resumed", idempotency_key="k"))
    assert plain.run(say("a"), on("left", idempotency_key="k"))["log"][-3:] == turn("a")


def test_a_failed_answer_that_a_resume_carries_out_does_not_go_to_the_next_question(plain):
    plain.run(say("pay"))
    fail(plain, answer("yes"), at="yes pay", idempotency_key="k")
    assert plain.run(None)["log"][-2:] == ["yes pay", "reply pay"]
    plain.run(say("pay-again"))
    with pytest.raises(DuplicateRunError):
        plain.run(answer("yes"), idempotency_key="k")
    assert plain.asks() == ["pay-again? 0"]


@pytest.mark.parametrize("given", [say("a"), answer("yes")], ids=["input", "answer"])
def test_a_request_that_stored_nothing_stays_open_after_a_resume(plain, given, monkeypatch):
    plain.run(say("pay"))
    with monkeypatch.context() as broken:
        for method in "put", "put_writes":
            broken.setattr(plain.saver, method, lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            plain.run(given, idempotency_key="k")
    plain.run(None)
    assert plain.asks() == ["pay? 0"]
    assert plain.run(given, idempotency_key="k")["log"][-1].startswith("reply")


def test_new_input_leaves_a_failed_request_open(plain):
    fail(plain, say("a"), at="think a", idempotency_key="k")
    fail(plain, say("b"), at="think b")
    plain.run(None)
    assert plain.run(say("a"), idempotency_key="k")["log"][-3:] == turn("a")


def test_keys_go_with_their_thread(plain):
    plain.run(say("a"), idempotency_key="k")
    plain.saver.delete_thread("t")
    assert plain.rows() == 0
    assert plain.run(say("a"), idempotency_key="k")["log"] == turn("a")


def test_delete_for_runs_finds_a_run_that_the_config_names(desk):
    desk.run(say("a"))
    desk.run(say("b"), on() | {"run_id": (run_id := uuid.uuid4())})
    assert not {"run_id", "compat_config_run_1"} & desk.saver.get_tuple(on()).metadata.keys()  # as the official savers
    desk.saver.delete_for_runs([str(run_id)])
    assert desk.log() == turn("a")


def test_delete_for_runs_finds_a_run_that_only_answered_a_question(desk):
    desk.run(say("a"))
    desk.run(say("pay+"), run_id="asked")
    desk.run(answer("yes"), run_id="answered")
    with pytest.raises(RefusedError, match="'answered' cannot be deleted alone"):
        desk.saver.delete_for_runs(["answered"])
    assert desk.asks() == ["pay+? 1"]
    desk.saver.delete_for_runs(["answered", "asked"])
    assert (desk.log(), desk.asks()) == (turn("a"), [])
