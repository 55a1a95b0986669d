"""Spans and metrics, through the real SDK."""

import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from opentelemetry import trace
from opentelemetry.metrics import _internal as metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from langgraph_compat import SQLSaver
from langgraph_compat.errors import CompatError, DatabaseError
from langgraph_compat.saver import tracing
from tests.support import ROOT, run_sql
from tests.support.agents import aconverse, converse, stock_agent
from tests.support.graphs import prose
from tests.support.proxy import Fault, Proxy
from tests.support.savers import config, put, put_arguments
from tests.support.targets import EVERY_FORM, saver_on

SECRET = "the-secret-value"


@pytest.fixture
def otel(monkeypatch):
    """The public setters work once in a process, and would leave every later test traced."""
    exporter, reader = InMemorySpanExporter(), InMemoryMetricReader()
    tracers, meters = TracerProvider(shutdown_on_exit=False), MeterProvider([reader], shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", tracers)
    monkeypatch.setattr(metrics, "_METER_PROVIDER", meters)
    tracing._instruments.cache_clear()

    def spans(operation=None):
        ours = [span for span in exporter.get_finished_spans() if "db.operation.name" in span.attributes]
        return [span for span in ours if operation in (None, span.attributes["db.operation.name"])]

    def points(name):
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [point for metric in scope.metrics if metric.name == name for point in metric.data.data_points]

    yield SimpleNamespace(spans=spans, points=points, request=tracers.get_tracer("app").start_as_current_span)
    tracing._instruments.cache_clear()


def check_turn(otel, request, kind):
    spans = otel.spans()
    assert {span.attributes["db.operation.name"] for span in spans} == {"get_tuple", "put", "put_writes"}
    assert {(span.parent.span_id, span.kind) for span in spans} == {(request.context.span_id, trace.SpanKind.CLIENT)}
    assert {(span.attributes["db.system.name"], span.attributes["langgraph.thread_id"]) for span in spans} == {
        ("postgresql" if kind == "postgres" else "sqlite", "42")
    }
    writes = otel.spans("put") + otel.spans("put_writes")
    written = [span.attributes["langgraph_compat.bytes_written"] for span in writes]
    assert min(written) > 0
    written += [span.attributes["langgraph_compat.bytes_written"] for span in otel.spans("get_tuple")]  # the claim
    assert sum(point.value for point in otel.points("langgraph_compat.bytes_written")) == sum(written)
    assert sum(point.count for point in otel.points("db.client.operation.duration")) == len(spans)
    assert sum(point.count for point in otel.points("db.client.connection.wait_time")) >= len(spans)


def test_each_call_of_an_agent_is_a_span_under_the_request(saver, kind, otel):
    with otel.request("request") as request:
        messages = converse(stock_agent(saver), 1, "42")
    check_turn(otel, request, kind)
    assert len(otel.spans("put")) == len(list(saver.list(config("42"))))
    assert messages[0].content[:20] not in "".join(span.to_json() for span in otel.spans())


@pytest.mark.parametrize(("kind", "form"), EVERY_FORM)
async def test_async_calls_keep_their_parent_on_every_driver(kind, form, database, otel):
    async with saver_on(kind, form, database) as saver:
        with otel.request("request") as request:
            await aconverse(stock_agent(saver), 1, "42")
    check_turn(otel, request, kind)


async def test_what_runs_in_a_worker_thread_is_under_the_span(sqlite_path, otel):
    class Watching(JsonPlusSerializer):
        def dumps_typed(self, value):
            seen.add(trace.get_current_span().get_span_context().span_id)
            return super().dumps_typed(value)

    seen = set()
    async with SQLSaver(sqlite_path, serde=Watching()) as saver:
        await saver.aput(*put_arguments({"n": [1]}))
    assert seen == {span.context.span_id for span in otel.spans("put")}


def test_bytes_follow_the_size_of_the_state(database, otel):
    text = prose(0, 5000)
    with SQLSaver(database) as saver:
        saver.get_tuple(put(saver, {"text": [text]}))
    [written], [read] = otel.spans("put"), otel.spans("get_tuple")
    assert len(text) < written.attributes["langgraph_compat.bytes_written"] < len(text) + 2000
    assert len(text) < read.attributes["langgraph_compat.bytes_read"] < len(text) + 2000
    assert read.attributes["langgraph_compat.bytes_written"] == 0


def test_a_retry_is_counted_and_the_server_named(postgres_url, otel):
    with Proxy(urlsplit(postgres_url).port) as proxy, SQLSaver(proxy.url(postgres_url)) as saver:
        put(saver, {"n": 1})
        proxy.trap(Fault.LOSE_REQUEST, b"second")
        put(saver, {"n": "second"})
    first, second = otel.spans("put")
    assert [span.attributes["langgraph_compat.retries"] for span in (first, second)] == [0, 1]
    name = urlsplit(postgres_url).path[1:]
    where = [second.attributes[key] for key in ("db.namespace", "server.address", "server.port")]
    assert (second.name, where) == (f"put {name}", [name, "127.0.0.1", proxy.port])


def test_a_failure_is_named_without_its_message(postgres_url, otel):
    class Quoting(JsonPlusSerializer):
        def dumps_typed(self, value):
            raise ValueError(value)

    with SQLSaver(postgres_url) as saver, SQLSaver(postgres_url, serde=Quoting()) as quoting:
        saver.setup()
        run_sql(postgres_url, "ALTER TABLE checkpoints ADD CHECK (false)")
        with pytest.raises(DatabaseError):
            put(saver, {"text": SECRET}, metadata={"note": SECRET})
        with pytest.raises((CompatError, ValueError)):
            put(quoting, {"text": [SECRET]})
    refused, unserializable = otel.spans("put")
    assert refused.attributes["error.type"] == "langgraph_compat.errors.DatabaseError"
    assert refused.attributes["db.response.status_code"] == "23514"
    for span in refused, unserializable:
        assert (span.status.status_code, span.status.description, span.events) == (trace.StatusCode.ERROR, None, ())
        assert SECRET not in span.to_json()


async def test_a_listing_and_a_lock_do_not_adopt_the_callers_work(sqlite_path, otel):
    async with SQLSaver(sqlite_path) as saver:
        put(saver, {"n": 2}, put(saver, {"n": 1}))
        with otel.request("request") as request:
            current = [trace.get_current_span() for _ in saver.list(config())]
            current += [trace.get_current_span() async for _ in saver.alist(config())]
            next(listed := saver.list(None))
            listed.close()
            async with saver.alock_thread("t"):
                current.append(trace.get_current_span())
            await saver.adelete_thread("t")
    assert current == [request] * 5
    assert [span.status.is_ok for span in otel.spans("list")] == [True] * 3
    assert min(span.attributes["langgraph_compat.bytes_read"] for span in otel.spans("list")) > 0
    [locking], [deleting] = otel.spans("lock_thread"), otel.spans("delete_thread")
    assert locking.attributes["langgraph.thread_id"] == deleting.attributes["langgraph.thread_id"] == "t"


STARTING_LATE = """
import re
from langgraph_compat import SQLSaver
from langgraph_compat.saver import tracing

saver, where = SQLSaver(":memory:"), {"configurable": {"thread_id": "early"}}
saver.get_tuple(where)
import opentelemetry.metrics, opentelemetry.trace
saver.get_tuple(where)
assert tracing._instruments.cache_info().currsize == 0
exec(re.search("```python(.*?)```", open("docs/tracing.md").read(), re.S)[1])
saver.get_tuple({"configurable": {"thread_id": "late"}})
"""


def test_nothing_is_recorded_until_the_documented_provider_is_set():
    result = subprocess.run([sys.executable, "-c", STARTING_LATE], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert '"langgraph.thread_id": "late"' in result.stdout
    assert "early" not in result.stdout
