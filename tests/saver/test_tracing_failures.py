"""No failure of the application's OpenTelemetry set-up reaches a call. `test_lowest_versions.py` has an old release."""

import pytest
from opentelemetry import context, trace
from opentelemetry.metrics import _internal as metrics
from opentelemetry.sdk.metrics import Counter, Histogram, Meter, MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import Span, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBased

from langgraph_compat import SQLSaver
from langgraph_compat.errors import InvalidInputError
from langgraph_compat.saver import tracing
from tests.support.exercise import aexercise, exercise
from tests.support.savers import config

OF_TRACES = [
    (TracerProvider, "get_tracer"),
    (ParentBased, "should_sample"),
    (SimpleSpanProcessor, "on_start"),
    (SimpleSpanProcessor, "on_end"),
    (Span, "set_attributes"),
    (context, "attach"),
    (context, "detach"),
]
OF_METRICS = [(MeterProvider, "get_meter"), (Meter, "create_histogram"), (Histogram, "record"), (Counter, "add")]


def fail(*arguments, **options):
    raise ZeroDivisionError


@pytest.fixture
def recorded(monkeypatch):
    exporter, reader = InMemorySpanExporter(), InMemoryMetricReader()
    tracers = TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", tracers)
    monkeypatch.setattr(metrics, "_METER_PROVIDER", MeterProvider([reader], shutdown_on_exit=False))
    tracing._instruments.cache_clear()
    tracing._warn_once.cache_clear()
    yield exporter, reader
    tracing._instruments.cache_clear()


@pytest.mark.parametrize("part", OF_TRACES + OF_METRICS, ids=lambda part: part[1])
async def test_calls_go_on_and_the_other_signal_is_still_recorded(part, recorded, sqlite_path, monkeypatch, caplog):
    owner, name = part
    monkeypatch.setattr(owner, name, fail)
    async with SQLSaver(sqlite_path) as saver:
        exercise(saver)
        await aexercise(saver)
        async with saver.alock_thread("t"):
            with pytest.raises(InvalidInputError):
                list(saver.list(config(), limit=-1))
    spans, reader = recorded
    assert spans.get_finished_spans() if part in OF_METRICS else reader.get_metrics_data()
    warnings = [record.getMessage() for record in caplog.records if record.name == "langgraph_compat"]
    assert len(warnings) == len(set(warnings)) > 0
    assert all("OpenTelemetry raised ZeroDivisionError" in warning for warning in warnings)
