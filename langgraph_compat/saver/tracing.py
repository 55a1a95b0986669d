"""OpenTelemetry spans and metrics for the saver's operations.

Nothing here imports OpenTelemetry before the application has set a provider. No stored value is ever recorded, and
no error's message, which could quote one. Providers, processors and samplers are the application's code, of any
release, so each call into OpenTelemetry is under `_failure_logged`.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any
from uuid import UUID

from langgraph_compat.db import driver_errors, telemetry
from langgraph_compat.db.database import Database

logger = logging.getLogger("langgraph_compat")

_SCOPE = "langgraph_compat"
_SECONDS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10)
_UNTRACED = nullcontext()


def _is_on() -> bool:
    """The public way to ask reads the environment each time. If these names go, the answer is a harmless yes."""
    traces, metrics = sys.modules.get("opentelemetry.trace"), sys.modules.get("opentelemetry.metrics._internal")
    return (traces is not None and getattr(traces, "_TRACER_PROVIDER", True) is not None) or (
        metrics is not None and getattr(metrics, "_METER_PROVIDER", True) is not None
    )


@cache
def _warn_once(what: str, error_name: str) -> None:
    logger.warning("OpenTelemetry raised %s while the saver was %s. The saver's calls go on.", error_name, what)


@contextmanager
def _failure_logged(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _warn_once(what, type(error).__name__)


@dataclass
class _Instruments:
    """An instrument is None if its provider failed to make it."""

    tracer: Any = None
    duration: Any = None
    wait: Any = None
    written: Any = None


def _seconds_histogram(meter: Any, name: str, description: str) -> Any:
    try:
        return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS)
    except TypeError:  # OpenTelemetry takes advice on buckets only from 1.30
        return meter.create_histogram(name, "s", description)


@cache
def _instruments() -> _Instruments:
    """Each follows a provider that is set later."""
    made = _Instruments()
    with _failure_logged("getting a tracer"):
        from opentelemetry import trace

        made.tracer = trace.get_tracer(_SCOPE)
    with _failure_logged("creating its metrics"):
        from opentelemetry import metrics

        meter = metrics.get_meter(_SCOPE)
        made.duration = _seconds_histogram(
            meter, "db.client.operation.duration", "Duration of database client operations."
        )
        made.wait = _seconds_histogram(
            meter, "db.client.connection.wait_time", "The time it took to obtain an open connection from the pool."
        )
        made.written = meter.create_counter(
            "langgraph_compat.bytes_written", "By", "Bytes sent to the database to be stored."
        )
    return made


def _ids(given: Any) -> dict[str, str]:
    """From an operation's first argument, which nothing has checked yet."""
    where = given.get("configurable") if isinstance(given, Mapping) else {"thread_id": given}
    names = ("thread_id", "checkpoint_ns", "checkpoint_id") if isinstance(where, Mapping) else ()
    found = {name: where.get(name) for name in names}  # type: ignore[union-attr]
    return {f"langgraph.{name}": str(id_) for name, id_ in found.items() if id_ and isinstance(id_, str | int | UUID)}


class _Operation:
    """A listing runs in several steps, between which the caller's own work is neither timed nor under its span."""

    def __init__(self, db: Database, name: str, subject: Any) -> None:
        location = db.connector.target.location
        known = {"db.namespace": location.database, "server.address": location.host, "server.port": location.port}
        self._labels: dict[str, Any] = {"db.system.name": db.backend.name, "db.operation.name": name}
        self._labels |= {key: value for key, value in known.items() if value}
        self._pool = "/".join(str(part) for part in (location.host, location.port, location.database) if part)
        self._usage, self._seconds = telemetry.Usage(), 0.0
        self._span: Any = None
        if (tracer := _instruments().tracer) is not None:
            with _failure_logged("starting a span"):
                from opentelemetry.trace import SpanKind

                self._span = tracer.start_span(
                    f"{name} {location.database}" if location.database else name,
                    kind=SpanKind.CLIENT,
                    attributes=self._labels | _ids(subject),
                )

    @contextmanager
    def step(self) -> Iterator[None]:
        started, token, current = time.perf_counter(), telemetry.usage.set(self._usage), ExitStack()
        try:
            if self._span is not None:
                with _failure_logged("entering a span"):
                    from opentelemetry.trace import use_span

                    current.enter_context(use_span(self._span))
            yield
        except Exception as error:
            self._labels["error.type"] = f"{type(error).__module__}.{type(error).__qualname__}"
            if code := driver_errors.code(error.__cause__):
                self._labels["db.response.status_code"] = code
            raise
        finally:
            with _failure_logged("leaving a span"):
                current.close()  # `use_span` is not shown the call's error, whose message it would record
            telemetry.usage.reset(token)
            self._seconds += time.perf_counter() - started

    def close(self) -> None:
        usage, instruments = self._usage, _instruments()
        counts = {
            "langgraph_compat.bytes_read": usage.bytes_read,
            "langgraph_compat.bytes_written": usage.bytes_written,
            "langgraph_compat.retries": usage.retries,
        }
        if self._span is not None:
            with _failure_logged("ending a span"):
                from opentelemetry.trace import Status, StatusCode

                self._span.set_attributes(self._labels | counts)
                if "error.type" in self._labels:
                    self._span.set_status(Status(StatusCode.ERROR))
                self._span.end()
        if instruments.written is not None:  # the last one that is made
            with _failure_logged("recording a metric"):
                instruments.duration.record(self._seconds, self._labels)
                if usage.bytes_written:
                    instruments.written.add(usage.bytes_written, self._labels)
                for wait in usage.waits:
                    instruments.wait.record(wait, {"db.client.connection.pool.name": self._pool or _SCOPE})


@contextmanager
def _whole(db: Database, name: str, subject: Any) -> Iterator[None]:
    with closing(_Operation(db, name, subject)) as operation, operation.step():
        yield


def span(db: Database, body: Callable[..., Any], args: Sequence[Any]) -> AbstractContextManager[None]:
    """For one call of `body`, which has the name of the public method and takes the saver's core before `args`."""
    if not _is_on():
        return _UNTRACED
    first = body.__code__.co_varnames[1] if args else ""
    return _whole(db, body.__name__, args[0] if first == "config" or first.endswith("thread_id") else None)


def named_span(db: Database, name: str, thread_id: str) -> AbstractContextManager[None]:
    return _whole(db, name, thread_id) if _is_on() else _UNTRACED


@contextmanager
def steps(db: Database, name: str, subject: Any) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """One span for a listing. Only the blocks under the function that it gives are timed, and under the span."""
    if not _is_on():
        yield nullcontext
        return
    with closing(_Operation(db, name, subject)) as operation:
        yield operation.step
